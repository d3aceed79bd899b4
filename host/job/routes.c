#include "job/routes.h"

#include <string.h>

#include "base/error.h"
#include "config/settings.h"

static wb_reach one_way_reach(const wb_cluster *cluster, int from, int to)
{
    return cluster
        ->reach[(size_t)from * (size_t)cluster->width + (size_t)cluster->facts[to].local_rank];
}

wb_reach wb_mutual_reach(const wb_cluster *cluster, int a, int b)
{
    const wb_facts *first = &cluster->facts[a], *second = &cluster->facts[b];
    if (first->machine != second->machine || first->is_gpu != second->is_gpu)
        return WB_REACH_NONE;
    const wb_reach there = one_way_reach(cluster, a, b), back = one_way_reach(cluster, b, a);
    return there < back ? there : back;
}

wb_route wb_choose_route(const wb_cluster *cluster, int a, int b)
{
    const wb_facts *first = &cluster->facts[a], *second = &cluster->facts[b];
    if (first->absent || second->absent)
        return WB_ROUTE_NONE;
    if (a == b)
        return WB_ROUTE_MAPPED;
    const bool within_reach =
        first->machine == second->machine
            ? first->host == second->host && wb_mutual_reach(cluster, a, b) == WB_REACH_ATOMIC
            : first->nvlink_domain && first->nvlink_domain == second->nvlink_domain;
    return first->p2p && second->p2p && within_reach ? WB_ROUTE_MAPPED : WB_ROUTE_QUEUED;
}

bool wb_maps_across_machines(const wb_cluster *cluster, int rank)
{
    for (int peer = 0; peer < cluster->nranks; peer++)
        if (cluster->facts[peer].machine != cluster->facts[rank].machine &&
            wb_choose_route(cluster, rank, peer) == WB_ROUTE_MAPPED)
            return true;
    return false;
}

bool wb_find_queued_pair(const wb_cluster *cluster, wb_reach reach, int pair[2])
{
    for (pair[0] = 0; pair[0] < cluster->nranks; pair[0]++)
        for (pair[1] = pair[0] + 1; pair[1] < cluster->nranks; pair[1]++)
            if (wb_choose_route(cluster, pair[0], pair[1]) == WB_ROUTE_QUEUED &&
                wb_mutual_reach(cluster, pair[0], pair[1]) <= reach)
                return true;
    return false;
}

wb_status wb_check_agreement(const wb_cluster *cluster)
{
    int lowest = 0;
    while (cluster->facts[lowest].absent)
        lowest++;
    const wb_facts *first = &cluster->facts[lowest];
    for (int rank = lowest + 1; rank < cluster->nranks; rank++) {
        const wb_facts *other = &cluster->facts[rank];
        if (other->absent)
            continue;
        if (other->channels != first->channels)
            return wb_fail(
                WB_ERR_MISMATCH,
                "ranks disagree on channels (WB_CHANNELS): rank %d has %d, rank %d has %d", lowest,
                first->channels, rank, other->channels);
        if (other->max_ranks != first->max_ranks)
            return wb_fail(WB_ERR_MISMATCH,
                           "ranks disagree on max_ranks: rank %d has %d, rank %d has %d", lowest,
                           first->max_ranks, rank, other->max_ranks);
        if (other->connect != first->connect)
            return wb_fail(WB_ERR_MISMATCH,
                           "ranks disagree on WB_CONNECT: only one of ranks %d and %d has rail",
                           lowest, rank);
        if (other->engine != first->engine)
            return wb_fail(WB_ERR_MISMATCH,
                           "ranks disagree on WB_ENGINE: rank %d has %s, rank %d has %s", lowest,
                           wb_engine_name(first->engine), rank, wb_engine_name(other->engine));
    }
    return WB_OK;
}

bool wb_find_time_sliced_pair(const wb_cluster *cluster, int pair[2])
{
    for (pair[0] = 0; pair[0] < cluster->nranks; pair[0]++) {
        const wb_facts *first = &cluster->facts[pair[0]];
        for (pair[1] = pair[0] + 1; first->is_gpu && pair[1] < cluster->nranks; pair[1]++) {
            const wb_facts *second = &cluster->facts[pair[1]];
            if (first->process != second->process && !(first->under_mps && second->under_mps) &&
                memcmp(first->gpu.uuid, second->gpu.uuid, sizeof first->gpu.uuid) == 0)
                return true;
        }
    }
    return false;
}
