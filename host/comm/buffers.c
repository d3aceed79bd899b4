/* Symmetric buffers. Each has an index, the same on every rank. A handle holds the address of its
 * entry in the context and a generation, which tells it from earlier buffers there. */
#include <stdlib.h>
#include <string.h>

#include <warpbell/trace.h>

#include "base/error.h"
#include "comm/comm.h"

#define MAX_BUFFER_BYTES (((size_t)1 << (64 - WBI_EXTENT_SHIFT)) - 1)

static void release_memory(const wb_comm *comm, int index, wb_symmetric *memory)
{
    if (comm->engine && comm->engine->helper)
        wb_helper_forget(comm->engine->helper, index);
    wb_symmetric_release(memory);
}

void wb_buffer_empty(wb_comm *comm, int index)
{
    wb_buffer_state *buffer = &comm->buffers[index];
    if (buffer->follower)
        (void)buffer->follower(buffer->follower_arg, WB_REGROUP_FREED);
    wb_context_remove_buffer(&comm->context, buffer->slot);
    if (comm->engine)
        comm->engine->ops->detach(comm->engine, index);
    release_memory(comm, index, &buffer->memory);
    free(buffer->team);
    comm->slots[buffer->slot].taken = false;
    *buffer = (wb_buffer_state){0};
}

wb_buffer wb_buffer_handle(const wb_comm *comm, int index)
{
    const wb_buffer_state *buffer = &comm->buffers[index];
    return wb_context_buffer_handle(&comm->context, buffer->slot, buffer->generation);
}

static wb_status exchange_keys(wb_comm *comm, int index, const char *what)
{
    wb_job *job = &comm->job;
    const wb_buffer_state *filled = &comm->buffers[index];
    wb_keys mine = {0}, *keys = calloc((size_t)job->nranks, sizeof *keys);
    wb_status status = keys ? WB_OK : wb_fail_nomem("the keys");
    if (status == WB_OK && comm->engine)
        status = comm->engine->ops->attach(comm->engine, index, &filled->memory, &mine);
    status = wb_job_agree(job, what, status, &mine, keys, sizeof mine);
    if (status == WB_OK) {
        for (int rank = 0; keys && rank < job->nranks; rank++)
            memcpy(filled->memory.copies[rank].network_keys, keys[rank].network_keys,
                   sizeof mine.network_keys);
        status = wb_context_add_buffer(&comm->context, index, wb_buffer_handle(comm, index),
                                       &filled->memory, keys);
        status = wb_job_agree(job, what, status, NULL, NULL, 0);
    }
    free(keys);
    return status;
}

static wb_symmetric_request for_engine(wb_comm *comm, int index, wb_symmetric_request request)
{
    request.platform = &comm->job.platform;
    request.map_queued_peers = comm->engine && comm->engine->ops->maps_queued_peers;
    request.helper = comm->engine ? comm->engine->helper : NULL;
    request.helper_tag = index;
    return request;
}

wb_status wb_buffer_share_anew(wb_comm *comm, int index, const char *what)
{
    wb_symmetric *memory = &comm->buffers[index].memory;
    const wb_symmetric_request request =
        for_engine(comm, index,
                   (wb_symmetric_request){.what = what,
                                          .bytes = memory->bytes,
                                          .borrowed = memory->borrowed ? memory->local : NULL});
    WB_TRY(wb_symmetric_share(&comm->job, &request, memory));
    return exchange_keys(comm, index, what);
}

/* Round-robin, so that a stale handle is recognised for as long as possible. There are as many
 * slots as indices, so one is free. */
static uint16_t take_slot(wb_comm *comm, int index)
{
    int slot = WBI_SCRATCH_BUFFER;
    while (index != WBI_SCRATCH_BUFFER && (slot == WBI_SCRATCH_BUFFER || comm->slots[slot].taken))
        slot = comm->last_slot = (comm->last_slot + 1) % WBI_MAX_BUFFERS;
    /* Handles stay below 2^63, since bindings pass them as signed integers. */
    const int generation = (comm->slots[slot].generation + 1) & INT16_MAX;
    comm->slots[slot] = (wb_buffer_slot){(uint16_t)index, (uint16_t)generation, true};
    return (uint16_t)slot;
}

