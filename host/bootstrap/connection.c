/* Frames over non-blocking sockets. */
#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "bootstrap/internal.h"

enum { LARGEST_GREETING = 4096 }; /* a join or a refusal, of any version */

wb_frame *wb_frame_new(wb_bootstrap *b, wb_frame_type type, uint64_t number, const void *payload,
                       size_t bytes)
{
    wb_frame *frame = calloc(1, sizeof *frame + bytes + 1);
    if (!frame) {
        wb_bootstrap_give_up(
            b, wb_fail(WB_ERR_NOMEM, "out of host memory for a %zu-byte message", bytes));
        return NULL;
    }
    frame->references = 1;
    frame->header = (wb_frame_header){type, (uint32_t)b->rank, number, bytes};
    if (payload)
        memcpy(frame->payload, payload, bytes);
    return frame;
}

wb_frame *wb_frame_keep(wb_frame *frame)
{
    frame->references++;
    return frame;
}

void wb_frame_drop(wb_frame *frame)
{
    if (frame && --frame->references == 0)
        free(frame);
}

void wb_frames_push(wb_bootstrap *b, wb_frame_queue *queue, wb_frame *frame)
{
    wb_frame_node *node = frame ? malloc(sizeof *node) : NULL;
    if (!node) {
        wb_bootstrap_give_up(b, wb_fail_nomem("a message"));
        return;
    }
    *node = (wb_frame_node){NULL, wb_frame_keep(frame)};
    *(queue->first ? &queue->last->next : &queue->first) = node;
    queue->last = node;
}

wb_frame *wb_frames_take(wb_frame_queue *queue, wb_frame_node *previous)
{
    wb_frame_node **at = previous ? &previous->next : &queue->first, *node = *at;
    wb_frame *frame = node->frame;
    *at = node->next;
    if (queue->last == node)
        queue->last = previous;
    free(node);
    return frame;
}

void wb_frames_clear(wb_frame_queue *queue)
{
    while (queue->first)
        wb_frame_drop(wb_frames_take(queue, NULL));
}

bool wb_listener_is_unix(const wb_bootstrap *b, wb_listener listener)
{
    return listener == WB_LISTENER_UNIX ||
           (listener == WB_LISTENER_RENDEZVOUS && b->rendezvous.unix_name);
}

/* Owns `fd` from here on. A failure leaves errno set. */
wb_connection *wb_connection_add(wb_bootstrap *b, int fd, wb_role role, wb_listener listener,
                                 int peer)
{
    const int on = 1;
    if (!wb_listener_is_unix(b, listener)) {
        setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
        wb_keepalive_start(fd, b->heartbeat_ms);
    }
    wb_connection *c = malloc(sizeof *c);
    /* These Unix connections carry one small frame each way, so a write never waits. */
    const uint32_t room = listener == WB_LISTENER_UNIX ? 0 : EPOLLOUT;
    struct epoll_event event = {EPOLLIN | room | EPOLLET, {.ptr = c}};
    if (!c || epoll_ctl(b->epoll, EPOLL_CTL_ADD, fd, &event)) {
        free(c);
        wb_socket_close(fd);
        errno = ENOMEM;
        return NULL;
    }
    *c = (wb_connection){.next = b->connections,
                         .fd = fd,
                         .role = role,
                         .listener = listener,
                         .peer = peer,
                         .received_fd = -1,
                         .heard_at = b->awake_ms,
                         /* No handshake: both ends are this user's, so a fetch shows the secret. */
                         .trusted = listener == WB_LISTENER_UNIX,
                         .awaited = WB_FRAME_HELLO};
    b->connections = c;
    return c;
}

bool wb_socket_is_same_user(int fd)
{
    struct ucred peer;
    socklen_t bytes = sizeof peer;
    return !getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &bytes) && peer.uid == geteuid();
}

/* Returns NULL, with errno set, only if there is no socket to be had. If the peer cannot be
 * reached the connection ends, now or later, with its `error` set. */
