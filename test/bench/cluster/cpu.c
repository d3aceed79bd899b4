#include <string.h>
#include <time.h>

#include "bench/cluster/device.h"
#include "bench/cluster/fail.h"

static void *allocate(size_t bytes)
{
    return host_array(bytes, 1);
}

static void copy(void *to, const void *from, size_t bytes)
{
    memcpy(to, from, bytes);
}

static void leave_as_calls(recording *calls)
{
    (void)calls;
}

static double now_us(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}

static double time_calls(const recording *calls, wb_comm *comm, wb_team team)
{
    calls->enqueue(calls->arg); /* untimed, to keep in step with any GPU ranks */
    must(wb_stream_barrier(comm, team, NULL));
    const double start = now_us();
    calls->enqueue(calls->arg);
    return now_us() - start;
}

device open_cpu(void)
{
    return (device){.identity = {.name = "CPU"},
                    .allocate = allocate,
                    .release = free,
                    .copy = copy,
                    .record = leave_as_calls,
                    .forget = leave_as_calls,
                    .time = time_calls};
}
