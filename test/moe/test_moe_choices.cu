/* A combine weighs the choices that it is given, and choices that cannot be served give NaN. */
#include "moe/moe_rank.h"
#include "support/kernels.h"
#include "support/worlds.h"

enum {
    RANKS = 3,
    EXPERTS = 12,
    TOP_K = 4,
    HIDDEN = 264,
    TOKENS = 8,
    CHOICES = TOKENS * TOP_K,
    LOCAL = EXPERTS / RANKS,
    CAPACITY = RANKS * TOKENS,
    BF16_NAN = 0x7fc0
};

/* Expert e answers e + 1 to any token, so sums are small whole numbers. */
typedef struct layer {
    moe_rank self;
    moe_exchange *one;
    int64_t ids[CHOICES];
    float weights[CHOICES];
    uint16_t rows[LOCAL * CAPACITY * HIDDEN], out[TOKENS * HIDDEN];
} layer;

static uint16_t bf16_of(float whole)
{
    uint32_t bits;
    memcpy(&bits, &whole, sizeof bits);
    return (uint16_t)(bits >> 16);
}

static void open_layer(layer *l, world_rank *rank)
{
    const moe_batch batch = {.tokens = TOKENS};
    moe_open(&l->self, rank, moe_config_of(EXPERTS, TOP_K, HIDDEN, TOKENS), 1);
    l->one = l->self.exchanges;
    moe_load(l->one, batch);
    l->one->combine.topk_idx = l->one->own.topk_idx;
}

/* Every token gets these ids, and the weights 1, 2, 4 and 8. */
static void choose(layer *l, int64_t first, int64_t second, int64_t third, int64_t fourth)
{
    const int64_t ids[TOP_K] = {first, second, third, fourth};
    for (int i = 0; i < CHOICES; i++) {
        l->ids[i] = ids[i % TOP_K];
        l->weights[i] = (float)(1 << i % TOP_K);
    }
    kernels_finish(l->self.rank);
    world_copy(l->self.rank, l->one->own.topk_idx, l->ids, sizeof l->ids);
    world_copy(l->self.rank, l->one->own.topk_weights, l->weights, sizeof l->weights);
}

static void run_experts(layer *l, int failing_expert)
{
    for (int i = 0; i < LOCAL * CAPACITY * HIDDEN; i++) {
        const int expert = l->self.shape.rank * LOCAL + i / (CAPACITY * HIDDEN);
        l->rows[i] = expert == failing_expert ? (uint16_t)BF16_NAN : bf16_of((float)expert + 1);
    }
    world_copy(l->self.rank, l->one->own.expert_x, l->rows, sizeof l->rows);
}

/* -1 stands for NaN. */
static void expect_sums(layer *l, int sum)
{
    kernels_finish(l->self.rank);
    world_copy(l->self.rank, l->out, l->one->own.out, sizeof l->out);
    for (int i = 0; i < TOKENS * HIDDEN; i++)
        expect(sum < 0 ? (l->out[i] & 0x7fff) > 0x7f80 : l->out[i] == bf16_of((float)sum));
}

static void change_the_choices_between_the_halves(world_rank *rank)
{
    static const struct {
        int64_t ids[TOP_K];
        int sum;
    } cases[] = {
        {{1, 5, -1, 9}, 2 + 2 * 6 + 8 * 10},     /* the NaN row is dropped */
        {{9, -1, 1, 5}, 10 + 4 * 2 + 8 * 6},     /* reordered */
        {{5, 5, 5, 1}, (1 + 2 + 4) * 6 + 8 * 2}, /* one row, weighed three times */
        {{-1, -1, -1, -1}, 0},
    };
    layer l;
    open_layer(&l, rank);
    choose(&l, 1, 5, 6, 9);
    expect_ok(moe_dispatch(l.one, WB_MOE_BOTH));
    run_experts(&l, 6);
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        const int64_t *ids = cases[i].ids;
        expect_ok(moe_combine(l.one, WB_MOE_SEND));
        choose(&l, ids[0], ids[1], ids[2], ids[3]);
        expect_ok(moe_combine(l.one, WB_MOE_RECEIVE));
        expect_sums(&l, cases[i].sum);
        expect_ok(moe_status(&l.self));
    }
    static const int64_t strangers[] = {2, EXPERTS, -2, 0x100000001};
    for (size_t i = 0; i < sizeof strangers / sizeof *strangers; i++) {
        choose(&l, 1, 5, strangers[i], 9);
        expect_ok(moe_combine(l.one, WB_MOE_BOTH));
        expect_sums(&l, -1);
        expect_error(moe_status(&l.self), WB_ERR_ARG, "choice 2 of token");
    }
    moe_close(&l.self);
}

static void a_combine_reads_its_own_choices_and_weights_when_it_receives(void **state)
{
    (void)state;
    moe_assert_on_both_routes(RANKS, change_the_choices_between_the_halves);
}

static void exchange(layer *l)
{
    expect_ok(moe_dispatch(l->one, WB_MOE_BOTH));
    run_experts(l, -1);
    expect_ok(moe_combine(l->one, WB_MOE_BOTH));
}

static void expect_rows_of_expert_5(layer *l, int from_rank_0, int from_rank_1)
{
    int32_t counts[LOCAL];
    int64_t ranges[LOCAL][RANKS];
    world_copy(l->self.rank, counts, l->one->own.recv_count, sizeof counts);
    world_copy(l->self.rank, ranges, l->one->own.layout_range, sizeof ranges);
    expect(counts[1] == from_rank_0 + from_rank_1 && counts[2] == 0);
    expect(ranges[1][0] == from_rank_0 &&
           ranges[1][1] == ((int64_t)from_rank_0 << 32 | from_rank_1));
}

static void crowd_expert_5(world_rank *rank)
{
    layer l;
    open_layer(&l, rank);
    choose(&l, rank->rank ? -1 : 5, rank->rank ? -1 : 5, rank->rank ? -1 : 5, 0);
    exchange(&l);
    expect_sums(&l, (rank->rank ? 0 : (1 + 2 + 4) * 6) + 8);
    expect_ok(moe_status(&l.self));
    if (rank->rank == 1)
        expect_rows_of_expert_5(&l, CAPACITY, 0);

    /* Rank 2 needs no row of rank 1. */
    const int64_t crowded = rank->rank == 2 ? -1 : 5;
    choose(&l, crowded, crowded, -1, 0);
    exchange(&l);
    expect_sums(&l, rank->rank == 2 ? 8 : -1);
    expect_error(moe_status(&l.self), WB_ERR_ARG,
                 rank->rank == 1 ? "gave expert 5 32 rows, but ranks times max_tokens is 24"
                                 : "gave an expert of rank 1 more rows");
    if (rank->rank == 1)
        expect_rows_of_expert_5(&l, 2 * TOKENS, TOKENS);

    const moe_batch batch = {.seed = 1, .tokens = TOKENS};
    moe_round_trip(l.one, batch);
    expect_ok(moe_status(&l.self));
    moe_close(&l.self);
}

static void repeats_may_fill_an_expert_and_any_more_are_an_error(void **state)
{
    (void)state;
    moe_assert_on_both_routes(RANKS, crowd_expert_5);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_combine_reads_its_own_choices_and_weights_when_it_receives),
        cmocka_unit_test(repeats_may_fill_an_expert_and_any_more_are_an_error),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
