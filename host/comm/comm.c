/* A communicator's creation and destruction. wb_comm_create takes these steps:
 *
 *   1. wb_job_join meets the other ranks, opens the GPU and learns who can map whom.
 *   2. prepare allocates the routing context and loads the built-in kernels.
 *   3. wb_routes_start chooses an engine, connects its queues and probes every link.
 *
 * Ranks agree on the outcome of each step, so that creation fails on all of them or on none. */
#include "comm/comm.h"

#include <stdlib.h>
#include <string.h>

#include <warpbell/trace.h>

#include "base/error.h"
#include "comm/flush_kernel.h"
#include "comm/probe.h"
#include "comm/stream_calls.h"

/* Copies the caller's options, which may come from an older or a newer header. Fields that the
 * caller lacks keep their defaults, and fields that this library lacks must be zero. */
static wb_status adopt_options(const wb_options *given, wb_options *options)
{
    const size_t first_size = offsetof(wb_options, settings) + sizeof given->settings;
    *options = (wb_options)WB_OPTIONS_INIT;
    if (!given)
        return WB_OK;
    if (given->size < first_size || given->size > 4096)
        return wb_fail(WB_ERR_ARG, "the options' size is %u: start from WB_OPTIONS_INIT",
                       given->size);
    for (size_t at = sizeof *options; at < given->size; at++)
        if (((const char *)given)[at])
            return wb_fail(WB_ERR_UNSUPPORTED,
                           "the options set a field that libwarpbell %s does not "
                           "have: use the library that the program was built for",
                           wb_version());
    memcpy(options, given, given->size < sizeof *options ? given->size : sizeof *options);
    options->size = sizeof *options;
    /* A newcomer needs to know only its own number. */
    const int room = options->id ? wb_invitation_max_ranks(options->id) : 0;
    if (room && !options->max_ranks)
        options->max_ranks = room;
    if (room && (!options->nranks || options->nranks <= options->rank))
        options->nranks = options->max_ranks;
    return WB_OK;
}

static wb_status prepare(wb_comm *comm, bool needs_gpu)
{
    if (needs_gpu && !wb_platform_is_gpu(&comm->job.platform))
        return wb_fail(WB_ERR_UNSUPPORTED,
                       "a GPU is asked for, but this rank has no GPU that it may "
                       "use; WB_DEVICE and `warpbell info` say why");
    WB_TRY(wb_context_open(&comm->context, &comm->job));
    WB_TRY(wb_builtin_kernel_load(&wb_probe_kernel, &comm->job.platform));
    WB_TRY(wb_builtin_kernel_load(&wb_stream_kernel, &comm->job.platform));
    WB_TRY(wb_builtin_kernel_load(&wb_flush_kernel, &comm->job.platform));
    return wb_loss_watch_start(comm);
}

static wb_status start(wb_comm *comm, bool needs_gpu)
{
    wb_job *job = &comm->job;
    WB_TRY(wb_job_agree(job, "wb_comm_create", prepare(comm, needs_gpu), NULL, NULL, 0));
    WB_TRY(wb_routes_start(comm));
    wb_loss_watch_serve_cuts(comm);
    comm->epoch = wb_bootstrap_is_outside(job->bootstrap) ? -1 : 0;
    comm->started = true;
    return WB_OK;
}

static void release(wb_comm *comm)
{
    wb_loss_watch_stop(comm);
    /* Leave the job before freeing anything. Freeing GPU memory may wait for peers' kernels, and
     * those stop waiting for this rank only once they hear that it has left. */
    wb_job_leave(&comm->job);
    wb_invitations_withdraw(&comm->invitations, NULL);
    wb_comm_enter(comm);
    wb_routes_stop(comm);
    for (int index = 0; index < WBI_MAX_BUFFERS; index++)
        if (comm->buffers[index].live)
            wb_buffer_empty(comm, index);
    wb_context_close(&comm->context);
    wb_comm_leave(comm);
    wb_job_close(&comm->job);
    sem_destroy(&comm->watch.news);
    pthread_mutex_destroy(&comm->bootstrap_lock);
    free(comm->watch.told);
    free(comm);
}

