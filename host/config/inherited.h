/* The variables of NCCL and NVSHMEM that stand in for settings of ours, so that a site that has set
 * up either needs nothing more. */
#ifndef WB_HOST_CONFIG_INHERITED_H
#define WB_HOST_CONFIG_INHERITED_H

#include "config/nccl_conf.h"

#define WB_INHERITED_TEXT_BYTES 320

typedef struct wb_inherited {
    char value[WB_INHERITED_TEXT_BYTES];  /* in our syntax; cut short only if no setting holds it */
    char source[WB_INHERITED_TEXT_BYTES]; /* "NCCL_IB_TC", or "NCCL_IB_TC in /etc/nccl.conf" */
    bool by_local_rank;                   /* a list of ports, which local ranks take in turn */
} wb_inherited;

/* Whether some variable stands in for `setting`, in the environment or in `conf`. */
bool wb_inherit(const char *setting, const wb_nccl_variable *conf, wb_inherited *found);

/* The variables that stand in for `setting`, strongest first; NULL past the last. */
const char *wb_inherited_name(const char *setting, int index);

/* Warns once of each variable that would choose something for NCCL or NVSHMEM, and not for us. */
void wb_warn_of_ignored_variables(const wb_nccl_variable *conf);

#endif
