/* A bootstrap's life: creation, abort and destruction. */
#include <stdlib.h>
#include <sys/eventfd.h>
#include <time.h>
#include <unistd.h>

#include "bootstrap/internal.h"

enum { SHORTEST_CONNECT_MS = 1000, BAD_NEWS_MS = 200 };

static void stop(wb_bootstrap *b, wb_loss_reason reason)
{
    if (!b->losses[b->rank])
        b->losses[b->rank] = (unsigned char)reason;
    if (b->wakeup >= 0)
        eventfd_write(b->wakeup, 1);
    pthread_cond_broadcast(&b->changed);
}

void wb_bootstrap_give_up(wb_bootstrap *b, wb_status status)
{
    wb_outcome_set(&b->failure, status);
    stop(b, WB_LOSS_ABORTED);
}

bool wb_bootstrap_await_change(wb_bootstrap *b, int64_t deadline_ms)
{
    if (wb_now_ms() >= deadline_ms)
        return false;
    const struct timespec until = {deadline_ms / 1000, deadline_ms % 1000 * 1000000};
    pthread_cond_timedwait(&b->changed, &b->lock, &until);
    return true;
}

void wb_connection_await_close(wb_bootstrap *b, const wb_connection *c, int64_t deadline_ms)
{
    while (c->fd >= 0 && wb_bootstrap_await_change(b, deadline_ms)) {
    }
}

void wb_bootstrap_pause(wb_bootstrap *b, int milliseconds)
{
    const int64_t deadline_ms = wb_now_ms() + milliseconds;
    while (b->failure.status == WB_OK && wb_bootstrap_await_change(b, deadline_ms)) {
    }
}

wb_status wb_bootstrap_new(const wb_settings *settings, wb_loss_handler on_loss, void *arg,
                           wb_bootstrap **bootstrap)
{
    const size_t room = (size_t)wb_settings_max_ranks(settings);
    wb_bootstrap *b = malloc(sizeof *b);
    atomic_uchar *losses = calloc(room, sizeof *losses);
    wb_frame **entries = calloc(room, sizeof *entries);
    uint32_t *roll = calloc(room, sizeof *roll + sizeof(bool));
    if (!b || !losses || !entries || !roll) {
        free(b);
        free(losses);
        free(entries);
        free(roll);
        return wb_fail_nomem("the bootstrap");
    }
    *b = (wb_bootstrap){
        .rank = settings->rank,
        .nranks = settings->nranks,
        .max_ranks = (int)room,
        .members = settings->nranks,
        .settled_nranks = settings->nranks,
        .on_loss = on_loss,
        .on_loss_arg = arg,
        .roll = roll,
        .is_newcomer = (bool *)(roll + room),
        .timeout_ms = settings->timeout_ms,
        .heartbeat_ms = settings->heartbeat_ms,
        .owner = getpid(),
        .epoll = -1,
        .wakeup = -1,
        .reserve = -1,
        .listeners = {-1, -1, -1, -1},
        .self = {.version = {WB_VERSION_MAJOR, WB_VERSION_MINOR, WB_VERSION_PATCH},
                 .layout = WB_LAYOUT_VERSION,
                 .nranks = settings->nranks},
        .losses = losses,
        .culprit = -1,
        .entries = entries,
        .overdue_rank = -1,
    };
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&b->changed, &monotonic);
    pthread_condattr_destroy(&monotonic);
    pthread_mutex_init(&b->lock, NULL);
    *bootstrap = b;
    return WB_OK;
}

int wb_bootstrap_nranks(const wb_bootstrap *bootstrap)
{
    return bootstrap->nranks;
}

bool wb_bootstrap_has(const wb_bootstrap *bootstrap, int rank)
{
    return rank < bootstrap->nranks && atomic_load(&bootstrap->losses[rank]) != WB_LOSS_ABSENT;
}

int wb_bootstrap_lowest(const wb_bootstrap *bootstrap)
{
    return bootstrap->arbiter;
}

static void stand_outside(wb_bootstrap *b, const wb_id *invitation)
{
    b->outside = true;
    b->invitation = *invitation;
    b->arbiter = b->rank;
    b->members = 1;
    for (int rank = 0; rank < b->nranks; rank++)
        b->losses[rank] = rank == b->rank ? WB_LOSS_NONE : WB_LOSS_ABSENT;
}

static bool awaits_neighbour(const wb_bootstrap *b)
{
    for (wb_connection *c = NULL; wb_next_open(b, WB_ROLE_NEIGHBOUR, &c);)
        if (!c->answered)
            return true;
    return false;
}

