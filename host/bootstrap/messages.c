/* Messages and descriptors. Each takes a short connection of its own, so no third rank is involved,
 * and is answered by the peer's thread before the next one starts, which keeps them in order.
 *
 * A message takes its place in the mailbox as it arrives, but counts only once the sender has read
 * the answer and committed it. So the sender alone decides whether a send succeeds. */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#include "bootstrap/internal.h"

enum { RETRY_MS = 10 };

typedef struct wb_offer {
    struct wb_offer *next;
    uint64_t key;
    int fd;
} wb_offer;

static wb_status check_peer(const wb_bootstrap *b, const char *what, int peer)
{
    if (peer < 0 || peer >= b->nranks)
        return wb_fail(WB_ERR_ARG, "%s: there is no rank %d among %d", what, peer, b->nranks);
    WB_TRY(wb_outcome_get(&b->failure));
    if (b->unsettled && !b->ballot_is_open &&
        b->culprit >= 0) /* the peer may have given up the step */
        return wb_bootstrap_fail_lost(b, what, b->culprit);
    return wb_bootstrap_loss(b, peer) ? wb_bootstrap_fail_lost(b, what, peer) : WB_OK;
}

static wb_status check_size(const char *what, size_t bytes)
{
    if (bytes > WB_MAX_MESSAGE_BYTES)
        return wb_fail(WB_ERR_ARG, "%s: %zu bytes is too much; WB_MAX_MESSAGE_BYTES is %d", what,
                       bytes, WB_MAX_MESSAGE_BYTES);
    return WB_OK;
}

/* False if the peer cannot get the commit. Otherwise the kernel delivers it, even to a peer that is
 * stopped until this process has ended. */
static bool commit(wb_bootstrap *b, wb_connection *c, int64_t deadline_ms)
{
    if (b->failure.status != WB_OK)
        return false;
    wb_connection_say(b, c, WB_FRAME_COMMIT, 0);
    c->committed = c->fd >= 0 && !c->outgoing.first && b->failure.status == WB_OK;
    while (c->committed && c->fd >= 0 && b->failure.status == WB_OK &&
           wb_bootstrap_await_change(b, deadline_ms)) {
    }
    return c->committed;
}

/* Repeats `request` until it is answered, with a descriptor if `fd` asks for one. A failed
 * connection does not prove the peer dead, so only its reported loss or the timeout ends the
 * attempts. */
static wb_status call(wb_bootstrap *b, const char *what, int peer, wb_frame *request, int *fd,
                      int timeout_ms)
{
    const int64_t deadline_ms = wb_now_ms() + timeout_ms;
    for (;;) {
        WB_TRY(check_peer(b, what, peer));
        wb_connection *c = wb_connection_dial(b, WB_ROLE_OUTBOUND,
                                              fd ? WB_LISTENER_UNIX : WB_LISTENER_MESSAGES, peer);
        if (!c)
            return wb_fail_errno(errno, "%s: cannot open a socket to rank %d", what, peer);
        c->held = true;
        wb_connection_send(b, c, request);
        while (c->fd >= 0 && !c->reply && wb_bootstrap_await_change(b, deadline_ms)) {
        }
        const bool sent = c->reply && !fd && commit(b, c, deadline_ms);
        c->held = false;
        if (sent)
            return WB_OK;
        wb_connection_reset(b, c);
        if (fd && c->reply && c->reply->header.number) {
            *fd = c->received_fd;
            c->received_fd = -1;
            return *fd >= 0 ? WB_OK : wb_fail_errno(EMFILE, "%s from rank %d", what, peer);
        }
        WB_TRY(check_peer(b, what, peer));
        if (fd && c->reply && b->culprit >= 0) /* at any loss, a peer takes its offers back */
            return wb_bootstrap_fail_lost(b, what, b->culprit);
        if (wb_now_ms() >= deadline_ms) {
            wb_set_error("%s: rank %d did not %s within %d ms", what, peer,
                         fd && c->reply ? "offer it" : "answer", timeout_ms);
            if (c->error)
                wb_set_errno_error(c->error, "%s", wb_last_error());
            return WB_ERR_TIMEOUT;
        }
        wb_bootstrap_pause(b, RETRY_MS);
    }
}

