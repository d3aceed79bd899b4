/* What callers get wrong in exchanges through the rings: sizes, arguments, halves and agreement.
 * Each gives an error with its numbers, and no wrong row or sum. */
#include <stdio.h>

#include "moe/moe_small_rings.h"

/* Rank 2 has three rows too few. It is rank 0's relay, and must still pass on rank 3's rows. */
static void overflow_rank_2(world_rank *rank)
{
    moe_rank self;
    open_with(&self, rank, false);
    moe_exchange *one = self.exchanges;
    for (uint64_t i = 0; i < 4; i++) {
        moe_batch batch =
            batch_of(i, i % 2 ? WB_MOE_BY_RANK : WB_MOE_BY_EXPERT, i / 2 ? LARGE : SMALL);
        char words[80];
        batch.shape.capacity = rank->rank == 2 ? -3 : 0;
        batch.missing = 1 << 2;
        moe_load(one, batch);
        expect_ok(moe_dispatch(one, WB_MOE_BOTH));
        moe_check_dispatched(one);
        snprintf(words, sizeof words, "a capacity of %d rows, but has %d",
                 one->dispatch.shape.capacity + 3, one->dispatch.shape.capacity);
        expect_error(moe_status(&self), rank->rank == 2 ? WB_ERR_ARG : WB_OK,
                     rank->rank == 2 ? words : "");
        expect_ok(moe_combine(one, WB_MOE_BOTH));
        moe_check_combined(one);
        expect_error(moe_status(&self), WB_ERR_ARG, "rank 2 got more rows than its capacity");
        moe_round_trip(one, moe_replay_of(batch));
        expect_error(moe_status(&self), WB_ERR_ARG,
                     rank->rank == 2 ? words : "rank 2 got more rows");
        moe_round_trip(one, batch_of(10 + i, batch.shape.layout, batch.tokens));
        expect_ok(moe_status(&self));
    }
    moe_close(&self);
}

static void overflow_gives_the_size_needed_and_spoils_only_that_ranks_tokens(void **state)
{
    (void)state;
    assert_with_and_without_relays(overflow_rank_2);
}

#define expect_refusal(one, call, change, words)                  \
    do {                                                          \
        moe_exchange bad = *(one);                                \
        (change);                                                 \
        expect_error(call(&bad, WB_MOE_BOTH), WB_ERR_ARG, words); \
    } while (0)

