#include "job/links.h"

#include "config/settings.h"

void wb_links_plan(const wb_cluster *cluster, int rank, wb_peer_links *table)
{
    const wb_facts *mine = &cluster->facts[rank];
    for (int peer = 0; peer < cluster->nranks; peer++) {
        const wb_route route = wb_choose_route(cluster, rank, peer);
        const bool wanted =
            mine->connect == WB_CONNECT_ALL || cluster->facts[peer].rail == mine->rail;
        table[peer].state = route == WB_ROUTE_NONE     ? WB_LINKS_NONE
                            : route == WB_ROUTE_MAPPED ? WB_LINKS_MAPPED
                            : wanted                   ? WB_LINKS_WANTED
                                                       : WB_LINKS_UNWANTED;
    }
}
