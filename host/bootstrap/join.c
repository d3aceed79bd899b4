/* A rank's way to the meeting: it finds rank 0, says where it listens, and awaits the answer. */
#include <stdio.h>
#include <string.h>

#include "bootstrap/internal.h"
#include "bootstrap/trial.h"

enum {
    ANSWER_GRACE_MS = 1000,
    DENIAL_MS = 2000, /* for another job to finish its meeting and give up the port */
    LONGEST_RETRY_MS = 64,
    TIMEOUT_SHARES = 8, /* a port that may be another program's gets timeout / this to answer */
    TRIAL_MS = 1500,    /* outlasts one lost SYN */
    RESOLVE_AGAIN_MS = 2000
};

/* How this rank's attempts to join have failed so far. */
typedef struct join_history {
    bool hung_up_on;
    bool denied;     /* in this pass over the rendezvous's addresses */
    bool has_others; /* that may be rank 0's, beside the address that is being dialled */
} join_history;

static void send_join(wb_bootstrap *b, wb_connection *c, const wb_settings *settings)
{
    wb_address source = b->dialled_rendezvous;
    b->self.status =
        (int32_t)(b->rendezvous.unix_name ? WB_OK : wb_address_of_socket(c->fd, &source));
    if (b->self.status == WB_OK)
        b->self.status = wb_listeners_open(b, settings, source);
    if (b->self.status != WB_OK)
        snprintf(b->self.error, sizeof b->self.error, "%s", wb_last_error());
    wb_frame *frame = wb_frame_new(b, WB_FRAME_JOIN, 0, &b->self, sizeof b->self);
    wb_connection_send(b, c, frame);
    wb_frame_drop(frame);
}

static wb_status fail_as_gone(const wb_bootstrap *b)
{
    return wb_fail(WB_ERR_PEER,
                   "rank 0 no longer listens at %s: the id is used up, or rank 0 gave up or died",
                   b->rendezvous.name);
}

/* The result of one attempt to join. WB_ERR_TIMEOUT without a refusal means that it is worth trying
 * again. */
static wb_status explain_join(wb_bootstrap *b, const wb_connection *c, join_history *history)
{
    const char *rendezvous = b->rendezvous.name;
    if (b->directory || b->failure.status != WB_OK)
        return wb_outcome_get(&b->failure);
    if (c->reply) {
        wb_outcome_set(&b->refusal,
                       wb_fail((wb_status)c->reply->header.number, "%s", c->reply->payload));
        return b->refusal.status;
    }
    if (c->answered && c->fd < 0)
        return wb_fail(WB_ERR_PEER, "rank 0 closed its connection during set-up");
    if (c->answered)
        return wb_fail(WB_ERR_TIMEOUT, "rank 0 at %s fell silent during set-up", rendezvous);
    if (c->error == ECONNREFUSED && b->rendezvous.from_id)
        return fail_as_gone(b);
    history->denied |= c->denied;
    history->hung_up_on |= c->fd < 0 && (!c->error || c->error == ECONNRESET || c->error == EPIPE);
    if (history->denied)
        return wb_fail(WB_ERR_TIMEOUT,
                       "rank 0 at %s has another secret, or is another job's: " WB_SECRET_ADVICE,
                       rendezvous);
    if (history->hung_up_on)
        return wb_fail(WB_ERR_TIMEOUT,
                       "timed out: rank 0 at %s hung up on this rank; check that WB_TOKEN is the "
                       "same on every rank and that the port is not another job's",
                       rendezvous);
    if (c->fd >= 0)
        return wb_fail(WB_ERR_TIMEOUT,
                       "timed out: rank 0 at %s never answered; it has not arrived, cannot be "
                       "reached, or another program has the port",
                       rendezvous);
    wb_set_errno_error(c->error, "timed out waiting for rank 0 to listen at %s", rendezvous);
    return WB_ERR_TIMEOUT;
}

/* Whether the port has stayed silent for its share of the timeout. If another program has it, rank
 * 0 is at another place, and there must be time left to try those. */
static bool seems_another_program(wb_bootstrap *b, const wb_connection *c, int64_t deadline_ms)
{
    const int share_ms = b->timeout_ms / TIMEOUT_SHARES;
    const int64_t until = wb_now_ms() + (share_ms > ANSWER_GRACE_MS ? share_ms : ANSWER_GRACE_MS);
    if (until >= deadline_ms)
        return false;
    while (c->fd >= 0 && !c->answered && wb_bootstrap_await_change(b, until)) {
    }
    return c->fd >= 0 && !c->answered;
}

static wb_status join_once(wb_bootstrap *b, const wb_settings *settings, int64_t deadline_ms,
                           join_history *history)
{
    wb_connection *c = wb_connection_dial(b, WB_ROLE_OUTBOUND, WB_LISTENER_RENDEZVOUS, -1);
    if (!c) {
        const bool other_family = errno == EAFNOSUPPORT;
        const wb_status status = wb_fail_errno(errno, "cannot open a socket to rank 0");
        return other_family ? WB_ERR_TIMEOUT : status;
    }
    c->held = true;
    if (c->fd >= 0)
        send_join(b, c, settings);
    if (!history->has_others || !seems_another_program(b, c, deadline_ms)) {
        wb_connection_await_close(b, c, deadline_ms);
        wb_connection_say(b, c, WB_FRAME_JOIN, 0); /* asks rank 0 for the names of the absent */
        wb_connection_await_close(b, c, deadline_ms + ANSWER_GRACE_MS);
    }
    const wb_status status = explain_join(b, c, history);
    wb_connection_reset(b, c);
    c->held = false;
    return status;
}

