#include "engine/proxy/proxy.h"

#include <endian.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <warpbell/impl/primitives.h>
#include <warpbell/impl/wqe.h>

#include "base/error.h"
#include "platform/numa_node.h"

enum {
    DBREC_BYTES = 64,          /* a cache line of its own */
    TURN_BYTES = 1 << 20,      /* taken from one queue before the next has its turn */
    REQUEST_COST_BYTES = 4096, /* what a request counts for, beside its bytes */
    PREFETCHED_WQES = 8
};

/* Holds the queues that were made at one time. */
typedef struct wb_proxy_memory {
    struct wb_proxy_memory *next;
    void *pinned;
} wb_proxy_memory;

/* Writes the queue's CQE: the WQEs below `done` have completed. If the queue has a syndrome, WQE
 * `done` has failed. */
static void report(wb_proxy_queue *queue, uint32_t done)
{
    char *cqe = queue->memory.cqe;
    uint32_t index = done - 1, opcode = 0;
    if (queue->syndrome) {
        index = done;
        opcode = WBI_CQE_REQUESTER_ERROR;
        wb_store32(cqe + WBI_CQE_SYNDROME_WORD,
                   htobe32((uint32_t)queue->vendor_syndrome << 8 | queue->syndrome));
    }
    wb_store32(cqe + WBI_CQE_COUNTER_WORD, htobe32(index << 16 | opcode << 4));
    queue->reported = done;
}

static const char *wqe_at(const wb_proxy_queue *queue, uint32_t index)
{
    const wbi_sq *sq = &queue->memory.sq;
    return sq->wqes + (index & (sq->depth - 1)) * WBI_WQE_BYTES;
}

static wb_syndrome decode_next(const wb_proxy *proxy, const wb_proxy_queue *queue,
                               uint32_t offered_end, wb_request *request)
{
    if (offered_end - queue->taken > PREFETCHED_WQES)
        __builtin_prefetch(wqe_at(queue, queue->taken + PREFETCHED_WQES));
    return wb_request_decode(wqe_at(queue, queue->taken), queue->taken, proxy->buffers, queue->peer,
                             request);
}

/* This and hold_in_chaos put the next request in queue->held, from the WQEs below `offered_end`.
 * They return false if there is none for now. */
static bool hold_in_order(const wb_proxy *proxy, wb_proxy_queue *queue, uint32_t offered_end)
{
    if (queue->taken == offered_end ||
        (queue->syndrome = decode_next(proxy, queue, offered_end, &queue->held)))
        return false;
    wb_request next;
    do
        queue->taken++;
    while (queue->taken != offered_end && !decode_next(proxy, queue, offered_end, &next) &&
           wb_request_merge(&queue->held, &next));
    queue->held_end = queue->taken;
    return true;
}

static bool hold_in_chaos(const wb_proxy *proxy, wb_proxy_queue *queue, uint32_t offered_end)
{
    wb_chaos *chaos = queue->chaos;
    if (wb_chaos_hesitates(chaos))
        return false;
    if (queue->taken == queue->reported) {
        chaos->count = chaos->next = 0;
        wb_request request;
        for (int i = 0; i < WB_CHAOS_WQES && queue->taken != offered_end; i++, queue->taken++) {
            if ((queue->syndrome = decode_next(proxy, queue, offered_end, &request)))
                return false;
            wb_chaos_add(chaos, &request);
        }
    }
    if (chaos->next == chaos->count)
        return false;
    queue->held = chaos->requests[chaos->next++];
    queue->held_end = chaos->next == chaos->count ? queue->taken : queue->handed_over;
    return true;
}

/* Returns the bytes that the transport took. */
static uint32_t submit_held(wb_proxy *proxy, wb_proxy_queue *queue)
{
    if (!wb_request_buffers_live(&queue->held, proxy->buffers)) {
        queue->syndrome = WB_SYNDROME_REMOTE_ACCESS;
        return 0;
    }
    const uint32_t bytes = proxy->transport->submit(proxy, queue, &queue->held);
    if (!bytes)
        return 0;
    if (bytes == queue->held.bytes) {
        queue->held.bytes = 0;
        queue->handed_over = queue->held_end;
    } else {
        wb_request_skip(&queue->held, bytes);
    }
    queue->ends[queue->submitted++ % WB_PROXY_WINDOW] = queue->handed_over;
    return bytes;
}

