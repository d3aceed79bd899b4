/* What a put moves, and where to. */
#include "conformance/scenario.h"

#define SOURCE_BYTES (66 * KIB)
#define GUARD 32
#define SHAPES (21 * 5 * 5)

typedef struct shape {
    size_t bytes, from, to;
} shape;

/* Shapes in order: `area` is where the next one may land, with guard bytes around it. */
WB_DEVICE_FN shape next_shape(int nth, size_t *area)
{
    const uint32_t sizes[] = {0,  1,  2,  3,   4,   7,   8,    15,   16,   17,   31,
                              33, 63, 64, 100, 128, 511, 4096, 4097, 7168, 65537};
    const uint32_t source_skews[] = {0, 3, 4, 8, 17}, target_skews[] = {0, 1, 4, 8, 15};
    const shape result = {sizes[nth / 25], DATA + source_skews[nth / 5 % 5],
                          *area + GUARD + target_skews[nth % 5]};
    *area += (result.bytes + 3 * GUARD) / GUARD * GUARD + GUARD;
    return result;
}

KERNEL(send_shapes)
{
    const wb_scope scope = (wb_scope)k.values[0];
    const wb_link link = wb_link_to(k.ctx, (k.rank + (int)k.values[1]) % k.nranks, 0);
    for (size_t i = k.lane; i < SOURCE_BYTES; i += k.lanes)
        bytes_at(k, DATA)[i] = (uint8_t)pattern(k.values[2] + (uint64_t)k.rank, DATA + i);
    wb_scope_sync(WB_BLOCK);
    size_t area = DATA + SOURCE_BYTES;
    for (int nth = 0; nth < SHAPES && in_first_group(k, scope); nth++) {
        const shape s = next_shape(nth, &area);
        const wb_ref dst = wb_at(k.buffer, s.to), src = wb_ref_of(k.buffer, bytes_at(k, s.from));
        if (nth % 3 == 2 && nth != SHAPES - 1)
            CHECK_OK(wb_put(link, dst, src, s.bytes, scope));
        else
            CHECK_OK(wb_put_signal(link, dst, src, s.bytes, signal_ref(k, k.values[3]), WB_SET,
                                   (uint64_t)nth + 1, scope));
    }
    CHECK_OK(wb_flush(link, WB_BLOCK));
}

KERNEL(check_shapes)
{
    const int sender = (k.rank + k.nranks - (int)k.values[1]) % k.nranks;
    CHECK_OK(
        wb_wait(wb_link_to(k.ctx, sender, 0), signal_ref(k, k.values[3]), SHAPES, NULL, WB_BLOCK));
    size_t area = DATA + SOURCE_BYTES;
    for (int nth = 0; nth < SHAPES; nth++) {
        const shape s = next_shape(nth, &area);
        const uint8_t *got = bytes_at(k, s.to - GUARD);
        for (size_t i = k.lane; i < s.bytes + 2 * GUARD; i += k.lanes) {
            const bool inside = i >= GUARD && i < GUARD + s.bytes;
            CHECK(got[i] ==
                  (inside ? (uint8_t)pattern(k.values[2] + (uint64_t)sender, s.from + i - GUARD)
                          : 0));
        }
    }
}

static void exchange_shapes(world_rank *rank, uint64_t distance)
{
    for (uint64_t scope = WB_THREAD; scope <= WB_BLOCK; scope++) {
        RUN(rank, send_shapes, 1, 100, scope, distance, 10 * scope, scope);
        RUN(rank, check_shapes, 1, 512, scope, distance, 10 * scope, scope);
        world_meet(rank);
    }
}

static void puts_take_any_size_and_alignment_in_every_scope(world_rank *rank)
{
    exchange_shapes(rank, 1);
}

static void a_rank_can_put_to_itself(world_rank *rank)
{
    exchange_shapes(rank, 0);
}

KERNEL(send_nothing)
{
    const wb_link link = wb_link_to(k.ctx, next_rank(k), 0);
    const wb_ref end = wb_at(k.buffer, k.values[0]), data = wb_at(k.buffer, DATA);
    words_at(k, DATA + 8)[0] = 1;
    CHECK_OK(wb_put(link, end, end, 0, WB_BLOCK));
    CHECK_OK(wb_put(link, data, wb_at(k.buffer, DATA + 8), 0, WB_WARP));
    CHECK_OK(wb_put_signal(link, data, wb_at(k.buffer, DATA + 8), 0, signal_ref(k, 0), WB_ADD, 5,
                           WB_BLOCK));
    uint64_t seen = 0;
    CHECK_OK(wb_wait(wb_link_to(k.ctx, previous_rank(k), 0), signal_ref(k, 0), 1, &seen, WB_BLOCK));
    CHECK(seen == 5 && words_at(k, DATA)[0] == 0);
    CHECK_OK(wb_flush(link, WB_BLOCK));
}

