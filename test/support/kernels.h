/* Test kernels, written once. On a CPU rank each block is one thread with one lane. */
#ifndef WB_TEST_KERNELS_H
#define WB_TEST_KERNELS_H

#include <warpbell/device.h>

#include "support/world.h"

#ifdef __cplusplus
extern "C" {
#endif

#define KERNEL_VALUES 4
#define WATCHED_BLOCKS 64

/* In host memory. */
typedef struct kernel_report {
    uint32_t failed_line;
    uint32_t go; /* for the host to release a kernel that waits on it */
    uint64_t results[KERNEL_VALUES];
    uint32_t stages[WATCHED_BLOCKS]; /* see watch.h */
} kernel_report;

typedef struct kernel_args {
    wb_ctx ctx;
    wb_buffer buffer;
    kernel_report *report;
    uint64_t values[KERNEL_VALUES];
    int rank, nranks;
    uint32_t block, blocks, lane, lanes;
} kernel_args;

typedef struct kernel {
    const char *file;
    void (*on_cpu)(kernel_args k);
    const void *on_gpu;
} kernel;

#ifdef __CUDACC__
#define KERNEL_FOR_GPU(name)                                                 \
    static __global__ void __launch_bounds__(1024) name##_gpu(kernel_args k) \
    {                                                                        \
        k.block = blockIdx.x;                                                \
        k.lane = threadIdx.x;                                                \
        name##_body(k);                                                      \
    }
#define KERNEL_GPU_ENTRY(name) (const void *)name##_gpu
#else
#define KERNEL_FOR_GPU(name)
#define KERNEL_GPU_ENTRY(name) NULL
#endif

/* KERNEL(name) { ... } defines `name`, with `k` as its argument. */
#define KERNEL(name)                                                            \
    WB_DEVICE_FN void name##_body(kernel_args k);                               \
    KERNEL_FOR_GPU(name)                                                        \
    static const kernel name = {__FILE__, name##_body, KERNEL_GPU_ENTRY(name)}; \
    WB_DEVICE_FN void name##_body(kernel_args k)

/* Goes on afterwards, so that a block's threads stay together. */
#define CHECK(condition) ((condition) ? (void)0 : kernel_fail(k, __LINE__))
#define CHECK_OK(call) CHECK((call) == WB_OK)

WB_DEVICE_FN void kernel_fail(kernel_args k, uint32_t line)
{
    if (!wb_load32(&k.report->failed_line))
        wb_store32(&k.report->failed_line, line);
}

/* Ends loops early once something has failed. Not the same for all lanes. */
WB_DEVICE_FN bool kernel_has_failed(kernel_args k)
{
    return wb_load32(&k.report->failed_line) != 0;
}

WB_DEVICE_FN uint32_t kernel_thread(kernel_args k)
{
    return k.block * k.lanes + k.lane;
}

WB_DEVICE_FN int next_rank(kernel_args k)
{
    return (k.rank + 1) % k.nranks;
}

WB_DEVICE_FN int previous_rank(kernel_args k)
{
    return (k.rank + k.nranks - 1) % k.nranks;
}

WB_DEVICE_FN uint8_t *bytes_at(kernel_args k, size_t offset)
{
    return (uint8_t *)wb_local(wb_at(k.buffer, offset));
}

WB_DEVICE_FN uint64_t *words_at(kernel_args k, size_t offset)
{
    return (uint64_t *)bytes_at(k, offset);
}

/* Never zero in any byte, so that it differs from untouched memory. */
WB_DEVICE_FN uint64_t pattern(uint64_t seed, uint64_t position)
{
    const uint64_t mixed = (position + 1 + (seed << 40)) * 0x9e3779b97f4a7c15u;
    return (mixed ^ mixed >> 29) | 0x0101010101010101u;
}

typedef struct kernel_launch {
    uint32_t blocks, lanes;
    uint64_t values[KERNEL_VALUES];
} kernel_launch;

/* Several kernels may be started, each beside the others; kernels_finish waits for all of them,
 * and fails the rank if a CHECK has failed. */
void kernel_start(world_rank *rank, const kernel *code, kernel_launch launch);
void kernels_finish(world_rank *rank);
kernel_report *kernels_report(world_rank *rank);

/* The stream of the first kernel started; NULL on a CPU rank. kernels_finish waits for it too. */
void *kernels_stream(world_rank *rank);

/* START(rank, kernel, blocks, lanes, values...) */
#define START(rank, code, blocks, lanes, ...)                         \
    do {                                                              \
        const kernel_launch launch_ = {blocks, lanes, {__VA_ARGS__}}; \
        kernel_start(rank, &(code), launch_);                         \
    } while (0)

#define RUN(rank, ...)            \
    do {                          \
        START(rank, __VA_ARGS__); \
        kernels_finish(rank);     \
    } while (0)

#ifdef __cplusplus
}
#endif

#endif
