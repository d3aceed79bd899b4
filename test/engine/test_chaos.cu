/* WB_CHAOS exposes programs that rely on more than the contract, and spares those that do not.
 *
 * Rank 0 steps both ranks' paused proxies and looks at their memory between sweeps. It so sees
 * what a racing kernel could, without a race and whatever the machine's load. */
#include "support/kernels.h"
#include "support/worlds.h"

enum { ROUNDS = 200, CHUNKS = 8, CHUNK = 64 };
enum { SIGNAL_AT = 0, SOURCE_AT = 64, DATA_AT = SOURCE_AT + CHUNKS * CHUNK, PAGE = 4096 };

/* The two ranks' buffers, after `sweeps` sweeps of a round. */
typedef struct view {
    uint8_t *near, *far;
    uint8_t round;
    int sweeps;
} view;

typedef struct trial {
    const kernel *post; /* values: how many channels to use */
    bool (*goes_wrong)(view now);
    uint64_t channels;
    world_rank *target;
    int wrong_rounds;
} trial;

static bool step_both(world_rank *sender, world_rank *target)
{
    const bool sent = world_step_proxy(sender);
    return world_step_proxy(target) || sent;
}

static uint8_t *memory_of(const world_rank *rank)
{
    return (uint8_t *)wb_buffer_ptr(rank->comm, rank->buffer);
}

static void run_rounds(world_rank *rank)
{
    trial *test = (trial *)rank->setup->arg;
    if (rank->rank == 1)
        test->target = rank;
    world_pause_engine(rank, true);
    world_meet(rank);
    for (int round = 1; rank->rank == 0 && round <= ROUNDS; round++) {
        view now = {memory_of(rank), memory_of(test->target), (uint8_t)round, 0};
        memset(now.near + SOURCE_AT, round, CHUNKS * CHUNK);
        memset(now.far + SOURCE_AT, round, CHUNKS * CHUNK);
        memset(now.far + SIGNAL_AT, 0, WB_SIGNAL_BYTES);
        RUN(rank, *test->post, 1, 1, test->channels);
        bool wrong = false;
        while (step_both(rank, test->target)) {
            now.sweeps++;
            wrong |= test->goes_wrong(now);
        }
        expect(now.sweeps > 0);
        expect_ok(wb_comm_status(rank->comm));
        test->wrong_rounds += wrong;
    }
    world_meet(rank);
    world_pause_engine(rank, false);
}

static world two_ranks(bool chaos, void *arg)
{
    const world setup = {.nranks = 2,
                         .engine = "copy",
                         .channels = 2,
                         .buffer_bytes = PAGE,
                         .settings = {chaos ? "WB_CHAOS=7" : "WB_CHAOS=off"},
                         .arg = arg};
    return setup;
}

static int wrong_rounds(bool chaos, const kernel *post, bool (*goes_wrong)(view), uint64_t channels)
{
    trial test = {.post = post, .goes_wrong = goes_wrong, .channels = channels};
    assert_world(two_ranks(chaos, &test), run_rounds);
    return test.wrong_rounds;
}

static void assert_only_chaos_exposes(const kernel *post, bool (*goes_wrong)(view))
{
    assert_int_equal(wrong_rounds(false, post, goes_wrong, 1), 0);
    assert_in_range(wrong_rounds(true, post, goes_wrong, 1), 1, ROUNDS);
}

static bool all_are(const uint8_t *bytes, size_t count, uint8_t value)
{
    for (size_t i = 0; i < count; i++)
        if (bytes[i] != value)
            return false;
    return true;
}

static uint64_t far_signal(view now)
{
    const uint64_t *words = (const uint64_t *)(now.far + SIGNAL_AT);
    return words[0] + words[1];
}

/* Chunk by chunk, so that a round has several chances to go wrong. */
KERNEL(put_chunks)
{
    for (size_t at = 0; at < CHUNKS * CHUNK; at += CHUNK)
        CHECK_OK(wb_put(wb_link_to(k.ctx, 1, 0), wb_at(k.buffer, DATA_AT + at),
                        wb_at(k.buffer, SOURCE_AT + at), CHUNK, WB_THREAD));
}