wb_status wb_buffer_fill(wb_comm *comm, int index, wb_symmetric_request request)
{
    request = for_engine(comm, index, request);
    wb_symmetric memory;
    wb_status status = wb_symmetric_create(&comm->job, &request, &memory);
    const wb_loan loan = memory.loan;
    const bool lent_to_peers = memory.borrowed && memory.offered;
    if (!memory.offered)
        wb_loan_clear_far_peers(loan);
    if (status == WB_OK) {
        const uint16_t slot = take_slot(comm, index);
        comm->buffers[index] = (wb_buffer_state){.memory = memory,
                                                 .slot = slot,
                                                 .generation = comm->slots[slot].generation,
                                                 .live = true};
        status = exchange_keys(comm, index, request.what);
        if (status != WB_OK)
            wb_buffer_empty(comm, index);
    } else if (comm->buffers[index].live) { /* a refused call has no index of its own */
        wb_symmetric_release(&memory);
    } else {
        release_memory(comm, index, &memory);
    }
    if (status == WB_OK || !lent_to_peers)
        return status;
    /* The buffer never got a number, so the scratch buffer's stands in. It is used only after a
     * loss, when no further buffer can be offered, so two failures cannot be confused. */
    const wb_outcome failure = wb_outcome_of(status);
    wb_reclaim_await_unmapping(&comm->job, request.what, loan, WBI_SCRATCH_BUFFER);
    return wb_outcome_get(&failure);
}

/* Round-robin, so that a late request for a freed buffer finds no other in its place. */
static wb_status find_free_index(const wb_comm *comm, int *index)
{
    for (int step = 1; step <= WBI_MAX_BUFFERS; step++) {
        *index = (comm->last_buffer_index + step) % WBI_MAX_BUFFERS;
        if (!comm->buffers[*index].live)
            return WB_OK;
    }
    return wb_fail(WB_ERR_NOMEM, "a communicator holds at most %d buffers at a time",
                   WBI_MAX_BUFFERS - 1);
}

int wb_buffer_index(const wb_comm *comm, wb_buffer buf)
{
    const uint64_t address = (uint64_t)buf & (((uint64_t)1 << WBI_GENERATION_SHIFT) - 1);
    const uint64_t slot = (address - (uint64_t)comm->context.buffers) / sizeof(wbi_buffer_entry);
    if (slot == WBI_SCRATCH_BUFFER || slot >= WBI_MAX_BUFFERS || !comm->slots[slot].taken)
        return -1;
    const int index = comm->slots[slot].index;
    return buf == wb_buffer_handle(comm, index) ? index : -1;
}

static wb_status check_request(const wb_symmetric_request *request, const wb_buffer *buf)
{
    if (!buf)
        return wb_fail(WB_ERR_ARG, "%s: `buf` is NULL", request->what);
    if (request->bytes == 0)
        return wb_fail(WB_ERR_ARG, "%s: a buffer cannot have 0 bytes", request->what);
    if (request->bytes > MAX_BUFFER_BYTES)
        return wb_fail(WB_ERR_NOMEM, "cannot allocate %zu bytes: a buffer is under 16 TiB",
                       request->bytes);
    return WB_OK;
}

wb_status wb_buffer_create(wb_comm *comm, wb_symmetric_request request, wb_buffer *buf)
{
    int index = 0;
    if (buf)
        *buf = NULL;
    if (request.status == WB_OK && (request.status = check_request(&request, buf)) == WB_OK)
        request.status = find_free_index(comm, &index);
    wb_comm_enter(comm);
    const wb_status status = wb_buffer_fill(comm, index, request);
    wb_comm_leave(comm);
    if (status == WB_OK && buf) {
        comm->last_buffer_index = index;
        comm->buffers[index].serial = ++comm->last_serial;
        *buf = wb_buffer_handle(comm, index);
    }
    return status;
}

wb_status wb_alloc(wb_comm *comm, size_t bytes, wb_buffer *buf)
{
    WB_TRACE_CALL();
    WB_REQUIRE(comm);
    return wb_buffer_create(
        comm, (wb_symmetric_request){.what = __func__, .first_step = true, .bytes = bytes}, buf);
}

wb_status wb_register(wb_comm *comm, void *ptr, size_t bytes, wb_buffer *buf)
{
    WB_TRACE_CALL();
    WB_REQUIRE(comm);
    wb_symmetric_request request = {
        .what = __func__, .first_step = true, .bytes = bytes, .borrowed = ptr};
    if (!ptr || (uintptr_t)ptr % WB_SIGNAL_BYTES)
        request.status =
            wb_fail(WB_ERR_ARG,
                    "wb_register: `ptr` must be non-NULL and aligned to 32 bytes, and is %p", ptr);
    return wb_buffer_create(comm, request, buf);
}

