#include "engine/fabric/mr_cache.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/os.h"

#define MONITOR_API_VERSION FI_VERSION(1, 13)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static wb_cacheable *cacheable;

/* cxi widens what it caches to whole pages. */
void wb_mr_cache_allow(wb_cacheable *range, const void *memory, size_t bytes)
{
    const uintptr_t page = (uintptr_t)getpagesize(), start = (uintptr_t)memory;
    pthread_mutex_lock(&lock);
    *range = (wb_cacheable){cacheable, start - start % page, wb_round_up(start + bytes, page)};
    cacheable = range;
    pthread_mutex_unlock(&lock);
}

void wb_mr_cache_withdraw(const wb_cacheable *range)
{
    pthread_mutex_lock(&lock);
    wb_cacheable **place = &cacheable;
    while (*place && *place != range)
        place = &(*place)->next;
    if (*place)
        *place = range->next;
    pthread_mutex_unlock(&lock);
}

static bool is_cacheable(struct fid *monitor, const void *memory, size_t bytes)
{
    (void)monitor;
    const uintptr_t start = (uintptr_t)memory;
    pthread_mutex_lock(&lock);
    const wb_cacheable *range = cacheable;
    while (range && (start < range->start || start + bytes > range->end))
        range = range->next;
    pthread_mutex_unlock(&lock);
    return range != NULL;
}

/* libfabric still registers memory that a monitor refuses, but does not cache it. */
static int subscribe(struct fid *monitor, const void *memory, size_t bytes)
{
    return is_cacheable(monitor, memory, bytes) ? 0 : -FI_ENOSYS;
}

static void unsubscribe(struct fid *monitor, const void *memory, size_t bytes)
{
    (void)monitor;
    (void)memory;
    (void)bytes;
}

static int start_monitor(struct fid *monitor)
{
    (void)monitor;
    return 0;
}

static void stop_monitor(struct fid *monitor)
{
    (void)monitor;
}

/* libfabric takes its default for a name that it does not know. */
static bool user_names_monitor(void)
{
    static const char *const known[] = {"disabled", "memhooks", "userfaultfd", "uffd", "kdreg2"};
    enum { KNOWN_BEFORE_2_0 = 3 };
    const size_t count =
        wb_libfabric.fi_version() < FI_VERSION(2, 0) ? KNOWN_BEFORE_2_0 : WB_COUNT(known);
    const char *name = getenv("FI_MR_CACHE_MONITOR");
    for (size_t i = 0; name && i < count; i++)
        if (strcmp(name, known[i]) == 0)
            return true;
    return false;
}

wb_status wb_mr_cache_replace_monitor(void)
{
    static const wb_monitor_ops ops = {sizeof ops, start_monitor, stop_monitor,
                                       subscribe,  unsubscribe,   is_cacheable};
    static wb_mem_monitor monitor = {.fid.fclass = WB_FI_CLASS_MEM_MONITOR, .export_ops = &ops};
    if (user_names_monitor())
        return WB_OK;
    if (!wb_libfabric.fi_open)
        return wb_fail(WB_ERR_UNSUPPORTED,
                       "libfabric before 1.13 would patch libc, which can crash other threads: "
                       "install a later one, or set FI_MR_CACHE_MONITOR=disabled");
    struct fid *cache = NULL;
    WB_TRY(wb_libfabric_check(
        wb_libfabric.fi_open(MONITOR_API_VERSION, "mr_cache", NULL, 0, 0, &cache, NULL),
        "fi_open"));
    /* This is fi_import_fid, which takes no lock. The monitor is never closed, since any library's
     * domain may use it until the process ends. */
    pthread_mutex_lock(&lock);
    const int result = cache->ops->bind(cache, &monitor.fid, 0);
    pthread_mutex_unlock(&lock);
    fi_close(cache);
    return result == -FI_EBUSY ? WB_OK : wb_libfabric_check(result, "fi_import_fid");
}
