/* The bootstrap's thread: it accepts, reads, hands frames to their owners and keeps time. */
#include <fcntl.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "bootstrap/internal.h"

enum {
    TICK_MS = 50,
    BATCH = 64,
    SPARE_UNVERIFIED = 64, /* beyond one for each rank */
    UNVERIFIED_MS = 10000,
    PROOF_MS = 1000, /* a caller that has been challenged is safe from eviction this long */
    FAREWELL_MS = 1000
};

static void on_frame(wb_bootstrap *b, wb_connection *c, wb_frame *frame)
{
    const wb_frame_header *header = &frame->header;
    if (b->leaving) {
        if (c->role != WB_ROLE_NEIGHBOUR ||
            (header->type == WB_FRAME_LOSS && (int)header->rank == c->peer))
            wb_connection_reset(b, c);
        return;
    }
    switch (header->type) {
    case WB_FRAME_JOIN:
        wb_meeting_on_join(b, c, frame);
        break;
    case WB_FRAME_ADMITTED:
        c->answered = true;
        break;
    case WB_FRAME_WELCOME:
        wb_connection_reset(b, c);
        wb_meeting_on_welcome(b, frame);
        break;
    case WB_FRAME_REFUSAL:
    case WB_FRAME_REPLY:
        if (!c->reply)
            c->reply = wb_frame_keep(frame);
        /* A message's connection stays open, for the commit. */
        if (c->listener != WB_LISTENER_MESSAGES || c->is_detour)
            wb_connection_reset(b, c);
        break;
    case WB_FRAME_NEIGHBOUR:
        wb_neighbours_on_greeting(b, c, frame);
        break;
    case WB_FRAME_PING:
        wb_connection_say(b, c, WB_FRAME_PONG, 0);
        return;
    case WB_FRAME_PONG:
        c->awaits_pong = false;
        return;
    case WB_FRAME_LOSS:
        if (header->number > WB_LOSS_NONE && header->number <= WB_LOSS_CLOSED)
            wb_bootstrap_lose(b, (int)header->rank, (wb_loss_reason)header->number);
        break;
    case WB_FRAME_ENTRY:
        wb_rounds_on_entry(b, frame);
        if (c->role == WB_ROLE_INBOUND)
            wb_connection_say(b, c, WB_FRAME_REPLY, 0);
        return;
    case WB_FRAME_VERDICT:
        wb_rounds_on_verdict(b, frame, c);
        return;
    case WB_FRAME_ROUNDS_OVER:
        wb_rounds_end(b);
        break;
    case WB_FRAME_ROLL:
        wb_roll_on_news(b, frame);
        break;
    case WB_FRAME_MESSAGE:
        wb_messages_on_message(b, c, frame);
        return;
    case WB_FRAME_COMMIT:
        wb_messages_on_commit(b, c);
        break;
    case WB_FRAME_FETCH:
        wb_messages_on_fetch(b, c, frame);
        return;
    default:
        return;
    }
    pthread_cond_broadcast(&b->changed);
}

void wb_serve_connection(wb_bootstrap *b, wb_connection *c)
{
    bool ended = false;
    wb_connection_flush(b, c);
    for (wb_frame *frame; c->fd >= 0 && !ended && (frame = wb_connection_read(b, c, &ended));) {
        if (c->trusted)
            on_frame(b, c, frame);
        else
            ended = !wb_handshake_on_frame(b, c, frame);
        wb_frame_drop(frame);
    }
    if (!ended)
        return;
    wb_connection_reset(b, c);
    if (c->role == WB_ROLE_NEIGHBOUR)
        wb_neighbours_on_end(b, c);
    else if (c->role == WB_ROLE_INBOUND && c->listener == WB_LISTENER_RENDEZVOUS)
        wb_meeting_on_hangup(b, c->peer);
    else if (c->held)
        pthread_cond_broadcast(&b->changed);
}

