/* One port of a ConnectX adapter, opened for DEVX. */
#ifndef WB_HOST_ENGINE_MLX5_ADAPTER_H
#define WB_HOST_ENGINE_MLX5_ADAPTER_H

#include "engine/mlx5/commands.h"
#include "rdma/events.h"
#include "rdma/port_choice.h"
#include "rdma/registration.h"

typedef struct wb_adapter {
    wb_port port;
    struct ibv_context *context;
    wb_domain domain;
    uint32_t pdn, eqn;
    wb_capabilities caps;
    uint32_t bond_ports;  /* that QPs are dealt over; 0 where firmware or a hash spreads them */
    uint32_t counter_set; /* the one that the port's hw_counters show */
    wb_events events;
} wb_adapter;

/* What ranks tell each other about their adapters. */
typedef struct wb_adapter_rank_info {
    wb_port_address address;
    uint8_t log_max_ra_res_qp;
    bool relaxed_only_keys, places_out_of_order, masked_atomics;
    bool allows_cpu_doorbell;
} wb_adapter_rank_info;

/* `adapter` is zeroed. Close it whatever the outcome. */
wb_status wb_adapter_open(wb_adapter *adapter, const wb_port *port);
void wb_adapter_close(wb_adapter *adapter);

wb_adapter_rank_info wb_adapter_rank_info_of(const wb_adapter *adapter);

/* Fills in all of `path` but udp_sport and bond_port, which differ between QPs. */
wb_status wb_adapter_find_path(const wb_adapter *adapter, const wb_settings *settings,
                               const wb_port_address *remote, wb_path *path);

wb_status wb_adapter_create(const wb_adapter *adapter, wb_command command,
                            struct mlx5dv_devx_obj **object, uint32_t *number);
wb_status wb_adapter_modify(const wb_adapter *adapter, struct mlx5dv_devx_obj *object,
                            wb_command command);

#endif
