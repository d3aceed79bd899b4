/* Zeroed memory that the adapter and kernels both reach, for send queues, CQs and doorbell
 * records. */
#ifndef WB_HOST_ENGINE_MLX5_QUEUE_MEMORY_H
#define WB_HOST_ENGINE_MLX5_QUEUE_MEMORY_H

#include "engine/mlx5/adapter.h"
#include "memory/memory.h"

/* A queue's offset is a multiple of 1/64 of its umem's page. So we ask for the smallest page, and
 * keep to offsets that a host page of 64 KiB allows too. */
enum { WB_UMEM_PAGE = 4096, WB_UMEM_OFFSET_UNIT = 1024 };

typedef struct wb_queue_memory {
    char *base;
    wb_memory *on_device; /* one of these two holds it */
    void *pinned;
    struct mlx5dv_devx_umem *umem;
    bool as_dmabuf;
} wb_queue_memory;

/* Leaves nothing behind if it fails. */
wb_status wb_queue_memory_create(wb_queue_memory *memory, const wb_adapter *adapter,
                                 const wb_platform *platform, size_t bytes, bool on_host);
void wb_queue_memory_destroy(wb_queue_memory *memory, const wb_platform *platform);

#endif
