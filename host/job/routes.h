/* Route choice: pure functions of the facts that ranks exchange, so every pair agrees. */
#ifndef WB_HOST_JOB_ROUTES_H
#define WB_HOST_JOB_ROUTES_H

#include "platform/platform.h"

/* What each rank tells all others about itself. */
typedef struct wb_facts {
    uint64_t process;
    uint64_t kernel;        /* equal on one host, also in different containers */
    uint64_t machine;       /* equal where descriptors can be passed */
    uint64_t host;          /* the machine and WB_HOST_ID */
    uint64_t label;         /* WB_HOST_ID alone */
    uint64_t nvlink_domain; /* wb_platform's and WB_HOST_ID; 0 if it is not used */
    uint64_t launch_mark;   /* from wb_launch_mark */
    int32_t p2p, engine, channels, connect, max_ranks;
    int32_t absent; /* no rank has this number at present, and the other facts mean nothing */
    int32_t is_gpu, under_mps;
    int32_t local_rank; /* among the ranks of this machine */
    int32_t rail;       /* its position on its host */
    wb_gpu_identity gpu;
} wb_facts;

typedef struct wb_cluster {
    int nranks;
    wb_facts *facts;
    /* A wb_reach for each rank and each local_rank on its machine; `width` to a row. */
    uint8_t *reach;
    int width;
} wb_cluster;

/* What `a` and `b` can both do to each other's memory, if they are on one machine. */
wb_reach wb_mutual_reach(const wb_cluster *cluster, int a, int b);

/* WB_ROUTE_NONE if either is absent. */
wb_route wb_choose_route(const wb_cluster *cluster, int a, int b);

/* Finds the first pair of ranks that is queued and whose reach is at most `reach`. */
bool wb_find_queued_pair(const wb_cluster *cluster, wb_reach reach, int pair[2]);

/* Whether `rank` has a mapped peer on another machine. */
bool wb_maps_across_machines(const wb_cluster *cluster, int rank);

/* WB_ERR_MISMATCH unless all ranks have the settings that must be equal. */
wb_status wb_check_agreement(const wb_cluster *cluster);

/* Finds two processes that share a GPU without MPS. */
bool wb_find_time_sliced_pair(const wb_cluster *cluster, int pair[2]);

#endif
