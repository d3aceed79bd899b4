/* Creating and destroying a wb_moe. */
#include "moe.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <warpbell/trace.h>

wb_status moe_gather_votes(wb_comm *comm, const char *what, wb_status status, moe_vote mine,
                           moe_vote **all)
{
    const int nranks = wb_comm_nranks(comm);
    mine.status = status;
    snprintf(mine.error, sizeof mine.error, "%s", status ? wb_last_error() : "");
    *all = calloc((size_t)nranks, sizeof mine); /* if NULL, the all-gather fails on all */
    MOE_TRY(wb_comm_allgather(comm, &mine, *all, sizeof mine));
    for (int rank = 0; *all && rank < nranks; rank++)
        if ((*all)[rank].status != WB_OK)
            return wb_error((wb_status)(*all)[rank].status, "%s: rank %d: %s", what, rank,
                            (*all)[rank].error);
    return WB_OK;
}

wb_status moe_agree(wb_comm *comm, const char *what, wb_status status)
{
    moe_vote *all;
    status = moe_gather_votes(comm, what, status, (moe_vote){0}, &all);
    free(all);
    return status;
}

wb_status moe_run_to_end(const wb_moe *moe, moe_step step, const moe_call *call, void *stream)
{
    MOE_TRY(moe_launch(&moe->launcher, step, call, 1, stream));
    return moe_wait_for(&moe->launcher, stream);
}

static wb_status prepare(wb_moe *moe, const wb_moe_config *given)
{
    wb_moe_config *config = &moe->config;
    moe_plan *plan = &moe->call.plan;
    MOE_TRY(moe_adopt("wb_moe_config", given, config, sizeof *config));
    MOE_TRY(moe_make_plan(config, wb_comm_nranks(moe->comm), plan));
    moe->call.shrinks = config->shrink;
    const wb_moe_dispatch_args plain = {.size = sizeof plain};
    moe->handle_bytes = wb_moe_handle_bytes_for(moe, &plain);
    moe_launcher *launcher = &moe->launcher;
    launcher->device = wb_comm_device(moe->comm);
    for (int peer = 0; peer < wb_comm_nranks(moe->comm); peer++)
        launcher->any_queued |= wb_comm_route(moe->comm, peer) == WB_ROUTE_QUEUED;
    return moe_launcher_open(launcher, plan->nranks);
}

static wb_status compare_shapes(const moe_vote *all, int nranks)
{
    for (const moe_vote *other = all + 1; other < all + nranks; other++)
        if (memcmp(other, all, offsetof(moe_vote, small_tokens)) != 0)
            return wb_error(
                WB_ERR_MISMATCH,
                "wb_moe_create: rank 0 has %d experts, top_k %d, hidden %d and max_tokens "
                "%d, but rank %td has %d, %d, %d and %d",
                all->experts, all->top_k, all->hidden, all->max_tokens, other - all, other->experts,
                other->top_k, other->hidden, other->max_tokens);
    for (const moe_vote *other = all + 1; other < all + nranks; other++)
        if (other->small_tokens != all->small_tokens || other->ring_bytes != all->ring_bytes)
            return wb_error(WB_ERR_MISMATCH,
                            "wb_moe_create: rank 0 has small_tokens %" PRId64
                            " and ring_bytes %" PRIu64 ", but rank %td has %" PRId64
                            " and %" PRIu64,
                            all->small_tokens, all->ring_bytes, other - all, other->small_tokens,
                            other->ring_bytes);
    return WB_OK;
}

/* Ranks on one GPU wait for each other, so by default all their kernels must fit it at once. */
static void limit_sms(moe_launcher *launcher, int max_sms, const moe_vote *all, int nranks)
{
    unsigned sharers = 0;
    for (int rank = 0; rank < nranks; rank++)
        sharers += memcmp(all[rank].gpu_uuid, launcher->gpu_uuid, sizeof all->gpu_uuid) == 0;
    const unsigned most = max_sms ? (unsigned)max_sms : launcher->sms / (sharers ? sharers : 1);
    if (most < launcher->sms)
        launcher->sms = most ? most : 1;
}

