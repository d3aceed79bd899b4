/* Any sequence of MoE calls is right: split, overlapped, refused or cut short. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "moe/moe_rank.h"
#include "support/kernels.h"
#include "support/worlds.h"

enum { RANKS = 3, EXPERTS = 12, TOP_K = 4, HIDDEN = 1032, TOKENS = 8, DEADLINE_US = 300000 };

static void open_usual(moe_rank *self, world_rank *rank, int exchanges)
{
    moe_open(self, rank, moe_config_of(EXPERTS, TOP_K, HIDDEN, TOKENS), exchanges);
}

static moe_batch full_batch(uint64_t seed)
{
    const moe_batch batch = {.seed = seed, .tokens = TOKENS, .format = (wb_moe_format)(seed % 4)};
    return batch;
}

static void assert_on_every_route(void (*rank_main)(world_rank *rank))
{
    static const model_config model = {.adapters = RANKS, .seed = 13};
    const world setups[] = {
        {.nranks = RANKS},
        {.nranks = RANKS, .engine = "copy", .settings = {"WB_CHAOS=11"}},
        {.nranks = RANKS, .engine = "mlx5", .hosts = "aab", .model = &model},
        {.nranks = RANKS, .engine = "verbs", .hosts = "aab", .model = &model},
#ifdef WB_LIBFABRIC
        {.nranks = RANKS, .engine = "fabric", .hosts = "aab"},
#endif
    };
    for (size_t i = 0; i < sizeof setups / sizeof *setups; i++)
        assert_world_everywhere(setups[i], rank_main);
}

/* Each send ends without the peers, who start theirs only afterwards. */
static void launch_the_halves_apart(moe_rank *self)
{
    moe_exchange *one = self->exchanges;
    moe_load(one, full_batch(1));
    for (int combining = 0; combining < 2; combining++) {
        wb_status (*const call)(moe_exchange *, wb_moe_phases) =
            combining ? moe_combine : moe_dispatch;
        for (int turn = 0; turn < RANKS; turn++) {
            if (turn == self->shape.rank)
                expect_ok(call(one, WB_MOE_SEND));
            kernels_finish(self->rank);
            world_meet(self->rank);
        }
        expect_ok(call(one, WB_MOE_RECEIVE));
        (combining ? moe_check_combined : moe_check_dispatched)(one);
    }
}

/* The ranks differ in the order in which they receive. */
static void keep_two_of_each_in_flight(moe_rank *self, int round)
{
    moe_exchange *combined = self->exchanges, *dispatched = combined + 2, *third = combined + 4;
    const int first = (round + self->shape.rank) % 2;
    for (int i = 0; i < 5; i++)
        moe_load(&self->exchanges[i], full_batch((uint64_t)round * 5 + 100 + (uint64_t)i));
    expect_ok(moe_dispatch(third, WB_MOE_BOTH));
    for (int i = 0; i < 2; i++)
        expect_ok(moe_dispatch(&combined[i], WB_MOE_BOTH));
    for (int i = 0; i < 2; i++) {
        expect_ok(moe_dispatch(&dispatched[i], WB_MOE_SEND));
        expect_ok(moe_combine(&combined[(i + round / 2) % 2], WB_MOE_SEND));
    }
    expect_error(moe_dispatch(third, WB_MOE_SEND), WB_ERR_ARG, "two dispatches");
    expect_error(moe_dispatch(third, WB_MOE_BOTH), WB_ERR_ARG, "two dispatches");
    expect_error(moe_combine(third, WB_MOE_SEND), WB_ERR_ARG, "two combines");
    for (int i = 0; i < 2; i++) {
        expect_ok(moe_combine(&combined[first ^ i], WB_MOE_RECEIVE));
        expect_ok(moe_dispatch(&dispatched[first ^ i], WB_MOE_RECEIVE));
    }
    expect_ok(moe_combine(third, WB_MOE_BOTH));
    for (int i = 0; i < 2; i++) {
        moe_check_combined(&combined[i]);
        moe_check_dispatched(&dispatched[i]);
    }
    moe_check_combined(third);
}

