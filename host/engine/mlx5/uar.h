/* UARs (user access regions), which hold the adapter's doorbell registers, and their mappings for
 * kernels. */
#ifndef WB_HOST_ENGINE_MLX5_UAR_H
#define WB_HOST_ENGINE_MLX5_UAR_H

#include "engine/mlx5/adapter.h"

/* Adapters have few UARs, so beyond this many, QPs share them. That is safe because each doorbell
 * is one 8-byte store. */
#define WB_MAX_UARS 128

typedef struct wb_uar {
    struct mlx5dv_devx_uar *devx;
    uint64_t *for_kernels; /* NULL until mapped */
    void *mapped_page;     /* set only in the UAR for which the page was mapped */
} wb_uar;

typedef struct wb_uars {
    wb_uar all[WB_MAX_UARS];
    int count;
    const char *kind;
} wb_uars;

/* Takes up to `wanted`, and at least one. Free them whatever the outcome. */
wb_status wb_uars_allocate(wb_uars *uars, const wb_adapter *adapter, int wanted);
wb_status wb_uars_map(wb_uars *uars, const wb_platform *platform);
void wb_uars_free(wb_uars *uars, const wb_platform *platform);

#endif
