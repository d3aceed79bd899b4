#include "launch.h"

#include <stdlib.h>
#include <string.h>

#include "common/upkeep.h"
#include "in_place.h"
#include "inbox/combine_receive.h"
#include "inbox/dispatch_receive.h"
#include "rings/combine.h"
#include "rings/dispatch.h"

#ifdef __CUDACC__
#include <cuda.h>
#include <dlfcn.h>
#endif

WB_DEVICE_FN void run_step(moe_step step, const moe_call *call, moe_block block)
{
    switch (step) {
    case MOE_DISPATCH_SEND:
    case MOE_DISPATCH_RECEIVE:
        moe_inbox_dispatch(call, block, step == MOE_DISPATCH_SEND);
        break;
    case MOE_COMBINE_SEND:
        moe_combine(call, block);
        break;
    case MOE_COMBINE_RECEIVE:
        moe_combine_receive(call, block);
        break;
    case MOE_ANNOUNCE:
        moe_announce(call, block);
        break;
    case MOE_STAGE_TOKENS:
        moe_stage_tokens(call, block);
        break;
    case MOE_MOVE_TOKENS:
        moe_move_tokens(call, block);
        break;
    case MOE_SUM_ROWS:
        moe_sum_rows(call, block);
        break;
    case MOE_COMBINE_IN_PLACE:
        moe_combine_in_place(call, block);
        break;
    case MOE_CONCLUDE_DISPATCH:
        moe_conclude(call, block, MOE_DISPATCH);
        break;
    case MOE_CONCLUDE_COMBINE:
        moe_conclude_combine(call, block);
        break;
    case MOE_FIND_PEERS:
        moe_find_peers(call, block);
        break;
    case MOE_MASK_RANK:
        moe_mask_by_choice(call, block);
        break;
    case MOE_TAKE_LEAVE:
        moe_take_leave(call, block);
        break;
    case MOE_END_EPOCH:
        moe_end_epoch(call, block);
        break;
    default:
        moe_begin_epoch(call, block);
    }
}

static size_t workspace_bytes(moe_step step, uint32_t nranks, uint32_t experts)
{
    const size_t for_sending = sizeof(moe_batch_part) +
                               2 * (experts + (MOE_ORDERS - 1) * (size_t)nranks) * sizeof(uint32_t);
    switch (step) {
    case MOE_DISPATCH_SEND:
        return moe_larger(for_sending, moe_table_bytes(nranks, experts));
    case MOE_DISPATCH_RECEIVE:
    case MOE_MOVE_TOKENS:
        return moe_table_bytes(nranks, experts);
    case MOE_COMBINE_SEND:
    case MOE_COMBINE_RECEIVE:
        return MOE_THREADS / 32 * sizeof(moe_list);
    case MOE_COMBINE_IN_PLACE:
        return MOE_THREADS / 32 * sizeof(moe_list) + nranks * (sizeof(char *) + sizeof(uint32_t));
    default:
        return 0;
    }
}

/* A block's shared memory. */
static size_t scratch_bytes(moe_step step, uint32_t nranks, uint32_t experts, uint32_t bulk_bytes)
{
    const size_t plain = sizeof(moe_scratch) + 2 * sizeof(uint64_t) * nranks +
                         workspace_bytes(step, nranks, experts),
                 for_tasks =
                     MOE_DESKS_BYTES +
                     (bulk_bytes ? MOE_THREADS / 32 * (MOE_BULK_HEADER_BYTES + bulk_bytes) : 0);
    return step >= MOE_STAGE_TOKENS && step <= MOE_SUM_ROWS ? moe_larger(for_tasks, plain) : plain;
}

static size_t most_scratch_bytes(uint32_t nranks)
{
    size_t most = 0;
    for (int step = 0; step < MOE_STEPS; step++)
        most = moe_larger(most, scratch_bytes((moe_step)step, nranks, WB_MOE_MAX_EXPERTS, 0));
    return most;
}

#ifdef __CUDACC__
template <moe_step step, bool any_queued>
static __global__ void __launch_bounds__(MOE_THREADS, 1)
    moe_kernel(const __grid_constant__ moe_call call)
{
    extern __shared__ __align__(128) uint64_t scratch[];
    if (any_queued &&
        threadIdx.x < 2) /* every put, and every look at a signal, begins with these */
        moe_prefetch(threadIdx.x ? (const void *)call.ctx : (const void *)call.buffer);
    moe_await_last_kernel();
    run_step(step, &call, {blockIdx.x, gridDim.x, threadIdx.x, (moe_scratch *)scratch, any_queued});
}

