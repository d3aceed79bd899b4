/* Chooses the job's engine: the first that every rank can start and that passes the probe. */
#include <stdio.h>
#include <string.h>

#include "base/error.h"
#include "base/os.h"
#include "comm/comm.h"
#include "comm/probe.h"

typedef struct attempt {
    const wb_engine_ops *engine;
    bool cpu_doorbells; /* tried only after kernels' doorbells have failed the probe */
} attempt;

static const attempt attempts[] = {{&wb_mlx5_engine, false},
                                   {&wb_mlx5_engine, true},
                                   {&wb_verbs_engine, false},
                                   {&wb_copy_engine, false},
                                   {&wb_fabric_engine, false}};

void wb_routes_stop(wb_comm *comm)
{
    if (comm->engine)
        comm->engine->ops->stop(comm->engine);
    comm->engine = NULL;
    if (comm->buffers[WBI_SCRATCH_BUFFER].live)
        wb_buffer_empty(comm, WBI_SCRATCH_BUFFER);
}

static wb_status connect_with(wb_comm *comm, attempt how)
{
    wb_links_plan(&comm->job.cluster, comm->job.rank, how.engine != NULL, comm->job.links);
    if (how.engine) {
        char what[32];
        snprintf(what, sizeof what, "%s engine", wb_engine_name(how.engine->kind));
        WB_TRY(how.engine->start(&comm->job, how.cpu_doorbells, &comm->engine));
        /* Also the barrier that keeps anyone from posting before its peer is ready to receive. */
        WB_TRY(wb_job_agree(&comm->job, what, wb_links_connect_wanted(comm), NULL, NULL, 0));
    }
    const wb_symmetric_request scratch = {.what = "wb_comm_create",
                                          .bytes = WB_PROBE_OFFSET(1 + comm->job.nranks)};
    WB_TRY(wb_buffer_fill(comm, WBI_SCRATCH_BUFFER, scratch));
    const wb_status written = wb_context_set_routes(&comm->context, comm->engine,
                                                    comm->buffers[WBI_SCRATCH_BUFFER].memory.local);
    return wb_job_agree(&comm->job, "wb_comm_create", written, NULL, NULL, 0);
}

/* Repeats a probe that failed while some rank was stopped (by SIGSTOP, say), since that says
 * nothing about the engine. The probe may have left links failed, so the engine is restarted. */
static wb_status connect_and_probe(wb_comm *comm, attempt how, bool *cpu_doorbells_may_help)
{
    const int64_t give_up_ms = wb_now_ms() + wb_job_step_timeout_ms(&comm->job);
    for (;;) {
        WB_TRY(connect_with(comm, how));
        *cpu_doorbells_may_help = comm->engine && comm->engine->cpu_doorbells_may_help;
        bool inconclusive = false;
        const wb_status status = wb_probe_links(comm, give_up_ms, &inconclusive);
        if (!inconclusive)
            return status;
        wb_routes_stop(comm);
    }
}

/* A second adapter may be on a network that does not reach, so one gets its chance alone. */
static wb_status try_engine(wb_comm *comm, attempt how, bool *cpu_doorbells_may_help)
{
    wb_job *job = &comm->job;
    job->most_adapters = WBI_MAX_ADAPTERS;
    const wb_outcome first = wb_outcome_of(connect_and_probe(comm, how, cpu_doorbells_may_help));
    if (first.status == WB_OK || first.status == WB_ERR_PEER || first.status == WB_ERR_TIMEOUT)
        return wb_outcome_get(&first);
    bool had_two = false;
    WB_TRY(wb_job_any(job, "wb_comm_create", WB_OK,
                      comm->engine && comm->engine->tried_two_adapters, &had_two));
    if (!had_two)
        return wb_outcome_get(&first);
    wb_routes_stop(comm);
    job->most_adapters = 1;
    WB_TRY(connect_and_probe(comm, how, cpu_doorbells_may_help));
    if (job->rank == wb_bootstrap_lowest(job->bootstrap))
        wb_warn_once("each rank uses one adapter (WB_ADAPTERS=1 hides this), since with two: %s",
                     first.sentence);
    return WB_OK;
}

static void announce(const wb_comm *comm, attempt how, const char *reasons)
{
    const char *name = wb_comm_engine(comm);
    wb_log(WB_LOG_INFO, "rank %d uses the %s engine: %s", comm->job.rank, name,
           comm->engine->summary);
    if (*reasons && comm->job.rank == wb_bootstrap_lowest(comm->job.bootstrap) && how.cpu_doorbells)
        wb_warn_once(
            "host threads ring the doorbells (WB_DOORBELL=cpu hides this), since the probe "
            "passed that way after failing with kernels' doorbells; lost packets can cause that "
            "too: %s",
            reasons);
    else if (*reasons && comm->job.rank == wb_bootstrap_lowest(comm->job.bootstrap))
        wb_warn_once("using the %s engine (WB_ENGINE=%s hides this): %s", name, name, reasons);
}

/* Appends wb_last_error() to the reasons for stepping down. A repeated cause is abbreviated, to
 * leave room for the later ones. */
static void add_reason(wb_comm *comm, attempt how)
{
    char *const reasons = comm->step_downs;
    const char *cause = wb_last_error();
    const size_t used = strlen(reasons), length = strlen(cause);
    const bool repeated = used >= length && strcmp(reasons + used - length, cause) == 0;
    snprintf(reasons + used, sizeof comm->step_downs - used, "%sthe %s engine cannot start%s: %s",
             used ? "; " : "", wb_engine_name(how.engine->kind),
             how.cpu_doorbells ? " with CPU doorbells" : "", repeated ? "the same cause" : cause);
}

wb_status wb_routes_start(wb_comm *comm)
{
    const wb_job *job = &comm->job;
    int pair[2];
    bool cpu_doorbells_may_help = false;
    *comm->step_downs = '\0';
    if (!wb_find_queued_pair(&job->cluster, WB_REACH_ATOMIC, pair))
        return connect_and_probe(comm, (attempt){NULL, false}, &cpu_doorbells_may_help);
    const char *reasons = comm->step_downs;
    wb_status status = WB_ERR_UNSUPPORTED;
    for (const attempt *how = attempts; how < attempts + WB_COUNT(attempts); how++) {
        const int kind = (int)how->engine->kind;
        if ((job->settings.engine != WB_ENGINE_AUTO && job->settings.engine != kind) ||
            (how->cpu_doorbells && !cpu_doorbells_may_help))
            continue;
        status = try_engine(comm, *how, &cpu_doorbells_may_help);
        if (status == WB_OK)
            announce(comm, *how, reasons);
        if (status == WB_OK || status == WB_ERR_PEER || status == WB_ERR_TIMEOUT)
            return status;
        add_reason(comm, *how);
        wb_routes_stop(comm);
    }
    return wb_fail(status, "ranks %d and %d are queued, but %s", pair[0], pair[1], reasons);
}
