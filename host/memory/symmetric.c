#include "memory/symmetric.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"

enum { LEASE_PIECE = 0xffffff }; /* the last number that wb_piece_key has room for */

typedef struct offer {
    uint64_t bytes, address;
    wb_memory_name name;
    uint64_t offset; /* of the buffer in that memory */
    uint64_t pieces; /* 0 if no other process maps it */
} offer;

typedef struct exchange {
    wb_job *job;
    const wb_symmetric_request *request;
    wb_symmetric *symmetric;
    offer mine, *offers;
    wb_pieces my_pieces;
    wb_piece *all_pieces;
} exchange;

static bool maps(const exchange *x, int peer)
{
    return peer != x->job->rank && (wb_job_maps(x->job, peer) ||
                                    (x->request->map_queued_peers && wb_job_queues(x->job, peer)));
}

static bool other_processes_map(const exchange *x)
{
    const wb_facts *facts = x->job->cluster.facts;
    for (int peer = 0; peer < x->job->nranks; peer++)
        if (maps(x, peer) && facts[peer].process != facts[x->job->rank].process)
            return true;
    return false;
}

static wb_status offer_pieces(exchange *x, const wb_memory *memory)
{
    WB_TRY(wb_memory_export(x->request->platform, memory, &x->my_pieces));
    x->mine.pieces = (uint64_t)x->my_pieces.count;
    for (int i = 0; i < x->my_pieces.count; i++)
        if (x->my_pieces.each[i].kind == WB_PIECE_FD)
            WB_TRY(wb_bootstrap_offer_fd(x->job->bootstrap, wb_piece_key(x->mine.name, i),
                                         x->my_pieces.each[i].fd));
    return WB_OK;
}

static bool helper_maps(const exchange *x, int rank)
{
    const wb_helper *helper = x->request->helper;
    return helper && helper->has_process && !x->symmetric->beyond_helper &&
           (rank == x->job->rank || (maps(x, rank) && wb_job_queues(x->job, rank)));
}

/* The engine can do without the helper's process, so only a peer's absence is a failure. */
static wb_status note_helpers_outcome(const exchange *x, wb_status status)
{
    if (status == WB_OK || status == WB_ERR_PEER || status == WB_ERR_TIMEOUT)
        return status;
    x->symmetric->beyond_helper = strdup(wb_last_error());
    return x->symmetric->beyond_helper ? WB_OK : status;
}

static bool is_near(const wb_job *job, int peer)
{
    return job->cluster.facts[peer].machine == job->cluster.facts[job->rank].machine;
}

static wb_status lend(const exchange *x)
{
    bool near_peers = false, far_peers = false;
    for (int peer = 0; peer < x->job->nranks; peer++)
        if (maps(x, peer))
            *(is_near(x->job, peer) ? &near_peers : &far_peers) = true;
    const int leases = 2 * x->job->nranks; /* the ranks', and then their helpers' */
    const wb_loan earlier = x->symmetric->loan;
    int fd;
    WB_TRY(wb_loan_open(x->request->borrowed, x->request->bytes, near_peers ? leases : 0, far_peers,
                        &fd, &x->symmetric->loan));
    wb_loan_inherit(x->symmetric->loan, earlier);
    return near_peers ? wb_bootstrap_offer_fd(x->job->bootstrap,
                                              wb_piece_key(x->mine.name, LEASE_PIECE), fd)
                      : WB_OK;
}

static wb_status take_lease(const exchange *x, int peer)
{
    int fd;
    wb_status status = wb_bootstrap_fetch_fd(x->job->bootstrap, peer,
                                             wb_piece_key(x->offers[peer].name, LEASE_PIECE), &fd,
                                             wb_job_step_timeout_ms(x->job));
    if (status == WB_OK) {
        status = wb_lease_take(fd, x->job->rank, &x->symmetric->copies[peer].lease);
        /* The helper may outlive a killed rank by a moment. */
        if (status == WB_OK && helper_maps(x, peer))
            status = note_helpers_outcome(x, wb_helper_take_lease(x->request->helper,
                                                                  x->request->helper_tag, fd,
                                                                  x->job->nranks + x->job->rank));
        close(fd);
    }
    return status ? wb_fail(status, "cannot map rank %d's memory: %s", peer, wb_last_error())
                  : WB_OK;
}

static wb_status make_own_copy(exchange *x)
{
    const wb_symmetric_request *request = x->request;
    wb_copy_of *own = &x->symmetric->copies[x->job->rank];
    if (!own->memory)
        WB_TRY(request->borrowed
                   ? wb_memory_borrow(request->platform, request->borrowed, request->bytes,
                                      &own->memory)
                   : wb_memory_create(request->platform, request->bytes, &own->memory));
    const wb_mapping *mapping = &own->memory->mapping;
    x->symmetric->local = own->mapped = request->borrowed ? request->borrowed : mapping->base;
    x->mine = (offer){request->bytes, (uint64_t)own->mapped, own->memory->name,
                      (uint64_t)(own->mapped - mapping->base), 0};
    if (request->borrowed)
        WB_TRY(lend(x));
    if (other_processes_map(x))
        WB_TRY(offer_pieces(x, own->memory));
    if (!helper_maps(x, x->job->rank))
        return WB_OK;
    return note_helpers_outcome(
        x, wb_memory_share_own(own->memory, request->helper, request->helper_tag));
}

