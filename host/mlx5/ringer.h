/* The CPU-rung doorbell. Kernels still build every WQE, but offer them in a word of host memory,
 * and this thread writes the record and rings. */
#ifndef WB_HOST_MLX5_RINGER_H
#define WB_HOST_MLX5_RINGER_H

#include "mlx5/queue_pairs.h"
#include "poller.h"

/* `poller` is zeroed; stop it before the queue pairs go. */
wb_status wb_ringer_start(wb_poller *poller, wb_queue_pairs *set);

#endif
