#include "cli/process.h"

#include <dirent.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/os.h"
#include "cli/cli.h"

enum { TERM_GRACE_MS = 2000, KILL_GRACE_MS = 10000, MAX_ANCESTORS = 1000 };

static void exec_child(char *const *argv, int input, bool detached, pid_t parent)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != parent || (detached && setsid() < 0) || dup2(input, STDIN_FILENO) < 0)
        return;
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    execvp(argv[0], argv);
}

pid_t process_start(char *const *argv, int input, bool detached)
{
    int report[2]; /* closed by a successful exec; otherwise it carries errno */
    if (pipe2(report, O_CLOEXEC) != 0)
        return -1;
    const pid_t parent = getpid();
    pid_t child = fork();
    if (child == 0) {
        exec_child(argv, input, detached, parent);
        _exit(write(report[1], &errno, sizeof errno) < 0 ? 1 : 127);
    }
    int error = errno;
    close(report[1]);
    if (child > 0 && read(report[0], &error, sizeof error) > 0) {
        waitpid(child, NULL, 0);
        child = -1;
    }
    close(report[0]);
    errno = error;
    return child;
}

int process_exit_status(int how)
{
    return WIFEXITED(how) ? WEXITSTATUS(how) : 128 + WTERMSIG(how);
}

/* 0 once the process is gone. */
static pid_t parent_of(pid_t pid)
{
    char path[32], line[256] = "";
    snprintf(path, sizeof path, "/proc/%d/stat", pid);
    const int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return 0;
    /* "pid (name) S parent ...", where the name may hold any character */
    const char *name_end = read(fd, line, sizeof line - 1) > 0 ? strrchr(line, ')') : NULL;
    close(fd);
    return name_end ? (pid_t)strtol(name_end + strlen(") S "), NULL, 10) : 0;
}

static bool is_listed(const process_list *list, pid_t pid)
{
    for (int i = 0; list && i < list->count; i++)
        if (list->pids[i] == pid)
            return true;
    return false;
}

static bool descends_from(pid_t ancestor, pid_t pid, const process_list *spared)
{
    for (int step = 0; step < MAX_ANCESTORS && pid > 1 && !is_listed(spared, pid); step++) {
        pid = parent_of(pid);
        if (pid == ancestor)
            return true;
    }
    return false;
}

/* Another PID namespace's /proc would have us signal strangers. */
static bool proc_is_ours(void)
{
    char self[16] = "";
    return readlink("/proc/self", self, sizeof self - 1) > 0 && strtol(self, NULL, 10) == getpid();
}

void process_list_descendants(const process_list *spared, process_list *found)
{
    found->count = 0;
    DIR *proc = proc_is_ours() ? opendir("/proc") : NULL;
    if (!proc)
        return;
    const pid_t self = getpid();
    for (const struct dirent *entry; (entry = readdir(proc));) {
        const pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
        if (found->count < (int)WB_COUNT(found->pids) && descends_from(self, pid, spared))
            found->pids[found->count++] = pid;
    }
    closedir(proc);
}

/* Sends `signal_number` (0 for none) and waits. Returns how many are left. */
static int signal_and_wait(const process_list *spared, int signal_number, int timeout_ms)
{
    static process_list left;
    const int64_t deadline = wb_now_ms() + timeout_ms;
    for (bool first = true;; first = false) {
        while (waitpid(-1, NULL, WNOHANG) > 0)
            continue;
        process_list_descendants(spared, &left);
        if (first || signal_number == SIGKILL) /* KILL again, for children born meanwhile */
            for (int i = 0; i < left.count; i++)
                kill(left.pids[i], signal_number);
        if (left.count == 0 || wb_now_ms() >= deadline)
            return left.count;
        wb_sleep_us(PROCESS_POLL_US);
    }
}

void process_end_descendants(const process_list *spared, int grace_ms)
{
    if (!signal_and_wait(spared, 0, grace_ms))
        return;
    complain("ending the processes that are left");
    if (signal_and_wait(spared, SIGTERM, TERM_GRACE_MS) &&
        signal_and_wait(spared, SIGKILL, KILL_GRACE_MS))
        complain("leaving behind processes that outlive SIGKILL");
}
