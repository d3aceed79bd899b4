#ifdef WB_CUDA

#include "platform/cuda_memory.h"

#include <string.h>

#include "base/os.h"
#include "platform/cuda_driver.h"

_Static_assert(sizeof(CUipcMemHandle) == sizeof((wb_piece *)0)->handle &&
                   sizeof(CUmemFabricHandle) == sizeof(CUipcMemHandle),
               "a piece holds either kind of handle");

static CUmemAllocationHandleType handle_type(bool fabric_handle)
{
    return fabric_handle ? CU_MEM_HANDLE_TYPE_FABRIC : CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
}

static wb_status create(int device, bool fabric_handle, size_t *bytes,
                        CUmemGenericAllocationHandle *handle)
{
    const CUmemAllocationProp properties = {
        .type = CU_MEM_ALLOCATION_TYPE_PINNED,
        .requestedHandleTypes = handle_type(fabric_handle),
        .location = {CU_MEM_LOCATION_TYPE_DEVICE, device},
        .allocFlags.gpuDirectRDMACapable = (unsigned char)wb_cuda_attribute(
            device, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED),
    };
    size_t unit;
    WB_TRY(WB_CUDA_CALL(cuMemGetAllocationGranularity, &unit, &properties,
                        CU_MEM_ALLOC_GRANULARITY_RECOMMENDED));
    *bytes = wb_round_up(*bytes, unit);
    return WB_CUDA_CALL(cuMemCreate, handle, *bytes, &properties, 0);
}

void wb_cuda_unmap(const wb_mapping *mapping)
{
    if (mapping->kind == WB_MAPPING_IPC) {
        wb_cuda.cuIpcCloseMemHandle((CUdeviceptr)mapping->base);
    } else if (mapping->kind == WB_MAPPING_OURS) {
        wb_cuda.cuMemUnmap((CUdeviceptr)mapping->base, mapping->bytes);
        wb_cuda.cuMemAddressFree((CUdeviceptr)mapping->base, mapping->bytes);
    }
}

/* From here on the mapping alone keeps the memory. */
static wb_status map_and_release(CUdeviceptr address, size_t bytes,
                                 CUmemGenericAllocationHandle handle)
{
    const wb_status status = WB_CUDA_CALL(cuMemMap, address, bytes, 0, handle, 0);
    wb_cuda.cuMemRelease(handle);
    return status;
}

wb_status wb_cuda_allocate(const wb_platform *platform, size_t bytes, wb_mapping *mapping)
{
    CUmemGenericAllocationHandle handle;
    CUdeviceptr base = 0;
    WB_TRY(create(platform->device, platform->uses_fabric_handles, &bytes, &handle));
    wb_status status = WB_CUDA_CALL(cuMemAddressReserve, &base, bytes, 0, 0, 0);
    if (status != WB_OK) {
        wb_cuda.cuMemRelease(handle);
        return status;
    }
    *mapping = (wb_mapping){WB_MAPPING_OURS, (char *)base, bytes, -1};
    if ((status = map_and_release(base, bytes, handle)) != WB_OK ||
        (status = wb_cuda_grant(platform, mapping)) != WB_OK ||
        (status = platform->ops->fill(platform, mapping->base, 0, bytes)) != WB_OK)
        wb_cuda_unmap(mapping);
    return status;
}

static wb_status move_into(const wb_platform *platform, const wb_mapping *mapping,
                           const wb_mapping *fresh)
{
    CUmemGenericAllocationHandle handle;
    WB_TRY(platform->ops->copy(platform, fresh->base, mapping->base, mapping->bytes));
    WB_TRY(WB_CUDA_CALL(cuMemRetainAllocationHandle, &handle, fresh->base));
    wb_cuda.cuMemUnmap((CUdeviceptr)mapping->base, mapping->bytes);
    WB_TRY(map_and_release((CUdeviceptr)mapping->base, mapping->bytes, handle));
    return wb_cuda_grant(platform, mapping);
}

wb_status wb_cuda_renew(const wb_platform *platform, wb_mapping *mapping)
{
    wb_mapping fresh;
    WB_TRY(wb_cuda_allocate(platform, mapping->bytes, &fresh));
    const wb_status status = move_into(platform, mapping, &fresh);
    wb_cuda_unmap(&fresh);
    return status;
}