static void zero_bytes_move_nothing_but_still_signal(world_rank *rank)
{
    RUN(rank, send_nothing, 1, 64, rank->setup->buffer_bytes);
}

#define FAR (4 * GIB + 64 * KIB)

KERNEL(put_far)
{
    const wb_link link = wb_link_to(k.ctx, next_rank(k), 0);
    const wb_ref signal = wb_at(k.buffer, FAR + 32 * KIB);
    fill_words(k, FAR, 512, (uint64_t)k.rank);
    if (k.lane == 0)
        CHECK_OK(wb_put64(link, wb_at(k.buffer, FAR + 16 * KIB), 77));
    CHECK_OK(
        wb_put(link, wb_at(k.buffer, 4 * GIB - 2 * KIB), wb_at(k.buffer, FAR), 4 * KIB, WB_BLOCK));
    CHECK_OK(wb_put_signal(link, wb_at(k.buffer, FAR + 8 * KIB), wb_at(k.buffer, FAR), 4 * KIB,
                           signal, WB_ADD, 1, WB_BLOCK));
    CHECK_OK(wb_wait(wb_link_to(k.ctx, previous_rank(k), 0), signal, 1, NULL, WB_BLOCK));
    CHECK(words_match(k, 4 * GIB - 2 * KIB, 512, (uint64_t)previous_rank(k)));
    CHECK(words_match(k, FAR + 8 * KIB, 512, (uint64_t)previous_rank(k)));
    CHECK(words_at(k, FAR + 16 * KIB)[0] == 77);
    for (size_t i = k.lane; i < 128 * KIB / 8; i += k.lanes) /* where 32-bit offsets would land */
        CHECK(words_at(k, 0)[i] == 0);
    CHECK_OK(wb_flush(link, WB_BLOCK));
}

static void offsets_reach_past_4_gib(world_rank *rank)
{
    RUN(rank, put_far, 1, 128, 0);
}

#define HUGE_BYTES (GIB + 4 * KIB + 8)

/* Marks lie at both ends and on both sides of the split. */
KERNEL(put_huge)
{
    const size_t marks[] = {0, 300 * MIB, GIB - 8, GIB, HUGE_BYTES - 8};
    const wb_link link = wb_link_to(k.ctx, next_rank(k), 0);
    if (k.rank == 0) {
        for (int i = 0; i < 5; i++)
            words_at(k, DATA + marks[i])[0] = pattern(3, marks[i]);
        words_at(k, DATA + HUGE_BYTES)[0] = 1;
        CHECK_OK(wb_put_signal(link, wb_at(k.buffer, DATA), wb_at(k.buffer, DATA), HUGE_BYTES,
                               signal_ref(k, 0), WB_SET, 1, WB_BLOCK));
        CHECK_OK(wb_flush(link, WB_BLOCK));
    } else {
        CHECK_OK(wb_wait(link, signal_ref(k, 0), 1, NULL, WB_BLOCK));
        for (int i = 4; i >= 0; i--)
            CHECK(words_at(k, DATA + marks[i])[0] == pattern(3, marks[i]));
        CHECK(words_at(k, DATA + HUGE_BYTES)[0] == 0);
    }
}

static void a_put_longer_than_one_wqe_arrives_before_its_signal(world_rank *rank)
{
    RUN(rank, put_huge, 1, 1024, 0);
}

/* Every thread has a peer and a channel of its own, and a 32-byte place at that peer. */
KERNEL(scatter)
{
    const uint32_t threads = k.blocks * k.lanes, me = kernel_thread(k);
    const wb_link link = wb_link_to(k.ctx, (int)(me % (uint32_t)k.nranks), (int)me);
    const size_t source = DATA + me * 16, place = 64 * KIB + ((size_t)k.rank * threads + me) * 32;
    words_at(k, source)[0] = pattern((uint64_t)k.rank, me);
    words_at(k, source)[1] = ~pattern((uint64_t)k.rank, me);
    CHECK_OK(wb_put(link, wb_at(k.buffer, place), wb_at(k.buffer, source), 16, WB_THREAD));
    CHECK_OK(wb_put64(link, wb_at(k.buffer, place + 16), pattern(9, me)));
    CHECK_OK(wb_put32(link, wb_at(k.buffer, place + 24 + me % 2 * 4), me + 1));
    CHECK_OK(wb_signal(link, signal_ref(k, 0), WB_ADD, 1));
    CHECK_OK(wb_flush(link, WB_THREAD));
}

