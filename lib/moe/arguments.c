/* Checking a call's arguments, and making them into a kernel's. */
#include <inttypes.h>
#include <limits.h>

#include "moe.h"

#define DEFAULT_TIMEOUT_US 100000000u

enum { LARGEST_ALIGNMENT = 1 << 16 };

static wb_status check_array(const char *name, const void *array, bool needed, size_t alignment)
{
    if (needed && !array)
        return wb_error(WB_ERR_ARG, "`%s` is NULL", name);
    return (uintptr_t)array % alignment
               ? wb_error(WB_ERR_ARG, "`%s` is not aligned to %zu bytes", name, alignment)
               : WB_OK;
}

/* An argument that would be ignored is more likely a mistake than not. */
static wb_status check_use(const char *name, bool given, bool used, const char *use)
{
    return given && !used ? wb_error(WB_ERR_ARG, "`%s` is only for %s", name, use) : WB_OK;
}

static wb_status check_flags(unsigned flags, unsigned known, const moe_call *call)
{
    if (flags & ~known)
        return wb_error(WB_ERR_ARG, "`flags` has %#x, which this call does not take",
                        flags & ~known);
    return check_use("WB_MOE_ALL_WEIGHTS", flags & WB_MOE_ALL_WEIGHTS,
                     flags & WB_MOE_CARRY_WEIGHTS && call->shape.layout == WB_MOE_BY_RANK,
                     "WB_MOE_CARRY_WEIGHTS by rank");
}

static wb_status outline(const wb_moe *moe, wb_moe_shape shape, moe_outline *filled)
{
    const wb_moe_config *config = &moe->config;
    const int experts = shape.experts ? shape.experts : config->experts;
    const bool padded = shape.layout == WB_MOE_PADDED;
    if (shape.max_tokens < 0 || shape.max_tokens > config->max_tokens)
        return wb_error(WB_ERR_ARG, "the shape's max_tokens is %d, but the config's is %d",
                        shape.max_tokens, config->max_tokens);
    if (shape.hidden < 0 || shape.hidden > config->hidden || shape.hidden % 8)
        return wb_error(
            WB_ERR_ARG,
            "the shape's hidden is %d; it must be a multiple of 8, up to the config's %d",
            shape.hidden, config->hidden);
    MOE_TRY(moe_check_experts(experts, (int)moe->call.plan.nranks));
    if ((unsigned)shape.layout > WB_MOE_BY_RANK)
        return wb_error(WB_ERR_ARG, "%d is no wb_moe_layout", (int)shape.layout);
    if (shape.alignment < 0 || shape.alignment > LARGEST_ALIGNMENT)
        return wb_error(WB_ERR_ARG, "the alignment is %d; it must be 0 to %d", shape.alignment,
                        LARGEST_ALIGNMENT);
    if (shape.capacity < 0)
        return wb_error(WB_ERR_ARG, "the capacity is %d rows", shape.capacity);
    MOE_TRY(check_use("alignment", shape.alignment > 1, !padded, "layouts that are not padded"));
    MOE_TRY(check_use("capacity", shape.capacity, !padded, "layouts that are not padded"));
    const uint32_t tokens = (uint32_t)(shape.max_tokens ? shape.max_tokens : config->max_tokens);
    *filled = (moe_outline){tokens,
                            (uint32_t)(shape.hidden ? shape.hidden : config->hidden),
                            (uint32_t)experts,
                            shape.layout,
                            (uint32_t)(shape.alignment ? shape.alignment : 1),
                            padded ? (uint32_t)experts * tokens : (uint32_t)shape.capacity};
    return WB_OK;
}

/* Begins `call` with all that follows from a shape and a top_k, whose default it fills in. */
static wb_status take_shape(const wb_moe *moe, wb_moe_shape shape, int *top_k, moe_call *call)
{
    const moe_plan *plan = &call->plan;
    MOE_TRY(outline(moe, shape, &call->shape));
    if (*top_k < 0 || (uint32_t)*top_k > plan->top_k)
        return wb_error(WB_ERR_ARG, "top_k is %d, but the config's is %u", *top_k, plan->top_k);
    *top_k = *top_k ? *top_k : (int)plan->top_k;
    call->by_top_k = moe_divisor_for((uint32_t)*top_k);
    call->local_experts = call->shape.experts / plan->nranks;
    call->by_local_experts = moe_divisor_for(call->local_experts);
    call->by_padded_rows = moe_divisor_for(plan->nranks * call->shape.max_tokens);
    call->row_bytes = 2 * call->shape.hidden;
    call->in_handle = moe_plan_handle(plan, &call->shape, (uint32_t)*top_k);
    return WB_OK;
}

