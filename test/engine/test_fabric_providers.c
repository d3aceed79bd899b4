/* The fabric engine on imitations of efa, cxi and verbs. CPU ranks stand in for GPU ranks. */
#include <errno.h>
#include <stdlib.h>

#include "base/os.h"
#include "comm/comm.h"
#include "support/fabric_worlds.h"
#include "support/stderr_capture.h"

#define NO_RMA "GPU data goes through pinned memory"

enum { COUNTS_BYTES = 64, ROUNDS = 20 };

static const picky_site efa = {PICKY_EFA, .major = 2, .minor = 6},
                        cxi = {PICKY_CXI, .major = 2, .minor = 6};

static struct {
    wb_memory_kind kind;
    bool before_hopper;
} gpu;

static const char *logged; /* by the latest world */

static wb_memory_kind stand_in_kind(const wb_platform *platform)
{
    (void)platform;
    return gpu.kind;
}

static bool stand_in_order(const wb_platform *platform)
{
    (void)platform;
    return !gpu.before_hopper;
}

static picky_counters assert_site(picky_site site, world setup, void (*rank_main)(world_rank *rank))
{
    const wb_platform_ops real = wb_cpu_platform_ops;
    wb_cpu_platform_ops.memory_kind = stand_in_kind;
    wb_cpu_platform_ops.orders_adapter_writes = stand_in_order;
    picky_imitate(site);
    capture_stderr();
    const world_outcome outcome = picky_world_run(&setup, 1, rank_main);
    logged = release_stderr();
    wb_cpu_platform_ops = real;
    assert_string_equal(outcome.failure, "");
    return picky_read_counters();
}

static int use_a_hopper_on_pcie(void **state)
{
    (void)state;
    gpu.kind = WB_MEMORY_GPU;
    gpu.before_hopper = false;
    return 0;
}

/* As an MoE dispatch does: long puts and a short one, and then a signal. */
static void dispatch(world_rank *rank)
{
    const int peer = 1 - rank->rank;
    const wb_link link = link_to(rank, peer, 0);
    fill_outbox(rank);
    for (size_t round = 0; round < ROUNDS; round++) {
        const size_t counts = round * LONG_BYTES, tokens = counts + SHORT_BYTES;
        expect_ok(put_part(rank, link, tokens, LONG_BYTES - SHORT_BYTES));
        expect_ok(put_part(rank, link, counts, COUNTS_BYTES));
        expect_ok(wb_signal(link, nth_signal(rank, 0), WB_ADD, 1));
        expect_ok(wb_wait(link, nth_signal(rank, 0), round + 1, NULL, WB_THREAD));
        expect(inbox_has(rank, peer, counts, COUNTS_BYTES) &&
               inbox_has(rank, peer, tokens, LONG_BYTES - SHORT_BYTES));
    }
}

static picky_counters assert_rma(picky_site site)
{
    const picky_counters seen = assert_site(site, fabric_world(2), dispatch);
    assert_true(seen.written_bytes > LONG_BYTES * ROUNDS);
    assert_string_equal(logged, "");
    return seen;
}

static void assert_no_rma(picky_site site, const char *reason)
{
    assert_int_equal(assert_site(site, fabric_world(2), dispatch).writes, 0);
    assert_int_equal(count_occurrences(logged, NO_RMA), 1);
    assert_int_equal(count_occurrences(logged, reason), 1);
}

static void efa_is_asked_for_a_version_that_has_gpu_rdma(void **state)
{
    (void)state;
    assert_rma(efa);
    assert_rma((picky_site){PICKY_EFA, .major = 1, .minor = 18});
}

static void an_older_efa_has_rma_only_if_its_variable_is_set(void **state)
{
    (void)state;
    const picky_site old = {PICKY_EFA, .major = 1, .minor = 17};
    assert_no_rma(old, "FI_EFA_USE_DEVICE_RDMA=1");
    setenv("FI_EFA_USE_DEVICE_RDMA", "1", 1);
    assert_rma(old);
    unsetenv("FI_EFA_USE_DEVICE_RDMA");
}

