/* WB_CHAOS: the proxy delays and reorders all that the contract allows. */
#ifndef WB_HOST_ENGINE_PROXY_CHAOS_H
#define WB_HOST_ENGINE_PROXY_CHAOS_H

#include "engine/proxy/request.h"

#define WB_CHAOS_WQES 24

/* One queue's batch of requests, in the order in which they are to run. */
typedef struct wb_chaos {
    uint64_t random;
    int64_t quiet_until_us;
    int count, next;
    wb_request requests[2 * WB_CHAOS_WQES];
} wb_chaos;

/* Whether the queue is to stand still for this sweep. */
bool wb_chaos_hesitates(wb_chaos *chaos);

/* Puts a request, perhaps in two halves, anywhere in the batch that the contract allows. */
void wb_chaos_add(wb_chaos *chaos, const wb_request *request);

#endif
