/* Combines by rank that read the experts' output where it lies, when ranks are late or disagree. */
#include "moe/moe_small_rings.h"
#include "moe/moe_stragglers.h"

enum { RANKS = 3, LATE = 2, DEADLINE_US = 200000 };

static moe_batch in_place(uint64_t seed, int tokens)
{
    moe_batch batch = batch_of(seed, WB_MOE_BY_RANK, tokens);
    batch.in_place = true;
    batch.biases = 1;
    return batch;
}

static void dispatch(moe_exchange *one, moe_batch batch)
{
    moe_load(one, batch);
    expect_ok(moe_dispatch(one, WB_MOE_BOTH));
    moe_check_dispatched(one);
    world_meet(one->owner->rank);
}

/* The others give up on a rank and overwrite their x. It has their offers, and reads them then. */
static void read_overwritten_rows(world_rank *rank)
{
    for (int i = 0; i < 4; i++) {
        moe_rank self;
        open_with(&self, rank, i % 2);
        moe_exchange *one = self.exchanges;
        moe_batch batch = in_place((uint64_t)i, i / 2 ? LARGE : SMALL);
        batch.masked_late = rank->rank == LATE ? (1u << LATE) - 1 : 1u << LATE;
        batch.missing = self.shape.config.shrink ? 0 : batch.masked_late;
        dispatch(one, batch);
        one->combine.timeout_us = DEADLINE_US;
        if (rank->rank != LATE) {
            expect_ok(moe_combine(one, WB_MOE_BOTH));
            moe_check_combined(one);
            moe_load(one, in_place(99, batch.tokens));
        }
        world_meet(rank);
        if (rank->rank == LATE) {
            forget_being_masked(&self);
            expect_ok(moe_combine(one, WB_MOE_BOTH));
            moe_check_combined(one);
        }
        expect_error(moe_status(&self), WB_ERR_PEER,
                     rank->rank == LATE ? "rank 0 (late), rank 1" : "rank 2 (late)");
        recover(&self, 9);
        moe_round_trip(one, in_place(10, SMALL));
        moe_close(&self);
    }
}

static void a_masked_reader_sums_without_the_rows_that_changed(void **state)
{
    (void)state;
    const world mapped = {.nranks = RANKS};
    assert_world_everywhere(mapped, read_overwritten_rows);
}

/* Each rank overwrites its x as soon as its call has ended, while another has far more to read. */
static void overwrite_at_once(world_rank *rank)
{
    moe_rank self;
    open_with(&self, rank, false);
    moe_exchange *one = self.exchanges;
    for (uint64_t seed = 0; seed < 40; seed++) {
        moe_batch batch = in_place(seed, LARGE);
        batch.idle = 1u << seed % RANKS;
        moe_load(one, batch);
        expect_ok(moe_dispatch(one, WB_MOE_BOTH));
        expect_ok(moe_combine(one, seed % 2 ? WB_MOE_BOTH : WB_MOE_SEND));
        kernels_finish(rank);
        const size_t bytes = (size_t)one->combine.shape.capacity * HIDDEN * 2;
        memset(one->wanted.expert_x, 0xff, bytes);
        world_copy(rank, one->own.expert_x, one->wanted.expert_x, bytes);
        if (seed % 2 == 0)
            expect_ok(moe_combine(one, WB_MOE_RECEIVE));
        moe_check_combined(one);
    }
    expect_ok(moe_status(&self));
    moe_close(&self);
}

static void a_call_ends_only_when_its_rows_have_been_read(void **state)
{
    (void)state;
    const world mapped = {.nranks = RANKS};
    assert_world_everywhere(mapped, overwrite_at_once);
}

/* The late rank names no buffer, and so writes into the others' inboxes, two combines later. */
static void write_into_the_inboxes_late(world_rank *rank)
{
    moe_rank self;
    open_with(&self, rank, true);
    moe_exchange *one = self.exchanges, *later = one + 1;
    moe_batch batch = in_place(1, SMALL);
    batch.masked_late = 1 << LATE;
    dispatch(one, batch);
    one->combine.timeout_us = DEADLINE_US;
    if (rank->rank != LATE) {
        expect_ok(moe_combine(one, WB_MOE_BOTH));
        moe_check_combined(one);
        batch = batch_of(2, WB_MOE_PADDED, SMALL);
        batch.masked = 1 << LATE;
        moe_round_trip(later, batch);
        expect_ok(moe_combine(later, WB_MOE_SEND));
        kernels_finish(rank);
    }
    world_meet(rank);
    if (rank->rank == LATE) {
        forget_being_masked(&self);
        one->combine.x_buffer = NULL;
        expect_ok(moe_combine(one, WB_MOE_SEND));
        kernels_finish(rank);
    }
    world_meet(rank);
    if (rank->rank != LATE) {
        expect_ok(moe_combine(later, WB_MOE_RECEIVE));
        moe_check_combined(later);
    }
    moe_close(&self);
}

