#include "platform/numa_node.h"

#include <numa.h>
#include <numaif.h>
#include <pthread.h>
#include <sched.h>

static bool exists(int node)
{
    return node >= 0 && numa_available() == 0 && node <= numa_max_node();
}

void wb_numa_bind_thread(int node)
{
    cpu_set_t allowed, near;
    if (!exists(node) || sched_getaffinity(0, sizeof allowed, &allowed) != 0)
        return;
    CPU_ZERO(&near);
    /* Older libnuma fills its table of each node's CPUs on first use, without a lock. */
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &allowed) && numa_node_of_cpu(cpu) == node)
            CPU_SET(cpu, &near);
    pthread_mutex_unlock(&lock);
    if (CPU_COUNT(&near))
        sched_setaffinity(0, sizeof near, &near);
}

wb_status wb_numa_allocate_pinned(const wb_platform *platform, int node, size_t bytes,
                                  void **memory)
{
    if (!exists(node))
        return platform->ops->allocate_pinned(bytes, memory);
    struct bitmask *callers = numa_allocate_nodemask(), *wanted = numa_allocate_nodemask();
    int mode;
    numa_bitmask_setbit(wanted, (unsigned)node);
    const bool changed = get_mempolicy(&mode, callers->maskp, callers->size + 1, NULL, 0) == 0 &&
                         set_mempolicy(MPOL_PREFERRED, wanted->maskp, wanted->size + 1) == 0;
    const wb_status status = platform->ops->allocate_pinned(bytes, memory);
    if (changed)
        set_mempolicy(mode, callers->maskp, callers->size + 1);
    numa_free_nodemask(callers);
    numa_free_nodemask(wanted);
    return status;
}

void wb_numa_place(int node, void *pages, size_t bytes)
{
    if (!exists(node))
        return;
    struct bitmask *wanted = numa_allocate_nodemask();
    numa_bitmask_setbit(wanted, (unsigned)node);
    mbind(pages, bytes, MPOL_PREFERRED, wanted->maskp, wanted->size + 1, 0);
    numa_free_nodemask(wanted);
}
