/* The verbs engine: the proxy posts the queues' requests on ordinary RC queue pairs. */
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "engine/verbs/transport.h"
#include "platform/numa_node.h"
#include "rdma/port_choice.h"
#include "rdma/registration.h"

enum { MOST_IN_FLIGHT = 256 }; /* on one link; the rest wait in the kernels' queue */

/* The words of the links that were made at one time. */
typedef struct wb_verbs_words {
    struct wb_verbs_words *next;
    void *pinned;
    struct ibv_mr *regions[WBI_MAX_ADAPTERS];
} wb_verbs_words;

static const char starting[] = "verbs engine";

static wb_status add_words(wb_verbs_proxy *verbs, size_t bytes)
{
    wb_verbs_words *words = calloc(1, sizeof *words);
    if (!words)
        return wb_fail_nomem("the queue pairs");
    words->next = verbs->words;
    verbs->words = words;
    WB_TRY(wb_numa_allocate_pinned(&verbs->proxy.job->platform, verbs->proxy.numa_node, bytes,
                                   &words->pinned));
    for (int nth = 0; nth < verbs->device_count; nth++) {
        const wb_domain *domain = &verbs->devices[nth].domain;
        words->regions[nth] =
            wb_verbs.ibv_reg_mr_iova2(domain->pd, words->pinned, bytes, (uint64_t)words->pinned,
                                      IBV_ACCESS_LOCAL_WRITE | wb_domain_ordering(domain));
        if (!words->regions[nth])
            return wb_fail_errno(errno, "cannot register %zu bytes of host memory (see ulimit -l)",
                                 bytes);
    }
    return WB_OK;
}

static wb_status open_queues(wb_proxy *proxy, int first)
{
    wb_verbs_proxy *verbs = (wb_verbs_proxy *)proxy;
    const int each = (proxy->queue_count + verbs->device_count - 1) / verbs->device_count;
    if (each > verbs->devices->max_queue_pairs)
        return wb_fail(WB_ERR_UNSUPPORTED,
                       "%s has at most %d queue pairs, and this rank needs %d; lower WB_CHANNELS",
                       verbs->devices->port.adapter, verbs->devices->max_queue_pairs, each);
    const size_t link_words = verbs->ring_size + 8; /* the sink has a cache line */
    WB_TRY(add_words(verbs, (size_t)(proxy->queue_count - first) * link_words * sizeof(uint64_t)));
    for (int i = first; i < proxy->queue_count; i++) {
        wb_verbs_link *link = &verbs->links[i];
        link->adapter = wb_engine_adapter_of(&proxy->engine, proxy->queues[i].channel);
        link->words = (uint64_t *)verbs->words->pinned + (size_t)(i - first) * link_words;
        link->words_key = verbs->words->regions[link->adapter]->lkey;
        link->requests = calloc(verbs->ring_size, sizeof *link->requests);
        if (!link->requests)
            return wb_fail_nomem("the queue pairs");
        WB_TRY(wb_verbs_pair_create(&link->pair, &verbs->devices[link->adapter], verbs->ring_size));
    }
    return WB_OK;
}

static const wb_transport transport = {wb_verbs_submit, wb_verbs_progress, NULL, open_queues};

static wb_status open_locally(wb_verbs_proxy *verbs, const wb_job *job, wb_verbs_adapters *mine)
{
    wb_port ports[WBI_MAX_ADAPTERS];
    WB_TRY(wb_port_choose(job, false, ports));
    const int count = wb_port_choose_second(job, false, ports), depth = job->settings.queue_depth;
    verbs->proxy.engine.tried_two_adapters = count > 1;
    for (; mine->count < count; mine->count++) {
        WB_TRY(wb_verbs_device_open(&verbs->devices[mine->count], &ports[mine->count]));
        mine->on[mine->count] = verbs->devices[mine->count].rank_info;
    }
    verbs->proxy.numa_node = ports->numa_node;
    verbs->proxy.engine.link_flags = wb_arrival_flags(job);
    WB_TRY(wb_proxy_open(&verbs->proxy, job, &wb_verbs_engine, &transport));
    /* An inline put would become a SET, which needs a READ before it (see describe_word). */
    verbs->proxy.engine.link_flags &= ~(uint32_t)WBI_LINK_INLINE_PUTS;
    verbs->ring_size = (uint32_t)(depth < MOST_IN_FLIGHT ? depth : MOST_IN_FLIGHT);
    verbs->rank_infos = calloc((size_t)job->nranks, sizeof *verbs->rank_infos);
    verbs->links = calloc((size_t)verbs->proxy.most_queues + 1, sizeof *verbs->links);
    return verbs->rank_infos && verbs->links ? wb_proxy_run(&verbs->proxy)
                                             : wb_fail_nomem("the queue pairs");
}

static void summarise(wb_verbs_proxy *verbs)
{
    wb_engine *engine = &verbs->proxy.engine;
    char first[WB_PORT_TEXT_BYTES], second[WB_PORT_TEXT_BYTES];
    snprintf(engine->summary, sizeof engine->summary, "%s%s%s; a proxy thread posts%s",
             wb_port_text(&verbs->devices[0].port, first), engine->has_two_adapters ? " and " : "",
             engine->has_two_adapters ? wb_port_text(&verbs->devices[1].port, second) : "",
             verbs->devices->rank_info.relaxed_keys
                 ? "; keys may be relaxed, so peers read before they signal"
                 : "");
}

