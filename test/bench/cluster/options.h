/* The benchmark's command line. Bad input ends the process. */
#ifndef WB_TEST_BENCH_CLUSTER_OPTIONS_H
#define WB_TEST_BENCH_CLUSTER_OPTIONS_H

#include <warpbell/moe.h>

#include "bench/moe_workload.h"

enum { MOST_BATCHES = 64 };

typedef struct options {
    moe_routing routing;
    int hidden, sms;
    int batches, tokens[MOST_BATCHES];
    wb_moe_layout layout;
    wb_moe_format format; /* opaque stands for FP8 that the caller has quantised */
    bool in_place;
} options;

/* Before the ranks meet, so that a typing error shows at once. */
options options_read(int argc, char **argv);

/* The defaults and the checks that depend on the job. */
void options_fit(options *given, int ranks, bool all_on_gpus);

void options_print(const options *given);

#endif