static wb_status take_batch(int tokens, int top_k, uint64_t timeout_us, moe_call *call)
{
    if (tokens < 0 || (uint32_t)tokens > call->shape.max_tokens)
        return wb_error(WB_ERR_ARG, "%d tokens, but max_tokens is %u", tokens,
                        call->shape.max_tokens);
    const uint64_t rows = (uint64_t)call->plan.nranks * (uint64_t)tokens * (uint64_t)top_k;
    if (rows > INT_MAX / 2)
        return wb_error(WB_ERR_ARG,
                        "%d tokens with top_k %d on %u ranks could give one rank %" PRIu64
                        " rows; the limit is %d",
                        tokens, top_k, call->plan.nranks, rows, INT_MAX / 2);
    timeout_us = timeout_us ? timeout_us : DEFAULT_TIMEOUT_US;
    call->timeout_ns = timeout_us < UINT64_MAX / 1000 ? timeout_us * 1000 : UINT64_MAX;
    return WB_OK;
}

static wb_status take_sms(const wb_moe *moe, int64_t max_sms, moe_call *call)
{
    if (max_sms < 0)
        return wb_error(WB_ERR_ARG,
                        "max_sms is %" PRId64 "; it must be 0 for the config's, or more", max_sms);
    call->sms = (uint32_t)moe_smaller(max_sms ? (uint64_t)max_sms : UINT32_MAX, moe->launcher.sms);
    return WB_OK;
}

static wb_status take_handle(void *handle, wb_moe_phases phases, int64_t *wait_ns, moe_call *call)
{
    if (phases < WB_MOE_SEND || phases > WB_MOE_BOTH)
        return wb_error(WB_ERR_ARG,
                        "the phases must be WB_MOE_SEND, WB_MOE_RECEIVE or WB_MOE_BOTH");
    call->phases = (uint8_t)phases;
    MOE_TRY(check_array("wait_ns", call->wait_ns = wait_ns, false, 8));
    return check_array("handle", call->handle = handle, true, 16);
}

/* Without `in_place` the buffer is only checked. */
static wb_status take_buffer(const wb_moe *moe, wb_buffer buffer, const void *x, uint64_t bytes,
                             bool in_place, moe_call *call)
{
    if (!buffer)
        return WB_OK;
    const uint64_t size = wb_buffer_bytes(moe->comm, buffer),
                   at = bytes ? (uintptr_t)x - (uintptr_t)wb_buffer_ptr(moe->comm, buffer) : 0;
    if (!size)
        return wb_error(WB_ERR_ARG, "`x_buffer` is no live buffer of this communicator");
    if (at > size || bytes > size - at)
        return wb_error(WB_ERR_ARG,
                        "the %" PRIu64
                        " bytes of `x` do not lie within `x_buffer`, which has %" PRIu64,
                        bytes, size);
    if (!in_place)
        return WB_OK;
    call->x_buffer = buffer;
    call->x_number = (uint32_t)wb_buffer_number(moe->comm, buffer);
    call->x_at = at;
    call->x_buffer_bytes = size;
    return WB_OK;
}

static wb_status take_opaque_rows(moe_call *call)
{
    wb_moe_dispatch_args *args = &call->dispatch;
    const int64_t bytes = args->row_bytes + 4 * (int64_t)args->scale_words;
    if (args->row_bytes < 16 || args->row_bytes % 16 || args->scale_words < 0 ||
        (uint64_t)bytes > call->plan.token_bytes)
        return wb_error(WB_ERR_ARG,
                        "row_bytes is %d and scale_words %d; a row must be a multiple of 16 bytes, "
                        "and with its scales fit the %" PRIu64 " that the config's hidden gives",
                        args->row_bytes, args->scale_words, call->plan.token_bytes);
    call->row_bytes = (uint32_t)args->row_bytes;
    call->scales = call->sent_scales = (uint32_t)args->scale_words;
    if (!args->scale_strides[0] && !args->scale_strides[1]) {
        args->scale_strides[0] = args->scale_words;
        args->scale_strides[1] = 1;
    }
    return WB_OK;
}

