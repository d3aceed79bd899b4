/* A stream tries nothing again, so its calls must stay in step with the peers' after a failure. */
#include "support/watch.h"
#include "support/worlds.h"

#define BYTES 8192
#define DATA 4096
#define LONG_PUT (1 << 20)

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
    expect_ok(wb_comm_set_timeouts(rank->comm, 4 * SHORT_MS, 0));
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
                expect_stream_barrier(rank, team, WB_ERR_PEER, "rank 0 has abandoned");
            world_drain(rank);
            world_meet(rank);
        }
    expect_stream_barrier(rank, team, WB_OK, "");
    expect_ok(wb_team_destroy(rank->comm, team));
}

static void a_stream_barrier_that_times_out_fails_on_late_members_too(void **state)
{
    (void)state;
    world setup = {.nranks = 2};
    assert_world_everywhere(setup, come_late_to_stream_barriers);
    setup.engine = "copy";
    assert_world_everywhere(setup, come_late_to_stream_barriers);
}

KERNEL(put_unflushed)
{
    CHECK_OK(wb_put64(wb_link_to(k.ctx, 1, 1), wb_at(k.buffer, DATA), 1));
}

/* Rank 0's stream goes on, and may reuse the source of the put that it could not flush. */
static void stall_under_a_stream_barrier(world_rank *rank)
{
    const wb_team team = make_streams_and_team(rank);
    if (rank->rank == 0) {
        world_pause_engine(rank, true);
        RUN(rank, put_unflushed, 1, 1, 0);
        time_out_in_a_stream_barrier(rank, team, "wb_barrier with rank ");
        world_pause_engine(rank, false);
        expect_stream_barrier(rank, team, WB_ERR_PEER, "gave up on its puts");
    }
    world_meet(rank);
    for (int round = 1; round <= 2 && rank->rank == 1; round++) {
        expect_ok(wb_comm_set_timeouts(rank->comm, SHORT_MS, 0));
        expect_ok(wb_stream_barrier(rank->comm, team, kernels_stream(rank)));
        kernels_finish(rank);
        expect(wb_comm_status(rank->comm) != WB_OK);
        expect_ok(wb_comm_clear_status(rank->comm));
    }
    world_meet(rank);
}

static void a_stream_barrier_whose_flush_stalls_lets_nobody_pass_it_or_the_next(void **state)
{
    (void)state;
    const world setup = {.nranks = 2, .engine = "copy", .channels = 2, .buffer_bytes = BYTES};
    assert_world_everywhere(setup, stall_under_a_stream_barrier);
}

static void expect_stream_put(world_rank *rank, int channel, wb_status status, const char *words)
{
    const wb_location signal = {rank->buffer, 0}, data = {rank->buffer, DATA};
    expect_ok(wb_stream_put_signal(rank->comm, 1, channel, data, data, 1024, signal,
                                   kernels_stream(rank)));
    kernels_finish(rank);
    expect_error(wb_comm_status(rank->comm), status, words);
    expect_ok(wb_comm_clear_status(rank->comm));
}

/* After rank 0's put has failed. Its later ones must not make up for the missing signal. */
static void expect_no_signal(world_rank *rank)
{
    const wb_location signal = {rank->buffer, 0};
    if (rank->rank == 0)
        expect_stream_put(rank, 0, WB_ERR_PEER, "gave up on its puts");
    world_meet(rank);
    if (rank->rank == 1) {
        expect_ok(wb_comm_set_timeouts(rank->comm, SHORT_MS, 0));
        expect_ok(wb_stream_wait(rank->comm, 0, 0, signal, 1, kernels_stream(rank)));
        kernels_finish(rank);
        expect_error(wb_comm_status(rank->comm), WB_ERR_TIMEOUT, "wanted 1, seen 0");
    }
    world_meet(rank);
}

static void stall_under_a_stream_put(world_rank *rank)
{
    make_streams_and_team(rank);
    if (rank->rank == 0) {
        world_pause_engine(rank, true);
        expect_ok(wb_comm_set_timeouts(rank->comm, SHORT_MS, 0));
        expect_stream_put(rank, 1, WB_ERR_TIMEOUT, "wb_flush with rank 1");
        world_pause_engine(rank, false);
    }
    expect_no_signal(rank);
}

static void a_stream_put_that_times_out_never_signals_nor_does_a_later_one(void **state)
{
    (void)state;
    const model_config model = {.adapters = 2};
    world setup = {.nranks = 2, .engine = "copy", .channels = 2, .buffer_bytes = BYTES};
    assert_world_everywhere(setup, stall_under_a_stream_put);
    setup.engine = "mlx5";
    setup.model = &model;
    assert_world_everywhere(setup, stall_under_a_stream_put);
}

