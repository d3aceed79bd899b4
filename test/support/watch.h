/* Watching test kernels from the host while they are stuck. */
#ifndef WB_TEST_WATCH_H
#define WB_TEST_WATCH_H

#include <time.h>

#include "support/kernels.h"

#define SHORT_MS 40
#define LONG_MS 20000

/* Counts of blocks, in the report's results. */
enum { ENTERED, RETURNED };

WB_DEVICE_FN void count_block(kernel_args k, int which)
{
    wb_scope_sync(WB_BLOCK);
    if (k.lane == 0)
        wb_atomic_add64(&k.report->results[which], 1);
}

WB_DEVICE_FN wb_ref signal_at(kernel_args k, int nth)
{
    return wb_at(k.buffer, (size_t)nth * WB_SIGNAL_BYTES);
}

static inline uint64_t blocks_that(world_rank *rank, int which)
{
    return __atomic_load_n(&kernels_report(rank)->results[which], __ATOMIC_ACQUIRE);
}

static inline void forget_blocks(world_rank *rank)
{
    kernels_report(rank)->results[ENTERED] = kernels_report(rank)->results[RETURNED] = 0;
}

static inline double clock_ms(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e3 + (double)now.tv_nsec / 1e6;
}

static inline void sleep_ms(long milliseconds)
{
    const struct timespec length = {milliseconds / 1000, milliseconds % 1000 * 1000000};
    nanosleep(&length, NULL);
}

static inline void print_time(const world_rank *rank, const char *what, double milliseconds)
{
    printf("             %s rank %d: %s %.1f ms\n", rank->setup->gpu ? "GPU" : "CPU", rank->rank,
           what, milliseconds);
    fflush(stdout);
}

#endif
