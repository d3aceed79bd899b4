/* What a block keeps in shared memory. launch.cu adds up the sizes. */
#ifndef WB_MOE_SCRATCH_H
#define WB_MOE_SCRATCH_H

#include "call.h"

/* A put from our buffer into a queued rank's. */
typedef struct moe_transfer {
    uint32_t rank, bytes; /* no bytes: there is none */
    uint64_t to, from;
} moe_transfer;

/* A count of rounds for each side of a kind. */
typedef struct moe_rounds {
    uint32_t even, odd;
} moe_rounds;

/* A block's shared memory: this, then moe_rank_words(), then moe_workspace(). */
typedef struct __attribute__((aligned(16))) moe_scratch {
    uint32_t rows[MOE_THREADS / 32][WB_MOE_MAX_TOP_K]; /* of the token that each warp delivers */
    moe_transfer puts[MOE_THREADS / 32];               /* of the row that each warp has staged */
    uint64_t exchange;
    uint64_t claim; /* these three are for inbox/parts.h */
    moe_rounds received;
    uint32_t adopted;
    uint64_t stamp;                 /* of a combine, without its round */
    uint32_t must_wait;             /* for some rank's credit */
    uint32_t cautious;              /* whether this block is */
    uint32_t is_last, any_cautious; /* from moe_end_block */
    /* From moe_lay_out_rows. If padded, the rows are those of the fullest expert. */
    uint32_t rows_needed, fullest_expert;
    uint32_t returns; /* from there too, or in a combine from the handle */
} moe_scratch;

#define MOE_PART_CHOICES 128u /* that a block of an inbox's dispatch numbers at once */

/* The workspace of a dispatch's send into the inboxes. Two sets of tallies follow it. */
typedef struct moe_batch_part {
    moe_choice choices[MOE_PART_CHOICES];
    char *slots[MOE_THREADS / 32][WB_MOE_MAX_TOP_K + 1]; /* of the token that each warp stores */
} moe_batch_part;

#define MOE_LIST_TERMS 64u
#define MOE_TERMS_AT_ONCE 8 /* of a list, whose loads a warp has in flight */

/* The rows that a warp sums next. Neighbours with the same `to` make one sum. */
typedef struct moe_list {
    const char *from[MOE_LIST_TERMS]; /* NULL for a row of zeros */
    char *to[MOE_LIST_TERMS];
    float factors[MOE_LIST_TERMS];
    uint32_t givers[MOE_LIST_TERMS]; /* in a receive, the rank that gives the row, or MOE_NOBODY */
} moe_list;

/* A row to be summed. */
typedef struct moe_input {
    const char *row;      /* NULL if there is none */
    const float *weights; /* those that come with it, at the token's k */
    const moe_tail *tail;
    uint32_t columns;  /* a bit for each k that `weights` has */
    uint32_t supplier; /* whose ring it is from, or MOE_NOBODY */
    uint32_t position; /* in that ring */
    uint32_t answer;   /* a moe_answer */
} moe_input;

#define MOE_MOST_TERMS (WB_MOE_MAX_TOP_K + 2) /* a token's rows and its biases */

/* While a kernel runs tasks, its shared memory is one of these for each warp instead. */
typedef union moe_desk {
    uint32_t words[MOE_CHUNK_CHOICES]; /* a dispatch's, for each choice of a chunk */
    struct {
        moe_input inputs[WB_MOE_MAX_TOP_K];
        const char *terms[MOE_MOST_TERMS];
        float factors[MOE_MOST_TERMS];
    } sum;
} moe_desk;

#define MOE_DESKS_BYTES ((MOE_THREADS / 32 * sizeof(moe_desk) + 127) / 128 * 128)

/* Behind the desks, each warp may have this and then a buffer; see rings/bulk.h. */
#define MOE_BULK_HEADER_BYTES 128u
#define MOE_MOST_BULK_BYTES 8192u

#endif
