/* Ranks and relays that fail or are masked in exchanges through the rings. */
#include "moe/moe_small_rings.h"

enum { DEADLINE_US = 400000 };

/* Hosts "aaabbb": rank 3 is rank 0's relay. It falls silent, before a dispatch, its combine
 * or its replay. */
enum { SILENT = 3, SILENT_BIT = 1 << SILENT, ITS_NODE = 3 << 4 };

static void lose_the_relay_of_a_dispatch(moe_rank *self, moe_batch batch)
{
    moe_exchange *one = self->exchanges;
    const int rank = self->shape.rank;
    batch.masked = SILENT_BIT;
    batch.blanked = rank > SILENT ? 1 << 0 : 0;
    batch.missing |= rank == 0 ? ITS_NODE : 0;
    moe_load(one, batch);
    expect_ok(moe_dispatch(one, WB_MOE_BOTH));
    moe_check_dispatched(one);
    if (rank > SILENT)
        expect_error(moe_status(self), WB_ERR_PEER, "a relay failed between this rank and rank 0");
    one->combine.timeout_us = 0;
    expect_ok(moe_combine(one, WB_MOE_BOTH));
    moe_check_combined(one);
}

static void lose_the_relay_of_a_combine(moe_rank *self, moe_batch batch)
{
    moe_exchange *one = self->exchanges;
    const uint64_t timeout_us = batch.timeout_us;
    batch.timeout_us = 0;
    batch.masked_late = SILENT_BIT;
    moe_load(one, batch);
    expect_ok(moe_dispatch(one, WB_MOE_BOTH));
    moe_check_dispatched(one);
    world_meet(self->rank);
    if (self->shape.rank == SILENT)
        return;
    one->batch.missing |= self->shape.rank == 0 ? ITS_NODE : 0;
    one->combine.timeout_us = timeout_us;
    expect_ok(moe_combine(one, WB_MOE_BOTH));
    moe_check_combined(one);
    if (self->shape.rank == 0)
        expect_error(wb_moe_poll(self->moe), WB_ERR_PEER, "a relay failed");
    /* The same handle serves again, with rows that come straight from each rank. */
    one->batch.missing = batch.missing;
    one->combine.timeout_us = 0;
    expect_ok(moe_combine(one, WB_MOE_BOTH));
    moe_check_combined(one);
}

/* Rows that a replay lacks must not come back as results, though the handle itself is whole. */
static void lose_the_relay_of_a_replay(moe_rank *self, moe_batch batch)
{
    moe_exchange *one = self->exchanges;
    const int rank = self->shape.rank;
    const unsigned missing = batch.missing;
    moe_batch replay = moe_replay_of(batch);
    batch.timeout_us = batch.missing = 0;
    moe_round_trip(one, batch);
    world_meet(self->rank);
    if (rank == SILENT)
        return;
    replay.masked_late = SILENT_BIT;
    replay.zeroed = SILENT_BIT & ~missing;
    for (int attempt = 0; attempt < 2; attempt++) {
        replay.blanked = missing | (rank > SILENT && attempt == 0 ? 1 << 0 : 0);
        replay.missing = missing | (rank == 0 && attempt == 0 ? ITS_NODE : 0);
        moe_load(one, replay);
        one->combine.timeout_us = replay.timeout_us = 0;
        expect_ok(moe_dispatch(one, WB_MOE_BOTH));
        expect_ok(moe_combine(one, WB_MOE_BOTH));
        moe_check_combined(one);
    }
    if (rank > SILENT)
        expect_error(moe_status(self), WB_ERR_PEER, "a relay failed between this rank and rank 0");
}

static void go_round_the_relay(moe_rank *self, moe_batch batch)
{
    if (self->shape.rank == 0)
        expect_error(moe_status(self), WB_ERR_PEER, "a relay failed");
    batch.masked = SILENT_BIT;
    batch.timeout_us = 0;
    for (int i = 0; i < 3; i++, batch.seed++)
        moe_round_trip(self->exchanges, batch);
    expect_error(moe_status(self), WB_ERR_PEER, "masked and left out: rank 3 (late)");
    expect(!strstr(wb_last_error(), ", rank"));
    expect_error(wb_moe_poll(self->moe), batch.missing ? WB_ERR_PEER : WB_OK, "");
}

static void outlive_a_relay(world_rank *rank)
{
    moe_rank self;
    open_with(&self, rank, rank->rank % 2 == 0);
    for (uint64_t i = 0; i < 5; i++) {
        moe_batch batch =
            batch_of(10 * i, i % 2 ? WB_MOE_BY_RANK : WB_MOE_BY_EXPERT, i / 2 ? LARGE : SMALL);
        batch.timeout_us = DEADLINE_US;
        batch.missing = self.shape.config.shrink ? 0 : SILENT_BIT;
        if (i == 1 || i == 2)
            lose_the_relay_of_a_combine(&self, batch);
        else if (i == 4)
            lose_the_relay_of_a_replay(&self, batch);
        else if (rank->rank != SILENT)
            lose_the_relay_of_a_dispatch(&self, batch);
        if (rank->rank != SILENT)
            go_round_the_relay(&self, batch);
        recover(&self, 10 * i + 9);
    }
    moe_close(&self);
}

