#include "nvml.h"

#include <string.h>

#include "library.h"
#include "os.h"

/* Declared here because pip's CUDA toolkit has no NVML header. All return 0 on success. */
typedef struct nvml_library {
    int (*nvmlInit_v2)(void);
    int (*nvmlDeviceGetHandleByPciBusId_v2)(const char *pci, void **device);
    int (*nvmlDeviceGetP2PStatus)(void *from, void *to, int capability, int *status);
} nvml_library;

enum { P2P_WRITE = 1, P2P_ATOMICS = 3, P2P_STATUS_OK = 0 };

static nvml_library nvml;
static bool usable;

static void load(void)
{
    static const wb_symbol symbols[] = {WB_SYMBOL(nvml_library, nvmlInit_v2, false) WB_SYMBOL(
        nvml_library, nvmlDeviceGetHandleByPciBusId_v2, false)
                                            WB_SYMBOL(nvml_library, nvmlDeviceGetP2PStatus, false)};
    usable = wb_library_load("libnvidia-ml.so.1", symbols, WB_COUNT(symbols), &nvml) == WB_OK &&
             nvml.nvmlInit_v2() == 0;
}

static void *find(const wb_gpu_identity *gpu)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    void *device = NULL;
    return usable && nvml.nvmlDeviceGetHandleByPciBusId_v2(gpu->pci, &device) == 0 ? device : NULL;
}

static bool supports(void *from, void *to, int capability)
{
    int status = -1;
    return nvml.nvmlDeviceGetP2PStatus(from, to, capability, &status) == 0 &&
           status == P2P_STATUS_OK;
}

wb_reach wb_nvml_reach(const wb_gpu_identity *from, const wb_gpu_identity *to)
{
    if (strcmp(from->pci, to->pci) == 0) /* two MIG slices of one card */
        return WB_REACH_NONE;
    void *a = find(from), *b = find(to);
    if (!a || !b || !supports(a, b, P2P_WRITE))
        return WB_REACH_NONE;
    return supports(a, b, P2P_ATOMICS) ? WB_REACH_ATOMIC : WB_REACH_COPY;
}
