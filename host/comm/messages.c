/* The public barrier, all-gather, send and receive of the host, which run over the bootstrap. */
#include <string.h>

#include "base/error.h"
#include "comm/comm.h"

#include <warpbell/trace.h>

wb_status wb_comm_barrier(wb_comm *comm)
{
    WB_TRACE_CALL();
    WB_REQUIRE(comm);
    return wb_job_meet(&comm->job, __func__, WB_OK, NULL, NULL, 0);
}

wb_status wb_comm_allgather(wb_comm *comm, const void *mine, void *all, size_t bytes)
{
    WB_TRACE_CALL();
    WB_REQUIRE(comm);
    const wb_status status = bytes && !(mine && all)
                                 ? wb_fail(WB_ERR_ARG, "wb_comm_allgather: `mine` or `all` is NULL")
                                 : WB_OK;
    WB_TRY(wb_job_meet(&comm->job, __func__, status, mine, all, bytes));
    for (int rank = 0; all && rank < comm->job.nranks; rank++)
        if (!wb_job_has(&comm->job, rank))
            memset((char *)all + (size_t)rank * bytes, 0, bytes);
    return WB_OK;
}

static wb_status check_message(const char *call, const wb_comm *comm, int peer, int tag,
                               const void *data, size_t bytes)
{
    if (!comm || (bytes && !data))
        return wb_fail(WB_ERR_ARG, "%s: `comm` or `data` is NULL", call);
    WB_TRY(wb_comm_check_process(call, comm));
    if (peer < 0 || peer >= comm->job.nranks)
        return wb_fail(WB_ERR_ARG, "%s: %d is not a rank from 0 to %d", call, peer,
                       comm->job.nranks - 1);
    return tag < 0 ? wb_fail(WB_ERR_ARG, "%s: the tag %d is negative", call, tag) : WB_OK;
}

wb_status wb_comm_send(wb_comm *comm, int peer, int tag, const void *data, size_t bytes)
{
    WB_TRACE_CALL();
    WB_TRY(check_message(__func__, comm, peer, tag, data, bytes));
    return wb_bootstrap_send(comm->job.bootstrap, peer, (uint32_t)tag, data, bytes,
                             comm->job.timeout_ms);
}

wb_status wb_comm_recv(wb_comm *comm, int peer, int tag, void *data, size_t bytes)
{
    WB_TRACE_CALL();
    WB_TRY(check_message(__func__, comm, peer, tag, data, bytes));
    return wb_bootstrap_recv(comm->job.bootstrap, peer, (uint32_t)tag, data, bytes,
                             comm->job.timeout_ms);
}
