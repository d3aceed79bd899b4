/* The picky provider's memory regions: it chooses the keys, and they work once bound and enabled.
 */
#include <stdlib.h>

#ifdef WB_LIBFABRIC
#include <pthread.h>

#include "provider/picky_internal.h"

/* Of all ranks, since an initiator checks what the target's adapter would. */
static picky_region *regions;
static uint64_t last_key;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static int bind_region(struct fid *fid, struct fid *endpoint, uint64_t flags)
{
    picky_region *region = (picky_region *)fid;
    region->bound = endpoint == &region->adapter->ep.fid && !flags;
    return region->bound ? 0 : picky_complain("a region is bound to what is not its endpoint");
}

static int enable_region(struct fid *fid, int command, void *arg)
{
    (void)arg;
    picky_region *region = (picky_region *)fid;
    if (command != FI_ENABLE || !region->bound)
        return picky_complain("a region is enabled before it is bound");
    pthread_mutex_lock(&lock);
    region->enabled = true;
    region->mr.key = fi_mr_key(region->real);
    pthread_mutex_unlock(&lock);
    return 0;
}

static int close_region(struct fid *fid)
{
    picky_region *region = (picky_region *)fid, **place = &regions;
    if (region->users)
        return -FI_EBUSY;
    pthread_mutex_lock(&lock);
    while (*place != region)
        place = &(*place)->next;
    *place = region->next;
    pthread_mutex_unlock(&lock);
    const int result = fi_close(&region->real->fid);
    free(region);
    return picky_count_closing(result);
}

static int register_region(struct fid *domain, const struct fi_mr_attr *attributes, uint64_t flags,
                           struct fid_mr **mr)
{
    static struct fi_ops ops = {sizeof ops, .close = close_region, .bind = bind_region,
                                .control = enable_region};
    picky_adapter *adapter = PICKY_ADAPTER(domain, domain);
    const bool on_gpu = attributes->iface == FI_HMEM_CUDA && adapter->capabilities & FI_HMEM;
    if (attributes->iov_count != 1 || (attributes->iface != FI_HMEM_SYSTEM && !on_gpu))
        return picky_complain("a region is not one range of memory that the endpoint can take");
    if (adapter->faults.fail_registrations)
        return -FI_ENOMEM;
    struct fi_mr_attr with_our_key = *attributes;
    with_our_key.requested_key = __atomic_add_fetch(&last_key, 1, __ATOMIC_RELAXED);
    with_our_key.iface = FI_HMEM_SYSTEM; /* the GPU is a stand-in */
    with_our_key.device.reserved = 0;
    struct fid_mr *real;
    const int result = fi_mr_regattr(adapter->real_domain, &with_our_key, flags, &real);
    if (result != 0)
        return result;
    picky_region *region = malloc(sizeof *region);
    if (!region)
        abort();
    *region = (picky_region){.mr = {{FI_CLASS_MR, NULL, &ops}, region, FI_KEY_NOTAVAIL},
                             .real = real,
                             .adapter = adapter,
                             .address = (uint64_t)attributes->mr_iov->iov_base,
                             .bytes = attributes->mr_iov->iov_len,
                             .access = attributes->access,
                             .on_gpu = on_gpu};
    pthread_mutex_lock(&lock);
    region->next = regions;
    regions = region;
    pthread_mutex_unlock(&lock);
    *mr = &region->mr;
    return picky_count_opening(0);
}

struct fi_ops_mr picky_mr_ops = {sizeof picky_mr_ops, .regattr = register_region};

static bool allows(const picky_region *region, uint64_t address, uint64_t bytes, uint64_t access)
{
    const uint64_t offset = address - region->address;
    return region->enabled && region->access & access && offset <= region->bytes &&
           bytes <= region->bytes - offset;
}

picky_region *picky_local_region(const picky_adapter *adapter, const void *descriptor,
                                 struct iovec range, uint64_t access)
{
    pthread_mutex_lock(&lock);
    picky_region *region = regions;
    while (region && (region != descriptor || region->adapter != adapter))
        region = region->next;
    pthread_mutex_unlock(&lock);
    return region && allows(region, (uint64_t)range.iov_base, range.iov_len, access) ? region
                                                                                     : NULL;
}

bool picky_translate(struct fi_rma_iov *remote, uint64_t access)
{
    pthread_mutex_lock(&lock);
    const picky_region *region = regions;
    while (region && region->mr.key != remote->key)
        region = region->next;
    const bool allowed = region && allows(region, remote->addr, remote->len, access);
    if (allowed)
        remote->addr -= region->address;
    pthread_mutex_unlock(&lock);
    return allowed;
}
#endif
