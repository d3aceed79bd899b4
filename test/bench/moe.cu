/* MoE dispatch and combine among 8 ranks on one GPU: FP8 out, BF16 back. Each phase of each rank
 * runs alone on the whole GPU, between two events, after 512 MiB of memset. Results are checked.
 *
 * bench_moe [mapped] leaves out the queued route. */
#include <cuda_bf16.h>
#include <cuda_fp8.h>

#include <numeric>
#include <random>

#include <warpbell/moe.h>

#include "bench/bench.h"

constexpr int RANKS = 8, EXPERTS = 256, TOP_K = 8, HIDDEN = 7168, MAX_TOKENS = 128, PHASES = 4;
constexpr size_t LOCAL = EXPERTS / RANKS, ROWS = LOCAL * RANKS * MAX_TOKENS,
                 EVICTED_BYTES = 512 << 20;

struct results {
    std::vector<double> microseconds[PHASES + 1]; /* the last is an empty kernel's */
    void *evicted;
};

static results shared;

/* Every expert passes its tokens through, undoing the quantisation. */
static __global__ void run_experts(wb_moe_dispatch_args d, __nv_bfloat16 *out)
{
    const size_t expert = blockIdx.y, capacity = RANKS * MAX_TOKENS;
    for (size_t row = blockIdx.x; row < (size_t)d.recv_count[expert]; row += gridDim.x)
        for (size_t i = threadIdx.x; i < HIDDEN; i += blockDim.x) {
            const size_t at = (expert * capacity + row) * HIDDEN + i;
            const float scale =
                ((float *)d.recv_scales)[(expert * (HIDDEN / 128) + i / 128) * capacity + row];
            out[at] = (float)((__nv_fp8_e4m3 *)d.recv_x)[at] * scale;
        }
}

static __global__ void do_nothing()
{
}

static uint64_t wqes_so_far()
{
    const model_counters counters = model_read_counters(-1);
    return counters.writes + counters.inline_writes + counters.atomics + counters.reads;
}

struct layer {
    world_rank *rank;
    wb_moe *moe;
    wb_moe_dispatch_args dispatch = WB_MOE_INIT(wb_moe_dispatch_args);
    wb_moe_combine_args combine = WB_MOE_INIT(wb_moe_combine_args);
    cudaEvent_t start, end;
    std::mt19937 random;
    std::vector<__nv_bfloat16> x;
    std::vector<float> weights;

    explicit layer(world_rank *own) : rank(own), random(own->rank)
    {
        /* All SMs, as on a GPU of its own: the ranks take turns here. */
        const wb_moe_config config = {sizeof config, EXPERTS, TOP_K, HIDDEN, MAX_TOKENS, INT32_MAX};
        expect_ok(wb_moe_create(rank->comm, &config, &moe));
        dispatch.format = WB_MOE_FP8;
        dispatch.timeout_us = combine.timeout_us = 10000000;
        dispatch.x = device_array<__nv_bfloat16>(MAX_TOKENS * HIDDEN);
        dispatch.topk_idx = device_array<int64_t>(MAX_TOKENS * TOP_K);
        dispatch.handle = combine.handle = device_array<char>(wb_moe_handle_bytes(moe));
        dispatch.recv_x = device_array<char>(ROWS * HIDDEN);
        dispatch.recv_scales = device_array<float>(ROWS * HIDDEN / 128);
        dispatch.recv_count = device_array<int32_t>(LOCAL);
        dispatch.src_info = device_array<int32_t>(ROWS);
        dispatch.layout_range = device_array<int64_t>(EXPERTS);
        combine.x = device_array<__nv_bfloat16>(ROWS * HIDDEN);
        combine.topk_weights = device_array<float>(MAX_TOKENS * TOP_K);
        combine.out = device_array<__nv_bfloat16>(MAX_TOKENS * HIDDEN);
        expect_cuda(cudaEventCreate(&start));
        expect_cuda(cudaEventCreate(&end));
    }

    void draw_inputs(int tokens)
    {
        std::uniform_real_distribution<float> uniform(0.5f, 1.5f);
        std::vector<int64_t> ids, experts(EXPERTS);
        std::iota(experts.begin(), experts.end(), 0);
        x.resize((size_t)tokens * HIDDEN);
        weights.resize((size_t)tokens * TOP_K);
        std::generate(x.begin(), x.end(), [&] { return uniform(random); });
        std::generate(weights.begin(), weights.end(), [&] { return uniform(random); });
        for (int token = 0; token < tokens; token++) {
            std::shuffle(experts.begin(), experts.end(), random);
            ids.insert(ids.end(), experts.begin(), experts.begin() + TOP_K);
        }
        dispatch.tokens = combine.tokens = tokens;
        upload((__nv_bfloat16 *)dispatch.x, x);
        upload((int64_t *)dispatch.topk_idx, ids);
        upload((float *)combine.topk_weights, weights);
    }

