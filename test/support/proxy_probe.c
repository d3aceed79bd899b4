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

static double seconds_on(clockid_t clock)
{
    struct timespec time;
    expect(clock_gettime(clock, &time) == 0);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

double proxy_cpu_seconds(const world_rank *rank)
{
    const pid_t helper = proxy_helper_pid(rank);
    clockid_t of_thread = 0, of_helper = 0;
    expect(pthread_getcpuclockid(proxy_of(rank)->poller.thread, &of_thread) == 0);
    expect(!helper || clock_getcpuclockid(helper, &of_helper) == 0);
    return seconds_on(of_thread) + (helper ? seconds_on(of_helper) : 0);
}

pid_t proxy_helper_pid(const world_rank *rank)
{
    const wb_helper *helper = &proxy_of(rank)->helper;
    return helper->has_process ? helper->process.pid : 0;
}
