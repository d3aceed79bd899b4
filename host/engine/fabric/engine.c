/* The fabric engine: the proxy carries the queues over libfabric. */
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "engine/fabric/fabric.h"
#include "engine/fabric/pool_sizes.h"
#include "platform/numa_node.h"

static const char starting[] = "fabric engine";

static bool end_sweep(wb_proxy *proxy)
{
    wb_fabric *fabric = (wb_fabric *)proxy;
    const int count = proxy->queue_count;
    bool moved = wb_copy_batch_advance(&fabric->outbound_batch);
    for (int i = 0; i < count; i++)
        moved |= wb_fabric_advance_outbound(fabric, &fabric->links[i]);
    moved |= wb_fabric_take_completions(fabric);
    for (int i = 0; i < count; i++)
        moved |= wb_fabric_run_inbound(fabric, &fabric->links[wb_proxy_nth_in_sweep(proxy, i)]);
    moved |= wb_copy_batch_advance(&fabric->inbound_batch);
    for (int i = 0; i < count; i++)
        moved |= wb_fabric_answer_inbound(fabric, &fabric->links[i]);
    return moved;
}

static const wb_transport transport = {wb_fabric_submit, wb_fabric_progress, end_sweep};

static int at_most(size_t wanted, size_t most)
{
    return (int)(wanted < most ? wanted : most);
}

/* The pools are sized so that all their ops fit the provider's queues at once. Otherwise one
 * stalled peer could fill those queues for everyone. */
static wb_status open_pools(wb_fabric *fabric, const wb_job *job)
{
    enum { MOST_RMA = 1024 };
    const struct fi_info *info = fabric->endpoint.provider.info;
    const size_t sends = info->tx_attr->size < 8 ? 8 : info->tx_attr->size;
    const wb_pool_sizes wanted = wb_pool_sizes_for((size_t)wb_job_queued_peers(job));
    const int eager_msgs = at_most(wanted.sends, sends / 4);
    const int counts[WB_FABRIC_OP_KINDS] = {[WB_FABRIC_OP_RECEIVE] =
                                                at_most(wanted.receives, info->rx_attr->size),
                                            [WB_FABRIC_OP_EAGER] = eager_msgs,
                                            [WB_FABRIC_OP_REPLY] = eager_msgs,
                                            [WB_FABRIC_OP_RMA] = at_most(MOST_RMA, sends / 2)};
    const size_t bytes =
        (size_t)(counts[WB_FABRIC_OP_RECEIVE] + 2 * eager_msgs) * WB_EAGER_MSG_BYTES;
    WB_TRY(wb_numa_allocate_pinned(&job->platform, fabric->proxy.numa_node, bytes,
                                   &fabric->eager_msg_memory));
    if (wb_endpoint_has_mode(&fabric->endpoint, FI_MR_LOCAL))
        WB_TRY(
            wb_endpoint_register(&fabric->endpoint, fabric->eager_msg_memory, bytes, NULL,
                                 FI_SEND | FI_RECV | (fabric->endpoint.provider.rma ? FI_READ : 0),
                                 &fabric->eager_msg_region));
    char *memory = fabric->eager_msg_memory;
    for (int kind = 0; kind < WB_FABRIC_OP_KINDS; kind++) {
        const bool has_memory = kind != WB_FABRIC_OP_RMA;
        WB_TRY(wb_fabric_op_pool_open(&fabric->pools[kind], (wb_fabric_op_kind)kind, counts[kind],
                                      job->nranks, has_memory ? memory : NULL));
        memory += has_memory ? (size_t)counts[kind] * WB_EAGER_MSG_BYTES : 0;
    }
    for (int i = 0; i < counts[WB_FABRIC_OP_RECEIVE]; i++)
        wb_fabric_op_append(&fabric->unposted_receives,
                            &fabric->pools[WB_FABRIC_OP_RECEIVE].all[i]);
    return WB_OK;
}

static wb_status open_locally(wb_fabric *fabric, const wb_job *job, wb_fabric_rank_info *mine)
{
    WB_TRY(wb_endpoint_open(&fabric->endpoint, job));
    const wb_provider *provider = &fabric->endpoint.provider;
    const struct fi_info *info = provider->info;
    fabric->proxy.numa_node = provider->numa_node;
    fabric->proxy.engine.link_flags = WBI_LINK_MASKED_ADD;
    /* A coherent GPU claims order, but has none between PCIe, which libfabric uses, and its link to
     * the CPU. */
    fabric->orders_rma = job->platform.ops->orders_adapter_writes(&job->platform) &&
                         job->platform.ops->memory_kind(&job->platform) != WB_MEMORY_COHERENT_GPU;
    mine->needs_read_back = !fabric->orders_rma;
    WB_TRY(wb_proxy_open(&fabric->proxy, job, &wb_fabric_engine, &transport));
    snprintf(fabric->proxy.engine.summary, sizeof fabric->proxy.engine.summary,
             "libfabric's %s provider on %s; %s", info->fabric_attr->prov_name,
             info->domain_attr->name,
             provider->rma ? "RMA straight to the buffers" : "data goes through pinned memory");
    fabric->rank_infos = calloc((size_t)job->nranks, sizeof *fabric->rank_infos);
    fabric->links = calloc((size_t)fabric->proxy.queue_count + 1, sizeof *fabric->links);
    if (!fabric->rank_infos || !fabric->links)
        return wb_fail_nomem("the fabric engine's links");
    WB_TRY(open_pools(fabric, job));
    WB_TRY(wb_copy_batch_open(&fabric->outbound_batch, &job->platform, false));
    WB_TRY(wb_copy_batch_open(&fabric->inbound_batch, &job->platform, false));
    snprintf(mine->provider, sizeof mine->provider, "%s", info->fabric_attr->prov_name);
    wb_provider_describe_adapter(provider, mine->adapter, sizeof mine->adapter);
    mine->protocol = info->ep_attr->protocol;
    mine->address_format = info->addr_format;
    memcpy(mine->name, fabric->endpoint.name, sizeof mine->name);
    return wb_random(&mine->secret, sizeof mine->secret);
}