static void a_provider_that_may_call_cuda_gets_no_gpu_memory(void **state)
{
    (void)state;
    assert_no_rma((picky_site){PICKY_CXI, .major = 1, .minor = 22, .lacks_gdrcopy = true},
                  "libfabric 2.0");
    assert_no_rma((picky_site){PICKY_CXI, .major = 2, .minor = 6, .lacks_gdrcopy = true},
                  "GDRCopy");
    assert_no_rma((picky_site){PICKY_EFA, .major = 2, .minor = 6, .lacks_gpudirect = true},
                  "GPUDirect RDMA");
    assert_rma(cxi);
}

static void a_gpu_rank_without_rma_is_told_why_unless_it_asked_for_that(void **state)
{
    (void)state;
    world staged = fabric_world(2);
    staged.settings[0] = "WB_FABRIC_RMA=0";
    assert_site((picky_site){PICKY_CXI, .major = 2, .minor = 6, .lacks_cudart = true}, staged,
                dispatch);
    assert_string_equal(logged, "");
    assert_no_rma((picky_site){PICKY_EFA, .major = 2, .minor = 6, .lacks_cudart = true},
                  "libcudart.so");
    /* Another release than above, since a process gives each warning once. */
    assert_no_rma((picky_site){PICKY_CXI, .major = 2, .minor = 5, .lacks_cudart = true},
                  "libcudart.so");
    assert_no_rma((picky_site){PICKY_VERBS, .major = 2, .minor = 6}, "keys that can be guessed");
}

static void messages_draw_no_receipt_from_efa(void **state)
{
    (void)state;
    gpu.kind = WB_MEMORY_HOST;
    assert_int_equal(assert_rma(efa).receipts, 0);
}

static void put_and_flush(world_rank *rank)
{
    fill_outbox(rank);
    send_part(rank, 1 - rank->rank, 0, 0, LONG_BYTES);
    world_meet(rank);
    expect(inbox_has(rank, 1 - rank->rank, 0, LONG_BYTES));
}

static void get(world_rank *rank)
{
    fill_outbox(rank);
    world_meet(rank);
    const uint64_t reads = picky_read_counters().reads;
    world_meet(rank);
    fetch_part(rank, 1 - rank->rank, 0, 0, LONG_BYTES);
    expect(picky_read_counters().reads == reads);
}

static void assert_that_news_follows_data(void)
{
    picky_site site = cxi;
    site.writes_linger = true;
    const picky_counters seen = assert_rma(site);
    assert_true(seen.reads < seen.writes); /* one for all the puts before a signal */
    assert_site(site, fabric_world(2), put_and_flush);
    assert_site(site, fabric_world(2), get);
}

static void news_follows_data_on_a_gpu_with_two_paths(void **state)
{
    (void)state;
    gpu.kind = WB_MEMORY_COHERENT_GPU;
    assert_that_news_follows_data();
}

static void news_follows_data_before_hopper(void **state)
{
    (void)state;
    gpu.before_hopper = true;
    assert_that_news_follows_data();
}

static void a_gpu_that_keeps_order_is_not_read_back(void **state)
{
    (void)state;
    assert_int_equal(assert_rma(cxi).reads, 0);
}

/* Enough for four a rank, beside whatever GPUs this machine has. */
static const picky_site many_efas = {PICKY_EFA, .major = 2, .minor = 6, .adapters = 64};

static void dispatch_and_get(world_rank *rank)
{
    dispatch(rank);
    world_meet(rank);
    fetch_part(rank, 1 - rank->rank, 1, 0, BOX_BYTES);
    expect_ok(wb_free(rank->comm, rank->buffer));
}

static void name_one_adapter_on_one_rank(world_rank *rank)
{
    if (rank->rank == 1)
        world_add_setting(rank, "WB_HCA==picky5");
    expect_ok(wb_comm_create(&rank->options, &rank->comm));
    expect_ok(wb_alloc(rank->comm, BOXES_END, &rank->buffer));
    dispatch_and_get(rank);
}

