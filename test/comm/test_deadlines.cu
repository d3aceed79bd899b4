/* Whatever is stuck comes back at a deadline, an error or an abort, and the host can say why. */
#include <pthread.h>

#include "support/watch.h"
#include "support/worlds.h"

#define BYTES 8192
#define DATA 4096
#define DEPTH 8

/* values: the peer, the signal, the value, the status. */
KERNEL(wait_for)
{
    CHECK(wb_wait(wb_link_to(k.ctx, (int)k.values[0], 0), signal_at(k, (int)k.values[1]),
                  k.values[2], NULL, WB_BLOCK) == (wb_status)k.values[3]);
}

/* values: the peer, the channel, the signal. */
KERNEL(add_one)
{
    const wb_link link = wb_link_to(k.ctx, (int)k.values[0], (int)k.values[1]);
    CHECK_OK(wb_signal(link, signal_at(k, (int)k.values[2]), WB_ADD, 1));
    CHECK_OK(wb_flush(link, WB_THREAD));
}

static void be_slow(world_rank *rank)
{
    if (rank->rank == 1) {
        sleep_ms(3L * SHORT_MS);
        RUN(rank, add_one, 1, 1, 0, 0, 0);
        world_meet(rank); /* not before rank 0 has given up */
        RUN(rank, add_one, 1, 1, 0, 0, 0);
        return;
    }
    expect_ok(wb_comm_set_timeouts(rank->comm, LONG_MS / 2, 0));
    RUN(rank, wait_for, 1, 64, 1, 0, 1, WB_OK);
    expect_ok(wb_comm_status(rank->comm));
    expect_ok(wb_comm_set_timeouts(rank->comm, SHORT_MS, 0));
    const double started = clock_ms();
    RUN(rank, wait_for, 1, 64, 1, 0, 2, WB_ERR_TIMEOUT);
    expect(clock_ms() - started >= SHORT_MS && clock_ms() - started < LONG_MS / 4.0);
    expect_error(wb_comm_status(rank->comm), WB_ERR_TIMEOUT, "wanted 2, seen 1");
    expect(wb_comm_alive(rank->comm, 1));
    expect_ok(wb_comm_set_timeouts(rank->comm, LONG_MS, 0));
    world_meet(rank);
    RUN(rank, wait_for, 1, 64, 1, 0, 2, WB_OK);
}

static void a_slow_rank_is_late_only_past_the_deadline_and_never_dead(void **state)
{
    (void)state;
    const world setup = {.nranks = 2, .buffer_bytes = BYTES};
    assert_world_everywhere(setup, be_slow);
}

enum { IN_WAIT, IN_FLUSH, IN_FULL_QUEUE, WAYS };

/* Each way has its own channel to rank 1. values: the status, the signal's value, the team that
 * one more block waits for. */
KERNEL(get_stuck)
{
    const int way = (int)k.block % WAYS;
    const wb_link link = wb_link_to(k.ctx, 1, way);
    wb_status status = WB_OK;
    mark_block(k, ENTERED);
    if (k.values[2] && k.block + 1 == k.blocks) {
        status = wb_barrier((wb_team)k.values[2], WB_BLOCK);
    } else if (way == IN_WAIT) {
        const int peers[] = {1, WB_ANY_PEER, 2};
        status = wb_wait(wb_link_to(k.ctx, peers[k.block / WAYS % 3], way), signal_at(k, 0),
                         k.values[1], NULL, WB_THREAD);
    } else if (way == IN_FLUSH) {
        status = wb_flush(link, WB_THREAD);
    } else {
        for (int i = 0; i <= DEPTH && !status; i++)
            status = wb_put64(link, wb_at(k.buffer, DATA + 8), 1);
    }
    CHECK(status == (wb_status)k.values[0]);
    mark_block(k, RETURNED);
}

/* Gives the flushes something to wait for. */
KERNEL(put_unflushed)
{
    CHECK_OK(wb_put64(wb_link_to(k.ctx, 1, IN_FLUSH), wb_at(k.buffer, DATA), 1));
}

static void stall_the_engine(world_rank *rank)
{
    world_pause_engine(rank, true);
    RUN(rank, put_unflushed, 1, 1, 0);
}

