#include "proxy/copy.h"

#include <stdlib.h>
#include <string.h>

#include <warpbell/primitives.h>

#include "error.h"
#include "topology.h"

static bool submit_on_cpu(wb_proxy *proxy, wb_proxy_queue *queue, const wb_request *request)
{
    char *target = wb_copy_target(proxy, queue->peer, request);
    switch (request->kind) {
    case WB_REQUEST_WRITE:
        memcpy(target, request->local, request->bytes);
        break;
    case WB_REQUEST_READ:
        memcpy(request->local, target, request->bytes);
        break;
    case WB_REQUEST_SET:
        if (request->bytes == 4)
            wb_store32(target, (uint32_t)request->value);
        else
            wb_store64(target, request->value);
        break;
    case WB_REQUEST_ADD:
        if (request->bytes == 4)
            wb_atomic_add32(target, (uint32_t)request->value);
        else
            wb_atomic_add64(target, request->value);
    }
    return true;
}

static void progress_on_cpu(wb_proxy *proxy, wb_proxy_queue *queue)
{
    (void)proxy;
    queue->finished = queue->submitted;
}

static const wb_transport *transport_for(const wb_platform *platform)
{
    static const wb_transport on_cpu = {.submit = submit_on_cpu, .progress = progress_on_cpu};
#ifdef WB_CUDA
    if (wb_platform_is_gpu(platform))
        return &wb_cuda_copy_transport;
#endif
    (void)platform;
    return &on_cpu;
}

static wb_status check_reach(const wb_cluster *cluster)
{
    int pair[2];
    if (!wb_find_queued_pair(cluster, WB_REACH_NONE, pair))
        return WB_OK;
    const wb_facts *a = &cluster->facts[pair[0]], *b = &cluster->facts[pair[1]];
    return wb_fail(WB_ERR_UNSUPPORTED, "ranks %d and %d %s", pair[0], pair[1],
                   a->machine != b->machine ? "are on different hosts"
                   : a->is_gpu != b->is_gpu ? "are a GPU rank and a CPU rank"
                                            : "have GPUs without peer access");
}

static wb_status start(wb_job *job, bool cpu_doorbells, wb_engine **engine)
{
    (void)cpu_doorbells;
    WB_TRY(check_reach(&job->cluster));
    wb_copier *copier = calloc(1, sizeof *copier);
    if (!copier)
        return wb_job_agree(job, "copy engine", wb_fail_nomem("the proxy"), NULL, NULL, 0);
    *engine = &copier->proxy.engine;
    copier->proxy.numa_node = wb_gpu_numa_node(&job->platform.gpu);
    copier->proxy.engine.link_flags = WB_LINK_MASKED_ADD;
    const wb_status opened =
        wb_proxy_open(&copier->proxy, job, &wb_copy_engine, transport_for(&job->platform));
    WB_TRY(wb_job_agree(job, "copy engine", opened, NULL, NULL, 0));
#ifdef WB_CUDA
    WB_TRY(wb_copy_streams_open(copier, job));
#endif
    return wb_job_agree(job, "copy engine", wb_proxy_run(&copier->proxy), NULL, NULL, 0);
}

static void detach(wb_engine *engine, int slot)
{
    wb_proxy_detach(engine, slot);
#ifdef WB_CUDA
    wb_copy_streams_wait((wb_copier *)engine);
#endif
}

static void retire(wb_engine *engine)
{
    (void)engine; /* a CPU rank's adds are atomic */
#ifdef WB_CUDA
    wb_copy_streams_retire((wb_copier *)engine);
#endif
}

static void stop(wb_engine *engine)
{
    wb_copier *copier = (wb_copier *)engine;
    wb_poller_stop(&copier->proxy.poller);
#ifdef WB_CUDA
    wb_copy_streams_close(copier);
#endif
    wb_proxy_close(&copier->proxy);
    free(copier);
}

const wb_engine_ops wb_copy_engine = {.kind = WB_ENGINE_COPY,
                                      .maps_queued_peers = true,
                                      .start = start,
                                      .queue = wb_proxy_send_queue,
                                      .attach = wb_proxy_attach,
                                      .detach = detach,
                                      .retire = retire,
                                      .stop = stop};
