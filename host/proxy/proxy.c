#include "proxy/proxy.h"

#include <endian.h>
#include <stdlib.h>
#include <string.h>

#include <warpbell/wqe.h>

#include "error.h"
#include "numa_node.h"

enum {
    RECORD_BYTES = 64, /* a cache line of its own */
    BATCH = 256        /* from one queue before the next has its turn */
};

static void report(wb_proxy_queue *queue)
{
    char *cqe = queue->memory.cqe;
    uint32_t index = queue->finished - 1, opcode = 0;
    if (queue->syndrome) {
        index = queue->finished;
        opcode = WB_CQE_REQUESTER_ERROR;
        wb_store32(cqe + WB_CQE_SYNDROME_WORD, htobe32(queue->syndrome));
    }
    wb_store32(cqe + WB_CQE_COUNTER_WORD, htobe32(index << 16 | opcode << 4));
    queue->reported = queue->finished;
}

static void take(wb_proxy *proxy, wb_proxy_queue *queue, uint32_t offered)
{
    const wb_ring *ring = &queue->memory.ring;
    if (offered + (queue->taken - queue->reported) > ring->depth)
        queue->syndrome = WB_SYNDROME_BAD_WQE;
    for (uint32_t left = offered < BATCH ? offered : BATCH; left && !queue->syndrome; left--) {
        wb_request request;
        const char *wqe = ring->blocks + (queue->taken & (ring->depth - 1)) * WB_WQE_BYTES;
        queue->syndrome =
            wb_request_decode(wqe, queue->taken, proxy->buffers, queue->peer, &request);
        if (queue->syndrome || !proxy->transport->submit(proxy, queue, &request))
            return;
        queue->taken++;
    }
}

static bool serve(wb_proxy *proxy, wb_proxy_queue *queue)
{
    const uint32_t offered =
        (be32toh(wb_load32(queue->memory.bell.record)) - queue->taken) & 0xffff;
    if (queue->syndrome || (!offered && queue->finished == queue->taken))
        return false;
    take(proxy, queue, offered);
    if (queue->finished != queue->taken)
        proxy->transport->progress(proxy, queue);
    if (queue->syndrome || queue->finished != queue->reported)
        report(queue);
    return true;
}

static bool sweep(void *arg)
{
    wb_proxy *proxy = arg;
    bool busy = false;
    for (int i = 0; i < proxy->queue_count; i++)
        busy |= serve(proxy, &proxy->queues[i]);
    return busy;
}

wb_status wb_proxy_open(wb_proxy *proxy, const wb_job *job, const wb_engine_ops *ops,
                        const wb_transport *transport)
{
    const uint32_t depth = (uint32_t)job->settings.queue_depth;
    const size_t count = (size_t)wb_job_queued_peers(job) * (size_t)job->settings.channels;
    const size_t stride = RECORD_BYTES + WB_CQE_BYTES + depth * WB_WQE_BYTES;
    proxy->engine =
        (wb_engine){.ops = ops, .link_flags = WB_LINK_HOST_RUNG, .summary = "a proxy thread"};
    proxy->job = job;
    proxy->transport = transport;
    proxy->queues = calloc(count + 1, sizeof *proxy->queues);
    proxy->first_queue = calloc((size_t)job->nranks, sizeof *proxy->first_queue);
    if (!proxy->queues || !proxy->first_queue)
        return wb_fail_nomem("the proxy's queues");
    WB_TRY(wb_numa_allocate_pinned(&job->platform, proxy->numa_node, count * stride + 1,
                                   &proxy->pinned));

    for (int peer = 0; peer < job->nranks; peer++) {
        proxy->first_queue[peer] = proxy->queue_count;
        for (int channel = 0; wb_job_queues(job, peer) && channel < job->settings.channels;
             channel++) {
            char *record = (char *)proxy->pinned + (size_t)proxy->queue_count * stride;
            char *cqe = memset(record + RECORD_BYTES, 0xff, WB_CQE_BYTES);
            proxy->queues[proxy->queue_count++] = (wb_proxy_queue){
                .memory = {{cqe + WB_CQE_BYTES, 0, depth}, {(uint32_t *)record, NULL}, cqe},
                .peer = peer};
        }
    }
    return WB_OK;
}

wb_status wb_proxy_run(wb_proxy *proxy)
{
    proxy->poller = (wb_poller){.platform = &proxy->job->platform,
                                .numa_node = proxy->numa_node,
                                .sweep = sweep,
                                .arg = proxy};
    return wb_poller_start(&proxy->poller, "wb-proxy");
}

void wb_proxy_close(wb_proxy *proxy)
{
    if (proxy->pinned)
        proxy->job->platform.ops->free_pinned(proxy->pinned);
    free(proxy->first_queue);
    free(proxy->queues);
}

wb_send_queue wb_proxy_send_queue(const wb_engine *engine, int peer, int channel)
{
    const wb_proxy *proxy = (const wb_proxy *)engine;
    return proxy->queues[proxy->first_queue[peer] + channel].memory;
}

wb_status wb_proxy_attach(wb_engine *engine, int slot, const wb_symmetric *memory, wb_keys *keys)
{
    wb_proxy *proxy = (wb_proxy *)engine;
    wb_proxy_buffer *buffer = &proxy->buffers[slot];
    wb_poller_pause(&proxy->poller);
    *buffer = (wb_proxy_buffer){memory, (buffer->key | (uint32_t)slot) + WB_MAX_BUFFERS};
    wb_poller_resume(&proxy->poller);
    *keys = (wb_keys){buffer->key, buffer->key}; /* every rank counts alike */
    return WB_OK;
}

void wb_proxy_detach(wb_engine *engine, int slot)
{
    wb_proxy *proxy = (wb_proxy *)engine;
    wb_poller_pause(&proxy->poller);
    proxy->buffers[slot].memory = NULL;
    wb_poller_resume(&proxy->poller);
}
