/* The copy engine: the proxy copies straight into mappings of its peers' buffers, and hands atomics
 * over to their proxies. One host only. */
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "engine/copy/handover.h"
#include "platform/topology.h"

/* So that one long copy does not keep the other queues waiting. */
enum { LONGEST_COPY_ON_CPU = 1 << 20 };

typedef struct copy_link {
    wb_copy_batch *batch;
    wb_tally moved;
    bool is_for_atomics; /* its peer is mapped, so the batch is not made for copies to it */
} copy_link;

typedef struct copier {
    wb_proxy proxy;
    wb_handover handover;
    copy_link *links; /* as proxy.queues */
    /* batches[0] serves the peers on this rank's GPU, or all peers of a CPU rank. Each peer on
     * another GPU has its own. */
    wb_copy_batch *batches;
    int batch_count, *batch_of_peer;
} copier;

static copy_link *link_of(const copier *self, const wb_proxy_queue *queue)
{
    return &self->links[queue - self->proxy.queues];
}

static uint32_t add_to_batch(const copier *self, wb_copy_batch *batch, const wb_proxy_queue *queue,
                             const wb_request *request)
{
    char *target = self->proxy.buffers[request->remote_buffer].memory->copies[queue->peer].mapped +
                   request->remote_offset;
    if (request->kind == WB_REQUEST_SET)
        return wb_copy_batch_set_unless_cut(
            batch, (wb_store){target, request->value, request->bytes}, queue->cut);
    char *to = request->kind == WB_REQUEST_WRITE ? target : request->local;
    const char *from = request->kind == WB_REQUEST_WRITE ? request->local : target;
    if (wb_platform_is_gpu(&self->proxy.job->platform))
        return (batch == self->batches ? wb_copy_batch_relay : wb_copy_batch_copy)(batch, to, from,
                                                                                   request->bytes);
    return wb_copy_batch_copy(batch, to, from,
                              request->bytes < LONGEST_COPY_ON_CPU ? request->bytes
                                                                   : LONGEST_COPY_ON_CPU);
}

static bool has_failed(const copy_link *link, wb_proxy_queue *queue)
{
    if (link->batch->stream.failed)
        queue->syndrome = WB_SYNDROME_REMOTE_OPERATION;
    return link->batch->stream.failed;
}

static uint32_t submit(wb_proxy *proxy, wb_proxy_queue *queue, const wb_request *request)
{
    copier *self = (copier *)proxy;
    copy_link *link = link_of(self, queue);
    if (has_failed(link, queue))
        return 0;
    /* Requests finish in order and only once they have landed, so a flush need read nothing. */
    if (wb_request_is_flush(request))
        return request->bytes;
    if (wb_handover_is_for(&self->handover, queue, request))
        return wb_handover_submit(&self->handover, queue, request);
    if (link->is_for_atomics) {
        queue->syndrome = WB_SYNDROME_BAD_WQE;
        return 0;
    }
    const uint32_t taken = add_to_batch(self, link->batch, queue, request);
    if (taken)
        wb_tally_joins_batch(&link->moved, link->batch);
    return taken;
}

static void progress(wb_proxy *proxy, wb_proxy_queue *queue)
{
    copier *self = (copier *)proxy;
    copy_link *link = link_of(self, queue);
    if (has_failed(link, queue))
        return;
    wb_tally_advance(&link->moved, link->batch, queue->submitted);
    wb_handover_progress(&self->handover, queue, link->moved.finished, self->batches);
}

static bool end_sweep(wb_proxy *proxy)
{
    copier *self = (copier *)proxy;
    wb_copy_batch *own = self->batches;
    const uint32_t number = own->number;
    bool moved = wb_handover_take(&self->handover, own);
    for (int i = 0; i < self->batch_count; i++)
        moved |= wb_copy_batch_advance(&self->batches[i]);
    /* In every other batch the peers' words go in first, or our own queues could fill every batch
     * and starve them. */
    if (own->number != number && own->number % 2)
        moved |= wb_handover_take(&self->handover, own);
    return wb_handover_answer(&self->handover, own) || moved;
}

static wb_status open_queues(wb_proxy *proxy, int first)
{
    copier *self = (copier *)proxy;
    for (int i = first; i < proxy->queue_count; i++) {
        self->links[i].batch = &self->batches[self->batch_of_peer[proxy->queues[i].peer]];
        self->links[i].is_for_atomics = wb_job_maps(proxy->job, proxy->queues[i].peer);
        wb_handover_open_link(&self->handover, i);
    }
    return WB_OK;
}

static const wb_transport transport = {submit, progress, end_sweep, open_queues};

