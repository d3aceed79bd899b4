/* wb_bootstrap_agree. Each call is one numbered round. Every rank sends an entry, which neighbours
 * pass on to rank 0. Rank 0 decides the round once and floods its verdict to all.
 *
 * A rank whose deadline passes marks its entry overdue, which makes rank 0 decide on a timeout for
 * everyone. Only if no verdict comes, as when rank 0 is stopped, does the rank withdraw and fail
 * alone. Every call uses up one round, however it ends, so it is never matched with another rank's
 * earlier or later call. */
#include <stdio.h>
#include <string.h>
#include <sys/eventfd.h>

#include "bootstrap/internal.h"

enum { DETOUR_AFTER_MS = 200, ARBITER_GRACE_MS = 2000 };

typedef enum stance { WAITING, OVERDUE, WITHDRAWN } stance;

typedef struct entry {
    char what[64];
    uint64_t bytes;
    int32_t status;
    int32_t timeout_ms;
    int64_t stance;
    char data[]; /* the rank's bytes, or its sentence */
} entry;

typedef struct verdict {
    int64_t status;
    char data[]; /* every rank's bytes, or a sentence */
} verdict;

_Static_assert(WB_MAX_MESSAGE_BYTES / WB_MAX_RANKS >= WB_MAX_RANKS,
               "at the most ranks, each can still bring a byte for every other, or a sentence");

static size_t largest_share(const wb_bootstrap *b)
{
    return WB_MAX_MESSAGE_BYTES / (size_t)b->nranks;
}

size_t wb_rounds_largest_entry(const wb_bootstrap *b)
{
    return sizeof(entry) + largest_share(b);
}

size_t wb_rounds_largest_verdict(void)
{
    return sizeof(verdict) + WB_MAX_MESSAGE_BYTES;
}

void wb_bootstrap_format_ranks(const wb_bootstrap *b, bool (*listed)(const wb_bootstrap *, int),
                               char *text, size_t capacity)
{
    enum { MOST_NAMED = 16 };
    int count = 0;
    size_t used = 0;
    *text = '\0';
    for (int rank = 0; rank < b->nranks; rank++)
        if (listed(b, rank) && count++ < MOST_NAMED)
            used +=
                (size_t)snprintf(text + used, capacity - used, "%srank %d", used ? ", " : "", rank);
    if (count > MOST_NAMED)
        snprintf(text + used, capacity - used, " and %d more", count - MOST_NAMED);
}

void wb_rounds_on_verdict(wb_bootstrap *b, wb_frame *frame, const wb_connection *source)
{
    if (frame->header.number != b->rounds_decided || frame->header.bytes < sizeof(verdict) ||
        b->rounds_over || (b->rank == b->arbiter && source))
        return;
    b->rounds_decided++;
    wb_bootstrap_flood(b, frame, source);
    wb_frame_drop(b->last_verdict);
    b->last_verdict = wb_frame_keep(frame);
    if (frame->header.number >= b->rounds_entered)
        wb_frames_push(b, &b->verdicts, frame);
    else if (((const verdict *)frame->payload)->status == WB_OK)
        wb_outcome_set(&b->out_of_step,
                       wb_fail(WB_ERR_MISMATCH,
                               "a collective call timed out here but succeeded on other ranks, so "
                               "they are out of step; regroup, or make a new communicator"));
    pthread_cond_broadcast(&b->changed);
}

/* Called when rank 0 has heard of a loss, or is lost itself. No verdict will follow. */
void wb_rounds_end(wb_bootstrap *b)
{
    if (b->rounds_over || b->culprit < 0)
        return;
    b->rounds_over = true;
    for (wb_connection *c = NULL; wb_next_open(b, WB_ROLE_NEIGHBOUR, &c);)
        wb_connection_say(b, c, WB_FRAME_ROUNDS_OVER, 0);
}

static const entry *entry_of(const wb_bootstrap *b, int rank)
{
    return (const entry *)b->entries[rank]->payload;
}