/* On one rank only: had anything been sent, the ranks would be out of step. */
static void pass_absurd_arguments(moe_exchange *one)
{
    expect_refusal(one, moe_dispatch, bad.dispatch.shape.max_tokens = 101,
                   "is 101, but the config's is 100");
    expect_refusal(one, moe_dispatch, bad.dispatch.shape.max_tokens = 99,
                   "100 tokens, but max_tokens is 99");
    expect_refusal(one, moe_dispatch, bad.dispatch.shape.hidden = 144, "hidden is 144");
    expect_refusal(one, moe_dispatch, bad.dispatch.shape.hidden = 12, "hidden is 12");
    expect_refusal(one, moe_dispatch, bad.dispatch.shape.experts = 6, "6 experts");
    expect_refusal(one, moe_dispatch, bad.dispatch.shape.experts = -4, "-4 experts");
    expect_refusal(one, moe_dispatch, bad.dispatch.shape.layout = (wb_moe_layout)3,
                   "3 is no wb_moe_layout");
    expect_refusal(one, moe_dispatch, bad.dispatch.shape.alignment = INT32_MAX,
                   "alignment is 2147483647");
    expect_refusal(one, moe_dispatch, bad.dispatch.shape.capacity = -1, "capacity is -1");
    expect_refusal(one, moe_dispatch, bad.dispatch.shape.capacity = INT32_MAX,
                   "needs a handle of 343");
    expect_refusal(one, moe_dispatch, bad.dispatch.shape.layout = WB_MOE_PADDED,
                   "`capacity` is only for");
    expect_refusal(one, moe_dispatch, bad.dispatch.handle_bytes -= 1,
                   "ask wb_moe_handle_bytes_for");
    expect_refusal(one, moe_dispatch, bad.dispatch.flags = 0x100, "`flags` has 0x100");
    expect_refusal(one, moe_dispatch, bad.dispatch.flags = WB_MOE_REPLAY, "`topk_idx` is only for");
    expect_refusal(one, moe_dispatch, bad.dispatch.flags = WB_MOE_CARRY_WEIGHTS,
                   "`topk_weights` is NULL");
    expect_refusal(one, moe_dispatch, bad.dispatch.topk_weights = one->own.topk_weights,
                   "only for WB_MOE_CARRY_WEIGHTS");
    expect_refusal(one, moe_dispatch, bad.dispatch.format = WB_MOE_OPAQUE, "row_bytes is 0");
    expect_refusal(one, moe_dispatch,
                   (bad.dispatch.format = WB_MOE_OPAQUE, bad.dispatch.row_bytes = 16,
                    bad.dispatch.scale_words = INT32_MAX),
                   "scale_words 2147483647");
    expect_refusal(one, moe_dispatch, bad.dispatch.recv_scales_stride = 1,
                   "recv_scales_stride is 1");
    expect_refusal(one, moe_dispatch, bad.dispatch.x_buffer = one[1].buffer,
                   "do not lie within `x_buffer`");
    expect_refusal(one, moe_dispatch, bad.dispatch.x_buffer = (wb_buffer)one, "no live buffer");
    expect_refusal(one, moe_combine, bad.combine.sum = (wb_moe_sum)3, "3 is no wb_moe_sum");
    expect_refusal(one, moe_combine, bad.combine.topk_weights = one->own.topk_weights,
                   "only for WB_MOE_WEIGHTED");
    expect_refusal(one, moe_combine,
                   (bad.combine.sum = WB_MOE_WEIGHTED, bad.combine.shape.layout = WB_MOE_BY_RANK),
                   "by rank a row stands for");
    expect_refusal(one, moe_combine, bad.combine.flags = WB_MOE_CARRY_WEIGHTS,
                   "`row_weights` is NULL");
    expect_refusal(one, moe_combine, bad.combine.x_buffer = one[1].buffer,
                   "do not lie within `x_buffer`");
}

static void pass_bad_input(world_rank *rank)
{
    moe_rank self;
    open_with(&self, rank, false);
    moe_exchange *one = self.exchanges;
    moe_batch batch = batch_of(1, WB_MOE_BY_EXPERT, LARGE);
    const int64_t id = 8;
    const int token = 43, at = token * TOP_K + 1; /* the routing gives it no expert */
    batch.routing = ROUTE_WITH_HOLES;
    batch.nan_tokens = (uint64_t)(rank->rank == 1) << token;
    moe_load(one, batch);
    if (rank->rank == 1) {
        pass_absurd_arguments(one);
        one->wanted.topk_idx[at] = id;
        world_copy(rank, one->own.topk_idx + at, &id, sizeof id);
    }
    expect_ok(moe_dispatch(one, WB_MOE_BOTH));
    expect_ok(moe_combine(one, WB_MOE_BOTH));
    moe_check_combined(one);
    if (rank->rank == 1)
        expect_error(moe_status(&self), WB_ERR_ARG,
                     "token 43 names expert 8, but ids go from -1 to 7");
    expect_ok(moe_status(&self));
    moe_close(&self);
}

static void bad_input_gives_the_numbers_and_corrupts_nothing(void **state)
{
    (void)state;
    assert_with_and_without_relays(pass_bad_input);
}

/* Rank 2 differs, and is alone on its node, so that it is nobody's relay. */
static void disagree_on(moe_rank *self, moe_batch usual, moe_batch odd, const char *words)
{
    const bool differs = self->shape.rank == 2;
    moe_batch batch = differs ? odd : usual;
    batch.masked = batch.missing = differs ? 3 : 1 << 2;
    moe_round_trip(self->exchanges, batch);
    expect_error(moe_status(self), WB_ERR_MISMATCH, differs ? "dispatched in another" : words);
    recover(self, usual.seed + 1);
}