static wb_status take_format(moe_call *call)
{
    const wb_moe_dispatch_args *args = &call->dispatch;
    if ((unsigned)args->format > WB_MOE_OPAQUE)
        return wb_error(WB_ERR_ARG, "%d is no wb_moe_format", (int)args->format);
    if (args->format == WB_MOE_OPAQUE)
        return take_opaque_rows(call);
    MOE_TRY(check_use("row_bytes", args->row_bytes, false, "WB_MOE_OPAQUE"));
    MOE_TRY(check_use("scales",
                      args->scales || args->scale_words || args->scale_strides[0] ||
                          args->scale_strides[1],
                      false, "WB_MOE_OPAQUE"));
    if (args->format == WB_MOE_BF16)
        return WB_OK;
    call->row_bytes = call->shape.hidden;
    call->sent_scales = (uint32_t)moe_pieces(call->shape.hidden, MOE_SCALE_GROUP);
    call->scales =
        (uint32_t)moe_pieces(call->sent_scales, args->format == WB_MOE_FP8_UE8M0 ? 4 : 1);
    return WB_OK;
}

static wb_status check_dispatch_uses(const moe_call *call)
{
    const wb_moe_dispatch_args *args = &call->dispatch;
    const bool packed = call->shape.layout != WB_MOE_PADDED,
               by_rank = call->shape.layout == WB_MOE_BY_RANK,
               carries = args->flags & WB_MOE_CARRY_WEIGHTS;
    const char *const not_padded = "layouts that are not padded";
    if (args->reserved)
        return wb_error(WB_ERR_ARG, "`reserved` is %d; it must be 0", args->reserved);
    MOE_TRY(check_flags(
        args->flags,
        WB_MOE_CARRY_WEIGHTS | WB_MOE_REPLAY | WB_MOE_ZERO_PADDING | WB_MOE_ALL_WEIGHTS, call));
    MOE_TRY(check_use("topk_idx", args->topk_idx, !(args->flags & WB_MOE_REPLAY),
                      "a dispatch that is no replay"));
    MOE_TRY(check_use("topk_weights", args->topk_weights, carries, "WB_MOE_CARRY_WEIGHTS"));
    MOE_TRY(check_use("recv_weights", args->recv_weights, carries, "WB_MOE_CARRY_WEIGHTS"));
    MOE_TRY(
        check_use("WB_MOE_ZERO_PADDING", args->flags & WB_MOE_ZERO_PADDING, packed, not_padded));
    MOE_TRY(check_use("recv_scales_stride", args->recv_scales_stride, packed, not_padded));
    MOE_TRY(check_use("expert_end", args->expert_end, packed, not_padded));
    MOE_TRY(check_use("rank_end", args->rank_end, packed, not_padded));
    MOE_TRY(check_use("recv_topk_idx", args->recv_topk_idx, by_rank, "WB_MOE_BY_RANK"));
    MOE_TRY(check_use("src_choice", args->src_choice, packed && !by_rank, "WB_MOE_BY_EXPERT"));
    MOE_TRY(check_use("layout_range", args->layout_range, !by_rank,
                      "layouts with a row for each choice"));
    if (args->recv_scales_stride && args->recv_scales_stride < (int64_t)call->shape.capacity)
        return wb_error(WB_ERR_ARG, "recv_scales_stride is %d, but the capacity is %u rows",
                        args->recv_scales_stride, call->shape.capacity);
    return WB_OK;
}

static wb_status check_dispatch_arrays(const moe_call *call, wb_moe_phases phases)
{
    const wb_moe_dispatch_args *args = &call->dispatch;
    const bool reads = phases & WB_MOE_SEND && args->tokens,
               counts = phases & (moe_is_small(call) ? WB_MOE_RECEIVE : WB_MOE_SEND),
               writes = counts && call->shape.capacity, replays = args->flags & WB_MOE_REPLAY,
               carries = args->flags & WB_MOE_CARRY_WEIGHTS;
    MOE_TRY(check_array("x", args->x, reads, 16));
    MOE_TRY(check_array("scales", args->scales, reads && args->scale_words, 4));
    MOE_TRY(check_array("topk_idx", args->topk_idx, reads && !replays, 8));
    MOE_TRY(check_array("topk_weights", args->topk_weights, reads && carries, 4));
    MOE_TRY(check_array("recv_x", args->recv_x, writes, 16));
    MOE_TRY(check_array("recv_scales", args->recv_scales, writes && call->scales, 4));
    MOE_TRY(check_array("recv_weights", args->recv_weights, writes && carries, 4));
    MOE_TRY(check_array("recv_count", args->recv_count, counts && !replays, 4));
    MOE_TRY(check_array("recv_topk_idx", args->recv_topk_idx, false, 8));
    MOE_TRY(check_array("src_info", args->src_info, false, 4));
    MOE_TRY(check_array("src_choice", args->src_choice, false, 4));
    MOE_TRY(check_array("layout_range", args->layout_range, false, 8));
    MOE_TRY(check_array("expert_end", args->expert_end, false, 4));
    MOE_TRY(check_array("rank_end", args->rank_end, false, 4));
    return check_array("cumulative_count", args->cumulative_count, false, 4);
}

