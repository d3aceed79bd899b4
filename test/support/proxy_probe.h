/* What the benchmarks need of a rank's proxy. */
#ifndef WB_TEST_PROXY_PROBE_H
#define WB_TEST_PROXY_PROBE_H

#include <time.h>

#include "support/world.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Gives the rank, whose queues are idle, a transport that does nothing. For one rank only. */
void proxy_discard_requests(world_rank *rank);
uint64_t proxy_discarded_writes(world_rank *rank);

clockid_t proxy_cpu_clock(const world_rank *rank);

#ifdef __cplusplus
}
#endif

#endif
