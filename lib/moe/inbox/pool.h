/* A combine's rows for queued ranks, which are copied into a *pool* and put from there. */
#ifndef WB_MOE_POOL_H
#define WB_MOE_POOL_H

#include "common/rows.h"
#include "common/send.h"
#include "inbox/returns.h"

/* A warp writes the whole row that stands for `count` returns. */
WB_DEVICE_FN void moe_stage_row(const moe_call *call, moe_block block, char *row, uint32_t first,
                                uint32_t count)
{
    moe_list *list = moe_list_of(&call->plan, block);
    FOR_LANES (i, count, block) {
        list->from[i] = moe_row_of(call, moe_returns_of(call)[first + i].row);
        list->factors[i] = 1;
        moe_prefetch_alone(list->from[i], call->row_bytes);
    }
    wb_scope_sync(WB_WARP);
    if (count == 1)
        moe_copy_into_ring(block, row, list->from[0], call->row_bytes);
    else
        moe_sum_terms(block, row, list->from, list->factors, count, call->shape.hidden);
    if (moe_carries_weights(call))
        moe_write_weights(call, block, row, first, count);
    wb_scope_sync(WB_WARP);
}

/* A queued rank has put its moves ahead of its credit, and wb_test is what makes them visible. */
MOE_RARE_FN void moe_admit_moves(const moe_call *call, uint32_t rank, uint32_t slot)
{
    wb_test(moe_link(call, rank), moe_arrival_signal(call, rank, slot), NULL);
}

/* Where returns wait for their puts. The credits show that the pool's last exchange has left it.
 * A cautious send's pool is the token area of the cautious outbox. */
typedef struct moe_pool {
    uint64_t at;
    uint32_t warps; /* that work */
    /* If rows must be reused, a multiple of `warps`, so that a row always has the same warp. */
    uint32_t rows;
} moe_pool;

WB_DEVICE_FN moe_pool moe_pool_for(const moe_call *call, moe_block block, moe_turn turn,
                                   uint32_t returns, bool cautious)
{
    const moe_plan *plan = &call->plan;
    const uint32_t room = cautious ? plan->small_tokens : plan->pool_rows,
                   warps = moe_min(moe_warps(block), room);
    const moe_pool pool = {cautious ? moe_outbox_at(plan, turn, true)
                                    : plan->combine_outbox_at +
                                          (uint64_t)turn.side * room * plan->place_bytes,
                           warps, returns > room ? room / warps * warps : room};
    return pool;
}

/* A warp copies the nth return into the pool, if it goes to a queued rank, and its first lane gets
 * the put. It flushes before it uses a row again. */
WB_DEVICE_FN moe_transfer moe_stage_return(const moe_call *call, moe_block block, moe_turn turn,
                                           moe_pool pool, uint32_t nth, uint32_t returns)
{
    const moe_plan *plan = &call->plan;
    const bool leads = moe_lane(block) == 0;
    if (nth >= pool.rows && leads &&
        moe_awaits_signal(call, block, moe_returns_of(call)[nth - pool.rows].rank))
        moe_await_flush(call, moe_returns_of(call)[nth - pool.rows].rank, 0);
    wb_scope_sync(WB_WARP);
    const moe_return way_back = moe_returns_of(call)[nth];
    const uint32_t count = moe_count_terms(call, nth, returns);
    moe_transfer put = {way_back.rank, 0, 0,
                        pool.at + (uint64_t)(nth < pool.rows ? nth : nth % pool.rows) *
                                      plan->place_bytes};
    if (moe_rank_words(block)[put.rank] != MOE_QUEUED || !count)
        return put;
    const bool masked = moe_is_masked(call, put.rank);
    moe_stage_row(call, block, call->base + put.from, nth, count);
    if (!leads || masked)
        return put;
    if (MOE_SELDOM(moe_counters(plan, block)[put.rank]))
        moe_admit_moves(call, put.rank, turn.slot);
    const uint32_t target = moe_target_of(call, block, turn, way_back);
    put.to = moe_inbox_row_at(plan, target);
    put.bytes = target == MOE_NOWHERE
                    ? 0
                    : call->row_bytes + (moe_carries_weights(call) ? 4 * plan->top_k : 0);
    return put;
}

/* Each warp stages a row, and the first posts those of all. */
WB_DEVICE_FN void moe_return_to_queued(const moe_call *call, moe_block block, moe_turn turn,
                                       uint32_t returns, bool cautious)
{
    const moe_pool pool = moe_pool_for(call, block, turn, returns, cautious);
    MOE_ROLLED
    for (uint32_t first = 0; first + block.index < returns; first += pool.warps) {
        const uint32_t nth = first + moe_warp(block);
        moe_transfer put = {0, 0, 0, 0};
        if (moe_warp(block) < pool.warps && nth < returns)
            put = moe_stage_return(call, block, turn, pool, nth, returns);
        if (moe_lane(block) == 0)
            block.scratch->puts[block.thread / MOE_WARP] = put;
        wb_scope_sync(WB_BLOCK);
        if (block.thread < MOE_BLOCK_WARPS && block.scratch->puts[block.thread].bytes)
            moe_put(call, block.scratch->puts[block.thread]);
        if (first + pool.warps + block.index < returns)
            wb_scope_sync(WB_BLOCK); /* the puts come before the next rows' flushes */
    }
}

/* The two pools share the rows out differently among the warps. So if only some parts were
 * cautious, there may be rows that none has sent, and the last one sends them all again. */
MOE_RARE_FN void moe_return_to_queued_alone(const moe_call *call, moe_block block, moe_turn turn,
                                            uint32_t returns)
{
    FOR_THREADS (rank, call->plan.nranks, block)
        if (moe_awaits_signal(call, block, rank))
            moe_await_flush(call, rank, 0);
    wb_scope_sync(WB_BLOCK);
    moe_return_to_queued(call, moe_alone(block), turn, returns, true);
    wb_scope_sync(WB_BLOCK);
}

#endif
