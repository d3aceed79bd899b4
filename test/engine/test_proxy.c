/* The proxy above the copy engine's transport, which is made to refuse and to stall. */
#include <warpbell/impl/wqe.h>

#include "base/os.h"
#include "comm/comm.h"
#include "engine/proxy/proxy.h"
#include "support/cpu_calls.h"
#include "support/worlds.h"

enum { ROUNDS = 3000, PUT_BYTES = 256, STRIDE = 2 * PUT_BYTES, SUM = 1024, STALLED = 1 };

/* Rank 0's. */
static const wb_transport *real;
static uint64_t offers, refusals, round_due, bytes_due, out_of_turn;
static atomic_bool stalling;
static atomic_int bytes_taken, sweeps;

static wb_proxy *proxy_of(const world_rank *rank)
{
    return (wb_proxy *)rank->comm->engine;
}

static void put_in_between(world_rank *rank, const wb_transport *transport)
{
    world_pause_engine(rank, true);
    real = proxy_of(rank)->transport;
    proxy_of(rank)->transport = transport;
    world_pause_engine(rank, false);
}

static world copy_world(int nranks)
{
    return (world){
        .nranks = nranks, .engine = "copy", .queue_depth = 64, .buffer_bytes = BOXES_END};
}

static uint32_t submit_plainly(wb_proxy *proxy, wb_proxy_queue *queue, const wb_request *request)
{
    return real->submit(proxy, queue, request);
}

static bool poll_plainly(wb_proxy *proxy)
{
    return real->poll(proxy);
}

/* Takes nothing, a part or all, and follows the rounds: each is a put and then an add. */
static uint32_t submit_reluctantly(wb_proxy *proxy, wb_proxy_queue *queue,
                                   const wb_request *request)
{
    const uint64_t dice = pattern(0, offers++) >> 33;
    wb_request part = *request;
    if (dice % 2) {
        refusals++;
        return 0;
    }
    if (request->kind == WB_REQUEST_WRITE) {
        part.bytes = dice % 4 ? part.bytes : 1 + (uint32_t)(dice / 4 % part.bytes);
        out_of_turn += part.remote_offset != INBOX + round_due * STRIDE + bytes_due;
        bytes_due += part.bytes;
    } else if (request->kind == WB_REQUEST_ADD) {
        out_of_turn += bytes_due != PUT_BYTES || part.value != ++round_due;
        bytes_due = 0;
    }
    return real->submit(proxy, queue, &part);
}

static void progress_unless_stalled(wb_proxy *proxy, wb_proxy_queue *queue)
{
    if (!stalling || queue->peer != STALLED)
        real->progress(proxy, queue);
}

static void post_to_a_reluctant_transport(world_rank *rank)
{
    static const wb_transport reluctant = {
        .submit = submit_reluctantly, .progress = progress_unless_stalled, .poll = poll_plainly};
    if (rank->rank == 0) {
        const wb_link link = link_to(rank, 1, 0);
        fill_outbox(rank);
        put_in_between(rank, &reluctant);
        for (size_t round = 0; round < ROUNDS; round++) {
            expect_ok(put_part(rank, link, round * STRIDE, PUT_BYTES));
            expect_ok(wb_add64(link, ref_at(rank, SUM), round + 1));
        }
        expect_ok(wb_flush(link, WB_THREAD));
    }
    world_meet(rank);
    if (rank->rank == 0)
        return;
    expect(*words_of(rank, SUM) == ROUNDS * (ROUNDS + 1) / 2);
    for (size_t round = 0; round < ROUNDS; round++)
        expect(inbox_has(rank, 0, round * STRIDE, PUT_BYTES) &&
               is_zero(words_of(rank, INBOX + round * STRIDE + PUT_BYTES), STRIDE - PUT_BYTES));
}

static void what_a_full_transport_refuses_is_offered_again_in_order_and_once(void **state)
{
    (void)state;
    assert_world(copy_world(2), post_to_a_reluctant_transport);
    assert_true(refusals > ROUNDS);
    assert_int_equal(round_due, ROUNDS);
    assert_int_equal(out_of_turn, 0);
}

