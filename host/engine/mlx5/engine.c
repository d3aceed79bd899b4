/* The mlx5 engine: a ConnectX adapter consumes the queues itself. */
#include "engine/engine.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "engine/mlx5/cpu_doorbell.h"
#include "engine/qp_exchange.h"
#include "rdma/registration.h"

typedef struct mlx5_engine {
    wb_engine engine;
    const wb_job *job;
    wb_adapter adapter;
    wb_adapter_rank_info *rank_infos; /* every rank's */
    wb_queue_pairs queue_pairs;
    wb_poller cpu_doorbell_thread;
    int *first_pair; /* of each queued peer; its channels follow */
    struct ibv_mr *regions[WBI_MAX_BUFFERS];
} mlx5_engine;

static const char starting[] = "mlx5 engine";

static wb_queue_pair *pairs_to(const mlx5_engine *mlx5, int peer)
{
    return &mlx5->queue_pairs.pairs[mlx5->first_pair[peer]];
}

static void find_cut_words(const mlx5_engine *mlx5)
{
    const wb_job *job = mlx5->job;
    for (int peer = 0; peer < job->nranks; peer++)
        for (int channel = 0; wb_job_queues(job, peer) && channel < job->settings.channels;
             channel++)
            pairs_to(mlx5, peer)[channel].cut = wb_cut_word(job, peer, channel);
    if (mlx5->engine.link_flags & WBI_LINK_FLUSH_ARRIVALS)
        pairs_to(mlx5, job->rank)->cut = wb_cut_word(job, job->rank, 0);
}

static wb_status open_locally(mlx5_engine *mlx5, wb_doorbell doorbell)
{
    const wb_job *job = mlx5->job;
    mlx5->rank_infos = calloc((size_t)job->nranks, sizeof *mlx5->rank_infos);
    mlx5->first_pair = calloc((size_t)job->nranks, sizeof *mlx5->first_pair);
    if (!mlx5->rank_infos || !mlx5->first_pair)
        return wb_fail_nomem("the peers' adapters");
    int count = 0;
    for (int peer = 0; peer < job->nranks; peer++) {
        mlx5->first_pair[peer] = count;
        count += wb_job_queues(job, peer) ? job->settings.channels : 0;
    }
    mlx5->engine.link_flags = wb_arrival_flags(job);
    if (mlx5->engine.link_flags & WBI_LINK_FLUSH_ARRIVALS)
        mlx5->first_pair[job->rank] = count++;
    wb_port port;
    wb_queue_pairs *set = &mlx5->queue_pairs;
    WB_TRY(wb_port_choose(job, true, &port));
    WB_TRY(wb_adapter_open(&mlx5->adapter, &port));
    WB_TRY(wb_queue_pairs_create(set, count, (uint32_t)job->settings.queue_depth, doorbell));
    char where[WB_PORT_TEXT_BYTES];
    snprintf(mlx5->engine.summary, sizeof mlx5->engine.summary,
             "%s; %s ring %s doorbells; queues in %s%s", wb_port_text(&port, where),
             set->cpu_doorbell ? "host threads" : "kernels", count ? set->uars.kind : "no",
             set->queues.on_device && wb_platform_is_gpu(&job->platform) ? "GPU memory"
                                                                         : "host memory",
             set->queues.as_dmabuf ? " as a dma-buf" : "");
    if (!set->cpu_doorbell)
        return WB_OK;
    mlx5->engine.link_flags |= WBI_LINK_CPU_DOORBELL;
    find_cut_words(mlx5);
    return wb_cpu_doorbell_start(&mlx5->cpu_doorbell_thread, set);
}

static uint32_t qp_number(const wb_engine *engine, int peer, int channel)
{
    return pairs_to((const mlx5_engine *)engine, peer)[channel].queue.sq.qpn;
}

static wb_status connect_peer(const wb_engine *engine, int peer, const uint32_t *remote_qpns,
                              int channels)
{
    const mlx5_engine *mlx5 = (const mlx5_engine *)engine;
    const wb_adapter_rank_info *remote = &mlx5->rank_infos[peer];
    wb_path path;
    WB_TRY(wb_adapter_find_path(&mlx5->adapter, &mlx5->job->settings, &remote->address, &path));
    /* Counts queued peers alone: those of one rail may all have even ranks. A kernel that uses one
     * channel to all peers, and one that uses all channels to one, then both fill a bond. */
    const int nth_peer = mlx5->first_pair[peer] / channels;
    for (int channel = 0; channel < channels; channel++)
        WB_TRY(wb_queue_pair_connect(&mlx5->adapter, &pairs_to(mlx5, peer)[channel],
                                     remote_qpns[channel], remote, path,
                                     (uint32_t)(nth_peer + channel)));
    return WB_OK;
}

static const wb_qp_connector connector = {qp_number, connect_peer};

