/* Takes peers' queues through the states of job/links.h. All peers take each step before any
 * takes the next, so the time does not add up over them. A step that times out can be repeated. */
#include <stdlib.h>

#include <warpbell/impl/primitives.h>
#include <warpbell/trace.h>

#include "base/os.h"
#include "comm/comm.h"

typedef struct batch {
    wb_comm *comm;
    const int *peers;
    int count;
    int64_t deadline_ms;
    bool confirms; /* each pair does, because no collective call follows */
    wb_outcome outcome;
} batch;

static int time_left(const batch *self)
{
    const int64_t left_ms = self->deadline_ms - wb_now_ms();
    return left_ms > 0 ? (int)left_ms : 0;
}

/* A peer that keeps this rank waiting must not keep the others from hearing from it. */
static wb_status tell(const batch *self, int peer, uint32_t tag, const void *data, size_t bytes)
{
    enum { LEAST_MS = 1000 };
    const int left_ms = time_left(self);
    return wb_bootstrap_send(self->comm->job.bootstrap, peer, tag, data, bytes,
                             left_ms > LEAST_MS ? left_ms : LEAST_MS);
}

static wb_status create(batch *self)
{
    wb_engine *engine = self->comm->engine;
    wb_peer_links *links = self->comm->job.links;
    int *fresh = calloc((size_t)self->count + 1, sizeof *fresh), count = 0;
    if (!fresh)
        return wb_fail_nomem("the list of peers");
    for (int i = 0; i < self->count; i++)
        if (links[self->peers[i]].state == WB_LINKS_WANTED) {
            links[self->peers[i]].state = WB_LINKS_BROKEN;
            fresh[count++] = self->peers[i];
        }
    const wb_status status = count ? engine->ops->create_links(engine, fresh, count) : WB_OK;
    for (int i = 0; status == WB_OK && i < count; i++)
        links[fresh[i]].state = WB_LINKS_CREATED;
    free(fresh);
    return status;
}

static size_t numbers_bytes(const batch *self, int peer)
{
    return self->comm->engine->ops->link_number
               ? (size_t)wb_engine_channels(&self->comm->job, peer) * sizeof(uint32_t)
               : 0;
}

static wb_status offer(batch *self, int peer)
{
    const wb_engine *engine = self->comm->engine;
    uint32_t numbers[WB_MAX_CHANNELS];
    for (size_t channel = 0; channel < numbers_bytes(self, peer) / sizeof *numbers; channel++)
        numbers[channel] = engine->ops->link_number(engine, peer, (int)channel);
    return numbers_bytes(self, peer)
               ? tell(self, peer, WB_TAG_QUEUE_NUMBERS, numbers, numbers_bytes(self, peer))
               : WB_OK;
}

static wb_status join(batch *self, int peer)
{
    wb_engine *engine = self->comm->engine;
    wb_job *job = &self->comm->job;
    uint32_t numbers[WB_MAX_CHANNELS];
    wb_outcome joined = {0};
    if (numbers_bytes(self, peer)) {
        WB_TRY(wb_bootstrap_recv(job->bootstrap, peer, WB_TAG_QUEUE_NUMBERS, numbers,
                                 numbers_bytes(self, peer), time_left(self)));
        wb_outcome_set(&joined, engine->ops->connect_links(engine, peer, numbers));
    }
    if (self->confirms)
        wb_outcome_set(&joined, tell(self, peer, WB_TAG_JOINED, &joined, sizeof joined));
    if (joined.status != WB_OK)
        job->links[peer].state = WB_LINKS_BROKEN;
    return wb_outcome_get(&joined);
}

