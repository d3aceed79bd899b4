/* A combine through the rings. It is one kernel, which starts with open.h. Each rank has a ring for
 * each rank whose tokens it holds rows of, with a row in each cell. Both ends know each row's
 * position from the dispatch, so no counts are exchanged. For each token:
 *
 *     a supplier   gives its rows, or their sum if early rounding is allowed   supply.h
 *     a relay      sums its node's rows, and puts that sum                     supply.h
 *     its own rank sums what it is given, and its own rows                     home.h
 *
 * Step n has a task for each rank's token n, less the lag of our role for that rank. */
#ifndef WB_MOE_COMBINE_H
#define WB_MOE_COMBINE_H

#include "rings/home.h"
#include "rings/supply.h"

typedef struct moe_task {
    uint32_t role, home, token;
} moe_task;

/* The role is MOE_IDLE if the task has nothing to do. */
WB_DEVICE_FN moe_task moe_task_at(const moe_call *call, uint64_t nth)
{
    const uint32_t step = (uint32_t)(nth / call->plan.nranks),
                   home = (uint32_t)(nth - (uint64_t)step * call->plan.nranks);
    const moe_duty *duty = &moe_flow_of(call, home)->duty;
    moe_task task = {duty->role, home, step - duty->lag};
    if (task.token >= duty->tokens ||
        (task.role == MOE_SUPPLIER && !moe_entry_of(call, home, task.token)->returns) ||
        (task.role == MOE_RELAY && !moe_entry_of(call, home, task.token)->positions))
        task.role = MOE_IDLE;
    return task;
}

WB_DEVICE_FN void moe_run_task(const moe_call *call, moe_block block, moe_turn turn, moe_task task)
{
    if (task.role == MOE_HOME)
        moe_sum_token(call, block, turn, task.token);
    else if (task.role == MOE_SUPPLIER)
        moe_supply_token(call, block, turn, task.home, moe_flow_of(call, task.home)->duty.reader,
                         *moe_entry_of(call, task.home, task.token));
    else if (block.any_queued)
        moe_relay_token(call, block, turn, task.home, *moe_entry_of(call, task.home, task.token));
    wb_scope_sync(WB_WARP);
}

/* Among many ranks most tasks are empty, so a warp draws several, and its lanes look at one each.
 */
WB_DEVICE_FN void moe_sum_rows(const moe_call *call, moe_block block)
{
    if (moe_is_first_block(call, block)) {
        moe_open_combine(call, moe_alone(block));
        moe_let_others_start(call, block);
    }
    const moe_pass *pass = moe_pass_of(call);
    if (MOE_SELDOM(!pass->exchange)) {
        moe_spoil_all_tokens(call, block);
        return;
    }
    const moe_turn turn = moe_turn_of(MOE_COMBINE, pass->exchange - 1);
    const uint32_t at_once = moe_min(call->tasks_per_draw, MOE_WARP);
    const uint64_t tasks = (uint64_t)pass->steps * call->plan.nranks;
    MOE_ROLLED
    for (uint64_t first; (first = moe_draw_tasks(call, block, at_once)) < tasks;) {
        moe_task own = {MOE_IDLE, 0, 0};
        if (moe_lane(block) < at_once)
            own = moe_task_at(call, first + moe_lane(block));
        MOE_ROLLED
        for (uint32_t rest = moe_warp_ballot(own.role != MOE_IDLE); rest; rest &= rest - 1) {
            const uint32_t lane = moe_lowest_bit(rest);
            const moe_task task = {moe_warp_take(own.role, lane), moe_warp_take(own.home, lane),
                                   moe_warp_take(own.token, lane)};
            moe_run_task(call, block, turn, task);
        }
    }
    if (moe_is_last_block(call, block))
        moe_end_pass(call, moe_alone(block), turn);
}

#endif
