/* What only the driver's management library knows: GPUs that CUDA hides, and NVLink domains. */
#ifndef WB_HOST_PLATFORM_NVML_H
#define WB_HOST_PLATFORM_NVML_H

#include "platform/platform.h"

wb_reach wb_nvml_reach(const wb_gpu_identity *from, const wb_gpu_identity *to);

/* Names the GPU's multi-host NVLink domain; 0 if it is in none. */
uint64_t wb_nvml_nvlink_domain(const wb_gpu_identity *gpu);

#endif
