/* The libc calls through which libibverbs reaches the kernel. A call that is not for the model
 * takes no lock, since the CUDA driver comes through here while the model waits for it. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/netlink.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "request.h"

int nic_stat(const char *path, struct stat *status) NIC_REPLACES("stat");
int nic_stat64(const char *path, struct stat *status) NIC_REPLACES("stat64");
int nic_xstat(int version, const char *path, struct stat *status) NIC_REPLACES("__xstat");
int nic_fstat(int fd, struct stat *status) NIC_REPLACES("fstat");
int nic_fstat64(int fd, struct stat *status) NIC_REPLACES("fstat64");
int nic_fxstat(int version, int fd, struct stat *status) NIC_REPLACES("__fxstat");
int nic_open(const char *path, int flags, ...) NIC_REPLACES("open");
int nic_open64(const char *path, int flags, ...) NIC_REPLACES("open64");
int nic_close(int fd) NIC_REPLACES("close");
int nic_ioctl(int fd, unsigned long request, ...) NIC_REPLACES("ioctl");
int nic_socket(int domain, int type, int protocol) NIC_REPLACES("socket");
int nic_getpagesize(void) NIC_REPLACES("getpagesize");

_Static_assert(sizeof(struct stat) == sizeof(struct stat64), "the 64 forms are the plain ones");

typedef enum libc_call { STAT, FSTAT, OPEN, CLOSE, IOCTL, SOCKET, LIBC_CALLS } libc_call;

typedef union libc_function {
    void *symbol;
    int (*stat)(const char *, struct stat *);
    int (*fstat)(int, struct stat *);
    int (*open)(const char *, int, ...);
    int (*close)(int);
    int (*ioctl)(int, unsigned long, ...);
    int (*socket)(int, int, int);
} libc_function;

enum { MAX_FDS = 1 << 20 };

static atomic_bool claimed_fds[MAX_FDS];

static libc_function real(libc_call call)
{
    static const char *const names[] = {"stat", "fstat", "open", "close", "ioctl", "socket"};
    static void *symbols[LIBC_CALLS];
    void *symbol = __atomic_load_n(&symbols[call], __ATOMIC_RELAXED);
    if (!symbol) {
        symbol = dlsym(RTLD_NEXT, names[call]);
        __atomic_store_n(&symbols[call], symbol, __ATOMIC_RELAXED);
    }
    return (libc_function){symbol};
}

/* dlsym takes the loader's lock, so get it over with before there are threads. */
__attribute__((constructor)) static void find_real_functions(void)
{
    for (int call = 0; call < LIBC_CALLS; call++)
        real((libc_call)call);
}

void nic_claim_fd(int fd, bool claimed)
{
    if (fd < MAX_FDS)
        atomic_store_explicit(&claimed_fds[fd], claimed, memory_order_relaxed);
}

static bool is_claimed(int fd)
{
    return nic_running() && fd >= 0 && fd < MAX_FDS &&
           atomic_load_explicit(&claimed_fds[fd], memory_order_relaxed);
}

static nic_adapter *adapter_at(const char *path)
{
    static const char prefix[] = "/dev/infiniband/uverbs";
    if (!nic_running() || !path || strncmp(path, prefix, sizeof prefix - 1) != 0)
        return NULL;
    char *end;
    unsigned long index = strtoul(path + sizeof prefix - 1, &end, 10);
    return *end == '\0' && index < (unsigned long)nic.adapter_count ? &nic.adapters[index] : NULL;
}

static int describe_device(struct stat *status)
{
    *status = (struct stat){.st_mode = S_IFCHR | 0666, .st_nlink = 1};
    return 0;
}

static int fail(int error)
{
    errno = error;
    return -1;
}

int nic_stat(const char *path, struct stat *status)
{
    return adapter_at(path) ? describe_device(status) : real(STAT).stat(path, status);
}

int nic_stat64(const char *path, struct stat *status)
{
    return nic_stat(path, status);
}

int nic_xstat(int version, const char *path, struct stat *status)
{
    (void)version;
    return nic_stat(path, status);
}

int nic_fstat(int fd, struct stat *status)
{
    return is_claimed(fd) ? describe_device(status) : real(FSTAT).fstat(fd, status);
}

int nic_fstat64(int fd, struct stat *status)
{
    return nic_fstat(fd, status);
}

int nic_fxstat(int version, int fd, struct stat *status)
{
    (void)version;
    return nic_fstat(fd, status);
}

static int open_path(const char *path, int flags, va_list arguments)
{
    nic_adapter *adapter = adapter_at(path);
    if (!adapter) {
        bool has_mode = (flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE;
        return real(OPEN).open(path, flags, has_mode ? va_arg(arguments, mode_t) : 0);
    }
    nic_lock();
    int error = nic_injected_error(adapter);
    int fd = error ? -1 : nic_open_context(adapter);
    nic_unlock();
    return error ? fail(error) : fd;
}

int nic_open(const char *path, int flags, ...)
{
    va_list arguments;
    va_start(arguments, flags);
    int fd = open_path(path, flags, arguments);
    va_end(arguments);
    return fd;
}

int nic_open64(const char *path, int flags, ...)
{
    va_list arguments;
    va_start(arguments, flags);
    int fd = open_path(path, flags, arguments);
    va_end(arguments);
    return fd;
}

int nic_close(int fd)
{
    if (is_claimed(fd)) {
        nic_lock();
        nic_context *context = nic_context_of(fd);
        if (context)
            nic_close_context(context);
        nic_unlock();
    }
    return real(CLOSE).close(fd);
}

int nic_ioctl(int fd, unsigned long request, ...)
{
    va_list arguments;
    va_start(arguments, request);
    void *argument = va_arg(arguments, void *);
    va_end(arguments);
    if (!is_claimed(fd) || (uint32_t)request != (uint32_t)RDMA_VERBS_IOCTL)
        return real(IOCTL).ioctl(fd, request, argument);

    nic_lock();
    nic_request call = {nic_context_of(fd), argument};
    int error = call.context ? nic_answer(&call) : EBADF;
    nic_unlock();
    return error ? fail(error) : 0;
}

/* Where the kernel has RDMA, discovery by netlink would win over SYSFS_PATH. */
int nic_socket(int domain, int type, int protocol)
{
    if (nic_running() && domain == AF_NETLINK && protocol == NETLINK_RDMA)
        return fail(EPROTONOSUPPORT);
    return real(SOCKET).socket(domain, type, protocol);
}

/* ThreadSanitizer calls this while it starts, when it cannot yet run instrumented code. */
__attribute__((no_sanitize("thread"))) int nic_getpagesize(void)
{
    return nic.page_bytes && nic_running() ? nic.page_bytes : (int)sysconf(_SC_PAGESIZE);
}
