#include "job/seats.h"

#include <stdlib.h>

static bool is_unseated(const wb_facts *facts)
{
    return facts->rail == WB_UNSEATED;
}

void wb_seats_remember(wb_job *job)
{
    for (int rank = 0; rank < job->nranks; rank++) {
        const wb_facts *its = &job->cluster.facts[rank];
        if (!its->absent && !is_unseated(its))
            job->seats[rank] = (wb_seat){true, its->local_rank, its->rail};
    }
}

/* On the rank's host if `on_rail`, and otherwise on its machine. */
static bool is_free(const wb_cluster *cluster, const wb_facts *its, bool on_rail, int32_t position)
{
    for (const wb_facts *each = cluster->facts; each < cluster->facts + cluster->nranks; each++)
        if (!each->absent &&
            (on_rail ? each->host == its->host && each->rail == position
                     : each->machine == its->machine && each->local_rank == position))
            return false;
    return true;
}

static int32_t lowest_free(const wb_cluster *cluster, const wb_facts *its, bool on_rail)
{
    int32_t position = 0;
    while (!is_free(cluster, its, on_rail, position))
        position++;
    return position;
}

/* `memories` has `count` seats from each rank, one for each unseated rank. */
static void seat_as_before(wb_cluster *cluster, const wb_seat *memories, size_t count)
{
    size_t nth = 0;
    for (wb_facts *its = cluster->facts; its < cluster->facts + cluster->nranks; its++) {
        if (!is_unseated(its))
            continue;
        wb_seat seat = {0};
        for (size_t teller = 0; !seat.is_known && teller < (size_t)cluster->nranks; teller++)
            seat = memories[teller * count + nth];
        if (seat.is_known && is_free(cluster, its, false, seat.local_rank))
            its->local_rank = seat.local_rank;
        if (seat.is_known && is_free(cluster, its, true, seat.rail))
            its->rail = seat.rail;
        nth++;
    }
}

wb_status wb_seats_find(wb_job *job, const char *what)
{
    wb_cluster *cluster = &job->cluster;
    size_t count = 0;
    for (int rank = 0; rank < job->nranks; rank++)
        count += is_unseated(&cluster->facts[rank]);
    if (!count)
        return WB_OK;
    wb_seat *mine = calloc(((size_t)job->nranks + 1) * count, sizeof *mine), *next = mine;
    for (int rank = 0; mine && rank < job->nranks; rank++)
        if (is_unseated(&cluster->facts[rank]))
            *next++ = job->seats[rank];
    const wb_status status =
        wb_job_agree(job, what, mine ? WB_OK : wb_fail_nomem("the list of ranks"), mine, next,
                     count * sizeof *mine);
    if (status == WB_OK && mine)
        seat_as_before(cluster, next, count);
    free(mine);
    for (wb_facts *its = cluster->facts; its < cluster->facts + cluster->nranks; its++) {
        if (its->local_rank == WB_UNSEATED)
            its->local_rank = lowest_free(cluster, its, false);
        if (its->rail == WB_UNSEATED)
            its->rail = lowest_free(cluster, its, true);
    }
    return status;
}
