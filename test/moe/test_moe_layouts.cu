/* Every layout, format and option against the reference, in small batches and in large ones that go
 * round short rings many times. One wb_moe serves them all, in any order. */
#include <stdlib.h>

#include "moe/moe_mixes.h"
#include "moe/moe_rank.h"
#include "support/kernels.h"
#include "support/worlds.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))

enum { SMALL = 20, LARGE = 150, SHORT_RINGS = 1, RINGS = 400000 };

typedef struct row {
    const char *name;
    world setup;
    int local_experts, top_k, hidden, ring_bytes, max_sms;
} row;

static const model_config two_adapters = {.adapters = 2, .seed = 7},
                          four_adapters = {.adapters = 4, .seed = 11};

static const row rows[] = {
    {"one rank", {.nranks = 1}, 3, 4, 4360, RINGS},
    {"two ranks, mapped", {.nranks = 2}, 16, 32, 136, RINGS, 4},
    {"two ranks, mapped, the shortest rings", {.nranks = 2}, 2, 3, 2056, SHORT_RINGS, 1},
    {"three processes, mapped", {.nranks = 3, .processes = true}, 2, 4, 264, RINGS},
    {"eight ranks, mapped, chaos", {.nranks = 8, .settings = {"WB_CHAOS=3"}}, 2, 8, 72, RINGS},
    {"three ranks, proxy, chaos",
     {.nranks = 3, .engine = "copy", .settings = {"WB_CHAOS=5"}},
     2,
     4,
     136,
     RINGS,
     4},
    {"2+2, proxy, the shortest rings",
     {.nranks = 4, .engine = "copy", .hosts = "aabb"},
     2,
     3,
     40,
     SHORT_RINGS,
     5},
    {"3+5, proxy, chaos",
     {.nranks = 8, .engine = "copy", .hosts = "abababbb", .settings = {"WB_CHAOS=9"}},
     1,
     4,
     72,
     RINGS,
     4},
    {"4x2, proxy with short queues",
     {.nranks = 8, .engine = "copy", .hosts = "aabbccdd", .queue_depth = 64},
     1,
     5,
     72,
     RINGS,
     4},
    {"two ranks, adapter",
     {.nranks = 2, .engine = "mlx5", .model = &two_adapters},
     3,
     4,
     520,
     RINGS,
     4},
    {"2+2, adapter",
     {.nranks = 4, .engine = "mlx5", .hosts = "abab", .model = &four_adapters},
     2,
     4,
     264,
     RINGS,
     4},
    {"3+5, adapter",
     {.nranks = 8, .engine = "mlx5", .hosts = "aaabbbbb", .model = &four_adapters},
     1,
     4,
     40,
     RINGS,
     4},
    {"4x2, adapter",
     {.nranks = 8, .engine = "mlx5", .hosts = "abcdabcd", .model = &four_adapters},
     1,
     3,
     40,
     RINGS,
     4},
    {"1+2, verbs, chaos",
     {.nranks = 3,
      .engine = "verbs",
      .hosts = "abb",
      .model = &two_adapters,
      .settings = {"WB_CHAOS=13"}},
     2,
     4,
     136,
     RINGS,
     4},
#ifdef WB_LIBFABRIC
    {"2+2, fabric", {.nranks = 4, .engine = "fabric", .hosts = "aabb"}, 2, 4, 136, RINGS, 4},
#endif
};

static void count_first(moe_exchange *one)
{
    const moe_rank *self = one->owner;
    const moe_shape view = reference_view(&self->shape, &one->batch);
    int32_t counts[64], wanted_counts[64];
    const moe_totals wanted = reference_count(&self->shape, &one->batch, wanted_counts);
    wb_moe_dispatch_args args = one->dispatch;
    wb_moe_shape exact;
    args.shape.max_tokens = args.shape.capacity = 0;
    expect_ok(wb_moe_count(self->moe, &args, &exact, counts, self->stream));
    expect(exact.max_tokens == (wanted.most_tokens > SMALL ? wanted.most_tokens : SMALL + 1));
    expect(exact.capacity == (exact.layout == WB_MOE_PADDED ? 0 : wanted.rows));
    expect(memcmp(counts, wanted_counts, (size_t)reference_local_experts(&view) * 4) == 0);
    if (one->batch.routing != ROUTE_WITH_REPEATS)
        expect((size_t)wanted.rows <= wb_moe_most_rows(self->moe, &one->dispatch));
}

