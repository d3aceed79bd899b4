/* A stream tries nothing again, so its calls must stay in step with the peers' after a failure. */
#include "support/watch.h"
#include "support/worlds.h"

#define BYTES 8192
#define DATA 4096

/* Making a stream may wait for another rank's kernel. */
static wb_team make_streams_and_team(world_rank *rank)
{
    wb_team team;
    kernels_report(rank);
    expect_ok(wb_team_create(rank->comm, NULL, WB_ALL_RANKS, &team));
    return team;
}

static void expect_stream_barrier(world_rank *rank, wb_team team, wb_status status,
                                  const char *words)
{
    expect_ok(wb_stream_barrier(rank->comm, team, kernels_stream(rank)));
    kernels_finish(rank);
    expect_error(wb_comm_status(rank->comm), status, words);
    expect_ok(wb_comm_clear_status(rank->comm));
}

static void time_out_in_a_stream_barrier(world_rank *rank, wb_team team, const char *words)
{
    expect_ok(wb_comm_set_timeouts(rank->comm, SHORT_MS, 0));
    expect_stream_barrier(rank, team, WB_ERR_TIMEOUT, words);
    expect_ok(wb_comm_set_timeouts(rank->comm, LONG_MS, 0));
}

/* Rank 1 comes to each of the first two only after rank 0 has given up on it. */
static void come_late_to_stream_barriers(world_rank *rank)
{
    static const char *const late[] = {"wanted 1, seen 0", "wanted 2, seen 1"};
    const wb_team team = make_streams_and_team(rank);
    for (int round = 0; round < 2; round++)
        for (int turn = 0; turn < 2; turn++) {
            if (rank->rank == 0 && turn == 0)
                time_out_in_a_stream_barrier(rank, team, late[round]);
            else if (rank->rank == 1 && turn == 1)
                expect_stream_barrier(rank, team, WB_OK, "");
            world_meet(rank);
        }
    expect_stream_barrier(rank, team, WB_OK, "");
    expect_ok(wb_team_destroy(rank->comm, team));
}

static void a_stream_barrier_that_times_out_uses_up_its_round(void **state)
{
    (void)state;
    const world setup = {.nranks = 2};
    assert_world_everywhere(setup, come_late_to_stream_barriers);
}

KERNEL(put_unflushed)
{
    CHECK_OK(wb_put64(wb_link_to(k.ctx, 1, 1), wb_at(k.buffer, DATA), 1));
}

/* Rank 0 arrives in neither of the first two rounds. Its third ends rank 1's second as well. */
static void stall_under_a_stream_barrier(world_rank *rank)
{
    const wb_team team = make_streams_and_team(rank);
    if (rank->rank == 0) {
        world_pause_engine(rank, true);
        RUN(rank, put_unflushed, 1, 1, 0);
        for (int round = 1; round <= 2; round++)
            time_out_in_a_stream_barrier(rank, team, "wb_barrier with rank ");
        world_pause_engine(rank, false);
    }
    world_meet(rank);
    if (rank->rank == 1)
        time_out_in_a_stream_barrier(rank, team, "wb_barrier with rank ");
    world_meet(rank);
    if (rank->rank == 1)
        expect_stream_barrier(rank, team, WB_OK, "");
    expect_stream_barrier(rank, team, WB_OK, "");
}

static void a_stream_barrier_whose_flush_stalls_releases_nobody_until_the_next(void **state)
{
    (void)state;
    const world setup = {.nranks = 2, .engine = "copy", .channels = 2, .buffer_bytes = BYTES};
    assert_world_everywhere(setup, stall_under_a_stream_barrier);
}

static void stall_under_a_stream_put(world_rank *rank)
{
    const wb_location signal = {rank->buffer, 0}, data = {rank->buffer, DATA};
    void *stream = kernels_stream(rank);
    world_meet(rank);
    if (rank->rank == 0) {
        world_pause_engine(rank, true);
        expect_ok(wb_comm_set_timeouts(rank->comm, SHORT_MS, 0));
        expect_ok(wb_stream_put_signal(rank->comm, 1, 0, data, data, 1024, signal, stream));
        kernels_finish(rank);
        expect_error(wb_comm_status(rank->comm), WB_ERR_TIMEOUT, "wb_flush with rank 1");
        world_pause_engine(rank, false);
    } else {
        expect_ok(wb_stream_wait(rank->comm, 0, 0, signal, 1, stream));
        kernels_finish(rank);
        expect_ok(wb_comm_status(rank->comm));
    }
}