static void take_turn(wb_proxy *proxy, wb_proxy_queue *queue, uint32_t offered_end)
{
    /* The window stays one short of full, since serve() still reads the last finished request's
     * entry in `ends`. */
    for (uint32_t spent = 0; spent < TURN_BYTES && !queue->syndrome &&
                             queue->submitted - queue->finished < WB_PROXY_WINDOW - 1;) {
        if (!queue->held.bytes &&
            !(queue->chaos ? hold_in_chaos : hold_in_order)(proxy, queue, offered_end))
            return;
        const uint32_t bytes = submit_held(proxy, queue);
        if (!bytes)
            return;
        spent += bytes + REQUEST_COST_BYTES;
    }
}

bool wb_proxy_has_given_up(const wb_proxy *proxy, const wb_proxy_queue *queue)
{
    wb_acquire_system(); /* orders the loads of the puts' sources before the loads below */
    return wb_job_has_lost(proxy->job, queue->peer) || wb_load32(queue->cut) ||
           wb_load32(&proxy->job->control->aborted);
}

/* Returns whether the queue moved. A queue that only waits for its transport lets the proxy nap. */
static bool serve(wb_proxy *proxy, wb_proxy_queue *queue)
{
    const uint32_t offered =
        (be32toh(wb_load32(queue->memory.doorbell.dbrec)) - queue->taken) & 0xffff;
    if (queue->syndrome || (!offered && queue->reported == queue->taken))
        return false;
    const uint32_t before = queue->submitted + queue->finished;
    if (offered + (queue->taken - queue->reported) > queue->memory.sq.depth)
        queue->syndrome = WB_SYNDROME_BAD_WQE;
    /* A lost peer gets no syndrome: the host tells kernels of the loss, with a better message. */
    const bool goes_on = !wb_proxy_has_given_up(proxy, queue);
    if (goes_on)
        take_turn(proxy, queue, queue->taken + offered);
    if (queue->finished != queue->submitted)
        proxy->transport->progress(proxy, queue);
    /* After a cut a transport may drop words, so their WQEs must not be reported as complete. */
    if (!queue->syndrome && wb_load32(queue->cut))
        queue->syndrome = WB_SYNDROME_FLUSHED;
    const uint32_t done = queue->ends[(queue->finished - 1) % WB_PROXY_WINDOW];
    if (queue->syndrome || done != queue->reported)
        report(queue, done);
    return queue->submitted + queue->finished != before ||
           (goes_on && queue->chaos && !queue->held.bytes && queue->submitted == queue->finished);
}

static wb_status start_chaos(wb_proxy *proxy, uint64_t seed)
{
    proxy->chaos = calloc((size_t)proxy->most_queues + 1, sizeof *proxy->chaos);
    if (!proxy->chaos)
        return wb_fail_nomem("WB_CHAOS");
    for (int i = 0; i < proxy->most_queues; i++)
        proxy->chaos[i].random =
            (seed * WB_MAX_RANKS + (uint64_t)proxy->job->rank) << 20 ^ (uint64_t)i;
    /* Make kernels post the forms with the weakest guarantees: a 32-bit add whose carry may leave
     * its word, and one-word puts that can be reordered like any other. */
    proxy->engine.link_flags &= ~(uint32_t)(WBI_LINK_MASKED_ATOMICS | WBI_LINK_INLINE_PUTS);
    return WB_OK;
}

static bool sweep(void *arg)
{
    wb_proxy *proxy = arg;
    bool busy = false;
    /* Each queue is first in turn, or a busy one could take all that the transport has room for. */
    proxy->first_in_sweep =
        proxy->first_in_sweep + 1 < proxy->queue_count ? proxy->first_in_sweep + 1 : 0;
    for (int i = 0; i < proxy->queue_count; i++)
        busy |= serve(proxy, &proxy->queues[wb_proxy_nth_in_sweep(proxy, i)]);
    return (proxy->transport->poll && proxy->transport->poll(proxy)) || busy;
}

wb_status wb_proxy_open(wb_proxy *proxy, const wb_job *job, const wb_engine_ops *ops,
                        const wb_transport *transport)
{
    proxy->engine.ops = ops;
    proxy->engine.link_flags |= WBI_LINK_CPU_DOORBELL | WBI_LINK_INLINE_PUTS;
    snprintf(proxy->engine.summary, sizeof proxy->engine.summary, "a proxy thread");
    proxy->job = job;
    proxy->transport = transport;
    proxy->most_queues = wb_engine_most_queues(job);
    proxy->queues = calloc((size_t)proxy->most_queues + 1, sizeof *proxy->queues);
    proxy->first_queue = calloc((size_t)job->nranks, sizeof *proxy->first_queue);
    if (!proxy->queues || !proxy->first_queue)
        return wb_fail_nomem("the proxy's queues");
    for (int peer = 0; peer < job->nranks; peer++)
        proxy->first_queue[peer] = -1;
    return job->settings.chaos < 0 ? WB_OK : start_chaos(proxy, (uint64_t)job->settings.chaos);
}

