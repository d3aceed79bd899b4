/* WB_CONNECT=rail, wb_comm_connect, and what the table of links costs. */
#include <sys/resource.h>

#include "support/link_cost.h"
#include "support/watch.h"
#include "support/worlds.h"

enum { DATA = 4096, WORDS = 64, BYTES = 1 << 16 };

/* values: the peer, and the number of the greeting. */
KERNEL(greet)
{
    const int peer = (int)k.values[0], channels = wb_channels(k.ctx);
    const size_t theirs = 2 * DATA + (size_t)peer * WORDS * 8;
    for (size_t i = 0; i < WORDS; i++)
        words_at(k, DATA)[i] = pattern(k.values[1], i + (size_t)k.rank);
    for (int channel = 0; channel < channels; channel++)
        CHECK_OK(wb_put_signal(wb_link_to(k.ctx, peer, channel),
                               wb_at(k.buffer, 2 * DATA + (size_t)k.rank * WORDS * 8),
                               wb_at(k.buffer, DATA), WORDS * 8, signal_at(k, k.rank), WB_ADD, 1,
                               WB_THREAD));
    CHECK_OK(wb_wait(wb_link_to(k.ctx, peer, 0), signal_at(k, peer),
                     k.values[1] * (uint64_t)channels, NULL, WB_THREAD));
    for (size_t i = 0; i < WORDS; i++)
        CHECK(words_at(k, theirs)[i] == pattern(k.values[1], i + (size_t)peer));
    CHECK_OK(wb_flush_all(k.ctx, WB_THREAD));
}

KERNEL(flush_until_told)
{
    while (!wb_load32(&k.report->go) && !kernel_has_failed(k))
        CHECK_OK(wb_flush_all(k.ctx, WB_THREAD));
}

/* values: the peer, and the status wanted. */
KERNEL(draw_a_ticket)
{
    const wb_link link = wb_link_to(k.ctx, (int)k.values[0], 1);
    CHECK(wb_fetch_add64(link, signal_at(k, 8), 1, signal_at(k, 9)) == (wb_status)k.values[1]);
    CHECK_OK(wb_flush(link, WB_THREAD));
}

KERNEL(fail_to_reach)
{
    const wb_link link = wb_link_to(k.ctx, (int)k.values[0], 1);
    CHECK(wb_signal(link, signal_at(k, 0), WB_ADD, 1) == WB_ERR_ARG);
    CHECK(wb_wait(link, signal_at(k, 7), 1, NULL, WB_THREAD) == WB_ERR_ARG);
    CHECK(wb_alive(k.ctx, (int)k.values[0]));
}

/* Hosts "aabb": a rank maps rank ^ 1, shares a rail with rank ^ 2, and has no link to rank ^ 3. */
static void connect_across_rails(world_rank *rank)
{
    const int mate = rank->rank ^ 2, far = rank->rank ^ 3, some[] = {far, mate, rank->rank, far};
    const int near = rank->rank ^ 1;
    kernels_report(rank);
    world_meet(rank);
    expect(wb_comm_connected(rank->comm, mate) && wb_comm_connected(rank->comm, rank->rank ^ 1));
    expect(!wb_comm_connected(rank->comm, far) && !wb_comm_connected(rank->comm, 4));
    expect(wb_comm_route(rank->comm, far) == WB_ROUTE_QUEUED);
    RUN(rank, greet, 1, 1, (uint64_t)mate, 1);
    RUN(rank, fail_to_reach, 1, 1, (uint64_t)far);
    expect_error(wb_comm_status(rank->comm), WB_ERR_ARG, "wb_comm_connect");
    expect_ok(wb_comm_clear_status(rank->comm));
    expect_error(wb_comm_connect(rank->comm, (const int *)&rank->nranks, 1), WB_ERR_ARG,
                 "4 is not");
    world_meet(rank);

    if (rank->rank == 0) { /* its peer has yet to ask */
        expect_ok(wb_comm_set_timeouts(rank->comm, SHORT_MS, 0));
        expect_error(wb_comm_connect(rank->comm, &far, 1), WB_ERR_TIMEOUT, "rank 3");
        expect(strstr(wb_last_error(), "must name this rank too"));
        expect(!wb_comm_connected(rank->comm, far));
        expect_ok(wb_comm_set_timeouts(rank->comm, LONG_MS, 0));
    }
    world_meet(rank);
    if (!rank->setup->gpu) /* a GPU's ranks share a context, in which CUDA calls wait for kernels */
        START(rank, flush_until_told, 1, 1, 0);
    expect_ok(wb_comm_connect(rank->comm, some, 4));
    wb_store32(&kernels_report(rank)->go, 1);
    kernels_finish(rank);
    expect_ok(wb_comm_connect(rank->comm, some, 1)); /* needs no answer now */
    world_meet(rank);
    RUN(rank, greet, 1, 1, (uint64_t)far, 1);
    RUN(rank, draw_a_ticket, 1, 1, (uint64_t)rank->rank, WB_OK);
    RUN(rank, draw_a_ticket, 1, 1, (uint64_t)near, WB_ERR_ARG);
    expect_error(wb_comm_status(rank->comm), WB_ERR_ARG, "both ranks must call wb_comm_connect");
    world_meet(rank);
    expect_ok(wb_comm_connect(rank->comm, &near, 1));
    world_meet(rank);
    expect_ok(wb_comm_regroup(rank->comm, 0));
    expect(wb_comm_connected(rank->comm, far));
    world_meet(rank);
    RUN(rank, greet, 1, 1, (uint64_t)far, 2);
    RUN(rank, draw_a_ticket, 1, 1, (uint64_t)near, WB_OK);
    world_meet(rank);
    expect_ok(wb_free(rank->comm, rank->buffer));
}

