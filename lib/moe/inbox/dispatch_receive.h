/* Dispatch, second half. A warp takes part of an arrived token and stores it in the row of each
 * local expert that the token chose. moe_rank_words() holds each sender's token count + 1, or 0 if
 * the sender is masked. */
#ifndef WB_MOE_DISPATCH_RECEIVE_H
#define WB_MOE_DISPATCH_RECEIVE_H

#include "common/exchange.h"
#include "common/rows.h"

/* How many of `sender`'s rows go to one of our experts. */
WB_DEVICE_FN uint32_t moe_count_from(const moe_call *call, moe_block block, moe_turn turn,
                                     uint32_t sender, uint32_t local_expert)
{
    const moe_plan *plan = &call->plan;
    const uint32_t *counts =
        (const uint32_t *)(call->base + moe_message_at(plan, turn, sender) + plan->counts_at);
    return moe_rank_words(block)[sender] ? counts[local_expert] : 0;
}

/* An expert's rows from the ranks below `sender`, summed by a warp. */
WB_DEVICE_FN uint32_t moe_rows_before(const moe_call *call, moe_block block, moe_turn turn,
                                      uint32_t sender, uint32_t local_expert)
{
    uint32_t rows = 0;
    FOR_LANES (rank, sender, block)
        rows += moe_count_from(call, block, turn, rank, local_expert);
    return moe_warp_sum(rows);
}

WB_DEVICE_FN void moe_describe_expert(const moe_call *call, moe_block block, moe_turn turn,
                                      uint32_t expert, uint32_t share, bool awaited)
{
    const moe_plan *plan = &call->plan;
    const wb_moe_dispatch_args *args = &call->dispatch;
    const uint32_t capacity = plan->nranks * call->shape.max_tokens;
    const uint32_t sent = moe_rows_before(call, block, turn, plan->nranks, expert),
                   rows = moe_min(sent, capacity);
    MOE_ROLLED
    for (uint32_t unused = rows + share * MOE_WARP + block.thread % MOE_WARP;
         args->src_info && unused < capacity; unused += MOE_PADDING_WARPS * MOE_WARP)
        args->src_info[(size_t)expert * capacity + unused] = -1;
    if (share != 0)
        return;
    if (block.thread % MOE_WARP == 0) {
        args->recv_count[expert] = (int32_t)rows;
        if (args->cumulative_count)
            args->cumulative_count[expert] += (int32_t)rows;
        if (MOE_SELDOM(sent > capacity)) /* only repeated choices can do that */
            moe_overflow(call, call->rank * call->local_experts + expert, sent);
    }
    uint32_t first_row = 0;
    MOE_ROLLED
    for (uint32_t first = 0; first < plan->nranks; first += MOE_WARP) {
        const uint32_t sender = first + block.thread % MOE_WARP;
        const uint32_t count =
            sender < plan->nranks ? moe_count_from(call, block, turn, sender, expert) : 0;
        const uint32_t begin = moe_min(first_row + moe_warp_sum_before(count, block), rows);
        const moe_range range = {expert * capacity + begin, moe_min(count, rows - begin)};
        if (sender < plan->nranks && awaited)
            *moe_range_of(call, expert, sender) = range;
        if (sender < plan->nranks && args->layout_range)
            args->layout_range[expert * plan->nranks + sender] = (int64_t)begin << 32 | range.count;
        first_row += moe_warp_sum(count);
    }
}

/* Items go by token, then sender, then part, so that a short batch uses the first warps. */
typedef struct moe_item {
    uint32_t token, sender, part, parts;
    uint32_t row_bytes, offset, bytes; /* the part's */
    const char *values;
    const uint32_t *choices;
} moe_item;

WB_DEVICE_FN moe_item moe_item_at(const moe_call *call, moe_turn turn, uint32_t index)
{
    const moe_plan *plan = &call->plan;
    moe_item item;
    item.row_bytes = call->row_bytes;
    item.parts = call->by_parts.value;
    const uint32_t row = moe_divide(index, call->by_parts);
    item.part = index - row * item.parts;
    item.token = moe_divide(row, call->by_ranks);
    item.sender = row - item.token * plan->nranks;
    item.offset = item.part * MOE_PART_BYTES;
    item.bytes = moe_min(MOE_PART_BYTES, item.row_bytes - item.offset);
    const char *message = call->base + moe_message_at(plan, turn, item.sender);
    item.values = message + plan->tokens_at + item.token * plan->token_bytes;
    item.choices = (const uint32_t *)(message + sizeof(moe_header)) + item.token * plan->top_k;
    return item;
}