static void a_lost_relay_fails_one_exchange_and_the_next_goes_round_it(void **state)
{
    (void)state;
    static const model_config model = {.adapters = 3, .seed = 4};
    const world proxy = {.nranks = 6, .engine = "copy", .hosts = "aaabbb"},
                adapter = {.nranks = 6, .engine = "mlx5", .hosts = "aaabbb", .model = &model};
    assert_world_everywhere(proxy, outlive_a_relay);
    assert_world_everywhere(adapter, outlive_a_relay);
}

/* A rank that all have masked by choice is nobody's relay, and a replay keeps its rows' places. */
static void mask_a_relay_by_choice(world_rank *rank)
{
    moe_rank self;
    open_with(&self, rank, false);
    moe_exchange *one = self.exchanges;
    moe_batch batch = batch_of(1, WB_MOE_BY_EXPERT, LARGE);
    batch.flags = WB_MOE_CARRY_WEIGHTS;
    moe_round_trip(one, batch);
    world_meet(rank);
    if (rank->rank != 3) {
        moe_mask(&self, 3);
        moe_batch replay = moe_replay_of(batch);
        replay.zeroed = replay.masked_late = 1 << 3;
        moe_round_trip(one, replay);
        batch.masked = 1 << 3;
        moe_round_trip(one, batch);
        expect_ok(wb_moe_poll(self.moe));
    }
    moe_close(&self);
}

static void going_on_without_a_rank_by_choice_fails_nothing(void **state)
{
    (void)state;
    assert_with_and_without_relays(mask_a_relay_by_choice);
}

/* Rank 2 sends, and receives only when the others have masked it and used both sides again. The
 * inboxes keep its tokens. The rings, which serve relays and replays, overwrite them. */
static void receive_when_masked(world_rank *rank, bool replays)
{
    moe_rank self;
    open_with(&self, rank, true);
    moe_exchange *one = self.exchanges;
    moe_batch batch = batch_of(1, WB_MOE_BY_EXPERT, SMALL);
    const bool has_relay = rank->setup->engine != NULL;
    /* With hosts "abbb", only rank 0 masks it at first, and rank 1 is the relay between them. */
    if (replays) {
        moe_round_trip(one, batch);
        batch = moe_replay_of(batch);
    }
    batch.zeroed = rank->rank != 2 ? 0 : has_relay ? 1 : replays ? 0xb : 0;
    moe_load(one, batch);
    expect_ok(moe_dispatch(one, WB_MOE_SEND));
    if (rank->rank != 2) {
        expect_ok(moe_dispatch(one, WB_MOE_RECEIVE));
        moe_check_dispatched(one);
    }
    kernels_finish(rank);
    world_meet(rank);
    if (rank->rank == 0 || (!has_relay && rank->rank != 2)) {
        moe_mask(&self, 2);
        for (uint64_t i = 0; i < 2; i++) {
            moe_load(&self.exchanges[i], batch_of(2 + i, WB_MOE_BY_EXPERT, SMALL));
            if (i == 1 && has_relay)
                world_meet(rank);
            expect_ok(moe_dispatch(&self.exchanges[i], WB_MOE_SEND));
        }
    } else if (has_relay) {
        if (rank->rank != 2) { /* a send returns the credit for the first round */
            moe_load(one + 1, batch_of(2, WB_MOE_BY_EXPERT, SMALL));
            expect_ok(moe_dispatch(one + 1, WB_MOE_SEND));
        }
        world_meet(rank);
    }
    kernels_finish(rank);
    world_drain(rank);
    world_meet(rank);
    if (rank->rank == 2) {
        expect_ok(moe_dispatch(one, WB_MOE_RECEIVE));
        moe_check_dispatched(one);
        if (batch.zeroed)
            expect_error(moe_status(&self), WB_ERR_PEER, "rank 0 (late)");
    }
    recover(&self, 9);
    moe_close(&self);
}

static void receive_overwritten_tokens(world_rank *rank)
{
    receive_when_masked(rank, false);
    if (!rank->setup->engine)
        receive_when_masked(rank, true);
}

static void a_masked_reader_does_not_take_later_tokens_for_its_own(void **state)
{
    (void)state;
    const world mapped = {.nranks = 4}, relayed = {.nranks = 4, .engine = "copy", .hosts = "abbb"};
    assert_world_everywhere(mapped, receive_overwritten_tokens);
    assert_world_everywhere(relayed, receive_overwritten_tokens);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_lost_relay_fails_one_exchange_and_the_next_goes_round_it),
        cmocka_unit_test(going_on_without_a_rank_by_choice_fails_nothing),
        cmocka_unit_test(a_masked_reader_does_not_take_later_tokens_for_its_own),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
