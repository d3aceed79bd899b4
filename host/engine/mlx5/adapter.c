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
    const char *missing = !caps->fetch_add64       ? "64-bit atomic add"
                          : !caps->cq_oi           ? "completion queues that ignore overrun"
                          : caps->log_max_msg < 30 ? "messages of 1 GiB"
                                                   : NULL;
    return missing ? wb_fail(WB_ERR_UNSUPPORTED, "%s lacks %s", adapter->port.adapter, missing)
                   : WB_OK;
}

wb_status wb_adapter_open(wb_adapter *adapter, const wb_port *port)
{
    adapter->port = *port;
    WB_TRY(open_context(adapter));
    WB_TRY(query_capabilities(adapter));
    adapter->pd = wb_verbs.ibv_alloc_pd(adapter->context);
    if (!adapter->pd)
        return wb_fail_errno(errno, "cannot allocate a protection domain on %s", port->adapter);
    struct mlx5dv_pd domain = {0};
    struct mlx5dv_obj query = {.pd = {adapter->pd, &domain}};
    int error = wb_mlx5.mlx5dv_init_obj(&query, MLX5DV_OBJ_PD);
    adapter->pdn = domain.pdn;
    if (!error)
        error = wb_mlx5.mlx5dv_devx_query_eqn(adapter->context, 0, &adapter->eqn);
    return error ? wb_fail_errno(error, "cannot query %s's event queue", port->adapter) : WB_OK;
}

void wb_adapter_close(wb_adapter *adapter)
{
    if (adapter->pd)
        wb_verbs.ibv_dealloc_pd(adapter->pd);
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
                                  .masked_add32 = adapter->caps.masked_add32};
}

/* The kernel resolves the next hop when an address handle is made. */
static wb_status resolve_mac(const wb_adapter *adapter, wb_path *path)
{
    struct ibv_ah_attr attributes = wb_path_attributes(path);
    struct ibv_ah *handle = wb_verbs.ibv_create_ah(adapter->pd, &attributes);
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
