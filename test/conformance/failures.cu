/* Bad arguments, deadlines and failed links: a status comes back, and the host can say why. */
#include "conformance/scenario.h"

#define BYTES (2 * DATA)
#define SHORT_MS 40
#define LONG_MS 20000

static const char *const refusals[] = {
    "wb_put with rank 1 on channel 0",
    "100 bytes do not fit the 99 that remain",
    "past its buffer's end",
    "bytes do not fit",
    "wb_put_signal with rank 1",
    "32 bytes do not fit the 0",
    "neither WB_SET nor WB_ADD",
    "a rank from 0 to 1",
    "a rank from 0 to 1",
    "a rank from 0 to 1",
    "must be aligned",
    "must be aligned",
    "wb_wait with rank 1",
    "a rank from 0 to 1",
    "a rank from 0 to 1",
    "the buffer is freed",
    "the buffer is freed",
};

WB_DEVICE_FN wb_status bad_call(kernel_args k, uint64_t nth, wb_scope scope)
{
    const wb_link link = wb_link_to(k.ctx, 1, 0);
    const wb_ref data = wb_at(k.buffer, DATA), signal = signal_ref(k, 0),
                 tail = wb_at(k.buffer, BYTES - 99);
    switch (nth) {
    case 0:
        return wb_put(link, tail, data, 100, scope);
    case 1:
        return wb_put_signal(link, data, tail, 100, signal, WB_ADD, 1, scope);
    case 2:
        return wb_put(link, wb_at(k.buffer, BYTES + 1), data, 0, scope);
    case 3:
        return wb_put(link, data, data, ~(size_t)0 - 15, scope);
    case 4:
        return wb_put_signal(link, data, data, 4, wb_at(k.buffer, 16), WB_SET, 1, scope);
    case 5:
        return wb_signal(link, wb_at(k.buffer, BYTES), WB_SET, 1);
    case 6:
        return wb_put_signal(link, data, data, 4, signal, (wb_signal_op)k.values[3], 1, scope);
    case 7:
        return wb_put(wb_link_to(k.ctx, k.nranks, 0), data, data, 8, scope);
    case 8:
        return wb_put(wb_link_to(k.ctx, WB_ANY_PEER, 0), data, data, 8, scope);
    case 9:
        return wb_flush(wb_link_to(k.ctx, -2, 0), scope);
    case 10:
        return wb_put32(link, wb_at(k.buffer, DATA + 2), 1);
    case 11:
        return wb_put64(link, wb_at(k.buffer, DATA + 4), 1);
    case 12:
        return wb_wait(link, wb_at(k.buffer, 8), 1, NULL, scope);
    case 13:
        return wb_wait(wb_link_to(k.ctx, 1 << 20, 0), signal, 1, NULL, scope);
    case 14:
        return wb_test(wb_link_to(k.ctx, k.nranks, 0), signal, NULL);
    case 15:
        return wb_put(link, wb_at((wb_buffer)k.values[2], 0), data, 8, scope);
    default:
        return wb_put(link, data, wb_at(NULL, 0), 8, scope);
    }
}

KERNEL(call_badly)
{
    fill_words(k, DATA, DATA / 8, 1);
    CHECK(bad_call(k, k.values[0], (wb_scope)k.values[1]) == WB_ERR_ARG);
    CHECK_OK(wb_flush(wb_link_to(k.ctx, 1, 0), WB_BLOCK));
}

KERNEL(check_untouched)
{
    for (size_t i = k.lane; i < BYTES / 8; i += k.lanes)
        CHECK(words_at(k, 0)[i] == 0);
}

static void bad_arguments_are_refused_and_send_nothing(world_rank *rank)
{
    wb_buffer freed;
    expect_ok(wb_alloc(rank->comm, BYTES, &freed));
    expect_ok(wb_free(rank->comm, freed));
    for (uint64_t nth = 0; rank->rank == 0 && nth < sizeof refusals / sizeof *refusals; nth++)
        for (uint64_t scope = WB_THREAD; scope <= WB_BLOCK; scope++) {
            expect_ok(wb_comm_status(rank->comm));
            RUN(rank, call_badly, 1, 70, nth, scope, (uint64_t)freed, 2);
            expect_error(wb_comm_status(rank->comm), WB_ERR_ARG, refusals[nth]);
            expect_ok(wb_comm_clear_status(rank->comm));
        }
    world_meet(rank);
    if (rank->rank == 1)
        RUN(rank, check_untouched, 1, 64, 0);
}

