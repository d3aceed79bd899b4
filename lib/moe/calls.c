/* Dispatch and combine on the host: choosing the kernels, and launching them. */
#include <string.h>

#include <warpbell/trace.h>

#include "common/failures.h"
#include "moe.h"

#define ALL_SMS UINT32_MAX

/* Launches the call's phases. */
typedef wb_status launch_call(const wb_moe *moe, moe_call *call, void *stream);

static wb_status launch(const wb_moe *moe, moe_step step, const moe_call *call, uint64_t blocks,
                        void *stream)
{
    return moe_launch(&moe->launcher, step, call, (unsigned)moe_smaller(blocks, call->sms), stream);
}

/* With queued ranks, one block is kept free to return credits. */
static uint32_t most_parts(const wb_moe *moe, const moe_call *call)
{
    return moe_min(call->sms - (moe->launcher.any_queued && call->sms > 1), MOE_MOST_PARTS);
}

static wb_status dispatch_in_inboxes(const wb_moe *moe, moe_call *call, void *stream)
{
    moe_cut_into_parts(call, most_parts(moe, call));
    return launch(moe, call->phases & WB_MOE_SEND ? MOE_DISPATCH_SEND : MOE_DISPATCH_RECEIVE, call,
                  call->phases == WB_MOE_SEND ? call->parts + 1 : ALL_SMS, stream);
}

/* Enough for a few warps of each block to have a slice of a token. */
static uint64_t summing_blocks(const moe_call *call)
{
    return (uint64_t)call->combine.tokens * call->by_slices.value / 4 + 1;
}

static wb_status combine_in_inboxes(const wb_moe *moe, moe_call *call, void *stream)
{
    moe_cut_into_slices(call);
    call->parts = most_parts(moe, call);
    return call->phases & WB_MOE_SEND
               ? launch(moe, MOE_COMBINE_SEND, call, ALL_SMS, stream)
               : launch(moe, MOE_COMBINE_RECEIVE, call, summing_blocks(call), stream);
}

/* For a call whose send does all the work, so that it is both halves to its kernels. Its own
 * receive then only concludes. */
static bool only_concludes(moe_call *call)
{
    if (call->phases == WB_MOE_RECEIVE)
        return true;
    call->concludes_later = call->phases == WB_MOE_SEND;
    call->phases = WB_MOE_BOTH;
    return false;
}

static wb_status combine_in_place(const wb_moe *moe, moe_call *call, void *stream)
{
    if (only_concludes(call))
        return launch(moe, MOE_CONCLUDE_COMBINE, call, 1, stream);
    moe_cut_into_slices(call);
    call->parts = 1;
    return launch(moe, MOE_COMBINE_IN_PLACE, call, summing_blocks(call), stream);
}

static wb_status announce(const wb_moe *moe, moe_call *call, void *stream)
{
    moe_cut_into_segments(call);
    return launch(moe, MOE_ANNOUNCE, call,
                  moe_larger(moe_pieces(call->segments, MOE_THREADS / 32), 1), stream);
}

static wb_status move_tokens(const wb_moe *moe, moe_call *call, void *stream)
{
    if (call->row_bytes % 16 == 0)
        call->bulk_bytes =
            (uint32_t)moe_smaller(moe->launcher.bulk_bytes, moe_whole_lines(call->row_bytes));
    return launch(moe, MOE_MOVE_TOKENS, call, ALL_SMS, stream);
}

static wb_status dispatch_small_batch(const wb_moe *moe, moe_call *call, void *stream)
{
    if (call->phases & WB_MOE_SEND) {
        moe_cut_into_segments(call);
        moe_cut_into_chunks(call);
        MOE_TRY(launch(moe, MOE_STAGE_TOKENS, call, moe_larger(call->chunking.chunks, 1), stream));
    }
    return call->phases & WB_MOE_RECEIVE ? move_tokens(moe, call, stream) : WB_OK;
}

static wb_status dispatch_large_batch(const wb_moe *moe, moe_call *call, void *stream)
{
    if (only_concludes(call))
        return launch(moe, MOE_CONCLUDE_DISPATCH, call, 1, stream);
    moe_cut_into_chunks(call);
    MOE_TRY(announce(moe, call, stream));
    return move_tokens(moe, call, stream);
}

