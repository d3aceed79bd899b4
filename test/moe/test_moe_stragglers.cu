/* A masked rank's late writes spoil nobody's rows, and late puts to it bring it no wrong ones. */
#include <signal.h>
#include <unistd.h>

#include "moe/moe_stragglers.h"
#include "support/kernels.h"
#include "support/stopping.h"
#include "support/worlds.h"

enum { RANKS = 4, EXPERTS = 16, TOP_K = 4, HIDDEN = 1032, TOKENS = 8 };

static moe_batch batch_of(const moe_rank *self, uint64_t seed, unsigned masked, unsigned late)
{
    const moe_batch batch = {.seed = seed,
                             .tokens = self->shape.config.max_tokens,
                             .masked = masked,
                             .masked_late = late};
    return batch;
}

static void dispatch_two(moe_rank *self, uint64_t seed, unsigned masked, unsigned late)
{
    for (int i = 0; i < 2; i++) {
        moe_load(&self->exchanges[i], batch_of(self, seed + (uint64_t)i, masked, late));
        expect_ok(moe_dispatch(&self->exchanges[i], WB_MOE_BOTH));
        moe_check_dispatched(&self->exchanges[i]);
    }
}

static void combine_two(moe_rank *self, wb_moe_phases phases)
{
    for (int i = 0; i < 2; i++) {
        expect_ok(moe_combine(&self->exchanges[i], phases));
        if (phases & WB_MOE_RECEIVE)
            moe_check_combined(&self->exchanges[i]);
    }
    kernels_finish(self->rank);
}

/* Ranks 3 and then 2 stall with a combine for each side unsent, or in their queues. Their rows land
 * while the others have rows of later combines in both sides. */
static void write_late(world_rank *rank)
{
    moe_rank self;
    moe_open(&self, rank, moe_config_of(EXPERTS, TOP_K, HIDDEN, TOKENS), 2);
    const bool queued = rank->setup->engine != NULL;
    unsigned masked = 0;
    for (int straggler = 3; straggler >= 2; masked |= 1u << straggler--) {
        if (rank->rank <= straggler) {
            dispatch_two(&self, 10 * (uint64_t)straggler, masked, 1u << straggler);
            world_drain(rank);
        }
        if (rank->rank == straggler && queued) {
            world_pause_engine(rank, true);
            combine_two(&self, WB_MOE_SEND);
        }
        world_meet(rank);
        if (rank->rank < straggler) {
            moe_mask(&self, straggler);
            combine_two(&self, WB_MOE_BOTH);
        }
    }
    if (rank->rank < 2) {
        dispatch_two(&self, 40, masked, 0);
        combine_two(&self, WB_MOE_SEND);
        world_drain(rank);
    }
    world_meet(rank);
    if (rank->rank >= 2 && queued) {
        world_pause_engine(rank, false);
        world_drain(rank);
    } else if (rank->rank >= 2) {
        forget_being_masked(&self);
        combine_two(&self, WB_MOE_SEND);
    }
    world_meet(rank);
    if (rank->rank < 2) {
        combine_two(&self, WB_MOE_RECEIVE);
        expect_ok(wb_moe_poll(self.moe));
    }
    expect_ok(wb_moe_reset(self.moe, self.stream));
    dispatch_two(&self, 50, 0, 0);
    combine_two(&self, WB_MOE_BOTH);
    expect_ok(moe_status(&self));
    moe_close(&self);
}

static void rows_that_masked_ranks_write_late_spoil_no_others(void **state)
{
    (void)state;
    /* Ranks 2 and 3 map each other, or rank 2 would wait for its puts before it stalls. */
    static const model_config model = {.adapters = RANKS, .seed = 5};
    const world setups[] = {
        {.nranks = RANKS},
        {.nranks = RANKS, .engine = "copy", .hosts = "abcc"},
        {.nranks = RANKS, .engine = "mlx5", .hosts = "abcc", .model = &model},
    };
    for (size_t i = 0; i < sizeof setups / sizeof *setups; i++)
        assert_world_everywhere(setups[i], write_late);
}

/* Two combines whose 1024 rows are all rank 1's need twice the spare rows that there are. */
static void use_up_the_spare_rows(world_rank *rank)
{
    moe_rank self;
    moe_open(&self, rank, moe_config_of(32, 16, 8, 64), 2);
    for (int i = 0; i < 2; i++) {
        moe_batch batch = batch_of(&self, (uint64_t)i, 0, 1 << 1);
        batch.routing = ROUTE_TO_LAST_RANK;
        moe_load(&self.exchanges[i], batch);
        expect_ok(moe_dispatch(&self.exchanges[i], WB_MOE_BOTH));
    }
    kernels_finish(rank);
    world_meet(rank);
    if (rank->rank == 0) {
        moe_mask(&self, 1);
        combine_two(&self, WB_MOE_BOTH);
        moe_batch batch = batch_of(&self, 2, 1 << 1, 0);
        moe_round_trip(self.exchanges, batch);
        expect_ok(wb_moe_poll(self.moe));
        batch.missing = 1 << 0;
        moe_round_trip(self.exchanges, batch);
        expect_error(moe_status(&self), WB_ERR_NOMEM, "all 1024 spare rows are taken");
    }
    expect_ok(wb_moe_reset(self.moe, self.stream));
    dispatch_two(&self, 3, 0, 0);
    combine_two(&self, WB_MOE_BOTH);
    expect_ok(moe_status(&self));
    moe_close(&self);
}

