/* wb_comm_regroup. The ranks keep their memory and their context, and make all else anew:
 *
 *   1. The living ranks and the newcomers move to a new bootstrap (bootstrap/epoch.h).
 *   2. take_down stops the engine and unmaps the peers.
 *   3. build_up learns the facts, starts an engine and shares every buffer again.
 *   4. A ballot shows whether that worked on all who are left. If not, they go round again. */
#include <stdlib.h>
#include <string.h>

#include <warpbell/impl/primitives.h>
#include <warpbell/trace.h>

#include "base/os.h"
#include "comm/comm.h"
#include "comm/teams.h"

enum { LETTING_GO_MS = 2000 };

static const char regrouping[] = "wb_comm_regroup";

typedef struct regroup {
    wb_comm *comm;
    int newcomers;      /* that are still to be fetched */
    int admitting;      /* that must be there in the end */
    wb_outcome refusal; /* why none is admitted */
    bool was_mapped;    /* by a rank that is gone */
    int may_still_run;  /* such a rank, or -1 */
    bool had_fabric_handles;
} regroup;

wb_status wb_comm_invite(wb_comm *comm, wb_id *id)
{
    WB_REQUIRE(comm);
    WB_REQUIRE(id);
    if (comm->epoch < 0)
        return wb_fail(WB_ERR_ARG, "wb_comm_invite: this rank has yet to be admitted itself");
    (void)wb_invitations_count_applicants(&comm->invitations); /* ends those that are spent */
    return wb_invitation_add(comm->job.bootstrap, &comm->job.settings, &comm->invitations, id);
}

wb_status wb_comm_uninvite(wb_comm *comm, const wb_id *id)
{
    WB_REQUIRE(comm);
    WB_REQUIRE(id);
    wb_invitations_withdraw(&comm->invitations, id);
    return WB_OK;
}

int wb_comm_applicants(wb_comm *comm)
{
    return comm && !comm->inherited ? wb_invitations_count_applicants(&comm->invitations) : 0;
}

static void note_departures(regroup *self, const wb_bootstrap *successor)
{
    wb_comm *comm = self->comm;
    const wb_job *job = &comm->job;
    const bool queued_peers_map = comm->engine && comm->engine->ops->maps_queued_peers;
    for (int rank = 0; rank < job->nranks; rank++) {
        const bool stays =
            wb_bootstrap_has(successor, rank) && wb_bootstrap_is_newcomer(successor, rank) ==
                                                     wb_bootstrap_is_newcomer(job->bootstrap, rank);
        if (stays || rank == job->rank || job->links[rank].state == WB_LINKS_NONE ||
            (!job->links[rank].mapped && !queued_peers_map))
            continue;
        self->was_mapped = true;
        if (wb_bootstrap_may_still_run(job->bootstrap, rank))
            self->may_still_run = rank;
    }
    for (int index = 0; self->was_mapped && self->may_still_run >= 0 && index < WBI_MAX_BUFFERS;
         index++)
        comm->buffers[index].is_exposed = comm->buffers[index].live;
}

static void move_to(wb_comm *comm, wb_bootstrap *successor)
{
    wb_job *job = &comm->job;
    wbi_control *control = comm->context.control;
    wb_loss_watch_stop(comm);
    pthread_mutex_lock(&comm->bootstrap_lock);
    wb_bootstrap_hand_over(job->bootstrap, successor);
    job->bootstrap = successor;
    if (wb_load32(&control->aborted))
        wb_bootstrap_abort(successor);
    pthread_mutex_unlock(&comm->bootstrap_lock);
}

static wb_status tell_followers(wb_comm *comm, int index, wb_regroup_step step)
{
    const wb_buffer_state *buffer = &comm->buffers[index];
    return buffer->follower ? buffer->follower(buffer->follower_arg, step) : WB_OK;
}

/* Leaves every peer lost, so kernels are safe whatever becomes of the regroup. */
static wb_status take_down(wb_comm *comm)
{
    wb_job *job = &comm->job;
    wbi_control *control = comm->context.control;
    wb_routes_stop(comm);
    for (int rank = 0; rank < job->max_ranks; rank++) {
        job->links[rank].mapped = rank == job->rank;
        job->links[rank].state = rank == job->rank ? WB_LINKS_NEEDLESS : WB_LINKS_NONE;
        wb_store32((uint32_t *)wbi_lost_words(control) + rank,
                   !wb_bootstrap_has(job->bootstrap, rank));
        for (int channel = 0; channel < job->settings.channels; channel++)
            wb_store32(wb_cut_word(job, rank, channel), WBI_CUT_NONE);
    }
    wb_store32(&control->host_makes_cuts, 0);
    comm->context.left_unfinished = job->has_stragglers = false;
    wb_outcome outcome = wb_outcome_of(wb_context_set_routes(&comm->context, NULL, NULL));
    for (int index = 0; index < WBI_MAX_BUFFERS; index++)
        if (comm->buffers[index].live) {
            wb_outcome_set(&outcome, tell_followers(comm, index, WB_REGROUP_UNLINKED));
            wb_symmetric_unshare(&comm->buffers[index].memory);
        }
    wb_outcome_set(&outcome, wb_comm_clear_status(comm));
    return wb_outcome_get(&outcome);
}