/* A set and an add take different ways through some engines. */
KERNEL(put_with_signals)
{
    const wb_ref data = wb_at(k.buffer, DATA);
    for (int channel = 0; channel < 2; channel++)
        CHECK_OK(wb_put_signal(wb_link_to(k.ctx, 1, channel), data, data, 1024,
                               signal_at(k, 1 + channel), channel ? WB_ADD : WB_SET, 1, WB_THREAD));
}

KERNEL(see_no_signals)
{
    for (int channel = 0; channel < 2; channel++)
        CHECK(wb_wait(wb_link_to(k.ctx, 0, channel), signal_at(k, 1 + channel), 1, NULL,
                      WB_THREAD) == WB_ERR_TIMEOUT);
}

/* Where there is an adapter, the requests get as far as that. */
static void stall(world_rank *rank, bool stalled)
{
    if (rank->setup->model)
        model_pause(rank->rank, stalled);
    else
        world_pause_engine(rank, stalled);
}

/* Once the stream has gone on, its next kernel may refill the sources. Without a team it is a
 * stream put that gives up. */
static void give_up_behind_signals(world_rank *rank, wb_team team)
{
    world_meet(rank);
    if (rank->rank == 0) {
        stall(rank, true);
        RUN(rank, put_with_signals, 1, 1, 0);
        expect_ok(wb_comm_set_timeouts(rank->comm, SHORT_MS, 0));
        if (team)
            expect_stream_barrier(rank, team, WB_ERR_TIMEOUT, "wb_barrier with rank 1");
        else
            expect_stream_put(rank, 1, WB_ERR_TIMEOUT, "wb_flush with rank 1");
        stall(rank, false);
    }
    world_meet(rank);
    if (rank->rank == 1) {
        expect_ok(wb_comm_set_timeouts(rank->comm, 2 * SHORT_MS, 0));
        RUN(rank, see_no_signals, 1, 1, 0);
    }
    world_meet(rank);
    if (rank->rank == 0)
        expect_error(wb_comm_flush(rank->comm), WB_ERR_PEER, "may not have arrived");
    world_meet(rank);
}

static void give_up_in_a_stream_barrier(world_rank *rank)
{
    give_up_behind_signals(rank, make_streams_and_team(rank));
}

static void give_up_in_a_stream_put(world_rank *rank)
{
    kernels_report(rank);
    give_up_behind_signals(rank, NULL);
}

static void a_stream_barrier_that_gives_up_stops_the_signals_posted_before_it(void **state)
{
    (void)state;
    const model_config model = {.adapters = 2};
    world setup = {.nranks = 2, .engine = "copy", .channels = 2, .buffer_bytes = BYTES};
    assert_world_everywhere(setup, give_up_in_a_stream_barrier);
    setup.engine = "mlx5";
    setup.model = &model;
    assert_world_everywhere(setup, give_up_in_a_stream_barrier);
}

static void a_stream_put_that_gives_up_stops_the_signals_posted_before_it(void **state)
{
    (void)state;
    const model_config model = {.adapters = 2};
    const world plain = {.nranks = 2, .engine = "copy", .channels = 2, .buffer_bytes = BYTES};
    world setup = plain;
    assert_world_everywhere(setup, give_up_in_a_stream_put);
    setup.model = &model;
    setup.engine = "verbs";
    assert_world_everywhere(setup, give_up_in_a_stream_put);
    setup.engine = "mlx5";
    assert_world_everywhere(setup, give_up_in_a_stream_put);
    setup.settings[0] = "WB_DOORBELL=cpu";
    assert_world_everywhere(setup, give_up_in_a_stream_put);
    skip_unless_libfabric();
    setup = plain;
    setup.engine = "fabric";
    assert_world(setup, give_up_in_a_stream_put);
}

/* Rank 0 is to pass on to rank 1 what it never gets. Without a team it is a wait that fails. */
static void pass_on_after_a_failure(world_rank *rank, wb_team team)
{
    const wb_location signal = {rank->buffer, 0}, data = {rank->buffer, DATA};
    void *stream = kernels_stream(rank);
    world_meet(rank);
    if (rank->rank == 0) {
        expect_ok(wb_comm_set_timeouts(rank->comm, SHORT_MS, 0));
        expect_ok(team ? wb_stream_barrier(rank->comm, team, stream)
                       : wb_stream_wait(rank->comm, 2, 0, signal, 1, stream));
        expect_ok(wb_stream_put_signal(rank->comm, 1, 1, data, data, LONG_PUT, signal, stream));
        kernels_finish(rank);
        expect_error(wb_comm_status(rank->comm), WB_ERR_TIMEOUT, team ? "wb_barrier" : "wb_wait");
        expect_ok(wb_comm_clear_status(rank->comm));
        expect_ok(wb_comm_set_timeouts(rank->comm, LONG_MS, 0));
        expect_ok(wb_stream_put_signal(rank->comm, 2, 0, data, data, LONG_PUT, signal, stream));
    } else if (rank->rank == 2) { /* gets the put that follows the clearing */
        expect_ok(wb_stream_wait(rank->comm, 0, 0, signal, 1, stream));
    }
    kernels_finish(rank);
    expect_ok(wb_comm_status(rank->comm));
    expect_no_signal(rank);
}

