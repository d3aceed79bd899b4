/* A thread that watches words which kernels write, and backs off when they stay as they are. */
#ifndef WB_HOST_PLATFORM_POLLER_H
#define WB_HOST_PLATFORM_POLLER_H

#include <stdatomic.h>

#include "base/os.h"
#include "platform/platform.h"

typedef struct wb_poller {
    const wb_platform *platform;
    int numa_node;            /* or -1 */
    bool (*sweep)(void *arg); /* true if anything moved */
    void *arg;
    atomic_uint *asleep;  /* a word for wb_poller_wake, perhaps in shared memory; or NULL */
    bool is_always_woken; /* for all its work, so it sleeps instead of napping */

    pthread_t thread;
    pthread_mutex_t sweeping;
    atomic_int pausers;
    atomic_bool stopping;
    bool running;
} wb_poller;

/* Set the fields from `platform` to `is_always_woken`, and zero the rest. */
wb_status wb_poller_start(wb_poller *poller, const char *name);
void wb_poller_stop(wb_poller *poller); /* also if it never started */

/* Ends the poller's nap early; any process may call it. If nobody has called it for a long time,
 * the nap runs its full length. */
void wb_poller_wake(atomic_uint *asleep);

/* No sweep runs between these two. */
void wb_poller_pause(wb_poller *poller);
void wb_poller_resume(wb_poller *poller);

#endif
