/* Mixture-of-experts dispatch and combine, for decode, prefill and training: link -lwarpbell_moe
 * -lwarpbell. docs/moe.md has the layouts and the rules.
 *
 * R is the communicator's max_ranks, L = experts / R, T = max_tokens, H = hidden, K = top_k, and M
 * the rows of recv_x. Expert e lives on rank e / L. Arrays are in the rank's own memory (the GPU's,
 * for a GPU rank) and need no registration. */
#ifndef WARPBELL_MOE_H
#define WARPBELL_MOE_H

#include <warpbell.h>

#ifdef __cplusplus
extern "C" {
#endif

#define WB_MOE_MAX_TOP_K 32
#define WB_MOE_MAX_EXPERTS 8192
#define WB_MOE_MAX_TOKENS 262144
#define WB_MOE_MAX_SMALL_TOKENS 1024

typedef struct wb_moe wb_moe;

/* Each struct starts with its own size, so that it can grow: begin with WB_MOE_INIT(type). Fields
 * beyond the caller's size count as 0. */
/* clang-format off */
#define WB_MOE_INIT(type) {sizeof(type)}
/* clang-format on */

typedef struct wb_moe_config {
    size_t size;
    int experts;    /* of all ranks; a multiple of R */
    int top_k;      /* the most that a call will use */
    int hidden;     /* the most that a call will use; a multiple of 8 */
    int max_tokens; /* of one rank in one call */

    /* These four may differ between ranks. */
    int max_sms;  /* 0: all of the GPU, or a share that lets its other ranks go on */
    int reserved; /* must be 0 */
    /* 1: sums leave out lost and late ranks. 0: a token that needs such a rank is NaN. */
    int shrink;
    /* 1: a captured call that meets an error prints it and traps, which ends the CUDA context. For
     * programs that check nothing after they replay a graph. */
    int trap_in_graphs;

    /* The largest bound of a small batch, which the memory holds whole. 0: max_tokens if that is at
     * most 256, and otherwise as many up to 256 as keep the memory within 256 MiB. */
    int64_t small_tokens;
    size_t ring_bytes; /* of the rings through which combines stream; 0: up to 96 MiB */
} wb_moe_config;

typedef enum wb_moe_format {
    WB_MOE_BF16 = 0,
    WB_MOE_FP8 = 1,       /* E4M3, with an FP32 scale for each 128 channels */
    WB_MOE_FP8_POW2 = 2,  /* the scales are rounded up to powers of two */
    WB_MOE_FP8_UE8M0 = 3, /* and given as exponent bytes, four to an int32 */
    WB_MOE_OPAQUE = 4     /* the caller's bytes and scales, unchanged */
} wb_moe_format;

/* In each, rows go by source rank and then by token. */
typedef enum wb_moe_layout {
    WB_MOE_PADDED = 0,    /* [L, R*T] rows: one for each choice, with room for any routing */
    WB_MOE_BY_EXPERT = 1, /* one for each choice, expert after expert */
    WB_MOE_BY_RANK = 2    /* one for each token that chose any expert here */
} wb_moe_layout;

/* A dispatch, its replays and its combines all name one shape, but for `hidden`. Zeros give the
 * config's, padded. */
typedef struct wb_moe_shape {
    /* The same on every rank. */
    int max_tokens; /* up to the config's */
    int hidden;     /* up to the config's */
    int experts;
    wb_moe_layout layout;

    /* Not for WB_MOE_PADDED. */
    int alignment; /* each expert's rows start at a multiple of it; 0: 1 */
    int capacity;  /* M, from wb_moe_most_rows, wb_moe_count or your own knowledge */
} wb_moe_shape;

typedef enum wb_moe_flag {
    /* On all ranks or none. A dispatch takes topk_weights to the experts, and a combine brings
     * row_weights home. */
    WB_MOE_CARRY_WEIGHTS = 1,
    /* On all ranks or none. A dispatch sends x by the routing in the handle, into the same rows. */
    WB_MOE_REPLAY = 2,
    /* A dispatch zeroes the rows that align each expert, or by rank sets unused rows' ids to -1. */
    WB_MOE_ZERO_PADDING = 4,
    /* By rank, a row's weights for other ranks' experts are not taken as 0. In a combine, on all
     * ranks or none. */
    WB_MOE_ALL_WEIGHTS = 8
} wb_moe_flag;

/* The same on every rank. Sums are in FP32, in a fixed order. */
typedef enum wb_moe_sum {
    WB_MOE_WEIGHTED = 0, /* by topk_weights, at the token's rank; not by rank */
    WB_MOE_PLAIN = 1,    /* at the token's rank, so rounded once */
    WB_MOE_EARLY = 2     /* plain, and parts may be summed and rounded on the way */
} wb_moe_sum;

/* The halves of a call may be launched apart, with the same arguments. Unless the batch is small
 * and copied, the send does all the work. */
typedef enum wb_moe_phases { WB_MOE_SEND = 1, WB_MOE_RECEIVE = 2, WB_MOE_BOTH = 3 } wb_moe_phases;

typedef struct wb_moe_dispatch_args {
    size_t size;
    int tokens;
    int top_k;               /* 0: the config's */
    const void *x;           /* BF16 [tokens, H], or opaque [tokens, row_bytes] */
    const int64_t *topk_idx; /* [tokens, K]; -1 sends nothing, and a repeat gets its own row */
    void *handle;            /* to be filled, for combines and replays */

    void *recv_x; /* M rows */
    /* S words a row: FP32 for FP8, with S = ceil(H/128); int32 for UE8M0, with S = ceil(H/512); or
     * scale_words. Padded: [L, S, R*T]. Otherwise [M, S], or [S, recv_scales_stride]. */
    void *recv_scales;
    int32_t *recv_count;       /* [L], the choices of each expert; NULL will do in a replay */
    int32_t *src_info;         /* [M], each row's source token, or -1 if unused; or NULL */
    int64_t *layout_range;     /* [L, R], first row << 32 | rows; or NULL. Not by rank */
    int32_t *cumulative_count; /* [L], to which recv_count is added; or NULL */

    uint64_t timeout_us;  /* after which a silent rank is masked; 0: 100 s */
    wb_moe_format format; /* the same on every rank */
    int reserved;         /* must be 0 */
    int64_t *wait_ns;     /* [R], to which the time spent waiting for each rank is added; or NULL */

    wb_moe_shape shape;
    size_t handle_bytes;    /* of `handle`; 0: wb_moe_handle_bytes() */
    wb_buffer x_buffer;     /* that holds x on every rank, to be read in place; or NULL */
    unsigned flags;         /* of wb_moe_flag */
    int recv_scales_stride; /* 0: a row's scales are adjacent */

    /* For WB_MOE_OPAQUE. The first two are the same on every rank. */
    int row_bytes;            /* a multiple of 16 */
    int scale_words;          /* of 4 bytes, for each token; may be 0 */
    const void *scales;       /* [tokens, scale_words] */
    int64_t scale_strides[2]; /* in words, between tokens and within one; both 0: contiguous */

    /* For WB_MOE_CARRY_WEIGHTS. */
    const float *topk_weights; /* [tokens, K] */
    float *recv_weights;       /* [M], or by rank [M, K] */

    /* Each may be NULL. Not for WB_MOE_PADDED. */
    int64_t *recv_topk_idx; /* by rank [M, K]: the local expert, or -1 */
    int32_t *src_choice;    /* by expert [M]: each row's k */
    int32_t *expert_end;    /* [L]: each expert's aligned start plus its count */
    int32_t *rank_end;      /* [R]: the tokens that came from the ranks up to each */

    int64_t max_sms; /* fewer than the config's for this call, or 0 */
} wb_moe_dispatch_args;

typedef struct wb_moe_combine_args {
    size_t size;
    int tokens, top_k;         /* as in the dispatch */
    const void *x;             /* BF16 [M, H], in the dispatch's row order */
    const float *topk_weights; /* [tokens, K], for WB_MOE_WEIGHTED */
    void *handle;              /* the dispatch's */
    void *out;                 /* BF16 [tokens, H] */
    uint64_t timeout_us;
    int64_t *wait_ns;
    /* [tokens, K]: the expert that each weight is for. Any of the token's dispatched choices, or -1
     * for none. NULL: the dispatch's. */
    const int64_t *topk_idx;

    wb_moe_shape shape; /* as in the dispatch */
    wb_buffer x_buffer; /* that holds x on every rank, to be read in place; or NULL */
    unsigned flags;     /* of wb_moe_flag */
    wb_moe_sum sum;
    const void *bias[2]; /* BF16 [tokens, H], added to the sums; each may be NULL */

    /* For WB_MOE_CARRY_WEIGHTS. */
    const float *row_weights; /* [M], or by rank [M, K] */
    float *out_weights;       /* [tokens, K] */

    int64_t max_sms; /* fewer than the config's for this call, or 0 */
} wb_moe_combine_args;

/* What wb_moe_create will allocate on each rank; 0 for a bad config. */
WB_EXPORT size_t wb_moe_registered_bytes(const wb_moe_config *config, int nranks);

/* Both are collective. Destroy it before its communicator, once its kernels have ended. In a forked
 * child, destroying does nothing and the other calls fail. */
WB_EXPORT wb_status wb_moe_create(wb_comm *comm, const wb_moe_config *config, wb_moe **moe);
WB_EXPORT wb_status wb_moe_destroy(wb_moe *moe);

/* wb_moe_destroy for a rank that cannot wait for the others: local, before or after
 * wb_comm_destroy, which frees the registered memory. */
WB_EXPORT void wb_moe_abandon(wb_moe *moe);

/* A batch is small if its shape's max_tokens is at most this. */
WB_EXPORT int wb_moe_small_tokens(const wb_moe *moe);

/* A handle's size: for the config's shape, and for the shape and top_k in `args`. 0 if they are
 * bad. */
WB_EXPORT size_t wb_moe_handle_bytes(const wb_moe *moe);
WB_EXPORT size_t wb_moe_handle_bytes_for(const wb_moe *moe, const wb_moe_dispatch_args *args);

/* A capacity for the shape and top_k in `args` that is enough if no token names an expert twice.
 * 0 if they are bad. */
WB_EXPORT size_t wb_moe_most_rows(const wb_moe *moe, const wb_moe_dispatch_args *args);

/* For outputs of exact size. All ranks call it, in order with their dispatches, and it waits for
 * `stream`. Of `args` it reads the shape, tokens, top_k, topk_idx and timeout_us. `exact` gets that
 * shape with the capacity that a dispatch needs, and in place of a max_tokens of 0, a bound
 * that every rank's batch fits. `expert_counts`, on the host, gets what recv_count will be, or is
 * NULL. */
WB_EXPORT wb_status wb_moe_count(wb_moe *moe, const wb_moe_dispatch_args *args, wb_moe_shape *exact,
                                 int32_t *expert_counts, void *stream);

/* Every rank sends in the same order, and may have its last two dispatches and last two combines
 * sent but not yet received. Calls on one wb_moe must not run at once. CUDA graphs may capture
 * them. `stream` is a cudaStream_t; a CPU rank runs them at once. */
WB_EXPORT wb_status wb_moe_dispatch(wb_moe *moe, const wb_moe_dispatch_args *args,
                                    wb_moe_phases phases, void *stream);
WB_EXPORT wb_status wb_moe_combine(wb_moe *moe, const wb_moe_combine_args *args,
                                   wb_moe_phases phases, void *stream);

/* Waits for `stream`. WB_ERR_ARG or WB_ERR_MISMATCH tells, once, of bad input that a kernel met,
 * and so does WB_ERR_PEER of a lost relay. Otherwise WB_ERR_PEER names the masked ranks, for as
 * long as there are any. */
WB_EXPORT wb_status wb_moe_status(wb_moe *moe, void *stream);

/* The errors behind incomplete results, as far as kernels have run: bad input that wb_moe_status
 * has not told of yet, or a rank that is missing though the caller did not choose to go on without
 * it. Makes no CUDA call, never blocks, and clears nothing. */
WB_EXPORT wb_status wb_moe_poll(const wb_moe *moe);

/* Masks a rank in stream order. That is the choice to go on without it, also if it has been found
 * lost or late before. */
WB_EXPORT wb_status wb_moe_mask_rank(wb_moe *moe, int rank, void *stream);

/* int32 [R] in the rank's memory; 1 for a masked rank. A 1 written over a 0 between calls does what
 * wb_moe_mask_rank does. Never write a 0: use wb_moe_reset. */
WB_EXPORT int32_t *wb_moe_mask(const wb_moe *moe);

/* Collective, so every rank must live: waits for `stream` and for this rank's puts, drops the
 * exchanges in flight, forgets errors and unmasks all ranks. Captured graphs stay valid. Handles
 * from before it are refused until a new dispatch has filled them. */
WB_EXPORT wb_status wb_moe_reset(wb_moe *moe, void *stream);

#ifdef __cplusplus
}
#endif

#endif