static wb_status connect_peer(wb_fabric *fabric, int peer)
{
    const wb_job *job = fabric->proxy.job;
    const wb_fabric_rank_info *ours = &fabric->rank_infos[job->rank],
                              *theirs = &fabric->rank_infos[peer];
    if (strcmp(ours->provider, theirs->provider) != 0 || ours->protocol != theirs->protocol ||
        ours->address_format != theirs->address_format)
        return wb_fail(
            WB_ERR_MISMATCH,
            "libfabric's %s provider on %s cannot talk to rank %d's %s on %s: give all ranks "
            "the same libfabric, FI_PROVIDER and kind of address, or name the adapters in WB_HCA",
            ours->provider, ours->adapter, peer, theirs->provider, theirs->adapter);
    fi_addr_t address;
    WB_TRY(wb_endpoint_add_peer(&fabric->endpoint, theirs->name, &address));
    for (int channel = 0; channel < job->settings.channels; channel++)
        fabric->links[fabric->proxy.first_queue[peer] + channel] =
            (wb_fabric_link){.peer = peer, .channel = channel, .address = address};
    return WB_OK;
}

static wb_status connect_and_run(wb_fabric *fabric, const wb_job *job)
{
    for (int peer = 0; peer < job->nranks; peer++)
        if (wb_job_queues(job, peer))
            WB_TRY(connect_peer(fabric, peer));
    if (wb_job_queued_peers(job))
        wb_provider_warn(&fabric->endpoint.provider, &job->settings);
    return wb_proxy_run(&fabric->proxy);
}

static wb_status start(wb_job *job, bool cpu_doorbells, wb_engine **engine)
{
    (void)cpu_doorbells;
    wb_fabric_rank_info mine = {0};
    wb_fabric *fabric = calloc(1, sizeof *fabric);
    if (!fabric)
        return wb_job_agree(job, starting, wb_fail_nomem("the engine"), NULL, NULL, sizeof mine);
    *engine = &fabric->proxy.engine;
    fabric->proxy.engine.ops = &wb_fabric_engine;
    const wb_status opened = open_locally(fabric, job, &mine);
    WB_TRY(wb_job_agree(job, starting, opened, &mine, fabric->rank_infos, sizeof mine));
    return wb_job_agree(job, starting, opened ? opened : connect_and_run(fabric, job), NULL, NULL,
                        0);
}

static const char *explain(const wb_engine *engine, int peer, int channel)
{
    const wb_fabric *fabric = (const wb_fabric *)engine;
    return fabric->links[fabric->proxy.first_queue[peer] + channel].provider_error;
}

static void stop(wb_engine *engine)
{
    wb_fabric *fabric = (wb_fabric *)engine;
    wb_poller_stop(&fabric->proxy.poller);
    wb_copy_batch_close(&fabric->outbound_batch);
    wb_copy_batch_close(&fabric->inbound_batch);
    wb_fabric_close_regions(fabric);
    wb_endpoint_close(&fabric->endpoint);
    for (int kind = 0; kind < WB_FABRIC_OP_KINDS; kind++)
        wb_fabric_op_pool_close(&fabric->pools[kind]);
    if (fabric->eager_msg_memory)
        fabric->proxy.job->platform.ops->free_pinned(fabric->eager_msg_memory);
    for (int i = 0; fabric->links && i < fabric->proxy.queue_count; i++) {
        for (int place = 0; place < WB_EAGER_MSG_WINDOW; place++)
            free(fabric->links[i].early[place].memory);
        free(fabric->links[i].provider_error);
    }
    wb_proxy_close(&fabric->proxy);
    free(fabric->links);
    free(fabric->rank_infos);
    free(fabric);
}

const wb_engine_ops wb_fabric_engine = {.kind = WB_ENGINE_FABRIC,
                                        .start = start,
                                        .queue = wb_proxy_send_queue,
                                        .attach = wb_fabric_attach,
                                        .detach = wb_fabric_detach,
                                        .explain = explain,
                                        .stop = stop};
