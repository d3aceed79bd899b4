/* A failed link's sentence has what only the adapter knows: its first error, and its events. */
#include "base/os.h"
#include "comm/comm.h"
#include "support/cpu_calls.h"
#include "support/worlds.h"

static const char *const engines[] = {"mlx5", "verbs"};

static void run_on(const char *engine, model_profile profile, void (*rank_main)(world_rank *rank))
{
    const model_config model = {.adapters = 2, .profiles = {profile, profile}};
    assert_world((world){.nranks = 2, .engine = engine, .model = &model, .buffer_bytes = BOXES_END},
                 rank_main);
}

/* The kernel looks only once the signal's "flushed" has overwritten the put's error. */
static void fail_a_put_before_its_signal(world_rank *rank)
{
    if (rank->rank != 0)
        return;
    const wb_link link = link_to(rank, 1, 0);
    const bool is_mlx5 = strcmp(rank->setup->engine, "mlx5") == 0;
    world_pause_engine(rank, true);
    model_fail_wqe(0, 1, 0x13);
    expect_ok(put_part(rank, link, 0, 4096));
    expect_ok(wb_signal(link, nth_signal(rank, 0), WB_ADD, 1));
    world_pause_engine(rank, false);
    expect_eventually(model_read_counters(0).error_completions >= 2);
    model_peek(&(char){0}, "", 1); /* waits for the end of the adapter's step */
    expect_link_to_fail(rank, link, is_mlx5 ? "flushed after an earlier error" : "");
    expect((strstr(wb_last_error(), "remote access error (syndrome 0x13, vendor 0x93)") == NULL) ==
           rank->setup->model->profiles[0].forgets_first_syndrome);
}

static void the_first_error_is_named_with_the_vendors_number(void **state)
{
    (void)state;
    for (size_t i = 0; i < WB_COUNT(engines); i++)
        run_on(engines[i], (model_profile){0}, fail_a_put_before_its_signal);
    run_on("mlx5", (model_profile){.forgets_first_syndrome = true}, fail_a_put_before_its_signal);
}

static void expect_timeout(const world_rank *rank, wb_link link)
{
    expect_ok(wb_comm_set_timeouts(rank->comm, 20, 0));
    expect(wb_wait(link, nth_signal(rank, 0), 1, NULL, WB_THREAD) == WB_ERR_TIMEOUT);
    expect_error(wb_comm_status(rank->comm), WB_ERR_TIMEOUT, "timed out");
    expect_ok(wb_comm_clear_status(rank->comm));
    expect_ok(wb_comm_set_timeouts(rank->comm, 20000, 0));
}

static void lose_rank_0s_port(world_rank *rank)
{
    const wb_link link = link_to(rank, 1 - rank->rank, 0);
    world_meet(rank);
    if (rank->rank == 0)
        model_take_port_down(0);
    world_meet(rank);
    expect_timeout(rank, link);
    expect((strstr(wb_last_error(), "port 1 has gone down") != NULL) == (rank->rank == 0));
    expect_ok(put_part(rank, link, 0, 4096));
    expect_link_to_fail(rank, link, rank->rank == 0 ? "mlx5_0 port 1 has gone down" : "retries");
}

static void a_port_that_went_down_is_named_on_its_own_host(void **state)
{
    (void)state;
    for (size_t i = 0; i < WB_COUNT(engines); i++)
        run_on(engines[i], (model_profile){0}, lose_rank_0s_port);
}

/* Rank 1's adapter forgets the buffer's key, and so refuses the put. */
static void refuse_a_put(world_rank *rank)
{
    wb_engine *engine = rank->comm->engine;
    if (rank->rank == 1)
        engine->ops->detach(engine, wb_buffer_number(rank->comm, rank->buffer));
    world_meet(rank);
    if (rank->rank == 0) {
        expect_ok(put_part(rank, link_to(rank, 1, 1), 0, 4096));
        expect_link_to_fail(rank, link_to(rank, 1, 1), "remote access error");
    }
    world_meet(rank);
    for (int channel = 0; rank->rank == 1 && channel < 2; channel++) {
        expect_timeout(rank, link_to(rank, 0, channel));
        expect((strstr(wb_last_error(), "mlx5_1 refused the peer access") != NULL) == channel);
    }
}

static void the_target_learns_that_it_refused_a_request(void **state)
{
    (void)state;
    for (size_t i = 0; i < WB_COUNT(engines); i++)
        run_on(engines[i], (model_profile){0}, refuse_a_put);
}

static void fail_as_soft_roce_does(world_rank *rank)
{
    if (rank->rank != 0)
        return;
    model_fail_wqe(0, 1, 0x02);
    expect_ok(put_part(rank, link_to(rank, 1, 0), 0, 4096));
    expect_link_to_fail(rank, link_to(rank, 1, 0),
                        "local queue pair error, as after a port goes down");
}

static void a_local_queue_pair_error_is_not_blamed_on_the_request_alone(void **state)
{
    (void)state;
    run_on("verbs", (model_profile){0}, fail_as_soft_roce_does);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_first_error_is_named_with_the_vendors_number),
        cmocka_unit_test(a_port_that_went_down_is_named_on_its_own_host),
        cmocka_unit_test(the_target_learns_that_it_refused_a_request),
        cmocka_unit_test(a_local_queue_pair_error_is_not_blamed_on_the_request_alone)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
