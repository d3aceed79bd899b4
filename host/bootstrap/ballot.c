/* wb_bootstrap_ballot. The lowest living rank leads. It gathers the votes, sends the result to the
 * others in rising order, and then tells them in falling order to act on it.
 *
 * So whenever a leader is lost, its heir has the result if any living rank has, and has not yet
 * acted unless all have. The heir sends that result again, or gathers anew if it has none. */
#include <stdlib.h>
#include <string.h>

#include "bootstrap/internal.h"

typedef enum step { VOTE, RESULT, ACT, STEPS } step;

enum { BALLOTS_APART = 1 << 16, SLICE_MS = 250, LEADERS_EXTRA_SHARES = 2 };

typedef struct ballot {
    wb_bootstrap *b;
    uint32_t first_tag;
    const void *mine;
    size_t bytes, result_bytes;
    char *result; /* each rank's vote, and then whether it has voted */
    bool has_result;
    int timeout_ms;
} ballot;

static bool *voted_in(const ballot *self)
{
    return (bool *)self->result + self->bytes * (size_t)self->b->nranks;
}

static bool is_out(wb_bootstrap *b)
{
    pthread_mutex_lock(&b->lock);
    const bool out = b->expelled || b->failure.status != WB_OK;
    pthread_mutex_unlock(&b->lock);
    return out;
}

/* Returns only when the message has passed or one of the two ranks is lost. The wait is counted in
 * slices, so the time for which this process was stopped hardly counts. */
static bool pass(const ballot *self, int peer, step which, void *received, const void *sent,
                 size_t bytes, int shares)
{
    wb_bootstrap *b = self->b;
    const uint32_t tag = self->first_tag + which;
    wb_status status = WB_ERR_TIMEOUT;
    for (int64_t waited_ms = 0;
         status == WB_ERR_TIMEOUT && waited_ms < (int64_t)shares * self->timeout_ms;
         waited_ms += SLICE_MS * (sent ? 8 : 1))
        status = sent ? wb_bootstrap_send(b, peer, tag, sent, bytes, SLICE_MS * 8)
                      : wb_bootstrap_recv(b, peer, tag, received, bytes, SLICE_MS);
    pthread_mutex_lock(&b->lock);
    if (status == WB_ERR_TIMEOUT || status == WB_ERR_MISMATCH)
        wb_bootstrap_lose(b, peer, WB_LOSS_GIVEN_UP);
    else if (status != WB_OK && status != WB_ERR_PEER) /* this rank's own trouble */
        wb_bootstrap_give_up(b, status);
    pthread_mutex_unlock(&b->lock);
    /* A message that came before the peer was given up on must count: its sender has gone on. */
    if (status == WB_ERR_TIMEOUT && !sent)
        status = wb_bootstrap_recv(b, peer, tag, received, bytes, 0);
    return status == WB_OK;
}

static bool tell(const ballot *self, int peer, step which, const void *data, size_t bytes)
{
    return pass(self, peer, which, NULL, data, bytes, 1);
}

/* A leader may itself have to wait out a rank, so it gets longer. */
static bool hear(const ballot *self, int peer, step which, void *data, size_t bytes)
{
    return pass(self, peer, which, data, NULL, bytes, which == VOTE ? 1 : 1 + LEADERS_EXTRA_SHARES);
}

static void lead(ballot *self)
{
    const int rank = self->b->rank, nranks = self->b->nranks;
    for (int peer = rank; !self->has_result && peer < nranks; peer++) {
        char *vote = self->result + self->bytes * (size_t)peer;
        if (peer == rank)
            memcpy(vote, self->mine, self->bytes);
        voted_in(self)[peer] = peer == rank || (hear(self, peer, VOTE, vote, self->bytes) &&
                                                !wb_bootstrap_loss(self->b, peer));
    }
    for (int peer = rank + 1; peer < nranks; peer++)
        tell(self, peer, RESULT, self->result, self->result_bytes);
    for (int peer = nranks - 1; peer > rank; peer--)
        tell(self, peer, ACT, "", 0);
}

static bool follow(ballot *self, int leader)
{
    tell(self, leader, VOTE, self->mine, self->bytes);
    if (!hear(self, leader, RESULT, self->result, self->result_bytes))
        return false;
    self->has_result = true;
    return hear(self, leader, ACT, NULL, 0);
}

wb_status wb_bootstrap_ballot(wb_bootstrap *b, const void *mine, void *all, bool *voted,
                              size_t bytes, int timeout_ms)
{
    const size_t nranks = (size_t)b->nranks;
    ballot self = {.b = b,
                   .first_tag = WB_FIRST_BALLOT_TAG + b->ballots++ % BALLOTS_APART * STEPS,
                   .mine = mine,
                   .bytes = bytes,
                   .result_bytes = nranks * (bytes + sizeof(bool)),
                   .result = calloc(nranks, bytes + sizeof(bool)),
                   .timeout_ms = timeout_ms};
    pthread_mutex_lock(&b->lock);
    b->ballot_is_open = true;
    if (!self.result || !all || !voted)
        wb_bootstrap_give_up(b, wb_fail_nomem("a ballot"));
    pthread_mutex_unlock(&b->lock);
    int leader = b->arbiter;
    while (leader < b->rank && !is_out(b) && !follow(&self, leader))
        leader++;
    if (leader == b->rank && self.result && !is_out(b))
        lead(&self);
    pthread_mutex_lock(&b->lock);
    b->ballot_is_open = false;
    const wb_status status = wb_bootstrap_check_standing(b);
    pthread_mutex_unlock(&b->lock);
    if (status == WB_OK && self.result && all && voted) {
        memcpy(all, self.result, nranks * bytes);
        memcpy(voted, voted_in(&self), nranks * sizeof(bool));
    }
    free(self.result);
    return status;
}
