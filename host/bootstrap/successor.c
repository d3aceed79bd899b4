/* The making of a successor (epoch.h). Each rank opens its sockets first, so the ranks need no new
 * meeting: a ballot tells all of them each other's ports. */
#include <arpa/inet.h>
#include <stdlib.h>
#include <string.h>

#include "bootstrap/invitation.h"

enum { RECOUNT_MS = 20, ANSWER_GRACE_MS = 1000, BALLOT_GRACE_MS = 2000 };

typedef enum standing { ABSENT, SETTLED, NEWCOMER } standing;

typedef struct seat {
    wb_contact contact;
    int32_t standing;
} seat;

typedef struct roster {
    wb_secret secret;
    int32_t settled_nranks;
    seat seats[]; /* max_ranks of them */
} roster;

typedef struct count_vote {
    int32_t wanted, applicants, invitations, is_overdue;
} count_vote;

typedef struct seat_vote {
    wb_contact contact;
    wb_secret salt;
    int64_t applicants;
    wb_application applications[];
} seat_vote;

typedef struct succession {
    wb_bootstrap *b, *next;
    wb_invitation **invitations;
    wb_outcome *refusal;
    int wanted;
    int most_applicants; /* that one rank brings */
    int ballot_ms, answer_ms;
    bool *voted;
    roster *list;
} succession;

static size_t roster_bytes(const wb_bootstrap *b)
{
    return sizeof(roster) + (size_t)b->max_ranks * sizeof(seat);
}

static wb_address loopback(void)
{
    return (wb_address){.v4 = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}}};
}

static wb_address address_of(const wb_bootstrap *b, int rank)
{
    return b->directory ? b->directory->contacts[rank].address : loopback();
}

static wb_status prepare(const wb_bootstrap *b, const wb_settings *settings, wb_address address,
                         bool everywhere, wb_bootstrap **next)
{
    WB_TRY(wb_bootstrap_new(settings, b->on_loss, b->on_loss_arg, next));
    WB_TRY(wb_serve_start(*next));
    pthread_mutex_lock(&(*next)->lock);
    const wb_status status = wb_listeners_open_at(*next, address, everywhere);
    pthread_mutex_unlock(&(*next)->lock);
    return status;
}

static void seat_ranks(wb_bootstrap *next, const roster *list)
{
    next->secret = list->secret;
    next->nranks = next->settled_nranks = list->settled_nranks;
    next->members = 0;
    next->unsettled = true;
    for (int rank = 0; rank < next->max_ranks; rank++) {
        const standing its = (standing)list->seats[rank].standing;
        next->directory->contacts[rank] = list->seats[rank].contact;
        next->losses[rank] = its == ABSENT ? WB_LOSS_ABSENT : WB_LOSS_NONE;
        next->is_newcomer[rank] = its == NEWCOMER;
        if (its != ABSENT && next->members++ == 0)
            next->arbiter = rank;
        if (its != ABSENT && rank >= next->nranks)
            next->nranks = rank + 1;
    }
}

static wb_status begin(wb_bootstrap *next, const roster *list)
{
    pthread_mutex_lock(&next->lock);
    next->welcome =
        wb_frame_new(next, WB_FRAME_WELCOME, 0, NULL,
                     sizeof(wb_directory) + (size_t)next->max_ranks * sizeof(wb_contact));
    if (next->welcome) {
        next->directory = (wb_directory *)next->welcome->payload;
        seat_ranks(next, list);
        wb_neighbours_dial(next);
        for (wb_listener listener = WB_LISTENER_MESSAGES; listener < WB_LISTENERS; listener++)
            wb_serve_listener(next, listener);
    }
    const wb_status status = wb_outcome_get(&next->failure);
    pthread_mutex_unlock(&next->lock);
    return status;
}

/* Messages are not encrypted, so the secret travels under one that only the door's ends know. */
static void mask_secret(const wb_bootstrap *door, roster *list)
{
    const wb_secret pad =
        wb_secret_mac(&door->secret, sizeof door->secret, "roster", sizeof "roster");
    for (size_t i = 0; i < WB_COUNT(pad.words); i++)
        list->secret.words[i] ^= pad.words[i];
}

