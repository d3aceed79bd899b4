/* Where a rank's arrays lie and its calls run: a GPU or the CPU. */
#ifndef WB_TEST_BENCH_CLUSTER_DEVICE_H
#define WB_TEST_BENCH_CLUSTER_DEVICE_H

#include <warpbell.h>

typedef struct device_identity {
    bool is_gpu;
    char name[256], uuid[16];
} device_identity;

/* Calls that the device repeats. */
typedef struct recording {
    void (*enqueue)(const void *arg);
    const void *arg;
    void *graph;
} recording;

typedef struct device {
    device_identity identity;
    void *stream;
    void *(*allocate)(size_t bytes); /* zeroed */
    void (*release)(void *array);
    void (*copy)(void *to, const void *from, size_t bytes); /* and waits for the stream */
    void (*record)(recording *calls);
    void (*forget)(recording *calls);
    /* Collective: the microseconds from a barrier of `team` to the end of the calls. */
    double (*time)(const recording *calls, wb_comm *comm, wb_team team);
} device;

device open_cpu(void);
device open_gpu(int ordinal); /* only with WB_CUDA */

#endif
