/* An ordered stream of copies and word stores on a rank's memory: a CUDA stream, or on a CPU rank
 * the calling thread. A failure is logged once, and the stream does nothing from then on. */
#ifndef WB_HOST_PLATFORM_COPY_STREAM_H
#define WB_HOST_PLATFORM_COPY_STREAM_H

#include "platform/platform.h"

#define WB_COPY_LIST_LENGTH 64

typedef struct wb_copy_stream {
    void *handle; /* the CUstream; NULL on a CPU rank */
    uint32_t polls;
    bool failed;
} wb_copy_stream;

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

wb_status wb_copy_stream_open(wb_copy_stream *stream, const wb_platform *platform);
void wb_copy_stream_close(wb_copy_stream *stream); /* waits for it; safe on a zeroed one */

/* Starts the copies after all that the stream was given before, and empties the list. Give it only
 * copies to or from the host or another GPU: within one GPU the driver copies with a kernel, which
 * may never get an SM. */
void wb_copy_stream_copy(wb_copy_stream *stream, wb_copy_list *list);

/* Stores the words in order, after all earlier work. At most WB_COPY_LIST_LENGTH + 1. */
void wb_copy_stream_store(wb_copy_stream *stream, const wb_store *stores, size_t count);

/* Looks now and then for an asynchronous CUDA error. Call it while waiting for a store, which a
 * failed stream would never make. */
void wb_copy_stream_watch(wb_copy_stream *stream);

/* Fails the stream unless `status` is WB_OK. */
void wb_copy_stream_check(wb_copy_stream *stream, wb_status status);

#endif
