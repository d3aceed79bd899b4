#include "rdma/port_list.h"

#include <endian.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/name_filter.h"
#include "base/os.h"

#define reject(listed, its_verdict, ...) \
    ((listed)->verdict = (its_verdict),  \
     (void)snprintf((listed)->reason, sizeof(listed)->reason, __VA_ARGS__))

static void reject_as_filtered(wb_listed_port *listed, const wb_settings *settings)
{
    reject(listed, WB_PORT_FILTERED, "filtered by %s=\"%.90s%s\"",
           wb_settings_source(settings, "WB_HCA"), settings->hca,
           strlen(settings->hca) > 90 ? "..." : "");
}

static void reject_as_closed(wb_listed_port *listed, const char *how, int error)
{
    char text[64];
    reject(listed, WB_PORT_CLOSED, "cannot be %s: %s", how, strerror_r(error, text, sizeof text));
}

/* The port's width and speed each have one bit set. Linux reports no speed above NDR that way. */
static int megabits_of(const wb_port *port, const struct ibv_port_attr *attributes)
{
    enum { NDR = 128 };
    const int gigabits =
        attributes->active_speed == NDR ? wb_port_gigabits(port->adapter, port->number) : -1;
    if (gigabits > 0)
        return gigabits * 1000;
    static const int lanes[] = {1, 4, 8, 12, 2};
    static const int lane_rates[] = {2500, 5000, 10000, 10000, 14000, 25000, 50000, 100000};
    const size_t width = (size_t)ffs(attributes->active_width) - 1;
    const size_t speed = (size_t)ffs(attributes->active_speed) - 1;
    const bool known = width < WB_COUNT(lanes) && speed < WB_COUNT(lane_rates);
    return known ? lanes[width] * lane_rates[speed] : 0;
}

static void judge(wb_listed_port *listed, enum ibv_port_state state, const wb_settings *settings)
{
    const int wanted = settings->gid_index;
    const wb_gid *gid = wb_gid_choose(&listed->gids, wanted);
    if (gid) {
        listed->port.address.gid_kind = gid->kind;
        listed->port.gid_index = gid->index;
        listed->port.foreign_gid = gid->foreign;
        memcpy(listed->port.address.gid, gid->raw, sizeof gid->raw);
    }
    if (state == IBV_PORT_INIT || state == IBV_PORT_ARMED)
        reject(listed, WB_PORT_UNMANAGED, "linked but not active");
    else if (state != IBV_PORT_ACTIVE)
        reject(listed, WB_PORT_DOWN, "down");
    else if (wanted >= listed->gids.length)
        reject(listed, WB_PORT_BAD_GID_INDEX, "no usable GID: %s=%d is beyond its table of %d",
               wb_settings_source(settings, "WB_GID_INDEX"), wanted, listed->gids.length);
    else if (!gid && wanted >= 0)
        reject(listed, WB_PORT_BAD_GID_INDEX, "no usable GID: %s=%d is an empty entry",
               wb_settings_source(settings, "WB_GID_INDEX"), wanted);
    else if (!gid)
        reject(listed, WB_PORT_NO_GID, "no usable GID");
}

/* 0 for an empty entry. */
static uint16_t pkey_at(struct ibv_context *context, int port, int index)
{
    __be16 raw;
    if (wb_verbs.ibv_query_pkey(context, (uint8_t)port, index, &raw) != 0)
        return 0;
    return be16toh(raw) & ~WB_PKEY_FULL_MEMBER ? be16toh(raw) : 0;
}

/* Limited members of a partition do not answer each other, so the default is the first partition
 * in which the port is a full member. */
