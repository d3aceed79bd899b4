#include "job/links.h"

#include "config/settings.h"

void wb_links_plan(const wb_cluster *cluster, int rank, bool has_engine, wb_peer_links *table)
{
    const wb_facts *mine = &cluster->facts[rank];
    for (int peer = 0; peer < cluster->nranks; peer++) {
        const wb_route route = wb_choose_route(cluster, rank, peer);
        const bool wanted =
            mine->connect == WB_CONNECT_ALL || cluster->facts[peer].rail == mine->rail;
        table[peer].mapped = route == WB_ROUTE_MAPPED;
        table[peer].state = route == WB_ROUTE_NONE              ? WB_LINKS_NONE
                            : !has_engine && table[peer].mapped ? WB_LINKS_NEEDLESS
                            : wanted                            ? WB_LINKS_WANTED
                                                                : WB_LINKS_UNWANTED;
    }
}
