/* What the benchmarks share. CUDA C++. */
#ifndef WB_TEST_BENCH_H
#define WB_TEST_BENCH_H

#include <cstdio>
#include <cstdlib>
#include <unistd.h>

#include <warpbell/device.h>

#include "bench/sampling.h"
#include "support/proxy_probe.h"

#define expect_cuda(call) expect((call) == cudaSuccess)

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
    const double cpu = proxy_cpu_seconds(rank), wall = seconds_of(CLOCK_MONOTONIC);
    usleep(500000);
    return 100 * (proxy_cpu_seconds(rank) - cpu) / (seconds_of(CLOCK_MONOTONIC) - wall);
}

inline void finish_stream()
{
    expect_cuda(cudaGetLastError());
    expect_cuda(cudaStreamSynchronize(cudaStreamPerThread));
}

inline void copy_now(void *to, const void *from, size_t bytes)
{
    expect_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, cudaStreamPerThread));
    finish_stream();
}

/* Zeroed, and never freed. */
template <class T> T *device_array(size_t count)
{
    T *array;
    expect_cuda(cudaMalloc(&array, count * sizeof(T)));
    expect_cuda(cudaMemsetAsync(array, 0, count * sizeof(T), cudaStreamPerThread));
    finish_stream();
    return array;
}

template <class T> void upload(T *to, const std::vector<T> &from)
{
    copy_now(to, from.data(), from.size() * sizeof(T));
}

inline void print_title(const char *title)
{
    cudaDeviceProp gpu;
    expect_cuda(cudaGetDeviceProperties(&gpu, 0));
    printf("\n%s. %s, median of %d.\n", title, gpu.name, REPEATS);
}

/* chart.awk reads titles, headings and rows by their columns. */
inline void print_heading(const char *peer, const char *more = "")
{
    printf("%-40s %10s %10s %8s %s\n", "", "Warpbell", peer, "ratio", more);
}

/* `theirs` is 0 where no peer ran. */
inline void print_row(const char *work, double ours, double theirs, const char *end = "\n")
{
    printf("%-40s %10.2f", work, ours);
    if (theirs)
        printf(" %10.2f %7.2fx", theirs, ours / theirs);
    printf("%s", end);
}

/* The process's exit status. */
inline int run_benchmark(world setup, void (*rank_main)(world_rank *),
                         world_outcome *outcome = nullptr)
{
    if (setup.gpu && !world_has_gpu()) {
        printf("Skipped: this benchmark needs a GPU.\n");
        exit(0);
    }
    setup.one_gpu = true;
    const world_outcome result = world_run(&setup, rank_main);
    if (outcome)
        *outcome = result;
    if (*result.failure)
        fprintf(stderr, "%s\n", result.failure);
    return *result.failure != 0;
}

#endif
