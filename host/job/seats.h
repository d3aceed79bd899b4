/* A rank's positions on its machine and on its host. They choose its adapter and its rail, so a
 * replacement takes its predecessor's, in whatever order a host's ranks come back. */
#ifndef WB_HOST_JOB_SEATS_H
#define WB_HOST_JOB_SEATS_H

#include "job/job.h"

enum { WB_UNSEATED = -1 };

/* Where the last rank of a number sat, if this rank has met one. */
typedef struct wb_seat {
    int32_t is_known, local_rank, rail;
} wb_seat;

void wb_seats_remember(wb_job *job); /* before the facts are gathered anew */

/* Collective. Seats the ranks whose facts say WB_UNSEATED. */
wb_status wb_seats_find(wb_job *job, const char *what);

#endif
