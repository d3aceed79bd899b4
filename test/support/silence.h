/* A silent host on loopback: this rank's kernel drops what reaches its bootstrap over TCP, and
 * sends no probes. The process must then stop, or it would still speak. */
#ifndef WB_TEST_SILENCE_H
#define WB_TEST_SILENCE_H

#include <warpbell.h>

#ifdef __cplusplus
extern "C" {
#endif

struct wb_bootstrap;

void skip_unless_sockets_can_be_silenced(void);
bool silence_bootstrap(struct wb_bootstrap *bootstrap, bool silent);
bool silence_links_to(struct wb_bootstrap *bootstrap, int peer);
bool silence_comm(wb_comm *comm, bool silent);

#ifdef __cplusplus
}
#endif

#endif
