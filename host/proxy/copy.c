#include "proxy/copy.h"

#include <stdlib.h>
#include <string.h>

#include <warpbell/primitives.h>

#include "error.h"
#include "topology.h"

/* So that one long copy does not keep the other queues waiting. */
enum { LONGEST_COPY_ON_CPU = 1 << 20 };

static uint32_t submit_on_cpu(wb_proxy *proxy, wb_proxy_queue *queue, const wb_request *request)
{
    char *target = wb_copy_target(proxy, queue->peer, request);
    const uint32_t bytes =
        request->bytes < LONGEST_COPY_ON_CPU ? request->bytes : LONGEST_COPY_ON_CPU;
    switch (request->kind) {
    case WB_REQUEST_WRITE:
        memcpy(target, request->local, bytes);
        break;
    case WB_REQUEST_READ:
        memcpy(request->local, target, bytes);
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
    return bytes;
}

static void progress_on_cpu(wb_proxy *proxy, wb_proxy_queue *queue)
{
    (void)proxy;
    queue->finished = queue->submitted;
}

static const wb_transport cpu_transport = {.submit = submit_on_cpu, .progress = progress_on_cpu};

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
    const bool on_gpu = wb_platform_is_gpu(&job->platform); /* then all ranks are */
    const wb_status opened = wb_proxy_open(&copier->proxy, job, &wb_copy_engine,
                                           on_gpu ? &wb_gpu_copy_transport : &cpu_transport);
    WB_TRY(wb_job_agree(job, "copy engine", opened, NULL, NULL, 0));
    if (on_gpu)
        WB_TRY(wb_gpu_copier_open(copier, job));
    return wb_job_agree(job, "copy engine", wb_proxy_run(&copier->proxy), NULL, NULL, 0);
}

static void detach(wb_engine *engine, int slot)
{
    wb_proxy_detach(engine, slot);
    wb_copier *copier = (wb_copier *)engine;
    wb_poller_pause(&copier->proxy.poller);
    wb_gpu_copier_drain(copier);
    wb_poller_resume(&copier->proxy.poller);
}

static void retire(wb_engine *engine)
{
    wb_gpu_copier_retire((wb_copier *)engine); /* a CPU rank's adds are atomic */
}

static void stop(wb_engine *engine)
{
    wb_copier *copier = (wb_copier *)engine;
    wb_poller_stop(&copier->proxy.poller);
    wb_gpu_copier_close(copier);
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
