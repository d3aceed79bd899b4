/* The work that a copy stream takes: lists of copies, and stores of words. */
#ifndef WB_HOST_PLATFORM_COPY_LIST_H
#define WB_HOST_PLATFORM_COPY_LIST_H

#include <warpbell.h>

#define WB_COPY_LIST_LENGTH 64

/* Copies that may run in any order among themselves. */
typedef struct wb_copy_list {
    size_t count;
    char *to[WB_COPY_LIST_LENGTH];
    const char *from[WB_COPY_LIST_LENGTH];
    size_t bytes[WB_COPY_LIST_LENGTH];
} wb_copy_list;

typedef struct wb_store {
    void *word; /* aligned */
    uint64_t value;
    uint32_t bytes; /* 4 or 8 */
} wb_store;

static inline void wb_copy_list_add(wb_copy_list *list, void *to, const void *from, size_t bytes)
{
    list->to[list->count] = to;
    list->from[list->count] = from;
    list->bytes[list->count++] = bytes;
}

/* These start the work on a CUDA stream of the current context, in builds with CUDA. There are at
 * most WB_COPY_LIST_LENGTH + 1 stores, each with a fence for all that went before it. */
wb_status wb_gpu_copy(void *stream, wb_copy_list *list);
wb_status wb_gpu_store(void *stream, const wb_store *stores, size_t count);

#endif
