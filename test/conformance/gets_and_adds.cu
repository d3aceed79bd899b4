/* Gets, adds to plain words, and signals that mapped and queued senders share. */
#include "conformance/scenario.h"

#define SOURCE_BYTES (8 * KIB)
#define LANDING (64 * KIB)

KERNEL(publish_source)
{
    for (size_t i = k.lane; i < k.values[0]; i += k.lanes)
        bytes_at(k, DATA)[i] = (uint8_t)pattern((uint64_t)k.rank, i);
}

KERNEL(get_shapes)
{
    const uint32_t sizes[] = {0, 1, 4, 8, 15, 16, 100, 4097, 7168};
    const wb_link link = wb_link_to(k.ctx, next_rank(k), 1);
    for (uint32_t nth = 0; nth < 9 * 4 * 3; nth++) {
        const wb_scope scope = (wb_scope)(nth % 3);
        const size_t bytes = sizes[nth / 12], from = nth / 3 % 4 * 5 / 4 * (nth % 2 + 3);
        const size_t area = LANDING + nth * SOURCE_BYTES, to = 16 + nth / 3 % 4 * 4 / 3;
        if (in_first_group(k, scope)) {
            CHECK_OK(wb_get(link, wb_at(k.buffer, area + to), wb_at(k.buffer, DATA + from), bytes,
                            scope));
            CHECK_OK(nth % 2 ? wb_flush(link, scope) : wb_flush_all(k.ctx, scope));
        }
        wb_scope_sync(WB_BLOCK);
        for (size_t i = k.lane; i < to + bytes + 32; i += k.lanes)
            CHECK(bytes_at(k, area)[i] ==
                  (i >= to && i < to + bytes
                       ? (uint8_t)pattern((uint64_t)next_rank(k), from + i - to)
                       : 0));
    }
    CHECK(wb_get(link, wb_at(k.buffer, DATA), wb_at(k.buffer, MIB - 7), 8, WB_BLOCK) == WB_ERR_ARG);
}

static void gets_of_any_size_and_alignment_have_landed_after_a_flush(world_rank *rank)
{
    RUN(rank, publish_source, 1, 128, SOURCE_BYTES);
    world_meet(rank);
    RUN(rank, get_shapes, 1, 100, 0);
    expect_error(wb_comm_status(rank->comm), WB_ERR_ARG, "wb_get with rank");
}

/* Longer than an eager message of the fabric engine, one RMA of it, and a turn of the proxy. */
#define LONG_SOURCE_BYTES (MIB + 80 * KIB)
#define LONG_LANDING(nth) ((2 + 2 * (size_t)(nth)) * MIB)
#define LONG_GETS 3

KERNEL(get_long_shapes)
{
    const uint32_t sizes[LONG_GETS] = {8 * KIB + 8, 200 * KIB + 5, MIB + 70 * KIB + 3};
    const wb_link link = wb_link_to(k.ctx, next_rank(k), 1);
    for (size_t nth = 0; nth < LONG_GETS; nth++) /* all under way at once */
        CHECK_OK(wb_get(link, wb_at(k.buffer, LONG_LANDING(nth) + 16 + nth * 5),
                        wb_at(k.buffer, DATA + nth * 3), sizes[nth], WB_BLOCK));
    CHECK_OK(wb_flush(link, WB_BLOCK));
    for (size_t nth = 0; nth < LONG_GETS; nth++) {
        const size_t to = 16 + nth * 5, end = to + sizes[nth];
        bool right = true;
        for (size_t i = k.lane; i < end + 32; i += k.lanes)
            right &=
                bytes_at(k, LONG_LANDING(nth))[i] ==
                (i >= to && i < end ? (uint8_t)pattern((uint64_t)next_rank(k), nth * 3 + i - to)
                                    : 0);
        CHECK(right);
    }
}

static void gets_that_are_split_have_landed_after_a_flush(world_rank *rank)
{
    RUN(rank, publish_source, 1, 256, LONG_SOURCE_BYTES);
    world_meet(rank);
    RUN(rank, get_long_shapes, 1, 256, 0);
}

#define ADDS 12
#define WIDE_STEP 0x90000001u /* carries out of 32 bits */

/* To rank 0, from the others. Each 32-bit word has its aligned 8 bytes to itself. */
KERNEL(add_to_words)
{
    const wb_link link = wb_link_to(k.ctx, 0, (int)kernel_thread(k));
    for (int i = 0; i < ADDS; i++) {
        CHECK_OK(wb_add64(link, wb_at(k.buffer, DATA), WIDE_STEP));
        CHECK_OK(wb_add32(link, wb_at(k.buffer, DATA + 16), (uint32_t)-3));
        CHECK_OK(wb_add32(link, wb_at(k.buffer, DATA + 36), WIDE_STEP));
    }
    CHECK_OK(wb_flush(link, WB_THREAD));
}