static void add_queue(wb_proxy *proxy, int peer, int channel, char *dbrec)
{
    const int index = proxy->queue_count++;
    char *cqe = memset(dbrec + DBREC_BYTES, 0xff, WBI_CQE_BYTES);
    proxy->queues[index] = (wb_proxy_queue){
        .memory = {{cqe + WBI_CQE_BYTES, 0, (uint32_t)proxy->job->settings.queue_depth},
                   {(uint32_t *)dbrec, NULL},
                   cqe},
        .peer = peer,
        .channel = channel,
        .cut = wb_cut_word(proxy->job, peer, channel),
        .chaos = proxy->chaos ? &proxy->chaos[index] : NULL};
}

wb_status wb_proxy_create_links(wb_engine *engine, const int *peers, int count)
{
    wb_proxy *proxy = (wb_proxy *)engine;
    const wb_job *job = proxy->job;
    const size_t stride =
        DBREC_BYTES + WBI_CQE_BYTES + (size_t)job->settings.queue_depth * WBI_WQE_BYTES;
    wb_proxy_memory *memory = calloc(1, sizeof *memory);
    if (!memory)
        return wb_fail_nomem("the proxy's queues");
    memory->next = proxy->memory;
    proxy->memory = memory;
    WB_TRY(wb_numa_allocate_pinned(&job->platform, proxy->numa_node,
                                   (size_t)count * (size_t)job->settings.channels * stride,
                                   &memory->pinned));
    wb_poller_pause(&proxy->poller);
    const int first = proxy->queue_count;
    for (int i = 0; i < count; i++) {
        proxy->first_queue[peers[i]] = proxy->queue_count;
        for (int channel = 0; channel < wb_engine_channels(job, peers[i]); channel++)
            add_queue(proxy, peers[i], channel,
                      (char *)memory->pinned + (size_t)(proxy->queue_count - first) * stride);
    }
    const wb_status status = proxy->transport->open_queues(proxy, first);
    wb_poller_resume(&proxy->poller);
    return status;
}

wb_status wb_proxy_open_helper(wb_proxy *proxy, int streams)
{
    const wb_job *job = proxy->job;
    proxy->engine.helper = &proxy->helper;
    return wb_helper_open(&proxy->helper, &job->platform, proxy->numa_node, streams,
                          job->settings.helper);
}

wb_status wb_proxy_run(wb_proxy *proxy)
{
    proxy->poller = (wb_poller){.platform = &proxy->job->platform,
                                .numa_node = proxy->numa_node,
                                .sweep = sweep,
                                .arg = proxy,
                                .asleep = proxy->asleep};
    return wb_poller_start(&proxy->poller, "wb-proxy");
}

void wb_proxy_close(wb_proxy *proxy)
{
    wb_helper_close(&proxy->helper);
    for (wb_proxy_memory *memory; (memory = proxy->memory); free(memory)) {
        proxy->memory = memory->next;
        proxy->job->platform.ops->free_pinned(memory->pinned);
    }
    free(proxy->chaos);
    free(proxy->first_queue);
    free(proxy->queues);
}

wb_send_queue wb_proxy_send_queue(const wb_engine *engine, int peer, int channel)
{
    const wb_proxy *proxy = (const wb_proxy *)engine;
    return proxy->queues[proxy->first_queue[peer] + channel].memory;
}

wb_status wb_proxy_attach(wb_engine *engine, int buffer_index, const wb_symmetric *memory,
                          wb_keys *keys)
{
    wb_proxy *proxy = (wb_proxy *)engine;
    wb_proxy_buffer *buffer = &proxy->buffers[buffer_index];
    wb_status status =
        memory->beyond_helper ? wb_helper_prepare_own_context(&proxy->helper) : WB_OK;
    wb_poller_pause(&proxy->poller);
    *buffer = (wb_proxy_buffer){memory, (buffer->key | (uint32_t)buffer_index) + WBI_MAX_BUFFERS};
    if (memory->beyond_helper && status == WB_OK)
        status = wb_helper_do_without(&proxy->helper, memory->beyond_helper);
    wb_poller_resume(&proxy->poller);
    /* Every rank attaches the same buffers in the same order, so all derive the same key. */
    *keys = (wb_keys){.lkey = {buffer->key, buffer->key}, .rkey = {buffer->key, buffer->key}};
    return status;
}

void wb_proxy_detach(wb_engine *engine, int buffer_index)
{
    wb_proxy *proxy = (wb_proxy *)engine;
    wb_poller_pause(&proxy->poller);
    proxy->buffers[buffer_index].memory = NULL;
    wb_poller_resume(&proxy->poller);
}
