/* Lanes of a warp that post to one queue together. */
#include "conformance/scenario.h"

#define ROUNDS 12

/* In these rounds all lanes put and signal on one queue, which takes 64 slots. In the others
 * they use two queues, and a third of them post nothing but the signal. */
WB_DEVICE_FN bool whole_warp_posts(kernel_args k, size_t round)
{
    return round % 4 == 3 && wbi_route_of(wb_link_to(k.ctx, 1 - k.rank, 0))->sq.depth >= 64;
}

WB_DEVICE_FN bool lane_puts(kernel_args k, size_t round, size_t lane)
{
    return whole_warp_posts(k, round) || lane % 3;
}

/* Only the last WQE of a reservation asks for a completion, so the ring shows how many there were.
 */
WB_DEVICE_FN uint32_t reservations_between(const wbi_route_entry *route, uint32_t first,
                                           uint32_t end)
{
    uint32_t count = 0;
    for (uint32_t i = first; i != end; i++)
        count +=
            (route->sq.wqes[i % route->sq.depth * WBI_WQE_BYTES + 11] & WBI_WQE_SIGNALLED) != 0;
    return count;
}

/* values: the round. Each is a launch, since lanes that a spin has parted may stay apart. */
KERNEL(post_from_every_lane)
{
    const size_t round = k.values[0], channels = whole_warp_posts(k, round) ? 1 : 2;
    const wb_link link = wb_link_to(k.ctx, 1, (int)(k.lane % channels));
    const wbi_route_entry *route = wbi_route_of(link);
    const uint32_t first = wbi_cursor_next(wb_rank_load(&route->cursor));
    const wb_ref place = wb_at(k.buffer, DATA + (round * 32 + k.lane) * 16);
    fill_words(k, DATA, 2 * 32 * ROUNDS, 1);
    wb_scope_sync(WB_WARP);
    CHECK_OK(wb_put_signal(link, place, place, lane_puts(k, round, k.lane) ? 16 : 0,
                           signal_ref(k, 0), WB_ADD, 1, WB_THREAD));
    wb_scope_sync(WB_WARP);
    const uint32_t end = wbi_cursor_next(wb_rank_load(&route->cursor));
    for (uint32_t i = first; i != end; i++) {
        const uint32_t slot = i % route->sq.depth;
        /* Coalesced lanes that post alone ring for themselves, so nothing else reads their ready
         * bits. */
        CHECK((wb_rank_load(route->ready + slot / 64) >> slot % 64 & 1) == !(i & route->sq.depth));
    }
    CHECK(reservations_between(route, first, end) == 1);
    wb_scope_sync(WB_WARP);
    if (k.lane < channels) /* a lone flush leaves the whole ring known to be free */
        CHECK_OK(wb_flush(link, WB_THREAD));
}

KERNEL(check_every_lanes_post)
{
    uint64_t seen = 0;
    CHECK_OK(wb_wait(wb_link_to(k.ctx, 0, 0), signal_ref(k, 0), 32 * ROUNDS, &seen, WB_BLOCK));
    CHECK(seen == 32 * ROUNDS);
    for (size_t i = k.lane; i < 2 * 32 * ROUNDS; i += k.lanes)
        CHECK(words_at(k, DATA)[i] == (lane_puts(k, i / 64, i / 2 % 32) ? pattern(1, i) : 0));
}

static void lanes_that_post_to_one_queue_make_one_reservation(world_rank *rank)
{
    for (uint64_t round = 0; round < ROUNDS && rank->rank == 0; round++)
        RUN(rank, post_from_every_lane, 1, 32, round);
    if (rank->rank == 1)
        RUN(rank, check_every_lanes_post, 1, 256, 0);
}

static void coalesced_lanes_wrap_a_ring_shorter_than_a_ready_word(world_rank *rank)
{
    lanes_that_post_to_one_queue_make_one_reservation(rank);
}

static void coalesced_lanes_straddle_ready_words_and_segments(world_rank *rank)
{
    lanes_that_post_to_one_queue_make_one_reservation(rank);
}

/* Nobody has seen the first put complete, so the lanes are one slot short of known room. */
KERNEL(post_without_room)
{
    const wb_link link = wb_link_to(k.ctx, 1, 0);
    const wb_ref place = wb_at(k.buffer, DATA + k.lane * 16);
    fill_words(k, DATA, 2 * 32, 1);
    if (k.lane == 0)
        CHECK_OK(wb_put64(link, wb_at(k.buffer, DATA - 8), 1));
    wb_scope_sync(WB_WARP);
    CHECK_OK(wb_put_signal(link, place, place, 16, signal_ref(k, 0), WB_ADD, 1, WB_THREAD));
    wb_scope_sync(WB_WARP);
    const wbi_route_entry *route = wbi_route_of(link);
    const uint32_t end = wbi_cursor_next(wb_rank_load(&route->cursor));
    CHECK(reservations_between(route, end - 64, end) == 32);
    CHECK_OK(wb_flush(link, WB_WARP));
}

KERNEL(check_posts_without_room)
{
    uint64_t seen = 0;
    CHECK_OK(wb_wait(wb_link_to(k.ctx, 0, 0), signal_ref(k, 0), 32, &seen, WB_BLOCK));
    CHECK(seen == 32);
    CHECK(words_match(k, DATA, 2 * 32, 1));
}

/* Lanes that waited for room as a group sometimes wrote to the wrong slots: see
 * wbi_queue_ensure_room. */
static void coalesced_lanes_without_room_break_up(world_rank *rank)
{
    if (rank->rank == 0)
        RUN(rank, post_without_room, 1, 32, 0);
    else
        RUN(rank, check_posts_without_room, 1, 64, 0);
}

const scenario coalesced_scenarios[] = {
    SCENARIO(lanes_that_post_to_one_queue_make_one_reservation, 2, 128 * KIB, 64,
             NEEDS_QUEUES | NEEDS_GPU),
    SCENARIO(coalesced_lanes_wrap_a_ring_shorter_than_a_ready_word, 2, 128 * KIB, 32,
             NEEDS_QUEUES | NEEDS_GPU),
    SCENARIO(coalesced_lanes_straddle_ready_words_and_segments, 2, 128 * KIB, 256,
             NEEDS_QUEUES | NEEDS_GPU),
    SCENARIO(coalesced_lanes_without_room_break_up, 2, 128 * KIB, 64, NEEDS_QUEUES | NEEDS_GPU),
    END_OF_SCENARIOS};