static void move_deadlines(world_rank *rank)
{
    enum { FIRST_MS = 1000 };
    if (rank->rank == 1) {
        world_meet(rank);
        RUN(rank, add_one, 1, 1, 0, 0, 0);
        return;
    }
    stall_the_engine(rank);
    expect_ok(wb_comm_set_timeouts(rank->comm, FIRST_MS, FIRST_MS));
    START(rank, get_stuck, WAYS, 1, WB_OK, 1);
    expect_eventually(blocks_that(rank, ENTERED) == WAYS);
    sleep_ms(SHORT_MS);
    expect_ok(wb_comm_set_timeouts(rank->comm, LONG_MS, LONG_MS));
    sleep_ms(FIRST_MS + SHORT_MS);
    expect(blocks_that(rank, RETURNED) == 0);
    world_pause_engine(rank, false);
    world_meet(rank);
    kernels_finish(rank);
    expect_ok(wb_comm_status(rank->comm));

    forget_blocks(rank);
    stall_the_engine(rank);
    START(rank, get_stuck, WAYS, 1, WB_ERR_TIMEOUT, 2);
    expect_eventually(blocks_that(rank, ENTERED) == WAYS);
    sleep_ms(2L * SHORT_MS);
    expect(blocks_that(rank, RETURNED) == 0);
    const double shortened = clock_ms();
    expect_ok(wb_comm_set_timeouts(rank->comm, SHORT_MS, 0));
    expect_eventually(blocks_that(rank, RETURNED) >= 2);
    sleep_ms(SHORT_MS);
    expect(blocks_that(rank, RETURNED) == 2); /* the full queue has a deadline of its own */
    expect_ok(wb_comm_set_timeouts(rank->comm, 0, SHORT_MS));
    kernels_finish(rank);
    expect(clock_ms() - shortened < LONG_MS / 4.0);
    expect_error(wb_comm_status(rank->comm), WB_ERR_TIMEOUT, "timed out (WB_TIMEOUT_MS)");
}

static void running_waits_flushes_and_full_queues_follow_a_changed_deadline(void **state)
{
    (void)state;
    const world setup = {.nranks = 2,
                         .engine = "copy",
                         .channels = WAYS,
                         .queue_depth = DEPTH,
                         .buffer_bytes = BYTES};
    assert_world_everywhere(setup, move_deadlines);
}

/* values: the limit in ms, the status. */
KERNEL(flush_within)
{
    const uint64_t limit = k.values[0] * 1000000, started = wb_clock_ns();
    const wb_status status = wb_flush_within(wb_link_to(k.ctx, 1, IN_FLUSH), limit, WB_BLOCK);
    CHECK(status == (wb_status)k.values[1]);
    CHECK(status == WB_OK || wb_clock_ns() - started >= limit);
}

static void flush_with_a_limit(world_rank *rank)
{
    if (rank->rank == 0) {
        expect_ok(wb_comm_set_timeouts(rank->comm, LONG_MS, LONG_MS));
        stall_the_engine(rank);
        const double started = clock_ms();
        RUN(rank, flush_within, 1, 64, 20, WB_ERR_TIMEOUT);
        expect(clock_ms() - started < LONG_MS / 4.0);
        world_pause_engine(rank, false);
        RUN(rank, flush_within, 1, 64, LONG_MS, WB_OK);
    }
    world_meet(rank);
}

static void a_flush_takes_a_limit_of_its_own_and_can_be_tried_again(void **state)
{
    (void)state;
    const world setup = {.nranks = 2, .engine = "copy", .channels = WAYS, .buffer_bytes = BYTES};
    assert_world_everywhere(setup, flush_with_a_limit);
}

/* values: the team, the status. */
KERNEL(meet)
{
    CHECK(wb_barrier((wb_team)k.values[0], WB_BLOCK) == (wb_status)k.values[1]);
}

static void skip_a_barrier(world_rank *rank)
{
    wb_team team;
    expect_ok(wb_team_create(rank->comm, NULL, WB_ALL_RANKS, &team));
    for (int round = 1; round <= 2; round++)
        RUN(rank, meet, 1, 64, (uint64_t)team, WB_OK);
    world_meet(rank);
    /* At first a waiter may name another that is merely late, so this asks until all are there. */
    expect_ok(wb_comm_set_timeouts(rank->comm, SHORT_MS, 0));
    for (int tries = 0; rank->rank != 2; tries++) {
        expect(tries < LONG_MS / SHORT_MS);
        RUN(rank, meet, 1, 1, (uint64_t)team, WB_ERR_TIMEOUT);
        expect_error(wb_comm_status(rank->comm), WB_ERR_TIMEOUT, "wb_barrier with rank ");
        const bool named =
            strstr(wb_last_error(), "with rank 2") && strstr(wb_last_error(), "wanted 3, seen 2");
        expect_ok(wb_comm_clear_status(rank->comm));
        if (named && tries > 0)
            break;
    }
    expect_ok(wb_comm_set_timeouts(rank->comm, LONG_MS, 0));
    world_meet(rank);
    /* Had a retry begun a new round, one call by rank 2 would not release it. */
    for (int round = 3; round <= 4; round++)
        RUN(rank, meet, 1, 64, (uint64_t)team, WB_OK);
    expect_ok(wb_comm_status(rank->comm));
}

