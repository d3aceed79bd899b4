/* Combine, second half. A warp takes a slice of a token, 512 bytes of each of its rows, and sums
 * them. A token that lacks a row is NaN, unless the caller chose to go on without that rank. */
#ifndef WB_MOE_COMBINE_RECEIVE_H
#define WB_MOE_COMBINE_RECEIVE_H

#include "common/answers.h"
#include "common/rows.h"
#include "inbox/places.h"

#define MOE_AHEAD 2 /* slices that a warp prefetches */

/* For a round in which some answer is not whole: moves the places of masked ranks. Returns false if
 * no row can be trusted. */
MOE_RARE_FN bool moe_contain_damage(const moe_call *call, moe_block block, moe_turn turn)
{
    bool trusted = true;
    MOE_ROLLED
    for (uint32_t sender = 0; sender < call->plan.nranks; sender++) {
        trusted &= moe_rank_words(block)[sender] != MOE_STRAY_ROWS;
        if (block.index == 0 && moe_rank_words(block)[sender] <= MOE_MISSING)
            moe_fence_off(call, block, turn, sender);
    }
    return trusted;
}

/* Fills moe_rank_words() with each rank's moe_answer. False if no row can be trusted. Synchronises
 * the block. */
WB_DEVICE_FN bool moe_await_answers(const moe_call *call, moe_block block, moe_turn turn)
{
    bool damaged = false;
    FOR_THREADS (sender, call->plan.nranks, block) {
        const moe_answer answer = moe_await_answer(call, block, turn, sender, 0);
        moe_rank_words(block)[sender] = answer;
        damaged |= answer != MOE_WHOLE_ROWS;
    }
    damaged = moe_block_any(damaged);
    moe_take_round(call, block, turn);
    return !MOE_SELDOM(damaged) || moe_contain_damage(call, block, turn);
}

/* What to do for the combine's choice k of a token, and if it is to be summed, its row. */
WB_DEVICE_FN moe_answer moe_find_row(const moe_call *call, moe_block block, moe_turn turn,
                                     uint32_t token, uint32_t k, bool has_moves, uint32_t *row)
{
    const moe_plan *plan = &call->plan;
    uint32_t expert;
    moe_answer answer = moe_match_choice(call, token, &k, &expert);
    if (answer == MOE_WHOLE_ROWS)
        answer = (moe_answer)moe_rank_words(block)[moe_rank_of(call, expert)];
    if (answer != MOE_WHOLE_ROWS)
        return answer;
    *row = moe_inbox_row(call, call->rank, turn, token * plan->top_k + k, has_moves);
    if (!MOE_SELDOM(*row == MOE_NOWHERE))
        return MOE_WHOLE_ROWS;
    moe_fail(call, MOE_NO_SPARE_ROW, token, 0);
    return MOE_BAD_ROWS;
}

/* A warp calls it. Fills `rows` with the token's inbox rows, and sets a bit in `*present` for each.
 * False if the token lacks one. */
WB_DEVICE_FN bool moe_find_rows(const moe_call *call, moe_block block, moe_turn turn,
                                uint32_t token, bool has_moves, uint32_t *rows, uint32_t *present)
{
    const uint32_t top_k = (uint32_t)call->combine.top_k;
    uint32_t lacking = 0;
    wb_scope_sync(WB_WARP); /* the last slice's sums have read `rows` */
    MOE_ROLLED
    for (uint32_t first = 0; first < top_k; first += MOE_WARP) {
        const uint32_t k = first + block.thread % MOE_WARP;
        const moe_answer answer =
            k < top_k ? moe_find_row(call, block, turn, token, k, has_moves, rows + k)
                      : MOE_LEFT_OUT;
        *present |= moe_warp_ballot(answer == MOE_WHOLE_ROWS) << first;
        lacking |= moe_warp_ballot(answer != MOE_WHOLE_ROWS && answer != MOE_LEFT_OUT);
    }
    wb_scope_sync(WB_WARP);
    return !lacking;
}

