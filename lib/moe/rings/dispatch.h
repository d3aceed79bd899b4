/* A dispatch through the rings. The ranks exchange counts (announce.h and arrange.h), and then
 * the tokens move in *chunks* of a few, one to a cell. For each chunk:
 *
 *     the sender   stages it, and puts it to each queued holder           stage.h
 *     a relay      lets its node read it                                  sources.h
 *     each rank    delivers it from the stage, or from its holder         deliver.h
 *     a relay      returns the sender's credit, once its node has read
 *
 * A step has those tasks in that order, each kind a quarter of the ring's depth behind the last.
 *
 * A small batch fits its rings whole, so staging never waits. So its send half can run the
 * sender's tasks, and leave the others to its receive half. */
#ifndef WB_MOE_DISPATCH_H
#define WB_MOE_DISPATCH_H

#include "rings/arrange.h"
#include "rings/deliver.h"
#include "rings/stage.h"

/* A relay's task. */
WB_DEVICE_FN void moe_free_chunk(const moe_call *call, moe_block block, moe_turn turn,
                                 uint32_t sender, const moe_source *source, uint32_t nth)
{
    const moe_seat seat = *moe_seat_of(call, call->rank);
    const uint32_t cell = nth % source->depth;
    if (nth + source->depth >= source->chunks)
        return;
    FOR_LANES (position, seat.size, block) {
        const uint32_t reader = moe_rank_at(call, seat.node, position);
        const moe_need need = {&moe_mark_of(call, turn, reader, sender, cell)->taken,
                               moe_serial(turn, nth), reader, 0, sender};
        if (source->readers >> position & 1)
            moe_await(call, turn, need);
    }
    moe_acquire_cells();
    /* Had all readers left, the waits above would not have followed our own passing it on. */
    const moe_need passed = {&moe_mark_of(call, turn, call->rank, sender, cell)->filled,
                             moe_serial(turn, nth), call->rank, 0, sender};
    if (moe_lane(block) == 0 && moe_await(call, turn, passed))
        moe_credit_cell(call, turn, sender, nth, cell);
}

/* Runs the nth of a step's tasks that come after the sender's. */
WB_DEVICE_FN void moe_run_receiving_task(const moe_call *call, moe_block block, moe_turn turn,
                                         uint32_t step, uint32_t nth, uint32_t relayed)
{
    const uint32_t nranks = call->plan.nranks, quarters = nth < relayed            ? 1
                                                          : nth < relayed + nranks ? 2
                                                                                   : 3;
    const uint32_t sender =
        quarters == 2 ? nth - relayed
                      : moe_flow_of(call, quarters == 1 ? nth : nth - relayed - nranks)->relayed;
    const moe_source source = moe_flow_of(call, sender)->source;
    const uint32_t chunk = step - (moe_is_small(call) ? quarters / 2 : source.depth * quarters / 4);
    if (chunk >= source.chunks)
        return;
    if (quarters == 2)
        moe_deliver_chunk(call, block, turn, sender, &source, chunk);
    else if (block.any_queued && quarters == 1)
        moe_pass_chunk_on(call, block, turn, sender, &source, chunk);
    else if (block.any_queued)
        moe_free_chunk(call, block, turn, sender, &source, chunk);
}

/* Whether all that we read of a sender's tokens was theirs. */
WB_DEVICE_FN bool moe_read_intact(const moe_call *call, moe_turn turn, uint32_t sender)
{
    const moe_source *source = &moe_flow_of(call, sender)->source;
    if (moe_has_left(call, turn, call->rank, sender))
        return false;
    if (source->holder == call->rank || source->chunks == 0)
        return true;
    if (moe_was_dropped_by(call, source->holder))
        return false;
    if (source->holder == sender)
        return true;
    /* A sender that has masked us does not wait for our credit before it uses the relay's ring in a
     * later round. But it is then cautious, so its new header lands there before any token. */
    const char *message =
        moe_peer_of(call, source->holder)->mapped + moe_message_at(&call->plan, turn, sender);
    if (wb_load64(&((const moe_header *)message)->exchange) <= moe_exchange_of(turn))
        return true;
    moe_give_up(call, sender);
    return false;
}

/* A block overwrites all rows of a sender whose tokens did not all come, since nobody knows which
 * did. They are NaN, or zero if the caller chose to go on without that sender. */
