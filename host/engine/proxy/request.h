/* A WQE, decoded and checked against the buffers that exist. */
#ifndef WB_HOST_ENGINE_PROXY_REQUEST_H
#define WB_HOST_ENGINE_PROXY_REQUEST_H

#include <endian.h>

#include "engine/engine.h"
#include "engine/syndrome.h"

typedef enum wb_request_kind {
    WB_REQUEST_WRITE,
    WB_REQUEST_READ,
    WB_REQUEST_SET, /* an aligned word of 4 or 8 bytes, stored whole */
    WB_REQUEST_ADD, /* likewise; the old value is not returned */
    /* These two put the old value at `local`, in the form that wb_result_form gives. */
    WB_REQUEST_FETCH_ADD,
    WB_REQUEST_COMPARE_SWAP
} wb_request_kind;

typedef struct wb_request {
    wb_request_kind kind;
    uint32_t bytes;
    int remote_buffer, local_buffer;
    uint64_t remote_offset;
    char *local;                    /* all but SET and ADD */
    uint64_t value, expected;       /* of a word; the second is COMPARE_SWAP's */
    uint32_t remote_key, local_key; /* the buffers' keys when it was decoded */
} wb_request;

/* A key's low bits are the buffer index. The rest count the index's uses, so that a freed buffer's
 * key does not match a later buffer. */
typedef struct wb_proxy_buffer {
    const wb_symmetric *memory; /* NULL when the index is free */
    uint32_t key;
} wb_proxy_buffer;

/* Decodes WQE number `index` of a queue to `peer`, or returns why it is invalid. `buffers` has
 * WBI_MAX_BUFFERS entries. A faulty kernel may be changing the WQE, so each byte is read once and
 * none is trusted. */
wb_syndrome wb_request_decode(const char *wqe, uint32_t index, const wb_proxy_buffer *buffers,
                              int peer, wb_request *request);

/* The buffer of that key, if the bytes lie inside it; else NULL. */
const wb_symmetric *wb_proxy_buffer_holding(const wb_proxy_buffer *buffers, uint32_t key,
                                            uint64_t offset, uint32_t bytes);

/* Lengthens a transfer by `next`, if that continues it at both ends. */
bool wb_request_merge(wb_request *request, const wb_request *next);

static inline bool wb_request_is_transfer(const wb_request *request)
{
    return request->kind == WB_REQUEST_WRITE || request->kind == WB_REQUEST_READ;
}

static inline bool wb_request_kind_fetches(wb_request_kind kind)
{
    return kind == WB_REQUEST_FETCH_ADD || kind == WB_REQUEST_COMPARE_SWAP;
}

/* What to store for an old value. Kernels expect a 32-bit one as an adapter writes it. */
static inline uint64_t wb_result_form(uint64_t old, uint32_t bytes)
{
    return bytes == 4 ? htobe32((uint32_t)old) : old;
}

static inline bool wb_request_is_flush(const wb_request *request)
{
    return request->kind == WB_REQUEST_READ && request->remote_buffer == WBI_SCRATCH_BUFFER;
}

/* Drops a transfer's first bytes. */
static inline void wb_request_skip(wb_request *request, uint32_t bytes)
{
    request->bytes -= bytes;
    request->local += bytes;
    request->remote_offset += bytes;
}

/* Whether the request's buffers still exist. One may have been freed while the request waited, and
 * its index may even belong to a new buffer. */
static inline bool wb_request_buffers_live(const wb_request *request,
                                           const wb_proxy_buffer *buffers)
{
    const wb_proxy_buffer *remote = &buffers[request->remote_buffer],
                          *local = &buffers[request->local_buffer];
    return remote->memory && remote->key == request->remote_key && local->memory &&
           local->key == request->local_key;
}

#endif
