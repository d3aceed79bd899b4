#include "bootstrap/net.h"

#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/os.h"
#include "bootstrap/bootstrap.h"
#include "bootstrap/sockets.h"

/* Returns 0, or the errno. `address` gets the port that the kernel chose. */
static int listen_at(struct sockaddr *address, socklen_t bytes, bool reuse, int *listener)
{
    const int on = 1, off = 0;
    const int fd = wb_socket_open(address->sa_family);
    if (fd < 0)
        return errno;
    if (reuse)
        setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    if (address->sa_family == AF_INET6)
        setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off);
    if (bind(fd, address, bytes) || listen(fd, WB_MAX_RANKS) || getsockname(fd, address, &bytes)) {
        const int error = errno;
        wb_socket_close(fd);
        return error;
    }
    *listener = fd;
    return 0;
}

wb_status wb_socket_listen(wb_address *address, int *listener)
{
    /* SO_REUSEADDR only for a given port. With it, the kernel might choose a port that another
     * program has bound to reserve it. */
    const bool reuse = *wb_address_port(address);
    const int error = listen_at(&address->any, wb_address_bytes(address), reuse, listener);
    if (!error)
        return WB_OK;
    char text[WB_SETTING_TEXT_BYTES];
    wb_address_format(address, text);
    errno = wb_set_errno_error(error, "cannot listen at %s", text);
    return WB_ERR_SYSTEM;
}

wb_status wb_socket_listen_everywhere(in_port_t port, wb_address *address, int *listener)
{
    *address = (wb_address){.v6 = {.sin6_family = AF_INET6, .sin6_port = port}};
    const wb_status status = wb_socket_listen(address, listener);
    if (status == WB_OK || errno == EADDRINUSE)
        return status;
    *address = (wb_address){.v4 = {.sin_family = AF_INET, .sin_port = port}}; /* there is no IPv6 */
    return wb_socket_listen(address, listener);
}

socklen_t wb_unix_address(uint64_t name, struct sockaddr_un *address)
{
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    const int length = snprintf(address->sun_path + 1, sizeof address->sun_path - 1,
                                "warpbell-%016llx", (unsigned long long)name);
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
}

wb_status wb_socket_listen_unix(uint64_t name, int *listener)
{
    struct sockaddr_un address;
    const socklen_t bytes = wb_unix_address(name, &address);
    const int error = listen_at((struct sockaddr *)&address, bytes, false, listener);
    if (!error)
        return WB_OK;
    return wb_fail_errno(error, "cannot listen at the Unix socket @%s", address.sun_path + 1);
}

void wb_socket_stop_listening(int *listener)
{
    if (*listener < 0)
        return;
    shutdown(*listener, SHUT_RDWR); /* a child may not have closed its copy yet */
    wb_socket_close(*listener);
    *listener = -1;
}

uint64_t wb_machine_id(void)
{
    struct stat network;
    const ino_t namespace = stat("/proc/self/ns/net", &network) ? 0 : network.st_ino;
    const uid_t user = geteuid();
    return wb_hash(wb_hash(wb_kernel_id(), &namespace, sizeof namespace), &user, sizeof user);
}

wb_status wb_rendezvous_resolve(wb_rendezvous *rendezvous)
{
    const char *text = rendezvous->name;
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
    rendezvous->is_literal =
        *text == '[' || !host[strspn(host, "0123456789.")] || strcasecmp(host, "localhost") == 0;
    rendezvous->unresolved =
        !rendezvous->is_literal &&
        (error == EAI_NONAME || error == EAI_NODATA || error == EAI_AGAIN || error == EAI_FAIL);
    if (error)
        return wb_fail(WB_ERR_ARG, "cannot resolve the address %s: %s", text, gai_strerror(error));
    wb_addresses *list = &rendezvous->addresses;
    *list = (wb_addresses){0};
    for (const struct addrinfo *each = found; each && list->count < WB_MAX_ADDRESSES;
         each = each->ai_next)
        memcpy(&list->each[list->count++], each->ai_addr, each->ai_addrlen);
    freeaddrinfo(found);
    return WB_OK;
}

wb_status wb_rendezvous_from_address(const char *text, wb_rendezvous *rendezvous)
{
    *rendezvous = (wb_rendezvous){0};
    snprintf(rendezvous->name, sizeof rendezvous->name, "%s", text);
    return wb_rendezvous_resolve(rendezvous);
}

bool wb_rendezvous_candidate(const wb_rendezvous *rendezvous, int index, wb_address *address)
{
    const int count = rendezvous->addresses.count;
    if (index >= count * (1 + rendezvous->spare_count))
        return false;
    *address = rendezvous->addresses.each[index % count];
    if (index >= count)
        *wb_address_port(address) = htons(rendezvous->spare_ports[index / count - 1]);
    return true;
}
