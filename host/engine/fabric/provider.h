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
    /* For the end of a sentence that begins with the provider's name. Set where a GPU rank has no
     * RMA on a hardware provider, and has not asked for that. */
    const char *why_no_rma;
} wb_provider;

/* Free `info` whatever the outcome. */
wb_status wb_provider_choose(const wb_job *job, wb_provider *provider);

/* "rxe0 (192.0.2.1)", or the adapter's name alone if it has no IP address. */
void wb_provider_describe_adapter(const wb_provider *provider, char *text, size_t bytes);

/* Gives up RMA unless the provider is sure to make no CUDA calls. `result` is that of setting
 * FI_OPT_CUDA_API_PERMITTED to false. */
void wb_provider_check_cuda_ban(wb_provider *provider, int result);

/* Warns, once, of what the rank does not get from this provider. */
void wb_provider_warn(const wb_provider *provider, const wb_settings *settings);

#endif