static wb_status finish(batch *self, int peer)
{
    wb_comm *comm = self->comm;
    wb_outcome theirs;
    if (!self->confirms)
        return WB_OK;
    WB_TRY(wb_bootstrap_recv(comm->job.bootstrap, peer, WB_TAG_JOINED, &theirs, sizeof theirs,
                             time_left(self)));
    wb_outcome_set(&theirs,
                   theirs.status ? WB_OK : wb_context_connect(&comm->context, comm->engine, peer));
    if (theirs.status != WB_OK)
        comm->job.links[peer].state = WB_LINKS_BROKEN;
    if (!comm->is_in_follower)
        comm->job.links[peer].asked_for = theirs.status == WB_OK;
    return wb_outcome_get(&theirs);
}

/* Some networks do not lead from a host back to itself. Programs without fetching atomics lose
 * nothing there, so they must start. */
static void do_without_atomics(int peer)
{
    wb_log(WB_LOG_INFO, "fetching atomics cannot reach rank %d: %s", peer, wb_last_error());
}

/* One peer's failure does not stop the others, or they would wait for this rank's messages. */
static void advance(batch *self, wb_link_state from, wb_status (*step)(batch *self, int peer))
{
    wb_peer_links *links = self->comm->job.links;
    for (const int *peer = self->peers; peer < self->peers + self->count; peer++) {
        if (links[*peer].state != from)
            continue;
        const wb_status status = step(self, *peer);
        if (status == WB_OK)
            links[*peer].state = from + 1;
        else if (links[*peer].mapped && links[*peer].state == WB_LINKS_BROKEN)
            do_without_atomics(*peer);
        else
            wb_outcome_set(&self->outcome, wb_fail(status, "cannot connect to rank %d: %s", *peer,
                                                   wb_last_error()));
    }
}

static wb_status connect_all(batch *self)
{
    advance(self, WB_LINKS_CREATED, offer);
    advance(self, WB_LINKS_OFFERED, join);
    advance(self, WB_LINKS_JOINED, finish);
    return wb_outcome_get(&self->outcome);
}

static wb_status connect_loopback(const wb_comm *comm)
{
    wb_engine *engine = comm->engine;
    const int rank = comm->job.rank;
    wb_status status = WB_OK;
    if (engine->ops->link_number) {
        const uint32_t number = engine->ops->link_number(engine, rank, 0);
        status = engine->ops->connect_links(engine, rank, &number);
    }
    comm->job.links[rank].state = status ? WB_LINKS_BROKEN : WB_LINKS_CONNECTED;
    if (status == WB_OK || engine->link_flags & WBI_LINK_FLUSH_ARRIVALS)
        return status;
    do_without_atomics(rank);
    return WB_OK;
}

/* Ranks agree before they send numbers, so none waits for those of a rank that has no queues. */
wb_status wb_links_connect_wanted(wb_comm *comm)
{
    wb_job *job = &comm->job;
    int *peers = calloc((size_t)job->nranks, sizeof *peers);
    batch self = {.comm = comm, .peers = peers};
    for (int peer = 0; peers && peer < job->nranks; peer++)
        if (job->links[peer].state == WB_LINKS_WANTED)
            peers[self.count++] = peer;
    wb_status status = peers ? create(&self) : wb_fail_nomem("the list of peers");
    status = wb_job_agree(job, "wb_comm_create", status ? status : connect_loopback(comm), NULL,
                          NULL, 0);
    self.deadline_ms = wb_now_ms() + wb_job_step_timeout_ms(job);
    if (status == WB_OK)
        status = connect_all(&self);
    free(peers);
    return status;
}

static wb_status check_peers(const wb_comm *comm, const int *peers, int count)
{
    if (count < 0 || (count && !peers))
        return wb_fail(WB_ERR_ARG, "needs a list of ranks");
    for (int i = 0; i < count; i++) {
        if (peers[i] < 0 || peers[i] >= comm->job.nranks)
            return wb_fail(WB_ERR_ARG, "%d is not a rank from 0 to %d", peers[i],
                           comm->job.nranks - 1);
        const wb_link_state state = comm->job.links[peers[i]].state;
        if (state == WB_LINKS_NONE && !wb_bootstrap_is_outside(comm->job.bootstrap))
            return wb_fail(WB_ERR_PEER, "rank %d is not in the job", peers[i]);
        if (state == WB_LINKS_BROKEN && !comm->job.links[peers[i]].mapped)
            return wb_fail(WB_ERR_PEER,
                           "connecting to rank %d has failed before; only a regroup starts afresh",
                           peers[i]);
    }
    return WB_OK;
}

