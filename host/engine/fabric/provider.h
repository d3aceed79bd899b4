/* Which of libfabric's providers a rank uses, and what it may ask of it. */
#ifndef WB_HOST_ENGINE_FABRIC_PROVIDER_H
#define WB_HOST_ENGINE_FABRIC_PROVIDER_H

#include "engine/fabric/libfabric.h"
#include "job/job.h"

typedef struct wb_provider {
    struct fi_info *info; /* `next` leads to the rank's further adapters */
    int numa_node;
    bool in_software; /* sockets or shared memory, with no adapter to check a key */
    bool on_gpu;      /* this rank's buffers */
    bool rma;         /* on them */
    /* For the end of a sentence that begins with the provider's name. Set where a GPU rank has no
     * RMA on a hardware provider, and has not asked for that. */
    const char *why_no_rma;
} wb_provider;

/* Free `info` whatever the outcome. */
wb_status wb_provider_choose(const wb_job *job, wb_provider *provider);

/* Gives up RMA unless the provider is sure to make no CUDA calls. `result` is that of setting
 * FI_OPT_CUDA_API_PERMITTED to false. */
void wb_provider_check_cuda_ban(wb_provider *provider, int result);

/* Warns, once, of what the rank does not get from this provider. */
void wb_provider_warn(const wb_provider *provider, const wb_settings *settings);

#endif