static bool is_proving(const wb_bootstrap *b, const wb_connection *c)
{
    return c->awaited == WB_FRAME_PROOF && b->awake_ms - c->heard_at < PROOF_MS;
}

/* Closes the oldest unverified connection if there are more than `allowed`. */
static bool evict_unverified(wb_bootstrap *b, int allowed)
{
    wb_connection *oldest = NULL;
    for (wb_connection *c = NULL; wb_next_open(b, WB_ROLE_UNVERIFIED, &c);)
        if (!is_proving(b, c) && --allowed < 0)
            oldest = c;
    if (!oldest)
        return false;
    wb_serve_connection(b, oldest); /* its hello may have come by now */
    if (oldest->role == WB_ROLE_UNVERIFIED && !is_proving(b, oldest))
        wb_connection_reset(b, oldest);
    return true;
}

/* Arms a listener for one event, so that the thread does not spin on one that it cannot serve. Each
 * tick arms it again. */
void wb_serve_listener(wb_bootstrap *b, wb_listener listener)
{
    const int fd = b->listeners[listener];
    struct epoll_event event = {EPOLLIN | EPOLLONESHOT, {.u64 = listener}};
    if (fd < 0 || b->armed[listener] || (listener != WB_LISTENER_RENDEZVOUS && !b->directory))
        return;
    b->armed[listener] = !epoll_ctl(b->epoll, EPOLL_CTL_MOD, fd, &event) ||
                         !epoll_ctl(b->epoll, EPOLL_CTL_ADD, fd, &event);
}

void wb_listener_close(wb_bootstrap *b, wb_listener listener)
{
    if (b->listeners[listener] >= 0)
        epoll_ctl(b->epoll, EPOLL_CTL_DEL, b->listeners[listener], NULL);
    wb_socket_stop_listening(&b->listeners[listener]);
    b->armed[listener] = false;
}

static void keep_reserve(wb_bootstrap *b)
{
    if (b->reserve < 0)
        b->reserve = fcntl(b->wakeup, F_DUPFD_CLOEXEC, 0);
}

static bool spend_reserve(wb_bootstrap *b)
{
    if (b->reserve < 0)
        return false;
    close(b->reserve);
    b->reserve = -1;
    return true;
}

static bool has_caller(const wb_bootstrap *b, wb_listener listener)
{
    struct pollfd waiting = {.fd = b->listeners[listener], .events = POLLIN};
    return poll(&waiting, 1, 0) != 0;
}

static void accept_some(wb_bootstrap *b, wb_listener listener)
{
    b->armed[listener] = false;
    for (int i = 0; i < BATCH && b->listeners[listener] >= 0; i++) {
        const int fd = wb_socket_accept(b->listeners[listener]);
        const int error = errno;
        /* accept fails with EMFILE even when no caller is waiting, so check for one. */
        const bool needs_room =
            fd < 0 && (error == EMFILE || error == ENFILE) && has_caller(b, listener);
        if (needs_room && !evict_unverified(b, 0)) {
            if (listener == WB_LISTENER_RENDEZVOUS)
                wb_outcome_set(&b->refusal, wb_fail_errno(error, "rank 0 cannot admit every rank"));
            else if (spend_reserve(b))
                continue;
            else
                wb_warn_once("rank %d keeps a peer waiting for want of a file descriptor "
                             "(see ulimit -n)",
                             b->rank);
            return;
        }
        if (fd < 0)
            break;
        if (wb_listener_is_unix(b, listener) && !wb_socket_is_same_user(fd)) {
            wb_socket_close(fd);
            continue;
        }
        wb_connection *c = wb_connection_add(b, fd, WB_ROLE_UNVERIFIED, listener, -1);
        if (c)
            wb_serve_connection(b, c);
        if (c && c->role == WB_ROLE_UNVERIFIED)
            evict_unverified(b, b->nranks + SPARE_UNVERIFIED);
    }
    wb_serve_listener(b, listener);
}

