/* Whether a peer's host lives. Its kernel answers keepalive probes, and sends its own, whatever
 * its process does, so a stopped rank is not taken for a dead one.
 *
 * Keepalive alone pauses while data waits to be sent or acknowledged, and TCP_USER_TIMEOUT would
 * end a connection whose stopped reader has let its window fill. So neighbours count the segments
 * that arrive: behind a full window, those are the stopped end's own probes. */
#include <linux/tcp.h>

#include "bootstrap/internal.h"

enum {
    MISSED_HEARTBEATS = 5,
    SHORTEST_SILENCE_MS = 3000, /* the kernel probes at most once a second */
    LONGEST_INTERVAL_S = 32767, /* the kernel's limit */
    STATE_SYN_SENT = 2          /* <netinet/tcp.h> names it, but lacks tcpi_segs_in */
};

int64_t wb_keepalive_silence_limit_ms(int64_t heartbeat_ms)
{
    const int64_t limit_ms = MISSED_HEARTBEATS * heartbeat_ms;
    return limit_ms > SHORTEST_SILENCE_MS ? limit_ms : SHORTEST_SILENCE_MS;
}

void wb_keepalive_start(int fd, int heartbeat_ms)
{
    const int on = 1, seconds = heartbeat_ms < 1000 ? 1 : heartbeat_ms / 1000;
    const int interval = seconds < LONGEST_INTERVAL_S ? seconds : LONGEST_INTERVAL_S;
    const int probes = (int)(wb_keepalive_silence_limit_ms(heartbeat_ms) / 1000 / interval);
    setsockopt(fd, IPPROTO_TCP, TCP_KEEPIDLE, &interval, sizeof interval);
    setsockopt(fd, IPPROTO_TCP, TCP_KEEPINTVL, &interval, sizeof interval);
    setsockopt(fd, IPPROTO_TCP, TCP_KEEPCNT, &probes, sizeof probes);
    setsockopt(fd, SOL_SOCKET, SO_KEEPALIVE, &on, sizeof on);
}

bool wb_keepalive_has_heard(wb_connection *c)
{
    struct tcp_info info = {0};
    socklen_t bytes = sizeof info;
    getsockopt(c->fd, IPPROTO_TCP, TCP_INFO, &info, &bytes);
    if (!info.tcpi_segs_in) /* a sandbox's kernel may not count, which leaves keepalive to judge */
        return info.tcpi_state != STATE_SYN_SENT;
    const bool heard = info.tcpi_segs_in != c->segments;
    c->segments = info.tcpi_segs_in;
    return heard;
}
