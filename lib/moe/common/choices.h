/* Reading a sender's choices, and numbering them. handle.h lists the orders. They are counted in
 * *tallies*, which have a column for each expert, two for each rank and one for each node. */
#ifndef WB_MOE_CHOICES_H
#define WB_MOE_CHOICES_H

#include "common/handles.h"

WB_DEVICE_FN uint32_t moe_columns(const moe_call *call)
{
    return call->shape.experts + (MOE_ORDERS - 1) * call->plan.nranks;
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

WB_DEVICE_FN moe_choice moe_choice_of(uint32_t expert)
{
    const moe_choice choice = {(uint16_t)expert, 0, 0, 0, 0, 0, {0}};
    return choice;
}

/* How many choices a warp reads at once: those of whole tokens. */
WB_DEVICE_FN uint32_t moe_choices_at_once(const moe_call *call)
{
    return MOE_WARP == 1 ? 1 : moe_divide(MOE_WARP, call->by_top_k) * call->by_top_k.value;
}

/* A bit for each of the token's earlier choices that has the same column in that order. */
WB_DEVICE_FN uint32_t moe_earlier_alike(const moe_call *call, moe_block block, uint32_t order,
                                        uint32_t token, uint32_t k, uint32_t expert)
{
    const uint32_t column =
        expert < call->shape.experts ? moe_column_for(call, order, expert) : MOE_NOWHERE;
#ifdef __CUDA_ARCH__
    (void)token;
    return moe_warp_match(column) >> (moe_lane(block) - k) & ((1u << k) - 1);
#else
    (void)block;
    uint32_t alike = 0;
    for (uint32_t earlier = 0; earlier < k; earlier++) {
        const uint32_t other = moe_chosen_expert(call, token, earlier);
        alike |=
            (uint32_t)(other < call->shape.experts && moe_column_for(call, order, other) == column)
            << earlier;
    }
    return alike;
#endif
}

/* A warp reads the batch's choices from `first` on, without their positions. Lanes from `end` on,
 * or past moe_choices_at_once, get no expert. */
WB_DEVICE_FN moe_choice moe_read_choices(const moe_call *call, moe_block block, uint32_t first,
                                         uint32_t end, bool with_nodes)
{
    const wb_moe_dispatch_args *args = &call->dispatch;
    const uint32_t index = first + moe_lane(block), token = moe_divide(index, call->by_top_k),
                   k = index - token * (uint32_t)args->top_k;
    const bool given = index < end && moe_lane(block) < moe_choices_at_once(call);
    const float weight =
        given && args->flags & WB_MOE_CARRY_WEIGHTS ? args->topk_weights[index] : 0;
    const uint32_t expert = given ? moe_chosen_expert(call, token, k) : MOE_NO_EXPERT,
                   on_rank = moe_earlier_alike(call, block, MOE_RANK_TOKENS, token, k, expert),
                   on_node = with_nodes
                                 ? moe_earlier_alike(call, block, MOE_NODE_TOKENS, token, k, expert)
                                 : on_rank;
    if (MOE_SELDOM(expert == MOE_UNKNOWN_EXPERT) && !(args->flags & WB_MOE_REPLAY))
        moe_fail(call, MOE_BAD_EXPERT, token, (uint64_t)args->topk_idx[index]);
    moe_choice choice = moe_choice_of(expert);
    choice.weight = weight;
    if (expert >= call->shape.experts)
        return choice;
    choice.first_on_rank = !on_rank;
    choice.first_on_node = !on_node;
    choice.nth = moe_count_bits(on_rank) & 31;
    choice.behind = on_rank ? (k - moe_lowest_bit(on_rank)) & 31 : 0;
    return choice;
}

/* Gives positions in the first `orders`. A warp calls it, with one choice for each lane, in order.
 */
WB_DEVICE_FN void moe_number_choice(const moe_call *call, moe_block block, uint32_t *tallies,
                                    moe_choice *choice, uint32_t orders)
{
    const bool exists = choice->expert < call->shape.experts;
    const uint32_t up_to_here = (2u << moe_lane(block)) - 1;
    uint32_t columns[MOE_ORDERS], before[MOE_ORDERS];
    for (uint32_t order = 0; order < orders; order++) {
        columns[order] = exists ? moe_column_for(call, order, choice->expert) : MOE_NOWHERE;
        before[order] = exists ? tallies[columns[order]] : 0;
    }
    wb_scope_sync(WB_WARP);
    for (uint32_t order = 0; order < orders; order++) {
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

/* Leaves in the handle what a combine or a replay must know of choice k. */
WB_DEVICE_FN void moe_note_expert(const moe_call *call, uint32_t token, uint32_t k,
                                  moe_choice choice, bool unsent)
{
    const uint32_t top_k = (uint32_t)call->dispatch.top_k;
    uint16_t *experts = moe_experts_of(call) + token * call->plan.top_k;
    experts[k] =
        (uint16_t)(choice.expert | (choice.nth ? MOE_MERGED : 0) | (unsent ? MOE_UNSENT : 0));
    MOE_ROLLED
    for (uint32_t unused = k + top_k; unused < call->plan.top_k; unused += top_k)
        experts[unused] = MOE_NO_EXPERT;
}

#endif
