/* Finding the rows of recv_x for a token that has come, and writing all that belongs to them.
 *
 * A ring's cell may be overwritten while we read it, if its writer has masked us. Every index from
 * a choice is therefore checked, so that it can reach only that sender's rows. */
#ifndef WB_MOE_DELIVERY_H
#define WB_MOE_DELIVERY_H

#include "common/outputs.h"

WB_DEVICE_FN uint32_t moe_local_expert(const moe_call *call, const moe_choice *choice)
{
    return choice->expert - call->rank * call->local_experts;
}

WB_DEVICE_FN uint32_t moe_nth_of(moe_range range, uint32_t nth)
{
    return nth < range.count ? range.first + nth : MOE_NOWHERE;
}

/* The row for a choice, or MOE_NOWHERE. By expert it also notes all that belongs to the row. */
WB_DEVICE_FN uint32_t moe_place_choice(const moe_call *call, moe_range *table, uint32_t sender,
                                       moe_choice choice, uint32_t token, uint32_t k)
{
    const wb_moe_dispatch_args *args = &call->dispatch;
    const uint32_t expert = moe_local_expert(call, &choice);
    if (expert >= call->local_experts)
        return MOE_NOWHERE;
    if (moe_is_by_rank(call))
        return moe_nth_of(*moe_sender_range(call, table, sender, MOE_ITS_TOKENS),
                          choice.positions[MOE_RANK_TOKENS]);
    const uint32_t row = moe_nth_of(*moe_range_in(call, table, sender, expert),
                                    choice.positions[MOE_EXPERT_CHOICES]),
                   nth = moe_nth_of(*moe_sender_range(call, table, sender, MOE_ITS_RETURNS),
                                    choice.positions[MOE_RANK_CHOICES]);
    if (row == MOE_NOWHERE)
        return row;
    const moe_return way_back = {row,
                                 (uint16_t)sender,
                                 (uint8_t)choice.nth,
                                 (uint8_t)choice.behind,
                                 token * call->plan.top_k + k,
                                 {choice.positions[MOE_RANK_TOKENS]}};
    if (nth != MOE_NOWHERE && moe_fills_handle(call))
        moe_returns_of(call)[nth] = way_back;
    if (args->src_info)
        args->src_info[row] = (int32_t)token;
    if (args->src_choice)
        args->src_choice[row] = (int32_t)k;
    if (args->flags & WB_MOE_CARRY_WEIGHTS)
        args->recv_weights[row] = choice.weight;
    return row;
}

/* A warp gets a bit for each of a token's choices that has a row. */
WB_DEVICE_FN uint32_t moe_placed_columns(moe_block block, const uint32_t *rows, uint32_t top_k)
{
    uint32_t columns = 0;
    MOE_ROLLED
    for (uint32_t first = 0; first < top_k; first += MOE_WARP) {
        const uint32_t k = first + moe_lane(block);
        columns |= moe_warp_ballot(k < top_k && rows[k] != MOE_NOWHERE) << first;
    }
    return columns;
}

/* Those of the columns whose rows get the token. By rank they all name one row. */
WB_DEVICE_FN uint32_t moe_distinct_columns(const moe_call *call, uint32_t columns)
{
    return moe_is_by_rank(call) ? columns & -columns : columns;
}

/* By rank: notes column k of a token's row, and with the first all else that belongs to the row. */
WB_DEVICE_FN void moe_note_column(const moe_call *call, uint32_t sender, moe_choice choice,
                                  uint32_t token, uint32_t k, const uint32_t *rows,
                                  uint32_t columns)
{
    const wb_moe_dispatch_args *args = &call->dispatch;
    const uint32_t first = moe_lowest_bit(columns), row = rows[first],
                   expert = moe_local_expert(call, &choice);
    const bool ours = expert < call->local_experts;
    const size_t at = (size_t)row * (uint32_t)args->top_k + k;
    if (args->recv_topk_idx)
        args->recv_topk_idx[at] = ours ? (int64_t)expert : -1;
    if (args->flags & WB_MOE_CARRY_WEIGHTS)
        args->recv_weights[at] = ours || args->flags & WB_MOE_ALL_WEIGHTS ? choice.weight : 0;
    const moe_return way_back = {row,      (uint16_t)sender, 0, 0, token * call->plan.top_k + first,
                                 {columns}};
    if (k == 0 && moe_fills_handle(call))
        moe_returns_of(call)[row] = way_back;
    if (k == 0 && args->src_info)
        args->src_info[row] = (int32_t)token;
}

/* One word of a token's scales, as recv_scales has them; 0 past the last. */
WB_DEVICE_FN uint32_t moe_scale_word(const moe_call *call, const char *token, uint32_t word)
{
    const uint32_t *scales = (const uint32_t *)(token + moe_scales_at(call->row_bytes));
    if (call->dispatch.format != WB_MOE_FP8_UE8M0)
        return word < call->scales ? scales[word] : 0;
    uint32_t bits = 0;
    for (uint32_t byte = 0; byte < 4; byte++)
        bits |= 4 * word + byte < call->sent_scales ? scales[4 * word + byte] >> 23 << 8 * byte : 0;
    return bits;
}

/* A warp holds two words of scales in each lane. It loads the first of them before the token's
 * values, so that it waits for both at once. */
typedef struct moe_scale_words {
    uint32_t low, high;
} moe_scale_words;

WB_DEVICE_FN moe_scale_words moe_load_scales(const moe_call *call, moe_block block,
                                             const char *token, uint32_t first)
{
    const moe_scale_words words = {moe_scale_word(call, token, first + moe_lane(block)),
                                   moe_scale_word(call, token, first + MOE_WARP + moe_lane(block))};
    return words;
}

WB_DEVICE_FN void moe_store_scales(const moe_call *call, moe_block block, const char *token,
                                   moe_scale_words words, const uint32_t *rows, uint32_t wanted)
{
    MOE_ROLLED
    for (uint32_t first = 0; first < call->scales; first += 2 * MOE_WARP) {
        if (first)
            words = moe_load_scales(call, block, token, first);
        const uint32_t low = first + moe_lane(block), high = low + MOE_WARP;
        MOE_ROLLED
        for (uint32_t rest = wanted; rest; rest &= rest - 1) {
            size_t stride;
            uint32_t *to = moe_scales_of_row(call, rows[moe_lowest_bit(rest)], &stride);
            if (low < call->scales)
                to[low * stride] = words.low;
            if (high < call->scales)
                to[high * stride] = words.high;
        }
    }
}

#endif
