/* Long copies within one GPU. Only a kernel makes them at full speed, but ours may never start
 * while the user's kernels fill the GPU and wait for its data. So a copy that is overdue is called
 * off, and the caller moves the data another way. */
#ifndef WB_HOST_ENGINE_PROXY_KERNEL_COPY_H
#define WB_HOST_ENGINE_PROXY_KERNEL_COPY_H

#include "memory/memory.h"
#include "platform/copy_stream.h"

/* In pinned memory, for the streams to write. */
typedef struct wb_kernel_copy_marks {
    uint32_t ended;         /* how many launches have ended */
    uint32_t blocks_inside; /* the gate's, when last read */
} wb_kernel_copy_marks;

typedef struct wb_kernel_copy {
    const wb_platform *platform;
    wb_copy_stream kernels;
    wb_copy_stream *side; /* runs no kernel, so it never waits for an SM */
    wb_memory *gate;      /* a wb_kernel_copy_gate */
    wb_kernel_copy_marks *marks;
    uint32_t epoch;
    /* Counts of launches: in all, at the last poll, followed by a store to marks->ended, and that
     * must end before the next launch. */
    uint32_t launched, polled, marked, called_off;
    int64_t due_us;
    bool calling_off;
} wb_kernel_copy;

typedef enum wb_kernel_copy_outcome {
    WB_KERNEL_COPY_RUNNING,
    WB_KERNEL_COPY_DONE,
    WB_KERNEL_COPY_CALLED_OFF /* partly done at most, and no more will be */
} wb_kernel_copy_outcome;

/* `copy` must be zeroed. Close it whatever the outcome. Its failures set side->failed. */
wb_status wb_kernel_copy_open(wb_kernel_copy *copy, const wb_platform *platform,
                              wb_copy_stream *side);
void wb_kernel_copy_close(wb_kernel_copy *copy);

/* False while kernels that were called off still wait for an SM. */
bool wb_kernel_copy_is_usable(const wb_kernel_copy *copy);

void wb_kernel_copy_launch(wb_kernel_copy *copy, void *to, const void *from, uint32_t bytes);

/* The outcome of all launches since the last DONE or CALLED_OFF. Calls them off if overdue. */
wb_kernel_copy_outcome wb_kernel_copy_poll(wb_kernel_copy *copy);

#endif
