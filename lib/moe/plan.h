/* Where everything lies in the registered buffer and in a handle, and what kernels are given.
 * exchange.h explains the terms. With R ranks, the buffer holds:
 *
 *     moe_state           this rank's counters
 *     mask                2 R words
 *     moe_peer            R of them: credits, arrivals and signals
 *     moves               R x 2 sides x a word for each place; see places.h
 *     dispatch inbox      2 sides x R senders x one message
 *     dispatch outbox     a message for each side, and one for cautious sends
 *     combine inbox       2 sides x a row for each place, and then the spare rows
 *     combine outbox      2 sides x a pool of rows
 *
 * A message is: moe_header | a choice for each token and k | a count for each expert | the tokens.
 */
#ifndef WB_MOE_PLAN_H
#define WB_MOE_PLAN_H

#include <warpbell/device.h>
#include <warpbell/moe.h>

#define MOE_THREADS 512
#define MOE_SCALE_GROUP 128
#define MOE_PART_BYTES 4096u /* the most that a warp copies at once */
#define MOE_SLICE_BYTES 512u /* of a row, that a warp sums at once */

/* What one kernel adds to a counter, however many blocks it has. */
#define MOE_WHOLE ((uint64_t)1 << 16)

/* The kinds of exchange. Each has two slots. */
enum { MOE_DISPATCH, MOE_COMBINE };
#define MOE_SLOTS 4

typedef enum moe_error {
    MOE_NO_ERROR,
    MOE_BAD_EXPERT,
    MOE_NOT_DISPATCHED,
    MOE_EXPERT_OVERFLOW,
    MOE_PEER_OVERFLOW,
    MOE_OTHER_FORMAT,
    MOE_OTHER_DISPATCH,
    MOE_BAD_HANDLE,
    MOE_NO_SPARE_ROW,
    MOE_RANK_MISSING
} moe_error;

/* What kernels tell the host. It lies in host memory, so that reading it takes no CUDA call, and
 * exchanges write to it only when they fail. A uint32_t for each rank follows: 1 once a result has
 * lacked that rank, though the caller did not choose to go on without it. */
typedef struct moe_report {
    uint64_t error, where, value;    /* of the first bad input; `error` is written last */
    uint64_t flushed, next_exchange; /* for a reset: a wb_status, and the first unused number */
} moe_report;

/* At the start of the buffer; only this rank touches it. */
typedef struct moe_state {
    uint64_t tickets[2];          /* MOE_WHOLE for each send of a kind */
    uint64_t epoch;               /* the number of the first exchange since the last reset */
    uint64_t spares_used;         /* see places.h */
    uint64_t received[MOE_SLOTS]; /* MOE_WHOLE for each round taken out of a slot */
    uint64_t credited[MOE_SLOTS]; /* the rounds for which we have sent credits */
    uint64_t finished_blocks; /* the running send's shares, and above bit 32 its cautious blocks */
    uint64_t failures, traps; /* counts, which pick the one thread that reports or traps */
} moe_state;

/* What we know of one rank. It writes masked_us, heartbeat and credit, and announces its rows. */
typedef struct moe_peer {
    char *mapped;       /* its buffer, or NULL if it is queued */
    uint64_t masked_us; /* its epoch + 1, once it has masked us */
    uint64_t told;      /* 1 once we have told it that we masked it */
    uint64_t heartbeat; /* its clock, when it last said that it is held up by another rank */
    /* Twice the rounds that it has received, plus MOE_HAS_MOVED_PLACES. */
    uint64_t credit[MOE_SLOTS];
    /* MOE_WHOLE for each round whose rows are all here. A mapped rank adds to it; for a queued rank
     * we do, when its signal shows. A block that gives up sets MOE_GIVEN_UP in this same word, so
     * all blocks agree on which came first. */
    uint64_t arrivals[MOE_SLOTS];
    uint64_t stamps[2];     /* of its last combine on each side */
    uint64_t fenced_off[2]; /* 1 once the places that it may write on that side are out of use */
    char signals[MOE_SLOTS][WB_SIGNAL_BYTES]; /* a queued rank sets them to its stamps */
} moe_peer;

#define MOE_HAS_MOVED_PLACES 1u
#define MOE_GIVEN_UP ((uint64_t)1 << 63)

/* A send's stamp is (round + 1) << MOE_STAMP_ROUND_SHIFT. A combine's also has the low bits of the
 * number of the dispatch that it answers, and says whether that dispatch had to drop rows. */
