#include "engine/mlx5/uar.h"

#include <unistd.h>

#include "base/error.h"
#include "base/os.h"

/* MLX5DV_UAR_ALLOC_TYPE_NC_DEDICATED, which rdma-core 44 neither names nor grants. */
#define UNCACHED_DEDICATED (1u << 31)

wb_status wb_uars_allocate(wb_uars *uars, const wb_adapter *adapter, int wanted)
{
    static const struct {
        uint32_t flags;
        int most; /* a context has one plain uncached register, however often it asks */
        const char *name;
    } kinds[] = {{UNCACHED_DEDICATED, WB_MAX_UARS, "dedicated uncached"},
                 {MLX5DV_UAR_ALLOC_TYPE_BF, WB_MAX_UARS, "BlueFlame"},
                 {MLX5DV_UAR_ALLOC_TYPE_NC, 1, "shared uncached"}};
    int error = 0;
    for (size_t i = 0; i < WB_COUNT(kinds) && uars->count == 0; i++) {
        uars->kind = kinds[i].name;
        while (uars->count < wanted && uars->count < kinds[i].most) {
            struct mlx5dv_devx_uar *devx =
                wb_mlx5.mlx5dv_devx_alloc_uar(adapter->context, kinds[i].flags);
            error = errno;
            if (!devx)
                break;
            uars->all[uars->count++].devx = devx;
        }
    }
    return uars->count
               ? WB_OK
               : wb_fail_errno(error, "%s grants no doorbell page (UAR)", adapter->port.adapter);
}

static uintptr_t offset_in_page(const wb_uar *uar)
{
    return (uintptr_t)uar->devx->reg_addr % (uintptr_t)getpagesize();
}

static char *page_of(const wb_uar *uar)
{
    return (char *)uar->devx->reg_addr - offset_in_page(uar);
}

wb_status wb_uars_map(wb_uars *uars, const wb_platform *platform)
{
    for (int i = 0; i < uars->count; i++) {
        wb_uar *uar = &uars->all[i], *first = uars->all;
        while (page_of(first) != page_of(uar)) /* registers share pages, which are mapped once */
            first++;
        void *page = NULL;
        if (first != uar) {
            page = (char *)first->for_kernels - offset_in_page(first);
        } else {
            const wb_status status =
                platform->ops->map_doorbells(page_of(uar), (size_t)getpagesize(), &page);
            if (status != WB_OK)
                return wb_fail(status,
                               "the GPU may not map the doorbell page (%s); load the nvidia "
                               "module with NVreg_RegistryDwords=\"PeerMappingOverride=1;\"",
                               wb_last_error());
            uar->mapped_page = page_of(uar);
        }
        uar->for_kernels = (uint64_t *)((char *)page + offset_in_page(uar));
    }
    return WB_OK;
}

void wb_uars_free(wb_uars *uars, const wb_platform *platform)
{
    for (int i = 0; i < uars->count; i++)
        if (uars->all[i].mapped_page)
            platform->ops->unmap_doorbells(uars->all[i].mapped_page);
    for (int i = 0; i < uars->count; i++)
        wb_mlx5.mlx5dv_devx_free_uar(uars->all[i].devx);
}
