/* Epochs. A bootstrap's ranks never change, so a job changes its ranks by moving to a successor: a
 * new bootstrap with its own sockets and secret, which the ranks that were left out do not know.
 *
 *   1. wb_bootstrap_call_roll   All living ranks have come, or have been given up on.
 *   2. wb_bootstrap_succeed     Ballots fix the successor's ranks. Inviters tell their newcomers,
 *                               who wait in wb_bootstrap_apply.
 *   3. wb_bootstrap_hand_over   Each rank leaves the old bootstrap.
 *
 * A rank that is lost on the way is either left out, or is a lost rank of the successor.
 * test/spin/epoch.pml checks the ballots and the rounds of comm/regroup.c. */
#ifndef WB_HOST_BOOTSTRAP_EPOCH_H
#define WB_HOST_BOOTSTRAP_EPOCH_H

#include "base/error.h"
#include "bootstrap/bootstrap.h"

typedef struct wb_invitation wb_invitation; /* a list */

/* Local. An invitation serves one newcomer, and lasts until that has had its answer. */
wb_status wb_invitation_add(const wb_bootstrap *b, const wb_settings *settings,
                            wb_invitation **list, wb_id *id);
int wb_invitations_count_applicants(wb_invitation **list);
void wb_invitations_withdraw(wb_invitation **list, const wb_id *id); /* all, if `id` is NULL */
int wb_invitation_max_ranks(const wb_id *id);                        /* 0 for any other id */

/* At the deadline the ranks that have not come are given up on, if at least half have. Otherwise it
 * gives WB_ERR_TIMEOUT, and has changed nothing. */
wb_status wb_bootstrap_call_roll(wb_bootstrap *b, const char *what, int timeout_ms);

/* An all-gather that goes on despite losses. All ranks that return WB_OK get the same votes and the
 * same `voted`, which is false for the ranks that were lost first. A rank that takes longer than
 * `timeout_ms` is given up on. It fails only on a rank that is out of the job. */
wb_status wb_bootstrap_ballot(wb_bootstrap *b, const void *mine, void *all, bool *voted,
                              size_t bytes, int timeout_ms);

/* Waits up to `timeout_ms` for so many newcomers. If they do not all come and fit, `refusal` says
 * why on every rank, and the successor has none of them. Fails as a ballot does. */
wb_status wb_bootstrap_succeed(wb_bootstrap *b, const wb_settings *settings, wb_invitation **list,
                               int newcomers, int timeout_ms, wb_bootstrap **successor,
                               wb_outcome *refusal);

/* The same for a newcomer, whose bootstrap is "outside" until then. */
bool wb_bootstrap_is_outside(const wb_bootstrap *b);
wb_status wb_bootstrap_apply(wb_bootstrap *b, const wb_settings *settings, int timeout_ms,
                             wb_bootstrap **successor);

/* Destroys `old`. The user's messages that are yet to be received move to the successor. */
void wb_bootstrap_hand_over(wb_bootstrap *old, wb_bootstrap *successor);

/* Whether a rank of `old` that the successor lacks may still be running. */
bool wb_bootstrap_may_still_run(const wb_bootstrap *old, int rank);

/* From a successor's start until wb_bootstrap_settle, its newcomers are marked, also in its own
 * successors, and any loss ends each wait for a message or a descriptor. */
bool wb_bootstrap_is_newcomer(const wb_bootstrap *b, int rank);
void wb_bootstrap_settle(wb_bootstrap *b);

#endif