static wb_status check_reach(const wb_cluster *cluster)
{
    int pair[2];
    if (!wb_find_queued_pair(cluster, WB_REACH_NONE, pair))
        return WB_OK;
    const wb_facts *a = &cluster->facts[pair[0]], *b = &cluster->facts[pair[1]];
    return wb_fail(WB_ERR_UNSUPPORTED, "ranks %d and %d %s", pair[0], pair[1],
                   a->machine != b->machine ? "are on different hosts"
                   : a->is_gpu != b->is_gpu ? "are a GPU rank and a CPU rank"
                   : wb_mutual_reach(cluster, pair[0], pair[1]) == WB_REACH_NONE
                       ? "have GPUs without peer access"
                       : "cannot see each other's GPUs");
}

static wb_status open_batch(copier *self, const wb_job *job, bool relays)
{
    wb_copy_batch *batch = &self->batches[self->batch_count];
    batch->aborted = &job->control->aborted;
    return wb_copy_batch_open(batch, &self->proxy.helper, self->batch_count++, relays);
}

static bool is_on_other_gpu(const wb_job *job, int peer)
{
    return wb_platform_is_gpu(&job->platform) && /* then all ranks are */
           memcmp(job->cluster.facts[peer].gpu.uuid, job->platform.gpu.uuid,
                  sizeof job->platform.gpu.uuid) != 0;
}

static wb_status open_locally(copier *self, const wb_job *job)
{
    self->proxy.numa_node = wb_gpu_numa_node(&job->platform.gpu);
    self->proxy.engine.link_flags = WBI_LINK_MASKED_ATOMICS;
    WB_TRY(wb_proxy_open(&self->proxy, job, &wb_copy_engine, &transport));
    int elsewhere = 0;
    for (int peer = 0; peer < job->nranks; peer++)
        elsewhere += wb_job_queues(job, peer) && is_on_other_gpu(job, peer);
    self->links = calloc((size_t)self->proxy.most_queues + 1, sizeof *self->links);
    self->batch_of_peer = calloc((size_t)job->nranks, sizeof *self->batch_of_peer);
    self->batches = calloc((size_t)elsewhere + 1, sizeof *self->batches);
    if (!self->links || !self->batches || !self->batch_of_peer)
        return wb_fail_nomem("the proxy's streams");
    WB_TRY(wb_proxy_open_helper(&self->proxy, elsewhere + 1));
    WB_TRY(open_batch(self, job,
                      wb_platform_is_gpu(&job->platform) && elsewhere < wb_job_queued_peers(job)));
    for (int peer = 0; peer < job->nranks; peer++)
        if (wb_job_queues(job, peer) && is_on_other_gpu(job, peer)) {
            self->batch_of_peer[peer] = self->batch_count;
            WB_TRY(open_batch(self, job, false));
        }
    return WB_OK;
}

static wb_status start(wb_job *job, bool cpu_doorbells, wb_engine **engine)
{
    (void)cpu_doorbells;
    WB_TRY(check_reach(&job->cluster));
    copier *self = calloc(1, sizeof *self);
    if (!self)
        return wb_job_agree(job, "copy engine", wb_fail_nomem("the proxy"), NULL, NULL, 0);
    *engine = &self->proxy.engine;
    WB_TRY(wb_job_agree(job, "copy engine", open_locally(self, job), NULL, NULL, 0));
    WB_TRY(wb_handover_open(&self->handover, &self->proxy, job));
    return wb_job_agree(job, "copy engine", wb_proxy_run(&self->proxy), NULL, NULL, 0);
}

static void detach(wb_engine *engine, int buffer_index)
{
    copier *self = (copier *)engine;
    wb_proxy_detach(engine, buffer_index);
    wb_poller_pause(&self->proxy.poller);
    for (int i = 0; i < self->batch_count; i++)
        wb_copy_batch_drain(&self->batches[i]);
    wb_poller_resume(&self->proxy.poller);
}

static void stop(wb_engine *engine)
{
    copier *self = (copier *)engine;
    wb_poller_stop(&self->proxy.poller);
    for (int i = 0; i < self->batch_count; i++)
        wb_copy_batch_close(&self->batches[i]);
    wb_handover_close(&self->handover);
    wb_proxy_close(&self->proxy);
    free(self->batches);
    free(self->batch_of_peer);
    free(self->links);
    free(self);
}

const wb_engine_ops wb_copy_engine = {.kind = WB_ENGINE_COPY,
                                      .maps_queued_peers = true,
                                      .start = start,
                                      .create_links = wb_proxy_create_links,
                                      .queue = wb_proxy_send_queue,
                                      .attach = wb_proxy_attach,
                                      .detach = detach,
                                      .stop = stop};
