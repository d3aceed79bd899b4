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
    wb_request *requests; /* a ring of the unfinished requests */
    /* Registered memory: the value of each SET in `requests`, and then a sink for results that
     * nobody reads. */
    uint64_t *words;
    uint32_t accepted;
    wb_verbs_position posted;
    uint32_t completed; /* work requests */
} wb_verbs_link;

typedef struct wb_verbs_proxy {
    wb_proxy proxy;
    wb_verbs_device device;
    wb_verbs_rank_info *rank_infos; /* every rank's */
    wb_verbs_link *links;           /* one for each of the proxy's queues */
    uint32_t ring_size;             /* of each link; a power of two */
    uint64_t *words;
    struct ibv_mr *words_region, *regions[WBI_MAX_BUFFERS];
} wb_verbs_proxy;

extern const wb_transport wb_verbs_transport;

#endif