static void choose_partition(struct ibv_context *context, int table_length,
                             const wb_settings *settings, wb_listed_port *listed)
{
    wb_port *port = &listed->port;
    const int wanted = settings->pkey_index;
    int index = 0;
    while (wanted < 0 && index < table_length &&
           !(pkey_at(context, port->number, index) & WB_PKEY_FULL_MEMBER))
        index++;
    port->pkey_index = wanted >= 0 ? wanted : index < table_length ? index : 0;
    port->address.pkey = pkey_at(context, port->number, port->pkey_index);
    if (wanted > 0 && !port->address.pkey && listed->verdict == WB_PORT_USABLE)
        reject(listed, WB_PORT_BAD_PKEY_INDEX, "in no partition at index %d, from %s", wanted,
               wb_settings_source(settings, "WB_PKEY_INDEX"));
}

static void examine(struct ibv_context *context, const wb_settings *settings,
                    wb_listed_port *listed)
{
    static const char *const states[] = {"unknown", "down", "initializing", "armed", "active"};
    wb_port *port = &listed->port;
    struct ibv_port_attr attributes;
    int error = wb_verbs_query_port(context, port->number, &attributes);
    if (!error)
        error = wb_gid_table_read(context, port->number, attributes.gid_tbl_len, &listed->gids);
    if (error) {
        reject_as_closed(listed, "queried", error);
        return;
    }
    port->address = (wb_port_address){.lid = attributes.lid,
                                      .mtu = (uint8_t)attributes.active_mtu,
                                      .roce = attributes.link_layer == IBV_LINK_LAYER_ETHERNET,
                                      .grh_required = attributes.flags & IBV_QPF_GRH_REQUIRED};
    listed->state = states[attributes.state < WB_COUNT(states) ? attributes.state : 0];
    listed->megabits = megabits_of(port, &attributes);
    judge(listed, attributes.state, settings);
    if (port->address.roce)
        port->own_traffic_class = wb_port_traffic_class(port->adapter, port->number);
    else
        choose_partition(context, attributes.pkey_tbl_len, settings, listed);
}

static wb_status append(wb_port_list *list, const wb_listed_port *listed)
{
    wb_listed_port *ports = realloc(list->ports, ((size_t)list->count + 1) * sizeof *ports);
    if (!ports)
        return wb_fail_nomem("the list of ports");
    list->ports = ports;
    ports[list->count++] = *listed;
    return WB_OK;
}

static wb_status add_ports(struct ibv_context *context, const wb_settings *settings,
                           wb_listed_port *adapter, wb_port_list *list)
{
    struct ibv_device_attr attributes = {0};
    const int error = wb_verbs.ibv_query_device(context, &attributes);
    if (error) {
        reject_as_closed(adapter, "queried", error);
        return append(list, adapter);
    }
    for (int number = 1; number <= attributes.phys_port_cnt; number++) {
        wb_listed_port listed = *adapter;
        listed.port.number = number;
        examine(context, settings, &listed);
        if (!wb_name_filter_accepts(settings->hca, listed.port.adapter, number))
            reject_as_filtered(&listed, settings);
        WB_TRY(append(list, &listed));
    }
    return WB_OK;
}

static bool allows_some_port(const wb_settings *settings, const char *adapter)
{
    for (int number = 1; number <= UINT8_MAX; number++)
        if (wb_name_filter_accepts(settings->hca, adapter, number))
            return true;
    return false;
}

static wb_status add_adapter(struct ibv_device *device, const wb_settings *settings, bool open_all,
                             wb_port_list *list)
{
    wb_listed_port adapter = {
        .place = wb_place_of_adapter(device->name),
        .mlx5 = wb_mlx5_load() == WB_OK && wb_mlx5.mlx5dv_is_supported(device),
    };
    adapter.port =
        (wb_port){.gid_index = -1, .own_traffic_class = -1, .numa_node = adapter.place.numa_node};
    snprintf(adapter.port.adapter, sizeof adapter.port.adapter, "%s", device->name);
    const bool allowed = allows_some_port(settings, device->name);
    struct ibv_context *context = allowed || open_all ? wb_verbs.ibv_open_device(device) : NULL;
    if (!context) {
        if (allowed)
            reject_as_closed(&adapter, "opened", errno);
        else
            reject_as_filtered(&adapter, settings);
        return append(list, &adapter);
    }
    const wb_status status = add_ports(context, settings, &adapter, list);
    wb_verbs.ibv_close_device(context);
    return status;
}