static void state_terms(moe_call *call)
{
    const wb_moe_dispatch_args *args = &call->dispatch;
    const bool has_columns =
        args->flags & WB_MOE_CARRY_WEIGHTS || call->shape.layout == WB_MOE_BY_RANK;
    call->terms =
        (moe_terms){.values = {[MOE_TERM_FORMAT] = args->format,
                               [MOE_TERM_FLAGS] = args->flags & (WB_MOE_CARRY_WEIGHTS |
                                                                 WB_MOE_REPLAY | MOE_ONLY_COUNTS),
                               [MOE_TERM_LAYOUT] = call->shape.layout,
                               [MOE_TERM_MAX_TOKENS] = call->shape.max_tokens,
                               [MOE_TERM_HIDDEN] = call->shape.hidden,
                               [MOE_TERM_EXPERTS] = call->shape.experts,
                               [MOE_TERM_TOP_K] = has_columns ? (uint32_t)args->top_k : 0,
                               [MOE_TERM_ROW_BYTES] = call->row_bytes,
                               [MOE_TERM_SCALE_WORDS] = call->sent_scales,
                               [MOE_TERM_BUFFER] = call->x_number},
                    .tokens = (uint32_t)args->tokens};
}

static wb_status take_dispatch_shape(const wb_moe *moe, const wb_moe_dispatch_args *args,
                                     moe_call *call)
{
    *call = moe->call;
    MOE_TRY(moe_adopt("wb_moe_dispatch_args", args, &call->dispatch, sizeof call->dispatch));
    MOE_TRY(take_sms(moe, call->dispatch.max_sms, call));
    return take_shape(moe, call->dispatch.shape, &call->dispatch.top_k, call);
}

wb_status moe_prepare_dispatch(const wb_moe *moe, const wb_moe_dispatch_args *args,
                               wb_moe_phases phases, moe_call *call)
{
    const wb_moe_dispatch_args *own = &call->dispatch;
    MOE_TRY(take_dispatch_shape(moe, args, call));
    MOE_TRY(take_batch(own->tokens, own->top_k, own->timeout_us, call));
    MOE_TRY(take_handle(own->handle, phases, own->wait_ns, call));
    MOE_TRY(take_format(call));
    MOE_TRY(check_dispatch_uses(call));
    MOE_TRY(check_dispatch_arrays(call, phases));
    const size_t handle_bytes = own->handle_bytes ? own->handle_bytes : moe->handle_bytes;
    if (handle_bytes < call->in_handle.bytes)
        return wb_error(WB_ERR_ARG,
                        "this shape needs a handle of %" PRIu64
                        " bytes, but `handle_bytes` is %zu: "
                        "ask wb_moe_handle_bytes_for",
                        call->in_handle.bytes, handle_bytes);
    /* Tokens that are quantised here must be staged in any case. A small batch is too, so that its
     * send need not wait for its readers. */
    MOE_TRY(take_buffer(moe, !moe_quantises(call) && phases & WB_MOE_SEND ? own->x_buffer : NULL,
                        own->x, (uint64_t)own->tokens * call->row_bytes, !moe_is_small(call),
                        call));
    state_terms(call);
    return WB_OK;
}

wb_status moe_prepare_count(const wb_moe *moe, const wb_moe_dispatch_args *args, moe_call *call)
{
    wb_moe_dispatch_args *own = &call->dispatch;
    MOE_TRY(take_dispatch_shape(moe, args, call));
    MOE_TRY(take_batch(own->tokens, own->top_k, own->timeout_us, call));
    MOE_TRY(check_array("topk_idx", own->topk_idx, own->tokens, 8));
    *own = (wb_moe_dispatch_args){.tokens = own->tokens,
                                  .top_k = own->top_k,
                                  .topk_idx = own->topk_idx,
                                  .shape = own->shape,
                                  .flags = MOE_ONLY_COUNTS};
    call->phases = WB_MOE_BOTH;
    call->handle = (moe_handle *)(call->base + call->plan.count_handle_at);
    state_terms(call);
    return WB_OK;
}

