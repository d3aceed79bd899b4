/* What two proxies send each other. An eager message carries requests, as records, together with a
 * copy of their data. Each queue is a numbered stream of such messages. The target runs them in
 * order however they arrive, and replies to each. Both hosts are little-endian. */
#ifndef WB_HOST_ENGINE_FABRIC_WIRE_H
#define WB_HOST_ENGINE_FABRIC_WIRE_H

#include "base/os.h"
#include "bootstrap/secret.h"
#include "engine/proxy/request.h"

enum {
    WB_EAGER_MSG_BYTES = 64 << 10, /* of an eager message and its reply together */
    WB_EAGER_MSG_WINDOW = 16       /* unanswered eager messages of one queue */
};

typedef enum wb_message_kind {
    WB_MESSAGE_EAGER = 1, /* records follow */
    WB_MESSAGE_REPLY,     /* the eager message has landed; what it fetches follows */
    WB_MESSAGE_NUDGE      /* stay awake: RMA is coming, which needs the target's progress */
} wb_message_kind;

typedef struct wb_message_header {
    wb_secret secret; /* the receiver's, which only the job's ranks have been told */
    uint32_t sender, sequence;
    uint32_t channel;
    uint16_t kind, syndrome;
} wb_message_header;

/* A WRITE's data follows its record, and so does a wb_fetch_operands. Here and in replies, data is
 * padded to 8 bytes. */
typedef struct wb_record {
    uint32_t kind, bytes; /* as in wb_request */
    uint32_t key;
    uint32_t local_key; /* a READ's or a result's destination, for the sender's own use */
    uint64_t offset;
    uint64_t value; /* a word's; a READ's offset in its destination */
} wb_record;

typedef struct wb_fetch_operands {
    uint64_t expected, result_offset;
} wb_fetch_operands;

static inline bool wb_record_fetches(const wb_record *record)
{
    return wb_request_kind_fetches((wb_request_kind)record->kind);
}

static inline uint32_t wb_padded(uint32_t bytes)
{
    return (uint32_t)wb_round_up(bytes, 8);
}

/* The bytes that a record takes in its eager message, and in the reply. */
static inline uint32_t wb_record_span(const wb_record *record)
{
    return (uint32_t)sizeof *record + (record->kind == WB_REQUEST_WRITE ? wb_padded(record->bytes)
                                       : wb_record_fetches(record)
                                           ? (uint32_t)sizeof(wb_fetch_operands)
                                           : 0);
}

static inline uint32_t wb_record_reply_span(const wb_record *record)
{
    return record->kind == WB_REQUEST_READ || wb_record_fetches(record) ? wb_padded(record->bytes)
                                                                        : 0;
}

#endif
