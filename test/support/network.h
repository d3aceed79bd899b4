/* Hosts made of network namespaces, joined by a bridge in one more, which the calling process moves
 * into for good. None has a name: they go with the last process in them, however a test ends. */
#ifndef WB_TEST_NETWORK_H
#define WB_TEST_NETWORK_H

#include "support/command.h"

#define NETWORK_HOSTS 3

/* Host n is 10.0.0.(n + 1), on its eth0. */
#define NETWORK_FIRST_HOST "10.0.0.1"

/* Makes a fresh network, in place of any earlier one. Skips the test where that is not allowed. */
void network_create(void);

/* command_start on that host. */
void network_start(int host, command *c, const char *const *argv, const char *const *env);

/* Runs a shell script on that host. In it, $HOST0 to $HOST2 name the hosts for `ip ... netns`. */
void network_configure(int host, const char *script);

/* Takes the host's port of the bridge down. Nobody is told. */
void network_cut(int host);

#endif
