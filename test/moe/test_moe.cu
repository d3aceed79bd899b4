/* Dispatch and combine against the reference, over shapes, formats, routings and routes. */
#include <stdlib.h>

#include "moe/moe_rank.h"
#include "support/worlds.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))

typedef struct shape {
    int experts, top_k, hidden, max_tokens, max_sms;
} shape;

/* The shapes of a row share a world, since starting one is what costs time on a GPU. */
typedef struct row {
    const char *name;
    world setup;
    shape shapes[4];
} row;

static const model_config two_adapters = {.adapters = 2, .seed = 7},
                          three_adapters = {.adapters = 3, .seed = 11};

static const row rows[] = {
    {"one rank",
     {.nranks = 1},
     {{16, 16, 3584, 4}, {1, 1, 8, 1}, {6, 3, 1032, 40, 1}, {4, 2, 16392, 2}}},
    {"two ranks, mapped",
     {.nranks = 2},
     {{16, 8, 7168, 4}, {32, 16, 2880, 3, 3}, {2, 1, 136, 300}, {1200, 6, 24, 5, 1}}},
    {"three ranks, mapped", {.nranks = 3}, {{12, 6, 2880, 5}, {48, 16, 200, 9, 1}}},
    {"eight ranks, mapped",
     {.nranks = 8},
     {{16, 8, 7168, 2}, {256, 8, 136, 16, 16}, {8, 2, 3584, 3, 3}}},
    {"three processes, mapped", {.nranks = 3, .processes = true}, {{12, 4, 3584, 4}}},
    {"two ranks, proxy",
     {.nranks = 2, .engine = "copy"},
     {{8, 4, 7168, 4}, {32, 16, 1032, 6, 3}, {2, 1, 8, 1}}},
    {"three ranks, proxy with short queues",
     {.nranks = 3, .engine = "copy", .queue_depth = 64},
     {{24, 8, 264, 48}, {6, 2, 2880, 4, 1}}},
    {"three processes, mapped and proxy",
     {.nranks = 3, .processes = true, .engine = "copy", .hosts = "aba"},
     {{12, 4, 2880, 4}, {24, 7, 72, 20, 3}}},
    {"two ranks, adapter",
     {.nranks = 2, .engine = "mlx5", .model = &two_adapters},
     {{8, 4, 7168, 3}, {32, 16, 3584, 2, 3}}},
    {"three ranks, adapter with short queues",
     {.nranks = 3, .engine = "mlx5", .model = &three_adapters, .queue_depth = 64},
     {{24, 8, 136, 24}, {3, 1, 2880, 3, 1}}},
#ifdef WB_LIBFABRIC
    {"two ranks, fabric",
     {.nranks = 2, .engine = "fabric"},
     {{8, 4, 7168, 3}, {32, 16, 3584, 24, 3}}},
    {"four ranks, mapped and fabric through pinned memory, chaos",
     {.nranks = 4,
      .engine = "fabric",
      .hosts = "aabb",
      .settings = {"WB_CHAOS=14", "WB_FABRIC_RMA=0"}},
     {{24, 8, 136, 24}, {4, 1, 2880, 3, 1}}},
#endif
    {"eight ranks, mapped and adapter",
     {.nranks = 8, .engine = "mlx5", .hosts = "abababbb", .model = &two_adapters},
     {{32, 4, 520, 4}, {8, 3, 3584, 2, 3}}},
    {"two ranks, mapped, chaos", {.nranks = 2, .settings = {"WB_CHAOS=3"}}, {{8, 4, 2880, 4}}},
    {"three ranks, proxy, chaos",
     {.nranks = 3, .engine = "copy", .settings = {"WB_CHAOS=5"}},
     {{12, 4, 1032, 6}, {6, 2, 7168, 2, 1}}},
    {"three ranks, mapped and proxy, chaos",
     {.nranks = 3, .engine = "copy", .hosts = "aab", .settings = {"WB_CHAOS=9"}},
     {{12, 4, 1032, 6, 3}}},
    {"two ranks, verbs",
     {.nranks = 2, .engine = "verbs", .model = &two_adapters},
     {{8, 4, 7168, 3}, {32, 16, 3584, 2, 3}}},
    {"three ranks, mapped and verbs with short queues, chaos",
     {.nranks = 3,
      .engine = "verbs",
      .hosts = "aab",
      .model = &three_adapters,
      .queue_depth = 64,
      .settings = {"WB_CHAOS=13"}},
     {{24, 8, 136, 24}, {3, 1, 2880, 3, 1}}},
};

