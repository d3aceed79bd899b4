/* Puts the failure that a kernel recorded into words. */
#include <inttypes.h>
#include <stdio.h>

#include <warpbell/impl/primitives.h>

#include "base/error.h"
#include "base/os.h"
#include "comm/comm.h"
#include "engine/syndrome.h"

static const char *operation_name(uint32_t operation)
{
    static const char *const names[] = {
        [WBI_OP_LINK] = "wb_link_to",
        [WBI_OP_PUT] = "wb_put",
        [WBI_OP_PUT_SIGNAL] = "wb_put_signal",
        [WBI_OP_PUT_WORD] = "wb_put32/64",
        [WBI_OP_SIGNAL] = "wb_signal",
        [WBI_OP_TEST] = "wb_test",
        [WBI_OP_WAIT] = "wb_wait",
        [WBI_OP_FLUSH] = "wb_flush",
        [WBI_OP_FLUSH_ALL] = "wb_flush_all",
        [WBI_OP_GET] = "wb_get",
        [WBI_OP_ADD] = "wb_add32/64",
        [WBI_OP_BARRIER] = "wb_barrier",
        [WBI_OP_PUT_PACKETS] = "wb_put_packets",
        [WBI_OP_WAIT_PACKETS] = "wb_wait_packets",
        [WBI_OP_PUT_BULK] = "wb_put_bulk",
        [WBI_OP_PUT_MANY] = "wb_put_many",
        [WBI_OP_FETCH_ADD] = "wb_fetch_add32/64",
        [WBI_OP_FETCH_COMPARE_SWAP] = "wb_fetch_compare_swap32/64",
    };
    return operation < WB_COUNT(names) ? names[operation] : "a call";
}

static void describe_link(const wb_comm *comm, uint32_t route, char *text, size_t size)
{
    const int index = (int)route - WBI_ROUTE_FIRST_PEER, channels = comm->job.settings.channels;
    if (index < 0) {
        snprintf(text, size, "%s", route == WBI_ROUTE_ANY_PEER ? " for any peer" : "");
        return;
    }
    const wb_route way = wb_comm_route(comm, index / channels);
    const bool queued = way == WB_ROUTE_QUEUED;
    snprintf(text, size, " with rank %d on channel %d (%s%s)", index / channels, index % channels,
             queued                   ? "queued, "
             : way == WB_ROUTE_MAPPED ? "mapped"
                                      : "absent",
             queued ? wb_comm_engine(comm) : "");
}

static void ask_engine(const wb_comm *comm, const wbi_failure *failure)
{
    const int index = (int)failure->route - WBI_ROUTE_FIRST_PEER;
    const int channels = comm->job.settings.channels, peer = index / channels;
    const bool queued =
        index >= 0 && peer < comm->job.nranks && wb_job_is_connected(&comm->job, peer);
    if (comm->engine && comm->engine->ops->explain)
        comm->engine->ops->explain(comm->engine, queued ? peer : -1, index % channels);
}

