/* Creating, resetting and questioning a wb_moe. */
#include "moe.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include <warpbell/trace.h>

/* What ranks compare before anything is allocated, so that a failure reaches them all. */
typedef struct proposal {
    int32_t status, experts, top_k, hidden, max_tokens;
    char error[236];
} proposal;

static wb_status prepare(wb_moe *moe, const wb_moe_config *given, proposal *mine)
{
    wb_moe_config config;
    moe_plan *plan = &moe->call.plan;
    MOE_TRY(moe_adopt("wb_moe_config", given, &config, sizeof config));
    MOE_TRY(moe_make_plan(&config, wb_comm_nranks(moe->comm), plan));
    *mine = (proposal){WB_OK, config.experts, config.top_k, config.hidden, config.max_tokens, ""};
    moe_launcher *launcher = &moe->launcher;
    launcher->device = wb_comm_device(moe->comm);
    for (int peer = 0; peer < wb_comm_nranks(moe->comm); peer++)
        launcher->any_queued |= wb_comm_route(moe->comm, peer) == WB_ROUTE_QUEUED;
    launcher->scratch_bytes =
        sizeof(moe_scratch) + plan->nranks * sizeof(uint64_t) + plan->experts * sizeof(uint32_t);
    launcher->cpu_scratch = malloc(launcher->scratch_bytes);
    if (!launcher->cpu_scratch)
        return wb_error(WB_ERR_NOMEM, "out of host memory");
    MOE_TRY(moe_launcher_open(launcher));
    if (config.max_sms && (unsigned)config.max_sms < launcher->sms)
        launcher->sms = (unsigned)config.max_sms;
    return WB_OK;
}

static wb_status compare(const proposal *all, int nranks)
{
    for (int rank = 0; rank < nranks; rank++)
        if (all[rank].status != WB_OK)
            return wb_error((wb_status)all[rank].status, "wb_moe_create: rank %d: %s", rank,
                            all[rank].error);
    for (const proposal *other = all + 1; other < all + nranks; other++)
        if (memcmp(other, all, offsetof(proposal, error)) != 0)
            return wb_error(
                WB_ERR_MISMATCH,
                "wb_moe_create: rank 0 has %d experts, top_k %d, hidden %d and max_tokens "
                "%d, but rank %td has %d, %d, %d and %d",
                all->experts, all->top_k, all->hidden, all->max_tokens, other - all, other->experts,
                other->top_k, other->hidden, other->max_tokens);
    return WB_OK;
}

static wb_status agree(wb_comm *comm, wb_status status, proposal mine)
{
    const int nranks = wb_comm_nranks(comm);
    mine.status = status;
    snprintf(mine.error, sizeof mine.error, "%s", status ? wb_last_error() : "");
    proposal *all = calloc((size_t)nranks, sizeof *all); /* if NULL, the all-gather fails on all */
    status = wb_comm_allgather(comm, &mine, all, sizeof mine);
    if (status == WB_OK && all)
        status = compare(all, nranks);
    free(all);
    return status;
}

static wb_status run_to_end(const wb_moe *moe, moe_step step, void *stream)
{
    uint64_t word;
    MOE_TRY(moe_launch(&moe->launcher, step, &moe->call, 1, stream));
    return moe_copy(&moe->launcher, &word, moe->call.base, sizeof word, stream);
}

static void release(wb_moe *moe)
{
    if (moe)
        free(moe->launcher.cpu_scratch);
    free(moe);
}

wb_status wb_moe_create(wb_comm *comm, const wb_moe_config *config, wb_moe **moe)
{
    WB_TRACE_CALL();
    if (!comm || !moe)
        return wb_error(WB_ERR_ARG, "wb_moe_create: `comm` or `moe` is NULL");
    *moe = NULL;
    proposal mine = {0};
    wb_moe *made = calloc(1, sizeof *made);
    if (!made)
        return agree(comm, wb_error(WB_ERR_NOMEM, "out of host memory"), mine);
    made->comm = comm;
    moe_call *call = &made->call;
    wb_status status = prepare(made, config, &mine);
    if ((status = agree(comm, status, mine)) != WB_OK ||
        (status = wb_alloc(comm, call->plan.bytes, &call->buffer)) != WB_OK) {
        release(made);
        return status;
    }
    call->ctx = wb_comm_ctx(comm);
    call->base = wb_buffer_ptr(comm, call->buffer);
    call->rank = (uint32_t)wb_comm_rank(comm);
    call->by_ranks = moe_divisor_for(call->plan.nranks);
    call->by_local_experts = moe_divisor_for(call->plan.local_experts);
    status = agree(comm, run_to_end(made, MOE_FIND_PEERS, MOE_OWN_STREAM), mine);
    if (status == WB_OK) {
        *moe = made;
    } else {
        wb_free(comm, call->buffer);
        release(made);
    }
    return status;
}

