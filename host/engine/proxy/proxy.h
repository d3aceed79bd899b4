/* The proxy: a host thread that consumes send queues as an adapter would, and hands each request to
 * a transport. Rings, records and CQEs are in pinned host memory. */
#ifndef WB_HOST_ENGINE_PROXY_PROXY_H
#define WB_HOST_ENGINE_PROXY_PROXY_H

#include "engine/proxy/chaos.h"
#include "platform/poller.h"

typedef struct wb_proxy wb_proxy;

/* Requests of one queue that a transport may have unfinished. */
#define WB_PROXY_WINDOW 512

typedef struct wb_proxy_queue {
    wb_send_queue memory;
    int peer;
    const uint32_t *cut;          /* the link's cut word */
    uint32_t submitted, finished; /* the transport's requests */
    wb_syndrome syndrome;         /* once set, the queue is dead */

    /* The proxy's own. A request may be several WQEs, or a part of one. */
    uint32_t taken, handed_over, reported; /* WQEs */
    wb_request held;                       /* what the transport is offered next, if it has bytes */
    uint32_t held_end;                     /* `handed_over` once all of that is accepted */
    uint32_t ends[WB_PROXY_WINDOW];        /* `handed_over` after each unfinished request */
    wb_chaos *chaos;
} wb_proxy_queue;

/* A transport never blocks. It lands a word after the queue's earlier writes and words, finishes
 * requests in order, and fails a queue by setting its syndrome. */
typedef struct wb_transport {
    /* Returns how many of the request's bytes it takes, and is offered the rest again. 0 means "not
     * now". A word is taken whole. */
    uint32_t (*submit)(wb_proxy *proxy, wb_proxy_queue *queue, const wb_request *request);
    /* Raises queue->finished. Follows each batch of submissions, and is called again and again
     * while requests are unfinished. */
    void (*progress)(wb_proxy *proxy, wb_proxy_queue *queue);
    /* Ends each sweep; may be NULL. True keeps the proxy awake. */
    bool (*poll)(wb_proxy *proxy);
} wb_transport;

/* The first member of a proxy engine's state. */
struct wb_proxy {
    wb_engine engine;
    const wb_job *job;
    const wb_transport *transport;
    int numa_node; /* of its thread and queues */
    wb_poller poller;
    atomic_uint *asleep; /* for the poller, or NULL */
    void *pinned;
    wb_proxy_queue *queues; /* by peer, then channel, for queued peers only */
    int queue_count, first_in_sweep;
    int *first_queue; /* of each peer */
    wb_chaos *chaos;  /* one a queue, or NULL */
    wb_proxy_buffer buffers[WBI_MAX_BUFFERS];
};

static inline int wb_proxy_nth_in_sweep(const wb_proxy *proxy, int nth)
{
    const int queue = proxy->first_in_sweep + nth;
    return queue < proxy->queue_count ? queue : queue - proxy->queue_count;
}

/* Whether the peer is lost, the link is cut, or this rank has aborted. Kernels then stop waiting
 * for the queue's puts and may reuse the sources, so a transport asks after it has read a put's
 * source, and before it sends a word behind it. */
bool wb_proxy_has_given_up(const wb_proxy *proxy, const wb_proxy_queue *queue);

/* `proxy` is zeroed but for its numa_node and engine.link_flags. With WBI_LINK_FLUSH_ARRIVALS it
 * has one more queue, to this rank. Close it whatever the outcome, after wb_poller_stop. */
wb_status wb_proxy_open(wb_proxy *proxy, const wb_job *job, const wb_engine_ops *ops,
                        const wb_transport *transport);
wb_status wb_proxy_run(wb_proxy *proxy);
void wb_proxy_close(wb_proxy *proxy);

wb_send_queue wb_proxy_send_queue(const wb_engine *engine, int peer, int channel);
wb_status wb_proxy_attach(wb_engine *engine, int buffer_index, const wb_symmetric *memory,
                          wb_keys *keys);
void wb_proxy_detach(wb_engine *engine, int buffer_index);

#endif
