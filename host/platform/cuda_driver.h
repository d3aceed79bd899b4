/* The CUDA driver boundary. Only for builds with WB_CUDA. */
#ifndef WB_HOST_PLATFORM_CUDA_DRIVER_H
#define WB_HOST_PLATFORM_CUDA_DRIVER_H

#include <cuda.h>

#include "base/error.h"
#include "base/library.h"

/* Only this version tells the instances of a MIG GPU apart. CUDA 13 makes it the default. */
#ifndef cuDeviceGetUuid
#define cuDeviceGetUuid cuDeviceGetUuid_v2
#endif

/* clang-format off */
#define WB_CUDA_FUNCTIONS(F) \
    F(cuInit) \
    F(cuDriverGetVersion) \
    F(cuDeviceGetName) \
    F(cuGetErrorName) \
    F(cuGetErrorString) \
    F(cuDeviceGet) \
    F(cuDeviceGetCount) \
    F(cuDeviceGetAttribute) \
    F(cuDeviceGetPCIBusId) \
    F(cuDeviceGetUuid) \
    F(cuDeviceCanAccessPeer) \
    F(cuDeviceGetP2PAttribute) \
    F(cuDevicePrimaryCtxRetain) \
    F(cuDevicePrimaryCtxRelease) \
    F(cuCtxGetDevice) \
    F(cuCtxSetLimit) \
    F(cuModuleGetLoadingMode) \
    F(cuCtxPushCurrent) \
    F(cuCtxPopCurrent) \
    F(cuCtxGetStreamPriorityRange) \
    F(cuThreadExchangeStreamCaptureMode) \
    F(cuStreamCreateWithPriority) \
    F(cuStreamDestroy) \
    F(cuStreamQuery) \
    F(cuStreamSynchronize) \
    F(cuStreamBatchMemOp) \
    F(cuMemcpyAsync) \
    F(cuMemcpy2DAsync) \
    F(cuMemsetD8Async) \
    F(cuMemGetAllocationGranularity) \
    F(cuMemCreate) \
    F(cuMemRelease) \
    F(cuMemAddressReserve) \
    F(cuMemAddressFree) \
    F(cuMemMap) \
    F(cuMemUnmap) \
    F(cuMemGetAccess) \
    F(cuMemSetAccess) \
    F(cuMemExportToShareableHandle) \
    F(cuMemImportFromShareableHandle) \
    F(cuMemGetHandleForAddressRange) \
    F(cuMemGetAddressRange) \
    F(cuMemRetainAllocationHandle) \
    F(cuMemGetAllocationPropertiesFromHandle) \
    F(cuPointerGetAttribute) \
    F(cuPointerSetAttribute) \
    F(cuIpcGetMemHandle) \
    F(cuIpcOpenMemHandle) \
    F(cuIpcCloseMemHandle) \
    F(cuCtxEnablePeerAccess) \
    F(cuMemHostAlloc) \
    F(cuMemFreeHost) \
    F(cuMemHostRegister) \
    F(cuMemHostUnregister) \
    F(cuMemHostGetDevicePointer) \
    F(cuLibraryLoadData) \
    F(cuLibraryGetKernel) \
    F(cuKernelGetFunction) \
    F(cuLaunchKernel)

/* NULL with an older driver. */
#if CUDA_VERSION >= 13000
#define WB_CUDA_OPTIONAL_FUNCTIONS(F) F(cuMemcpyBatchAsync)
#else
#define WB_CUDA_OPTIONAL_FUNCTIONS(F)
#endif
/* clang-format on */

typedef struct wb_cuda_driver {
    WB_CUDA_FUNCTIONS(WB_FUNCTION_POINTER)
    WB_CUDA_OPTIONAL_FUNCTIONS(WB_FUNCTION_POINTER)
} wb_cuda_driver;

extern wb_cuda_driver wb_cuda;

/* Fills wb_cuda and initialises the driver, once. WB_ERR_UNSUPPORTED: no driver or no GPU;
 * WB_ERR_SYSTEM: there is a driver, and it is broken. */
wb_status wb_cuda_load(void);

wb_status wb_cuda_uuid(int device, unsigned char uuid[16]);

wb_status wb_cuda_check(CUresult result, const char *call);
#define WB_CUDA_CALL(function, ...) wb_cuda_check(wb_cuda.function(__VA_ARGS__), #function)

int wb_cuda_attribute(int device, CUdevice_attribute which); /* 0 if the driver knows none */

/* Non-blocking and of the highest priority, so that it does not queue behind waiting kernels. */
wb_status wb_cuda_stream_create(CUstream *stream);

#endif
