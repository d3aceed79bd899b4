/* The fabric engine on a provider that refuses, reorders, stalls and fails. */
#include <sys/mman.h>

#include "base/os.h"
#include "comm/comm.h"
#include "engine/proxy/proxy.h"
#include "support/fabric_worlds.h"

enum { ARRIVED, ANSWERED };

/* A round is a put, then words. Every eighth put is long; none continues the one before. */
enum { ROUNDS = 2000, SUM = 1024, CHAIN = OUTBOX + BOX_BYTES / 2 + BOX_BYTES, ROUNDS_PER_LAP = 80 };
enum { STRIDE = 12 << 10 };

static size_t offset_in_round(uint64_t round)
{
    return (round - 1) % ROUNDS_PER_LAP * STRIDE;
}

static size_t bytes_in_round(uint64_t round)
{
    return round % 8 ? 8 << 10 : 10 << 10;
}

static void send_stream(world_rank *rank)
{
    const wb_link link = link_to(rank, 1, 0);
    fill_outbox(rank);
    for (uint64_t round = 1; round <= ROUNDS; round++) {
        if (round > ROUNDS_PER_LAP)
            expect_ok(
                wb_wait(link, nth_signal(rank, ANSWERED), round - ROUNDS_PER_LAP, NULL, WB_THREAD));
        expect_ok(put_part(rank, link, offset_in_round(round), bytes_in_round(round)));
        /* To the word that the last round set, perhaps in another eager message. */
        expect_ok(wb_add64(link, ref_at(rank, CHAIN + 8 * (round - 1)), 1));
        expect_ok(wb_add64(link, ref_at(rank, SUM), round));
        expect_ok(wb_signal(link, nth_signal(rank, ARRIVED), WB_ADD, 1));
        expect_ok(wb_put64(link, ref_at(rank, CHAIN + 8 * round), round));
    }
    expect_ok(wb_flush(link, WB_THREAD));
}

static void receive_stream(world_rank *rank)
{
    const wb_link link = link_to(rank, 0, 0);
    for (uint64_t round = 1; round <= ROUNDS; round++) {
        expect_ok(wb_wait(link, nth_signal(rank, ARRIVED), round, NULL, WB_THREAD));
        expect(inbox_has(rank, 0, offset_in_round(round), bytes_in_round(round)));
        expect(*words_of(rank, CHAIN + 8 * (round - 1)) == round);
        memset(words_of(rank, INBOX + offset_in_round(round)), 0, bytes_in_round(round));
        expect_ok(wb_signal(link, nth_signal(rank, ANSWERED), WB_SET, round));
    }
}

static void stream(world_rank *rank)
{
    (rank->rank == 0 ? send_stream : receive_stream)(rank);
    world_meet(rank);
    if (rank->rank == 1)
        expect(*words_of(rank, SUM) == ROUNDS * (ROUNDS + 1) / 2);
}

static void what_is_refused_or_reordered_below_lands_in_order_and_once(void **state)
{
    (void)state;
    const picky_counters seen = assert_picky_world(fabric_world(2), stream);
    assert_int_equal(seen.written_bytes, ROUNDS / 8 * bytes_in_round(8));
    assert_true(seen.refusals > 0 && seen.sends_that_overtook > 0 && seen.rma_that_overtook > 0);
    world staged = fabric_world(2);
    staged.settings[0] = "WB_FABRIC_RMA=0";
    assert_true(assert_picky_world(staged, stream).sends_that_overtook > 0);
}

static void signal_behind_a_slow_write(world_rank *rank)
{
    const wb_link link = link_to(rank, 1 - rank->rank, 0);
    uint64_t seen = 0;
    if (rank->rank == 0) {
        fill_outbox(rank);
        picky_set_faults(rank, (picky_faults){.peer = 1, .hold_writes = true});
        expect_ok(put_part(rank, link, 0, LONG_BYTES));
        expect_ok(wb_signal(link, nth_signal(rank, ARRIVED), WB_SET, 1));
        expect_eventually(picky_read_counters().held);
        for (int i = 0; i < 16; i++) /* eager messages do get through */
            send_part(rank, 1, 1, LONG_BYTES, SHORT_BYTES);
    }
    world_meet(rank);
    expect_ok(wb_test(link, nth_signal(rank, ARRIVED), &seen));
    expect(seen == 0);
    world_meet(rank);
    picky_set_faults(rank, (picky_faults){0});
    if (rank->rank == 1) {
        expect_ok(wb_wait(link, nth_signal(rank, ARRIVED), 1, NULL, WB_THREAD));
        expect(inbox_has(rank, 0, 0, LONG_BYTES));
    }
}

static void a_signal_waits_for_the_delivery_of_a_write(void **state)
{
    (void)state;
    assert_picky_world(fabric_world(2), signal_behind_a_slow_write);
}

