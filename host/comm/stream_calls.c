#include "comm/stream_calls.h"

#include "base/error.h"
#include "base/os.h"
#include "comm/comm.h"
#include "comm/teams.h"

#include <inttypes.h>

#include <warpbell/trace.h>

enum { COPY_THREADS = 512, BARRIER_THREADS = 128, SMALLEST_PART = 128 << 10, MOST_PARTS = 128 };

static wb_status launch(wb_comm *comm, wb_stream_args args, wb_launch_shape shape, void *stream)
{
    args.ctx = wb_comm_ctx(comm);
    wb_comm_enter(comm);
    const wb_status status =
        wb_builtin_kernel_launch(&wb_stream_kernel, &comm->job.platform, shape, &args, stream);
    wb_comm_leave(comm);
    return status;
}

static wb_status check_location(const wb_comm *comm, const char *call, const char *name,
                                wb_location location, size_t bytes, size_t alignment)
{
    const int index = wb_buffer_index(comm, location.buffer);
    if (index < 0)
        return wb_fail(WB_ERR_ARG, "%s: `%s` is not in a live buffer of this communicator", call,
                       name);
    const size_t size = comm->buffers[index].memory.bytes;
    if (location.offset > size || bytes > size - location.offset)
        return wb_fail(WB_ERR_ARG, "%s: `%s` needs %zu bytes at offset %zu, but its buffer has %zu",
                       call, name, bytes, location.offset, size);
    if (location.offset % alignment)
        return wb_fail(WB_ERR_ARG, "%s: `%s` is not aligned to %zu bytes", call, name, alignment);
    return WB_OK;
}

static wb_status check_peer(const wb_comm *comm, const char *call, int peer)
{
    return wb_comm_route(comm, peer) ? WB_OK
                                     : wb_fail(WB_ERR_ARG, "%s: %d is not a rank from 0 to %d",
                                               call, peer, comm->job.nranks - 1);
}

/* By address, since two registered buffers may hold the same memory. */
static bool overlap(const wb_comm *comm, wb_location a, size_t a_bytes, wb_location b,
                    size_t b_bytes)
{
    const uintptr_t a_at = (uintptr_t)wb_buffer_ptr(comm, a.buffer) + a.offset,
                    b_at = (uintptr_t)wb_buffer_ptr(comm, b.buffer) + b.offset;
    return a_bytes && b_bytes && a_at < b_at + b_bytes && b_at < a_at + a_bytes;
}

wb_status wb_stream_put_signal(wb_comm *comm, int peer, int channel, wb_location dst,
                               wb_location src, size_t bytes, wb_location sig, void *stream)
{
    WB_TRACE_CALL();
    WB_REQUIRE(comm);
    WB_TRY(check_peer(comm, __func__, peer));
    WB_TRY(check_location(comm, __func__, "dst", dst, bytes, 1));
    WB_TRY(check_location(comm, __func__, "src", src, bytes, 1));
    WB_TRY(check_location(comm, __func__, "sig", sig, WB_SIGNAL_BYTES, WB_SIGNAL_BYTES));
    if (peer == comm->job.rank && overlap(comm, dst, bytes, src, bytes))
        return wb_fail(WB_ERR_ARG, "%s: `dst` overlaps `src` in a put to this rank itself",
                       __func__);
    if (overlap(comm, dst, bytes, sig, WB_SIGNAL_BYTES))
        return wb_fail(WB_ERR_ARG, "%s: `dst` overlaps `sig`", __func__);
    wb_stream_args args = {.step = WB_STEP_PUT_PARTS,
                           .queued = wb_comm_route(comm, peer) == WB_ROUTE_QUEUED,
                           .peer = peer,
                           .channel = channel,
                           .dst = dst,
                           .src = src,
                           .sig = sig,
                           .bytes = bytes};
    /* One block's stores cannot saturate a link. So a long mapped put is copied by a launch of many
     * blocks, and a second launch sends the signal. */
    if (bytes > SMALLEST_PART && wb_platform_is_gpu(&comm->job.platform) && !args.queued) {
        args.part_bytes = wb_round_up(bytes / MOST_PARTS + 1, SMALLEST_PART);
        const unsigned parts = (unsigned)((bytes + args.part_bytes - 1) / args.part_bytes);
        WB_TRY(launch(comm, args, (wb_launch_shape){parts, COPY_THREADS}, stream));
        args.bytes = 0;
    }
    args.step = WB_STEP_PUT_SIGNAL;
    return launch(comm, args, (wb_launch_shape){1, COPY_THREADS}, stream);
}

wb_status wb_stream_wait(wb_comm *comm, int peer, int channel, wb_location sig, uint64_t count,
                         void *stream)
{
    WB_TRACE_CALL();
    WB_REQUIRE(comm);
    if (peer != WB_ANY_PEER)
        WB_TRY(check_peer(comm, __func__, peer));
    WB_TRY(check_location(comm, __func__, "sig", sig, WB_SIGNAL_BYTES, WB_SIGNAL_BYTES));
    if (count > INT64_MAX)
        return wb_fail(WB_ERR_ARG, "%s: `count` is %" PRIu64 ", but must be below 2^63", __func__,
                       count);
    const wb_stream_args args = {
        .step = WB_STEP_WAIT, .peer = peer, .channel = channel, .sig = sig, .count = count};
    return launch(comm, args, (wb_launch_shape){1, 1}, stream);
}

wb_status wb_stream_barrier(wb_comm *comm, wb_team team, void *stream)
{
    WB_TRACE_CALL();
    WB_REQUIRE(comm);
    WB_TRY(wb_team_check(comm, __func__, team));
    const wb_stream_args args = {.step = WB_STEP_BARRIER, .peer = comm->job.rank, .team = team};
    return launch(comm, args, (wb_launch_shape){1, BARRIER_THREADS}, stream);
}
