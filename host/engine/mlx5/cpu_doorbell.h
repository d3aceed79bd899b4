/* The CPU-rung doorbell. Kernels still build every WQE, but offer them in a word of host memory,
 * and this thread writes the record and rings. */
#ifndef WB_HOST_ENGINE_MLX5_CPU_DOORBELL_H
#define WB_HOST_ENGINE_MLX5_CPU_DOORBELL_H

#include "engine/mlx5/queue_pairs.h"
#include "platform/poller.h"

/* `poller` is zeroed; stop it before the queue pairs go. */
wb_status wb_cpu_doorbell_start(wb_poller *poller, wb_queue_pairs *set);

#endif
