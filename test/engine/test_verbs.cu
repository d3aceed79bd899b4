/* The verbs engine under what the conformance suite never does to it: a driver that refuses posts,
 * a peer that does not answer, error completions and small adapters. */
#include "support/kernels.h"
#include "support/verbs_driver.h"
#include "support/worlds.h"

#define DATA ((size_t)4096)
#define BYTES ((size_t)256 << 10)
#define COUNT(array) (sizeof(array) / sizeof *(array))

WB_DEVICE_FN wb_ref counter(kernel_args k)
{
    return wb_at(k.buffer, 0);
}

/* values: the peer, the rounds. A lost or repeated add shows in the count, a lost put in the data,
 * and sets that changed places in the word. */
KERNEL(send_rounds)
{
    const wb_link link = wb_link_to(k.ctx, (int)k.values[0], 0);
    for (uint64_t round = 0; round < k.values[1]; round++) {
        const wb_ref word = wb_at(k.buffer, DATA + 16 * round);
        words_at(k, DATA)[2 * round] = pattern(1, round);
        CHECK_OK(wb_put(link, word, word, 8, WB_THREAD));
        CHECK_OK(wb_put64(link, wb_at(k.buffer, DATA + 16 * round + 8), 1));
        CHECK_OK(wb_put64(link, wb_at(k.buffer, DATA + 16 * round + 8), pattern(2, round)));
        CHECK_OK(wb_signal(link, counter(k), WB_ADD, 1));
    }
}

/* values: the peer, the status. */
KERNEL(flush_link)
{
    CHECK(wb_flush(wb_link_to(k.ctx, (int)k.values[0], 0), WB_THREAD) == (wb_status)k.values[1]);
}

/* values: the rounds. Runs after the sender's flush. */
KERNEL(check_rounds)
{
    uint64_t seen = 0;
    CHECK_OK(wb_wait(wb_link_to(k.ctx, 0, 0), counter(k), k.values[0], &seen, WB_THREAD));
    CHECK(seen == k.values[0]);
    for (uint64_t i = 0; i < 2 * k.values[0]; i++)
        CHECK(words_at(k, DATA)[i] == pattern(1 + i % 2, i / 2));
}

/* values: the peer, the adds. */
KERNEL(add_many)
{
    const wb_link link = wb_link_to(k.ctx, (int)k.values[0], 0);
    for (uint64_t i = 0; i < k.values[1]; i++)
        CHECK_OK(wb_signal(link, counter(k), WB_ADD, 1));
    CHECK_OK(wb_flush(link, WB_THREAD));
}

KERNEL(await_count)
{
    CHECK_OK(wb_wait(wb_link_to(k.ctx, 0, 0), counter(k), k.values[0], NULL, WB_THREAD));
}

static void flush_and_check(world_rank *rank, int peer, uint64_t rounds)
{
    if (rank->rank == 0)
        RUN(rank, flush_link, 1, 1, (uint64_t)peer, WB_OK);
    world_meet(rank);
    if (rank->rank == peer)
        RUN(rank, check_rounds, 1, 1, rounds);
}

static world world_of(int nranks, const model_config *model)
{
    const world setup = {.nranks = nranks,
                         .engine = "verbs",
                         .model = model,
                         .channels = 1,
                         .queue_depth = 1024,
                         .buffer_bytes = BYTES};
    return setup;
}

/* A round is then a put, two sets with a READ before each, and an add. */
enum { WORK_A_ROUND = 6 };

static const model_config *with_strict_keys(model_config *model)
{
    for (int adapter = 0; adapter < model->adapters; adapter++)
        model->profiles[adapter].other_maker = true;
    return model;
}

static void post_a_backlog(world_rank *rank)
{
    const uint64_t rounds = 200;
    const model_counters before = model_read_counters(0);
    if (rank->rank == 0) {
        world_pause_engine(rank, true);
        verbs_driver_watch(rank);
        RUN(rank, send_rounds, 1, 1, 1, rounds);
        world_pause_engine(rank, false);
    }
    flush_and_check(rank, 1, rounds);
    if (rank->rank != 0)
        return;
    const model_counters after = model_read_counters(0);
    expect(after.verbs_wqes - before.verbs_wqes == WORK_A_ROUND * rounds + 1);
    expect(after.inline_writes - before.inline_writes == 2 * rounds);
    expect(verbs_driver_posts() <= WORK_A_ROUND * rounds / 32);
    expect(after.doorbells - before.doorbells <= WORK_A_ROUND * rounds / 32);
    expect(after.completions - before.completions <= WORK_A_ROUND * rounds / 32);
}

static void a_backlog_goes_in_chains_with_few_completions(void **state)
{
    (void)state;
    static model_config model = {.adapters = 2};
    assert_world_everywhere(world_of(2, with_strict_keys(&model)), post_a_backlog);
}

