/* Where a rank's kernels run and its buffers live: a GPU, or the host for a CPU rank. */
#ifndef WB_HOST_PLATFORM_PLATFORM_H
#define WB_HOST_PLATFORM_PLATFORM_H

#include <warpbell.h>

typedef struct wb_platform wb_platform;

/* What one rank can do to another's memory. The first two are nothing too, for a cause with a cure.
 */
typedef enum wb_reach {
    WB_REACH_DENIED,  /* the process may not open the other GPU */
    WB_REACH_UNKNOWN, /* CUDA does not show that GPU, and there is no NVML to ask */
    WB_REACH_NONE,
    WB_REACH_COPY,
    WB_REACH_ATOMIC
} wb_reach;

/* Where a rank's buffers lie. A coherent GPU has a link to the CPU (NVLink-C2C) beside PCIe. */
typedef enum wb_memory_kind {
    WB_MEMORY_HOST,
    WB_MEMORY_GPU,
    WB_MEMORY_COHERENT_GPU
} wb_memory_kind;

typedef struct wb_gpu_identity {
    unsigned char uuid[16];
    char pci[16]; /* "0000:3b:00.0" */
} wb_gpu_identity;

typedef enum wb_mapping_kind {
    WB_MAPPING_OURS,
    WB_MAPPING_BORROWED,
    WB_MAPPING_IPC
} wb_mapping_kind;

/* Physical memory, mapped into this process. */
typedef struct wb_mapping {
    wb_mapping_kind kind;
    char *base;
    size_t bytes;
    int fd; /* of shared host memory that we made, or -1 */
} wb_mapping;

typedef enum wb_piece_kind { WB_PIECE_FD, WB_PIECE_FABRIC, WB_PIECE_IPC } wb_piece_kind;

/* One physical allocation, in the form in which it goes to another process. */
typedef struct wb_piece {
    uint64_t bytes;
    int32_t kind, fd;
    unsigned char handle[64];
} wb_piece;

/* All but `close` need `enter` first. Copies and fills have finished when they return. */
typedef struct wb_platform_ops {
    void (*close)(wb_platform *platform);
    void (*enter)(const wb_platform *platform); /* nests; `leave` restores the caller's context */
    void (*leave)(const wb_platform *platform);
    wb_reach (*reach)(const wb_platform *platform, const wb_gpu_identity *peer);

    /* Zeroed memory that other processes and adapters can reach. Rounds the size up. */
    wb_status (*allocate)(const wb_platform *platform, size_t bytes, wb_mapping *mapping);
    /* Moves memory from `allocate`, with its contents, to new pages at the same address. Other
     * processes' mappings keep the old ones. */
    wb_status (*renew)(const wb_platform *platform, wb_mapping *mapping);
    /* Describes the caller's own allocations that contain a range, whole. Unmapping the result does
     * nothing. */
    wb_status (*borrow)(const wb_platform *platform, char *ptr, size_t bytes, wb_mapping *mapping);
    /* Exports the physical allocation that begins `at` bytes into the mapping. The caller closes
     * the piece's descriptor. */
    wb_status (*export_piece)(const wb_platform *platform, const wb_mapping *mapping, size_t at,
                              wb_piece *piece);
    /* Maps another process's pieces, end to end. */
    wb_status (*import)(const wb_piece *pieces, int count, wb_mapping *mapping);
    /* Lets this platform's kernels access a mapping that was made for another rank. */
    wb_status (*grant)(const wb_platform *platform, const wb_mapping *mapping);
    void (*unmap)(const wb_mapping *mapping);

    /* Zeroed host memory that kernels reach at the same address. */
    wb_status (*allocate_pinned)(size_t bytes, void **memory);
    void (*free_pinned)(void *memory);

    /* Aligned copies of 4 or 8 bytes are safe beside a running kernel. */
    wb_status (*copy)(const wb_platform *platform, void *to, const void *from, size_t bytes);
    wb_status (*fill)(const wb_platform *platform, void *to, int byte, size_t bytes);

    /* WB_ERR_UNSUPPORTED where memory is registered by its address alone. Whole pages. */
    wb_status (*export_dmabuf)(const wb_platform *platform, void *pages, size_t bytes, int *fd);
    /* Maps an adapter's UAR page, so that kernels can ring its doorbells. */
    wb_status (*map_doorbells)(void *page, size_t bytes, void **for_kernels);
    void (*unmap_doorbells)(void *page);

    /* Whether a running kernel sees an adapter's writes in their order. Not before Hopper. */
    bool (*orders_adapter_writes)(const wb_platform *platform);
    wb_memory_kind (*memory_kind)(const wb_platform *platform);
} wb_platform_ops;

struct wb_platform {
    const wb_platform_ops *ops;
    int device; /* an ordinal or WB_DEVICE_CPU */
    wb_gpu_identity gpu;
    uint64_t nvlink_domain; /* equal for GPUs that NVLink joins across hosts; else 0 */
    /* The job has such peers, so memory is shared by CUDA's fabric handles. */
    bool uses_fabric_handles;
    bool under_mps;
    bool loads_lazily; /* a kernel's first launch then waits for running kernels */
    void *context, *stream;
};

/* These are not const, because the tests' model adapter replaces some of the operations. */
extern wb_platform_ops wb_cpu_platform_ops, wb_cuda_platform_ops;

/* WB_DEVICE_AUTO takes the calling thread's current GPU, else the one that `local_rank` suggests,
 * else the CPU. */
wb_status wb_platform_open(int device, int local_rank, wb_platform *platform);

/* `enter` for one of the library's own threads. It also keeps that thread's CUDA calls from
 * invalidating the user's graph captures. */
void wb_platform_adopt_thread(const wb_platform *platform);

/* Call these around a fork. The child then shares no CPU rank's memory with its parent. */
void wb_cpu_memory_before_fork(void);
void wb_cpu_memory_after_fork(bool in_child);

wb_platform wb_cpu_platform(void);
wb_status wb_cuda_platform_open(int device, int local_rank, wb_platform *platform);

static inline bool wb_platform_is_gpu(const wb_platform *platform)
{
    return platform->device != WB_DEVICE_CPU;
}

#endif