static wb_status check_sizes(const exchange *x)
{
    const int lowest = wb_bootstrap_lowest(x->job->bootstrap);
    for (int rank = 1; rank < x->job->nranks; rank++)
        if (x->offers[rank].bytes != x->offers[0].bytes)
            return wb_fail(WB_ERR_MISMATCH,
                           "%s needs one size on every rank: rank %d gave %" PRIu64
                           " bytes, rank %d gave %" PRIu64,
                           x->request->what, lowest, x->offers[0].bytes, rank,
                           x->offers[rank].bytes);
    return WB_OK;
}

/* Every rank's list is padded to `longest`. */
static wb_status gather_pieces(exchange *x, size_t longest)
{
    const size_t nranks = (size_t)x->job->nranks, bytes = longest * sizeof(wb_piece);
    x->all_pieces = calloc(nranks + 1, bytes);
    if (!x->all_pieces)
        return wb_job_agree(x->job, x->request->what, wb_fail_nomem("the peers' pieces"), NULL,
                            NULL, bytes);
    wb_piece *padded = x->all_pieces + nranks * longest;
    if (x->my_pieces.each)
        memcpy(padded, x->my_pieces.each, x->mine.pieces * sizeof *padded);
    return wb_job_agree(x->job, x->request->what, WB_OK, padded, x->all_pieces, bytes);
}

static wb_status map_peers(const exchange *x, size_t longest)
{
    for (int peer = 0; peer < x->job->nranks; peer++) {
        const offer *theirs = &x->offers[peer];
        wb_copy_of *copy = &x->symmetric->copies[peer];
        copy->address = theirs->address;
        if (!maps(x, peer))
            continue;
        if (x->request->borrowed && is_near(x->job, peer))
            WB_TRY(take_lease(x, peer));
        wb_piece *pieces = longest ? x->all_pieces + (size_t)peer * longest : NULL;
        WB_TRY(wb_memory_open(x->job, x->request->platform, peer, theirs->name, pieces,
                              (int)theirs->pieces, &copy->memory));
        copy->mapped = copy->memory->mapping.base + theirs->offset;
        if (helper_maps(x, peer))
            WB_TRY(note_helpers_outcome(
                x, wb_memory_share_peers(copy->memory, x->request->helper, x->request->helper_tag,
                                         x->job, peer, pieces, (int)theirs->pieces)));
    }
    return WB_OK;
}

static wb_status share(exchange *x)
{
    WB_TRY(check_sizes(x));
    size_t longest = 0;
    for (int rank = 0; rank < x->job->nranks; rank++)
        longest = x->offers[rank].pieces > longest ? x->offers[rank].pieces : longest;
    if (longest)
        WB_TRY(gather_pieces(x, longest));
    return wb_job_agree(x->job, x->request->what, map_peers(x, longest), NULL, NULL, 0);
}

wb_status wb_symmetric_create(wb_job *job, const wb_symmetric_request *request,
                              wb_symmetric *symmetric)
{
    *symmetric = (wb_symmetric){.bytes = request->bytes,
                                .copies = calloc((size_t)job->max_ranks, sizeof(wb_copy_of)),
                                .rank = job->rank,
                                .nranks = job->max_ranks,
                                .borrowed = request->borrowed != NULL};
    return wb_symmetric_share(job, request, symmetric);
}

wb_status wb_symmetric_share(wb_job *job, const wb_symmetric_request *request,
                             wb_symmetric *symmetric)
{
    exchange x = {job, request, symmetric, .offers = calloc((size_t)job->nranks, sizeof(offer))};
    const bool has_lists = x.offers && symmetric->copies;
    wb_status status = request->status;
    if (status == WB_OK)
        status = has_lists ? make_own_copy(&x) : wb_fail_nomem("the list of copies");
    const offer mine = x.mine;
    status = (request->first_step ? wb_job_meet : wb_job_agree)(job, request->what, status, &mine,
                                                                x.offers, sizeof mine);
    symmetric->offered = status == WB_OK;
    if (status == WB_OK && has_lists)
        status = share(&x);
    wb_bootstrap_withdraw_fds(job->bootstrap);
    wb_pieces_release(&x.my_pieces);
    free(x.all_pieces);
    free(x.offers);
    return status;
}

void wb_symmetric_unshare(wb_symmetric *symmetric)
{
    for (int rank = 0; symmetric->copies && rank < symmetric->nranks; rank++)
        if (rank != symmetric->rank) {
            wb_memory_close(symmetric->copies[rank].memory);
            wb_lease_drop(symmetric->copies[rank].lease);
            symmetric->copies[rank] = (wb_copy_of){0};
        }
    if (symmetric->loan)
        wb_loan_recall(symmetric->loan);
    free(symmetric->beyond_helper);
    symmetric->beyond_helper = NULL;
}

void wb_symmetric_release(wb_symmetric *symmetric)
{
    if (symmetric->copies)
        wb_memory_release(symmetric->copies[symmetric->rank].memory);
    wb_symmetric_unshare(symmetric);
    free(symmetric->copies);
    *symmetric = (wb_symmetric){0};
}
