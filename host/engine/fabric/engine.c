/* The fabric engine: the proxy carries the queues over libfabric. */
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "engine/fabric/adapter_choice.h"
#include "engine/fabric/fabric.h"
#include "engine/fabric/pool_sizes.h"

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

static int at_most(size_t wanted, size_t most)
{
    return (int)(wanted < most ? wanted : most);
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
    wb_fabric_link link = {.peer = peer,
                           .adapters = at_most((size_t)ours->adapters, (size_t)theirs->adapters)};
    for (int adapter = 0; adapter < link.adapters; adapter++)
        WB_TRY(wb_endpoint_add_peer(&fabric->endpoints[adapter], theirs->names[adapter],
                                    &link.addresses[adapter]));
    for (; link.channel < wb_engine_channels(job, peer); link.channel++) {
        link.next_adapter = (peer + link.channel) % link.adapters;
        fabric->links[fabric->proxy.first_queue[peer] + link.channel] = link;
    }
    return WB_OK;
}

static wb_status open_queues(wb_proxy *proxy, int first)
{
    wb_fabric *fabric = (wb_fabric *)proxy;
    for (int i = first; i < proxy->queue_count; i++)
        if (proxy->queues[i].channel == 0)
            WB_TRY(connect_peer(fabric, proxy->queues[i].peer));
    wb_provider_warn(&fabric->endpoints[0].provider, &proxy->job->settings);
    return WB_OK;
}

static const wb_transport transport = {wb_fabric_submit, wb_fabric_progress, end_sweep,
                                       open_queues};

static wb_status open_eager_msg_memory(wb_fabric *fabric, size_t bytes)
{
    const wb_endpoint *first = &fabric->endpoints[0];
    WB_TRY(wb_helper_allocate(&fabric->proxy.helper, bytes + WB_READ_BACK_BYTES,
                              &fabric->eager_msg_memory));
    fabric->read_back_sink = (char *)fabric->eager_msg_memory + bytes;
    wb_mr_cache_allow(&fabric->eager_msg_range, fabric->eager_msg_memory,
                      bytes + WB_READ_BACK_BYTES);
    if (!wb_endpoint_has_mode(first, FI_MR_LOCAL))
        return WB_OK;
    WB_TRY(wb_endpoint_register(first, fabric->eager_msg_memory, bytes + WB_READ_BACK_BYTES, NULL,
                                FI_SEND | FI_RECV | (first->provider.rma ? FI_READ : 0),
                                &fabric->eager_msg_regions.on[0]));
    for (int adapter = 1; adapter < fabric->adapters; adapter++)
        WB_TRY(wb_endpoint_register(&fabric->endpoints[adapter], fabric->read_back_sink,
                                    WB_READ_BACK_BYTES, NULL, FI_READ,
                                    &fabric->eager_msg_regions.on[adapter]));
    return WB_OK;
}

/* The pools are sized so that all their ops fit the provider's queues at once. Otherwise one
 * stalled peer could fill those queues for everyone. */
