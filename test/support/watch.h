/* Watching test kernels from the host while they are stuck. */
#ifndef WB_TEST_WATCH_H
#define WB_TEST_WATCH_H

#include <string.h>
#include <time.h>

#include "support/kernels.h"

#define SHORT_MS 40
#define LONG_MS 20000

/* Each block stores how far it has come in its own byte of the report's results. A shared count
 * would need an atomic on host memory, which a GPU behind PCIe does not promise. */
enum { ENTERED = 1, RETURNED };
#define WATCHED_BLOCKS (KERNEL_VALUES * sizeof(uint64_t))

WB_DEVICE_FN uint8_t *stage_of(kernel_report *report, size_t block)
{
    return (uint8_t *)report->results + block;
}

WB_DEVICE_FN void mark_block(kernel_args k, uint8_t stage)
{
    wb_scope_sync(WB_BLOCK);
    CHECK(k.block < WATCHED_BLOCKS);
    if (k.lane != 0 || k.block >= WATCHED_BLOCKS)
        return;
#ifdef __CUDA_ARCH__
    *(volatile uint8_t *)stage_of(k.report, k.block) = stage;
#else
    __atomic_store_n(stage_of(k.report, k.block), stage, __ATOMIC_RELEASE);
#endif
}

WB_DEVICE_FN wb_ref signal_at(kernel_args k, int nth)
{
    return wb_at(k.buffer, (size_t)nth * WB_SIGNAL_BYTES);
}

/* Those that have come at least so far. */
static inline uint64_t blocks_that(world_rank *rank, uint8_t stage)
{
    uint64_t count = 0;
    for (size_t block = 0; block < WATCHED_BLOCKS; block++)
        count += __atomic_load_n(stage_of(kernels_report(rank), block), __ATOMIC_ACQUIRE) >= stage;
    return count;
}

static inline void forget_blocks(world_rank *rank)
{
    memset(kernels_report(rank)->results, 0, WATCHED_BLOCKS);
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
