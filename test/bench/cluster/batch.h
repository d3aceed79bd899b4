/* One rank's part in exchanges of one size: a wb_moe made for it, the arrays and the arguments. */
#ifndef WB_TEST_BENCH_CLUSTER_BATCH_H
#define WB_TEST_BENCH_CLUSTER_BATCH_H

#include "bench/cluster/job.h"
#include "bench/cluster/options.h"

enum { SCALE_GROUP = 128, MOST_ARRAYS = 12 };

typedef struct batch {
    const job *job;
    const options *given;
    wb_moe *moe;
    wb_moe_dispatch_args dispatch;
    wb_moe_combine_args combine; /* its rows are the tokens themselves, from a BF16 dispatch */
    size_t rows, row_bytes, scales_a_row; /* of what the dispatch receives */
    int64_t *ids;                         /* on the host */
    int32_t *expert_counts;               /* on the host */
    int arrays;
    void *array[MOST_ARRAYS];
} batch;

/* Both are collective. */
batch batch_open(const job *ranks, const options *given, int tokens);
void batch_close(batch *self);

/* Ends the process unless every element that the last dispatch and combine gave is right. */
void batch_check(const batch *self);

#endif
