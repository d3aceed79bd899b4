/* The model's queues: doorbells, records and the form of WQEs (rules 9 to 14), CQs and stranded
 * WQEs (rules 24 to 27). */
#include "adapter/fixture.h"

enum { COLLAPSED = 0x10, IGNORES_OVERRUN = 0x02 };

static void await_inline_writes(uint64_t count)
{
    int64_t deadline = rig_now_ms() + RIG_TIMEOUT_MS;
    while (model_read_counters(0).inline_writes < count && rig_now_ms() < deadline)
        sched_yield();
    assert_int_equal(model_read_counters(0).inline_writes, count);
}

static rig_wqe quiet_write(void)
{
    return rig_with_flags(rig_write_inline(&b, 0, "unheard", 8), 0);
}

static void torn_doorbell_traps(void **state)
{
    (void)state;
    start_pair((model_profile){0}, 0);
    rig_place(&a, rig_nop());
    rig_write_dbrec(&a, 1);
    __atomic_store_n((uint32_t *)a.uar->reg_addr, htobe32(1 << 8), __ATOMIC_RELEASE);
    expect_trap(9, "one 8-byte store");
}

static void misdirected_doorbells_trap(void **state)
{
    start_pair((model_profile){0}, 0);
    a.qpn ^= 1;
    rig_ring(&a, 0);
    expect_trap(9, "unknown QP");
    stop(state);

    start_pair((model_profile){0}, 0);
    rig_end stray = a;
    stray.uar = b.uar;
    rig_post(&stray, rig_nop());
    expect_trap(9, "not its own");
    assert_int_equal(rig_wait(&stray, BRIEF_MS), RIG_TIMED_OUT);
    stop(state);

    start((model_profile){0}, 0);
    assert_true(rig_open(&a, 0) && rig_create_queues(&a));
    rig_post(&a, rig_nop());
    expect_trap(9, "before RTS");
}

static void only_the_chosen_contexts_lose_their_doorbells(void **state)
{
    (void)state;
    start((model_profile){0}, 0);
    assert_true(rig_open(&d, 0)); /* makes no QP yet, so does not count */
    model_ignore_doorbells(0, 2);
    assert_true(rig_open_pair(&a, 0, &b, 1) && rig_open(&c, 0));
    connect_to_itself(&c);
    connect_to_itself(&d);
    rig_post(&a, rig_nop());
    rig_post(&c, rig_nop());
    assert_int_equal(rig_run(&b, rig_write(&b, 0, &a, 0, 8)), 0);
    assert_int_equal(rig_run(&d, rig_nop()), 0);
    assert_int_equal(rig_wait(&a, BRIEF_MS), RIG_TIMED_OUT);
    assert_int_equal(rig_wait(&c, BRIEF_MS), RIG_TIMED_OUT);
    assert_int_equal(model_read_counters(0).doorbells, 1);
}

static void bad_dbrecs_trap_and_fail_the_qp(void **state)
{
    static const struct {
        uint32_t receive_word, send_word, doorbell;
        int rule;
        const char *words;
    } rows[] = {
        {3, 2, 3, 11, "outside bytes"},
        {0, 0x10003, 3, 11, "outside bytes"},
        {0, 1, 1, 11, "went back"},
        {0, 2, 3, 11, "while its record says 2"},
        {0, 3 + RIG_DEPTH, 3, 13, "completed only up to 2"},
    };
    for (__typeof__(&rows[0]) row = rows; row < rows + ROWS(rows); row++) {
        start_pair((model_profile){0}, 0);
        rig_place(&a, rig_nop());
        assert_int_equal(rig_run(&a, rig_nop()), 0);
        uint32_t *dbrec = (uint32_t *)(a.queues + RIG_DBREC);
        __atomic_store_n(dbrec, htobe32(row->receive_word), __ATOMIC_RELEASE);
        __atomic_store_n(dbrec + 1, htobe32(row->send_word), __ATOMIC_RELEASE);
        rig_ring(&a, row->doorbell);
        expect_trap(row->rule, row->words);
        assert_int_equal(rig_qp_state(&a), ERR);
        stop(state);
    }
}