wb_status wb_bootstrap_send(wb_bootstrap *bootstrap, int peer, uint32_t tag, const void *data,
                            size_t bytes, int timeout_ms)
{
    WB_TRY(check_size("sending a message", bytes));
    wb_status status;
    pthread_mutex_lock(&bootstrap->lock);
    wb_frame *frame = wb_frame_new(bootstrap, WB_FRAME_MESSAGE, tag, data, bytes);
    if (peer == bootstrap->rank) {
        wb_frames_push(bootstrap, &bootstrap->mailbox, frame);
        pthread_cond_broadcast(&bootstrap->changed);
        status = wb_outcome_get(&bootstrap->failure);
    } else {
        status = call(bootstrap, "sending a message", peer, frame, NULL, timeout_ms);
    }
    wb_frame_drop(frame);
    pthread_mutex_unlock(&bootstrap->lock);
    return status;
}

void wb_messages_drop_uncommitted(wb_bootstrap *b, wb_connection *c)
{
    if (!c->message)
        return;
    wb_frame_node *previous = NULL, *node = b->mailbox.first;
    for (; node && node->frame != c->message; node = node->next)
        previous = node;
    if (node)
        wb_frame_drop(wb_frames_take(&b->mailbox, previous));
    wb_frame_drop(c->message);
    c->message = NULL;
    pthread_cond_broadcast(&b->changed);
}

void wb_messages_on_message(wb_bootstrap *b, wb_connection *c, wb_frame *frame)
{
    if (c->role != WB_ROLE_INBOUND || c->message)
        return;
    /* A rank that runs on after it was given up on must not take part in a ballot. */
    if (frame->header.number >> 18 == WB_FIRST_BALLOT_TAG >> 18 &&
        wb_bootstrap_loss(b, (int)frame->header.rank)) {
        wb_connection_reset(b, c);
        return;
    }
    frame->uncommitted = true;
    c->peer = (int)frame->header.rank;
    c->message = wb_frame_keep(frame);
    wb_frames_push(b, &b->mailbox, frame);
    if (b->failure.status == WB_OK)
        wb_connection_say(b, c, WB_FRAME_REPLY, 0);
}

void wb_messages_on_commit(wb_bootstrap *b, wb_connection *c)
{
    if (!c->message)
        return;
    c->message->uncommitted = false;
    wb_frame_drop(c->message);
    c->message = NULL;
    wb_connection_reset(b, c);
}

static const wb_frame *find_message(const wb_bootstrap *b, int peer, uint32_t tag,
                                    wb_frame_node **previous)
{
    *previous = NULL;
    for (wb_frame_node *node = b->mailbox.first; node; *previous = node, node = node->next)
        if ((int)node->frame->header.rank == peer && node->frame->header.number == tag)
            return node->frame;
    return NULL;
}

/* An uncommitted message is waited for even if its sender is lost, since the news of that may have
 * overtaken the commit. */
static wb_status receive(wb_bootstrap *b, int peer, uint32_t tag, void *data, size_t bytes,
                         int timeout_ms)
{
    const int64_t deadline_ms = wb_now_ms() + timeout_ms;
    do {
        WB_TRY(wb_outcome_get(&b->failure));
        wb_frame_node *previous;
        const wb_frame *message = find_message(b, peer, tag, &previous);
        if (!message)
            WB_TRY(check_peer(b, "receiving a message", peer));
        if (!message || message->uncommitted)
            continue;
        if (message->header.bytes != bytes)
            return wb_fail(WB_ERR_MISMATCH,
                           "rank %d sent %zu bytes with tag %u, but %zu were expected", peer,
                           (size_t)message->header.bytes, tag, bytes);
        if (bytes)
            memcpy(data, message->payload, bytes);
        wb_frame_drop(wb_frames_take(&b->mailbox, previous));
        return WB_OK;
    } while (wb_bootstrap_await_change(b, deadline_ms));
    return wb_fail(WB_ERR_TIMEOUT, "rank %d sent no message with tag %u within %d ms", peer, tag,
                   timeout_ms);
}

