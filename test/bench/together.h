/* Times all ranks of a GPU world at once. A gate kernel holds each rank's stream until all have
 * queued their work, and the time runs from the first gate's end to the last rank's end. */
#ifndef WB_TEST_BENCH_TOGETHER_H
#define WB_TEST_BENCH_TOGETHER_H

#include "bench/bench.h"

struct together_clock {
    uint64_t starts[WORLD_MAX_RANKS], ends[WORLD_MAX_RANKS], arrived;
};

static __global__ void hold_at_gate(const uint64_t *go, together_clock *clock, uint64_t round,
                                    int rank, int nranks)
{
    const uint64_t deadline = wb_clock_ns() + 2000000000;
    while (rank == 0 && wb_load64(go) < round && wb_clock_ns() < deadline) {
    }
    wb_rank_fetch_add(&clock->arrived, 1);
    while (wb_load64(&clock->arrived) < nranks * round && wb_clock_ns() < deadline) {
    }
    clock->starts[rank] = wb_clock_ns();
}

static __global__ void note_end(together_clock *clock, int rank)
{
    clock->ends[rank] = wb_clock_ns();
}

/* One for all ranks, which are threads. Every rank makes every call. */
struct together {
    static constexpr size_t EVICTED_BYTES = 512 << 20;
    together_clock *clock;
    uint64_t *go;
    char *evicted;
    double microseconds;

    void open(world_rank *rank)
    {
        if (rank->rank == 0) {
            clock = device_array<together_clock>(1);
            evicted = device_array<char>(EVICTED_BYTES);
            expect_cuda(cudaMallocHost(&go, sizeof *go));
            *go = 0;
        }
        world_meet(rank);
    }

    /* With `cold`, the cache holds nothing of use at the start. */
    template <class Enqueue> double time_once(world_rank *rank, bool cold, Enqueue enqueue)
    {
        const uint64_t round = *go + 1;
        if (rank->rank == 0 && cold)
            expect_cuda(cudaMemsetAsync(evicted, (int)round, EVICTED_BYTES, cudaStreamPerThread));
        finish_stream();
        world_meet(rank);
        hold_at_gate<<<1, 1, 0, cudaStreamPerThread>>>(go, clock, round, rank->rank, rank->nranks);
        enqueue();
        note_end<<<1, 1, 0, cudaStreamPerThread>>>(clock, rank->rank);
        world_meet(rank);
        if (rank->rank == 0)
            wb_store64(go, round);
        finish_stream();
        world_meet(rank);
        if (rank->rank == 0) {
            together_clock seen;
            copy_now(&seen, clock, sizeof seen);
            microseconds = double(*std::max_element(seen.ends, seen.ends + rank->nranks) -
                                  *std::min_element(seen.starts, seen.starts + rank->nranks)) /
                           1e3;
        }
        world_meet(rank);
        return microseconds;
    }

    template <class Enqueue> double time(world_rank *rank, bool cold, Enqueue enqueue)
    {
        return median_of([&] { return time_once(rank, cold, enqueue); });
    }
};

#endif
