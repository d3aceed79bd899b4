#include "probe.h"

#include "comm.h"
#include "error.h"

/* An adapter sends a lost packet again after 4.3 s or more (ack timeout 20). The probe allows for
 * that, unless links are to fail sooner. */
enum { LONGEST_PROBE_MS = 10000, SHORTEST_PROBE_MS = 1000, PROBE_THREADS = 256 };

static wb_status run_half(wb_comm *comm, bool checking)
{
    const wb_platform *platform = &comm->job.platform;
    const wb_slot *scratch = &comm->slots[WB_SCRATCH_SLOT];
    const wb_probe_args args = {
        wb_comm_ctx(comm),
        wb_context_buffer_handle(&comm->context, WB_SCRATCH_SLOT, scratch->generation), checking};
    const wb_probe_slot *ours = (const wb_probe_slot *)(scratch->memory.local + WB_PROBE_OFFSET(0));
    uint32_t damaged_by;
    WB_TRY(wb_program_run(&wb_probe_program, platform, PROBE_THREADS, &args));
    WB_TRY(platform->ops->copy(platform, &damaged_by, &ours->damaged_by, sizeof damaged_by));
    /* Not the kernel's own status: a timeout or a failed link here is a reason to step down. */
    if (wb_describe_failure(comm) != WB_OK)
        return wb_fail(WB_ERR_SYSTEM, "the start-up probe failed: %s", wb_last_error());
    if (damaged_by)
        return wb_fail(WB_ERR_SYSTEM,
                       "the start-up probe failed: rank %u's signal came without its data",
                       damaged_by - 1);
    return WB_OK;
}

wb_status wb_probe(wb_comm *comm)
{
    wb_job *job = &comm->job;
    int deadline_ms = job->settings.link_timeout_ms;
    deadline_ms = deadline_ms > LONGEST_PROBE_MS    ? LONGEST_PROBE_MS
                  : deadline_ms < SHORTEST_PROBE_MS ? SHORTEST_PROBE_MS
                                                    : deadline_ms;
    wb_context_set_timeouts(&comm->context, deadline_ms, deadline_ms);
    wb_status status = wb_job_agree(job, "start-up probe", run_half(comm, false), NULL, NULL, 0);
    if (status == WB_OK)
        status = wb_job_agree(job, "start-up probe", run_half(comm, true), NULL, NULL, 0);
    wb_context_set_timeouts(&comm->context, job->settings.timeout_ms,
                            job->settings.link_timeout_ms);
    wb_comm_clear_status(comm);
    return status;
}
