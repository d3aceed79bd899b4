/* Dispatch and combine on the host: checking arguments and launching. */
#include "block.h"
#include "moe.h"

#include <warpbell/trace.h>

#define DEFAULT_TIMEOUT_US 100000000u

static wb_status check_array(const char *name, const void *array, bool needed, size_t alignment)
{
    if (needed && !array)
        return wb_error(WB_ERR_ARG, "`%s` is NULL", name);
    return (uintptr_t)array % alignment
               ? wb_error(WB_ERR_ARG, "`%s` is not aligned to %zu bytes", name, alignment)
               : WB_OK;
}

static moe_divisor pieces_of(uint32_t bytes, uint32_t piece)
{
    return moe_divisor_for((bytes + piece - 1) / piece);
}

static wb_status begin_call(const wb_moe *moe, wb_moe_phases phases, int tokens, int *top_k,
                            void *handle, uint64_t timeout_us, moe_call *call)
{
    const moe_plan *plan = &moe->call.plan;
    if (phases < WB_MOE_SEND || phases > WB_MOE_BOTH)
        return wb_error(WB_ERR_ARG,
                        "the phases must be WB_MOE_SEND, WB_MOE_RECEIVE or WB_MOE_BOTH");
    if (tokens < 0 || (uint32_t)tokens > plan->max_tokens)
        return wb_error(WB_ERR_ARG, "%d tokens, but max_tokens is %u", tokens, plan->max_tokens);
    if (*top_k < 0 || (uint32_t)*top_k > plan->top_k)
        return wb_error(WB_ERR_ARG, "top_k is %d, but the config's is %u", *top_k, plan->top_k);
    *top_k = *top_k ? *top_k : (int)plan->top_k;
    call->by_top_k = moe_divisor_for((uint32_t)*top_k);
    timeout_us = timeout_us ? timeout_us : DEFAULT_TIMEOUT_US;
    call->timeout_ns = timeout_us < UINT64_MAX / 1000 ? timeout_us * 1000 : UINT64_MAX;
    call->handle = handle;
    return check_array("handle", handle, true, 16);
}

static bool is_in_flight(const wb_moe *moe, const void *handle)
{
    for (int kind = 0; kind < 2; kind++)
        if (moe->unreceived[kind][0] == handle || moe->unreceived[kind][1] == handle)
            return true;
    return false;
}

/* `wanted` is the number of blocks for the send and for the receive; max_sms limits both. */
static wb_status launch(wb_moe *moe, int kind, wb_moe_phases phases, moe_call *call,
                        const uint32_t wanted[2], void *stream)
{
    /* Graphs are replayed unseen, so only eager calls can be counted. */
    const void **unreceived = moe->unreceived[kind];
    const bool in_flight = is_in_flight(moe, call->handle);
    const bool counted = phases != WB_MOE_BOTH || in_flight || unreceived[0] || unreceived[1];
    const bool captured =
        (counted || moe->traps_in_graphs) && moe_is_capturing(&moe->launcher, stream);
    const bool eager = counted && !captured;
    call->traps = captured && moe->traps_in_graphs;
    if (!eager && phases == WB_MOE_RECEIVE) { /* its replays will receive eager sends */
        moe->received_unseen[kind] = true;
        unreceived[0] = unreceived[1] = NULL;
    }
    if (eager && phases & WB_MOE_SEND && unreceived[0])
        return wb_error(WB_ERR_ARG,
                        "the older of the last two %s is still in flight: receive it first",
                        kind == MOE_DISPATCH ? "dispatches" : "combines");
    if (eager && phases & WB_MOE_SEND && in_flight)
        return wb_error(WB_ERR_ARG, "this handle's last send is still in flight: receive it first");
    for (int half = 0; half < 2; half++)
        if (phases & (half ? WB_MOE_RECEIVE : WB_MOE_SEND))
            MOE_TRY(moe_launch(&moe->launcher, (moe_step)(2 * kind + half), call,
                               moe_min(wanted[half], moe->launcher.sms), stream));
    if (eager && phases & WB_MOE_SEND && !moe->received_unseen[kind]) {
        unreceived[0] = unreceived[1];
        unreceived[1] = call->handle;
    }
    for (int age = 0; eager && phases & WB_MOE_RECEIVE && age < 2; age++)
        if (unreceived[age] == call->handle)
            unreceived[age] = NULL;
    return WB_OK;
}

