/* The meeting: each rank tells rank 0 where it listens, and gets the directory or a refusal. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bootstrap/internal.h"

enum {
    STRAGGLER_MS = 500, /* a doomed meeting stays open this long, so that more ranks hear why */
    ANSWER_GRACE_MS = 1000,
    DENIAL_MS = 2000, /* for another job to finish its meeting and give up the port */
    LONGEST_RETRY_MS = 64,
    TIMEOUT_SHARES = 8 /* a port that may be another program's gets timeout / this to answer */
};

/* How this rank's attempts to join have failed so far. */
typedef struct join_history {
    bool hung_up_on;
    bool denied; /* in this pass over the rendezvous's addresses */
} join_history;

/* Listens on the chosen interface, or else on the local address of `rendezvous_fd`. */
static wb_status open_listeners(wb_bootstrap *b, const char *ifname, int rendezvous_fd)
{
    wb_address *address = &b->self.contact.address;
    socklen_t bytes = sizeof *address;
    for (wb_listener listener = WB_LISTENER_MESSAGES; listener < WB_LISTENERS; listener++)
        wb_listener_close(b, listener);
    if (*ifname)
        WB_TRY(wb_address_of_interface(ifname, address));
    if (b->rendezvous.unix_name)
        *address = b->rendezvous.addresses[0];
    else if ((!*ifname || b->rank == 0) && getsockname(rendezvous_fd, &address->any, &bytes))
        return wb_fail_errno(errno, "cannot read a socket's address");
    *wb_address_port(address) = 0;
    wb_address for_neighbours = *address;
    WB_TRY(wb_socket_listen(&for_neighbours, &b->listeners[WB_LISTENER_NEIGHBOURS]));
    b->self.contact.neighbour_port = *wb_address_port(&for_neighbours);
    WB_TRY(wb_socket_listen(address, &b->listeners[WB_LISTENER_MESSAGES]));
    WB_TRY(wb_random(&b->self.contact.unix_name, sizeof b->self.contact.unix_name));
    return wb_socket_listen_unix(b->self.contact.unix_name, &b->listeners[WB_LISTENER_UNIX]);
}

void wb_meeting_on_welcome(wb_bootstrap *b, wb_frame *frame)
{
    if (frame->header.bytes != sizeof(wb_directory) + (size_t)b->nranks * sizeof(wb_contact))
        return;
    b->welcome = wb_frame_keep(frame);
    b->directory = (wb_directory *)frame->payload;
    b->secret = wb_secret_mac(&b->rendezvous.secret, sizeof b->rendezvous.secret,
                              &b->directory->salt, sizeof b->directory->salt);
    if (b->rank != 0) { /* rank 0 may have bound a wildcard */
        wb_address *root = &b->directory->contacts[0].address;
        const in_port_t port = *wb_address_port(root);
        *root = b->dialled_rendezvous;
        *wb_address_port(root) = port;
    }
    wb_neighbours_dial(b);
    for (wb_listener listener = WB_LISTENER_MESSAGES; listener < WB_LISTENERS; listener++)
        wb_serve_listener(b, listener);
}

static void admit_at_most(wb_bootstrap *b, int milliseconds)
{
    const int64_t until = wb_now_ms() + milliseconds;
    if (until < b->admit_until)
        b->admit_until = until;
}

/* Answers every rank. The rendezvous closes first, so that a rank that goes on to create its next
 * communicator cannot reach this one's. */
static void end_meeting(wb_bootstrap *b, wb_frame *answer)
{
    wb_listener_close(b, WB_LISTENER_RENDEZVOUS);
    for (wb_connection *c = NULL; wb_next_open(b, WB_ROLE_INBOUND, &c);)
        wb_connection_send(b, c, answer);
    free(b->arrivals);
    b->arrivals = NULL;
}

