/* Combine, first half. Each of the experts' rows goes back to the place of its token and k on the
 * token's rank. The handle lists these *returns*. With early sums, a token's rows here go back as
 * one, to the place of the first. Weights that are carried follow the row. */
#ifndef WB_MOE_COMBINE_SEND_H
#define WB_MOE_COMBINE_SEND_H

#include "common/answers.h"
#include "common/rows.h"
#include "common/strips.h"
#include "inbox/parts.h"
#include "inbox/places.h"

#define MOE_SLICES_PER_PART 16 /* with fewer, a part is not worth its fence */
#define MOE_RETURNS_AT_ONCE 24 /* with the rest of the last one's token, a warp's load at top-8 */
#define MOE_NO_RETURNS (~0u)

WB_DEVICE_FN bool moe_sums_early(const moe_call *call)
{
    return call->combine.sum == WB_MOE_EARLY && !moe_is_by_rank(call);
}

/* By rank the rows go the same way whatever the sum. */
WB_DEVICE_FN uint32_t moe_inbox_mode(const moe_call *call)
{
    return moe_combine_mode(call) & ~(moe_is_by_rank(call) ? (uint32_t)MOE_STAMP_EARLY : 0);
}

WB_DEVICE_FN uint32_t moe_count_returns(const moe_call *call)
{
    const uint64_t returns = call->handle->returns;
    /* & and not &&, so that the loads overlap. */
    const bool usable = moe_handle_is_filled(call) & (returns <= call->in_handle.most_returns);
    return usable ? (uint32_t)returns : MOE_NO_RETURNS;
}

/* The row of the target's inbox for a return. Valid only within a part. */
WB_DEVICE_FN uint32_t moe_target_of(const moe_call *call, moe_block block, moe_turn turn,
                                    moe_return way_back)
{
    if (MOE_SELDOM(way_back.place == MOE_NOWHERE))
        return MOE_NOWHERE;
    return moe_inbox_row(call, way_back.rank, turn,
                         way_back.place - (moe_sums_early(call) ? way_back.behind : 0),
                         moe_counters(&call->plan, block)[way_back.rank]);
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

/* How many returns, from the nth on, go back as one row. 0 if an earlier one stands for it. */
WB_DEVICE_FN uint32_t moe_count_terms(const moe_call *call, uint32_t nth, uint32_t returns)
{
    if (!moe_sums_early(call))
        return 1;
    uint32_t count = 0;
    while (nth + count < returns && moe_returns_of(call)[nth + count].nth == count)
        count++;
    return count;
}

/* A warp writes the weights behind a row that stands for `count` returns: one for each k, which is
 * 0 unless one of them has it. */
WB_DEVICE_FN void moe_write_weights(const moe_call *call, moe_block block, char *row,
                                    uint32_t first, uint32_t count)
{
    const wb_moe_combine_args *args = &call->combine;
    const moe_return *terms = moe_returns_of(call) + first;
    FOR_LANES (k, call->plan.top_k, block) {
        float weight = 0;
        if (moe_is_by_rank(call) && k < (uint32_t)args->top_k &&
            (args->flags & WB_MOE_ALL_WEIGHTS || terms->columns >> k & 1))
            weight = args->row_weights[(size_t)terms->row * (uint32_t)args->top_k + k];
        MOE_ROLLED
        for (uint32_t i = 0; !moe_is_by_rank(call) && i < count; i++)
            if (terms[i].place % call->plan.top_k == k)
                weight = args->row_weights[terms[i].row];
        ((float *)(row + call->row_bytes))[k] = weight;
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

/* Rows for queued ranks are copied into a pool and put from there. The credits show that the pool's
 * last exchange has left it. A cautious send's pool is the token area of the cautious outbox. */
typedef struct moe_pool {
    uint64_t at;
    uint32_t warps; /* that work */
    uint32_t
        rows; /* a multiple of those if it is too few, so that one warp always has the same row */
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
    if (MOE_SELDOM(block.scratch->returns == MOE_NO_RETURNS))
        moe_refuse_handle(call, block);
    return moe_first_part(block, moe_parts_for(call, block, block.scratch->returns));
}

#endif