#define MOE_STAMP_ROUND_SHIFT 24
#define MOE_STAMP_OVERFLOWED ((uint64_t)1 << 23)

/* Division is slow on a GPU, so each divisor comes with its reciprocal. */
typedef struct moe_divisor {
    uint64_t reciprocal; /* 2^63 / value + 1 */
    uint32_t value;
} moe_divisor;

/* A dispatch begins with this, and a choice for each token and k. */
typedef struct moe_header {
    uint32_t tokens, format;
    uint32_t unused[2];
} moe_header;

/* A choice is expert << MOE_POSITION_BITS | position. The position is the row's number among those
 * that this sender has for that expert. */
#define MOE_POSITION_BITS 19
#define MOE_NO_CHOICE 0xffffffffu

/* A handle is this, then a uint16_t expert for each of our tokens and k, then a moe_return for each
 * row that we received. */
typedef struct moe_handle {
    uint64_t owner;       /* as in moe_call */
    uint64_t exchange[2]; /* the dispatch's and the combine's number + 1, or 0 until sent */
    uint64_t returns;     /* how many follow */
    uint32_t tokens, top_k;
    uint64_t received;   /* 1 once the dispatch has been received */
    uint64_t overflowed; /* 1 if it had more rows for an expert than recv_x has room for */
    uint64_t unused;
} moe_handle;

#define MOE_NO_EXPERT 0x7fffu      /* the id was -1 */
#define MOE_UNKNOWN_EXPERT 0x7ffeu /* the id was out of range */
#define MOE_UNSENT 0x8000u         /* beside an expert whose rank was masked at the time */

/* A received row, and where the combine sends it. */
typedef struct __attribute__((aligned(16))) moe_return {
    uint32_t row, rank, place, unused;
} moe_return;

typedef struct moe_plan {
    uint32_t nranks, experts, local_experts, top_k, hidden, max_tokens;
    uint32_t groups;    /* of scales in a token */
    uint32_t pool_rows; /* in each of the combine's two outboxes */
    uint32_t places;    /* in each of the combine's two inboxes: one for each token and k */
    uint32_t spare_rows, most_returns;

    /* Offsets in a message, and sizes. */
    uint64_t counts_at, tokens_at, token_bytes, message_bytes;

    /* Offsets in the buffer. After the mask's R words come R more: 1 if we gave up on that rank,
     * and 0 if the caller masked it. */
    uint64_t mask_at, peers_at, moves_at;
    uint64_t dispatch_inbox_at, dispatch_outbox_at, combine_inbox_at, combine_outbox_at, bytes;

    uint64_t returns_at, handle_bytes; /* in a handle */
} moe_plan;

typedef enum moe_step {
    MOE_DISPATCH_SEND,
    MOE_DISPATCH_RECEIVE,
    MOE_COMBINE_SEND,
    MOE_COMBINE_RECEIVE,
    MOE_FIND_PEERS,
    MOE_MASK_RANK,
    MOE_END_EPOCH,
    MOE_BEGIN_EPOCH,
    MOE_STEPS
} moe_step;

/* A kernel's one argument. */
typedef struct moe_call {
    wb_ctx ctx;
    wb_buffer buffer;
    char *base;
    uint32_t rank;
    bool shrinks, traps;
    uint64_t owner; /* tells this wb_moe's handles from those of any other */
    moe_report *report;
    uint64_t timeout_ns;
    int64_t *wait_ns;
    moe_handle *handle;
    moe_divisor by_ranks, by_local_experts;
    moe_divisor by_top_k, by_parts, by_slices; /* of this call */
    moe_plan plan;
    union {
        wb_moe_dispatch_args dispatch;
        wb_moe_combine_args combine;
        uint32_t masked_rank; /* MOE_MASK_RANK */
        uint64_t new_epoch;   /* MOE_BEGIN_EPOCH */
    };
} moe_call;

/* A block's shared memory: this, then moe_rank_words(), then moe_counters(). */
typedef struct moe_scratch {
    /* A dispatch's send, for each k of the token in hand. */
    char *targets[WB_MOE_MAX_TOP_K + 1];
    uint32_t experts[WB_MOE_MAX_TOP_K], ranks[WB_MOE_MAX_TOP_K], positions[WB_MOE_MAX_TOP_K];
    uint32_t rows[MOE_THREADS / 32]
                 [WB_MOE_MAX_TOP_K]; /* the inbox rows that each warp is summing */
    uint64_t exchange;
    uint32_t is_last_block;
    uint32_t cautious; /* whether this block is; after moe_end_block, how many blocks were */
} moe_scratch;

#endif
