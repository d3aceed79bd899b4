/* How the model carries out WQEs (rules 15 to 18): keys, lengths and atomics. */
#include "adapter/fixture.h"

typedef enum kind { WRITE, READ, ADD, DUMP } kind;

static rig_wqe plain(kind which)
{
    rig_wqe wqes[] = {rig_write(&a, 0, &b, 0, 8), rig_read(&a, 0, &b, 0, 8),
                      rig_fetch_add(&a, 0, &b, 0, 1), rig_dump(&a)};
    return wqes[which];
}

static void expect_failure(rig_wqe wqe, int syndrome)
{
    assert_int_equal(rig_run(&a, wqe), syndrome);
    assert_int_equal(rig_qp_state(&a), ERR);
    assert_int_equal(rig_qp_state(&b), syndrome >= 0x12 ? ERR : RTS);
    stop(NULL);
}

static void bad_segments_complete_with_their_syndromes(void **state)
{
    (void)state;
    enum { LKEY_OF_A = 1, RKEY_OF_A, LKEY_OF_B, RKEY_OF_B };
    static const struct {
        kind kind;
        uint8_t byte, bytes, key, syndrome;
        uint64_t value;
    } rows[] = {
        {WRITE, 36, 4, RKEY_OF_A, 0x04, 0},
        {WRITE, 24, 4, LKEY_OF_B, 0x13, 0},
        {WRITE, 24, 4, RKEY_OF_A, 0x13, 0}, /* another PD's */
        {DUMP, 20, 4, LKEY_OF_B, 0x04, 0},
        {WRITE, 40, 8, 0, 0x04, 0},
        {WRITE, 40, 8, 0, 0x04, UINT64_MAX - 3}, /* its end overflows */
        {READ, 16, 8, 0, 0x13, UINT64_MAX - 3},
        {WRITE, 32, 4, 0, 0x04, 1 << 30},
        {WRITE, 32, 4, 0, 0x01, (1 << 30) + 1},
        {READ, 32, 4, 0, 0x01, 0},
        {ADD, 48, 4, 0, 0x01, 4},
        {ADD, 23, 1, 0, 0x12, 4},
    };
    for (__typeof__(&rows[0]) row = rows; row < rows + ROWS(rows); row++) {
        start_pair((model_profile){0}, 0);
        uint64_t values[] = {row->value, a.mr->lkey, a.mr->rkey, b.mr->lkey, b.mr->rkey};
        rig_wqe wqe = plain(row->kind);
        rig_store(wqe.bytes + row->byte, row->bytes, values[row->key]);
        expect_failure(wqe, row->syndrome);
    }
}

static void keys_allow_only_their_access(void **state)
{
    (void)state;
    static const struct {
        kind kind;
        unsigned local, remote;
        int syndrome;
    } rows[] = {
        {READ, 0, ALL_ACCESS, 0x04},
        {ADD, 0, ALL_ACCESS, 0x04},
        {WRITE, 0, ALL_ACCESS & ~IBV_ACCESS_REMOTE_WRITE, 0x13},
        {READ, ALL_ACCESS, ALL_ACCESS & ~IBV_ACCESS_REMOTE_READ, 0x13},
        {ADD, ALL_ACCESS, ALL_ACCESS & ~IBV_ACCESS_REMOTE_ATOMIC, 0x13},
    };
    for (__typeof__(&rows[0]) row = rows; row < rows + ROWS(rows); row++) {
        start_pair((model_profile){0}, 0);
        register_again(&a, a.data, row->local);
        register_again(&b, b.data, row->remote);
        expect_failure(plain(row->kind), row->syndrome);
    }
}

static void responder_answers_a_read_before_it_stops(void **state)
{
    for (uint64_t seed = 1; seed <= 16; seed++) {
        start_pair((model_profile){0}, seed);
        memset(b.data, 1, 8);
        rig_place(&a, rig_with_flags(rig_read(&a, 0, &b, 0, 8), 0));
        assert_int_equal(rig_run(&a, rig_write(&a, 8, &b, RIG_DATA_BYTES, 8)), 0x13);
        assert_int_equal(word_at(&a, 0), word_at(&b, 0));
        stop(state);
    }
}