static void a_skipped_barrier_names_the_missing_rank_and_resumes(void **state)
{
    (void)state;
    const world setup = {.nranks = 4, .engine = "copy", .hosts = "abab"};
    assert_world_everywhere(setup, skip_a_barrier);
}

/* values: the channel, the puts. */
KERNEL(put_until_it_fails)
{
    const wb_link link = wb_link_to(k.ctx, 1, (int)k.values[0]);
    const wb_ref data = wb_at(k.buffer, DATA);
    wb_status status = WB_OK;
    for (uint64_t i = 0; i < k.values[1] && !status; i++)
        status = wb_put(link, data, data, 64, WB_BLOCK);
    CHECK(status == (k.values[1] > DEPTH ? WB_ERR_PEER : WB_OK));
    CHECK(wb_wait(link, signal_at(k, 1), 1, NULL, WB_BLOCK) == WB_ERR_PEER);
    CHECK(wb_flush(link, WB_BLOCK) == WB_ERR_PEER);
    CHECK(wb_put(link, data, data, 64, WB_BLOCK) == WB_ERR_PEER);
}

KERNEL(test_until_it_fails)
{
    const wb_link link = wb_link_to(k.ctx, 1, 3);
    const wb_ref data = wb_at(k.buffer, DATA);
    CHECK(wb_put(link, data, data, 64, WB_THREAD) == WB_OK);
    uint64_t seen;
    wb_status status = WB_OK;
    for (const uint64_t started = wb_clock_ns(); !status && wb_clock_ns() - started < 10000000000;)
        status = wb_test(link, signal_at(k, 1), &seen);
    CHECK(status == WB_ERR_PEER);
}

static void exhaust_retries(world_rank *rank)
{
    if (rank->rank != 0) {
        world_meet(rank);
        RUN(rank, wait_for, 1, 1, 0, 0, 1, WB_OK);
        return;
    }
    model_fail_wqe(0, 5, 0x15);
    RUN(rank, put_until_it_fails, 1, 64, 1, 5);
    expect_error(wb_comm_status(rank->comm), WB_ERR_PEER,
                 "wb_wait with rank 1 on channel 1 (queued, mlx5)");
    expect_words("retries exhausted, the peer does not answer (syndrome 0x15");
    expect_ok(wb_comm_clear_status(rank->comm));

    model_fail_wqe(0, 5, 0x15);
    RUN(rank, put_until_it_fails, 1, 64, 2, 100);
    expect_error(wb_comm_status(rank->comm), WB_ERR_PEER,
                 "wb_put with rank 1 on channel 2 (queued, mlx5)");
    /* The queue has one completion entry, which the flushed requests may have overwritten. */
    expect(strstr(wb_last_error(), "the peer does not answer (syndrome 0x15") ||
           strstr(wb_last_error(), "flushed after an earlier error (syndrome 0x05"));

    model_fail_wqe(0, 1, 0x15);
    RUN(rank, test_until_it_fails, 1, 1, 0);

    RUN(rank, add_one, 1, 1, 1, 0, 0);
    RUN(rank, add_one, 1, 1, 2, 1, 0);
    expect(wb_comm_alive(rank->comm, 1));
    world_meet(rank);
}

static void an_adapter_error_ends_puts_flushes_and_waits_on_its_link_alone(void **state)
{
    (void)state;
    const model_config model = {.adapters = 3};
    const world setup = {.nranks = 3,
                         .engine = "mlx5",
                         .model = &model,
                         .channels = 4,
                         .queue_depth = DEPTH,
                         .buffer_bytes = BYTES};
    assert_world_everywhere(setup, exhaust_retries);
}

typedef struct host_waiter {
    wb_comm *comm;
    bool receives;
    pthread_t thread;
    wb_status status;
} host_waiter;

static void *wait_on_the_host(void *arg)
{
    host_waiter *waiter = (host_waiter *)arg;
    char byte;
    waiter->status = waiter->receives ? wb_comm_recv(waiter->comm, 1, 0, &byte, 1)
                                      : wb_comm_barrier(waiter->comm);
    return NULL;
}

