/* Teams, and the lists of ranks from which they are usually made. A team is a small buffer. */
#include "comm/teams.h"

#include <stdlib.h>

#include <warpbell/trace.h>

#include "base/error.h"
#include "base/os.h"
#include "comm/comm.h"

/* The ranks that were asked for, there or not, so that a regroup can list the members anew. */
typedef struct wb_team_list {
    int count; /* as wb_team_create got it */
    bool has_own_rank;
    bool listed[]; /* max_ranks of them */
} wb_team_list;

static bool is_beside(const wb_job *job, bool by_rail, int rank)
{
    const wb_facts *mine = &job->cluster.facts[job->rank], *its = &job->cluster.facts[rank];
    return rank < job->nranks && !its->absent &&
           (by_rail ? its->rail == mine->rail : its->host == mine->host);
}

/* A newcomer lists none. If it listed itself alone, it could make a team of that unawares. */
static int list_ranks(const wb_comm *comm, bool by_rail, int *ranks, int capacity)
{
    int count = 0;
    for (int rank = 0; comm && comm->epoch >= 0 && rank < comm->job.nranks; rank++) {
        if (!is_beside(&comm->job, by_rail, rank))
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

static void list_anew(const wb_job *job, wb_team_list *list)
{
    for (int rank = 0; list->count < 0 && rank < job->max_ranks; rank++)
        list->listed[rank] =
            list->count == WB_ALL_RANKS || is_beside(job, list->count == WB_RAIL_RANKS, rank);
}

static wb_status read_list(const wb_job *job, const int *ranks, int count, wb_team_list *list)
{
    if (count < WB_RAIL_RANKS || (count > 0 && !ranks))
        return wb_fail(WB_ERR_ARG, "wb_team_create: needs a list of ranks, or the count "
                                   "WB_ALL_RANKS, WB_HOST_RANKS or WB_RAIL_RANKS");
    list->count = count;
    list_anew(job, list);
    for (int i = 0; i < count; i++) {
        if (ranks[i] < 0 || ranks[i] >= job->max_ranks)
            return wb_fail(WB_ERR_ARG, "wb_team_create: %d is not a rank from 0 to %d", ranks[i],
                           job->max_ranks - 1);
        if (list->listed[ranks[i]])
            return wb_fail(WB_ERR_ARG, "wb_team_create: rank %d is listed twice", ranks[i]);
        list->listed[ranks[i]] = true;
    }
    list->has_own_rank = list->listed[job->rank];
    return WB_OK;
}

/* A rank that is not in its own list has no members. */
static bool is_member(const wb_job *job, const wb_team_list *list, int rank)
{
    return list->has_own_rank && list->listed[rank] && wb_job_has(job, rank);
}

static uint64_t fingerprint(const wb_job *job, const wb_team_list *list)
{
    return list->has_own_rank ? wb_hash(1, list->listed, (size_t)job->max_ranks) : 0;
}

/* Collective. The outcome of the comparison is local, in `*differs`. */
static wb_status compare_with_members(wb_job *job, const char *what, wb_status status,
                                      const wb_team_list *list, wb_status *differs)
{
    uint64_t *all = calloc((size_t)job->nranks, sizeof *all);
    const uint64_t mine = status == WB_OK && list ? fingerprint(job, list) : 0;
    status =
        wb_job_meet(job, what, all ? status : wb_fail_nomem("a team"), &mine, all, sizeof mine);
    *differs = WB_OK;
    for (int rank = 0; status == WB_OK && all && list && !*differs && rank < job->nranks; rank++)
        if (is_member(job, list, rank) && all[rank] != mine)
            *differs = wb_fail(WB_ERR_MISMATCH, "%s: its team has rank %d, which gave another list",
                               what, rank);
    free(all);
    return status;
}

/* All members then start at round 0. */
static wb_status write_state(const wb_comm *comm, const wb_buffer_state *buffer)
{
    const wb_job *job = &comm->job;
    const wb_platform *platform = &job->platform;
    const wbi_team_state *old = (const wbi_team_state *)buffer->memory.local;
    wbi_team_state *state = calloc(1, buffer->memory.bytes);
    if (!state)
        return wb_fail_nomem("a team");
    state->ctx = wb_comm_ctx(comm);
    for (int rank = 0; rank < job->nranks; rank++)
        if (is_member(job, buffer->team, rank))
            ((int32_t *)(state + 1))[state->size++] = rank;
    wb_status status = platform->ops->copy(platform, &state->tolerates_loss, &old->tolerates_loss,
                                           sizeof old->tolerates_loss);
    if (status == WB_OK)
        status = platform->ops->copy(platform, buffer->memory.local, state, buffer->memory.bytes);
    free(state);
    return status;
}

wb_status wb_team_renew(wb_comm *comm, const char *what, int index)
{
    const wb_buffer_state *buffer = &comm->buffers[index];
    wb_status differs;
    list_anew(&comm->job, buffer->team);
    WB_TRY(compare_with_members(&comm->job, what, WB_OK, buffer->team, &differs));
    return wb_job_agree(&comm->job, what, differs ? differs : write_state(comm, buffer), NULL, NULL,
                        0);
}

/* The buffer takes `*list` over, once there is one. */
static wb_status create(wb_comm *comm, wb_status status, wb_team_list **list, wb_team *team)
{
    wb_job *job = &comm->job;
    wb_symmetric_request request = {
        .what = "wb_team_create", .bytes = WBI_TEAM_SIGNAL_OFFSET(job->max_ranks, job->max_ranks)};
    wb_buffer buffer;
    WB_TRY(compare_with_members(job, request.what, status, *list, &request.status));
    WB_TRY(wb_buffer_create(comm, request, &buffer));
    const int index = wb_buffer_index(comm, buffer);
    comm->buffers[index].team = *list;
    *list = NULL;
    wb_comm_enter(comm);
    status =
        wb_job_agree(job, request.what, write_state(comm, &comm->buffers[index]), NULL, NULL, 0);
    if (status != WB_OK)
        wb_buffer_empty(comm, index);
    else if (team)
        *team = (wb_team)buffer;
    wb_comm_leave(comm);
    return status;
}

wb_status wb_team_create(wb_comm *comm, const int *ranks, int count, wb_team *team)
{
    WB_TRACE_CALL();
    WB_REQUIRE(comm);
    wb_team_list *list = calloc(1, sizeof *list + (size_t)comm->job.max_ranks);
    if (team)
        *team = NULL;
    wb_status status = !team   ? wb_fail(WB_ERR_ARG, "wb_team_create: `team` is NULL")
                       : !list ? wb_fail_nomem("a team")
                               : read_list(&comm->job, ranks, count, list);
    status = create(comm, status, &list, team);
    free(list);
    return status;
}

wb_status wb_team_check(const wb_comm *comm, const char *call, wb_team team)
{
    const int index = wb_buffer_index(comm, (wb_buffer)team);
    if (index < 0)
        return wb_fail(WB_ERR_ARG, "%s: `team` is not a live team of this communicator", call);
    if (!comm->buffers[index].team || !comm->buffers[index].team->has_own_rank)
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