wb_connection *wb_connection_dial(wb_bootstrap *b, wb_role role, wb_listener listener, int peer)
{
    wb_address tcp = listener == WB_LISTENER_RENDEZVOUS ? b->dialled_rendezvous
                                                        : b->directory->contacts[peer].address;
    if (listener == WB_LISTENER_NEIGHBOURS)
        *wb_address_port(&tcp) = (in_port_t)b->directory->contacts[peer].neighbour_port;
    const struct sockaddr *target = &tcp.any;
    socklen_t bytes = wb_address_bytes(&tcp);
    struct sockaddr_un local;
    if (wb_listener_is_unix(b, listener)) {
        bytes = wb_unix_address(listener == WB_LISTENER_RENDEZVOUS
                                    ? b->rendezvous.unix_name
                                    : b->directory->contacts[peer].unix_name,
                                &local);
        target = (const struct sockaddr *)&local;
    }
    const int fd = wb_socket_open(target->sa_family);
    if (fd < 0)
        return NULL;
    int error = connect(fd, target, bytes) && errno != EINPROGRESS ? errno : 0;
    if (!error && wb_listener_is_unix(b, listener) && !wb_socket_is_same_user(fd))
        error = EACCES;
    wb_connection *c = wb_connection_add(b, fd, role, listener, peer);
    if (c && error) {
        c->error = error;
        wb_connection_close(b, c);
    } else if (c && !c->trusted) {
        wb_handshake_start(b, c);
    }
    return c;
}

/* A failed write does not close the connection: the peer's last frames may still be unread. */
void wb_connection_flush(wb_bootstrap *b, wb_connection *c)
{
    while (c->handshake.first || (c->trusted && c->outgoing.first)) {
        wb_frame_queue *queue = c->handshake.first ? &c->handshake : &c->outgoing;
        const wb_frame *frame = queue->first->frame;
        const size_t total = sizeof frame->header + frame->header.bytes;
        const char *start = (const char *)frame + offsetof(wb_frame, header);
        const ssize_t sent =
            send(c->fd, start + c->bytes_written, total - c->bytes_written, MSG_NOSIGNAL);
        if (sent < 0) {
            if (errno != EAGAIN && !c->error)
                c->error = errno;
            return;
        }
        c->wrote_at = b->awake_ms;
        c->bytes_written += (size_t)sent;
        if (c->bytes_written == total) {
            c->bytes_written = 0;
            wb_frame_drop(wb_frames_take(queue, NULL));
        }
    }
}

void wb_connection_send(wb_bootstrap *b, wb_connection *c, wb_frame *frame)
{
    if (c->fd < 0)
        return;
    wb_frames_push(b, &c->outgoing, frame);
    wb_connection_flush(b, c);
}

void wb_connection_say(wb_bootstrap *b, wb_connection *c, wb_frame_type type, uint64_t number)
{
    wb_frame *frame = wb_frame_new(b, type, number, NULL, 0);
    wb_connection_send(b, c, frame);
    wb_frame_drop(frame); /* NOLINT(clang-analyzer-unix.Malloc): it does not count references */
}

static ssize_t receive(wb_connection *c, void *data, size_t bytes)
{
    if (c->listener != WB_LISTENER_UNIX || c->role != WB_ROLE_OUTBOUND || c->received_fd >= 0)
        return recv(c->fd, data, bytes, 0);
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
    struct msghdr message = {.msg_iov = &(struct iovec){data, bytes},
                             .msg_iovlen = 1,
                             .msg_control = control,
                             .msg_controllen = sizeof control};
    const ssize_t got = recvmsg(c->fd, &message, MSG_CMSG_CLOEXEC);
    const struct cmsghdr *rights = got > 0 ? CMSG_FIRSTHDR(&message) : NULL;
    if (rights && rights->cmsg_type == SCM_RIGHTS && rights->cmsg_len >= CMSG_LEN(sizeof(int)))
        memcpy(&c->received_fd, CMSG_DATA(rights), sizeof(int));
    return got;
}

static size_t largest_payload(const wb_bootstrap *b, uint32_t type)
{
    switch (type) {
    case WB_FRAME_JOIN:
    case WB_FRAME_REFUSAL:
        return LARGEST_GREETING;
    case WB_FRAME_WELCOME:
        return sizeof(wb_directory) + (size_t)b->nranks * sizeof(wb_contact);
    case WB_FRAME_ENTRY:
        return wb_rounds_largest_entry(b);
    case WB_FRAME_VERDICT:
        return wb_rounds_largest_verdict();
    case WB_FRAME_ROLL:
        return (size_t)b->nranks * sizeof *b->roll;
    case WB_FRAME_MESSAGE:
        return WB_MAX_MESSAGE_BYTES;
    case WB_FRAME_FETCH:
        return sizeof(wb_secret);
    default:
        return 0;
    }
}

