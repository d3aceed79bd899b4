/* What the benchmarks share. CUDA C++. */
#ifndef WB_TEST_BENCH_H
#define WB_TEST_BENCH_H

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <unistd.h>
#include <vector>

#include <warpbell/device.h>

#include "support/proxy_probe.h"

#define expect_cuda(call) expect((call) == cudaSuccess)

constexpr int REPEATS = 7;

template <class Sample> double median_of(Sample sample)
{
    sample(); /* warms up */
    std::vector<double> samples;
    for (int i = 0; i < REPEATS; i++)
        samples.push_back(sample());
    std::sort(samples.begin(), samples.end());
    return samples[REPEATS / 2];
}

inline double seconds_of(clockid_t clock)
{
    timespec now;
    clock_gettime(clock, &now);
    return double(now.tv_sec) + double(now.tv_nsec) / 1e9;
}

/* The share of a core that the rank's proxy takes while there is nothing to do. */
inline double idle_proxy_percent(const world_rank *rank)
{
    usleep(20000);
    const double cpu = seconds_of(proxy_cpu_clock(rank)), wall = seconds_of(CLOCK_MONOTONIC);
    usleep(500000);
    return 100 * (seconds_of(proxy_cpu_clock(rank)) - cpu) / (seconds_of(CLOCK_MONOTONIC) - wall);
}

inline void finish_stream()
{
    expect_cuda(cudaGetLastError());
    expect_cuda(cudaStreamSynchronize(cudaStreamPerThread));
}

inline void print_title(const char *title)
{
    cudaDeviceProp card;
    expect_cuda(cudaGetDeviceProperties(&card, 0));
    printf("\n%s. %s, median of %d.\n", title, card.name, REPEATS);
}

/* The process's exit status. */
inline int run_benchmark(const world &setup, void (*rank_main)(world_rank *),
                         world_outcome *outcome = nullptr)
{
    if (setup.gpu && !world_has_gpu()) {
        printf("Skipped: this benchmark needs a GPU.\n");
        exit(0);
    }
    const world_outcome result = world_run(&setup, rank_main);
    if (outcome)
        *outcome = result;
    if (*result.failure)
        fprintf(stderr, "%s\n", result.failure);
    return *result.failure != 0;
}

#endif
