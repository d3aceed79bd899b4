#include "job/nvlink.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct trial {
    wb_piece piece;
    int32_t failed;
} trial;

static wb_status offer(const wb_platform *platform, wb_mapping *own, wb_piece *piece)
{
    wb_mapping made;
    WB_TRY(platform->ops->allocate(platform, 1, &made));
    *own = made;
    return platform->ops->export_piece(platform, own, 0, piece);
}

static wb_status map_far_peers(const wb_job *job, const trial *trials)
{
    const wb_platform *platform = &job->platform;
    const wb_facts *facts = job->cluster.facts;
    for (int peer = 0; peer < job->nranks; peer++) {
        if (facts[peer].machine == facts[job->rank].machine || !wb_job_maps(job, peer) ||
            trials[peer].failed)
            continue;
        wb_mapping mapping;
        wb_status status = platform->ops->import(&trials[peer].piece, 1, &mapping);
        if (status == WB_OK) {
            status = platform->ops->grant(platform, &mapping);
            platform->ops->unmap(&mapping);
        }
        if (status != WB_OK)
            return wb_fail(status, "cannot map rank %d's memory: %s", peer, wb_last_error());
    }
    return WB_OK;
}

/* A rank's own failure is data here, since only the loss of a rank may end the start. */
static wb_status exchange_and_map(wb_job *job, const char *what, wb_mapping *own, trial *trials,
                                  wb_outcome *outcomes)
{
    trial mine = {0};
    wb_outcome outcome = {0};
    if (job->platform.uses_fabric_handles)
        wb_outcome_set(&outcome, offer(&job->platform, own, &mine.piece));
    mine.failed = outcome.status != WB_OK;
    WB_TRY(wb_job_agree(job, what, trials && outcomes ? WB_OK : wb_fail_nomem("the NVLink trial"),
                        &mine, trials, sizeof mine));
    wb_outcome_set(&outcome, map_far_peers(job, trials));
    WB_TRY(wb_job_agree(job, what, WB_OK, &outcome, outcomes, sizeof outcome));
    for (int rank = 0; rank < job->nranks && !*job->lost_nvlink; rank++)
        if (outcomes[rank].status != WB_OK)
            snprintf(job->lost_nvlink, sizeof job->lost_nvlink,
                     "NVLink between hosts is not used: check that nvidia-imex runs and that all "
                     "ranks have the same "
                     "IMEX channel, or set WB_MNNVL=0 (rank %d: %s)",
                     rank, outcomes[rank].sentence);
    return WB_OK;
}

/* The driver makes a fabric handle with any IMEX channel, but imports it only with the maker's. */
static wb_status try_across_machines(wb_job *job, const char *what)
{
    wb_platform *platform = &job->platform;
    trial *trials = calloc((size_t)job->nranks, sizeof *trials);
    wb_outcome *outcomes = calloc((size_t)job->nranks, sizeof *outcomes);
    wb_mapping own = {0};
    platform->uses_fabric_handles = wb_maps_across_machines(&job->cluster, job->rank);
    platform->ops->enter(platform);
    const wb_status status = exchange_and_map(job, what, &own, trials, outcomes);
    if (own.base)
        platform->ops->unmap(&own);
    platform->ops->leave(platform);
    free(trials);
    free(outcomes);
    for (int rank = 0; *job->lost_nvlink && rank < job->nranks; rank++)
        job->cluster.facts[rank].nvlink_domain = 0;
    platform->uses_fabric_handles &= !*job->lost_nvlink;
    return status;
}

static bool any_maps_across_machines(const wb_cluster *cluster)
{
    for (int rank = 0; rank < cluster->nranks; rank++)
        if (cluster->facts[rank].nvlink_domain && wb_maps_across_machines(cluster, rank))
            return true;
    return false;
}

/* Why two GPUs of one host are queued although nobody asked for that, or NULL. */
static const char *obstacle_between(const wb_cluster *cluster, int a, int b)
{
    const wb_facts *first = &cluster->facts[a], *second = &cluster->facts[b];
    if (first->kernel != second->kernel || first->label != second->label || !first->is_gpu ||
        !second->is_gpu || !first->p2p || !second->p2p ||
        strcmp(first->gpu.pci, second->gpu.pci) == 0 ||
        wb_choose_route(cluster, a, b) == WB_ROUTE_MAPPED)
        return NULL;
    if (first->machine != second->machine)
        return "they have different network namespaces or users; give one pod or container all of "
               "the host's GPUs";
    const wb_reach reach = wb_mutual_reach(cluster, a, b);
    if (reach == WB_REACH_DENIED)
        return "a device cgroup hides one's GPU from the other; with Slurm, ask for "
               "--gpus-per-node or add "
               "--gres-flags=allow-task-sharing";
    return reach == WB_REACH_UNKNOWN
               ? "CUDA_VISIBLE_DEVICES hides one's GPU from the other, and there is no "
                 "libnvidia-ml.so.1 to ask about it; install that, or show both ranks both GPUs"
               : NULL;
}

static void find_obstacle_within_a_host(wb_job *job)
{
    for (int a = 0; a < job->nranks; a++)
        for (int b = a + 1; b < job->nranks && !*job->lost_nvlink; b++) {
            const char *obstacle = obstacle_between(&job->cluster, a, b);
            if (obstacle)
                snprintf(job->lost_nvlink, sizeof job->lost_nvlink,
                         "ranks %d and %d are on one host but cannot use NVLink, since %s", a, b,
                         obstacle);
        }
}

wb_status wb_nvlink_settle(wb_job *job, const char *what)
{
    *job->lost_nvlink = '\0';
    job->platform.uses_fabric_handles = false;
    if (any_maps_across_machines(&job->cluster))
        WB_TRY(try_across_machines(job, what));
    find_obstacle_within_a_host(job);
    if (job->rank == 0 && *job->lost_nvlink)
        wb_warn_once("%s", job->lost_nvlink);
    return WB_OK;
}