/* The third would need the first one's room, and so wait for a receive that comes after it. */
static void overtake_an_unreceived_exchange(moe_rank *self)
{
    moe_exchange *all = self->exchanges;
    for (int i = 0; i < 3; i++)
        moe_load(&all[i], full_batch(150 + (uint64_t)i));
    for (int combining = 0; combining < 2; combining++) {
        wb_status (*const call)(moe_exchange *, wb_moe_phases) =
            combining ? moe_combine : moe_dispatch;
        expect_ok(call(&all[0], WB_MOE_SEND));
        expect_ok(call(&all[1], WB_MOE_BOTH));
        expect_error(call(&all[2], WB_MOE_SEND), WB_ERR_ARG, "receive it first");
        expect_ok(call(&all[0], WB_MOE_RECEIVE));
        expect_ok(call(&all[2], WB_MOE_BOTH));
    }
    for (int i = 0; i < 3; i++)
        moe_check_combined(&all[i]);
}

/* Rank 1 leaves two exchanges unreceived while the others go on to a third. */
static void outrun_a_slow_peer(moe_rank *self)
{
    moe_exchange *all = self->exchanges;
    const bool slow = self->shape.rank == 1;
    for (int i = 0; i < 3; i++)
        moe_load(&all[i], full_batch(200 + (uint64_t)i * 4));
    for (int combining = 0; combining < 2; combining++) {
        wb_status (*const call)(moe_exchange *, wb_moe_phases) =
            combining ? moe_combine : moe_dispatch;
        for (int i = 0; i < 2; i++)
            expect_ok(call(&all[i], slow ? WB_MOE_SEND : WB_MOE_BOTH));
        kernels_finish(self->rank);
        world_meet(self->rank);
        if (slow)
            usleep(50000);
        for (int i = 0; slow && i < 2; i++)
            expect_ok(call(&all[i], WB_MOE_RECEIVE));
        expect_ok(call(&all[2], WB_MOE_BOTH));
        for (int i = 0; i < 3; i++)
            (combining ? moe_check_combined : moe_check_dispatched)(&all[i]);
    }
}

static void split_and_overlap(world_rank *rank)
{
    moe_rank self;
    open_usual(&self, rank, 5);
    launch_the_halves_apart(&self);
    for (int round = 0; round < 4; round++)
        keep_two_of_each_in_flight(&self, round);
    overtake_an_unreceived_exchange(&self);
    outrun_a_slow_peer(&self);
    expect_ok(moe_status(&self));
    moe_close(&self);
}

static void halves_go_apart_two_at_a_time_and_never_overwrite_a_slow_peer(void **state)
{
    (void)state;
    assert_on_every_route(split_and_overlap);
}

/* On one rank only: had anything been sent, the ranks would be out of step. */
static void pass_too_many_tokens(moe_rank *self)
{
    moe_exchange *one = self->exchanges;
    moe_load(one, full_batch(1));
    if (self->shape.rank == 1) {
        one->dispatch.tokens = one->combine.tokens = TOKENS + 1;
        expect_error(moe_dispatch(one, WB_MOE_BOTH), WB_ERR_ARG, "9 tokens, but max_tokens is 8");
        expect_error(moe_combine(one, WB_MOE_BOTH), WB_ERR_ARG, "9 tokens, but max_tokens is 8");
        one->dispatch.tokens = TOKENS;
        one->dispatch.top_k = TOP_K + 1;
        expect_error(moe_dispatch(one, WB_MOE_BOTH), WB_ERR_ARG, "5, but the config's is 4");
    }
    moe_round_trip(one, full_batch(2));
    expect_ok(moe_status(self));
}

