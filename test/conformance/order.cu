/* What a signal, a word and a flush say about the puts before them. */
#include "conformance/scenario.h"

#define ROUNDS 100
#define WORDS ((size_t)1024)
#define OUTBOX(block) (DATA + (block)*WORDS * 8)
#define INBOX(block) (512 * KIB + (block)*WORDS * 8)

enum { ARRIVED, ANSWERED, COUNTER, FLAG };

/* Rank 1 answers each round, which frees rank 0's source and its own inbox. */
WB_DEVICE_FN void answer(kernel_args k, uint64_t round)
{
    if (k.lane == 0)
        CHECK_OK(wb_signal(wb_link_to(k.ctx, 0, 0), signal_ref(k, ANSWERED), WB_SET, round));
}

WB_DEVICE_FN bool await_answer(kernel_args k, uint64_t round)
{
    const wb_status status =
        wb_wait(wb_link_to(k.ctx, 1, 0), signal_ref(k, ANSWERED), round, NULL, WB_BLOCK);
    CHECK_OK(status);
    return status == WB_OK;
}

/* values[0] is the number of parts in a round. */
KERNEL(receive_rounds)
{
    const wb_link link = wb_link_to(k.ctx, 0, 0);
    for (uint64_t round = 1; round <= ROUNDS; round++) {
        uint64_t seen = 0;
        const wb_status status = wb_wait(link, signal_ref(k, ARRIVED), round, &seen, WB_BLOCK);
        CHECK(status == WB_OK && seen == round);
        if (status != WB_OK)
            return;
        for (size_t part = k.values[0]; part-- > 0;)
            CHECK(words_match(k, INBOX(part), WORDS, round * 64 + part));
        answer(k, round);
    }
    CHECK_OK(wb_flush(link, WB_BLOCK));
}

/* Each block sends a part. The last to finish signals, having heard of the others only through a
 * counter of this rank's scope. */
KERNEL(send_from_many_blocks)
{
    const wb_link link = wb_link_to(k.ctx, 1, 2);
    const wb_ref inbox = wb_at(k.buffer, INBOX(k.block));
    uint64_t *direct = k.block % 2 ? (uint64_t *)wb_peer_ptr(link, inbox) : NULL;
    for (uint64_t round = 1; round <= ROUNDS; round++) {
        if (direct) {
            for (size_t i = k.lane; i < WORDS; i += k.lanes)
                direct[i] = pattern(round * 64 + k.block, i);
            wb_scope_sync(WB_BLOCK);
        } else {
            fill_words(k, OUTBOX(k.block), WORDS, round * 64 + k.block);
            CHECK_OK(wb_put(link, inbox, wb_at(k.buffer, OUTBOX(k.block)), WORDS * 8, WB_BLOCK));
        }
        if (k.lane == 0) {
            wb_release_rank();
            if (wb_rank_fetch_add(words_at(k, SIGNAL(COUNTER)), 1) + 1 == round * k.blocks) {
                wb_acquire_rank();
                CHECK_OK(wb_signal(link, signal_ref(k, ARRIVED), WB_ADD, 1));
            }
        }
        if (!await_answer(k, round))
            return;
    }
}

static void one_blocks_signal_covers_the_puts_and_stores_of_others(world_rank *rank)
{
    const uint32_t blocks = rank->setup->gpu ? 16 : 4;
    if (rank->rank == 0)
        RUN(rank, send_from_many_blocks, blocks, 128, 0);
    else
        RUN(rank, receive_rounds, 1, 256, blocks);
}

/* The signal takes another channel, so only the flush orders it. The source is spoilt at once. */
KERNEL(send_flush_and_signal_elsewhere)
{
    const wb_link link = wb_link_to(k.ctx, 1, 1);
    for (uint64_t round = 1; round <= ROUNDS; round++) {
        const wb_scope scope = (wb_scope)(round % 3);
        fill_words(k, OUTBOX(0), WORDS, round * 64);
        if (in_first_group(k, scope)) {
            CHECK_OK(wb_put(link, wb_at(k.buffer, INBOX(0)), wb_at(k.buffer, OUTBOX(0)), WORDS * 8,
                            scope));
            CHECK_OK(wb_flush(link, scope));
        }
        if (k.lane == 0)
            CHECK_OK(wb_signal(wb_link_to(k.ctx, 1, 0), signal_ref(k, ARRIVED), WB_SET, round));
        wb_scope_sync(WB_BLOCK);
        fill_words(k, OUTBOX(0), WORDS, 0);
        if (!await_answer(k, round))
            return;
    }
}

static void after_a_flush_the_data_is_visible_and_the_source_free(world_rank *rank)
{
    if (rank->rank == 0)
        RUN(rank, send_flush_and_signal_elsewhere, 1, 96, 0);
    else
        RUN(rank, receive_rounds, 1, 256, 1);
}

