/* Reading, checking and beginning a handle. handle.h has the format. */
#ifndef WB_MOE_HANDLES_H
#define WB_MOE_HANDLES_H

#include "common/peers.h"

WB_DEVICE_FN char *moe_in_handle(const moe_call *call, uint64_t offset)
{
    return (char *)call->handle + offset;
}

WB_DEVICE_FN uint16_t *moe_experts_of(const moe_call *call)
{
    return (uint16_t *)(call->handle + 1);
}

WB_DEVICE_FN moe_range *moe_table_of(const moe_call *call)
{
    return (moe_range *)moe_in_handle(call, call->in_handle.table_at);
}

/* `table` is the handle's, or a block's own. */
WB_DEVICE_FN moe_range *moe_range_in(const moe_call *call, moe_range *table, uint32_t sender,
                                     uint32_t local_expert)
{
    return table + sender * (call->local_experts + MOE_FURTHER_RANGES) + local_expert;
}

/* `which` is MOE_ITS_TOKENS or MOE_ITS_RETURNS. */
WB_DEVICE_FN moe_range *moe_sender_range(const moe_call *call, moe_range *table, uint32_t sender,
                                         uint32_t which)
{
    return moe_range_in(call, table, sender, call->local_experts + which);
}

WB_DEVICE_FN uint32_t moe_first_return_of(const moe_call *call, uint32_t sender)
{
    return moe_sender_range(call, moe_table_of(call), sender, MOE_ITS_RETURNS)->first;
}

WB_DEVICE_FN moe_return *moe_returns_of(const moe_call *call)
{
    return (moe_return *)moe_in_handle(call, call->in_handle.returns_at);
}

WB_DEVICE_FN moe_account *moe_account_of(const moe_call *call, uint32_t rank)
{
    return (moe_account *)moe_in_handle(call, call->in_handle.accounts_at) + rank;
}

WB_DEVICE_FN moe_entry *moe_entry_of(const moe_call *call, uint32_t rank, uint32_t token)
{
    return (moe_entry *)moe_in_handle(call, call->in_handle.entries_at) +
           (size_t)rank * call->shape.max_tokens + token;
}

WB_DEVICE_FN moe_choice *moe_choices_of(const moe_call *call)
{
    return (moe_choice *)moe_in_handle(call, call->in_handle.choices_at);
}

/* A row of a combine's x. */
WB_DEVICE_FN const char *moe_row_of(const moe_call *call, uint32_t row)
{
    return (const char *)call->combine.x + (size_t)row * call->row_bytes;
}

/* An id as a handle keeps it. */
WB_DEVICE_FN uint32_t moe_expert_of(const moe_call *call, int64_t id)
{
    return (uint64_t)id < call->shape.experts ? (uint32_t)id
           : id == -1                         ? MOE_NO_EXPERT
                                              : MOE_UNKNOWN_EXPERT;
}

/* Whether the dispatch writes the routing into its handle. */
WB_DEVICE_FN bool moe_fills_handle(const moe_call *call)
{
    return !(call->dispatch.flags & (WB_MOE_REPLAY | MOE_ONLY_COUNTS));
}

WB_DEVICE_FN void moe_begin_handle(const moe_call *call, uint64_t exchange, bool has_accounts)
{
    const moe_handle handle = {call->owner,
                               exchange + 1,
                               {exchange + 1, 0},
                               0,
                               (uint32_t)call->dispatch.tokens,
                               (uint32_t)call->dispatch.top_k,
                               0,
                               0,
                               call->shape,
                               0,
                               has_accounts,
                               0};
    *call->handle = handle;
}

/* The checks below use & and not &&, so that their loads overlap. */

/* Whether the handle is from a dispatch of this wb_moe since its last reset. */
WB_DEVICE_FN bool moe_handle_is_current(const moe_call *call)
{
    return (call->handle->owner == call->owner) &
           (call->handle->origin > moe_state_of(call)->epoch);
}

/* Without this, the call's offsets into the handle would be wrong. Rows may have any width. */
WB_DEVICE_FN bool moe_handle_has_shape(const moe_call *call)
{
    const moe_outline its = call->handle->shape, ours = call->shape;
    return (its.max_tokens == ours.max_tokens) & (its.experts == ours.experts) &
           (its.layout == ours.layout) & (its.alignment == ours.alignment) &
           (its.capacity == ours.capacity);
}

WB_DEVICE_FN bool moe_handle_has_batch(const moe_call *call, int tokens, int top_k)
{
    return (call->handle->tokens == (uint32_t)tokens) & (call->handle->top_k == (uint32_t)top_k);
}

/* Whether a combine or a replay of this call's shape may use it. */
WB_DEVICE_FN bool moe_handle_is_filled(const moe_call *call)
{
    const bool current = moe_handle_is_current(call), has_shape = moe_handle_has_shape(call);
    return current & has_shape & (call->handle->received == 1);
}

#endif