static void a_stream_put_that_times_out_tells_its_sender_and_still_signals(void **state)
{
    (void)state;
    const world setup = {.nranks = 2, .engine = "copy", .buffer_bytes = BYTES};
    assert_world_everywhere(setup, stall_under_a_stream_put);
}

/* values: the peer, the channel. */
KERNEL(meet_the_adapters_error)
{
    const wb_link link = wb_link_to(k.ctx, (int)k.values[0], (int)k.values[1]);
    CHECK_OK(wb_put64(link, wb_at(k.buffer, DATA), 1));
    CHECK(wb_flush(link, WB_THREAD) == WB_ERR_PEER);
}

static void break_link(world_rank *rank, int peer, int channel)
{
    model_fail_wqe(rank->rank, 1, 0x15);
    RUN(rank, meet_the_adapters_error, 1, 1, (uint64_t)peer, (uint64_t)channel);
    expect_ok(wb_comm_clear_status(rank->comm));
}

/* Rank 0's link to rank 2 fails long before rank 2 is lost. */
static void break_a_link_under_a_stream_barrier(world_rank *rank)
{
    const wb_team team = make_streams_and_team(rank);
    if (rank->rank == 0) {
        break_link(rank, 2, 0);
        expect_stream_barrier(rank, team, WB_ERR_PEER, "wb_barrier with rank 2");
    } else if (rank->rank == 1) {
        time_out_in_a_stream_barrier(rank, team, "wb_barrier with rank ");
    }
    world_meet(rank);
    if (rank->rank == 2) {
        expect_ok(wb_comm_abort(rank->comm));
        return;
    }
    expect_eventually(!wb_comm_alive(rank->comm, 2));
    expect_stream_barrier(rank, team, WB_OK, "");
}

static void a_stream_barrier_that_meets_a_failed_link_uses_up_its_round(void **state)
{
    (void)state;
    const model_config model = {.adapters = 3};
    const world setup = {.nranks = 3, .engine = "mlx5", .model = &model, .buffer_bytes = BYTES};
    assert_world_everywhere(setup, break_a_link_under_a_stream_barrier);
}

static void wait_beside_a_failed_channel(world_rank *rank)
{
    const wb_location signal = {rank->buffer, 0};
    void *stream = kernels_stream(rank);
    world_meet(rank);
    if (rank->rank == 0) {
        break_link(rank, 1, 1);
        expect_ok(wb_stream_wait(rank->comm, 1, 1, signal, 1, stream));
        kernels_finish(rank);
        expect_error(wb_comm_status(rank->comm), WB_ERR_PEER, "with rank 1 on channel 1");
        expect_ok(wb_comm_clear_status(rank->comm));
    }
    world_meet(rank);
    expect_ok(rank->rank == 0
                  ? wb_stream_wait(rank->comm, 1, 0, signal, 0, stream)
                  : wb_stream_put_signal(rank->comm, 0, 0, signal, signal, 0, signal, stream));
    kernels_finish(rank);
    expect_ok(wb_comm_status(rank->comm));
}

static void a_stream_wait_fails_with_the_channel_that_it_names(void **state)
{
    (void)state;
    const model_config model = {.adapters = 2};
    const world setup = {
        .nranks = 2, .engine = "mlx5", .model = &model, .channels = 2, .buffer_bytes = BYTES};
    assert_world_everywhere(setup, wait_beside_a_failed_channel);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_stream_barrier_that_times_out_uses_up_its_round),
        cmocka_unit_test(a_stream_barrier_whose_flush_stalls_releases_nobody_until_the_next),
        cmocka_unit_test(a_stream_put_that_times_out_tells_its_sender_and_still_signals),
        cmocka_unit_test(a_stream_barrier_that_meets_a_failed_link_uses_up_its_round),
        cmocka_unit_test(a_stream_wait_fails_with_the_channel_that_it_names),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
