/* The verbs engine: the proxy posts the queues' requests on ordinary RC queue pairs. */
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "engine/qp_exchange.h"
#include "engine/verbs/transport.h"
#include "platform/numa_node.h"
#include "rdma/port_choice.h"
#include "rdma/registration.h"

enum { MOST_IN_FLIGHT = 256 }; /* on one link; the rest wait in the kernels' queue */

static const char starting[] = "verbs engine";

static wb_status register_words(wb_verbs_proxy *verbs, size_t count)
{
    const size_t bytes = count * sizeof(uint64_t);
    const wb_domain *domain = &verbs->device.domain;
    void *words;
    WB_TRY(wb_numa_allocate_pinned(&verbs->proxy.job->platform, verbs->proxy.numa_node, bytes,
                                   &words));
    verbs->words = words;
    verbs->words_region =
        wb_verbs.ibv_reg_mr_iova2(domain->pd, words, bytes, (uint64_t)words,
                                  IBV_ACCESS_LOCAL_WRITE | wb_domain_ordering(domain));
    return verbs->words_region
               ? WB_OK
               : wb_fail_errno(errno, "cannot register %zu bytes of host memory (see ulimit -l)",
                               bytes);
}

static wb_status create_links(wb_verbs_proxy *verbs)
{
    const int count = verbs->proxy.queue_count, depth = verbs->proxy.job->settings.queue_depth;
    if (count > verbs->device.max_queue_pairs)
        return wb_fail(WB_ERR_UNSUPPORTED,
                       "%s has at most %d queue pairs, and this rank needs %d; lower WB_CHANNELS",
                       verbs->device.port.adapter, verbs->device.max_queue_pairs, count);
    verbs->ring_size = (uint32_t)(depth < MOST_IN_FLIGHT ? depth : MOST_IN_FLIGHT);
    const size_t link_words = verbs->ring_size + 8; /* the sink has a cache line */
    verbs->links = calloc((size_t)count + 1, sizeof *verbs->links);
    if (!verbs->links)
        return wb_fail_nomem("the queue pairs");
    WB_TRY(register_words(verbs, (size_t)count * link_words + 1));
    for (int i = 0; i < count; i++) {
        wb_verbs_link *link = &verbs->links[i];
        link->words = verbs->words + (size_t)i * link_words;
        link->requests = calloc(verbs->ring_size, sizeof *link->requests);
        if (!link->requests)
            return wb_fail_nomem("the queue pairs");
        WB_TRY(wb_verbs_pair_create(&link->pair, &verbs->device, verbs->ring_size));
    }
    return WB_OK;
}

static wb_status open_locally(wb_verbs_proxy *verbs, const wb_job *job)
{
    verbs->rank_infos = calloc((size_t)job->nranks, sizeof *verbs->rank_infos);
    if (!verbs->rank_infos)
        return wb_fail_nomem("the peers' adapters");
    wb_port port;
    WB_TRY(wb_port_choose(job, false, &port));
    WB_TRY(wb_verbs_device_open(&verbs->device, &port));
    verbs->proxy.numa_node = port.numa_node;
    verbs->proxy.engine.link_flags = wb_arrival_flags(job);
    WB_TRY(wb_proxy_open(&verbs->proxy, job, &wb_verbs_engine, &wb_verbs_transport));
    char where[WB_PORT_TEXT_BYTES];
    snprintf(verbs->proxy.engine.summary, sizeof verbs->proxy.engine.summary,
             "%s; a proxy thread posts%s", wb_port_text(&port, where),
             verbs->device.rank_info.relaxed_keys
                 ? "; keys may be relaxed, so peers read before they signal"
                 : "");
    return create_links(verbs);
}

static const wb_verbs_pair *pair_to(const wb_verbs_proxy *verbs, int peer, int channel)
{
    return &verbs->links[verbs->proxy.first_queue[peer] + channel].pair;
}

static uint32_t qp_number(const wb_engine *engine, int peer, int channel)
{
    return pair_to((const wb_verbs_proxy *)engine, peer, channel)->qp->qp_num;
}

static wb_status connect_peer(const wb_engine *engine, int peer, const uint32_t *remote_qpns,
                              int channels)
{
    const wb_verbs_proxy *verbs = (const wb_verbs_proxy *)engine;
    const wb_verbs_rank_info *remote = &verbs->rank_infos[peer];
    wb_path path;
    WB_TRY(wb_path_find(&verbs->device.port, &verbs->proxy.job->settings, &remote->address, &path));
    for (int channel = 0; channel < channels; channel++)
        WB_TRY(wb_verbs_pair_connect(pair_to(verbs, peer, channel), &verbs->device,
                                     remote_qpns[channel], remote, &path));
    return WB_OK;
}