void wb_comm_describe_fault(const wb_comm *comm, const wbi_failure *failure)
{
    const int peer = ((int)failure->route - WBI_ROUTE_FIRST_PEER) / comm->job.settings.channels;
    switch (WBI_FAULT_CAUSE(failure->fault)) {
    case WBI_CAUSE_NO_SUCH_PEER:
        wb_set_error("the link's peer must be a rank from 0 to %d", comm->job.nranks - 1);
        break;
    case WBI_CAUSE_NO_SUCH_BUFFER:
        wb_set_error("a ref lies past its buffer's end, or the buffer is freed or belongs to "
                     "another communicator");
        break;
    case WBI_CAUSE_RANGE:
        wb_set_error("%" PRIu64 " bytes do not fit the %" PRIu64 " that remain in the buffer",
                     failure->wanted, failure->seen);
        break;
    case WBI_CAUSE_ALIGNMENT:
        wb_set_error("a signal or an inbox must be aligned to 32 bytes, a result to 8, and a word "
                     "to its size");
        break;
    case WBI_CAUSE_SIGNAL_OP:
        wb_set_error("the signal's op is neither WB_SET nor WB_ADD");
        break;
    case WBI_CAUSE_PACKETS:
        wb_set_error("packets carry whole, aligned 4-byte words, and their rounds start at 1");
        break;
    case WBI_CAUSE_NOT_A_MEMBER:
        wb_set_error("this rank is not in the team");
        break;
    case WBI_CAUSE_BARRIER_ABANDONED:
        wb_set_error("rank %d has abandoned this barrier, after it failed there", peer);
        break;
    case WBI_CAUSE_PUTS_ABANDONED:
        wb_set_error("the link failed: an earlier stream put or barrier gave up on its puts, or "
                     "withheld one after a failed stream wait or barrier");
        break;
    case WBI_CAUSE_NOT_CONNECTED:
        wb_set_error(
            "the link is not connected (WB_CONNECT=rail): both ranks must call wb_comm_connect");
        break;
    case WBI_CAUSE_ATOMICS_NOT_CONNECTED:
        wb_set_error("this job's fetching atomics go through the %s engine, which has no queue to "
                     "that rank: %s",
                     wb_comm_engine(comm),
                     comm->job.links[peer].state == WB_LINKS_BROKEN
                         ? "connecting it failed, and WB_LOG=info shows why"
                         : "with WB_CONNECT=rail, both ranks must call wb_comm_connect");
        break;
    case WBI_CAUSE_LIST_ENTRY:
        wb_set_error("entry %" PRIu64 ", of %" PRIu64 " bytes, %s", failure->wanted, failure->seen,
                     failure->seen > WB_MAX_ENTRY_BYTES ? "is over WB_MAX_ENTRY_BYTES (1 GiB)"
                                                        : "reaches past the end of a buffer");
        break;
    case WBI_CAUSE_LIST_COUNT:
        wb_set_error("the count of entries is negative, or 2^31 or more");
        break;
    case WBI_CAUSE_DEADLINE:
        wb_set_error("timed out%s", comm->started ? " (WB_TIMEOUT_MS)" : "");
        ask_engine(comm, failure);
        break;
    case WBI_CAUSE_QUEUE_STALLED:
        wb_set_error(
            "the link failed: its queue stayed full with no completion (WB_LINK_TIMEOUT_MS)");
        ask_engine(comm, failure);
        break;
    case WBI_CAUSE_ERROR_COMPLETION:
        wb_set_error("the link failed:");
        wb_syndrome_append(failure->fault >> 24, failure->fault >> 16 & 0xff);
        ask_engine(comm, failure);
        break;
    case WBI_CAUSE_PEER_LOST: {
        const char *loss = wb_bootstrap_loss(comm->job.bootstrap, peer);
        wb_set_error("rank %d %s", peer, loss ? loss : "is lost");
        break;
    }
    default:
        wb_set_error("this rank called wb_comm_abort");
    }
}

wb_status wb_comm_describe_failure(const wb_comm *comm)
{
    const wbi_control *control = comm->context.control;
    if (!wb_load32(&control->failure.valid))
        return wb_load32(&control->aborted)
                   ? wb_fail(WB_ERR_ABORTED, "this rank called wb_comm_abort")
                   : WB_OK;
    const wbi_failure failure = control->failure;
    const wb_status status = WBI_FAULT_STATUS(failure.fault);
    if (WBI_FAULT_CAUSE(failure.fault) == WBI_CAUSE_LAYOUT)
        return wb_fail(status,
                       "a kernel was compiled for layout version %" PRIu64 ", but libwarpbell %s "
                       "has layout version %" PRIu64 ": rebuild it with this library's headers",
                       failure.wanted, wb_version(), failure.seen);
    char link[96], values[96] = "";
    describe_link(comm, failure.route, link, sizeof link);
    if ((failure.operation == WBI_OP_WAIT || failure.operation == WBI_OP_WAIT_PACKETS ||
         (failure.operation == WBI_OP_BARRIER && failure.wanted)) &&
        status != WB_ERR_ARG)
        snprintf(values, sizeof values, "; wanted %" PRIu64 ", seen %" PRIu64, failure.wanted,
                 failure.seen);
    wb_comm_describe_fault(comm, &failure);
    return wb_fail(status, "%s%s: %s%s", operation_name(failure.operation), link, wb_last_error(),
                   values);
}

wb_status wb_comm_status(wb_comm *comm)
{
    WB_REQUIRE(comm);
    const wb_status status = wb_comm_describe_failure(comm);
    return status ? wb_fail(status, "rank %d: %s", comm->job.rank, wb_last_error()) : WB_OK;
}

wb_status wb_comm_clear_status(wb_comm *comm)
{
    WB_REQUIRE(comm);
    wbi_failure *failure = &comm->context.control->failure;
    if (!wb_load32(&failure->valid)) /* a kernel may be writing one right now */
        return WB_OK;
    wb_store32(&failure->valid, 0);
    const wb_platform *platform = &comm->job.platform;
    const uint32_t unclaimed = 0;
    wb_comm_enter(comm);
    const wb_status status = platform->ops->copy(platform, &comm->context.header->failure_claimed,
                                                 &unclaimed, sizeof unclaimed);
    wb_comm_leave(comm);
    /* If the claim stays, no later failure can be recorded, so keep showing this one. */
    if (status != WB_OK)
        wb_store32(&failure->valid, 1);
    return status;
}
