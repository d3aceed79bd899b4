/* MoE calls that are out of order, and ranks that are left out, give errors and no wrong sums. */
#include <unistd.h>

#include "support/kernels.h"
#include "support/moe_rank.h"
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

static void assert_on_both_routes(void (*rank_main)(world_rank *rank))
{
    const world mapped = {.nranks = RANKS}, queued = {.nranks = RANKS, .engine = "copy"};
    assert_world_everywhere(mapped, rank_main);
    assert_world_everywhere(queued, rank_main);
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
    expect_error(moe_status(&self), WB_ERR_ARG, "received before it was sent");
    moe_check_dispatched(one);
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
    assert_on_both_routes(misorder_the_halves);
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
    assert_on_both_routes(combine_an_unreceived_dispatch);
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
    assert_on_both_routes(mask_rank_2_by_hand);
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
    assert_on_both_routes(wait_out_rank_2_alone);
}

static void combine_with_a_blank_handle(world_rank *rank)
{
    static const char blank[64] = {0};
    moe_rank self;
    open_usual(&self, rank, 1);
    moe_exchange *one = self.exchanges;
    moe_batch batch = batch_without(4, 0);
    batch.masked_late = rank->rank == 2 ? 0 : 1 << 2;
    moe_load(one, batch);
    expect_ok(moe_dispatch(one, WB_MOE_BOTH));
    moe_check_dispatched(one);
    if (rank->rank == 2)
        world_copy(rank, one->dispatch.handle, blank, sizeof blank);
    world_meet(rank);
    const uint64_t started = wb_clock_ns();
    expect_ok(moe_combine(one, WB_MOE_BOTH));
    if (rank->rank == 2) {
        expect_error(moe_status(&self), WB_ERR_ARG, "a handle was not from");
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
    assert_on_both_routes(combine_with_a_blank_handle);
}

static void dispatch_in_two_formats(world_rank *rank)
{
    moe_rank self;
    open_usual(&self, rank, 1);
    moe_batch batch = batch_without(4, rank->rank == 2 ? 1 << 0 | 1 << 1 : 1 << 2);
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
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
