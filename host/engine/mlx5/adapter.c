#include "engine/mlx5/adapter.h"

#include <string.h>

#include "base/error.h"

static struct ibv_context *open_for_devx(struct ibv_device *device)
{
    struct mlx5dv_context_attr attributes = {.flags = MLX5DV_CONTEXT_FLAGS_DEVX};
    return wb_mlx5.mlx5dv_open_device(device, &attributes);
}

static wb_status open_context(wb_adapter *adapter)
{
    const char *name = adapter->port.adapter;
    const int error = wb_verbs_open_named(name, open_for_devx, &adapter->context);
    if (adapter->context)
        return WB_OK;
    const wb_status status = wb_fail_errno(error, "cannot open %s for DEVX", name);
    return wb_fail(status,
                   "%s; the process needs its /dev/infiniband/uverbs file and a kernel and "
                   "firmware that allow DEVX",
                   wb_last_error());
}

static wb_status query_page(wb_adapter *adapter, wb_capability_page page)
{
    const wb_command command = wb_command_query_hca_cap(page);
    uint32_t reply[WB_CAPABILITY_REPLY_BYTES / 4] = {0};
    const int error = wb_mlx5.mlx5dv_devx_general_cmd(adapter->context, command.words,
                                                      command.bytes, reply, sizeof reply);
    if (error)
        return wb_command_failed(&command, adapter->port.adapter, error, reply);
    wb_reply_capabilities(reply, page, &adapter->caps);
    return WB_OK;
}

static wb_status query_capabilities(wb_adapter *adapter)
{
    const wb_capabilities *caps = &adapter->caps;
    WB_TRY(query_page(adapter, WB_CAPABILITIES_GENERAL));
    if (caps->atomic)
        WB_TRY(query_page(adapter, WB_CAPABILITIES_ATOMIC));
    if (caps->roce)
        WB_TRY(query_page(adapter, WB_CAPABILITIES_ROCE));
    const char *missing = !caps->plain_atomics     ? "64-bit atomics"
                          : !caps->cq_oi           ? "completion queues that ignore overrun"
                          : caps->log_max_msg < 30 ? "messages of 1 GiB"
                                                   : NULL;
    return missing ? wb_fail(WB_ERR_UNSUPPORTED, "%s lacks %s", adapter->port.adapter, missing)
                   : WB_OK;
}

/* A virtual function may be refused the query, and then firmware chooses the ports. */
static uint32_t count_bond_ports(const wb_adapter *adapter)
{
    const wb_capabilities *caps = &adapter->caps;
    const wb_command command = wb_command_query_lag();
    uint32_t reply[WB_SHORT_COMMAND_BYTES / 4] = {0};
    const bool deals = adapter->port.address.roce && caps->num_lag_ports > 1 &&
                       (caps->init2_lag_tx_port_affinity || caps->lag_tx_port_affinity) &&
                       wb_mlx5.mlx5dv_devx_general_cmd(adapter->context, command.words,
                                                       command.bytes, reply, sizeof reply) == 0 &&
                       wb_reply_has_queue_affinity(reply);
    return deals ? caps->num_lag_ports : 0;
}

static uint32_t counter_set_of(struct ibv_qp *qp, int port)
{
    struct ibv_qp_attr attributes = {.qp_state = IBV_QPS_INIT, .port_num = (uint8_t)port};
    const int mask = IBV_QP_STATE | IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS;
    const wb_command command = wb_command_query_qp(qp->qp_num, false);
    uint32_t reply[WB_QP_REPLY_BYTES / 4] = {0};
    const bool known =
        wb_verbs.ibv_modify_qp(qp, &attributes, mask) == 0 &&
        wb_mlx5.mlx5dv_devx_qp_query(qp, command.words, command.bytes, reply, sizeof reply) == 0;
    return known ? wb_reply_counter_set(reply) : 0;
}

/* Only the kernel knows the set, and tells it only by giving it to a QP of its own making. Without
 * it, our retransmissions merely go uncounted. */
static uint32_t find_counter_set(const wb_adapter *adapter)
{
    struct ibv_cq *cq = wb_verbs.ibv_create_cq(adapter->context, 1, NULL, NULL, 0);
    if (!cq)
        return 0;
    struct ibv_qp_init_attr wanted = {
        .send_cq = cq,
        .recv_cq = cq,
        .cap = {.max_send_wr = 1, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1},
        .qp_type = IBV_QPT_RC};
    struct ibv_qp *qp = wb_verbs.ibv_create_qp(adapter->domain.pd, &wanted);
    const uint32_t set = qp ? counter_set_of(qp, adapter->port.number) : 0;
    if (qp)
        wb_verbs.ibv_destroy_qp(qp);
    wb_verbs.ibv_destroy_cq(cq);
    return set;
}

