/* A stand-in for libcuda.so.1, with the calls that Warpbell makes. GPU memory is a file in memory,
 * and a stream does its work at once. Contexts and access grants are enforced as cuda.h describes
 * them: a call breaks the rules with an error, and a kernel with a fault. */
#ifndef WB_TEST_DRIVER_DRIVER_H
#define WB_TEST_DRIVER_DRIVER_H

#pragma GCC visibility push(default)
#include <cuda.h>

#include "driver/host.h"

#if CUDA_VERSION < 13000
#define cuDeviceGetUuid cuDeviceGetUuid_v2
#endif

stand_in_add_kernel_fn stand_in_add_kernel;
stand_in_contexts_fn stand_in_contexts;
#pragma GCC visibility pop

#define REQUIRE(condition, error)      \
    do {                               \
        if (!(condition))              \
            return CUDA_ERROR_##error; \
    } while (0)

/* A GPU is its number on the host, and a device is its number in this process. */
int gpu_of(CUdevice device);   /* -1 if there is no such device */
CUdevice device_of(int gpu);   /* -1 if it is not visible */
int current_gpu(void);         /* -1 without a context */
CUcontext context_of(int gpu); /* the primary one */
int gpu_of_context(CUcontext context);
bool has_peer_access(int from_gpu, int to_gpu); /* by cuCtxEnablePeerAccess */

/* Whether the current context's copies may touch all the bytes. Stream stores cannot reach pageable
 * memory. */
bool may_touch(CUdeviceptr address, size_t bytes, bool pageable_too);

#endif