static void post_to_a_moody_driver(world_rank *rank)
{
    const uint64_t rounds = 1000;
    const uint64_t before = model_read_counters(0).verbs_wqes;
    if (rank->rank == 0) {
        world_pause_engine(rank, true);
        verbs_driver_watch(rank);
        verbs_driver_refuse_at_random(25);
        world_pause_engine(rank, false);
        RUN(rank, send_rounds, 1, 1, 1, rounds);
    }
    flush_and_check(rank, 1, rounds);
    if (rank->rank != 0)
        return;
    expect(model_read_counters(0).verbs_wqes - before == WORK_A_ROUND * rounds + 1);
    expect(verbs_driver_refusals() > 20);
}

static void refused_posts_are_tried_again_in_order_and_once(void **state)
{
    (void)state;
    static model_config model = {.adapters = 2, .seed = 25};
    assert_world_everywhere(world_of(2, with_strict_keys(&model)), post_to_a_moody_driver);
    model.profiles[0].max_qp_wr = 16;
    model.profiles[0].no_inline = true;
    assert_world(world_of(2, &model), post_to_a_moody_driver);
}

static void hold_completions_of_rank_1(world_rank *rank, bool held)
{
    world_pause_engine(rank, true);
    verbs_driver_watch(rank);
    if (held)
        verbs_driver_hold_completions(rank, 1);
    world_pause_engine(rank, false);
}

static void send_past_a_held_peer(world_rank *rank)
{
    const uint64_t held_rounds = 200, rounds = 600; /* more than a send queue takes */
    if (rank->rank == 0) {
        hold_completions_of_rank_1(rank, true);
        RUN(rank, send_rounds, 1, 1, 1, held_rounds);
        expect_ok(wb_comm_set_timeouts(rank->comm, 40, 0));
        RUN(rank, flush_link, 1, 1, 1, WB_ERR_TIMEOUT);
        expect_ok(wb_comm_set_timeouts(rank->comm, 20000, 0));
        RUN(rank, add_many, 1, 1, 2, rounds);
    }
    if (rank->rank == 2)
        RUN(rank, await_count, 1, 1, rounds);
    world_meet(rank);
    if (rank->rank == 0)
        hold_completions_of_rank_1(rank, false);
    flush_and_check(rank, 1, held_rounds);
}

static void a_held_peer_stalls_no_other(void **state)
{
    (void)state;
    static const model_config model = {.adapters = 3, .seed = 32};
    assert_world_everywhere(world_of(3, &model), send_past_a_held_peer);
}

typedef struct failure {
    uint8_t syndrome; /* 0: the driver refuses the post for good */
    const char *words;
} failure;

static void fail_the_third_of_many(world_rank *rank)
{
    const failure *cause = (const failure *)rank->setup->arg;
    if (rank->rank == 0) {
        world_pause_engine(rank, true);
        verbs_driver_watch(rank);
        if (cause->syndrome)
            model_fail_wqe(0, 3, cause->syndrome);
        else
            verbs_driver_reject_next_post();
        RUN(rank, send_rounds, 1, 1, 1, 10);
        world_pause_engine(rank, false);
        expect_eventually(!cause->syndrome ||
                          model_read_counters(0).error_completions == WORK_A_ROUND * 10 - 2);
        RUN(rank, flush_link, 1, 1, 1, WB_ERR_PEER);
        expect_error(wb_comm_status(rank->comm), WB_ERR_PEER, cause->words);
        RUN(rank, add_many, 1, 1, 2, 10);
    }
    if (rank->rank == 2)
        RUN(rank, await_count, 1, 1, 10);
}

static void an_error_fails_its_queue_alone_and_keeps_its_cause(void **state)
{
    (void)state;
    static model_config model = {.adapters = 3};
    static failure causes[] = {{0x13, "remote access error (syndrome 0x13"},
                               {0x01, "(syndrome 0x01"},
                               {0x02, "(syndrome 0x02"},
                               {0x04, "(syndrome 0x04"},
                               {0x12, "(syndrome 0x12"},
                               {0x14, "(syndrome 0x14"},
                               {0x15, "the peer does not answer"},
                               {0x06, "the adapter or its driver failed"},
                               {0, "the adapter or its driver failed"}};
    for (size_t i = 0; i < COUNT(causes); i++) {
        world setup = world_of(3, with_strict_keys(&model));
        setup.arg = &causes[i];
        assert_world(setup, fail_the_third_of_many);
        if (i == 0)
            assert_world_on_gpu(setup, fail_the_third_of_many);
    }
}

#define LONG_WORDS ((size_t)12501) /* no multiple of any limit */

