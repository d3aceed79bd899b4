/* Registers buffers for RMA, and sees to it that the provider touches none that has gone. */
#include <stdlib.h>

#include <warpbell/impl/primitives.h>

#include "base/error.h"
#include "engine/fabric/fabric.h"

/* A software provider goes on with an RMA that it has begun, even after the region is closed. We
 * can keep our own memory alive for it (see park), but not memory that the caller registered. And
 * once a link has failed with requests unfinished, we would have to keep every later buffer too.
 * Such buffers go in eager messages instead. */
static bool may_register(const wb_fabric *fabric, const wb_symmetric *memory)
{
    const wb_provider *provider = &fabric->endpoints[0].provider;
    return provider->rma &&
           !(provider->in_software && (memory->borrowed || fabric->proxy.job->has_stragglers));
}

/* Returns whether some region stays open. */
static bool try_to_close(wb_regions *regions)
{
    bool left = false;
    for (struct fid_mr **region = regions->on; region < regions->on + WB_MAX_RANK_ADAPTERS;
         region++) {
        if (*region && fi_close(&(*region)->fid) == 0)
            *region = NULL;
        left |= *region != NULL;
    }
    return left;
}

static wb_status register_everywhere(const wb_fabric *fabric, const wb_symmetric *memory,
                                     wb_regions *regions)
{
    const wb_platform *gpu =
        fabric->endpoints[0].provider.on_gpu ? &fabric->proxy.job->platform : NULL;
    for (int adapter = 0; adapter < fabric->adapters; adapter++)
        WB_TRY(wb_endpoint_register(&fabric->endpoints[adapter], memory->local, memory->bytes, gpu,
                                    FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE,
                                    &regions->on[adapter]));
    return WB_OK;
}

wb_status wb_fabric_attach(wb_engine *engine, int buffer_index, const wb_symmetric *memory,
                           wb_keys *keys)
{
    wb_fabric *fabric = (wb_fabric *)engine;
    WB_TRY(wb_proxy_attach(engine, buffer_index, memory, keys));
    keys->network_keys[0] = FI_KEY_NOTAVAIL;
    if (!may_register(fabric, memory))
        return WB_OK;
    wb_regions regions = {0};
    wb_poller_pause(&fabric->proxy.poller);
    const wb_status status = register_everywhere(fabric, memory, &regions);
    if (status == WB_OK) {
        fabric->regions[buffer_index] = regions;
        for (int adapter = 0; adapter < fabric->adapters; adapter++)
            keys->network_keys[adapter] = fi_mr_key(regions.on[adapter]);
    } else {
        try_to_close(&regions);
    }
    wb_poller_resume(&fabric->proxy.poller);
    if (status != WB_OK)
        wb_warn_once(
            "a buffer's data goes through pinned memory (WB_FABRIC_RMA=0 hides this), since "
            "libfabric cannot register it: %s",
            wb_last_error());
    return WB_OK;
}

/* Only after a failure: normally every rank drains its queues before a buffer is freed. */
static bool rma_may_be_under_way(const wb_fabric *fabric)
{
    const wb_job *job = fabric->proxy.job;
    bool troubled = job->has_stragglers || wb_load32(&job->control->aborted);
    for (int rank = 0; rank < job->nranks; rank++)
        troubled |= wb_job_has_lost(job, rank);
    return troubled;
}

static bool has_rma_in(const wb_fabric_link *link, int buffer_index)
{
    for (const wb_fabric_op *op = link->outgoing.first; op; op = op->next)
        if (op->kind == WB_FABRIC_OP_RMA && op->posted && op->local_buffer == buffer_index)
            return true;
    return false;
}

/* Returns whether an RMA of ours still uses the buffer. If the memory is the caller's, which may be
 * reused next, that link fails, so that no word announces the RMA's data. */
static bool disown_rma(wb_fabric *fabric, int buffer_index, bool borrowed)
{
    bool found = false;
    for (int i = 0; i < fabric->proxy.queue_count; i++) {
        wb_fabric_link *link = &fabric->links[i];
        if (!has_rma_in(link, buffer_index))
            continue;
        found = true;
        if (borrowed && !link->syndrome)
            link->syndrome = WB_SYNDROME_LOCAL_PROTECTION;
    }
    return found;
}

/* Keeps a freed buffer mapped until the engine stops. If the list entry cannot be allocated, the
 * buffer is never unmapped, which is safe too. */
static void park(wb_fabric *fabric, wb_regions regions, wb_memory *memory)
{
    wb_parked_region *parked = malloc(sizeof *parked);
    wb_memory_hold(memory);
    if (parked) {
        *parked = (wb_parked_region){fabric->parked, regions, memory};
        fabric->parked = parked;
    }
}

void wb_fabric_detach(wb_engine *engine, int buffer_index)
{
    wb_fabric *fabric = (wb_fabric *)engine;
    const wb_symmetric *memory = fabric->proxy.buffers[buffer_index].memory;
    wb_proxy_detach(engine, buffer_index);
    wb_poller_pause(&fabric->proxy.poller);
    wb_copy_batch_drain(&fabric->outbound_batch);
    wb_copy_batch_drain(&fabric->inbound_batch);
    wb_regions regions = fabric->regions[buffer_index];
    const bool registered = regions.on[0];
    const bool sends = registered && disown_rma(fabric, buffer_index, memory->borrowed);
    const bool in_use = sends || (registered && fabric->endpoints[0].provider.in_software &&
                                  rma_may_be_under_way(fabric));
    fabric->regions[buffer_index] = (wb_regions){0};
    if (try_to_close(&regions) || in_use)
        park(fabric, regions, memory->copies[memory->rank].memory);
    wb_poller_resume(&fabric->proxy.poller);
}

static void try_to_close_all(wb_fabric *fabric)
{
    try_to_close(&fabric->eager_msg_regions);
    for (int buffer_index = 0; buffer_index < WBI_MAX_BUFFERS; buffer_index++)
        try_to_close(&fabric->regions[buffer_index]);
    for (wb_parked_region *parked = fabric->parked; parked; parked = parked->next)
        try_to_close(&parked->regions);
}

/* Providers differ in whether a region that is bound to the endpoint goes before it or after. */
void wb_fabric_close_regions(wb_fabric *fabric)
{
    if (fabric->endpoints[0].ep && wb_endpoint_has_mode(&fabric->endpoints[0], FI_MR_ENDPOINT))
        try_to_close_all(fabric);
    for (int adapter = 0; adapter < WB_MAX_RANK_ADAPTERS; adapter++)
        wb_endpoint_shut(&fabric->endpoints[adapter]);
    try_to_close_all(fabric);
    for (wb_parked_region *parked; (parked = fabric->parked); free(parked)) {
        fabric->parked = parked->next;
        wb_memory_close(parked->memory);
    }
}
