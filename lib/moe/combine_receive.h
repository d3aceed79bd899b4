/* Combine, second half. A warp takes a slice of a token, 512 bytes of each of its rows, and sums
 * them. A token that lacks a row is NaN, unless the caller chose to go on without that rank. */
#ifndef WB_MOE_COMBINE_RECEIVE_H
#define WB_MOE_COMBINE_RECEIVE_H

#include "places.h"
#include "rows.h"

#define MOE_AHEAD 2 /* slices that a warp prefetches */

/* What a rank has sent us; moe_rank_words() holds one for each. Also what becomes of a choice. */
typedef enum moe_answer {
    MOE_LEFT_OUT, /* masked by the caller's choice, or no expert: adds nothing */
    MOE_MISSING,  /* masked against the caller's will: NaN */
    MOE_WHOLE_ROWS,
    MOE_BAD_ROWS,  /* some did not fit its recv_x, or the choice is bad: NaN */
    MOE_STRAY_ROWS /* of another dispatch, so they may lie over anyone's */
} moe_answer;

MOE_RARE_FN moe_answer moe_judge_answer(const moe_call *call, moe_block block, uint32_t sender,
                                        bool arrived, const uint64_t *word, uint64_t expected)
{
    if (!arrived)
        return moe_may_leave_out(call, block, sender) ? MOE_LEFT_OUT : MOE_MISSING;
    const bool overflowed = wb_load64(word) == (expected | MOE_STAMP_OVERFLOWED);
    if (block.index == 0)
        moe_fail(call, overflowed ? MOE_PEER_OVERFLOW : MOE_OTHER_DISPATCH, sender, 0);
    return overflowed ? MOE_BAD_ROWS : MOE_STRAY_ROWS;
}

WB_DEVICE_FN moe_answer moe_await_answer(const moe_call *call, moe_block block, moe_turn turn,
                                         uint32_t sender)
{
    const uint64_t *word = &moe_peer_of(call, sender)->stamps[turn.side];
    const uint64_t expected = moe_stamp(turn, call->handle->exchange[MOE_DISPATCH]);
    const uint64_t early = wb_load64(word); /* safe before the arrival, since it names its round */
    const bool arrived = moe_has_arrived(call, block, sender, turn);
    if (MOE_SELDOM(!arrived || (early != expected && wb_load64(word) != expected)))
        return moe_judge_answer(call, block, sender, arrived, word, expected);
    return MOE_WHOLE_ROWS;
}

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

/* Fills the ranks' words. False if no row can be trusted. Synchronises the block. */
WB_DEVICE_FN bool moe_await_answers(const moe_call *call, moe_block block, moe_turn turn)
{
    bool damaged = false;
    FOR_THREADS (sender, call->plan.nranks, block) {
        const moe_answer answer = moe_await_answer(call, block, turn, sender);
        moe_rank_words(block)[sender] = answer;
        damaged |= answer != MOE_WHOLE_ROWS;
    }
    damaged = moe_block_any(damaged);
    moe_take_round(call, block, turn);
    return !MOE_SELDOM(damaged) || moe_contain_damage(call, block, turn);
}

WB_DEVICE_FN uint32_t moe_dispatched_expert(const moe_call *call, uint32_t token, uint32_t k)
{
    return ((const uint16_t *)(call->handle + 1))[token * call->plan.top_k + k] & ~MOE_UNSENT;
}

/* The k with which the dispatch sent the token to expert `id`. If none did, that is an error in
 * the combine's choice `k`, and it returns top_k. */
MOE_RARE_FN uint32_t moe_find_choice(const moe_call *call, uint32_t token, uint32_t k, int64_t id)
{
    const uint32_t top_k = (uint32_t)call->combine.top_k;
    MOE_ROLLED
    for (uint32_t other = 0; other < top_k && (uint64_t)id < call->plan.experts; other++)
        if (moe_dispatched_expert(call, token, other) == id)
            return other;
    moe_fail(call, MOE_NOT_DISPATCHED, token, k);
    return top_k;
}

/* What to do for the combine's choice k of a token, and if it is to be summed, its row. */
WB_DEVICE_FN moe_answer moe_find_row(const moe_call *call, moe_block block, moe_turn turn,
                                     uint32_t token, uint32_t k, bool has_moves, uint32_t *row)
{
    const moe_plan *plan = &call->plan;
    const uint32_t top_k = (uint32_t)call->combine.top_k,
                   dispatched = moe_dispatched_expert(call, token, k);
    const int64_t id = call->combine.topk_idx        ? call->combine.topk_idx[token * top_k + k]
                       : dispatched == MOE_NO_EXPERT ? -1
                                                     : (int64_t)dispatched;
    if (id == -1)
        return MOE_LEFT_OUT;
    if (MOE_SELDOM(id != dispatched || dispatched >= plan->experts) &&
        (k = moe_find_choice(call, token, k, id)) == top_k)
        return MOE_BAD_ROWS;
    const moe_answer answer =
        (moe_answer)moe_rank_words(block)[moe_divide((uint32_t)id, call->by_local_experts)];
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
        (call->handle->tokens == (uint32_t)args->tokens) & (call->handle->top_k == top_k);
    const bool has_moves =
        moe_state_of(call)->spares_used != 0; /* block 0 may move unread places meanwhile */
    if (moe_warp(block) < items) {
        moe_prefetch((const uint16_t *)(call->handle + 1) + first_token * plan->top_k);
        moe_prefetch(args->topk_weights + first_token * top_k);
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
        FOR_LANES (vector, moe_min(MOE_SLICE_BYTES / 2, plan->hidden - first) / 8, block) {
            const uint32_t channel = first + vector * 8;
            uint16_t *out = (uint16_t *)args->out + (size_t)token * plan->hidden + channel;
            if (whole)
                moe_weighted_sum(
                    out, (const uint16_t *)(call->base + plan->combine_inbox_at) + channel, rows,
                    plan->hidden, args->topk_weights + (size_t)token * top_k, top_k, present);
            else
                moe_fill_with_nan(out);
        }
    }
}

#endif
