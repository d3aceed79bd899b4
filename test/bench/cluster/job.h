/* The ranks that a launcher started, and what lies between them. */
#ifndef WB_TEST_BENCH_CLUSTER_JOB_H
#define WB_TEST_BENCH_CLUSTER_JOB_H

#include "bench/cluster/device.h"

typedef struct job {
    wb_comm *comm;
    wb_team everyone;
    device device;
    int rank, ranks;
    int hosts, gpu_ranks, gpus, mapped_pairs; /* a pair is a sender and another rank */
} job;

/* All but job_print are collective. */
job job_join(void);
void job_leave(job *self);
void job_print(const job *self);

double job_most(const job *self, double mine);
double job_total(const job *self, double mine);

#endif
