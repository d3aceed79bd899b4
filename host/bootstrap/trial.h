/* Finds out which of several addresses can be reached, by dialling them side by side. */
#ifndef WB_HOST_BOOTSTRAP_TRIAL_H
#define WB_HOST_BOOTSTRAP_TRIAL_H

#include "bootstrap/address.h"

typedef struct wb_trial {
    wb_address target;
    int error;         /* 0 if it was reached; ETIMEDOUT if nothing came back */
    wb_address source; /* this host's address on the way there, if it was reached */
} wb_trial;

#define WB_MAX_TRIALS (4 * WB_MAX_ADDRESSES)

/* Returns when all have ended, after `patience_ms`, or soon after the first has been reached. It
 * sends nothing, and leaves no connection open. */
void wb_trials_run(wb_trial *trials, int count, int patience_ms);

#endif
