/* The shape of bench_moe_together, a rank's arrays, and the kernels that fill and check them. */
#ifndef WB_TEST_BENCH_MOE_ARRAYS_H
#define WB_TEST_BENCH_MOE_ARRAYS_H

#include <cuda_bf16.h>
#include <cuda_fp8.h>

#include <warpbell/moe.h>

#include "bench/bench.h"
#include "bench/moe_workload.h"

constexpr int RANKS = 8, EXPERTS = 256, TOP_K = 8, HIDDEN = 7168, SCALES = HIDDEN / 128,
              LOCAL = EXPERTS / RANKS;
constexpr int BF16_VECTORS = HIDDEN / 8, FP8_VECTORS = (HIDDEN + 4 * SCALES) / 16;

static __global__ void make_tokens(__nv_bfloat16 *x, __nv_fp8_e4m3 *x8, float *scales,
                                   float *weights, int rank)
{
    const size_t token = blockIdx.x;
    for (unsigned i = threadIdx.x; i < HIDDEN; i += blockDim.x) {
        const float value = token_value(rank, token, i);
        x[token * HIDDEN + i] = value;
        x8[token * HIDDEN + i] = __nv_fp8_e4m3(value / 2);
        scales[token * SCALES + i / 128] = 2;
        weights[token * TOP_K + i % TOP_K] = 1;
    }
}

static __global__ void check_rows(wb_moe_dispatch_args d, const __nv_bfloat16 *rows,
                                  unsigned *errors)
{
    const size_t row = blockIdx.x, padded = RANKS * (size_t)d.shape.max_tokens;
    for (size_t i = threadIdx.x; i < HIDDEN && d.src_info[row] >= 0; i += blockDim.x) {
        const float wanted = rows[row * HIDDEN + i],
                    scale =
                        ((float *)d.recv_scales)[d.shape.layout == WB_MOE_PADDED
                                                     ? (row / padded * SCALES + i / 128) * padded +
                                                           row % padded
                                                     : row * SCALES + i / 128];
        if (!(fabsf(float(((__nv_fp8_e4m3 *)d.recv_x)[row * HIDDEN + i]) * scale - wanted) <=
              wanted / 15))
            *errors = 1;
    }
}

static __global__ void check_sums(const __nv_bfloat16 *out, const __nv_bfloat16 *x,
                                  const int64_t *ids, bool by_rank, unsigned *errors)
{
    unsigned ranks = 0;
    for (int k = 0; k < TOP_K; k++)
        ranks |= 1u << ids[blockIdx.x * TOP_K + k] / LOCAL;
    for (size_t i = blockIdx.x * (size_t)HIDDEN + threadIdx.x;
         i < (blockIdx.x + 1) * (size_t)HIDDEN; i += blockDim.x)
        if (float(out[i]) != float(x[i]) * (by_rank ? __popc(ranks) : TOP_K))
            *errors = 1;
}

/* The combine's rows are the tokens themselves, from a BF16 dispatch. */
struct arrays {
    std::vector<int64_t> ids;
    int64_t *topk_idx;
    wb_buffer x8_buffer, rows_buffer;
    __nv_bfloat16 *x, *rows, *out, *partial_sums;
    __nv_fp8_e4m3 *x8, *recv_x;
    float *scales, *recv_scales, *weights;
    int32_t *counts, *src_info;
    unsigned *errors;
    size_t most_rows;

    void allocate(world_rank *rank, size_t tokens, size_t room_for_rows)
    {
        most_rows = room_for_rows;
        expect_ok(wb_alloc(rank->comm, tokens * HIDDEN, &x8_buffer));
        expect_ok(wb_alloc(rank->comm, most_rows * HIDDEN * 2, &rows_buffer));
        x8 = (__nv_fp8_e4m3 *)wb_buffer_ptr(rank->comm, x8_buffer);
        rows = (__nv_bfloat16 *)wb_buffer_ptr(rank->comm, rows_buffer);
        x = device_array<__nv_bfloat16>(tokens * HIDDEN);
        out = device_array<__nv_bfloat16>(tokens * HIDDEN);
        partial_sums = device_array<__nv_bfloat16>(tokens * TOP_K * HIDDEN);
        recv_x = device_array<__nv_fp8_e4m3>(most_rows * FP8_VECTORS * 16);
        scales = device_array<float>(tokens * SCALES);
        recv_scales = device_array<float>(most_rows * SCALES);
        weights = device_array<float>(tokens * TOP_K);
        topk_idx = device_array<int64_t>(tokens * TOP_K);
        counts = device_array<int32_t>(LOCAL);
        src_info = device_array<int32_t>(most_rows);
        errors = device_array<unsigned>(1);
        make_tokens<<<tokens, 256, 0, cudaStreamPerThread>>>(x, x8, scales, weights, rank->rank);
        finish_stream();
    }

    void route(const moe_routing &routing, int rank, size_t tokens)
    {
        ids.resize(tokens * TOP_K);
        for (size_t token = 0; token < tokens; token++)
            choose_experts(&routing, rank, token, &ids[token * TOP_K]);
        upload(topk_idx, ids);
    }

    void clear_sums(size_t tokens)
    {
        expect_cuda(cudaMemsetAsync(out, 0, tokens * HIDDEN * 2, cudaStreamPerThread));
    }

    /* Also fails if check_rows has. */
    void expect_right_sums(int tokens, bool by_rank)
    {
        unsigned wrong;
        check_sums<<<tokens, 256, 0, cudaStreamPerThread>>>(out, x, topk_idx, by_rank, errors);
        copy_now(&wrong, errors, sizeof wrong);
        expect(!wrong);
    }
};

/* The ranks are threads, so the floors can reach each other's arrays. */
static arrays every_rank[RANKS];

#endif