/* A refusal's status and a neighbour's heartbeat_ms are positive ints. */
static bool number_is_possible(const wb_frame_header *header)
{
    if (header->type != WB_FRAME_REFUSAL && header->type != WB_FRAME_NEIGHBOUR)
        return true;
    return header->number > 0 && header->number <= INT32_MAX;
}

static bool header_is_expected(const wb_bootstrap *b, const wb_connection *c)
{
    const wb_frame_header *header = &c->header;
    if (!c->trusted && header->type == WB_FRAME_DENIAL)
        return c->awaited == WB_FRAME_CHALLENGE && header->bytes == 0;
    if (!c->trusted)
        return header->type == c->awaited && header->bytes == sizeof(wb_handshake_step);
    if (header->bytes > largest_payload(b, header->type) || !number_is_possible(header))
        return false;
    if (c->listener == WB_LISTENER_UNIX)
        return header->type == (c->role == WB_ROLE_OUTBOUND ? WB_FRAME_REPLY : WB_FRAME_FETCH);
    if (c->listener != WB_LISTENER_RENDEZVOUS)
        return header->type > WB_FRAME_WELCOME && header->rank < (uint32_t)b->nranks;
    if (c->role == WB_ROLE_OUTBOUND)
        return header->type > WB_FRAME_JOIN && header->type <= WB_FRAME_WELCOME;
    return header->type == WB_FRAME_JOIN;
}

/* The next whole frame, or NULL. Nothing is allocated until a header has shown a type that may come
 * now and a size that the type allows. */
wb_frame *wb_connection_read(wb_bootstrap *b, wb_connection *c, bool *ended)
{
    for (;;) {
        char *part = c->incoming ? c->incoming->payload : (char *)&c->header;
        const size_t total = c->incoming ? c->header.bytes : sizeof c->header;
        while (c->bytes_read < total) {
            const ssize_t got = receive(c, part + c->bytes_read, total - c->bytes_read);
            if (got <= 0) {
                *ended = got == 0 || errno != EAGAIN;
                if (*ended && got < 0 && !c->error)
                    c->error = errno;
                return NULL;
            }
            c->bytes_read += (size_t)got;
            c->heard_at = b->awake_ms;
        }
        c->bytes_read = 0;
        wb_frame *frame = c->incoming;
        c->incoming = NULL;
        if (frame)
            return frame;
        if (header_is_expected(b, c))
            c->incoming = wb_frame_new(b, WB_FRAME_JOIN, 0, NULL, c->header.bytes);
        if (!c->incoming) {
            *ended = true;
            return NULL;
        }
        c->incoming->header = c->header;
    }
}

void wb_connection_close(wb_bootstrap *b, wb_connection *c)
{
    if (c->fd < 0)
        return;
    epoll_ctl(b->epoll, EPOLL_CTL_DEL, c->fd, NULL); /* a child may not have closed its copy yet */
    wb_socket_close(c->fd);
    c->fd = -1;
    wb_frames_clear(&c->handshake);
    wb_frames_clear(&c->outgoing);
    wb_messages_drop_uncommitted(b, c);
}

/* Closes with a reset, which discards unsent data but leaves no port in TIME_WAIT. */
void wb_connection_reset(wb_bootstrap *b, wb_connection *c)
{
    const struct linger at_once = {1, 0};
    if (c->fd >= 0)
        setsockopt(c->fd, SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
    wb_connection_close(b, c);
}

void wb_connections_sweep(wb_bootstrap *b)
{
    for (wb_connection **at = &b->connections; *at;) {
        wb_connection *c = *at;
        if (c->fd >= 0 || c->held) {
            at = &c->next;
            continue;
        }
        *at = c->next;
        if (c->received_fd >= 0)
            close(c->received_fd);
        wb_frame_drop(c->incoming);
        wb_frame_drop(c->reply);
        free(c);
    }
}