/* Times out in every scope, and then keeps trying until the signal comes. */
KERNEL(wait_until_it_comes)
{
    const wb_link link = wb_link_to(k.ctx, 1, 3);
    uint64_t seen = 0;
    for (int scope = WB_BLOCK; scope >= WB_THREAD; scope--)
        CHECK(wb_wait(link, signal_ref(k, 0), 7, &seen, (wb_scope)scope) == WB_ERR_TIMEOUT &&
              seen == 2);
    wb_scope_sync(WB_BLOCK);
    wb_store64(&k.report->results[0], 1);
    wb_status status = WB_ERR_TIMEOUT;
    for (int tries = 0; status == WB_ERR_TIMEOUT && tries < LONG_MS / SHORT_MS; tries++)
        status = wb_wait(link, signal_ref(k, 0), 7, &seen, WB_BLOCK);
    CHECK(status == WB_OK && seen == 7);
}

/* values: the peer, the channel, what to add to signal 0. */
KERNEL(add_and_flush)
{
    const wb_link link = wb_link_to(k.ctx, (int)k.values[0], (int)k.values[1]);
    CHECK_OK(wb_signal(link, signal_ref(k, 0), WB_ADD, k.values[2]));
    CHECK_OK(wb_flush(link, WB_THREAD));
}

static void a_wait_times_out_is_reported_at_once_and_can_be_tried_again(world_rank *rank)
{
    if (rank->rank == 1)
        RUN(rank, add_and_flush, 1, 1, 0, 3, 2);
    world_meet(rank);
    if (rank->rank == 0) {
        expect_ok(wb_comm_set_timeouts(rank->comm, SHORT_MS, 0));
        START(rank, wait_until_it_comes, 1, 70, 0);
        expect_eventually(wb_rank_load(&kernels_report(rank)->results[0]));
        expect_error(wb_comm_status(rank->comm), WB_ERR_TIMEOUT,
                     "wb_wait with rank 1 on channel 3");
        expect_words(rank->setup->engine ? rank->setup->engine : "(mapped)");
        expect_words("wanted 7, seen 2");
    }
    world_meet(rank);
    if (rank->rank == 1)
        RUN(rank, add_and_flush, 1, 1, 0, 3, 5);
    kernels_finish(rank);
}

/* values: puts, flushes, the status that the flushes must give. */
KERNEL(put_and_flush)
{
    const wb_link link = wb_link_to(k.ctx, 1, 0);
    for (uint64_t i = 0; i < k.values[0]; i++)
        CHECK_OK(wb_signal(link, signal_ref(k, 0), WB_ADD, 1));
    for (uint64_t i = 0; i < k.values[1]; i++)
        CHECK(wb_flush(link, WB_THREAD) == (wb_status)k.values[2]);
}

KERNEL(expect_signal)
{
    uint64_t seen = 0;
    CHECK(wb_wait(wb_link_to(k.ctx, WB_ANY_PEER, 0), signal_ref(k, 0), k.values[0], &seen,
                  WB_THREAD) == WB_OK &&
          seen == k.values[0]);
}

static void a_flush_times_out_even_on_a_full_queue_and_can_be_tried_again(world_rank *rank)
{
    if (rank->rank == 1) {
        RUN(rank, expect_signal, 1, 1, 6);
        return;
    }
    world_pause_engine(rank, true);
    expect_ok(wb_comm_set_timeouts(rank->comm, SHORT_MS, 0));
    RUN(rank, put_and_flush, 1, 1, 6, 0, WB_OK);
    RUN(rank, put_and_flush, 6, 32, 0, 2, WB_ERR_TIMEOUT); /* far more flushes than free slots */
    expect_error(wb_comm_status(rank->comm), WB_ERR_TIMEOUT, "wb_flush with rank 1");
    expect_ok(wb_comm_set_timeouts(rank->comm, LONG_MS, 0));
    world_pause_engine(rank, false);
    RUN(rank, put_and_flush, 1, 1, 0, 1, WB_OK);
}

