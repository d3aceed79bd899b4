/* MoE among 8 mapped ranks that run at once on one GPU, beside the floors: FP8 out, BF16 back.
 * A *pair* is a dispatch and a combine, eight times back to back on a warm cache. Larger batches
 * time each call alone on a cold one. Results are checked.
 *
 * bench_moe_together [SMS [TOKENS...]] gives each rank that many SMs, by default 16. */
#include <cuda_fp8.h>

#include <numeric>
#include <random>

#include <warpbell/moe.h>

#include "bench/moe_floors.h"
#include "bench/together.h"

constexpr int RANKS = 8, EXPERTS = 256, TOP_K = FLOOR_TOP_K, HIDDEN = 7168, SCALES = HIDDEN / 128,
              LOCAL = EXPERTS / RANKS, MOST_FOR_PAIRS = 128, MOST_PADDED = 128, PAIRS = 8,
              LARGEST_BOUND = 32768;
constexpr int BF16_VECTORS = HIDDEN / 8, FP8_VECTORS = (HIDDEN + 4 * SCALES) / 16;

struct variant {
    const char *name;
    wb_moe_layout layout;
    wb_moe_format format;
    wb_moe_sum sum;
    bool in_place;
    int bound; /* 0: the tokens */
};

constexpr variant VARIANTS[] = {
    {"by expert", WB_MOE_BY_EXPERT, WB_MOE_OPAQUE, WB_MOE_EARLY},
    {"by expert, under a bound of 32768", WB_MOE_BY_EXPERT, WB_MOE_OPAQUE, WB_MOE_EARLY, false,
     LARGEST_BOUND},
    {"by expert, in place", WB_MOE_BY_EXPERT, WB_MOE_OPAQUE, WB_MOE_EARLY, true},
    {"by rank", WB_MOE_BY_RANK, WB_MOE_OPAQUE, WB_MOE_EARLY},
    {"by rank, in place", WB_MOE_BY_RANK, WB_MOE_OPAQUE, WB_MOE_EARLY, true},
    {"by expert, quantised and weighted", WB_MOE_BY_EXPERT, WB_MOE_FP8, WB_MOE_WEIGHTED},
    {"padded, quantised and weighted", WB_MOE_PADDED, WB_MOE_FP8, WB_MOE_WEIGHTED},
};

/* A rank's arrays. The combine's rows are the tokens themselves, from a BF16 dispatch. */
struct arrays {
    std::vector<int64_t> ids;
    int64_t *topk_idx;
    __nv_bfloat16 *x, *rows, *out, *partial_sums;
    __nv_fp8_e4m3 *x8, *recv_x;
    float *scales, *recv_scales, *weights;
    int32_t *counts, *src_info;
    unsigned *errors;
};

static arrays every_rank[RANKS];
static together timer;
static int sms = 16;
static std::vector<int> batches = {1, 16, 128, 1024, 4096, 16384};

