/* MoE calls that are out of order, and ranks that are left out, give errors and no wrong sums. */
#include <unistd.h>

#include "moe/moe_rank.h"
#include "support/kernels.h"
#include "support/worlds.h"

enum { RANKS = 3, EXPERTS = 12, TOP_K = 4, HIDDEN = 1032, TOKENS = 8 };

static void open_usual(moe_rank *self, world_rank *rank, int exchanges)
{
    moe_open(self, rank, moe_config_of(EXPERTS, TOP_K, HIDDEN, TOKENS), exchanges);
}

static moe_batch batch_without(uint64_t seed, unsigned masked)
{
    moe_batch batch = {.seed = seed, .tokens = TOKENS};
    batch.masked = masked;
    return batch;
}

/* For a combine's receive that must be refused. */
static void expect_only_nan(moe_exchange *one, const char *words)
{
    one->batch.nan_tokens = ~(uint64_t)0;
    moe_check_combined(one);
    one->batch.nan_tokens = 0;
    expect_error(moe_status(one->owner), WB_ERR_ARG, words);
}

static void misorder_the_halves(world_rank *rank)
{
    moe_rank self;
    open_usual(&self, rank, 1);
    moe_exchange *one = self.exchanges;
    moe_round_trip(one, batch_without(1, 0));
    moe_load(one, batch_without(2, 0));
    expect_ok(moe_dispatch(one, WB_MOE_SEND));
    expect_error(moe_dispatch(one, WB_MOE_SEND), WB_ERR_ARG, "handle's last send");
    expect_error(moe_combine(one, WB_MOE_BOTH), WB_ERR_ARG, "handle's last send");
    expect_ok(moe_dispatch(one, WB_MOE_RECEIVE));
    expect_ok(moe_combine(one, WB_MOE_RECEIVE));
    expect_only_nan(one, "received before it was sent");
    expect_ok(moe_combine(one, WB_MOE_SEND));
    expect_error(moe_combine(one, WB_MOE_SEND), WB_ERR_ARG, "handle's last send");
    expect_error(moe_dispatch(one, WB_MOE_BOTH), WB_ERR_ARG, "handle's last send");
    expect_ok(moe_combine(one, WB_MOE_RECEIVE));
    moe_check_combined(one);
    expect_ok(moe_status(&self));
    moe_close(&self);
}

static void halves_out_of_order_are_refused(void **state)
{
    (void)state;
    moe_assert_on_both_routes(RANKS, misorder_the_halves);
}

/* The host does not know the copy, just as it does not see a graph's calls. */
static void combine_an_unreceived_dispatch(world_rank *rank)
{
    moe_rank self;
    open_usual(&self, rank, 2);
    moe_exchange *one = self.exchanges, *copy = one + 1;
    moe_load(one, batch_without(1, 0));
    moe_load(copy, batch_without(1, 0));
    expect_ok(moe_dispatch(one, WB_MOE_SEND));
    kernels_finish(rank);
    world_meet(rank);
    world_copy(rank, copy->dispatch.handle, one->dispatch.handle, wb_moe_handle_bytes(self.moe));
    expect_ok(moe_combine(copy, WB_MOE_SEND));
    expect_error(moe_status(&self), WB_ERR_ARG, "before its dispatch was received");
    moe_close(&self);
}

static void a_combine_needs_a_received_dispatch(void **state)
{
    (void)state;
    moe_assert_on_both_routes(RANKS, combine_an_unreceived_dispatch);
}

