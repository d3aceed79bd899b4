/* Combine. Each row goes to the place of its token and k on the token's rank, which sums them. */
#ifndef WB_MOE_COMBINE_H
#define WB_MOE_COMBINE_H

#include "exchange.h"
#include "rows.h"

WB_DEVICE_FN uint64_t moe_place_at(const moe_plan *plan, moe_turn turn, uint32_t place)
{
    return plan->combine_inbox_at +
           ((uint64_t)turn.side * plan->max_tokens * plan->top_k + place) * 2 * plan->hidden;
}

WB_DEVICE_FN moe_return moe_return_at(const moe_call *call, uint32_t nth)
{
    return ((const moe_return *)((const char *)call->handle + call->plan.returns_at))[nth];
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

WB_DEVICE_FN uint32_t moe_parts_of_row(const moe_plan *plan)
{
    return (2 * plan->hidden + MOE_PART_BYTES - 1) / MOE_PART_BYTES;
}

WB_DEVICE_FN void moe_return_to_mapped(const moe_call *call, moe_block block, moe_turn turn,
                                       uint32_t returns)
{
    const uint32_t parts = moe_parts_of_row(&call->plan);
    for (uint32_t item = moe_warp(block); item / parts < returns; item += moe_warps(block)) {
        const moe_return way_back = moe_return_at(call, item / parts);
        const uint64_t mapped = moe_rank_words(block)[way_back.rank];
        if (mapped > MOE_QUEUED)
            moe_copy_part(block, (char *)mapped + moe_place_at(&call->plan, turn, way_back.place),
                          moe_row_of(call, way_back), item % parts * MOE_PART_BYTES,
                          2 * call->plan.hidden);
    }
}

/* Rows for queued ranks pass through a pool. Each warp has its own rows of it, and flushes before
 * it uses one again. The credits have freed what the exchange before last left there. */
MOE_RARE_FN void moe_return_to_queued(const moe_call *call, moe_block block, moe_turn turn,
                                      uint32_t returns)
{
    const moe_plan *plan = &call->plan;
    const uint32_t warps = moe_min(moe_warps(block), plan->pool_rows),
                   pool_rows = plan->pool_rows / warps * warps;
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

/* Starts this warp's parts on their way from memory while the block waits for its credits. */
WB_DEVICE_FN void moe_prefetch_returns(const moe_call *call, moe_block block, uint32_t returns)
{
    const uint32_t parts = moe_parts_of_row(&call->plan), row_bytes = 2 * call->plan.hidden;
    for (uint32_t item = moe_warp(block), ahead = 0; ahead < 2 && item / parts < returns;
         item += moe_warps(block), ahead++) {
        const uint32_t offset = item % parts * MOE_PART_BYTES;
        const char *part = moe_row_of(call, moe_return_at(call, item / parts)) + offset;
        FOR_LANES (sector, moe_min(MOE_PART_BYTES, row_bytes - offset) / 64, block)
            moe_prefetch(part + sector * 64);
    }
}

WB_DEVICE_FN uint32_t moe_returns_of(const moe_call *call)
{
    const moe_handle *handle = call->handle;
    const uint64_t returns = handle->returns;
    return handle->owner == (uint64_t)call->buffer && returns <= call->plan.most_returns
               ? (uint32_t)returns
               : ~0u;
}

WB_DEVICE_FN void moe_combine_send(const moe_call *call, moe_block block)
{
    const uint32_t first_return = moe_warp(block) / moe_parts_of_row(&call->plan);
    moe_prefetch((const char *)call->handle + call->plan.returns_at +
                 moe_min(first_return, call->plan.most_returns - 1) * sizeof(moe_return));
    moe_prefetch(call->handle);
    if (block.thread / MOE_WARP > 1 &&
        moe_returns_of(call) != ~0u) /* the first two have the credits to see to */
        moe_prefetch_returns(call, block, moe_returns_of(call));
    uint64_t exchange;
    const moe_turn turn = moe_begin_send(call, block, MOE_COMBINE, &exchange);
    const uint32_t returns = moe_returns_of(call);
    if (block.index == 0 && block.thread == 0)
        call->handle->exchange[MOE_COMBINE] = exchange;
    if (returns == ~0u) { /* with no signal, the peers mask us instead of summing stale rows */
        if (block.index == 0 && block.thread == 0)
            moe_fail(call, MOE_BAD_HANDLE, 0, 0);
        return;
    }
    moe_return_to_mapped(call, block, turn, returns);
    if (call->any_queued)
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
    for (uint32_t first = 0; first < plan->top_k; first += MOE_WARP) {
        const uint32_t k = first + block.thread % MOE_WARP;
        const uint32_t expert =
            k < plan->top_k ? ((const uint16_t *)(call->handle + 1))[token * plan->top_k + k]
                            : MOE_NO_EXPERT;
        present |= moe_warp_ballot(expert < plan->experts &&
                                   moe_rank_words(block)[expert / plan->local_experts])
                   << first;
    }
    return present;
}

/* A warp takes 8 channels a lane of one token. */
WB_DEVICE_FN void moe_combine_receive(const moe_call *call, moe_block block)
{
    const moe_plan *plan = &call->plan;
    const wb_moe_combine_args *args = &call->combine;
    const uint32_t slices = (plan->hidden / 8 + MOE_WARP - 1) / MOE_WARP,
                   items = (uint32_t)args->tokens * slices;
    const uint32_t top_k = (uint32_t)args->top_k, lane = block.thread % MOE_WARP;
    if (moe_warp(block) < items) {
        moe_prefetch((const uint16_t *)(call->handle + 1) + moe_warp(block) / slices * plan->top_k);
        moe_prefetch(args->topk_weights + moe_warp(block) / slices * top_k);
    }
    moe_turn turn;
    if (!moe_begin_receive(call, block, MOE_COMBINE, &turn))
        return;
    if (block.index == 0)
        FOR_THREADS (sender, plan->nranks, block)
            moe_give_verdict(call, block, sender, turn, moe_has_arrived(call, sender, turn));
    for (uint32_t item = moe_warp(block), ahead = 0; ahead < 2 && item < items;
         item += moe_warps(block), ahead++)
        FOR_LANES (i, top_k * 8, block) /* 8 sectors of 64 bytes in each row */
            moe_prefetch(call->base +
                         moe_place_at(plan, turn, item / slices * plan->top_k + i / 8) +
                         item % slices * 512 + i % 8 * 64);
    moe_take_verdicts(call, block, turn);

    if (call->handle->tokens != (uint32_t)args->tokens || call->handle->top_k != top_k) {
        if (block.index == 0 && block.thread == 0)
            moe_fail(call, MOE_BAD_HANDLE, 0, 0);
        return;
    }
    for (uint32_t item = moe_warp(block); item < items; item += moe_warps(block)) {
        const uint32_t token = item / slices, channel = (item % slices * MOE_WARP + lane) * 8;
        const uint32_t present = moe_rows_present(call, block, token);
        if (channel < plan->hidden)
            moe_weighted_sum(
                (uint16_t *)args->out + (size_t)token * plan->hidden + channel,
                (const uint16_t *)(call->base + moe_place_at(plan, turn, token * plan->top_k)) +
                    channel,
                plan->hidden, args->topk_weights + (size_t)token * top_k, top_k, present);
    }
}

#endif
