/* Fetching atomics, from mapped and queued ranks and from the word's owner at once. */
#include "conformance/scenario.h"

#define DRAWS 6
#define BLOCKS 2
#define COUNTERS DATA /* a 64-bit word, and then two 32-bit ones */
#define RESULTS (16 * KIB)
#define GATHERED (64 * KIB)

/* Each counter starts where it soon carries, or wraps. */
#define FIRST_TICKET 0x12345678fffffff8u

WB_DEVICE_FN size_t result_at(kernel_args k, size_t draw, size_t counter)
{
    return RESULTS + (((size_t)kernel_thread(k) * DRAWS + draw) * 3 + counter) * 8;
}

KERNEL(set_counters)
{
    words_at(k, COUNTERS)[0] = FIRST_TICKET;
    words_at(k, COUNTERS)[1] = FIRST_TICKET << 32 | (uint32_t)FIRST_TICKET;
}

/* Each rank draws from rank 0, and then hands it all its tickets. */
KERNEL(draw_tickets)
{
    const wb_link link = wb_link_to(k.ctx, 0, (int)(k.block + k.lane / 2));
    for (size_t draw = 0; draw < DRAWS; draw++) {
        CHECK_OK(wb_fetch_add64(link, wb_at(k.buffer, COUNTERS), 1,
                                wb_at(k.buffer, result_at(k, draw, 0))));
        for (size_t half = 0; half < 2; half++) {
            *words_at(k, result_at(k, draw, 1 + half)) = ~(uint64_t)0;
            CHECK_OK(wb_fetch_add32(link, wb_at(k.buffer, COUNTERS + 8 + 4 * half), 1,
                                    wb_at(k.buffer, result_at(k, draw, 1 + half))));
        }
    }
    CHECK_OK(wb_flush(link, WB_THREAD));
    const size_t mine = result_at(k, 0, 0), bytes = (size_t)DRAWS * 3 * 8;
    const size_t there = GATHERED + (size_t)k.rank * k.blocks * k.lanes * bytes + mine - RESULTS;
    CHECK_OK(wb_put(link, wb_at(k.buffer, there), wb_at(k.buffer, mine), bytes, WB_THREAD));
    CHECK_OK(wb_flush(link, WB_THREAD));
}

KERNEL(check_tickets)
{
    const uint64_t count = k.values[0], *tickets = words_at(k, GATHERED);
    uint8_t *drawn = bytes_at(k, 2 * GATHERED);
    for (uint64_t i = 0; i < 3 * count; i++) {
        const bool wide = i % 3 == 0;
        const uint64_t nth =
            wide ? tickets[i] - FIRST_TICKET : (uint32_t)(tickets[i] - FIRST_TICKET);
        CHECK(nth < count && (wide || tickets[i] >> 32 == 0) && !drawn[nth * 3 + i % 3]++);
    }
    const uint64_t last = FIRST_TICKET + count;
    CHECK(words_at(k, COUNTERS)[0] == last);
    CHECK(words_at(k, COUNTERS)[1] == (last << 32 | (uint32_t)last));
}

static void tickets_are_unique(world_rank *rank)
{
    const uint32_t lanes = rank->setup->gpu ? 3 : 1;
    RUN(rank, set_counters, 1, 1, 0);
    world_meet(rank);
    RUN(rank, draw_tickets, BLOCKS, lanes, 0);
    world_meet(rank);
    if (rank->rank == 0)
        RUN(rank, check_tickets, 1, 1, (uint64_t)rank->nranks * BLOCKS * lanes * DRAWS);
}

#define TURNS 3
#define LOCK (DATA + 8)
#define GUARDED (DATA + 64)
#define MOST_TRIES 1000000

/* Swaps the lock at rank 1, of values[0] bytes, and returns what it held. */
WB_DEVICE_FN uint64_t swap_lock(kernel_args k, wb_link link, uint64_t expected, uint64_t value)
{
    const wb_ref result = wb_at(k.buffer, result_at(k, 0, 0));
    CHECK_OK(k.values[0] == 4
                 ? wb_fetch_compare_swap32(link, wb_at(k.buffer, LOCK + k.values[1]),
                                           (uint32_t)expected, (uint32_t)value, result)
                 : wb_fetch_compare_swap64(link, wb_at(k.buffer, LOCK), expected, value, result));
    CHECK_OK(wb_flush(link, WB_THREAD));
    return *(uint64_t *)wb_local(result);
}

/* The holder raises a count by a get and a put. No flush follows the put: the release must.
 * The word beside a 32-bit lock counts the turns too. */
