/* Copy batches leave memory as their copies and updates would, made one by one. */
#include "engine/proxy/copy_batch.h"
#include "support/cmocka_all.h"

static wb_platform platform;
static wb_helper helper;
static wb_copy_batch batch;

static int open_batch(void **state)
{
    (void)state;
    batch = (wb_copy_batch){0};
    return wb_platform_open(WB_DEVICE_CPU, 0, &platform) ||
           wb_helper_open(&helper, &platform, -1, 1, false) ||
           wb_copy_batch_open(&batch, &helper, 0, false);
}

static int close_batch(void **state)
{
    (void)state;
    wb_copy_batch_close(&batch);
    wb_helper_close(&helper);
    platform.ops->close(&platform);
    return 0;
}

static uint32_t update(wb_store store, bool adds)
{
    return wb_copy_batch_update(&batch, store,
                                (wb_update){.kind = adds ? WB_REQUEST_ADD : WB_REQUEST_SET});
}

static void adds_and_sets_to_one_word_share_a_batch(void **state)
{
    (void)state;
    uint64_t words[2] = {100, 100};
    const uint32_t number = batch.number;
    for (int i = 0; i < WB_COPY_LIST_LENGTH; i++) /* the second word is set half way */
        assert_int_equal(update((wb_store){&words[i % 2], 1, 8}, i != WB_COPY_LIST_LENGTH / 2 - 1),
                         8);
    assert_int_equal(update((wb_store){words, 1, 8}, true), 0);
    assert_false(wb_copy_batch_has_finished(&batch, number));
    assert_true(wb_copy_batch_advance(&batch));
    assert_true(wb_copy_batch_has_finished(&batch, number));
    assert_int_equal(words[0], 100 + WB_COPY_LIST_LENGTH / 2);
    assert_int_equal(words[1], 1 + WB_COPY_LIST_LENGTH / 4);
    assert_false(wb_copy_batch_advance(&batch));
}

static void an_add_sees_an_earlier_copy_to_its_word(void **state)
{
    (void)state;
    const uint64_t source = 40;
    uint64_t word = 7;
    assert_int_equal(wb_copy_batch_copy(&batch, &word, &source, 8), 8);
    assert_int_equal(update((wb_store){&word, 2, 8}, true), 8);
    wb_copy_batch_drain(&batch);
    assert_int_equal(word, 42);
}

static void each_atomic_of_a_batch_fetches_what_the_one_before_left(void **state)
{
    (void)state;
    uint32_t words[2] = {0xfffffffe, 77};
    uint64_t old[4];
    const struct {
        wb_request_kind kind;
        uint64_t expected, value, old;
    } steps[] = {{WB_REQUEST_FETCH_ADD, 0, 3, 0xfffffffe},
                 {WB_REQUEST_COMPARE_SWAP, 2, 50, 1},
                 {WB_REQUEST_COMPARE_SWAP, 1, 60, 1},
                 {WB_REQUEST_FETCH_ADD, 0, 0, 60}};
    for (int i = 0; i < 4; i++)
        assert_int_equal(
            wb_copy_batch_update(&batch, (wb_store){words, steps[i].value, 4},
                                 (wb_update){steps[i].kind, steps[i].expected, &old[i]}),
            4);
    wb_copy_batch_drain(&batch);
    for (int i = 0; i < 4; i++)
        assert_int_equal(old[i], steps[i].old);
    assert_true(words[0] == 60 && words[1] == 77);
}

/* A store to the constant would end the test. */
static void an_atomic_that_changes_nothing_stores_nothing(void **state)
{
    (void)state;
    static const uint64_t constant = 5;
    uint64_t old[2] = {0};
    wb_copy_batch_update(&batch, (wb_store){(void *)&constant, 9, 8},
                         (wb_update){WB_REQUEST_COMPARE_SWAP, 0, &old[0]});
    wb_copy_batch_update(&batch, (wb_store){(void *)&constant, 0, 8},
                         (wb_update){WB_REQUEST_FETCH_ADD, 0, &old[1]});
    wb_copy_batch_drain(&batch);
    assert_true(old[0] == 5 && old[1] == 5);
}

