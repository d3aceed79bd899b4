/* The receiver's task in a dispatch: it loads each token of a chunk that it wants once, from the
 * sender's stage or from its relay, and stores it in each of that token's rows.
 *
 * A cell may be overwritten while we read it, if its writer has masked us. Every index from a cell
 * is therefore checked, so that it can reach only that sender's rows. dispatch.h blanks those. */
#ifndef WB_MOE_DELIVER_H
#define WB_MOE_DELIVER_H

#include "rings/bulk.h"
#include "rings/sources.h"

/* One thread waits for a chunk, or leaves the sender's tokens. */
WB_DEVICE_FN bool moe_await_chunk(const moe_call *call, moe_block block, moe_turn turn,
                                  uint32_t sender, const moe_source *source, moe_chunk chunk)
{
    const bool staged = source->holder == sender;
    const moe_need need = {&moe_mark_of(call, turn, source->holder, sender, chunk.cell)->filled,
                           moe_serial(turn, chunk.nth), source->holder, 0,
                           staged ? MOE_NOBODY : sender};
    if (MOE_SELDOM(moe_has_left(call, turn, call->rank, sender)))
        return false;
    if (block.any_queued && !staged && source->holder == call->rank && !source->readers
            ? moe_await_signal(call, turn, sender, chunk.nth, chunk.cell)
            : moe_await(call, turn, need))
        return true;
    /* If the relay found the sender late, the fault is not the relay's. */
    if (!staged && !moe_is_masked(call, source->holder) &&
        moe_has_left(call, turn, source->holder, sender) & MOE_LEFT_AS_LATE)
        moe_give_up(call, sender);
    moe_leave(call, turn, sender);
    return false;
}

WB_DEVICE_FN uint32_t moe_local_expert(const moe_call *call, const moe_choice *choice)
{
    return choice->expert - call->rank * call->local_experts;
}

WB_DEVICE_FN uint32_t moe_nth_of(moe_range range, uint32_t nth)
{
    return nth < range.count ? range.first + nth : MOE_NOWHERE;
}

/* The row for a choice, or MOE_NOWHERE. By expert it also notes all that belongs to the row. */
WB_DEVICE_FN uint32_t moe_place_choice(const moe_call *call, uint32_t sender, moe_choice choice,
                                       uint32_t token, uint32_t k)
{
    const wb_moe_dispatch_args *args = &call->dispatch;
    const uint32_t expert = moe_local_expert(call, &choice);
    if (expert >= call->local_experts)
        return MOE_NOWHERE;
    const moe_account *account = moe_account_of(call, sender);
    if (moe_is_by_rank(call))
        return choice.first_on_rank ? moe_nth_of(account->rows, choice.positions[MOE_RANK_TOKENS])
                                    : MOE_NOWHERE;
    const uint32_t row = moe_nth_of(*moe_range_of(call, expert, sender),
                                    choice.positions[MOE_EXPERT_CHOICES]),
                   nth = moe_fills_handle(call)
                             ? moe_nth_of(account->returns, choice.positions[MOE_RANK_CHOICES])
                             : MOE_NOWHERE;
    if (row == MOE_NOWHERE)
        return row;
    const moe_return way_back = {
        row, sender, token * call->plan.top_k + k, {choice.positions[MOE_RANK_TOKENS]}};
    if (nth != MOE_NOWHERE)
        moe_returns_of(call)[nth] = way_back;
    if (args->src_info)
        args->src_info[row] = (int32_t)token;
    if (args->src_choice)
        args->src_choice[row] = (int32_t)k;
    if (args->flags & WB_MOE_CARRY_WEIGHTS)
        args->recv_weights[row] = choice.weight;
    return row;
}

/* By rank: notes column k of a token's row. `rows` has the row at the token's first k here. */
WB_DEVICE_FN void moe_note_column(const moe_call *call, const uint32_t *rows,
                                  const moe_choice *choice, uint32_t token, uint32_t k)
{
    const wb_moe_dispatch_args *args = &call->dispatch;
    uint32_t row = MOE_NOWHERE;
    MOE_ROLLED
    for (uint32_t other = 0; other < (uint32_t)args->top_k; other++)
        row = moe_min(row, rows[other]);
    if (row == MOE_NOWHERE)
        return;
    const uint32_t expert = moe_local_expert(call, choice);
    const bool ours = expert < call->local_experts;
    const size_t at = (size_t)row * (uint32_t)args->top_k + k;
    if (args->recv_topk_idx)
        args->recv_topk_idx[at] = ours ? (int64_t)expert : -1;
    if (args->flags & WB_MOE_CARRY_WEIGHTS)
        args->recv_weights[at] = ours || args->flags & WB_MOE_ALL_WEIGHTS ? choice->weight : 0;
    if (args->src_info && k == 0)
        args->src_info[row] = (int32_t)token;
}

