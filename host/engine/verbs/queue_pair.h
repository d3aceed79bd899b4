/* An RC queue pair with a CQ of its own, which no other peer's completions can overflow. */
#ifndef WB_HOST_ENGINE_VERBS_QUEUE_PAIR_H
#define WB_HOST_ENGINE_VERBS_QUEUE_PAIR_H

#include "engine/verbs/device.h"
#include "rdma/path.h"

typedef struct wb_verbs_pair {
    struct ibv_cq *cq;
    struct ibv_qp *qp;
    uint32_t capacity; /* work requests; the CQ holds as many, since an error completes them all */
    bool inlines_words;
} wb_verbs_pair;

/* `pair` is zeroed. Destroy it whatever the outcome. The adapter may allow less than `capacity`. */
wb_status wb_verbs_pair_create(wb_verbs_pair *pair, const wb_verbs_device *device,
                               uint32_t capacity);
void wb_verbs_pair_destroy(wb_verbs_pair *pair);

/* From reset to ready-to-send. */
wb_status wb_verbs_pair_connect(const wb_verbs_pair *pair, const wb_verbs_device *device,
                                uint32_t remote_qpn, const wb_verbs_rank_info *remote,
                                const wb_path *path);

/* To the error state, in which the adapter drops what was posted. */
wb_status wb_verbs_pair_cut(const wb_verbs_pair *pair, const wb_verbs_device *device);

#endif
