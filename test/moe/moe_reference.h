/* What dispatch and combine must give, worked out from their contract alone. */
#ifndef WB_TEST_MOE_REFERENCE_H
#define WB_TEST_MOE_REFERENCE_H

#include "moe/moe_inputs.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A rank's arrays, with gaps between them, in one piece of memory. */
typedef struct moe_arrays {
    uint16_t *x;
    uint32_t *scales;
    int64_t *topk_idx;
    float *topk_weights;
    uint16_t *bias[2];
    uint16_t *expert_x;
    float *row_weights;
    uint8_t *recv_x;
    uint32_t *recv_scales;
    float *recv_weights;
    int64_t *recv_topk_idx;
    int32_t *recv_count, *src_info, *src_choice;
    int64_t *layout_range;
    int32_t *cumulative_count, *expert_end, *rank_end;
    uint16_t *out;
    float *out_weights;
    char *base;
    size_t bytes;
} moe_arrays;

enum { REFERENCE_MOST_SCALE_WORDS = 5, REFERENCE_SCALES_SLACK = 3 };

/* `base` may be NULL, to learn the size. */
moe_arrays reference_arrays(const moe_shape *shape, void *base);

/* What this rank receives, if no rank is masked. */
typedef struct moe_totals {
    int rows;        /* that the layout needs */
    int most_tokens; /* of any rank */
} moe_totals;

/* `expert_counts` may be NULL. */
moe_totals reference_count(const moe_shape *shape, const moe_batch *batch, int32_t *expert_counts);

/* Opaque rows are the first bytes of the tokens. */
int reference_row_bytes(const moe_shape *shape, const moe_batch *batch);

/* By rank a row stands for all the rank's experts, and gets the result of this one. */
static inline int64_t reference_expert_of_rank(int rank)
{
    return 10000 + rank;
}

/* The weight that the combine is given for a row's column k, on `rank`. */
static inline float reference_row_weight(const moe_batch *batch, int sender, int token, int k,
                                         int rank)
{
    return (float)(reference_word(batch, sender, token, 100 + k) % 1024 + (uint32_t)rank) / 8;
}

/* Fills `before` with the inputs, the experts' results and poisoned outputs, and `after` with what
 * the dispatch must make of that. */
void reference_prepare(const moe_shape *shape, const moe_batch *batch, const moe_arrays *before,
                       const moe_arrays *after);

/* These fail the calling rank of a world. The first compares every byte, gaps and inputs too. The
 * second checks the sums and their weights, and then copies them to `wanted`. */
void reference_compare(const moe_shape *shape, const moe_batch *batch, const moe_arrays *got,
                       const moe_arrays *wanted);
void reference_accept_sums(const moe_shape *shape, const moe_batch *batch, const moe_arrays *got,
                           const moe_arrays *wanted);

#ifdef __cplusplus
}
#endif

#endif
