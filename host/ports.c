#include "ports.h"

#include <netinet/in.h>
#include <stdio.h>
#include <string.h>

#include "error.h"
#include "name_filter.h"

/* Higher is better: only RoCE v2 with an address that routers forward works across subnets. */
static int gid_merit(const struct ibv_gid_entry *entry)
{
    struct in6_addr address;
    memcpy(&address, entry->gid.raw, sizeof address);
    if (entry->gid_type != IBV_GID_TYPE_ROCE_V2)
        return 0;
    return IN6_IS_ADDR_V4MAPPED(&address) ? 3 : IN6_IS_ADDR_LINKLOCAL(&address) ? 1 : 2;
}

static wb_status choose_gid(struct ibv_context *context, int table_length, int wanted,
                            wb_port *port)
{
    int best = 0;
    if (wanted < 0 && !port->address.roce)
        wanted = 0;
    for (int index = 0; index < table_length; index++) {
        struct ibv_gid_entry entry;
        if ((wanted >= 0 && index != wanted) ||
            wb_verbs._ibv_query_gid_ex(context, (uint32_t)port->number, (uint32_t)index, &entry, 0,
                                       sizeof entry))
            continue;
        const int merit = wanted >= 0 ? 1 : gid_merit(&entry);
        if (merit > best) {
            best = merit;
            port->gid_index = index;
            memcpy(port->address.gid, entry.gid.raw, sizeof port->address.gid);
        }
    }
    return best ? WB_OK
                : wb_fail(WB_ERR_UNSUPPORTED, "%s port %d has no usable GID", port->adapter,
                          port->number);
}

static wb_status find_port(struct ibv_device *device, const wb_settings *settings, wb_port *port)
{
    struct ibv_context *context = wb_verbs.ibv_open_device(device);
    if (!context)
        return wb_fail_errno(errno, "cannot open %s", device->name);
    struct ibv_device_attr adapter = {0};
    wb_verbs.ibv_query_device(context, &adapter);
    wb_status status = wb_fail(WB_ERR_UNSUPPORTED, "no active port that WB_HCA allows");
    for (int number = 1; status != WB_OK && number <= adapter.phys_port_cnt; number++) {
        struct ibv_port_attr state;
        if (!wb_name_filter_accepts(settings->hca, device->name, number) ||
            wb_verbs_query_port(context, number, &state) || state.state != IBV_PORT_ACTIVE)
            continue;
        *port = (wb_port){.number = number,
                          .numa_node = -1,
                          .address = {.lid = state.lid,
                                      .mtu = (uint8_t)state.active_mtu,
                                      .roce = state.link_layer == IBV_LINK_LAYER_ETHERNET,
                                      .grh_required = state.flags & IBV_QPF_GRH_REQUIRED}};
        snprintf(port->adapter, sizeof port->adapter, "%s", device->name);
        status = choose_gid(context, state.gid_tbl_len, settings->gid_index, port);
    }
    wb_verbs.ibv_close_device(context);
    return status;
}

wb_status wb_port_choose(const wb_job *job, wb_port *port)
{
    WB_TRY(wb_mlx5_load());
    int count = 0;
    struct ibv_device **devices = wb_verbs.ibv_get_device_list(&count);
    wb_status status = wb_fail(WB_ERR_UNSUPPORTED, "this host has no ConnectX adapter");
    for (int i = 0; devices && i < count && status != WB_OK; i++)
        if (wb_mlx5.mlx5dv_is_supported(devices[i]))
            status = find_port(devices[i], &job->settings, port);
    if (devices)
        wb_verbs.ibv_free_device_list(devices);
    return status;
}