static void a_masked_rank_that_disagrees_spoils_no_later_rows(void **state)
{
    (void)state;
    const world mapped = {.nranks = RANKS};
    assert_world_everywhere(mapped, write_into_the_inboxes_late);
}

/* As a shared expert would, whose work overlaps the exchange. */
static void write_a_bias_between_the_halves(world_rank *rank)
{
    const size_t token = 5;
    moe_rank self;
    open_with(&self, rank, false);
    moe_exchange *one = self.exchanges;
    moe_batch batch = in_place(1, SMALL);
    batch.nan_tokens = 1 << token;
    dispatch(one, batch);
    const size_t channel = token * HIDDEN + 77;
    const uint16_t early = (uint16_t)~one->wanted.bias[0][channel];
    world_copy(rank, one->own.bias[0] + channel, &early, sizeof early);
    expect_ok(moe_combine(one, WB_MOE_SEND));
    kernels_finish(rank);
    world_copy(rank, one->own.bias[0] + channel, one->wanted.bias[0] + channel, sizeof early);
    expect_ok(moe_combine(one, WB_MOE_RECEIVE));
    moe_check_combined(one);
    expect_error(moe_status(&self), WB_ERR_ARG, "biases of token 5 changed");
    moe_close(&self);
}

static void a_bias_that_comes_after_the_sum_is_an_error(void **state)
{
    (void)state;
    assert_with_and_without_relays(write_a_bias_between_the_halves);
}

/* Rank 1 has more tokens than one list holds, and so rank 0 must hear from it meanwhile. */
static void listen_to_a_reader(world_rank *rank)
{
    moe_rank self;
    open_with(&self, rank, false);
    moe_batch batch = in_place(1, LARGE);
    batch.idle = 1;
    dispatch(self.exchanges, batch);
    const moe_call *call = &self.moe->call;
    ((moe_state *)call->base)->pass.last_beat = 0; /* as if half a deadline had passed */
    expect_ok(moe_combine(self.exchanges, WB_MOE_BOTH));
    moe_check_combined(self.exchanges);
    const moe_peer *peers = (const moe_peer *)(call->base + call->plan.peers_at);
    expect(rank->rank == 1 || wb_load64(&peers[1].heartbeat) != 0);
    moe_close(&self);
}

static void a_reader_at_work_says_that_it_lives(void **state)
{
    (void)state;
    const world mapped = {.nranks = 2};
    assert_world(mapped, listen_to_a_reader);
}

static void disagree(world_rank *rank)
{
    moe_rank self;
    open_with(&self, rank, false);
    moe_exchange *one = self.exchanges, *other = one + 1;
    moe_batch batch = in_place(1, SMALL);

    /* Rank 0 names no buffer. */
    batch.nan_tokens = ~(uint64_t)0;
    dispatch(one, batch);
    one->combine.x_buffer = rank->rank ? one->buffer : NULL;
    expect_ok(moe_combine(one, WB_MOE_BOTH));
    moe_check_combined(one);
    expect_error(moe_status(&self), WB_ERR_MISMATCH, "`x_buffer`");
    moe_round_trip(one, in_place(2, SMALL));

    /* Rank 0 has its rows in another buffer. */
    batch = in_place(3, SMALL);
    batch.missing = batch.masked_late = rank->rank ? 1 : (1u << RANKS) - 2;
    moe_load(other, batch);
    dispatch(one, batch);
    if (rank->rank == 0) {
        one->combine.x = other->combine.x;
        one->combine.x_buffer = other->buffer;
    }
    expect_ok(moe_combine(one, WB_MOE_BOTH));
    moe_check_combined(one);
    expect_error(moe_status(&self), WB_ERR_MISMATCH, "is not this rank's `x_buffer`");

    one->combine.bias[0] = one->combine.out;
    expect_error(moe_combine(one, WB_MOE_BOTH), WB_ERR_ARG, "`out` is also a bias");
    recover(&self, 9);
    moe_close(&self);
}

static void ranks_that_name_other_buffers_get_nan_and_an_error(void **state)
{
    (void)state;
    const world mapped = {.nranks = RANKS};
    assert_world_everywhere(mapped, disagree);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_masked_reader_sums_without_the_rows_that_changed),
        cmocka_unit_test(a_call_ends_only_when_its_rows_have_been_read),
        cmocka_unit_test(a_masked_rank_that_disagrees_spoils_no_later_rows),
        cmocka_unit_test(a_bias_that_comes_after_the_sum_is_an_error),
        cmocka_unit_test(a_reader_at_work_says_that_it_lives),
        cmocka_unit_test(ranks_that_name_other_buffers_get_nan_and_an_error),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