static void links_off_the_rail_fail_until_both_ends_connect_them(void **state)
{
    (void)state;
    static const model_config model = {.adapters = 4, .seed = 3};
    const char *const engines[] = {"mlx5", "verbs", "copy", "fabric"};
    for (int i = 0; i < 3 + HAS_LIBFABRIC; i++) {
        const world setup = {.nranks = 4,
                             .engine = engines[i],
                             .hosts = "aabb",
                             .model = i < 2 ? &model : NULL,
                             .buffer_bytes = BYTES,
                             .settings = {"WB_CONNECT=rail"}};
        assert_world_everywhere(setup, connect_across_rails);
    }
}

static void start_on_cut_rails(world_rank *rank)
{
    world_add_setting(rank, "WB_LINK_TIMEOUT_MS=1000");
    expect_error(wb_comm_create(&rank->options, &rank->comm), WB_ERR_SYSTEM, "WB_CONNECT=rail");
    world_meet(rank);
}

/* A link that leads nowhere fails its users, and no regroup. */
static void use_cut_rails(world_rank *rank)
{
    const int far = rank->rank ^ 3;
    RUN(rank, greet, 1, 1, (uint64_t)(rank->rank ^ 2), 1);
    expect_ok(wb_comm_connect(rank->comm, &far, 1));
    expect_ok(wb_comm_regroup(rank->comm, 0));
    RUN(rank, greet, 1, 1, (uint64_t)(rank->rank ^ 2), 2);
}

static void rails_that_do_not_meet_need_the_setting(void **state)
{
    (void)state;
    static const model_config model = {.adapters = 2, .profiles = {{0}, {.network = 1}}};
    world setup = {.nranks = 4, .bare = true, .engine = "mlx5", .hosts = "aabb", .model = &model};
    assert_world(setup, start_on_cut_rails);
    setup.bare = false;
    setup.buffer_bytes = BYTES;
    setup.settings[0] = "WB_CONNECT=rail";
    assert_world(setup, use_cut_rails);
}

static void disagree_on_the_policy(world_rank *rank)
{
    world_add_setting(rank, rank->rank ? "WB_CONNECT=rail" : "WB_CONNECT=all");
    expect_error(wb_comm_create(&rank->options, &rank->comm), WB_ERR_MISMATCH, "WB_CONNECT");
}

static void ranks_must_agree_on_what_to_connect(void **state)
{
    (void)state;
    const world setup = {.nranks = 2, .bare = true};
    assert_world(setup, disagree_on_the_policy);
}

static void a_rank_of_1024_on_the_rail_stays_within_520_qps_and_40_mib(void **state)
{
    (void)state;
    const link_cost rail = link_cost_of(1024, 8, true), all = link_cost_of(1024, 8, false);
    print_message("             rail: %d QPs, %.1f MiB; all: %d QPs, %.1f MiB\n", rail.qps,
                  (double)rail.bytes / (1 << 20), all.qps, (double)all.bytes / (1 << 20));
    assert_int_equal(rail.qps, 127 * 4 + 1);
    assert_in_range(rail.bytes, 1, 40 << 20);
    assert_int_equal(all.qps, 1016 * 4 + 8);
}

static void count_queue_memory(world_rank *rank)
{
    if (rank->rank == 0)
        *(model_counters *)rank->setup->arg = model_read_counters(-1);
}

static void the_model_counts_what_the_table_says_at_64_ranks(void **state)
{
    (void)state;
#ifdef __SANITIZE_THREAD__
    print_message("64 ranks take minutes under ThreadSanitizer.\n");
    skip();
#endif
    static const model_config model = {.adapters = 8};
    struct rlimit files; /* all ranks are threads of this process */
    assert_int_equal(getrlimit(RLIMIT_NOFILE, &files), 0);
    files.rlim_cur = files.rlim_max;
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &files), 0);
    char hosts[65] = "";
    for (int rank = 0; rank < 64; rank++)
        hosts[rank] = (char)('a' + rank / 8);
    model_counters counted;
    const world setup = {.nranks = 64,
                         .engine = "mlx5",
                         .hosts = hosts,
                         .model = &model,
                         .settings = {"WB_CONNECT=rail"},
                         .arg = &counted};
    assert_world(setup, count_queue_memory);
    const link_cost each = link_cost_of(64, 8, true);
    assert_int_equal(counted.qps_created, 64 * each.qps);
    /* Memory comes in pages, and each rank first tries one. */
    assert_int_equal(counted.umem_bytes, 64 * ((each.bytes + 4095) / 4096 + 1) * 4096);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(links_off_the_rail_fail_until_both_ends_connect_them),
        cmocka_unit_test(rails_that_do_not_meet_need_the_setting),
        cmocka_unit_test(ranks_must_agree_on_what_to_connect),
        cmocka_unit_test(a_rank_of_1024_on_the_rail_stays_within_520_qps_and_40_mib),
        cmocka_unit_test(the_model_counts_what_the_table_says_at_64_ranks),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
