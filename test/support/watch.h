/* Watching test kernels from the host while they are stuck. */
#ifndef WB_TEST_WATCH_H
#define WB_TEST_WATCH_H

#include <string.h>
#include <time.h>

#include "support/kernels.h"

#define SHORT_MS 40
#define LONG_MS 20000

/* Each block stores how far it has come in a word of its own. A shared count would need an atomic
 * on host memory, which a GPU behind PCIe does not promise. */
enum { ENTERED = 1, RETURNED };

WB_DEVICE_FN void mark_block(kernel_args k, uint32_t stage)
{
    wb_scope_sync(WB_BLOCK);
    CHECK(k.block < WATCHED_BLOCKS);
    if (k.lane == 0 && k.block < WATCHED_BLOCKS)
        wb_store32(&k.report->stages[k.block], stage);
}

WB_DEVICE_FN wb_ref signal_at(kernel_args k, int nth)
{
    return wb_at(k.buffer, (size_t)nth * WB_SIGNAL_BYTES);
}

/* Those that have come at least so far. */
static inline uint64_t blocks_that(world_rank *rank, uint32_t stage)
{
    uint64_t count = 0;
    for (size_t block = 0; block < WATCHED_BLOCKS; block++)
        count += wb_load32(&kernels_report(rank)->stages[block]) >= stage;
    return count;
}

static inline void forget_blocks(world_rank *rank)
{
    kernel_report *report = kernels_report(rank);
    memset(report->stages, 0, sizeof report->stages);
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