static int by_name_and_number(const void *left, const void *right)
{
    const wb_port *a = &((const wb_listed_port *)left)->port;
    const wb_port *b = &((const wb_listed_port *)right)->port;
    const int order = strverscmp(a->adapter, b->adapter);
    return order ? order : a->number - b->number;
}

wb_status wb_port_list_read(const wb_settings *settings, bool open_all, wb_port_list *list)
{
    *list = (wb_port_list){0};
    WB_TRY(wb_verbs_load());
    int count = 0;
    struct ibv_device **devices = wb_verbs.ibv_get_device_list(&count);
    if (!devices) /* the kernel has no RDMA support loaded */
        return errno == ENOMEM ? wb_fail_nomem("the list of adapters") : WB_OK;
    wb_status status = WB_OK;
    for (int i = 0; i < count && status == WB_OK; i++)
        status = add_adapter(devices[i], settings, open_all, list);
    wb_verbs.ibv_free_device_list(devices);
    if (list->count)
        qsort(list->ports, (size_t)list->count, sizeof *list->ports, by_name_and_number);
    return status;
}

void wb_port_list_free(wb_port_list *list)
{
    free(list->ports);
    *list = (wb_port_list){0};
}

static bool has_verdict(const wb_listed_port *listed, wb_port_verdict verdict, bool mlx5_only)
{
    return listed->verdict == verdict && (listed->mlx5 || !mlx5_only);
}

/* Ports that share a reason share a clause, so that a large host's sentence still fits. */
static void explain_verdict(const wb_port_list *list, wb_port_verdict verdict, bool mlx5_only)
{
    static const char *const cures[] = {
        [WB_PORT_CLOSED] = "check that this process may use /dev/infiniband",
        [WB_PORT_DOWN] = "check the cable, the switch port and that the interface is up",
        [WB_PORT_UNMANAGED] = "start a subnet manager",
        [WB_PORT_NO_GID] = "give its interface an IP address, which makes a RoCE v2 GID",
        [WB_PORT_BAD_GID_INDEX] = "unset it, or take an index from `warpbell info`",
        [WB_PORT_BAD_PKEY_INDEX] = "unset it, or give the key's index and not the key",
        [WB_PORT_FILTERED] = "change or unset it",
    };
    const wb_listed_port *end = list->ports + list->count;
    for (const wb_listed_port *listed = list->ports; listed < end; listed++) {
        if (!has_verdict(listed, verdict, mlx5_only))
            continue;
        wb_set_error("%s %s", wb_last_error(), listed->port.adapter);
        if (listed->port.number)
            wb_set_error("%s:%d", wb_last_error(), listed->port.number);
        const wb_listed_port *next = listed + 1;
        while (next < end && !has_verdict(next, verdict, mlx5_only))
            next++;
        if (next < end && strcmp(next->reason, listed->reason) == 0)
            wb_set_error("%s,", wb_last_error());
        else
            wb_set_error("%s: %s (%s);", wb_last_error(), listed->reason, cures[verdict]);
    }
}

wb_status wb_port_list_explain(const wb_port_list *list, bool mlx5_only)
{
    bool has_adapter = false;
    for (int i = 0; i < list->count; i++)
        has_adapter |= list->ports[i].mlx5 || !mlx5_only;
    if (!has_adapter)
        return wb_fail(WB_ERR_UNSUPPORTED, "this host has no %s adapter",
                       mlx5_only ? "ConnectX" : "RDMA");
    wb_set_error("no RDMA port can be used:");
    for (int verdict = WB_PORT_CLOSED; verdict <= WB_PORT_FILTERED; verdict++)
        explain_verdict(list, (wb_port_verdict)verdict, mlx5_only);
    return wb_fail(WB_ERR_UNSUPPORTED, "%s see `warpbell info`", wb_last_error());
}
