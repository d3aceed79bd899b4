/* Keeps host queues and the threads that serve them near the adapter. Both are hints: a node of -1,
 * or one that the process may not use, changes nothing. */
#ifndef WB_HOST_PLATFORM_NUMA_NODE_H
#define WB_HOST_PLATFORM_NUMA_NODE_H

#include "platform/platform.h"

/* Narrows the calling thread to those CPUs of `node` that the process's CPU set has. */
void wb_numa_bind_thread(int node);

/* The platform's allocate_pinned, on `node`. Leaves the caller's memory policy as it was. */
wb_status wb_numa_allocate_pinned(const wb_platform *platform, int node, size_t bytes,
                                  void **memory);

/* Has the pages of a shared mapping made on `node`, whichever process first touches them. */
void wb_numa_place(int node, void *pages, size_t bytes);

#endif