/* Returns whether the count is over, and sets most_applicants if enough have come. */
static bool judge_counts(succession *s, const count_vote *votes, int timeout_ms)
{
    int applicants = 0, invitations = 0, most = 0, first = -1;
    bool overdue = false;
    for (int rank = 0; rank < s->b->nranks; rank++) {
        if (!s->voted[rank])
            continue;
        first = first < 0 ? rank : first;
        if (votes[rank].wanted != votes[first].wanted) {
            wb_outcome_set(s->refusal,
                           wb_fail(WB_ERR_MISMATCH,
                                   "rank %d expects %d newcomers, but rank %d expects %d", first,
                                   votes[first].wanted, rank, votes[rank].wanted));
            return true;
        }
        applicants += votes[rank].applicants;
        invitations += votes[rank].invitations;
        most = votes[rank].applicants > most ? votes[rank].applicants : most;
        overdue |= votes[rank].is_overdue;
    }
    if (applicants >= s->wanted)
        s->most_applicants = most < s->wanted ? most : s->wanted;
    else if (invitations < s->wanted)
        wb_outcome_set(s->refusal,
                       wb_fail(WB_ERR_PEER,
                               "%d newcomers are expected, but only %d invitations are open; one "
                               "ends when its newcomer or its inviter is lost",
                               s->wanted, invitations));
    else if (overdue)
        wb_outcome_set(s->refusal,
                       wb_fail(WB_ERR_TIMEOUT, "only %d of %d newcomers came within %d ms",
                               applicants, s->wanted, timeout_ms));
    return applicants >= s->wanted || s->refusal->status != WB_OK;
}

static wb_status await_applicants(succession *s, int timeout_ms)
{
    const int64_t deadline_ms = wb_now_ms() + timeout_ms;
    count_vote *votes = calloc((size_t)s->b->nranks, sizeof *votes);
    wb_status status;
    for (;; wb_sleep_us(RECOUNT_MS * 1000)) {
        count_vote mine = {.wanted = s->wanted,
                           .applicants = wb_invitations_count_applicants(s->invitations),
                           .is_overdue = wb_now_ms() >= deadline_ms};
        for (const wb_invitation *each = *s->invitations; each; each = each->next)
            mine.invitations++;
        status = wb_bootstrap_ballot(s->b, &mine, votes, s->voted, sizeof mine, s->ballot_ms);
        if (status != WB_OK || !votes || judge_counts(s, votes, timeout_ms))
            break;
    }
    free(votes);
    return status;
}

static wb_status seat_applicant(const succession *s, const wb_application *applicant)
{
    const int rank = applicant->rank, max_ranks = s->b->max_ranks;
    if (applicant->max_ranks != max_ranks || rank < 0 || rank >= max_ranks)
        return wb_fail(WB_ERR_MISMATCH,
                       "the newcomer that wants to be rank %d has max_ranks %d, but the job has %d",
                       rank, applicant->max_ranks, max_ranks);
    if (s->list->seats[rank].standing != ABSENT)
        return wb_fail(WB_ERR_MISMATCH, "a newcomer wants to be rank %d, but that number is taken",
                       rank);
    seat *seats = s->list->seats;
    seats[rank] = (seat){applicant->contact, NEWCOMER};
    if (applicant->is_on_inviters_host)
        seats[rank].contact.address = wb_address_moved(applicant->contact.address,
                                                       &seats[applicant->inviter].contact.address);
    /* A job that has been on one host gets an address by which other hosts know it. */
    for (seat *each = seats; !applicant->is_on_inviters_host && each < seats + max_ranks; each++)
        if (each->standing != ABSENT && wb_address_is_loopback(&each->contact.address))
            each->contact.address =
                wb_address_moved(each->contact.address, &applicant->inviters_address);
    return WB_OK;
}

/* Ranks may know each other by different addresses, so each keeps its own, with the new ports. */
static void seat_voters(const succession *s, const char *votes, size_t bytes)
{
    const wb_bootstrap *b = s->b;
    memset(s->list, 0, roster_bytes(b));
    s->list->settled_nranks = b->settled_nranks;
    for (int rank = b->nranks - 1; rank >= 0; rank--) {
        const seat_vote *vote = (const seat_vote *)(votes + (size_t)rank * bytes);
        if (!s->voted[rank])
            continue;
        const wb_address known = address_of(b, rank);
        s->list->seats[rank] = (seat){vote->contact, b->is_newcomer[rank] ? NEWCOMER : SETTLED};
        s->list->seats[rank].contact.address = wb_address_moved(vote->contact.address, &known);
        s->list->secret =
            wb_secret_mac(&b->secret, sizeof b->secret, &vote->salt, sizeof vote->salt);
    }
}

