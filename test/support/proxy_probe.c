#include "support/proxy_probe.h"

#include "comm/comm.h"
#include "engine/proxy/proxy.h"

static uint64_t discarded_writes;

static wb_proxy *proxy_of(const world_rank *rank)
{
    return (wb_proxy *)rank->comm->engine;
}

static uint32_t discard_request(wb_proxy *proxy, wb_proxy_queue *queue, const wb_request *request)
{
    (void)proxy, (void)queue;
    discarded_writes += request->kind == WB_REQUEST_WRITE;
    return request->bytes;
}

static void finish_all(wb_proxy *proxy, wb_proxy_queue *queue)
{
    (void)proxy;
    queue->finished = queue->submitted;
}

void proxy_discard_requests(world_rank *rank)
{
    static const wb_transport nothing = {.submit = discard_request, .progress = finish_all};
    world_pause_engine(rank, true);
    proxy_of(rank)->transport = &nothing;
    world_pause_engine(rank, false);
}

uint64_t proxy_discarded_writes(world_rank *rank)
{
    world_pause_engine(rank, true);
    const uint64_t count = discarded_writes;
    world_pause_engine(rank, false);
    return count;
}

clockid_t proxy_cpu_clock(const world_rank *rank)
{
    clockid_t clock = 0;
    expect(pthread_getcpuclockid(proxy_of(rank)->poller.thread, &clock) == 0);
    return clock;
}
