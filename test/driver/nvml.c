/* A stand-in for libnvidia-ml.so.1. NVML knows nothing of CUDA_VISIBLE_DEVICES, but a device cgroup
 * hides GPUs from it too. */
#include <stdint.h>
#include <string.h>

#include "driver/host.h"

enum {
    DRIVER_NOT_LOADED = 9,
    NOT_FOUND = 6,
    CAPABILITY_ATOMICS = 3,
    P2P_NOT_SUPPORTED = 5,
    FABRIC_COMPLETED = 3
};

typedef struct fabric_info {
    unsigned char cluster[16];
    int status;
    unsigned clique;
    unsigned char state;
} fabric_info;

static const int gpus[STAND_IN_GPUS] = {0, 1, 2, 3, 4, 5, 6, 7};

#pragma GCC visibility push(default)

int nvmlInit_v2(void)
{
    return stand_in_has("STAND_IN_NO_NVML") ? DRIVER_NOT_LOADED : 0;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *pci, const int **device)
{
    const long gpu = strtol(pci + strlen("0000:"), NULL, 16) - STAND_IN_FIRST_BUS;
    if (gpu < 0 || gpu >= STAND_IN_GPUS || !stand_in_may_open((int)gpu))
        return NOT_FOUND;
    *device = &gpus[gpu];
    return 0;
}

int nvmlDeviceGetP2PStatus(const int *from, const int *to, int capability, int *status)
{
    const stand_in_link worst = capability == CAPABILITY_ATOMICS ? STAND_IN_NVLINK : STAND_IN_PCIE;
    *status = stand_in_link_between(*from, *to) <= worst ? 0 : P2P_NOT_SUPPORTED;
    return 0;
}

int nvmlDeviceGetGpuFabricInfo(const int *device, fabric_info *info)
{
    (void)device;
    *info = (fabric_info){.cluster = {(unsigned char)(stand_in_number("STAND_IN_DOMAIN") + 1)},
                          .state = FABRIC_COMPLETED};
    return 0;
}