static unsigned pointer_attribute(const char *ptr, CUpointer_attribute which)
{
    unsigned value = 0;
    return wb_cuda.cuPointerGetAttribute(&value, which, (CUdeviceptr)ptr) == CUDA_SUCCESS ? value
                                                                                          : 0;
}

static bool is_virtual_memory(char *ptr)
{
    CUmemGenericAllocationHandle handle;
    return wb_cuda.cuMemRetainAllocationHandle(&handle, ptr) == CUDA_SUCCESS &&
           wb_cuda.cuMemRelease(handle) == CUDA_SUCCESS;
}

wb_status wb_cuda_borrow(const wb_platform *platform, char *ptr, size_t bytes, wb_mapping *mapping)
{
    const int device = (int)pointer_attribute(ptr, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
    if (pointer_attribute(ptr, CU_POINTER_ATTRIBUTE_IS_MANAGED))
        return wb_fail(WB_ERR_ARG, "%p is managed memory, which may move; use cudaMalloc",
                       (void *)ptr);
    if (pointer_attribute(ptr, CU_POINTER_ATTRIBUTE_MEMORY_TYPE) != CU_MEMORYTYPE_DEVICE)
        return wb_fail(WB_ERR_ARG, "%p is not GPU memory, and this is a GPU rank", (void *)ptr);
    if (device != platform->device)
        return wb_fail(WB_ERR_ARG, "%p is on GPU %d, but this rank uses GPU %d", (void *)ptr,
                       device, platform->device);
    CUdeviceptr first, next;
    size_t size;
    WB_TRY(WB_CUDA_CALL(cuMemGetAddressRange, &first, &size, (CUdeviceptr)ptr));
    *mapping = (wb_mapping){WB_MAPPING_BORROWED, (char *)first, size, -1};
    /* The virtual memory API may have laid several allocations end to end. */
    const bool in_pieces = is_virtual_memory(ptr);
    while (mapping->base + mapping->bytes < ptr + bytes) {
        char *end = mapping->base + mapping->bytes;
        if (!in_pieces || !is_virtual_memory(end) ||
            wb_cuda.cuMemGetAddressRange(&next, &size, (CUdeviceptr)end) != CUDA_SUCCESS)
            return wb_fail(WB_ERR_ARG, "%zu bytes from %p run %td past the end of their allocation",
                           bytes, (void *)ptr, ptr + bytes - end);
        mapping->bytes += size;
    }
    /* So that a synchronous copy has really ended before an adapter reads the memory. */
    const unsigned on = 1;
    if (!in_pieces)
        wb_cuda.cuPointerSetAttribute(&on, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, first);
    return WB_OK;
}

static wb_status export_handle(CUmemGenericAllocationHandle handle, bool fabric_handle,
                               wb_piece *piece)
{
    CUmemAllocationProp properties;
    WB_TRY(WB_CUDA_CALL(cuMemGetAllocationPropertiesFromHandle, &properties, handle));
    fabric_handle |= properties.requestedHandleTypes == CU_MEM_HANDLE_TYPE_FABRIC;
    if (!(properties.requestedHandleTypes & handle_type(fabric_handle)))
        return wb_fail(WB_ERR_UNSUPPORTED, "cuMemCreate was not asked for CU_MEM_HANDLE_TYPE_%s",
                       fabric_handle ? "FABRIC" : "POSIX_FILE_DESCRIPTOR");
    piece->kind = fabric_handle ? WB_PIECE_FABRIC : WB_PIECE_FD;
    const wb_status status = WB_CUDA_CALL(cuMemExportToShareableHandle,
                                          fabric_handle ? (void *)piece->handle : &piece->fd,
                                          handle, handle_type(fabric_handle), 0);
    if (status != WB_OK && wb_is_out_of_descriptors())
        return wb_fail_errno(EMFILE, "each of its pieces takes a descriptor");
    return status;
}

wb_status wb_cuda_export_piece(const wb_platform *platform, const wb_mapping *mapping, size_t at,
                               wb_piece *piece)
{
    CUmemGenericAllocationHandle handle;
    CUdeviceptr base;
    size_t bytes;
    WB_TRY(WB_CUDA_CALL(cuMemGetAddressRange, &base, &bytes, (CUdeviceptr)mapping->base + at));
    *piece = (wb_piece){.bytes = bytes, .kind = WB_PIECE_IPC, .fd = -1};
    if (wb_cuda.cuMemRetainAllocationHandle(&handle, (void *)base) == CUDA_SUCCESS) {
        const wb_status status = export_handle(handle, platform->uses_fabric_handles, piece);
        wb_cuda.cuMemRelease(handle);
        return status;
    }
    if (platform->uses_fabric_handles)
        return wb_fail(WB_ERR_UNSUPPORTED, "cudaMalloc's memory cannot be mapped from another "
                                           "host; use wb_alloc, or set WB_MNNVL=0");
    if (wb_cuda.cuIpcGetMemHandle((CUipcMemHandle *)piece->handle, base) != CUDA_SUCCESS)
        return wb_fail(WB_ERR_UNSUPPORTED,
                       "it has no IPC handle, as with cudaMallocAsync; use cudaMalloc or wb_alloc");
    return WB_OK;
}

static wb_status import_piece(const wb_piece *piece, CUdeviceptr address)
{
    const bool fabric_handle = piece->kind == WB_PIECE_FABRIC;
    CUmemGenericAllocationHandle handle;
    WB_TRY(WB_CUDA_CALL(cuMemImportFromShareableHandle, &handle,
                        fabric_handle ? (void *)piece->handle : (void *)(intptr_t)piece->fd,
                        handle_type(fabric_handle)));
    return map_and_release(address, piece->bytes, handle);
}

wb_status wb_cuda_import(const wb_piece *pieces, int count, wb_mapping *mapping)
{
    CUdeviceptr base = 0;
    size_t bytes = 0, mapped = 0;
    for (int i = 0; i < count; i++)
        bytes += pieces[i].bytes;
    if (pieces->kind == WB_PIECE_IPC) {
        CUipcMemHandle handle;
        memcpy(&handle, pieces->handle, sizeof handle);
        WB_TRY(WB_CUDA_CALL(cuIpcOpenMemHandle, &base, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
        *mapping = (wb_mapping){WB_MAPPING_IPC, (char *)base, bytes, -1};
        return WB_OK;
    }
    WB_TRY(WB_CUDA_CALL(cuMemAddressReserve, &base, bytes, 0, 0, 0));
    for (int i = 0; i < count; mapped += pieces[i++].bytes) {
        const wb_status status = import_piece(&pieces[i], base + mapped);
        if (status != WB_OK) {
            if (mapped)
                wb_cuda.cuMemUnmap(base, mapped);
            wb_cuda.cuMemAddressFree(base, bytes);
            return status;
        }
    }
    *mapping = (wb_mapping){WB_MAPPING_OURS, (char *)base, bytes, -1};
    return WB_OK;
}

/* Gives access to memory from cudaMalloc that belongs to another GPU's rank in this process. */
static wb_status enable_peer_access(const char *ptr)
{
    CUcontext owner;
    WB_TRY(WB_CUDA_CALL(cuPointerGetAttribute, &owner, CU_POINTER_ATTRIBUTE_CONTEXT,
                        (CUdeviceptr)ptr));
    if (!owner)
        return wb_fail(WB_ERR_UNSUPPORTED, "it is from a memory pool; use cudaMalloc or wb_alloc");
    const CUresult result = wb_cuda.cuCtxEnablePeerAccess(owner, 0);
    return result == CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED
               ? WB_OK
               : wb_cuda_check(result, "cuCtxEnablePeerAccess");
}

wb_status wb_cuda_grant(const wb_platform *platform, const wb_mapping *mapping)
{
    const bool borrowed = mapping->kind == WB_MAPPING_BORROWED;
    if (mapping->kind == WB_MAPPING_IPC ||
        (borrowed && (int)pointer_attribute(mapping->base, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) ==
                         platform->device))
        return WB_OK;
    if (borrowed && !is_virtual_memory(mapping->base))
        return enable_peer_access(mapping->base);
    const CUmemAccessDesc access = {{CU_MEM_LOCATION_TYPE_DEVICE, platform->device},
                                    CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    const CUdeviceptr base = (CUdeviceptr)mapping->base;
    unsigned long long granted = 0;
    if (!borrowed && wb_cuda.cuMemGetAccess(&granted, &access.location, base) == CUDA_SUCCESS &&
        granted == access.flags)
        return WB_OK;
    return WB_CUDA_CALL(cuMemSetAccess, base, mapping->bytes, &access, 1);
}

#endif