static bool a_last_byte_is_early(view now)
{
    for (const uint8_t *chunk = now.far + DATA_AT; chunk < now.far + DATA_AT + CHUNKS * CHUNK;
         chunk += CHUNK)
        if (chunk[CHUNK - 1] == now.round && !all_are(chunk, CHUNK, now.round))
            return true;
    return false;
}

static void polling_the_last_byte_of_a_put_is_exposed(void **state)
{
    (void)state;
    assert_only_chaos_exposes(&put_chunks, a_last_byte_is_early);
}

/* Gives the proxy a moment instead of flushing. */
static bool a_reused_source_is_sent(view now)
{
    if (now.sweeps == 1)
        memset(now.near + SOURCE_AT, 0xff, CHUNKS * CHUNK);
    return memchr(now.far + DATA_AT, 0xff, CHUNKS * CHUNK) != NULL;
}

static void reusing_a_source_before_a_flush_is_exposed(void **state)
{
    (void)state;
    assert_only_chaos_exposes(&put_chunks, a_reused_source_is_sent);
}

KERNEL(count_chunks)
{
    for (size_t i = 0; i < CHUNKS; i++)
        CHECK_OK(wb_put_signal(wb_link_to(k.ctx, 1, (int)(i % k.values[0])),
                               wb_at(k.buffer, DATA_AT + i * CHUNK),
                               wb_at(k.buffer, SOURCE_AT + i * CHUNK), CHUNK,
                               wb_at(k.buffer, SIGNAL_AT), WB_ADD, 1, WB_THREAD));
}

static bool the_count_is_ahead_of_its_chunks(view now)
{
    expect(far_signal(now) <= CHUNKS);
    return !all_are(now.far + DATA_AT, far_signal(now) * CHUNK, now.round);
}

static void a_count_of_n_means_the_first_n_chunks_on_one_channel(void **state)
{
    (void)state;
    assert_int_equal(wrong_rounds(true, &count_chunks, the_count_is_ahead_of_its_chunks, 1), 0);
}

static void one_counter_over_two_channels_is_exposed(void **state)
{
    (void)state;
    assert_true(wrong_rounds(true, &count_chunks, the_count_is_ahead_of_its_chunks, 2) > 0);
}

KERNEL(get_and_signal)
{
    const wb_link link = wb_link_to(k.ctx, 1, 0);
    CHECK_OK(wb_get(link, wb_at(k.buffer, DATA_AT), wb_at(k.buffer, SOURCE_AT), CHUNK, WB_THREAD));
    CHECK_OK(wb_signal(link, wb_at(k.buffer, SIGNAL_AT), WB_SET, 1));
}

/* Takes the peer's answer to a later signal for a flush. */
static bool a_signal_has_passed_the_get(view now)
{
    return far_signal(now) && !all_are(now.near + DATA_AT, CHUNK, now.round);
}

static void reading_a_get_before_a_flush_is_exposed(void **state)
{
    (void)state;
    assert_only_chaos_exposes(&get_and_signal, a_signal_has_passed_the_get);
}

/* values: what the word after the sum is to hold in the end. */
KERNEL(overflow_a_word)
{
    const wb_link link = wb_link_to(k.ctx, 1 - k.rank, 0);
    CHECK_OK(wb_add32(link, wb_at(k.buffer, DATA_AT), UINT32_MAX));
    CHECK_OK(wb_add32(link, wb_at(k.buffer, DATA_AT), 6));
    CHECK_OK(wb_signal(link, wb_at(k.buffer, SIGNAL_AT), WB_SET, 1));
    CHECK_OK(wb_wait(link, wb_at(k.buffer, SIGNAL_AT), 1, NULL, WB_THREAD));
    const uint32_t *words = (const uint32_t *)bytes_at(k, DATA_AT);
    CHECK(words[0] == 5);
    CHECK(words[1] == k.values[0]);
}

