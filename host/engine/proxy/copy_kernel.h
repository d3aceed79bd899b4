/* The kernel behind kernel_copy.h. */
#ifndef WB_HOST_ENGINE_PROXY_COPY_KERNEL_H
#define WB_HOST_ENGINE_PROXY_COPY_KERNEL_H

#include "platform/builtin_kernel.h"

enum { WB_KERNEL_COPY_THREADS = 1024, WB_KERNEL_COPY_BLOCK_BYTES = 128 << 10 };

/* The gate through which the host calls copies off. It is one 64-bit word, so that a block counts
 * itself in and reads the epoch in one atomic. Once the host has changed the epoch and then seen no
 * block inside, no block of the old epoch will copy. */
typedef struct WBI_ALIGNED(8) wb_kernel_copy_gate {
    uint32_t blocks_inside, epoch;
} wb_kernel_copy_gate;

typedef struct wb_kernel_copy_args {
    void *to;
    const void *from;
    uint32_t bytes, epoch;
    wb_kernel_copy_gate *gate;
} wb_kernel_copy_args;

#ifndef __CUDACC__
extern wb_builtin_kernel wb_copy_kernel;
#endif

#endif
