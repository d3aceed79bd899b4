/* Long copies within one GPU. Only a kernel in the program's context makes them at full speed. But
 * its launch may wait behind the program's calls, and it may never start while the user's kernels
 * fill the GPU and wait for its data. So a thread of its own launches it, a copy that is overdue is
 * called off, and the caller moves the data another way. */
#ifndef WB_HOST_ENGINE_PROXY_KERNEL_COPY_H
#define WB_HOST_ENGINE_PROXY_KERNEL_COPY_H

#include "engine/proxy/copy_kernel.h"
#include "memory/memory.h"
#include "platform/copy_stream.h"
#include "platform/poller.h"

typedef struct wb_kernel_copy {
    const wb_platform *platform;
    wb_copy_stream *side; /* runs no kernel, so it never waits for an SM */
    wb_memory *gate;      /* a wb_kernel_copy_gate */
    /* In pinned memory, for the streams to write: how many copies have ended, and the gate's count
     * when it was last read. */
    uint32_t *ended, *blocks_inside;
    uint32_t epoch;
    wb_kernel_copy_args orders[WB_COPY_LIST_LENGTH];
    atomic_uint ordered;
    uint32_t called_off; /* this many copies must end before the next is ordered */
    int64_t due_us;
    bool calling_off;

    /* The launching thread's. `marked` launches are followed by a store to `ended`. */
    wb_poller launcher;
    atomic_uint asleep;
    void *kernels; /* its CUstream */
    uint32_t launched, marked;
    atomic_bool has_failed;
} wb_kernel_copy;

typedef enum wb_kernel_copy_outcome {
    WB_KERNEL_COPY_RUNNING,
    WB_KERNEL_COPY_DONE,
    WB_KERNEL_COPY_CALLED_OFF /* partly done at most, and no more will be */
} wb_kernel_copy_outcome;

/* For a GPU rank. `copy` must be zeroed. Close it whatever the outcome. */
wb_status wb_kernel_copy_open(wb_kernel_copy *copy, wb_copy_stream *side);
void wb_kernel_copy_close(wb_kernel_copy *copy);

/* False while kernels that were called off have yet to end. */
bool wb_kernel_copy_is_usable(const wb_kernel_copy *copy);

/* At most WB_COPY_LIST_LENGTH between two outcomes. */
void wb_kernel_copy_order(wb_kernel_copy *copy, void *to, const void *from, uint32_t bytes);

/* The outcome of all orders since the last DONE or CALLED_OFF. Calls them off if overdue. */
wb_kernel_copy_outcome wb_kernel_copy_poll(wb_kernel_copy *copy);

/* Waits for every kernel that was ordered. With a failed side stream none can be called off. */
void wb_kernel_copy_await(wb_kernel_copy *copy);

#endif