wb_status wb_bootstrap_recv(wb_bootstrap *bootstrap, int peer, uint32_t tag, void *data,
                            size_t bytes, int timeout_ms)
{
    WB_TRY(check_size("receiving a message", bytes));
    pthread_mutex_lock(&bootstrap->lock);
    const wb_status status = receive(bootstrap, peer, tag, data, bytes, timeout_ms);
    pthread_mutex_unlock(&bootstrap->lock);
    return status;
}

wb_status wb_bootstrap_offer_fd(wb_bootstrap *bootstrap, uint64_t key, int fd)
{
    if (fcntl(fd, F_GETFD) < 0)
        return wb_fail(WB_ERR_ARG, "cannot offer descriptor %d, which is not open", fd);
    wb_offer *offer = malloc(sizeof *offer);
    if (!offer)
        return wb_fail_nomem("offering a descriptor");
    pthread_mutex_lock(&bootstrap->lock);
    *offer = (wb_offer){bootstrap->offers, key, fd};
    bootstrap->offers = offer;
    const wb_status status = wb_outcome_get(&bootstrap->failure);
    pthread_mutex_unlock(&bootstrap->lock);
    return status;
}

void wb_bootstrap_withdraw_fds(wb_bootstrap *bootstrap)
{
    pthread_mutex_lock(&bootstrap->lock);
    while (bootstrap->offers) {
        wb_offer *offer = bootstrap->offers;
        bootstrap->offers = offer->next;
        free(offer);
    }
    pthread_mutex_unlock(&bootstrap->lock);
}

static const wb_offer *find_offer(const wb_bootstrap *b, uint64_t key)
{
    const wb_offer *offer = b->offers;
    while (offer && offer->key != key)
        offer = offer->next;
    return offer;
}

void wb_messages_on_fetch(wb_bootstrap *b, wb_connection *c, const wb_frame *frame)
{
    wb_secret shown = {0};
    memcpy(&shown, frame->payload, frame->header.bytes);
    if (c->listener != WB_LISTENER_UNIX || !wb_secrets_match(&shown, &b->secret)) {
        wb_connection_reset(b, c);
        return;
    }
    c->role = WB_ROLE_INBOUND;
    const wb_offer *offer = find_offer(b, frame->header.number);
    if (!offer) {
        wb_connection_say(b, c, WB_FRAME_REPLY, 0);
        return;
    }
    wb_frame_header reply = {WB_FRAME_REPLY, (uint32_t)b->rank, 1, 0};
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {0};
    const struct msghdr message = {.msg_iov = &(struct iovec){&reply, sizeof reply},
                                   .msg_iovlen = 1,
                                   .msg_control = control,
                                   .msg_controllen = sizeof control};
    struct cmsghdr *rights = CMSG_FIRSTHDR(&message);
    rights->cmsg_len = CMSG_LEN(sizeof(int));
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    memcpy(CMSG_DATA(rights), &offer->fd, sizeof(int));
    (void)sendmsg(c->fd, &message, MSG_NOSIGNAL); /* if it fails, the caller tries again */
    wb_connection_close(b, c); /* a Unix socket still delivers, and this saves a wake-up */
}

static wb_status fetch_own_fd(const wb_bootstrap *b, uint64_t key, int *fd)
{
    WB_TRY(wb_outcome_get(&b->failure));
    const wb_offer *offer = find_offer(b, key);
    if (!offer)
        return wb_fail(WB_ERR_ARG, "fetching a descriptor: this rank did not offer it");
    *fd = fcntl(offer->fd, F_DUPFD_CLOEXEC, 0);
    return *fd >= 0 ? WB_OK : wb_fail_errno(errno, "cannot duplicate a descriptor");
}

wb_status wb_bootstrap_fetch_fd(wb_bootstrap *bootstrap, int peer, uint64_t key, int *fd,
                                int timeout_ms)
{
    *fd = -1;
    pthread_mutex_lock(&bootstrap->lock);
    wb_frame *frame =
        wb_frame_new(bootstrap, WB_FRAME_FETCH, key, &bootstrap->secret, sizeof bootstrap->secret);
    const wb_status status = peer == bootstrap->rank ? fetch_own_fd(bootstrap, key, fd)
                                                     : call(bootstrap, "fetching a descriptor",
                                                            peer, frame, fd, timeout_ms);
    wb_frame_drop(frame);
    pthread_mutex_unlock(&bootstrap->lock);
    return status;
}