/* Rank 0 gives up on a write from registered memory, by an abort, or by freeing the memory once
 * the link has failed. */
static void reuse_the_source_of_a_slow_write(world_rank *rank)
{
    static _Alignas(WB_SIGNAL_BYTES) char memory[2][LONG_BYTES];
    const bool aborts = *(const bool *)rank->setup->arg;
    const wb_link link = link_to(rank, 1, 0);
    wb_buffer source;
    expect_ok(wb_register(rank->comm, memory[rank->rank], LONG_BYTES, &source));
    if (rank->rank == 0) {
        picky_set_faults(rank, (picky_faults){.peer = 1, .hold_writes = true});
        world_pause_engine(rank, true);
        expect_ok(wb_put_signal(link, ref_at(rank, INBOX), wb_at(source, 0), LONG_BYTES,
                                nth_signal(rank, ARRIVED), WB_SET, 1, WB_THREAD));
        world_pause_engine(rank, false);
        expect_eventually(picky_read_counters().held);
    }
    world_meet(rank);
    if (rank->rank == 0 && aborts) {
        expect_ok(wb_comm_abort(rank->comm));
    } else if (rank->rank == 0) {
        expect_ok(wb_comm_set_timeouts(rank->comm, 0, 50));
        while (wb_put64(link, ref_at(rank, SUM), 1) == WB_OK)
            ;
    }
    if (!aborts)
        expect_ok(wb_free(rank->comm, source));
    if (rank->rank == 0) {
        memset(memory[0], 'x', LONG_BYTES);
        picky_set_faults(rank, (picky_faults){0});
    }
    wb_sleep_us(200000); /* for the write, and whatever follows it */
    world_meet(rank);
    world_pause_engine(rank, true);
    expect(is_zero(words_of(rank, 0), WB_SIGNAL_BYTES));
}

static void no_signal_follows_a_write_whose_source_was_given_up(void **state)
{
    (void)state;
    static bool aborts[] = {false, true};
    world setup = fabric_world(2);
    for (size_t i = 0; i < WB_COUNT(aborts); i++) {
        setup.arg = &aborts[i];
        assert_picky_world(setup, reuse_the_source_of_a_slow_write);
    }
}

enum { STALLED = 1, HEALTHY = 2, SMALL_DEPTH = 64 };

/* Leaves one slot of each queue, for the flush. Words keep the puts from being merged. */
static void fill_queues(world_rank *rank, int channels)
{
    for (int channel = 0; channel < channels; channel++)
        for (int i = 0; i < SMALL_DEPTH / 2 - 1; i++) {
            const wb_link link = link_to(rank, STALLED, channel);
            const size_t offset = (size_t)i * LONG_BYTES;
            expect_ok(put_part(rank, link, offset, (i + channel) % 2 ? SHORT_BYTES : LONG_BYTES));
            expect_ok(wb_signal(link, nth_signal(rank, ARRIVED), WB_ADD, 1));
        }
}

KERNEL(flush_the_stalled_peer)
{
    CHECK_OK(wb_flush(wb_link_to(k.ctx, STALLED, (int)k.block), WB_THREAD));
    wb_atomic_add64(&k.report->results[0], 1);
}

/* The argument is how many queues to the stalled peer are full. */
static void pass_a_stalled_peer(world_rank *rank)
{
    const int full = *(const int *)rank->setup->arg, channels = rank->setup->channels;
    fill_outbox(rank);
    world_meet(rank);
    if (rank->rank == 0) {
        picky_set_faults(rank, (picky_faults){.peer = STALLED, .hold = true});
        fill_queues(rank, full);
        expect_ok(wb_signal(link_to(rank, STALLED, 0), nth_signal(rank, ANSWERED), WB_SET, 1));
        START(rank, flush_the_stalled_peer, 1, 1, 0);
        expect_eventually(picky_read_counters().held);
    } else if (rank->rank == STALLED) { /* its replies pile up too */
        expect_eventually(picky_read_counters().held);
        for (int i = 0; i < full * SMALL_DEPTH / 2; i++)
            expect_ok(wb_add64(link_to(rank, 0, i), ref_at(rank, SUM), 1));
    }
    world_meet(rank);
    for (int channel = 0; rank->rank != STALLED && channel < channels; channel++) {
        const size_t offset = (size_t)channel * 4 * LONG_BYTES;
        const int peer = HEALTHY - rank->rank;
        send_part(rank, peer, channel, offset, SHORT_BYTES);
        send_part(rank, peer, channel, offset + SHORT_BYTES, LONG_BYTES - SHORT_BYTES);
        fetch_part(rank, peer, channel, offset + LONG_BYTES, LONG_BYTES);
    }
    world_meet(rank);
    for (int channel = 0; rank->rank != STALLED && channel < channels; channel++)
        expect(inbox_has(rank, HEALTHY - rank->rank, (size_t)channel * 4 * LONG_BYTES, LONG_BYTES));
    if (rank->rank == 0) {
        expect(wb_load64(&kernels_report(rank)->results[0]) == 0);
        picky_set_faults(rank, (picky_faults){0});
        kernels_finish(rank);
    }
    expect_ok(wb_flush_all(wb_comm_ctx(rank->comm), WB_THREAD));
    world_meet(rank);
    uint64_t arrived = 0;
    expect_ok(wb_test(link_to(rank, WB_ANY_PEER, 0), nth_signal(rank, ARRIVED), &arrived));
    if (rank->rank == STALLED && full)
        expect(arrived == (uint64_t)full * (SMALL_DEPTH / 2 - 1) &&
               inbox_has(rank, 0, 0, (SMALL_DEPTH / 2 - 1) * LONG_BYTES));
    if (rank->rank == 0)
        expect(*words_of(rank, SUM) == (uint64_t)full * SMALL_DEPTH / 2);
}