/* The kernels that time matters in come in a form without queues too. */
template <int step = 0> static const void *kernel_for(bool any_queued, int wanted)
{
    if constexpr (step + 1 < MOE_STEPS)
        if (wanted != step)
            return kernel_for<step + 1>(any_queued, wanted);
    if constexpr (step < MOE_CONCLUDE_DISPATCH)
        if (!any_queued)
            return (const void *)moe_kernel<(moe_step)step, false>;
    return (const void *)moe_kernel<(moe_step)step, step != MOE_COMBINE_IN_PLACE>;
}

/* The runtime can neither tell that a thread has no context nor leave it so: cudaSetDevice would
 * make one on GPU 0. */
struct context_calls {
    decltype(&cuCtxGetDevice) get_device;
    decltype(&cuCtxGetCurrent) get;
    decltype(&cuCtxSetCurrent) set;
};

static const context_calls &contexts()
{
    static void *const driver =
        dlopen("libcuda.so.1", RTLD_NOW); /* the communicator has loaded it */
    static const context_calls calls = {(decltype(calls.get_device))dlsym(driver, "cuCtxGetDevice"),
                                        (decltype(calls.get))dlsym(driver, "cuCtxGetCurrent"),
                                        (decltype(calls.set))dlsym(driver, "cuCtxSetCurrent")};
    return calls;
}

/* Runs `work` on `device`, and leaves the caller's current context as it was. */
template <class Work> static wb_status on_device(int device, const char *what, Work work)
{
    CUdevice current;
    CUcontext callers = nullptr;
    const bool switches = contexts().get_device(&current) != CUDA_SUCCESS || current != device;
    if (switches)
        contexts().get(&callers);
    cudaError_t error = switches ? cudaSetDevice(device) : cudaSuccess;
    if (error == cudaSuccess)
        error = work();
    if (switches)
        contexts().set(callers);
    return error == cudaSuccess
               ? WB_OK
               : wb_error(WB_ERR_SYSTEM, "cannot %s: %s", what, cudaGetErrorString(error));
}

/* Loads the kernels, and lets them have all the shared memory that a block can. It takes both
 * forms, since the ranks have not yet met to choose one. */
static cudaError_t load_kernels(moe_launcher *launcher, size_t shared_bytes)
{
    cudaFuncAttributes attributes = {};
    cudaError_t error = cudaFuncGetAttributes(&attributes, kernel_for(false, MOE_MOVE_TOKENS));
    const size_t each =
        (shared_bytes - MOE_DESKS_BYTES) / (MOE_THREADS / 32) - MOE_BULK_HEADER_BYTES;
    launcher->launches_early = attributes.ptxVersion >= 90;
    launcher->bulk_bytes =
        attributes.ptxVersion < 90 ? 0 : moe_min((uint32_t)each / 128 * 128, MOE_MOST_BULK_BYTES);
    for (int i = 0; i < 2 * MOE_STEPS && error == cudaSuccess; i++) {
        const void *kernel = kernel_for(i % 2, i / 2);
        error = cudaFuncGetAttributes(&attributes, kernel);
        if (error == cudaSuccess)
            error = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                         (int)shared_bytes);
    }
    return error;
}
#endif

wb_status moe_launcher_open(moe_launcher *launcher, uint32_t nranks)
{
    const size_t report_bytes =
        sizeof(moe_report) + (nranks + WB_MOE_MAX_EXPERTS / nranks) * sizeof(uint32_t);
    launcher->sms = launcher->gpu_sms = 1;
    if (launcher->device == WB_DEVICE_CPU) {
        launcher->cpu_scratch = (moe_scratch *)malloc(most_scratch_bytes(nranks));
        launcher->report = (moe_report *)calloc(1, report_bytes);
        return launcher->cpu_scratch && launcher->report
                   ? WB_OK
                   : wb_error(WB_ERR_NOMEM, "out of host memory");
    }
#ifdef __CUDACC__
    return on_device(launcher->device, "load the MoE kernels", [&] {
        cudaDeviceProp gpu = {};
        cudaError_t error = cudaGetDeviceProperties(&gpu, launcher->device);
        launcher->sms = launcher->gpu_sms = (unsigned)gpu.multiProcessorCount;
        memcpy(launcher->gpu_uuid, &gpu.uuid, sizeof launcher->gpu_uuid);
        if (error == cudaSuccess)
            error = cudaHostAlloc((void **)&launcher->report, report_bytes, cudaHostAllocMapped);
        if (error != cudaSuccess)
            return error;
        memset(launcher->report, 0, report_bytes);
        return load_kernels(launcher, gpu.sharedMemPerBlockOptin);
    });
#else
    return wb_error(WB_ERR_UNSUPPORTED, "this libwarpbell_moe was built without a CUDA toolkit");
#endif
}

