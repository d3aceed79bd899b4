#include "platform/helper_process.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/os.h"
#include "platform/numa_node.h"

#ifdef WB_CUDA
#include "platform/cuda_driver.h"
#endif

#ifndef MFD_EXEC
#define MFD_EXEC 0x10u
#endif

/* Waits are counted in slices, so that the time for which a job was stopped hardly counts. */
enum { SLICE_MS = 100, ANSWER_SLICES = 1200, END_SLICES = 100 };

#ifdef WB_HELPER_FILE
__asm__(".pushsection .rodata\n.balign 16\nwb_helper_image:\n.incbin \"" WB_HELPER_FILE "\"\n"
        "wb_helper_image_end:\n.popsection");
extern const char wb_helper_image[] __attribute__((visibility("hidden")));
extern const char wb_helper_image_end[] __attribute__((visibility("hidden")));
#define IMAGE_BYTES ((size_t)((uintptr_t)wb_helper_image_end - (uintptr_t)wb_helper_image))
#else
static const char wb_helper_image[1];
#define IMAGE_BYTES sizeof wb_helper_image
#endif

typedef struct birth {
    wb_helper_process *process;
    int numa_node, its_socket;
    wb_outcome outcome;
    sem_t over;
} birth;

static wb_status write_program(int *fd)
{
    int made = memfd_create("warpbell-helper", MFD_CLOEXEC | MFD_EXEC);
    if (made < 0 && errno == EINVAL) /* before Linux 6.3, all such files can be run */
        made = memfd_create("warpbell-helper", MFD_CLOEXEC);
    if (made < 0)
        return wb_fail_errno(errno, "cannot make a program in memory (see vm.memfd_noexec)");
    *fd = fcntl(made, F_DUPFD_CLOEXEC, STDERR_FILENO + 1); /* the socket becomes standard input */
    close(made);
    errno = *fd < 0 ? errno : EFBIG;
    if (*fd < 0 || write(*fd, wb_helper_image, IMAGE_BYTES) != (ssize_t)IMAGE_BYTES)
        return wb_fail_errno(errno, "cannot write its program to memory");
    return WB_OK;
}

/* The program may have found its driver by a path of its own. */
static const char *driver_path(void)
{
#ifdef WB_CUDA
    Dl_info driver;
    if (dladdr((void *)wb_cuda.cuInit, &driver) && driver.dli_fname)
        return driver.dli_fname;
#endif
    return "";
}

/* The process inherits this thread's mask, which blocks all signals. So Ctrl-C or a scheduler's
 * SIGTERM leaves it to a rank that handles the signal and still needs it. */
static wb_status spawn(int program, int its_socket, pid_t *pid)
{
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", program);
    char *const argv[] = {"warpbell-helper", (char *)driver_path(), NULL};
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    int error = posix_spawn_file_actions_adddup2(&actions, its_socket, STDIN_FILENO);
    if (!error)
        error = posix_spawn(pid, path, &actions, NULL, argv, environ);
    posix_spawn_file_actions_destroy(&actions);
    return error ? wb_fail_errno(error, "cannot run a program from memory") : WB_OK;
}

static void *keep(void *arg)
{
    birth *start = arg;
    wb_helper_process *process = start->process;
    int program = -1;
    wb_numa_bind_thread(start->numa_node);
    wb_status status = write_program(&program);
    if (status == WB_OK)
        status = spawn(program, start->its_socket, &process->pid);
    if (program >= 0)
        close(program);
    start->outcome = wb_outcome_of(status);
    sem_post(&start->over);
    while (status == WB_OK && waitpid(process->pid, &process->wait_status, 0) < 0 &&
           errno == EINTR) {
    }
    process->ended = true;
    return NULL;
}

wb_status wb_helper_process_start(wb_helper_process *process, int numa_node)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends))
        return wb_fail_errno(errno, "cannot make a socket");
    birth start = {.process = process, .numa_node = numa_node, .its_socket = ends[1]};
    sem_init(&start.over, 0, 0);
    process->socket = ends[0];
    const wb_status status = wb_thread_start(&process->keeper, "wb-keeper", keep, &start);
    process->has_keeper = status == WB_OK;
    while (process->has_keeper && sem_wait(&start.over) != 0) {
    }
    sem_destroy(&start.over);
    close(ends[1]);
    if (!process->has_keeper)
        close(ends[0]);
    return status ? status : wb_outcome_get(&start.outcome);
}

wb_status wb_helper_process_status(const wb_helper_process *process)
{
    if (!process->ended)
        return WB_OK;
    if (WIFSIGNALED(process->wait_status))
        return wb_fail(WB_ERR_SYSTEM, "the helper process was killed by signal %d",
                       WTERMSIG(process->wait_status));
    return wb_fail(WB_ERR_SYSTEM, "the helper process ended with status %d",
                   WEXITSTATUS(process->wait_status));
}

wb_status wb_helper_process_send(wb_helper_process *process, const void *message, size_t bytes,
                                 int fd)
{
    WB_TRY(wb_helper_process_status(process));
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof fd)] = {0};
    struct msghdr header = {.msg_iov = &(struct iovec){(void *)message, bytes},
                            .msg_iovlen = 1,
                            .msg_control = control,
                            .msg_controllen = sizeof control};
    struct cmsghdr *rights = CMSG_FIRSTHDR(&header);
    *rights = (struct cmsghdr){
        .cmsg_len = CMSG_LEN(sizeof fd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(rights), &fd, sizeof fd);
    if (fd < 0)
        header.msg_controllen = 0;
    if (sendmsg(process->socket, &header, MSG_NOSIGNAL) < 0)
        return wb_fail_errno(errno, "cannot reach the helper process");
    return WB_OK;
}

wb_status wb_helper_process_await_outcome(wb_helper_process *process)
{
    struct pollfd answer = {process->socket, POLLIN, 0};
    for (int slices = 0; slices < ANSWER_SLICES && !answer.revents && !process->ended;)
        slices += poll(&answer, 1, SLICE_MS) == 0;
    wb_outcome outcome;
    if (recv(process->socket, &outcome, sizeof outcome, MSG_DONTWAIT) == sizeof outcome)
        return wb_outcome_get(&outcome);
    /* A late answer would be taken for the next request's. */
    wb_helper_process_hang_up(process);
    wb_helper_process_await_end(process);
    return wb_helper_process_status(process);
}

void wb_helper_process_hang_up(wb_helper_process *process)
{
    if (process->has_keeper)
        shutdown(process->socket, SHUT_RDWR); /* a forked child may have a copy of it */
}

void wb_helper_process_await_end(wb_helper_process *process)
{
    if (!process->has_keeper)
        return;
    for (int naps = 0; !process->ended && naps < END_SLICES * SLICE_MS; naps++)
        wb_sleep_us(1000);
    const bool by_itself = process->ended;
    if (!by_itself)
        kill(process->pid, SIGKILL);
    pthread_join(process->keeper, NULL);
    close(process->socket);
    process->has_keeper = false;
    process->ended_well = by_itself && process->wait_status == 0;
}
