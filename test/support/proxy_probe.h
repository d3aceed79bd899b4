/* What tests and benchmarks need of a rank's proxy. */
#ifndef WB_TEST_PROXY_PROBE_H
#define WB_TEST_PROXY_PROBE_H

#include <sys/types.h>

#include "support/world.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Gives the rank, whose queues are idle, a transport that does nothing. For one rank only. */
void proxy_discard_requests(world_rank *rank);
uint64_t proxy_discarded_writes(world_rank *rank);

/* The CPU time of the proxy's thread and of its helper process. */
double proxy_cpu_seconds(const world_rank *rank);

pid_t proxy_helper_pid(const world_rank *rank); /* 0 without one */

#ifdef __cplusplus
}
#endif

#endif
