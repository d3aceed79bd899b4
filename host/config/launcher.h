/* What torchrun, Open MPI, MPICH and Slurm tell a process about its job. Nothing here touches the
 * network. */
#ifndef WB_HOST_CONFIG_LAUNCHER_H
#define WB_HOST_CONFIG_LAUNCHER_H

#include <warpbell.h>

#include "config/host_list.h"

typedef struct wb_launcher wb_launcher;

typedef struct wb_launch {
    const wb_launcher *launcher; /* NULL if none started this process */
    const char *name;
    int rank, nranks;
    int local_rank; /* -1 if the launcher does not say */
} wb_launch;

typedef struct wb_launch_root {
    uint64_t job;                  /* the same on all ranks, and unlike rank 0's neighbours' */
    char host[WB_HOST_NAME_BYTES]; /* rank 0's; empty if the whole job is on this host */
    int launcher_port;             /* taken on that host, or 0 */
} wb_launch_root;

/* Reads the innermost launcher's variables. A failure leaves `launch` without a launcher. */
wb_status wb_launch_read(wb_launch *launch);

/* Apart from the above, since a job with an address, an id or an all-gather needs none of it. */
wb_status wb_launch_find_root(const wb_launch *launch, wb_launch_root *root);

/* The job's name as all its hosts have it. False, leaving `job` alone, if the launcher has none. */
bool wb_launch_identify(const wb_launch *launch, uint64_t *job);

/* Tells jobs apart that lie on one host each, where their names do not. 0 if this rank cannot. */
uint64_t wb_launch_mark(const wb_launch *launch);

#endif
