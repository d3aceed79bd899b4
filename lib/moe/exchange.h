/* What dispatch and combine share: numbering, credits and signals.
 *
 * Exchange n of a kind uses slot n % 2 for the round n / 2. A sender may write a peer's slot once
 * that peer has credited the round before. Nothing is ever cleared: all words only rise.
 *
 * The credit also shows that our puts from that slot's outbox have left it. A masked rank gives no
 * credit, so a put to it may still be on its way, with a signal behind it that vouches for the
 * outbox's bytes. Hence a send that leaves out a queued rank is *cautious*: it leaves those
 * outboxes as they are and uses a third, and it signals a rank only once the puts have landed. The
 * third outbox can be used again at once, since no signal ever waits behind a put from it. */
#ifndef WB_MOE_EXCHANGE_H
#define WB_MOE_EXCHANGE_H

#include "waits.h"

/* A send's word for each rank is one of these, or else that rank's mapped buffer. */
enum { MOE_SKIPPED = 0, MOE_QUEUED = 1 };

typedef struct moe_turn {
    uint32_t slot, side; /* side: which of its kind's two slots */
    uint64_t round;
} moe_turn;

WB_DEVICE_FN moe_turn moe_turn_of(uint32_t kind, uint64_t exchange)
{
    const moe_turn turn = {kind * 2 + (uint32_t)(exchange % 2), (uint32_t)(exchange % 2),
                           exchange / 2};
    return turn;
}

/* `dispatch` is a handle's exchange[MOE_DISPATCH] for a combine, and 0 for a dispatch. */
WB_DEVICE_FN uint64_t moe_stamp(moe_turn turn, uint64_t dispatch)
{
    return (turn.round + 1) << MOE_STAMP_ROUND_SHIFT | (dispatch & (MOE_STAMP_OVERFLOWED - 1));
}

/* One copy of a dispatch's message serves every queued rank. */
WB_DEVICE_FN uint64_t moe_outbox_at(const moe_plan *plan, moe_turn turn, bool cautious)
{
    return plan->dispatch_outbox_at + (cautious ? 2 : turn.side) * plan->message_bytes;
}

/* Loaded apart from its use, so that a kernel can start other loads before it waits for these. */
typedef struct moe_origin {
    uint64_t owner, dispatch, epoch;
} moe_origin;

WB_DEVICE_FN moe_origin moe_origin_of(const moe_call *call)
{
    const moe_origin origin = {call->handle->owner, call->handle->exchange[MOE_DISPATCH],
                               moe_state_of(call)->epoch};
    return origin;
}

/* Whether the handle is from a dispatch of this wb_moe since its last reset. */
WB_DEVICE_FN bool moe_is_current(const moe_call *call, moe_origin origin)
{
    return (origin.owner == call->owner) & (origin.dispatch > origin.epoch);
}

/* A receive's slot is free once its kernel has ended, so the next kernel says so. That spares every
 * receive a meeting of its blocks, and comes before the next kernel waits for anything. */
WB_DEVICE_FN void moe_return_credits(const moe_call *call, moe_block block)
{
    moe_state *state = moe_state_of(call);
    if (block.index != 0 || block.thread / MOE_WARP != MOE_BLOCK_WARPS - 1)
        return;
    uint32_t owed = 0;
    const uint32_t first_rank = moe_min(block.thread % MOE_WARP, call->plan.nranks - 1);
    moe_prefetch(moe_peer_of(call, first_rank));
    const uint32_t first_masked = wb_load32(moe_mask_of(call, first_rank)); /* leaves with these: */
    for (uint32_t slot = 0; slot < MOE_SLOTS; slot++)
        owed |= (uint32_t)(state->received[slot] / MOE_WHOLE != state->credited[slot]) << slot;
    const uint64_t moved = state->spares_used ? MOE_HAS_MOVED_PLACES : 0;
    wb_scope_sync(WB_WARP);
    MOE_ROLLED
    for (; owed; owed &= owed - 1) {
        const uint32_t slot = moe_lowest_bit(owed);
        const uint64_t rounds = state->received[slot] / MOE_WHOLE,
                       offset = MOE_PEER_FIELD(call->plan, call->rank, credit) + slot * 8;
        FOR_LANES (rank, call->plan.nranks, block) {
            char *mapped = moe_peer_of(call, rank)->mapped;
            if (wb_load32(moe_mask_of(call, rank)))
                continue;
            if (mapped) /* the kernel boundary has ordered the slot's reads */
                wb_store64(mapped + offset, 2 * rounds + moved);
            else if (block.any_queued)
                moe_put_word(call, rank, offset, 2 * rounds + moved);
        }
        if (block.thread % MOE_WARP == 0)
            state->credited[slot] = rounds;
    }
    /* A rank that the caller has masked does not know yet. */
    if (first_masked || call->plan.nranks > MOE_WARP)
        FOR_LANES (rank, call->plan.nranks, block)
            if (wb_load32(moe_mask_of(call, rank)))
                moe_tell(call, rank);
}