wb_status wb_moe_dispatch(wb_moe *moe, const wb_moe_dispatch_args *args, wb_moe_phases phases,
                          void *stream)
{
    WB_TRACE_CALL();
    MOE_TRY(moe_require(moe, __func__));
    moe_call call = moe->call;
    wb_moe_dispatch_args *own = &call.dispatch;
    MOE_TRY(moe_adopt("wb_moe_dispatch_args", args, own, sizeof *own));
    MOE_TRY(begin_call(moe, phases, own->tokens, &own->top_k, own->handle, own->timeout_us, &call));
    if ((unsigned)own->format > WB_MOE_FP8_UE8M0)
        return wb_error(WB_ERR_ARG, "%d is no wb_moe_format", (int)own->format);
    if (own->reserved)
        return wb_error(WB_ERR_ARG, "`reserved` is %d; it must be 0", own->reserved);
    const bool reads = phases & WB_MOE_SEND && own->tokens, writes = phases & WB_MOE_RECEIVE;
    MOE_TRY(check_array("x", own->x, reads, 16));
    MOE_TRY(check_array("topk_idx", own->topk_idx, reads, 8));
    MOE_TRY(check_array("recv_x", own->recv_x, writes, 16));
    MOE_TRY(check_array("recv_scales", own->recv_scales, writes && own->format != WB_MOE_BF16, 4));
    MOE_TRY(check_array("recv_count", own->recv_count, writes, 4));
    MOE_TRY(check_array("src_info", own->src_info, false, 4));
    MOE_TRY(check_array("layout_range", own->layout_range, false, 8));
    MOE_TRY(check_array("cumulative_count", own->cumulative_count, false, 4));
    MOE_TRY(check_array("wait_ns", call.wait_ns = own->wait_ns, false, 8));
    call.by_parts =
        pieces_of(call.plan.hidden * (own->format == WB_MOE_BF16 ? 2 : 1), MOE_PART_BYTES);
    return launch(moe, MOE_DISPATCH, phases, &call,
                  (uint32_t[]){(uint32_t)own->tokens + 1, UINT32_MAX}, stream);
}

wb_status wb_moe_combine(wb_moe *moe, const wb_moe_combine_args *args, wb_moe_phases phases,
                         void *stream)
{
    WB_TRACE_CALL();
    MOE_TRY(moe_require(moe, __func__));
    moe_call call = moe->call;
    wb_moe_combine_args *own = &call.combine;
    MOE_TRY(moe_adopt("wb_moe_combine_args", args, own, sizeof *own));
    MOE_TRY(begin_call(moe, phases, own->tokens, &own->top_k, own->handle, own->timeout_us, &call));
    const bool sums = phases & WB_MOE_RECEIVE && own->tokens;
    MOE_TRY(check_array("x", own->x, phases & WB_MOE_SEND, 16));
    MOE_TRY(check_array("topk_weights", own->topk_weights, sums, 4));
    MOE_TRY(check_array("topk_idx", own->topk_idx, false, 8));
    MOE_TRY(check_array("out", own->out, sums, 16));
    MOE_TRY(check_array("wait_ns", call.wait_ns = own->wait_ns, false, 8));
    call.by_parts = pieces_of(2 * call.plan.hidden, MOE_PART_BYTES);
    call.by_slices = pieces_of(2 * call.plan.hidden, MOE_SLICE_BYTES);
    const uint32_t summing_blocks = (uint32_t)own->tokens * call.by_slices.value / 4 + 1;
    return launch(moe, MOE_COMBINE, phases, &call, (uint32_t[]){UINT32_MAX, summing_blocks},
                  stream);
}
