/* Slurm's host lists, such as "gpu[01-03,07],rack[1-2]n[1-4]-ib,login". */
#ifndef WB_HOST_CONFIG_HOST_LIST_H
#define WB_HOST_CONFIG_HOST_LIST_H

#include <stdbool.h>

#define WB_HOST_NAME_BYTES 248 /* leaves room for brackets and a port in a setting's text */

typedef struct wb_host_list {
    char first[WB_HOST_NAME_BYTES];
    bool has_several;
} wb_host_list;

/* False if any part of `text` is malformed, or the first name is too long. */
bool wb_host_list_parse(const char *text, wb_host_list *list);

#endif
