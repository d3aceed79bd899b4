/* The mlx5 engine: a ConnectX adapter consumes the queues itself. */
#include "engine/engine.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "engine/mlx5/cpu_doorbell.h"
#include "rdma/registration.h"

typedef struct rank_info {
    wb_adapter_rank_info on[WBI_MAX_ADAPTERS];
    int32_t adapters;
} rank_info;

typedef struct mlx5_engine {
    wb_engine engine;
    const wb_job *job;
    int adapter_count;
    wb_adapter adapters[WBI_MAX_ADAPTERS];
    wb_queue_pairs queue_pairs[WBI_MAX_ADAPTERS];
    struct ibv_mr *regions[WBI_MAX_ADAPTERS][WBI_MAX_BUFFERS];
    rank_info *rank_infos; /* every rank's */
    wb_queue_pair **pairs; /* by peer, then channel */
    uint32_t connected_peers;
    wb_poller cpu_doorbell_thread;
} mlx5_engine;

static const char starting[] = "mlx5 engine";

static wb_queue_pair **pair_to(const mlx5_engine *mlx5, int peer, int channel)
{
    return &mlx5->pairs[peer * mlx5->job->settings.channels + channel];
}

static wb_status open_adapter(mlx5_engine *mlx5, int nth, const wb_port *port, wb_doorbell doorbell)
{
    const wb_job *job = mlx5->job;
    wb_queue_pairs *set = &mlx5->queue_pairs[nth];
    *set = (wb_queue_pairs){.adapter = &mlx5->adapters[nth],
                            .platform = &job->platform,
                            .depth = (uint32_t)job->settings.queue_depth};
    WB_TRY(wb_adapter_open(&mlx5->adapters[nth], port));
    WB_TRY(wb_queue_pairs_open(set, wb_engine_most_queues(job), doorbell));
    mlx5->adapter_count++;
    return WB_OK;
}

static wb_status open_locally(mlx5_engine *mlx5, wb_doorbell doorbell)
{
    const wb_job *job = mlx5->job;
    mlx5->rank_infos = calloc((size_t)job->nranks, sizeof *mlx5->rank_infos);
    mlx5->pairs =
        calloc((size_t)job->nranks * (size_t)job->settings.channels, sizeof(wb_queue_pair *));
    if (!mlx5->rank_infos || !mlx5->pairs)
        return wb_fail_nomem("the peers' adapters");
    mlx5->engine.link_flags = wb_arrival_flags(job);
    wb_port ports[WBI_MAX_ADAPTERS];
    WB_TRY(wb_port_choose(job, true, ports));
    const int count = wb_port_choose_second(job, true, ports);
    mlx5->engine.tried_two_adapters = count > 1;
    for (int nth = 0; nth < count; nth++)
        WB_TRY(open_adapter(mlx5, nth, &ports[nth], doorbell));
    wb_queue_pairs *sets = mlx5->queue_pairs;
    sets[0].cpu_doorbell = sets[1].cpu_doorbell |= sets[0].cpu_doorbell;
    if (!sets->cpu_doorbell)
        return WB_OK;
    mlx5->engine.link_flags |= WBI_LINK_CPU_DOORBELL;
    return wb_cpu_doorbell_start(&mlx5->cpu_doorbell_thread, sets);
}

/* What one adapter needs or lacks holds for all links. */
static void heed(wb_engine *engine, const wb_adapter_rank_info *theirs)
{
    engine->link_flags &= theirs->masked_atomics ? ~0u : ~(uint32_t)WBI_LINK_MASKED_ATOMICS;
    engine->link_flags |= theirs->relaxed_only_keys ? WBI_LINK_STRONG_ORDER : 0;
    engine->link_flags |= theirs->places_out_of_order ? WBI_LINK_UNORDERED_WRITES : 0;
    engine->cpu_doorbells_may_help |= theirs->allows_cpu_doorbell;
}

