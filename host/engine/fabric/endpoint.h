/* One reliable endpoint and its memory regions, opened as the provider's modes demand. */
#ifndef WB_HOST_ENGINE_FABRIC_ENDPOINT_H
#define WB_HOST_ENGINE_FABRIC_ENDPOINT_H

#include "engine/fabric/provider.h"

#define WB_ENDPOINT_NAME_BYTES 256

typedef struct wb_endpoint {
    wb_provider provider;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *addresses;
    struct fid_cq *completions;
    struct fid_ep *ep;
    char name[WB_ENDPOINT_NAME_BYTES];
} wb_endpoint;

/* `endpoint` is zeroed. Whatever the outcome: shut it, close the regions that are left, close it.
 */
wb_status wb_endpoint_open(wb_endpoint *endpoint, const wb_job *job);
/* The same for a further adapter, `offer`, of the first endpoint's provider. */
wb_status wb_endpoint_open_beside(wb_endpoint *endpoint, const wb_job *job,
                                  const wb_endpoint *first, const struct fi_info *offer);
void wb_endpoint_shut(wb_endpoint *endpoint); /* nothing moves afterwards */
void wb_endpoint_close(wb_endpoint *endpoint);

wb_status wb_endpoint_add_peer(const wb_endpoint *endpoint, const char *name, fi_addr_t *address);

static inline bool wb_endpoint_has_mode(const wb_endpoint *endpoint, int mr_mode)
{
    return endpoint->provider.info->domain_attr->mr_mode & mr_mode;
}

/* `gpu` is NULL for host memory. */
wb_status wb_endpoint_register(const wb_endpoint *endpoint, void *memory, size_t bytes,
                               const wb_platform *gpu, uint64_t access, struct fid_mr **region);

#endif