wb_status wb_comm_create(const wb_options *options, wb_comm **comm)
{
    WB_TRACE_CALL();
    WB_REQUIRE(comm);
    *comm = NULL;
    wb_options adopted;
    WB_TRY(adopt_options(options, &adopted));
    const bool needs_gpu = adopted.device == WB_DEVICE_GPU;
    if (needs_gpu)
        adopted.device = WB_DEVICE_AUTO;
    wb_comm *made = calloc(1, sizeof *made);
    if (!made)
        return wb_fail_nomem("a communicator");
    sem_init(&made->watch.news, 0, 0);
    pthread_mutex_init(&made->bootstrap_lock, NULL);
    wb_status status = wb_job_join(&made->job, &adopted, wb_loss_watch_notify, made);
    if (status == WB_OK) {
        wb_comm_enter(made);
        status = start(made, needs_gpu);
        wb_comm_leave(made);
    }
    if (status == WB_OK) {
        wb_fork_guard(made);
        *comm = made;
        return WB_OK;
    }
    const wb_outcome failure = wb_outcome_of(status);
    release(made);
    return wb_outcome_get(&failure);
}

wb_status wb_comm_destroy(wb_comm *comm)
{
    WB_TRACE_CALL();
    if (!comm || comm->inherited)
        return WB_OK;
    const wb_outcome flushed = wb_outcome_of(wb_comm_flush(comm));

    wb_loan loans[WBI_MAX_BUFFERS];
    int count = 0;
    for (int index = 0; index < WBI_MAX_BUFFERS; index++)
        if (comm->buffers[index].memory.loan)
            loans[count++] = comm->buffers[index].memory.loan;
    wb_reclaim_from_far_peers(&comm->job, loans, count);
    wb_fork_unguard(comm);
    release(comm);
    const wb_status returned = wb_reclaim_await_loans(loans, count);
    if (flushed.status != WB_OK)
        return wb_fail(flushed.status, "wb_comm_destroy: %s", flushed.sentence);
    return returned ? wb_fail(returned, "wb_comm_destroy: %s", wb_last_error()) : WB_OK;
}

wb_status wb_comm_refuse(wb_comm *comm, const char *reason)
{
    WB_REQUIRE(comm);
    WB_REQUIRE(reason);
    return wb_job_meet(&comm->job, __func__, wb_fail(WB_ERR_ARG, "%s", reason), NULL, NULL, 0);
}

wb_status wb_comm_set_timeouts(wb_comm *comm, int timeout_ms, int link_timeout_ms)
{
    WB_REQUIRE(comm);
    if (timeout_ms < 0 || link_timeout_ms < 0)
        return wb_fail(WB_ERR_ARG, "wb_comm_set_timeouts: %d and %d ms: neither may be negative",
                       timeout_ms, link_timeout_ms);
    link_timeout_ms = wb_job_set_timeouts(&comm->job, timeout_ms, link_timeout_ms);
    wb_context_set_timeouts(&comm->context, timeout_ms, link_timeout_ms);
    return WB_OK;
}

wb_ctx wb_comm_ctx(const wb_comm *comm)
{
    return comm && !comm->inherited ? (wb_ctx)comm->context.header : NULL;
}

int wb_comm_rank(const wb_comm *comm)
{
    return comm ? comm->job.rank : -1;
}

int wb_comm_nranks(const wb_comm *comm)
{
    return comm ? comm->job.nranks : 0;
}

int wb_comm_max_ranks(const wb_comm *comm)
{
    return comm ? comm->job.max_ranks : 0;
}

int wb_comm_epoch(const wb_comm *comm)
{
    return comm ? comm->epoch : -1;
}

int wb_comm_device(const wb_comm *comm)
{
    return comm ? comm->job.platform.device : WB_DEVICE_AUTO;
}

wb_route wb_comm_route(const wb_comm *comm, int peer)
{
    if (!comm || peer < 0 || peer >= comm->job.nranks)
        return WB_ROUTE_NONE;
    return wb_choose_route(&comm->job.cluster, comm->job.rank, peer);
}

const char *wb_comm_engine(const wb_comm *comm)
{
    return comm && comm->engine ? wb_engine_name(comm->engine->ops->kind) : "none";
}
