/* Teams, and the lists of ranks from which they are usually made. A team is a small buffer. */
#include "comm/teams.h"

#include <stdlib.h>
#include <string.h>

#include <warpbell/trace.h>

#include "base/error.h"
#include "comm/comm.h"

static int position_on_host(const wb_cluster *cluster, int rank)
{
    int position = 0;
    for (int earlier = 0; earlier < rank; earlier++)
        position += cluster->facts[earlier].host == cluster->facts[rank].host;
    return position;
}

static int list_ranks(const wb_comm *comm, bool by_rail, int *ranks, int capacity)
{
    if (!comm)
        return 0;
    const wb_cluster *cluster = &comm->job.cluster;
    const int rail = position_on_host(cluster, comm->job.rank);
    int count = 0;
    for (int rank = 0; rank < cluster->nranks; rank++) {
        if (by_rail ? position_on_host(cluster, rank) != rail
                    : cluster->facts[rank].host != cluster->facts[comm->job.rank].host)
            continue;
        if (ranks && count < capacity)
            ranks[count] = rank;
        count++;
    }
    return count;
}

int wb_comm_host_ranks(const wb_comm *comm, int *ranks, int capacity)
{
    return list_ranks(comm, false, ranks, capacity);
}

int wb_comm_rail_ranks(const wb_comm *comm, int *ranks, int capacity)
{
    return list_ranks(comm, true, ranks, capacity);
}

/* Checks `ranks` and writes them, sorted, after `state`. That array first serves as a flag for each
 * rank. The size stays 0 unless this rank is a member. */
static wb_status read_members(const wb_job *job, const int *ranks, int count, wbi_team_state *state)
{
    int32_t *members = (int32_t *)(state + 1);
    if (count < WB_ALL_RANKS || (count > 0 && !ranks))
        return wb_fail(WB_ERR_ARG,
                       "wb_team_create: needs a list of ranks, or the count WB_ALL_RANKS");
    for (int i = 0; i < count; i++) {
        if (ranks[i] < 0 || ranks[i] >= job->nranks)
            return wb_fail(WB_ERR_ARG, "wb_team_create: %d is not a rank from 0 to %d", ranks[i],
                           job->nranks - 1);
        if (members[ranks[i]]++)
            return wb_fail(WB_ERR_ARG, "wb_team_create: rank %d is listed twice", ranks[i]);
    }
    const bool all = count == WB_ALL_RANKS, joins = all || members[job->rank];
    for (int rank = 0; joins && rank < job->nranks; rank++)
        if (all || members[rank])
            members[state->size++] = rank;
    return WB_OK;
}

static uint64_t fingerprint(const wbi_team_state *state)
{
    uint64_t hash = 0;
    for (int i = 0; i < state->size; i++)
        hash = (hash + (uint64_t)wbi_team_members(state)[i] + 1) * 0x9e3779b97f4a7c15u ^ hash >> 32;
    return hash;
}

static wb_status compare_with_members(const wb_job *job, const wbi_team_state *state,
                                      const uint64_t *all)
{
    for (int i = 0; i < state->size; i++)
        if (all[wbi_team_members(state)[i]] != all[job->rank])
            return wb_fail(WB_ERR_MISMATCH,
                           "wb_team_create: its team has rank %d, which gave another list",
                           wbi_team_members(state)[i]);
    return WB_OK;
}

static wb_status create(wb_comm *comm, wbi_team_state *state, uint64_t *all, wb_team *team)
{
    wb_job *job = &comm->job;
    const uint64_t mine = fingerprint(state);
    WB_TRY(wb_job_meet(job, "wb_team_create", WB_OK, &mine, all, sizeof mine));
    const wb_symmetric_request request = {.what = "wb_team_create",
                                          .status = compare_with_members(job, state, all),
                                          .bytes =
                                              WBI_TEAM_SIGNAL_OFFSET(job->nranks, job->nranks)};
    wb_buffer buffer;
    WB_TRY(wb_buffer_create(comm, request, &buffer));
    state->ctx = wb_comm_ctx(comm);
    wb_comm_enter(comm);
    wb_status status =
        job->platform.ops->copy(&job->platform, wb_buffer_ptr(comm, buffer), state,
                                sizeof *state + (size_t)state->size * sizeof(int32_t));
    status = wb_job_agree(job, request.what, status, NULL, NULL, 0);
    const int index = wb_buffer_index(comm, buffer);
    if (status == WB_OK)
        comm->buffers[index].holds_own_team = state->size > 0;
    else
        wb_buffer_empty(comm, index);
    wb_comm_leave(comm);
    *team = status == WB_OK ? (wb_team)buffer : NULL;
    return status;
}

wb_status wb_team_create(wb_comm *comm, const int *ranks, int count, wb_team *team)
{
    WB_TRACE_CALL();
    WB_REQUIRE(comm);
    const size_t nranks = (size_t)comm->job.nranks;
    wbi_team_state *state = calloc(1, sizeof *state + nranks * sizeof(int32_t));
    uint64_t *all = calloc(nranks, sizeof *all);
    if (team)
        *team = NULL;
    wb_status status = !team            ? wb_fail(WB_ERR_ARG, "wb_team_create: `team` is NULL")
                       : !state || !all ? wb_fail_nomem("a team")
                                        : read_members(&comm->job, ranks, count, state);
    if (status == WB_OK)
        status = create(comm, state, all, team);
    else
        status = wb_job_meet(&comm->job, __func__, status, NULL, NULL, sizeof *all);
    free(state);
    free(all);
    return status;
}

wb_status wb_team_check(const wb_comm *comm, const char *call, wb_team team)
{
    const int index = wb_buffer_index(comm, (wb_buffer)team);
    if (index < 0)
        return wb_fail(WB_ERR_ARG, "%s: `team` is not a live team of this communicator", call);
    if (!comm->buffers[index].holds_own_team)
        return wb_fail(WB_ERR_ARG, "%s: `team` is a plain buffer, or this rank is not in the team",
                       call);
    return WB_OK;
}

wb_status wb_team_tolerate_loss(wb_comm *comm, wb_team team)
{
    WB_REQUIRE(comm);
    WB_TRY(wb_team_check(comm, __func__, team));
    const wb_platform *platform = &comm->job.platform;
    wbi_team_state *state = wb_buffer_ptr(comm, (wb_buffer)team);
    const uint32_t yes = 1;
    wb_comm_enter(comm);
    const wb_status status =
        platform->ops->copy(platform, &state->tolerates_loss, &yes, sizeof yes);
    wb_comm_leave(comm);
    return status;
}

wb_status wb_team_destroy(wb_comm *comm, wb_team team)
{
    WB_TRACE_CALL();
    WB_REQUIRE(comm);
    return wb_buffer_destroy(comm, (wb_buffer)team, __func__);
}