static void a_full_list_of_copies_takes_more_once_it_has_run(void **state)
{
    (void)state;
    char from[WB_COPY_LIST_LENGTH + 1], to[sizeof from] = {0};
    memset(from, 'x', sizeof from);
    for (int i = 0; i <= WB_COPY_LIST_LENGTH; i++)
        assert_int_equal(wb_copy_batch_copy(&batch, &to[i], &from[i], 1), i < WB_COPY_LIST_LENGTH);
    assert_true(wb_copy_batch_advance(&batch));
    assert_int_equal(wb_copy_batch_copy(&batch, &to[WB_COPY_LIST_LENGTH], from, 1), 1);
    wb_copy_batch_drain(&batch);
    assert_memory_equal(to, from, sizeof from);
}

static void after_an_abort_no_word_follows_a_copy_and_nothing_counts_as_finished(void **state)
{
    (void)state;
    const uint64_t source = 40;
    uint64_t data = 0, signal = 0;
    uint32_t aborted = 0;
    wb_tally tally = {0};
    batch.aborted = &aborted;
    assert_int_equal(wb_copy_batch_copy(&batch, &data, &source, 8), 8);
    assert_int_equal(update((wb_store){&signal, 1, 8}, false), 8);
    wb_tally_joins_batch(&tally, &batch);
    aborted = 1;
    wb_copy_batch_drain(&batch);
    assert_false(wb_tally_advance(&tally, &batch, 2));
    assert_int_equal(signal, 0);
}

static void a_cut_leaves_out_the_words_of_its_link_alone(void **state)
{
    (void)state;
    const uint64_t source = 40;
    uint64_t data = 0, signals[2] = {0, 0};
    uint32_t cuts[2] = {0, 0};
    assert_int_equal(wb_copy_batch_copy(&batch, &data, &source, 8), 8);
    for (int i = 0; i < 2; i++)
        assert_int_equal(
            wb_copy_batch_set_unless_cut(&batch, (wb_store){&signals[i], 1, 8}, &cuts[i]), 8);
    cuts[0] = 1;
    wb_copy_batch_drain(&batch);
    assert_int_equal(signals[0], 0);
    assert_int_equal(signals[1], 1);
}

/* A choice is an add or a set, of the whole word or of either half. */
static void every_short_chain_of_mixed_widths_ends_right(void **state)
{
    (void)state;
    enum { CHOICES = 6, LENGTH = 5, CHAINS = CHOICES * CHOICES * CHOICES * CHOICES * CHOICES };
    for (int chain = 0; chain < CHAINS; chain++) {
        uint64_t word = 0xfedcba98f6543210, expected = word;
        for (int step = 0, rest = chain; step < LENGTH; step++, rest /= CHOICES) {
            const int part = rest % CHOICES / 2, offset = part == 2 ? 4 : 0;
            const bool adds = rest % 2;
            const uint32_t bytes = part ? 4 : 8;
            const uint64_t value =
                (0xe0000001d0000003 + (uint64_t)step) >> (64 - 8 * bytes); /* carries */
            const wb_store store = {(char *)&word + offset, value, bytes};
            if (!update(store, adds)) {
                assert_true(wb_copy_batch_advance(&batch));
                assert_int_equal(update(store, adds), bytes);
            }
            uint64_t result = 0;
            memcpy(&result, (char *)&expected + offset, adds ? bytes : 0);
            result += value;
            memcpy((char *)&expected + offset, &result, bytes);
        }
        wb_copy_batch_drain(&batch);
        assert_int_equal(word, expected);
    }
}

int main(void)
{
#define TEST(name) cmocka_unit_test_setup_teardown(name, open_batch, close_batch)
    const struct CMUnitTest tests[] = {
        TEST(adds_and_sets_to_one_word_share_a_batch),
        TEST(an_add_sees_an_earlier_copy_to_its_word),
        TEST(each_atomic_of_a_batch_fetches_what_the_one_before_left),
        TEST(an_atomic_that_changes_nothing_stores_nothing),
        TEST(a_full_list_of_copies_takes_more_once_it_has_run),
        TEST(after_an_abort_no_word_follows_a_copy_and_nothing_counts_as_finished),
        TEST(a_cut_leaves_out_the_words_of_its_link_alone),
        TEST(every_short_chain_of_mixed_widths_ends_right)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
