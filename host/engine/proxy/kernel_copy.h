/* Long copies within one GPU. Only a kernel makes them at full speed, and a kernel may never start
 * while the user's fill the GPU and wait for its data. So these can be called off. */
#ifndef WB_HOST_ENGINE_PROXY_KERNEL_COPY_H
#define WB_HOST_ENGINE_PROXY_KERNEL_COPY_H

#include "memory/memory.h"
#include "platform/copy_stream.h"

/* In pinned memory, for the streams to write. */
typedef struct wb_kernel_copy_marks {
    uint32_t ended;         /* launches */
    uint32_t blocks_inside; /* the gate's, when last read */
} wb_kernel_copy_marks;

typedef struct wb_kernel_copy {
    const wb_platform *platform;
    wb_copy_stream kernels;
    wb_copy_stream *side; /* holds no kernel, so it always moves */
    wb_memory *gate;      /* a wb_kernel_copy_gate */
    wb_kernel_copy_marks *marks;
    uint32_t epoch;
    uint32_t launched, polled, marked, called_off; /* counts of launches */
    int64_t due_us;
    bool calling_off;
} wb_kernel_copy;

typedef enum wb_kernel_copy_outcome {
    WB_KERNEL_COPY_RUNNING,
    WB_KERNEL_COPY_DONE,
    WB_KERNEL_COPY_CALLED_OFF /* partly done at most, and no more will be */
} wb_kernel_copy_outcome;

/* `bulk` is zeroed. Close it whatever the outcome. Its failures fail `side`. */
wb_status wb_kernel_copy_open(wb_kernel_copy *copy, const wb_platform *platform,
                              wb_copy_stream *side);
void wb_kernel_copy_close(wb_kernel_copy *copy);

/* Not while kernels that were called off still wait for an SM. */
bool wb_kernel_copy_is_usable(const wb_kernel_copy *copy);

void wb_kernel_copy_launch(wb_kernel_copy *copy, void *to, const void *from, uint32_t bytes);

/* Of all launches since the last outcome. */
wb_kernel_copy_outcome wb_kernel_copy_poll(wb_kernel_copy *copy);

#endif
