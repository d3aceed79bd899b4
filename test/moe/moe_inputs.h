/* The inputs of a MoE test. They are functions of a seed, so each rank can compute every other's.
 */
#ifndef WB_TEST_MOE_INPUTS_H
#define WB_TEST_MOE_INPUTS_H

#include <stdbool.h>

#include <warpbell/moe.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { REFERENCE_GROUP = 128 };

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
    unsigned idle;                /* ranks with no tokens */
    unsigned masked, masked_late; /* left out of both calls, and of the combine alone */
    unsigned missing;    /* masked against the caller's will, so that their tokens are NaN */
    uint64_t nan_tokens; /* a bit for each further one of this rank's first 64 */
    uint64_t timeout_us;

    wb_moe_shape shape; /* its capacity is added to the rows that this rank needs */
    unsigned flags;     /* of both calls, as far as each takes them */
    wb_moe_sum sum;
    int biases;
    unsigned narrow;   /* ranks whose tokens choose only in the first half of their columns */
    int scale_words;   /* for WB_MOE_OPAQUE */
    bool column_major; /* opaque scales are given so, and packed layouts get any scales so */
    bool in_place;     /* both calls name the buffer that x is in */
    bool ragged;       /* ranks have 0 to `tokens` tokens */
    bool no_optional_outputs; /* they are NULL */
    uint64_t replay; /* unless 0, the number of a replay: other values on the same routes */

    /* For exchanges that a failure met halfway. */
    unsigned blanked, zeroed; /* senders whose rows here are NaN, or zero */
    unsigned maybe_out;       /* ranks that each token's sum may have or lack */
    unsigned maybe_nan;       /* ranks whose tokens may be NaN */
} moe_batch;

typedef struct moe_shape {
    wb_moe_config config;
    int rank, nranks;
    size_t rows; /* that the arrays have room for; 0: the config's padded layout */
} moe_shape;

/* The shape with the batch's max_tokens, hidden and experts. The calls below take such a view. */
moe_shape reference_view(const moe_shape *shape, const moe_batch *batch);

static inline int reference_local_experts(const moe_shape *shape)
{
    return shape->config.experts / shape->nranks;
}

int reference_tokens(const moe_batch *batch, int rank);
int reference_top_k(const moe_shape *shape, const moe_batch *batch);
void reference_route(const moe_shape *shape, const moe_batch *batch, int rank, int token,
                     int64_t ids[WB_MOE_MAX_TOP_K]);
void reference_token(const moe_shape *shape, const moe_batch *batch, int rank, int token,
                     uint16_t *x);
float reference_weight(const moe_batch *batch, int rank, int token, int k);
uint32_t reference_word(const moe_batch *batch, int rank, int token, int nth); /* an opaque scale */

/* What an expert makes of one channel. */
uint16_t reference_result(int64_t expert, uint16_t x, size_t channel);

void reference_quantise(const uint16_t *x, size_t hidden, wb_moe_format format, uint8_t *values,
                        float *scales);

typedef union float_bits {
    float real;
    uint32_t bits;
} float_bits;

static inline float widen(uint16_t bf16)
{
    float_bits value;
    value.bits = (uint32_t)bf16 << 16;
    return value.real;
}

#ifdef __cplusplus
}
#endif

#endif
