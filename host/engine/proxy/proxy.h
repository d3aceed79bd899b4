/* The proxy: a host thread that consumes send queues as an adapter would. It sweeps over the
 * queues, decodes their WQEs into requests (request.h), hands those to a transport, and writes the
 * CQEs. The queues, their doorbell records and their CQEs are in pinned host memory.
 *
 * To add a transport, write a wb_transport and an engine whose state begins with a wb_proxy. The
 * engine's `start` calls wb_proxy_open, learns of its peers and calls wb_proxy_run. Its `stop`
 * calls wb_poller_stop, frees what is its own and calls wb_proxy_close. engine/verbs/ is a short
 * example. */
#ifndef WB_HOST_ENGINE_PROXY_PROXY_H
#define WB_HOST_ENGINE_PROXY_PROXY_H

#include "engine/proxy/chaos.h"
#include "platform/poller.h"

typedef struct wb_proxy wb_proxy;

/* The proxy keeps each queue's unfinished requests below this number. */
#define WB_PROXY_WINDOW 512

typedef struct wb_proxy_queue {
    /* What a transport may read. It writes only `finished` and the syndromes. */
    wb_send_queue memory;
    int peer, channel;
    const uint32_t *cut;          /* see wb_cut_word */
    uint32_t submitted, finished; /* counts of requests; they wrap */
    wb_syndrome syndrome;         /* why the queue failed; once set, it is dead */
    uint8_t vendor_syndrome;

    /* Private to the proxy, which maps requests back to WQEs: a request may be several merged WQEs,
     * or a part of one. */
    /* Counts of WQEs: decoded, wholly accepted by the transport, and reported in the CQE. */
    uint32_t taken, handed_over, reported;
    wb_request held;                /* the next to offer; none if its `bytes` is 0 */
    uint32_t held_end;              /* `handed_over` once all of that is accepted */
    uint32_t ends[WB_PROXY_WINDOW]; /* `handed_over` after each unfinished request */
    wb_chaos *chaos;
} wb_proxy_queue;

/* A transport moves the data. Its operations run on the proxy's thread and must never block. Any
 * other thread that touches their state calls wb_poller_pause first.
 *
 * Within one queue, a word (a SET or an atomic) must land after all earlier WRITEs and words, and a
 * flush (wb_request_is_flush) may finish only when all earlier requests have landed. Other WRITEs
 * and READs may run in any order. To fail a queue, set its syndrome: the proxy reports that to
 * kernels and serves the queue no more. */
typedef struct wb_transport {
    /* Accepts the first bytes of a request, or all of them, and returns how many. The proxy counts
     * them as request number queue->submitted, and offers the rest later. 0 means "not now". A word
     * must be taken whole. `request` is valid only during the call. */
    uint32_t (*submit)(wb_proxy *proxy, wb_proxy_queue *queue, const wb_request *request);
    /* Pushes the queue's accepted requests on, and raises queue->finished over those that are done,
     * in the order of submission. Kernels may then reuse a WRITE's source and use what was fetched.
     * The proxy calls it after the queue's submissions in each sweep, but only while some request
     * is unfinished. */
    void (*progress)(wb_proxy *proxy, wb_proxy_queue *queue);
    /* Does the work that belongs to no one queue, such as serving the peers' requests, at the end
     * of each sweep. Returns true if anything moved, which keeps the proxy from napping. May be
     * NULL. */
    bool (*poll)(wb_proxy *proxy);
    /* Prepares for the queues from index `first` on, which are new. It runs on another thread while
     * the proxy is paused. After a failure nobody posts to those queues, but they are still swept.
     */
    wb_status (*open_queues)(wb_proxy *proxy, int first);
} wb_transport;

/* The first member of a proxy engine's state. */
struct wb_proxy {
    wb_engine engine;
    const wb_job *job;
    const wb_transport *transport;
    int numa_node; /* of its thread and queues */
    wb_poller poller;
    atomic_uint *asleep; /* lets peers wake the thread (wb_poller_wake); or NULL */
    wb_helper helper;    /* only after wb_proxy_open_helper */
    struct wb_proxy_memory *memory;
    wb_proxy_queue *queues; /* a peer's lie together, by channel */
    int queue_count, most_queues, first_in_sweep;
    int *first_queue; /* each peer's first index in `queues`, or -1 */
    wb_chaos *chaos;  /* one a queue, or NULL */
    wb_proxy_buffer buffers[WBI_MAX_BUFFERS];
};

/* The index of the queue that comes `nth` in this sweep. The first place rotates, for fairness. */
static inline int wb_proxy_nth_in_sweep(const wb_proxy *proxy, int nth)
{
    const int queue = proxy->first_in_sweep + nth;
    return queue < proxy->queue_count ? queue : queue - proxy->queue_count;
}

/* Whether the peer is lost, the link is cut, or this rank has aborted. Kernels then stop waiting
 * for the queue's puts and may reuse the sources. So a transport must ask after it has read a put's
 * source and before it sends a word behind it, or else have the engine's `cut` stop its adapter. */
bool wb_proxy_has_given_up(const wb_proxy *proxy, const wb_proxy_queue *queue);

/* `proxy` must be zeroed but for numa_node and engine.link_flags. It adds WBI_LINK_CPU_DOORBELL and
 * WBI_LINK_INLINE_PUTS to the flags. Close the proxy whatever the outcome, after wb_poller_stop. */
wb_status wb_proxy_open(wb_proxy *proxy, const wb_job *job, const wb_engine_ops *ops,
                        const wb_transport *transport);
/* For a transport that makes copy batches, with a stream for each. */
wb_status wb_proxy_open_helper(wb_proxy *proxy, int streams);
/* Starts the thread. The transport may be called from here on. */
wb_status wb_proxy_run(wb_proxy *proxy);
void wb_proxy_close(wb_proxy *proxy);

/* The engine operations `create_links`, `queue`, `attach` and `detach`. An engine that registers
 * memory wraps the last two. Its `attach` must call wb_proxy_attach even if the rest fails, because
 * all ranks derive a buffer's key by counting these calls. After wb_proxy_detach nothing more is
 * submitted for the buffer, but the transport must deal with the requests that it already holds. */
wb_status wb_proxy_create_links(wb_engine *engine, const int *peers, int count);
wb_send_queue wb_proxy_send_queue(const wb_engine *engine, int peer, int channel);
wb_status wb_proxy_attach(wb_engine *engine, int buffer_index, const wb_symmetric *memory,
                          wb_keys *keys);
void wb_proxy_detach(wb_engine *engine, int buffer_index);

#endif
