/* The combining queue under load: nothing is lost, doubled or overwritten. */
#include "conformance/scenario.h"

#define INBOX (4 * MIB)

/* values: posts a thread, every how many carries a signal, the round. Posts of one and two slots
 * mix, so that reservations straddle segments. */
KERNEL(post_words)
{
    const wb_link link = wb_link_to(k.ctx, 1, 0);
    const uint64_t round = k.values[2];
    for (uint64_t i = 0; i < k.values[0]; i++) {
        const size_t nth = kernel_thread(k) * k.values[0] + i;
        const wb_ref dst = wb_at(k.buffer, INBOX + nth * 8), src = wb_at(k.buffer, DATA + nth * 8);
        words_at(k, DATA)[nth] = pattern(round, nth);
        const wb_status status =
            nth % k.values[1] == 0
                ? wb_put_signal(link, dst, src, 8, signal_ref(k, 1), WB_ADD, 1, WB_THREAD)
            : nth % 8 == 1 ? wb_put(link, dst, src, 8, WB_THREAD)
                           : wb_put64(link, dst, pattern(round, nth));
        CHECK_OK(status);
        if (status != WB_OK)
            return;
        if (nth % 1021 == 0)
            CHECK_OK(wb_flush(link, WB_THREAD));
    }
}

KERNEL(close_round)
{
    const wb_link link = wb_link_to(k.ctx, 1, 0);
    CHECK_OK(wb_flush(link, WB_THREAD));
    CHECK_OK(wb_signal(link, signal_ref(k, 0), WB_SET, k.values[0]));
    CHECK_OK(wb_flush(link, WB_THREAD));
}

/* values: posts, signals so far, the round. */
KERNEL(check_round)
{
    const wb_link link = wb_link_to(k.ctx, 0, 0);
    uint64_t signals = 0;
    CHECK_OK(wb_wait(link, signal_ref(k, 0), k.values[2], NULL, WB_BLOCK));
    CHECK(wb_test(link, signal_ref(k, 1), &signals) == WB_OK && signals == k.values[1]);
    CHECK(words_match(k, INBOX, k.values[0], k.values[2]));
}

typedef struct load {
    uint32_t blocks, lanes;
    uint64_t each, signal_every;
} load;

static void start_round(world_rank *rank, load shape, uint64_t round)
{
    if (rank->rank == 0)
        START(rank, post_words, shape.blocks, shape.lanes, shape.each, shape.signal_every, round);
}

static void finish_round(world_rank *rank, load shape, uint64_t round)
{
    const uint64_t posts = shape.each * shape.blocks * shape.lanes;
    if (rank->rank == 0) {
        kernels_finish(rank);
        RUN(rank, close_round, 1, 1, round);
    } else {
        const uint64_t signals = (posts + shape.signal_every - 1) / shape.signal_every;
        RUN(rank, check_round, 1, 512, posts, signals * round, round);
    }
    world_meet(rank);
}

static load load_for(const world_rank *rank, load on_gpu, load on_cpu)
{
    return rank->setup->gpu ? on_gpu : on_cpu;
}

static void many_posters_share_a_queue_of_depth_8(world_rank *rank)
{
    const load on_gpu = {8, 96, 4, 3}, on_cpu = {12, 1, 200, 3};
    const load shape = load_for(rank, on_gpu, on_cpu);
    start_round(rank, shape, 1);
    finish_round(rank, shape, 1);
}

/* The adapter sees 16 bits of an index, so an idle queue may jump by multiples of 2^16. */
KERNEL(jump_below)
{
    wbi_route_entry *queue = wbi_route_of(wb_link_to(k.ctx, 1, 0));
    const uint64_t cursor = wb_rank_load(&queue->cursor);
    const uint32_t next = (uint32_t)(k.values[0] - 65536) | (wbi_cursor_next(cursor) & 0xffff);
    CHECK((uint32_t)cursor == 0);
    wb_store64(&queue->cursor, (uint64_t)next << 32);
    wb_store64(&queue->known, next);
}

KERNEL(check_crossed)
{
    const wbi_route_entry *queue = wbi_route_of(wb_link_to(k.ctx, 1, 0));
    CHECK(wbi_cursor_next(wb_rank_load(&queue->cursor)) - (uint32_t)k.values[0] < 65536);
}

static void indices_cross_16_24_and_32_bits(world_rank *rank)
{
    const load on_gpu = {4, 64, 258, 499}, on_cpu = {3, 1, 22000, 499};
    const load shape = load_for(rank, on_gpu, on_cpu);
    for (uint64_t round = 1; round <= 3; round++) {
        const uint64_t boundary = (uint64_t)1 << (8 + 8 * round);
        if (rank->rank == 0 && rank->setup->engine)
            RUN(rank, jump_below, 1, 1, boundary);
        start_round(rank, shape, round);
        finish_round(rank, shape, round);
        if (rank->rank == 0 && rank->setup->engine)
            RUN(rank, check_crossed, 1, 1, boundary);
    }
}