static void summarise(mlx5_engine *mlx5)
{
    const wb_queue_pairs *set = mlx5->queue_pairs;
    char first[WB_PORT_TEXT_BYTES], second[WB_PORT_TEXT_BYTES];
    const bool two = mlx5->engine.has_two_adapters;
    snprintf(mlx5->engine.summary, sizeof mlx5->engine.summary,
             "%s%s%s; %s ring %s doorbells; queues in %s%s",
             wb_port_text(&mlx5->adapters[0].port, first), two ? " and " : "",
             two ? wb_port_text(&mlx5->adapters[1].port, second) : "",
             set->cpu_doorbell ? "host threads" : "kernels",
             set->uars.count ? set->uars.kind : "no",
             set->uars.count && !set->on_host && wb_platform_is_gpu(set->platform) ? "GPU memory"
                                                                                   : "host memory",
             set->as_dmabuf ? " as a dma-buf" : "");
}

static wb_status start(wb_job *job, bool cpu_doorbells, wb_engine **engine)
{
    rank_info mine = {0};
    mlx5_engine *mlx5 = calloc(1, sizeof *mlx5);
    if (!mlx5)
        return wb_job_agree(job, starting, wb_fail_nomem("the engine"), NULL, NULL, sizeof mine);
    *engine = &mlx5->engine;
    mlx5->engine.ops = &wb_mlx5_engine;
    mlx5->job = job;
    const bool automatic = job->settings.doorbell == WB_DOORBELL_AUTO;
    const wb_status opened =
        open_locally(mlx5, automatic && cpu_doorbells ? WB_DOORBELL_CPU : job->settings.doorbell);
    for (; mine.adapters < mlx5->adapter_count; mine.adapters++) {
        mine.on[mine.adapters] = wb_adapter_rank_info_of(&mlx5->adapters[mine.adapters]);
        mine.on[mine.adapters].allows_cpu_doorbell = automatic && !mlx5->queue_pairs->cpu_doorbell;
    }
    WB_TRY(wb_job_agree(job, starting, opened, &mine, mlx5->rank_infos, sizeof mine));
    mlx5->engine.link_flags |= WBI_LINK_MASKED_ATOMICS;
    mlx5->engine.big_endian_results = mlx5->adapters->caps.big_endian_results;
    mlx5->engine.has_two_adapters = true;
    for (int rank = 0; mlx5->rank_infos && rank < job->nranks; rank++) {
        const rank_info *theirs = &mlx5->rank_infos[rank];
        mlx5->engine.has_two_adapters &= theirs->adapters > 1;
        for (int nth = 0; nth < theirs->adapters; nth++)
            heed(&mlx5->engine, &theirs->on[nth]);
    }
    mlx5->adapter_count = 1 + mlx5->engine.has_two_adapters;
    summarise(mlx5);
    if (job->settings.chaos >= 0)
        wb_warn_once("WB_CHAOS does nothing to the mlx5 engine; choose another with WB_ENGINE");
    return WB_OK;
}

static wb_status create_on(mlx5_engine *mlx5, int adapter, const int *peers, int count)
{
    const wb_job *job = mlx5->job;
    int queues = 0;
    for (int i = 0; i < count; i++)
        for (int channel = adapter; channel < wb_engine_channels(job, peers[i]);
             channel += mlx5->adapter_count)
            queues++;
    if (!queues)
        return WB_OK;
    WB_TRY(wb_queue_pairs_add(&mlx5->queue_pairs[adapter], queues));
    wb_queue_pair *next = mlx5->queue_pairs[adapter].chunks->pairs;
    for (int i = 0; i < count; i++)
        for (int channel = adapter; channel < wb_engine_channels(job, peers[i]);
             channel += mlx5->adapter_count) {
            next->cut = wb_cut_word(job, peers[i], channel);
            *pair_to(mlx5, peers[i], channel) = next++;
        }
    return WB_OK;
}

static wb_status create_links(wb_engine *engine, const int *peers, int count)
{
    mlx5_engine *mlx5 = (mlx5_engine *)engine;
    wb_status status = WB_OK;
    wb_poller_pause(&mlx5->cpu_doorbell_thread);
    for (int adapter = 0; adapter < mlx5->adapter_count && status == WB_OK; adapter++)
        status = create_on(mlx5, adapter, peers, count);
    wb_poller_resume(&mlx5->cpu_doorbell_thread);
    return status;
}

static wb_send_queue send_queue(const wb_engine *engine, int peer, int channel)
{
    return (*pair_to((const mlx5_engine *)engine, peer, channel))->queue;
}

static uint32_t qp_number(const wb_engine *engine, int peer, int channel)
{
    return send_queue(engine, peer, channel).sq.qpn;
}