static void a_gpu_rank_spreads_its_rma_over_four_efa_adapters(void **state)
{
    (void)state;
    world setup = fabric_world(2);
    picky_site site = many_efas;
    setup.channels = 2;
    assert_int_equal(assert_site(site, setup, dispatch_and_get).writing_adapters, 2 * 4);
    site.most_endpoints = 3;
    assert_int_equal(assert_site(site, setup, dispatch_and_get).writing_adapters, 2 * 3);
    assert_non_null(strstr(logged, "does without an adapter"));
    setup.bare = true;
    assert_int_equal(assert_site(many_efas, setup, name_one_adapter_on_one_rank).writing_adapters,
                     2);
}

static void other_providers_and_cpu_ranks_keep_to_one_adapter(void **state)
{
    (void)state;
    picky_site site = many_efas;
    site.model = PICKY_CXI;
    assert_int_equal(assert_rma(site).writing_adapters, 2);
    gpu.kind = WB_MEMORY_HOST;
    assert_int_equal(assert_rma(many_efas).writing_adapters, 2);
}

static void each_adapter_that_wrote_reads_back(void **state)
{
    (void)state;
    picky_site site = many_efas;
    site.writes_linger = true;
    gpu.kind = WB_MEMORY_COHERENT_GPU;
    assert_int_equal(assert_rma(site).writing_adapters, 2 * 4);
}

/* Rank 0 is left with its first, third and fourth adapters, and rank 1 with its first and last. */
static void start_with_gaps(world_rank *rank)
{
    picky_refuse_endpoints(rank->rank == 0 ? 0x2 : 0x6);
    expect_ok(wb_comm_create(&rank->options, &rank->comm));
    expect_ok(wb_alloc(rank->comm, BOXES_END, &rank->buffer));
    dispatch(rank);
}

static void ranks_with_different_adapters_use_as_many_as_both_have(void **state)
{
    (void)state;
    world setup = fabric_world(2);
    picky_site site = many_efas;
    setup.bare = true;
    gpu.kind = WB_MEMORY_COHERENT_GPU;
    assert_int_equal(assert_site(site, setup, start_with_gaps).writing_adapters, 2 * 2);
    site.writes_linger = true;
    assert_int_equal(assert_site(site, setup, start_with_gaps).writing_adapters, 2 * 2);
}

static void signal_behind_a_slow_adapter(world_rank *rank)
{
    const wb_link link = link_to(rank, 1 - rank->rank, 0);
    if (rank->rank == 0) {
        fill_outbox(rank);
        picky_set_faults(rank, (picky_faults){.peer = 1, .hold_writes = true, .first_adapter = 3});
        expect_ok(put_part(rank, link, 0, BOX_BYTES));
        expect_ok(wb_signal(link, nth_signal(rank, 0), WB_SET, 1));
        expect_eventually(picky_read_counters().held);
        for (int i = 0; i < 16; i++) { /* time for the other adapters to finish */
            expect_ok(wb_put64(link_to(rank, 1, 1), nth_signal(rank, 1), 1));
            expect_ok(wb_flush(link_to(rank, 1, 1), WB_THREAD));
        }
    }
    world_meet(rank);
    uint64_t seen = 0;
    expect_ok(wb_test(link, nth_signal(rank, 0), &seen));
    expect(seen == 0);
    world_meet(rank);
    picky_set_faults(rank, (picky_faults){0});
    if (rank->rank == 1) {
        expect_ok(wb_wait(link, nth_signal(rank, 0), 1, NULL, WB_THREAD));
        expect(inbox_has(rank, 0, 0, BOX_BYTES));
    }
    world_meet(rank);
}

static void register_on_some_adapters_only(world_rank *rank)
{
    picky_set_faults(rank,
                     (picky_faults){.fail_registrations = rank->rank == 1, .first_adapter = 2});
    expect_ok(wb_alloc(rank->comm, BOXES_END, &rank->buffer));
    dispatch_and_get(rank);
}

static void one_slow_or_refusing_adapter_spoils_no_data(void **state)
{
    (void)state;
    world setup = fabric_world(2);
    setup.channels = 2;
    assert_site(many_efas, setup, signal_behind_a_slow_adapter);
    assert_true(assert_site(many_efas, setup, register_on_some_adapters_only).written_bytes <
                LONG_BYTES);
    assert_non_null(strstr(logged, "cannot register it"));
}

