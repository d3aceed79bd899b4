/* Tells kernels that a rank is lost, or that this one has aborted. Waiters read the control block;
 * calls that do not wait read only their route, so that is failed too. */
#include <stdlib.h>

#include <warpbell/patience.h>

#include "comm.h"
#include "error.h"
#include "os.h"

static void mark_lost(wb_control *control, int rank)
{
    wb_store32((uint32_t *)wb_lost_words(control) + rank, 1);
}

void wb_on_loss(void *comm, int rank)
{
    wb_loss_watch *watch = &((wb_comm *)comm)->watch;
    wb_control *control = watch->control;
    if (control)
        mark_lost(control, rank);
    sem_post(&watch->news);
}

static bool has_untold_loss(const wb_comm *comm, int rank)
{
    return !comm->watch.told[rank] &&
           (wb_job_has_lost(&comm->job, rank) || wb_bootstrap_loss(comm->job.bootstrap, rank));
}

/* Several threads may do this at once: they write the same words. */
static void tell_kernels(const wb_comm *comm, int rank)
{
    mark_lost(comm->watch.control, rank);
    wb_context_lose_peer(&comm->context, rank);
    comm->watch.told[rank] = true;
}

static void *watch_for_losses(void *arg)
{
    wb_comm *comm = arg;
    wb_loss_watch *watch = &comm->watch;
    wb_platform_adopt_thread(&comm->job.platform);
    while (!watch->stopping) {
        for (int rank = 0; rank < comm->job.nranks; rank++)
            if (has_untold_loss(comm, rank))
                tell_kernels(comm, rank);
        sem_wait(&watch->news);
    }
    wb_comm_leave(comm);
    return NULL;
}

wb_status wb_loss_watch_start(wb_comm *comm)
{
    wb_loss_watch *watch = &comm->watch;
    watch->told = calloc((size_t)comm->job.nranks, sizeof *watch->told);
    if (!watch->told)
        return wb_fail_nomem("the list of ranks");
    watch->control = comm->context.control;
    WB_TRY(wb_thread_start(&watch->thread, "wb-watch", watch_for_losses, comm));
    watch->running = true;
    return WB_OK;
}

void wb_loss_watch_stop(wb_comm *comm)
{
    wb_loss_watch *watch = &comm->watch;
    if (watch->running) {
        watch->stopping = true;
        sem_post(&watch->news);
        pthread_join(watch->thread, NULL);
    }
    free(watch->told);
}

wb_status wb_comm_abort(wb_comm *comm)
{
    WB_REQUIRE(comm);
    wb_store32(&comm->context.control->aborted, 1);
    wb_bootstrap_abort(comm->job.bootstrap);
    wb_comm_enter(comm);
    wb_context_abort(&comm->context);
    wb_comm_leave(comm);
    return WB_OK;
}

bool wb_comm_alive(const wb_comm *comm, int peer)
{
    if (wb_comm_route(comm, peer) == WB_ROUTE_NONE || comm->inherited)
        return false;
    /* A kernel or a collective call may have reported the loss before the watch has run. */
    if (has_untold_loss(comm, peer)) {
        wb_comm_enter(comm);
        tell_kernels(comm, peer);
        wb_comm_leave(comm);
    }
    return !comm->watch.told[peer];
}
