/* NVLink where the driver's word is not enough: between hosts, and to GPUs that a process may not
 * open. */
#ifndef WB_HOST_JOB_NVLINK_H
#define WB_HOST_JOB_NVLINK_H

#include "job/job.h"

/* Collective, before any route is used. Ranks try to map their peers on other machines, and if one
 * cannot, all give up such mappings. Sets job->lost_nvlink, and warns of it. */
wb_status wb_nvlink_settle(wb_job *job, const char *what);

#endif
