/* wb_comm_flush: the host waits until the puts that kernels have posted are at their targets. */
#include "base/error.h"
#include "base/os.h"
#include "comm/comm.h"
#include "comm/flush_kernel.h"

enum { FLUSH_THREADS = 128, LOSS_NEWS_MS = 1000 };

/* Fails if a failed link still has unfinished puts; call it after a drain. Clears `all_flushed` if
 * some queue has completed its puts but has not been flushed.
 *
 * Puts to a rank that has destroyed its communicator do not count: it wants no more, and may have
 * left before it acknowledged them. The sentence names a living rank in preference to a lost one,
 * since the caller may be carrying on without the lost ones. */
static wb_status find_given_up(const wb_comm *comm, bool *all_flushed)
{
    const wb_job *job = &comm->job;
    wb_status status = WB_OK;
    bool named_living = false;
    *all_flushed = true;
    for (int peer = 0; peer < job->nranks; peer++)
        for (int channel = 0; wb_job_is_connected(job, peer) && channel < job->settings.channels &&
                              !wb_bootstrap_has_left(job->bootstrap, peer);
             channel++) {
            wb_queue_state state;
            WB_TRY(wb_context_read_queue(&comm->context,
                                         wb_context_route(&comm->context, peer, channel), &state));
            *all_flushed &= state != WB_QUEUE_COMPLETE;
            if (state != WB_QUEUE_FAILED || named_living)
                continue;
            const bool aborted = wb_load32(&job->control->aborted);
            const char *loss = wb_bootstrap_loss(job->bootstrap, peer);
            if (loss && status != WB_OK)
                continue;
            named_living = !loss;
            status = wb_fail(aborted ? WB_ERR_ABORTED : WB_ERR_PEER,
                             "puts to rank %d on channel %d may not have arrived: %s%s", peer,
                             channel, loss && !aborted ? "it " : "",
                             aborted ? "this rank called wb_comm_abort"
                             : loss  ? loss
                                     : "the link has failed");
        }
    return status;
}

/* An adapter's completion says only that the far adapter has the data. The other engines complete a
 * put once it is in place. */
static bool completes_early(const wb_engine *engine)
{
    return engine->ops->kind == WB_ENGINE_MLX5 || engine->ops->kind == WB_ENGINE_VERBS;
}

static wb_status flush(wb_comm *comm)
{
    const int timeout_ms = comm->job.timeout_ms;
    const int64_t deadline_ms = wb_now_ms() + timeout_ms;
    bool all_flushed;
    WB_TRY(wb_context_drain(&comm->context, timeout_ms));
    const wb_status drained = find_given_up(comm, &all_flushed);
    if (all_flushed || !completes_early(comm->engine) || wb_load32(&comm->job.control->aborted))
        return drained;

    wb_ctx ctx = wb_comm_ctx(comm);
    WB_TRY(wb_builtin_kernel_run(&wb_flush_kernel, &comm->job.platform, FLUSH_THREADS, &ctx));
    WB_TRY(wb_context_drain(&comm->context, (int)(deadline_ms - wb_now_ms())));
    /* A flush to a rank that is leaving can fail before the bootstrap reports that it has left.
     * Wait briefly for that report, which would excuse the failure. */
    const int64_t news_by_ms = wb_now_ms() + (drained == WB_OK ? LOSS_NEWS_MS : 0);
    wb_status status;
    while ((status = find_given_up(comm, &all_flushed)) == WB_ERR_PEER && wb_now_ms() < news_by_ms)
        wb_sleep_us(1000);
    return status;
}

wb_status wb_comm_flush(wb_comm *comm)
{
    WB_REQUIRE(comm);
    if (!comm->engine)
        return WB_OK;
    wb_comm_enter(comm);
    const wb_status status = flush(comm);
    wb_comm_leave(comm);
    return status;
}
