/* Dispatch, first half. A block takes a token, encodes it once, and stores it once at each rank
 * that has one of its experts. It also works out the token's position among ours for each expert,
 * which is what makes the receiver's row order the same on every run. */
#ifndef WB_MOE_DISPATCH_SEND_H
#define WB_MOE_DISPATCH_SEND_H

#include "common/exchange.h"
#include "common/rows.h"

/* A message is written to each mapped rank, and for the queued ranks to the block's outbox. All but
 * its tokens also goes to the cautious outbox: the last block puts that part, and may be cautious
 * though this block is not. */
#define MOE_OUTBOXES 2

/* Where to write our message for `rank`, or from nranks on for an outbox; NULL for nowhere. */
WB_DEVICE_FN char *moe_message_for(const moe_call *call, moe_block block, moe_turn turn,
                                   uint32_t rank)
{
    const moe_plan *plan = &call->plan;
    if (rank >= plan->nranks)
        return block.any_queued
                   ? call->base +
                         moe_outbox_at(plan, turn, rank > plan->nranks || block.scratch->cautious)
                   : NULL;
    const uint64_t word = moe_rank_words(block)[rank];
    return word > MOE_QUEUED ? (char *)word + moe_message_at(plan, turn, call->rank) : NULL;
}

/* Sends the header and each expert's row count, and begins the handle. The block has zeroed its
 * counters. */
WB_DEVICE_FN void moe_send_counts(const moe_call *call, moe_block block, moe_turn turn)
{
    const moe_plan *plan = &call->plan;
    const uint32_t tokens = (uint32_t)call->dispatch.tokens, top_k = (uint32_t)call->dispatch.top_k;
    uint32_t *counts = moe_counters(plan, block);
    FOR_THREADS (entry, tokens * top_k, block) {
        const int64_t id = call->dispatch.topk_idx[entry];
        if ((uint64_t)id < call->shape.experts)
            moe_count_in_block(&counts[id]);
        else if (id != -1)
            moe_fail(call, MOE_BAD_EXPERT, moe_divide(entry, call->by_top_k), (uint64_t)id);
    }
    wb_scope_sync(WB_BLOCK);
    FOR_THREADS (expert, call->shape.experts, block) {
        const uint32_t rank = moe_rank_of(call, expert);
        const bool queued = block.any_queued && moe_rank_words(block)[rank] == MOE_QUEUED;
        for (uint32_t copy = 0; copy < (queued ? MOE_OUTBOXES : 1); copy++) {
            char *message = moe_message_for(call, block, turn, queued ? plan->nranks + copy : rank);
            if (message && queued)
                ((uint32_t *)(message + plan->all_counts_at))[expert] = counts[expert];
            else if (message)
                ((uint32_t *)(message + plan->counts_at))[expert - rank * call->local_experts] =
                    counts[expert];
        }
    }
    FOR_THREADS (rank, plan->nranks + MOE_OUTBOXES, block) {
        moe_header *header = (moe_header *)moe_message_for(call, block, turn, rank);
        if (header)
            header->terms = call->terms;
    }
    if (block.thread == 0)
        moe_begin_handle(call, block.scratch->exchange, false);
}

/* The rank of the token's k-th expert. It is nranks if an earlier k names that rank too, since a
 * token goes to a rank only once. */
WB_DEVICE_FN uint32_t moe_first_rank(const moe_call *call, const uint32_t *experts, uint32_t k)
{
    const uint32_t local_experts = call->local_experts,
                   rank = moe_divide(experts[k], call->by_local_experts);
    bool first = experts[k] < call->shape.experts;
    MOE_ROLLED
    for (uint32_t earlier = 0; earlier < k; earlier++)
        first &= experts[earlier] - rank * local_experts >= local_experts;
    return first ? rank : call->plan.nranks;
}

/* Reads a token's choices into the scratch. The second warp does it, while the first waits for
 * credits. */
WB_DEVICE_FN void moe_prepare_token(const moe_call *call, moe_block block, uint32_t token)
{
    moe_scratch *scratch = block.scratch;
    if (block.thread / MOE_WARP != 1 % MOE_BLOCK_WARPS)
        return;
    const uint32_t top_k = (uint32_t)call->dispatch.top_k;
    FOR_LANES (k, call->plan.top_k, block)
        scratch->experts[k] =
            moe_expert_of(call, k < top_k ? call->dispatch.topk_idx[token * top_k + k] : -1);
    wb_scope_sync(WB_WARP);
    FOR_LANES (k, call->plan.top_k, block) {
        uint32_t repeats = 0;
        MOE_ROLLED
        for (uint32_t earlier = 0; earlier < k; earlier++)
            repeats += scratch->experts[earlier] == scratch->experts[k];
        scratch->positions[k] = repeats;
        scratch->ranks[k] = moe_first_rank(call, scratch->experts, k);
    }
}

/* Adds the rows of earlier tokens to the positions. */
WB_DEVICE_FN void moe_find_positions(const moe_call *call, moe_block block, uint32_t token)
{
    const uint32_t top_k = (uint32_t)call->dispatch.top_k;
    FOR_THREADS (entry, token * top_k, block) {
        const int64_t id = call->dispatch.topk_idx[entry];
        uint32_t same = 0;
        MOE_ROLLED
        for (uint32_t k = 0; k < top_k; k++)
            same |= (uint32_t)(id == block.scratch->experts[k]) << k;
        MOE_ROLLED
        for (; same; same &= same - 1)
            moe_count_in_block(&block.scratch->positions[moe_lowest_bit(same)]);
    }
}

