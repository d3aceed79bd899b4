/* Where everything lies in the registered buffer and in a handle, and what kernels are given. */
#ifndef WB_MOE_PLAN_H
#define WB_MOE_PLAN_H

#include <warpbell/device.h>
#include <warpbell/moe.h>

#define MOE_SCALE_GROUP 128
#define MOE_NO_EXPERT 0xffffu
#define MOE_PART_BYTES 4096u /* the most that a warp copies at once */
#define MOE_SLICE_BYTES 512u /* of a row, that a warp sums at once */

/* A send's blocks add up to this, in tickets and in each peer's signal, however many they are. */
#define MOE_WHOLE ((uint64_t)1 << 16)

/* Each kind of exchange alternates between two slots of memory. */
enum { MOE_DISPATCH, MOE_COMBINE };
#define MOE_SLOTS 4

typedef enum moe_error {
    MOE_NO_ERROR,
    MOE_BAD_EXPERT,
    MOE_REPEATED_EXPERT,
    MOE_OTHER_FORMAT,
    MOE_BAD_HANDLE
} moe_error;

typedef struct moe_failure {
    uint64_t count; /* the first one's details are kept */
    uint64_t error, where, value;
} moe_failure;

/* At the start of the buffer; only this rank touches it. */
typedef struct moe_state {
    uint64_t tickets[2];          /* MOE_WHOLE for each send of a kind */
    uint64_t finished_blocks;     /* MOE_WHOLE for each send that has queued peers */
    uint64_t received[MOE_SLOTS]; /* rounds taken out of a slot */
    uint64_t credited[MOE_SLOTS]; /* ... of which the peers have been told */
    moe_failure failure;
} moe_state;

/* One for each rank. */
typedef struct moe_peer {
    char *mapped; /* its buffer, or NULL if it is queued */
    uint64_t has_masked_us;
    uint64_t told;      /* that we have masked it */
    uint64_t heartbeat; /* its clock, when it last said that it is held up by another rank */
    uint64_t credit[MOE_SLOTS]; /* the peer's `received` */
    /* MOE_WHOLE for each round that is all here. A mapped rank adds to it, and for a queued one we
     * copy its signal. Giving up sets MOE_GIVEN_UP in the same word, so all blocks agree. */
    uint64_t arrivals[MOE_SLOTS];
    uint64_t unused_too[4];
    char signals[MOE_SLOTS][WB_SIGNAL_BYTES];
} moe_peer;

#define MOE_GIVEN_UP ((uint64_t)1 << 63)

/* Division is slow on a GPU, so each divisor comes with its reciprocal. */
typedef struct moe_divisor {
    uint64_t reciprocal; /* 2^63 / value + 1 */
    uint32_t value;
} moe_divisor;

/* A dispatch begins with this, and a moe_choice for each token and k. */
typedef struct moe_header {
    uint32_t tokens, format;
    uint32_t unused[2];
} moe_header;

typedef struct __attribute__((aligned(4))) moe_choice {
    uint16_t expert;
    uint16_t position; /* among the sender's tokens for that expert */
} moe_choice;

/* A handle is this, then a uint16_t expert for each of our tokens and k, then the returns. */
typedef struct moe_handle {
    uint64_t owner;       /* the buffer's handle */
    uint64_t exchange[2]; /* its number among its kind + 1, or 0 until it is sent */
    uint64_t returns;
    uint32_t tokens, top_k;
    uint64_t received; /* 1 once the dispatch is */
    uint64_t unused[2];
} moe_handle;

/* A received row, and where the combine sends it. */
typedef struct __attribute__((aligned(16))) moe_return {
    uint32_t row, rank, place, unused;
} moe_return;

typedef struct moe_plan {
    uint32_t nranks, experts, local_experts, top_k, hidden, max_tokens;
    uint32_t groups;    /* of scales in a token */
    uint32_t pool_rows; /* in each of the combine's two outboxes */
    uint32_t most_returns;

    /* One sender's dispatch: header and choices, a uint16_t count for each expert, the tokens. */
    uint64_t counts_at, tokens_at, token_bytes, message_bytes;

    /* In the buffer. */
    uint64_t mask_at, peers_at, control_bytes;
    uint64_t dispatch_inbox_at, dispatch_outbox_at, combine_inbox_at, combine_outbox_at, bytes;

    uint64_t returns_at, handle_bytes;
} moe_plan;

typedef enum moe_step {
    MOE_DISPATCH_SEND,
    MOE_DISPATCH_RECEIVE,
    MOE_COMBINE_SEND,
    MOE_COMBINE_RECEIVE,
    MOE_FLUSH,
    MOE_FIND_PEERS,
    MOE_STEPS
} moe_step;

typedef struct moe_call {
    wb_ctx ctx;
    wb_buffer buffer;
    char *base;
    uint32_t rank;
    uint64_t timeout_ns;
    int64_t *wait_ns;
    moe_handle *handle;
    moe_divisor by_ranks, by_local_experts;
    moe_divisor by_top_k, by_parts, by_slices; /* of this call */
    moe_plan plan;
    union {
        wb_moe_dispatch_args dispatch;
        wb_moe_combine_args combine;
    };
} moe_call;

/* Each block's scratch: this, then a word for each rank, then a counter for each expert. */
typedef struct moe_scratch {
    char *targets[WB_MOE_MAX_TOP_K + 1];
    uint32_t experts[WB_MOE_MAX_TOP_K], ranks[WB_MOE_MAX_TOP_K], positions[WB_MOE_MAX_TOP_K];
    uint64_t exchange, is_last_block;
} moe_scratch;

#endif
