/* The proxy: a host thread that consumes send queues as an adapter would, and hands each request to
 * a transport. Rings, records and CQEs are in pinned host memory. */
#ifndef WB_HOST_PROXY_PROXY_H
#define WB_HOST_PROXY_PROXY_H

#include "poller.h"
#include "proxy/chaos.h"

typedef struct wb_proxy wb_proxy;

typedef struct wb_proxy_queue {
    wb_send_queue memory;
    int peer;
    uint32_t taken, reported;     /* WQEs */
    uint32_t submitted, finished; /* the transport's requests */
    wb_chaos *chaos;
    wb_syndrome syndrome; /* once set, the queue is dead */
} wb_proxy_queue;

/* A transport runs each queue's requests in order, and never blocks. It fails a queue by setting
 * its syndrome. */
typedef struct wb_transport {
    /* False means "not now": the same request is offered again. */
    bool (*submit)(wb_proxy *proxy, wb_proxy_queue *queue, const wb_request *request);
    /* Raises queue->finished. Follows each batch of submissions, and is called again and again
     * while requests are unfinished. */
    void (*progress)(wb_proxy *proxy, wb_proxy_queue *queue);
    /* Once a sweep; may be NULL. True if something came or is under way. */
    bool (*poll)(wb_proxy *proxy);
} wb_transport;

/* The first member of a proxy engine's state. */
struct wb_proxy {
    wb_engine engine;
    const wb_job *job;
    const wb_transport *transport;
    int numa_node; /* of its thread and queues */
    wb_poller poller;
    void *pinned;
    wb_proxy_queue *queues; /* by peer, then channel, for queued peers only */
    int queue_count;
    int *first_queue; /* of each peer */
    wb_chaos *chaos;  /* one a queue, or NULL */
    wb_proxy_buffer buffers[WB_MAX_BUFFERS];
};

/* `proxy` is zeroed but for its numa_node and engine.link_flags. With WB_LINK_FLUSH_ARRIVALS it has
 * one more queue, to this rank. Close it whatever the outcome, after wb_poller_stop. */
wb_status wb_proxy_open(wb_proxy *proxy, const wb_job *job, const wb_engine_ops *ops,
                        const wb_transport *transport);
wb_status wb_proxy_run(wb_proxy *proxy);
void wb_proxy_close(wb_proxy *proxy);

wb_send_queue wb_proxy_send_queue(const wb_engine *engine, int peer, int channel);
wb_status wb_proxy_attach(wb_engine *engine, int slot, const wb_symmetric *memory, wb_keys *keys);
void wb_proxy_detach(wb_engine *engine, int slot);

#endif
