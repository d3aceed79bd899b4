/* A private MPS daemon, which lets the kernels of several processes share a GPU at once. */
#ifndef WB_CLI_MPS_H
#define WB_CLI_MPS_H

#include <stdbool.h>

typedef struct mps_daemon {
    char folder[96]; /* empty until it is made */
    bool may_be_running;
} mps_daemon;

/* Makes our environment a client's, or says why it failed. Call mps_stop either way. */
bool mps_start(mps_daemon *mps);

/* Bounded. A daemon that doesn't quit is ended along with every other descendant. */
void mps_stop(mps_daemon *mps);

#endif
