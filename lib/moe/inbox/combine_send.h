/* Combine, first half. Warps store strips of the returns at mapped ranks; pool.h serves the others.
 */
#ifndef WB_MOE_COMBINE_SEND_H
#define WB_MOE_COMBINE_SEND_H

#include "common/answers.h"
#include "common/rows.h"
#include "common/strips.h"
#include "inbox/parts.h"
#include "inbox/pool.h"

#define MOE_SLICES_PER_PART 16 /* with fewer, a part is not worth its fence */
#define MOE_RETURNS_AT_ONCE 24 /* with the rest of the last one's token, a warp's load at top-8 */
#define MOE_NO_RETURNS (~0u)

/* By rank the rows go the same way whatever the sum. */
WB_DEVICE_FN uint32_t moe_inbox_mode(const moe_call *call)
{
    return moe_combine_mode(call) & ~(moe_is_by_rank(call) ? (uint32_t)MOE_STAMP_EARLY : 0);
}

WB_DEVICE_FN uint32_t moe_count_returns(const moe_call *call)
{
    const uint64_t returns = call->handle->returns;
    /* & and not &&, so that the loads overlap. */
    const bool has_columns = !moe_carries_weights(call) |
                             (call->handle->top_k == (uint32_t)call->combine.top_k),
               usable = moe_handle_is_filled(call) & (returns <= call->in_handle.most_returns) &
                        has_columns;
    return usable ? (uint32_t)returns : MOE_NO_RETURNS;
}

/* NULL unless the return's rank is mapped, and has a row for it. */
WB_DEVICE_FN char *moe_mapped_target(const moe_call *call, moe_block block, moe_turn turn,
                                     moe_return way_back)
{
    const uint64_t mapped = moe_rank_words(block)[way_back.rank];
    const uint32_t target =
        mapped > MOE_QUEUED ? moe_target_of(call, block, turn, way_back) : MOE_NOWHERE;
    return target == MOE_NOWHERE ? NULL : (char *)mapped + moe_inbox_row_at(&call->plan, target);
}

/* A warp stores a slice for mapped ranks, of the sums that begin in the strip. */
WB_DEVICE_FN void moe_return_strip(const moe_call *call, moe_block block, moe_turn turn,
                                   moe_strip strip, uint32_t returns)
{
    const bool sums = moe_sums_early(call);
    moe_list *list = moe_list_of(&call->plan, block);
    MOE_ROLLED
    for (uint32_t first = strip.first; first < strip.end; first += MOE_RETURNS_AT_ONCE) {
        const uint32_t end = moe_min(first + MOE_RETURNS_AT_ONCE, strip.end),
                       reach = sums ? moe_min(end + call->plan.top_k - 1, returns) : end;
        uint32_t terms = 0;
        MOE_ROLLED
        for (uint32_t next = first; next < reach; next += MOE_WARP) {
            const uint32_t nth = moe_min(next + moe_lane(block), reach - 1);
            const moe_return way_back = moe_returns_of(call)[nth];
            const uint32_t begins = nth - (sums ? way_back.nth : 0);
            char *to = next + moe_lane(block) < reach && begins >= first && begins < end
                           ? moe_mapped_target(call, block, turn, way_back)
                           : NULL;
            terms = moe_extend_list(block, list, terms, to, moe_row_of(call, way_back.row), 1,
                                    MOE_NOBODY);
        }
        moe_sum_list(block, list, terms, strip.offset, strip.bytes, !sums);
    }
}

MOE_RARE_FN void moe_return_weights_to_mapped(const moe_call *call, moe_block block, moe_turn turn,
                                              uint32_t returns)
{
    for (uint32_t nth = moe_warp(block); nth < returns; nth += moe_warps(block)) {
        const uint32_t count = moe_count_terms(call, nth, returns);
        char *row = moe_mapped_target(call, block, turn, moe_returns_of(call)[nth]);
        if (row && count)
            moe_write_weights(call, block, row, nth, count);
    }
}

