/* Both ends of a connection prove that they know the secret, without showing it:
 *
 *   HELLO      the caller's nonce and a MAC, without which a listener shows no MAC of its own
 *   CHALLENGE  the listener's nonce, and a MAC of both nonces
 *   PROOF      the caller's MAC of both nonces, which a recorded HELLO cannot supply
 *
 * Neither end sends or accepts any other frame until it has checked the other's MAC. */
#include <string.h>

#include "bootstrap/internal.h"

/* Identifies the listener that the caller meant to reach, by its rank or by the rendezvous's port.
 * The MAC covers this, so an outsider cannot relay a handshake to another listener. A port that the
 * user chose is left out, since it may be forwarded. */
static uint64_t listener_of(const wb_bootstrap *b, const wb_connection *c)
{
    const bool is_caller = c->role != WB_ROLE_UNVERIFIED;
    if (c->listener != WB_LISTENER_RENDEZVOUS)
        return (uint64_t)(is_caller ? c->peer : b->rank);
    wb_address address = b->dialled_rendezvous;
    socklen_t bytes = sizeof address;
    if (!b->rendezvous.spare_count || (!is_caller && getsockname(c->fd, &address.any, &bytes)))
        return 0;
    return *wb_address_port(&address);
}

static wb_secret sign(const wb_bootstrap *b, const wb_connection *c, wb_frame_type step)
{
    const struct {
        uint64_t step, listener;
        wb_secret caller_nonce, listener_nonce;
    } transcript = {step, listener_of(b, c), c->caller_nonce, c->listener_nonce};
    const wb_secret *key =
        c->listener == WB_LISTENER_RENDEZVOUS ? &b->rendezvous.secret : &b->secret;
    return wb_secret_mac(key, sizeof *key, &transcript, sizeof transcript);
}

/* Sends one step of the handshake. Unless `nonce` is NULL, it first gets a fresh random value. */
static void take_step(wb_bootstrap *b, wb_connection *c, wb_frame_type step, wb_secret *nonce)
{
    wb_handshake_step mine = {0};
    const wb_status drawn = nonce ? wb_random(nonce, sizeof *nonce) : WB_OK;
    if (drawn != WB_OK) {
        wb_bootstrap_give_up(b, drawn);
        wb_connection_reset(b, c);
        return;
    }
    if (nonce)
        mine.nonce = *nonce;
    mine.mac = sign(b, c, step);
    wb_frame *frame = wb_frame_new(b, step, b->rendezvous.job, &mine, sizeof mine);
    wb_frames_push(b, &c->handshake, frame);
    wb_frame_drop(frame);
    wb_connection_flush(b, c);
}

void wb_handshake_start(wb_bootstrap *b, wb_connection *c)
{
    c->awaited = WB_FRAME_CHALLENGE;
    take_step(b, c, WB_FRAME_HELLO, &c->caller_nonce);
}

/* Tells a caller that its secret is wrong. The meeting goes on, since anyone can name the job and
 * must not be able to end it. */
static void deny(wb_bootstrap *b, wb_connection *c)
{
    if (!b->has_denied)
        wb_log(WB_LOG_WARN, "rank 0 turned away a caller at %s with another secret; %s",
               b->rendezvous.name, WB_SECRET_ADVICE);
    b->has_denied = true;
    wb_frame *frame = wb_frame_new(b, WB_FRAME_DENIAL, 0, NULL, 0);
    wb_frames_push(b, &c->handshake, frame);
    wb_frame_drop(frame);
    wb_connection_flush(b, c);
    wb_connection_close(b, c);
}

bool wb_handshake_on_frame(wb_bootstrap *b, wb_connection *c, const wb_frame *frame)
{
    const wb_frame_type step = frame->header.type;
    if (step == WB_FRAME_DENIAL) {
        c->denied = true;
        return false;
    }
    wb_handshake_step theirs;
    memcpy(&theirs, frame->payload, sizeof theirs);
    if (step != WB_FRAME_PROOF)
        *(step == WB_FRAME_HELLO ? &c->caller_nonce : &c->listener_nonce) = theirs.nonce;
    const wb_secret expected = sign(b, c, step);
    if (!wb_secrets_match(&theirs.mac, &expected)) {
        if (step == WB_FRAME_HELLO && c->listener == WB_LISTENER_RENDEZVOUS &&
            frame->header.number == b->rendezvous.job)
            deny(b, c);
        return false;
    }
    if (step == WB_FRAME_HELLO) {
        c->awaited = WB_FRAME_PROOF;
        take_step(b, c, WB_FRAME_CHALLENGE, &c->listener_nonce);
        return true;
    }
    c->trusted = true;
    if (step == WB_FRAME_CHALLENGE)
        take_step(b, c, WB_FRAME_PROOF, NULL);
    else if (c->listener != WB_LISTENER_RENDEZVOUS)
        c->role = WB_ROLE_INBOUND;
    return true;
}