static wb_status start(wb_job *job, bool cpu_doorbells, wb_engine **engine)
{
    static const wb_qp_connector connector = {qp_number, connect_peer};
    (void)cpu_doorbells;
    wb_verbs_proxy *verbs = calloc(1, sizeof *verbs);
    if (!verbs)
        return wb_job_agree(job, starting, wb_fail_nomem("the engine"), NULL, NULL,
                            sizeof(wb_verbs_rank_info));
    *engine = &verbs->proxy.engine;
    verbs->proxy.engine.ops = &wb_verbs_engine;
    wb_status status = open_locally(verbs, job);
    WB_TRY(wb_job_agree(job, starting, status, &verbs->device.rank_info, verbs->rank_infos,
                        sizeof(wb_verbs_rank_info)));
    /* An inline put would become a SET, which needs a READ before it (see describe_word). */
    verbs->proxy.engine.link_flags &= ~(uint32_t)WBI_LINK_INLINE_PUTS;
    status = wb_qp_exchange(job, *engine, &connector);
    if (status == WB_OK)
        status = wb_proxy_run(&verbs->proxy);
    /* Also the barrier that keeps anyone from posting before its peer is ready to receive. */
    return wb_job_agree(job, starting, status, NULL, NULL, 0);
}

static wb_status attach(wb_engine *engine, int buffer_index, const wb_symmetric *memory,
                        wb_keys *keys)
{
    wb_verbs_proxy *verbs = (wb_verbs_proxy *)engine;
    /* This comes first, so that this rank counts keys like the others even if the rest fails. */
    WB_TRY(wb_proxy_attach(engine, buffer_index, memory, keys));
    WB_TRY(wb_register_buffer(&verbs->device.domain, &verbs->proxy.job->platform, memory->local,
                              memory->bytes, &verbs->regions[buffer_index]));
    keys->network_keys[0] = verbs->regions[buffer_index]->rkey;
    return WB_OK;
}

static void deregister(struct ibv_mr **region)
{
    if (*region)
        wb_verbs.ibv_dereg_mr(*region);
    *region = NULL;
}

/* The proxy posts nothing more for the buffer. Once it is deregistered, the adapter refuses the
 * work requests that were already posted. */
static void detach(wb_engine *engine, int buffer_index)
{
    wb_proxy_detach(engine, buffer_index);
    deregister(&((wb_verbs_proxy *)engine)->regions[buffer_index]);
}

static wb_status cut(const wb_engine *engine, int peer, int channel)
{
    const wb_verbs_proxy *verbs = (const wb_verbs_proxy *)engine;
    return wb_verbs_pair_cut(pair_to(verbs, peer, channel), &verbs->device);
}

static void explain(wb_engine *engine, int peer, int channel)
{
    wb_events_explain(&((wb_verbs_proxy *)engine)->device.events,
                      peer < 0 ? 0 : qp_number(engine, peer, channel));
}

static void stop(wb_engine *engine)
{
    wb_verbs_proxy *verbs = (wb_verbs_proxy *)engine;
    wb_poller_stop(&verbs->proxy.poller);
    for (int i = 0; verbs->links && i < verbs->proxy.queue_count; i++) {
        wb_verbs_pair_destroy(&verbs->links[i].pair);
        free(verbs->links[i].requests);
    }
    for (int buffer_index = 0; buffer_index < WBI_MAX_BUFFERS; buffer_index++)
        deregister(&verbs->regions[buffer_index]);
    deregister(&verbs->words_region);
    if (verbs->words)
        verbs->proxy.job->platform.ops->free_pinned(verbs->words);
    wb_verbs_device_close(&verbs->device);
    wb_proxy_close(&verbs->proxy);
    free(verbs->links);
    free(verbs->rank_infos);
    free(verbs);
}

const wb_engine_ops wb_verbs_engine = {.kind = WB_ENGINE_VERBS,
                                       .start = start,
                                       .queue = wb_proxy_send_queue,
                                       .attach = attach,
                                       .detach = detach,
                                       .cut = cut,
                                       .explain = explain,
                                       .stop = stop};