static void without_a_spare_row_a_token_is_nan_until_a_reset(void **state)
{
    (void)state;
    moe_assert_on_both_routes(2, use_up_the_spare_rows);
}

/* Rank 2 is stopped with a dispatch and a combine to receive, each more than its sockets hold. The
 * others go on until they have used both sides again, and then it wakes and receives. */
static void receive_late(world_rank *rank)
{
    moe_rank self;
    moe_open(&self, rank, moe_config_of(3, 2, 1 << 20, 4), 3);
    moe_exchange *combined = self.exchanges, *dispatched = combined + 1, *later = combined + 2;
    pid_t own = getpid(), processes[3];
    expect_ok(wb_comm_allgather(rank->comm, &own, processes, sizeof own));
    const unsigned late = rank->rank == 2 ? 0 : 1 << 2;
    moe_load(combined, batch_of(&self, 1, 0, late));
    moe_load(dispatched, batch_of(&self, 2, late, 0));
    expect_ok(moe_dispatch(combined, WB_MOE_BOTH));
    world_meet(rank);
    if (rank->rank != 2)
        expect_eventually(is_stopped(processes[2]));
    expect_ok(moe_dispatch(dispatched, WB_MOE_SEND));
    expect_ok(moe_combine(combined, WB_MOE_SEND));
    if (rank->rank == 2) {
        world_drain(rank);
        wake_up_in_any_case();
        raise(SIGSTOP);
    } else {
        moe_mask(&self, 2);
    }
    expect_ok(moe_dispatch(dispatched, WB_MOE_RECEIVE));
    expect_ok(moe_combine(combined, WB_MOE_RECEIVE));
    moe_check_dispatched(dispatched);
    moe_check_combined(combined);
    if (rank->rank != 2) {
        for (uint64_t seed = 3; seed < 5; seed++)
            moe_round_trip(later, batch_of(&self, seed, late, 0));
        expect_ok(rank->rank ? wb_comm_send(rank->comm, 0, 0, &own, sizeof own)
                             : wb_comm_recv(rank->comm, 1, 0, &own, sizeof own));
        if (rank->rank == 0)
            kill(processes[2], SIGCONT);
    }
    expect_ok(wb_moe_poll(self.moe));
    moe_close(&self);
}

static void a_masked_rank_gets_the_rows_that_were_signalled(void **state)
{
    (void)state;
    skip_unless_libfabric();
    if (!PROXIES_IN_PROCESSES)
        skip();
    const world setup = {.nranks = 3, .processes = true, .engine = "fabric"};
    assert_world(setup, receive_late);
}

static void reset_with_puts_on_their_way(world_rank *rank)
{
    moe_rank self;
    moe_open(&self, rank, moe_config_of(EXPERTS, TOP_K, HIDDEN, TOKENS), 2);
    moe_exchange *one = self.exchanges;
    moe_load(one, batch_of(&self, 1, 0, 0));
    if (rank->rank == 0) {
        world_pause_engine(rank, true);
        expect_ok(wb_comm_set_timeouts(rank->comm, 1000, 0));
    }
    expect_ok(moe_dispatch(one, WB_MOE_SEND));
    world_meet(rank);
    expect_error(wb_moe_reset(self.moe, self.stream), WB_ERR_TIMEOUT,
                 "rank 0: its puts have not all landed");
    expect_ok(wb_comm_set_timeouts(rank->comm, 20000, 0));
    world_pause_engine(rank, false);
    expect_ok(moe_dispatch(one, WB_MOE_RECEIVE));
    expect_ok(moe_combine(one, WB_MOE_BOTH));
    moe_check_combined(one);
    expect_ok(wb_moe_reset(self.moe, self.stream));
    moe_round_trip(one, batch_of(&self, 2, 0, 0));
    expect_ok(moe_status(&self));
    moe_close(&self);
}

static void a_reset_whose_flush_fails_changes_nothing_on_any_rank(void **state)
{
    (void)state;
    const world setup = {.nranks = 2, .engine = "copy"};
    assert_world_everywhere(setup, reset_with_puts_on_their_way);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(rows_that_masked_ranks_write_late_spoil_no_others),
        cmocka_unit_test(without_a_spare_row_a_token_is_nan_until_a_reset),
        cmocka_unit_test(a_masked_rank_gets_the_rows_that_were_signalled),
        cmocka_unit_test(a_reset_whose_flush_fails_changes_nothing_on_any_rank),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