void moe_launcher_close(moe_launcher *launcher)
{
    free(launcher->cpu_scratch);
    if (launcher->device == WB_DEVICE_CPU)
        free(launcher->report);
#ifdef __CUDACC__
    else if (launcher->report)
        on_device(launcher->device, "free the MoE report",
                  [&] { return cudaFreeHost(launcher->report); });
#endif
}

wb_status moe_launch(const moe_launcher *launcher, moe_step step, const moe_call *call,
                     unsigned blocks, void *stream)
{
#ifdef __CUDACC__
    void *parameters[] = {(void *)call};
    if (launcher->device != WB_DEVICE_CPU)
        return on_device(launcher->device, "launch a MoE kernel", [&] {
            cudaLaunchAttribute early = {};
            early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
            early.val.programmaticStreamSerializationAllowed = 1;
            const cudaLaunchConfig_t config = {
                blocks,
                MOE_THREADS,
                scratch_bytes(step, call->plan.nranks, call->shape.experts, call->bulk_bytes),
                (cudaStream_t)stream,
                &early,
                launcher->launches_early};
            return cudaLaunchKernelExC(&config, kernel_for(launcher->any_queued, step), parameters);
        });
#endif
    (void)stream;
    moe_block block = {0, blocks, 0, launcher->cpu_scratch, launcher->any_queued};
    for (; block.index < blocks; block.index++)
        run_step(step, call, block);
    return WB_OK;
}

wb_status moe_copy(const moe_launcher *launcher, void *to, const void *from, size_t bytes,
                   void *stream)
{
#ifdef __CUDACC__
    if (launcher->device != WB_DEVICE_CPU)
        return on_device(launcher->device, "reach the MoE state", [&] {
            const cudaError_t error =
                from ? cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, (cudaStream_t)stream)
                     : cudaMemsetAsync(to, 0, bytes, (cudaStream_t)stream);
            return error == cudaSuccess ? cudaStreamSynchronize((cudaStream_t)stream) : error;
        });
#endif
    (void)launcher, (void)stream;
    if (from)
        memcpy(to, from, bytes);
    else
        memset(to, 0, bytes);
    return WB_OK;
}

wb_status moe_wait_for(const moe_launcher *launcher, void *stream)
{
#ifdef __CUDACC__
    if (launcher->device != WB_DEVICE_CPU)
        return on_device(launcher->device, "wait for a MoE kernel",
                         [&] { return cudaStreamSynchronize((cudaStream_t)stream); });
#endif
    (void)launcher, (void)stream;
    return WB_OK;
}

bool moe_is_capturing(const moe_launcher *launcher, void *stream)
{
#ifdef __CUDACC__
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    if (launcher->device != WB_DEVICE_CPU)
        on_device(launcher->device, "ask whether a stream is capturing",
                  [&] { return cudaStreamIsCapturing((cudaStream_t)stream, &status); });
    return status != cudaStreamCaptureStatusNone;
#else
    (void)launcher, (void)stream;
    return false;
#endif
}

int moe_set_capture_mode(const moe_launcher *launcher, int mode)
{
#ifdef __CUDACC__
    static_assert(MOE_RELAXED_CAPTURE == cudaStreamCaptureModeRelaxed, "");
    cudaStreamCaptureMode swapped = (cudaStreamCaptureMode)mode;
    if (launcher->device != WB_DEVICE_CPU)
        on_device(launcher->device, "set the capture mode",
                  [&] { return cudaThreadExchangeStreamCaptureMode(&swapped); });
    mode = swapped;
#endif
    (void)launcher;
    return mode;
}
