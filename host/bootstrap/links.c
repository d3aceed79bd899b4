/* The lasting links to the ranks at distances 1, 2, 4, ..., and the losses that they reveal.
 *
 * News is flooded: a rank passes on what is new to it before it acts on it. Links keep order, so
 * no rank hears of an effect before its cause; in particular, a round's verdict arrives before the
 * news that some rank left after that round. */
#include "internal.h"

enum {
    MISSED_HEARTBEATS = 5,
    FIRST_ANSWER_MS = 2000,
    REPAIR_DELAY_MS = 100 /* when a job ends, all leave at once and nothing needs repair */
};

const char *wb_bootstrap_loss(const wb_bootstrap *bootstrap, int rank)
{
    static const char *const reasons[] = {
        [WB_LOSS_EXPELLED_US] = "gave up on this rank, which had not answered in time",
        [WB_LOSS_UNREACHABLE] = "is gone or cannot be reached",
        [WB_LOSS_LEFT] = "destroyed its communicator",
        [WB_LOSS_ABORTED] = "aborted",
        [WB_LOSS_SILENT] = "fell silent",
        [WB_LOSS_CLOSED] = "closed its connection",
    };
    if (rank < 0 || rank >= bootstrap->nranks || rank == bootstrap->rank)
        return NULL;
    return reasons[atomic_load(
        &bootstrap->losses[rank])]; /* gcc would load a bare subscript plainly */
}

bool wb_bootstrap_has_left(const wb_bootstrap *bootstrap, int rank)
{
    return atomic_load(&bootstrap->losses[rank]) == WB_LOSS_LEFT;
}

wb_status wb_fail_lost(const wb_bootstrap *b, const char *what, int rank)
{
    return wb_fail(WB_ERR_PEER, "%s: rank %d %s", what, rank, wb_bootstrap_loss(b, rank));
}

void wb_flood(wb_bootstrap *b, wb_frame *frame, const wb_connection *source)
{
    for (wb_connection *c = NULL; wb_next_open(b, WB_ROLE_LINK, &c);)
        if (!source || c->peer != source->peer)
            wb_connection_send(b, c, frame);
}

static void repair_ring(wb_bootstrap *b);

static void tell_loss(wb_bootstrap *b, wb_connection *c, int rank)
{
    wb_frame *frame = wb_frame_new(b, WB_FRAME_LOSS, b->losses[rank], NULL, 0);
    if (frame)
        frame->header.rank = (uint32_t)rank;
    wb_connection_send(b, c, frame);
    wb_frame_drop(frame);
}

static void record_loss(wb_bootstrap *b, int rank, wb_loss_reason reason)
{
    b->losses[rank] = (unsigned char)reason;
    if (b->culprit < 0 || reason > b->losses[b->culprit])
        b->culprit = rank;
    wb_log(reason == WB_LOSS_LEFT ? WB_LOG_DEBUG : WB_LOG_INFO, "rank %d: rank %d %s", b->rank,
           rank, wb_bootstrap_loss(b, rank));
    if (b->on_loss)
        b->on_loss(b->on_loss_arg, rank);
    pthread_cond_broadcast(&b->changed);
}

/* The others have written this rank off. It must not mistake their closed links for deaths. */
static void accept_expulsion(wb_bootstrap *b)
{
    for (wb_door door = 0; door < WB_DOORS; door++)
        wb_close_door(b, door);
    for (wb_connection *c = b->connections; c; c = c->next)
        wb_connection_close(b, c);
    for (int rank = 0; rank < b->nranks; rank++)
        if (rank != b->rank && !b->losses[rank])
            record_loss(b, rank, WB_LOSS_EXPELLED_US);
    wb_rounds_end(b);
}

