/* Route choice on clusters that exist only as facts. */
#include "job/routes.h"
#include "support/cmocka_all.h"

enum { RANKS = 8 };

static wb_facts facts[RANKS];
static uint8_t reach[RANKS][RANKS];

/* A letter a rank. Every rank is a process with a GPU of its own, and NVLink joins a host's. */
static wb_cluster cluster_of(const char *hosts)
{
    const wb_cluster cluster = {(int)strlen(hosts), facts, &reach[0][0], RANKS};
    memset(reach, WB_REACH_ATOMIC, sizeof reach);
    for (int rank = 0; rank < cluster.nranks; rank++) {
        facts[rank] = (wb_facts){.process = (uint64_t)rank,
                                 .machine = (uint64_t)hosts[rank],
                                 .host = (uint64_t)hosts[rank],
                                 .p2p = 1,
                                 .is_gpu = 1,
                                 .gpu.uuid = {(uint8_t)rank}};
        for (int earlier = 0; earlier < rank; earlier++)
            facts[rank].local_rank += hosts[earlier] == hosts[rank];
    }
    return cluster;
}

/* Ranks are mapped exactly when they have the same letter. */
static void assert_islands(const wb_cluster *cluster, const char *islands)
{
    for (int a = 0; a < cluster->nranks; a++)
        for (int b = 0; b < cluster->nranks; b++)
            assert_int_equal(wb_choose_route(cluster, a, b),
                             islands[a] == islands[b] ? WB_ROUTE_MAPPED : WB_ROUTE_QUEUED);
}

static void hosts_of_any_size_and_order_map_their_own_ranks(void **state)
{
    (void)state;
    for (const char *const *hosts = (const char *const[]){"a", "ab", "abab", "abbababb", NULL};
         *hosts; hosts++) {
        const wb_cluster cluster = cluster_of(*hosts);
        assert_islands(&cluster, *hosts);
    }
}

static void one_side_without_atomics_queues_the_pair_both_ways(void **state)
{
    (void)state;
    const wb_cluster cluster = cluster_of("abaaa");
    reach[0][2] = reach[0][3] = reach[3][1] = reach[4][1] = WB_REACH_COPY;
    assert_islands(&cluster, "xbxyy");
    assert_int_equal(wb_mutual_reach(&cluster, 3, 0), WB_REACH_COPY);
}

static void p2p_off_or_another_kind_of_rank_queues_all_but_self(void **state)
{
    (void)state;
    const wb_cluster cluster = cluster_of("aaaa");
    facts[1].p2p = 0;
    facts[3].is_gpu = 0;
    assert_islands(&cluster, "axay");
    int pair[2];
    assert_true(wb_find_queued_pair(&cluster, WB_REACH_NONE, pair));
    assert_true(pair[0] == 0 && pair[1] == 3);
}

static void an_nvlink_domain_maps_its_ranks_across_hosts(void **state)
{
    (void)state;
    const wb_cluster cluster = cluster_of("aabbcd");
    facts[0].nvlink_domain = facts[1].nvlink_domain = facts[2].nvlink_domain =
        facts[3].nvlink_domain = 7;
    facts[4].nvlink_domain = 8;
    assert_islands(&cluster, "xxxxcd");
    assert_true(wb_maps_across_machines(&cluster, 1));
    assert_false(wb_maps_across_machines(&cluster, 4));
}

static void only_processes_on_one_gpu_without_mps_take_turns(void **state)
{
    (void)state;
    const wb_cluster cluster = cluster_of("aaa");
    int pair[2];
    assert_false(wb_find_time_sliced_pair(&cluster, pair));
    facts[2].gpu = facts[1].gpu;
    assert_true(wb_find_time_sliced_pair(&cluster, pair));
    assert_true(pair[0] == 1 && pair[1] == 2);
    facts[1].under_mps = facts[2].under_mps = 1;
    assert_false(wb_find_time_sliced_pair(&cluster, pair));
    facts[1].under_mps = facts[2].under_mps = 0;
    facts[2].process = facts[1].process;
    assert_false(wb_find_time_sliced_pair(&cluster, pair));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(hosts_of_any_size_and_order_map_their_own_ranks),
        cmocka_unit_test(one_side_without_atomics_queues_the_pair_both_ways),
        cmocka_unit_test(p2p_off_or_another_kind_of_rank_queues_all_but_self),
        cmocka_unit_test(an_nvlink_domain_maps_its_ranks_across_hosts),
        cmocka_unit_test(only_processes_on_one_gpu_without_mps_take_turns),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