static wb_status agree_on_config(wb_moe *moe, const wb_moe_config *given)
{
    const int nranks = wb_comm_nranks(moe->comm);
    wb_status status = prepare(moe, given);
    const wb_moe_config config = moe->config;
    moe_vote *all, mine = {.experts = config.experts,
                           .top_k = config.top_k,
                           .hidden = config.hidden,
                           .max_tokens = config.max_tokens,
                           .small_tokens = config.small_tokens,
                           .ring_bytes = config.ring_bytes};
    memcpy(mine.gpu_uuid, moe->launcher.gpu_uuid, sizeof mine.gpu_uuid);
    status = moe_gather_votes(moe->comm, "wb_moe_create", status, mine, &all);
    if (status == WB_OK && all && (status = compare_shapes(all, nranks)) == WB_OK)
        limit_sms(&moe->launcher, config.max_sms, all, nranks);
    free(all);
    return status;
}

static wb_status start(wb_moe *moe, const wb_moe_config *config)
{
    wb_comm *comm = moe->comm;
    moe_call *call = &moe->call;
    MOE_TRY(agree_on_config(moe, config));
    MOE_TRY(wb_alloc(comm, call->plan.bytes, &call->buffer));
    call->ctx = wb_comm_ctx(comm);
    call->base = wb_buffer_ptr(comm, call->buffer);
    call->rank = (uint32_t)wb_comm_rank(comm);
    call->owner = (uint64_t)call->buffer ^ wb_clock_ns(); /* a later buffer may get this handle */
    call->report = moe->launcher.report;
    call->by_ranks = moe_divisor_for(call->plan.nranks);
    wb_status status = moe_seat_ranks(moe);
    if (status == WB_OK)
        status = moe_run_to_end(moe, MOE_FIND_PEERS, call, MOE_OWN_STREAM);
    status = moe_agree(comm, "wb_moe_create", status);
    if (status != WB_OK)
        wb_free(comm, call->buffer);
    return status;
}

static void release(wb_moe *moe)
{
    moe_launcher_close(&moe->launcher);
    free(moe);
}

wb_status wb_moe_create(wb_comm *comm, const wb_moe_config *config, wb_moe **moe)
{
    WB_TRACE_CALL();
    if (!comm)
        return wb_error(WB_ERR_ARG, "wb_moe_create: `comm` is NULL");
    if (!wb_comm_ctx(comm)) /* in a forked child */
        return wb_comm_status(comm);
    if (!moe)
        return moe_agree(comm, __func__, wb_error(WB_ERR_ARG, "`moe` is NULL"));
    *moe = NULL;
    wb_moe *made = calloc(1, sizeof *made);
    if (!made)
        return moe_agree(comm, __func__, wb_error(WB_ERR_NOMEM, "out of host memory"));
    made->comm = comm;
    made->process = getpid();
    const wb_status status = start(made, config);
    if (status == WB_OK)
        *moe = made;
    else
        release(made);
    return status;
}

wb_status wb_moe_destroy(wb_moe *moe)
{
    WB_TRACE_CALL();
    if (moe && moe->process == getpid())
        MOE_TRY(wb_free(moe->comm, moe->call.buffer));
    wb_moe_abandon(moe);
    return WB_OK;
}

void wb_moe_abandon(wb_moe *moe)
{
    if (moe && moe->process == getpid()) /* a forked child must not call CUDA */
        release(moe);
}

size_t wb_moe_handle_bytes(const wb_moe *moe)
{
    return moe ? moe->handle_bytes : 0;
}

int wb_moe_small_tokens(const wb_moe *moe)
{
    return moe ? (int)moe->call.plan.small_tokens : 0;
}
