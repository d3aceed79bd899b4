/* How many eager messages a rank keeps in pinned memory, if the provider's queues allow. It needs
 * no libfabric, so that `warpbell check` can weigh them against the memlock limit. */
#ifndef WB_HOST_ENGINE_FABRIC_POOL_SIZES_H
#define WB_HOST_ENGINE_FABRIC_POOL_SIZES_H

#include "engine/fabric/wire.h"

typedef struct wb_pool_sizes {
    size_t sends; /* and as many replies */
    size_t receives;
} wb_pool_sizes;

static inline wb_pool_sizes wb_pool_sizes_for(size_t peers)
{
    const size_t most = 512, sends = 2 * (WB_EAGER_MSG_WINDOW + peers);
    /* A long message may occupy a receive until its sender makes progress. So there must be
     * receives left when all peers but one have stalled, each with a full window. */
    const size_t receives = sends + WB_EAGER_MSG_WINDOW * peers - WB_EAGER_MSG_WINDOW;
    return (wb_pool_sizes){sends < most ? sends : most, receives < most ? receives : most};
}

#endif