/* Notes in the handle what a combine must know of a token. */
WB_DEVICE_FN void moe_note_entry(const moe_call *call, uint32_t sender, const moe_source *source,
                                 const moe_choice *choices, uint32_t token)
{
    uint32_t columns = 0, node_position = 0;
    uint64_t positions = 0;
    MOE_ROLLED
    for (uint32_t k = 0; k < source->top_k; k++) {
        const uint64_t bit =
            call->relays ? moe_position_bit(call, moe_rank_of(call, choices[k].expert)) : 0;
        columns |= (uint32_t)(moe_local_expert(call, &choices[k]) < call->local_experts) << k;
        positions |= bit;
        node_position = bit ? choices[k].positions[MOE_NODE_TOKENS] : node_position;
    }
    const moe_account *account = moe_account_of(call, sender);
    const uint32_t k = columns ? moe_lowest_bit(columns) : 0,
                   position =
                       choices[k]
                           .positions[moe_is_by_rank(call) ? MOE_RANK_TOKENS : MOE_RANK_CHOICES],
                   nth = moe_nth_of(account->returns, position),
                   returns = moe_is_by_rank(call) ? columns != 0 : moe_count_bits(columns);
    const moe_entry entry = {positions, nth, returns & 0xff, node_position & 0xffffff};
    *moe_entry_of(call, sender, token) = entry;
    const moe_return way_back = {
        account->rows.first + position, sender, token * call->plan.top_k + k, {columns}};
    if (moe_is_by_rank(call) && columns && nth != MOE_NOWHERE)
        moe_returns_of(call)[nth] = way_back;
}

/* Leaves each choice's row on the warp's desk. */
WB_DEVICE_FN void moe_place_chunk(const moe_call *call, moe_block block, uint32_t sender,
                                  const moe_source *source, moe_chunk chunk)
{
    const moe_choice *choices = moe_choices_in(source, chunk);
    const uint32_t top_k = source->top_k;
    uint32_t *rows = moe_desk_of(block)->words;
    FOR_LANES (i, chunk.tokens * top_k, block)
        rows[i] =
            moe_place_choice(call, sender, choices[i], chunk.first_token + i / top_k, i % top_k);
    wb_scope_sync(WB_WARP);
    FOR_LANES (i, moe_is_by_rank(call) ? chunk.tokens * top_k : 0, block)
        moe_note_column(call, rows + i - i % top_k, &choices[i], chunk.first_token + i / top_k,
                        i % top_k);
    FOR_LANES (nth, moe_fills_handle(call) ? chunk.tokens : 0, block)
        moe_note_entry(call, sender, source, choices + nth * top_k, chunk.first_token + nth);
    wb_scope_sync(WB_WARP);
}

WB_DEVICE_FN void moe_deliver_token(const moe_call *call, moe_block block, const moe_source *source,
                                    moe_chunk chunk, uint32_t nth)
{
    const uint32_t *rows = moe_desk_of(block)->words + nth * source->top_k;
    uint32_t wanted = 0;
    MOE_ROLLED
    for (uint32_t first = 0; first < source->top_k; first += MOE_WARP) {
        const uint32_t k = first + moe_lane(block);
        wanted |= moe_warp_ballot(k < source->top_k && rows[k] != MOE_NOWHERE) << first;
    }
    if (!wanted)
        return;
    const char *token = moe_token_in(source, chunk, nth);
    moe_copy_token(call, block, rows, wanted,
                   source->x ? source->x + (size_t)(chunk.first_token + nth) * call->row_bytes
                             : token);
    MOE_ROLLED
    for (; wanted && call->scales; wanted &= wanted - 1) {
        size_t stride;
        uint32_t *scales = moe_scales_of_row(call, rows[moe_lowest_bit(wanted)], &stride);
        moe_store_scales(call, block, token, scales, stride);
    }
}

WB_DEVICE_FN void moe_deliver_chunk(const moe_call *call, moe_block block, moe_turn turn,
                                    uint32_t sender, const moe_source *source, uint32_t nth)
{
    const moe_chunk chunk = moe_chunk_from(source, nth);
    const bool leads = moe_lane(block) == 0;
    if (!moe_warp_ballot(leads && moe_await_chunk(call, block, turn, sender, source, chunk)))
        return;
    moe_acquire_cells();
    moe_place_chunk(call, block, sender, source, chunk);
    MOE_ROLLED
    for (uint32_t token = 0; token < chunk.tokens; token++)
        moe_deliver_token(call, block, source, chunk, token);
    if (nth + source->depth >= source->chunks)
        return; /* this exchange will not fill the cell again */
    moe_release_cells();
    const bool put_here = source->holder == call->rank && sender != call->rank;
    if (leads && block.any_queued && put_here && !source->readers)
        moe_credit_cell(call, turn, sender, nth, chunk.cell);
    else if (leads)
        wb_store64(&moe_mark_of(call, turn, call->rank, sender, chunk.cell)->taken,
                   moe_serial(turn, nth));
}

#endif