static wb_status agree_on_index(wb_job *job, int index, const char *what)
{
    int *indices = calloc((size_t)job->nranks, sizeof *indices);
    wb_status status = indices ? WB_OK : wb_fail_nomem("the list of buffers");
    if (index < 0)
        status = wb_fail(WB_ERR_ARG,
                         "%s: the handle is freed already, or is not this communicator's", what);
    status = wb_job_meet(job, what, status, &index, indices, sizeof index);
    for (int rank = 1; status == WB_OK && indices && rank < job->nranks; rank++)
        if (indices[rank] != indices[0])
            status = wb_fail(WB_ERR_MISMATCH, "%s: ranks %d and %d gave different handles", what,
                             wb_bootstrap_lowest(job->bootstrap), rank);
    free(indices);
    return status;
}

/* Waits until every rank's puts have completed. A failed link may leave some unfinished. Only the
 * sender sees that, but they may still reach the target's engine, so all ranks are told. */
static wb_status drain_everywhere(wb_comm *comm, const char *what)
{
    wb_job *job = &comm->job;
    const wb_status drained = wb_context_drain(&comm->context, job->timeout_ms);
    return wb_job_any(job, what, drained, comm->context.left_unfinished, &job->has_stragglers);
}

/* After a loss this is local. So it is after a regroup that has failed, perhaps because some ranks
 * had freed a buffer and others not. */
wb_status wb_buffer_destroy(wb_comm *comm, wb_buffer buf, const char *what)
{
    const int index = wb_buffer_index(comm, buf);
    wb_comm_enter(comm);
    wb_status status = comm->is_unlinked ? WB_ERR_PEER : agree_on_index(&comm->job, index, what);
    /* A put still on its way to a freed buffer would fail its whole link. */
    if (status == WB_OK && comm->engine)
        status = drain_everywhere(comm, what);
    if (status == WB_ERR_PEER && index >= 0)
        status = wb_context_drain(&comm->context, comm->job.timeout_ms);
    if (status == WB_ERR_PEER || status == WB_ERR_ABORTED)
        status = index < 0 ? wb_fail(WB_ERR_ARG, "%s: no such handle", what) : WB_OK;
    if (status == WB_OK) {
        const wb_loan loan = comm->buffers[index].memory.loan;
        const uint32_t number =
            (uint32_t)((uint16_t)comm->buffers[index].serial * WBI_MAX_BUFFERS + index);
        wb_buffer_empty(comm, index);
        if (loan)
            status = comm->is_unlinked ? wb_reclaim_await_loans(&loan, 1)
                                       : wb_reclaim_await_unmapping(&comm->job, what, loan, number);
    }
    wb_comm_leave(comm);
    return status;
}

wb_status wb_free(wb_comm *comm, wb_buffer buf)
{
    WB_TRACE_CALL();
    WB_REQUIRE(comm);
    return wb_buffer_destroy(comm, buf, __func__);
}

_Static_assert(WBI_SCRATCH_BUFFER == 0, "a caller's buffer must not have the number 0");

int wb_buffer_number(const wb_comm *comm, wb_buffer buf)
{
    const int index = comm && !comm->inherited ? wb_buffer_index(comm, buf) : -1;
    return index < 0 ? 0 : index;
}

void *wb_buffer_ptr(const wb_comm *comm, wb_buffer buf)
{
    const int index = wb_buffer_number(comm, buf);
    return index ? comm->buffers[index].memory.local : NULL;
}

void *wb_buffer_peer_ptr(const wb_comm *comm, wb_buffer buf, int peer)
{
    const int index = wb_buffer_number(comm, buf);
    const bool mapped = index && wb_comm_route(comm, peer) == WB_ROUTE_MAPPED;
    return mapped ? comm->buffers[index].memory.copies[peer].mapped : NULL;
}

wb_status wb_buffer_follow_regroups(wb_comm *comm, wb_buffer buf, wb_regroup_fn follower, void *arg)
{
    WB_REQUIRE(comm);
    WB_REQUIRE(follower);
    const int index = wb_buffer_index(comm, buf);
    if (index < 0 || comm->buffers[index].follower)
        return wb_fail(WB_ERR_ARG, "%s: `buf` is no live buffer, or has a follower already",
                       __func__);
    comm->buffers[index].follower = follower;
    comm->buffers[index].follower_arg = arg;
    return WB_OK;
}

size_t wb_buffer_bytes(const wb_comm *comm, wb_buffer buf)
{
    const int index = wb_buffer_number(comm, buf);
    return index ? comm->buffers[index].memory.bytes : 0;
}
