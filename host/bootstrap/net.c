#include "bootstrap/net.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/name_filter.h"
#include "base/os.h"
#include "bootstrap/bootstrap.h"
#include "bootstrap/sockets.h"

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

/* Returns 0, or the errno. `address` gets the port that the kernel chose. */
static int listen_at(struct sockaddr *address, socklen_t bytes, bool reuse, int *listener)
{
    const int on = 1;
    const int fd = wb_socket_open(address->sa_family);
    if (fd < 0)
        return errno;
    if (reuse)
        setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    if (bind(fd, address, bytes) || listen(fd, WB_MAX_RANKS) || getsockname(fd, address, &bytes)) {
        const int error = errno;
        wb_socket_close(fd);
        return error;
    }
    *listener = fd;
    return 0;
}

wb_status wb_listen(wb_address *address, int *listener)
{
    /* Without SO_REUSEADDR, a port that the kernel chooses is nobody else's reservation. */
    const bool reuse = *wb_address_port(address);
    const int error = listen_at(&address->any, wb_address_bytes(address), reuse, listener);
    if (!error)
        return WB_OK;
    char text[WB_SETTING_TEXT_BYTES];
    wb_address_format(address, text);
    errno = wb_set_errno_error(error, "cannot listen at %s", text);
    return WB_ERR_SYSTEM;
}

socklen_t wb_unix_address(uint64_t name, struct sockaddr_un *address)
{
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    const int length = snprintf(address->sun_path + 1, sizeof address->sun_path - 1,
                                "warpbell-%016llx", (unsigned long long)name);
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
}

wb_status wb_listen_unix(uint64_t name, int *listener)
{
    struct sockaddr_un address;
    const socklen_t bytes = wb_unix_address(name, &address);
    const int error = listen_at((struct sockaddr *)&address, bytes, false, listener);
    if (!error)
        return WB_OK;
    return wb_fail_errno(error, "cannot listen at the Unix socket @%s", address.sun_path + 1);
}

void wb_listener_close_socket(int *listener)
{
    if (*listener < 0)
        return;
    shutdown(*listener, SHUT_RDWR); /* a child may not have closed its copy yet */
    wb_socket_close(*listener);
    *listener = -1;
}

wb_status wb_random(void *data, size_t bytes)
{
    while (getrandom(data, bytes, 0) < 0)
        if (errno != EINTR)
            return wb_fail_errno(errno, "cannot get random bytes");
    return WB_OK;
}

uint64_t wb_hash(uint64_t seed, const void *data, size_t bytes)
{
    uint64_t hash = seed ^ 0xcbf29ce484222325;
    for (size_t i = 0; i < bytes; i++) {
        hash = (hash ^ ((const unsigned char *)data)[i]) * 0x9e3779b97f4a7c15;
        hash ^= hash >> 29;
    }
    return hash;
}

uint64_t wb_kernel_id(void)
{
    char kernel[256] = "";
    FILE *file = fopen("/proc/sys/kernel/random/boot_id", "re");
    if (!file || !fgets(kernel, sizeof kernel, file))
        gethostname(kernel, sizeof kernel - 1);
    if (file)
        fclose(file);
    return wb_hash(0, kernel, strlen(kernel));
}

uint64_t wb_machine_id(void)
{
    struct stat network;
    const ino_t namespace = stat("/proc/self/ns/net", &network) ? 0 : network.st_ino;
    const uid_t user = geteuid();
    return wb_hash(wb_hash(wb_kernel_id(), &namespace, sizeof namespace), &user, sizeof user);
}

wb_status wb_rendezvous_from_address(const char *text, wb_rendezvous *rendezvous)
{
    *rendezvous = (wb_rendezvous){0};
    snprintf(rendezvous->name, sizeof rendezvous->name, "%s", text);

    char host[WB_SETTING_TEXT_BYTES], port[8], rest;
    const char *form = *text == '[' ? "[%255[^]]]:%5[0-9]%c" : "%255[^:]:%5[0-9]%c";
    const long number = sscanf(text, form, host, port, &rest) == 2 ? strtol(port, NULL, 10) : 0;
    if (number < 1 || number > 65535)
        return wb_fail(WB_ERR_ARG,
                       "the address \"%s\" is not host:port or [IPv6]:port with a port of 1 to "
                       "65535",
                       text);

    const struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    struct addrinfo *found;
    const int error = getaddrinfo(host, port, &hints, &found);
    if (error)
        return wb_fail(WB_ERR_ARG, "cannot resolve the address %s: %s", text, gai_strerror(error));
    for (const struct addrinfo *each = found;
         each && rendezvous->count < (int)WB_COUNT(rendezvous->addresses); each = each->ai_next)
        memcpy(&rendezvous->addresses[rendezvous->count++], each->ai_addr, each->ai_addrlen);
    freeaddrinfo(found);
    const bool literal = *text == '[' || !host[strspn(host, "0123456789.")];
    rendezvous->own_name =
        !literal && !strcasestr(host, "localhost") && wb_rendezvous_is_loopback(rendezvous);
    return WB_OK;
}

bool wb_rendezvous_candidate(const wb_rendezvous *rendezvous, int index, wb_address *address)
{
    if (index >= rendezvous->count * (1 + rendezvous->spare_count))
        return false;
    *address = rendezvous->addresses[index % rendezvous->count];
    if (index >= rendezvous->count)
        *wb_address_port(address) = htons(rendezvous->spare_ports[index / rendezvous->count - 1]);
    return true;
}

bool wb_rendezvous_is_loopback(const wb_rendezvous *rendezvous)
{
    const wb_address *address = rendezvous->addresses;
    if (address->any.sa_family == AF_INET)
        return ntohl(address->v4.sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
    return IN6_IS_ADDR_LOOPBACK(&address->v6.sin6_addr);
}