static void try_shape(world_rank *rank, shape given, uint64_t seed)
{
    wb_moe_config config =
        moe_config_of(given.experts, given.top_k, given.hidden, given.max_tokens);
    config.max_sms = given.max_sms;
    const int all = given.max_tokens;
    const moe_batch batches[] = {
        {.tokens = all},
        {.tokens = all, .routing = ROUTE_TO_LAST_RANK},
        {.tokens = all, .routing = ROUTE_TO_ONE_EXPERT},
        {.tokens = all, .routing = ROUTE_WITH_HOLES, .ragged = true},
        {.tokens = all, .top_k = (given.top_k + 1) / 2, .idle = 0x55},
        {.tokens = 0},
        {.tokens = 1, .no_optional_outputs = true},
        {.tokens = all / 2, .routing = ROUTE_WITH_REPEATS},
    };
    moe_rank self;
    moe_open(&self, rank, config, 1);
    for (size_t i = 0; i < COUNT(batches); i++) {
        moe_batch batch = batches[i];
        batch.seed = seed + i;
        batch.format = (wb_moe_format)(batch.seed % 4);
        moe_round_trip(self.exchanges, batch);
    }
    expect_ok(moe_status(&self));
    moe_close(&self);
}

/* A failure's seed reads as row, shape and batch, with two digits each. */
static void try_row(world_rank *rank)
{
    const row *given = (const row *)rank->setup->arg;
    const size_t nth = (size_t)(given - rows);
    for (size_t i = 0; i < COUNT(given->shapes) && given->shapes[i].experts; i++)
        try_shape(rank, given->shapes[i], nth * 10000 + i * 100 + (nth + i) % 4 * 25);
    expect_ok(wb_comm_status(rank->comm));
}

static void row_matches_the_reference(void **state)
{
    world setup = ((const row *)*state)->setup;
    setup.arg = *state;
#ifdef __SANITIZE_THREAD__ /* it cannot see that a credit from another process frees the outbox */
    setup.processes &= !setup.engine;
#endif
    assert_world_everywhere(setup, try_row);
}

static void try_every_top_k(world_rank *rank)
{
    static const int hiddens[] = {2880, 3584, 7168};
    for (size_t i = 0; i < COUNT(hiddens); i++) {
        moe_rank self;
        moe_open(&self, rank, moe_config_of(16, WB_MOE_MAX_TOP_K, hiddens[i], 2), 1);
        for (int top_k = 1; top_k <= WB_MOE_MAX_TOP_K; top_k++) {
            const moe_batch batch = {.seed = (uint64_t)(hiddens[i] * 100 + top_k),
                                     .tokens = 2,
                                     .top_k = top_k,
                                     .format = (wb_moe_format)(top_k % 4)};
            moe_round_trip(self.exchanges, batch);
        }
        expect_ok(moe_status(&self));
        moe_close(&self);
    }
}

static void every_top_k_works_at_the_hidden_sizes_of_real_models(void **state)
{
    (void)state;
    const world setup = {.nranks = 2};
    assert_world_everywhere(setup, try_every_top_k);
}

/* An argument is a pattern for the tests to run. */
int main(int argc, char **argv)
{
    struct CMUnitTest tests[COUNT(rows) + 1] = {
        cmocka_unit_test(every_top_k_works_at_the_hidden_sizes_of_real_models)};
    for (size_t i = 0; i < COUNT(rows); i++) {
        tests[i + 1].name = rows[i].name;
        tests[i + 1].test_func = row_matches_the_reference;
        tests[i + 1].initial_state = (void *)&rows[i];
    }
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
