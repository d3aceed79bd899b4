/* Lists of puts. */
#include "conformance/scenario.h"

#define LONGEST 150 /* entries; over two posts of the deepest ring */
#define STRIDE ((size_t)96)
#define AREA (LONGEST * STRIDE)
#define LISTS (64 * KIB)
#define LANDING (256 * KIB)
#define LENGTHS 8
#define BLOCKS 3 /* one for each scope */

WB_DEVICE_FN uint32_t length_of(uint32_t nth)
{
    const uint32_t lengths[LENGTHS] = {0, 1, 2, 7, 32, 79, 80, LONGEST};
    return lengths[nth];
}

/* Every fifth is empty, so 80 entries fill a post of 64, and the signal then needs another. */
WB_DEVICE_FN wb_put_entry entry_of(size_t i)
{
    const size_t sizes[] = {0, 8, 64, 37, 80};
    const wb_put_entry entry = {i * STRIDE + i % 3 * 4, (LONGEST - 1 - i) * STRIDE + i % 2 * 3,
                                sizes[i % 5]};
    return entry;
}

KERNEL(write_source_and_list)
{
    fill_words(k, DATA, AREA / 8, (uint64_t)k.rank);
    for (size_t i = k.lane; i < LONGEST; i += k.lanes)
        ((wb_put_entry *)bytes_at(k, LISTS))[i] = entry_of(i);
}

WB_DEVICE_FN bool area_matches(kernel_args k, size_t area, uint32_t length)
{
    bool match = true;
    for (size_t at = k.lane; at < AREA; at += k.lanes) {
        const wb_put_entry entry = entry_of(at / STRIDE);
        const size_t from = entry.src_offset + at - entry.dst_offset;
        const bool sent = at / STRIDE < length && at - entry.dst_offset < entry.bytes;
        match &=
            bytes_at(k, area)[at] ==
            (sent ? (uint8_t)(pattern((uint64_t)previous_rank(k), from / 8) >> from % 8 * 8) : 0);
    }
    return match;
}

/* The blocks share one queue, and no flush helps a list or its signal to be rung. */
KERNEL(exchange_lists)
{
    const wb_scope scope = (wb_scope)k.block;
    const wb_link link = wb_link_to(k.ctx, next_rank(k), 1);
    const wb_put_entry *entries = (const wb_put_entry *)bytes_at(k, LISTS);
    for (uint32_t nth = 0; nth < 2 * LENGTHS; nth++) {
        const size_t area = LANDING + (k.block * 2 * LENGTHS + nth) * AREA;
        const wb_ref dst = wb_at(k.buffer, area), src = wb_at(k.buffer, DATA);
        const wb_ref signal = signal_ref(k, k.block);
        const uint32_t length = length_of(nth / 2);
        const wb_signal_op op = k.block % 2 ? WB_SET : WB_ADD;
        const uint64_t value = op == WB_SET ? nth + 1 : 1;
        if (in_first_group(k, scope) && nth % 2) {
            CHECK_OK(wb_put_many_signal(link, dst, src, entries, length, signal, op, value, scope));
        } else if (in_first_group(k, scope)) {
            CHECK_OK(wb_put_many(link, dst, src, entries, length, scope));
            if (k.lane == 0)
                CHECK_OK(wb_signal(link, signal, op, value));
        }
        CHECK_OK(wb_wait(wb_link_to(k.ctx, previous_rank(k), 1), signal, nth + 1, NULL, WB_BLOCK));
        CHECK(area_matches(k, area, length));
    }
    CHECK_OK(wb_flush(link, WB_BLOCK));
}

static void a_signal_covers_a_list(world_rank *rank)
{
    RUN(rank, write_source_and_list, 1, 64, 0);
    RUN(rank, exchange_lists, BLOCKS, 64, 0);
    world_meet(rank);
}

#define FAR ((size_t)1 << 63)

KERNEL(send_bad_lists)
{
    const wb_link link = wb_link_to(k.ctx, 1, 0);
    const wb_ref base = wb_at(k.buffer, DATA), signal = signal_ref(k, 0);
    const size_t room = MIB - DATA;
    const wb_put_entry bad[] = {{room - 7, 0, 8},      {0, room - 7, 8}, {room + 1, 0, 0},
                                {0 - (size_t)8, 0, 8}, {FAR, FAR, FAR},  {0, 0, (size_t)1 << 32}};
    wb_put_entry list[70];
    for (size_t i = 0; i < 70; i++) {
        const wb_put_entry good = {i * 8, i * 8, 8};
        list[i] = good;
    }
    *words_at(k, DATA) = 1;
    for (size_t i = 0; i < sizeof bad / sizeof *bad; i++) {
        list[69] = bad[i];
        CHECK(wb_put_many(link, base, base, list, 70, WB_BLOCK) == WB_ERR_ARG);
        CHECK(wb_put_many_signal(link, base, base, list, 70, signal, WB_ADD, 1, WB_THREAD) ==
              WB_ERR_ARG);
    }
    CHECK(wb_put_many(link, base, base, list, (uint32_t)-1, WB_BLOCK) == WB_ERR_ARG);
    CHECK(wb_put_many(link, wb_at(NULL, 0), base, list, 1, WB_WARP) == WB_ERR_ARG);
    CHECK(wb_put_many(link, base, wb_at(k.buffer, MIB + 1), list, 1, WB_WARP) == WB_ERR_ARG);
    CHECK(wb_put_many(wb_link_to(k.ctx, 2, 0), base, base, list, 1, WB_BLOCK) == WB_ERR_ARG);
    CHECK(wb_put_many_signal(link, base, base, list, 1, wb_at(k.buffer, 8), WB_ADD, 1, WB_BLOCK) ==
          WB_ERR_ARG);
    CHECK_OK(wb_flush(link, WB_BLOCK));
}

KERNEL(expect_nothing)
{
    for (size_t i = 0; i <= DATA / 8; i++)
        CHECK(words_at(k, 0)[i] == 0);
}

static void a_list_with_a_bad_entry_sends_nothing(world_rank *rank)
{
    if (rank->rank == 0) {
        RUN(rank, send_bad_lists, 1, 32, 0);
        expect_error(wb_comm_status(rank->comm), WB_ERR_ARG, "entry 69, of 8 bytes, reaches past");
    }
    world_meet(rank);
    if (rank->rank == 1)
        RUN(rank, expect_nothing, 1, 1, 0);
}

const scenario list_scenarios[] = {
    SCENARIO(a_signal_covers_a_list, 2, MIB, 0, 0),
    {"a_signal_covers_a_list_that_is_longer_than_the_ring", a_signal_covers_a_list, 2, MIB, 8,
     NEEDS_QUEUES},
    {"a_signal_covers_a_list_that_fills_a_ring_of_64", a_signal_covers_a_list, 2, MIB, 64,
     NEEDS_QUEUES},
    SCENARIO(a_list_with_a_bad_entry_sends_nothing, 2, MIB, 0, SENDS_NOTHING),
    END_OF_SCENARIOS};
