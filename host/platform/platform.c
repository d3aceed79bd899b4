#include "platform/platform.h"

#include "base/error.h"

#ifdef WB_CUDA
#include "platform/cuda_driver.h"
#endif

static wb_status find_driver(void)
{
#ifdef WB_CUDA
    return wb_cuda_load();
#else
    return wb_fail(WB_ERR_UNSUPPORTED, "this libwarpbell was built without a CUDA toolkit");
#endif
}

wb_status wb_platform_open(int device, int local_rank, wb_platform *platform)
{
    *platform = wb_cpu_platform();
    if (device == WB_DEVICE_CPU)
        return WB_OK;
    wb_status status = find_driver();
    const bool no_gpu = status == WB_ERR_UNSUPPORTED;
#ifdef WB_CUDA
    /* A GPU that is merely too old is no reason to fail either. */
    if (status == WB_OK &&
        (status = wb_cuda_platform_open(device, local_rank, platform)) != WB_ERR_UNSUPPORTED)
        return status;
#else
    (void)local_rank;
#endif
    if (device != WB_DEVICE_AUTO)
        return wb_fail(status, "cannot use GPU %d: %s", device, wb_last_error());
    wb_log(no_gpu ? WB_LOG_INFO : WB_LOG_WARN, "running as a CPU rank: %s", wb_last_error());
    return WB_OK;
}

void wb_platform_adopt_thread(const wb_platform *platform)
{
    platform->ops->enter(platform);
#ifdef WB_CUDA
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    if (wb_platform_is_gpu(platform))
        wb_cuda.cuThreadExchangeStreamCaptureMode(&mode);
#endif
}
