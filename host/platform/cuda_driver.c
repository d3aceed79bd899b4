#ifdef WB_CUDA

#include "platform/cuda_driver.h"

#include <stdio.h>
#include <string.h>

#include "base/os.h"

wb_cuda_driver wb_cuda;

static wb_status load_status;
static char load_error[WB_ERROR_BYTES];

static void load(void)
{
#define CUDA_SYMBOL(name) WB_SYMBOL(wb_cuda_driver, name, false)
#define OPTIONAL_SYMBOL(name) WB_SYMBOL(wb_cuda_driver, name, true)
    static const wb_symbol symbols[] = {WB_CUDA_FUNCTIONS(CUDA_SYMBOL)
                                            WB_CUDA_OPTIONAL_FUNCTIONS(OPTIONAL_SYMBOL)};
    load_status = wb_library_load("libcuda.so.1", symbols, WB_COUNT(symbols), &wb_cuda);
    if (load_status == WB_OK) {
        const CUresult result = wb_cuda.cuInit(0);
        load_status = wb_cuda_check(result, "cuInit");
        if (result == CUDA_ERROR_NO_DEVICE || result == CUDA_ERROR_STUB_LIBRARY)
            load_status = WB_ERR_UNSUPPORTED;
    } else if (wb_cuda.cuInit) {
        load_status = WB_ERR_SYSTEM;
    }
    snprintf(load_error, sizeof load_error, "%s", wb_last_error());
}

wb_status wb_cuda_load(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    return load_status ? wb_fail(load_status, "no usable CUDA driver: %s", load_error) : WB_OK;
}

wb_status wb_cuda_check(CUresult result, const char *call)
{
    if (result == CUDA_SUCCESS)
        return WB_OK;
    const char *name = NULL, *text = NULL;
    wb_cuda.cuGetErrorName(result, &name);
    wb_cuda.cuGetErrorString(result, &text);
    return wb_fail(result == CUDA_ERROR_OUT_OF_MEMORY ? WB_ERR_NOMEM : WB_ERR_SYSTEM,
                   "%s failed: %s (%s)", call, text ? text : "unknown error", name ? name : "?");
}

wb_status wb_cuda_uuid(int device, unsigned char uuid[16])
{
    CUuuid found;
    WB_TRY(WB_CUDA_CALL(cuDeviceGetUuid, &found, device));
    memcpy(uuid, found.bytes, sizeof found.bytes);
    return WB_OK;
}

int wb_cuda_attribute(int device, CUdevice_attribute which)
{
    int value = 0;
    return wb_cuda.cuDeviceGetAttribute(&value, which, device) == CUDA_SUCCESS ? value : 0;
}

wb_status wb_cuda_stream_create(CUstream *stream)
{
    int lowest, highest;
    WB_TRY(WB_CUDA_CALL(cuCtxGetStreamPriorityRange, &lowest, &highest));
    return WB_CUDA_CALL(cuStreamCreateWithPriority, stream, CU_STREAM_NON_BLOCKING, highest);
}

#endif
