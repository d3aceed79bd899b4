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

/* The best running interface that `filter` (WB_IFNAME) accepts: InfiniBand first, loopback last. */
wb_status wb_address_of_interface(const char *filter, wb_address *address);

#endif
