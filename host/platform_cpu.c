/* CPU ranks: buffers are shared memory and kernels are threads. */
#include <fcntl.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <warpbell/primitives.h>

#include "error.h"
#include "os.h"
#include "platform.h"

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

/* The mapping owns `fd` from here on. */
static wb_status map_file(int fd, size_t bytes, wb_mapping *mapping)
{
    void *base = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (base == MAP_FAILED) {
        const int error = errno;
        close(fd);
        return wb_fail_errno(error, "cannot map %zu bytes of shared memory", bytes);
    }
    *mapping = (wb_mapping){WB_MAPPING_OURS, base, bytes, fd};
    return WB_OK;
}

static wb_status allocate(const wb_platform *platform, size_t bytes, wb_mapping *mapping)
{
    (void)platform;
    /* Shared memory is never refused, only killed for when touched, so refuse the hopeless here. */
    struct sysinfo system;
    if (sysinfo(&system) == 0 && bytes / system.mem_unit > system.totalram + system.totalswap)
        return wb_fail(WB_ERR_NOMEM, "%zu bytes are more than this host's memory", bytes);
    bytes = wb_round_up(bytes, (size_t)getpagesize());
    const int fd = memfd_create("warpbell", MFD_CLOEXEC);
    if (fd < 0)
        return wb_fail_errno(errno, "cannot create shared memory");
    if (ftruncate(fd, (off_t)bytes) != 0) {
        const int error = errno;
        close(fd);
        return wb_fail_errno(error, "cannot size shared memory to %zu bytes", bytes);
    }
    return map_file(fd, bytes, mapping);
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
    int own;
    WB_TRY(duplicate(pieces->fd, &own));
    WB_TRY(map_file(own, pieces->bytes, mapping));
    close(own); /* an import is never exported, and descriptors are scarce */
    mapping->fd = -1;
    return WB_OK;
}

static wb_status grant(const wb_platform *platform, const wb_mapping *mapping)
{
    (void)platform, (void)mapping;
    return WB_OK;
}

static void unmap(const wb_mapping *mapping)
{
    if (mapping->kind == WB_MAPPING_OURS)
        munmap(mapping->base, mapping->bytes);
    if (mapping->fd >= 0)
        close(mapping->fd);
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
    if (aligned && bytes == 4)
        wb_store32(to, wb_load32(from));
    else if (aligned && bytes == 8)
        wb_store64(to, wb_rank_load(from));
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
};

wb_platform wb_cpu_platform(void)
{
    return (wb_platform){.ops = &wb_cpu_platform_ops, .device = WB_DEVICE_CPU};
}