KERNEL(flush_the_stalled_peer)
{
    CHECK_OK(wb_flush(wb_link_to(k.ctx, STALLED, 0), WB_THREAD));
    wb_store32(&k.report->go, 1);
}

static void pass_a_stalled_peer(world_rank *rank)
{
    static const wb_transport stalled = {
        .submit = submit_plainly, .progress = progress_unless_stalled, .poll = poll_plainly};
    fill_outbox(rank);
    world_meet(rank);
    if (rank->rank != 0)
        return;
    stalling = true;
    put_in_between(rank, &stalled);
    expect_ok(put_part(rank, link_to(rank, STALLED, 0), 0, PUT_BYTES));
    START(rank, flush_the_stalled_peer, 1, 1, 0);
    for (size_t round = 0; round < 100; round++)
        fetch_part(rank, 2, 0, round * STRIDE, PUT_BYTES);
    expect(!wb_load32(&kernels_report(rank)->go));
    stalling = false;
    kernels_finish(rank);
}

static void a_flush_that_waits_holds_up_no_other_peer(void **state)
{
    (void)state;
    assert_world(copy_world(3), pass_a_stalled_peer);
}

static uint32_t submit_a_byte(wb_proxy *proxy, wb_proxy_queue *queue, const wb_request *request)
{
    wb_request part = *request;
    part.bytes = 1;
    const uint32_t taken = real->submit(proxy, queue, &part);
    bytes_taken += (int)taken;
    return taken;
}

/* With its window full the queue is not looked at, and so never sees the buffer index free. */
static void reuse_a_buffer_index_behind_a_stalled_put(world_rank *rank)
{
    enum { TAKEN = WB_PROXY_WINDOW - 1 };
    static const wb_transport bytewise = {
        .submit = submit_a_byte, .progress = progress_unless_stalled, .poll = poll_plainly};
    if (rank->rank == 0) {
        const wb_link link = link_to(rank, STALLED, 0);
        const int buffer_index = wb_buffer_index(rank->comm, rank->buffer);
        fill_outbox(rank);
        stalling = true;
        put_in_between(rank, &bytewise);
        expect_ok(put_part(rank, link, 0, (size_t)2 * TAKEN));
        expect_eventually(bytes_taken == TAKEN);
        wb_proxy_detach(rank->comm->engine, buffer_index);
        expect_ok(wb_proxy_attach(rank->comm->engine, buffer_index,
                                  &rank->comm->buffers[buffer_index].memory, &(wb_keys){0}));
        stalling = false;
        expect(wb_flush(link, WB_THREAD) == WB_ERR_PEER);
        expect_ok(wb_comm_clear_status(rank->comm));
    }
    world_meet(rank);
    expect(is_zero((char *)words_of(rank, INBOX) + TAKEN, TAKEN));
}

static void the_rest_of_a_put_misses_the_buffer_that_took_its_index(void **state)
{
    (void)state;
    assert_world(copy_world(2), reuse_a_buffer_index_behind_a_stalled_put);
}

/* The second of three puts that would have been merged. */
static void spoil_an_opcode(world_rank *rank)
{
    enum { OPCODE_BYTE = 3 };
    if (rank->rank == 0) {
        const wb_link link = link_to(rank, 1, 0);
        const wb_proxy_queue *queue = &proxy_of(rank)->queues[proxy_of(rank)->first_queue[1]];
        const wbi_sq sq = queue->memory.sq;
        fill_outbox(rank);
        world_drain(rank);
        world_pause_engine(rank, true);
        for (size_t i = 0; i < 3; i++)
            expect_ok(put_part(rank, link, i * PUT_BYTES, PUT_BYTES));
        expect_ok(wb_signal(link, nth_signal(rank, 0), WB_ADD, 1));
        sq.wqes[(queue->taken + 1) % sq.depth * WBI_WQE_BYTES + OPCODE_BYTE] = 0x7f;
        world_pause_engine(rank, false);
        expect_link_to_fail(rank, link, "a request is malformed (syndrome 0x02");
        send_part(rank, 1, 1, 0, 8);
    }
    world_meet(rank);
    if (rank->rank == 1)
        expect(is_zero(words_of(rank, 0), INBOX) && inbox_has(rank, 0, 0, PUT_BYTES) &&
               is_zero(words_of(rank, INBOX + PUT_BYTES), BOX_BYTES - PUT_BYTES));
}

