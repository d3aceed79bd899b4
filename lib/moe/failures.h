/* How a kernel tells the host that a result is incomplete, and the sentence for each cause. */
#ifndef WB_MOE_FAILURES_H
#define WB_MOE_FAILURES_H

#include <stdio.h>

#include "block.h"

/* The host sets wb_last_error(). A GPU says a sentence only when it is about to trap. */
#ifdef __CUDA_ARCH__
#define MOE_SAY(status, format, ...) \
    (printf("warpbell: rank %u: " format "\n", call->rank, ##__VA_ARGS__), status)
#else
#define MOE_SAY wb_error
#endif

#define MOE_MASKED_RANKS "masked and left out: "
#define MOE_LACKING_TOKENS "; tokens that needed a missing rank are NaN"

WB_DEVICE_FN wb_status moe_describe(const moe_call *call, moe_error error, long long where,
                                    long long value)
{
    const moe_plan *plan = &call->plan;
    switch (error) {
    case MOE_BAD_EXPERT:
        return MOE_SAY(WB_ERR_ARG,
                       "token %lld names expert %lld, but ids go from -1 to %u; that token is NaN",
                       where, value, plan->experts - 1);
    case MOE_NOT_DISPATCHED:
        return MOE_SAY(WB_ERR_ARG,
                       "choice %lld of token %lld in the combine is no expert that the token was "
                       "dispatched to; that token is NaN",
                       value, where);
    case MOE_EXPERT_OVERFLOW:
        return MOE_SAY(WB_ERR_ARG,
                       "repeated choices gave expert %lld %lld rows, but ranks times max_tokens is "
                       "%u; tokens that chose this rank are NaN",
                       where, value, plan->nranks * plan->max_tokens);
    case MOE_PEER_OVERFLOW:
        return MOE_SAY(WB_ERR_ARG,
                       "repeated choices gave an expert of rank %lld more rows than ranks times "
                       "max_tokens (%u); tokens that chose that rank are NaN",
                       where, plan->nranks * plan->max_tokens);
    case MOE_OTHER_FORMAT:
        return MOE_SAY(WB_ERR_MISMATCH,
                       "rank %lld dispatched in another format (%lld), and is masked", where,
                       value);
    case MOE_OTHER_DISPATCH:
        return MOE_SAY(WB_ERR_ARG,
                       "rank %lld combined with the handle of another dispatch than this rank did, "
                       "so all tokens are NaN: every rank must combine in the same order",
                       where);
    case MOE_NO_SPARE_ROW:
        return MOE_SAY(WB_ERR_NOMEM,
                       "token %lld is NaN: masked ranks may still write where its rows would go, "
                       "and all %u spare rows are taken; it takes a reset to free them",
                       where, plan->spare_rows);
    case MOE_RANK_MISSING:
        return MOE_SAY(WB_ERR_PEER, MOE_MASKED_RANKS "rank %lld (%s)" MOE_LACKING_TOKENS, where,
                       value ? "late" : "lost");
    default:
        return MOE_SAY(
            WB_ERR_ARG,
            "a handle was not from this wb_moe's dispatch since the last reset, with the "
            "same tokens and top_k; or a combine was sent before its dispatch was "
            "received; or an exchange was received before it was sent, or twice");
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

/* Any number of threads may call it. MOE_RANK_MISSING has the rank, and whether that still lives.
 */
MOE_RARE_FN void moe_fail(const moe_call *call, moe_error error, uint64_t where, uint64_t value)
{
    moe_state *state = moe_state_of(call);
    moe_report *report = call->report;
    if (error == MOE_RANK_MISSING) {
        wb_store32(&moe_missing_ranks(report)[where], 1);
    } else if (wb_rank_fetch_add(&state->failures, 1) == 0) {
        wb_store64(&report->where, where);
        wb_store64(&report->value, value);
        wb_release_system(); /* the details come before the error that the host polls */
        wb_store64(&report->error, error);
    }
#ifdef __CUDA_ARCH__
    if (call->traps && wb_rank_fetch_add(&state->traps, 1) == 0) {
        moe_describe(call, error, (long long)where, (long long)value);
        __threadfence_system(); /* the report and the sentence leave before the context ends */
        __trap();
    }
#endif
}

#endif
