/* Writing a dispatch's outputs in any layout, by its table. */
#ifndef WB_MOE_OUTPUTS_H
#define WB_MOE_OUTPUTS_H

#include "common/rows.h"
#include "common/table.h"

/* By rank these are no rows of recv_x, but those that the expert would have. */
WB_DEVICE_FN moe_range moe_rows_of_expert(const moe_call *call, moe_range *table, uint32_t expert)
{
    const moe_range first = *moe_range_in(call, table, 0, expert),
                    last = *moe_range_in(call, table, call->plan.nranks - 1, expert);
    const moe_range all = {first.first, last.first + last.count - first.first};
    return all;
}

/* A row's first scale, and the words between its scales. */
WB_DEVICE_FN uint32_t *moe_scales_of_row(const moe_call *call, uint32_t row, size_t *stride)
{
    uint32_t *all = (uint32_t *)call->dispatch.recv_scales;
    if (call->shape.layout == WB_MOE_PADDED) {
        const uint32_t rows = moe_padded_rows(call), expert = moe_divide(row, call->by_padded_rows);
        *stride = rows;
        return all + (size_t)expert * call->scales * rows + (row - expert * rows);
    }
    *stride = call->dispatch.recv_scales_stride ? (size_t)call->dispatch.recv_scales_stride : 1;
    return all + (size_t)row * (call->dispatch.recv_scales_stride ? 1 : call->scales);
}

/* One block writes the counts and offsets. Without a table there are no rows. */
WB_DEVICE_FN void moe_publish_counts(const moe_call *call, moe_block block, moe_range *table)
{
    const wb_moe_dispatch_args *args = &call->dispatch;
    const moe_range none = {0, 0};
    FOR_THREADS (expert, call->local_experts, block) {
        const moe_range all = table ? moe_rows_of_expert(call, table, expert) : none;
        if (args->recv_count)
            args->recv_count[expert] = (int32_t)all.count;
        if (args->cumulative_count)
            args->cumulative_count[expert] += (int32_t)all.count;
        if (args->expert_end)
            args->expert_end[expert] = (int32_t)(all.first + all.count);
    }
    FOR_THREADS (i, args->layout_range ? call->shape.experts : 0, block) {
        const uint32_t expert = moe_divide(i, call->by_ranks),
                       origin = table && call->shape.layout == WB_MOE_PADDED
                                    ? expert * moe_padded_rows(call)
                                    : 0;
        const moe_range range =
            table ? *moe_range_in(call, table, i - expert * call->plan.nranks, expert) : none;
        args->layout_range[i] = (int64_t)(range.first - origin) << 32 | range.count;
    }
    FOR_THREADS (sender, args->rank_end ? call->plan.nranks : 0, block) {
        const moe_range tokens =
            table ? *moe_sender_range(call, table, sender, MOE_ITS_TOKENS) : none;
        args->rank_end[sender] = (int32_t)(tokens.first + tokens.count);
    }
}

/* A warp overwrites a row that holds no token, with its scales and weights. */
WB_DEVICE_FN void moe_blank_row(const moe_call *call, moe_block block, uint32_t row,
                                uint64_t pattern)
{
    const wb_moe_dispatch_args *args = &call->dispatch;
    const uint32_t columns = moe_is_by_rank(call) ? (uint32_t)args->top_k : 1;
    moe_fill_row(block, (char *)args->recv_x + (size_t)row * call->row_bytes, call->row_bytes,
                 pattern);
    FOR_LANES (word, call->scales, block) {
        size_t stride;
        uint32_t *scales = moe_scales_of_row(call, row, &stride);
        scales[word * stride] = (uint32_t)pattern;
    }
    FOR_LANES (k, columns, block) {
        if (args->flags & WB_MOE_CARRY_WEIGHTS)
            args->recv_weights[(size_t)row * columns + k] = moe_float((uint32_t)pattern);
        if (args->recv_topk_idx)
            args->recv_topk_idx[(size_t)row * columns + k] = -1;
    }
    if (moe_lane(block) == 0 && args->src_info)
        args->src_info[row] = -1;
    if (moe_lane(block) == 0 && args->src_choice)
        args->src_choice[row] = -1;
}

/* The nth of `warps` that share the work sets the words from `first` up to `end` to -1. */
WB_DEVICE_FN void moe_mark_unused(moe_block block, uint32_t nth, uint32_t warps, int32_t *words,
                                  size_t first, size_t end)
{
    MOE_ROLLED
    for (size_t at = first + nth * MOE_WARP + moe_lane(block); words && at < end;
         at += warps * MOE_WARP)
        words[at] = -1;
}

/* The nth of MOE_PADDING_WARPS deals with the unused rows behind an expert's. */
WB_DEVICE_FN void moe_pad_expert(const moe_call *call, moe_block block, moe_range *table,
                                 uint32_t expert, uint32_t nth)
{
    const wb_moe_dispatch_args *args = &call->dispatch;
    const moe_range rows = moe_rows_of_expert(call, table, expert);
    const uint32_t used = rows.first + rows.count,
                   end = call->shape.layout == WB_MOE_PADDED
                             ? rows.first + moe_padded_rows(call)
                             : moe_min(moe_round_up(used, call->shape.alignment),
                                       call->shape.capacity);
    moe_mark_unused(block, nth, MOE_PADDING_WARPS, args->src_info, used, end);
    moe_mark_unused(block, nth, MOE_PADDING_WARPS, args->src_choice, used, end);
    MOE_ROLLED
    for (uint32_t row = used + nth; args->flags & WB_MOE_ZERO_PADDING && row < end;
         row += MOE_PADDING_WARPS)
        moe_blank_row(call, block, row, 0);
}

/* Deals with the rows that no token goes to. All warps of a kernel call it. */
WB_DEVICE_FN void moe_pad(const moe_call *call, moe_block block, moe_range *table)
{
    const wb_moe_dispatch_args *args = &call->dispatch;
    /* The last warps have the least else to do. */
    const uint32_t warps = moe_warps(block), warp = warps - 1 - moe_warp(block);
    if (!args->src_info && !args->src_choice && !(args->flags & WB_MOE_ZERO_PADDING))
        return;
    MOE_ROLLED
    for (uint32_t i = warp; !moe_is_by_rank(call) && i < call->local_experts * MOE_PADDING_WARPS;
         i += warps)
        moe_pad_expert(call, block, table, i / MOE_PADDING_WARPS, i % MOE_PADDING_WARPS);
    if (call->shape.layout == WB_MOE_PADDED)
        return;
    const moe_range last =
        moe_is_by_rank(call) ? *moe_sender_range(call, table, call->plan.nranks - 1, MOE_ITS_TOKENS)
                             : moe_rows_of_expert(call, table, call->local_experts - 1);
    const size_t used = moe_round_up(last.first + last.count,
                                     moe_is_by_rank(call) ? 1 : call->shape.alignment),
                 capacity = call->shape.capacity, id_words = 2 * (size_t)args->top_k;
    moe_mark_unused(block, warp, warps, args->src_info, used, capacity);
    moe_mark_unused(block, warp, warps, args->src_choice, used, capacity);
    if (args->flags & WB_MOE_ZERO_PADDING)
        moe_mark_unused(block, warp, warps, (int32_t *)args->recv_topk_idx, used * id_words,
                        capacity * id_words);
}

#endif