MOE_RARE_FN void moe_blank_sender(const moe_call *call, moe_block block, uint32_t sender,
                                  uint64_t pattern)
{
    MOE_ROLLED
    for (uint32_t expert = 0; expert < (moe_is_by_rank(call) ? 1 : call->local_experts); expert++) {
        const moe_range range =
            moe_is_by_rank(call)
                ? *moe_sender_range(call, moe_table_of(call), sender, MOE_ITS_TOKENS)
                : *moe_range_in(call, moe_table_of(call), sender, expert);
        FOR_WARPS (nth, range.count, block)
            moe_blank_row(call, block, range.first + nth, pattern);
    }
    if (!call->handle->has_accounts) /* it has no relays, so the sender is masked */
        return;
    moe_account *account = moe_account_of(call, sender);
    const moe_return none = {0, (uint16_t)sender, 0, 0, MOE_NOWHERE, {0}};
    const moe_range returns = *moe_sender_range(call, moe_table_of(call), sender, MOE_ITS_RETURNS);
    FOR_THREADS (nth, moe_fills_handle(call) ? returns.count : 0, block)
        moe_returns_of(call)[returns.first + nth] = none;
    if (block.thread == 0) { /* what the experts make of blank rows must not pass for results */
        account->unfilled |= moe_fills_handle(call);
        account->news = MOE_STAMP_INCOMPLETE;
        call->handle->flaws |= MOE_STAMP_INCOMPLETE;
    }
}

/* The last block blanks the rows of each sender whose tokens did not all come. */
WB_DEVICE_FN void moe_end_dispatch(const moe_call *call, moe_block block, moe_turn turn)
{
    bool damaged = false;
    FOR_THREADS (sender, call->plan.nranks, block)
        if (MOE_SELDOM(!moe_read_intact(call, turn, sender))) {
            if (!wb_alive(call->ctx, (int)sender))
                moe_give_up(call, sender);
            moe_leave(call, turn, sender);
            damaged = true;
        }
    damaged = moe_block_any(damaged);
    MOE_ROLLED
    for (uint32_t sender = 0; MOE_SELDOM(damaged) && sender < call->plan.nranks; sender++) {
        if (!moe_has_left(call, turn, call->rank, sender))
            continue;
        const bool masked = moe_block_any(moe_is_masked(call, sender));
        moe_blank_sender(call, block, sender,
                         masked && moe_is_excused(call, sender) ? 0 : MOE_NANS);
        if (!masked && block.thread == 0)
            moe_fail(call, MOE_RELAY_LOST, sender, 0);
    }
    moe_end_pass(call, block, turn);
}

/* A small batch's send. */
WB_DEVICE_FN void moe_stage_tokens(const moe_call *call, moe_block block)
{
    if (moe_is_first_block(call, block)) {
        moe_announce(call, moe_alone(block));
        moe_let_others_start(call, block);
    }
    const uint64_t exchange = moe_pass_of(call)->exchange;
    MOE_ROLLED
    for (uint64_t task;
         exchange && (task = moe_draw_tasks(call, block, 1)) < call->chunking.chunks;)
        moe_stage_chunk(call, block, moe_turn_of(MOE_DISPATCH, exchange - 1), (uint32_t)task);
}

/* A small batch's receive, or all that follows a large batch's moe_announce. */
WB_DEVICE_FN void moe_move_tokens(const moe_call *call, moe_block block)
{
    if (moe_is_first_block(call, block)) {
        moe_arrange(call, moe_alone(block));
        moe_let_others_start(call, block);
    }
    const moe_pass *pass = moe_pass_of(call);
    if (MOE_SELDOM(!pass->exchange) || call->dispatch.flags & MOE_ONLY_COUNTS)
        return;
    const moe_turn turn = moe_turn_of(MOE_DISPATCH, pass->exchange - 1);
    const uint32_t steps = pass->steps, relayed = pass->relayed, sends = !moe_is_small(call),
                   tasks = sends + call->plan.nranks + 2 * relayed;
    moe_begin_bulk(call, block);
    moe_pad(call, block, moe_table_of(call));
    MOE_ROLLED
    for (uint64_t task; (task = moe_draw_tasks(call, block, 1)) < (uint64_t)steps * tasks;) {
        const uint32_t step = (uint32_t)(task / tasks),
                       nth = (uint32_t)(task - (uint64_t)step * tasks);
        if (nth >= sends)
            moe_run_receiving_task(call, block, turn, step, nth - sends, relayed);
        else if (step < call->chunking.chunks)
            moe_stage_chunk(call, block, turn, step);
    }
    moe_end_bulk();
    if (moe_is_last_block(call, block))
        moe_end_dispatch(call, moe_alone(block), turn);
}

#endif
