/* How a wb_moe scales: its memory, batches far larger than that, and what crosses the network.
 *
 * test_moe_sizes [PATTERN [TOKENS]] counts the network's bytes for a large batch of that size. */
#include <stdlib.h>

#include "moe/moe_mixes.h"
#include "moe/moe_rank.h"
#include "support/kernels.h"
#include "support/worlds.h"

enum { MOST_TOKENS = 32768, WIDE = 7168, WIDE_SCALES = WIDE / 128, TOP_K = 8 };

static int large_batch = 320;

static void registered_memory_is_bounded_for_any_ranks_and_tokens(void **state)
{
    (void)state;
    for (int nranks = 8; nranks <= 256; nranks += 8)
        for (int tokens = 512; tokens <= WB_MOE_MAX_TOKENS; tokens *= 8) {
            const wb_moe_config config = moe_config_of(nranks, TOP_K, WIDE, tokens);
            assert_in_range(wb_moe_registered_bytes(&config, nranks), 1, 256 << 20);
        }
}

/* With the defaults of the config, as a program written for small batches has them. */
static void exchange_the_most_tokens(world_rank *rank)
{
    const wb_moe_config config = moe_config_of(2 * rank->nranks, 2, 16, MOST_TOKENS);
    const moe_batch batches[] = {
        {.seed = 1, .tokens = MOST_TOKENS, .format = WB_MOE_FP8, .ragged = true},
        {.seed = 2,
         .tokens = MOST_TOKENS,
         .routing = ROUTE_TO_ONE_EXPERT,
         .shape = {.layout = WB_MOE_BY_EXPERT, .alignment = 128},
         .flags = WB_MOE_CARRY_WEIGHTS,
         .sum = WB_MOE_EARLY},
        {.seed = 3,
         .tokens = MOST_TOKENS,
         .format = WB_MOE_OPAQUE,
         .idle = 2,
         .shape = {.layout = WB_MOE_BY_RANK},
         .sum = WB_MOE_EARLY,
         .scale_words = 1,
         .in_place = true},
    };
    moe_rank self;
    moe_open_for_rows(&self, rank, config, 1, 2 * (size_t)rank->nranks * MOST_TOKENS);
    for (size_t i = 0; i < sizeof batches / sizeof *batches; i++)
        moe_round_trip(self.exchanges, batches[i]);
    moe_round_trip(self.exchanges, moe_replay_of(self.exchanges->batch));
    expect_ok(moe_status(&self));
    moe_close(&self);
}

static void the_most_tokens_go_between_mapped_ranks(void **state)
{
    (void)state;
    const world setup = {.nranks = 3};
    assert_world_everywhere(setup, exchange_the_most_tokens);
}

static void the_most_tokens_go_through_a_proxy(void **state)
{
    (void)state;
    const world setup = {.nranks = 3, .engine = "copy", .hosts = "aab"};
    assert_world_everywhere(setup, exchange_the_most_tokens);
}

static void the_most_tokens_go_through_an_adapter(void **state)
{
    (void)state;
    static const model_config model = {.adapters = 3, .seed = 2};
    const world setup = {.nranks = 3, .engine = "mlx5", .hosts = "abb", .model = &model};
    assert_world_everywhere(setup, exchange_the_most_tokens);
}

typedef struct traffic {
    int tokens;
    bool padded;    /* the default layout, quantised here */
    double rows[2]; /* that a token costs, out and back */
} traffic;

/* The bytes that all adapters have written, once all ranks' puts have landed. */
static uint64_t bytes_written(world_rank *rank)
{
    world_drain(rank);
    world_meet(rank);
    const uint64_t bytes = model_read_counters(-1).bytes_written;
    world_meet(rank);
    return bytes;
}

