/* Combine. Each row goes to the place of its token and k on the token's rank, which sums them. */
#ifndef WB_MOE_COMBINE_H
#define WB_MOE_COMBINE_H

#include "exchange.h"
#include "rows.h"

#define MOE_AHEAD 2           /* slices that a warp prefetches */
#define MOE_PARTS_PER_BLOCK 8 /* that make another block worth its ticket and fence */

WB_DEVICE_FN uint64_t moe_place_at(const moe_plan *plan, moe_turn turn, uint32_t place)
{
    return plan->combine_inbox_at +
           ((uint64_t)turn.side * plan->max_tokens * plan->top_k + place) * 2 * plan->hidden;
}

WB_DEVICE_FN moe_return moe_return_at(const moe_call *call, uint32_t nth)
{
    return ((const moe_return *)((const char *)call->handle + call->plan.returns_at))[nth];
}

#define MOE_RETURNS_PER_LINE (64 / (uint32_t)sizeof(moe_return))
#define MOE_NO_RETURNS (~0u)

WB_DEVICE_FN uint32_t moe_returns_of(const moe_call *call)
{
    const uint64_t owner = call->handle->owner, returns = call->handle->returns,
                   received = call->handle->received;
    /* No short circuit, so that the loads leave together. */
    const bool usable =
        (owner == (uint64_t)call->buffer) & (received == 1) & (returns <= call->plan.most_returns);
    return usable ? (uint32_t)returns : MOE_NO_RETURNS;
}

WB_DEVICE_FN const char *moe_row_of(const moe_call *call, moe_return way_back)
{
    return (const char *)call->combine.x + (size_t)way_back.row * 2 * call->plan.hidden;
}

WB_DEVICE_FN void moe_copy_part(moe_block block, char *to, const char *from, uint32_t offset,
                                uint32_t row_bytes)
{
    const uint32_t bytes = moe_min(MOE_PART_BYTES, row_bytes - offset);
    moe_part part;
    moe_load_part(block, &part, from + offset, bytes);
    moe_store_part(block, &part, to + offset, bytes);
}

/* A warp takes a part of a row at a time. The first is loaded before the block has its credits. */
WB_DEVICE_FN moe_turn moe_begin_and_return_to_mapped(const moe_call *call, moe_block block,
                                                     uint32_t returns)
{
    const moe_plan *plan = &call->plan;
    moe_turn turn = {0, 0, 0};
    MOE_ROLLED
    for (uint32_t item = moe_warp(block), first = item;; item += moe_warps(block)) {
        const uint32_t nth = moe_divide(item, call->by_parts),
                       offset = (item - nth * call->by_parts.value) * MOE_PART_BYTES;
        const uint32_t bytes = moe_min(MOE_PART_BYTES, 2 * plan->hidden - offset);
        const uint32_t next_item = item + moe_warps(block),
                       next = moe_divide(next_item, call->by_parts);
        const moe_return way_back = moe_return_at(call, moe_min(nth, plan->most_returns - 1));
        const moe_return next_back = moe_return_at(call, moe_min(next, plan->most_returns - 1));
        const bool exists = returns != MOE_NO_RETURNS && nth < returns;
        moe_part part;
        moe_load_part(block, &part, exists ? moe_row_of(call, way_back) + offset : NULL,
                      exists ? bytes : 0);
        if (exists && next < returns) {
            const uint32_t next_offset = (next_item - next * call->by_parts.value) * MOE_PART_BYTES;
            moe_prefetch_range(block, moe_row_of(call, next_back) + next_offset,
                               moe_min(MOE_PART_BYTES, 2 * plan->hidden - next_offset));
        }
        if (item == first)
            turn = moe_begin_send(call, block, MOE_COMBINE);
        if (!exists)
            return turn;
        const uint64_t mapped = moe_rank_words(block)[way_back.rank];
        if (mapped > MOE_QUEUED)
            moe_store_part(block, &part,
                           (char *)mapped + moe_place_at(plan, turn, way_back.place) + offset,
                           bytes);
    }
}

/* Rows for queued ranks pass through a pool. Each warp has its own rows of it, and flushes before
 * it uses one again. The credits have freed what the exchange before last left there. */
MOE_RARE_FN void moe_return_to_queued(const moe_call *call, moe_block block, moe_turn turn,
                                      uint32_t returns)
{
    const moe_plan *plan = &call->plan;
    const uint32_t warps = moe_min(moe_warps(block), plan->pool_rows);
    /* A row that is used again must stay with its warp. */
    const uint32_t pool_rows =
        returns > plan->pool_rows ? plan->pool_rows / warps * warps : plan->pool_rows;
    const uint32_t row_bytes = 2 * plan->hidden;
    const bool leads = block.thread % MOE_WARP == 0;
    for (uint32_t nth = moe_warp(block); moe_warp(block) < warps && nth < returns; nth += warps) {
        const uint32_t last_user =
            nth >= pool_rows ? moe_return_at(call, nth - pool_rows).rank : plan->nranks;
        if (leads && last_user < plan->nranks && moe_awaits_signal(call, block, last_user) &&
            wb_flush(moe_link(call, last_user), WB_THREAD) != WB_OK)
            wb_store32(moe_mask_of(call, last_user), 1);
        wb_scope_sync(WB_WARP);
        const moe_return way_back = moe_return_at(call, nth);
        if (moe_rank_words(block)[way_back.rank] != MOE_QUEUED)
            continue;
        const uint64_t staged =
            plan->combine_outbox_at +
            ((uint64_t)turn.side * plan->pool_rows + nth % pool_rows) * row_bytes;
        for (uint32_t offset = 0; offset < row_bytes; offset += MOE_PART_BYTES)
            moe_copy_part(block, call->base + staged, moe_row_of(call, way_back), offset,
                          row_bytes);
        wb_scope_sync(WB_WARP);
        if (leads && moe_awaits_signal(call, block, way_back.rank))
            moe_put(call, way_back.rank, moe_place_at(plan, turn, way_back.place), staged,
                    row_bytes);
    }
}