static void disagree_in_dispatches(world_rank *rank)
{
    moe_rank self;
    open_with(&self, rank, false);
    const moe_batch large = batch_of(1, WB_MOE_BY_EXPERT, LARGE),
                    small = batch_of(1, WB_MOE_PADDED, SMALL);
    moe_batch odd = large;
    odd.shape.hidden = 64;
    disagree_on(&self, large, odd, "its `hidden` is 64 and this rank's 136");
    odd = large, odd.shape.experts = 12;
    disagree_on(&self, large, odd, "its `experts` is 12 and this rank's 6");
    odd = large, odd.in_place = true;
    disagree_on(&self, large, odd, "its `x_buffer` is");
    odd = large, odd.flags = WB_MOE_CARRY_WEIGHTS;
    disagree_on(&self, large, odd, "its `flags` is 1 and this rank's 0");
    disagree_on(&self, small, batch_of(1, WB_MOE_BY_RANK, SMALL),
                "its `layout` is 2 and this rank's 0");
    disagree_on(&self, small, batch_of(1, WB_MOE_PADDED, LARGE),
                "its `max_tokens` is 100 and this rank's 24");
    moe_close(&self);
}

static void expect_only_nan(moe_exchange *one, wb_status status, const char *words)
{
    one->batch.missing = ~0u;
    moe_check_combined(one);
    one->batch.missing = 0;
    expect_error(moe_status(one->owner), status, words);
}

static void disagree_later(world_rank *rank)
{
    moe_rank self;
    open_with(&self, rank, false);
    moe_exchange *one = self.exchanges, *own_choice = one + (rank->rank == 2);
    for (uint64_t i = 0; i < 2; i++)
        moe_round_trip(one + i, batch_of(i, WB_MOE_BY_EXPERT, LARGE));
    expect_ok(moe_combine(own_choice, WB_MOE_BOTH));
    expect_only_nan(own_choice, WB_ERR_ARG, "the handle of another dispatch");
    one->combine.sum = rank->rank == 2 ? WB_MOE_PLAIN : WB_MOE_EARLY;
    expect_ok(moe_combine(one, WB_MOE_BOTH));
    expect_only_nan(one, WB_ERR_MISMATCH, "another `sum`");
    one->combine.sum = WB_MOE_EARLY;
    one->combine.shape.hidden = rank->rank == 2 ? HIDDEN - 8 : 0; /* `out` is all NaN by now */
    expect_ok(moe_combine(one, WB_MOE_BOTH));
    expect_only_nan(one, WB_ERR_ARG, "another hidden than its");
    moe_round_trip(one, moe_replay_of(one->batch)); /* none of these has masked anyone */
    expect_ok(moe_status(&self));

    moe_batch replay = own_choice->batch;
    replay.replay = 5, replay.format = WB_MOE_BF16, replay.scale_words = replay.shape.hidden = 0;
    replay.blanked = rank->rank == 2 ? 3 : 1 << 2;
    moe_load(own_choice, replay);
    expect_ok(moe_dispatch(own_choice, WB_MOE_BOTH));
    moe_check_dispatched(own_choice);
    expect_error(moe_status(&self), WB_ERR_MISMATCH, "its `handle` is");

    expect_ok(wb_moe_reset(self.moe, self.stream));
    moe_batch weighted = batch_of(2, WB_MOE_BY_RANK, SMALL);
    weighted.flags = WB_MOE_CARRY_WEIGHTS;
    moe_round_trip(one, weighted);
    one->combine.flags |= rank->rank == 2 ? WB_MOE_ALL_WEIGHTS : 0;
    expect_ok(moe_combine(one, WB_MOE_BOTH));
    expect_only_nan(one, WB_ERR_MISMATCH, "other `flags`");

    recover(&self, 3);
    world_meet(rank);
    one->combine.shape.capacity += rank->rank == 2;
    one->batch.missing = rank->rank == 2 ? ~0u : 1 << 2;
    expect_ok(moe_combine(one, WB_MOE_BOTH));
    moe_check_combined(one);
    expect_error(moe_status(&self), rank->rank == 2 ? WB_ERR_ARG : WB_ERR_PEER,
                 rank->rank == 2 ? "with the same shape" : "rank 2");
    moe_close(&self);
}

