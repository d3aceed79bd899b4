/* Dispatch, second half, and the kernel for both. Every block makes its own table. A warp takes a
 * slot of the inbox, and stores its token in each of its rows. moe_rank_words() holds a moe_sender
 * for each rank. */
#ifndef WB_MOE_DISPATCH_RECEIVE_H
#define WB_MOE_DISPATCH_RECEIVE_H

#include "common/delivery.h"
#include "inbox/dispatch_send.h"

/* All 0 if it is masked. */
typedef union moe_sender {
    struct {
        uint32_t tokens; /* for us */
        uint16_t top_k;
        uint16_t pushed_all;
    };
    uint64_t word;
} moe_sender;

WB_DEVICE_FN moe_sender moe_sender_at(moe_block block, uint32_t rank)
{
    moe_sender sender;
    sender.word = moe_rank_words(block)[rank];
    return sender;
}

WB_DEVICE_FN moe_sender moe_await_sender(const moe_call *call, moe_block block, moe_turn turn,
                                         uint32_t rank)
{
    const moe_letter *letter = moe_letter_from(call, turn, rank);
    moe_sender sender;
    sender.word = 0;
    if (!moe_await_letter(call, block, turn, rank))
        return sender;
    sender.tokens = letter->tokens;
    sender.top_k = (uint16_t)letter->header.chunking.top_k;
    sender.pushed_all =
        !moe_peer_of(call, rank)->mapped | (letter->header.chunking.chunk_tokens == 1);
    if (MOE_SELDOM(!moe_accepts_terms(call, block, turn, rank, &call->terms)))
        sender.word = 0;
    return sender;
}

/* Warps take the slots by position. The order of the senders changes with it, so that warps get
 * equal shares of each, and with our rank, so that not all pull from one sender at once. */
typedef struct moe_slot {
    uint32_t sender, position;
    const char *start;
} moe_slot;

WB_DEVICE_FN moe_slot moe_nth_slot(const moe_call *call, moe_turn turn, uint32_t nth)
{
    moe_slot slot;
    slot.position = moe_divide(nth, call->by_ranks);
    /* 40503 is 2^16 over the golden ratio: Fibonacci hashing of the position. */
    const uint32_t turned = nth + call->rank + (slot.position * 40503 >> 13);
    slot.sender = turned - moe_divide(turned, call->by_ranks) * call->plan.nranks;
    slot.start = call->base + moe_slot_at(&call->plan, turn, slot.sender, slot.position);
    return slot;
}

/* A choice as it lies behind a label. */
typedef struct moe_sent_choice {
    uint64_t brief;
    float weight;
} moe_sent_choice;

WB_DEVICE_FN moe_sent_choice moe_choice_behind(const moe_call *call, const moe_label *label,
                                               uint32_t top_k, uint32_t k)
{
    const uint64_t *briefs = (const uint64_t *)(label + 1);
    const moe_sent_choice sent = {briefs[k], call->dispatch.flags & WB_MOE_CARRY_WEIGHTS
                                                 ? ((const float *)(briefs + top_k))[k]
                                                 : 0};
    return sent;
}

/* What a warp loads of a token before it needs the table. */
typedef struct moe_parcel {
    moe_piece piece;
    moe_scale_words scales;
    moe_sent_choice choice; /* the lane's */
    uint32_t token;
    const char *values;
} moe_parcel;

WB_DEVICE_FN const moe_label *moe_label_in(const moe_call *call, moe_slot slot)
{
    return (const moe_label *)(slot.start + moe_label_at(call));
}

WB_DEVICE_FN void moe_load_parcel(const moe_call *call, moe_block block, moe_turn turn,
                                  moe_slot slot, moe_parcel *parcel)
{
    const moe_sender sender = moe_sender_at(block, slot.sender);
    const moe_label *label = moe_label_in(call, slot);
    parcel->token = label->token;
    parcel->choice =
        moe_choice_behind(call, label, sender.top_k, moe_min(moe_lane(block), sender.top_k - 1u));
    parcel->values = slot.start;
    if (!sender.pushed_all) {
        const char *outbox_slot = moe_peer_of(call, slot.sender)->mapped +
                                  moe_outbox_slot_at(&call->plan, turn, false, parcel->token);
        parcel->values = label->pushed ? slot.start : outbox_slot;
    }
    moe_load_piece(block, &parcel->piece, parcel->values, 0, call->row_bytes, true);
    parcel->scales = moe_load_scales(call, block, parcel->values, 0);
}

WB_DEVICE_FN moe_choice moe_choice_in(const moe_call *call, moe_slot slot, const moe_parcel *parcel,
                                      uint32_t top_k, uint32_t k)
{
    /* A warp with fewer lanes than choices has to load the others too. */
    const moe_sent_choice sent = MOE_WARP >= WB_MOE_MAX_TOP_K
                                     ? parcel->choice
                                     : moe_choice_behind(call, moe_label_in(call, slot), top_k, k);
    moe_brief_choice brief;
    brief.word = sent.brief;
    moe_choice choice = moe_choice_of(brief.expert);
    choice.nth = brief.nth & 31;
    choice.behind = brief.behind & 31;
    choice.weight = sent.weight;
    choice.positions[MOE_EXPERT_CHOICES] = brief.positions[MOE_EXPERT_CHOICES];
    choice.positions[MOE_RANK_CHOICES] = brief.positions[MOE_RANK_CHOICES];
    choice.positions[MOE_RANK_TOKENS] = slot.position;
    return choice;
}

