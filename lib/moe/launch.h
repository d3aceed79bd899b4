/* The boundary to the CUDA runtime. For WB_DEVICE_CPU everything runs at once, on the caller. */
#ifndef WB_MOE_LAUNCH_H
#define WB_MOE_LAUNCH_H

#include "scratch.h"

#ifdef __cplusplus
extern "C" {
#endif

/* cudaStreamPerThread, for work that belongs to no stream of the caller's. */
#define MOE_OWN_STREAM ((void *)2)

typedef struct moe_launcher {
    int device;
    bool any_queued;
    bool launches_early;   /* its kernels wait for the one before; see moe_await_last_kernel */
    unsigned gpu_sms, sms; /* all that there are, and the most for one kernel */
    char gpu_uuid[16];
    uint32_t bulk_bytes; /* the most that a call can have */
    moe_scratch *cpu_scratch;
    moe_report *report; /* zeroed host memory that kernels can write */
} moe_launcher;

static inline uint64_t moe_smaller(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

static inline uint64_t moe_larger(uint64_t a, uint64_t b)
{
    return a < b ? b : a;
}

/* Loads the kernels, which must not wait until a peer's are running, and counts the SMs.
 * Close it whatever the outcome. */
wb_status moe_launcher_open(moe_launcher *launcher, uint32_t nranks);
void moe_launcher_close(moe_launcher *launcher);

wb_status moe_launch(const moe_launcher *launcher, moe_step step, const moe_call *call,
                     unsigned blocks, void *stream);

/* Copies, or zeroes if `from` is NULL, in stream order, and waits. */
wb_status moe_copy(const moe_launcher *launcher, void *to, const void *from, size_t bytes,
                   void *stream);

wb_status moe_wait_for(const moe_launcher *launcher, void *stream);

bool moe_is_capturing(const moe_launcher *launcher, void *stream);

/* Sets this thread's cudaStreamCaptureMode, and returns the old one. When it is relaxed, the thread
 * may allocate and wait while it captures a graph. */
#define MOE_RELAXED_CAPTURE 2
int moe_set_capture_mode(const moe_launcher *launcher, int mode);

#ifdef __cplusplus
}
#endif

#endif