WB_DEVICE_FN uint64_t moe_share_of(moe_block block)
{
    return block.index == 0 ? MOE_WHOLE - (block.count - 1) : 1;
}

/* By the first warp, whose loads all leave together. */
WB_DEVICE_FN void moe_find_room(const moe_call *call, moe_block block, uint32_t kind)
{
    uint64_t ticket = block.thread == 0 ? wb_rank_fetch_add(&moe_state_of(call)->tickets[kind],
                                                            moe_share_of(block))
                                        : 0;
    bool cautious = false;
    MOE_ROLLED
    for (uint32_t first = 0; first < call->plan.nranks; first += MOE_WARP) {
        const uint32_t rank = moe_min(first + block.thread, call->plan.nranks - 1);
        const moe_peer *peer = moe_peer_of(call, rank);
        const uint64_t even = wb_load64(&peer->credit[2 * kind]),
                       odd = wb_load64(&peer->credit[2 * kind + 1]);
        const uint32_t masked = wb_load32(moe_mask_of(call, rank));
        const bool has_masked_us = moe_has_masked_us(call, rank);
        const char *mapped = peer->mapped;
        ticket = (uint64_t)moe_warp_take((uint32_t)(ticket >> 32), 0) << 32 |
                 moe_warp_take((uint32_t)ticket, 0);
        const moe_turn turn = moe_turn_of(kind, ticket / MOE_WHOLE);
        if (rank != first + block.thread)
            continue;
        uint64_t credit = turn.side ? odd : even;
        bool has_room = !masked;
        if (MOE_SELDOM(has_room && (has_masked_us || credit / 2 < turn.round))) {
            has_room = moe_await_credit(call, rank, turn.slot, turn.round, block.index == 0);
            credit = wb_load64(&peer->credit[turn.slot]);
        }
        if (kind == MOE_COMBINE)
            moe_counters(&call->plan, block)[rank] = credit & MOE_HAS_MOVED_PLACES;
        cautious |= !has_room && !mapped;
        moe_rank_words(block)[rank] = !has_room ? (uint64_t)MOE_SKIPPED
                                      : mapped  ? (uint64_t)mapped
                                                : (uint64_t)MOE_QUEUED;
        if (has_room && mapped) /* so that the last store does not have to look its page up */
            moe_prefetch(mapped + MOE_PEER_FIELD(call->plan, call->rank, arrivals));
    }
    wb_acquire_system(); /* or our stores could overtake the reads that a credit ends */
    cautious = block.any_queued && moe_warp_ballot(cautious);
    if (block.thread == 0) {
        block.scratch->exchange = ticket / MOE_WHOLE;
        block.scratch->cautious = cautious;
    }
}

/* Numbers this send, and fills the ranks' words once they have room. Synchronises the block. */
WB_DEVICE_FN moe_turn moe_begin_send(const moe_call *call, moe_block block, uint32_t kind)
{
    moe_return_credits(call, block);
    if (block.thread < MOE_WARP)
        moe_find_room(call, block, kind);
    wb_scope_sync(WB_BLOCK);
    return moe_turn_of(kind, block.scratch->exchange);
}

/* Tells mapped ranks that this block's stores are done. Returns true in the block that ends last,
 * if there are queued ranks: it speaks for all, so that each of those gets one signal. Blocks can
 * differ on whether a credit came in time, so that one is cautious if any has been. */
