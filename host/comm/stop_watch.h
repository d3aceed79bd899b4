/* Measures how long this process did not run, as under SIGSTOP, a debugger or a frozen cgroup. */
#ifndef WB_HOST_COMM_STOP_WATCH_H
#define WB_HOST_COMM_STOP_WATCH_H

#include <stdatomic.h>

#include "base/os.h"

typedef struct wb_stop_watch {
    pthread_t thread;
    atomic_bool running;
    int64_t seen_ms, stopped_ms;
} wb_stop_watch;

wb_status wb_stop_watch_start(wb_stop_watch *watch);

/* Returns the milliseconds for which the process was stopped. Safe after a failed start. */
int64_t wb_stop_watch_end(wb_stop_watch *watch);

#endif