/* Returns how many of this rank's own applicants are to be answered. */
static int fill_roster(const succession *s, const char *votes, size_t bytes)
{
    int taken = 0, own = 0;
    seat_voters(s, votes, bytes);
    for (int rank = 0; rank < s->b->nranks; rank++) {
        const seat_vote *vote = (const seat_vote *)(votes + (size_t)rank * bytes);
        for (int i = 0; s->voted[rank] && i < vote->applicants && taken < s->wanted; i++, taken++) {
            wb_outcome_set(s->refusal, seat_applicant(s, &vote->applications[i]));
            own += rank == s->b->rank;
        }
    }
    if (taken < s->wanted)
        wb_outcome_set(s->refusal, wb_fail(WB_ERR_PEER, "a newcomer's inviter was lost"));
    if (s->refusal->status != WB_OK)
        seat_voters(s, votes, bytes);
    return own;
}

static bool answer(const succession *s, wb_bootstrap *door)
{
    mask_secret(door, s->list);
    wb_status status = wb_bootstrap_send(door, WB_INVITEE, WB_TAG_ANSWER, s->refusal,
                                         sizeof *s->refusal, s->answer_ms);
    if (status == WB_OK && s->refusal->status == WB_OK)
        status = wb_bootstrap_send(door, WB_INVITEE, WB_TAG_ROSTER, s->list, roster_bytes(s->b),
                                   s->answer_ms);
    mask_secret(door, s->list);
    return status == WB_OK;
}

/* A newcomer that does not hear is a lost rank of the successor. It may have stopped long ago, and
 * the steps that follow would wait minutes for it. */
static void answer_applicants(const succession *s, int count)
{
    for (wb_invitation **link = s->invitations; *link && count;) {
        if (!(*link)->has_applied) {
            link = &(*link)->next;
            continue;
        }
        if (!answer(s, (*link)->door) && s->refusal->status == WB_OK && s->next->directory) {
            pthread_mutex_lock(&s->next->lock);
            wb_bootstrap_lose(s->next, (*link)->application.rank, WB_LOSS_GIVEN_UP);
            pthread_mutex_unlock(&s->next->lock);
        }
        wb_invitation_end(link);
        count--;
    }
}

static wb_status agree_on_roster(succession *s)
{
    const size_t nranks = (size_t)s->b->nranks,
                 bytes = sizeof(seat_vote) + (size_t)s->most_applicants * sizeof(wb_application);
    char *votes = calloc(nranks + 1, bytes);
    if (!votes)
        return wb_fail_nomem("a ballot");
    seat_vote *mine = (seat_vote *)(votes + nranks * bytes);
    mine->contact = s->next->self.contact;
    for (const wb_invitation *each = *s->invitations; each && mine->applicants < s->most_applicants;
         each = each->next)
        if (each->has_applied) {
            mine->applications[mine->applicants] = each->application;
            mine->applications[mine->applicants++].inviter = s->b->rank;
        }
    wb_status status = wb_random(&mine->salt, sizeof mine->salt);
    if (status == WB_OK)
        status = wb_bootstrap_ballot(s->b, mine, votes, s->voted, bytes, s->ballot_ms);
    if (status == WB_OK) {
        const int own = fill_roster(s, votes, bytes);
        status = begin(s->next, s->list);
        answer_applicants(s, own);
    }
    free(votes);
    return status;
}

static wb_status succeed(succession *s, const wb_settings *settings, int timeout_ms)
{
    const wb_bootstrap *b = s->b;
    const wb_address own = address_of(b, b->rank);
    const bool expects_other_hosts =
        s->wanted && wb_address_is_loopback(&own) && !wb_allows_only_loopback(settings);
    if (!s->voted || !s->list)
        return wb_fail_nomem("the list of ranks");
    WB_TRY(prepare(b, settings, own,
                   b->listens_everywhere || expects_other_hosts || !wb_address_is_own(&own),
                   &s->next));
    WB_TRY(await_applicants(s, timeout_ms));
    return agree_on_roster(s);
}

static wb_status keep_if(wb_status status, wb_bootstrap *next, wb_bootstrap **successor)
{
    if (status != WB_OK)
        wb_bootstrap_destroy(next);
    *successor = status == WB_OK ? next : NULL;
    return status;
}

