/* The stand-in driver's memory: allocations, their mappings and who may reach them. */
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "driver/driver.h"

enum { GRANULE = 2 << 20, MOST_RANGES = 4096 };

/* At the start of an allocation's file, so that it travels with a descriptor. */
typedef struct origin {
    int host, gpu;
    size_t bytes;
    CUmemAllocationHandleType handle_types;
} origin;

typedef struct allocation {
    origin origin;
    int fd;
    atomic_int references;
} allocation;

/* What a fabric or IPC handle holds. */
typedef struct address_of_file {
    int channel, process, fd;
} address_of_file;

typedef enum range_kind { UNUSED, VIRTUAL, PLAIN, IPC, PINNED } range_kind;

// NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): the kind comes first in initialisers
typedef struct range {
    range_kind kind;
    CUdeviceptr base;
    size_t bytes;
    allocation *memory;
    unsigned granted; /* a bit for each GPU */
} range;

static range ranges[MOST_RANGES];
static size_t range_count;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static range *find(CUdeviceptr address)
{
    range *found = NULL;
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < range_count && !found; i++)
        if (ranges[i].kind != UNUSED && address - ranges[i].base < ranges[i].bytes)
            found = &ranges[i];
    pthread_mutex_unlock(&lock);
    return found;
}

static CUresult add(range made)
{
    size_t at = 0;
    pthread_mutex_lock(&lock);
    while (at < range_count && ranges[at].kind != UNUSED)
        at++;
    if (at < MOST_RANGES) {
        ranges[at] = made;
        range_count += at == range_count;
    }
    pthread_mutex_unlock(&lock);
    return at < MOST_RANGES ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

static CUresult drop(CUdeviceptr base, range_kind kind)
{
    range *found = find(base);
    REQUIRE(found && found->base == base && found->kind == kind, INVALID_VALUE);
    allocation *memory = found->memory;
    const size_t bytes = found->bytes;
    pthread_mutex_lock(&lock);
    found->kind = UNUSED;
    pthread_mutex_unlock(&lock);
    if (!memory)
        return CUDA_SUCCESS;
    (void)!mmap((void *)base, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    return cuMemRelease((CUmemGenericAllocationHandle)memory);
}

bool may_touch(CUdeviceptr address, size_t bytes, bool pageable_too)
{
    for (const CUdeviceptr end = address + bytes; address < end;) {
        const range *found = find(address);
        if (!found)
            return pageable_too;
        const bool as_peer =
            found->kind == PLAIN && has_peer_access(current_gpu(), found->memory->origin.gpu);
        if (!as_peer && !(found->granted >> current_gpu() & 1))
            return false;
        address = found->base + found->bytes;
        pageable_too = false;
    }
    return true;
}

static bool is_within_reach(const origin *from, int gpu)
{
    if (from->host != stand_in_number("STAND_IN_HOST"))
        return stand_in_has("STAND_IN_DOMAIN");
    return stand_in_link_between(gpu, from->gpu) != STAND_IN_NO_PEER_ACCESS;
}

static CUresult adopt(int fd, CUmemGenericAllocationHandle *handle)
{
    origin from;
    REQUIRE(fd >= 0 && pread(fd, &from, sizeof from, 0) == sizeof from, INVALID_VALUE);
    allocation *made = malloc(sizeof *made);
    REQUIRE(made, OUT_OF_MEMORY);
    *made = (allocation){from, fd, 1};
    *handle = (CUmemGenericAllocationHandle)made;
    return CUDA_SUCCESS;
}

static CUresult create(int gpu, size_t bytes, CUmemAllocationHandleType types,
                       CUmemGenericAllocationHandle *handle)
{
    const origin from = {stand_in_number("STAND_IN_HOST"), gpu, bytes, types};
    const int fd = memfd_create("gpu", MFD_CLOEXEC);
    REQUIRE(fd >= 0 && ftruncate(fd, (off_t)(GRANULE + bytes)) == 0 &&
                pwrite(fd, &from, sizeof from, 0) == sizeof from,
            OUT_OF_MEMORY);
    return adopt(fd, handle);
}

static void write_handle(void *to, const allocation *memory)
{
    memcpy(to, &(address_of_file){stand_in_number("STAND_IN_IMEX"), getpid(), memory->fd},
           sizeof(address_of_file));
}

static int open_handle(const void *handle, int *channel)
{
    address_of_file file;
    char path[64];
    memcpy(&file, handle, sizeof file);
    *channel = file.channel;
    snprintf(path, sizeof path, "/proc/%d/fd/%d", file.process, file.fd);
    return open(path, O_RDWR | O_CLOEXEC);
}

/* Takes a reference over. */
static CUresult map(range made)
{
    void *base =
        mmap((void *)made.base, made.bytes, made.granted ? PROT_READ | PROT_WRITE : PROT_NONE,
             MAP_SHARED | (made.base ? MAP_FIXED : 0), made.memory->fd, GRANULE);
    REQUIRE(base != MAP_FAILED, OUT_OF_MEMORY);
    made.base = (CUdeviceptr)base;
    return add(made);
}

CUresult cuMemGetAllocationGranularity(size_t *granule, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags option)
{
    (void)properties, (void)option;
    *granule = GRANULE;
    return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t bytes,
                     const CUmemAllocationProp *properties, unsigned long long flags)
{
    REQUIRE(bytes && bytes % GRANULE == 0 && !flags, INVALID_VALUE);
    REQUIRE(gpu_of(properties->location.id) >= 0, INVALID_DEVICE);
    REQUIRE(!(properties->requestedHandleTypes & CU_MEM_HANDLE_TYPE_FABRIC) ||
                stand_in_has("STAND_IN_IMEX"),
            NOT_PERMITTED);
    return create(gpu_of(properties->location.id), bytes, properties->requestedHandleTypes, handle);
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle)
{
    allocation *memory = (allocation *)handle;
    if (--memory->references == 0) {
        close(memory->fd);
        free(memory);
    }
    return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *base, size_t bytes, size_t alignment, CUdeviceptr wanted,
                             unsigned long long flags)
{
    REQUIRE(bytes % GRANULE == 0 && !alignment && !wanted && !flags, INVALID_VALUE);
    void *reserved = mmap(NULL, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REQUIRE(reserved != MAP_FAILED, OUT_OF_MEMORY);
    *base = (CUdeviceptr)reserved;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr base, size_t bytes)
{
    REQUIRE(!find(base) && munmap((void *)base, bytes) == 0, INVALID_VALUE);
    return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr base, size_t bytes, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags)
{
    allocation *memory = (allocation *)handle;
    REQUIRE(bytes == memory->origin.bytes && !offset && !flags && !find(base), INVALID_VALUE);
    memory->references++;
    return map((range){VIRTUAL, base, bytes, memory, 0});
}

CUresult cuMemUnmap(CUdeviceptr base, size_t bytes)
{
    CUresult result = CUDA_SUCCESS;
    for (size_t at = 0, step; at < bytes && result == CUDA_SUCCESS; at += step) {
        const range *found = find(base + at);
        step = found ? found->bytes : 0;
        result = drop(base + at, VIRTUAL);
    }
    return result;
}

/* Pages know no GPUs, so they open for a grant to any on which this process can run kernels. */
CUresult cuMemSetAccess(CUdeviceptr base, size_t bytes, const CUmemAccessDesc *access, size_t count)
{
    const int gpu = gpu_of(access->location.id);
    REQUIRE(count == 1 && access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE, NOT_SUPPORTED);
    for (range *each; bytes; base += each->bytes, bytes -= each->bytes) {
        each = find(base);
        REQUIRE(each && each->kind == VIRTUAL && each->base == base && each->bytes <= bytes,
                INVALID_VALUE);
        REQUIRE(gpu >= 0 && is_within_reach(&each->memory->origin, gpu), INVALID_DEVICE);
        __atomic_fetch_or(&each->granted, 1u << gpu, __ATOMIC_SEQ_CST);
        if (gpu_of_context(context_of(gpu)) == gpu)
            mprotect((void *)base, each->bytes, PROT_READ | PROT_WRITE);
    }
    return CUDA_SUCCESS;
}

CUresult cuMemGetAccess(unsigned long long *flags, const CUmemLocation *location,
                        CUdeviceptr address)
{
    const range *found = find(address);
    REQUIRE(found && found->kind == VIRTUAL && gpu_of(location->id) >= 0, INVALID_VALUE);
    *flags = found->granted >> gpu_of(location->id) & 1 ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE : 0;
    return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void *shareable, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags)
{
    const allocation *memory = (allocation *)handle;
    REQUIRE(memory->origin.handle_types & type && !flags, INVALID_VALUE);
    if (type == CU_MEM_HANDLE_TYPE_FABRIC)
        write_handle(shareable, memory);
    else
        REQUIRE((*(int *)shareable = fcntl(memory->fd, F_DUPFD_CLOEXEC, 0)) >= 0, OPERATING_SYSTEM);
    return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *shareable,
                                        CUmemAllocationHandleType type)
{
    int channel = stand_in_number("STAND_IN_IMEX");
    const bool by_fabric = type == CU_MEM_HANDLE_TYPE_FABRIC;
    const CUresult result = adopt(by_fabric ? open_handle(shareable, &channel)
                                            : fcntl((int)(intptr_t)shareable, F_DUPFD_CLOEXEC, 0),
                                  handle);
    if (result != CUDA_SUCCESS ||
        (channel == stand_in_number("STAND_IN_IMEX") &&
         (by_fabric || stand_in_may_open(((allocation *)*handle)->origin.gpu))))
        return result;
    cuMemRelease(*handle);
    return CUDA_ERROR_NOT_PERMITTED;
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address)
{
    const range *found = find((CUdeviceptr)address);
    REQUIRE(found && found->kind == VIRTUAL, INVALID_VALUE);
    found->memory->references++;
    *handle = (CUmemGenericAllocationHandle)found->memory;
    return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp *properties,
                                                CUmemGenericAllocationHandle handle)
{
    *properties =
        (CUmemAllocationProp){.requestedHandleTypes = ((allocation *)handle)->origin.handle_types};
    return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange(CUdeviceptr *base, size_t *bytes, CUdeviceptr address)
{
    const range *found = find(address);
    REQUIRE(current_gpu() >= 0, INVALID_CONTEXT);
    REQUIRE(found, NOT_FOUND);
    *base = found->base;
    *bytes = found->bytes;
    return CUDA_SUCCESS;
}

CUresult cuMemGetHandleForAddressRange(void *handle, CUdeviceptr base, size_t bytes,
                                       CUmemRangeHandleType type, unsigned long long flags)
{
    (void)handle, (void)base, (void)bytes, (void)type, (void)flags;
    return CUDA_ERROR_NOT_SUPPORTED; /* as its attribute says */
}

static CUresult map_anywhere(range_kind kind, CUmemGenericAllocationHandle handle,
                             CUdeviceptr *base)
{
    allocation *memory = (allocation *)handle;
    const CUresult reserved = cuMemAddressReserve(base, memory->origin.bytes, 0, 0, 0);
    return reserved ? reserved
                    : map((range){kind, *base, memory->origin.bytes, memory, 1u << current_gpu()});
}

CUresult cuMemAlloc(CUdeviceptr *base, size_t bytes)
{
    CUmemGenericAllocationHandle handle;
    REQUIRE(current_gpu() >= 0, INVALID_CONTEXT);
    const CUresult result = create(current_gpu(), (bytes + GRANULE - 1) / GRANULE * GRANULE,
                                   CU_MEM_HANDLE_TYPE_NONE, &handle);
    return result ? result : map_anywhere(PLAIN, handle, base);
}

CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr base)
{
    const range *found = find(base);
    REQUIRE(current_gpu() >= 0, INVALID_CONTEXT);
    REQUIRE(found && found->kind == PLAIN, INVALID_VALUE);
    write_handle(handle, found->memory);
    return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr *base, CUipcMemHandle handle, unsigned flags)
{
    CUmemGenericAllocationHandle opened;
    int channel;
    REQUIRE(current_gpu() >= 0, INVALID_CONTEXT);
    REQUIRE(adopt(open_handle(&handle, &channel), &opened) == CUDA_SUCCESS, INVALID_HANDLE);
    const origin *from = &((allocation *)opened)->origin;
    if (from->host == stand_in_number("STAND_IN_HOST") && stand_in_may_open(from->gpu) &&
        is_within_reach(from, current_gpu()) &&
        (from->gpu == current_gpu() || flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS))
        return map_anywhere(IPC, opened, base);
    cuMemRelease(opened);
    return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr base)
{
    REQUIRE(current_gpu() >= 0, INVALID_CONTEXT);
    return drop(base, IPC);
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute which, CUdeviceptr address)
{
    const range *found = find(address);
    REQUIRE(found && found->memory, INVALID_VALUE);
    if (which == CU_POINTER_ATTRIBUTE_CONTEXT)
        *(CUcontext *)value = found->kind == PLAIN ? context_of(found->memory->origin.gpu) : NULL;
    else if (which == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
        *(int *)value = device_of(found->memory->origin.gpu);
    else
        *(unsigned *)value = which == CU_POINTER_ATTRIBUTE_MEMORY_TYPE ? CU_MEMORYTYPE_DEVICE : 0;
    return CUDA_SUCCESS;
}

CUresult cuPointerSetAttribute(const void *value, CUpointer_attribute which, CUdeviceptr address)
{
    const range *found = find(address);
    REQUIRE(value && which == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS && found, INVALID_VALUE);
    return found->kind == VIRTUAL ? CUDA_ERROR_NOT_SUPPORTED : CUDA_SUCCESS;
}

CUresult cuMemHostRegister(void *memory, size_t bytes, unsigned flags)
{
    REQUIRE(current_gpu() >= 0, INVALID_CONTEXT);
    REQUIRE(!find((CUdeviceptr)memory), HOST_MEMORY_ALREADY_REGISTERED);
    return add((range){PINNED, (CUdeviceptr)memory, bytes, NULL,
                       flags & CU_MEMHOSTREGISTER_PORTABLE ? ~0u : 1u << current_gpu()});
}

CUresult cuMemHostUnregister(void *memory)
{
    return drop((CUdeviceptr)memory, PINNED);
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr *address, void *memory, unsigned flags)
{
    REQUIRE(!flags && find((CUdeviceptr)memory), INVALID_VALUE);
    *address = (CUdeviceptr)memory;
    return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void **memory, size_t bytes, unsigned flags)
{
    REQUIRE(current_gpu() >= 0, INVALID_CONTEXT);
    REQUIRE(posix_memalign(memory, (size_t)getpagesize(), bytes) == 0, OUT_OF_MEMORY);
    return cuMemHostRegister(*memory, bytes,
                             flags & CU_MEMHOSTALLOC_PORTABLE ? CU_MEMHOSTREGISTER_PORTABLE : 0);
}

CUresult cuMemFreeHost(void *memory)
{
    REQUIRE(cuMemHostUnregister(memory) == CUDA_SUCCESS, INVALID_VALUE);
    free(memory);
    return CUDA_SUCCESS;
}