/* Rank 0's put and signal, on a link that `faults` must end. */
static void expect_failure(world_rank *rank, int channel, picky_faults faults, const char *words)
{
    const wb_link link = link_to(rank, 1, channel);
    faults.peer = 1;
    picky_set_faults(rank, faults);
    world_pause_engine(rank, true);
    expect_ok(put_part(rank, link, 0, LONG_BYTES));
    expect_ok(wb_signal(link, nth_signal(rank, 0), WB_ADD, 1));
    world_pause_engine(rank, false);
    expect_link_to_fail(rank, link, words);
}

static void fail_the_read_back(world_rank *rank)
{
    if (rank->rank == 0)
        expect_failure(rank, 0, (picky_faults){.fail_next = PICKY_READ}, PICKY_OWN_WORDS);
    world_meet(rank);
    expect(is_zero(words_of(rank, 0), WB_SIGNAL_BYTES));
}

static void no_signal_follows_a_read_back_that_failed(void **state)
{
    (void)state;
    gpu.kind = WB_MEMORY_COHERENT_GPU;
    assert_site(cxi, fabric_world(2), fail_the_read_back);
}

/* libfabric's error numbers are errno's. */
static void fail_in_three_ways(world_rank *rank)
{
    if (rank->rank != 0)
        return;
    expect_failure(rank, 0,
                   (picky_faults){.fail_next = PICKY_SEND, .fail_at_once = true, .error = ENOMEM},
                   "Cannot allocate memory (see ulimit -l)");
    expect(!strstr(wb_last_error(), "does not answer"));
    expect_failure(rank, 1, (picky_faults){.fail_next = PICKY_WRITE, .error = EINVAL},
                   "Invalid argument; " PICKY_OWN_WORDS);
    expect(!strstr(wb_last_error(), "does not answer"));
    expect_failure(rank, 2, (picky_faults){.fail_next = PICKY_WRITE, .error = EHOSTUNREACH},
                   "the peer does not answer");
    expect_words("No route to host");
}

static void a_providers_error_is_reported_as_itself(void **state)
{
    (void)state;
    world setup = fabric_world(2);
    setup.channels = 4;
    gpu.kind = WB_MEMORY_HOST;
    assert_site(efa, setup, fail_in_three_ways);
}

static void fail_a_reply(world_rank *rank)
{
    const wb_link link = link_to(rank, 1, 0);
    if (rank->rank == 1)
        picky_set_faults(rank, (picky_faults){.fail_next = PICKY_SEND, .error = ENOMEM});
    world_meet(rank);
    if (rank->rank == 0) {
        expect_ok(wb_signal(link, nth_signal(rank, 0), WB_ADD, 1));
        expect_eventually(strstr(captured_stderr(), "cannot answer rank 0: Cannot allocate"));
        expect_ok(wb_signal(link, nth_signal(rank, 0), WB_ADD, 1));
        expect_link_to_fail(rank, link, "remote operation error");
    }
}

static void a_rank_that_cannot_answer_says_why(void **state)
{
    (void)state;
    gpu.kind = WB_MEMORY_HOST;
    assert_site(efa, fabric_world(2), fail_a_reply);
}

static void fail_to_listen(world_rank *rank)
{
    if (rank->rank == 1)
        picky_set_faults(rank, (picky_faults){.refuse_a_receive = true,
                                              .fail_a_receive = true,
                                              .fail_a_poll = true,
                                              .error = ENOMEM});
    world_meet(rank);
    dispatch(rank);
}

static void errors_that_belong_to_no_link_are_logged(void **state)
{
    (void)state;
    assert_site(efa, fabric_world(2), fail_to_listen);
    assert_non_null(strstr(logged, "cannot post a receive"));
    assert_non_null(strstr(logged, "cannot read completions"));
    assert_non_null(strstr(logged, "cannot receive a message"));
    assert_int_equal(count_occurrences(logged, "Cannot allocate memory (see ulimit -l)"), 3);
    assert_int_equal(count_occurrences(logged, PICKY_OWN_WORDS), 1);
}

