/* The RDMA ports of this host, and the choice among them. */
#ifndef WB_HOST_PORTS_H
#define WB_HOST_PORTS_H

#include "job.h"
#include "rdma_library.h"

/* What a peer needs to reach a port. */
typedef struct wb_port_address {
    uint8_t gid[16];
    uint16_t lid;
    uint8_t mtu; /* as enum ibv_mtu */
    bool roce, grh_required;
    uint8_t unused;
} wb_port_address;

typedef struct wb_port {
    char adapter[IBV_SYSFS_NAME_MAX];
    int number;
    int gid_index;
    int numa_node; /* -1 if unknown */
    wb_port_address address;
} wb_port;

/* An active port of an mlx5 adapter that the settings allow. */
wb_status wb_port_choose(const wb_job *job, wb_port *port);

#endif