KERNEL(take_turns)
{
    const wb_link link = wb_link_to(k.ctx, 1, (int)k.block);
    const wb_ref guarded = wb_at(k.buffer, GUARDED), copy = wb_at(k.buffer, result_at(k, 1, 0));
    const uint64_t me = pattern((uint64_t)k.rank, k.block) >> (64 - 8 * k.values[0]);
    for (int turn = 0; turn < TURNS; turn++) {
        int tries = 0;
        if (k.values[0] == 4)
            CHECK_OK(wb_fetch_add32(link, wb_at(k.buffer, LOCK + 4 - k.values[1]), 1,
                                    wb_at(k.buffer, result_at(k, 2, 0))));
        while (swap_lock(k, link, 0, me) != 0 && !kernel_has_failed(k))
            CHECK(++tries < MOST_TRIES);
        CHECK_OK(wb_get(link, copy, guarded, 16, WB_THREAD));
        CHECK_OK(wb_flush(link, WB_THREAD));
        ++*(uint64_t *)wb_local(copy);
        CHECK_OK(wb_put(link, guarded, copy, 16, WB_THREAD));
        CHECK(swap_lock(k, link, me, 0) == me);
    }
}

KERNEL(check_count)
{
    CHECK(*words_at(k, GUARDED) == 2 * k.values[0]);
    CHECK(*words_at(k, LOCK) == k.values[0] << 8 * (4 - k.values[1]));
}

static void a_lock_excludes(world_rank *rank)
{
    const uint64_t half = rank->setup->hosts ? 4 : 0;
    RUN(rank, take_turns, BLOCKS, 1, 8);
    world_meet(rank);
    RUN(rank, take_turns, BLOCKS, 1, 4, half);
    world_meet(rank);
    if (rank->rank == 1)
        RUN(rank, check_count, 1, 1, (uint64_t)rank->nranks * BLOCKS * TURNS, half);
}

#define END (2 * DATA + 4)

KERNEL(fetch_badly)
{
    const wb_link link = wb_link_to(k.ctx, 1, 0);
    const wb_ref word = wb_at(k.buffer, DATA), result = wb_at(k.buffer, DATA + 16);
    CHECK(wb_fetch_add32(link, word, 1, wb_at(k.buffer, DATA + 20)) == WB_ERR_ARG);
    CHECK(wb_fetch_add64(link, wb_at(k.buffer, DATA + 4), 1, result) == WB_ERR_ARG);
    CHECK(wb_fetch_add32(link, wb_at(k.buffer, DATA + 2), 1, result) == WB_ERR_ARG);
    CHECK(wb_fetch_add32(link, wb_at(k.buffer, END - 4), 1, result) == WB_ERR_ARG);
    CHECK(wb_fetch_compare_swap32(link, word, 0, 1, wb_at(k.buffer, END - 4)) == WB_ERR_ARG);
    CHECK(wb_fetch_compare_swap64(link, wb_at(NULL, 0), 0, 1, result) == WB_ERR_ARG);
    CHECK(wb_fetch_add64(wb_link_to(k.ctx, k.nranks, 0), word, 1, result) == WB_ERR_ARG);
    CHECK(wb_fetch_add64(wb_link_to(k.ctx, WB_ANY_PEER, 0), word, 1, result) == WB_ERR_ARG);
    *(uint64_t *)wb_local(result) = 1;
    CHECK_OK(wb_fetch_add64(link, word, 0, result));
    CHECK_OK(wb_flush(link, WB_THREAD));
    CHECK(*(uint64_t *)wb_local(result) == 0);
}

static void bad_fetches_of_a_word_change_nothing(world_rank *rank)
{
    if (rank->rank == 0) {
        RUN(rank, fetch_badly, 1, 1, 0);
        expect_error(wb_comm_status(rank->comm), WB_ERR_ARG, "a result to 8");
    }
    world_meet(rank);
}

const scenario fetch_scenarios[] = {
    {"tickets_from_one_word_are_unique", tickets_are_unique, 2, MIB, 0, 0},
    {"tickets_from_one_word_are_unique_on_mixed_routes", tickets_are_unique, 4, MIB, 8,
     NEEDS_QUEUES, "abab"},
    {"a_lock_word_excludes_and_is_freed_after_puts", a_lock_excludes, 2, MIB, 0, 0},
    {"a_lock_word_excludes_and_is_freed_after_puts_on_mixed_routes", a_lock_excludes, 3, MIB, 0,
     NEEDS_QUEUES, "aab"},
    SCENARIO(bad_fetches_of_a_word_change_nothing, 2, END, 0, 0),
    END_OF_SCENARIOS};
