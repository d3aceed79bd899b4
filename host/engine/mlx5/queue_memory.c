#include "engine/mlx5/queue_memory.h"

#include <unistd.h>

#include "base/error.h"
#include "base/os.h"
#include "platform/numa_node.h"
#include "rdma/registration.h"

typedef struct umem_owner {
    struct ibv_context *context;
    wb_queue_memory *memory;
} umem_owner;

static void *register_umem(void *arg, const wb_registration *what)
{
    const umem_owner *owner = arg;
    const bool dmabuf = owner->memory->as_dmabuf = what->dmabuf >= 0;
    struct mlx5dv_devx_umem_in request = {.addr =
                                              dmabuf ? (void *)what->dmabuf_offset : what->address,
                                          .size = what->bytes,
                                          .access = IBV_ACCESS_LOCAL_WRITE,
                                          .pgsz_bitmap = WB_UMEM_PAGE,
                                          .comp_mask = dmabuf ? MLX5DV_UMEM_MASK_DMABUF : 0,
                                          .dmabuf_fd = what->dmabuf};
    owner->memory->umem = wb_mlx5.mlx5dv_devx_umem_reg_ex(owner->context, &request);
    if (!owner->memory->umem && errno == EINVAL && getpagesize() > WB_UMEM_PAGE) {
        /* Linux 5.10 to 6.6 takes no page that is smaller than its own. */
        request.pgsz_bitmap = (uint64_t)getpagesize();
        owner->memory->umem = wb_mlx5.mlx5dv_devx_umem_reg_ex(owner->context, &request);
    }
    return owner->memory->umem;
}

static wb_status create_on_device(umem_owner *owner, const wb_platform *platform, size_t bytes)
{
    wb_queue_memory *memory = owner->memory;
    void *umem;
    WB_TRY(wb_memory_create(platform, bytes, &memory->on_device));
    memory->base = memory->on_device->mapping.base;
    return wb_register_with(register_umem, owner, platform, memory->base,
                            memory->on_device->mapping.bytes, &umem);
}

static wb_status create_on_host(umem_owner *owner, const wb_platform *platform, int node,
                                size_t bytes)
{
    const size_t page = (size_t)getpagesize();
    void *base = NULL;
    /* The CUDA driver packs small allocations, so only large ones begin on a page. */
    WB_TRY(wb_numa_allocate_pinned(platform, node, bytes + page, &base));
    owner->memory->pinned = base;
    owner->memory->base = (char *)wb_round_up((size_t)base, page);
    if (register_umem(owner, &(wb_registration){owner->memory->base, bytes, -1, 0}))
        return WB_OK;
    return wb_fail_errno(
        errno, "the adapter cannot register %zu bytes of host memory (see ulimit -l)", bytes);
}

wb_status wb_queue_memory_create(wb_queue_memory *memory, const wb_adapter *adapter,
                                 const wb_platform *platform, size_t bytes, bool on_host)
{
    umem_owner owner = {adapter->context, memory};
    *memory = (wb_queue_memory){0};
    const wb_status status = on_host
                                 ? create_on_host(&owner, platform, adapter->port.numa_node, bytes)
                                 : create_on_device(&owner, platform, bytes);
    if (status != WB_OK)
        wb_queue_memory_destroy(memory, platform);
    return status;
}

void wb_queue_memory_destroy(wb_queue_memory *memory, const wb_platform *platform)
{
    if (memory->umem)
        wb_mlx5.mlx5dv_devx_umem_dereg(memory->umem);
    wb_memory_release(memory->on_device);
    platform->ops->free_pinned(memory->pinned);
    *memory = (wb_queue_memory){0};
}