static wb_status start(wb_job *job, bool cpu_doorbells, wb_engine **engine)
{
    mlx5_engine *mlx5 = calloc(1, sizeof *mlx5);
    if (!mlx5)
        return wb_job_agree(job, starting, wb_fail_nomem("the engine"), NULL, NULL,
                            sizeof(wb_adapter_rank_info));
    *engine = &mlx5->engine;
    mlx5->engine.ops = &wb_mlx5_engine;
    mlx5->job = job;
    mlx5->queue_pairs.adapter = &mlx5->adapter;
    mlx5->queue_pairs.platform = &job->platform;
    const bool automatic = job->settings.doorbell == WB_DOORBELL_AUTO;
    const wb_status opened =
        open_locally(mlx5, automatic && cpu_doorbells ? WB_DOORBELL_CPU : job->settings.doorbell);
    wb_adapter_rank_info mine = wb_adapter_rank_info_of(&mlx5->adapter);
    mine.allows_cpu_doorbell = automatic && !mlx5->queue_pairs.cpu_doorbell;
    WB_TRY(wb_job_agree(job, starting, opened, &mine, mlx5->rank_infos, sizeof mine));
    bool masked_add = true;
    for (int rank = 0; mlx5->rank_infos && rank < job->nranks; rank++) {
        const wb_adapter_rank_info *theirs = &mlx5->rank_infos[rank];
        masked_add &= theirs->masked_add32;
        mlx5->engine.link_flags |= theirs->relaxed_only_keys ? WBI_LINK_STRONG_ORDER : 0;
        mlx5->engine.link_flags |= theirs->places_out_of_order ? WBI_LINK_UNORDERED_WRITES : 0;
        mlx5->engine.cpu_doorbells_may_help |= theirs->allows_cpu_doorbell;
    }
    mlx5->engine.link_flags |= masked_add ? WBI_LINK_MASKED_ADD : 0;
    if (job->settings.chaos >= 0)
        wb_warn_once("WB_CHAOS does nothing to the mlx5 engine; choose another with WB_ENGINE");
    /* Also the barrier that keeps anyone from posting before its peer is ready to receive. */
    return wb_job_agree(job, starting, wb_qp_exchange(job, *engine, &connector), NULL, NULL, 0);
}

static wb_send_queue send_queue(const wb_engine *engine, int peer, int channel)
{
    return pairs_to((const mlx5_engine *)engine, peer)[channel].queue;
}

static wb_status attach(wb_engine *engine, int buffer_index, const wb_symmetric *memory,
                        wb_keys *keys)
{
    mlx5_engine *mlx5 = (mlx5_engine *)engine;
    WB_TRY(wb_register_buffer(&mlx5->adapter.domain, &mlx5->job->platform, memory->local,
                              memory->bytes, &mlx5->regions[buffer_index]));
    *keys = (wb_keys){.lkey = mlx5->regions[buffer_index]->lkey,
                      .rkey = mlx5->regions[buffer_index]->rkey};
    return WB_OK;
}

static void detach(wb_engine *engine, int buffer_index)
{
    mlx5_engine *mlx5 = (mlx5_engine *)engine;
    if (mlx5->regions[buffer_index])
        wb_verbs.ibv_dereg_mr(mlx5->regions[buffer_index]);
    mlx5->regions[buffer_index] = NULL;
}

static wb_status cut(const wb_engine *engine, int peer, int channel)
{
    const mlx5_engine *mlx5 = (const mlx5_engine *)engine;
    const wb_queue_pair *pair = &pairs_to(mlx5, peer)[channel];
    return wb_adapter_modify(&mlx5->adapter, pair->qp, wb_command_2err_qp(pair->queue.sq.qpn));
}

static void explain(wb_engine *engine, int peer, int channel)
{
    mlx5_engine *mlx5 = (mlx5_engine *)engine;
    if (peer >= 0)
        wb_queue_pair_explain(&mlx5->adapter, &pairs_to(mlx5, peer)[channel]);
    wb_events_explain(&mlx5->adapter.events, peer < 0 ? 0 : qp_number(engine, peer, channel));
}

static void stop(wb_engine *engine)
{
    mlx5_engine *mlx5 = (mlx5_engine *)engine;
    wb_poller_stop(&mlx5->cpu_doorbell_thread);
    wb_queue_pairs_destroy(&mlx5->queue_pairs);
    for (int buffer_index = 0; buffer_index < WBI_MAX_BUFFERS; buffer_index++)
        detach(engine, buffer_index);
    wb_adapter_close(&mlx5->adapter);
    free(mlx5->first_pair);
    free(mlx5->rank_infos);
    free(mlx5);
}

const wb_engine_ops wb_mlx5_engine = {.kind = WB_ENGINE_MLX5,
                                      .start = start,
                                      .queue = send_queue,
                                      .attach = attach,
                                      .detach = detach,
                                      .cut = cut,
                                      .explain = explain,
                                      .stop = stop};