wb_status wb_bootstrap_succeed(wb_bootstrap *b, const wb_settings *settings, wb_invitation **list,
                               int newcomers, int timeout_ms, wb_bootstrap **successor,
                               wb_outcome *refusal)
{
    wb_outcome now = {0};
    succession s = {.b = b,
                    .invitations = list,
                    .refusal = &now,
                    .wanted = newcomers,
                    .ballot_ms =
                        timeout_ms < INT32_MAX / 4 ? 2 * timeout_ms + BALLOT_GRACE_MS : timeout_ms,
                    .answer_ms = timeout_ms / 2 + ANSWER_GRACE_MS,
                    .voted = calloc((size_t)b->nranks, sizeof(bool)),
                    .list = malloc(roster_bytes(b))};
    const wb_outcome outcome = wb_outcome_of(succeed(&s, settings, timeout_ms));
    free(s.voted);
    free(s.list);
    wb_outcome_set(refusal, wb_outcome_get(&now));
    return keep_if(wb_outcome_get(&outcome), s.next, successor);
}

static wb_status apply(wb_bootstrap *b, const wb_settings *settings, int timeout_ms,
                       wb_bootstrap **door, wb_bootstrap **next, roster *list)
{
    wb_outcome answer;
    wb_status status = wb_door_enter(&b->invitation, settings, timeout_ms, door);
    if (status == WB_OK) {
        WB_TRY(prepare(b, settings, address_of(*door, WB_INVITEE),
                       !wb_allows_only_loopback(settings), next));
        const wb_application mine = {.rank = b->rank,
                                     .max_ranks = b->max_ranks,
                                     .machine = wb_machine_id(),
                                     .contact = (*next)->self.contact};
        status = wb_bootstrap_send(*door, WB_INVITER, WB_TAG_APPLICATION, &mine, sizeof mine,
                                   timeout_ms);
    }
    if (status == WB_OK && (status = wb_bootstrap_recv(*door, WB_INVITER, WB_TAG_ANSWER, &answer,
                                                       sizeof answer, timeout_ms)) == WB_OK) {
        WB_TRY(wb_outcome_get(&answer));
        status =
            wb_bootstrap_recv(*door, WB_INVITER, WB_TAG_ROSTER, list, roster_bytes(b), timeout_ms);
    }
    if (status != WB_OK)
        return wb_fail(status, "the inviter, here called rank 0, did not admit this rank: %s",
                       wb_last_error());
    mask_secret(*door, list);
    return begin(*next, list);
}

wb_status wb_bootstrap_apply(wb_bootstrap *b, const wb_settings *settings, int timeout_ms,
                             wb_bootstrap **successor)
{
    wb_bootstrap *door = NULL, *next = NULL;
    roster *list = malloc(roster_bytes(b));
    const wb_status status = list ? apply(b, settings, timeout_ms, &door, &next, list)
                                  : wb_fail_nomem("the list of ranks");
    wb_bootstrap_destroy(door);
    free(list);
    return keep_if(status, next, successor);
}

bool wb_bootstrap_is_outside(const wb_bootstrap *b)
{
    return b->outside;
}

bool wb_bootstrap_is_newcomer(const wb_bootstrap *b, int rank)
{
    return b->is_newcomer[rank];
}

bool wb_bootstrap_may_still_run(const wb_bootstrap *old, int rank)
{
    const wb_loss_reason reason = atomic_load(&old->losses[rank]);
    return reason != WB_LOSS_LEFT && reason != WB_LOSS_CLOSED && reason != WB_LOSS_ABSENT;
}

void wb_bootstrap_settle(wb_bootstrap *b)
{
    pthread_mutex_lock(&b->lock);
    b->unsettled = false;
    b->settled_nranks = b->nranks;
    memset(b->is_newcomer, 0, (size_t)b->max_ranks * sizeof *b->is_newcomer);
    pthread_mutex_unlock(&b->lock);
}

/* No rank sends the user's messages in the successor before all have come this far. */
void wb_bootstrap_hand_over(wb_bootstrap *old, wb_bootstrap *successor)
{
    pthread_mutex_lock(&old->lock);
    pthread_mutex_lock(&successor->lock);
    for (const wb_frame_node *node = old->mailbox.first; node; node = node->next) {
        const wb_frame_header *header = &node->frame->header;
        const int sender = (int)header->rank;
        if (header->number >= WB_FIRST_PRIVATE_TAG || !wb_bootstrap_has(successor, sender) ||
            successor->is_newcomer[sender])
            continue;
        wb_frame *copy = wb_frame_new(successor, WB_FRAME_MESSAGE, header->number,
                                      node->frame->payload, header->bytes);
        if (copy)
            copy->header.rank = header->rank;
        wb_frames_push(successor, &successor->mailbox, copy);
        wb_frame_drop(copy);
    }
    pthread_mutex_unlock(&successor->lock);
    pthread_mutex_unlock(&old->lock);
    wb_bootstrap_destroy(old);
}
