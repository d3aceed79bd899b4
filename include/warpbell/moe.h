/* Low-latency mixture-of-experts dispatch and combine: link -lwarpbell_moe -lwarpbell.
 * docs/moe.md has the layouts and the rules.
 *
 * R is the number of ranks, L = experts / R, T = max_tokens and H = hidden. Expert e lives on rank
 * e / L. Arrays are in the rank's own memory (the GPU's, for a GPU rank) and need no registration.
 */
#ifndef WARPBELL_MOE_H
#define WARPBELL_MOE_H

#include <warpbell.h>

#ifdef __cplusplus
extern "C" {
#endif

#define WB_MOE_MAX_TOP_K 16
#define WB_MOE_MAX_EXPERTS 8192
#define WB_MOE_MAX_TOKENS 32768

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
    int hidden;     /* a multiple of 8 */
    int max_tokens; /* of one rank in one call */

    /* These may differ between ranks. */
    int max_sms;  /* 0: an equal share of the GPU among the ranks that are on it */
    int reserved; /* must be 0 */
    /* 1: sums leave out lost and late ranks. 0: a token that needs such a rank is NaN. */
    int shrink;
    /* 1: a captured call that meets an error prints it and traps, which ends the CUDA context. For
     * programs that check nothing after they replay a graph. */
    int trap_in_graphs;
} wb_moe_config;

typedef enum wb_moe_format {
    WB_MOE_BF16 = 0,
    WB_MOE_FP8 = 1,      /* E4M3, with an FP32 scale for each 128 channels */
    WB_MOE_FP8_POW2 = 2, /* the scales are rounded up to powers of two */
    WB_MOE_FP8_UE8M0 = 3 /* and given as exponent bytes, four to an int32 */
} wb_moe_format;

/* The halves of a call may be launched apart, with the same arguments. */
typedef enum wb_moe_phases { WB_MOE_SEND = 1, WB_MOE_RECEIVE = 2, WB_MOE_BOTH = 3 } wb_moe_phases;

typedef struct wb_moe_dispatch_args {
    size_t size;
    int tokens;
    int top_k;               /* 0: the config's */
    const void *x;           /* BF16 [tokens, H] */
    const int64_t *topk_idx; /* [tokens, top_k]; -1 sends nothing, and a repeat gets its own row */
    void *handle;            /* wb_moe_handle_bytes(), to be filled for the combine */

    void *recv_x;          /* [L, R*T, H]; an expert's rows go by source rank, then by token */
    void *recv_scales;     /* FP8: FP32 [L, ceil(H/128), R*T]. UE8M0: int32 [L, ceil(H/512), R*T] */
    int32_t *recv_count;   /* [L] */
    int32_t *src_info;     /* [L, R*T], each row's source token and then -1; or NULL */
    int64_t *layout_range; /* [L, R], first row << 32 | rows; or NULL */
    int32_t *cumulative_count; /* [L], to which recv_count is added; or NULL */

    uint64_t timeout_us;  /* after which a silent rank is masked; 0: 100 s */
    wb_moe_format format; /* the same on every rank */
    int reserved;         /* must be 0 */
    int64_t *wait_ns;     /* [R], to which the time spent waiting for each rank is added; or NULL */
} wb_moe_dispatch_args;

typedef struct wb_moe_combine_args {
    size_t size;
    int tokens, top_k;         /* as in the dispatch */
    const void *x;             /* BF16 [L, R*T, H], in the dispatch's row order */
    const float *topk_weights; /* [tokens, top_k] */
    void *handle;              /* the dispatch's */
    void *out;                 /* BF16 [tokens, H] */
    uint64_t timeout_us;
    int64_t *wait_ns;
    /* [tokens, top_k]: the expert that each weight is for. Any of the token's dispatched choices,
     * or -1 for none. NULL: the dispatch's. The receive half reads it, and the weights. */
    const int64_t *topk_idx;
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

WB_EXPORT size_t wb_moe_handle_bytes(const wb_moe *moe);

/* Every rank sends in the same order, and may have its last two dispatches and last two combines
 * sent but not yet received. Calls on one wb_moe must not run at once. CUDA graphs may capture
 * them. `stream` is a cudaStream_t; a CPU rank runs them at once. */
WB_EXPORT wb_status wb_moe_dispatch(wb_moe *moe, const wb_moe_dispatch_args *args,
                                    wb_moe_phases phases, void *stream);
WB_EXPORT wb_status wb_moe_combine(wb_moe *moe, const wb_moe_combine_args *args,
                                   wb_moe_phases phases, void *stream);

/* Waits for `stream`. WB_ERR_ARG or WB_ERR_MISMATCH tells, once, of bad input that a kernel met.
 * Otherwise WB_ERR_PEER names the masked ranks, for as long as there are any. */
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