static void fail_to_enable(world_rank *rank)
{
    expect_error(wb_comm_create(&rank->options, &rank->comm), WB_ERR_NOMEM,
                 "libfabric's verbs;picky provider cannot open picky");
    expect_words("fi_enable failed: Cannot allocate memory (see ulimit -l)");
    expect_words("FI_LOG_LEVEL=warn");
}

static void a_failed_start_names_the_provider_and_the_adapter(void **state)
{
    (void)state;
    world setup = fabric_world(2);
    setup.bare = true;
    assert_site((picky_site){PICKY_VERBS, .enable_error = ENOMEM}, setup, fail_to_enable);
}

static void expect_the_first_adapter(world_rank *rank)
{
    expect(strstr(rank->comm->engine->summary, "on picky0;"));
}

static void insist_on_an_adapter_each(world_rank *rank)
{
    world_add_setting(rank, rank->rank ? "WB_HCA=picky1" : "WB_HCA=picky0");
    expect_error(wb_comm_create(&rank->options, &rank->comm), WB_ERR_MISMATCH, "WB_HCA");
    expect_words("picky0 (127.0.0.1)");
    expect_words("picky1 (fe80::1)");
}

static void a_port_without_an_address_is_passed_over(void **state)
{
    (void)state;
    const picky_site site = {PICKY_VERBS, .second_adapter_lacks_address = true};
    world setup = fabric_world(2);
    gpu.kind = WB_MEMORY_HOST;
    assert_site(site, setup, expect_the_first_adapter);
    assert_string_equal(logged, "");
    setup.bare = true;
    assert_site(site, setup, insist_on_an_adapter_each);
}

static void roce_settings_that_have_no_effect_are_named(void **state)
{
    (void)state;
    static const char *const settings[][2] = {{"WB_GID_INDEX=0", "ignores WB_GID_INDEX"},
                                              {"WB_TRAFFIC_CLASS=106", "ignores WB_TRAFFIC_CLASS"},
                                              {"WB_SERVICE_LEVEL=3", "ignores WB_SERVICE_LEVEL"}};
    world setup = fabric_world(2);
    gpu.kind = WB_MEMORY_HOST;
    for (size_t i = 0; i < WB_COUNT(settings); i++) {
        setup.settings[0] = settings[i][0];
        assert_site((picky_site){.model = PICKY_VERBS}, setup, put_and_flush);
        assert_int_equal(count_occurrences(logged, "ignores"), 1);
        assert_int_equal(count_occurrences(logged, settings[i][1]), 1);
    }
}

#define SITE_TEST(test) cmocka_unit_test_setup(test, use_a_hopper_on_pcie)

int main(void)
{
    const struct CMUnitTest tests[] = {
        SITE_TEST(efa_is_asked_for_a_version_that_has_gpu_rdma),
        SITE_TEST(an_older_efa_has_rma_only_if_its_variable_is_set),
        SITE_TEST(a_provider_that_may_call_cuda_gets_no_gpu_memory),
        SITE_TEST(a_gpu_rank_without_rma_is_told_why_unless_it_asked_for_that),
        SITE_TEST(messages_draw_no_receipt_from_efa),
        SITE_TEST(news_follows_data_on_a_gpu_with_two_paths),
        SITE_TEST(news_follows_data_before_hopper),
        SITE_TEST(a_gpu_that_keeps_order_is_not_read_back),
        SITE_TEST(a_gpu_rank_spreads_its_rma_over_four_efa_adapters),
        SITE_TEST(other_providers_and_cpu_ranks_keep_to_one_adapter),
        SITE_TEST(each_adapter_that_wrote_reads_back),
        SITE_TEST(ranks_with_different_adapters_use_as_many_as_both_have),
        SITE_TEST(one_slow_or_refusing_adapter_spoils_no_data),
        SITE_TEST(no_signal_follows_a_read_back_that_failed),
        SITE_TEST(a_providers_error_is_reported_as_itself),
        SITE_TEST(a_rank_that_cannot_answer_says_why),
        SITE_TEST(errors_that_belong_to_no_link_are_logged),
        SITE_TEST(a_failed_start_names_the_provider_and_the_adapter),
        SITE_TEST(a_port_without_an_address_is_passed_over),
        SITE_TEST(roce_settings_that_have_no_effect_are_named)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
