/* A rank's RC queue pairs, each with a collapsed CQ. Rings, CQs and records are in the platform's
 * memory, where kernels reach them fastest. */
#ifndef WB_HOST_MLX5_QUEUE_PAIRS_H
#define WB_HOST_MLX5_QUEUE_PAIRS_H

#include "engine.h"
#include "mlx5/doorbells.h"

typedef struct wb_queue_pair {
    struct mlx5dv_devx_obj *cq, *qp;
    wb_send_queue queue;
} wb_queue_pair;

typedef struct wb_queue_pairs {
    const wb_adapter *adapter;
    const wb_platform *platform;
    wb_doorbells doorbells;
    wb_memory *memory;
    struct mlx5dv_devx_umem *umem;
    wb_queue_pair *pairs;
    int count;
} wb_queue_pairs;

/* `set` has its first two fields and is otherwise zeroed. Destroy it whatever the outcome. */
wb_status wb_queue_pairs_create(wb_queue_pairs *set, int count, uint32_t depth);
void wb_queue_pairs_destroy(wb_queue_pairs *set);

/* From reset to ready-to-send. */
wb_status wb_queue_pair_connect(const wb_adapter *adapter, const wb_queue_pair *pair,
                                uint32_t remote_qpn, const wb_adapter_card *remote, wb_path path);

#endif
