/* An IPv4 or IPv6 address with its port. */
#ifndef WB_HOST_BOOTSTRAP_ADDRESS_H
#define WB_HOST_BOOTSTRAP_ADDRESS_H

#include <netinet/in.h>
#include <sys/socket.h>

#include "config/settings.h"

typedef union wb_address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
} wb_address;

socklen_t wb_address_bytes(const wb_address *address);
in_port_t *wb_address_port(wb_address *address);
void wb_address_format(const wb_address *address, char text[WB_SETTING_TEXT_BYTES]);

bool wb_address_is_loopback(const wb_address *address);
bool wb_address_is_wildcard(const wb_address *address);
bool wb_address_is_own(
    const wb_address *address); /* loopback, or on one of this host's interfaces */
bool wb_addresses_have_one_ip(const wb_address *a, const wb_address *b);

/* `ip` with the port of `with_port`. */
wb_address wb_address_moved(wb_address with_port, const wb_address *ip);

/* A socket's own end. IPv4 comes as such, also from a socket for both families. */
wb_status wb_address_of_socket(int fd, wb_address *address);

#define WB_MAX_ADDRESSES 16

typedef struct wb_addresses {
    wb_address each[WB_MAX_ADDRESSES];
    int count;
} wb_addresses;

/* The addresses, best first, at which other ranks may reach this host through the interfaces that
 * WB_IFNAME allows. Loopback is listed only if there is nothing else. If one interface alone is
 * named, so is only its best address. */
wb_status wb_addresses_of_host(const wb_settings *settings, wb_addresses *list);

#endif