static wb_status start(wb_job *job, bool cpu_doorbells, wb_engine **engine)
{
    (void)cpu_doorbells;
    wb_verbs_adapters mine = {0};
    wb_verbs_proxy *verbs = calloc(1, sizeof *verbs);
    if (!verbs)
        return wb_job_agree(job, starting, wb_fail_nomem("the engine"), NULL, NULL, sizeof mine);
    *engine = &verbs->proxy.engine;
    verbs->proxy.engine.ops = &wb_verbs_engine;
    const wb_status opened = open_locally(verbs, job, &mine);
    WB_TRY(wb_job_agree(job, starting, opened, &mine, verbs->rank_infos, sizeof mine));
    (*engine)->has_two_adapters = true;
    for (int rank = 0; verbs->rank_infos && rank < job->nranks; rank++)
        (*engine)->has_two_adapters &= verbs->rank_infos[rank].count > 1;
    verbs->device_count = 1 + (*engine)->has_two_adapters;
    summarise(verbs);
    return WB_OK;
}

static const wb_verbs_link *link_to(const wb_engine *engine, int peer, int channel)
{
    const wb_verbs_proxy *verbs = (const wb_verbs_proxy *)engine;
    return &verbs->links[verbs->proxy.first_queue[peer] + channel];
}

static uint32_t qp_number(const wb_engine *engine, int peer, int channel)
{
    return link_to(engine, peer, channel)->pair.qp->qp_num;
}

static wb_status connect_links(wb_engine *engine, int peer, const uint32_t *remote_qpns)
{
    const wb_verbs_proxy *verbs = (const wb_verbs_proxy *)engine;
    const wb_job *job = verbs->proxy.job;
    for (int channel = 0; channel < wb_engine_channels(job, peer); channel++) {
        const wb_verbs_link *link = link_to(engine, peer, channel);
        const wb_verbs_device *device = &verbs->devices[link->adapter];
        const wb_verbs_rank_info *remote = &verbs->rank_infos[peer].on[link->adapter];
        wb_path path;
        WB_TRY(wb_path_find(&device->port, &job->settings, &remote->address, &path));
        WB_TRY(wb_verbs_pair_connect(&link->pair, device, remote_qpns[channel], remote, &path));
    }
    return WB_OK;
}

static wb_status attach(wb_engine *engine, int buffer_index, const wb_symmetric *memory,
                        wb_keys *keys)
{
    wb_verbs_proxy *verbs = (wb_verbs_proxy *)engine;
    /* This comes first, so that this rank counts keys like the others even if the rest fails. */
    WB_TRY(wb_proxy_attach(engine, buffer_index, memory, keys));
    for (int nth = 0; nth < verbs->device_count; nth++) {
        struct ibv_mr **region = &verbs->regions[nth][buffer_index];
        WB_TRY(wb_register_buffer(&verbs->devices[nth].domain, &verbs->proxy.job->platform,
                                  memory->local, memory->bytes, region));
        keys->network_keys[nth] = (*region)->rkey;
    }
    return WB_OK;
}

static void deregister(wb_verbs_proxy *verbs, int buffer_index)
{
    for (int nth = 0; nth < WBI_MAX_ADAPTERS; nth++)
        wb_deregister(&verbs->regions[nth][buffer_index]);
}

/* The proxy posts nothing more for the buffer. Once it is deregistered, the adapter refuses the
 * work requests that were already posted. */
static void detach(wb_engine *engine, int buffer_index)
{
    wb_proxy_detach(engine, buffer_index);
    deregister((wb_verbs_proxy *)engine, buffer_index);
}

static wb_status cut(const wb_engine *engine, int peer, int channel)
{
    const wb_verbs_link *link = link_to(engine, peer, channel);
    return wb_verbs_pair_cut(&link->pair,
                             &((const wb_verbs_proxy *)engine)->devices[link->adapter]);
}

static void explain(wb_engine *engine, int peer, int channel)
{
    wb_verbs_proxy *verbs = (wb_verbs_proxy *)engine;
    for (int nth = 0; nth < verbs->device_count; nth++)
        if (peer < 0 || nth == wb_engine_adapter_of(engine, channel))
            wb_events_explain(&verbs->devices[nth].events,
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
        deregister(verbs, buffer_index);
    for (wb_verbs_words *words; (words = verbs->words); free(words)) {
        verbs->words = words->next;
        for (int nth = 0; nth < WBI_MAX_ADAPTERS; nth++)
            wb_deregister(&words->regions[nth]);
        verbs->proxy.job->platform.ops->free_pinned(words->pinned);
    }
    for (int nth = 0; nth < WBI_MAX_ADAPTERS; nth++)
        wb_verbs_device_close(&verbs->devices[nth]);
    wb_proxy_close(&verbs->proxy);
    free(verbs->links);
    free(verbs->rank_infos);
    free(verbs);
}

const wb_engine_ops wb_verbs_engine = {.kind = WB_ENGINE_VERBS,
                                       .start = start,
                                       .create_links = wb_proxy_create_links,
                                       .link_number = qp_number,
                                       .connect_links = connect_links,
                                       .queue = wb_proxy_send_queue,
                                       .attach = attach,
                                       .detach = detach,
                                       .cut = cut,
                                       .explain = explain,
                                       .stop = stop};