static wb_status open_pools(wb_fabric *fabric, const wb_job *job)
{
    enum { MOST_RMA = 1024 };
    const struct fi_info *info = fabric->endpoints[0].provider.info;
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
    WB_TRY(open_eager_msg_memory(fabric, bytes));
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

/* Further adapters only add speed, so the rank starts without one that cannot be opened. */
static wb_status open_endpoints(wb_fabric *fabric, const wb_job *job)
{
    wb_endpoint *first = &fabric->endpoints[0];
    WB_TRY(wb_endpoint_open(first, job));
    fabric->adapters = 1;
    for (const struct fi_info *offer = first->provider.info->next; offer && first->provider.rma;
         offer = offer->next) {
        wb_endpoint *further = &fabric->endpoints[fabric->adapters];
        if (wb_endpoint_open_beside(further, job, first, offer) == WB_OK) {
            fabric->adapters++;
            continue;
        }
        wb_warn_once("a rank does without an adapter, since %s", wb_last_error());
        wb_endpoint_shut(further);
        wb_endpoint_close(further);
        *further = (wb_endpoint){0};
    }
    return WB_OK;
}

static void summarise(wb_fabric *fabric)
{
    const wb_provider *provider = &fabric->endpoints[0].provider;
    char more[32] = "";
    if (fabric->adapters > 1)
        snprintf(more, sizeof more, " and %d more", fabric->adapters - 1);
    snprintf(fabric->proxy.engine.summary, sizeof fabric->proxy.engine.summary,
             "libfabric's %s provider on %s%s; %s", provider->info->fabric_attr->prov_name,
             provider->info->domain_attr->name, more,
             provider->rma ? "RMA straight to the buffers" : "data goes through pinned memory");
}

static wb_status open_locally(wb_fabric *fabric, const wb_job *job, wb_fabric_rank_info *mine)
{
    WB_TRY(open_endpoints(fabric, job));
    const wb_provider *provider = &fabric->endpoints[0].provider;
    const struct fi_info *info = provider->info;
    fabric->proxy.numa_node = provider->numa_node;
    fabric->proxy.engine.link_flags = WBI_LINK_MASKED_ATOMICS;
    /* A coherent GPU claims order, but has none between PCIe, which libfabric uses, and its link to
     * the CPU. */
    fabric->orders_rma = job->platform.ops->orders_adapter_writes(&job->platform) &&
                         job->platform.ops->memory_kind(&job->platform) != WB_MEMORY_COHERENT_GPU;
    mine->needs_read_back = !fabric->orders_rma;
    WB_TRY(wb_proxy_open(&fabric->proxy, job, &wb_fabric_engine, &transport));
    summarise(fabric);
    fabric->rank_infos = calloc((size_t)job->nranks, sizeof *fabric->rank_infos);
    fabric->links = calloc((size_t)fabric->proxy.most_queues + 1, sizeof *fabric->links);
    if (!fabric->rank_infos || !fabric->links)
        return wb_fail_nomem("the fabric engine's links");
    WB_TRY(wb_proxy_open_helper(&fabric->proxy, 2));
    WB_TRY(open_pools(fabric, job));
    WB_TRY(wb_copy_batch_open(&fabric->outbound_batch, &fabric->proxy.helper, 0, false));
    WB_TRY(wb_copy_batch_open(&fabric->inbound_batch, &fabric->proxy.helper, 1, false));
    snprintf(mine->provider, sizeof mine->provider, "%s", info->fabric_attr->prov_name);
    wb_describe_adapter(info, mine->adapter, sizeof mine->adapter);
    mine->protocol = info->ep_attr->protocol;
    mine->address_format = info->addr_format;
    mine->adapters = fabric->adapters;
    for (int adapter = 0; adapter < fabric->adapters; adapter++)
        memcpy(mine->names[adapter], fabric->endpoints[adapter].name, WB_ENDPOINT_NAME_BYTES);
    return wb_random(&mine->secret, sizeof mine->secret);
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
    return wb_job_agree(job, starting, opened ? opened : wb_proxy_run(&fabric->proxy), NULL, NULL,
                        0);
}

static void explain(wb_engine *engine, int peer, int channel)
{
    const wb_fabric *fabric = (const wb_fabric *)engine;
    const char *words =
        peer < 0 ? NULL : fabric->links[fabric->proxy.first_queue[peer] + channel].provider_error;
    if (words)
        wb_extend_error(": %s", words);
}

static void stop(wb_engine *engine)
{
    wb_fabric *fabric = (wb_fabric *)engine;
    wb_poller_stop(&fabric->proxy.poller);
    wb_copy_batch_close(&fabric->outbound_batch);
    wb_copy_batch_close(&fabric->inbound_batch);
    wb_fabric_close_regions(fabric);
    for (int adapter = 0; adapter < WB_MAX_RANK_ADAPTERS; adapter++)
        wb_endpoint_close(&fabric->endpoints[adapter]);
    wb_mr_cache_withdraw(&fabric->eager_msg_range);
    for (int kind = 0; kind < WB_FABRIC_OP_KINDS; kind++)
        wb_fabric_op_pool_close(&fabric->pools[kind]);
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
                                        .create_links = wb_proxy_create_links,
                                        .queue = wb_proxy_send_queue,
                                        .attach = wb_fabric_attach,
                                        .detach = wb_fabric_detach,
                                        .explain = explain,
                                        .stop = stop};