static void ranks_that_disagree_give_the_numbers_and_corrupt_nothing(void **state)
{
    (void)state;
    const world setups[] = {{.nranks = 3}, {.nranks = 3, .engine = "copy", .hosts = "aab"}};
    for (int i = 0; i < 2; i++)
        assert_world_everywhere(setups[i], disagree_later);
    assert_world_everywhere(setups[0], disagree_in_dispatches);
    const world queued = {.nranks = 3, .engine = "copy"};
    assert_world_everywhere(queued, disagree_in_dispatches);
}

/* Rank 1 passes half as many columns. Weights come back though none went out. */
static void differ_in_top_k(world_rank *rank)
{
    moe_rank self;
    open_with(&self, rank, false);
    for (int sum = WB_MOE_WEIGHTED; sum <= WB_MOE_EARLY; sum++) {
        moe_exchange *one = self.exchanges;
        moe_batch batch = batch_of((uint64_t)sum, WB_MOE_BY_EXPERT, LARGE);
        batch.sum = (wb_moe_sum)sum;
        batch.narrow = 1 << 1;
        moe_load(one, batch);
        const size_t columns = rank->rank == 1 ? TOP_K / 2 : TOP_K;
        int64_t ids[LARGE * TOP_K];
        for (size_t i = 0; i < LARGE * columns; i++)
            ids[i] = one->wanted.topk_idx[i / columns * TOP_K + i % columns];
        world_copy(rank, one[1].own.topk_idx, ids, LARGE * columns * sizeof *ids);
        one->dispatch.topk_idx = one[1].own.topk_idx;
        one->dispatch.top_k = one->combine.top_k = (int)columns;
        expect_ok(moe_dispatch(one, WB_MOE_BOTH));
        moe_check_dispatched(one);
        one->combine.flags = one->batch.flags = WB_MOE_CARRY_WEIGHTS;
        one->combine.row_weights = one->own.row_weights;
        one->combine.out_weights = one->own.out_weights;
        expect_ok(moe_combine(one, WB_MOE_BOTH));
        if (rank->rank != 1) /* the reference has all the columns */
            moe_check_combined(one);
        expect_ok(moe_status(&self));
    }
    moe_close(&self);
}

static void weights_come_back_whole_from_a_rank_with_a_smaller_top_k(void **state)
{
    (void)state;
    assert_with_and_without_relays(differ_in_top_k);
}

/* Only rank 0 has masked rank 2, which has the only large batch. */
static void count_with_unequal_masks(world_rank *rank)
{
    moe_rank self;
    open_with(&self, rank, true);
    moe_exchange *one = self.exchanges;
    moe_batch batch = batch_of(1, WB_MOE_BY_EXPERT, LARGE);
    batch.idle = 3;
    batch.masked = rank->rank == 0 ? 1 << 2 : rank->rank == 2 ? 1 << 0 : 0;
    moe_load(one, batch);
    if (batch.masked)
        moe_mask(&self, 2 - rank->rank);
    wb_moe_shape exact;
    one->dispatch.shape.max_tokens = 0;
    expect_ok(wb_moe_count(self.moe, &one->dispatch, &exact, NULL, self.stream));
    expect(exact.max_tokens == (rank->rank == 0 ? SMALL + 1 : LARGE));
    one->dispatch.shape.max_tokens = one->combine.shape.max_tokens = exact.max_tokens;
    expect_ok(moe_dispatch(one, WB_MOE_BOTH));
    expect_ok(moe_combine(one, WB_MOE_BOTH));
    moe_check_combined(one);
    expect_ok(wb_moe_poll(self.moe));
    moe_close(&self);
}

static void counted_bounds_serve_ranks_whose_masks_differ(void **state)
{
    (void)state;
    const world setup = {.nranks = 3};
    assert_world_everywhere(setup, count_with_unequal_masks);
}

/* The config's shape has its returns far past the end of this handle, where the sanitizers see. */
static void forget_the_combines_shape(world_rank *rank)
{
    moe_rank self;
    const wb_moe_config config = moe_config_of(LOCAL_EXPERTS, TOP_K, HIDDEN, 256);
    const wb_moe_shape none = {0};
    moe_open_for_rows(&self, rank, config, 1, moe_rows_for_mixes(&config, 1, 256));
    moe_exchange *one = self.exchanges;
    moe_round_trip(one, batch_of(1, WB_MOE_BY_EXPERT, 1));
    one->combine.shape = none;
    expect_ok(moe_combine(one, WB_MOE_BOTH));
    expect_only_nan(one, WB_ERR_ARG, "with the same shape");
    moe_close(&self);
}