void wb_lose(wb_bootstrap *b, int rank, wb_loss_reason reason)
{
    if (b->leaving || b->losses[rank])
        return;
    if (rank == b->rank) {
        accept_expulsion(b);
        return;
    }
    record_loss(b, rank, reason);
    const bool said_goodbye = reason == WB_LOSS_LEFT || reason == WB_LOSS_ABORTED;
    for (wb_connection *c = NULL; wb_next_open(b, WB_ROLE_LINK, &c);) {
        if (c->peer == rank && said_goodbye)
            wb_connection_reset(b, c);
        tell_loss(b, c, rank); /* to a silent rank too, which may wake up */
        if (c->peer == rank)
            wb_connection_close(b, c);
    }
    /* A rank that said goodbye may have answered a call just before. */
    for (wb_connection *c = NULL; wb_next_open(b, WB_ROLE_CALL, &c);)
        if (c->peer == rank && !said_goodbye)
            wb_connection_reset(b, c);
    if (reason != WB_LOSS_UNREACHABLE)
        b->repair_at = b->awake_ms + REPAIR_DELAY_MS;
    else if (b->repair_at && b->awake_ms >= b->repair_at)
        repair_ring(b); /* the repair found another gap */
    if (rank == 0 || b->rank == 0)
        wb_rounds_end(b);
}

/* A new link has missed the floods so far. */
static void greet(wb_bootstrap *b, wb_connection *c)
{
    wb_connection_say(b, c, WB_FRAME_LINK, (uint64_t)b->heartbeat_ms);
    if (b->last_verdict)
        wb_connection_send(b, c, b->last_verdict);
    for (int rank = 0; b->culprit >= 0 && rank < b->nranks; rank++)
        if (b->losses[rank] && rank != b->rank)
            tell_loss(b, c, rank);
    if (b->rounds_over)
        wb_connection_say(b, c, WB_FRAME_ROUNDS_OVER, 0);
}

static bool dial_link(wb_bootstrap *b, int peer)
{
    wb_connection *c = wb_connection_dial(b, WB_ROLE_LINK, WB_DOOR_TCP, peer);
    if (!c)
        return false;
    c->silence_limit_ms = (int64_t)MISSED_HEARTBEATS * b->heartbeat_ms + FIRST_ANSWER_MS;
    if (c->fd < 0)
        wb_lose(b, peer, WB_LOSS_UNREACHABLE);
    else
        greet(b, c);
    return true;
}

void wb_links_dial(wb_bootstrap *b)
{
    for (int distance = 1; distance < b->nranks; distance *= 2) {
        const int peer = (b->rank + distance) % b->nranks, back = b->nranks - distance;
        /* Links that lead towards rank 0 carry entries at once, so they are never waited for. */
        const bool peer_dials = (back & (back - 1)) == 0 && peer < b->rank && peer != 0;
        if (!peer_dials && !dial_link(b, peer))
            wb_give_up(b, wb_fail_errno(errno, "cannot open a socket to rank %d", peer));
    }
}

void wb_links_on_link(wb_bootstrap *b, wb_connection *c, const wb_frame *frame)
{
    c->answered = true;
    c->silence_limit_ms = MISSED_HEARTBEATS * (int64_t)frame->header.number;
    if (c->role == WB_ROLE_LINK)
        return;
    c->role = WB_ROLE_LINK;
    c->peer = (int)frame->header.rank;
    greet(b, c);
    if (b->losses[c->peer])
        wb_connection_close(b, c);
}

/* A link to the next living rank keeps the survivors connected, however many are lost. */
static void repair_ring(wb_bootstrap *b)
{
    for (int next = (b->rank + 1) % b->nranks; next != b->rank; next = (next + 1) % b->nranks) {
        if (b->losses[next])
            continue;
        for (wb_connection *c = NULL; wb_next_open(b, WB_ROLE_LINK, &c);)
            if (c->peer == next)
                return;
        dial_link(b, next);
        return;
    }
}

void wb_links_tick(wb_bootstrap *b)
{
    const bool beat = b->awake_ms >= b->heartbeat_at;
    if (beat)
        b->heartbeat_at += b->heartbeat_ms;
    for (wb_connection *c = NULL; wb_next_open(b, WB_ROLE_LINK, &c);) {
        if (b->awake_ms - c->heard_at > c->silence_limit_ms)
            wb_lose(b, c->peer, c->answered ? WB_LOSS_SILENT : WB_LOSS_UNREACHABLE);
        else if (beat && !c->outgoing.first)
            wb_connection_say(b, c, WB_FRAME_HEARTBEAT, 0);
    }
    if (b->arbiter_overdue)
        wb_lose(b, 0, WB_LOSS_SILENT);
    if (b->culprit >= 0 && b->awake_ms >= b->repair_at)
        repair_ring(b);
}
