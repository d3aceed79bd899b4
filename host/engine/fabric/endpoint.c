#include "engine/fabric/endpoint.h"

#include "base/error.h"
#include "base/os.h"

/* CUDA calls inside the provider would wait behind the kernels that wait for it. */
static void forbid_cuda_calls(wb_endpoint *endpoint)
{
    enum { CUDA_API_PERMITTED = 10 }; /* FI_OPT_CUDA_API_PERMITTED, which older headers lack */
    const bool permitted = false;
    wb_provider_check_cuda_ban(&endpoint->provider,
                               fi_setopt(&endpoint->ep->fid, FI_OPT_ENDPOINT, CUDA_API_PERMITTED,
                                         &permitted, sizeof permitted));
}

static wb_status open_objects(wb_endpoint *endpoint, const wb_job *job)
{
    struct fi_info *info = endpoint->provider.info;
    struct fi_av_attr table = {.type = info->domain_attr->av_type, .count = (size_t)job->nranks};
    struct fi_cq_attr queue = {.size = info->tx_attr->size + info->rx_attr->size,
                               .format = FI_CQ_FORMAT_MSG};
    size_t name_bytes = sizeof endpoint->name;
    WB_TRY(wb_libfabric_check(wb_libfabric.fi_fabric(info->fabric_attr, &endpoint->fabric, NULL),
                              "fi_fabric"));
    WB_TRY(WB_FABRIC_CALL(fi_domain, endpoint->fabric, info, &endpoint->domain, NULL));
    WB_TRY(WB_FABRIC_CALL(fi_av_open, endpoint->domain, &table, &endpoint->addresses, NULL));
    WB_TRY(WB_FABRIC_CALL(fi_cq_open, endpoint->domain, &queue, &endpoint->completions, NULL));
    WB_TRY(WB_FABRIC_CALL(fi_endpoint, endpoint->domain, info, &endpoint->ep, NULL));
    WB_TRY(WB_FABRIC_CALL(fi_ep_bind, endpoint->ep, &endpoint->addresses->fid, 0));
    WB_TRY(WB_FABRIC_CALL(fi_ep_bind, endpoint->ep, &endpoint->completions->fid,
                          FI_TRANSMIT | FI_RECV));
    if (endpoint->provider.rma && endpoint->provider.on_gpu)
        forbid_cuda_calls(endpoint);
    WB_TRY(WB_FABRIC_CALL(fi_enable, endpoint->ep));
    return WB_FABRIC_CALL(fi_getname, &endpoint->ep->fid, endpoint->name, &name_bytes);
}

static wb_status open_adapter(wb_endpoint *endpoint, const wb_job *job)
{
    const struct fi_info *info = endpoint->provider.info;
    const wb_status status = open_objects(endpoint, job);
    return status ? wb_fail(status,
                            "libfabric's %s provider cannot open %s: %s; FI_LOG_LEVEL=warn may "
                            "say why",
                            info->fabric_attr->prov_name, info->domain_attr->name, wb_last_error())
                  : WB_OK;
}

wb_status wb_endpoint_open(wb_endpoint *endpoint, const wb_job *job)
{
    WB_TRY(wb_provider_choose(job, &endpoint->provider));
    return open_adapter(endpoint, job);
}

wb_status wb_endpoint_open_beside(wb_endpoint *endpoint, const wb_job *job,
                                  const wb_endpoint *first, const struct fi_info *offer)
{
    endpoint->provider = first->provider;
    endpoint->provider.info = wb_libfabric.fi_dupinfo(offer);
    if (!endpoint->provider.info)
        return wb_fail_nomem("libfabric's description");
    WB_TRY(open_adapter(endpoint, job));
    return endpoint->provider.rma ? WB_OK
                                  : wb_fail(WB_ERR_UNSUPPORTED, "%s %s", offer->domain_attr->name,
                                            endpoint->provider.why_no_rma);
}

#define CLOSE(object) ((object) ? (void)fi_close(&(object)->fid) : (void)0, (object) = NULL)

void wb_endpoint_shut(wb_endpoint *endpoint)
{
    CLOSE(endpoint->ep);
}

void wb_endpoint_close(wb_endpoint *endpoint)
{
    CLOSE(endpoint->completions);
    CLOSE(endpoint->addresses);
    CLOSE(endpoint->domain);
    CLOSE(endpoint->fabric);
    if (endpoint->provider.info)
        wb_libfabric.fi_freeinfo(endpoint->provider.info);
}

wb_status wb_endpoint_add_peer(const wb_endpoint *endpoint, const char *name, fi_addr_t *address)
{
    const int inserted = fi_av_insert(endpoint->addresses, name, 1, address, 0, NULL);
    return wb_libfabric_check(inserted ? inserted : -FI_EADDRNOTAVAIL, "fi_av_insert");
}

static wb_status bind_region(const wb_endpoint *endpoint, struct fid_mr *region)
{
    if (!wb_endpoint_has_mode(endpoint, FI_MR_ENDPOINT))
        return WB_OK;
    WB_TRY(WB_FABRIC_CALL(fi_mr_bind, region, &endpoint->ep->fid, 0));
    return WB_FABRIC_CALL(fi_mr_enable, region);
}

wb_status wb_endpoint_register(const wb_endpoint *endpoint, void *memory, size_t bytes,
                               const wb_platform *gpu, uint64_t access, struct fid_mr **region)
{
    const struct iovec range = {memory, bytes};
    struct fi_mr_attr attributes = {.mr_iov = &range, .iov_count = 1, .access = access};
    if (gpu) {
        attributes.iface = FI_HMEM_CUDA;
        attributes.device.cuda = gpu->device;
    }
    const size_t key_bytes = endpoint->provider.info->domain_attr->mr_key_size;
    WB_TRY(wb_random(&attributes.requested_key, key_bytes < 8 ? key_bytes : 8));
    struct fid_mr *made = NULL;
    WB_TRY(WB_FABRIC_CALL(fi_mr_regattr, endpoint->domain, &attributes, 0, &made));
    const wb_status status = bind_region(endpoint, made);
    if (status != WB_OK)
        CLOSE(made);
    *region = made;
    return status;
}