/* A rank that was given up on may wake, and store through its old mappings. So our own memory moves
 * to new pages. Fails if it is still open to such a rank. */
static wb_status move_away(const regroup *self, const wb_buffer_state *buffer, int64_t deadline_ms)
{
    const wb_platform *platform = &self->comm->job.platform;
    const wb_symmetric *memory = &buffer->memory;
    if (!self->was_mapped && !buffer->is_exposed &&
        (self->had_fabric_handles || !platform->uses_fabric_handles))
        return WB_OK;
    wb_status status;
    while ((status = wb_memory_renew(platform, memory->copies[memory->rank].memory)) != WB_OK &&
           buffer->is_exposed && wb_now_ms() < deadline_ms)
        wb_sleep_us(1000); /* a thread of this process may be about to let go of it */
    return buffer->is_exposed ? status : WB_OK;
}

/* The caller's memory cannot move, so the rank must have let go of it. */
static wb_status get_back(const regroup *self, const wb_symmetric *memory, int64_t deadline_ms)
{
    if (self->may_still_run < 0)
        wb_loan_clear_far_peers(memory->loan);
    for (; wb_loan_is_out(memory->loan); wb_sleep_us(1000))
        if (wb_now_ms() >= deadline_ms)
            return wb_fail(WB_ERR_PEER, "it is registered memory");
    return WB_OK;
}

/* A buffer that stays open to such a rank keeps newcomers out, whose data it could overwrite. If it
 * has a follower it stops the whole regroup, since that would take its places into use again. */
static wb_status shut_out(regroup *self, const int *order, int count)
{
    wb_outcome open = {0};
    const int64_t grace_ends_ms = wb_now_ms() + LETTING_GO_MS;
    for (int i = 0; i < count; i++) {
        wb_buffer_state *buffer = &self->comm->buffers[order[i]];
        const bool must_close = self->admitting || buffer->follower;
        const int64_t deadline_ms = must_close ? grace_ends_ms : 0;
        buffer->is_exposed =
            (buffer->memory.borrowed ? get_back(self, &buffer->memory, deadline_ms)
                                     : move_away(self, buffer, deadline_ms)) != WB_OK;
        if (buffer->is_exposed && must_close)
            wb_outcome_set(&open, WB_ERR_PEER);
    }
    self->was_mapped = false;
    if (open.status == WB_OK)
        return WB_OK;
    return wb_fail(WB_ERR_PEER,
                   "a rank that is out of the job may still write to a buffer that cannot be "
                   "moved, since %s; end that rank first",
                   open.sentence);
}

static wb_status build_up(regroup *self, wb_status taken_down)
{
    wb_comm *comm = self->comm;
    wb_job *job = &comm->job;
    int order[WBI_MAX_BUFFERS], count;
    WB_TRY(wb_job_agree(job, regrouping, taken_down, NULL, NULL, 0));
    WB_TRY(wb_job_learn_anew(job, regrouping));
    WB_TRY(wb_inventory_match(comm, regrouping, order, &count));
    const wb_status closed = shut_out(self, order, count);
    WB_TRY(
        wb_job_agree(job, regrouping, closed ? closed : wb_loss_watch_start(comm), NULL, NULL, 0));
    WB_TRY(wb_routes_start(comm));
    wb_loss_watch_serve_cuts(comm);
    wb_loss_watch_tell_again(comm);
    WB_TRY(wb_links_connect_again(comm, regrouping));
    for (int i = 0; i < count; i++) {
        WB_TRY(wb_buffer_share_anew(comm, order[i], regrouping));
        if (comm->buffers[order[i]].team)
            WB_TRY(wb_team_renew(comm, regrouping, order[i]));
    }
    wb_status status = WB_OK;
    comm->is_in_follower = true;
    for (int i = 0; i < count && status == WB_OK; i++)
        status = tell_followers(comm, order[i], WB_REGROUP_LINKED);
    comm->is_in_follower = false;
    return status;
}

typedef struct verdict {
    wb_outcome failure; /* the first that a loss does not explain, else any */
    bool has_loss;
    int newcomers; /* that have voted */
} verdict;

static wb_status judge(wb_job *job, wb_status built, verdict *found)
{
    const size_t nranks = (size_t)wb_bootstrap_nranks(job->bootstrap);
    const wb_outcome mine = wb_outcome_of(built);
    wb_outcome *all = calloc(nranks, sizeof *all);
    bool *voted = calloc(nranks, sizeof *voted);
    const wb_status status = wb_bootstrap_ballot(job->bootstrap, &mine, all, voted, sizeof mine,
                                                 wb_job_step_timeout_ms(job));
    *found = (verdict){0};
    for (int rank = 0; status == WB_OK && all && voted && rank < (int)nranks; rank++) {
        found->has_loss |= !voted[rank] && wb_bootstrap_has(job->bootstrap, rank);
        found->newcomers += voted[rank] && wb_bootstrap_is_newcomer(job->bootstrap, rank);
        if (voted[rank] && found->failure.status == WB_OK)
            found->failure = all[rank];
    }
    free(all);
    free(voted);
    return status;
}

