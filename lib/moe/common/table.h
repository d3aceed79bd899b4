/* From the senders' counts, a block works out which rows of recv_x each gets: the *table*, which
 * handle.h lays out. It lies in the block's workspace. moe_rank_words() is 0 for masked senders. */
#ifndef WB_MOE_TABLE_H
#define WB_MOE_TABLE_H

#include "common/letters.h"

WB_DEVICE_FN uint32_t moe_padded_rows(const moe_call *call)
{
    return call->by_padded_rows.value;
}

WB_DEVICE_FN uint32_t moe_announced(const moe_call *call, moe_block block, moe_turn turn,
                                    uint32_t sender, uint32_t expert)
{
    return moe_rank_words(block)[sender]
               ? ((const uint32_t *)(moe_letter_from(call, turn, sender) + 1))[expert]
               : 0;
}

/* The part of a range that lies below `limit`. */
WB_DEVICE_FN moe_range moe_clip(uint32_t first, uint32_t count, uint32_t limit)
{
    const moe_range range = {moe_min(first, limit), moe_min(count, limit - moe_min(first, limit))};
    return range;
}

WB_DEVICE_FN uint32_t moe_sum_column(const moe_call *call, moe_range *table, uint32_t column)
{
    uint32_t sum = 0;
    MOE_BY_FOURS
    for (uint32_t sender = 0; sender < call->plan.nranks; sender++)
        sum += moe_range_in(call, table, sender, column)->count;
    return sum;
}

/* Lays one column's ranges end to end, and returns where they would end without the limit. */
WB_DEVICE_FN uint32_t moe_stack_column(const moe_call *call, moe_range *table, uint32_t column,
                                       uint32_t row, uint32_t limit)
{
    MOE_BY_FOURS
    for (uint32_t sender = 0; sender < call->plan.nranks; sender++) {
        moe_range *range = moe_range_in(call, table, sender, column);
        const uint32_t count = range->count;
        *range = moe_clip(row, count, limit);
        row += count;
    }
    return row;
}

/* A warp places the experts, a lane for each. */
WB_DEVICE_FN void moe_place_experts(const moe_call *call, moe_block block, moe_range *table)
{
    const bool padded = call->shape.layout == WB_MOE_PADDED;
    uint32_t rows = 0, most = 0, fullest = 0;
    MOE_ROLLED
    for (uint32_t first = 0; first < call->local_experts; first += MOE_WARP) {
        const uint32_t expert = first + moe_lane(block);
        const bool exists = expert < call->local_experts;
        const uint32_t room = !exists  ? 0
                              : padded ? moe_padded_rows(call)
                                       : moe_round_up(moe_sum_column(call, table, expert),
                                                      call->shape.alignment),
                       start = padded ? expert * room : rows + moe_warp_sum_before(room, block),
                       limit = padded                 ? start + room
                               : moe_is_by_rank(call) ? MOE_NOWHERE
                                                      : call->shape.capacity,
                       count =
                           exists ? moe_stack_column(call, table, expert, start, limit) - start : 0;
        fullest = count > most ? expert : fullest;
        most = moe_max(most, count);
        rows += moe_warp_sum(room);
    }
    /* Only repeated choices can give a padded expert more than its room. */
    const uint32_t needed = padded ? moe_warp_max(most) : rows,
                   culprit = padded ? moe_warp_max(most == needed ? fullest : 0) : 0;
    if (moe_lane(block) == 0 && !moe_is_by_rank(call)) {
        block.scratch->rows_needed = needed;
        block.scratch->fullest_expert = call->rank * call->local_experts + culprit;
    }
}

/* Fills the block's table, and says in the scratch what room that needs. Synchronises the block. */
WB_DEVICE_FN moe_range *moe_lay_out_rows(const moe_call *call, moe_block block, moe_turn turn)
{
    moe_range *table = (moe_range *)moe_workspace(&call->plan, block);
    FOR_THREADS (i, call->shape.experts + call->plan.nranks, block) {
        if (i < call->shape.experts) {
            const uint32_t sender = moe_rank_of(call, i), expert = i - sender * call->local_experts;
            moe_range_in(call, table, sender, expert)->count =
                moe_announced(call, block, turn, sender, expert);
            continue;
        }
        const uint32_t sender = i - call->shape.experts;
        const moe_letter *letter = moe_letter_from(call, turn, sender);
        const bool present = moe_rank_words(block)[sender];
        const uint32_t tokens = present ? letter->tokens : 0,
                       choices = present ? letter->choices : 0;
        moe_sender_range(call, table, sender, MOE_ITS_TOKENS)->count = tokens;
        moe_sender_range(call, table, sender, MOE_ITS_RETURNS)->count =
            moe_is_by_rank(call) ? tokens : choices;
    }
    wb_scope_sync(WB_BLOCK);
    /* By rank, only the block that publishes the counts needs the experts. */
    if (block.thread < MOE_WARP && (!moe_is_by_rank(call) || block.index == block.count - 1))
        moe_place_experts(call, block, table);
    if (moe_leads_warp(block, MOE_BLOCK_WARPS - 1)) {
        const uint32_t tokens =
            moe_stack_column(call, table, call->local_experts + MOE_ITS_TOKENS, 0,
                             moe_is_by_rank(call) ? call->shape.capacity : MOE_NOWHERE);
        if (moe_is_by_rank(call))
            block.scratch->rows_needed = tokens;
    }
    if (moe_leads_warp(block, MOE_BLOCK_WARPS - 2))
        block.scratch->returns = moe_stack_column(
            call, table, call->local_experts + MOE_ITS_RETURNS, 0, call->in_handle.most_returns);
    wb_scope_sync(WB_BLOCK);
    return table;
}

/* One block copies its table into the handle. If rows had to be dropped, it reports that, and
 * leaves no returns: the tokens' ranks will use none. */
WB_DEVICE_FN void moe_keep_table(const moe_call *call, moe_block block, const moe_range *table)
{
    FOR_THREADS (i, call->shape.experts + MOE_FURTHER_RANGES * call->plan.nranks, block)
        moe_table_of(call)[i] = table[i];
    if (block.thread != 0)
        return;
    const bool padded = call->shape.layout == WB_MOE_PADDED;
    const uint32_t needed = block.scratch->rows_needed,
                   expert = padded ? block.scratch->fullest_expert : 0;
    const bool fits = needed <= (padded ? moe_padded_rows(call) : call->shape.capacity);
    call->handle->returns = fits ? block.scratch->returns : 0;
    if (MOE_SELDOM(!fits)) {
        call->handle->flaws = MOE_STAMP_OVERFLOWED;
        call->handle->overflow = (uint64_t)expert << 32 | needed;
        moe_fail(call, MOE_OVERFLOW, expert, needed);
    }
}

#endif