static void write_gathers_its_segments_or_has_none(void **state)
{
    (void)state;
    start_pair((model_profile){0}, 0);
    memcpy(a.data, "second first ", 14);
    rig_wqe wqe = rig_write(&a, 7, &b, 0, 6), second = rig_write(&a, 0, &b, 0, 6);
    memcpy(wqe.bytes + 48, second.bytes + 32, 16);
    wqe.bytes[7] = 2;
    assert_int_equal(rig_run(&a, wqe), 0);
    assert_int_equal(word_at(&b, 0), 0);
    wqe.bytes[7] = 4;
    assert_int_equal(rig_run(&a, wqe), 0);
    assert_string_equal((char *)b.data, "first second");
}

static void atomics_compute_and_return_the_old_value(void **state)
{
    (void)state;
    static const uint64_t old = 0x1111222233ff44ff;
    static const struct {
        uint8_t opcode, opmod, bytes;
        uint64_t operands[4], expected;
    } rows[] = {
        {0x11, 0, 8, {5, 0x1111222233ff44ff}, 5},
        {0x11, 0, 8, {5, 0x1111222233ff44fe}, 0x1111222233ff44ff},
        {0x15, 9, 8, {0x0100000000010001}, 0x1211222234004500},
        {0x15, 9, 8, {0x0100000000010001, 0x80}, 0x1211222234004400},
        {0x15, 8, 4, {0xffff, UINT32_MAX}, 0x1111222233ffbb00},
        {0x14, 8, 4, {0xabcd, 0xff, 0xff00, 0xff}, 0x1111222233ffabff},
        {0x14, 8, 4, {0xabcd, 0xfe, 0xff00, 0xff}, 0x1111222233ff44ff},
        {0x14,
         9,
         8,
         {0x77ull << 56, 0x11ull << 48, 0xffull << 56, 0xffull << 48},
         0x7711222233ff44ff},
        {0x14,
         9,
         8,
         {0x77ull << 56, 0x12ull << 48, 0xffull << 56, 0xffull << 48},
         0x1111222233ff44ff},
    };
    start_pair((model_profile){0}, 0);
    for (__typeof__(&rows[0]) row = rows; row < rows + ROWS(rows); row++) {
        bool is_long = row->opcode == 0x14 && row->bytes == 8;
        rig_wqe blocks[2] = {rig_fetch_add(&a, 0, &b, 0, 0)};
        uint8_t *raw = (uint8_t *)blocks;
        raw[0] = row->opmod;
        raw[3] = row->opcode;
        raw[7] += is_long;
        rig_store(raw + 48, 4, row->bytes);
        memcpy(raw + 64, raw + 48, 16);
        for (size_t i = 0; i < (row->opcode == 0x14 ? 4 : 2); i++)
            rig_store(raw + 32 + i * row->bytes, row->bytes, row->operands[i]);
        memcpy(b.data, &old, sizeof old);
        memset(a.data, 0, sizeof old);
        rig_place_long(&a, blocks, 1 + is_long);
        assert_int_equal(run_placed(&a), 0);
        assert_int_equal(word_at(&b, 0), row->expected);
        assert_int_equal(word_at(&a, 0), row->bytes == 8 ? old : htobe32((uint32_t)old));
    }
}

/* Two QPs add to one word, the second through `adapter`. */
static uint64_t count_lost_adds(int adapter)
{
    enum { ROUNDS = 100, BATCH = RIG_DEPTH };
    start_pair((model_profile){0}, 8);
    assert_true(rig_open_pair(&c, 0, &d, adapter));
    register_again(&d, b.data, ALL_ACCESS);
    for (int round = 0; round < ROUNDS; round++) {
        model_pause(0, true);
        for (int i = 0; i < BATCH; i++) {
            rig_post(&a, rig_fetch_add(&a, 0, &b, 0, 1));
            rig_post(&c, rig_fetch_add(&c, 0, &d, 0, 1));
        }
        model_pause(0, false);
        assert_int_equal(rig_wait(&a, RIG_TIMEOUT_MS), 0);
        assert_int_equal(rig_wait(&c, RIG_TIMEOUT_MS), 0);
    }
    uint64_t lost = 2 * ROUNDS * BATCH - word_at(&b, 0);
    stop(NULL);
    return lost;
}

static void atomics_exclude_each_other_only_on_one_adapter(void **state)
{
    (void)state;
    assert_int_equal(count_lost_adds(1), 0);
    assert_int_not_equal(count_lost_adds(0), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(bad_segments_complete_with_their_syndromes),
        TEST(keys_allow_only_their_access),
        TEST(responder_answers_a_read_before_it_stops),
        TEST(write_gathers_its_segments_or_has_none),
        TEST(atomics_compute_and_return_the_old_value),
        TEST(atomics_exclude_each_other_only_on_one_adapter),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