WB_DEVICE_FN void moe_store_parcel(const moe_call *call, moe_block block, moe_range *table,
                                   moe_slot slot, moe_parcel *parcel)
{
    const uint32_t top_k = moe_sender_at(block, slot.sender).top_k;
    uint32_t *rows = block.scratch->rows[block.thread / MOE_WARP];
    FOR_LANES (k, top_k, block)
        rows[k] = moe_place_choice(call, table, slot.sender,
                                   moe_choice_in(call, slot, parcel, top_k, k), parcel->token, k);
    wb_scope_sync(WB_WARP);
    const uint32_t columns = moe_placed_columns(block, rows, top_k),
                   wanted = moe_distinct_columns(call, columns);
    moe_store_rows(block, &parcel->piece, (char *)call->dispatch.recv_x, rows, wanted,
                   parcel->values, call->row_bytes);
    moe_store_scales(call, block, parcel->values, parcel->scales, rows, wanted);
    FOR_LANES (k, moe_is_by_rank(call) && columns ? top_k : 0, block)
        moe_note_column(call, slot.sender, moe_choice_in(call, slot, parcel, top_k, k),
                        parcel->token, k, rows, columns);
    wb_scope_sync(WB_WARP); /* the next token overwrites `rows` */
}

/* Returns the table, which the block makes while its warps' first tokens are on their way. */
WB_DEVICE_FN moe_range *moe_unpack(const moe_call *call, moe_block block, moe_turn turn)
{
    moe_range *table = NULL;
    uint32_t positions = 0;
    MOE_ROLLED
    for (uint32_t nth = moe_warp(block);; nth += moe_warps(block)) {
        const moe_slot slot = moe_nth_slot(call, turn, nth);
        const bool filled = slot.position < moe_sender_at(block, slot.sender).tokens;
        moe_parcel parcel = {moe_empty_piece(), {0, 0}, {0, 0}, 0, NULL};
        if (filled)
            moe_load_parcel(call, block, turn, slot, &parcel);
        if (!table)
            table = moe_lay_out_rows(call, block, turn);
        if (filled)
            moe_store_parcel(call, block, table, slot, &parcel);
        FOR_LANES (rank, nth < moe_warps(block) ? call->plan.nranks : 0, block)
            positions = moe_max(positions, moe_sender_at(block, rank).tokens);
        if (nth + moe_warps(block) >= moe_warp_max(positions) * call->plan.nranks)
            return table;
    }
}

/* The other warps do this while the first waits for arrivals. If a message is in already, as when
 * the halves are launched apart, its first slots are then in the L2 cache in time. What is read
 * here is only a hint, since it may be half written. */
WB_DEVICE_FN void moe_prefetch_slot(const moe_call *call, moe_block block, moe_turn turn)
{
    const moe_slot slot = moe_nth_slot(call, turn, moe_warp(block));
    if (block.thread >= MOE_WARP && slot.position < call->shape.max_tokens &&
        slot.position < wb_load32(&moe_letter_from(call, turn, slot.sender)->tokens))
        moe_prefetch_range(block, slot.start, moe_used_slot_bytes(call));
}

/* Without `awaited` there are no rows. */
WB_DEVICE_FN void moe_dispatch_receive(const moe_call *call, moe_block block, moe_turn turn,
                                       bool awaited)
{
    FOR_THREADS (rank, call->plan.nranks, block)
        moe_rank_words(block)[rank] = awaited ? moe_await_sender(call, block, turn, rank).word : 0;
    wb_scope_sync(WB_BLOCK);
    moe_admit_next_kernel();
    if (awaited)
        moe_take_round(call, block, turn);
    moe_range *table = moe_unpack(call, block, turn);
    if (block.index == block.count - 1) { /* it has the fewest tokens */
        if (block.thread == 0 && awaited)
            call->handle->received = 1;
        if (awaited)
            moe_keep_table(call, block, table);
        moe_publish_counts(call, moe_from_the_end(block), table);
    }
    moe_pad(call, block, table);
}

WB_DEVICE_FN void moe_inbox_dispatch(const moe_call *call, moe_block block, bool sends)
{
    moe_turn turn;
    bool awaited;
    if (sends) {
        moe_dispatch_send(call, block);
        if (call->phases == WB_MOE_SEND)
            return;
        turn = moe_turn_of_send(block, MOE_DISPATCH);
        awaited = moe_follows_send(call, block, turn);
    } else {
        awaited = moe_begin_receive(call, block, MOE_DISPATCH, &turn);
        /* A second receive leaves the first one's rows alone. */
        if (MOE_SELDOM(!awaited) && call->handle->owner == call->owner && call->handle->received)
            return;
        moe_prefetch_slot(call, block, turn);
    }
    moe_dispatch_receive(call, block, turn, awaited);
}

#endif
