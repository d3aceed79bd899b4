/* What a MoE exchange cannot avoid: plain loops that wait for nothing, and get their tables from
 * the host. Both floors move the fewest rows between ranks. */
#ifndef WB_TEST_BENCH_MOE_FLOORS_H
#define WB_TEST_BENCH_MOE_FLOORS_H

#include "bench/moe_arrays.h"

constexpr int FLOOR_THREADS = 1024, FLOOR_PART = 128 /* vectors */;

/* Of vectors of eight BF16. */
struct vector_sum {
    float2 pairs[4] = {};

    __device__ void add(uint4 vector)
    {
        const uint32_t words[4] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
        for (int i = 0; i < 4; i++) {
            pairs[i].x += __uint_as_float(words[i] << 16);
            pairs[i].y += __uint_as_float(words[i] & 0xffff0000u);
        }
    }

    __device__ uint4 rounded() const
    {
        uint4 vector;
#pragma unroll
        for (int i = 0; i < 4; i++)
            ((__nv_bfloat162 *)&vector)[i] = __float22bfloat162_rn(pairs[i]);
        return vector;
    }
};

/* By expert, each rank loads a token once and stores it to each of its experts. It then sums each
 * token's rows and stores that sum at the token's rank, which sums those. */

/* One row, and the rows that are copied from it or summed into it. */
struct floor_entry {
    uint4 *one;
    int count;
    uint4 *many[TOP_K];
};

/* Calls `work` with an entry and this lane's first vector of a part, for all parts of the rows. */
template <int VECTORS, class Work>
__device__ void for_floor_parts(const floor_entry *entries, unsigned count, Work work)
{
    constexpr unsigned PARTS = (VECTORS + FLOOR_PART - 1) / FLOOR_PART;
    for (unsigned item = blockIdx.x + threadIdx.x / 32 * gridDim.x; item < count * PARTS;
         item += gridDim.x * FLOOR_THREADS / 32)
        work(entries[item / PARTS], item % PARTS * FLOOR_PART + threadIdx.x % 32);
}

template <int VECTORS>
__global__ void __launch_bounds__(FLOOR_THREADS)
    floor_copy(const floor_entry *entries, unsigned count)
{
    for_floor_parts<VECTORS>(entries, count, [](const floor_entry &entry, unsigned at) {
        uint4 values[4];
#pragma unroll
        for (int i = 0; i < 4; i++)
            if (at + 32 * i < VECTORS)
                values[i] = __ldg(entry.one + at + 32 * i);
        for (int k = 0, rows = entry.count; k < rows; k++) {
            uint4 *to = entry.many[k] + at;
#pragma unroll
            for (int i = 0; i < 4; i++)
                if (at + 32 * i < VECTORS)
                    __stcs(to + 32 * i, values[i]);
        }
    });
}

template <int VECTORS>
__global__ void __launch_bounds__(FLOOR_THREADS)
    floor_sum(const floor_entry *entries, unsigned count)
{
    static_assert(VECTORS % FLOOR_PART == 0);
    for_floor_parts<VECTORS>(entries, count, [](const floor_entry &entry, unsigned at) {
        vector_sum sums[4];
        for (int k = 0; k < entry.count; k++) {
            uint4 values[4];
#pragma unroll
            for (int i = 0; i < 4; i++)
                values[i] = __ldcs(entry.many[k] + at + 32 * i);
#pragma unroll
            for (int i = 0; i < 4; i++)
                sums[i].add(values[i]);
        }
        uint4 *to = entry.one + at;
#pragma unroll
        for (int i = 0; i < 4; i++)
            __stcg(to + 32 * i, sums[i].rounded());
    });
}

/* By rank, a token's rank stores it at each rank that wants it, and later fetches and sums those
 * rows. */

struct floor_pools {
    uint4 *of_rank[RANKS];
};

/* A token's row in each rank's pool, or -1. */
struct alignas(16) floor_places {
    int row[RANKS];
};

template <int VECTORS>
__global__ void __launch_bounds__(FLOOR_THREADS)
    floor_fan_out(floor_pools pools, const uint4 *__restrict__ x,
                  const floor_places *__restrict__ places, unsigned tokens)
{
#pragma unroll 2
    for (unsigned i = blockIdx.x * FLOOR_THREADS + threadIdx.x; i < tokens * VECTORS;
         i += gridDim.x * FLOOR_THREADS) {
        const floor_places to = places[i / VECTORS];
        const uint4 value = __ldg(x + i);
#pragma unroll
        for (int rank = 0; rank < RANKS; rank++)
            if (to.row[rank] >= 0)
                pools.of_rank[rank][(size_t)to.row[rank] * VECTORS + i % VECTORS] = value;
    }
}

template <int VECTORS>
__global__ void __launch_bounds__(FLOOR_THREADS)
    floor_fetch_and_sum(floor_pools pools, uint4 *__restrict__ out,
                        const floor_places *__restrict__ places, unsigned tokens)
{
    for (unsigned i = blockIdx.x * FLOOR_THREADS + threadIdx.x; i < tokens * VECTORS;
         i += gridDim.x * FLOOR_THREADS) {
        const floor_places from = places[i / VECTORS];
        uint4 values[RANKS] = {};
#pragma unroll
        for (int rank = 0; rank < RANKS; rank++)
            if (from.row[rank] >= 0)
                values[rank] =
                    __ldg(pools.of_rank[rank] + (size_t)from.row[rank] * VECTORS + i % VECTORS);
        vector_sum sum;
#pragma unroll
        for (int rank = 0; rank < RANKS; rank++)
            sum.add(values[rank]);
        out[i] = sum.rounded();
    }
}

#endif