static void a_malformed_wqe_fails_its_link_and_nothing_after_it_runs(void **state)
{
    (void)state;
    assert_world(copy_world(2), spoil_an_opcode);
}

static void sweep_until_idle(world_rank *rank)
{
    for (int idle_sweeps = 0; idle_sweeps < 100;)
        idle_sweeps += !world_step_proxy(rank);
}

typedef struct parting {
    int aborts; /* which rank */
    wb_signal_op op;
} parting;

/* Rank 0's flush fails either way, and it then writes over the source. */
static void reuse_a_source_after_parting(world_rank *rank)
{
    const parting *how = rank->setup->arg;
    const wb_link link = link_to(rank, 1, 0);
    if (rank->rank == 0) {
        world_pause_engine(rank, true);
        expect_ok(put_part(rank, link, 0, PUT_BYTES));
        expect_ok(wb_signal(link, nth_signal(rank, 0), how->op, 1));
    }
    world_meet(rank);
    if (rank->rank == how->aborts)
        expect_ok(wb_comm_abort(rank->comm));
    if (rank->rank == 0) {
        expect(wb_flush(link, WB_THREAD) == (how->aborts ? WB_ERR_PEER : WB_ERR_ABORTED));
        fill_outbox(rank);
        sweep_until_idle(rank);
    }
    world_meet(rank);
    world_pause_engine(rank, true);
    sweep_until_idle(rank);
    expect(is_zero(words_of(rank, 0), WB_SIGNAL_BYTES));
}

static void no_signal_leaves_after_an_abort_or_for_a_lost_rank(void **state)
{
    (void)state;
    static parting ways[] = {{0, WB_SET}, {1, WB_ADD}};
    for (int fabric = 0; fabric <= HAS_LIBFABRIC; fabric++)
        for (size_t i = 0; i < WB_COUNT(ways); i++) {
            world setup = copy_world(2);
            setup.engine = fabric ? "fabric" : "copy";
            setup.arg = &ways[i];
            assert_world(setup, reuse_a_source_after_parting);
        }
}

static bool count_sweep(wb_proxy *proxy)
{
    sweeps++;
    return real->poll(proxy);
}

/* Counts sweeps, since a busy machine would blur any measure of time. */
static bool sweeps_are_naps_apart(void)
{
    enum { WATCHED_US = 50000, SHORTEST_NAP_US = 250 };
    const int64_t started_us = wb_now_us();
    sweeps = 0;
    wb_sleep_us(WATCHED_US);
    const int count = sweeps;
    return count > 0 && count <= (wb_now_us() - started_us) / SHORTEST_NAP_US;
}

static void idle_and_then_wait_for_a_stalled_peer(world_rank *rank)
{
    static const wb_transport counting = {
        .submit = submit_plainly, .progress = progress_unless_stalled, .poll = count_sweep};
    if (rank->rank == 0) {
        stalling = true;
        put_in_between(rank, &counting);
        expect_eventually(sweeps_are_naps_apart());
        expect_ok(put_part(rank, link_to(rank, STALLED, 0), 0, PUT_BYTES));
        expect_eventually(sweeps_are_naps_apart());
        stalling = false;
        expect_ok(wb_flush(link_to(rank, STALLED, 0), WB_THREAD));
    }
    world_meet(rank);
}

static void a_proxy_that_is_idle_or_only_waits_backs_off(void **state)
{
    (void)state;
    assert_world(copy_world(2), idle_and_then_wait_for_a_stalled_peer);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(what_a_full_transport_refuses_is_offered_again_in_order_and_once),
        cmocka_unit_test(a_flush_that_waits_holds_up_no_other_peer),
        cmocka_unit_test(the_rest_of_a_put_misses_the_buffer_that_took_its_index),
        cmocka_unit_test(a_proxy_that_is_idle_or_only_waits_backs_off),
        cmocka_unit_test(no_signal_leaves_after_an_abort_or_for_a_lost_rank),
        cmocka_unit_test(a_malformed_wqe_fails_its_link_and_nothing_after_it_runs)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
