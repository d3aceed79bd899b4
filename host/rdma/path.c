#include "rdma/path.h"

#include <string.h>

#include "base/error.h"

wb_status wb_path_find(const wb_port *from, const wb_settings *settings, const wb_port_address *to,
                       wb_path *path)
{
    const wb_port_address *local = &from->address;
    if (local->roce != to->roce)
        return wb_fail(WB_ERR_UNSUPPORTED, "one port is InfiniBand and the other Ethernet; choose "
                                           "ports of one fabric with WB_HCA");
    const bool other_subnet = !local->roce && wb_gid_subnet(local->gid) != wb_gid_subnet(to->gid);
    /* A LID means something only in its own subnet. */
    const uint16_t forwarding_lid = other_subnet ? wb_gid_forwarding_lid(to->gid) : 0;
    *path = (wb_path){.port = (uint8_t)from->number,
                      .mtu = local->mtu < to->mtu ? local->mtu : to->mtu,
                      .service_level = (uint8_t)settings->service_level,
                      .traffic_class = (uint8_t)settings->traffic_class,
                      .gid_index = (uint8_t)from->gid_index,
                      .roce = local->roce,
                      .routed = local->grh_required || to->grh_required || other_subnet,
                      .lid = forwarding_lid ? forwarding_lid : to->lid};
    memcpy(path->gid, to->gid, sizeof path->gid);
    return WB_OK;
}

/* With no flow label, the kernel spreads RoCE QPs over UDP ports by their numbers. */
struct ibv_ah_attr wb_path_attributes(const wb_path *path)
{
    struct ibv_ah_attr attributes = {.dlid = path->lid,
                                     .sl = path->service_level,
                                     .is_global = path->roce || path->routed,
                                     .port_num = path->port};
    if (attributes.is_global) {
        attributes.grh = (struct ibv_global_route){.sgid_index = path->gid_index,
                                                   .hop_limit = WB_HOP_LIMIT,
                                                   .traffic_class = path->traffic_class};
        memcpy(attributes.grh.dgid.raw, path->gid, sizeof path->gid);
    }
    return attributes;
}

wb_status wb_path_unresolved(const wb_port *from, int error)
{
    return wb_fail_errno(error, "no route from GID %d of %s%s (see WB_GID_INDEX)", from->gid_index,
                         from->adapter, wb_gid_caveat(from->address.gid, true));
}
