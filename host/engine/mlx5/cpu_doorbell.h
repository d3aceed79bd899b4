/* The CPU doorbell (WB_DOORBELL=cpu). Kernels still build every WQE, but write the queue's new
 * index to a word of host memory, the offer. This thread copies it to the doorbell record and
 * writes the UAR. */
#ifndef WB_HOST_ENGINE_MLX5_CPU_DOORBELL_H
#define WB_HOST_ENGINE_MLX5_CPU_DOORBELL_H

#include "engine/mlx5/queue_pairs.h"
#include "platform/poller.h"

/* `poller` is zeroed; stop it before the queue pairs go. */
wb_status wb_cpu_doorbell_start(wb_poller *poller, wb_queue_pairs sets[WBI_MAX_ADAPTERS]);

#endif
