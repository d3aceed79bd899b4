#include "support/silence.h"

#include <linux/filter.h>
#include <linux/sockios.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "bootstrap/internal.h"
#include "comm/comm.h"
#include "support/cmocka_all.h"

static bool silence(int fd, bool silent)
{
    struct sock_filter keep_bytes = BPF_STMT(BPF_RET | BPF_K, silent ? 0 : UINT32_MAX);
    const struct sock_fprog filter = {1, &keep_bytes};
    const int probes = !silent;
    return fd < 0 || (!setsockopt(fd, SOL_SOCKET, SO_ATTACH_FILTER, &filter, sizeof filter) &&
                      !setsockopt(fd, SOL_SOCKET, SO_KEEPALIVE, &probes, sizeof probes));
}

void skip_unless_sockets_can_be_silenced(void)
{
    int ends[2];
    char byte = 0;
    assert_int_equal(socketpair(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK, 0, ends), 0);
    const bool drops =
        silence(ends[0], true) && write(ends[1], &byte, 1) == 1 && read(ends[0], &byte, 1) < 0;
    close(ends[0]);
    close(ends[1]);
    if (drops)
        return;
    print_message("This test needs a kernel with socket filters.\n");
    skip();
}

/* The filter drops only what comes in. A ping that is left unacknowledged would be sent again and
 * again, and so show the peer a living host for some seconds more. */
static void fall_quiet(const wb_bootstrap *b, wb_connection *c)
{
    c->pinged_at = b->awake_ms;
    int unacknowledged = 0;
    for (int tries = 0; tries < 200 && !ioctl(c->fd, SIOCOUTQ, &unacknowledged) && unacknowledged;
         tries++)
        usleep(1000);
}

bool silence_bootstrap(wb_bootstrap *b, bool silent)
{
    pthread_mutex_lock(&b->lock);
    bool done = silence(b->listeners[WB_LISTENER_MESSAGES], silent) &&
                silence(b->listeners[WB_LISTENER_NEIGHBOURS], silent);
    for (wb_connection *c = b->connections; c; c = c->next) {
        if (silent)
            fall_quiet(b, c);
        done &= silence(c->fd, silent);
    }
    pthread_mutex_unlock(&b->lock);
    return done;
}

bool silence_links_to(wb_bootstrap *b, int peer)
{
    bool done = true;
    pthread_mutex_lock(&b->lock);
    for (wb_connection *c = NULL; wb_next_open(b, WB_ROLE_NEIGHBOUR, &c);)
        done &= c->peer != peer || silence(c->fd, true);
    pthread_mutex_unlock(&b->lock);
    return done;
}

bool silence_comm(wb_comm *comm, bool silent)
{
    return silence_bootstrap(comm->job.bootstrap, silent);
}