static void tick(wb_bootstrap *b)
{
    for (wb_listener listener = 0; listener < WB_LISTENERS; listener++)
        wb_serve_listener(b, listener);
    for (wb_connection *c = NULL; wb_next_open(b, WB_ROLE_UNVERIFIED, &c);)
        if (b->awake_ms - c->heard_at > UNVERIFIED_MS)
            wb_connection_reset(b, c);
    wb_meeting_tick(b);
    if (b->directory)
        wb_neighbours_tick(b);
}

static void start_leaving(wb_bootstrap *b)
{
    b->leaving = true;
    for (wb_listener listener = 0; listener < WB_LISTENERS; listener++)
        wb_listener_close(b, listener);
    for (wb_connection *c = b->connections; c; c = c->next) {
        c->wrote_at = b->awake_ms;
        if (c->role == WB_ROLE_NEIGHBOUR)
            wb_connection_say(b, c, WB_FRAME_LOSS, b->losses[b->rank]);
        else if (c->role == WB_ROLE_INBOUND ? c->listener == WB_LISTENER_RENDEZVOUS && b->arrivals
                                            : !c->committed)
            wb_connection_reset(b, c);
    }
    pthread_cond_broadcast(&b->changed);
}

/* The other side closes once it has read everything; closing first could discard what we sent. */
static bool has_left(wb_bootstrap *b)
{
    bool waiting = false;
    for (wb_connection *c = b->connections; c; c = c->next) {
        if (b->awake_ms - c->wrote_at > FAREWELL_MS)
            wb_connection_close(b, c);
        waiting |= c->fd >= 0;
    }
    return !waiting;
}

static void *serve(void *arg)
{
    wb_bootstrap *b = arg;
    int64_t ticked_at = wb_now_ms();
    for (bool done = false; !done;) {
        struct epoll_event events[BATCH];
        const int64_t until_tick = ticked_at + TICK_MS - wb_now_ms();
        const int count = epoll_wait(b->epoll, events, BATCH, until_tick > 0 ? (int)until_tick : 0);

        pthread_mutex_lock(&b->lock);
        for (int i = 0; i < count; i++) {
            if (events[i].data.u64 < WB_LISTENERS)
                accept_some(b, (wb_listener)events[i].data.u64);
            else if (events[i].data.u64 > WB_LISTENERS)
                wb_serve_connection(b, events[i].data.ptr);
        }
        /* After SIGCONT, epoll_wait fails with EINTR and nothing has been read yet. */
        if (count >= 0)
            wb_rounds_settle(b);
        if (b->roll_has_news)
            wb_roll_tell(b, NULL);
        if (b->failure.status != WB_OK && !b->leaving)
            start_leaving(b);
        const int64_t elapsed = wb_now_ms() - ticked_at;
        if (elapsed >= TICK_MS) {
            ticked_at += elapsed;
            b->awake_ms += TICK_MS; /* one tick, even if the process was stopped for longer */
            if (!b->leaving)
                tick(b);
        }
        done = b->leaving && has_left(b);
        wb_connections_sweep(b);
        keep_reserve(b);
        pthread_mutex_unlock(&b->lock);
    }
    return NULL;
}

wb_status wb_serve_start(wb_bootstrap *b)
{
    struct epoll_event event = {EPOLLIN | EPOLLET, {.u64 = WB_LISTENERS}};
    b->epoll = epoll_create1(EPOLL_CLOEXEC);
    if (b->epoll >= 0)
        b->wakeup = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (b->wakeup < 0 || epoll_ctl(b->epoll, EPOLL_CTL_ADD, b->wakeup, &event))
        return wb_fail_errno(errno, "cannot set up the bootstrap's event loop");
    keep_reserve(b);
    WB_TRY(wb_thread_start(&b->thread, "wb-bootstrap", serve, b));
    b->has_thread = true;
    return WB_OK;
}
