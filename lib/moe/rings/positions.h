/* Numbering a sender's choices, in time that is linear in them. handle.h lists the orders.
 *
 * The tokens are cut into *segments*, and a warp counts each into its own row of the *tallies*,
 * which has a column for each expert, two for each rank and one for each node. That gives positions
 * within the segment. One block then turns each row into the sum of those before it, and the task
 * that sends a token adds its segment's. The row after the last holds the totals. */
#ifndef WB_MOE_POSITIONS_H
#define WB_MOE_POSITIONS_H

#include "rings/cells.h"

WB_DEVICE_FN uint32_t moe_columns(const moe_call *call)
{
    return call->shape.experts + (MOE_ORDERS - 1) * call->plan.nranks;
}

WB_DEVICE_FN uint32_t *moe_tallies_of(const moe_call *call, uint32_t segment)
{
    return (uint32_t *)(call->base + call->plan.tallies_at) + segment * moe_columns(call);
}

/* `key` is an expert, a rank or a node, as the order has it. */
WB_DEVICE_FN uint32_t moe_column(const moe_call *call, uint32_t order, uint32_t key)
{
    return order == MOE_EXPERT_CHOICES
               ? key
               : call->shape.experts + (order - 1) * call->plan.nranks + key;
}

WB_DEVICE_FN uint32_t moe_node_of(const moe_call *call, uint32_t rank)
{
    return call->relays ? moe_seat_of(call, rank)->node : rank;
}

WB_DEVICE_FN uint32_t moe_column_for(const moe_call *call, uint32_t order, uint32_t expert)
{
    const uint32_t rank = moe_rank_of(call, expert);
    return moe_column(call, order,
                      order == MOE_EXPERT_CHOICES ? expert
                      : order == MOE_NODE_TOKENS  ? moe_node_of(call, rank)
                                                  : rank);
}

WB_DEVICE_FN uint32_t moe_chosen_expert(const moe_call *call, uint32_t token, uint32_t k)
{
    const wb_moe_dispatch_args *args = &call->dispatch;
    return args->flags & WB_MOE_REPLAY
               ? moe_experts_of(call)[token * call->plan.top_k + k] & MOE_EXPERT_BITS
               : moe_expert_of(call, args->topk_idx[token * (uint32_t)args->top_k + k]);
}

/* Choice `index` of the batch, without its positions. */
WB_DEVICE_FN moe_choice moe_read_choice(const moe_call *call, uint32_t index)
{
    const wb_moe_dispatch_args *args = &call->dispatch;
    const uint32_t token = moe_divide(index, call->by_top_k),
                   k = index - token * (uint32_t)args->top_k,
                   expert = moe_chosen_expert(call, token, k);
    moe_choice choice = {(uint16_t)expert, 0, 0, 0, {0}};
    if (args->flags & WB_MOE_CARRY_WEIGHTS)
        choice.weight = args->topk_weights[index];
    if (MOE_SELDOM(expert == MOE_UNKNOWN_EXPERT) && !(args->flags & WB_MOE_REPLAY))
        moe_fail(call, MOE_BAD_EXPERT, token, (uint64_t)args->topk_idx[index]);
    if (expert >= call->shape.experts)
        return choice;
    const uint32_t rank = moe_rank_of(call, expert), node = moe_node_of(call, rank);
    choice.first_on_rank = choice.first_on_node = 1;
    MOE_ROLLED
    for (uint32_t earlier = 0; earlier < k; earlier++) {
        const uint32_t other = moe_chosen_expert(call, token, earlier);
        if (other >= call->shape.experts)
            continue;
        choice.first_on_rank &= moe_rank_of(call, other) != rank;
        choice.first_on_node &= moe_node_of(call, moe_rank_of(call, other)) != node;
    }
    return choice;
}

