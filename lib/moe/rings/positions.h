/* Numbering a sender's choices, in time that is linear in them.
 *
 * The tokens are cut into *segments*, and a warp counts each into its own row of tallies. That
 * gives positions within the segment. One block then turns each row into the sum of those before
 * it, and the task that sends a token adds its segment's. The row after the last holds the totals.
 */
#ifndef WB_MOE_POSITIONS_H
#define WB_MOE_POSITIONS_H

#include "common/choices.h"
#include "rings/cells.h"

WB_DEVICE_FN uint32_t *moe_tallies_of(const moe_call *call, uint32_t segment)
{
    return (uint32_t *)(call->base + call->plan.tallies_at) + segment * moe_columns(call);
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
    for (uint32_t first = segment * length * top_k; first < end;
         first += moe_choices_at_once(call)) {
        const uint32_t index = first + moe_lane(block);
        moe_choice choice = moe_read_choices(call, block, first, end, call->relays);
        moe_number_choice(call, block, tallies, &choice, MOE_ORDERS);
        if (index < moe_min(end, first + moe_choices_at_once(call)) &&
            !(call->dispatch.flags & MOE_ONLY_COUNTS))
            moe_choices_of(call)[index] = choice;
    }
}

#define MOE_SEGMENTS_AT_ONCE 32 /* whose loads a thread has in flight */

/* One block calls it. */
WB_DEVICE_FN void moe_sum_segments(const moe_call *call, moe_block block)
{
    const size_t columns = moe_columns(call);
    FOR_THREADS (column, columns, block) {
        uint32_t *tallies = moe_tallies_of(call, 0) + column, sum = 0;
        MOE_ROLLED
        for (int left = (int)call->segments; left > 0; left -= MOE_SEGMENTS_AT_ONCE) {
            uint32_t counts[MOE_SEGMENTS_AT_ONCE];
            for (int i = 0; i < MOE_SEGMENTS_AT_ONCE; i++)
                counts[i] = i < left ? tallies[i * columns] : 0;
            for (int i = 0; i < MOE_SEGMENTS_AT_ONCE && i < left; i++, tallies += columns) {
                *tallies = sum;
                sum += counts[i];
            }
        }
        *tallies = sum;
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
