/* A barrier passes only with every member, unless the caller chose to go on without lost ones. */
#include "support/watch.h"
#include "support/worlds.h"

#define BYTES 4096

/* values: the team, the status, the scope. */
KERNEL(meet)
{
    CHECK(wb_barrier((wb_team)k.values[0], (wb_scope)k.values[2]) == (wb_status)k.values[1]);
}

/* values: the team. */
KERNEL(abandon)
{
    CHECK_OK(wb_barrier_abandon((wb_team)k.values[0], WB_BLOCK));
}

static void expect_failure(world_rank *rank, wb_status status, const char *words)
{
    expect_error(wb_comm_status(rank->comm), status, words);
    expect_ok(wb_comm_clear_status(rank->comm));
}

static void expect_barrier(world_rank *rank, wb_team team, wb_status status, const char *words)
{
    RUN(rank, meet, 1, 64, (uint64_t)team, (uint64_t)status, WB_BLOCK);
    expect_failure(rank, status, words);
}

static void time_out_in_a_barrier(world_rank *rank, wb_team team)
{
    expect_ok(wb_comm_set_timeouts(rank->comm, 4 * SHORT_MS, 0));
    expect_barrier(rank, team, WB_ERR_TIMEOUT, "wanted");
    expect_ok(wb_comm_set_timeouts(rank->comm, LONG_MS, 0));
}

/* Making a stream may wait for another rank's kernel. */
static wb_team meet_in_a_new_team(world_rank *rank)
{
    wb_team team;
    kernels_report(rank);
    expect_ok(wb_team_create(rank->comm, NULL, WB_ALL_RANKS, &team));
    expect_barrier(rank, team, WB_OK, "");
    return team;
}

static void on_both_routes(int nranks, void (*rank_main)(world_rank *rank))
{
    world setup = {.nranks = nranks, .channels = 2, .buffer_bytes = BYTES};
    assert_world_everywhere(setup, rank_main);
    setup.engine = "copy";
    assert_world_everywhere(setup, rank_main);
}

static void lose_a_member(world_rank *rank)
{
    const wb_team team = meet_in_a_new_team(rank);
    world_meet(rank);
    if (rank->rank == 2) {
        expect_ok(wb_comm_abort(rank->comm));
        world_meet(rank); /* it stays: its clean-up would hold up the others' CUDA calls */
        return;
    }
    for (int tries = 0; tries < 2; tries++)
        expect_barrier(rank, team, WB_ERR_PEER, "wb_barrier with rank 2");
    world_meet(rank);
    expect_ok(wb_stream_barrier(rank->comm, team, kernels_stream(rank)));
    kernels_finish(rank);
    expect_failure(rank, WB_ERR_PEER, "wb_barrier with rank 2");

    expect_ok(wb_team_tolerate_loss(rank->comm, team));
    expect_barrier(rank, team, WB_OK, "");
    expect_ok(wb_stream_barrier(rank->comm, team, kernels_stream(rank)));
    kernels_finish(rank);
    expect_ok(wb_comm_status(rank->comm));
    if (rank->rank == 0) /* the living are still waited for */
        time_out_in_a_barrier(rank, team);
    world_meet(rank);
}

static void a_lost_member_fails_every_barrier_until_the_caller_tolerates_it(void **state)
{
    (void)state;
    on_both_routes(3, lose_a_member);
}

/* One thread waits for both: rank 1, which stays away, and rank 2, which is lost meanwhile. */
static void lose_a_member_behind_a_late_one(world_rank *rank)
{
    const wb_team team = meet_in_a_new_team(rank);
    if (rank->rank == 0)
        START(rank, meet, 1, 1, (uint64_t)team, WB_ERR_PEER, WB_THREAD);
    world_meet(rank);
    if (rank->rank == 2) {
        sleep_ms(SHORT_MS);
        expect_ok(wb_comm_abort(rank->comm));
    }
    kernels_finish(rank);
    if (rank->rank == 0)
        expect_failure(rank, WB_ERR_PEER, "wb_barrier with rank 2");
    world_meet(rank);
}

static void a_late_member_does_not_hide_a_lost_one(void **state)
{
    (void)state;
    on_both_routes(3, lose_a_member_behind_a_late_one);
}

static void arrive_and_leave(world_rank *rank)
{
    const wb_team team = meet_in_a_new_team(rank);
    if (rank->rank == 1) {
        time_out_in_a_barrier(rank, team);
        world_drain(rank);
        expect_ok(wb_comm_abort(rank->comm));
        return;
    }
    expect_eventually(!wb_comm_alive(rank->comm, 1));
    expect_barrier(rank, team, WB_OK, "");
    expect_barrier(rank, team, WB_ERR_PEER, "wb_barrier with rank 1");
}

static void a_member_that_arrived_before_it_left_counts_once(void **state)
{
    (void)state;
    on_both_routes(2, arrive_and_leave);
}

KERNEL(get_from_rank_1)
{
    CHECK_OK(
        wb_get(wb_link_to(k.ctx, 1, 1), wb_at(k.buffer, 0), wb_at(k.buffer, 64), 64, WB_THREAD));
}

static void arrive_and_leave_under_a_get(world_rank *rank)
{
    const wb_team team = meet_in_a_new_team(rank);
    if (rank->rank == 1) {
        time_out_in_a_barrier(rank, team);
        world_drain(rank);
    }
    world_meet(rank);
    if (rank->rank == 0) {
        world_pause_engine(rank, true);
        RUN(rank, get_from_rank_1, 1, 1, 0);
    }
    world_meet(rank);
    if (rank->rank == 1) {
        expect_ok(wb_comm_abort(rank->comm));
    } else {
        for (int tries = 0; tries < 2; tries++)
            expect_barrier(rank, team, WB_ERR_PEER, "wb_barrier with rank 1 on channel 1");
        expect_ok(wb_team_tolerate_loss(rank->comm, team));
        expect_barrier(rank, team, WB_OK, "");
    }
    world_meet(rank); /* rank 1's frees would hold up the model adapter while it makes the cut */
}