WB_DEVICE_FN void moe_deliver(const moe_call *call, moe_block block, moe_turn turn, moe_item item,
                              const moe_part *part, uint32_t k, uint32_t expert, uint32_t position)
{
    const moe_plan *plan = &call->plan;
    const wb_moe_dispatch_args *args = &call->dispatch;
    const uint32_t in_expert = moe_rows_before(call, block, turn, item.sender, expert) + position;
    const uint32_t capacity = plan->nranks * call->shape.max_tokens,
                   row = expert * capacity + in_expert;
    if (in_expert >= capacity)
        return;
    const bool keeps_books = item.part == 0 && block.thread % MOE_WARP == 0;
    const uint64_t nth_return = keeps_books ? wb_rank_fetch_add(&call->handle->returns, 1) : 0;
    moe_store_part(block, part, (char *)args->recv_x + (size_t)row * item.row_bytes + item.offset,
                   item.bytes);
    if (item.part == item.parts - 1 && call->scales)
        moe_store_scales(call, block, item.values,
                         (uint32_t *)args->recv_scales + (size_t)expert * call->scales * capacity +
                             in_expert,
                         capacity);
    if (keeps_books && args->src_info)
        args->src_info[row] = (int32_t)item.token;
    if (keeps_books && nth_return < call->in_handle.most_returns) {
        const moe_return way_back = {row, item.sender, item.token * plan->top_k + k, {0}};
        moe_returns_of(call)[nth_return] = way_back;
    }
}

WB_DEVICE_FN void moe_unpack(const moe_call *call, moe_block block, moe_turn turn, moe_item item)
{
    const moe_plan *plan = &call->plan;
    MOE_ROLLED
    for (uint32_t first = 0; first < plan->top_k; first += MOE_WARP) {
        const uint32_t k = first + block.thread % MOE_WARP;
        const uint32_t choice = k < plan->top_k ? item.choices[k] : MOE_NO_CHOICE;
        const uint32_t expert = (choice >> MOE_POSITION_BITS) - call->rank * call->local_experts,
                       position = choice % (1u << MOE_POSITION_BITS);
        uint32_t ours = moe_warp_ballot(expert < call->local_experts);
        if (!ours)
            continue;
        moe_part part;
        moe_load_part(block, &part, item.values + item.offset, item.bytes);
        MOE_ROLLED
        for (; ours; ours &= ours - 1) {
            const uint32_t lane = moe_lowest_bit(ours);
            moe_deliver(call, block, turn, item, &part, first + lane, moe_warp_take(expert, lane),
                        moe_warp_take(position, lane));
        }
    }
}

/* The other warps do this while the first waits for arrivals. If the message is in already, as when
 * the halves are launched apart, it is then in the L2 cache in time. What is read here is only a
 * hint, since it may be half written. */
WB_DEVICE_FN void moe_prefetch_item(const moe_call *call, moe_block block, moe_turn turn,
                                    moe_item item)
{
#ifdef __CUDA_ARCH__
    const moe_plan *plan = &call->plan;
    if (item.token >= call->shape.max_tokens)
        return;
    const char *message = call->base + moe_message_at(plan, turn, item.sender);
    const uint32_t lane = block.thread % MOE_WARP, first_expert = call->rank * call->local_experts;
    moe_prefetch(message + plan->counts_at +
                 sizeof(uint32_t) * moe_min(lane, call->local_experts - 1));
    const uint32_t tokens = wb_load32(&((const moe_terms *)message)->tokens),
                   choice = wb_load32(item.choices + moe_min(lane, plan->top_k - 1));
    const uint32_t expert = (choice >> MOE_POSITION_BITS) - first_expert,
                   scale_bytes = 4 * call->sent_scales;
    if (moe_warp_ballot(item.token < tokens && expert < call->local_experts))
        moe_prefetch_range(block, item.values + item.offset,
                           item.bytes + (item.part == item.parts - 1 ? scale_bytes : 0));
#else
    (void)call, (void)block, (void)turn, (void)item;
#endif
}

WB_DEVICE_FN void moe_dispatch_receive(const moe_call *call, moe_block block)
{
    const moe_plan *plan = &call->plan;
    moe_turn turn;
    /* A second receive leaves the first one's rows alone. Any other that is refused gives none. */
    const bool awaited = moe_begin_receive(call, block, MOE_DISPATCH, &turn);
    if (MOE_SELDOM(!awaited) && call->handle->owner == call->owner && call->handle->received)
        return;
    if (block.thread >= MOE_WARP)
        moe_prefetch_item(call, block, turn, moe_item_at(call, turn, moe_warp(block)));
    FOR_THREADS (sender, plan->nranks, block)
        moe_rank_words(block)[sender] =
            awaited ? moe_examine_sender(call, block, turn, sender, &call->terms) : 0;
    wb_scope_sync(WB_BLOCK);
    if (awaited)
        moe_take_round(call, block, turn);
    if (awaited && block.index == 0 && block.thread == 0)
        call->handle->received = 1;

    /* The last warps have the least else to do. */
    MOE_ROLLED
    for (uint32_t i = moe_warps(block) - 1 - moe_warp(block);
         i < call->local_experts * MOE_PADDING_WARPS; i += moe_warps(block))
        moe_describe_expert(call, block, turn, i / MOE_PADDING_WARPS, i % MOE_PADDING_WARPS,
                            awaited);
    uint32_t most_tokens = 0; /* + 1, so that the time does not grow with the bound */
    FOR_LANES (sender, plan->nranks, block)
        most_tokens = moe_max(most_tokens, (uint32_t)moe_rank_words(block)[sender]);
    most_tokens = moe_warp_max(most_tokens);
    MOE_ROLLED
    for (uint32_t index = moe_warp(block);; index += moe_warps(block)) {
        const moe_item item = moe_item_at(call, turn, index);
        if (item.token + 1 >= most_tokens)
            return;
        if (item.token + 1 < moe_rank_words(block)[item.sender])
            moe_unpack(call, block, turn, item);
    }
}

#endif
