/* The meeting: each rank tells rank 0 where it listens, and gets the directory or a refusal. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bootstrap/internal.h"

enum {
    STRAGGLER_MS = 500
}; /* a doomed meeting stays open this long, so that more ranks hear why */

/* Gives the ranks on rank 0's host an address at which this rank reaches them. */
static void place_root_host(wb_bootstrap *b)
{
    const bool is_there = wb_address_is_wildcard(&b->directory->contacts[b->rank].address);
    const wb_address host = is_there || b->directory->all_reach_root_host || b->rank == 0
                                ? b->directory->root_host
                                : b->dialled_rendezvous;
    for (int rank = 0; rank < b->nranks; rank++) {
        wb_address *address = &b->directory->contacts[rank].address;
        if (wb_address_is_wildcard(address))
            *address = wb_address_moved(*address, &host);
    }
    if (b->rank != 0 && !is_there && !b->rendezvous.on_all_addresses) /* it may be forwarded */
        b->directory->contacts[0].address =
            wb_address_moved(b->directory->contacts[0].address, &b->dialled_rendezvous);
}

void wb_meeting_on_welcome(wb_bootstrap *b, wb_frame *frame)
{
    if (frame->header.bytes != sizeof(wb_directory) + (size_t)b->nranks * sizeof(wb_contact))
        return;
    b->welcome = wb_frame_keep(frame);
    b->directory = (wb_directory *)frame->payload;
    b->secret = wb_secret_mac(&b->rendezvous.secret, sizeof b->rendezvous.secret,
                              &b->directory->salt, sizeof b->directory->salt);
    place_root_host(b);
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

/* The best of an id's addresses that every rank has reached, or -1. Ranks that reach rank 0 on one
 * network can be expected to reach each other on it. */
static int common_network(const wb_bootstrap *b)
{
    for (int network = 0; b->rendezvous.from_id && network < b->rendezvous.addresses.count;
         network++) {
        int rank = 1;
        while (rank < b->nranks && b->arrivals[rank].on_network[network].any.sa_family != AF_UNSPEC)
            rank++;
        if (rank == b->nranks)
            return network;
    }
    return -1;
}

static void fill_directory(const wb_bootstrap *b, wb_directory *directory)
{
    const int network = common_network(b);
    directory->all_reach_root_host = network >= 0;
    directory->root_host = network >= 0 ? b->rendezvous.addresses.each[network] : b->root_host;
    for (int rank = 0; rank < b->nranks; rank++) {
        wb_contact *contact = &directory->contacts[rank];
        *contact = b->arrivals[rank].contact;
        if (rank > 0 && network >= 0)
            contact->address =
                wb_address_moved(contact->address, &b->arrivals[rank].on_network[network]);
    }
}

static void welcome_all(wb_bootstrap *b)
{
    const size_t bytes = (size_t)b->nranks * sizeof(wb_contact);
    wb_frame *frame = wb_frame_new(b, WB_FRAME_WELCOME, 0, NULL, sizeof(wb_directory) + bytes);
    if (!frame)
        return;
    wb_directory *directory = (wb_directory *)frame->payload;
    fill_directory(b, directory);
    wb_outcome_set(&b->refusal, wb_random(&directory->salt, sizeof directory->salt));
    if (b->refusal.status == WB_OK) {
        /* Rank 0 edits a copy, since the frame may wait in a connection's queue. */
        wb_frame *own = wb_frame_new(b, WB_FRAME_WELCOME, 0, directory, frame->header.bytes);
        end_meeting(b, frame);
        if (own)
            wb_meeting_on_welcome(b, own);
        wb_frame_drop(own);
    }
    wb_frame_drop(frame);
}

static bool is_absent(const wb_bootstrap *b, int rank)
{
    return b->arrivals[rank].contact.address.any.sa_family == AF_UNSPEC;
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
    b->arrivals[c->peer] = join;
    if (!b->rendezvous.unix_name &&
        (b->root_host.any.sa_family == AF_UNSPEC || !wb_address_is_wildcard(&join.contact.address)))
        wb_outcome_set(&b->refusal, wb_address_of_socket(c->fd, &b->root_host));
    if (b->refusal.status == WB_OK && ++b->arrived == b->nranks)
        welcome_all(b);
}

void wb_meeting_on_hangup(wb_bootstrap *b, int rank)
{
    if (b->arrivals)
        wb_outcome_set(&b->refusal,
                       wb_fail(WB_ERR_PEER, "rank %d closed its connection during set-up", rank));
}

/* Adds to wb_last_error() why the address itself may have kept ranks away. */
static void suspect_the_address(const wb_rendezvous *rendezvous)
{
    if (!rendezvous->source)
        return;
    if (!wb_rendezvous_names_this_host(rendezvous))
        wb_extend_error("; %s is not an address of rank 0's host, so unless it is forwarded there, "
                        "set WB_ADDRESS to rank 0's host:port on every rank",
                        rendezvous->source);
    else if (!rendezvous->on_all_addresses && wb_address_is_loopback(rendezvous->addresses.each))
        wb_extend_error("; no other host can reach the address in %s", rendezvous->source);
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
    wb_set_error("timed out at %s waiting for %s, which never arrived%s", b->rendezvous.name,
                 absent,
                 b->has_denied ? "; a caller had another secret, so " WB_SECRET_ADVICE : "");
    suspect_the_address(&b->rendezvous);
    wb_outcome_set(&b->refusal, WB_ERR_TIMEOUT);
    wb_frame *frame = wb_frame_new(b, WB_FRAME_REFUSAL, b->refusal.status, b->refusal.sentence,
                                   strlen(b->refusal.sentence));
    end_meeting(b, frame);
    wb_frame_drop(frame);
    wb_bootstrap_give_up(b, wb_outcome_get(&b->refusal));
}

wb_status wb_meeting_open(wb_bootstrap *b, const wb_settings *settings, int64_t deadline_ms)
{
    b->arrivals = calloc((size_t)b->nranks, sizeof *b->arrivals);
    if (!b->arrivals)
        return wb_fail_nomem("the ranks' addresses");
    if (b->rendezvous.source && !wb_rendezvous_names_this_host(&b->rendezvous)) {
        wb_set_error("rank 0 waits for ranks that dial %s", b->rendezvous.name);
        suspect_the_address(&b->rendezvous);
        wb_warn_once("%s", wb_last_error());
    }
    wb_address bound = b->rendezvous.addresses.each[0];
    wb_status status = b->rendezvous.unix_name
                           ? WB_OK
                           : wb_address_of_socket(b->listeners[WB_LISTENER_RENDEZVOUS], &bound);
    if (status == WB_OK)
        status = wb_listeners_open(b, settings, bound);
    if (status != WB_OK)
        wb_outcome_set(&b->refusal, wb_fail(status, "rank 0: %s", wb_last_error()));
    b->arrivals[0] = b->self;
    b->arrived = 1;
    b->admit_until = deadline_ms;
    wb_serve_listener(b, WB_LISTENER_RENDEZVOUS);
    return WB_OK;
}

static wb_status admit(wb_bootstrap *b, const wb_settings *settings, int64_t deadline_ms)
{
    WB_TRY(wb_meeting_open(b, settings, deadline_ms));
    while (!b->directory && b->failure.status == WB_OK)
        wb_bootstrap_await_change(b, INT64_MAX); /* wb_meeting_tick ends it */
    return wb_outcome_get(&b->failure);
}

wb_status wb_bootstrap_meet(wb_bootstrap *b, const wb_settings *settings, int64_t deadline_ms)
{
    if (b->rank != 0)
        return wb_meeting_join(b, settings, deadline_ms);
    if (b->listeners[WB_LISTENER_RENDEZVOUS] >= 0)
        return admit(b, settings, deadline_ms);

    /* This rank 0 could not open the rendezvous, and wb_last_error() says why. Another rank 0 may
     * hold it, so try to join that one: its ranks then hear that two claim to be rank 0. */
    const wb_outcome taken = wb_outcome_of(b->rendezvous.from_id ? WB_ERR_ARG : WB_ERR_SYSTEM);
    wb_meeting_claim_rank_0(b, settings, wb_now_ms() + STRAGGLER_MS);
    return wb_outcome_get(b->refusal.status != WB_OK ? &b->refusal : &taken);
}