/* Rank 1 puts `id` in place of a -1, so no other result may change. */
static void name_a_bad_expert(moe_rank *self, moe_batch batch, int token, int64_t id)
{
    moe_exchange *one = self->exchanges;
    const int at = token * TOP_K + TOP_K - 1;
    batch.nan_tokens = self->shape.rank == 1 ? 1u << token : 0;
    moe_load(one, batch);
    if (self->shape.rank == 1) {
        expect(one->wanted.topk_idx[at] == -1);
        one->wanted.topk_idx[at] = id;
        world_copy(self->rank, one->own.topk_idx + at, &id, sizeof id);
    }
    one->combine.topk_idx = id % 2 ? one->own.topk_idx : NULL;
    expect_ok(moe_dispatch(one, WB_MOE_BOTH));
    expect_ok(moe_combine(one, WB_MOE_BOTH));
    moe_check_combined(one);
    moe_round_trip(one, full_batch(7)); /* the error stays until it is read */
    if (self->shape.rank == 1) {
        char words[80];
        snprintf(words, sizeof words, "token %d names expert %lld, but ids go from -1 to 11", token,
                 (long long)id);
        expect_error(wb_moe_poll(self->moe), WB_ERR_ARG, words);
        expect_error(moe_status(self), WB_ERR_ARG, words);
    }
    expect_ok(wb_moe_poll(self->moe));
    expect_ok(moe_status(self));
}

static void pass_bad_input(world_rank *rank)
{
    /* Cut to 16 or 32 bits, some would be valid. */
    static const int64_t bad[] = {EXPERTS, -2,      0x7ffe,      0x7fff,
                                  0xffff,  0x10001, 0x100000002, INT64_MIN};
    moe_rank self;
    open_usual(&self, rank, 1);
    pass_too_many_tokens(&self);
    for (size_t i = 0; i < sizeof bad / sizeof *bad; i++) {
        moe_batch batch = full_batch(10 + i);
        batch.routing = ROUTE_WITH_HOLES;
        name_a_bad_expert(&self, batch, 3, bad[i]);
    }
    moe_close(&self);
}

static void bad_input_gives_the_numbers_and_corrupts_nothing(void **state)
{
    (void)state;
    assert_on_every_route(pass_bad_input);
}

