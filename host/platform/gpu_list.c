#include "platform/gpu_list.h"

#include "base/error.h"

#ifdef WB_CUDA

#include <ctype.h>

#include "platform/cuda_driver.h"

bool wb_built_with_cuda(void)
{
    return true;
}

static wb_status describe(int ordinal, wb_listed_gpu *gpu)
{
    CUdevice device;
    WB_TRY(WB_CUDA_CALL(cuDeviceGet, &device, ordinal));
    WB_TRY(WB_CUDA_CALL(cuDeviceGetName, gpu->name, sizeof gpu->name - 1, device));
    WB_TRY(WB_CUDA_CALL(cuDeviceGetPCIBusId, gpu->pci, sizeof gpu->pci, device));
    for (char *c = gpu->pci; *c; c++) /* as sysfs spells it */
        *c = (char)tolower(*c);
    return WB_OK;
}

wb_status wb_gpu_list_read(wb_gpu_list *list)
{
    *list = (wb_gpu_list){0};
    int count = 0;
    WB_TRY(wb_cuda_load());
    WB_TRY(WB_CUDA_CALL(cuDriverGetVersion, &list->driver_version));
    WB_TRY(WB_CUDA_CALL(cuDeviceGetCount, &count));
    for (; list->count < count && list->count < WB_MAX_MACHINE_GPUS; list->count++)
        WB_TRY(describe(list->count, &list->gpus[list->count]));
    return WB_OK;
}

#else

bool wb_built_with_cuda(void)
{
    return false;
}

wb_status wb_gpu_list_read(wb_gpu_list *list)
{
    *list = (wb_gpu_list){0};
    return wb_fail(WB_ERR_UNSUPPORTED, "this build has no CUDA support");
}

#endif