static void welcome_all(wb_bootstrap *b)
{
    const size_t bytes = (size_t)b->nranks * sizeof(wb_contact);
    wb_frame *frame = wb_frame_new(b, WB_FRAME_WELCOME, 0, NULL, sizeof(wb_directory) + bytes);
    if (!frame)
        return;
    wb_directory *directory = (wb_directory *)frame->payload;
    memcpy(directory->contacts, b->arrivals, bytes);
    wb_outcome_set(&b->refusal, wb_random(&directory->salt, sizeof directory->salt));
    if (b->refusal.status == WB_OK) {
        end_meeting(b, frame);
        wb_meeting_on_welcome(b, frame);
    }
    wb_frame_drop(frame);
}

static bool is_absent(const wb_bootstrap *b, int rank)
{
    return b->arrivals[rank].address.any.sa_family == AF_UNSPEC;
}

static wb_status check_join(const wb_bootstrap *b, uint32_t rank, const wb_join *join)
{
    const wb_join *self = &b->self;
    if (memcmp(join->version, self->version, sizeof self->version) != 0 ||
        join->layout != self->layout)
        return wb_fail(WB_ERR_MISMATCH,
                       "rank %u has Warpbell %u.%u.%u with layout version %u, but rank 0 has "
                       "%u.%u.%u with layout version %u",
                       rank, join->version[0], join->version[1], join->version[2], join->layout,
                       self->version[0], self->version[1], self->version[2], self->layout);
    if (join->nranks != b->nranks || rank >= (uint32_t)b->nranks)
        return wb_fail(WB_ERR_MISMATCH, "rank %u has nranks %d, but rank 0 has nranks %d", rank,
                       join->nranks, b->nranks);
    if (rank == 0 || !is_absent(b, (int)rank))
        return wb_fail(WB_ERR_MISMATCH, "two ranks claim to be rank %u", rank);
    if (join->status != WB_OK)
        return wb_fail((wb_status)join->status, "rank %u: %.*s", rank, (int)sizeof join->error,
                       join->error);
    if (join->contact.address.any.sa_family == AF_UNSPEC) /* it would still count as absent */
        return wb_fail(WB_ERR_MISMATCH, "rank %u did not say where it listens", rank);
    return WB_OK;
}

void wb_meeting_on_join(wb_bootstrap *b, wb_connection *c, const wb_frame *frame)
{
    if (c->role == WB_ROLE_INBOUND) { /* a second join: that rank's deadline has passed */
        admit_at_most(b, 0);
        return;
    }
    if (!b->arrivals) {
        wb_connection_reset(b, c);
        return;
    }
    wb_join join = {0};
    memcpy(&join, frame->payload,
           frame->header.bytes < sizeof join ? frame->header.bytes : sizeof join);
    c->role = WB_ROLE_INBOUND;
    c->peer = (int)frame->header.rank;
    wb_connection_say(b, c, WB_FRAME_ADMITTED, 0);
    wb_outcome_set(&b->refusal, check_join(b, frame->header.rank, &join));
    if (b->refusal.status != WB_OK)
        return;
    b->arrivals[c->peer] = join.contact;
    if (++b->arrived == b->nranks)
        welcome_all(b);
}

void wb_meeting_on_hangup(wb_bootstrap *b, int rank)
{
    if (b->arrivals)
        wb_outcome_set(&b->refusal,
                       wb_fail(WB_ERR_PEER, "rank %d closed its connection during set-up", rank));
}

void wb_meeting_tick(wb_bootstrap *b)
{
    if (!b->arrivals)
        return;
    if (b->refusal.status != WB_OK)
        admit_at_most(b, STRAGGLER_MS);
    if (wb_now_ms() < b->admit_until)
        return;
    char absent[WB_ERROR_BYTES / 2];
    wb_bootstrap_format_ranks(b, is_absent, absent, sizeof absent);
    wb_outcome_set(
        &b->refusal,
        wb_fail(WB_ERR_TIMEOUT, "timed out at %s waiting for %s, which never arrived%s",
                b->rendezvous.name, absent,
                b->has_denied ? "; a caller had another secret, so " WB_SECRET_ADVICE : ""));
    wb_frame *frame = wb_frame_new(b, WB_FRAME_REFUSAL, b->refusal.status, b->refusal.sentence,
                                   strlen(b->refusal.sentence));
    end_meeting(b, frame);
    wb_frame_drop(frame);
    wb_bootstrap_give_up(b, wb_outcome_get(&b->refusal));
}

