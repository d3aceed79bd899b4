/* Tells kernels that a rank is lost, or that this one has aborted. The news goes to two places: the
 * control block, which waiting calls poll, and the route, which is all that other calls read.
 *
 * The same thread makes cuts. A kernel that gives up on a link's puts asks for a cut, and the
 * engine then stops that queue, so that the puts' sources can safely be reused. */
#include <stdlib.h>
#include <time.h>

#include <warpbell/impl/deadline.h>

#include "base/error.h"
#include "base/os.h"
#include "comm/comm.h"

/* A kernel cannot wake a thread, so the watch polls for cuts. They follow only failures, so it can
 * poll slowly. */
enum { CUT_POLL_NS = 100 * 1000 * 1000, SECOND_NS = 1000 * 1000 * 1000 };

static void mark_lost(wbi_control *control, int rank)
{
    wb_store32((uint32_t *)wbi_lost_words(control) + rank, 1);
}

void wb_loss_watch_notify(void *comm, int rank)
{
    wb_loss_watch *watch = &((wb_comm *)comm)->watch;
    wbi_control *control = watch->control;
    if (control)
        mark_lost(control, rank);
    sem_post(&watch->news);
}

static bool is_lost(const wb_comm *comm, int rank)
{
    return wb_job_has_lost(&comm->job, rank) || wb_bootstrap_loss(comm->job.bootstrap, rank);
}

static bool has_untold_loss(const wb_comm *comm, int rank)
{
    return !comm->watch.told[rank] && is_lost(comm, rank);
}

/* Several threads may do this at once: they write the same words. */
static void tell_kernels(const wb_comm *comm, int rank)
{
    mark_lost(comm->watch.control, rank);
    wb_context_lose_peer(&comm->context, rank);
    comm->watch.told[rank] = true;
}

static void make_cuts(const wb_comm *comm)
{
    if (!__atomic_exchange_n(&comm->context.control->has_new_cuts, 0, __ATOMIC_SEQ_CST))
        return;
    for (int peer = 0; peer < comm->job.nranks; peer++)
        for (int channel = 0; channel < comm->job.settings.channels; channel++) {
            uint32_t *word = wb_cut_word(&comm->job, peer, channel);
            if (wb_load32(word) != WBI_CUT_WANTED)
                continue;
            if (comm->engine->ops->cut(comm->engine, peer, channel) == WB_OK)
                wb_store32(word, WBI_CUT_MADE);
            else
                wb_log(WB_LOG_WARN, "cannot cut the link to rank %d: %s", peer, wb_last_error());
        }
}

static void await_news_briefly(wb_loss_watch *watch)
{
    struct timespec until;
    clock_gettime(CLOCK_MONOTONIC, &until);
    until.tv_sec += (until.tv_nsec + CUT_POLL_NS) / SECOND_NS;
    until.tv_nsec = (until.tv_nsec + CUT_POLL_NS) % SECOND_NS;
    sem_clockwait(&watch->news, CLOCK_MONOTONIC, &until);
}

static void *watch_for_losses(void *arg)
{
    wb_comm *comm = arg;
    wb_loss_watch *watch = &comm->watch;
    wb_platform_adopt_thread(&comm->job.platform);
    while (!watch->stopping) {
        for (int rank = 0; rank < comm->job.max_ranks; rank++)
            if (has_untold_loss(comm, rank))
                tell_kernels(comm, rank);
        if (wb_load32(&comm->context.control->host_makes_cuts)) {
            make_cuts(comm);
            await_news_briefly(watch);
        } else {
            sem_wait(&watch->news);
        }
    }
    wb_comm_leave(comm);
    return NULL;
}

wb_status wb_loss_watch_start(wb_comm *comm)
{
    wb_loss_watch *watch = &comm->watch;
    if (!watch->told)
        watch->told = calloc((size_t)comm->job.max_ranks, sizeof *watch->told);
    watch->stopping = false;
    if (!watch->told)
        return wb_fail_nomem("the list of ranks");
    watch->control = comm->context.control;
    WB_TRY(wb_thread_start(&watch->thread, "wb-watch", watch_for_losses, comm));
    watch->running = true;
    return WB_OK;
}

void wb_loss_watch_serve_cuts(wb_comm *comm)
{
    if (!comm->engine || !comm->engine->ops->cut)
        return;
    wb_store32(&comm->context.control->host_makes_cuts, 1);
    sem_post(&comm->watch.news);
}

void wb_loss_watch_stop(wb_comm *comm)
{
    wb_loss_watch *watch = &comm->watch;
    if (watch->running) {
        watch->stopping = true;
        sem_post(&watch->news);
        pthread_join(watch->thread, NULL);
    }
    watch->running = false;
}

/* It does the telling itself, since the watch may be about to set `told` for words that have been
 * overwritten since. */
void wb_loss_watch_tell_again(wb_comm *comm)
{
    for (int rank = 0; rank < comm->job.max_ranks; rank++)
        if (is_lost(comm, rank))
            tell_kernels(comm, rank);
        else
            comm->watch.told[rank] = false;
    sem_post(&comm->watch.news);
}

wb_status wb_comm_abort(wb_comm *comm)
{
    WB_REQUIRE(comm);
    wb_store32(&comm->context.control->aborted, 1);
    pthread_mutex_lock(&comm->bootstrap_lock);
    wb_bootstrap_abort(comm->job.bootstrap);
    pthread_mutex_unlock(&comm->bootstrap_lock);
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