static void expect_report(world_rank *rank, const char *words)
{
    char text[4096] = "";
    for (int64_t started = 0; !strstr(text, words);) {
        if (!world_keep_waiting(&started))
            world_fail(__FILE__, __LINE__, "the report lacks \"%s\":\n%s", words, text);
        FILE *to = fmemopen(text, sizeof text, "w");
        expect(to);
        const wb_status status = wb_comm_report(rank->comm, to);
        fclose(to);
        expect_ok(status);
    }
}

/* Rank 1 is queued and rank 2 mapped. */
static void abort_everything(world_rank *rank)
{
    enum { BLOCKS = 10 * WAYS + 1 };
    static host_waiter waiters[2]; /* they outlive a failure's longjmp */
    const int members[] = {0, 2};
    wb_team team;
    expect_ok(wb_team_create(rank->comm, members, 2, &team));
    if (rank->rank != 0) {
        expect_eventually(!wb_comm_alive(rank->comm, 0));
        expect_report(rank, "rank 0 aborted");
        return;
    }
    stall_the_engine(rank);
    START(rank, get_stuck, BLOCKS, 128, WB_ERR_ABORTED, 1, (uint64_t)team);
    for (int i = 0; i < 2; i++) {
        waiters[i].comm = rank->comm;
        waiters[i].receives = i;
        expect(pthread_create(&waiters[i].thread, NULL, wait_on_the_host, &waiters[i]) == 0);
    }
    expect_eventually(blocks_that(rank, ENTERED) == BLOCKS);
    sleep_ms(3L * SHORT_MS);
    expect(blocks_that(rank, RETURNED) == 0);
    const double aborted = clock_ms();
    expect_ok(wb_comm_abort(rank->comm));
    for (int i = 0; i < 2; i++)
        pthread_join(waiters[i].thread, NULL);
    kernels_finish(rank);
    const double taken = clock_ms() - aborted;
    print_time(rank, "the abort released every waiter in", taken);
    expect(taken < 3000);
    expect(waiters[0].status == WB_ERR_ABORTED && waiters[1].status == WB_ERR_ABORTED);
    expect_error(wb_comm_status(rank->comm), WB_ERR_ABORTED, "this rank called wb_comm_abort");
    RUN(rank, get_stuck, WAYS + 1, 32, WB_ERR_ABORTED, 1, (uint64_t)team);
}

static void an_abort_releases_every_kind_of_waiter(void **state)
{
    (void)state;
    const world setup = {.nranks = 3,
                         .engine = "copy",
                         .hosts = "aba",
                         .channels = WAYS,
                         .queue_depth = DEPTH,
                         .buffer_bytes = BYTES};
    assert_world_everywhere(setup, abort_everything);
}

/* values: how many. */
KERNEL(put_words)
{
    for (uint64_t i = 0; i < k.values[0]; i++)
        CHECK_OK(wb_put64(wb_link_to(k.ctx, 1, 1), wb_at(k.buffer, DATA), i));
}

/* The counts include the three requests with which set-up has probed the link. */
static void report_a_stuck_queue(world_rank *rank)
{
    if (rank->rank != 0)
        return;
    expect_report(rank, "to rank 1, channel 1: 3 reserved, 3 rung, 3 completed\n");
    RUN(rank, put_words, 1, 1, 2);
    expect_report(rank, "to rank 1, channel 1: 5 reserved, 5 rung, 5 completed\n");
    world_pause_engine(rank, true);
    START(rank, put_words, 1, 1, DEPTH + 3);
    expect_report(rank, "to rank 1, channel 1: 14 reserved, 13 rung, 5 completed\n");
    expect_report(rank, "Warpbell rank 0 of 2");
    world_pause_engine(rank, false);
    kernels_finish(rank);
    expect_report(rank, "to rank 1, channel 1: 16 reserved, 16 rung, 16 completed\n");
}

static void the_report_shows_where_a_stuck_queue_stands(void **state)
{
    (void)state;
    const model_config model = {.adapters = 2};
    world setup = {
        .nranks = 2, .engine = "copy", .channels = 2, .queue_depth = DEPTH, .buffer_bytes = BYTES};
    assert_world_everywhere(setup, report_a_stuck_queue);
    setup.engine = "mlx5";
    setup.model = &model;
    assert_world_everywhere(setup, report_a_stuck_queue);
}

enum { CALLS = 12 };

