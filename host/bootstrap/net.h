/* The rendezvous and listening sockets: what is needed before any rank has been reached. */
#ifndef WB_HOST_BOOTSTRAP_NET_H
#define WB_HOST_BOOTSTRAP_NET_H

#include <sys/un.h>

#include "bootstrap/address.h"
#include "bootstrap/secret.h"
#include "config/settings.h"

/* Where rank 0 waits for the others, and the secret that both ends must know. */
typedef struct wb_rendezvous {
    wb_addresses addresses;   /* a host, or its name, may have several */
    in_port_t spare_ports[3]; /* for when a port that we chose ourselves is taken */
    int spare_count;
    uint64_t unix_name; /* unless 0, ranks meet at this Unix socket, then listen on loopback */
    wb_secret secret;
    uint64_t job; /* not secret; tells apart jobs that chose the same port by chance */
    bool from_id, is_invitation;
    /* Ranks on rank 0's host listen on all its addresses, since other hosts may know it by any. */
    bool on_all_addresses;
    bool is_literal;    /* an IP address, or localhost: it means the same on every host */
    bool unresolved;    /* the name may yet come to resolve */
    const char *source; /* the variable that names the host, or NULL */
    int owner_pid;      /* of the process that made the id */
    char name[WB_SETTING_TEXT_BYTES];
} wb_rendezvous;

/* Port 0 in `address` becomes the port that the kernel chose. A failure leaves errno set. */
wb_status wb_socket_listen(wb_address *address, int *listener);
wb_status wb_socket_listen_everywhere(in_port_t port, wb_address *address, int *listener);
socklen_t wb_unix_address(uint64_t name, struct sockaddr_un *address); /* an abstract one */
wb_status wb_socket_listen_unix(uint64_t name, int *listener);
void wb_socket_stop_listening(int *listener);

wb_status wb_rendezvous_from_address(const char *text, wb_rendezvous *rendezvous);
bool wb_rendezvous_names_this_host(const wb_rendezvous *rendezvous);
/* Looks the name up again. A failure leaves the addresses as they were. */
wb_status wb_rendezvous_resolve(wb_rendezvous *rendezvous);

/* Lists the places to try: every address at the first port, then at each spare port. False once
 * `index` is past the last. */
bool wb_rendezvous_candidate(const wb_rendezvous *rendezvous, int index, wb_address *address);

wb_status wb_rendezvous_from_launch(const wb_launch *launch, const char *token,
                                    wb_rendezvous *rendezvous);
wb_status wb_secret_at_address(const wb_settings *settings, wb_secret *secret);
/* Waits, until `deadline_ms`, for a name that does not resolve yet. */
wb_status wb_rendezvous_find(const wb_options *options, const wb_settings *settings,
                             int64_t deadline_ms, wb_rendezvous *rendezvous);

/* An id that is an invitation. It offers `address`, or with NULL all that the settings allow. */
wb_status wb_rendezvous_invite(const wb_settings *settings, const wb_address *address, wb_id *id);
wb_status wb_rendezvous_from_id(const wb_id *id, wb_rendezvous *rendezvous);
bool wb_allows_only_loopback(const wb_settings *settings);

/* For rank 0: takes over the id's listener, or binds the address. */
wb_status wb_rendezvous_open(const wb_rendezvous *rendezvous, int *listener);

#endif
