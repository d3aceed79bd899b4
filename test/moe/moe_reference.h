/* What dispatch and combine must give, worked out from their contract alone. Inputs are functions
 * of a seed, so each rank can compute every other's. */
#ifndef WB_TEST_MOE_REFERENCE_H
#define WB_TEST_MOE_REFERENCE_H

#include <stdbool.h>

#include <warpbell/moe.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum moe_routing {
    ROUTE_UNIFORM,
    ROUTE_WITH_HOLES, /* a third of the ids are -1, and all of every fourth token's */
    ROUTE_TO_ONE_EXPERT,
    ROUTE_TO_LAST_RANK, /* as many of its experts as top_k allows */
    ROUTE_WITH_REPEATS  /* about half of a token's experts are named twice */
} moe_routing;

/* One dispatch and its combine, on all ranks. Sets of ranks have a bit for each. */
typedef struct moe_batch {
    uint64_t seed;
    int tokens;
    int top_k; /* 0: the config's */
    wb_moe_format format;
    moe_routing routing;
    bool ragged;                  /* ranks have 0 to `tokens` tokens */
    bool no_optional_outputs;     /* src_info, layout_range and cumulative_count are NULL */
    unsigned idle;                /* ranks with no tokens */
    unsigned masked, masked_late; /* left out of both calls, and of the combine alone */
    unsigned missing;    /* masked against the caller's will, so that their tokens are NaN */
    uint64_t nan_tokens; /* a bit for each further one of this rank's first 64 */
    uint64_t timeout_us;
} moe_batch;

typedef struct moe_shape {
    wb_moe_config config;
    int rank, nranks;
} moe_shape;

/* A rank's arrays, with gaps between them, in one piece of memory. */
typedef struct moe_arrays {
    uint16_t *x;
    int64_t *topk_idx;
    float *topk_weights;
    uint16_t *expert_x;
    uint8_t *recv_x;
    uint32_t *recv_scales;
    int32_t *recv_count, *src_info;
    int64_t *layout_range;
    int32_t *cumulative_count;
    uint16_t *out;
    char *base;
    size_t bytes;
} moe_arrays;

/* `base` may be NULL, to learn the size. */
moe_arrays reference_arrays(const moe_shape *shape, void *base);

int reference_tokens(const moe_batch *batch, int rank);
int reference_top_k(const moe_shape *shape, const moe_batch *batch);
void reference_route(const moe_shape *shape, const moe_batch *batch, int rank, int token,
                     int64_t ids[WB_MOE_MAX_TOP_K]);

/* Fills `before` with the inputs, the experts' results and poisoned outputs, and `after` with what
 * the dispatch must make of that. */
void reference_prepare(const moe_shape *shape, const moe_batch *batch, const moe_arrays *before,
                       const moe_arrays *after);

/* These fail the calling rank of a world. The first compares every byte, gaps and inputs too. The
 * second checks the sums, and then copies them to `wanted`. */
void reference_compare(const moe_shape *shape, const moe_batch *batch, const moe_arrays *got,
                       const moe_arrays *wanted);
void reference_accept_sums(const moe_shape *shape, const moe_batch *batch, const moe_arrays *got,
                           const moe_arrays *wanted);

#ifdef __cplusplus
}
#endif

#endif