static void a_buffer_is_not_freed_under_puts_that_are_still_queued(world_rank *rank)
{
    if (rank->rank == 0) {
        world_pause_engine(rank, true);
        RUN(rank, put_and_flush, 1, 1, 3, 0, WB_OK);
    }
    world_meet(rank);
    expect_ok(wb_comm_set_timeouts(rank->comm, 10 * SHORT_MS, 0));
    expect_error(wb_free(rank->comm, rank->buffer), WB_ERR_TIMEOUT,
                 "rank 0: timed out waiting for the puts to rank 1 on channel 0");
    expect_ok(wb_comm_set_timeouts(rank->comm, LONG_MS, 0));
    world_pause_engine(rank, false);
    if (rank->rank == 1)
        RUN(rank, expect_signal, 1, 1, 3);
    expect_ok(wb_free(rank->comm, rank->buffer));
}

/* A second waiter comes while the link's control cache is still being filled, at any time of the
 * clock.
 */
KERNEL(consult_a_control_cache_that_is_not_filled_yet)
{
    const wb_link link = wb_link_to(k.ctx, 1, 0);
    for (uint32_t quarter = 0; quarter < 4; quarter++) {
        const uint32_t now = (quarter << 30) + 1000;
        wbi_spin_state spin = {0, now - 2, now, 0};
        wbi_route_of(link)->control_cache.claimed = now;
        CHECK(!wbi_reason_to_stop(link, &spin, false) && !wbi_reason_to_stop(link, &spin, true));
    }
}

static void no_deadline_passes_before_the_host_has_been_asked(world_rank *rank)
{
    RUN(rank, consult_a_control_cache_that_is_not_filled_yet, 1, 1, 0);
}

/* Every kind of call on channel 0 must now give WB_ERR_PEER. */
KERNEL(find_link_failed)
{
    const wb_link link = wb_link_to(k.ctx, 1, 0);
    const wb_ref data = wb_at(k.buffer, DATA);
    CHECK(wb_flush(link, WB_BLOCK) == WB_ERR_PEER);
    CHECK(wb_put(link, data, data, 8, WB_WARP) == WB_ERR_PEER);
    CHECK(wb_put64(link, data, 1) == WB_ERR_PEER);
    CHECK(wb_put_packets(link, signal_ref(k, 6), data, 8, 1, WB_WARP) == WB_ERR_PEER);
    CHECK(wb_wait_packets(link, wb_local(data), signal_ref(k, 6), 8, 1, WB_BLOCK) == WB_ERR_PEER);
    CHECK(wb_test(link, signal_ref(k, 5), NULL) == WB_ERR_PEER);
    CHECK(wb_wait(link, signal_ref(k, 5), 1, NULL, WB_BLOCK) == WB_ERR_PEER);
}

KERNEL(overfill)
{
    const wb_link link = wb_link_to(k.ctx, 1, 0);
    wb_status status = WB_OK;
    for (int i = 0; i < 9 && status == WB_OK; i++)
        status = wb_put64(link, wb_at(k.buffer, DATA), 1);
    CHECK(status == WB_ERR_TIMEOUT || status == WB_ERR_PEER);
}

static void only_that_link_has_failed(world_rank *rank)
{
    if (rank->rank == 0) {
        RUN(rank, find_link_failed, 1, 64, 0);
        RUN(rank, add_and_flush, 1, 1, 1, 1, 1);
        RUN(rank, add_and_flush, 1, 1, 2, 0, 1);
    } else {
        RUN(rank, expect_signal, 1, 1, 1);
    }
}

static void a_queue_that_stays_full_fails_its_link_alone(world_rank *rank)
{
    if (rank->rank == 0) {
        world_pause_engine(rank, true);
        expect_ok(wb_comm_set_timeouts(rank->comm, 0, SHORT_MS));
        RUN(rank, overfill, 4, 64, 0);
        expect(wb_comm_status(rank->comm) != WB_OK);
        expect_words("stayed full with no completion");
        expect_ok(wb_comm_set_timeouts(rank->comm, 0, LONG_MS));
        world_pause_engine(rank, false);
    }
    only_that_link_has_failed(rank);
}

KERNEL(spoil_key)
{
    const wb_link link = wb_link_to(k.ctx, 1, 0);
    ((wbi_window *)wbi_window_for(link, wb_at((wb_buffer)k.values[0], 0)))->rkey ^= 0x00550000;
}

enum { NOTICED_BY_WAIT, NOTICED_BY_FLUSH, NOTICED_BY_FULL_QUEUE };