static wb_status check_combine_uses(const moe_call *call)
{
    const wb_moe_combine_args *args = &call->combine;
    const bool weighted = args->sum == WB_MOE_WEIGHTED,
               carries = args->flags & WB_MOE_CARRY_WEIGHTS;
    if ((unsigned)args->sum > WB_MOE_EARLY)
        return wb_error(WB_ERR_ARG, "%d is no wb_moe_sum", (int)args->sum);
    if (weighted && call->shape.layout == WB_MOE_BY_RANK)
        return wb_error(WB_ERR_ARG, "by rank a row stands for several choices, so `sum` must be "
                                    "WB_MOE_PLAIN or WB_MOE_EARLY");
    MOE_TRY(check_flags(args->flags, WB_MOE_CARRY_WEIGHTS | WB_MOE_ALL_WEIGHTS, call));
    MOE_TRY(check_use("topk_weights", args->topk_weights, weighted, "WB_MOE_WEIGHTED"));
    MOE_TRY(check_use("topk_idx", args->topk_idx, weighted, "WB_MOE_WEIGHTED"));
    MOE_TRY(check_use("row_weights", args->row_weights, carries, "WB_MOE_CARRY_WEIGHTS"));
    return check_use("out_weights", args->out_weights, carries, "WB_MOE_CARRY_WEIGHTS");
}

static wb_status check_combine_arrays(const moe_call *call, wb_moe_phases phases)
{
    const wb_moe_combine_args *args = &call->combine;
    const bool reads = phases & WB_MOE_SEND && call->shape.capacity,
               sums = (phases & WB_MOE_RECEIVE || !moe_combines_in_inboxes(call)) && args->tokens,
               carries = args->flags & WB_MOE_CARRY_WEIGHTS;
    MOE_TRY(check_array("x", args->x, reads, 16));
    MOE_TRY(check_array("row_weights", args->row_weights, reads && carries, 4));
    MOE_TRY(
        check_array("topk_weights", args->topk_weights, sums && args->sum == WB_MOE_WEIGHTED, 4));
    MOE_TRY(check_array("topk_idx", args->topk_idx, false, 8));
    MOE_TRY(check_array("bias[0]", args->bias[0], false, 16));
    MOE_TRY(check_array("bias[1]", args->bias[1], false, 16));
    if (args->tokens && args->out && (args->out == args->bias[0] || args->out == args->bias[1]))
        return wb_error(
            WB_ERR_ARG,
            "`out` is also a bias, but a token is summed anew if a rank fails meanwhile");
    MOE_TRY(check_array("out_weights", args->out_weights, sums && carries, 4));
    return check_array("out", args->out, sums, 16);
}

wb_status moe_prepare_combine(const wb_moe *moe, const wb_moe_combine_args *args,
                              wb_moe_phases phases, moe_call *call)
{
    wb_moe_combine_args *own = &call->combine;
    *call = moe->call;
    MOE_TRY(moe_adopt("wb_moe_combine_args", args, own, sizeof *own));
    MOE_TRY(take_sms(moe, own->max_sms, call));
    MOE_TRY(take_shape(moe, own->shape, &own->top_k, call));
    MOE_TRY(take_batch(own->tokens, own->top_k, own->timeout_us, call));
    MOE_TRY(take_handle(own->handle, phases, own->wait_ns, call));
    MOE_TRY(check_combine_uses(call));
    MOE_TRY(check_combine_arrays(call, phases));
    return take_buffer(moe, phases & WB_MOE_SEND ? own->x_buffer : NULL, own->x,
                       (uint64_t)call->shape.capacity * call->row_bytes,
                       !moe_is_small(call) || moe_combines_in_place(call), call);
}

size_t wb_moe_handle_bytes_for(const wb_moe *moe, const wb_moe_dispatch_args *args)
{
    moe_call call;
    return moe && take_dispatch_shape(moe, args, &call) == WB_OK ? call.in_handle.bytes : 0;
}

size_t wb_moe_most_rows(const wb_moe *moe, const wb_moe_dispatch_args *args)
{
    moe_call call;
    if (!moe || take_dispatch_shape(moe, args, &call) != WB_OK)
        return 0;
    const uint64_t tokens = (uint64_t)call.plan.nranks * call.shape.max_tokens,
                   alignment = call.shape.alignment;
    if (call.shape.layout != WB_MOE_BY_EXPERT)
        return call.shape.layout == WB_MOE_PADDED ? call.shape.capacity : tokens;
    const uint64_t rows = tokens * moe_smaller((uint64_t)call.dispatch.top_k, call.local_experts) +
                          (alignment - 1) * call.local_experts;
    return moe_pieces(rows, alignment) * alignment;
}
