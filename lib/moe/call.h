/* What kernels are given, and what they report. */
#ifndef WB_MOE_CALL_H
#define WB_MOE_CALL_H

#include "handle.h"

typedef enum moe_error {
    MOE_NO_ERROR,
    MOE_BAD_EXPERT,
    MOE_NOT_DISPATCHED,
    MOE_OVERFLOW,
    MOE_PEER_OVERFLOW,
    MOE_OTHER_TERM,
    MOE_OTHER_DISPATCH,
    MOE_OTHER_SUM,
    MOE_OTHER_BUFFER,
    MOE_BAD_HANDLE,
    MOE_WEIGHTS_CHANGED,
    MOE_NO_SPARE_ROW,
    MOE_RELAY_LOST,
    MOE_RANK_MISSING
} moe_error;

typedef struct moe_failure {
    uint64_t error, where, value;
    moe_outline shape; /* of the call that met it */
} moe_failure;

/* What kernels tell the host. It lies in host memory, so that reading it takes no CUDA call, and
 * exchanges write to it only when they fail. A uint32_t for each rank follows: 1 once a result has
 * lacked that rank, though the caller did not choose to go on without it. Then comes one for each
 * local expert, for wb_moe_count. */
typedef struct moe_report {
    moe_failure failure;             /* the first; its `error` is written last */
    uint64_t flushed, next_exchange; /* for a reset: a wb_status, and the first unused number */
    uint32_t rows, most_tokens;      /* for wb_moe_count */
} moe_report;

/* Division is slow on a GPU, so each divisor comes with its reciprocal. */
typedef struct moe_divisor {
    uint64_t reciprocal; /* 2^63 / value + 1 */
    uint32_t value;
} moe_divisor;

/* The kernels. */
typedef enum moe_step {
    /* inbox/. A send goes on to its receive, if the call has both phases. */
    MOE_DISPATCH_SEND,
    MOE_DISPATCH_RECEIVE,
    MOE_COMBINE_SEND,
    MOE_COMBINE_RECEIVE,
    /* rings/ */
    MOE_ANNOUNCE,
    MOE_STAGE_TOKENS,
    MOE_MOVE_TOKENS,
    MOE_SUM_ROWS,
    /* in_place.h */
    MOE_COMBINE_IN_PLACE,
    /* common/conclude.h */
    MOE_CONCLUDE_DISPATCH,
    MOE_CONCLUDE_COMBINE,
    /* common/upkeep.h */
    MOE_FIND_PEERS,
    MOE_MASK_RANK,
    MOE_TAKE_LEAVE,
    MOE_END_EPOCH,
    MOE_BEGIN_EPOCH,
    MOE_STEPS
} moe_step;

/* The most choices in a chunk of a dispatch through the rings. */
#define MOE_CHUNK_CHOICES 256u

/* A kernel's one argument. */
typedef struct moe_call {
    wb_ctx ctx;
    wb_buffer buffer;
    char *base;
    uint32_t rank;
    bool shrinks, traps;
    bool has_queues;                  /* its kernels are those that can reach queued ranks */
    bool relays, has_boxes, one_node; /* the same on every rank, and in every call */
    uint8_t phases;                   /* of wb_moe_phases */
    uint64_t owner;                   /* tells this wb_moe's handles from those of any other */
    moe_report *report;
    uint64_t timeout_ns;
    int64_t *wait_ns;
    moe_handle *handle;
    moe_outline shape;
    uint32_t local_experts;
    uint32_t row_bytes;           /* of a row's values */
    uint32_t sent_scales, scales; /* a row's words on the way, and in recv_scales */
    moe_divisor by_ranks, by_local_experts, by_top_k;
    moe_divisor by_padded_rows; /* of an expert */
    moe_plan plan;
    moe_handle_plan in_handle;
    moe_terms terms;
    union {
        wb_moe_dispatch_args dispatch;
        wb_moe_combine_args combine;
        uint32_t masked_rank; /* MOE_MASK_RANK */
        uint64_t new_epoch;   /* MOE_BEGIN_EPOCH */
    };

    /* For inbox/ and in_place.h. */
    uint32_t parts, part_tokens;     /* of a send; a combine may need fewer parts */
    uint32_t tokens_at_once;         /* of a part: as many as have MOE_PART_CHOICES */
    moe_divisor by_pieces;           /* of a token, with its label and opaque scales */
    moe_divisor by_slices, by_terms; /* of a combine's row, and of its sums: choices and biases */
    uint32_t slice_bytes;            /* see common/strips.h */

    /* For rings/ and in_place.h. */
    uint32_t bulk_bytes;  /* of each warp's buffer for bulk copies, or 0 for none */
    bool concludes_later; /* a receive will follow, with no rows left to move */
    wb_buffer x_buffer;   /* NULL unless x is read in place */
    uint32_t x_number;
    uint64_t x_at, x_buffer_bytes;
    moe_chunking chunking;
    moe_divisor by_segment_tokens; /* see rings/positions.h */
    uint32_t segments;
    uint32_t cell_bytes, depth; /* of a combine's rings */
    uint32_t tasks_per_draw;

    uint32_t sms; /* the most blocks of a kernel */
} moe_call;

WB_DEVICE_FN bool moe_is_small(const moe_call *call)
{
    return call->shape.max_tokens <= call->plan.small_tokens;
}

WB_DEVICE_FN bool moe_quantises(const moe_call *call)
{
    return call->dispatch.format != WB_MOE_BF16 && call->dispatch.format != WB_MOE_OPAQUE;
}

/* On the way, a token's scales follow its values here. */
WB_DEVICE_FN uint32_t moe_scales_at(uint32_t row_bytes)
{
    return (row_bytes + 15) / 16 * 16;
}

WB_DEVICE_FN uint32_t moe_sent_bytes(const moe_call *call)
{
    return moe_scales_at(call->row_bytes) + 4 * call->sent_scales;
}

WB_DEVICE_FN bool moe_is_by_rank(const moe_call *call)
{
    return call->shape.layout == WB_MOE_BY_RANK;
}

/* Whether each rank gives one row for a token in a combine, rather than one for each choice. */
WB_DEVICE_FN bool moe_gives_one_row(const moe_call *call)
{
    return call->combine.sum == WB_MOE_EARLY || moe_is_by_rank(call);
}

WB_DEVICE_FN bool moe_carries_weights(const moe_call *call)
{
    return call->combine.flags & WB_MOE_CARRY_WEIGHTS;
}

#endif