static void a_peer_that_is_stalled_and_flushed_holds_up_no_other(void **state)
{
    (void)state;
    world setup = fabric_world(3);
    setup.channels = 4;
    setup.queue_depth = SMALL_DEPTH;
    for (int full = 0; full <= setup.channels; full += setup.channels) {
        setup.arg = &full;
        assert_picky_world(setup, pass_a_stalled_peer);
    }
}

static void fail_operations(world_rank *rank)
{
    enum { KINDS = 3, SOUND_CHANNEL = 2 * KINDS };
    fill_outbox(rank);
    world_meet(rank);
    for (int channel = 0; rank->rank == 0 && channel < SOUND_CHANNEL; channel++) {
        const picky_operation kind = PICKY_SEND + channel % KINDS;
        const wb_link link = link_to(rank, 1, channel);
        picky_set_faults(
            rank, (picky_faults){.peer = 1, .fail_next = kind, .fail_at_once = channel >= KINDS});
        world_pause_engine(rank, true);
        expect_ok((kind == PICKY_READ ? get_part : put_part)(
            rank, link, 0, kind == PICKY_SEND ? SHORT_BYTES : LONG_BYTES));
        expect_ok(wb_signal(link, nth_signal(rank, ARRIVED), WB_ADD, 1));
        world_pause_engine(rank, false);
        expect_link_to_fail(rank, link, "libfabric reports an error (syndrome 0x7e");
        fetch_part(rank, 1, SOUND_CHANNEL, LONG_BYTES, LONG_BYTES);
        fetch_part(rank, 2, channel, LONG_BYTES, LONG_BYTES);
    }
    world_meet(rank);
    expect(is_zero(words_of(rank, 0), OUTBOX) && is_zero(words_of(rank, INBOX), LONG_BYTES));
}

static void a_failed_operation_fails_its_link_alone_and_stops_its_signal(void **state)
{
    (void)state;
    world setup = fabric_world(3);
    setup.channels = 8;
    assert_picky_world(setup, fail_operations);
}

static void put_and_get_both_ways(world_rank *rank)
{
    const int peer = 1 - rank->rank;
    fill_outbox(rank);
    world_meet(rank);
    send_part(rank, peer, 0, 0, SHORT_BYTES);
    send_part(rank, peer, 0, SHORT_BYTES, BOX_BYTES - LONG_BYTES - SHORT_BYTES);
    fetch_part(rank, peer, 0, BOX_BYTES - LONG_BYTES, LONG_BYTES);
    world_meet(rank);
    expect(inbox_has(rank, peer, 0, BOX_BYTES));
}

static void long_transfers_go_by_rma_unless_that_is_turned_off(void **state)
{
    (void)state;
    world setup = fabric_world(2);
    picky_counters seen = assert_picky_world(setup, put_and_get_both_ways);
    assert_int_equal(seen.written_bytes, 2 * (BOX_BYTES - LONG_BYTES - SHORT_BYTES));
    assert_int_equal(seen.reads, 2);
    setup.settings[0] = "WB_FABRIC_RMA=0";
    seen = assert_picky_world(setup, put_and_get_both_ways);
    assert_int_equal(seen.writes + seen.reads, 0);
}

