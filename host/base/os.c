#include "base/os.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <time.h>
#include <unistd.h>

#include "base/error.h"

int64_t wb_now_us(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

int64_t wb_now_ms(void)
{
    return wb_now_us() / 1000;
}

void wb_sleep_us(int64_t microseconds)
{
    const struct timespec span = {microseconds / 1000000, microseconds % 1000000 * 1000};
    nanosleep(&span, NULL);
}

static bool is_exiting_thread(pid_t process, const char *thread)
{
    enum { PF_EXITING = 4 }; /* the kernel's flag, as proc(5) shows it */
    char path[64], line[256] = "";
    snprintf(path, sizeof path, "/proc/%d/task/%.16s/stat", (int)process, thread);
    FILE *file = fopen(path, "re");
    if (!file)
        return errno == EMFILE || errno == ENFILE;
    const char *field = fread(line, 1, sizeof line - 1, file) ? strrchr(line, ')') : NULL;
    fclose(file);
    if (!field || strchr("ZX", field[2]))
        return false;
    for (int skipped = 0; field && skipped < 7; skipped++) /* on to the flags */
        field = strchr(field + 1, ' ');
    return field && strtoul(field, NULL, 10) & PF_EXITING;
}

bool wb_is_exiting(pid_t process)
{
    char path[32];
    snprintf(path, sizeof path, "/proc/%d/task", (int)process);
    DIR *threads = opendir(path);
    if (!threads) /* without a descriptor there is no telling yet */
        return errno == EMFILE || errno == ENFILE;
    bool exiting = false;
    for (const struct dirent *each; !exiting && (each = readdir(threads));)
        exiting = *each->d_name != '.' && is_exiting_thread(process, each->d_name);
    closedir(threads);
    return exiting;
}

bool wb_is_out_of_descriptors(void)
{
    const int spare = open("/", O_PATH | O_CLOEXEC);
    if (spare < 0)
        return errno == EMFILE;
    close(spare);
    return false;
}

wb_status wb_random(void *data, size_t bytes)
{
    while (getrandom(data, bytes, 0) < 0)
        if (errno != EINTR)
            return wb_fail_errno(errno, "cannot get random bytes");
    return WB_OK;
}

uint64_t wb_hash(uint64_t seed, const void *data, size_t bytes)
{
    uint64_t hash = seed ^ 0xcbf29ce484222325;
    for (size_t i = 0; i < bytes; i++) {
        hash = (hash ^ ((const unsigned char *)data)[i]) * 0x9e3779b97f4a7c15;
        hash ^= hash >> 29;
    }
    return hash;
}

uint64_t wb_hash_text(uint64_t hash, const char *text)
{
    for (; *text; text++)
        hash = (hash ^ (unsigned char)*text) * 0x100000001b3u;
    return hash;
}

uint64_t wb_kernel_id(void)
{
    char kernel[256] = "";
    FILE *file = fopen("/proc/sys/kernel/random/boot_id", "re");
    if (!file || !fgets(kernel, sizeof kernel, file))
        gethostname(kernel, sizeof kernel - 1);
    if (file)
        fclose(file);
    return wb_hash(0, kernel, strlen(kernel));
}

static uint64_t process_salt;

static void draw_process_salt(void)
{
    if (getrandom(&process_salt, sizeof process_salt, 0) != sizeof process_salt)
        process_salt = (uint64_t)wb_now_us() << 22;
}

uint64_t wb_process_id(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, draw_process_salt);
    return process_salt ^ (uint64_t)getpid();
}

/* A signal that the caller has blocked already stays the caller's to take. */
sigset_t wb_hold_write_signals(void)
{
    sigset_t held, callers;
    sigemptyset(&held);
    sigaddset(&held, SIGPIPE);
    sigaddset(&held, SIGXFSZ);
    pthread_sigmask(SIG_BLOCK, &held, &callers);
    if (sigismember(&callers, SIGPIPE))
        sigdelset(&held, SIGPIPE);
    if (sigismember(&callers, SIGXFSZ))
        sigdelset(&held, SIGXFSZ);
    return held;
}

void wb_discard_write_signals(const sigset_t *held)
{
    while (sigtimedwait(held, NULL, &(struct timespec){0, 0}) > 0) {
    }
    pthread_sigmask(SIG_UNBLOCK, held, NULL);
}

wb_status wb_thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *arg)
{
    sigset_t all, callers;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &callers);
    const int error = pthread_create(thread, NULL, run, arg);
    pthread_sigmask(SIG_SETMASK, &callers, NULL);
    if (error)
        return wb_fail_errno(error, "cannot start the thread %s", name);
    pthread_setname_np(*thread, name);
    return WB_OK;
}