WB_DEVICE_FN wb_status nth_call(kernel_args k, wb_link link, uint64_t nth)
{
    const wb_ref data = wb_at(k.buffer, DATA), sig = signal_at(k, 0);
    switch (nth) {
    case 0:
        return wb_put(link, sig, data, 8, WB_BLOCK);
    case 1:
        return wb_get(link, sig, data, 8, WB_BLOCK);
    case 2:
        return wb_put_signal(link, data, data, 8, sig, WB_ADD, 1, WB_BLOCK);
    case 3:
        return wb_signal(link, sig, WB_SET, 1);
    case 4:
        return wb_put32(link, sig, 1);
    case 5:
        return wb_put64(link, sig, 1);
    case 6:
        return wb_add32(link, sig, 1);
    case 7:
        return wb_add64(link, sig, 1);
    case 8:
        return wb_test(link, sig, NULL);
    case 9:
        return wb_wait(link, sig, 0, NULL, WB_BLOCK);
    case 10:
        return wb_flush(link, WB_BLOCK);
    default:
        return wb_flush_all(k.ctx, WB_BLOCK);
    }
}

KERNEL(call_everything)
{
    if (k.lane == 0)
        words_at(k, DATA)[0] = 1;
    for (int peer = 0; peer < k.nranks; peer++) {
        const wb_link link = wb_link_to(k.ctx, peer, 0);
        CHECK(!wb_peer_ptr(link, signal_at(k, 0)) && !wb_alive(k.ctx, peer));
        WBI_NO_UNROLL
        for (uint64_t nth = 0; nth < CALLS; nth++)
            CHECK(nth_call(k, link, nth) == WB_ERR_MISMATCH);
    }
}

static void expect_both_versions(world_rank *rank, uint32_t library)
{
    char words[64];
    snprintf(words, sizeof words, "compiled for layout version %d,", WB_LAYOUT_VERSION);
    expect_error(wb_comm_status(rank->comm), WB_ERR_MISMATCH, words);
    snprintf(words, sizeof words, "has layout version %u:", library);
    expect_words(words);
    expect_ok(wb_comm_clear_status(rank->comm));
}

/* The kernels' version is fixed, so the library's memory is made to claim another. */
static void claim_another_layout(world_rank *rank)
{
    const uint32_t other = WB_LAYOUT_VERSION + 41;
    wb_team team;
    expect_ok(wb_team_create(rank->comm, NULL, WB_ALL_RANKS, &team));
    if (rank->rank == 0) {
        world_copy(rank, &((wbi_ctx_header *)wb_comm_ctx(rank->comm))->layout, &other,
                   sizeof other);
        RUN(rank, call_everything, 1, 64, 0);
        expect_both_versions(rank, other);
        RUN(rank, meet, 1, 64, (uint64_t)team, WB_ERR_MISMATCH);
        expect_both_versions(rank, other);

        /* Such a library stamps its buffers too, and a barrier is given nothing but one. */
        wbi_buffer_entry *entry = (wbi_buffer_entry *)((uint64_t)team << 16 >> 16);
        const uint32_t stamp = other << 16 | (uint32_t)((uint64_t)team >> WBI_GENERATION_SHIFT);
        world_copy(rank, &entry->stamp, &stamp, sizeof stamp);
        RUN(rank, meet, 1, 64, (uint64_t)team, WB_ERR_MISMATCH);
        expect_both_versions(rank, other);
    }
    expect_ok(wb_team_destroy(rank->comm, team)); /* waits for whatever was queued */
    uint64_t words[2] = {1, 1};
    world_copy(rank, words, wb_buffer_ptr(rank->comm, rank->buffer), sizeof words);
    expect(!words[0] && !words[1]);
}

static void a_kernel_of_another_layout_is_refused_before_any_traffic(void **state)
{
    (void)state;
    const world setup = {.nranks = 3, .engine = "copy", .hosts = "aab", .buffer_bytes = BYTES};
    assert_world_everywhere(setup, claim_another_layout);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_slow_rank_is_late_only_past_the_deadline_and_never_dead),
        cmocka_unit_test(running_waits_flushes_and_full_queues_follow_a_changed_deadline),
        cmocka_unit_test(a_flush_takes_a_limit_of_its_own_and_can_be_tried_again),
        cmocka_unit_test(a_skipped_barrier_names_the_missing_rank_and_resumes),
        cmocka_unit_test(an_adapter_error_ends_puts_flushes_and_waits_on_its_link_alone),
        cmocka_unit_test(an_abort_releases_every_kind_of_waiter),
        cmocka_unit_test(the_report_shows_where_a_stuck_queue_stands),
        cmocka_unit_test(a_kernel_of_another_layout_is_refused_before_any_traffic)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