static wb_status admit(wb_bootstrap *b, const char *ifname, int64_t deadline_ms)
{
    b->arrivals = calloc((size_t)b->nranks, sizeof *b->arrivals);
    if (!b->arrivals)
        return wb_fail_nomem("the ranks' addresses");
    const wb_status status = open_listeners(b, ifname, b->listeners[WB_LISTENER_RENDEZVOUS]);
    if (status != WB_OK)
        wb_outcome_set(&b->refusal, wb_fail(status, "rank 0: %s", wb_last_error()));
    b->arrivals[0] = b->self.contact;
    b->arrived = 1;
    b->admit_until = deadline_ms;
    wb_serve_listener(b, WB_LISTENER_RENDEZVOUS);
    while (!b->directory && b->failure.status == WB_OK)
        wb_bootstrap_await_change(b, INT64_MAX); /* wb_meeting_tick ends it */
    return wb_outcome_get(&b->failure);
}

static void send_join(wb_bootstrap *b, wb_connection *c, const char *ifname)
{
    b->self.status = open_listeners(b, ifname, c->fd);
    if (b->self.status != WB_OK)
        snprintf(b->self.error, sizeof b->self.error, "%s", wb_last_error());
    wb_frame *frame = wb_frame_new(b, WB_FRAME_JOIN, 0, &b->self, sizeof b->self);
    wb_connection_send(b, c, frame);
    wb_frame_drop(frame);
}

/* The result of one attempt to join. WB_ERR_TIMEOUT without a refusal means that it is worth trying
 * again. */
static wb_status explain_join(wb_bootstrap *b, const wb_connection *c, join_history *history)
{
    const char *rendezvous = b->rendezvous.name;
    if (b->directory || b->failure.status != WB_OK)
        return wb_outcome_get(&b->failure);
    if (c->reply) {
        wb_outcome_set(&b->refusal,
                       wb_fail((wb_status)c->reply->header.number, "%s", c->reply->payload));
        return b->refusal.status;
    }
    if (c->answered && c->fd < 0)
        return wb_fail(WB_ERR_PEER, "rank 0 closed its connection during set-up");
    if (c->answered)
        return wb_fail(WB_ERR_TIMEOUT, "rank 0 at %s fell silent during set-up", rendezvous);
    if (c->error == ECONNREFUSED && b->rendezvous.from_id)
        return wb_fail(WB_ERR_PEER,
                       "rank 0 no longer listens at %s: the id is used up, or rank 0 gave up or "
                       "died",
                       rendezvous);
    history->denied |= c->denied;
    history->hung_up_on |= c->fd < 0 && (!c->error || c->error == ECONNRESET || c->error == EPIPE);
    if (history->denied)
        return wb_fail(WB_ERR_TIMEOUT,
                       "rank 0 at %s has another secret, or is another job's: " WB_SECRET_ADVICE,
                       rendezvous);
    if (history->hung_up_on)
        return wb_fail(WB_ERR_TIMEOUT,
                       "timed out: rank 0 at %s hung up on this rank; check that WB_TOKEN is the "
                       "same on every rank and that the port is not another job's",
                       rendezvous);
    if (c->fd >= 0)
        return wb_fail(WB_ERR_TIMEOUT,
                       "timed out: rank 0 at %s never answered; it has not arrived, cannot be "
                       "reached, or another program has the port",
                       rendezvous);
    wb_set_errno_error(c->error, "timed out waiting for rank 0 to listen at %s", rendezvous);
    return WB_ERR_TIMEOUT;
}

/* Whether the port has stayed silent for its share of the timeout. If another program has it, rank
 * 0 is at a spare port, and there must be time left to try those. */
