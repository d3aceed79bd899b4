/* libfabric's registration cache, as far as it concerns which memory monitor runs. */
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#ifdef WB_LIBFABRIC
#include "base/os.h"
#include "engine/fabric/mr_cache.h"
#include "provider/picky_internal.h"

static wb_mem_monitor *_Atomic imported;
static const void *_Atomic latest_message;

static int import_monitor(struct fid *cache, struct fid *monitor, uint64_t flags)
{
    (void)cache, (void)flags;
    wb_mem_monitor *none = NULL;
    if (((wb_mem_monitor *)monitor)->export_ops->size < sizeof(wb_monitor_ops))
        return -FI_EINVAL;
    return !picky_imitated.monitor_runs &&
                   atomic_compare_exchange_strong(&imported, &none, (wb_mem_monitor *)monitor)
               ? 0
               : -FI_EBUSY;
}

static int close_cache(struct fid *cache)
{
    (void)cache;
    return picky_count_closing(0);
}

static int open_cache(uint32_t version, const char *name, void *attributes, size_t bytes,
                      uint64_t flags, struct fid **cache, void *context)
{
    static struct fi_ops ops = {sizeof ops, .close = close_cache, .bind = import_monitor};
    static struct fid the_cache = {.ops = &ops};
    (void)version, (void)name, (void)attributes, (void)bytes, (void)flags, (void)context;
    *cache = &the_cache;
    return picky_count_opening(0);
}

void picky_install_cache(void)
{
    const bool can_import = picky_imitated.major != 1 || picky_imitated.minor >= 13;
    wb_libfabric.fi_open = can_import ? open_cache : NULL;
    imported = NULL;
}

bool picky_would_patch_libc(void)
{
    return picky_imitated.model != PICKY_EFA && !picky_imitated.monitor_runs && !imported &&
           !getenv("FI_MR_CACHE_MONITOR");
}

bool picky_has_monitor(void)
{
    return imported != NULL;
}

bool picky_may_cache(const void *memory, size_t bytes)
{
    const size_t page = (size_t)getpagesize(), before = (uintptr_t)memory % page;
    wb_mem_monitor *monitor = imported;
    memory = (const char *)memory - before;
    bytes = wb_round_up(before + bytes, page);
    const bool subscribed = monitor->export_ops->subscribe(&monitor->fid, memory, bytes) == 0;
    if (subscribed != monitor->export_ops->valid(&monitor->fid, memory, bytes))
        picky_complain("the monitor's subscribe and valid disagree");
    return subscribed;
}

void picky_look_up_message(struct iovec message)
{
    latest_message = message.iov_base;
    if (imported && !picky_may_cache(message.iov_base, message.iov_len))
        picky_complain("cxi would register a message's memory anew");
}

const void *picky_latest_message(void)
{
    return latest_message;
}
#endif
