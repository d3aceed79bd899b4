/* Combine, first half. Each of the experts' rows goes back to the place of its token and k on the
 * token's rank. The handle lists these *returns*. */
#ifndef WB_MOE_COMBINE_SEND_H
#define WB_MOE_COMBINE_SEND_H

#include "common/rows.h"
#include "inbox/places.h"

#define MOE_PARTS_PER_BLOCK 8 /* with fewer, a block is not worth its ticket and fence */

#define MOE_RETURNS_PER_LINE (64 / (uint32_t)sizeof(moe_return))
#define MOE_NO_RETURNS (~0u)

WB_DEVICE_FN uint32_t moe_count_returns(const moe_call *call)
{
    const uint64_t returns = call->handle->returns;
    /* & and not &&, so that the loads overlap. */
    const bool usable = moe_handle_is_filled(call) & (returns <= call->in_handle.most_returns);
    return usable ? (uint32_t)returns : MOE_NO_RETURNS;
}

/* The row of the target's inbox for a return. Valid only after moe_begin_send. */
WB_DEVICE_FN uint32_t moe_target_of(const moe_call *call, moe_block block, moe_turn turn,
                                    moe_return way_back)
{
    if (MOE_SELDOM(way_back.place == MOE_NOWHERE))
        return MOE_NOWHERE;
    return moe_inbox_row(call, way_back.rank, turn, way_back.place,
                         moe_counters(&call->plan, block)[way_back.rank]);
}

WB_DEVICE_FN void moe_copy_part(moe_block block, char *to, const char *from, uint32_t offset,
                                uint32_t row_bytes)
{
    const uint32_t bytes = moe_min(MOE_PART_BYTES, row_bytes - offset);
    moe_part part;
    moe_load_part(block, &part, from + offset, bytes);
    moe_store_part(block, &part, to + offset, bytes);
}

/* Begins the send, and stores the rows for mapped ranks. A warp copies one part of a row at a time.
 * It loads its first part before moe_begin_send, to overlap that with the wait for credits. */
WB_DEVICE_FN moe_turn moe_begin_and_return_to_mapped(const moe_call *call, moe_block block,
                                                     uint32_t returns)
{
    const moe_plan *plan = &call->plan;
    moe_turn turn = {0, 0, 0};
    MOE_ROLLED
    for (uint32_t item = moe_warp(block), first = item;; item += moe_warps(block)) {
        const uint32_t nth = moe_divide(item, call->by_parts),
                       offset = (item - nth * call->by_parts.value) * MOE_PART_BYTES;
        const uint32_t bytes = moe_min(MOE_PART_BYTES, 2 * call->shape.hidden - offset);
        const uint32_t next_item = item + moe_warps(block),
                       next = moe_divide(next_item, call->by_parts);
        const bool exists = returns != MOE_NO_RETURNS && nth < returns;
        const moe_return none = {0, 0, 0, {0}},
                         way_back = exists ? moe_returns_of(call)[nth] : none;
        const uint32_t next_row = exists && next < returns ? moe_returns_of(call)[next].row : 0;
        moe_part part;
        moe_load_part(block, &part, exists ? moe_row_of(call, way_back.row) + offset : NULL,
                      exists ? bytes : 0);
        if (exists && next < returns) {
            const uint32_t next_offset = (next_item - next * call->by_parts.value) * MOE_PART_BYTES;
            moe_prefetch_range(block, moe_row_of(call, next_row) + next_offset,
                               moe_min(MOE_PART_BYTES, 2 * call->shape.hidden - next_offset));
        }
        if (item == first)
            turn = moe_begin_send(call, block, MOE_COMBINE);
        if (!exists)
            return turn;
        const uint64_t mapped = moe_rank_words(block)[way_back.rank];
        const uint32_t target = moe_target_of(call, block, turn, way_back);
        if (mapped > MOE_QUEUED && target != MOE_NOWHERE)
            moe_store_part(block, &part, (char *)mapped + moe_inbox_row_at(plan, target) + offset,
                           bytes);
    }
}

/* A queued rank has put its moves ahead of its credit, and wb_test is what makes them visible. */
MOE_RARE_FN void moe_admit_moves(const moe_call *call, uint32_t rank, uint32_t slot)
{
    wb_test(moe_link(call, rank), moe_arrival_signal(call, rank, slot), NULL);
}

/* Rows for queued ranks are copied into a pool and put from there. The credits show that the pool's
 * last exchange has left it. If there are more rows than the pool holds, a warp flushes before it
 * uses a pool row again. A cautious send's pool is the token area of the cautious outbox. */
