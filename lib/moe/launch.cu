#include "launch.h"

#include <stdlib.h>
#include <string.h>

#include "combine_receive.h"
#include "combine_send.h"
#include "dispatch_receive.h"
#include "upkeep.h"

WB_DEVICE_FN void run_step(moe_step step, const moe_call *call, moe_block block)
{
    if (step == MOE_DISPATCH_SEND)
        moe_dispatch_send(call, block);
    else if (step == MOE_DISPATCH_RECEIVE)
        moe_dispatch_receive(call, block);
    else if (step == MOE_COMBINE_SEND)
        moe_combine_send(call, block);
    else if (step == MOE_COMBINE_RECEIVE)
        moe_combine_receive(call, block);
    else if (step == MOE_FIND_PEERS)
        moe_find_peers(call, block);
    else if (step == MOE_MASK_RANK)
        moe_mask_by_choice(call, block);
    else if (step == MOE_END_EPOCH)
        moe_end_epoch(call, block);
    else
        moe_begin_epoch(call, block);
}

#ifdef __CUDACC__
template <moe_step step, bool any_queued>
static __global__ void __launch_bounds__(MOE_THREADS, 1)
    moe_kernel(const __grid_constant__ moe_call call)
{
    extern __shared__ uint64_t scratch[];
    run_step(step, &call, {blockIdx.x, gridDim.x, threadIdx.x, (moe_scratch *)scratch, any_queued});
}

template <moe_step step> static const void *kernel_for(bool any_queued)
{
    return any_queued ? (const void *)moe_kernel<step, true>
                      : (const void *)moe_kernel<step, false>;
}

static const void *kernel_for(const moe_launcher *launcher, int step)
{
    const bool queued = launcher->any_queued;
    const void *const kernels[MOE_STEPS] = {kernel_for<MOE_DISPATCH_SEND>(queued),
                                            kernel_for<MOE_DISPATCH_RECEIVE>(queued),
                                            kernel_for<MOE_COMBINE_SEND>(queued),
                                            kernel_for<MOE_COMBINE_RECEIVE>(queued),
                                            (const void *)moe_kernel<MOE_FIND_PEERS, true>,
                                            (const void *)moe_kernel<MOE_MASK_RANK, true>,
                                            (const void *)moe_kernel<MOE_END_EPOCH, true>,
                                            (const void *)moe_kernel<MOE_BEGIN_EPOCH, true>};
    return kernels[step];
}

/* Runs `work` on `device`, and leaves the caller's current device as it was. */
template <class Work> static wb_status on_device(int device, const char *what, Work work)
{
    int callers = device;
    cudaError_t error = cudaGetDevice(&callers);
    if (error == cudaSuccess && callers != device)
        error = cudaSetDevice(device);
    if (error == cudaSuccess)
        error = work();
    if (callers != device)
        cudaSetDevice(callers);
    return error == cudaSuccess
               ? WB_OK
               : wb_error(WB_ERR_SYSTEM, "cannot %s: %s", what, cudaGetErrorString(error));
}
#endif

wb_status moe_launcher_open(moe_launcher *launcher, size_t report_bytes)
{
    launcher->sms = 1;
    if (launcher->device == WB_DEVICE_CPU) {
        launcher->cpu_scratch = (moe_scratch *)malloc(launcher->scratch_bytes);
        launcher->report = (moe_report *)calloc(1, report_bytes);
        return launcher->cpu_scratch && launcher->report
                   ? WB_OK
                   : wb_error(WB_ERR_NOMEM, "out of host memory");
    }
#ifdef __CUDACC__
    return on_device(launcher->device, "load the MoE kernels", [&] {
        cudaDeviceProp gpu = {};
        cudaError_t error = cudaGetDeviceProperties(&gpu, launcher->device);
        launcher->sms = (unsigned)gpu.multiProcessorCount;
        memcpy(launcher->gpu_uuid, &gpu.uuid, sizeof launcher->gpu_uuid);
        if (error == cudaSuccess)
            error = cudaHostAlloc((void **)&launcher->report, report_bytes, cudaHostAllocMapped);
        if (error == cudaSuccess)
            memset(launcher->report, 0, report_bytes);
        cudaFuncAttributes attributes;
        for (int step = 0; step < MOE_STEPS && error == cudaSuccess; step++)
            error = cudaFuncGetAttributes(&attributes, kernel_for(launcher, step));
        for (int step = 0;
             step < MOE_STEPS && error == cudaSuccess && launcher->scratch_bytes > 48 << 10; step++)
            error = cudaFuncSetAttribute(kernel_for(launcher, step),
                                         cudaFuncAttributeMaxDynamicSharedMemorySize,
                                         (int)launcher->scratch_bytes);
        return error;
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
            return cudaLaunchKernel(kernel_for(launcher, step), blocks, MOE_THREADS, parameters,
                                    launcher->scratch_bytes, (cudaStream_t)stream);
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

bool moe_is_capturing(const moe_launcher *launcher, void *stream)
{
#ifdef __CUDACC__
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    if (launcher->device != WB_DEVICE_CPU)
        cudaStreamIsCapturing((cudaStream_t)stream, &status);
    return status != cudaStreamCaptureStatusNone;
#else
    (void)launcher, (void)stream;
    return false;
#endif
}
