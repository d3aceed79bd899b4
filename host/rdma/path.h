/* The path from one RDMA port to another, and a queue pair's timeouts and retries on it. */
#ifndef WB_HOST_RDMA_PATH_H
#define WB_HOST_RDMA_PATH_H

#include "rdma/port_list.h"

enum {
    /* 4.3 s a try and 7 retries: a dead peer shows after about 34 s. */
    WB_LOG_ACK_TIMEOUT = 20,
    WB_MOST_RETRIES = 7,
    WB_MIN_RNR_NAK = 12,
    WB_HOP_LIMIT = 255
};

typedef struct wb_path {
    uint8_t port, mtu; /* mtu as enum ibv_mtu */
    uint8_t service_level, traffic_class, gid_index;
    bool roce, over_udp, routed; /* RoCE v1 is not over UDP */
    uint16_t lid, pkey_index;
    uint8_t gid[16];

    /* For DEVX, where the kernel does not fill them in. */
    uint8_t log_rra_max;
    uint8_t bond_port; /* from 1; 0 leaves it to firmware */
    uint16_t udp_sport;
    uint8_t rmac[6];
} wb_path;

/* Leaves the fields for DEVX zero. */
wb_status wb_path_find(const wb_port *from, const wb_settings *settings, const wb_port_address *to,
                       wb_path *path);

struct ibv_ah_attr wb_path_attributes(const wb_path *path);

/* Sets the error message for a RoCE path whose next hop the kernel could not resolve. */
wb_status wb_path_unresolved(const wb_port *from, int error);

#endif
