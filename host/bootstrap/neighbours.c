/* The lasting connections to a rank's neighbours, which are the ranks at distances 1, 2, 4, ...
 * around the ring, and the losses that they reveal.
 *
 * News is flooded: a rank passes on what is new to it before it acts on it. Connections keep order,
 * so no rank hears of an effect before its cause. In particular, a round's verdict arrives before
 * the news that some rank left after that round. */
#include "bootstrap/internal.h"

enum {
    LISTEN_MS = 200, /* between looks at what the peers' kernels have sent */
    FIRST_ANSWER_MS = 2000,
    MOST_REDIALS = 2,
    PING_MS = 1000,        /* between pings, and for the next rank's pong */
    FURTHER_PING_MS = 250, /* for the pongs of the ranks behind a stopped one */
    MOST_BYPASSED = 64,    /* each takes a descriptor */
    REPAIR_DELAY_MS = 100  /* when a job ends, all leave at once and nothing needs repair */
};

const char *wb_bootstrap_loss(const wb_bootstrap *bootstrap, int rank)
{
    static const char *const reasons[] = {
        [WB_LOSS_EXPELLED_US] = "gave up on this rank, which had not answered in time",
        [WB_LOSS_UNREACHABLE] = "is gone or cannot be reached",
        [WB_LOSS_LEFT] = "destroyed its communicator",
        [WB_LOSS_ABORTED] = "aborted",
        [WB_LOSS_GIVEN_UP] = "did not come to a regroup in time",
        [WB_LOSS_ABSENT] = "is not in the job",
        [WB_LOSS_SILENT] = "fell silent",
        [WB_LOSS_CLOSED] = "closed its connection",
    };
    if (rank < 0 || rank >= bootstrap->nranks || rank == bootstrap->rank)
        return NULL;
    /* Without atomic_load, gcc would read an atomic subscript with a plain load. */
    return reasons[atomic_load(&bootstrap->losses[rank])];
}

bool wb_bootstrap_has_left(const wb_bootstrap *bootstrap, int rank)
{
    return atomic_load(&bootstrap->losses[rank]) == WB_LOSS_LEFT;
}

wb_status wb_bootstrap_fail_lost(const wb_bootstrap *b, const char *what, int rank)
{
    return wb_fail(WB_ERR_PEER, "%s: rank %d %s", what, rank, wb_bootstrap_loss(b, rank));
}