static wb_status connect_links(wb_engine *engine, int peer, const uint32_t *remote_qpns)
{
    mlx5_engine *mlx5 = (mlx5_engine *)engine;
    /* Counts queued peers alone: those of one rail may all have even ranks. A kernel that uses one
     * channel to all peers, and one that uses all channels to one, then both fill a bond. */
    const uint32_t nth_peer = mlx5->connected_peers;
    mlx5->connected_peers += wb_job_queues(mlx5->job, peer);
    for (int nth = 0; nth < mlx5->adapter_count && nth < wb_engine_channels(mlx5->job, peer);
         nth++) {
        const wb_adapter *adapter = &mlx5->adapters[nth];
        const wb_adapter_rank_info *remote = &mlx5->rank_infos[peer].on[nth];
        wb_path path;
        WB_TRY(wb_adapter_find_path(adapter, &mlx5->job->settings, &remote->address, &path));
        for (int channel = nth; channel < wb_engine_channels(mlx5->job, peer);
             channel += mlx5->adapter_count)
            WB_TRY(wb_queue_pair_connect(adapter, *pair_to(mlx5, peer, channel),
                                         remote_qpns[channel], remote, path,
                                         nth_peer + (uint32_t)(channel / mlx5->adapter_count)));
    }
    return WB_OK;
}

static wb_status attach(wb_engine *engine, int buffer_index, const wb_symmetric *memory,
                        wb_keys *keys)
{
    mlx5_engine *mlx5 = (mlx5_engine *)engine;
    for (int nth = 0; nth < mlx5->adapter_count; nth++) {
        struct ibv_mr **region = &mlx5->regions[nth][buffer_index];
        WB_TRY(wb_register_buffer(&mlx5->adapters[nth].domain, &mlx5->job->platform, memory->local,
                                  memory->bytes, region));
        keys->lkey[nth] = (*region)->lkey;
        keys->rkey[nth] = (*region)->rkey;
    }
    return WB_OK;
}

static void detach(wb_engine *engine, int buffer_index)
{
    for (int nth = 0; nth < WBI_MAX_ADAPTERS; nth++)
        wb_deregister(&((mlx5_engine *)engine)->regions[nth][buffer_index]);
}

static wb_status cut(const wb_engine *engine, int peer, int channel)
{
    const mlx5_engine *mlx5 = (const mlx5_engine *)engine;
    const wb_queue_pair *pair = *pair_to(mlx5, peer, channel);
    return wb_adapter_modify(&mlx5->adapters[wb_engine_adapter_of(engine, channel)], pair->qp,
                             wb_command_2err_qp(pair->queue.sq.qpn));
}

static void explain(wb_engine *engine, int peer, int channel)
{
    mlx5_engine *mlx5 = (mlx5_engine *)engine;
    for (int nth = 0; nth < mlx5->adapter_count; nth++) {
        if (peer >= 0 && nth != wb_engine_adapter_of(engine, channel))
            continue;
        if (peer >= 0)
            wb_queue_pair_explain(&mlx5->adapters[nth], *pair_to(mlx5, peer, channel));
        wb_events_explain(&mlx5->adapters[nth].events,
                          peer < 0 ? 0 : qp_number(engine, peer, channel));
    }
}

static void stop(wb_engine *engine)
{
    mlx5_engine *mlx5 = (mlx5_engine *)engine;
    wb_poller_stop(&mlx5->cpu_doorbell_thread);
    for (int nth = 0; nth < WBI_MAX_ADAPTERS; nth++)
        wb_queue_pairs_destroy(&mlx5->queue_pairs[nth]);
    for (int buffer_index = 0; buffer_index < WBI_MAX_BUFFERS; buffer_index++)
        detach(engine, buffer_index);
    for (int nth = 0; nth < WBI_MAX_ADAPTERS; nth++)
        wb_adapter_close(&mlx5->adapters[nth]);
    free((void *)mlx5->pairs);
    free(mlx5->rank_infos);
    free(mlx5);
}

const wb_engine_ops wb_mlx5_engine = {.kind = WB_ENGINE_MLX5,
                                      .start = start,
                                      .create_links = create_links,
                                      .link_number = qp_number,
                                      .connect_links = connect_links,
                                      .queue = send_queue,
                                      .attach = attach,
                                      .detach = detach,
                                      .cut = cut,
                                      .explain = explain,
                                      .stop = stop};
