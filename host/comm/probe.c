#include "comm/probe.h"

#include "base/error.h"
#include "base/os.h"
#include "comm/comm.h"
#include "comm/stop_watch.h"

/* An adapter sends a lost packet again after 4.3 s or more (ack timeout 20). The probe allows for
 * that, unless links are to fail sooner. */
enum { LONGEST_PROBE_MS = 10000, SHORTEST_PROBE_MS = 1000, PROBE_THREADS = 256 };

static const char probing[] = "start-up probe";

static bool has_failed_off_the_rail(const wb_comm *comm)
{
    const wb_job *job = &comm->job;
    const int link = (int)comm->context.control->failure.route - WBI_ROUTE_FIRST_PEER;
    const wb_facts *facts = job->cluster.facts, *mine = &facts[job->rank],
                   *its = link < 0 ? mine : &facts[link / job->settings.channels];
    return its->host != mine->host && its->rail != mine->rail;
}

static wb_status run_half(wb_comm *comm, bool checking)
{
    const wb_platform *platform = &comm->job.platform;
    const wb_buffer_state *scratch = &comm->buffers[WBI_SCRATCH_BUFFER];
    const wb_probe_args args = {wb_comm_ctx(comm), wb_buffer_handle(comm, WBI_SCRATCH_BUFFER),
                                checking};
    const wb_probe_area *ours = (const wb_probe_area *)(scratch->memory.local + WB_PROBE_OFFSET(0));
    uint32_t damaged_by;
    WB_TRY(wb_builtin_kernel_run(&wb_probe_kernel, platform, PROBE_THREADS, &args));
    WB_TRY(platform->ops->copy(platform, &damaged_by, &ours->damaged_by, sizeof damaged_by));
    /* Report WB_ERR_SYSTEM whatever the kernel recorded. WB_ERR_TIMEOUT or WB_ERR_PEER would end
     * wb_comm_create, when the next engine should be tried. */
    if (wb_comm_describe_failure(comm) != WB_OK)
        return wb_fail(WB_ERR_SYSTEM, "the start-up probe failed: %s%s", wb_last_error(),
                       has_failed_off_the_rail(comm)
                           ? "; if the rails do not reach each other, set WB_CONNECT=rail"
                           : "");
    if (damaged_by)
        return wb_fail(WB_ERR_SYSTEM,
                       "the start-up probe failed: rank %u's signal came without its data",
                       damaged_by - 1);
    return WB_OK;
}

static wb_status run_halves(wb_comm *comm, wb_status ready)
{
    /* A barrier, so that every rank's stop watch runs before any kernel's deadline starts. */
    WB_TRY(wb_job_agree(&comm->job, probing, ready, NULL, NULL, 0));
    WB_TRY(wb_job_agree(&comm->job, probing, run_half(comm, false), NULL, NULL, 0));
    return wb_job_agree(&comm->job, probing, run_half(comm, true), NULL, NULL, 0);
}

/* Collective: sets `any` if some rank was stopped. On success wb_last_error() is unchanged. */
static wb_status find_stopped_rank(wb_job *job, bool stopped, int64_t give_up_ms, bool *any)
{
    wb_status status = WB_OK;
    if (stopped && wb_now_ms() >= give_up_ms)
        status = wb_fail(WB_ERR_TIMEOUT, "the start-up probe timed out: this rank was not running");
    return wb_job_any(job, probing, status, stopped, any);
}

wb_status wb_probe_links(wb_comm *comm, int64_t give_up_ms, bool *inconclusive)
{
    wb_job *job = &comm->job;
    int deadline_ms = job->settings.link_timeout_ms;
    deadline_ms = deadline_ms > LONGEST_PROBE_MS    ? LONGEST_PROBE_MS
                  : deadline_ms < SHORTEST_PROBE_MS ? SHORTEST_PROBE_MS
                                                    : deadline_ms;
    wbi_control *control = comm->context.control;
    const uint32_t ticks[] = {wb_load32(&control->timeout_ticks),
                              wb_load32(&control->link_timeout_ticks)};
    wb_context_set_timeouts(&comm->context, deadline_ms, deadline_ms);
    wb_stop_watch watch;
    const wb_status status = run_halves(comm, wb_stop_watch_start(&watch));
    const bool stopped = wb_stop_watch_end(&watch) >= deadline_ms / 2;
    wb_store32(&control->timeout_ticks, ticks[0]);
    wb_store32(&control->link_timeout_ticks, ticks[1]);
    wb_comm_clear_status(comm);
    if (status == WB_ERR_SYSTEM)
        WB_TRY(find_stopped_rank(job, stopped, give_up_ms, inconclusive));
    return status;
}
