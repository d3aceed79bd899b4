/* The tasks of a combine for other ranks' tokens: a supplier's and a relay's. */
#ifndef WB_MOE_SUPPLY_H
#define WB_MOE_SUPPLY_H

#include "rings/inputs.h"

/* Waits for room for the nth row of `home`'s ring, or leaves its tokens. */
WB_DEVICE_FN bool moe_await_room(const moe_call *call, moe_block block, moe_turn turn,
                                 uint32_t home, uint32_t reader, uint32_t nth)
{
    bool has_room = false;
    if (moe_lane(block) == 0 && !MOE_SELDOM(moe_has_left(call, turn, call->rank, home))) {
        if (block.any_queued && !moe_peer_of(call, reader)->mapped) {
            has_room = moe_await_cell_credit(call, turn, reader, nth, call->depth);
        } else {
            /* A relay has one mark for all suppliers of a rank, and that rank one for each. */
            const moe_mark *mark = moe_mark_of(
                call, turn, reader, reader == home ? call->rank : home, nth % call->depth);
            const moe_need need = {&mark->taken, moe_serial(turn, nth - call->depth), reader, 0,
                                   home};
            has_room = nth < call->depth || moe_await(call, turn, need);
        }
        if (MOE_SELDOM(!has_room))
            moe_leave(call, turn, home);
    }
    moe_acquire_cells();
    return moe_warp_ballot(has_room);
}

/* Fills the nth cell of `home`'s ring from the first `count` inputs on the desk. */
WB_DEVICE_FN void moe_fill_cell(const moe_call *call, moe_block block, uint32_t home, uint32_t nth,
                                uint32_t count, moe_tail tail)
{
    char *cell = call->base + moe_cell_out_at(call, home, nth);
    const moe_desk *desk = moe_desk_of(block);
    uint32_t terms = 0;
    MOE_ROLLED
    for (uint32_t first = 0; first < count && !tail.buffer; first += MOE_WARP) {
        const uint32_t i = first + moe_lane(block);
        terms = moe_append_terms(block, terms, i < count ? desk->sum.inputs[i].row : NULL, 1);
    }
    wb_scope_sync(WB_WARP);
    if (terms == 1)
        moe_copy_into_ring(block, cell, desk->sum.terms[0], call->row_bytes);
    else if (!tail.buffer)
        moe_sum_desk(call, block, cell, terms);
    moe_tail *behind = (moe_tail *)(cell + call->row_bytes);
    if (moe_lane(block) == 0)
        *behind = tail;
    moe_sum_weights(call, block, (float *)(behind + 1), count, moe_flow_of(call, home)->duty.top_k);
}

/* One thread calls it, after moe_release_cells. A masked rank's ring is not filled again, so a
 * signal may wait behind its put. */
WB_DEVICE_FN void moe_put_cell(const moe_call *call, moe_turn turn, uint32_t home, uint32_t nth)
{
    const uint32_t weights = moe_carries_weights(call) ? moe_flow_of(call, home)->duty.top_k : 0;
    moe_put_into_cell(call, home, nth % call->depth, moe_cell_in_at(call, call->rank, nth),
                      call->buffer, moe_cell_out_at(call, home, nth),
                      call->row_bytes + (uint32_t)sizeof(moe_tail) + 4 * weights);
    moe_signal_cell(call, turn, home, nth, nth % call->depth);
}

WB_DEVICE_FN void moe_list_own_inputs(const moe_call *call, moe_block block, uint32_t first_return,
                                      uint32_t count)
{
    FOR_LANES (i, count, block)
        moe_desk_of(block)->sum.inputs[i] =
            moe_own_input(call, moe_returns_of(call)[first_return + i]);
    wb_scope_sync(WB_WARP);
}

