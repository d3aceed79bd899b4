#include "platform/nvml.h"

#include <string.h>

#include "base/library.h"
#include "base/os.h"

/* Declared here because pip's CUDA toolkit has no NVML header. All return 0 on success. */
typedef struct fabric_info {
    uint32_t cluster[4];
    int status;
    uint32_t clique;
    unsigned char state;
} fabric_info;

typedef struct nvml_library {
    int (*nvmlInit_v2)(void);
    int (*nvmlDeviceGetHandleByPciBusId_v2)(const char *pci, void **device);
    int (*nvmlDeviceGetP2PStatus)(void *from, void *to, int capability, int *status);
    int (*nvmlDeviceGetGpuFabricInfo)(void *device, fabric_info *info);
} nvml_library;

enum { P2P_WRITE = 1, P2P_ATOMICS = 3, P2P_STATUS_OK = 0, FABRIC_READY = 3 };

static nvml_library nvml;
static bool usable;

static void load(void)
{
#define NVML_SYMBOL(name, optional)                   \
    {                                                 \
#name, offsetof(nvml_library, name), optional \
    }
    static const wb_symbol symbols[] = {
        NVML_SYMBOL(nvmlInit_v2, false), NVML_SYMBOL(nvmlDeviceGetHandleByPciBusId_v2, false),
        NVML_SYMBOL(nvmlDeviceGetP2PStatus, false), NVML_SYMBOL(nvmlDeviceGetGpuFabricInfo, true)};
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
    if (strcmp(from->pci, to->pci) == 0) /* two MIG slices of one GPU */
        return WB_REACH_NONE;
    void *a = find(from), *b = find(to);
    if (!a || !b)
        return a ? WB_REACH_DENIED : WB_REACH_UNKNOWN;
    if (!supports(a, b, P2P_WRITE))
        return WB_REACH_NONE;
    return supports(a, b, P2P_ATOMICS) ? WB_REACH_ATOMIC : WB_REACH_COPY;
}

uint64_t wb_nvml_nvlink_domain(const wb_gpu_identity *gpu)
{
    void *device = find(gpu);
    fabric_info info = {0};
    if (!device || !nvml.nvmlDeviceGetGpuFabricInfo ||
        nvml.nvmlDeviceGetGpuFabricInfo(device, &info) || info.status || info.state != FABRIC_READY)
        return 0;
    uint64_t name = 0; /* stays 0 for a lone host, whose cluster UUID is all zeros */
    for (size_t i = 0; i < WB_COUNT(info.cluster); i++)
        name = name * 0x9e3779b97f4a7c15u + info.cluster[i];
    return name ? name * 0x9e3779b97f4a7c15u + info.clique : 0;
}
