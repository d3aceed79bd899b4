#include "engine/mlx5/cpu_doorbell.h"

#include <warpbell/impl/queue.h>

static bool ring_chunk(wb_queue_chunk *chunk)
{
    bool rang = false;
    for (wb_queue_pair *pair = chunk->pairs; pair < chunk->pairs + chunk->count && pair->cut;
         pair++) {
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

static bool ring_for_kernels(void *arg)
{
    wb_queue_pairs *sets = arg;
    bool rang = false;
    for (int adapter = 0; adapter < WBI_MAX_ADAPTERS; adapter++)
        for (wb_queue_chunk *chunk = sets[adapter].chunks; chunk; chunk = chunk->next)
            rang |= ring_chunk(chunk);
    return rang;
}

wb_status wb_cpu_doorbell_start(wb_poller *poller, wb_queue_pairs sets[WBI_MAX_ADAPTERS])
{
    *poller = (wb_poller){.platform = sets->platform,
                          .numa_node = sets->adapter->port.numa_node,
                          .sweep = ring_for_kernels,
                          .arg = sets};
    return wb_poller_start(poller, "wb-doorbell");
}
