/* wb_comm_report: prints each queue's progress. It launches no kernel, so it works while they
 * hang. */
#include <warpbell/impl/queue.h>

#include "base/error.h"
#include "base/os.h"
#include "comm/comm.h"

static wb_status report_link(const wb_comm *comm, int peer, int channel, FILE *to, int *idle)
{
    const wb_platform *platform = &comm->job.platform;
    const size_t index = wb_context_route(&comm->context, peer, channel);
    const wbi_route_entry *route = &comm->context.route_copies[index];
    uint64_t cursor;
    uint32_t word;
    wbi_fault fault;
    /* Read the CQE first, so that it is never newer than the cursor. */
    WB_TRY(platform->ops->copy(platform, &word, route->cqe + WBI_CQE_COUNTER_WORD, sizeof word));
    WB_TRY(
        platform->ops->copy(platform, &cursor, &comm->context.routes[index].cursor, sizeof cursor));
    WB_TRY(platform->ops->copy(platform, &fault, &comm->context.routes[index].fault, sizeof fault));
    const uint32_t reserved = wbi_cursor_next(cursor) - WBI_FIRST_INDEX,
                   rung = wbi_cursor_head(cursor) - WBI_FIRST_INDEX;
    if (!reserved && !fault) {
        ++*idle;
        return WB_OK;
    }
    /* Widen the CQE's 16-bit counter to the nearest count at or below `limit`. A leader moves the
     * head only after ringing the doorbell, so the CQE may be a segment ahead of the head. */
    const uint32_t limit = rung + 2 * WBI_SEGMENT_SLOTS;
    const uint32_t completed = limit - ((limit - 1 - wbi_cqe_counter(word)) & 0xffff);
    fprintf(to, "  to rank %d, channel %d: %u reserved, %u rung, ", peer, channel, reserved, rung);
    if (wbi_cqe_failed(word))
        fprintf(to, "error completion");
    else
        fprintf(to, "%u completed", completed);
    if (fault)
        wb_comm_describe_fault(comm, &(wbi_failure){.fault = fault, .route = (uint32_t)index});
    fprintf(to, "%s%s\n", fault ? "; " : "", fault ? wb_last_error() : "");
    return WB_OK;
}

static wb_status report_links(const wb_comm *comm, FILE *to)
{
    int idle = 0;
    for (int peer = 0; peer < comm->job.nranks; peer++)
        for (int channel = 0;
             wb_job_is_connected(&comm->job, peer) && channel < comm->job.settings.channels;
             channel++)
            WB_TRY(report_link(comm, peer, channel, to, &idle));
    if (idle)
        fprintf(to, "  %d queues have never been used\n", idle);
    return WB_OK;
}

wb_status wb_comm_report(wb_comm *comm, FILE *to)
{
    WB_REQUIRE(comm);
    WB_REQUIRE(to);
    const wb_job *job = &comm->job;
    const int queued = wb_job_queued_peers(job);
    int mapped = 0;
    for (int rank = 0; rank < job->nranks; rank++)
        mapped += wb_job_maps(job, rank);
    const sigset_t held = wb_hold_write_signals();
    flockfile(to);
    fprintf(to, "Warpbell rank %d of %d: %d mapped, %d queued; engine %s%s%s\n", job->rank,
            job->nranks, mapped, queued, wb_comm_engine(comm), comm->engine ? ", " : "",
            comm->engine ? comm->engine->summary : "");
    if (wb_comm_describe_failure(comm) != WB_OK)
        fprintf(to, "  first failure: %s\n", wb_last_error());
    for (int rank = 0; rank < job->nranks; rank++)
        if (wb_bootstrap_loss(job->bootstrap, rank))
            fprintf(to, "  rank %d %s\n", rank, wb_bootstrap_loss(job->bootstrap, rank));
    /* Write out the lines so far, in case the CUDA driver blocks while the queues are read. */
    int error = fflush(to) ? errno : 0;
    wb_comm_enter(comm);
    const wb_status status = report_links(comm, to);
    wb_comm_leave(comm);
    error = fflush(to) ? errno : error;
    const bool failed = ferror(to);
    funlockfile(to);
    wb_discard_write_signals(&held);
    return failed ? wb_fail_errno(error ? error : EIO, "wb_comm_report: cannot write") : status;
}
