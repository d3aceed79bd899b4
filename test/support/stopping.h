/* Ranks that stop their own process with SIGSTOP. */
#ifndef WB_TEST_STOPPING_H
#define WB_TEST_STOPPING_H

#include <signal.h>
#include <stdio.h>

#include "support/watch.h"

static inline void wake_up_after(int seconds)
{
    struct sigevent event;
    memset(&event, 0, sizeof event);
    event.sigev_notify = SIGEV_SIGNAL;
    event.sigev_signo = SIGCONT;
    const struct itimerspec when = {{0, 0}, {seconds, 0}};
    timer_t timer;
    expect(timer_create(CLOCK_MONOTONIC, &event, &timer) == 0);
    expect(timer_settime(timer, 0, &when, NULL) == 0);
}

/* A survivor that has failed will not send the signal. */
static inline void wake_up_in_any_case(void)
{
    wake_up_after(LONG_MS / 1000);
}

static inline bool is_stopped(pid_t process)
{
    char path[32], state = 0;
    snprintf(path, sizeof path, "/proc/%d/stat", (int)process);
    FILE *stat = fopen(path, "r");
    expect(stat);
    const bool known = fscanf(stat, "%*s (%*[^)]) %c", &state) == 1;
    fclose(stat);
    return known && state == 'T';
}

#endif
