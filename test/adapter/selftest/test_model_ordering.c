/* What the model reorders, and what it never does (rules 19 to 23). */
#include <stdlib.h>

#include "adapter/fixture.h"

enum { ROUNDS = 100, MANY_ROUNDS = 1000 };
enum { PAYLOAD = 8192, SIGNAL = 0x8000, SINK = 0x8008, ECHO = 0x9000 };

/* How often a READ sees the atomic posted after it. */
static int count_overtaken_reads(uint8_t log_reads_in_flight, uint8_t fence)
{
    start((model_profile){0}, 9);
    assert_true(rig_open(&a, 0) && rig_create_queues(&a));
    rig_command rts = rig_rts_command(&a);
    rts.bytes[137] = (uint8_t)(log_reads_in_flight << 5 | 7);
    assert_int_equal(rig_modify(&a, rig_init_command(&a)), 0);
    assert_int_equal(rig_modify(&a, rig_rtr_command(&a, &a)), 0);
    assert_int_equal(rig_modify(&a, rts), 0);
    int overtaken = 0;
    for (uint64_t round = 0; round < ROUNDS; round++) {
        rig_place(&a, rig_read(&a, 0, &a, SIGNAL, 8));
        rig_wqe add = rig_fetch_add(&a, SINK, &a, SIGNAL, 1);
        assert_int_equal(rig_run(&a, rig_with_flags(add, RIG_SIGNALLED | fence)), 0);
        overtaken += word_at(&a, 0) != round;
    }
    stop(NULL);
    return overtaken;
}

static void atomic_overtakes_a_read_unless_fenced_or_limited(void **state)
{
    (void)state;
    assert_int_not_equal(count_overtaken_reads(4, 0), 0);
    assert_int_equal(count_overtaken_reads(4, RIG_FENCE), 0);
    assert_int_equal(count_overtaken_reads(4, 0x80), 0);
    assert_int_equal(count_overtaken_reads(0, 0), 0);
}

/* Sends a buffer that the READ before is filling, and of which only the last word changes. */
static void forward_what_is_read(uint8_t fence)
{
    for (uint64_t round = 1; round <= MANY_ROUNDS && model_trap_count() == 0; round++) {
        memcpy(b.data + ECHO, &round, sizeof round);
        rig_place(&a, rig_read(&a, PAYLOAD - 8, &b, ECHO, 8));
        rig_place(&a, rig_with_flags(rig_write(&a, 0, &b, 0, PAYLOAD), fence));
        assert_int_equal(rig_run(&a, rig_read(&a, SINK, &b, SIGNAL, 8)), 0);
        if (fence)
            assert_int_equal(word_at(&b, PAYLOAD - 8), round);
    }
}

static void source_that_changes_while_it_waits_traps(void **state)
{
    start_pair((model_profile){.unordered_gpu_writes = true}, 10);
    forward_what_is_read(RIG_FENCE);
    stop(state);
    start_pair((model_profile){0}, 10);
    forward_what_is_read(0);
    expect_trap(19, "changed before it was sent");
}

typedef struct sighting {
    bool head, tail;
} sighting;

static sighting look_for(uint8_t mark, size_t bytes)
{
    uint8_t head, tail;
    model_peek(&head, b.data, 1);
    model_peek(&tail, b.data + bytes - 1, 1);
    return (sighting){head == mark, tail == mark};
}

typedef struct delivery {
    model_profile profile;
    uint32_t bytes;
    bool relaxed_key, signal_is_write, signal_on_other_qp, read_first, dump_after;
    uint8_t fence;
    bool safe;
} delivery;

/* One put and its signal. The receiver looks as soon as the signal shows. */
static sighting put_with_signal(const delivery *how, uint64_t round)
{
    rig_end *from = how->signal_on_other_qp ? &c : &a, *to = how->signal_on_other_qp ? &d : &b;
    uint32_t bytes = how->bytes ? how->bytes : PAYLOAD;
    memset(a.data, (int)round, bytes);
    rig_place(&a, rig_write(&a, 0, &b, 0, bytes));
    if (how->read_first)
        rig_place(&a, rig_read(&a, SINK, &b, SINK, 8));
    if (how->signal_on_other_qp)
        assert_int_equal(run_placed(&a), 0);
    rig_wqe signal = how->signal_is_write ? rig_write_inline(to, SIGNAL, &round, sizeof round)
                                          : rig_fetch_add(from, SINK, to, SIGNAL, 1);
    rig_post(from, rig_with_flags(signal, RIG_SIGNALLED | how->fence));
    for (int64_t deadline = rig_now_ms() + RIG_TIMEOUT_MS; word_at(to, SIGNAL) != round;) {
        assert_true(rig_now_ms() < deadline);
        sched_yield();
    }
    if (how->dump_after)
        assert_int_equal(rig_run(&d, rig_with_flags(rig_dump(&d), RIG_SIGNALLED | RIG_FENCE)), 0);
    sighting seen = look_for((uint8_t)round, bytes);

    assert_int_equal(rig_wait(from, RIG_TIMEOUT_MS), 0);
    assert_int_equal(rig_run(&a, rig_read(&a, SINK, &b, SINK, 8)), 0);
    assert_memory_equal(b.data, a.data, bytes);
    return seen;
}

