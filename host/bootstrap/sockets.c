#include "bootstrap/sockets.h"

#include <errno.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

/* fork takes this lock too, so a child sees no socket that is open but not yet listed. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static bool *is_ours; /* for each descriptor below `capacity` */
static size_t capacity;

static void lock_list(void)
{
    pthread_mutex_lock(&lock);
}

static void unlock_list(void)
{
    pthread_mutex_unlock(&lock);
}

static void close_all_in_child(void)
{
    for (size_t fd = 0; fd < capacity; fd++) {
        if (is_ours[fd])
            close((int)fd);
        is_ours[fd] = false;
    }
    unlock_list();
}

__attribute__((constructor)) static void watch_for_forks(void)
{
    pthread_atfork(lock_list, unlock_list, close_all_in_child);
}

static int list(int fd)
{
    if (fd < 0)
        return fd;
    if ((size_t)fd >= capacity) {
        const size_t wider = 2 * (size_t)fd + 1024;
        bool *grown = realloc(is_ours, wider * sizeof *grown);
        if (!grown) {
            close(fd);
            errno = ENOMEM;
            return -1;
        }
        memset(grown + capacity, 0, (wider - capacity) * sizeof *grown);
        is_ours = grown;
        capacity = wider;
    }
    is_ours[fd] = true;
    return fd;
}

int wb_socket_open(int family)
{
    lock_list();
    const int fd = list(socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    unlock_list();
    return fd;
}

int wb_socket_accept(int listener)
{
    lock_list();
    const int fd = list(accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC));
    unlock_list();
    return fd;
}

void wb_socket_close(int fd)
{
    lock_list();
    if ((size_t)fd < capacity)
        is_ours[fd] = false;
    close(fd);
    unlock_list();
}