static void repeated_doorbells_pass_and_stale_ones_are_counted(void **state)
{
    (void)state;
    start_pair((model_profile){0}, 0);
    rig_place(&a, quiet_write());
    assert_int_equal(rig_run(&a, rig_nop()), 0);
    for (uint64_t index = 2; index > 0; index--) {
        rig_ring(&a, index);
        assert_int_equal(model_find_stranded(0).unrung, 0); /* takes the doorbell in */
        assert_int_equal(model_read_counters(0).stale_doorbells, 2 - index);
    }
    assert_int_equal(model_read_counters(0).inline_writes, 1);
}

static void doorbell_may_be_the_last_wqe_itself(void **state)
{
    (void)state;
    start_pair((model_profile){0}, 0);
    const uint64_t *control = (uint64_t *)rig_place(&a, rig_write(&a, 0, &b, 0, 8));
    rig_write_dbrec(&a, a.posted);
    __atomic_store_n((uint64_t *)a.uar->reg_addr, *control, __ATOMIC_RELEASE);
    assert_int_equal(rig_wait(&a, RIG_TIMEOUT_MS), 0);
}

static void fetch_follows_either_doorbell_or_dbrec(void **state)
{
    (void)state;
    enum { ROUNDS = 40 };
    start_pair((model_profile){0}, 4);
    uint64_t left_behind = 0;
    for (int round = 0; round < ROUNDS; round++) {
        rig_place(&a, rig_nop());
        rig_place(&a, rig_nop());
        rig_write_dbrec(&a, a.posted);
        rig_ring(&a, a.posted - 1);
        left_behind += model_find_stranded(0).unrung;
        assert_int_equal(run_placed(&a), 0);
    }
    assert_in_range(left_behind, 1, ROUNDS - 1);
}

static void doorbell_inside_a_wqe_traps(void **state)
{
    (void)state;
    start_pair((model_profile){0}, 0);
    rig_wqe first_half = rig_write(&a, 0, &b, 0, 8);
    first_half.bytes[7] = 5;
    assert_int_equal(rig_run(&a, first_half), 0x02);
    expect_trap(13, "only a part");
}

static void wqe_changed_before_its_cqe_traps(void **state)
{
    (void)state;
    start_pair((model_profile){0}, 0);
    uint8_t *slot = rig_place(&a, quiet_write());
    ring_all(&a);
    await_inline_writes(1);
    slot[40] ^= 1;
    rig_post(&a, rig_nop());
    expect_trap(13, "changed before a CQE");
}

static void malformed_wqes_trap(void **state)
{
    enum { NOP, DUMP, WRITE, INLINE, READ, ADD, MASKED };
    static const struct {
        int kind;
        uint8_t byte, flipped;
        const char *words;
    } rows[] = {
        {NOP, 2, RIG_DEPTH, "its index"},  {NOP, 6, 1, "its qpn"},
        {NOP, 11, 0xc0, "fence modes"},    {NOP, 0, 1, "opmod is not 0"},
        {NOP, 7, 2, "match a NOP"},        {DUMP, 7, 1, "match a DUMP"},
        {WRITE, 3, 0x01, "receive queue"}, /* with immediate */
        {WRITE, 3, 0x02, "receive queue"}, /* SEND */
        {WRITE, 7, 2, "no room"},          {INLINE, 35, 0x10, "inline length"},
        {READ, 32, 0x80, "inline data"},   {ADD, 7, 7, "match the atomic"},
        {MASKED, 0, 2, "operand size"},    {MASKED, 0, 0, "no masked atomics"},
    };
    for (__typeof__(&rows[0]) row = rows; row < rows + ROWS(rows); row++) {
        start_pair((model_profile){.no_masked_atomics = row->flipped == 0}, 0);
        rig_wqe wqes[] = {rig_nop(),
                          rig_dump(&a),
                          rig_write(&a, 0, &b, 0, 8),
                          quiet_write(),
                          rig_read(&a, 0, &b, 0, 8),
                          rig_fetch_add(&a, 0, &b, 0, 1),
                          rig_masked_add32(&a, 0, &b, 0, 1)};
        rig_place(&a, wqes[row->kind])[row->byte] ^= row->flipped;
        assert_int_equal(run_placed(&a), 0x02);
        expect_trap(14, row->words);
        stop(state);
    }
}