static void pass_on_after_a_failed_wait(world_rank *rank)
{
    pass_on_after_a_failure(rank, NULL);
}

static void pass_on_after_a_failed_barrier(world_rank *rank)
{
    pass_on_after_a_failure(rank, make_streams_and_team(rank));
}

static void no_stream_put_follows_a_failed_wait_or_barrier_until_the_status_is_cleared(void **state)
{
    (void)state;
    world setup = {.nranks = 3, .channels = 2, .buffer_bytes = DATA + LONG_PUT};
    for (int queued = 0; queued < 2; queued++) {
        setup.engine = queued ? "copy" : NULL;
        assert_world_everywhere(setup, pass_on_after_a_failed_wait);
        assert_world_everywhere(setup, pass_on_after_a_failed_barrier);
    }
}

KERNEL(fail_channel_1)
{
    wbi_fail_link(wb_link_to(k.ctx, 1, 1), WBI_FAULT(WB_ERR_PEER, WBI_CAUSE_QUEUE_STALLED));
}

/* On a GPU a mapped put of this length goes in parts. */
static void refuse_a_long_stream_put(world_rank *rank)
{
    const wb_location signal = {rank->buffer, 0}, data = {rank->buffer, DATA};
    make_streams_and_team(rank);
    if (rank->rank == 0) {
        RUN(rank, fail_channel_1, 1, 1, 0);
        expect_ok(wb_stream_put_signal(rank->comm, 1, 1, data, data, LONG_PUT, signal,
                                       kernels_stream(rank)));
        kernels_finish(rank);
        expect_error(wb_comm_status(rank->comm), WB_ERR_PEER, "with rank 1 on channel 1");
        expect_ok(wb_comm_clear_status(rank->comm));
    }
    expect_no_signal(rank);
}

static void no_put_on_another_channel_makes_up_for_a_refused_one(void **state)
{
    (void)state;
    world setup = {.nranks = 2, .channels = 2, .buffer_bytes = DATA + LONG_PUT};
    assert_world_everywhere(setup, refuse_a_long_stream_put);
    setup.engine = "copy";
    assert_world_everywhere(setup, refuse_a_long_stream_put);
}

static void wait_for_more_than_64_bits_hold(world_rank *rank)
{
    const wb_location signal = {rank->buffer, 0};
    const uint64_t counts[] = {INT64_MAX, INT64_MAX, 2};
    expect_ok(wb_comm_set_timeouts(rank->comm, 1, 0));
    for (int i = 0; i < 3; i++) {
        expect_ok(wb_stream_wait(rank->comm, 0, 0, signal, counts[i], kernels_stream(rank)));
        kernels_finish(rank);
        expect_error(wb_comm_status(rank->comm), WB_ERR_TIMEOUT, "seen 0");
        expect_ok(wb_comm_clear_status(rank->comm));
    }
    expect_ok(wb_comm_set_timeouts(rank->comm, LONG_MS, 0));
}

static void the_tally_of_stream_waits_never_wraps(void **state)
{
    (void)state;
    const world setup = {.nranks = 1, .buffer_bytes = BYTES};
    assert_world_everywhere(setup, wait_for_more_than_64_bits_hold);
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
    expect_ok(wb_team_tolerate_loss(rank->comm, team));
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
        cmocka_unit_test(a_stream_barrier_that_times_out_fails_on_late_members_too),
        cmocka_unit_test(a_stream_barrier_whose_flush_stalls_lets_nobody_pass_it_or_the_next),
        cmocka_unit_test(a_stream_put_that_times_out_never_signals_nor_does_a_later_one),
        cmocka_unit_test(a_stream_barrier_that_gives_up_stops_the_signals_posted_before_it),
        cmocka_unit_test(a_stream_put_that_gives_up_stops_the_signals_posted_before_it),
        cmocka_unit_test(
            no_stream_put_follows_a_failed_wait_or_barrier_until_the_status_is_cleared),
        cmocka_unit_test(no_put_on_another_channel_makes_up_for_a_refused_one),
        cmocka_unit_test(the_tally_of_stream_waits_never_wraps),
        cmocka_unit_test(a_stream_barrier_that_meets_a_failed_link_uses_up_its_round),
        cmocka_unit_test(a_stream_wait_fails_with_the_channel_that_it_names),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
