/* Combine, second half, and the kernel for both. */
#ifndef WB_MOE_COMBINE_RECEIVE_H
#define WB_MOE_COMBINE_RECEIVE_H

#include "inbox/combine_send.h"
#include "inbox/sums.h"

/* Prefetches what a list is made from. */
WB_DEVICE_FN void moe_prefetch_routes(const moe_call *call, moe_block block, moe_strip strip)
{
    const wb_moe_combine_args *args = &call->combine;
    const uint32_t top_k = (uint32_t)args->top_k,
                   token = moe_min(strip.first + moe_lane(block), strip.end - 1);
    moe_prefetch(moe_experts_of(call) + token * call->plan.top_k);
    if (args->topk_weights)
        moe_prefetch(args->topk_weights + token * top_k);
    if (args->topk_idx)
        moe_prefetch(args->topk_idx + token * top_k);
}

/* Prefetches the slices of the strip's first token, which may well be in already. */
WB_DEVICE_FN void moe_prefetch_slices(const moe_call *call, moe_block block, moe_turn turn,
                                      moe_strip strip)
{
    FOR_LANES (k, (uint32_t)call->combine.top_k, block) {
        const uint32_t row =
            moe_inbox_row(call, call->rank, turn, strip.first * call->plan.top_k + k, false);
        moe_prefetch_alone(call->base + moe_inbox_row_at(&call->plan, row) + strip.offset,
                           strip.bytes);
    }
}

/* Block 0 may move places meanwhile, but only those that nobody reads. */
WB_DEVICE_FN bool moe_has_moves(const moe_call *call)
{
    return moe_state_of(call)->spares_used != 0;
}

WB_DEVICE_FN void moe_take_rows(const moe_call *call, moe_block block, moe_intake intake,
                                moe_walk walk)
{
    if (intake.awaited) {
        moe_await_answers(call, block, &intake, moe_inbox_mode(call));
        moe_pool_answers(&intake);
        moe_take_round(call, block, intake.turn);
    }
    if (MOE_SELDOM(intake.damaged) && block.index == 0)
        moe_fence_off_absent(call, block, intake.turn);
    moe_admit_next_kernel();
    moe_sum_tokens(call, block, &intake, walk);
    if (moe_carries_weights(call))
        moe_sum_carried_weights(call, block, intake);
}

WB_DEVICE_FN void moe_combine_receive(const moe_call *call, moe_block block)
{
    moe_walk walk = moe_walk_to(call, block, moe_warp(block));
    if (walk.goes_on)
        moe_prefetch_routes(call, block, walk.strip);
    const bool fits = moe_fits_handle(call), has_moves = moe_has_moves(call);
    moe_turn turn;
    const bool awaited = moe_begin_receive(call, block, MOE_COMBINE, &turn);
    if (walk.goes_on)
        moe_prefetch_slices(call, block, turn, walk.strip);
    const moe_intake intake = moe_intake_for(call, block, turn, awaited, fits, has_moves);
    moe_look_ahead(call, block, &intake, &walk);
    moe_take_rows(call, block, intake, walk);
}

/* The send, and then the receive if the call has both phases. */
WB_DEVICE_FN void moe_combine(const moe_call *call, moe_block block)
{
    moe_block part = moe_begin_combine(call, block);
    moe_intake intake;
    moe_walk walk;
    do {
        moe_return_rows(call, part);
        if (call->phases == WB_MOE_SEND)
            return;
        moe_end_part(call, block, MOE_COMBINE, part.index);
        const moe_turn turn = moe_turn_of_send(block, MOE_COMBINE);
        intake =
            moe_intake_for(call, block, turn, part.count && moe_follows_send(call, block, turn),
                           moe_fits_handle(call), moe_has_moves(call));
        walk = moe_walk_to(call, block, moe_warp(block));
        moe_look_ahead(call, block, &intake, &walk);
    } while (moe_next_part(call, block, MOE_COMBINE, &part));
    moe_take_rows(call, block, intake, walk);
}

#endif