static wb_status set_up(wb_bootstrap *b, const wb_options *options, const wb_settings *settings)
{
    const int64_t started_ms = wb_now_ms();
    WB_TRY(wb_rendezvous_find(options, settings, started_ms + b->timeout_ms, &b->rendezvous));
    if (b->rendezvous.is_invitation && options->id) {
        stand_outside(b, options->id);
        return WB_OK;
    }
    int *rendezvous_listener = &b->listeners[WB_LISTENER_RENDEZVOUS];
    const wb_status opened = b->rank == 0 && b->rendezvous.addresses.count
                                 ? wb_rendezvous_open(&b->rendezvous, rendezvous_listener)
                                 : WB_OK;
    if (b->nranks == 1) {
        wb_socket_stop_listening(rendezvous_listener);
        return opened;
    }
    WB_TRY(wb_serve_start(b));

    /* The caller's all-gather has a deadline of its own. */
    const int64_t deadline_ms = (options->allgather ? wb_now_ms() : started_ms) + b->timeout_ms;
    pthread_mutex_lock(&b->lock);
    wb_status status = wb_bootstrap_meet(b, settings, deadline_ms);
    const int64_t left_ms = deadline_ms - wb_now_ms();
    const int connect_ms = left_ms > SHORTEST_CONNECT_MS ? (int)left_ms : SHORTEST_CONNECT_MS;
    const int64_t connected_by = wb_now_ms() + connect_ms;
    while (status == WB_OK && b->culprit < 0 && awaits_neighbour(b) &&
           wb_bootstrap_await_change(b, connected_by)) {
    }
    pthread_mutex_unlock(&b->lock);
    WB_TRY(status);

    /* After this round both ends know of every connection between neighbours, so no rank can leave
     * unnoticed. */
    status = wb_bootstrap_agree(b, "set-up", WB_OK, NULL, NULL, 0, connect_ms);
    /* Stay for a moment. Ranks that are still dialling this one would otherwise blame it, and not
     * the rank that was really lost. */
    if (status == WB_ERR_PEER)
        wb_sleep_us(BAD_NEWS_MS * 1000);
    return status;
}

wb_status wb_bootstrap_create(const wb_options *options, const wb_settings *settings,
                              wb_loss_handler on_loss, void *arg, wb_bootstrap **bootstrap)
{
    *bootstrap = NULL;
    if (settings->rank < 0 || settings->rank >= settings->nranks)
        return wb_fail(WB_ERR_ARG, "there is no rank %d among %d", settings->rank,
                       settings->nranks);
    WB_TRY(wb_bootstrap_new(settings, on_loss, arg, bootstrap)); /* on_loss may want it at once */
    wb_bootstrap *b = *bootstrap;
    b->self.layout = options->layout;
    const wb_status status = set_up(b, options, settings);
    if (status != WB_OK) {
        wb_bootstrap_destroy(b);
        *bootstrap = NULL;
    }
    return status;
}

/* Leaves the caller's wb_last_error() alone. */
static void leave(wb_bootstrap *b, wb_loss_reason reason)
{
    pthread_mutex_lock(&b->lock);
    if (b->failure.status == WB_OK)
        b->failure = (wb_outcome){WB_ERR_ABORTED, "the communicator was aborted"};
    stop(b, reason);
    pthread_mutex_unlock(&b->lock);
}

void wb_bootstrap_abort(wb_bootstrap *bootstrap)
{
    if (bootstrap->owner == getpid())
        leave(bootstrap, WB_LOSS_ABORTED);
}

void wb_bootstrap_destroy(wb_bootstrap *bootstrap)
{
    wb_bootstrap *b = bootstrap;
    if (!b || b->owner != getpid()) /* a forked child has neither the thread nor the sockets */
        return;
    leave(b, WB_LOSS_LEFT);
    if (b->has_thread)
        pthread_join(b->thread, NULL);
    wb_connections_sweep(b);
    wb_socket_stop_listening(&b->listeners[WB_LISTENER_RENDEZVOUS]);
    if (b->epoll >= 0)
        close(b->epoll);
    if (b->wakeup >= 0)
        close(b->wakeup);
    if (b->reserve >= 0)
        close(b->reserve);
    wb_bootstrap_withdraw_fds(b);
    wb_frames_clear(&b->mailbox);
    wb_frames_clear(&b->verdicts);
    wb_frame_drop(b->last_verdict);
    wb_frame_drop(b->welcome);
    for (int rank = 0; rank < b->nranks; rank++)
        wb_frame_drop(b->entries[rank]);
    pthread_cond_destroy(&b->changed);
    pthread_mutex_destroy(&b->lock);
    free(b->entries);
    free(b->arrivals);
    free(b->losses);
    free(b->roll);
    free(b);
}
