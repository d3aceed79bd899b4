/* The routing context: the tables that kernels read, as warpbell/impl/layout.h lays them out. */
#ifndef WB_HOST_COMM_CONTEXT_H
#define WB_HOST_COMM_CONTEXT_H

#include <pthread.h>

#include "engine/engine.h"

typedef struct wb_context {
    const wb_job *job;
    wb_memory *memory;
    wbi_control *control; /* pinned */
    uint8_t tag;
    size_t route_count, ready_bytes; /* routes, and the bytes of one's ready bits */
    wbi_route_entry *route_copies;   /* as first written; kernels change only `routes` */
    pthread_mutex_t routes_lock;     /* for host threads that write `routes` */

    /* In `memory`, so on the GPU for a GPU rank. */
    wbi_ctx_header *header;
    wbi_route_entry *routes;
    wbi_buffer_entry *buffers;
    char *ready_bits;
    bool left_unfinished; /* a drain has skipped requests of a failed link */
} wb_context;

/* Close it whatever the outcome. */
wb_status wb_context_open(wb_context *context, wb_job *job);
void wb_context_close(wb_context *context);

/* Writes the number of ranks and every route, as the table of links has them and with fresh queues.
 * `engine` is NULL if all peers are mapped. */
wb_status wb_context_set_routes(wb_context *context, const wb_engine *engine, char *scratch);

/* Writes one peer's routes, which were not connected. Kernels may be running. */
wb_status wb_context_connect(wb_context *context, const wb_engine *engine, int peer);

/* `keys` has an entry for each rank. */
wb_status wb_context_add_buffer(wb_context *context, int buffer_index, wb_buffer handle,
                                const wb_symmetric *memory, const wb_keys *keys);
wb_status wb_context_remove_buffer(wb_context *context, int slot);
wb_buffer wb_context_buffer_handle(const wb_context *context, int slot, uint16_t generation);

void wb_context_set_timeouts(wb_context *context, int timeout_ms, int link_timeout_ms);

/* These fail the links to one peer, or to all. They work while kernels are running. */
void wb_context_lose_peer(const wb_context *context, int peer);
void wb_context_abort(wb_context *context);

typedef enum wb_queue_state {
    WB_QUEUE_BUSY,
    WB_QUEUE_FAILED, /* with requests that have not completed */
    WB_QUEUE_COMPLETE,
    WB_QUEUE_FLUSHED
} wb_queue_state;

/* `index` comes from wb_context_route, and must be that of a queued route. */
wb_status wb_context_read_queue(const wb_context *context, size_t index, wb_queue_state *state);

/* Gives what has been posted so far up to `timeout_ms` to complete. Skips failed links. */
wb_status wb_context_drain(wb_context *context, int timeout_ms);

static inline size_t wb_context_route(const wb_context *context, int peer, int channel)
{
    return WBI_ROUTE_FIRST_PEER + (size_t)peer * (size_t)context->job->settings.channels +
           (size_t)channel;
}

#endif