static void a_combine_in_another_shape_stays_within_its_handle(void **state)
{
    (void)state;
    const world setup = {.nranks = 1};
    assert_world_everywhere(setup, forget_the_combines_shape);
}

static void misuse_the_halves(world_rank *rank)
{
    moe_rank self;
    open_with(&self, rank, false);
    moe_exchange *one = self.exchanges;
    moe_load(one, batch_of(1, WB_MOE_PADDED, LARGE));
    expect_ok(moe_dispatch(one, WB_MOE_SEND));
    expect_ok(moe_dispatch(one, WB_MOE_RECEIVE));
    expect_ok(moe_status(&self));
    expect_ok(moe_dispatch(one, WB_MOE_RECEIVE));
    expect_error(moe_status(&self), WB_ERR_ARG, "or twice");
    moe_check_dispatched(one);

    expect_ok(moe_combine(one, WB_MOE_SEND));
    kernels_finish(rank);
    one->wanted.topk_weights[5 * TOP_K + 2] = 7;
    world_copy(rank, one->own.topk_weights, one->wanted.topk_weights, 6 * TOP_K * sizeof(float));
    expect_ok(moe_combine(one, WB_MOE_RECEIVE));
    one->batch.nan_tokens = 1 << 5;
    moe_check_combined(one);
    expect_error(moe_status(&self), WB_ERR_ARG, "of token 5 changed after the combine's send");
    expect_ok(moe_combine(one, WB_MOE_RECEIVE));
    expect_only_nan(one, WB_ERR_ARG, "or twice");
    moe_close(&self);
}

static void the_receive_of_a_large_batch_checks_what_its_send_did(void **state)
{
    (void)state;
    assert_with_and_without_relays(misuse_the_halves);
}

/* Each rank's sends end before the next rank starts its own, and the ranks of a node differ in the
 * order in which they receive. */
static void launch_the_halves_apart(world_rank *rank)
{
    moe_rank self;
    open_with(&self, rank, false);
    for (uint64_t round = 0; round < 4; round++) {
        for (uint64_t i = 0; i < 2; i++)
            moe_load(&self.exchanges[i],
                     batch_of(2 * round + i, (wb_moe_layout)((round + i) % 3), SMALL));
        for (int turn = 0; turn < rank->nranks; turn++) {
            for (int i = 0; i < 2 && turn == rank->rank; i++)
                expect_ok(moe_dispatch(&self.exchanges[i], WB_MOE_SEND));
            kernels_finish(rank);
            world_meet(rank);
        }
        for (uint64_t i = 0; i < 2; i++)
            expect_ok(moe_dispatch(&self.exchanges[(i + round + (uint64_t)rank->rank) % 2],
                                   WB_MOE_RECEIVE));
        for (int i = 0; i < 2; i++) {
            expect_ok(moe_combine(&self.exchanges[i], WB_MOE_BOTH));
            moe_check_combined(&self.exchanges[i]);
        }
    }
    expect_ok(moe_status(&self));
    moe_close(&self);
}

static void small_dispatches_have_halves_in_every_layout(void **state)
{
    (void)state;
    assert_with_and_without_relays(launch_the_halves_apart);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(overflow_gives_the_size_needed_and_spoils_only_that_ranks_tokens),
        cmocka_unit_test(bad_input_gives_the_numbers_and_corrupts_nothing),
        cmocka_unit_test(ranks_that_disagree_give_the_numbers_and_corrupt_nothing),
        cmocka_unit_test(weights_come_back_whole_from_a_rank_with_a_smaller_top_k),
        cmocka_unit_test(counted_bounds_serve_ranks_whose_masks_differ),
        cmocka_unit_test(a_combine_in_another_shape_stays_within_its_handle),
        cmocka_unit_test(the_receive_of_a_large_batch_checks_what_its_send_did),
        cmocka_unit_test(small_dispatches_have_halves_in_every_layout),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