MOE_RARE_FN void moe_return_to_queued(const moe_call *call, moe_block block, moe_turn turn,
                                      uint32_t returns)
{
    const moe_plan *plan = &call->plan;
    const bool cautious = block.scratch->cautious, leads = block.thread % MOE_WARP == 0;
    const uint32_t row_bytes = 2 * call->shape.hidden,
                   room = cautious ? plan->small_tokens : plan->pool_rows;
    const uint64_t pool_at =
        cautious ? moe_outbox_at(plan, turn, true) + plan->tokens_at
                 : plan->combine_outbox_at + (uint64_t)turn.side * room * plan->place_bytes;
    const uint32_t warps = moe_min(moe_warps(block), room);
    if (moe_warp(block) >= warps)
        return;
    /* A multiple of the warps, so that a pool row is always used by the same warp. */
    const uint32_t pool_rows = returns > room ? room / warps * warps : room;
    for (uint32_t nth = moe_warp(block); nth < returns; nth += warps) {
        const uint32_t last_user =
            nth >= pool_rows ? moe_returns_of(call)[nth - pool_rows].rank : plan->nranks;
        if (leads && last_user < plan->nranks && moe_awaits_signal(call, block, last_user))
            moe_await_flush(call, last_user, 0);
        wb_scope_sync(WB_WARP);
        const moe_return way_back = moe_returns_of(call)[nth];
        if (moe_rank_words(block)[way_back.rank] != MOE_QUEUED)
            continue;
        const uint64_t staged = pool_at + (uint64_t)(nth % pool_rows) * row_bytes;
        for (uint32_t offset = 0; offset < row_bytes; offset += MOE_PART_BYTES)
            moe_copy_part(block, call->base + staged, moe_row_of(call, way_back.row), offset,
                          row_bytes);
        wb_scope_sync(WB_WARP);
        if (!leads || !moe_awaits_signal(call, block, way_back.rank))
            continue;
        if (MOE_SELDOM(moe_counters(plan, block)[way_back.rank]))
            moe_admit_moves(call, way_back.rank, turn.slot);
        const uint32_t target = moe_target_of(call, block, turn, way_back);
        if (target != MOE_NOWHERE)
            moe_put(call, way_back.rank, moe_inbox_row_at(plan, target), staged, row_bytes);
    }
}

/* The two pools share the rows out differently among the warps. So if only some blocks were
 * cautious, there may be rows that none has sent, and the last block sends them all again. */
MOE_RARE_FN void moe_return_to_queued_alone(const moe_call *call, moe_block block, moe_turn turn,
                                            uint32_t returns)
{
    FOR_THREADS (rank, call->plan.nranks, block)
        if (moe_awaits_signal(call, block, rank))
            moe_await_flush(call, rank, 0);
    wb_scope_sync(WB_BLOCK);
    block.index = 0;
    block.count = 1;
    moe_return_to_queued(call, block, turn, returns);
    wb_scope_sync(WB_BLOCK);
}

WB_DEVICE_FN void moe_combine_send(const moe_call *call, moe_block block)
{
    const moe_plan *plan = &call->plan;
    if (block.thread < MOE_WARP) {
        moe_prefetch(&moe_peer_of(call, moe_min(block.thread, plan->nranks - 1))->credit);
        moe_prefetch(moe_returns_of(call) + moe_min(block.thread * MOE_RETURNS_PER_LINE,
                                                    call->in_handle.most_returns - 1));
    }
    /* Only the handle knows how many rows there are, so blocks that are not needed leave here. */
    const uint32_t returns = moe_count_returns(call);
    block.count =
        returns == MOE_NO_RETURNS
            ? 1
            : moe_min(block.count, returns * call->by_parts.value / MOE_PARTS_PER_BLOCK + 1);
    if (block.index >= block.count)
        return;
    const moe_turn turn = moe_begin_and_return_to_mapped(call, block, returns);
    /* This round will never be whole, so the ranks are out of step with us until a reset. */
    if (MOE_SELDOM(returns == MOE_NO_RETURNS)) {
        moe_refuse_handle(call, block);
        return;
    }
    if (block.index == 0 && block.thread == 0)
        call->handle->exchange[MOE_COMBINE] = block.scratch->exchange + 1;
    if (block.any_queued)
        moe_return_to_queued(call, block, turn, returns);
    const uint64_t stamp = moe_combine_stamp(call, turn) | call->handle->flaws;
    if (!moe_end_block(call, block, turn, stamp))
        return;
    const uint32_t cautious = block.scratch->cautious;
    if (MOE_SELDOM(cautious && cautious != block.count))
        moe_return_to_queued_alone(call, block, turn, returns);
    FOR_THREADS (rank, plan->nranks, block)
        if (moe_awaits_signal(call, block, rank))
            moe_signal_queued(call, rank, turn.slot, stamp, cautious);
}

#endif