static bool is_missing(const wb_bootstrap *b, int rank)
{
    return !b->entries[rank] && wb_bootstrap_has(b, rank);
}

static wb_status judge(const wb_bootstrap *b, const entry *latest)
{
    if (latest->stance == WITHDRAWN)
        return wb_fail(WB_ERR_TIMEOUT, "%s", latest->data);
    if (b->entered < b->members) {
        char missing[WB_ERROR_BYTES / 2];
        wb_bootstrap_format_ranks(b, is_missing, missing, sizeof missing);
        return wb_fail(WB_ERR_TIMEOUT, "%s timed out after %d ms waiting for %s", latest->what,
                       latest->timeout_ms, missing);
    }
    for (int rank = 0; rank < b->nranks; rank++)
        if (b->entries[rank] && entry_of(b, rank)->status != WB_OK)
            return wb_fail((wb_status)entry_of(b, rank)->status, "rank %d: %s", rank,
                           entry_of(b, rank)->data);
    const entry *first = entry_of(b, b->arbiter);
    for (int rank = b->arbiter + 1; rank < b->nranks; rank++) {
        if (!b->entries[rank])
            continue;
        const entry *other = entry_of(b, rank);
        if (strcmp(other->what, first->what) != 0)
            return wb_fail(WB_ERR_MISMATCH, "rank %d called %s, but rank %d called %s", rank,
                           other->what, b->arbiter, first->what);
        if (other->bytes != first->bytes)
            return wb_fail(WB_ERR_MISMATCH,
                           "%s: rank %d brought %zu bytes, but rank %d brought %zu", first->what,
                           rank, (size_t)other->bytes, b->arbiter, (size_t)first->bytes);
    }
    return WB_OK;
}

static void decide(wb_bootstrap *b, const entry *latest)
{
    const wb_status status = judge(b, latest);
    const size_t each = latest->bytes;
    const size_t bytes = status == WB_OK ? each * (size_t)b->nranks : strlen(wb_last_error());
    wb_frame *frame =
        wb_frame_new(b, WB_FRAME_VERDICT, b->rounds_decided, NULL, sizeof(verdict) + bytes);
    if (!frame)
        return;
    verdict *decided = (verdict *)frame->payload;
    decided->status = status;
    if (status != WB_OK)
        memcpy(decided->data, wb_last_error(), bytes);
    for (int rank = 0; rank < b->nranks; rank++) {
        if (status == WB_OK && b->entries[rank])
            memcpy(decided->data + each * (size_t)rank, entry_of(b, rank)->data, each);
        else if (status == WB_OK)
            memset(decided->data + each * (size_t)rank, 0, each);
        wb_frame_drop(b->entries[rank]);
        b->entries[rank] = NULL;
    }
    b->entered = 0;
    b->overdue_rank = -1;
    wb_rounds_on_verdict(b, frame, NULL);
    wb_frame_drop(frame);
}

/* The neighbour that is furthest around the ring towards rank 0. */
static wb_connection *next_hop(const wb_bootstrap *b)
{
    wb_connection *best = NULL;
    for (wb_connection *c = NULL; wb_next_open(b, WB_ROLE_NEIGHBOUR, &c);) {
        if (c->peer == b->arbiter)
            return c;
        if (c->peer > (best ? best->peer : b->rank))
            best = c;
    }
    return best;
}

void wb_rounds_on_entry(wb_bootstrap *b, wb_frame *frame)
{
    if (b->rank != b->arbiter) {
        wb_connection *hop = next_hop(b);
        if (hop)
            wb_connection_send(b, hop, frame);
        return;
    }
    const entry *latest = (const entry *)frame->payload;
    if (b->rounds_over || frame->header.number != b->rounds_decided ||
        !wb_bootstrap_has(b, (int)frame->header.rank) || frame->header.bytes < sizeof *latest ||
        (latest->status == WB_OK && frame->header.bytes - sizeof *latest != latest->bytes))
        return;
    if (latest->stance == WITHDRAWN) {
        decide(b, latest);
        return;
    }
    if (!b->entries[frame->header.rank]) {
        b->entries[frame->header.rank] = wb_frame_keep(frame);
        b->entered++;
    }
    if (latest->stance == OVERDUE)
        b->overdue_rank = (int)frame->header.rank;
}