/* Rank 2's combine comes two exchanges late, when its slot holds another's rows. */
static void mask_rank_2_by_hand(world_rank *rank)
{
    moe_rank self;
    open_usual(&self, rank, 1);
    moe_exchange *one = self.exchanges;
    moe_batch batch = batch_without(4, 0);
    batch.masked_late = rank->rank == 2 ? 0 : 1 << 2;
    moe_load(one, batch);
    expect_ok(moe_dispatch(one, WB_MOE_BOTH));
    moe_check_dispatched(one);
    world_meet(rank);
    if (rank->rank != 2) {
        const int32_t masked = 1;
        world_copy(rank, wb_moe_mask(self.moe) + 2, &masked, sizeof masked);
        expect_ok(moe_combine(one, WB_MOE_BOTH));
        moe_check_combined(one);
        moe_round_trip(one, batch_without(8, 1 << 2));
        moe_load(one, batch_without(12, 1 << 2));
        expect_ok(moe_dispatch(one, WB_MOE_BOTH));
        expect_ok(moe_combine(one, WB_MOE_SEND));
        kernels_finish(rank);
    }
    world_meet(rank);
    if (rank->rank == 2) {
        const uint64_t started = wb_clock_ns();
        if (rank->setup->engine) { /* word may be on its way, and this waits for it */
            expect_ok(moe_dispatch(one, WB_MOE_BOTH));
        }
        expect_ok(moe_combine(one, WB_MOE_BOTH));
        expect_error(moe_status(&self), WB_ERR_PEER, "rank 0 (late), rank 1 (late)");
        expect(wb_clock_ns() - started < 5000000000);
    }
    world_meet(rank);
    if (rank->rank != 2) {
        expect_ok(moe_combine(one, WB_MOE_RECEIVE));
        moe_check_combined(one);
    }
    moe_close(&self);
}

static void a_rank_masked_by_hand_is_told(void **state)
{
    (void)state;
    moe_assert_on_both_routes(RANKS, mask_rank_2_by_hand);
}

static void set_reserved_fields(world_rank *rank)
{
    moe_rank self;
    wb_moe *moe;
    wb_moe_config config = moe_config_of(EXPERTS, TOP_K, HIDDEN, TOKENS);
    config.reserved = 7;
    expect_error(wb_moe_create(rank->comm, &config, &moe), WB_ERR_ARG, "`reserved` is 7");
    open_usual(&self, rank, 1);
    moe_load(self.exchanges, batch_without(1, 0));
    self.exchanges->dispatch.reserved = 7;
    expect_error(moe_dispatch(self.exchanges, WB_MOE_BOTH), WB_ERR_ARG, "`reserved` is 7");
    moe_close(&self);
}

static void reserved_fields_must_be_zero(void **state)
{
    (void)state;
    const world setup = {.nranks = RANKS};
    assert_world_everywhere(setup, set_reserved_fields);
}

/* Rank 1 does not wait for rank 2, so its combine's deadline ends before rank 0's dispatch. */
static void wait_out_rank_2_alone(world_rank *rank)
{
    moe_rank self;
    open_usual(&self, rank, 1);
    moe_exchange *one = self.exchanges;
    moe_batch batch = batch_without(4, 1 << 2);
    batch.timeout_us = 1000000;
    batch.missing = rank->rank == 0 ? 1 << 2 : 0;
    moe_load(one, batch);
    const int32_t masked = 1;
    if (rank->rank == 1)
        world_copy(rank, wb_moe_mask(self.moe) + 2, &masked, sizeof masked);
    world_meet(rank);
    if (rank->rank != 2) {
        expect_ok(moe_dispatch(one, WB_MOE_SEND));
        usleep(rank->rank == 0 ? 100000 : 0);
        expect_ok(moe_dispatch(one, WB_MOE_RECEIVE));
        expect_ok(moe_combine(one, WB_MOE_BOTH));
        expect_error(moe_status(&self), WB_ERR_PEER, "left out: rank 2 (late)");
        moe_check_combined(one);
    }
    moe_close(&self);
}

static void a_rank_that_waits_for_a_silent_one_is_not_masked(void **state)
{
    (void)state;
    moe_assert_on_both_routes(RANKS, wait_out_rank_2_alone);
}

