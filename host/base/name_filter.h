/* NCCL's syntax for choosing interfaces and adapters: comma-separated prefixes, each with an
 * optional ":port" and further fields that are ignored. A leading '^' excludes, '=' demands whole
 * names, and "^=" does both. */
#ifndef WB_HOST_BASE_NAME_FILTER_H
#define WB_HOST_BASE_NAME_FILTER_H

#include <stdbool.h>

/* An empty filter accepts all. `port` is 0 for things that have none. */
bool wb_name_filter_accepts(const char *filter, const char *name, int port);

/* Narrows "=a:1:2,b:1:2" in place to one entry. The third number says how many in a row get that
 * entry, and `nth` wraps round. */
void wb_name_filter_keep_nth(char *filter, int nth);

#endif
