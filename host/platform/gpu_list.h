/* The GPUs that this process can see. Listing them creates no CUDA context. */
#ifndef WB_HOST_PLATFORM_GPU_LIST_H
#define WB_HOST_PLATFORM_GPU_LIST_H

#include "platform/topology.h"

typedef struct wb_listed_gpu {
    char name[96];
    char pci[16];
} wb_listed_gpu;

typedef struct wb_gpu_list {
    int driver_version; /* 12040 for CUDA 12.4; 0 without a driver */
    int count;
    wb_listed_gpu gpus[WB_MAX_MACHINE_GPUS]; /* by ordinal */
} wb_gpu_list;

bool wb_built_with_cuda(void);

/* WB_ERR_UNSUPPORTED without CUDA, a driver or a GPU. The list is valid whatever the outcome. */
wb_status wb_gpu_list_read(wb_gpu_list *list);

#endif
