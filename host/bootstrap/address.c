#include "bootstrap/address.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <stdio.h>
#include <string.h>

#include "base/error.h"
#include "base/name_filter.h"

socklen_t wb_address_bytes(const wb_address *address)
{
    return address->any.sa_family == AF_INET ? sizeof address->v4 : sizeof address->v6;
}

in_port_t *wb_address_port(wb_address *address)
{
    return address->any.sa_family == AF_INET ? &address->v4.sin_port : &address->v6.sin6_port;
}

void wb_address_format(const wb_address *address, char text[WB_SETTING_TEXT_BYTES])
{
    char host[INET6_ADDRSTRLEN + IF_NAMESIZE] = "?", port[8] = "?";
    getnameinfo(&address->any, wb_address_bytes(address), host, sizeof host, port, sizeof port,
                NI_NUMERICHOST | NI_NUMERICSERV);
    snprintf(text, WB_SETTING_TEXT_BYTES, strchr(host, ':') ? "[%s]:%s" : "%s:%s", host, port);
}

bool wb_address_is_loopback(const wb_address *address)
{
    if (address->any.sa_family == AF_INET)
        return ntohl(address->v4.sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
    return IN6_IS_ADDR_LOOPBACK(&address->v6.sin6_addr);
}

bool wb_address_is_wildcard(const wb_address *address)
{
    if (address->any.sa_family == AF_INET)
        return address->v4.sin_addr.s_addr == INADDR_ANY;
    return IN6_IS_ADDR_UNSPECIFIED(&address->v6.sin6_addr);
}

bool wb_addresses_have_one_ip(const wb_address *a, const wb_address *b)
{
    if (a->any.sa_family != b->any.sa_family)
        return false;
    if (a->any.sa_family == AF_INET)
        return a->v4.sin_addr.s_addr == b->v4.sin_addr.s_addr;
    return a->any.sa_family == AF_INET6 && IN6_ARE_ADDR_EQUAL(&a->v6.sin6_addr, &b->v6.sin6_addr);
}

bool wb_address_is_own(const wb_address *address)
{
    struct ifaddrs *interfaces;
    bool own = wb_address_is_loopback(address);
    if (own || getifaddrs(&interfaces))
        return own;
    for (const struct ifaddrs *each = interfaces; each && !own; each = each->ifa_next)
        own = each->ifa_addr && wb_addresses_have_one_ip((wb_address *)each->ifa_addr, address);
    freeifaddrs(interfaces);
    return own;
}

wb_address wb_address_moved(wb_address with_port, const wb_address *ip)
{
    wb_address moved = *ip;
    *wb_address_port(&moved) = *wb_address_port(&with_port);
    return moved;
}

wb_status wb_address_of_socket(int fd, wb_address *address)
{
    wb_address own = {0};
    socklen_t bytes = sizeof own;
    if (getsockname(fd, &own.any, &bytes))
        return wb_fail_errno(errno, "cannot read a socket's address");
    *address = own;
    if (own.any.sa_family == AF_INET6 && IN6_IS_ADDR_V4MAPPED(&own.v6.sin6_addr))
        *address =
            (wb_address){.v4 = {AF_INET, own.v6.sin6_port, {own.v6.sin6_addr.s6_addr32[3]}, {0}}};
    return WB_OK;
}

enum { UNUSABLE, LOOPBACK = 2, LOCAL_NETWORK = 4, ETHERNET = 6, INFINIBAND = 8, BEST_MERIT };

/* IPv4 counts one more. A link-local IPv6 address means nothing on another host. */
static int merit_of(const struct ifaddrs *interface, const char *filter)
{
    const wb_address *address = (const wb_address *)interface->ifa_addr;
    const char *name = interface->ifa_name;
    if (!address || !(interface->ifa_flags & IFF_RUNNING) ||
        !wb_name_filter_accepts(filter, name, 0))
        return UNUSABLE;
    const bool v4 = address->any.sa_family == AF_INET;
    if (!v4 &&
        (address->any.sa_family != AF_INET6 || IN6_IS_ADDR_LINKLOCAL(&address->v6.sin6_addr)))
        return UNUSABLE;
    if (wb_address_is_loopback(address))
        return LOOPBACK + v4;
    if ((v4 && ntohl(address->v4.sin_addr.s_addr) >> 16 == (169 << 8 | 254)) ||
        wb_name_filter_accepts("docker,virbr,br-,cni,flannel,kube-,nodelocal", name, 0) ||
        interface->ifa_flags & IFF_LOOPBACK)
        return LOCAL_NETWORK + v4;
    return (wb_name_filter_accepts("ib", name, 0) ? INFINIBAND : ETHERNET) + v4;
}

wb_status wb_addresses_of_host(const wb_settings *settings, wb_addresses *list)
{
    struct ifaddrs *interfaces;
    if (getifaddrs(&interfaces))
        return wb_fail_errno(errno, "cannot list the network interfaces");
    *list = (wb_addresses){0};
    for (int merit = BEST_MERIT; merit >= (list->count ? LOCAL_NETWORK : LOOPBACK); merit--)
        for (const struct ifaddrs *each = interfaces; each; each = each->ifa_next) {
            if (merit_of(each, settings->ifname) != merit || list->count == WB_MAX_ADDRESSES)
                continue;
            memcpy(&list->each[list->count++], each->ifa_addr,
                   wb_address_bytes((wb_address *)each->ifa_addr));
        }
    freeifaddrs(interfaces);
    if (!list->count)
        return wb_fail(WB_ERR_ARG, "no running network interface matches %s=\"%s\"",
                       wb_settings_source(settings, "WB_IFNAME"), settings->ifname);
    if (wb_address_is_loopback(list->each))
        list->count = 1;
    return WB_OK;
}