/* A warp calls it, with one choice for each lane, in order. */
WB_DEVICE_FN void moe_number_choice(const moe_call *call, moe_block block, uint32_t *tallies,
                                    moe_choice *choice)
{
    const bool exists = choice->expert < call->shape.experts;
    const uint32_t up_to_here = (2u << moe_lane(block)) - 1;
    uint32_t columns[MOE_ORDERS], before[MOE_ORDERS];
    for (uint32_t order = 0; order < MOE_ORDERS; order++) {
        columns[order] = exists ? moe_column_for(call, order, choice->expert) : MOE_NOWHERE;
        before[order] = exists ? tallies[columns[order]] : 0;
    }
    wb_scope_sync(WB_WARP);
    for (uint32_t order = 0; order < MOE_ORDERS; order++) {
        const bool adds = order == MOE_RANK_TOKENS   ? choice->first_on_rank
                          : order == MOE_NODE_TOKENS ? choice->first_on_node
                                                     : exists;
        const uint32_t adders = moe_warp_match(columns[order]) & moe_warp_ballot(adds);
        /* A later choice of the same token adds nothing, and so gets the token's position. */
        choice->positions[order] = before[order] + moe_count_bits(adders & up_to_here) - 1;
        if (adds && !(adders & ~up_to_here))
            tallies[columns[order]] = choice->positions[order] + 1;
    }
    wb_scope_sync(WB_WARP);
}

WB_DEVICE_FN void moe_count_segment(const moe_call *call, moe_block block, uint32_t segment)
{
    const uint32_t top_k = (uint32_t)call->dispatch.top_k, length = call->by_segment_tokens.value,
                   end = moe_min((segment + 1) * length, (uint32_t)call->dispatch.tokens) * top_k;
    uint32_t *tallies = moe_tallies_of(call, segment);
    FOR_LANES (column, moe_columns(call), block)
        tallies[column] = 0;
    wb_scope_sync(WB_WARP);
    MOE_ROLLED
    for (uint32_t first = segment * length * top_k; first < end; first += MOE_WARP) {
        const uint32_t index = first + moe_lane(block);
        moe_choice choice = {MOE_NO_EXPERT, 0, 0, 0, {0}};
        if (index < end)
            choice = moe_read_choice(call, index);
        moe_number_choice(call, block, tallies, &choice);
        if (index < end && !(call->dispatch.flags & MOE_ONLY_COUNTS))
            moe_choices_of(call)[index] = choice;
    }
}

#define MOE_SEGMENTS_AT_ONCE 16 /* whose loads a thread has in flight */

/* One block calls it. */
WB_DEVICE_FN void moe_sum_segments(const moe_call *call, moe_block block)
{
    FOR_THREADS (column, moe_columns(call), block) {
        uint32_t sum = 0;
        MOE_ROLLED
        for (uint32_t first = 0; first < call->segments; first += MOE_SEGMENTS_AT_ONCE) {
            uint32_t counts[MOE_SEGMENTS_AT_ONCE];
            for (uint32_t i = 0; i < MOE_SEGMENTS_AT_ONCE; i++)
                counts[i] =
                    first + i < call->segments ? moe_tallies_of(call, first + i)[column] : 0;
            for (uint32_t i = 0; i < MOE_SEGMENTS_AT_ONCE; i++) {
                if (first + i < call->segments)
                    moe_tallies_of(call, first + i)[column] = sum;
                sum += counts[i];
            }
        }
        moe_tallies_of(call, call->segments)[column] = sum;
    }
}

/* Choice `index` with its final positions, which it also leaves in the handle. Call it once. */
WB_DEVICE_FN moe_choice moe_finish_choice(const moe_call *call, uint32_t index, uint32_t token)
{
    moe_choice choice = moe_choices_of(call)[index];
    const uint32_t *before = moe_tallies_of(call, moe_divide(token, call->by_segment_tokens));
    if (choice.expert < call->shape.experts)
        for (uint32_t order = 0; order < MOE_ORDERS; order++)
            choice.positions[order] += before[moe_column_for(call, order, choice.expert)];
    moe_choices_of(call)[index] = choice;
    return choice;
}

#endif
