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
    /* The same on all ranks, and different for other jobs on rank 0's host. */
    uint64_t job;
    char host[WB_HOST_NAME_BYTES]; /* rank 0's; empty if the whole job is on this host */
    const char *variable;          /* that gave `host` */
    int launcher_port;             /* the launcher's own port on that host, or 0 */
} wb_launch_root;

/* Reads the innermost launcher's variables. A failure leaves `launch` without a launcher. */
wb_status wb_launch_read(wb_launch *launch);

/* Finds where rank 0 is. This is separate from wb_launch_read because it can fail, and a job with
 * an address, an id or an all-gather does not need it. */
wb_status wb_launch_find_root(const wb_launch *launch, wb_launch_root *root);

/* A hash of the job's name that is the same on all its hosts. Returns false, leaving `job` alone,
 * if the launcher gives no such name. */
bool wb_launch_identify(const wb_launch *launch, uint64_t *job);

/* A value that tells single-host jobs apart even when their names are equal. 0 if this rank has no
 * such value. */
uint64_t wb_launch_mark(const wb_launch *launch);

#endif
