#include "p2p/symmetric.h"

#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "error.h"

typedef struct offer {
    uint64_t bytes, address;
    wb_memory_name name;
} offer;

static bool maps(const wb_job *job, const wb_symmetric_request *request, int peer)
{
    return peer != job->rank && (request->map_queued_peers || !wb_job_queues(job, peer));
}

static bool other_processes_map(const wb_job *job, const wb_symmetric_request *request)
{
    const wb_facts *facts = job->cluster.facts;
    for (int peer = 0; peer < job->nranks; peer++)
        if (maps(job, request, peer) && facts[peer].process != facts[job->rank].process)
            return true;
    return false;
}

static wb_status make_own_copy(wb_job *job, const wb_symmetric_request *request,
                               wb_symmetric *symmetric, offer *mine, int *fd)
{
    wb_copy_of *own = &symmetric->copies[job->rank];
    WB_TRY(wb_memory_create(request->platform, request->bytes, &own->memory));
    symmetric->local = own->mapped = own->memory->mapping.base;
    *mine = (offer){request->bytes, (uint64_t)own->mapped, own->memory->name};
    if (!other_processes_map(job, request))
        return WB_OK;
    WB_TRY(request->platform->ops->export_fd(&own->memory->mapping, fd));
    return wb_bootstrap_offer_fd(job->bootstrap, mine->name.serial, *fd);
}

static wb_status check_sizes(const char *what, const offer *offers, int nranks)
{
    for (int rank = 1; rank < nranks; rank++)
        if (offers[rank].bytes != offers[0].bytes)
            return wb_fail(WB_ERR_MISMATCH,
                           "%s needs one size on every rank: rank 0 gave %" PRIu64
                           " bytes, rank %d gave %" PRIu64,
                           what, offers[0].bytes, rank, offers[rank].bytes);
    return WB_OK;
}

static wb_status map_peers(const wb_job *job, const wb_symmetric_request *request,
                           const offer *offers, wb_symmetric *symmetric)
{
    for (int peer = 0; peer < job->nranks; peer++) {
        wb_copy_of *copy = &symmetric->copies[peer];
        copy->address = offers[peer].address;
        if (maps(job, request, peer)) {
            WB_TRY(wb_memory_open(job, request->platform, peer, &offers[peer].name, &copy->memory));
            copy->mapped = copy->memory->mapping.base;
        }
    }
    return WB_OK;
}

wb_status wb_symmetric_create(wb_job *job, const wb_symmetric_request *request,
                              wb_symmetric *symmetric)
{
    const size_t nranks = (size_t)job->nranks;
    *symmetric =
        (wb_symmetric){request->bytes, NULL, calloc(nranks, sizeof(wb_copy_of)), job->nranks};
    offer mine = {0}, *offers = calloc(nranks, sizeof *offers);
    int fd = -1;
    wb_status status = request->status;
    if (status == WB_OK)
        status = offers && symmetric->copies ? make_own_copy(job, request, symmetric, &mine, &fd)
                                             : wb_fail_nomem("the list of copies");
    status = (request->first_step ? wb_job_meet : wb_job_agree)(job, request->what, status, &mine,
                                                                offers, sizeof mine);
    if (status == WB_OK && offers && symmetric->copies &&
        (status = check_sizes(request->what, offers, job->nranks)) == WB_OK)
        status = wb_job_agree(job, request->what, map_peers(job, request, offers, symmetric), NULL,
                              NULL, 0);
    if (fd >= 0) {
        wb_bootstrap_withdraw_fds(job->bootstrap);
        close(fd);
    }
    free(offers);
    return status;
}

void wb_symmetric_release(wb_symmetric *symmetric)
{
    for (int rank = 0; symmetric->copies && rank < symmetric->nranks; rank++)
        wb_memory_release(symmetric->copies[rank].memory);
    free(symmetric->copies);
    *symmetric = (wb_symmetric){0};
}