void wb_bootstrap_flood(wb_bootstrap *b, wb_frame *frame, const wb_connection *source)
{
    for (wb_connection *c = NULL; wb_next_open(b, WB_ROLE_NEIGHBOUR, &c);)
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

/* The other ranks have declared this one lost. It closes everything and records that as the reason,
 * so as not to report their closed connections as deaths. */
static void accept_expulsion(wb_bootstrap *b)
{
    b->expelled = true;
    for (wb_listener listener = 0; listener < WB_LISTENERS; listener++)
        wb_listener_close(b, listener);
    for (wb_connection *c = b->connections; c; c = c->next)
        wb_connection_close(b, c);
    for (int rank = 0; rank < b->nranks; rank++)
        if (rank != b->rank && !b->losses[rank])
            record_loss(b, rank, WB_LOSS_EXPELLED_US);
    wb_rounds_end(b);
}

void wb_bootstrap_lose(wb_bootstrap *b, int rank, wb_loss_reason reason)
{
    if (b->leaving || b->losses[rank])
        return;
    if (rank == b->rank) {
        accept_expulsion(b);
        return;
    }
    record_loss(b, rank, reason);
    const bool said_goodbye = reason == WB_LOSS_LEFT || reason == WB_LOSS_ABORTED;
    for (wb_connection *c = NULL; wb_next_open(b, WB_ROLE_NEIGHBOUR, &c);) {
        if (c->peer == rank && said_goodbye)
            wb_connection_reset(b, c);
        tell_loss(b, c, rank); /* to a silent host too, which may come back */
        if (c->peer == rank)
            wb_connection_close(b, c);
    }
    /* Keep requests to a rank that said goodbye open: its answer may still be on its way. */
    for (wb_connection *c = NULL; wb_next_open(b, WB_ROLE_OUTBOUND, &c);)
        if (c->peer == rank && !said_goodbye)
            wb_connection_reset(b, c);
    /* A host that is gone neither commits a message nor closes its connection. */
    for (wb_connection *c = NULL; wb_next_open(b, WB_ROLE_INBOUND, &c);)
        if (c->peer == rank && (reason == WB_LOSS_SILENT || reason == WB_LOSS_GIVEN_UP))
            wb_connection_reset(b, c);
    if (reason != WB_LOSS_UNREACHABLE)
        b->repair_at = b->awake_ms + REPAIR_DELAY_MS;
    else if (b->repair_at && b->awake_ms >= b->repair_at)
        repair_ring(b); /* the repair found another gap */
    if (rank == b->arbiter || b->rank == b->arbiter)
        wb_rounds_end(b);
}

/* A new neighbour has missed the floods so far, so the greeting repeats what still matters. */
static void greet(wb_bootstrap *b, wb_connection *c)
{
    wb_connection_say(b, c, WB_FRAME_NEIGHBOUR, (uint64_t)b->heartbeat_ms);
    if (b->last_verdict)
        wb_connection_send(b, c, b->last_verdict);
    for (int rank = 0; b->culprit >= 0 && rank < b->nranks; rank++)
        if (b->losses[rank] && rank != b->rank && wb_bootstrap_has(b, rank))
            tell_loss(b, c, rank);
    if (b->rounds_over)
        wb_connection_say(b, c, WB_FRAME_ROUNDS_OVER, 0);
    wb_roll_tell(b, c);
}

static bool dial_neighbour(wb_bootstrap *b, int peer, int redials)
{
    wb_connection *c = wb_connection_dial(b, WB_ROLE_NEIGHBOUR, WB_LISTENER_NEIGHBOURS, peer);
    if (!c)
        return false;
    c->redials = redials;
    c->silence_limit_ms = wb_keepalive_silence_limit_ms(b->heartbeat_ms) + FIRST_ANSWER_MS;
    c->awaits_pong = true; /* the peer's greeting serves as one */
    c->pinged_at = b->awake_ms;
    if (c->fd < 0)
        wb_bootstrap_lose(b, peer, WB_LOSS_UNREACHABLE);
    else
        greet(b, c);
    return true;
}

/* The rank that is so many of this bootstrap's ranks further round the ring. */
static int rank_at(const wb_bootstrap *b, int distance)
{
    int rank = b->rank;
    while (distance)
        distance -= wb_bootstrap_has(b, rank = (rank + 1) % b->nranks);
    return rank;
}

void wb_neighbours_dial(wb_bootstrap *b)
{
    for (int distance = 1; distance < b->members; distance *= 2) {
        const int peer = rank_at(b, distance), back = b->members - distance;
        /* If two ranks would dial each other, only one does. A rank always dials the neighbours
         * that lead towards rank 0, so that it can send entries without waiting to be dialled. */
        const bool peer_dials = (back & (back - 1)) == 0 && peer < b->rank && peer != b->arbiter;
        if (!peer_dials && !dial_neighbour(b, peer, 0))
            wb_bootstrap_give_up(b, wb_fail_errno(errno, "cannot open a socket to rank %d", peer));
    }
}

void wb_neighbours_on_greeting(wb_bootstrap *b, wb_connection *c, const wb_frame *frame)
{
    c->answered = true;
    c->awaits_pong = false;
    /* Allow for the slower heartbeat: either end's keepalive probes may be the only ones. */
    const int64_t theirs_ms = (int64_t)frame->header.number;
    c->silence_limit_ms =
        wb_keepalive_silence_limit_ms(theirs_ms > b->heartbeat_ms ? theirs_ms : b->heartbeat_ms);
    if (c->role == WB_ROLE_NEIGHBOUR)
        return;
    c->role = WB_ROLE_NEIGHBOUR;
    c->peer = (int)frame->header.rank;
    greet(b, c);
    if (b->losses[c->peer])
        wb_connection_close(b, c);
}

void wb_neighbours_on_end(wb_bootstrap *b, const wb_connection *c)
{
    const bool hung_up = !c->error || c->error == ECONNRESET || c->error == EPIPE;
    if (c->answered) {
        wb_bootstrap_lose(b, c->peer, hung_up ? WB_LOSS_CLOSED : WB_LOSS_SILENT);
        return;
    }
    /* A living peer hangs up too, if this rank was stopped during the handshake. */
    const bool may_live = hung_up && c->redials < MOST_REDIALS && !b->losses[c->peer];
    if (b->leaving || !may_live || !dial_neighbour(b, c->peer, c->redials + 1))
        wb_bootstrap_lose(b, c->peer, WB_LOSS_UNREACHABLE);
}

static wb_connection *find_neighbour(const wb_bootstrap *b, int peer)
{
    wb_connection *c = NULL;
    while (wb_next_open(b, WB_ROLE_NEIGHBOUR, &c) && c->peer != peer) {
    }
    return c;
}

/* One ping at a time, so that pings never fill a stopped rank's window. */
static bool seems_stopped(wb_bootstrap *b, wb_connection *c, int grace_ms)
{
    if (c->awaits_pong)
        return b->awake_ms - c->pinged_at > grace_ms;
    if (b->awake_ms - c->pinged_at >= PING_MS) {
        c->awaits_pong = true;
        c->pinged_at = b->awake_ms;
        wb_connection_say(b, c, WB_FRAME_PING, 0);
    }
    return false;
}

/* Lost and stopped ranks pass no news on. So connect to the next rank that runs, which keeps the
 * running ranks joined, and to the stopped ones before it, so that somebody watches them. */
static void repair_ring(wb_bootstrap *b)
{
    int bypassed = 0;
    for (int next = (b->rank + 1) % b->nranks; next != b->rank; next = (next + 1) % b->nranks) {
        if (b->losses[next])
            continue;
        wb_connection *c = find_neighbour(b, next);
        if (!c)
            dial_neighbour(b, next, 0);
        if (!c || !seems_stopped(b, c, bypassed ? FURTHER_PING_MS : PING_MS) ||
            ++bypassed > MOST_BYPASSED)
            return;
    }
}

static void lose_silent_hosts(wb_bootstrap *b)
{
    for (wb_connection *c = NULL; wb_next_open(b, WB_ROLE_NEIGHBOUR, &c);) {
        if (wb_keepalive_has_heard(c))
            c->heard_at = b->awake_ms;
        else if (b->awake_ms - c->heard_at > c->silence_limit_ms)
            wb_bootstrap_lose(b, c->peer, c->answered ? WB_LOSS_SILENT : WB_LOSS_UNREACHABLE);
    }
}

void wb_neighbours_tick(wb_bootstrap *b)
{
    if (b->awake_ms >= b->listen_at) {
        b->listen_at = b->awake_ms + LISTEN_MS;
        lose_silent_hosts(b);
    }
    /* During set-up a missing neighbour may be about to dial this rank, and is no gap to repair. */
    const bool is_set_up = b->rounds_decided > 0;
    if ((is_set_up || b->culprit >= 0) && b->awake_ms >= b->repair_at)
        repair_ring(b);
}