static int count_newcomers(const wb_bootstrap *bootstrap)
{
    int count = 0;
    for (int rank = 0; rank < wb_bootstrap_nranks(bootstrap); rank++)
        count += wb_bootstrap_is_newcomer(bootstrap, rank);
    return count;
}

static wb_status find_successor(regroup *self, wb_bootstrap **successor)
{
    wb_job *job = &self->comm->job;
    const int newcomers = self->newcomers;
    self->newcomers = 0;
    if (wb_bootstrap_is_outside(job->bootstrap))
        return wb_bootstrap_apply(job->bootstrap, &job->settings, job->timeout_ms, successor);
    return wb_bootstrap_succeed(job->bootstrap, &job->settings, &self->comm->invitations, newcomers,
                                job->timeout_ms, successor, &self->refusal);
}

/* Each turn ends the regroup or has fewer ranks than the last. `*is_out` says that this rank failed
 * alone. */
static wb_status go_round(regroup *self, bool *is_out)
{
    wb_comm *comm = self->comm;
    for (bool first = true;; first = false) {
        wb_bootstrap *successor;
        verdict found;
        *is_out = true;
        WB_TRY(find_successor(self, &successor));
        if (first)
            self->admitting = count_newcomers(successor);
        note_departures(self, successor);
        move_to(comm, successor);
        WB_TRY(judge(&comm->job, build_up(self, take_down(comm)), &found));
        if (found.newcomers < self->admitting)
            wb_outcome_set(&self->refusal,
                           wb_fail(WB_ERR_PEER, "a newcomer was lost on its way in"));
        else if (self->admitting && !found.has_loss)
            wb_outcome_set(&self->refusal, wb_outcome_get(&found.failure));
        const bool sends_away = self->admitting && self->refusal.status != WB_OK;
        if (sends_away && wb_bootstrap_is_newcomer(successor, comm->job.rank))
            return wb_outcome_get(&self->refusal);
        *is_out = false;
        if (sends_away)
            self->admitting = 0;
        else if (!found.has_loss)
            return wb_outcome_get(&found.failure);
    }
}

static wb_status regroup_ranks(regroup *self)
{
    wb_comm *comm = self->comm;
    wb_job *job = &comm->job;
    const bool was_outside = wb_bootstrap_is_outside(job->bootstrap);
    for (int index = 0; index < WBI_MAX_BUFFERS && !was_outside; index++)
        (void)tell_followers(comm, index, WB_REGROUP_ENTERED);
    if (!was_outside)
        WB_TRY(wb_bootstrap_call_roll(job->bootstrap, regrouping, job->timeout_ms));
    /* What does not land now was on a link that has failed. The ballots that follow show that all
     * ranks have flushed. */
    (void)wb_comm_flush(comm);
    bool is_out;
    const wb_outcome outcome = wb_outcome_of(go_round(self, &is_out));
    comm->is_unlinked = outcome.status != WB_OK;
    if (comm->is_unlinked) {
        wb_loss_watch_stop(comm);
        (void)take_down(comm);
    }
    if (is_out)
        (void)wb_comm_abort(comm);
    else
        wb_bootstrap_settle(job->bootstrap);
    if (wb_load32(&comm->context.control->aborted))
        wb_context_abort(&comm->context);
    comm->epoch = is_out && was_outside ? -1 : comm->epoch + (outcome.status == WB_OK);
    WB_TRY(wb_outcome_get(&outcome));
    return wb_outcome_get(&self->refusal)
               ? wb_fail(self->refusal.status,
                         "no newcomer was admitted, but the other ranks have regrouped: %s",
                         self->refusal.sentence)
               : WB_OK;
}

wb_status wb_comm_regroup(wb_comm *comm, int newcomers)
{
    WB_TRACE_CALL();
    WB_REQUIRE(comm);
    if (newcomers < 0 || newcomers >= comm->job.max_ranks)
        return wb_fail(WB_ERR_ARG, "wb_comm_regroup: %d newcomers: max_ranks is %d", newcomers,
                       comm->job.max_ranks);
    regroup self = {.comm = comm,
                    .newcomers = newcomers,
                    .may_still_run = -1,
                    .had_fabric_handles = comm->job.platform.uses_fabric_handles};
    wb_comm_enter(comm);
    const wb_status status = regroup_ranks(&self);
    wb_comm_leave(comm);
    return status && strncmp(wb_last_error(), regrouping, strlen(regrouping)) != 0
               ? wb_fail(status, "%s: %s", regrouping, wb_last_error())
               : status;
}