wb_status wb_moe_destroy(wb_moe *moe)
{
    WB_TRACE_CALL();
    if (moe)
        MOE_TRY(wb_free(moe->comm, moe->call.buffer));
    release(moe);
    return WB_OK;
}

size_t wb_moe_handle_bytes(const wb_moe *moe)
{
    return moe ? moe->call.plan.handle_bytes : 0;
}

int32_t *wb_moe_mask(const wb_moe *moe)
{
    return moe ? (int32_t *)(moe->call.base + moe->call.plan.mask_at) : NULL;
}

static wb_status describe_failure(const moe_failure *failure, const moe_plan *plan)
{
    const int64_t value = (int64_t)failure->value;
    switch (failure->error) {
    case MOE_BAD_EXPERT:
        return wb_error(WB_ERR_ARG,
                        "token %" PRIu64 " names expert %" PRId64
                        ", but ids go from -1 to %u; %" PRIu64 " bad ids were taken as -1",
                        failure->where, value, plan->experts - 1, failure->count);
    case MOE_REPEATED_EXPERT:
        return wb_error(WB_ERR_ARG,
                        "token %" PRIu64 " names expert %" PRId64 " twice; %" PRIu64
                        " bad ids were taken as -1",
                        failure->where, value, failure->count);
    case MOE_OTHER_FORMAT:
        return wb_error(WB_ERR_MISMATCH,
                        "rank %" PRIu64 " dispatched in another format (%" PRId64
                        "), and is masked",
                        failure->where, value);
    default:
        return wb_error(
            WB_ERR_ARG,
            "a handle was not from this wb_moe's dispatch with the same tokens and top_k, "
            "or a combine was sent before its dispatch was received, "
            "or received before it was sent");
    }
}

static wb_status describe_mask(const wb_moe *moe, const int32_t *mask)
{
    char ranks[512] = "";
    for (int rank = 0; rank < (int)moe->call.plan.nranks; rank++) {
        const size_t used = strlen(ranks);
        if (mask[rank])
            snprintf(ranks + used, sizeof ranks - used, "%srank %d (%s)", used ? ", " : "", rank,
                     wb_comm_alive(moe->comm, rank) ? "late" : "lost");
    }
    return *ranks ? wb_error(WB_ERR_PEER, "masked and left out: %s", ranks) : WB_OK;
}

wb_status wb_moe_status(wb_moe *moe, void *stream)
{
    WB_TRACE_CALL();
    if (!moe)
        return wb_error(WB_ERR_ARG, "wb_moe_status: `moe` is NULL");
    const moe_plan *plan = &moe->call.plan;
    moe_state *state = malloc(plan->peers_at); /* the mask follows it */
    if (!state)
        return wb_error(WB_ERR_NOMEM, "out of host memory");
    wb_status status = moe_copy(&moe->launcher, state, moe->call.base, plan->peers_at, stream);
    if (status == WB_OK && state->failure.count) {
        status = moe_copy(&moe->launcher, moe->call.base + offsetof(moe_state, failure), NULL,
                          sizeof state->failure, stream);
        status = status ? status : describe_failure(&state->failure, plan);
    } else if (status == WB_OK) {
        status = describe_mask(moe, (const int32_t *)((char *)state + plan->mask_at));
    }
    free(state);
    return status;
}

wb_status wb_moe_reset(wb_moe *moe, void *stream)
{
    WB_TRACE_CALL();
    if (!moe)
        return wb_error(WB_ERR_ARG, "wb_moe_reset: `moe` is NULL");
    /* Nothing may be on its way while the words are zeroed, or be sent before they all are. */
    MOE_TRY(run_to_end(moe, MOE_FLUSH, stream));
    MOE_TRY(wb_comm_barrier(moe->comm));
    MOE_TRY(moe_copy(&moe->launcher, moe->call.base, NULL, moe->call.plan.control_bytes, stream));
    MOE_TRY(run_to_end(moe, MOE_FIND_PEERS, stream));
    memset(moe->unreceived, 0, sizeof moe->unreceived);
    return wb_comm_barrier(moe->comm);
}