KERNEL(check_words)
{
    const uint64_t adds = k.values[0] * ADDS, *words = words_at(k, DATA);
    CHECK(words[0] == adds * WIDE_STEP);
    CHECK((uint32_t)words[2] == (uint32_t)(adds * (uint32_t)-3));
    CHECK(words[4] >> 32 == (uint32_t)(adds * WIDE_STEP));
    CHECK(words[1] == 0 && words[3] == 0 && words[5] == 0);
    const wb_link link = wb_link_to(k.ctx, 1, 0);
    CHECK(wb_add32(link, wb_at(k.buffer, DATA + 2), 1) == WB_ERR_ARG);
    CHECK(wb_add64(link, wb_at(k.buffer, DATA + 4), 1) == WB_ERR_ARG);
    CHECK(wb_add32(link, wb_at(k.buffer, 2 * DATA), 1) == WB_ERR_ARG); /* has only 4 of its 8 */
}

static void adds_to_plain_words_from_one_route_are_atomic(world_rank *rank)
{
    const uint32_t lanes = rank->setup->gpu ? 4 : 1;
    if (rank->rank != 0)
        RUN(rank, add_to_words, 3, lanes, 0);
    world_meet(rank);
    if (rank->rank == 0)
        RUN(rank, check_words, 1, 1, 2 * 3 * lanes);
}

#define ROUNDS 6
#define PART_WORDS ((size_t)64)
#define PART(round, rank) (64 * KIB + ((round)*WORLD_MAX_RANKS + (size_t)(rank)) * PART_WORDS * 8)

/* Every rank, the owner too, adds to every rank's one signal. */
KERNEL(all_add_to_one_signal)
{
    for (uint64_t round = 0; round < ROUNDS; round++) {
        const size_t source = DATA + round * PART_WORDS * 8;
        const wb_ref signal = signal_ref(k, round % 2);
        fill_words(k, source, PART_WORDS, round * WORLD_MAX_RANKS + (uint64_t)k.rank);
        for (int peer = (int)k.lane; peer < k.nranks; peer += (int)k.lanes)
            CHECK_OK(wb_put_signal(wb_link_to(k.ctx, peer, k.rank),
                                   wb_at(k.buffer, PART(round, k.rank)), wb_at(k.buffer, source),
                                   PART_WORDS * 8, signal, WB_ADD, 1, WB_THREAD));
        uint64_t seen = 0;
        const uint64_t wanted = (round / 2 + 1) * (uint64_t)k.nranks;
        CHECK(wb_wait(wb_link_to(k.ctx, WB_ANY_PEER, 0), signal, wanted, &seen, WB_BLOCK) ==
                  WB_OK &&
              seen == wanted);
        for (int sender = 0; sender < k.nranks; sender++)
            CHECK(words_match(k, PART(round, sender), PART_WORDS,
                              round * WORLD_MAX_RANKS + (uint64_t)sender));
    }
    CHECK_OK(wb_flush_all(k.ctx, WB_BLOCK));
}

KERNEL(reset_signals)
{
    uint64_t seen = 1;
    for (size_t nth = 0; nth < 2; nth++) {
        wb_signal_reset(signal_ref(k, nth));
        CHECK(wb_test(wb_link_to(k.ctx, WB_ANY_PEER, 0), signal_ref(k, nth), &seen) == WB_OK &&
              seen == 0);
    }
    wb_signal_reset(wb_at(NULL, 0));
    for (size_t i = 0; i < (PART(ROUNDS, 0) - PART(0, 0)) / 8; i++)
        words_at(k, PART(0, 0))[i] = 0;
}

static void mapped_and_queued_senders_add_to_one_signal(world_rank *rank)
{
    const char *hosts = rank->setup->hosts;
    int listed[WORLD_MAX_RANKS], near = 0, position = 0;
    const int count = wb_comm_host_ranks(rank->comm, listed, WORLD_MAX_RANKS);
    for (int peer = 0; peer < rank->nranks; peer++) {
        const bool same_host = hosts[peer] == hosts[rank->rank];
        expect(wb_comm_route(rank->comm, peer) == (same_host ? WB_ROUTE_MAPPED : WB_ROUTE_QUEUED));
        position += same_host && peer < rank->rank;
        if (same_host)
            expect(near < count && listed[near++] == peer);
    }
    expect(near == count && listed[position] == rank->rank);
    for (int again = 0; again < 2; again++) {
        RUN(rank, all_add_to_one_signal, 1, 64, 0);
        world_meet(rank);
        RUN(rank, reset_signals, 1, 1, 0);
        world_meet(rank);
    }
}

#define ON_HOSTS(name, hosts)                                                            \
    {                                                                                    \
        "mapped_and_queued_senders_add_to_one_signal_" name,                             \
            mapped_and_queued_senders_add_to_one_signal, (int)sizeof(hosts) - 1, MIB, 0, \
            NEEDS_QUEUES, hosts                                                          \
    }

const scenario get_and_add_scenarios[] = {
    SCENARIO(gets_of_any_size_and_alignment_have_landed_after_a_flush, 2, MIB, 0, 0),
    SCENARIO(gets_that_are_split_have_landed_after_a_flush, 2, LONG_LANDING(LONG_GETS), 0, 0),
    SCENARIO(adds_to_plain_words_from_one_route_are_atomic, 3, 2 * DATA + 4, 16, 0),
    ON_HOSTS("on_hosts_of_1_and_1", "ab"),
    ON_HOSTS("on_hosts_of_2_and_2", "abab"),
    ON_HOSTS("on_hosts_of_3_and_5", "abbababb"),
    END_OF_SCENARIOS};
