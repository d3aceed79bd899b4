/* Which of libfabric's providers and adapters a rank uses. */
#ifndef WB_HOST_ENGINE_FABRIC_PROVIDER_H
#define WB_HOST_ENGINE_FABRIC_PROVIDER_H

#include "engine/fabric/libfabric.h"
#include "job/job.h"

typedef struct wb_provider {
    struct fi_info *info;
    int numa_node;
    bool in_software; /* sockets or shared memory, with no adapter to check a key */
    bool on_gpu;      /* this rank's buffers */
    bool rma;         /* on them */
} wb_provider;

/* Free `info` whatever the outcome. */
wb_status wb_provider_choose(const wb_job *job, wb_provider *provider);

#endif
