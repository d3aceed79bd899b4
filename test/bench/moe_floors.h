/* What a MoE exchange by expert cannot avoid: plain loops that wait for nothing, and get their
 * tables from the host. Each rank loads a token once and stores it to each of its experts. It then
 * sums each token's rows and stores that sum at the token's rank, which sums those. */
#ifndef WB_TEST_BENCH_MOE_FLOORS_H
#define WB_TEST_BENCH_MOE_FLOORS_H

#include <cuda_bf16.h>

constexpr int FLOOR_THREADS = 1024, FLOOR_TOP_K = 8, FLOOR_PART = 128 /* vectors */;

/* One row, and the rows that are copied from it or summed into it. */
struct floor_entry {
    uint4 *one;
    int count;
    uint4 *many[FLOOR_TOP_K];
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
        float2 sums[4][4] = {};
        for (int k = 0; k < entry.count; k++) {
            uint4 values[4];
#pragma unroll
            for (int i = 0; i < 4; i++)
                values[i] = __ldcs(entry.many[k] + at + 32 * i);
#pragma unroll
            for (int i = 0; i < 16; i++) {
                const uint32_t pair = ((const uint32_t *)values)[i];
                sums[i / 4][i % 4].x += __uint_as_float(pair << 16);
                sums[i / 4][i % 4].y += __uint_as_float(pair & 0xffff0000u);
            }
        }
        uint4 *to = entry.one + at;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            uint4 rounded;
#pragma unroll
            for (int pair = 0; pair < 4; pair++)
                ((__nv_bfloat162 *)&rounded)[pair] = __float22bfloat162_rn(sums[i][pair]);
            __stcg(to + 32 * i, rounded);
        }
    });
}

#endif
