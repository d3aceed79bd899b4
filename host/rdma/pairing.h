/* Which port each GPU uses: a pure function, so processes that never meet still spread out. */
#ifndef WB_HOST_RDMA_PAIRING_H
#define WB_HOST_RDMA_PAIRING_H

#include "rdma/port_list.h"

/* Sets chosen[i] to the index in `list` of the port for gpus[i]. Fails if no port is usable. */
wb_status wb_ports_assign(const wb_place *gpus, int count, const wb_port_list *list, bool mlx5_only,
                          int *chosen);

#endif