/* Gives the sum of `count` of our rows as the nth row of `home`'s ring. */
WB_DEVICE_FN void moe_give_row(const moe_call *call, moe_block block, moe_turn turn, uint32_t home,
                               uint32_t reader, uint32_t nth, uint32_t first_return, uint32_t count)
{
    moe_list_own_inputs(call, block, first_return, count);
    if (!moe_await_room(call, block, turn, home, reader, nth))
        return;
    const bool mapped = !block.any_queued || moe_peer_of(call, reader)->mapped;
    moe_tail tail = {0, 0, 0, 0, 0};
    if (call->x_buffer && mapped && count == 1) {
        tail.buffer = call->x_number;
        tail.x_at = call->x_at + (uint64_t)(moe_desk_of(block)->sum.inputs[0].row -
                                            (const char *)call->combine.x);
    }
    moe_fill_cell(call, block, home, nth, count, tail);
    moe_release_cells();
    if (moe_lane(block) == 0 && mapped)
        wb_store64(&moe_mark_of(call, turn, call->rank, home, nth % call->depth)->filled,
                   moe_serial(turn, nth));
    else if (moe_lane(block) == 0)
        moe_put_cell(call, turn, home, nth);
}

WB_DEVICE_FN void moe_supply_token(const moe_call *call, moe_block block, moe_turn turn,
                                   uint32_t home, uint32_t reader, moe_entry entry)
{
    const bool sums = moe_gives_one_row(call);
    uint32_t nth = entry.first_return - moe_first_return_of(call, home);
    if (reader != home)
        nth = entry.node_position;
    else if (sums && !moe_is_by_rank(call))
        nth = moe_returns_of(call)[entry.first_return].position;
    MOE_ROLLED
    for (uint32_t i = 0; i < (sums ? 1 : (uint32_t)entry.returns); i++)
        moe_give_row(call, block, turn, home, reader, nth + i, entry.first_return + i,
                     sums ? entry.returns : 1);
}

/* The position of the nth bit that is set. */
WB_DEVICE_FN uint32_t moe_nth_position(uint64_t positions, uint32_t nth)
{
    MOE_ROLLED
    for (; nth; nth--)
        positions &= positions - 1;
    return moe_count_bits((positions & -positions) - 1);
}

/* Says which of the `suppliers` lack a row. Their inputs follow `own` of ours on the desk. */
WB_DEVICE_FN moe_tail moe_tail_for(const moe_call *call, moe_block block, uint64_t suppliers,
                                   uint32_t own)
{
    moe_tail tail = {0, 0, 0, 0, 0};
    FOR_LANES (i, moe_count_bits(suppliers), block) {
        if (!MOE_SELDOM(!moe_desk_of(block)->sum.inputs[own + i].row))
            continue;
        const uint32_t position = moe_nth_position(suppliers, i),
                       rank = moe_rank_at(call, moe_seat_of(call, call->rank)->node, position);
        tail.lacking |= (uint64_t)1 << position;
        tail.late |= (uint64_t)moe_found_late(call, rank) << position;
    }
    tail.lacking = moe_warp_or(tail.lacking);
    tail.late = moe_warp_or(tail.late);
    return tail;
}

/* Every token that chose our node gets a row, so that its position there numbers the cells. */
WB_DEVICE_FN void moe_relay_token(const moe_call *call, moe_block block, moe_turn turn,
                                  uint32_t home, moe_entry entry)
{
    const moe_seat seat = *moe_seat_of(call, call->rank);
    const uint64_t suppliers =
        entry.positions & moe_account_of(call, home)->readers & ~((uint64_t)1 << seat.position);
    const uint32_t nth = entry.node_position,
                   own = call->handle->flaws & MOE_STAMP_OVERFLOWED ? 0 : entry.returns,
                   count = own + moe_count_bits(suppliers);
    if (!moe_await_room(call, block, turn, home, home, nth))
        return;
    moe_list_own_inputs(call, block, entry.first_return, own);
    FOR_LANES (i, count - own, block)
        moe_desk_of(block)->sum.inputs[own + i] =
            moe_take_input(call, block, turn,
                           moe_rank_at(call, seat.node, moe_nth_position(suppliers, i)), home, nth);
    moe_acquire_cells();
    do
        moe_fill_cell(call, block, home, nth, count, moe_tail_for(call, block, suppliers, own));
    while (MOE_SELDOM(moe_drop_stale_inputs(call, block, count)));
    if (moe_lane(block) != 0)
        return;
    /* This mark only rises, since the credit that we waited for followed its last value. */
    wb_store64(&moe_mark_of(call, turn, call->rank, home, nth % call->depth)->taken,
               moe_serial(turn, nth));
    moe_put_cell(call, turn, home, nth);
}

#endif
