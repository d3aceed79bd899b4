#include "rdma/registration.h"

#include <stdio.h>
#include <unistd.h>

#include "base/error.h"
#include "base/os.h"

static wb_status register_dmabuf(wb_registrar registrar, void *owner, const wb_platform *platform,
                                 wb_registration registration, void **object)
{
    const size_t page = (size_t)getpagesize();
    registration.dmabuf_offset = (uint64_t)registration.address % page;
    WB_TRY(platform->ops->export_dmabuf(
        platform, registration.address - registration.dmabuf_offset,
        wb_round_up(registration.dmabuf_offset + registration.bytes, page), &registration.dmabuf));
    *object = registrar(owner, &registration);
    const int error = errno;
    close(registration.dmabuf);
    return *object ? WB_OK : wb_fail_errno(error, "refused");
}

wb_status wb_register_with(wb_registrar registrar, void *owner, const wb_platform *platform,
                           char *address, size_t bytes, void **object)
{
    const wb_registration registration = {address, bytes, -1, 0};
    if (register_dmabuf(registrar, owner, platform, registration, object) == WB_OK)
        return WB_OK;
    char as_dmabuf[WB_ERROR_BYTES];
    snprintf(as_dmabuf, sizeof as_dmabuf, "%s", wb_last_error());
    *object = registrar(owner, &registration);
    if (*object)
        return WB_OK;
    const wb_status status = wb_fail_errno(errno, "by address");
    return wb_fail(status, "the adapter cannot register %zu bytes (as a dma-buf: %s; %s); %s",
                   bytes, as_dmabuf, wb_last_error(),
                   status == WB_ERR_NOMEM ? "raise the memlock limit (ulimit -l)"
                                          : "GPU memory needs NVIDIA's open kernel module on Linux "
                                            "6.1 or later, or `modprobe nvidia-peermem`");
}

static void *register_region(void *owner, const wb_registration *what)
{
    const wb_domain *domain = owner;
    struct ibv_pd *pd = domain->pd;
    const int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
                       IBV_ACCESS_REMOTE_ATOMIC | (int)wb_domain_ordering(domain);
    const uint64_t iova = (uint64_t)what->address;
    if (what->dmabuf >= 0)
        return wb_verbs.ibv_reg_dmabuf_mr(pd, what->dmabuf_offset, what->bytes, iova, what->dmabuf,
                                          access);
    return wb_verbs.ibv_reg_mr_iova2(pd, what->address, what->bytes, iova, (unsigned)access);
}

wb_status wb_register_buffer(const wb_domain *domain, const wb_platform *platform, char *address,
                             size_t bytes, struct ibv_mr **mr)
{
    void *object = NULL;
    const wb_status status =
        wb_register_with(register_region, (void *)domain, platform, address, bytes, &object);
    *mr = object;
    return status;
}

void wb_deregister(struct ibv_mr **region)
{
    if (*region)
        wb_verbs.ibv_dereg_mr(*region);
    *region = NULL;
}
