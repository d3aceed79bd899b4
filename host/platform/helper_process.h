/* The life of a helper process (helper.h). Its program, host/helper/, is embedded in the library,
 * so it is there however the library was installed or linked, and is of the same version. */
#ifndef WB_HOST_PLATFORM_HELPER_PROCESS_H
#define WB_HOST_PLATFORM_HELPER_PROCESS_H

#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>

#include "base/error.h"

typedef struct wb_helper_process {
    int socket;
    pid_t pid;
    /* The process's parent. The kernel kills the process when this thread ends, however the rank
     * does. So it lives as long as the process, and only waits for that. */
    pthread_t keeper;
    bool has_keeper;
    atomic_bool ended;
    int wait_status; /* once it has ended; 0 if the program has reaped it */
    bool ended_well; /* after wb_helper_process_await_end */
} wb_helper_process;

/* `process` must be zeroed. It runs near `numa_node`. */
wb_status wb_helper_process_start(wb_helper_process *process, int numa_node);

/* Sends a message, with a descriptor unless `fd` is -1. The process answers each with an outcome.
 */
wb_status wb_helper_process_send(wb_helper_process *process, const void *message, size_t bytes,
                                 int fd);
wb_status wb_helper_process_await_outcome(wb_helper_process *process);

wb_status wb_helper_process_status(const wb_helper_process *process); /* fails once it has ended */

/* The process ends when it finds its socket shut. If it does not, the second call kills it. Both
 * are safe on one that never started, or has been awaited. */
void wb_helper_process_hang_up(wb_helper_process *process);
void wb_helper_process_await_end(wb_helper_process *process);

#endif