/* An id's socket listens from the start, so a refusal is final. But an address that this host has
 * too, as with a container bridge, refuses on its own account, and so may a firewall while the true
 * path is only slow. */
static bool is_gone(const wb_trial *trials, int count)
{
    bool refused_elsewhere = false, all_refused = true;
    for (int i = 0; i < count; i++) {
        refused_elsewhere |=
            trials[i].error == ECONNREFUSED && !wb_address_is_own(&trials[i].target);
        if (trials[i].error == ETIMEDOUT)
            return false;
        all_refused &= trials[i].error == ECONNREFUSED;
    }
    return refused_elsewhere || all_refused;
}

/* Spare ports are left out: they fail alike. */
static wb_status list_trials(const wb_bootstrap *b, const wb_trial *trials, wb_status status)
{
    for (int i = 0; i < b->rendezvous.addresses.count; i++) {
        char address[WB_SETTING_TEXT_BYTES], text[64];
        wb_address_format(&trials[i].target, address);
        wb_extend_error("%s %s (%s)", i ? "," : "; tried", address,
                        trials[i].error ? strerror_r(trials[i].error, text, sizeof text)
                                        : "reached");
    }
    return status;
}

/* Lists the places to dial. If rank 0 has several addresses, an `error` rules a place out. */
static int find_places(wb_bootstrap *b, int64_t deadline_ms, wb_trial trials[WB_MAX_TRIALS])
{
    int count = 0;
    for (wb_address address; wb_rendezvous_candidate(&b->rendezvous, count, &address); count++)
        trials[count] = (wb_trial){.target = address};
    if (b->rendezvous.addresses.count == 1)
        return count;
    const int64_t left_ms = deadline_ms + ANSWER_GRACE_MS / 2 - wb_now_ms();
    pthread_mutex_unlock(&b->lock);
    wb_trials_run(trials, count, left_ms < TRIAL_MS ? (int)left_ms : TRIAL_MS);
    pthread_mutex_lock(&b->lock);
    for (int i = 0; b->rendezvous.from_id && i < count; i++)
        b->self.on_network[i] = trials[i].source;
    return count;
}

/* WB_ERR_TIMEOUT without a refusal means that it is worth trying again. */
static wb_status try_each_place(wb_bootstrap *b, const wb_settings *settings, int64_t deadline_ms,
                                join_history *history)
{
    wb_trial trials[WB_MAX_TRIALS] = {0};
    const int count = find_places(b, deadline_ms, trials);
    int reached = 0;
    for (int i = 0; i < count; i++)
        reached += !trials[i].error;
    WB_TRY(wb_outcome_get(&b->failure));
    if (!reached && b->rendezvous.from_id && is_gone(trials, count))
        return list_trials(b, trials, fail_as_gone(b));
    history->denied = false;
    history->has_others = b->rendezvous.spare_count || (reached > 1 && !b->rendezvous.from_id);
    wb_set_error("timed out waiting for rank 0 to listen at %s", b->rendezvous.name);
    for (int i = 0; i < count && wb_now_ms() < deadline_ms + ANSWER_GRACE_MS; i++) {
        if (trials[i].error)
            continue;
        b->dialled_rendezvous = trials[i].target;
        const wb_status status = join_once(b, settings, deadline_ms, history);
        if (status != WB_ERR_TIMEOUT || b->refusal.status != WB_OK)
            return status;
        if (b->rendezvous.from_id)
            b->self.on_network[i] = (wb_address){0};
    }
    if (b->rendezvous.source)
        wb_extend_error("; the address is from %s", b->rendezvous.source);
    if (b->rendezvous.addresses.count == 1 && b->rendezvous.source && !b->rendezvous.is_literal &&
        !b->rendezvous.unix_name) {
        char address[WB_SETTING_TEXT_BYTES];
        wb_address_format(&trials->target, address);
        wb_extend_error("; tried %s", address);
    }
    return b->rendezvous.addresses.count > 1 ? list_trials(b, trials, WB_ERR_TIMEOUT)
                                             : WB_ERR_TIMEOUT;
}

/* A pod that is made anew keeps its name, and gets another address. */
static void resolve_again(wb_bootstrap *b)
{
    wb_rendezvous fresh = b->rendezvous;
    pthread_mutex_unlock(&b->lock);
    (void)wb_rendezvous_resolve(&fresh);
    pthread_mutex_lock(&b->lock);
    b->rendezvous.addresses = fresh.addresses;
}

wb_status wb_meeting_join(wb_bootstrap *b, const wb_settings *settings, int64_t deadline_ms)
{
    join_history history = {0};
    int64_t undenied_at = wb_now_ms(), resolved_at = undenied_at;
    for (int pause_ms = 1;; pause_ms += pause_ms < LONGEST_RETRY_MS ? pause_ms : 0) {
        const wb_status status = try_each_place(b, settings, deadline_ms, &history);
        if (status != WB_ERR_TIMEOUT || b->refusal.status != WB_OK || wb_now_ms() >= deadline_ms)
            return status;
        if (!history.denied)
            undenied_at = wb_now_ms();
        else if (wb_now_ms() - undenied_at >= DENIAL_MS)
            return WB_ERR_MISMATCH;
        wb_bootstrap_pause(b, pause_ms);
        if (b->rendezvous.source && !b->rendezvous.is_literal &&
            wb_now_ms() - resolved_at >= RESOLVE_AGAIN_MS) {
            resolve_again(b);
            resolved_at = wb_now_ms();
        }
    }
}

void wb_meeting_claim_rank_0(wb_bootstrap *b, const wb_settings *settings, int64_t deadline_ms)
{
    b->dialled_rendezvous = b->rendezvous.addresses.each[0];
    (void)join_once(b, settings, deadline_ms, &(join_history){0});
}
