#include "rdma/path.h"

#include <string.h>

#include "base/error.h"

static bool is_ipv4(wb_gid_kind kind)
{
    return kind == WB_GID_IPV4 || kind == WB_GID_LINK_LOCAL_IPV4;
}

static wb_status check_gids(const wb_port_address *ours, const wb_port_address *theirs)
{
    if (is_ipv4(ours->gid_kind) == is_ipv4(theirs->gid_kind) &&
        (ours->gid_kind == WB_GID_ROCE_V1) == (theirs->gid_kind == WB_GID_ROCE_V1))
        return WB_OK;
    char texts[2][INET6_ADDRSTRLEN];
    return wb_fail(WB_ERR_UNSUPPORTED,
                   "this rank's GID is %s (%s) and the peer's is %s (%s); give both ports an "
                   "address of one kind, or choose with WB_HCA and WB_GID_INDEX",
                   wb_gid_text(ours->gid, texts[0]), wb_gid_kind_name(ours->gid_kind),
                   wb_gid_text(theirs->gid, texts[1]), wb_gid_kind_name(theirs->gid_kind));
}

static wb_status check_partitions(uint16_t ours, uint16_t theirs)
{
    const bool same = !((ours ^ theirs) & ~WB_PKEY_FULL_MEMBER);
    if (!ours || !theirs || (same && (ours | theirs) & WB_PKEY_FULL_MEMBER))
        return WB_OK;
    return wb_fail(WB_ERR_UNSUPPORTED,
                   "this rank's partition key is 0x%04x and the peer's is 0x%04x, so %s; choose a "
                   "partition with WB_PKEY_INDEX",
                   ours, theirs,
                   same ? "both are limited members" : "they are in different partitions");
}

/* The vendor's driver gives the port's own class to verbs traffic, but DEVX goes past it. */
static uint8_t traffic_class_of(const wb_port *port, const wb_settings *settings)
{
    const int chosen =
        settings->traffic_class >= 0 ? settings->traffic_class : port->own_traffic_class;
    return (uint8_t)(chosen >= 0 ? chosen : 0);
}

wb_status wb_path_find(const wb_port *from, const wb_settings *settings, const wb_port_address *to,
                       wb_path *path)
{
    const wb_port_address *local = &from->address;
    if (local->roce != to->roce)
        return wb_fail(WB_ERR_UNSUPPORTED, "one port is InfiniBand and the other Ethernet; choose "
                                           "ports of one fabric with WB_HCA");
    WB_TRY(check_gids(local, to));
    WB_TRY(check_partitions(local->pkey, to->pkey));
    const bool other_subnet = !local->roce && wb_gid_subnet(local->gid) != wb_gid_subnet(to->gid);
    /* A LID means something only in its own subnet. */
    const uint16_t forwarding_lid = other_subnet ? wb_gid_forwarding_lid(to->gid) : 0;
    *path = (wb_path){.port = (uint8_t)from->number,
                      .mtu = local->mtu < to->mtu ? local->mtu : to->mtu,
                      .service_level = (uint8_t)settings->service_level,
                      .traffic_class = traffic_class_of(from, settings),
                      .gid_index = (uint8_t)from->gid_index,
                      .pkey_index = (uint16_t)from->pkey_index,
                      .roce = local->roce,
                      .over_udp = local->roce && local->gid_kind != WB_GID_ROCE_V1,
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
                         from->adapter, wb_gid_caveat(from->address.gid_kind, from->foreign_gid));
}