/* Small whole numbers, so that FP8 holds them and every sum is exact. */
static __global__ void make_tokens(__nv_bfloat16 *x, __nv_fp8_e4m3 *x8, float *scales,
                                   float *weights, unsigned rank)
{
    const size_t token = blockIdx.x;
    for (unsigned i = threadIdx.x; i < HIDDEN; i += blockDim.x) {
        const unsigned mixed = ((rank << 20) + blockIdx.x) * 2654435761u + i * 2246822519u;
        const float value = float(1 + ((mixed ^ mixed >> 15) * 2654435761u >> 20) % 15);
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

struct layer {
    world_rank *rank;
    arrays &own;
    const int most_tokens;
    const size_t most_rows;
    wb_moe *moe;
    wb_buffer x_buffer, rows_buffer;
    void *handle;
    size_t handle_bytes;

    explicit layer(world_rank *given)
        : rank(given), own(every_rank[given->rank]),
          most_tokens(*std::max_element(batches.begin(), batches.end())),
          most_rows(std::max<size_t>(most_tokens * TOP_K * 5 / 4,
                                     EXPERTS * std::min(most_tokens, MOST_PADDED)))
    {
        const wb_moe_config config = {sizeof config, EXPERTS, TOP_K, HIDDEN, LARGEST_BOUND, sms};
        expect_ok(wb_moe_create(rank->comm, &config, &moe));
        expect_ok(wb_alloc(rank->comm, (size_t)most_tokens * HIDDEN, &x_buffer));
        expect_ok(wb_alloc(rank->comm, most_rows * HIDDEN * 2, &rows_buffer));
        own.x8 = (__nv_fp8_e4m3 *)wb_buffer_ptr(rank->comm, x_buffer);
        own.rows = (__nv_bfloat16 *)wb_buffer_ptr(rank->comm, rows_buffer);
        own.x = device_array<__nv_bfloat16>((size_t)most_tokens * HIDDEN);
        own.out = device_array<__nv_bfloat16>((size_t)most_tokens * HIDDEN);
        own.partial_sums = device_array<__nv_bfloat16>((size_t)most_tokens * TOP_K * HIDDEN);
        own.recv_x = device_array<__nv_fp8_e4m3>(most_rows * FP8_VECTORS * 16);
        own.scales = device_array<float>(most_tokens * SCALES);
        own.recv_scales = device_array<float>(most_rows * SCALES);
        own.weights = device_array<float>(most_tokens * TOP_K);
        own.topk_idx = device_array<int64_t>(most_tokens * TOP_K);
        own.counts = device_array<int32_t>(LOCAL);
        own.src_info = device_array<int32_t>(most_rows);
        own.errors = device_array<unsigned>(1);
        handle = device_array<char>(handle_bytes = wb_moe_handle_bytes(moe));
        make_tokens<<<most_tokens, 256, 0, cudaStreamPerThread>>>(own.x, own.x8, own.scales,
                                                                  own.weights, rank->rank);
        std::mt19937 random(rank->rank);
        std::vector<int64_t> experts(EXPERTS);
        std::iota(experts.begin(), experts.end(), 0);
        for (int token = 0; token < most_tokens; token++) {
            std::shuffle(experts.begin(), experts.end(), random);
            own.ids.insert(own.ids.end(), experts.begin(), experts.begin() + TOP_K);
        }
        upload(own.topk_idx, own.ids);
        timer.open(rank);
    }

    void clear_sums(int tokens)
    {
        expect_cuda(cudaMemsetAsync(own.out, 0, (size_t)tokens * HIDDEN * 2, cudaStreamPerThread));
    }

    void expect_right_sums(int tokens, bool by_rank)
    {
        unsigned errors;
        check_sums<<<tokens, 256, 0, cudaStreamPerThread>>>(own.out, own.x, own.topk_idx, by_rank,
                                                            own.errors);
        copy_now(&errors, own.errors, sizeof errors);
        expect(!errors);
        expect_ok(wb_moe_status(moe, cudaStreamPerThread));
        world_meet(rank);
    }

    /* Returns the time of both, and prints it beside the floor's. */
    template <class Dispatch, class Combine>
    double report(const char *name, int tokens, double floor, Dispatch dispatch, Combine combine)
    {
        const bool pairs = tokens <= MOST_FOR_PAIRS;
        const double out = timer.time(rank, true, dispatch), back = timer.time(rank, true, combine);
        const double both = !pairs ? out + back : timer.time(rank, false, [&] {
            for (int i = 0; i < PAIRS; i++)
                dispatch(), combine();
        }) / PAIRS;
        if (rank->rank == 0)
            printf("%6d %-36s %9.1f %9.1f %9.1f %7.2f\n", tokens, name, out, back, both,
                   both / (floor ? floor : both));
        return both;
    }

    /* For each token that this rank wants, and for each of its own. */
    void list_floor_entries(int tokens, std::vector<floor_entry> lists[4])
    {
        std::vector<size_t> next(LOCAL + 1);
        for (const arrays &sender : every_rank)
            for (int i = 0; i < tokens * TOP_K; i++)
                if (sender.ids[i] / LOCAL == rank->rank)
                    next[sender.ids[i] % LOCAL + 1]++;
        std::partial_sum(next.begin(), next.end(), next.begin());
        for (size_t token = 0; token < (size_t)tokens; token++)
            for (const arrays &sender : every_rank) {
                const int64_t *ids = &sender.ids[token * TOP_K];
                uint4 *from = (uint4 *)sender.x + token * BF16_VECTORS;
                floor_entry fp8 = {from}, bf16 = {from},
                            home = {(uint4 *)own.out + token * BF16_VECTORS};
                uint4 *partial_sum = nullptr;
                for (int k = 0, seen = 0; k < TOP_K; seen |= 1 << ids[k++] / LOCAL) {
                    if (!(seen >> ids[k] / LOCAL & 1)) {
                        uint4 *place =
                            (uint4 *)sender.partial_sums + (token * TOP_K + k) * BF16_VECTORS;
                        home.many[home.count++] = place;
                        partial_sum = ids[k] / LOCAL == rank->rank ? place : partial_sum;
                    }
                    if (ids[k] / LOCAL != rank->rank)
                        continue;
                    const size_t row = next[ids[k] % LOCAL]++;
                    fp8.many[fp8.count++] = (uint4 *)own.recv_x + row * FP8_VECTORS;
                    bf16.many[bf16.count++] = (uint4 *)own.rows + row * BF16_VECTORS;
                }
                if (&sender == &own)
                    lists[3].push_back(home);
                if (!partial_sum)
                    continue;
                lists[0].push_back(fp8), lists[1].push_back(bf16);
                bf16.one = partial_sum;
                lists[2].push_back(bf16);
            }
    }

    double time_floor(int tokens)
    {
        std::vector<floor_entry> lists[4];
        floor_entry *entries[4];
        list_floor_entries(tokens, lists);
        for (int i = 0; i < 4; i++)
            upload(entries[i] = device_array<floor_entry>(lists[i].size() + 1), lists[i]);
        const auto run = [&](auto kernel, int list) {
            kernel<<<sms, FLOOR_THREADS, 0, cudaStreamPerThread>>>(entries[list],
                                                                   (unsigned)lists[list].size());
        };
        run(floor_copy<BF16_VECTORS>, 1);
        run(floor_sum<BF16_VECTORS>, 2);
        clear_sums(tokens);
        const double floor = report(
            "floor: pull, and push the sums", tokens, 0, [&] { run(floor_copy<FP8_VECTORS>, 0); },
            [&] { run(floor_sum<BF16_VECTORS>, 2), run(floor_sum<BF16_VECTORS>, 3); });
        expect_right_sums(tokens, false);
        return floor;
    }

    void time_variant(const variant &how, int tokens, double floor)
    {
        const cudaStream_t stream = cudaStreamPerThread;
        wb_moe_dispatch_args d = WB_MOE_INIT(wb_moe_dispatch_args);
        d.tokens = tokens, d.topk_idx = own.topk_idx, d.recv_count = own.counts;
        d.handle = handle, d.handle_bytes = handle_bytes, d.timeout_us = 5000000;
        d.shape = {.max_tokens = how.bound ? how.bound : tokens, .layout = how.layout};
        expect_ok(wb_moe_count(moe, &d, &d.shape, nullptr, stream));
        const size_t rows =
            how.layout == WB_MOE_PADDED ? (size_t)EXPERTS * tokens : d.shape.capacity;
        expect(rows <= most_rows);
        d.x = own.x, d.recv_x = own.rows, d.src_info = own.src_info;
        expect_ok(wb_moe_dispatch(moe, &d, WB_MOE_BOTH, stream));
        expect_cuda(cudaMemsetAsync(own.recv_x, 0, rows * HIDDEN, stream));
        clear_sums(tokens);

        d.format = how.format, d.recv_x = own.recv_x, d.recv_scales = own.recv_scales,
        d.src_info = nullptr;
        if (how.format == WB_MOE_OPAQUE)
            d.x = own.x8, d.row_bytes = HIDDEN, d.scales = own.scales, d.scale_words = SCALES;
        wb_moe_combine_args c = WB_MOE_INIT(wb_moe_combine_args);
        c.tokens = tokens, c.x = own.rows, c.handle = handle, c.out = own.out, c.shape = d.shape;
        c.sum = how.sum, c.topk_weights = how.sum == WB_MOE_WEIGHTED ? own.weights : nullptr;
        c.timeout_us = d.timeout_us;
        if (how.in_place)
            d.x_buffer = x_buffer, c.x_buffer = rows_buffer;
        report(
            how.name, tokens, floor,
            [&] { expect_ok(wb_moe_dispatch(moe, &d, WB_MOE_BOTH, stream)); },
            [&] { expect_ok(wb_moe_combine(moe, &c, WB_MOE_BOTH, stream)); });
        d.src_info = own.src_info;
        if (rows)
            check_rows<<<rows, 256, 0, stream>>>(d, own.rows, own.errors);
        expect_right_sums(tokens, how.layout == WB_MOE_BY_RANK);
    }
};

static void measure(world_rank *rank)
{
    layer moe(rank);
    if (rank->rank == 0) {
        char title[80];
        snprintf(title, sizeof title, "MoE, 8 mapped ranks at once on %d SMs each, microseconds",
                 sms);
        print_title(title);
        printf("%6s %-36s %9s %9s %9s %7s\n", "tokens", "", "dispatch", "combine", "pair/sum",
               "/ floor");
    }
    for (const int tokens : batches) {
        const double floor = moe.time_floor(tokens);
        for (const variant &how : VARIANTS)
            if ((how.layout != WB_MOE_PADDED || tokens <= MOST_PADDED) &&
                (!how.in_place || tokens > MOST_FOR_PAIRS))
                moe.time_variant(how, tokens, floor);
    }
    expect_ok(wb_moe_destroy(moe.moe));
}

int main(int argc, char **argv)
{
    if (argc > 1)
        sms = atoi(argv[1]);
    if (argc > 2)
        batches.clear();
    for (int i = 2; i < argc; i++)
        batches.push_back(atoi(argv[i]));
    const auto [fewest, most] = std::minmax_element(batches.begin(), batches.end());
    if (sms < 1 || *fewest < 1 || *most > LARGEST_BOUND) {
        fprintf(stderr, "Usage: %s [SMS [TOKENS...]], with 1 to %d tokens\n", argv[0],
                LARGEST_BOUND);
        return 2;
    }
    return run_benchmark({.nranks = RANKS, .gpu = true}, measure);
}