static bool seems_another_program(wb_bootstrap *b, const wb_connection *c, int64_t deadline_ms)
{
    const int share_ms = b->timeout_ms / TIMEOUT_SHARES;
    const int64_t until = wb_now_ms() + (share_ms > ANSWER_GRACE_MS ? share_ms : ANSWER_GRACE_MS);
    if (!b->rendezvous.spare_count || until >= deadline_ms)
        return false;
    while (c->fd >= 0 && !c->answered && wb_bootstrap_await_change(b, until)) {
    }
    return c->fd >= 0 && !c->answered;
}

static wb_status join_once(wb_bootstrap *b, const char *ifname, int64_t deadline_ms,
                           join_history *history)
{
    wb_connection *c = wb_connection_dial(b, WB_ROLE_OUTBOUND, WB_LISTENER_RENDEZVOUS, -1);
    if (!c) {
        const bool other_family = errno == EAFNOSUPPORT;
        const wb_status status = wb_fail_errno(errno, "cannot open a socket to rank 0");
        return other_family ? WB_ERR_TIMEOUT : status;
    }
    c->held = true;
    if (c->fd >= 0)
        send_join(b, c, ifname);
    if (!seems_another_program(b, c, deadline_ms)) {
        wb_connection_await_close(b, c, deadline_ms);
        wb_connection_say(b, c, WB_FRAME_JOIN, 0); /* asks rank 0 for the names of the absent */
        wb_connection_await_close(b, c, deadline_ms + ANSWER_GRACE_MS);
    }
    const wb_status status = explain_join(b, c, history);
    wb_connection_reset(b, c);
    c->held = false;
    return status;
}

static wb_status join(wb_bootstrap *b, const char *ifname, int64_t deadline_ms)
{
    join_history history = {0};
    int64_t undenied_at = wb_now_ms();
    for (int pause_ms = 1;; pause_ms += pause_ms < LONGEST_RETRY_MS ? pause_ms : 0) {
        history.denied = false;
        for (int i = 0; wb_rendezvous_candidate(&b->rendezvous, i, &b->dialled_rendezvous); i++) {
            const wb_status status = join_once(b, ifname, deadline_ms, &history);
            if (status != WB_ERR_TIMEOUT || b->refusal.status != WB_OK ||
                wb_now_ms() >= deadline_ms + ANSWER_GRACE_MS)
                return status;
        }
        if (wb_now_ms() >= deadline_ms)
            return WB_ERR_TIMEOUT;
        if (!history.denied)
            undenied_at = wb_now_ms();
        else if (wb_now_ms() - undenied_at >= DENIAL_MS)
            return WB_ERR_MISMATCH;
        wb_bootstrap_pause(b, pause_ms);
    }
}

wb_status wb_bootstrap_meet(wb_bootstrap *b, const char *ifname, int64_t deadline_ms)
{
    if (b->rank != 0)
        return join(b, ifname, deadline_ms);
    if (b->listeners[WB_LISTENER_RENDEZVOUS] >= 0)
        return admit(b, ifname, deadline_ms);

    /* This rank 0 could not open the rendezvous, and wb_last_error() says why. Another rank 0 may
     * hold it, so try to join that one: its ranks then hear that two claim to be rank 0. */
    const wb_outcome taken = wb_outcome_of(b->rendezvous.from_id ? WB_ERR_ARG : WB_ERR_SYSTEM);
    b->dialled_rendezvous = b->rendezvous.addresses[0];
    (void)join_once(b, ifname, wb_now_ms() + STRAGGLER_MS, &(join_history){0});
    return wb_outcome_get(b->refusal.status != WB_OK ? &b->refusal : &taken);
}

wb_status wb_bootstrap_address(const wb_bootstrap *b, const char *ifname, wb_address *address)
{
    *address = b->self.contact.address;
    const bool wildcard = address->any.sa_family == AF_INET
                              ? address->v4.sin_addr.s_addr == INADDR_ANY
                              : IN6_IS_ADDR_UNSPECIFIED(&address->v6.sin6_addr);
    return wildcard || *ifname ? wb_address_of_interface(ifname, address) : WB_OK;
}
