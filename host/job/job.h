/* One rank's view of the job: its settings, its platform, the other ranks and the way to them. */
#ifndef WB_HOST_JOB_JOB_H
#define WB_HOST_JOB_JOB_H

#include <stdatomic.h>

#include <warpbell/impl/layout.h>

#include "base/error.h"
#include "bootstrap/epoch.h"
#include "job/links.h"

/* The library's own message tags. */
#define WB_TAG_QUEUE_NUMBERS WB_FIRST_PRIVATE_TAG
#define WB_TAG_JOINED (WB_FIRST_PRIVATE_TAG + 1)
#define WB_TAG_UNMAPPED 0xc0000000u /* plus a number for the buffer */

typedef struct wb_job {
    int rank, nranks; /* the second is one above the highest rank that there has ever been */
    int max_ranks;    /* the length of the tables */
    wb_settings settings;
    atomic_int timeout_ms;
    atomic_bool has_link_timeout; /* the user chose one */
    wb_bootstrap *bootstrap;
    wb_platform platform;
    wb_cluster cluster;
    wb_peer_links *links;
    struct wb_seat *seats; /* see seats.h */
    int most_adapters;     /* that an engine may use; lowered when a second does not work */
    char lost_nvlink[WB_ERROR_BYTES]; /* why GPUs that NVLink may join are queued, or "" */
    const wbi_control *control;       /* set once there is a routing context; outlives the engine */
    /* A buffer was freed while some rank's failed link had unfinished requests, which may yet
     * arrive. */
    bool has_stragglers;
} wb_job;

/* Collective. Call wb_job_leave and wb_job_close afterwards, whatever the outcome. */
wb_status wb_job_join(wb_job *job, const wb_options *options, wb_loss_handler on_loss, void *arg);
/* Collective, once job->bootstrap is a new epoch's. Learns the facts of the ranks that it has. */
wb_status wb_job_learn_anew(wb_job *job, const char *what);
void wb_job_leave(wb_job *job); /* the other ranks lose this one */
void wb_job_close(wb_job *job);

/* wb_bootstrap_agree for the first step of a collective call, where ranks wait for each other to
 * arrive. It has the user's timeout. An absent rank's place in `all` gets a copy of the lowest
 * rank's, so comparisons need not skip it. */
wb_status wb_job_meet(wb_job *job, const char *what, wb_status status, const void *mine, void *all,
                      size_t bytes);

/* The same for later steps, with a timeout of at least a minute. Every rank has arrived by then,
 * and a short timeout that was chosen for kernels must not cut a slow driver call short. */
wb_status wb_job_agree(wb_job *job, const char *what, wb_status status, const void *mine, void *all,
                       size_t bytes);
/* wb_job_agree that also sets `any` if some rank gives true. */
wb_status wb_job_any(wb_job *job, const char *what, wb_status status, bool mine, bool *any);
int wb_job_step_timeout_ms(const wb_job *job);

/* An argument of 0 keeps that timeout. Returns kernels' new link timeout, or 0 if it is
 * unchanged. */
int wb_job_set_timeouts(wb_job *job, int timeout_ms, int link_timeout_ms);

static inline bool wb_job_has(const wb_job *job, int rank)
{
    return !job->cluster.facts[rank].absent;
}

static inline bool wb_job_maps(const wb_job *job, int peer)
{
    return wb_choose_route(&job->cluster, job->rank, peer) == WB_ROUTE_MAPPED;
}

/* Connected or not. */
static inline bool wb_job_queues(const wb_job *job, int peer)
{
    return wb_choose_route(&job->cluster, job->rank, peer) == WB_ROUTE_QUEUED;
}

/* Whether the peer is queued, and has its queues. */
static inline bool wb_job_is_connected(const wb_job *job, int peer)
{
    return job->links[peer].state == WB_LINKS_CONNECTED && !job->links[peer].mapped;
}

int wb_job_queued_peers(const wb_job *job);

/* Whether kernels have been told that `rank` is lost. This needs no bootstrap, so engines' threads
 * can still ask after wb_job_leave. */
bool wb_job_has_lost(const wb_job *job, int rank);

#endif
