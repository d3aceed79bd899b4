/* NCCL's configuration files, in which sites keep variables that are not in the environment. */
#ifndef WB_HOST_CONFIG_NCCL_CONF_H
#define WB_HOST_CONFIG_NCCL_CONF_H

#include <warpbell.h>

typedef struct wb_nccl_variable {
    struct wb_nccl_variable *next;
    const char *name, *value, *file;
    char text[]; /* holds those three */
} wb_nccl_variable;

extern const char *wb_nccl_system_conf; /* not const, so that tests can move it */

/* Reads NCCL_CONF_FILE or else ~/.nccl.conf, and then the system's file. A file that is there and
 * cannot be used gets a warning. Free the list whatever the outcome. */
wb_status wb_nccl_conf_read(wb_nccl_variable **list);
void wb_nccl_conf_free(wb_nccl_variable *list);

/* The first entry of that name, which is the one that NCCL takes; or NULL. */
const wb_nccl_variable *wb_nccl_conf_find(const wb_nccl_variable *list, const char *name);

#endif