static void combine_with_a_blank_handle(world_rank *rank)
{
    static const char blank[64] = {0};
    moe_rank self;
    open_usual(&self, rank, 1);
    moe_exchange *one = self.exchanges;
    moe_batch batch = batch_without(4, 0);
    batch.missing = batch.masked_late = rank->rank == 2 ? 0 : 1 << 2;
    moe_load(one, batch);
    expect_ok(moe_dispatch(one, WB_MOE_BOTH));
    moe_check_dispatched(one);
    if (rank->rank == 2)
        world_copy(rank, one->dispatch.handle, blank, sizeof blank);
    world_meet(rank);
    const uint64_t started = wb_clock_ns();
    expect_ok(moe_combine(one, WB_MOE_BOTH));
    if (rank->rank == 2) {
        expect_only_nan(one, "a handle was not from");
    } else {
        expect_error(moe_status(&self), WB_ERR_PEER, "left out: rank 2 (late)");
        moe_check_combined(one);
    }
    expect(wb_clock_ns() - started < 5000000000); /* half the deadline */
    expect_ok(wb_moe_reset(self.moe, self.stream));
    moe_round_trip(one, batch_without(5, 0));
    expect_ok(moe_status(&self));
    moe_close(&self);
}

static void a_bad_handle_costs_the_peers_no_deadline(void **state)
{
    (void)state;
    moe_assert_on_both_routes(RANKS, combine_with_a_blank_handle);
}

static void dispatch_in_two_formats(world_rank *rank)
{
    moe_rank self;
    open_usual(&self, rank, 1);
    moe_batch batch = batch_without(4, rank->rank == 2 ? 1 << 0 | 1 << 1 : 1 << 2);
    batch.missing = batch.masked;
    batch.format = rank->rank == 2 ? WB_MOE_FP8 : WB_MOE_BF16;
    moe_round_trip(self.exchanges, batch);
    expect_error(moe_status(&self), WB_ERR_MISMATCH, "dispatched in another format");
    expect_error(moe_status(&self), WB_ERR_PEER,
                 rank->rank == 2 ? "rank 0 (late), rank 1 (late)" : "left out: rank 2 (late)");
    moe_close(&self);
}

static void a_rank_with_another_format_is_masked(void **state)
{
    (void)state;
    const world setup = {.nranks = RANKS};
    assert_world_everywhere(setup, dispatch_in_two_formats);
}

static void receive_twice(world_rank *rank)
{
    moe_rank self;
    open_usual(&self, rank, 2);
    moe_exchange *first = self.exchanges, *later = first + 1;
    moe_load(first, batch_without(1, 0));
    expect_ok(moe_dispatch(first, WB_MOE_BOTH));
    for (uint64_t seed = 2; seed < 5; seed++) { /* at once, and with other rows in either slot */
        expect_ok(moe_dispatch(first, WB_MOE_RECEIVE));
        expect_error(moe_status(&self), WB_ERR_ARG, "or twice");
        moe_check_dispatched(first);
        moe_round_trip(later, batch_without(seed, 0));
    }
    expect_ok(moe_combine(first, WB_MOE_BOTH));
    moe_check_combined(first);
    for (uint64_t seed = 5; seed < 8; seed++) {
        expect_ok(moe_combine(first, WB_MOE_RECEIVE));
        expect_only_nan(first, "or twice");
        moe_round_trip(later, batch_without(seed, 0));
    }
    expect_ok(moe_status(&self));
    moe_close(&self);
}

static void a_second_receive_is_refused(void **state)
{
    (void)state;
    moe_assert_on_both_routes(RANKS, receive_twice);
}

/* With two routings, this misuse makes two ranks return rows to one place. The receiver uses
 * neither, but ThreadSanitizer would report the writes, so there both dispatches route alike. */
#ifdef __SANITIZE_THREAD__
enum { ROUTINGS = 1 };
#else
enum { ROUTINGS = 2 };
#endif

static void combine_in_another_order(world_rank *rank)
{
    moe_rank self;
    open_usual(&self, rank, 2);
    for (int i = 0; i < 2; i++) {
        moe_load(&self.exchanges[i], batch_without(1 + (uint64_t)(i % ROUTINGS), 0));
        expect_ok(moe_dispatch(&self.exchanges[i], WB_MOE_BOTH));
    }
    for (int i = 0; i < 2; i++) {
        moe_exchange *one = &self.exchanges[i ^ (rank->rank == 1)];
        expect_ok(moe_combine(one, WB_MOE_BOTH));
        expect_only_nan(one, "combined with the handle of another dispatch");
    }
    for (int i = 1; i >= 0; i--) { /* any order will do, if all keep it */
        expect_ok(moe_combine(&self.exchanges[i], WB_MOE_BOTH));
        moe_check_combined(&self.exchanges[i]);
    }
    expect_ok(moe_status(&self));
    moe_close(&self);
}