static void pile_up_behind_a_paused_engine(world_rank *rank, load shape, uint32_t pending)
{
    if (rank->rank == 0) {
        world_pause_engine(rank, true);
        start_round(rank, shape, 1);
        expect_eventually(world_pending_slots(rank, 1, 0) >= pending);
        world_pause_engine(rank, false);
    }
    finish_round(rank, shape, 1);
}

static void a_full_queue_waits_instead_of_overwriting(world_rank *rank)
{
    const load on_gpu = {2, 64, 8, 5}, on_cpu = {24, 1, 20, 5};
    pile_up_behind_a_paused_engine(rank, load_for(rank, on_gpu, on_cpu), 12);
}

static void more_than_65536_slots_can_be_reserved_at_once(world_rank *rank)
{
    const load shape = {80, 1024, 1, 499};
    pile_up_behind_a_paused_engine(rank, shape, 65536 + 8192);
}

/* Reserves one slot and writes a put of word `nth` there. */
WB_DEVICE_FN wbi_post begin_put(kernel_args k, wb_link link, size_t nth)
{
    const uint64_t word = pattern(k.values[0], nth);
    wbi_post post;
    CHECK(!wbi_queue_ensure_room(link, wbi_queue_reserve(link, 1, false, &post), &post));
    wbi_wqe_inline_write(wbi_post_slot(&post, 0, 0),
                         wbi_remote_address(link, wb_at(k.buffer, INBOX + nth * 8)), word, 8);
    return post;
}

/* values: the round. One thread plays all posters of a burst that comes while the first rings. */
KERNEL(post_a_burst_past_a_boundary)
{
    const wb_link link = wb_link_to(k.ctx, 1, 0);
    wbi_post first = begin_put(k, link, 0), holder = first;
    const uint32_t boundary = (first.index | (WBI_SEGMENT_SLOTS - 1)) + 1;
    for (uint32_t nth = 1; nth < WBI_SEGMENT_SLOTS; nth++) {
        const wbi_post post = begin_put(k, link, nth);
        wbi_fence_wqes_before_offer(true);
        wbi_queue_flip_ready_bits(&post);
        if (post.index == boundary)
            holder = post;
    }
    CHECK(first.idle && holder.index == boundary && first.index + 1 != boundary);
    CHECK(!wbi_queue_publish(link, &first, false));
    const uint32_t end = first.index + WBI_SEGMENT_SLOTS;
    CHECK(wb_rank_load(&first.route->cursor) == (uint64_t)end << 32);
    wbi_queue_flip_ready_bits(&holder); /* back, for its own call to flip */
    CHECK(!wbi_queue_publish(link, &holder, false));
    CHECK(wb_rank_load(&first.route->cursor) == (uint64_t)end << 32);
    CHECK(wb_load32(first.doorbell.dbrec) == wbi_dbrec_value(end));
}

/* Every second boundary is the ring's end, past which ready bits flip the other way. */
static void one_leader_rings_a_burst_across_a_boundary(world_rank *rank)
{
    if (rank->rank == 0)
        RUN(rank, close_round, 1, 1, 0); /* leaves the segment's first slot behind */
    for (uint64_t round = 1; round <= 4; round++) {
        if (rank->rank == 0) {
            RUN(rank, post_a_burst_past_a_boundary, 1, 1, round);
            RUN(rank, close_round, 1, 1, round);
        } else {
            RUN(rank, check_round, 1, 512, WBI_SEGMENT_SLOTS, 0, round);
        }
        world_meet(rank);
    }
}

/* Every launch begins on an idle queue. */
static void bursts_begin_anywhere_in_a_segment(world_rank *rank)
{
    const load on_gpu = {37, 3, 1, 4}, on_cpu = {12, 1, 9, 4};
    const load shape = load_for(rank, on_gpu, on_cpu);
    for (uint64_t round = 1; round <= 12; round++) {
        start_round(rank, shape, round);
        finish_round(rank, shape, round);
    }
}

static void bursts_wrap_a_ring_of_one_segment(world_rank *rank)
{
    bursts_begin_anywhere_in_a_segment(rank);
}

const scenario queue_scenarios[] = {
    SCENARIO(many_posters_share_a_queue_of_depth_8, 2, 2 * INBOX, 8, 0),
    SCENARIO(indices_cross_16_24_and_32_bits, 2, 2 * INBOX, 512, 0),
    SCENARIO(one_leader_rings_a_burst_across_a_boundary, 2, 2 * INBOX, 256, NEEDS_QUEUES),
    SCENARIO(bursts_begin_anywhere_in_a_segment, 2, 2 * INBOX, 256, NEEDS_QUEUES),
    SCENARIO(bursts_wrap_a_ring_of_one_segment, 2, 2 * INBOX, 128, NEEDS_QUEUES),
    SCENARIO(a_full_queue_waits_instead_of_overwriting, 2, 2 * INBOX, 8,
             NEEDS_QUEUES | NEEDS_PAUSE),
    SCENARIO(more_than_65536_slots_can_be_reserved_at_once, 2, 2 * INBOX, 256,
             NEEDS_QUEUES | NEEDS_PAUSE | NEEDS_GPU),
    END_OF_SCENARIOS};