    void launch(int phase)
    {
        const wb_moe_phases half = phase % 2 ? WB_MOE_RECEIVE : WB_MOE_SEND;
        if (phase == PHASES)
            do_nothing<<<1, 1, 0, cudaStreamPerThread>>>();
        else if (phase < 2)
            expect_ok(wb_moe_dispatch(moe, &dispatch, half, cudaStreamPerThread));
        else
            expect_ok(wb_moe_combine(moe, &combine, half, cudaStreamPerThread));
    }

    /* The model is held while a send is timed, and left to finish before anything else is. */
    void time_alone(int phase, bool counts)
    {
        const bool holds_model = rank->setup->model && phase % 2 == 0;
        float milliseconds;
        if (holds_model)
            world_pause_engine(rank, true);
        expect_cuda(cudaMemsetAsync(shared.evicted, phase + 1, EVICTED_BYTES, cudaStreamPerThread));
        expect_cuda(cudaEventRecord(start, cudaStreamPerThread));
        launch(phase);
        expect_cuda(cudaEventRecord(end, cudaStreamPerThread));
        finish_stream();
        expect_cuda(cudaEventElapsedTime(&milliseconds, start, end));
        if (counts)
            shared.microseconds[phase].push_back(milliseconds * 1e3);
        if (holds_model)
            world_pause_engine(rank, false);
        world_drain(rank);
    }

    void check_output()
    {
        std::vector<__nv_bfloat16> out(x.size());
        expect_ok(wb_moe_status(moe, cudaStreamPerThread));
        expect_cuda(
            cudaMemcpy(out.data(), combine.out, out.size() * sizeof out[0], cudaMemcpyDefault));
        for (size_t i = 0; i < out.size(); i++) {
            const float *first = &weights[i / HIDDEN * TOP_K];
            const float expected = (float)x[i] * std::accumulate(first, first + TOP_K, 0.0f);
            expect(fabsf((float)out[i] - expected) < expected * 0.075f); /* E4M3 has 3 bits */
        }
    }

    void run_round(int tokens, bool counts)
    {
        draw_inputs(tokens);
        for (int phase = 0; phase <= PHASES; phase++) {
            if (phase == 2)
                run_experts<<<dim3(32, LOCAL), 256, 0, cudaStreamPerThread>>>(
                    dispatch, (__nv_bfloat16 *)combine.x);
            finish_stream();
            for (int turn = 0; turn < RANKS; turn++) {
                world_meet(rank);
                if (turn == rank->rank)
                    time_alone(phase, counts);
            }
            world_meet(rank);
        }
        check_output();
    }
};

static void print_row(int tokens, double wqes)
{
    double sum = 0;
    printf("%6d", tokens);
    for (int phase = 0; phase <= PHASES; phase++) {
        std::vector<double> &samples = shared.microseconds[phase];
        std::sort(samples.begin(), samples.end());
        if (phase == PHASES)
            printf(" %8.1f", sum);
        printf(" %8.1f", samples[samples.size() / 2]);
        sum += samples[samples.size() / 2];
        samples.clear();
    }
    printf(" %8.0f\n", wqes);
}

static void measure(world_rank *rank)
{
    const bool queued = rank->setup->model, prints = rank->rank == 0;
    layer moe(rank);
    if (prints) {
        shared.evicted = device_array<char>(EVICTED_BYTES);
        print_title(queued ? "MoE, 7 of 8 ranks queued on the model adapter, microseconds"
                           : "MoE, 8 mapped ranks, microseconds");
        printf("%6s %17s %17s %8s %8s %8s\n%6s %8s %8s %8s %8s %8s %8s %8s\n", "", "dispatch",
               "combine", "", "empty", "WQEs", "tokens", "send", "receive", "send", "receive",
               "sum", "kernel", "a rank");
    }
    for (int tokens : {1, 16, MAX_TOKENS}) {
        moe.run_round(tokens, false);
        world_meet(rank);
        const uint64_t before = queued ? wqes_so_far() : 0;
        for (int round = 0; round < REPEATS; round++)
            moe.run_round(tokens, true);
        world_meet(rank);
        if (prints)
            print_row(tokens, queued ? double(wqes_so_far() - before) / REPEATS / RANKS : 0);
    }
    expect_ok(wb_moe_destroy(moe.moe));
}

int main(int argc, char **)
{
    static const model_config model = {.adapters = RANKS};
    const world mapped = {.nranks = RANKS, .gpu = true};
    const world queued = {
        .nranks = RANKS, .gpu = true, .engine = "mlx5", .model = &model, .channels = 1};
    return run_benchmark(mapped, measure) || (argc == 1 && run_benchmark(queued, measure));
}
