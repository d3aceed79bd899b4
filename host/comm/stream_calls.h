/* The kernel behind the stream-ordered calls. */
#ifndef WB_HOST_COMM_STREAM_CALLS_H
#define WB_HOST_COMM_STREAM_CALLS_H

#include <warpbell.h>

#include "platform/builtin_kernel.h"

typedef enum wb_stream_step {
    WB_STEP_PUT_PARTS,
    WB_STEP_PUT_SIGNAL,
    WB_STEP_WAIT,
    WB_STEP_BARRIER
} wb_stream_step;

typedef struct wb_stream_args {
    wb_stream_step step;
    int peer, channel;
    bool queued; /* a put's peer is queued, not mapped */
    wb_ctx ctx;
    wb_team team;
    wb_location dst, src, sig;
    uint64_t bytes, count;
    uint64_t part_bytes; /* WB_STEP_PUT_PARTS: each block's share */
} wb_stream_args;

#ifndef __CUDACC__
extern wb_builtin_kernel wb_stream_kernel;
#endif

#endif