static void enqueue(moe_exchange *one, bool in_halves)
{
    expect_ok(moe_dispatch(one, in_halves ? WB_MOE_SEND : WB_MOE_BOTH));
    if (in_halves)
        expect_ok(moe_dispatch(one, WB_MOE_RECEIVE));
    expect_ok(moe_combine(one, in_halves ? WB_MOE_SEND : WB_MOE_BOTH));
    if (in_halves)
        expect_ok(moe_combine(one, WB_MOE_RECEIVE));
}

/* From a graph on a GPU. */
static void run_again(moe_exchange *one)
{
#ifdef __CUDACC__
    const moe_rank *self = one->owner;
    if (self->rank->setup->gpu) {
        const cudaStream_t stream = (cudaStream_t)self->stream;
        cudaGraph_t captured;
        cudaGraphExec_t graph;
        world_meet(self->rank); /* making a graph may wait for other ranks' kernels */
        expect(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal) == cudaSuccess);
        enqueue(one, false);
        expect(cudaStreamEndCapture(stream, &captured) == cudaSuccess);
        expect(cudaGraphInstantiate(&graph, captured, 0) == cudaSuccess);
        expect(cudaGraphUpload(graph, stream) == cudaSuccess);
        kernels_finish(self->rank);
        world_meet(self->rank);
        expect(cudaGraphLaunch(graph, stream) == cudaSuccess);
        kernels_finish(self->rank);
        world_meet(self->rank);
        expect(cudaGraphExecDestroy(graph) == cudaSuccess &&
               cudaGraphDestroy(captured) == cudaSuccess);
        world_meet(self->rank);
        return;
    }
#endif
    enqueue(one, false);
}

/* The second run must repeat every byte of the first, sums too, on any number of SMs. */
static void run_twice(moe_exchange *one, moe_batch batch)
{
    const moe_rank *self = one->owner;
    moe_load(one, batch);
    if (batch.seed % 4 == 0 && !batch.replay)
        count_first(one);
    enqueue(one, (batch.seed + (uint64_t)self->shape.rank) % 3 == 0);
    moe_check_combined(one);

    const size_t sums_bytes =
        (size_t)(one->wanted.base + one->wanted.bytes - (char *)one->wanted.out);
    void *first_sums = malloc(sums_bytes);
    expect(first_sums);
    memcpy(first_sums, one->wanted.out, sums_bytes);
    moe_load(one, batch);
    memcpy(one->wanted.out, first_sums, sums_bytes);
    free(first_sums);
    one->dispatch.max_sms = one->combine.max_sms = (int64_t)(batch.seed % 3);
    run_again(one);
    moe_check_dispatched(one);
}

/* Each batch's handle is replayed after the next batch, as a backward pass would. */
static void try_row(world_rank *rank)
{
    const row *given = (const row *)rank->setup->arg;
    wb_moe_config config =
        moe_config_of(given->local_experts * rank->nranks, given->top_k, given->hidden, LARGE);
    config.small_tokens = SMALL;
    config.ring_bytes = (size_t)given->ring_bytes;
    config.max_sms = given->max_sms;
    moe_rank self;
    moe_open_for_rows(&self, rank, config, 2, moe_rows_for_mixes(&config, rank->nranks, LARGE));
    expect(wb_moe_small_tokens(self.moe) == SMALL);
    for (uint64_t i = 0; i < 2 * MOE_LAYOUTS * MOE_FORMATS; i++) {
        const uint64_t seed = (uint64_t)(given - rows) * 1000 + i;
        moe_batch batch = moe_mixed_batch(&self.shape, seed, i % 2 ? LARGE : SMALL);
        batch.tokens = i == 7 || i == 8 ? 0 : batch.tokens;
        run_twice(&self.exchanges[i % 2], batch);
        if (i % 3 == 1)
            moe_round_trip(&self.exchanges[(i + 1) % 2],
                           moe_replay_of(self.exchanges[(i + 1) % 2].batch));
    }
    expect_ok(moe_status(&self));
    expect_ok(wb_comm_status(rank->comm));
    moe_close(&self);
}

static void row_matches_the_reference(void **state)
{
    world setup = ((const row *)*state)->setup;
    setup.arg = *state;
    setup.processes &= PROXIES_IN_PROCESSES; /* ThreadSanitizer sees no order across processes */
    assert_world_everywhere(setup, try_row);
}

/* An argument is a pattern for the tests to run. */
int main(int argc, char **argv)
{
    struct CMUnitTest tests[COUNT(rows)];
    memset(tests, 0, sizeof tests);
    for (size_t i = 0; i < COUNT(rows); i++) {
        tests[i].name = rows[i].name;
        tests[i].test_func = row_matches_the_reference;
        tests[i].initial_state = (void *)&rows[i];
    }
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