static bool can_decide(const wb_bootstrap *b)
{
    return !b->rounds_over && (b->entered == b->members || b->overdue_rank >= 0);
}

/* Call this only when all that has arrived is read. If rank 0 was stopped, a withdrawal may be
 * waiting behind the entry that completes the round. */
void wb_rounds_settle(wb_bootstrap *b)
{
    if (can_decide(b))
        decide(b, entry_of(b, b->overdue_rank >= 0 ? b->overdue_rank : b->arbiter));
}

/* Closes the previous detour first, so that they do not pile up at a stopped rank 0. */
static void send_detour(wb_bootstrap *b, wb_frame *frame)
{
    for (wb_connection *c = NULL; wb_next_open(b, WB_ROLE_OUTBOUND, &c);)
        if (c->is_detour)
            wb_connection_reset(b, c);
    wb_connection *call = wb_connection_dial(b, WB_ROLE_OUTBOUND, WB_LISTENER_MESSAGES, b->arbiter);
    if (!call)
        return;
    call->is_detour = true;
    wb_connection_send(b, call, frame);
}

/* Sends an entry towards rank 0. With `detour` it also goes on a connection of its own, straight
 * there. Otherwise a stopped rank on the way would hold it up, and this rank would seem missing. */
static void submit(wb_bootstrap *b, uint64_t round, const entry *head, const void *data,
                   bool detour)
{
    const size_t bytes = head->status == WB_OK ? head->bytes : strlen(data);
    wb_frame *frame = wb_frame_new(b, WB_FRAME_ENTRY, round, NULL, sizeof *head + bytes);
    if (!frame)
        return;
    memcpy(frame->payload, head, sizeof *head);
    if (bytes)
        memcpy(frame->payload + sizeof *head, data, bytes);
    wb_rounds_on_entry(b, frame);
    if (!b->has_thread)
        wb_rounds_settle(b);
    else if (can_decide(b))
        eventfd_write(b->wakeup, 1);
    const wb_connection *hop = detour && b->rank != b->arbiter ? next_hop(b) : NULL;
    if (hop && hop->peer != b->arbiter)
        send_detour(b, frame);
    wb_frame_drop(frame);
}

static void withdraw(wb_bootstrap *b, uint64_t round, const char *sentence)
{
    submit(b, round, &(entry){.status = WB_ERR_TIMEOUT, .stance = WITHDRAWN}, sentence, true);
}

static bool is_settled(const wb_bootstrap *b)
{
    return b->verdicts.first || b->rounds_over || b->failure.status != WB_OK;
}

/* A loss ends this wait too. A verdict from before the loss may still be on its way, so take_part
 * allows a grace period for it. */
static bool must_wait(const wb_bootstrap *b)
{
    return !is_settled(b) && b->culprit < 0;
}

static bool ends_by(wb_bootstrap *b, int64_t deadline_ms)
{
    while (must_wait(b) && wb_bootstrap_await_change(b, deadline_ms)) {
    }
    return !must_wait(b);
}

/* Waits for the verdicts of the rounds that this rank has withdrawn from, which say whether it is
 * still in step. Each withdrawal is repeated, since rank 0 ignores one that comes out of turn. */
static bool catch_up(wb_bootstrap *b, int64_t deadline_ms)
{
    while (must_wait(b) && b->rounds_decided < b->rounds_entered) {
        const uint64_t round = b->rounds_decided;
        char sentence[64];
        snprintf(sentence, sizeof sentence, "a collective call timed out waiting for rank %d",
                 b->arbiter);
        withdraw(b, round, sentence);
        while (must_wait(b) && b->rounds_decided == round)
            if (!wb_bootstrap_await_change(b, deadline_ms))
                return false;
    }
    return must_wait(b);
}

