/* Addresses, listeners and ids: what is needed before any rank has been reached. */
#ifndef WB_HOST_BOOTSTRAP_NET_H
#define WB_HOST_BOOTSTRAP_NET_H

#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "bootstrap/secret.h"
#include "config/settings.h"

typedef union wb_address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
} wb_address;

/* Where rank 0 waits for the others, and the secret that both ends must know. */
typedef struct wb_rendezvous {
    wb_address addresses[4]; /* a host name may have several */
    int count;
    in_port_t spare_ports[3]; /* for when a port that we chose ourselves is taken */
    int spare_count;
    uint64_t unix_name; /* unless 0, ranks meet at this Unix socket, then listen on addresses[0] */
    wb_secret secret;
    uint64_t job; /* no secret: tells the jobs apart whose ports may be the same by chance */
    bool from_id;
    bool own_name; /* this host's name, which it resolves to loopback although others do not */
    int owner_pid; /* of the process that made the id */
    char name[WB_SETTING_TEXT_BYTES];
} wb_rendezvous;

socklen_t wb_address_bytes(const wb_address *address);
in_port_t *wb_address_port(wb_address *address);
void wb_address_format(const wb_address *address, char text[WB_SETTING_TEXT_BYTES]);
wb_status wb_address_of_interface(const char *filter, wb_address *address);

/* Port 0 in `address` becomes the port that the kernel chose. A failure leaves errno set. */
wb_status wb_listen(wb_address *address, int *listener);
socklen_t wb_unix_address(uint64_t name, struct sockaddr_un *address); /* an abstract one */
wb_status wb_listen_unix(uint64_t name, int *listener);
void wb_listener_close_socket(int *listener);

wb_status wb_random(void *data, size_t bytes);
uint64_t wb_hash(uint64_t seed, const void *data, size_t bytes);
uint64_t wb_kernel_id(void); /* equal for the processes of one running kernel */

wb_status wb_rendezvous_from_address(const char *text, wb_rendezvous *rendezvous);
bool wb_rendezvous_is_loopback(const wb_rendezvous *rendezvous);

/* The venue's addresses at the first port, then at each spare one. False after the last. */
bool wb_rendezvous_candidate(const wb_rendezvous *rendezvous, int index, wb_address *address);

wb_status wb_rendezvous_from_launch(const wb_launch *launch, const char *token,
                                    wb_rendezvous *rendezvous);
wb_status wb_secret_at_address(const wb_settings *settings, wb_secret *secret);
wb_status wb_rendezvous_find(const wb_options *options, const wb_settings *settings,
                             wb_rendezvous *rendezvous);

/* For rank 0: takes over the id's listener, or binds the address. */
wb_status wb_rendezvous_open(const wb_rendezvous *rendezvous, int *listener);

#endif
