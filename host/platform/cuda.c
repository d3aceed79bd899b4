/* GPU ranks: the device's primary context, and buffers from CUDA's virtual memory API. */
#ifdef WB_CUDA

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "platform/cuda_driver.h"
#include "platform/cuda_memory.h"
#include "platform/nvml.h"
#include "platform/platform.h"

static wb_status identify(int device, wb_gpu_identity *gpu)
{
    *gpu = (wb_gpu_identity){0};
    WB_TRY(wb_cuda_uuid(device, gpu->uuid));
    WB_TRY(WB_CUDA_CALL(cuDeviceGetPCIBusId, gpu->pci, sizeof gpu->pci, device));
    for (char *c = gpu->pci; *c; c++)
        *c = (char)tolower(*c);
    return WB_OK;
}

static void enter(const wb_platform *platform)
{
    wb_cuda.cuCtxPushCurrent(platform->context);
}

static void leave(const wb_platform *platform)
{
    (void)platform;
    CUcontext popped;
    wb_cuda.cuCtxPopCurrent(&popped);
}

static void close_platform(wb_platform *platform)
{
    if (platform->stream)
        wb_cuda.cuStreamDestroy(platform->stream);
    wb_cuda.cuDevicePrimaryCtxRelease(platform->device);
}

static wb_reach reach(const wb_platform *platform, const wb_gpu_identity *peer)
{
    if (memcmp(peer->uuid, platform->gpu.uuid, sizeof peer->uuid) == 0)
        return WB_REACH_ATOMIC;
    int count = 0;
    wb_cuda.cuDeviceGetCount(&count);
    for (int device = 0; device < count; device++) {
        wb_gpu_identity gpu;
        if (identify(device, &gpu) != WB_OK || memcmp(gpu.uuid, peer->uuid, sizeof gpu.uuid) != 0)
            continue;
        int access = 0, atomics = 0;
        wb_cuda.cuDeviceCanAccessPeer(&access, platform->device, device);
        wb_cuda.cuDeviceGetP2PAttribute(&atomics, CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED,
                                        platform->device, device);
        return !access ? WB_REACH_NONE : atomics ? WB_REACH_ATOMIC : WB_REACH_COPY;
    }
    return wb_nvml_reach(&platform->gpu, peer); /* hidden by CUDA_VISIBLE_DEVICES */
}

/* Any of the caller's threads may get here. In that thread's own capture mode, the wait could
 * invalidate a graph that another thread is capturing. */
static wb_status copy(const wb_platform *platform, void *to, const void *from, size_t bytes)
{
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    wb_cuda.cuThreadExchangeStreamCaptureMode(&mode);
    wb_status status =
        WB_CUDA_CALL(cuMemcpyAsync, (CUdeviceptr)to, (CUdeviceptr)from, bytes, platform->stream);
    if (status == WB_OK)
        status = WB_CUDA_CALL(cuStreamSynchronize, platform->stream);
    wb_cuda.cuThreadExchangeStreamCaptureMode(&mode);
    return status;
}

static wb_status fill(const wb_platform *platform, void *to, int byte, size_t bytes)
{
    WB_TRY(WB_CUDA_CALL(cuMemsetD8Async, (CUdeviceptr)to, (unsigned char)byte, bytes,
                        platform->stream));
    return WB_CUDA_CALL(cuStreamSynchronize, platform->stream);
}

static wb_status allocate_pinned(size_t bytes, void **memory)
{
    WB_TRY(WB_CUDA_CALL(cuMemHostAlloc, memory, bytes,
                        CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP));
    memset(*memory, 0, bytes);
    return WB_OK;
}

static void free_pinned(void *memory)
{
    if (memory)
        wb_cuda.cuMemFreeHost(memory);
}

static wb_status export_dmabuf(const wb_platform *platform, void *pages, size_t bytes, int *fd)
{
    if (!wb_cuda_attribute(platform->device, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED))
        return wb_fail(WB_ERR_UNSUPPORTED, "the GPU's driver offers none");
    return WB_CUDA_CALL(cuMemGetHandleForAddressRange, fd, (CUdeviceptr)pages, bytes,
                        CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0);
}

static void unmap_doorbells(void *page)
{
    wb_cuda.cuMemHostUnregister(page);
}