static void start_two_pairs(const delivery *how, uint64_t seed)
{
    start_pair(how->profile, seed);
    assert_true(rig_open_pair(&c, 0, &d, 1));
    if (how->relaxed_key)
        register_again(&b, b.data, ALL_ACCESS | IBV_ACCESS_RELAXED_ORDERING);
    assert_int_equal(model_read_counters(1).relaxed_registrations,
                     how->profile.relaxed_only_keys ? 2 : how->relaxed_key);
}

static void signal_shows_before_payload_exactly_where_it_may(void **state)
{
    static const delivery rows[] = {
        {.safe = true},
        {.signal_is_write = true, .safe = true},
        {.relaxed_key = true},
        {.profile.force_relaxed_keys = true},
        {.profile.force_relaxed_keys = true, .signal_is_write = true},
        {.profile.relaxed_only_keys = true, .fence = RIG_FENCE},
        {.profile.relaxed_only_keys = true, .fence = RIG_STRONG_ORDER, .safe = true},
        {.profile.placement = MODEL_OUT_OF_ORDER, .safe = true},
        {.profile.placement = MODEL_OUT_OF_ORDER, .signal_is_write = true},
        {.profile.placement = MODEL_OUT_OF_ORDER, .signal_is_write = true, .fence = RIG_FENCE},
        {.profile.placement = MODEL_OUT_OF_ORDER,
         .signal_is_write = true,
         .fence = RIG_STRONG_ORDER,
         .safe = true},
        {.signal_on_other_qp = true},
        {.signal_on_other_qp = true, .signal_is_write = true},
        {.signal_on_other_qp = true, .bytes = 64},
        {.signal_on_other_qp = true, .read_first = true, .safe = true},
        {.profile.unordered_gpu_writes = true},
        {.profile.unordered_gpu_writes = true, .signal_is_write = true, .bytes = 9},
        {.profile.unordered_gpu_writes = true, .bytes = 8, .safe = true},
        {.profile.unordered_gpu_writes = true, .dump_after = true, .safe = true},
        {.profile.unordered_gpu_writes = true,
         .read_first = true,
         .fence = RIG_FENCE,
         .safe = true},
    };
    for (__typeof__(&rows[0]) row = rows; row < rows + ROWS(rows); row++) {
        start_two_pairs(row, 11 + (uint64_t)(row - rows));
        int late = 0;
        for (uint64_t round = 1; round <= ROUNDS && late == 0; round++) {
            sighting seen = put_with_signal(row, round);
            late += !seen.head || !seen.tail;
        }
        if ((late == 0) != row->safe)
            fail_msg("row %td: the payload was %s late", row - rows, late ? "once" : "never");
        stop(state);
    }
}

static void either_end_of_a_write_may_land_first(void **state)
{
    (void)state;
    const delivery how = {.signal_on_other_qp = true};
    start_two_pairs(&how, 12);
    bool head_first = false, tail_first = false;
    for (uint64_t round = 1; round <= MANY_ROUNDS && !(head_first && tail_first); round++) {
        sighting seen = put_with_signal(&how, round);
        head_first |= seen.head && !seen.tail;
        tail_first |= seen.tail && !seen.head;
    }
    assert_true(head_first && tail_first);
}

static void strict_signal_never_passes_relaxed_payload(void **state)
{
    (void)state;
    start_pair((model_profile){0}, 13);
    rig_end relaxed = b;
    relaxed.mr = ibv_reg_mr(b.pd, b.data, PAYLOAD, ALL_ACCESS | IBV_ACCESS_RELAXED_ORDERING);
    assert_non_null(relaxed.mr);
    for (int round = 1; round <= ROUNDS; round++) {
        memset(a.data, round, PAYLOAD);
        rig_place(&a, rig_write(&a, 0, &relaxed, 0, PAYLOAD));
        assert_int_equal(rig_run(&a, rig_fetch_add(&a, SINK, &b, SIGNAL, 1)), 0);
        assert_memory_equal(b.data, a.data, PAYLOAD);
    }
    assert_int_equal(ibv_dereg_mr(relaxed.mr), 0);
}