/* The put is accepted. Its failure ends whatever waits next, and is never taken for progress. */
KERNEL(put_with_bad_key)
{
    const wb_link link = wb_link_to(k.ctx, 1, 0);
    const wb_ref data = wb_at(k.buffer, DATA);
    CHECK_OK(wb_put(link, wb_at((wb_buffer)k.values[0], 0), data, 64, WB_THREAD));
    wb_status status = WB_OK;
    if (k.values[1] == NOTICED_BY_WAIT)
        status = wb_wait(link, signal_ref(k, 5), 1, NULL, WB_THREAD);
    else if (k.values[1] == NOTICED_BY_FLUSH)
        status = wb_flush(link, WB_THREAD);
    for (int i = 0; k.values[1] == NOTICED_BY_FULL_QUEUE && i < 8 && !status; i++)
        status = wb_put64(link, data, 1);
    CHECK(status == WB_ERR_PEER);
}

static void fail_a_put(world_rank *rank, uint64_t noticed_by)
{
    wb_buffer spoilt;
    expect_ok(wb_alloc(rank->comm, DATA, &spoilt));
    if (rank->rank == 0) {
        RUN(rank, spoil_key, 1, 1, (uint64_t)spoilt);
        RUN(rank, put_with_bad_key, 1, 1, (uint64_t)spoilt, noticed_by);
        expect_error(wb_comm_status(rank->comm), WB_ERR_PEER, "with rank 1 on channel 0");
        /* Later WQEs are flushed, and their completions overwrite the first. */
        expect_words(noticed_by == NOTICED_BY_WAIT ? "remote access error (syndrome 0x13"
                                                   : "(syndrome 0x");
    }
    only_that_link_has_failed(rank);
}

static void an_error_completion_ends_a_wait_and_fails_its_link_alone(world_rank *rank)
{
    fail_a_put(rank, NOTICED_BY_WAIT);
}

static void an_error_completion_fails_a_flush(world_rank *rank)
{
    fail_a_put(rank, NOTICED_BY_FLUSH);
}

static void an_error_completion_is_never_room(world_rank *rank)
{
    fail_a_put(rank, NOTICED_BY_FULL_QUEUE);
}

/* As if 65536 slots were reserved before ours: the CQE's 16 bits then look like an empty queue. */
KERNEL(wait_a_whole_counter_ahead)
{
    const wb_link link = wb_link_to(k.ctx, 1, 0);
    wbi_post post;
    wbi_post_locate(&post, wbi_route_of(link));
    const uint64_t cursor = wb_rank_load(&post.route->cursor);
    if (post.sq.depth == 0) { /* not a queued link */
        CHECK(false);
        return;
    }
    wbi_post_begin(&post, cursor + wbi_cursor_step(65536), 1);
    CHECK(WBI_FAULT_CAUSE(wbi_queue_wait_for_room(link, &post, wbi_cursor_head(cursor))) ==
          WBI_CAUSE_QUEUE_STALLED);
}

static void a_counter_that_aliases_is_never_room(world_rank *rank)
{
    expect_ok(wb_comm_set_timeouts(rank->comm, 0, SHORT_MS));
    if (rank->rank == 0)
        RUN(rank, wait_a_whole_counter_ahead, 1, 1, 0);
}

const scenario failure_scenarios[] = {
    SCENARIO(bad_arguments_are_refused_and_send_nothing, 2, BYTES, 0, SENDS_NOTHING),
    SCENARIO(a_wait_times_out_is_reported_at_once_and_can_be_tried_again, 2, BYTES, 0, 0),
    SCENARIO(a_flush_times_out_even_on_a_full_queue_and_can_be_tried_again, 2, BYTES, 8,
             NEEDS_QUEUES | NEEDS_PAUSE),
    SCENARIO(a_buffer_is_not_freed_under_puts_that_are_still_queued, 2, BYTES, 0,
             NEEDS_QUEUES | NEEDS_PAUSE),
    SCENARIO(no_deadline_passes_before_the_host_has_been_asked, 2, BYTES, 0, SENDS_NOTHING),
    SCENARIO(a_queue_that_stays_full_fails_its_link_alone, 3, BYTES, 8, NEEDS_QUEUES | NEEDS_PAUSE),
    SCENARIO(an_error_completion_ends_a_wait_and_fails_its_link_alone, 3, BYTES, 0, NEEDS_QUEUES),
    SCENARIO(an_error_completion_fails_a_flush, 3, BYTES, 0, NEEDS_QUEUES),
    SCENARIO(an_error_completion_is_never_room, 3, BYTES, 8, NEEDS_QUEUES),
    SCENARIO(a_counter_that_aliases_is_never_room, 2, BYTES, 8, NEEDS_QUEUES | SENDS_NOTHING),
    END_OF_SCENARIOS};
