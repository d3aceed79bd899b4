/* What a combine sends. Each of the experts' rows goes back to the place of its token and k on the
 * token's rank. The handle lists these *returns*. With early sums, a token's rows here go back as
 * one, to the place of the first. Weights that are carried follow the row. */
#ifndef WB_MOE_RETURNS_H
#define WB_MOE_RETURNS_H

#include "inbox/places.h"

WB_DEVICE_FN bool moe_sums_early(const moe_call *call)
{
    return call->combine.sum == WB_MOE_EARLY && !moe_is_by_rank(call);
}

/* The row of the target's inbox for a return. Valid only within a part. */
WB_DEVICE_FN uint32_t moe_target_of(const moe_call *call, moe_block block, moe_turn turn,
                                    moe_return way_back)
{
    if (MOE_SELDOM(way_back.place == MOE_NOWHERE))
        return MOE_NOWHERE;
    return moe_inbox_row(call, way_back.rank, turn,
                         way_back.place - (moe_sums_early(call) ? way_back.behind : 0),
                         moe_counters(&call->plan, block)[way_back.rank]);
}

/* How many returns, from the nth on, go back as one row. 0 if an earlier one stands for it. */
WB_DEVICE_FN uint32_t moe_count_terms(const moe_call *call, uint32_t nth, uint32_t returns)
{
    if (!moe_sums_early(call))
        return 1;
    uint32_t count = 0;
    while (nth + count < returns && moe_returns_of(call)[nth + count].nth == count)
        count++;
    return count;
}

/* A warp writes the weights behind a row that stands for `count` returns: one for each k, which is
 * 0 unless one of them has it. */
WB_DEVICE_FN void moe_write_weights(const moe_call *call, moe_block block, char *row,
                                    uint32_t first, uint32_t count)
{
    const wb_moe_combine_args *args = &call->combine;
    const moe_return *terms = moe_returns_of(call) + first;
    FOR_LANES (k, call->plan.top_k, block) {
        float weight = 0;
        if (moe_is_by_rank(call) && k < (uint32_t)args->top_k &&
            (args->flags & WB_MOE_ALL_WEIGHTS || terms->columns >> k & 1))
            weight = args->row_weights[(size_t)terms->row * (uint32_t)args->top_k + k];
        MOE_ROLLED
        for (uint32_t i = 0; !moe_is_by_rank(call) && i < count; i++)
            if (terms[i].place % call->plan.top_k == k)
                weight = args->row_weights[terms[i].row];
        ((float *)(row + call->row_bytes))[k] = weight;
    }
}

#endif