KERNEL(gather)
{
    const uint32_t threads = (uint32_t)k.values[0];
    CHECK_OK(wb_wait(wb_link_to(k.ctx, WB_ANY_PEER, 0), signal_ref(k, 0), threads, NULL, WB_WARP));
    for (uint32_t i = k.lane; i < threads * (uint32_t)k.nranks; i += k.lanes) {
        const uint32_t sender = i / threads, thread = i % threads;
        const uint64_t *place = words_at(k, 64 * KIB + (size_t)i * 32);
        if ((int)(thread % (uint32_t)k.nranks) != k.rank) {
            CHECK((place[0] | place[1] | place[2] | place[3]) == 0);
            continue;
        }
        CHECK(place[0] == pattern(sender, thread) && place[1] == ~place[0]);
        CHECK(place[2] == pattern(9, thread) && place[3] == (uint64_t)(thread + 1)
                                                                << thread % 2 * 32);
    }
}

static void each_thread_names_its_own_peer_and_channel(world_rank *rank)
{
    const uint32_t blocks = 2 * (uint32_t)rank->nranks, lanes = rank->setup->gpu ? 40 : 1;
    RUN(rank, scatter, blocks, lanes, 0);
    RUN(rank, gather, 1, 72, blocks * lanes);
}

KERNEL(inspect_links)
{
    CHECK(wb_rank(k.ctx) == k.rank && wb_nranks(k.ctx) == k.nranks);
    const int channels = wb_channels(k.ctx);
    const wb_ref data = wb_at(k.buffer, DATA);
    CHECK((uint64_t)wb_local(data) == k.values[1] + DATA);
    CHECK(wb_peer_ptr(wb_link_to(k.ctx, k.rank, 0), data) == wb_local(data));
    CHECK(!wb_peer_ptr(wb_link_to(k.ctx, WB_ANY_PEER, 0), data));
    for (int peer = 0; peer < k.nranks; peer++) {
        const wb_link link = wb_link_to(k.ctx, peer, 1);
        CHECK(wb_link_to(k.ctx, peer, 1 + 3 * channels).route == link.route);
        CHECK(wb_link_to(k.ctx, peer, 0).route != link.route);
        CHECK((wb_peer_ptr(link, data) != NULL) == (k.values[0] >> peer & 1));
    }
}

static void kernels_and_host_see_the_same_routes(world_rank *rank)
{
    const world *setup = rank->setup;
    uint64_t mapped = 0;
    for (int peer = 0; peer < rank->nranks; peer++) {
        const bool near = peer == rank->rank || !setup->engine ||
                          (setup->hosts && setup->hosts[peer] == setup->hosts[rank->rank]);
        expect(wb_comm_route(rank->comm, peer) == (near ? WB_ROUTE_MAPPED : WB_ROUTE_QUEUED));
        mapped |= (uint64_t)near << peer;
    }
    expect(strcmp(wb_comm_engine(rank->comm), setup->engine ? setup->engine : "none") == 0);
    RUN(rank, inspect_links, 1, 1, mapped, (uint64_t)wb_buffer_ptr(rank->comm, rank->buffer));
}

const scenario transfer_scenarios[] = {
    SCENARIO(kernels_and_host_see_the_same_routes, 3, 2 * DATA, 0, SENDS_NOTHING),
    SCENARIO(puts_take_any_size_and_alignment_in_every_scope, 2, 3 * MIB, 0, 0),
    SCENARIO(a_rank_can_put_to_itself, 2, 3 * MIB, 0, SENDS_NOTHING),
    SCENARIO(zero_bytes_move_nothing_but_still_signal, 2, DATA + 21, 0, 0),
    SCENARIO(offsets_reach_past_4_gib, 2, 4 * GIB + MIB, 0, 0),
    SCENARIO(a_put_longer_than_one_wqe_arrives_before_its_signal, 2, GIB + MIB, 8, NEEDS_GIGABYTES),
    SCENARIO(each_thread_names_its_own_peer_and_channel, 3, MIB, 0, 0),
    END_OF_SCENARIOS};