WB_DEVICE_FN void moe_send_token(const moe_call *call, moe_block block, moe_turn turn,
                                 uint32_t token)
{
    const moe_plan *plan = &call->plan;
    const wb_moe_dispatch_args *args = &call->dispatch;
    moe_scratch *scratch = block.scratch;
    const uint64_t token_at = plan->tokens_at + token * plan->token_bytes;
    FOR_THREADS (k, plan->top_k + 1, block) {
        const uint32_t rank = k < plan->top_k ? scratch->ranks[k] : plan->nranks;
        char *message = rank < plan->nranks || k == plan->top_k
                            ? moe_message_for(call, block, turn, rank)
                            : NULL;
        scratch->targets[k] = message ? message + token_at : NULL;
    }
    wb_scope_sync(WB_BLOCK);
    moe_encode_token(block, WB_BLOCK, scratch->targets, plan->top_k + 1,
                     (const uint16_t *)args->x + (size_t)token * call->shape.hidden,
                     call->shape.hidden, args->format);
    moe_find_positions(call, block, token);
    wb_scope_sync(WB_BLOCK);

    const uint32_t k_bits = plan->top_k <= 8 ? 3 : 5; /* so that no division is needed */
    FOR_THREADS (i, (plan->nranks + MOE_OUTBOXES) << k_bits, block) {
        const uint32_t k = i & ((1u << k_bits) - 1);
        char *message = moe_message_for(call, block, turn, i >> k_bits);
        if (k < plan->top_k && message)
            ((uint32_t *)(message + sizeof(moe_header)))[token * plan->top_k + k] =
                scratch->experts[k] < call->shape.experts
                    ? scratch->experts[k] << MOE_POSITION_BITS | scratch->positions[k]
                    : MOE_NO_CHOICE;
    }
    FOR_THREADS (k, plan->top_k, block) {
        const uint32_t expert = scratch->experts[k];
        const bool unsent =
            expert < call->shape.experts &&
            moe_rank_words(block)[moe_divide(expert, call->by_local_experts)] == MOE_SKIPPED;
        moe_experts_of(call)[token * plan->top_k + k] =
            (uint16_t)(expert | (unsent ? MOE_UNSENT : 0));
        const uint32_t rank = block.any_queued ? scratch->ranks[k] : plan->nranks;
        if (rank < plan->nranks && moe_rank_words(block)[rank] == MOE_QUEUED)
            moe_put(call, rank, moe_message_at(plan, turn, call->rank) + token_at,
                    moe_outbox_at(plan, turn, scratch->cautious) + token_at, moe_sent_bytes(call));
    }
}

WB_DEVICE_FN void moe_close_queued_messages(const moe_call *call, moe_block block, moe_turn turn)
{
    const moe_plan *plan = &call->plan;
    const bool cautious = block.scratch->cautious;
    const uint64_t to = moe_message_at(plan, turn, call->rank),
                   from = moe_outbox_at(plan, turn, cautious);
    FOR_THREADS (rank, plan->nranks, block) {
        if (!moe_awaits_signal(call, block, rank))
            continue;
        const uint64_t counts_bytes = call->local_experts * sizeof(uint32_t);
        moe_put(call, rank, to, from,
                sizeof(moe_header) +
                    (uint32_t)call->dispatch.tokens * plan->top_k * sizeof(uint32_t));
        moe_put(call, rank, to + plan->counts_at, from + plan->all_counts_at + rank * counts_bytes,
                counts_bytes);
        moe_signal_queued(call, rank, turn.slot, moe_stamp(turn), cautious);
    }
}

/* Blocks take items in turn. Item 0 is the counts, and item t + 1 is token t. */
WB_DEVICE_FN void moe_dispatch_send(const moe_call *call, moe_block block)
{
    const uint32_t tokens = (uint32_t)call->dispatch.tokens, row_bytes = 2 * call->shape.hidden;
    if (block.thread / MOE_WARP == 2) {
        moe_prefetch(call->handle);
        if (block.index != 0)
            moe_prefetch_range(
                block, (const char *)call->dispatch.x + (size_t)(block.index - 1) * row_bytes,
                row_bytes);
        FOR_LANES (sector, (tokens * (uint32_t)call->dispatch.top_k + 7) / 8, block)
            moe_prefetch(call->dispatch.topk_idx + sector * 8);
    }
    moe_turn turn = {0, 0, 0};
    MOE_ROLLED
    for (uint32_t item = block.index; item <= tokens; item += block.count) {
        if (item == 0)
            FOR_THREADS (expert, call->shape.experts, block)
                moe_counters(&call->plan, block)[expert] = 0;
        else
            moe_prepare_token(call, block, item - 1);
        if (item == block.index)
            turn = moe_begin_send(call, block, MOE_DISPATCH);
        else
            wb_scope_sync(WB_BLOCK);
        if (item == 0)
            moe_send_counts(call, block, turn);
        else
            moe_send_token(call, block, turn, item - 1);
        wb_scope_sync(WB_BLOCK);
    }
    if (moe_end_block(call, block, turn, 0))
        moe_close_queued_messages(call, block, turn);
}

#endif
