/* Which monitor libfabric's registration cache gets, and what it lets be cached. The soft-RoCE
 * check shows on the real verbs provider that libc is not patched. */
#include <stdlib.h>

#include "support/fabric_worlds.h"

#ifdef WB_LIBFABRIC
#include "engine/fabric/mr_cache.h"
#endif

static void put_to_the_peer(world_rank *rank)
{
    const wb_link link = link_to(rank, 1 - rank->rank, 0);
    expect_ok(put_part(rank, link, 0, SHORT_BYTES));
    expect_ok(wb_flush(link, WB_THREAD));
}

static void ask_what_may_be_cached(world_rank *rank)
{
    put_to_the_peer(rank);
    const char *message = picky_latest_message();
    expect(picky_may_cache(message, 1));
    expect(!picky_may_cache(message, (size_t)1 << 30));
    expect(!picky_may_cache(wb_buffer_ptr(rank->comm, rank->buffer), 1));
    expect(!picky_may_cache(rank, 1));
}

static void only_memory_that_outlives_its_domain_is_cached(void **state)
{
    (void)state;
    assert_picky_world(fabric_world(2), ask_what_may_be_cached);
    assert_false(picky_may_cache(picky_latest_message(), 1));
}

static void a_range_is_cached_in_whole_pages(void **state)
{
    (void)state;
    assert_picky_world(fabric_world(2), put_to_the_peer);
#ifdef WB_LIBFABRIC
    static _Alignas(16) char memory[16];
    wb_cacheable range;
    wb_mr_cache_allow(&range, memory + 1, 1);
    const bool cached = picky_may_cache(memory + 1, 1);
    wb_mr_cache_withdraw(&range);
    assert_true(cached);
#endif
}

static bool replaces_monitor(picky_site site, const char *users_choice)
{
    const world setup = fabric_world(2);
    if (users_choice)
        setenv("FI_MR_CACHE_MONITOR", users_choice, 1);
    picky_imitate(site);
    assert_picky_world(setup, put_to_the_peer);
    unsetenv("FI_MR_CACHE_MONITOR");
    return picky_has_monitor();
}

static void only_a_monitor_that_would_patch_libc_unasked_is_replaced(void **state)
{
    (void)state;
    const picky_site cxi = {.model = PICKY_CXI};
    assert_true(replaces_monitor((picky_site){.model = PICKY_VERBS}, NULL));
    assert_true(replaces_monitor(cxi, NULL));
    assert_true(replaces_monitor(cxi, ""));
    assert_true(replaces_monitor(cxi, "Disabled"));
    assert_false(replaces_monitor(cxi, "userfaultfd"));
    assert_true(replaces_monitor((picky_site){PICKY_CXI, .major = 1, .minor = 22}, "kdreg2"));
    assert_false(replaces_monitor((picky_site){PICKY_CXI, .major = 2}, "kdreg2"));
    assert_false(replaces_monitor((picky_site){.model = PICKY_EFA}, NULL));
    assert_false(replaces_monitor((picky_site){PICKY_VERBS, .monitor_runs = true}, NULL));
}

static void fail_to_start(world_rank *rank)
{
    expect_error(wb_comm_create(&rank->options, &rank->comm), WB_ERR_UNSUPPORTED,
                 "FI_MR_CACHE_MONITOR=disabled");
}

static void a_libfabric_that_must_patch_libc_is_refused_with_the_cure(void **state)
{
    (void)state;
    const picky_site old = {PICKY_VERBS, .major = 1, .minor = 12};
    world setup = fabric_world(2);
    setup.bare = true;
    picky_imitate(old);
    assert_picky_world(setup, fail_to_start);
    assert_false(replaces_monitor(old, "disabled"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_memory_that_outlives_its_domain_is_cached),
        cmocka_unit_test(a_range_is_cached_in_whole_pages),
        cmocka_unit_test(only_a_monitor_that_would_patch_libc_unasked_is_replaced),
        cmocka_unit_test(a_libfabric_that_must_patch_libc_is_refused_with_the_cure)};
    unsetenv("FI_MR_CACHE_MONITOR"); /* which sites set */
    return cmocka_run_group_tests(tests, NULL, NULL);
}