static void combines_of_different_dispatches_are_not_paired(void **state)
{
    (void)state;
    moe_assert_on_both_routes(RANKS, combine_in_another_order);
}

static void use_handles_from_before_a_reset(world_rank *rank)
{
    moe_rank self;
    open_usual(&self, rank, 3);
    moe_exchange *received = self.exchanges, *dropped = received + 1, *fresh = received + 2;
    moe_load(received, batch_without(1, 0));
    moe_load(dropped, batch_without(2, (1 << RANKS) - 1));
    expect_ok(moe_dispatch(dropped, WB_MOE_SEND));
    expect_ok(moe_dispatch(received, WB_MOE_BOTH));
    expect_ok(wb_moe_reset(self.moe, self.stream));

    /* It is the first exchange since the reset, as the dropped one was the first before it. */
    moe_load(fresh, batch_without(3, 0));
    expect_ok(moe_dispatch(fresh, WB_MOE_SEND));
    expect_ok(moe_dispatch(dropped, WB_MOE_RECEIVE));
    expect_error(moe_status(&self), WB_ERR_ARG, "since the last reset");
    moe_check_dispatched(dropped);
    expect_ok(moe_dispatch(fresh, WB_MOE_RECEIVE));
    expect_ok(moe_combine(fresh, WB_MOE_BOTH));
    moe_check_combined(fresh);
    world_meet(rank);

    expect_ok(moe_combine(received, WB_MOE_BOTH));
    expect_only_nan(received, "since the last reset");
    moe_close(&self);
}

static void a_handle_from_before_a_reset_is_refused(void **state)
{
    (void)state;
    moe_assert_on_both_routes(RANKS, use_handles_from_before_a_reset);
}

static void pass_shorter_structs(world_rank *rank)
{
    moe_rank self;
    wb_moe_config config = moe_config_of(EXPERTS, TOP_K, HIDDEN, TOKENS);
    config.size = offsetof(wb_moe_config, shrink);
    config.shrink = config.trap_in_graphs = 7;
    moe_open(&self, rank, config, 1);
    moe_exchange *one = self.exchanges;
    moe_load(one, batch_without(1, 0));
    one->dispatch.size = offsetof(wb_moe_dispatch_args, wait_ns);
    one->combine.size = offsetof(wb_moe_combine_args, topk_idx);
    one->combine.topk_idx = one->dispatch.wait_ns = (int64_t *)(one->own.base + 1);
    expect_ok(moe_dispatch(one, WB_MOE_BOTH));
    expect_ok(moe_combine(one, WB_MOE_BOTH));
    moe_check_combined(one);
    expect_ok(moe_status(&self));
    moe_close(&self);
}

static void fields_beyond_a_structs_size_are_not_read(void **state)
{
    (void)state;
    const world setup = {.nranks = RANKS};
    assert_world_everywhere(setup, pass_shorter_structs);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(halves_out_of_order_are_refused),
        cmocka_unit_test(a_combine_needs_a_received_dispatch),
        cmocka_unit_test(a_rank_masked_by_hand_is_told),
        cmocka_unit_test(reserved_fields_must_be_zero),
        cmocka_unit_test(a_rank_that_waits_for_a_silent_one_is_not_masked),
        cmocka_unit_test(a_bad_handle_costs_the_peers_no_deadline),
        cmocka_unit_test(a_rank_with_another_format_is_masked),
        cmocka_unit_test(a_second_receive_is_refused),
        cmocka_unit_test(combines_of_different_dispatches_are_not_paired),
        cmocka_unit_test(a_handle_from_before_a_reset_is_refused),
        cmocka_unit_test(fields_beyond_a_structs_size_are_not_read),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
