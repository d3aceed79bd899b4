#include "rdma/gids.h"

#include <arpa/inet.h>
#include <errno.h>
#include <ifaddrs.h>
#include <string.h>

wb_gid_kind wb_gid_kind_of_ip(const struct in6_addr *address)
{
    if (!IN6_IS_ADDR_V4MAPPED(address))
        return IN6_IS_ADDR_LINKLOCAL(address) ? WB_GID_LINK_LOCAL_IPV6 : WB_GID_IPV6;
    const bool link_local = address->s6_addr[12] == 169 && address->s6_addr[13] == 254;
    return link_local ? WB_GID_LINK_LOCAL_IPV4 : WB_GID_IPV4;
}

static wb_gid_kind kind_of(uint32_t type, const struct in6_addr *address)
{
    if (type != IBV_GID_TYPE_ROCE_V2)
        return type == IBV_GID_TYPE_IB ? WB_GID_INFINIBAND : WB_GID_ROCE_V1;
    return wb_gid_kind_of_ip(address);
}

static bool has_address(const struct ifaddrs *interface, const struct in6_addr *wanted)
{
    const struct sockaddr *own = interface->ifa_addr;
    if (own && own->sa_family == AF_INET6)
        return IN6_ARE_ADDR_EQUAL(&((const struct sockaddr_in6 *)own)->sin6_addr, wanted);
    return own && own->sa_family == AF_INET && IN6_IS_ADDR_V4MAPPED(wanted) &&
           ((const struct sockaddr_in *)own)->sin_addr.s_addr == wanted->s6_addr32[3];
}

static bool is_foreign(const struct ifaddrs *interfaces, const struct in6_addr *address)
{
    while (interfaces && !has_address(interfaces, address))
        interfaces = interfaces->ifa_next;
    return !interfaces;
}

static int read_entries(struct ibv_context *context, int port, const struct ifaddrs *interfaces,
                        wb_gid_table *table)
{
    for (int index = 0; index < table->length; index++) {
        struct ibv_gid_entry entry = {0};
        const int error = wb_verbs._ibv_query_gid_ex(context, (uint32_t)port, (uint32_t)index,
                                                     &entry, 0, sizeof entry);
        if (error && error != ENODATA && error != EINVAL) /* either can mean a gap */
            return error;
        if (error || !(entry.gid.global.subnet_prefix | entry.gid.global.interface_id))
            continue;
        struct in6_addr address;
        memcpy(&address, entry.gid.raw, sizeof address);
        wb_gid *gid = &table->entries[table->count++];
        *gid = (wb_gid){.index = index, .kind = kind_of(entry.gid_type, &address)};
        gid->foreign = gid->kind != WB_GID_INFINIBAND && is_foreign(interfaces, &address);
        memcpy(gid->raw, entry.gid.raw, sizeof gid->raw);
    }
    return 0;
}

int wb_gid_table_read(struct ibv_context *context, int port, int length, wb_gid_table *table)
{
    table->length = length < WB_MAX_GIDS ? length : WB_MAX_GIDS;
    table->count = 0;
    struct ifaddrs *interfaces;
    if (getifaddrs(&interfaces) != 0)
        return errno;
    const int error = read_entries(context, port, interfaces, table);
    freeifaddrs(interfaces);
    return error;
}

static bool is_better(const wb_gid *gid, const wb_gid *best)
{
    if (best && best->kind == WB_GID_INFINIBAND && gid->kind == WB_GID_INFINIBAND)
        return wb_gid_forwarding_lid(gid->raw) && !wb_gid_forwarding_lid(best->raw);
    if (!best || gid->kind == WB_GID_ROCE_V1)
        return gid->kind != WB_GID_ROCE_V1;
    /* Foreign entries are the last resort: Linux's own driver does send from them. */
    return gid->foreign != best->foreign ? best->foreign : gid->kind < best->kind;
}

const wb_gid *wb_gid_choose(const wb_gid_table *table, int wanted)
{
    const wb_gid *best = NULL;
    for (const wb_gid *gid = table->entries; gid < table->entries + table->count; gid++)
        if (wanted >= 0 ? gid->index == wanted : is_better(gid, best))
            best = gid;
    return best;
}

const char *wb_gid_caveat(wb_gid_kind kind, bool foreign)
{
    if (kind == WB_GID_LINK_LOCAL_IPV6 || kind == WB_GID_LINK_LOCAL_IPV4)
        return ", which is link-local and cannot cross a router";
    return foreign ? ", whose address is not in this network namespace" : "";
}

const char *wb_gid_kind_name(wb_gid_kind kind)
{
    static const char *const names[] = {
        [WB_GID_INFINIBAND] = "InfiniBand",
        [WB_GID_IPV4] = "RoCE v2, IPv4",
        [WB_GID_IPV6] = "RoCE v2, IPv6",
        [WB_GID_LINK_LOCAL_IPV6] = "RoCE v2, link-local IPv6",
        [WB_GID_LINK_LOCAL_IPV4] = "RoCE v2, link-local IPv4",
        [WB_GID_ROCE_V1] = "RoCE v1",
    };
    return names[kind];
}

const char *wb_gid_text(const uint8_t raw[16], char text[INET6_ADDRSTRLEN])
{
    return inet_ntop(AF_INET6, raw, text, INET6_ADDRSTRLEN);
}