static wb_status connect_listed(wb_comm *comm, const int *peers, int count, int timeout_ms)
{
    for (int i = 0; i < count; i++)
        if (comm->job.links[peers[i]].state == WB_LINKS_UNWANTED)
            comm->job.links[peers[i]].state = WB_LINKS_WANTED;
    batch self = {comm, peers, count, wb_now_ms() + timeout_ms, .confirms = true};
    wb_outcome_set(&self.outcome, create(&self));
    const wb_status status = connect_all(&self);
    if (wb_load32(&comm->context.control->aborted))
        wb_context_abort(&comm->context);
    wb_loss_watch_tell_again(comm);
    return status;
}

/* A call that timed out may have connected one end alone, so both must have asked. */
static int list_asked_for(const wb_job *job, const uint8_t *bits, size_t bytes, int *peers)
{
    int count = 0;
    for (int peer = 0; peer < job->nranks; peer++)
        if (job->links[peer].asked_for && wb_job_has(job, peer) &&
            bits[(size_t)peer * bytes + (size_t)job->rank / 8] >> job->rank % 8 & 1)
            peers[count++] = peer;
    return count;
}

wb_status wb_links_connect_again(wb_comm *comm, const char *what)
{
    wb_job *job = &comm->job;
    if (!comm->engine || job->settings.connect == WB_CONNECT_ALL)
        return WB_OK;
    const size_t nranks = (size_t)job->nranks, bytes = (nranks + 7) / 8;
    int *peers = calloc(nranks * sizeof *peers + (nranks + 1) * bytes, 1);
    uint8_t *mine = peers ? (uint8_t *)(peers + nranks) : NULL, *all = mine ? mine + bytes : NULL;
    for (size_t peer = 0; mine && peer < nranks; peer++)
        mine[peer / 8] |= (uint8_t)(job->links[peer].asked_for << peer % 8);
    wb_status status = wb_job_agree(job, what, peers ? WB_OK : wb_fail_nomem("the list of peers"),
                                    mine, all, bytes);
    if (status == WB_OK && all) {
        status = connect_listed(comm, peers, list_asked_for(job, all, bytes, peers),
                                wb_job_step_timeout_ms(job));
        status = wb_job_agree(job, what, status, NULL, NULL, 0);
    }
    free(peers);
    return status;
}

wb_status wb_comm_connect(wb_comm *comm, const int *peers, int count)
{
    WB_TRACE_CALL();
    WB_REQUIRE(comm);
    wb_status status = check_peers(comm, peers, count);
    /* A newcomer's admission connects them. */
    const bool is_outside = wb_bootstrap_is_outside(comm->job.bootstrap);
    for (int i = 0; status == WB_OK && is_outside && i < count; i++)
        comm->job.links[peers[i]].asked_for = true;
    if (status == WB_OK && comm->engine) {
        wb_comm_enter(comm);
        status = connect_listed(comm, peers, count, comm->job.timeout_ms);
        wb_comm_leave(comm);
    }
    const char *hint = status == WB_ERR_TIMEOUT ? "; each peer must name this rank too" : "";
    return status ? wb_fail(status, "wb_comm_connect: %s%s", wb_last_error(), hint) : WB_OK;
}

bool wb_comm_connected(const wb_comm *comm, int peer)
{
    const wb_route route = wb_comm_route(comm, peer);
    return route == WB_ROUTE_MAPPED ||
           (route == WB_ROUTE_QUEUED && wb_job_is_connected(&comm->job, peer));
}