/* Prefetches this warp's first slices, in case the rows have arrived already. */
WB_DEVICE_FN void moe_prefetch_slices(const moe_call *call, moe_block block, moe_turn turn,
                                      uint32_t items)
{
    const moe_plan *plan = &call->plan;
    MOE_ROLLED
    for (uint32_t item = moe_warp(block); item < moe_min(items, MOE_AHEAD * moe_warps(block));
         item += moe_warps(block)) {
        const uint32_t token = moe_divide(item, call->by_slices), lane = block.thread % MOE_WARP;
        const uint32_t row =
            moe_inbox_row(call, call->rank, turn, token * plan->top_k + lane, false);
        if (lane < (uint32_t)call->combine.top_k)
            moe_prefetch_alone(call->base + moe_inbox_row_at(plan, row) +
                                   (item - token * call->by_slices.value) * MOE_SLICE_BYTES,
                               MOE_SLICE_BYTES);
    }
}

WB_DEVICE_FN void moe_combine_receive(const moe_call *call, moe_block block)
{
    const moe_plan *plan = &call->plan;
    const wb_moe_combine_args *args = &call->combine;
    const uint32_t slices = call->by_slices.value, items = (uint32_t)args->tokens * slices,
                   top_k = (uint32_t)args->top_k;
    const uint32_t first_token = moe_divide(moe_warp(block), call->by_slices);
    const bool fits_handle =
        moe_handle_has_batch(call, args->tokens, args->top_k) & moe_handle_has_shape(call);
    const bool has_moves =
        moe_state_of(call)->spares_used != 0; /* block 0 may move unread places meanwhile */
    if (moe_warp(block) < items) {
        moe_prefetch(moe_experts_of(call) + first_token * plan->top_k);
        if (args->topk_weights)
            moe_prefetch(args->topk_weights + first_token * top_k);
        for (int i = 0; i < 2; i++)
            if (args->bias[i])
                moe_prefetch((const char *)args->bias[i] + (size_t)first_token * call->row_bytes);
        if (args->topk_idx)
            moe_prefetch(args->topk_idx + first_token * top_k);
    }
    moe_turn turn;
    const bool awaited = moe_begin_receive(call, block, MOE_COMBINE, &turn);
    if (block.thread >= MOE_WARP)
        moe_prefetch_slices(call, block, turn, items);
    const bool trusted = awaited && moe_await_answers(call, block, turn) && fits_handle;
    if (MOE_SELDOM(!fits_handle) && block.index == 0 && block.thread == 0)
        moe_fail(call, MOE_BAD_HANDLE, 0, 0);

    uint32_t *rows = block.scratch->rows[block.thread / MOE_WARP];
    MOE_ROLLED
    for (uint32_t item = moe_warp(block); item < items; item += moe_warps(block)) {
        const uint32_t token = moe_divide(item, call->by_slices),
                       first = (item - token * slices) * (MOE_SLICE_BYTES / 2);
        uint32_t present = 0;
        const bool whole =
            trusted && moe_find_rows(call, block, turn, token, has_moves, rows, &present);
        FOR_LANES (vector, moe_min(MOE_SLICE_BYTES / 2, call->shape.hidden - first) / 8, block) {
            const uint32_t channel = first + vector * 8;
            const size_t at = (size_t)token * call->shape.hidden + channel;
            uint16_t *out = (uint16_t *)args->out + at;
            const uint16_t *const biases[2] = {
                args->bias[0] ? (const uint16_t *)args->bias[0] + at : NULL,
                args->bias[1] ? (const uint16_t *)args->bias[1] + at : NULL};
            if (whole)
                moe_weighted_sum(
                    out, (const uint16_t *)(call->base + plan->combine_inbox_at) + channel, rows,
                    plan->place_bytes / 2,
                    args->topk_weights ? args->topk_weights + (size_t)token * top_k : NULL, top_k,
                    present, biases);
            else
                moe_fill_with_nan(out);
        }
    }
}

#endif
