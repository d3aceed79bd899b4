/* A rank's RC queue pairs, each with a collapsed CQ. */
#ifndef WB_HOST_ENGINE_MLX5_QUEUE_PAIRS_H
#define WB_HOST_ENGINE_MLX5_QUEUE_PAIRS_H

#include "engine/engine.h"
#include "engine/mlx5/queue_memory.h"
#include "engine/mlx5/uar.h"

typedef struct wb_queue_pair {
    struct mlx5dv_devx_obj *cq, *qp;
    wb_send_queue queue;           /* as kernels see it */
    wbi_doorbell adapter_doorbell; /* the real dbrec and UAR, for the CPU doorbell */
    const uint32_t *cut;           /* the link's cut word, for the CPU doorbell */
    uint32_t last_rung;
} wb_queue_pair;

/* The queue pairs that were made at one time, with their memory. */
typedef struct wb_queue_chunk {
    struct wb_queue_chunk *next;
    wb_queue_memory queues, host_dbrecs;
    int count;
    wb_queue_pair pairs[];
} wb_queue_chunk;

typedef struct wb_queue_pairs {
    const wb_adapter *adapter;
    const wb_platform *platform;
    wb_uars uars;
    uint32_t depth;
    bool cpu_doorbell, on_host, as_dmabuf;
    wb_queue_chunk *chunks; /* the newest first */
    int count;
} wb_queue_pairs;

/* Finds out where up to `most` queues can lie, and who can ring for them. `set` must be zeroed but
 * for `adapter`, `platform` and `depth`. Destroy it whatever the outcome. With WB_DOORBELL_AUTO, it
 * falls back to the CPU doorbell if the GPU cannot map a UAR or hold the queues. */
wb_status wb_queue_pairs_open(wb_queue_pairs *set, int most, wb_doorbell doorbell);
/* Makes `count` more, in set->chunks. Their cut words are for the caller to set. */
wb_status wb_queue_pairs_add(wb_queue_pairs *set, int count);
void wb_queue_pairs_destroy(wb_queue_pairs *set);

size_t wb_queue_pair_bytes(uint32_t depth); /* of queue memory */

/* From reset to ready-to-send. On a bond, successive values of `turn` take its ports in turn. */
wb_status wb_queue_pair_connect(const wb_adapter *adapter, const wb_queue_pair *pair,
                                uint32_t remote_qpn, const wb_adapter_rank_info *remote,
                                wb_path path, uint32_t turn);

/* Adds the pair's first error to wb_last_error(), if it had one and firmware has kept it. */
void wb_queue_pair_explain(const wb_adapter *adapter, const wb_queue_pair *pair);

#endif
