/* CPU ranks: buffers are shared memory and kernels are threads. */
#include <fcntl.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <warpbell/impl/primitives.h>

#include "base/error.h"
#include "base/os.h"
#include "platform/platform.h"

uint64_t wb_cpu_clock_ns(void)
{
    return (uint64_t)wb_now_us() * 1000;
}

void wb_cpu_pause(bool waited_long)
{
    if (waited_long)
        wb_sleep_us(50);
    else
        sched_yield();
}

static void close_nothing(wb_platform *platform)
{
    (void)platform;
}

static void keep_context(const wb_platform *platform)
{
    (void)platform;
}

static wb_reach reach(const wb_platform *platform, const wb_gpu_identity *peer)
{
    (void)platform, (void)peer;
    return WB_REACH_ATOMIC;
}

typedef struct shared_mapping {
    struct shared_mapping *next;
    wb_mapping mapping;
} shared_mapping;

/* Held from a mapping's first system call to its last, so that a fork finds each in the list. */
static pthread_mutex_t shared_lock = PTHREAD_MUTEX_INITIALIZER;
static shared_mapping *shared_mappings;

static wb_status map_file(int fd, size_t bytes, bool keeps_fd, wb_mapping *mapping)
{
    shared_mapping *entry = malloc(sizeof *entry);
    if (!entry)
        return wb_fail_nomem("a mapping");
    void *base = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (base == MAP_FAILED) {
        const int error = errno;
        free(entry);
        return wb_fail_errno(error, "cannot map %zu bytes of shared memory", bytes);
    }
    *mapping = (wb_mapping){WB_MAPPING_OURS, base, bytes, keeps_fd ? fd : -1};
    *entry = (shared_mapping){shared_mappings, *mapping};
    shared_mappings = entry;
    return WB_OK;
}

static wb_status map_new_file(size_t bytes, wb_mapping *mapping)
{
    const int fd = memfd_create("warpbell", MFD_CLOEXEC);
    if (fd < 0)
        return wb_fail_errno(errno, "cannot create shared memory");
    const wb_status status =
        ftruncate(fd, (off_t)bytes) != 0
            ? wb_fail_errno(errno, "cannot size shared memory to %zu bytes", bytes)
            : map_file(fd, bytes, true, mapping);
    if (status != WB_OK)
        close(fd);
    return status;
}

void wb_cpu_memory_before_fork(void)
{
    pthread_mutex_lock(&shared_lock);
}

/* In a forked child, this process's buffers stay readable, and the child's writes stay private.
 * Other processes' buffers are dropped, but their addresses stay reserved so that nothing else is
 * mapped there. */
static void unshare_mapping(const wb_mapping *mapping)
{
    const int flags = MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE;
    if (mapping->fd < 0 || mmap(mapping->base, mapping->bytes, PROT_READ | PROT_WRITE, flags,
                                mapping->fd, 0) == MAP_FAILED)
        (void)mmap(mapping->base, mapping->bytes, PROT_NONE, flags | MAP_ANONYMOUS, -1, 0);
    if (mapping->fd >= 0)
        close(mapping->fd);
}

void wb_cpu_memory_after_fork(bool in_child)
{
    for (shared_mapping *entry; in_child && (entry = shared_mappings); free(entry)) {
        shared_mappings = entry->next;
        unshare_mapping(&entry->mapping);
    }
    pthread_mutex_unlock(&shared_lock);
}

static wb_status allocate(const wb_platform *platform, size_t bytes, wb_mapping *mapping)
{
    (void)platform;
    /* Linux grants shared memory of any size, and kills a process when it runs out. So refuse a
     * size that cannot fit here. */
    struct sysinfo system;
    if (sysinfo(&system) == 0 && bytes / system.mem_unit > system.totalram + system.totalswap)
        return wb_fail(WB_ERR_NOMEM, "%zu bytes are more than this host's memory", bytes);
    bytes = wb_round_up(bytes, (size_t)getpagesize());
    /* Past this limit ftruncate raises SIGXFSZ, which kills the process. */
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && bytes > limit.rlim_cur)
        return wb_fail(WB_ERR_SYSTEM,
                       "shared memory is a file, and the limit on file size is %llu bytes (see "
                       "ulimit -f)",
                       (unsigned long long)limit.rlim_cur);
    pthread_mutex_lock(&shared_lock);
    const wb_status status = map_new_file(bytes, mapping);
    pthread_mutex_unlock(&shared_lock);
    return status;
}

static wb_status duplicate(int original, int *fd)
{
    *fd = fcntl(original, F_DUPFD_CLOEXEC, 0);
    return *fd < 0 ? wb_fail_errno(errno, "cannot duplicate a memory descriptor") : WB_OK;
}

static wb_status borrow(const wb_platform *platform, char *ptr, size_t bytes, wb_mapping *mapping)
{
    (void)platform;
    const size_t skew = (size_t)ptr % (size_t)getpagesize();
    if (msync(ptr - skew, bytes + skew, MS_ASYNC) != 0)
        return wb_fail(WB_ERR_ARG, "%zu bytes from %p are not all mapped", bytes, (void *)ptr);
    *mapping = (wb_mapping){WB_MAPPING_BORROWED, ptr, bytes, -1};
    return WB_OK;
}

