/* Doorbell registers (UARs), and their pages' mappings for kernels. */
#ifndef WB_HOST_ENGINE_MLX5_UAR_H
#define WB_HOST_ENGINE_MLX5_UAR_H

#include "engine/mlx5/adapter.h"

/* Adapters have few. Beyond these, QPs share: safe, as each doorbell is one 8-byte store. */
#define WB_MAX_DOORBELLS 128

typedef struct wb_doorbell_register {
    struct mlx5dv_devx_uar *devx;
    uint64_t *for_kernels; /* NULL until mapped */
    void *mapped_page;     /* if this is the register for which its page was mapped */
} wb_doorbell_register;

typedef struct wb_doorbells {
    wb_doorbell_register registers[WB_MAX_DOORBELLS];
    int count;
    const char *kind;
} wb_doorbells;

/* Takes up to `wanted`, and at least one. Free them whatever the outcome. */
wb_status wb_doorbells_allocate(wb_doorbells *doorbells, const wb_adapter *adapter, int wanted);
wb_status wb_doorbells_map(wb_doorbells *doorbells, const wb_platform *platform);
void wb_doorbells_free(wb_doorbells *doorbells, const wb_platform *platform);

#endif