static wb_status map_doorbells(void *page, size_t bytes, void **for_kernels)
{
    WB_TRY(WB_CUDA_CALL(cuMemHostRegister, page, bytes,
                        CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP |
                            CU_MEMHOSTREGISTER_IOMEMORY));
    CUdeviceptr address = 0;
    const wb_status status = WB_CUDA_CALL(cuMemHostGetDevicePointer, &address, page, 0);
    if (status != WB_OK)
        unmap_doorbells(page);
    *for_kernels = (void *)address;
    return status;
}

static bool orders_adapter_writes(const wb_platform *platform)
{
    return wb_cuda_attribute(platform->device,
                             CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING) >=
           CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER;
}

/* Only over a coherent link does a GPU use the host's own page tables. */
static wb_memory_kind memory_kind(const wb_platform *platform)
{
    return wb_cuda_attribute(platform->device,
                             CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES)
               ? WB_MEMORY_COHERENT_GPU
               : WB_MEMORY_GPU;
}

wb_platform_ops wb_cuda_platform_ops = {
    .close = close_platform,
    .enter = enter,
    .leave = leave,
    .reach = reach,
    .allocate = wb_cuda_allocate,
    .renew = wb_cuda_renew,
    .borrow = wb_cuda_borrow,
    .export_piece = wb_cuda_export_piece,
    .import = wb_cuda_import,
    .grant = wb_cuda_grant,
    .unmap = wb_cuda_unmap,
    .allocate_pinned = allocate_pinned,
    .free_pinned = free_pinned,
    .copy = copy,
    .fill = fill,
    .export_dmabuf = export_dmabuf,
    .map_doorbells = map_doorbells,
    .unmap_doorbells = unmap_doorbells,
    .orders_adapter_writes = orders_adapter_writes,
    .memory_kind = memory_kind,
};

static wb_status choose_device(int wanted, int local_rank, CUdevice *device)
{
    int count;
    WB_TRY(WB_CUDA_CALL(cuDeviceGetCount, &count));
    if (wanted >= count || count == 0)
        return wb_fail(WB_ERR_ARG, "there is no GPU %d: this process sees %d", wanted, count);
    if (wanted != WB_DEVICE_AUTO || wb_cuda.cuCtxGetDevice(device) != CUDA_SUCCESS) {
        if (wanted < 0 && local_rank < 0 && count > 1)
            return wb_fail(
                WB_ERR_ARG,
                "a newcomer cannot tell which of %d GPUs is free; name one by the option "
                "`device` or by WB_DEVICE",
                count);
        WB_TRY(WB_CUDA_CALL(cuDeviceGet, device, wanted >= 0 ? wanted : abs(local_rank) % count));
    }
    const int major = wb_cuda_attribute(*device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
    if (major < 8)
        return wb_fail(WB_ERR_UNSUPPORTED, "GPU %d has compute capability %d.x; Warpbell needs 8.0",
                       *device, major);
    return WB_OK;
}

wb_status wb_cuda_platform_open(int device, int local_rank, wb_platform *platform)
{
    wb_platform gpu = {.ops = &wb_cuda_platform_ops};
    CUcontext context;
    CUstream stream = NULL;
    WB_TRY(choose_device(device, local_rank, &gpu.device));
    WB_TRY(identify(gpu.device, &gpu.gpu));
    WB_TRY(WB_CUDA_CALL(cuDevicePrimaryCtxRetain, &context, gpu.device));
    gpu.context = context;
    gpu.under_mps = wb_cuda_attribute(gpu.device, CU_DEVICE_ATTRIBUTE_MPS_ENABLED);
    CUmoduleLoadingMode loading;
    gpu.loads_lazily = wb_cuda.cuModuleGetLoadingMode(&loading) == CUDA_SUCCESS &&
                       loading == CU_MODULE_LAZY_LOADING;
    enter(&gpu);
    const wb_status status = wb_cuda_stream_create(&stream);
    if (wb_cuda_attribute(gpu.device, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED))
        gpu.nvlink_domain = wb_nvml_nvlink_domain(&gpu.gpu);
    leave(&gpu);
    gpu.stream = stream;
    if (status == WB_OK)
        *platform = gpu;
    else
        close_platform(&gpu);
    return status;
}

#endif