KERNEL(put_long_and_get_it_back)
{
    const wb_link link = wb_link_to(k.ctx, 1, 0);
    const wb_ref out = wb_at(k.buffer, BYTES - 16 * LONG_WORDS),
                 back = wb_at(k.buffer, BYTES - 8 * LONG_WORDS);
    for (size_t i = 0; i < LONG_WORDS; i++)
        ((uint64_t *)wb_local(out))[i] = pattern(3, i);
    CHECK_OK(wb_put(link, out, out, 8 * LONG_WORDS, WB_THREAD));
    CHECK_OK(wb_flush(link, WB_THREAD));
    CHECK_OK(wb_get(link, back, out, 8 * LONG_WORDS, WB_THREAD));
    CHECK_OK(wb_flush(link, WB_THREAD));
    for (size_t i = 0; i < LONG_WORDS; i++)
        CHECK(((uint64_t *)wb_local(back))[i] == pattern(3, i));
}

static void send_long_and_short(world_rank *rank)
{
    if (rank->rank == 0) {
        RUN(rank, put_long_and_get_it_back, 1, 1, 0);
        RUN(rank, send_rounds, 1, 1, 1, 100);
    }
    flush_and_check(rank, 1, 100);
}

/* The model traps, or fails the request, beyond any of these. */
static void either_adapters_limits_are_kept(void **state)
{
    (void)state;
    static const model_profile small[] = {
        {.max_qp_wr = 1, .max_reads = 1, .max_message = 1024, .no_inline = true},
        {.relaxed_only_keys = true, .max_cqe = 3, .max_reads = 2, .max_message = 4096}};
    for (size_t i = 0; i < 2 * COUNT(small); i++) {
        model_config model = {.adapters = 2, .seed = 1 + i};
        model.profiles[i % 2] = small[i / 2];
        const model_counters counters = assert_world(world_of(2, &model), send_long_and_short);
        assert_true(counters.writes > 8 * LONG_WORDS / small[i / 2].max_message);
    }
}

static void start_and_send(world_rank *rank)
{
    expect_ok(wb_comm_create(&rank->options, &rank->comm));
    expect(strcmp(wb_comm_engine(rank->comm), "verbs") == 0);
    expect_ok(wb_alloc(rank->comm, BYTES, &rank->buffer));
    send_long_and_short(rank);
}

static void another_makers_adapter_without_inline_room_serves(void **state)
{
    (void)state;
    static model_config model = {.adapters = 2, .seed = 3};
    model.profiles[0].no_inline = model.profiles[1].no_inline = true;
    model.profiles[0].no_devx = model.profiles[1].no_devx = true;
    world setup = world_of(2, with_strict_keys(&model));
    setup.engine = "auto";
    setup.bare = true;
    setup.settings[0] = "WB_LOG=none";
    verbs_driver_pose_as_another_maker(true);
    const world_outcome outcome = world_run(&setup, start_and_send);
    verbs_driver_pose_as_another_maker(false);
    assert_string_equal(outcome.failure, "");
    assert_int_equal(outcome.counters.inline_writes, 0);
    assert_in_range(outcome.counters.reads, 200, 220); /* before each set, and before no add */
}

/* Rank 1 leaves, so that wb_free does not wait for the requests that the driver keeps refusing. */
static void free_under_waiting_requests(world_rank *rank)
{
    if (rank->rank == 0) {
        world_pause_engine(rank, true);
        verbs_driver_watch(rank);
        verbs_driver_refuse_at_random(100);
        RUN(rank, send_rounds, 1, 1, 1, 10);
        world_pause_engine(rank, false);
        expect_eventually(verbs_driver_refusals() > 0);
    }
    world_meet(rank);
    if (rank->rank == 1) {
        wb_comm_destroy(rank->comm);
        rank->comm = NULL;
        return;
    }
    expect_ok(wb_free(rank->comm, rank->buffer));
    const uint64_t posts = verbs_driver_posts();
    expect_eventually(verbs_driver_queue_has_failed(rank, 1));
    expect(verbs_driver_posts() == posts);
}

static void requests_that_outlive_their_buffer_are_never_posted(void **state)
{
    (void)state;
    static const model_config model = {.adapters = 2};
    assert_world(world_of(2, &model), free_under_waiting_requests);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_backlog_goes_in_chains_with_few_completions),
        cmocka_unit_test(refused_posts_are_tried_again_in_order_and_once),
        cmocka_unit_test(a_held_peer_stalls_no_other),
        cmocka_unit_test(an_error_fails_its_queue_alone_and_keeps_its_cause),
        cmocka_unit_test(either_adapters_limits_are_kept),
        cmocka_unit_test(another_makers_adapter_without_inline_room_serves),
        cmocka_unit_test(requests_that_outlive_their_buffer_are_never_posted)};
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
