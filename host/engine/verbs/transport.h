/* Turns the proxy's requests into chains of work requests, and completions into progress. */
#ifndef WB_HOST_ENGINE_VERBS_TRANSPORT_H
#define WB_HOST_ENGINE_VERBS_TRANSPORT_H

#include "engine/proxy/proxy.h"
#include "engine/verbs/queue_pair.h"

/* How far a link's requests have been posted. A word may take two work requests. */
typedef struct wb_verbs_position {
    uint32_t requests, work_requests;
    bool writes_unconfirmed; /* no READ has followed the last WRITE */
} wb_verbs_position;

/* What carries one of the proxy's queues. */
typedef struct wb_verbs_link {
    wb_verbs_pair pair;
    int adapter;
    wb_request *requests; /* a ring of the unfinished requests */
    /* Registered memory: the value of each SET in `requests`, and then a sink for results that
     * nobody reads. */
    uint64_t *words;
    uint32_t words_key;
    uint32_t accepted;
    wb_verbs_position posted;
    uint32_t completed; /* work requests */
} wb_verbs_link;

/* What ranks tell each other at start-up. */
typedef struct wb_verbs_adapters {
    wb_verbs_rank_info on[WBI_MAX_ADAPTERS];
    int32_t count;
} wb_verbs_adapters;

typedef struct wb_verbs_proxy {
    wb_proxy proxy;
    wb_verbs_device devices[WBI_MAX_ADAPTERS];
    int device_count;
    wb_verbs_adapters *rank_infos; /* every rank's */
    wb_verbs_link *links;          /* one for each of the proxy's queues */
    uint32_t ring_size;            /* of each link; a power of two */
    struct wb_verbs_words *words;
    struct ibv_mr *regions[WBI_MAX_ADAPTERS][WBI_MAX_BUFFERS];
} wb_verbs_proxy;

/* A wb_transport's operations. */
uint32_t wb_verbs_submit(wb_proxy *proxy, wb_proxy_queue *queue, const wb_request *request);
void wb_verbs_progress(wb_proxy *proxy, wb_proxy_queue *queue);

#endif