/* Fetches the warp's first rows into the L2 cache, while the first warp takes the ticket. */
WB_DEVICE_FN void moe_prefetch_returns(const moe_call *call, moe_block part, uint32_t returns)
{
    moe_strip strip;
    if (part.index >= part.count ||
        !moe_strip_at(call, moe_warp(part), moe_strip_length(call, moe_warps(part), returns),
                      returns, &strip))
        return;
    FOR_LANES (i, moe_min(strip.end - strip.first, MOE_TERMS_AT_ONCE), part)
        moe_prefetch_alone(moe_row_of(call, moe_returns_of(call)[strip.first + i].row) +
                               strip.offset,
                           strip.bytes);
}

WB_DEVICE_FN void moe_return_rows(const moe_call *call, moe_block part)
{
    if (!moe_may_send_part(call, part, MOE_COMBINE))
        return;
    const uint32_t returns = part.scratch->returns;
    const moe_turn turn = moe_turn_of_send(part, MOE_COMBINE);
    const uint64_t stamp = moe_stamp(turn) | part.scratch->stamp;
    if (part.index == 0 && part.thread == 0)
        call->handle->exchange[MOE_COMBINE] = moe_exchange_of(turn) + 1;
    if (part.any_queued)
        moe_return_to_queued(call, part, turn, returns, part.scratch->cautious);
    const uint32_t length = moe_strip_length(call, moe_warps(part), returns);
    moe_strip strip;
    MOE_ROLLED
    for (uint32_t nth = moe_warp(part); moe_strip_at(call, nth, length, returns, &strip);
         nth += moe_warps(part))
        moe_return_strip(call, part, turn, strip, returns);
    if (moe_carries_weights(call))
        moe_return_weights_to_mapped(call, part, turn, returns);
    if (!moe_end_block(call, part, turn, stamp))
        return;
    const uint32_t cautious = part.scratch->any_cautious;
    if (MOE_SELDOM(cautious && cautious != part.count))
        moe_return_to_queued_alone(call, part, turn, returns);
    moe_signal_all_queued(call, part, turn, stamp, cautious);
}

/* Only the handle knows how many rows there are. If one block has a warp for each, it posts them
 * sooner than several could and count themselves. */
WB_DEVICE_FN uint32_t moe_parts_for(const moe_call *call, moe_block block, uint32_t returns)
{
    if (returns == MOE_NO_RETURNS)
        return 0;
    return block.any_queued && returns <= MOE_BLOCK_WARPS
               ? 1
               : moe_min(call->parts, returns * call->by_slices.value / MOE_SLICES_PER_PART + 1);
}

/* Returns the block's own part, and leaves the returns in the scratch. If the handle is bad, this
 * round will never be whole, so the ranks are out of step with us until a reset. */
WB_DEVICE_FN moe_block moe_begin_combine(const moe_call *call, moe_block block)
{
    moe_begin_parts(call, block, MOE_COMBINE);
    if (moe_is_spared_the_ticket(block)) {
        const uint32_t guess = moe_warp(block) * (64 / (uint32_t)sizeof(moe_return));
        if (moe_lane(block) == 0 &&
            guess < moe_min(call->in_handle.most_returns, call->plan.places + 64))
            moe_prefetch(moe_returns_of(call) + guess);
        const uint32_t returns = moe_count_returns(call);
        if (moe_leads_warp(block, 1)) {
            block.scratch->returns = returns;
            block.scratch->stamp =
                moe_combine_stamp_of(call) | moe_inbox_mode(call) | call->handle->flaws;
        }
        moe_prefetch_returns(call, moe_first_part(block, moe_parts_for(call, block, returns)),
                             returns);
    }
    wb_scope_sync(WB_BLOCK);
    if (MOE_SELDOM(block.scratch->returns == MOE_NO_RETURNS) && block.index == 0)
        moe_refuse_handle(call, block);
    return moe_first_part(block, moe_parts_for(call, block, block.scratch->returns));
}

#endif