KERNEL(send_then_word)
{
    const wb_link link = wb_link_to(k.ctx, 1, 0);
    for (uint64_t round = 1; round <= ROUNDS; round++) {
        fill_words(k, OUTBOX(0), WORDS, round);
        CHECK_OK(wb_put(link, wb_at(k.buffer, INBOX(0)), wb_at(k.buffer, OUTBOX(0)), WORDS * 8,
                        WB_BLOCK));
        const wb_ref flag = wb_at(k.buffer, SIGNAL(FLAG + round % 2));
        if (k.lane == 0)
            CHECK_OK(round % 2 ? wb_put32(link, flag, (uint32_t)round)
                               : wb_put64(link, flag, round));
        if (!await_answer(k, round))
            return;
    }
}

KERNEL(poll_words)
{
    const wb_link link = wb_link_to(k.ctx, 0, 0);
    for (uint64_t round = 1; round <= ROUNDS; round++) {
        wbi_spin_state spin = {0, 0, 0, 0, 0};
        wbi_fault fault = 0;
        while (k.lane == 0 && !fault && wb_load32(bytes_at(k, SIGNAL(FLAG + round % 2))) != round)
            fault = wbi_spin_until_deadline(link, &spin);
        CHECK(!fault);
        if (k.lane == 0) /* acquires, on every kind of GPU */
            CHECK_OK(wb_test(link, signal_ref(k, ARRIVED), NULL));
        if (wbi_scope_share_status(WBI_FAULT_STATUS(fault), WB_BLOCK))
            return;
        CHECK(words_match(k, INBOX(0), WORDS, round));
        answer(k, round);
    }
    CHECK_OK(wb_flush(link, WB_BLOCK));
}

static void a_word_lands_after_the_puts_before_it(world_rank *rank)
{
    if (rank->rank == 0)
        RUN(rank, send_then_word, 1, 64, 0);
    else
        RUN(rank, poll_words, 1, 64, 0);
}

#define CHUNKS 48

KERNEL(send_chunks)
{
    const wb_link link = wb_link_to(k.ctx, 1, 0);
    for (size_t chunk = 0; chunk < CHUNKS; chunk++) {
        fill_words(k, OUTBOX(chunk), WORDS, chunk);
        CHECK_OK(wb_put_signal(link, wb_at(k.buffer, INBOX(chunk)), wb_at(k.buffer, OUTBOX(chunk)),
                               WORDS * 8, signal_ref(k, ARRIVED), WB_ADD, 1, WB_BLOCK));
    }
    CHECK_OK(wb_flush(link, WB_BLOCK));
}

/* Polls with wb_test, and looks at the newest chunk first. */
KERNEL(test_chunks)
{
    const wb_link link = wb_link_to(k.ctx, 0, 0);
    wbi_spin_state spin = {0, 0, 0, 0, 0};
    for (uint64_t checked = 0, seen = 0; checked < CHUNKS; checked = seen) {
        CHECK_OK(wb_test(link, signal_ref(k, ARRIVED), &seen));
        CHECK(seen >= checked && seen <= CHUNKS);
        for (uint64_t chunk = seen; chunk-- > checked;)
            CHECK(words_match(k, INBOX(chunk), WORDS, chunk));
        if (wbi_spin_until_deadline(link, &spin)) {
            CHECK(seen == CHUNKS);
            return;
        }
    }
}

static void a_count_of_n_implies_the_first_n_chunks(world_rank *rank)
{
    if (rank->rank == 0)
        RUN(rank, send_chunks, 1, 64, 0);
    else
        RUN(rank, test_chunks, 1, 1, 0);
}

KERNEL(cross_signal_boundaries)
{
    const wb_link to = wb_link_to(k.ctx, next_rank(k), 0),
                  from = wb_link_to(k.ctx, previous_rank(k), 0);
    uint64_t total = 0, seen = 1;
    CHECK(wb_test(from, signal_ref(k, 7), &seen) == WB_OK && seen == 0);
    for (int bits = 16; bits <= 48; bits += 16)
        for (uint64_t value = ((uint64_t)1 << bits) - 1; value <= (uint64_t)1 << bits; value++) {
            CHECK_OK(wb_signal(to, signal_ref(k, 0), WB_ADD, value - total));
            CHECK_OK(wb_signal(to, signal_ref(k, 1), WB_SET, value));
            total = value;
            for (size_t nth = 0; nth < 2; nth++)
                CHECK(wb_wait(from, signal_ref(k, nth), value, &seen, WB_THREAD) == WB_OK &&
                      seen >= value);
        }
    for (size_t nth = 0; nth < 2; nth++)
        CHECK(wb_test(from, signal_ref(k, nth), &seen) == WB_OK && seen == total);
    CHECK_OK(wb_flush(to, WB_THREAD));
}

static void signals_count_past_16_and_32_bits(world_rank *rank)
{
    RUN(rank, cross_signal_boundaries, 1, 1, 0);
}

const scenario order_scenarios[] = {
    SCENARIO(one_blocks_signal_covers_the_puts_and_stores_of_others, 2, MIB, 0, 0),
    SCENARIO(after_a_flush_the_data_is_visible_and_the_source_free, 2, MIB, 0, 0),
    SCENARIO(a_word_lands_after_the_puts_before_it, 2, MIB, 0, 0),
    SCENARIO(a_count_of_n_implies_the_first_n_chunks, 2, MIB, 16, 0),
    SCENARIO(signals_count_past_16_and_32_bits, 2, DATA, 0, 0),
    END_OF_SCENARIOS};