static void long_wqes_wrap_and_complete_under_their_first_block(void **state)
{
    (void)state;
    enum { BLOCKS = 3, BYTES = BLOCKS * 64 - 36 };
    start_pair((model_profile){0}, 0);
    for (int round = 0; round < RIG_DEPTH; round++) {
        rig_wqe blocks[BLOCKS] = {rig_write_inline(&b, 0, "", 0)};
        uint8_t *raw = (uint8_t *)blocks;
        raw[7] = BLOCKS * 4;
        rig_store(raw + 32, 4, MLX5_INLINE_SEG | BYTES);
        for (int i = 0; i < BYTES; i++)
            raw[36 + i] = (uint8_t)(round + i);
        rig_place_long(&a, blocks, BLOCKS);
        assert_int_equal(run_placed(&a), 0);
        assert_memory_equal(b.data, raw + 36, BYTES);
    }
}

static void start_with_cq(uint8_t flags, uint64_t seed)
{
    start((model_profile){0}, seed);
    assert_true(rig_open(&a, 0));
    rig_command command = rig_create_cq_command(&a);
    command.bytes[17] = flags;
    assert_int_equal(rig_create_cq(&a, command), 0);
    assert_int_equal(rig_create_qp(&a, rig_create_qp_command(&a)), 0);
    assert_true(rig_connect(&a, &a));
}

static uint32_t cqe_word(uint64_t slot, size_t byte)
{
    uint32_t *word = (uint32_t *)(a.queues + RIG_CQ + slot % RIG_DEPTH * 64 + byte);
    return be32toh(__atomic_load_n(word, __ATOMIC_ACQUIRE));
}

/* Of an ordinary CQ. Returns the last word without its owner bit. */
static uint32_t await_cqe(uint64_t number)
{
    uint32_t owner = number / RIG_DEPTH % 2;
    int64_t deadline = rig_now_ms() + RIG_TIMEOUT_MS;
    while (cqe_word(number, 60) % 2 != owner && rig_now_ms() < deadline)
        sched_yield();
    assert_int_equal(cqe_word(number, 60) % 2, owner);
    return cqe_word(number, 60) - owner;
}

static void ordinary_cq_has_an_entry_for_each_signalled_wqe(void **state)
{
    (void)state;
    start_with_cq(0, 5);
    for (uint32_t number = 0; number < 4 * RIG_DEPTH; number += 2) {
        rig_place(&a, rig_with_flags(rig_nop(), 0));
        rig_place(&a, rig_read(&a, 0, &a, 64, 24));
        rig_post(&a, rig_nop());
        assert_int_equal(await_cqe(number), (a.posted - 2) << 16);
        assert_int_equal(cqe_word(number, 44), 24);
        assert_int_equal(cqe_word(number, 56), MLX5_OPCODE_RDMA_READ << 24 | a.qpn);
        assert_int_equal(await_cqe(number + 1), (a.posted - 1) << 16);
        __atomic_store_n((uint32_t *)(a.queues + RIG_CQ_DBREC), htobe32(number + 2),
                         __ATOMIC_RELEASE);
    }
}

static void failure_completes_in_order_and_flushes_the_rest(void **state)
{
    for (uint64_t seed = 0; seed < 8; seed++) {
        start_with_cq(IGNORES_OVERRUN, seed);
        rig_place(&a, rig_read(&a, 0, &a, 64, 8));
        rig_place(&a, rig_with_flags(rig_write(&a, 0, &a, RIG_DATA_BYTES, 8), 0));
        rig_post(&a, rig_with_flags(rig_write_inline(&a, 128, "flushed", 8), 0));
        static const uint32_t syndromes[] = {0, 0x13, 0x05};
        for (uint32_t i = 0; i < 3; i++) {
            assert_int_equal(await_cqe(i), i << 16 | (syndromes[i] ? 0xd0 : 0));
            assert_int_equal(cqe_word(i, 52) & 0xff, syndromes[i]);
        }
        assert_int_equal(word_at(&a, 128), 0);
        stop(state);
    }
}

