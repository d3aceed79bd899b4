/* An ordered stream of copies and word stores on a rank's memory. A GPU rank's helper process runs
 * it, or without one the rank's own CUDA context. On a CPU rank the calling thread does. A failure
 * is logged once, and the stream does nothing from then on. */
#ifndef WB_HOST_PLATFORM_COPY_STREAM_H
#define WB_HOST_PLATFORM_COPY_STREAM_H

#include "platform/copy_list.h"
#include "platform/helper.h"

typedef struct wb_copy_stream {
    wb_helper *helper;
    int index; /* among the helper's streams */
    uint32_t polls;
    bool failed;
} wb_copy_stream;

/* Starts the copies after all that the stream was given before, and empties the list. They must lie
 * in memory that the helper has. Give it only copies to or from the host or another GPU: within one
 * GPU the driver copies with a kernel, which may never get an SM. */
void wb_copy_stream_copy(wb_copy_stream *stream, wb_copy_list *list);

/* Stores the words in order, after all earlier work. At most WB_COPY_LIST_LENGTH + 1. */
void wb_copy_stream_store(wb_copy_stream *stream, const wb_store *stores, size_t count);

/* Looks for a failure that came later than its call. Call it while waiting for a store, which a
 * failed stream would never make. */
void wb_copy_stream_watch(wb_copy_stream *stream);

#endif
