/* Long copies within one GPU. Only a kernel makes them at full speed, and a kernel may never start
 * while the user's fill the GPU and wait for its data. So these can be called off. */
#ifndef WB_HOST_ENGINE_PROXY_KERNEL_COPY_H
#define WB_HOST_ENGINE_PROXY_KERNEL_COPY_H

#include "memory/memory.h"
#include "platform/copy_stream.h"

/* In pinned memory, for the lanes to write. */
typedef struct wb_bulk_marks {
    uint32_t ended;         /* launches */
    uint32_t blocks_inside; /* the gate's, when last read */
} wb_bulk_marks;

typedef struct wb_bulk {
    const wb_platform *platform;
    wb_lane kernels;
    wb_lane *side;   /* holds no kernel, so it always moves */
    wb_memory *gate; /* a wb_bulk_gate */
    wb_bulk_marks *marks;
    uint32_t epoch;
    uint32_t launched, polled, marked, called_off; /* counts of launches */
    int64_t due_us;
    bool calling_off;
} wb_bulk;

typedef enum wb_bulk_outcome {
    WB_BULK_RUNNING,
    WB_BULK_DONE,
    WB_BULK_CALLED_OFF /* partly done at most, and no more will be */
} wb_bulk_outcome;

/* `bulk` is zeroed. Close it whatever the outcome. Its failures fail `side`. */
wb_status wb_bulk_open(wb_bulk *bulk, const wb_platform *platform, wb_lane *side);
void wb_bulk_close(wb_bulk *bulk);

/* Not while kernels that were called off still wait for an SM. */
bool wb_bulk_is_usable(const wb_bulk *bulk);

void wb_bulk_launch(wb_bulk *bulk, void *to, const void *from, uint32_t bytes);

/* Of all launches since the last outcome. */
wb_bulk_outcome wb_bulk_poll(wb_bulk *bulk);

#endif
