/* Pairs a newcomer's buffers with the job's, in the order in which they were made. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "comm/comm.h"

typedef enum kind { ALLOCATED, REGISTERED, TEAM, FOLLOWED } kind;

static const char *const kinds[] = {"a buffer from wb_alloc", "a buffer from wb_register", "a team",
                                    "a wb_moe or its like"};

typedef struct summary {
    uint64_t last_serial;
    int32_t count, last_index, epoch, unused;
} summary;

typedef struct item {
    uint64_t serial, bytes;
    int32_t index, kind;
} item;

static int by_serial(const void *a, const void *b)
{
    const uint64_t first = ((const item *)a)->serial, second = ((const item *)b)->serial;
    return (first > second) - (first < second);
}

static int list_own(const wb_comm *comm, item *items)
{
    int count = 0;
    for (int index = WBI_SCRATCH_BUFFER + 1; index < WBI_MAX_BUFFERS; index++) {
        const wb_buffer_state *buffer = &comm->buffers[index];
        if (buffer->live)
            items[count++] = (item){buffer->serial, buffer->memory.bytes, index,
                                    buffer->team              ? TEAM
                                    : buffer->follower        ? FOLLOWED
                                    : buffer->memory.borrowed ? REGISTERED
                                                              : ALLOCATED};
    }
    qsort(items, (size_t)count, sizeof *items, by_serial);
    return count;
}

/* The lowest rank that was there before, or -1. */
static int find_reference(const wb_job *job)
{
    for (int rank = 0; rank < job->nranks; rank++)
        if (wb_job_has(job, rank) && !wb_bootstrap_is_newcomer(job->bootstrap, rank))
            return rank;
    return -1;
}

static wb_status compare(const wb_comm *comm, int reference, const item *own, const item *theirs,
                         int count)
{
    const bool is_new = wb_bootstrap_is_newcomer(comm->job.bootstrap, comm->job.rank);
    for (int i = 0; i < count; i++) {
        if (own[i].bytes != theirs[i].bytes || own[i].kind != theirs[i].kind)
            return wb_fail(WB_ERR_MISMATCH,
                           "number %d of what it has made is %s of %" PRIu64
                           " bytes, but rank %d's is %s of %" PRIu64,
                           i + 1, kinds[own[i].kind], own[i].bytes, reference,
                           kinds[theirs[i].kind], theirs[i].bytes);
        if (!is_new && own[i].index != theirs[i].index)
            return wb_fail(WB_ERR_MISMATCH, "it has freed other buffers than rank %d", reference);
    }
    return WB_OK;
}

static wb_status renumber(wb_comm *comm, const item *own, const item *theirs, int count)
{
    wb_buffer_state *moving = calloc((size_t)count + 1, sizeof *moving);
    if (!moving)
        return wb_fail_nomem("the list of buffers");
    for (int i = 0; i < count; i++) {
        moving[i] = comm->buffers[own[i].index];
        comm->buffers[own[i].index] = (wb_buffer_state){0};
    }
    for (int i = 0; i < count; i++) {
        moving[i].serial = theirs[i].serial;
        comm->buffers[theirs[i].index] = moving[i];
        comm->slots[moving[i].slot].index = (uint16_t)theirs[i].index;
    }
    free(moving);
    return WB_OK;
}

static wb_status match_items(wb_comm *comm, const char *what, int reference, const item *own,
                             int count, int order[WBI_MAX_BUFFERS])
{
    wb_job *job = &comm->job;
    item *all = calloc((size_t)job->nranks * (size_t)count + 1, sizeof *all);
    wb_status status = wb_job_agree(job, what, all ? WB_OK : wb_fail_nomem("the list of buffers"),
                                    own, all, (size_t)count * sizeof *own);
    if (status == WB_OK && all) {
        const item *theirs = all + (size_t)reference * (size_t)count;
        status = compare(comm, reference, own, theirs, count);
        status = wb_job_agree(job, what, status ? status : renumber(comm, own, theirs, count), NULL,
                              NULL, 0);
        for (int i = 0; i < count; i++)
            order[i] = theirs[i].index;
    }
    free(all);
    return status;
}

/* A call that failed on some ranks only, at a loss, may have left their counters apart. */
static wb_status adopt_counters(wb_comm *comm, int reference, const summary *all)
{
    for (int rank = 0; rank < comm->job.nranks; rank++) {
        if (wb_job_has(&comm->job, rank) && all[rank].count != all[reference].count)
            return wb_fail(WB_ERR_MISMATCH,
                           "rank %d has %d buffers, teams and wb_moes, but rank %d has %d", rank,
                           all[rank].count, reference, all[reference].count);
        comm->last_serial =
            all[rank].last_serial > comm->last_serial ? all[rank].last_serial : comm->last_serial;
    }
    comm->last_buffer_index = all[reference].last_index;
    comm->epoch = all[reference].epoch;
    return WB_OK;
}

wb_status wb_inventory_match(wb_comm *comm, const char *what, int order[WBI_MAX_BUFFERS],
                             int *count)
{
    wb_job *job = &comm->job;
    item own[WBI_MAX_BUFFERS];
    const int reference = find_reference(job);
    if (reference < 0)
        return wb_fail(WB_ERR_PEER, "all ranks but the newcomers are lost");
    *count = list_own(comm, own);
    const summary mine = {comm->last_serial, *count, comm->last_buffer_index, comm->epoch, 0};
    summary *all = calloc((size_t)job->nranks, sizeof *all);
    wb_status status = wb_job_agree(job, what, all ? WB_OK : wb_fail_nomem("the list of ranks"),
                                    &mine, all, sizeof mine);
    if (status == WB_OK && all)
        status = adopt_counters(comm, reference, all);
    free(all);
    return status ? status : match_items(comm, what, reference, own, *count, order);
}
