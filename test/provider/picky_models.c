/* Where libfabric's efa, cxi and verbs providers differ, as their sources of 1.17 to 2.6 have it.
 */
#include <stdlib.h>

#ifdef WB_LIBFABRIC
#include "provider/picky_internal.h"

enum { CUDA_API_PERMITTED = 10, CXI_INLINE_BYTES = 224 };

picky_site picky_imitated;

const char *picky_provider_name(void)
{
    static const char *const names[] = {[PICKY_PLAIN] = PICKY_NAME,
                                        [PICKY_EFA] = "efa;" PICKY_NAME,
                                        [PICKY_CXI] = "cxi;" PICKY_NAME,
                                        [PICKY_VERBS] = "verbs;" PICKY_NAME};
    return names[picky_imitated.model];
}

/* On P4 and P5, efa turns device RDMA off for a caller that asks for less than 1.18, unless
 * FI_EFA_USE_DEVICE_RDMA says otherwise. From 1.18 on it offers GPU memory even without GPUDirect.
 */
static bool efa_takes_gpu_memory(uint32_t api_version)
{
    return api_version >= FI_VERSION(1, 18) ||
           (getenv("FI_EFA_USE_DEVICE_RDMA") && !picky_imitated.lacks_gpudirect);
}

/* cxi offers GPU memory whether or not libfabric has found CUDA. */
uint64_t picky_capabilities(uint32_t api_version)
{
    const picky_model model = picky_imitated.model;
    const bool gpu_memory =
        model == PICKY_CXI || (model != PICKY_PLAIN && !picky_imitated.lacks_cudart &&
                               (model != PICKY_EFA || efa_takes_gpu_memory(api_version)));
    return FI_MSG | FI_RMA | (gpu_memory ? FI_HMEM : 0);
}

static int set_option(struct fid *fid, int level, int name, const void *value, size_t bytes)
{
    const picky_site *site = &picky_imitated;
    const uint32_t known_since = site->model == PICKY_CXI ? FI_VERSION(2, 0) : FI_VERSION(1, 18);
    if (level != FI_OPT_ENDPOINT || name != CUDA_API_PERMITTED ||
        wb_libfabric.fi_version() < known_since)
        return -FI_ENOPROTOOPT;
    if (bytes != sizeof(bool))
        return -FI_EINVAL;
    if (site->lacks_cudart)
        return site->model == PICKY_CXI ? -FI_EOPNOTSUPP : -FI_EINVAL;
    const bool forbids = !*(const bool *)value;
    if (forbids && (site->model == PICKY_CXI ? site->lacks_gdrcopy : site->lacks_gpudirect))
        return -FI_EOPNOTSUPP;
    PICKY_ADAPTER(fid, ep)->cuda_is_forbidden = forbids;
    return 0;
}

struct fi_ops_ep picky_endpoint_ops = {sizeof picky_endpoint_ops, .setopt = set_option};

/* cxi puts a short write's data into the command. efa copies whatever the adapter cannot reach. */
bool picky_would_call_cuda(const picky_region *source, size_t bytes)
{
    if (!source->on_gpu || source->adapter->cuda_is_forbidden)
        return false;
    return picky_imitated.model == PICKY_CXI
               ? picky_imitated.lacks_gdrcopy && bytes <= CXI_INLINE_BYTES
               : picky_imitated.lacks_gpudirect;
}
#endif
