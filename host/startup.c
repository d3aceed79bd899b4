/* Chooses the job's engine: the first that every rank can start. */
#include <stdio.h>
#include <string.h>

#include "comm.h"
#include "error.h"
#include "os.h"

static const wb_engine_ops *const engines[] = {&wb_mlx5_engine, &wb_copy_engine};

void wb_routes_stop(wb_comm *comm)
{
    if (comm->engine)
        comm->engine->ops->stop(comm->engine);
    comm->engine = NULL;
    for (int slot = 0; slot < WB_MAX_BUFFERS; slot++)
        if (comm->slots[slot].live)
            wb_slot_empty(comm, slot);
}

static wb_status start_with(wb_comm *comm, const wb_engine_ops *engine)
{
    if (engine)
        WB_TRY(engine->start(&comm->job, &comm->engine));
    const wb_symmetric_request scratch = {.what = "wb_comm_create",
                                          .bytes = WB_SCRATCH_FIXED_BYTES};
    WB_TRY(wb_slot_fill(comm, WB_SCRATCH_SLOT, scratch));
    const wb_status written = wb_context_set_routes(&comm->context, comm->engine,
                                                    comm->slots[WB_SCRATCH_SLOT].memory.local);
    return wb_job_agree(&comm->job, "wb_comm_create", written, NULL, NULL, 0);
}

/* Programs that make many communicators would otherwise repeat the same line. */
static void log_step_down(const char *reasons, const char *engine)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static char logged[WB_ERROR_BYTES];
    pthread_mutex_lock(&lock);
    if (strcmp(logged, reasons) != 0)
        wb_log(WB_LOG_WARN, "using the %s engine (WB_ENGINE=%s hides this): %s", engine, engine,
               reasons);
    snprintf(logged, sizeof logged, "%s", reasons);
    pthread_mutex_unlock(&lock);
}

wb_status wb_routes_start(wb_comm *comm)
{
    const wb_job *job = &comm->job;
    int pair[2];
    if (!wb_find_queued_pair(&job->cluster, WB_REACH_ATOMIC, pair))
        return start_with(comm, NULL);

    char reasons[WB_ERROR_BYTES] = "";
    wb_status status = WB_ERR_UNSUPPORTED;
    for (size_t i = 0; i < WB_COUNT(engines); i++) {
        const char *name = wb_engine_name(engines[i]->kind);
        if (job->settings.engine != WB_ENGINE_AUTO && job->settings.engine != (int)engines[i]->kind)
            continue;
        status = start_with(comm, engines[i]);
        if (status == WB_OK && *reasons && job->rank == 0)
            log_step_down(reasons, name);
        if (status == WB_OK || status == WB_ERR_PEER || status == WB_ERR_TIMEOUT)
            return status;
        const size_t used = strlen(reasons);
        snprintf(reasons + used, sizeof reasons - used, "%sthe %s engine cannot start: %s",
                 used ? "; " : "", name, wb_last_error());
        wb_routes_stop(comm);
    }
    return wb_fail(status, "ranks %d and %d are queued, but %s", pair[0], pair[1], reasons);
}
