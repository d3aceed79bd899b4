/* Shared libraries that are opened at run time, so that one binary serves with or without them. */
#ifndef WB_HOST_BASE_LIBRARY_H
#define WB_HOST_BASE_LIBRARY_H

#include <warpbell.h>

typedef struct wb_symbol {
    const char *name;
    size_t offset; /* of its pointer in the table */
    bool optional; /* stays NULL when absent */
} wb_symbol;

/* For lists of functions. Names pass through the vendor's macros, which pick symbol versions. */
#define WB_QUOTE(name) #name
#define WB_FUNCTION_POINTER(name) __typeof__(name) *(name);
#define WB_SYMBOL(table, name, optional) {WB_QUOTE(name), offsetof(table, name), optional},

/* Opens `file` for good and fills `table`. WB_ERR_UNSUPPORTED says what is missing. */
wb_status wb_library_load(const char *file, const wb_symbol *symbols, size_t count, void *table);

#endif