static void a_lost_members_arrival_does_not_make_up_for_a_get_that_never_landed(void **state)
{
    (void)state;
    const model_config model = {.adapters = 2};
    world setup = {.nranks = 2, .engine = "copy", .channels = 2, .buffer_bytes = BYTES};
    assert_world_everywhere(setup, arrive_and_leave_under_a_get);
    setup.engine = "mlx5";
    setup.model = &model;
    assert_world_everywhere(setup, arrive_and_leave_under_a_get);
}

/* Rank 0 has not flushed its own arrival, which rank 1 takes. */
static void pass_and_leave_between_two_tries(world_rank *rank)
{
    const wb_team team = meet_in_a_new_team(rank);
    for (int tries = 0; tries < 2 && rank->rank == 0; tries++)
        time_out_in_a_barrier(rank, team);
    world_meet(rank);
    if (rank->rank == 0)
        expect_eventually(!wb_comm_alive(rank->comm, 1));
    expect_barrier(rank, team, WB_OK, "");
    if (rank->rank == 1)
        expect_ok(wb_comm_abort(rank->comm));
}

static void a_barrier_is_resumed_after_a_member_has_passed_it_and_left(void **state)
{
    (void)state;
    on_both_routes(2, pass_and_leave_between_two_tries);
}

/* Rank 0 spends most of its deadline on rank 1, and then cannot deliver its own arrival. */
static void stall_behind_a_late_member(world_rank *rank)
{
    enum { DEADLINE_MS = 2000, LATE_MS = 1200 };
    const int longest_ms = DEADLINE_MS + 3 * LATE_MS / 4;
    const wb_team team = meet_in_a_new_team(rank);
    world_meet(rank);
    if (rank->rank == 0) {
        world_pause_engine(rank, true);
        expect_ok(wb_comm_set_timeouts(rank->comm, DEADLINE_MS, 0));
    }
    world_meet(rank);
    if (rank->rank == 1) {
        sleep_ms(LATE_MS);
        expect_barrier(rank, team, WB_OK, "");
    } else {
        const double entered_ms = clock_ms();
        expect_barrier(rank, team, WB_OK, "");
        expect(clock_ms() - entered_ms < longest_ms);
        world_pause_engine(rank, false);
    }
    world_meet(rank);
}

static void all_steps_of_a_barrier_share_one_deadline(void **state)
{
    (void)state;
    const world setup = {.nranks = 2, .engine = "copy"};
    assert_world_everywhere(setup, stall_behind_a_late_member);
}

/* Rank 1 finds rank 0 there and has nothing to flush, so only its own arrival keeps it. */
static void die_right_after_the_last_barrier(world_rank *rank)
{
    const wb_team team = meet_in_a_new_team(rank);
    if (rank->rank == 1) {
        sleep_ms(SHORT_MS);
        RUN(rank, meet, 1, 64, (uint64_t)team, WB_OK, WB_BLOCK);
        world_die(rank);
    }
    expect_barrier(rank, team, WB_OK, "");
}

static void a_rank_that_ends_right_after_the_last_barrier_fails_nobody(void **state)
{
    (void)state;
    world setup = {.nranks = 2, .processes = true};
    assert_world(setup, die_right_after_the_last_barrier);
    skip_unless_libfabric();
    setup.engine = "fabric";
    for (int run = 0; run < 5 && PROXIES_IN_PROCESSES; run++)
        assert_world(setup, die_right_after_the_last_barrier);
}

static void move_on_from_a_barrier(world_rank *rank)
{
    const wb_team team = meet_in_a_new_team(rank);
    if (rank->rank == 0) {
        time_out_in_a_barrier(rank, team);
        RUN(rank, abandon, 1, 64, (uint64_t)team);
        world_drain(rank);
    }
    world_meet(rank);
    for (int tries = 0; tries < 2 && rank->rank == 1; tries++)
        expect_barrier(rank, team, WB_ERR_PEER, "rank 0 has abandoned this barrier");
    world_meet(rank);
    if (rank->rank == 0) /* rank 1's arrival was for the round before */
        time_out_in_a_barrier(rank, team);
    world_meet(rank);
    if (rank->rank == 1)
        RUN(rank, abandon, 1, 64, (uint64_t)team);
    expect_barrier(rank, team, WB_OK, "");
}

static void an_abandoned_barrier_fails_on_late_members_and_keeps_all_in_step(void **state)
{
    (void)state;
    on_both_routes(2, move_on_from_a_barrier);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_lost_member_fails_every_barrier_until_the_caller_tolerates_it),
        cmocka_unit_test(a_late_member_does_not_hide_a_lost_one),
        cmocka_unit_test(a_member_that_arrived_before_it_left_counts_once),
        cmocka_unit_test(a_lost_members_arrival_does_not_make_up_for_a_get_that_never_landed),
        cmocka_unit_test(a_barrier_is_resumed_after_a_member_has_passed_it_and_left),
        cmocka_unit_test(all_steps_of_a_barrier_share_one_deadline),
        cmocka_unit_test(a_rank_that_ends_right_after_the_last_barrier_fails_nobody),
        cmocka_unit_test(an_abandoned_barrier_fails_on_late_members_and_keeps_all_in_step)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
