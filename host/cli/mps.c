#include "cli/mps.h"

#include <fcntl.h>
#include <ftw.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/os.h"
#include "cli/cli.h"
#include "cli/process.h"

#define CONTROL "nvidia-cuda-mps-control"

enum { CONTROL_TIMEOUT_MS = 10000, DAEMON_EXIT_MS = 2000, MAX_TMPDIR_BYTES = 48 };

/* Returns -1, with errno, if it could not be run. */
static pid_t start_control(char *argument, const char *input)
{
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0)
        return -1;
    const bool written = write(ends[1], input, strlen(input)) >= 0;
    close(ends[1]);
    char *const argv[] = {CONTROL, argument, NULL};
    const pid_t pid = written ? process_start(argv, ends[0], true) : -1;
    close(ends[0]);
    return pid;
}

static bool await_control(pid_t pid, const char *purpose)
{
    const int64_t deadline = wb_now_ms() + CONTROL_TIMEOUT_MS;
    int how = 0;
    while (waitpid(pid, &how, WNOHANG) == 0) {
        if (wb_now_ms() >= deadline) {
            complain("cannot %s MPS: " CONTROL " took over %d ms", purpose, CONTROL_TIMEOUT_MS);
            kill(pid, SIGKILL);
            return false;
        }
        wb_sleep_us(PROCESS_POLL_US);
    }
    if (how != 0)
        complain("cannot %s MPS: " CONTROL " ended with status %d", purpose,
                 process_exit_status(how));
    return how == 0;
}

bool mps_start(mps_daemon *mps)
{
    /* The daemon's sockets go in the folder, and a socket's path is short. */
    const char *parent = getenv("TMPDIR");
    if (!parent || *parent != '/' || strlen(parent) > MAX_TMPDIR_BYTES)
        parent = "/tmp";
    snprintf(mps->folder, sizeof mps->folder, "%s/warpbell-mps-XXXXXX", parent);
    if (!mkdtemp(mps->folder)) {
        complain("cannot make a folder for MPS in %s: %s", parent, strerror(errno));
        mps->folder[0] = '\0';
        return false;
    }
    const bool pointed = setenv("CUDA_MPS_PIPE_DIRECTORY", mps->folder, 1) == 0 &&
                         setenv("CUDA_MPS_LOG_DIRECTORY", mps->folder, 1) == 0;
    const pid_t control = pointed ? start_control("-d", "") : -1;
    if (control < 0) {
        complain("--mps needs " CONTROL ", which comes with the NVIDIA driver: %s",
                 errno == ENOENT ? "it is not on PATH" : strerror(errno));
        return false;
    }
    mps->may_be_running = true;
    return await_control(control, "start");
}

static int remove_entry(const char *path, const struct stat *info, int type, struct FTW *place)
{
    (void)info, (void)type, (void)place;
    return remove(path) != 0 && errno != ENOENT;
}

void mps_stop(mps_daemon *mps)
{
    if (mps->may_be_running) {
        const pid_t control = start_control(NULL, "quit\n");
        if (control < 0)
            complain("cannot stop MPS: " CONTROL ": %s", strerror(errno));
        const bool quitting = control > 0 && await_control(control, "stop");
        process_end_descendants(NULL, quitting ? DAEMON_EXIT_MS : 0);
    }
    if (mps->folder[0] && nftw(mps->folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS) != 0 &&
        errno != ENOENT)
        complain("cannot remove %s: %s", mps->folder, strerror(errno));
}
