#include "bootstrap/trial.h"

#include <errno.h>
#include <poll.h>

#include "base/os.h"
#include "bootstrap/sockets.h"

enum { RUNNERS_UP_MS = 200 }; /* enough for an address that has yet to be resolved by ARP */

static void finish(wb_trial *trial, struct pollfd *pending, int error)
{
    const struct linger at_once = {1, 0};
    trial->error = error;
    if (!error && wb_address_of_socket(pending->fd, &trial->source) != WB_OK)
        trial->error = errno;
    setsockopt(pending->fd, SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
    wb_socket_close(pending->fd);
    pending->fd = -1;
}

static void start(wb_trial *trial, struct pollfd *pending)
{
    *pending = (struct pollfd){wb_socket_open(trial->target.any.sa_family), POLLOUT, 0};
    if (pending->fd < 0)
        trial->error = errno;
    else if (connect(pending->fd, &trial->target.any, wb_address_bytes(&trial->target)) &&
             errno != EINPROGRESS)
        finish(trial, pending, errno);
}

static int error_of(int fd)
{
    int error;
    socklen_t bytes = sizeof error;
    return getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &bytes) ? errno : error;
}

void wb_trials_run(wb_trial *trials, int count, int patience_ms)
{
    struct pollfd pending[WB_MAX_TRIALS];
    int64_t until = wb_now_ms() + patience_ms;
    int left = 0;
    for (int i = 0; i < count; i++) {
        start(&trials[i], &pending[i]);
        left += pending[i].fd >= 0;
    }
    for (int64_t wait_ms; left && (wait_ms = until - wb_now_ms()) > 0;) {
        if (poll(pending, (nfds_t)count, (int)wait_ms) <= 0)
            continue;
        for (int i = 0; i < count; i++) {
            if (pending[i].fd < 0 || !pending[i].revents)
                continue;
            finish(&trials[i], &pending[i], error_of(pending[i].fd));
            left--;
            if (!trials[i].error && wb_now_ms() + RUNNERS_UP_MS < until)
                until = wb_now_ms() + RUNNERS_UP_MS;
        }
    }
    for (int i = 0; i < count; i++)
        if (pending[i].fd >= 0)
            finish(&trials[i], &pending[i], ETIMEDOUT);
}