static void move_unaligned_megabytes(world_rank *rank)
{
    enum { FROM = 3, TO = 13, BYTES = BOX_BYTES / 2 + 1001 };
    const wb_link link = link_to(rank, 1 - rank->rank, 0);
    const wb_ref to = ref_at(rank, INBOX + TO), from = ref_at(rank, OUTBOX + FROM);
    const char *inbox = (const char *)words_of(rank, INBOX);
    for (size_t i = 0; i < BOX_BYTES / 8; i++) /* the same on both ranks */
        words_of(rank, OUTBOX)[i] = pattern(0, i);
    world_meet(rank);
    if (rank->rank == 0) {
        expect_ok(wb_put(link, to, from, BYTES, WB_THREAD));
        expect_ok(wb_get(link, to, from, BYTES, WB_THREAD));
        expect_ok(wb_flush(link, WB_THREAD));
    }
    world_meet(rank);
    expect(memcmp(inbox + TO, wb_local(from), BYTES) == 0);
    expect(is_zero(inbox, TO) && is_zero(inbox + TO + BYTES, BOX_BYTES - TO - BYTES));
}

static void transfers_that_are_split_take_any_alignment(void **state)
{
    (void)state;
    world setup = fabric_world(2);
    assert_true(assert_picky_world(setup, move_unaligned_megabytes).reads > 0);
    setup.settings[0] = "WB_FABRIC_RMA=0";
    assert_picky_world(setup, move_unaligned_megabytes);
}

static void use_a_buffer_that_one_rank_cannot_register(world_rank *rank)
{
    picky_set_faults(rank, (picky_faults){.fail_registrations = rank->rank == 1});
    expect_ok(wb_alloc(rank->comm, BOXES_END, &rank->buffer));
    put_and_get_both_ways(rank);
    expect_ok(wb_free(rank->comm, rank->buffer));
}

static void a_buffer_that_cannot_be_registered_goes_in_eager_msgs(void **state)
{
    (void)state;
    const picky_counters seen =
        assert_picky_world(fabric_world(2), use_a_buffer_that_one_rank_cannot_register);
    assert_int_equal(seen.writes + seen.reads, 0);
}

static void allocate_after_a_link_has_failed(world_rank *rank)
{
    const wb_link link = link_to(rank, 1, 0);
    if (rank->rank == 1) /* so that its proxy refuses the eager message */
        wb_proxy_detach(rank->comm->engine, wb_buffer_index(rank->comm, rank->buffer));
    world_meet(rank);
    if (rank->rank == 0) {
        expect_ok(put_part(rank, link, 0, SHORT_BYTES));
        expect_link_to_fail(rank, link, "remote access error");
    }
    for (int round = 0; round < 2; round++) {
        expect_ok(wb_alloc(rank->comm, BOXES_END, &rank->buffer));
        void *memory = wb_buffer_ptr(rank->comm, rank->buffer);
        fill_outbox(rank);
        world_meet(rank);
        fetch_part(rank, 1 - rank->rank, 1, 0, LONG_BYTES);
        expect_ok(wb_free(rank->comm, rank->buffer));
        /* The first wb_free tells the ranks of the failure. */
        expect(round == 0 || msync(memory, 1, MS_ASYNC) != 0);
        world_meet(rank);
    }
}

static void a_failed_link_does_not_keep_every_later_buffer(void **state)
{
    (void)state;
    world setup = fabric_world(2);
    setup.channels = 2;
    assert_world(setup, allocate_after_a_link_has_failed);
}

static void put_in_slices(world_rank *rank)
{
    enum { SLICE = 256 };
    if (rank->rank == 0) {
        fill_outbox(rank);
        world_pause_engine(rank, true);
        for (size_t offset = 0; offset < LONG_BYTES; offset += SLICE)
            expect_ok(put_part(rank, link_to(rank, 1, 0), offset, SLICE));
        world_pause_engine(rank, false);
        expect_ok(wb_flush(link_to(rank, 1, 0), WB_THREAD));
    }
    world_meet(rank);
    if (rank->rank == 1)
        expect(inbox_has(rank, 0, 0, LONG_BYTES));
}

static void adjacent_puts_become_one_write(void **state)
{
    (void)state;
    const picky_counters seen = assert_picky_world(fabric_world(2), put_in_slices);
    assert_int_equal(seen.writes, 1);
    assert_int_equal(seen.written_bytes, LONG_BYTES);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(what_is_refused_or_reordered_below_lands_in_order_and_once),
        cmocka_unit_test(a_signal_waits_for_the_delivery_of_a_write),
        cmocka_unit_test(no_signal_follows_a_write_whose_source_was_given_up),
        cmocka_unit_test(a_peer_that_is_stalled_and_flushed_holds_up_no_other),
        cmocka_unit_test(a_failed_operation_fails_its_link_alone_and_stops_its_signal),
        cmocka_unit_test(long_transfers_go_by_rma_unless_that_is_turned_off),
        cmocka_unit_test(transfers_that_are_split_take_any_alignment),
        cmocka_unit_test(a_buffer_that_cannot_be_registered_goes_in_eager_msgs),
        cmocka_unit_test(a_failed_link_does_not_keep_every_later_buffer),
        cmocka_unit_test(adjacent_puts_become_one_write)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