static void forced_relaxation_is_not_in_the_capabilities(void **state)
{
    (void)state;
    start_pair((model_profile){.force_relaxed_keys = true}, 0);
    assert_int_equal(rig_capability(&a, 0x1, 0x429, 1), 0);
}

/* How often a READ's result is missing after the DUMP behind it has completed. */
static int count_unflushed_reads(uint8_t fence)
{
    int unflushed = 0;
    for (uint64_t round = 1; round <= ROUNDS; round++) {
        uint64_t mark = a.posted + 1;
        memcpy(b.data, &mark, sizeof mark);
        rig_place(&a, rig_read(&a, 8 * round, &b, 0, 8));
        assert_int_equal(rig_run(&a, rig_with_flags(rig_dump(&a), RIG_SIGNALLED | fence)), 0);
        unflushed += word_at(&a, 8 * round) != mark;
    }
    return unflushed;
}

static void read_results_need_a_fenced_dump(void **state)
{
    (void)state;
    start_pair((model_profile){.unordered_gpu_writes = true}, 14);
    assert_int_not_equal(count_unflushed_reads(0), 0);
    assert_int_equal(count_unflushed_reads(RIG_FENCE), 0);
}

static void reused_result_slot_flushes_nothing_else(void **state)
{
    (void)state;
    start_pair((model_profile){.unordered_gpu_writes = true}, 0);
    memset(b.data, 1, 64);
    rig_place(&a, rig_read(&a, 0, &b, 0, 64));
    rig_place(&a, rig_read(&a, SINK, &b, 0, 8));
    assert_int_equal(rig_run(&a, rig_fetch_add(&a, SINK, &b, SIGNAL, 1)), 0);
    assert_int_equal(rig_run(&b, rig_dump(&b)), 0); /* on the wrong adapter */
    assert_int_equal(word_at(&a, 0), 0);
    assert_int_equal(rig_run(&a, rig_dump(&a)), 0);
    assert_memory_equal(a.data, b.data, 64);
    assert_int_equal(word_at(&a, SINK), 0);
}

static void acknowledged_write_lands_before_its_key_goes(void **state)
{
    (void)state;
    start_pair((model_profile){0}, 16);
    for (int round = 1; round <= ROUNDS; round++) {
        uint8_t bytes[28];
        for (size_t i = 0; i < sizeof bytes; i++)
            bytes[i] = (uint8_t)(round + i);
        assert_int_equal(rig_run(&a, rig_write_inline(&b, 0, bytes, sizeof bytes)), 0);
        register_again(&b, b.data, ALL_ACCESS);
        assert_memory_equal(b.data, bytes, sizeof bytes);
    }
}

static void enlarge(rig_end *end, size_t bytes)
{
    assert_int_equal(ibv_dereg_mr(end->mr), 0);
    free(end->data);
    end->data = calloc(1, bytes);
    end->mr = ibv_reg_mr(end->pd, end->data, bytes, ALL_ACCESS);
    assert_non_null(end->mr);
}

static void long_writes_are_held_in_part(void **state)
{
    static const struct {
        bool unordered;
        uint32_t bytes;
    } rows[] = {{false, 256 << 10}, {true, (4 << 20) + 100}};
    for (size_t i = 0; i < ROWS(rows); i++) {
        uint32_t bytes = rows[i].bytes;
        start_pair((model_profile){.unordered_gpu_writes = rows[i].unordered},
                   rows[i].unordered ? 0 : 15);
        enlarge(&a, bytes);
        enlarge(&b, bytes);
        sighting seen = {true, true};
        for (int round = 1; round <= MANY_ROUNDS && seen.head == seen.tail; round++) {
            memset(a.data, round, bytes);
            assert_int_equal(rig_run(&a, rig_write(&a, 0, &b, 0, bytes)), 0);
            seen = look_for((uint8_t)round, bytes);
            assert_int_equal(rig_run(&a, rig_read(&a, 0, &b, 0, 8)), 0);
            assert_int_equal(memcmp(a.data, b.data, bytes), 0);
        }
        assert_int_not_equal(seen.head, seen.tail);
        stop(state);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(atomic_overtakes_a_read_unless_fenced_or_limited),
        TEST(source_that_changes_while_it_waits_traps),
        TEST(signal_shows_before_payload_exactly_where_it_may),
        TEST(either_end_of_a_write_may_land_first),
        TEST(strict_signal_never_passes_relaxed_payload),
        TEST(forced_relaxation_is_not_in_the_capabilities),
        TEST(read_results_need_a_fenced_dump),
        TEST(reused_result_slot_flushes_nothing_else),
        TEST(acknowledged_write_lands_before_its_key_goes),
        TEST(long_writes_are_held_in_part),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