static wb_status combine_in_rings(const wb_moe *moe, moe_call *call, void *stream)
{
    if (only_concludes(call))
        return launch(moe, MOE_CONCLUDE_COMBINE, call, 1, stream);
    moe_cut_into_cells(call);
    return launch(moe, MOE_SUM_ROWS, call, ALL_SMS, stream);
}

static wb_status count_rows(const wb_moe *moe, moe_call *call, void *stream)
{
    MOE_TRY(announce(moe, call, stream));
    return launch(moe, MOE_MOVE_TOKENS, call, 1, stream);
}

static bool is_in_flight(const wb_moe *moe, const void *handle)
{
    for (int kind = 0; kind < 2; kind++)
        if (moe->unreceived[kind][0] == handle || moe->unreceived[kind][1] == handle)
            return true;
    return false;
}

/* Launches the phases of a call, unless that would put too many exchanges in flight. */
static wb_status run(wb_moe *moe, int kind, wb_moe_phases phases, moe_call *call, launch_call *way,
                     void *stream)
{
    /* Graphs are replayed unseen, so only eager calls can be counted. */
    const void **unreceived = moe->unreceived[kind];
    const bool in_flight = is_in_flight(moe, call->handle);
    const bool counted = phases != WB_MOE_BOTH || in_flight || unreceived[0] || unreceived[1];
    const bool captured =
        (counted || moe->config.trap_in_graphs) && moe_is_capturing(&moe->launcher, stream);
    const bool eager = counted && !captured;
    call->traps = captured && moe->config.trap_in_graphs;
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

    MOE_TRY(way(moe, call, stream));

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
    moe_call call;
    MOE_TRY(moe_prepare_dispatch(moe, args, phases, &call));
    /* With relays the inboxes are never used: a reader at a relay relies on the rings' headers. */
    const bool inboxes_serve = !(call.dispatch.flags & WB_MOE_REPLAY) && !call.relays;
    return run(moe, MOE_DISPATCH, phases, &call,
               !moe_is_small(&call) ? dispatch_large_batch
               : inboxes_serve      ? dispatch_in_inboxes
                                    : dispatch_small_batch,
               stream);
}

wb_status wb_moe_combine(wb_moe *moe, const wb_moe_combine_args *args, wb_moe_phases phases,
                         void *stream)
{
    WB_TRACE_CALL();
    MOE_TRY(moe_require(moe, __func__));
    moe_call call;
    MOE_TRY(moe_prepare_combine(moe, args, phases, &call));
    if (!moe_sums_on_relays(&call))
        MOE_TRY(moe_connect_off_rail(moe));
    return run(moe, MOE_COMBINE, phases, &call,
               moe_combines_in_place(&call)     ? combine_in_place
               : moe_combines_in_inboxes(&call) ? combine_in_inboxes
                                                : combine_in_rings,
               stream);
}

wb_status wb_moe_count(wb_moe *moe, const wb_moe_dispatch_args *args, wb_moe_shape *exact,
                       int32_t *expert_counts, void *stream)
{
    WB_TRACE_CALL();
    MOE_TRY(moe_require(moe, __func__));
    if (!exact)
        return wb_error(WB_ERR_ARG, "`exact` is NULL");
    if (moe_is_capturing(&moe->launcher, stream))
        return wb_error(WB_ERR_ARG,
                        "wb_moe_count waits for the stream, so no graph can capture it: "
                        "give the dispatch a capacity instead");
    moe_call call;
    MOE_TRY(moe_prepare_count(moe, args, &call));
    MOE_TRY(run(moe, MOE_DISPATCH, WB_MOE_BOTH, &call, count_rows, stream));
    MOE_TRY(moe_wait_for(&moe->launcher, stream));
    *exact = call.dispatch.shape;
    /* Ranks whose masks differ see different batches, and only large bounds may differ. */
    if (!exact->max_tokens)
        exact->max_tokens =
            (int)moe_smaller(moe_larger(call.report->most_tokens, call.plan.small_tokens + 1),
                             call.shape.max_tokens);
    if (exact->layout != WB_MOE_PADDED)
        exact->capacity = (int)call.report->rows;
    if (expert_counts)
        memcpy(expert_counts, moe_reported_counts(&call), call.local_experts * sizeof(int32_t));
    return WB_OK;
}
