#include "engine/mlx5/cpu_doorbell.h"

#include <warpbell/impl/queue.h>

static bool ring_for_kernels(void *arg)
{
    wb_queue_pairs *set = arg;
    bool rang = false;
    for (wb_queue_pair *pair = set->pairs; pair < set->pairs + set->count; pair++) {
        const uint32_t offered = wbi_big_endian(wb_load32(pair->queue.doorbell.dbrec));
        /* Check the cut word here too: when a stopped process resumes, this thread may run before
         * the one that cuts the queue pair. */
        if (offered == pair->last_rung || wb_load32(pair->cut))
            continue;
        wbi_fence_wqes_before_offer(true);
        wbi_write_dbrec(pair->adapter_doorbell, offered);
        wbi_ring_doorbell(pair->adapter_doorbell, pair->queue.sq.qpn, offered);
        pair->last_rung = offered;
        rang = true;
    }
    return rang;
}

wb_status wb_cpu_doorbell_start(wb_poller *poller, wb_queue_pairs *set)
{
    *poller = (wb_poller){.platform = set->platform,
                          .numa_node = set->adapter->port.numa_node,
                          .sweep = ring_for_kernels,
                          .arg = set};
    return wb_poller_start(poller, "wb-doorbell");
}
