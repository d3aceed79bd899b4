#include "support/link_cost.h"

#include <stdlib.h>
#include <string.h>

#include "engine/mlx5/queue_pairs.h"
#include "support/cmocka_all.h"

link_cost link_cost_of(int nranks, int ranks_of_a_host, bool rail_only)
{
    wb_settings settings;
    assert_int_equal(wb_settings_load(&(wb_options)WB_OPTIONS_INIT, &settings), WB_OK);
    const size_t ranks = (size_t)nranks, pairs = ranks * (size_t)ranks_of_a_host;
    const wb_cluster cluster = {nranks, calloc(ranks, sizeof(wb_facts)), malloc(pairs),
                                ranks_of_a_host};
    wb_peer_links *table = calloc(ranks, sizeof *table);
    link_cost cost = {0};
    if (cluster.facts && cluster.reach && table) {
        memset(cluster.reach, WB_REACH_ATOMIC, pairs);
        for (int rank = 0; rank < nranks; rank++) {
            const uint64_t host = (uint64_t)(rank / ranks_of_a_host);
            cluster.facts[rank] =
                (wb_facts){.machine = host,
                           .host = host,
                           .p2p = true,
                           .connect = rail_only ? WB_CONNECT_RAIL : WB_CONNECT_ALL,
                           .local_rank = rank % ranks_of_a_host,
                           .rail = rank % ranks_of_a_host};
        }
        wb_links_plan(&cluster, nranks - 1, true, table);
        for (int peer = 0; peer < nranks; peer++)
            if (table[peer].state == WB_LINKS_WANTED)
                cost.qps += table[peer].mapped ? 1 : settings.channels;
    }
    cost.bytes = (size_t)cost.qps * wb_queue_pair_bytes((uint32_t)settings.queue_depth);
    free(cluster.facts);
    free(cluster.reach);
    free(table);
    return cost;
}