/* Nothing reads the values, so rows that are never written take no memory. */
static void count_what_crosses(world_rank *rank)
{
    traffic *counted = (traffic *)rank->setup->arg;
    const size_t tokens = (size_t)counted->tokens;
    const moe_shape shape = {moe_config_of(256, TOP_K, WIDE, counted->tokens), rank->rank,
                             rank->nranks};
    const moe_batch batch = {.seed = 1, .tokens = counted->tokens};
    wb_moe *moe;
    expect(tokens);
    expect_ok(wb_moe_create(rank->comm, &shape.config, &moe));
    int64_t *ids = (int64_t *)malloc((tokens * TOP_K + WB_MOE_MAX_TOP_K) * sizeof *ids);
    expect(ids);
    for (size_t token = 0; token < tokens; token++)
        reference_route(&shape, &batch, rank->rank, (int)token, ids + token * TOP_K);

    int32_t counts[256];
    wb_moe_dispatch_args d = WB_MOE_INIT(wb_moe_dispatch_args);
    d.tokens = counted->tokens, d.topk_idx = ids, d.recv_count = counts, d.format = WB_MOE_FP8;
    d.shape.layout = counted->padded ? WB_MOE_PADDED : WB_MOE_BY_RANK;
    expect_ok(wb_moe_count(moe, &d, &d.shape, NULL, NULL));
    const size_t rows = counted->padded ? 256 * tokens : (size_t)d.shape.capacity;
    expect(rows);
    void *zeros = calloc(rows + tokens, 2 * WIDE), *out = malloc(tokens * 2 * WIDE);
    d.x = zeros, d.recv_x = malloc(rows * WIDE), d.recv_scales = malloc(rows * WIDE_SCALES * 4);
    d.handle = malloc(d.handle_bytes = wb_moe_handle_bytes_for(moe, &d));
    expect(zeros && out && d.recv_x && d.recv_scales && d.handle);
    wb_moe_combine_args c = WB_MOE_INIT(wb_moe_combine_args);
    c.tokens = d.tokens, c.x = zeros, c.handle = d.handle, c.out = out, c.shape = d.shape;
    c.sum = WB_MOE_EARLY;

    const uint64_t before = bytes_written(rank);
    expect_ok(wb_moe_dispatch(moe, &d, WB_MOE_BOTH, NULL));
    const uint64_t between = bytes_written(rank);
    expect_ok(wb_moe_combine(moe, &c, WB_MOE_BOTH, NULL));
    const uint64_t after = bytes_written(rank);
    if (rank->rank == 0) {
        const double all_tokens = (double)tokens * rank->nranks;
        counted->rows[0] = (double)(between - before) / all_tokens / (WIDE + 4 * WIDE_SCALES);
        counted->rows[1] = (double)(after - between) / all_tokens / (2 * WIDE);
    }
    for (int channel = 0; channel < 4; channel++)
        expect(world_posted_slots(rank, rank->rank ^ 8, channel) >= tokens / 2);
    expect_ok(wb_moe_status(moe, NULL));
    expect_ok(wb_moe_destroy(moe));
    free(ids), free(zeros), free(out), free(d.recv_x), free(d.recv_scales), free(d.handle);
}

static void assert_one_row_each_way(traffic counted)
{
    static const model_config model = {.adapters = 8};
    const world setup = {.nranks = 16,
                         .engine = "mlx5",
                         .hosts = "aaaaaaaabbbbbbbb",
                         .model = &model,
                         .channels = 4,
                         .arg = &counted};
    assert_world(setup, count_what_crosses);
    print_message("%d tokens: a token costs %.3f rows out and %.3f back\n", counted.tokens,
                  counted.rows[0], counted.rows[1]);
    /* All but one token in 280 have an expert on the other host. */
    for (int way = 0; way < 2; way++)
        assert_true(counted.rows[way] > 0.98 && counted.rows[way] <= 1.05);
}

static void between_two_hosts_a_token_crosses_once_each_way_on_all_channels(void **state)
{
    (void)state;
    const traffic small = {.tokens = 128, .padded = true}, large = {.tokens = large_batch};
    assert_one_row_each_way(small);
    assert_one_row_each_way(large);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(registered_memory_is_bounded_for_any_ranks_and_tokens),
        cmocka_unit_test(the_most_tokens_go_between_mapped_ranks),
        cmocka_unit_test(the_most_tokens_go_through_a_proxy),
        cmocka_unit_test(the_most_tokens_go_through_an_adapter),
        cmocka_unit_test(between_two_hosts_a_token_crosses_once_each_way_on_all_channels),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    if (argc > 2)
        large_batch = atoi(argv[2]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
