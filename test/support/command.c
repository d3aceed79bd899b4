#include "command.h"

#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { POLL_US = 2000 };

/* Not the library's clock, which the shared library hides. */
static int64_t now_ms(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static bool names_variable(const char *const *env, const char *assignment)
{
    const size_t length = strcspn(assignment, "=");
    for (; env && *env; env++)
        if (strcspn(*env, "=") == length && strncmp(*env, assignment, length) == 0)
            return true;
    return false;
}

static const char **changed_environment(const char *const *env)
{
    size_t count = 1;
    for (char **entry = environ; entry && *entry; entry++)
        count++;
    for (const char *const *entry = env; entry && *entry; entry++)
        count++;
    const char **merged = calloc(count, sizeof *merged), **next = merged;
    if (!merged)
        abort();
    for (char **entry = environ; entry && *entry; entry++)
        if (!names_variable(env, *entry))
            *next++ = *entry;
    for (; env && *env; env++)
        if (strchr(*env, '=') && !names_variable(env + 1, *env))
            *next++ = *env;
    return merged;
}

/* A file, unlike a pipe, never makes the program wait for us. */
static int open_capture(void)
{
    const int fd = memfd_create("capture", MFD_CLOEXEC);
    if (fd < 0 || fcntl(fd, F_SETFL, O_APPEND) != 0)
        abort();
    return fd;
}

static void read_capture(int fd, char text[COMMAND_OUTPUT_BYTES])
{
    const ssize_t length = pread(fd, text, COMMAND_OUTPUT_BYTES - 1, 0);
    text[length > 0 ? length : 0] = '\0';
}

void command_start(command *c, const char *const *argv, const char *const *env, const char *input)
{
    *c = (command){.out_fd = open_capture(), .err_fd = open_capture()};
    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_adddup2(&files, c->out_fd, STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&files, c->err_fd, STDERR_FILENO);
    posix_spawn_file_actions_addopen(&files, STDIN_FILENO, input ? input : "/dev/null", O_RDONLY,
                                     0);

    /* A shell starts background jobs with some signals ignored, and children inherit that. */
    sigset_t all;
    sigfillset(&all);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigdefault(&attributes, &all);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGDEF);

    const char **merged = changed_environment(env);
    const int error = posix_spawnp(&c->pid, argv[0], &files, &attributes, (char *const *)argv,
                                   (char *const *)merged);
    if (error) {
        c->status = COMMAND_NOT_STARTED;
        dprintf(c->err_fd, "cannot run %s: %s\n", argv[0], strerror(error));
    }
    free(merged);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&files);
}

bool command_await_output(command *c, const char *text, int timeout_ms)
{
    for (const int64_t deadline = now_ms() + timeout_ms; now_ms() < deadline; usleep(POLL_US)) {
        read_capture(c->out_fd, c->out);
        if (strstr(c->out, text))
            return true;
    }
    return false;
}

static int await_exit(pid_t pid, int timeout_ms)
{
    for (const int64_t deadline = now_ms() + timeout_ms; now_ms() < deadline; usleep(POLL_US)) {
        int how;
        if (waitpid(pid, &how, WNOHANG) == pid)
            return WIFEXITED(how) ? WEXITSTATUS(how) : 128 + WTERMSIG(how);
    }
    kill(-pid, SIGKILL);
    waitpid(pid, NULL, 0);
    return COMMAND_TIMED_OUT;
}

int command_finish(command *c, int timeout_ms)
{
    if (c->status != COMMAND_NOT_STARTED)
        c->status = await_exit(c->pid, timeout_ms);
    read_capture(c->out_fd, c->out);
    read_capture(c->err_fd, c->err);
    close(c->out_fd);
    close(c->err_fd);
    return c->status;
}

int command_run(command *c, const char *const *argv, const char *const *env, int timeout_ms)
{
    command_start(c, argv, env, NULL);
    return command_finish(c, timeout_ms);
}

const char *build_path(char path[PATH_MAX], const char *relative)
{
    char self[PATH_MAX] = "";
    const char *name = readlink("/proc/self/exe", self, PATH_MAX - 1) > 0 ? strrchr(self, '/') : 0;
    if (!name ||
        snprintf(path, PATH_MAX, "%.*s/../%s", (int)(name - self), self, relative) >= PATH_MAX)
        abort();
    return path;
}