static void overrun_traps_unless_ignored(void **state)
{
    static const uint8_t kinds[] = {IGNORES_OVERRUN, 0};
    for (const uint8_t *flags = kinds; flags < kinds + ROWS(kinds); flags++) {
        start_with_cq(*flags, 0);
        for (uint64_t number = 0; number < RIG_DEPTH; number++) {
            rig_post(&a, rig_nop());
            assert_int_equal(await_cqe(number), number << 16);
        }
        rig_post(&a, rig_nop());
        if (*flags)
            assert_int_equal(await_cqe(RIG_DEPTH), RIG_DEPTH << 16);
        else
            expect_trap(25, "overran");
        assert_int_equal(rig_qp_state(&a), *flags ? RTS : ERR);
        stop(state);
    }
}

static void collapsed_cq_uses_one_entry_and_any_owner_bit(void **state)
{
    (void)state;
    start_with_cq(COLLAPSED | IGNORES_OVERRUN, 6);
    unsigned owners = 0;
    for (int round = 0; round < RIG_DEPTH; round++) { /* too few for a lap to flip the bit */
        assert_int_equal(rig_run(&a, rig_nop()), 0);
        owners |= 1u << cqe_word(0, 60) % 2;
    }
    assert_int_equal(owners, 3);
    assert_int_equal(cqe_word(1, 60), UINT32_MAX);
}

/* One CQE for each WQE would overrun this CQ. */
static void collapsed_cq_skips_values(void **state)
{
    (void)state;
    start_with_cq(COLLAPSED, 0);
    for (int lap = 0; lap < 4; lap++) {
        for (int i = 0; i < RIG_DEPTH; i++)
            rig_place(&a, rig_nop());
        assert_int_equal(run_placed(&a), 0);
    }
}

static void ring_full_of_unsignalled_wqes_traps(void **state)
{
    (void)state;
    start_pair((model_profile){0}, 0);
    for (int i = 0; i < RIG_DEPTH; i++)
        rig_post(&a, quiet_write());
    expect_trap(27, "no completion");
}

static void expect_stranded(int adapter, uint64_t unrung, uint64_t unsignalled)
{
    model_stranded found = model_find_stranded(adapter);
    assert_int_equal(found.unrung, unrung);
    assert_int_equal(found.unsignalled, unsignalled);
}

static void stranded_wqes_are_found(void **state)
{
    (void)state;
    start_pair((model_profile){0}, 7);
    for (int lap = 0; lap < RIG_DEPTH; lap++) {
        model_pause(0, lap % 2);
        rig_place(&a, quiet_write());
        rig_place(&a, quiet_write());
        expect_stranded(-1, 2, 0);
        expect_stranded(1, 0, 0);
        ring_all(&a);
        expect_stranded(0, 0, 2);
        rig_place(&a, rig_nop());
        expect_stranded(0, 1, 2);
        ring_all(&a);
        expect_stranded(0, 0, 0);
        model_pause(0, false);
        assert_int_equal(rig_wait(&a, RIG_TIMEOUT_MS), 0);
    }
    rig_place(&a, rig_nop());
    assert_int_equal(rig_modify(&a, rig_error_command(&a)), 0);
    expect_stranded(0, 0, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(torn_doorbell_traps),
        TEST(misdirected_doorbells_trap),
        TEST(only_the_chosen_contexts_lose_their_doorbells),
        TEST(bad_dbrecs_trap_and_fail_the_qp),
        TEST(repeated_doorbells_pass_and_stale_ones_are_counted),
        TEST(doorbell_may_be_the_last_wqe_itself),
        TEST(fetch_follows_either_doorbell_or_dbrec),
        TEST(doorbell_inside_a_wqe_traps),
        TEST(wqe_changed_before_its_cqe_traps),
        TEST(malformed_wqes_trap),
        TEST(long_wqes_wrap_and_complete_under_their_first_block),
        TEST(ordinary_cq_has_an_entry_for_each_signalled_wqe),
        TEST(failure_completes_in_order_and_flushes_the_rest),
        TEST(overrun_traps_unless_ignored),
        TEST(collapsed_cq_uses_one_entry_and_any_owner_bit),
        TEST(collapsed_cq_skips_values),
        TEST(ring_full_of_unsignalled_wqes_traps),
        TEST(stranded_wqes_are_found),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