static void overflow_words(world_rank *rank)
{
    RUN(rank, overflow_a_word, 1, 1, *(const uint64_t *)rank->setup->arg);
}

static void keeping_data_beside_a_32_bit_sum_is_exposed(void **state)
{
    (void)state;
    for (uint64_t carry = 0; carry <= 1; carry++)
        assert_world_everywhere(two_ranks(carry, &carry), overflow_words);
}

enum { PRODUCERS = 8, ENTRIES = 300, ENTRY_WORDS = 5 };
enum { ENTRIES_AT = PRODUCERS * WB_SIGNAL_BYTES, ENTRY_BYTES = (ENTRY_WORDS + 1) * 8 };

/* An entry takes three slots: its words, their sum inline, and a signal. */
KERNEL(exchange_entries)
{
    const wb_link link = wb_link_to(k.ctx, 1 - k.rank, 0);
    const wb_ref sig = wb_at(k.buffer, k.block * WB_SIGNAL_BYTES);
    uint64_t seen = 0;
    for (uint64_t i = 0; i < ENTRIES && !kernel_has_failed(k); i++) {
        const size_t at = ENTRIES_AT + (k.block * ENTRIES + i) * ENTRY_BYTES;
        uint64_t *words = words_at(k, at), sum = 0;
        if (k.rank == 0) {
            for (int word = 0; word < ENTRY_WORDS; word++)
                sum += words[word] = pattern(k.block, i * ENTRY_WORDS + word);
            CHECK_OK(
                wb_put(link, wb_at(k.buffer, at), wb_at(k.buffer, at), ENTRY_WORDS * 8, WB_THREAD));
            CHECK_OK(wb_put64(link, wb_at(k.buffer, at + ENTRY_WORDS * 8), sum));
            CHECK_OK(wb_signal(link, sig, WB_ADD, 1));
        } else {
            CHECK_OK(wb_wait(link, sig, i + 1, &seen, WB_THREAD));
            for (int word = 0; word < ENTRY_WORDS; word++)
                sum += words[word];
            CHECK(words[0] == pattern(k.block, i * ENTRY_WORDS) && words[ENTRY_WORDS] == sum);
        }
    }
    CHECK_OK(wb_flush(link, WB_THREAD));
}

KERNEL(count_entries)
{
    uint64_t seen = 0;
    CHECK_OK(wb_test(wb_link_to(k.ctx, 0, 0), wb_at(k.buffer, k.block * WB_SIGNAL_BYTES), &seen));
    CHECK(seen == ENTRIES);
}

static void crowd_the_ring(world_rank *rank)
{
    RUN(rank, exchange_entries, PRODUCERS, 1, 0);
    world_meet(rank);
    if (rank->rank == 1)
        RUN(rank, count_entries, PRODUCERS, 1, 0);
}

static void many_producers_on_a_tiny_ring_deliver_whole_entries_once(void **state)
{
    (void)state;
    for (int chaos = 0; chaos <= 1; chaos++) {
        world setup = two_ranks(chaos, NULL);
        setup.queue_depth = 8;
        setup.buffer_bytes = ENTRIES_AT + PRODUCERS * ENTRIES * ENTRY_BYTES;
        assert_world_everywhere(setup, crowd_the_ring);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(polling_the_last_byte_of_a_put_is_exposed),
        cmocka_unit_test(reusing_a_source_before_a_flush_is_exposed),
        cmocka_unit_test(a_count_of_n_means_the_first_n_chunks_on_one_channel),
        cmocka_unit_test(one_counter_over_two_channels_is_exposed),
        cmocka_unit_test(reading_a_get_before_a_flush_is_exposed),
        cmocka_unit_test(keeping_data_beside_a_32_bit_sum_is_exposed),
        cmocka_unit_test(many_producers_on_a_tiny_ring_deliver_whole_entries_once)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