static void take_part(wb_bootstrap *b, entry *head, const void *data)
{
    const int timeout_ms = head->timeout_ms;
    const int64_t start = wb_now_ms();
    if (!catch_up(b, start + timeout_ms))
        return;
    if (b->out_of_step.status != WB_OK) {
        head->status = b->out_of_step.status;
        data = b->out_of_step.sentence;
    }
    submit(b, b->rounds_entered, head, data, false);
    if (!ends_by(b, start + (timeout_ms / 2 < DETOUR_AFTER_MS ? timeout_ms / 2 : DETOUR_AFTER_MS)))
        submit(b, b->rounds_entered, head, data, true);
    if (!ends_by(b, start + timeout_ms)) {
        head->stance = OVERDUE;
        submit(b, b->rounds_entered, head, data, true);
    }
    const int64_t asked_at = b->awake_ms;
    while (!is_settled(b) && b->awake_ms - asked_at < ARBITER_GRACE_MS)
        wb_bootstrap_await_change(b, wb_now_ms() + DETOUR_AFTER_MS);
}

static wb_status fail_alone(wb_bootstrap *b, const entry *head)
{
    const wb_outcome own = wb_outcome_of(
        b->culprit >= 0 ? wb_bootstrap_fail_lost(b, head->what, b->culprit)
                        : wb_fail(WB_ERR_TIMEOUT, "%s timed out after %d ms waiting for rank %d",
                                  head->what, head->timeout_ms, b->arbiter));
    const uint64_t round = b->rounds_entered++;
    if (b->culprit < 0)
        withdraw(b, round, own.sentence);
    return wb_outcome_get(&own);
}

static wb_status read_verdict(wb_bootstrap *b, const entry *head, void *all, size_t bytes)
{
    WB_TRY(wb_outcome_get(&b->failure));
    if (!b->verdicts.first)
        return fail_alone(b, head);
    wb_frame *frame = wb_frames_take(&b->verdicts, NULL);
    const verdict *decided = (const verdict *)frame->payload;
    const size_t gathered = frame->header.bytes - sizeof *decided;
    wb_status status = (wb_status)decided->status;
    if (status != WB_OK)
        wb_set_error("%s", decided->data);
    else if (gathered != bytes)
        status = wb_fail(WB_ERR_MISMATCH, "%s: rank %d gathered %zu bytes, but %zu were expected",
                         head->what, b->arbiter, gathered, bytes);
    else if (bytes)
        memcpy(all, decided->data, bytes);
    wb_frame_drop(frame);
    b->rounds_entered++;
    return status;
}

wb_status wb_bootstrap_agree(wb_bootstrap *bootstrap, const char *what, wb_status status,
                             const void *mine, void *all, size_t bytes, int timeout_ms)
{
    if (status == WB_OK && bytes > largest_share(bootstrap))
        status =
            wb_fail(WB_ERR_ARG,
                    "%s: %zu bytes from each of %d ranks is too much; WB_MAX_MESSAGE_BYTES is %d, "
                    "which allows %zu from each",
                    what, bytes, bootstrap->nranks, WB_MAX_MESSAGE_BYTES, largest_share(bootstrap));
    entry head = {.bytes = bytes, .status = status, .timeout_ms = timeout_ms > 0 ? timeout_ms : 0};
    snprintf(head.what, sizeof head.what, "%s", what);
    const wb_outcome own = wb_outcome_of(status);

    pthread_mutex_lock(&bootstrap->lock);
    take_part(bootstrap, &head, status == WB_OK ? mine : own.sentence);
    status = read_verdict(bootstrap, &head, all, bytes * (size_t)bootstrap->nranks);
    pthread_mutex_unlock(&bootstrap->lock);
    return status;
}
