#include "support/boundary.h"

#include <numaif.h>
#include <unistd.h>

#include "adapter/adapter.h"
#include "base/error.h"
#include "base/os.h"
#include "platform/platform.h"

#ifdef WB_CUDA
#include "platform/cuda_driver.h"

static __typeof__(wb_cuda.cuMemHostRegister) real_host_register;

static CUresult register_as_ordinary_memory(void *page, size_t bytes, unsigned flags)
{
    if (!(flags & CU_MEMHOSTREGISTER_IOMEMORY)) /* a real doorbell page would be refused */
        return CUDA_ERROR_INVALID_VALUE;
    return real_host_register(page, bytes, flags & ~(unsigned)CU_MEMHOSTREGISTER_IOMEMORY);
}
#endif

static wb_platform_ops *bent, real;

static _Thread_local unsigned calls_until_failure, pinned_on_node[64];

bool boundary_fail_call(unsigned nth)
{
    const bool pending = calls_until_failure > 0;
    calls_until_failure = nth;
    return pending;
}

static wb_status admit(const char *call, wb_status failure)
{
    if (calls_until_failure && --calls_until_failure == 0)
        return wb_fail(failure, "the platform's %s was made to fail", call);
    return WB_OK;
}

static wb_status allocate(const wb_platform *platform, size_t bytes, wb_mapping *mapping)
{
    WB_TRY(admit(__func__, WB_ERR_NOMEM));
    return real.allocate(platform, bytes, mapping);
}

unsigned boundary_pinned_on_node(int node)
{
    return pinned_on_node[node];
}

static wb_status allocate_pinned(size_t bytes, void **memory)
{
    WB_TRY(admit(__func__, WB_ERR_NOMEM));
    unsigned long nodes[16] = {0};
    int mode;
    if (get_mempolicy(&mode, nodes, 8 * sizeof nodes, NULL, 0) == 0 && mode == MPOL_PREFERRED)
        for (size_t node = 0; node < WB_COUNT(pinned_on_node); node++)
            pinned_on_node[node] += nodes[0] >> node & 1;
    return real.allocate_pinned(bytes, memory);
}

static wb_status copy(const wb_platform *platform, void *to, const void *from, size_t bytes)
{
    WB_TRY(admit(__func__, WB_ERR_SYSTEM));
    return real.copy(platform, to, from, bytes);
}

static wb_status fill(const wb_platform *platform, void *to, int byte, size_t bytes)
{
    WB_TRY(admit(__func__, WB_ERR_SYSTEM));
    return real.fill(platform, to, byte, bytes);
}

static wb_status export_to_model(const wb_platform *platform, void *pages, size_t bytes, int *fd)
{
    close(model_export_dmabuf(pages, bytes)); /* it is GPU memory, even if the export fails */
    WB_TRY(admit("export_dmabuf", WB_ERR_SYSTEM));
    if (wb_platform_is_gpu(platform)) {
        WB_TRY(real.export_dmabuf(platform, pages, bytes, fd));
        close(*fd);
    }
    *fd = model_export_dmabuf(pages, bytes);
    return WB_OK;
}

static void unmap_in_sight_of_model(const wb_mapping *mapping)
{
    if (mapping->kind != WB_MAPPING_BORROWED)
        model_memory_freed(mapping->base, mapping->bytes);
    real.unmap(mapping);
}

static _Thread_local bool doorbells_refused;

void boundary_refuse_doorbells(bool refuse)
{
    doorbells_refused = refuse;
}

static wb_status map_doorbells_unless_refused(void *page, size_t bytes, void **for_kernels)
{
    WB_TRY(admit("map_doorbells", WB_ERR_SYSTEM));
    return doorbells_refused ? wb_fail(WB_ERR_SYSTEM, "operation not permitted")
                             : real.map_doorbells(page, bytes, for_kernels);
}

static bool never_ordered(const wb_platform *platform)
{
    (void)platform;
    return false;
}

void boundary_install(bool gpu, bool unordered_writes)
{
    bent = &wb_cpu_platform_ops;
#ifdef WB_CUDA
    if (gpu && wb_cuda_load() == WB_OK) {
        bent = &wb_cuda_platform_ops;
        real_host_register = wb_cuda.cuMemHostRegister;
        wb_cuda.cuMemHostRegister = register_as_ordinary_memory;
    }
#endif
    (void)gpu;
    real = *bent;
    bent->allocate = allocate;
    bent->allocate_pinned = allocate_pinned;
    bent->copy = copy;
    bent->fill = fill;
    bent->export_dmabuf = export_to_model;
    bent->unmap = unmap_in_sight_of_model;
    bent->map_doorbells = map_doorbells_unless_refused;
    if (unordered_writes)
        bent->orders_adapter_writes = never_ordered;
}

void boundary_remove(void)
{
#ifdef WB_CUDA
    if (bent == &wb_cuda_platform_ops)
        wb_cuda.cuMemHostRegister = real_host_register;
#endif
    *bent = real;
}