static void propose_bad_configs(world_rank *rank)
{
    const size_t size = sizeof(wb_moe_config);
    const wb_moe_config good = {size, 12, 4, 64, 8};
    const struct {
        wb_moe_config config;
        wb_status status;
        const char *words;
    } cases[] = {
        {{0, 12, 4, 64, 8}, WB_ERR_ARG, "WB_MOE_INIT"},
        {{size, 13, 4, 64, 8}, WB_ERR_ARG, "13 experts"},
        {{size, 0, 4, 64, 8}, WB_ERR_ARG, "0 experts"},
        {{size, 8193, 4, 64, 8}, WB_ERR_ARG, "8193 experts"},
        {{size, 12, 0, 64, 8}, WB_ERR_ARG, "top_k is 0"},
        {{size, 12, 33, 64, 8}, WB_ERR_ARG, "top_k is 33"},
        {{size, 12, 4, 60, 8}, WB_ERR_ARG, "hidden is 60"},
        {{size, 12, 4, 64, 0}, WB_ERR_ARG, "max_tokens is 0"},
        {{size, 12, 4, 64, 262145}, WB_ERR_ARG, "max_tokens is 262145"},
        {{size, 12, 4, 64, 8, 0, 0, 0, 0, 1025}, WB_ERR_ARG, "small_tokens is 1025"},
        {{size, 12, 4, 64, 8, 0, 0, 0, 0, 0, SIZE_MAX}, WB_ERR_ARG, "ring_bytes is 1844674"},
        {{size, 12, 4, 64, 8, 0, 0, 0, 0, 4}, WB_ERR_MISMATCH, "rank 2 has 4 and 0"},
        {{size, 12, 4, 64, 8, 0, 0, 0, 0, 0, 99}, WB_ERR_MISMATCH, "rank 2 has 0 and 99"},
        {{size, 12, 4, 64, 8, -1}, WB_ERR_ARG, "max_sms is -1"},
        {{size, 12, 4, 64, 8, 0, 0, 2}, WB_ERR_ARG, "shrink is 2"},
        {{size, 12, 4, 64, 8, 0, 0, 0, -1}, WB_ERR_ARG, "trap_in_graphs -1"},
        {{offsetof(wb_moe_config, max_tokens), 12, 4, 64, 8}, WB_ERR_ARG, "max_tokens is 0"},
        {{size - 1, 12, 4, 64, 8}, WB_ERR_ARG, "WB_MOE_INIT"},
        {{size, 15, 4, 64, 8}, WB_ERR_MISMATCH, "rank 2 has 15, 4, 64 and 8"},
        {{size, 12, 5, 64, 8}, WB_ERR_MISMATCH, "rank 2 has 12, 5, 64 and 8"},
        {{size, 12, 4, 72, 8}, WB_ERR_MISMATCH, "rank 2 has 12, 4, 72 and 8"},
        {{size, 12, 4, 64, 9}, WB_ERR_MISMATCH, "rank 2 has 12, 4, 64 and 9"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        wb_moe *moe = NULL;
        expect_error(wb_moe_create(rank->comm, rank->rank == 2 ? &cases[i].config : &good, &moe),
                     cases[i].status, cases[i].words);
        expect_words("rank 2");
        expect(!moe);
        expect(!wb_moe_registered_bytes(&cases[i].config, RANKS) ==
               (cases[i].status == WB_ERR_ARG));
    }
    wb_moe_config own = good;
    own.max_sms = 1 + rank->rank * 3;
    moe_rank self;
    moe_open(&self, rank, own, 1);
    moe_round_trip(self.exchanges, full_batch(1));
    moe_close(&self);
}

static void a_bad_or_unequal_config_fails_on_every_rank(void **state)
{
    (void)state;
    const world setup = {.nranks = RANKS};
    assert_world_everywhere(setup, propose_bad_configs);
}

static void open_to_lose_a_rank(moe_rank *self, world_rank *rank, bool shrink)
{
    wb_moe_config config = moe_config_of(EXPERTS, TOP_K, HIDDEN, TOKENS);
    config.shrink = shrink;
    moe_open(self, rank, config, 1);
}

/* For `ranks` that the library has given up on. */
static moe_batch batch_without(const moe_rank *self, uint64_t seed, unsigned ranks)
{
    moe_batch batch = full_batch(seed);
    batch.masked = ranks;
    batch.missing = self->shape.config.shrink ? 0 : ranks;
    return batch;
}

/* Rank 2 stays away from the first dispatch, or only from its combine. Later calls have the usual
 * deadline of 10 s, and must not wait for it. */
static void carry_on_without_rank_2(moe_rank *self, bool after_dispatch, bool dies)
{
    moe_exchange *one = self->exchanges;
    const bool leaves = self->shape.rank == 2;
    moe_batch batch = batch_without(self, 300, 1 << 2);
    batch.timeout_us = DEADLINE_US;
    if (after_dispatch)
        batch.masked_late = batch.masked, batch.masked = 0;
    moe_load(one, batch);
    world_meet(self->rank);
    if (after_dispatch) {
        expect_ok(moe_dispatch(one, WB_MOE_BOTH));
        moe_check_dispatched(one);
    }
    world_meet(self->rank);
    if (leaves && dies)
        world_die(self->rank);
    if (leaves)
        return;
    const uint64_t started = wb_clock_ns();
    if (!after_dispatch)
        expect_ok(moe_dispatch(one, WB_MOE_BOTH));
    /* One survivor may learn of a death early, and then wait for the other's deadline. */
    one->combine.timeout_us = after_dispatch ? DEADLINE_US : 10000000;
    expect_ok(moe_combine(one, WB_MOE_BOTH));
    moe_check_combined(one);
    expect(dies || wb_clock_ns() - started >= DEADLINE_US * (uint64_t)1000);
    for (uint64_t seed = 301; seed < 305; seed++) {
        moe_round_trip(one, batch_without(self, seed, 1 << 2));
        expect_error(moe_status(self), WB_ERR_PEER, "rank 2");
        if (self->shape.config.shrink)
            expect_ok(wb_moe_poll(self->moe));
        else
            expect_error(wb_moe_poll(self->moe), WB_ERR_PEER, "missing rank are NaN");
    }
    expect(wb_clock_ns() - started < (DEADLINE_US + 2000000) * (uint64_t)1000);
    int32_t mask[RANKS];
    world_copy(self->rank, mask, wb_moe_mask(self->moe), sizeof mask);
    expect(mask[0] == 0 && mask[1] == 0 && mask[2] == 1);
}

static void be_late_and_come_back(world_rank *rank, bool shrink)
{
    moe_rank self;
    open_to_lose_a_rank(&self, rank, shrink);
    moe_exchange *one = self.exchanges;
    for (int after_dispatch = 0; after_dispatch < 2; after_dispatch++) {
        carry_on_without_rank_2(&self, after_dispatch, false);
        world_meet(rank);
        if (rank->rank == 2) { /* its stale calls must not disturb the others' next ones */
            if (!after_dispatch)
                expect_ok(moe_dispatch(one, WB_MOE_BOTH));
            expect_ok(moe_combine(one, WB_MOE_BOTH));
            /* Word of its masking may still be on its way, but ends the next wait early. */
            const uint64_t started = wb_clock_ns();
            kernels_finish(rank);
            moe_round_trip(one, batch_without(&self, 311, 1 << 0 | 1 << 1));
            expect(wb_clock_ns() - started < 2000000000);
            expect_error(moe_status(&self), WB_ERR_PEER, "rank 0 (late), rank 1 (late)");
        } else {
            moe_round_trip(one, batch_without(&self, 310, 1 << 2));
            expect_error(moe_status(&self), WB_ERR_PEER, "left out: rank 2 (late)");
            expect_ok(moe_dispatch(one, WB_MOE_SEND)); /* for the reset to drop */
        }
        expect_ok(wb_moe_reset(self.moe, self.stream));
        for (uint64_t seed = 320; seed < 323; seed++)
            moe_round_trip(one, full_batch(seed));
        expect_ok(moe_status(&self));
        expect_ok(wb_moe_poll(self.moe));
    }
    expect_ok(wb_comm_status(rank->comm));
    moe_close(&self);
}

static void be_late_with_and_without_shrinking(world_rank *rank)
{
    be_late_and_come_back(rank, false);
    be_late_and_come_back(rank, true);
}

static void a_late_rank_is_masked_until_a_reset(void **state)
{
    (void)state;
    assert_on_every_route(be_late_with_and_without_shrinking);
}

static void outlive_rank_2(world_rank *rank)
{
    moe_rank self;
    open_to_lose_a_rank(&self, rank, rank->rank == 0);
    moe_round_trip(self.exchanges, full_batch(1));
    carry_on_without_rank_2(&self, rank->setup->engine != NULL, true);
    expect_eventually(!wb_comm_alive(rank->comm, 2));
    expect_error(moe_status(&self), WB_ERR_PEER, "left out: rank 2 (lost)");

    /* A reset needs every rank, and changes nothing without. Masking is the choice to go on. */
    expect_error(wb_moe_reset(self.moe, self.stream), WB_ERR_PEER, "rank 2");
    expect_error(wb_moe_mask_rank(self.moe, RANKS, self.stream), WB_ERR_ARG, "3 is not a rank");
    moe_mask(&self, 2);
    moe_batch batch = full_batch(330);
    batch.masked = 1 << 2;
    moe_round_trip(self.exchanges, batch);
    expect_ok(wb_moe_poll(self.moe));
    moe_close(&self);
}

static void a_killed_rank_is_masked_and_the_rest_carry_on(void **state)
{
    (void)state;
    const world mapped = {.nranks = RANKS, .processes = true};
    assert_world_everywhere(mapped, outlive_rank_2);
#ifndef __SANITIZE_THREAD__ /* it cannot see that a credit from another process frees the outbox \
                             */
    const world queued = {.nranks = RANKS, .processes = true, .engine = "copy"};
    assert_world_everywhere(queued, outlive_rank_2);
#endif
}

/* Rank 0's tokens each name 8 experts of rank 1. */
static void count_what_crosses(world_rank *rank)
{
    enum { WIDE = 7168, OVERHEAD = 1024 };
    moe_rank self;
    moe_open(&self, rank, moe_config_of(16, 8, WIDE, TOKENS), 1);
    for (uint64_t format = WB_MOE_BF16; format <= WB_MOE_FP8; format++) {
        moe_batch batch = full_batch(format);
        batch.routing = ROUTE_TO_LAST_RANK;
        batch.sum = WB_MOE_EARLY;
        moe_load(self.exchanges, batch);
        const model_counters before = model_read_counters(-1);
        world_meet(rank);
        expect_ok(moe_dispatch(self.exchanges, WB_MOE_BOTH));
        moe_check_dispatched(self.exchanges);
        world_meet(rank);
        const model_counters after = model_read_counters(-1);
        const uint64_t bytes = after.bytes_written - before.bytes_written,
                       payload = TOKENS * (format == WB_MOE_BF16 ? 2 * WIDE : WIDE + WIDE / 32);
        expect(bytes >= payload && bytes <= payload + OVERHEAD);
        expect(after.writes - before.writes <= TOKENS + 4);
        world_meet(rank);
        expect_ok(moe_combine(self.exchanges, WB_MOE_BOTH));
        moe_check_combined(self.exchanges);
        world_meet(rank);
        const uint64_t back = model_read_counters(-1).bytes_written - after.bytes_written;
        expect(back >= TOKENS * 2 * WIDE && back <= TOKENS * 2 * WIDE + OVERHEAD);
        world_meet(rank);
    }
    moe_close(&self);
}

static void a_token_crosses_to_a_rank_and_back_once(void **state)
{
    (void)state;
    static const model_config model = {.adapters = 2};
    const world setup = {.nranks = 2, .engine = "mlx5", .model = &model};
    assert_world_everywhere(setup, count_what_crosses);
}

static void registered_memory_is_small_and_the_same_for_any_number_of_experts(void **state)
{
    (void)state;
    wb_moe_config config = moe_config_of(256, 16, 7168, 128);
    const size_t bytes = wb_moe_registered_bytes(&config, 32);
    assert_in_range(bytes, 1, 256 << 20);
    for (config.experts = 32; config.experts <= WB_MOE_MAX_EXPERTS; config.experts *= 2)
        assert_int_equal(wb_moe_registered_bytes(&config, 32), bytes);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(halves_go_apart_two_at_a_time_and_never_overwrite_a_slow_peer),
        cmocka_unit_test(bad_input_gives_the_numbers_and_corrupts_nothing),
        cmocka_unit_test(a_bad_or_unequal_config_fails_on_every_rank),
        cmocka_unit_test(a_late_rank_is_masked_until_a_reset),
        cmocka_unit_test(a_token_crosses_to_a_rank_and_back_once),
        cmocka_unit_test(registered_memory_is_small_and_the_same_for_any_number_of_experts),
        cmocka_unit_test(a_killed_rank_is_masked_and_the_rest_carry_on),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
