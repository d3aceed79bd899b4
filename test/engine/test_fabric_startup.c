/* Loading libfabric, and the choice of provider and adapter. */
#include <dlfcn.h>
#include <signal.h>

#include "base/os.h"
#include "comm/comm.h"
#include "support/crashes.h"
#include "support/fabric_worlds.h"

static void do_nothing(int signal)
{
    (void)signal;
}

static void find_tcp(world_rank *rank)
{
    expect(strstr(rank->comm->engine->summary, "libfabric's tcp"));
}

/* The first test, since a process loads it once. */
static void loading_libfabric_leaves_signal_handlers_as_they_were(void **state)
{
    (void)state;
    const world setup = fabric_world(2);
    struct sigaction before[NSIG] = {0}, after[NSIG] = {0};
    assert_null(dlopen("libfabric.so.1", RTLD_LAZY | RTLD_NOLOAD));
    signal(SIGTERM, do_nothing);
    crashes_report(); /* as the world will */
    for (int signal = 1; signal < SIGRTMIN; signal++)
        sigaction(signal, NULL, &before[signal]);
    assert_world(setup, find_tcp);
    for (int signal = 1; signal < SIGRTMIN; signal++) {
        sigaction(signal, NULL, &after[signal]);
        assert_true(after[signal].sa_handler == before[signal].sa_handler);
    }
    signal(SIGTERM, SIG_DFL);
}

static world bare_world(int nranks)
{
    world setup = fabric_world(nranks);
    setup.bare = true;
    return setup;
}

static void expect_adapter(const world_rank *rank, int number)
{
    expect(strstr(rank->comm->engine->summary, number ? "on picky1;" : "on picky0;"));
}

static void take_an_adapter_each(world_rank *rank)
{
    expect_adapter(rank, rank->rank);
}

static void name_the_other_adapter(world_rank *rank)
{
    world_add_setting(rank, rank->rank == 0 ? "WB_HCA==picky1" : "WB_HCA=^picky1");
    expect_ok(wb_comm_create(&rank->options, &rank->comm));
    expect_adapter(rank, 1 - rank->rank);
}

static void rule_out_every_adapter(world_rank *rank)
{
    if (rank->rank == 1)
        world_add_setting(rank, "WB_HCA=efa");
    expect_error(wb_comm_create(&rank->options, &rank->comm), WB_ERR_UNSUPPORTED,
                 "rules out every adapter of libfabric's picky provider");
}

static void ranks_spread_over_the_adapters_that_wb_hca_allows(void **state)
{
    (void)state;
    assert_picky_world(fabric_world(2), take_an_adapter_each);
    assert_picky_world(bare_world(2), name_the_other_adapter);
    assert_picky_world(bare_world(2), rule_out_every_adapter);
}

static void start_with_another_provider_on_one_rank(world_rank *rank)
{
    if (rank->rank == 2)
        picky_hide();
    expect_error(wb_comm_create(&rank->options, &rank->comm), WB_ERR_MISMATCH, "FI_PROVIDER");
    expect_words("picky");
    expect_words("tcp");
}

static void providers_that_differ_are_named_on_every_rank(void **state)
{
    (void)state;
    assert_picky_world(bare_world(3), start_with_another_provider_on_one_rank);
}

static void start_without_libfabric(world_rank *rank)
{
    expect_error(wb_comm_create(&rank->options, &rank->comm), WB_ERR_UNSUPPORTED, "libfabric-dev");
}

static void a_build_without_libfabric_names_the_package(void **state)
{
    (void)state;
    assert_world((world){.nranks = 2, .engine = "fabric", .bare = true}, start_without_libfabric);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(loading_libfabric_leaves_signal_handlers_as_they_were),
        cmocka_unit_test(ranks_spread_over_the_adapters_that_wb_hca_allows),
        cmocka_unit_test(providers_that_differ_are_named_on_every_rank),
        cmocka_unit_test(a_build_without_libfabric_names_the_package)};
    const size_t count = WB_COUNT(tests) - HAS_LIBFABRIC;
    return _cmocka_run_group_tests("tests", tests, count, NULL, NULL);
}
