/* The stand-in driver's devices and contexts. */
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "driver/driver.h"

struct CUctx_st {
    atomic_int references;
    atomic_uint peers;
};

static struct CUctx_st contexts[STAND_IN_GPUS];
static atomic_uint ever_made;
static _Thread_local CUcontext stack[16];
static _Thread_local int depth;

int gpu_of(CUdevice device)
{
    const int only = stand_in_number(stand_in_has("STAND_IN_CGROUP") ? "STAND_IN_CGROUP"
                                                                     : "CUDA_VISIBLE_DEVICES");
    if (only != STAND_IN_UNSET)
        return device == 0 ? only : -1;
    return device >= 0 && device < STAND_IN_GPUS ? device : -1;
}

CUdevice device_of(int gpu)
{
    CUdevice device = STAND_IN_GPUS - 1;
    while (device >= 0 && gpu_of(device) != gpu)
        device--;
    return device;
}

CUcontext context_of(int gpu)
{
    return &contexts[gpu];
}

int gpu_of_context(CUcontext context)
{
    return context && context->references > 0 ? (int)(context - contexts) : -1;
}

int current_gpu(void)
{
    return depth ? gpu_of_context(stack[depth - 1]) : -1;
}

bool has_peer_access(int from_gpu, int to_gpu)
{
    return contexts[from_gpu].peers >> to_gpu & 1;
}

unsigned stand_in_contexts(void)
{
    return ever_made;
}

CUresult cuInit(unsigned flags)
{
    return flags ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version)
{
    *version = CUDA_VERSION;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char **name)
{
    static _Thread_local char text[32];
    snprintf(text, sizeof text, "CUresult %d", error);
    *name = text;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **text)
{
    *text = error == CUDA_ERROR_NOT_PERMITTED ? "operation not permitted" : "the stand-in refuses";
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count)
{
    *count = gpu_of(1) < 0 ? 1 : STAND_IN_GPUS;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal)
{
    REQUIRE(gpu_of(ordinal) >= 0, INVALID_DEVICE);
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int bytes, CUdevice device)
{
    REQUIRE(gpu_of(device) >= 0, INVALID_DEVICE);
    snprintf(name, (size_t)bytes, "Stand-in GPU");
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device)
{
    REQUIRE(gpu_of(device) >= 0, INVALID_DEVICE);
    *value = which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
                 ? 9
                 : which == CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char *id, int bytes, CUdevice device)
{
    REQUIRE(gpu_of(device) >= 0, INVALID_DEVICE);
    snprintf(id, (size_t)bytes, "0000:%02X:00.0",
             STAND_IN_FIRST_BUS + (stand_in_has("STAND_IN_MIG") ? 0 : gpu_of(device)));
    return CUDA_SUCCESS;
}

/* Under its second version's name alone, so a library that asks for the first does not load. */
CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device)
{
    REQUIRE(gpu_of(device) >= 0, INVALID_DEVICE);
    *uuid = (CUuuid){{1, (char)stand_in_number("STAND_IN_HOST"), (char)gpu_of(device)}};
    return CUDA_SUCCESS;
}

CUresult cuDeviceCanAccessPeer(int *can, CUdevice device, CUdevice peer)
{
    REQUIRE(gpu_of(device) >= 0 && gpu_of(peer) >= 0, INVALID_DEVICE);
    *can = device != peer &&
           stand_in_link_between(gpu_of(device), gpu_of(peer)) != STAND_IN_NO_PEER_ACCESS;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetP2PAttribute(int *value, CUdevice_P2PAttribute which, CUdevice from,
                                 CUdevice to)
{
    REQUIRE(gpu_of(from) >= 0 && gpu_of(to) >= 0 && from != to, INVALID_DEVICE);
    REQUIRE(which == CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED, INVALID_VALUE);
    *value = stand_in_link_between(gpu_of(from), gpu_of(to)) == STAND_IN_NVLINK;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device)
{
    const int gpu = gpu_of(device);
    REQUIRE(gpu >= 0, INVALID_DEVICE);
    REQUIRE(!stand_in_has("STAND_IN_EXCLUSIVE") ||
                stand_in_number("STAND_IN_EXCLUSIVE") == getpid(),
            DEVICE_UNAVAILABLE);
    *context = &contexts[gpu];
    contexts[gpu].references++;
    ever_made |= 1u << gpu;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device)
{
    REQUIRE(gpu_of(device) >= 0, INVALID_DEVICE);
    REQUIRE(contexts[gpu_of(device)].references > 0, INVALID_CONTEXT);
    contexts[gpu_of(device)].references--;
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context)
{
    REQUIRE(gpu_of_context(context) >= 0 && depth < (int)(sizeof stack / sizeof(CUcontext)),
            INVALID_CONTEXT);
    stack[depth++] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context)
{
    REQUIRE(depth, INVALID_CONTEXT);
    *context = stack[--depth];
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device)
{
    REQUIRE(current_gpu() >= 0, INVALID_CONTEXT);
    *device = device_of(current_gpu());
    return CUDA_SUCCESS;
}

CUresult cuCtxSetLimit(CUlimit limit, size_t value)
{
    (void)limit, (void)value;
    return current_gpu() < 0 ? CUDA_ERROR_INVALID_CONTEXT : CUDA_SUCCESS;
}

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags)
{
    const int from = current_gpu(), to = gpu_of_context(peer);
    REQUIRE(from >= 0 && to >= 0 && !flags, INVALID_CONTEXT);
    REQUIRE(from != to && stand_in_link_between(from, to) != STAND_IN_NO_PEER_ACCESS,
            PEER_ACCESS_UNSUPPORTED);
    REQUIRE(!(atomic_fetch_or(&contexts[from].peers, 1u << to) >> to & 1),
            PEER_ACCESS_ALREADY_ENABLED);
    return CUDA_SUCCESS;
}

CUresult cuModuleGetLoadingMode(CUmoduleLoadingMode *mode)
{
    *mode = CU_MODULE_LAZY_LOADING;
    return CUDA_SUCCESS;
}
