/* How a kernel tells the host that a result is incomplete, and the sentence for each cause. */
#ifndef WB_MOE_FAILURES_H
#define WB_MOE_FAILURES_H

#include <stdio.h>

#include "common/warp.h"

/* The host sets wb_last_error(). A GPU says a sentence only when it is about to trap. */
#ifdef __CUDA_ARCH__
#define MOE_SAY(status, format, ...) \
    (printf("warpbell: rank %u: " format "\n", call->rank, ##__VA_ARGS__), status)
#else
#define MOE_SAY wb_error
#endif

#define MOE_MASKED_RANKS "masked and left out: "
#define MOE_LACKING_TOKENS "; tokens that needed a missing rank are NaN"

WB_DEVICE_FN const char *moe_name_of_term(uint32_t term)
{
    const char *const names[MOE_TERMS] = {"format",      "flags",    "layout", "max_tokens",
                                          "hidden",      "experts",  "top_k",  "row_bytes",
                                          "scale_words", "x_buffer", "handle"};
    return names[term];
}

/* For MOE_OTHER_TERM, `where` is the term << 32 | the rank, and `value` is ours << 32 | theirs. */
WB_DEVICE_FN wb_status moe_describe(const moe_call *call, moe_failure failure)
{
    const long long where = (long long)failure.where, value = (long long)failure.value;
    const uint32_t padded_rows = call->plan.nranks * failure.shape.max_tokens;
    switch (failure.error) {
    case MOE_BAD_EXPERT:
        return MOE_SAY(WB_ERR_ARG,
                       "token %lld names expert %lld, but ids go from -1 to %u; that token is NaN",
                       where, value, failure.shape.experts - 1);
    case MOE_NOT_DISPATCHED:
        return MOE_SAY(WB_ERR_ARG,
                       "choice %lld of token %lld in the combine is no expert that the token was "
                       "dispatched to; that token is NaN",
                       value, where);
    case MOE_OVERFLOW:
        if (failure.shape.layout == WB_MOE_PADDED)
            return MOE_SAY(
                WB_ERR_ARG,
                "repeated choices gave expert %lld %lld rows, but ranks times max_tokens is "
                "%u; tokens that chose this rank are NaN",
                where, value, padded_rows);
        return MOE_SAY(WB_ERR_ARG,
                       "the dispatch needs a capacity of %lld rows, but has %u; tokens that chose "
                       "this rank are NaN",
                       value, failure.shape.capacity);
    case MOE_PEER_OVERFLOW:
        if (failure.shape.layout != WB_MOE_PADDED)
            return MOE_SAY(WB_ERR_ARG,
                           "rank %lld got more rows than its capacity; tokens that chose that rank "
                           "are NaN",
                           where);
        return MOE_SAY(WB_ERR_ARG,
                       "repeated choices gave an expert of rank %lld more rows than ranks times "
                       "max_tokens (%u); tokens that chose that rank are NaN",
                       where, padded_rows);
    case MOE_OTHER_TERM:
        return MOE_SAY(WB_ERR_MISMATCH,
                       "rank %u dispatched in another %s: its `%s` is %u and this rank's %u. It is "
                       "masked",
                       (uint32_t)where, where >> 32 == MOE_TERM_FORMAT ? "format" : "way",
                       moe_name_of_term((uint32_t)(where >> 32)), (uint32_t)value,
                       (uint32_t)(failure.value >> 32));
    case MOE_OTHER_DISPATCH:
        return MOE_SAY(WB_ERR_ARG,
                       "rank %lld combined with the handle of another dispatch than this rank did, "
                       "or with another hidden than its %u, so all tokens are NaN: every rank must "
                       "combine in the same order",
                       where, failure.shape.hidden);
    case MOE_OTHER_SUM:
        return MOE_SAY(WB_ERR_MISMATCH,
                       "rank %lld combined with another `sum` or other `flags` than this rank did, "
                       "or only one of them with an `x_buffer`, so all tokens are NaN",
                       where);
    case MOE_OTHER_BUFFER:
        return MOE_SAY(WB_ERR_MISMATCH,
                       "rank %lld combined from buffer %lld, which is not this rank's `x_buffer`. "
                       "It is masked",
                       where, value);
    case MOE_WEIGHTS_CHANGED:
        return MOE_SAY(WB_ERR_ARG,
                       "the weights, ids or biases of token %lld changed after the combine's send, "
                       "which had done the whole exchange; that token is NaN",
                       where);
    case MOE_NO_SPARE_ROW:
        return MOE_SAY(WB_ERR_NOMEM,
                       "token %lld is NaN: masked ranks may still write where its rows would go, "
                       "and all %u spare rows are taken; it takes a reset to free them",
                       where, call->plan.spare_rows);
    case MOE_RELAY_LOST:
        return MOE_SAY(WB_ERR_PEER,
                       "a relay failed between this rank and rank %lld, so rows from there, or the "
                       "tokens that needed them, are NaN; a new dispatch goes round it",
                       where);
    case MOE_RANK_MISSING:
        return MOE_SAY(WB_ERR_PEER, MOE_MASKED_RANKS "rank %lld (%s)" MOE_LACKING_TOKENS, where,
                       value ? "late" : "lost");
    default:
        return MOE_SAY(WB_ERR_ARG,
                       "a handle was not from this wb_moe's dispatch since the last reset, with "
                       "the same shape, tokens and top_k; or it was used before its dispatch was "
                       "received; or an exchange was "
                       "received before it was sent, or twice");
    }
}

WB_DEVICE_FN moe_state *moe_state_of(const moe_call *call)
{
    return (moe_state *)call->base;
}

WB_DEVICE_FN uint32_t *moe_missing_ranks(moe_report *report)
{
    return (uint32_t *)(report + 1);
}

WB_DEVICE_FN uint32_t *moe_reported_counts(const moe_call *call)
{
    return moe_missing_ranks(call->report) + call->plan.nranks;
}

/* Any number of threads may call it. MOE_RANK_MISSING has the rank, and whether that still lives.
 */
MOE_RARE_FN void moe_fail(const moe_call *call, moe_error error, uint64_t where, uint64_t value)
{
    moe_state *state = moe_state_of(call);
    moe_failure *first = &call->report->failure;
    if (error == MOE_RANK_MISSING) {
        wb_store32(&moe_missing_ranks(call->report)[where], 1);
    } else if (wb_rank_fetch_add(&state->failures, 1) == 0) {
        first->where = where;
        first->value = value;
        first->shape = call->shape;
        wb_release_system(); /* the details come before the error that the host polls */
        wb_store64(&first->error, error);
    }
#ifdef __CUDA_ARCH__
    /* A caller that shrinks means to outlive the loss of a rank, and any rank may be a relay. */
    const bool traps = call->traps && !(call->shrinks && error == MOE_RELAY_LOST);
    if (traps && wb_rank_fetch_add(&state->traps, 1) == 0) {
        moe_describe(call, {(uint64_t)error, where, value, call->shape});
        __threadfence_system(); /* the report and the sentence leave before the context ends */
        __trap();
    }
#endif
}

#endif