static wb_status export_piece(const wb_platform *platform, const wb_mapping *mapping, size_t at,
                              wb_piece *piece)
{
    (void)platform, (void)at;
    if (mapping->fd < 0)
        return wb_fail(WB_ERR_UNSUPPORTED,
                       "a CPU rank's own memory serves only threads; use wb_alloc");
    *piece = (wb_piece){.bytes = mapping->bytes, .kind = WB_PIECE_FD};
    return duplicate(mapping->fd, &piece->fd);
}

static wb_status import(const wb_piece *pieces, int count, wb_mapping *mapping)
{
    (void)count;
    pthread_mutex_lock(&shared_lock);
    /* Keep no descriptor: an imported mapping is never exported, and descriptors are scarce. */
    const wb_status status = map_file(pieces->fd, pieces->bytes, false, mapping);
    pthread_mutex_unlock(&shared_lock);
    return status;
}

static wb_status grant(const wb_platform *platform, const wb_mapping *mapping)
{
    (void)platform, (void)mapping;
    return WB_OK;
}

static void unmap(const wb_mapping *mapping)
{
    if (mapping->kind != WB_MAPPING_OURS)
        return;
    pthread_mutex_lock(&shared_lock);
    shared_mapping **link = &shared_mappings;
    while ((*link)->mapping.base != mapping->base)
        link = &(*link)->next;
    shared_mapping *entry = *link;
    *link = entry->next;
    free(entry);
    munmap(mapping->base, mapping->bytes);
    if (mapping->fd >= 0)
        close(mapping->fd);
    pthread_mutex_unlock(&shared_lock);
}

static wb_status renew(const wb_platform *platform, wb_mapping *mapping)
{
    wb_mapping fresh;
    WB_TRY(allocate(platform, mapping->bytes, &fresh));
    memcpy(fresh.base, mapping->base, mapping->bytes);
    pthread_mutex_lock(&shared_lock);
    const bool moved = mmap(mapping->base, mapping->bytes, PROT_READ | PROT_WRITE,
                            MAP_SHARED | MAP_FIXED, fresh.fd, 0) != MAP_FAILED &&
                       dup3(fresh.fd, mapping->fd, O_CLOEXEC) >= 0;
    const wb_status status = moved ? WB_OK : wb_fail_errno(errno, "cannot move shared memory");
    pthread_mutex_unlock(&shared_lock);
    unmap(&fresh);
    return status;
}

static wb_status allocate_pinned(size_t bytes, void **memory)
{
    const size_t page = (size_t)getpagesize();
    bytes = wb_round_up(bytes, page);
    *memory = aligned_alloc(page, bytes);
    if (!*memory)
        return wb_fail_nomem("queues");
    memset(*memory, 0, bytes);
    return WB_OK;
}

static wb_status copy(const wb_platform *platform, void *to, const void *from, size_t bytes)
{
    (void)platform;
    const bool aligned = (((uintptr_t)to | (uintptr_t)from) & (bytes - 1)) == 0;
    const bool is_words = (((uintptr_t)to | (uintptr_t)from | bytes) & 3) == 0;
    if (aligned && bytes == 8)
        wb_store64(to, wb_rank_load(from));
    else if (is_words && bytes <= sizeof(wbi_route_entry)) /* running kernels may read these */
        for (size_t i = 0; i < bytes / 4; i++)
            wb_store32((uint32_t *)to + i, wb_load32((const uint32_t *)from + i));
    else
        memmove(to, from, bytes);
    return WB_OK;
}

static wb_status fill(const wb_platform *platform, void *to, int byte, size_t bytes)
{
    (void)platform;
    memset(to, byte, bytes);
    return WB_OK;
}

static wb_status export_dmabuf(const wb_platform *platform, void *pages, size_t bytes, int *fd)
{
    (void)platform, (void)pages, (void)bytes, (void)fd;
    return wb_fail(WB_ERR_UNSUPPORTED, "host memory has none");
}

static wb_status map_doorbells(void *page, size_t bytes, void **for_kernels)
{
    (void)bytes;
    *for_kernels = page;
    return WB_OK;
}

static void unmap_doorbells(void *page)
{
    (void)page;
}

static wb_memory_kind memory_kind(const wb_platform *platform)
{
    (void)platform;
    return WB_MEMORY_HOST;
}

static bool orders_adapter_writes(const wb_platform *platform)
{
    (void)platform;
    return true;
}

wb_platform_ops wb_cpu_platform_ops = {
    .close = close_nothing,
    .enter = keep_context,
    .leave = keep_context,
    .reach = reach,
    .allocate = allocate,
    .renew = renew,
    .borrow = borrow,
    .export_piece = export_piece,
    .import = import,
    .grant = grant,
    .unmap = unmap,
    .allocate_pinned = allocate_pinned,
    .free_pinned = free,
    .copy = copy,
    .fill = fill,
    .export_dmabuf = export_dmabuf,
    .map_doorbells = map_doorbells,
    .unmap_doorbells = unmap_doorbells,
    .orders_adapter_writes = orders_adapter_writes,
    .memory_kind = memory_kind,
};

wb_platform wb_cpu_platform(void)
{
    return (wb_platform){.ops = &wb_cpu_platform_ops, .device = WB_DEVICE_CPU};
}
