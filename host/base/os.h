/* Time, threads, processes, random bytes and hashes. */
#ifndef WB_HOST_BASE_OS_H
#define WB_HOST_BASE_OS_H

#include <pthread.h>
#include <signal.h>

#include <warpbell.h>

#define WB_COUNT(array) (sizeof(array) / sizeof *(array))

int64_t wb_now_us(void); /* monotonic */
int64_t wb_now_ms(void);
void wb_sleep_us(int64_t microseconds);

wb_status wb_random(void *data, size_t bytes);

/* Not cryptographic. To hash several things, pass one result as the next seed. */
uint64_t wb_hash(uint64_t seed, const void *data, size_t bytes);
uint64_t wb_hash_text(uint64_t hash, const char *text); /* FNV-1a */

/* Equal for all processes under one running Linux kernel, whatever their containers. */
uint64_t wb_kernel_id(void);

/* Differs between any two processes of a job, on any hosts, a forked child included. */
uint64_t wb_process_id(void);

/* Whether a process has begun to exit and has yet to close its files. */
bool wb_is_exiting(pid_t process);

/* For naming the cause when a library that needed one gives only "operating system error". */
bool wb_is_out_of_descriptors(void);

/* Starts a library thread. It takes no signals: those belong to the application. */
wb_status wb_thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *arg);

/* Between these two, a write by this thread to a closed pipe or past `ulimit -f` only fails. It
 * raises no SIGPIPE or SIGXFSZ, which would kill the process. */
sigset_t wb_hold_write_signals(void);
void wb_discard_write_signals(const sigset_t *held);

static inline size_t wb_round_up(size_t value, size_t unit)
{
    return (value + unit - 1) / unit * unit;
}

#endif