WB_DEVICE_FN bool moe_end_block(const moe_call *call, moe_block block, moe_turn turn,
                                uint64_t stamp)
{
    wb_scope_sync(WB_BLOCK);
    FOR_THREADS (rank, call->plan.nranks, block) {
        const uint64_t mapped = moe_rank_words(block)[rank];
        if (mapped <= MOE_QUEUED)
            continue;
        moe_peer *ours = (moe_peer *)((char *)mapped + call->plan.peers_at) + call->rank;
        if (turn.slot / 2 == MOE_COMBINE && block.index == 0)
            wb_store64(&ours->stamps[turn.side], stamp);
        wb_release_system(); /* or the rank could count us in and read old rows */
        wb_atomic_add64(&ours->arrivals[turn.slot], moe_share_of(block));
    }
    if (!block.any_queued)
        return false;
    if (block.thread == 0) {
        uint64_t *finished = &moe_state_of(call)->finished_blocks;
        const uint64_t own = (uint64_t)block.scratch->cautious << 32 | moe_share_of(block);
        wb_release_rank(); /* this block's puts come before its count... */
        const uint64_t all = wb_rank_fetch_add(finished, own) + own;
        wb_acquire_rank(); /* ...and all of them before the last block's signals */
        block.scratch->is_last_block = (uint32_t)all == MOE_WHOLE;
        block.scratch->cautious = (uint32_t)(all >> 32);
        if (block.scratch->is_last_block)
            wb_store64(finished, 0);
    }
    wb_scope_sync(WB_BLOCK);
    return block.scratch->is_last_block;
}

/* Another block may have masked it, and left out its share of the data. */
WB_DEVICE_FN bool moe_awaits_signal(const moe_call *call, moe_block block, uint32_t rank)
{
    return moe_rank_words(block)[rank] == MOE_QUEUED && !wb_load32(moe_mask_of(call, rank));
}

/* By the last block, behind all puts to that rank. */
MOE_RARE_FN void moe_signal_queued(const moe_call *call, uint32_t rank, uint32_t slot,
                                   uint64_t stamp, bool cautious)
{
    if (cautious && !moe_await_flush(call, rank, true))
        return;
    if (wb_signal(moe_link(call, rank), moe_arrival_signal(call, call->rank, slot), WB_SET,
                  stamp) != WB_OK)
        moe_give_up(call, rank);
}

/* False, in every thread, unless the handle names a send of ours that is not yet received. */
WB_DEVICE_FN bool moe_begin_receive(const moe_call *call, moe_block block, uint32_t kind,
                                    moe_turn *turn)
{
    /* Plain loads, which an SM makes once: the blocks' adds cannot change the round yet. */
    const uint64_t *received = &moe_state_of(call)->received[2 * kind];
    const uint64_t exchange = call->handle->exchange[kind], even = received[0], odd = received[1];
    const moe_origin origin = moe_origin_of(call);
    if (block.thread < call->plan.nranks) { /* what the wait will need, meanwhile */
        moe_prefetch(moe_peer_of(call, block.thread)->arrivals);
        moe_prefetch(moe_mask_of(call, block.thread));
    }
    moe_return_credits(call, block);
    *turn = moe_turn_of(kind, exchange - 1);
    const bool awaited = moe_is_current(call, origin) & (exchange != 0) &
                         ((turn->side ? odd : even) / MOE_WHOLE == turn->round);
    if (MOE_SELDOM(!awaited) && block.index == 0 && block.thread == 0)
        moe_fail(call, MOE_BAD_HANDLE, 0, 0);
    return awaited;
}

/* Every block asks, and all get the same answer. */
WB_DEVICE_FN bool moe_has_arrived(const moe_call *call, moe_block block, uint32_t rank,
                                  moe_turn turn)
{
    const uint64_t wanted = (turn.round + 1) * MOE_WHOLE;
    const uint32_t masked = wb_load32(moe_mask_of(call, rank));
    const uint64_t arrivals = wb_load64(&moe_peer_of(call, rank)->arrivals[turn.slot]);
    const bool arrived =
        !masked && ((arrivals >= wanted && arrivals < MOE_GIVEN_UP) ||
                    moe_await_arrival(call, rank, turn.slot, wanted, block.index == 0));
    wb_acquire_system(); /* or rows could be read from lines older than the arrival */
    return arrived;
}

/* The block has synchronised since moe_begin_receive. So the round counts as received only when
 * every thread of every block has found that it was not. */
WB_DEVICE_FN void moe_take_round(const moe_call *call, moe_block block, moe_turn turn)
{
    if (block.thread == MOE_BLOCK_THREADS - 1)
        wb_rank_fetch_add(&moe_state_of(call)->received[turn.slot], moe_share_of(block));
}

#endif