WB_DEVICE_FN void moe_combine_send(const moe_call *call, moe_block block)
{
    const moe_plan *plan = &call->plan;
    if (block.thread < MOE_WARP) {
        moe_prefetch(&moe_peer_of(call, moe_min(block.thread, plan->nranks - 1))->credit);
        moe_prefetch((const moe_return *)((const char *)call->handle + plan->returns_at) +
                     moe_min(block.thread * MOE_RETURNS_PER_LINE, plan->most_returns - 1));
    }
    /* The host cannot know how many rows there are, so the blocks that aren't needed leave. */
    const uint32_t returns = moe_returns_of(call);
    block.count =
        returns == MOE_NO_RETURNS
            ? 1
            : moe_min(block.count, returns * call->by_parts.value / MOE_PARTS_PER_BLOCK + 1);
    if (block.index >= block.count)
        return;
    const moe_turn turn = moe_begin_and_return_to_mapped(call, block, returns);
    /* With no signal, all ranks mask us instead of summing stale rows. Told, they do so at once. */
    if (returns == MOE_NO_RETURNS) {
        if (block.thread == 0)
            moe_fail(call, MOE_BAD_HANDLE, 0, 0);
        FOR_THREADS (rank, plan->nranks, block)
            moe_flush_and_tell(call, rank);
        return;
    }
    if (block.index == 0 && block.thread == 0)
        call->handle->exchange[MOE_COMBINE] = block.scratch->exchange + 1;
    if (block.any_queued)
        moe_return_to_queued(call, block, turn, returns);
    if (moe_end_block(call, block, turn))
        FOR_THREADS (rank, call->plan.nranks, block)
            if (moe_awaits_signal(call, block, rank))
                moe_signal_queued(call, rank, turn.slot);
}

/* A bit for each k whose row is there. */
WB_DEVICE_FN uint32_t moe_rows_present(const moe_call *call, moe_block block, uint32_t token)
{
    const moe_plan *plan = &call->plan;
    uint32_t present = 0;
    MOE_ROLLED
    for (uint32_t first = 0; first < plan->top_k; first += MOE_WARP) {
        const uint32_t k = first + block.thread % MOE_WARP;
        const uint32_t expert =
            k < plan->top_k ? ((const uint16_t *)(call->handle + 1))[token * plan->top_k + k]
                            : MOE_NO_EXPERT;
        present |=
            moe_warp_ballot(expert < plan->experts &&
                            moe_rank_words(block)[moe_divide(expert, call->by_local_experts)])
            << first;
    }
    return present;
}

/* A warp takes a slice of a token: 512 bytes of each of its rows. */
WB_DEVICE_FN void moe_combine_receive(const moe_call *call, moe_block block)
{
    const moe_plan *plan = &call->plan;
    const wb_moe_combine_args *args = &call->combine;
    const uint32_t slices = call->by_slices.value, items = (uint32_t)args->tokens * slices,
                   top_k = (uint32_t)args->top_k;
    const uint32_t first_token = moe_divide(moe_warp(block), call->by_slices);
    const bool fits_handle =
        call->handle->tokens == (uint32_t)args->tokens && call->handle->top_k == top_k;
    if (moe_warp(block) < items) {
        moe_prefetch((const uint16_t *)(call->handle + 1) + first_token * plan->top_k);
        moe_prefetch(args->topk_weights + first_token * top_k);
    }
    moe_turn turn;
    if (!moe_begin_receive(call, block, MOE_COMBINE, &turn))
        return;
    if (block.thread >= MOE_WARP) /* if the rows are in already, this hides their way from memory */
        MOE_ROLLED
    for (uint32_t item = moe_warp(block); item < moe_min(items, MOE_AHEAD * moe_warps(block));
         item += moe_warps(block)) {
        const uint32_t token = moe_divide(item, call->by_slices), lane = block.thread % MOE_WARP;
        if (lane < top_k)
            moe_prefetch_alone(call->base + moe_place_at(plan, turn, token * plan->top_k + lane) +
                                   (item - token * slices) * MOE_SLICE_BYTES,
                               MOE_SLICE_BYTES);
    }
    FOR_THREADS (sender, plan->nranks, block)
        moe_rank_words(block)[sender] = moe_has_arrived(call, block, sender, turn);
    moe_take_round(call, block, turn);
    if (!fits_handle) {
        if (block.index == 0 && block.thread == 0)
            moe_fail(call, MOE_BAD_HANDLE, 0, 0);
        return;
    }
    MOE_ROLLED
    for (uint32_t item = moe_warp(block); item < items; item += moe_warps(block)) {
        const uint32_t token = moe_divide(item, call->by_slices),
                       first = (item - token * slices) * (MOE_SLICE_BYTES / 2);
        const uint32_t present = moe_rows_present(call, block, token);
        FOR_LANES (vector, moe_min(MOE_SLICE_BYTES / 2, plan->hidden - first) / 8, block)
            moe_weighted_sum(
                (uint16_t *)args->out + (size_t)token * plan->hidden + first + vector * 8,
                (const uint16_t *)(call->base + moe_place_at(plan, turn, token * plan->top_k)) +
                    first + vector * 8,
                plan->hidden, args->topk_weights + (size_t)token * top_k, top_k, present);
    }
}

#endif