wb_status wb_adapter_open(wb_adapter *adapter, const wb_port *port)
{
    adapter->port = *port;
    WB_TRY(open_context(adapter));
    WB_TRY(query_capabilities(adapter));
    adapter->domain.pd = wb_verbs.ibv_alloc_pd(adapter->context);
    if (!adapter->domain.pd)
        return wb_fail_errno(errno, "cannot allocate a protection domain on %s", port->adapter);
    adapter->domain.relaxed_only = adapter->caps.mkc_order_write_after_write_ro_only;
    adapter->bond_ports = count_bond_ports(adapter);
    adapter->counter_set = find_counter_set(adapter);
    wb_events_open(&adapter->events, adapter->context, &adapter->port, true);
    struct mlx5dv_pd domain = {0};
    struct mlx5dv_obj query = {.pd = {adapter->domain.pd, &domain}};
    int error = wb_mlx5.mlx5dv_init_obj(&query, MLX5DV_OBJ_PD);
    adapter->pdn = domain.pdn;
    if (!error)
        error = wb_mlx5.mlx5dv_devx_query_eqn(adapter->context, 0, &adapter->eqn);
    return error ? wb_fail_errno(error, "cannot query %s's event queue", port->adapter) : WB_OK;
}

void wb_adapter_close(wb_adapter *adapter)
{
    wb_events_close(&adapter->events);
    if (adapter->domain.pd)
        wb_verbs.ibv_dealloc_pd(adapter->domain.pd);
    if (adapter->context)
        wb_verbs.ibv_close_device(adapter->context);
}

wb_adapter_rank_info wb_adapter_rank_info_of(const wb_adapter *adapter)
{
    return (wb_adapter_rank_info){.address = adapter->port.address,
                                  .log_max_ra_res_qp = (uint8_t)adapter->caps.log_max_ra_res_qp,
                                  .relaxed_only_keys =
                                      adapter->caps.mkc_order_write_after_write_ro_only,
                                  .places_out_of_order = adapter->caps.places_out_of_order,
                                  .masked_atomics = adapter->caps.masked_atomics};
}

/* The kernel resolves the next hop when an address handle is made. */
static wb_status resolve_mac(const wb_adapter *adapter, wb_path *path)
{
    struct ibv_ah_attr attributes = wb_path_attributes(path);
    struct ibv_ah *handle = wb_verbs.ibv_create_ah(adapter->domain.pd, &attributes);
    struct mlx5dv_ah inside = {0};
    struct mlx5dv_obj query = {.ah = {handle, &inside}};
    const int error = handle ? wb_mlx5.mlx5dv_init_obj(&query, MLX5DV_OBJ_AH) : errno;
    if (inside.av)
        memcpy(path->rmac, inside.av->rmac, sizeof path->rmac);
    if (handle)
        wb_verbs.ibv_destroy_ah(handle);
    return inside.av ? WB_OK : wb_path_unresolved(&adapter->port, error);
}

wb_status wb_adapter_find_path(const wb_adapter *adapter, const wb_settings *settings,
                               const wb_port_address *remote, wb_path *path)
{
    WB_TRY(wb_path_find(&adapter->port, settings, remote, path));
    path->log_rra_max = (uint8_t)adapter->caps.log_max_ra_res_qp;
    return path->roce ? resolve_mac(adapter, path) : WB_OK;
}

wb_status wb_adapter_create(const wb_adapter *adapter, wb_command command,
                            struct mlx5dv_devx_obj **object, uint32_t *number)
{
    uint32_t reply[WB_SHORT_COMMAND_BYTES / 4] = {0};
    *object = wb_mlx5.mlx5dv_devx_obj_create(adapter->context, command.words, command.bytes, reply,
                                             sizeof reply);
    if (!*object)
        return wb_command_failed(&command, adapter->port.adapter, errno, reply);
    *number = wb_reply_object_number(reply);
    return WB_OK;
}

wb_status wb_adapter_modify(const wb_adapter *adapter, struct mlx5dv_devx_obj *object,
                            wb_command command)
{
    uint32_t reply[WB_SHORT_COMMAND_BYTES / 4] = {0};
    const int error =
        wb_mlx5.mlx5dv_devx_obj_modify(object, command.words, command.bytes, reply, sizeof reply);
    return error ? wb_command_failed(&command, adapter->port.adapter, error, reply) : WB_OK;
}
