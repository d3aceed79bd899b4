/* libfabric's cache of registrations. To learn of unmapped memory, its usual monitor rewrites
 * libc's mmap, munmap and others when a domain opens and closes. That crashes any thread that is
 * inside one of them. Our monitor needs no such news: it allows caching only for memory that
 * outlives its domain. */
#ifndef WB_HOST_ENGINE_FABRIC_MR_CACHE_H
#define WB_HOST_ENGINE_FABRIC_MR_CACHE_H

#include "engine/fabric/libfabric.h"

/* fid_mem_monitor and its table, from <rdma/fi_ext.h>, which older headers lack. */
enum { WB_FI_CLASS_MEM_MONITOR = 23 };

typedef struct wb_monitor_ops {
    size_t size;
    int (*start)(struct fid *monitor);
    void (*stop)(struct fid *monitor);
    int (*subscribe)(struct fid *monitor, const void *memory, size_t bytes);
    void (*unsubscribe)(struct fid *monitor, const void *memory, size_t bytes);
    bool (*valid)(struct fid *monitor, const void *memory, size_t bytes);
} wb_monitor_ops;

typedef struct wb_mem_monitor {
    struct fid fid;
    const wb_monitor_ops *export_ops;
    void *import_ops;
} wb_mem_monitor;

typedef struct wb_cacheable {
    struct wb_cacheable *next;
    uintptr_t start, end;
} wb_cacheable;

/* Call before a domain opens. A monitor that is already in use, or that the user chose, stays. */
wb_status wb_mr_cache_replace_monitor(void);

/* The memory must stay mapped until the domains that use it are closed. Withdraw it before it is
 * freed; a range that was never allowed may be withdrawn too. */
void wb_mr_cache_allow(wb_cacheable *range, const void *memory, size_t bytes);
void wb_mr_cache_withdraw(const wb_cacheable *range);

#endif
