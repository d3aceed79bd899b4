/* The helper process (platform/helper.h). Standard input is the socket to its rank, and the one
 * argument is the path of the rank's CUDA driver. */
#include <dirent.h>
#include <dlfcn.h>
#include <linux/futex.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/os.h"
#include "helper/commands.h"
#include "helper/ranges.h"
#include "platform/cuda_driver.h"

enum { STAY_HOT_US = 2000, WATCH_NS = 1000000, SWEEPS_PER_YIELD = 64, MOST_CONNECTIONS = 8 };

static wb_helper_shared *shared;
static CUstream *streams;
static int stream_count, device;

/* The program's own would stay open here after it has closed them. */
static void close_inherited_files(void)
{
    DIR *files = opendir("/proc/self/fd");
    for (const struct dirent *entry; files && (entry = readdir(files));) {
        const int fd = (int)strtol(entry->d_name, NULL, 10);
        if (fd > STDERR_FILENO && fd != dirfd(files))
            close(fd);
    }
    if (files)
        closedir(files);
}

/* False once the rank has hung up. */
static bool receive(wb_helper_request *request, int *fd)
{
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof *fd)];
    struct msghdr header = {.msg_iov = &(struct iovec){request, sizeof *request},
                            .msg_iovlen = 1,
                            .msg_control = control,
                            .msg_controllen = sizeof control};
    if (TEMP_FAILURE_RETRY(recvmsg(STDIN_FILENO, &header, 0)) != sizeof *request)
        return false;
    const struct cmsghdr *rights = CMSG_FIRSTHDR(&header);
    *fd = -1;
    if (rights && rights->cmsg_len == CMSG_LEN(sizeof *fd))
        memcpy(fd, CMSG_DATA(rights), sizeof *fd);
    return true;
}

static bool answer(wb_status status)
{
    const wb_outcome outcome = wb_outcome_of(status);
    return send(STDIN_FILENO, &outcome, sizeof outcome, MSG_NOSIGNAL) == sizeof outcome;
}

static wb_status find_device(const wb_gpu_identity *gpu)
{
    int count;
    unsigned char uuid[sizeof gpu->uuid];
    WB_TRY(WB_CUDA_CALL(cuDeviceGetCount, &count));
    for (device = 0; device < count; device++)
        if (wb_cuda_uuid(device, uuid) == WB_OK && memcmp(uuid, gpu->uuid, sizeof uuid) == 0)
            return WB_OK;
    return wb_fail(WB_ERR_SYSTEM, "CUDA_VISIBLE_DEVICES no longer shows the rank's GPU");
}

static wb_status open_context(const wb_helper_request *request, const char *driver)
{
    char connections[16]; /* MPS has few to give */
    snprintf(connections, sizeof connections, "%d",
             request->streams < MOST_CONNECTIONS ? request->streams : MOST_CONNECTIONS);
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", connections, 1);
    dlopen(driver, RTLD_NOW);
    WB_TRY(wb_cuda_load());
    WB_TRY(find_device(&request->gpu));
    CUcontext context;
    WB_TRY(WB_CUDA_CALL(cuDevicePrimaryCtxRetain, &context, device));
    WB_TRY(WB_CUDA_CALL(cuCtxPushCurrent, context));
    /* It runs no kernel, and half of a context's GPU memory is kernels' stacks. */
    wb_cuda.cuCtxSetLimit(CU_LIMIT_STACK_SIZE, 0);
    wb_cuda.cuCtxSetLimit(CU_LIMIT_MALLOC_HEAP_SIZE, 0);
    wb_cuda.cuCtxSetLimit(CU_LIMIT_PRINTF_FIFO_SIZE, 0);
    return WB_OK;
}

static wb_status start(const wb_helper_request *request, int fd, const char *driver)
{
    shared = mmap(NULL, request->bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (shared == MAP_FAILED)
        return wb_fail_errno(errno, "cannot map the rings");
    close(fd);
    streams = calloc((size_t)request->streams, sizeof(CUstream));
    if (!streams)
        return wb_fail_nomem("the streams");
    WB_TRY(open_context(request, driver));
    for (; stream_count < request->streams; stream_count++)
        WB_TRY(wb_cuda_stream_create(&streams[stream_count]));
    return WB_OK;
}

static void check(wb_status status)
{
    if (status == WB_OK || shared->failed)
        return;
    snprintf(shared->failure, sizeof shared->failure, "%s", wb_last_error());
    shared->failed = true;
}

/* Returns whether there was work. */
static bool sweep(void)
{
    bool busy = false;
    for (int i = 0; i < stream_count && !shared->failed; i++)
        if (shared->rings[i].taken != shared->rings[i].posted) {
            check(commands_start_list(&shared->rings[i], streams[i]));
            busy = true;
        }
    return busy;
}

static void finish_work(void)
{
    for (int i = 0; i < stream_count; i++)
        check(WB_CUDA_CALL(cuStreamSynchronize, streams[i]));
}

static bool has_work_under_way(void)
{
    bool found = false;
    for (int i = 0; i < stream_count; i++) {
        const CUresult result = wb_cuda.cuStreamQuery(streams[i]);
        found |= result == CUDA_ERROR_NOT_READY;
        if (result != CUDA_ERROR_NOT_READY)
            check(wb_cuda_check(result, "a copy"));
    }
    return found;
}

/* As a poller does (platform/poller.c), it looks once more after it has set the word. While copies
 * are under way it wakes by itself, to see whether they have failed. */
static void sleep_until_woken(void)
{
    if (atomic_exchange(&shared->asleep, 1))
        syscall(SYS_futex, &shared->asleep, FUTEX_WAIT, 1,
                has_work_under_way() ? &(struct timespec){.tv_nsec = WATCH_NS} : NULL);
}

static bool serve_request(void)
{
    wb_helper_request request;
    int fd;
    if (!receive(&request, &fd))
        return false;
    /* Another buffer's copies may be using this one's mapping, if both lie in one allocation. */
    if (request.kind == WB_HELPER_FORGET)
        finish_work();
    return answer(ranges_serve(&request, fd, device));
}

static void serve(void)
{
    int64_t busy_at_us = wb_now_us();
    for (unsigned served = 1, sweeps = 0;;) {
        const bool has_request = (int)(shared->requests - served) > 0;
        served += has_request;
        if (has_request && !serve_request())
            return;
        if (sweep() || has_request)
            busy_at_us = wb_now_us();
        else if (wb_now_us() - busy_at_us > STAY_HOT_US)
            sleep_until_woken();
        else if (++sweeps % SWEEPS_PER_YIELD == 0)
            sched_yield();
    }
}

int main(int argc, char **argv)
{
    wb_helper_request request;
    int fd;
    prctl(PR_SET_NAME, "warpbell-helper");
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    close_inherited_files();
    if (argc != 2 || !receive(&request, &fd) || getppid() != request.rank_process)
        return 1;
    const wb_status started = start(&request, fd, argv[1]);
    if (!answer(started) || started != WB_OK)
        return 1;
    serve();
    while (sweep()) {
    }
    finish_work();
    ranges_forget_all();
    return shared->failed;
}
