/* What the benchmarks share. CUDA C++. */
#ifndef WB_TEST_BENCH_H
#define WB_TEST_BENCH_H

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include <warpbell/device.h>

#include "support/world.h"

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
    if (!world_has_gpu()) {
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
