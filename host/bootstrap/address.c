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

/* Higher is better, and 0 is unusable. A link-local address means nothing on another host. */
static int interface_merit(const struct ifaddrs *interface, const char *filter)
{
    const wb_address *address = (const wb_address *)interface->ifa_addr;
    const char *name = interface->ifa_name;
    if (!address || !(interface->ifa_flags & IFF_RUNNING) ||
        !wb_name_filter_accepts(filter, name, 0))
        return 0;
    const bool v4 = address->any.sa_family == AF_INET;
    if (!v4 &&
        (address->any.sa_family != AF_INET6 || IN6_IS_ADDR_LINKLOCAL(&address->v6.sin6_addr)))
        return 0;
    if (interface->ifa_flags & IFF_LOOPBACK)
        return 2 + v4;
    if (wb_name_filter_accepts("docker,virbr", name, 0))
        return 4 + v4;
    return (wb_name_filter_accepts("ib", name, 0) ? 8 : 6) + v4;
}

wb_status wb_address_of_interface(const char *filter, wb_address *address)
{
    struct ifaddrs *interfaces;
    if (getifaddrs(&interfaces))
        return wb_fail_errno(errno, "cannot list the network interfaces");
    int best = 0;
    for (const struct ifaddrs *each = interfaces; each; each = each->ifa_next) {
        const int merit = interface_merit(each, filter);
        if (merit > best) {
            best = merit;
            memset(address, 0, sizeof *address);
            memcpy(address, each->ifa_addr, wb_address_bytes((wb_address *)each->ifa_addr));
        }
    }
    freeifaddrs(interfaces);
    if (!best)
        return wb_fail(WB_ERR_ARG, "no running network interface matches WB_IFNAME=\"%s\"", filter);
    return WB_OK;
}
