/* Completion: waiting until a link's earlier work is visible at its target. */
#ifndef WARPBELL_FLUSH_H
#define WARPBELL_FLUSH_H

#include "completion.h"
#include "outcome.h"

/* Posts one WQE that reads the scratch buffer, the peer's or on the loopback link our own, and
 * waits for it. `*index` is where it went. */
WB_DEVICE_FN wb_fault wb_read_scratch(wb_link link, bool loopback, uint32_t *index,
                                      wb_patience *patience)
{
    const wb_ref constant = wb_scratch_ref(link, WB_SCRATCH_CONSTANT);
    wb_post post;
    wb_fault fault = wb_queue_reserve_with_room(link, &post, patience);
    if (fault)
        return fault;
    if (loopback)
        wb_wqe_dump(wb_post_slot(&post, 0, WB_WQE_AFTER_READS), wb_local_address(link, constant));
    else
        wb_wqe_transfer(wb_post_slot(&post, 0, wb_order_flags(link, false)), WB_WQE_READ,
                        wb_remote_address(link, constant),
                        wb_local_address(link, wb_scratch_ref(link, WB_SCRATCH_SINK)), 8);
    *index = post.index;
    fault = wb_queue_publish(link, &post, true);
    return fault ? fault : wb_queue_await(link, post.index, patience);
}

/* Before Hopper a kernel can see an adapter's flag before its data, and no fence helps. A read of
 * this GPU's memory by the same adapter pushes its earlier writes through. */
WB_DEVICE_FN wb_fault wb_flush_arrivals(wb_link link, wb_patience *patience)
{
    uint32_t index;
    return wb_read_scratch(
        wb_link_at(link.ctx, WB_ROUTE_LOOPBACK, (uint32_t)wb_rank((wb_ctx)link.ctx)), true, &index,
        patience);
}

/* A WRITE's completion only says that the far adapter has it. A READ behind it cannot be answered
 * before the data has landed. */
WB_DEVICE_FN wb_fault wb_queued_flush(wb_link link, wb_patience *patience)
{
    wb_route_entry *route = wb_route_of(link);
    wb_fault fault = wb_load32(&route->fault);
    uint32_t index = wb_cursor_next(wb_rank_load(&route->cursor));
    if (fault || wb_rank_load(&route->known) == (WB_KNOWN_FLUSHED | index)) {
        wb_fence_queue_words_before_use();
        return fault;
    }
    fault = wb_read_scratch(link, false, &index, patience);
    if (!fault && link.bits & WB_LINK_FLUSH_ARRIVALS) /* what gets have fetched */
        fault = wb_flush_arrivals(link, patience);
    if (!fault) {
        wb_fence_completion_before_known();
        wb_store64(&route->known, WB_KNOWN_FLUSHED | (uint32_t)(index + 1));
    }
    return fault;
}

/* Mapped links need only wb_fence_stores_before_return, once for them all. */
WB_DEVICE_FN wb_fault wb_flush_unless_mapped(wb_link link, wb_patience *patience)
{
    const wb_ref none = {0, 0};
    if (link.bits & WB_LINK_MAPPED)
        return wb_load32(&wb_route_of(link)->fault);
    return link.bits & WB_LINK_QUEUED ? wb_queued_flush(link, patience)
                                      : wb_refusal(link, false, none, 0, 1);
}

WB_DEVICE_FN wb_status wb_flush_for_ticks(wb_link link, uint32_t most_ticks, wb_scope scope)
{
    wb_scope_sync(scope);
    wb_fault fault = 0;
    if (wb_scope_lane(scope) == 0) {
        wb_patience patience = {0, 0, 0, 0, most_ticks};
        fault = wb_flush_unless_mapped(link, &patience);
        if (link.bits & WB_LINK_MAPPED)
            wb_fence_stores_before_return();
    }
    return wb_finish(link, WB_OP_FLUSH, fault, 0, 0, scope);
}

WB_DEVICE_FN wb_status wb_flush(wb_link link, wb_scope scope)
{
    return wb_flush_for_ticks(link, 0, scope);
}

WB_DEVICE_FN wb_status wb_flush_within(wb_link link, uint64_t nanoseconds, wb_scope scope)
{
    const uint64_t ticks = (nanoseconds >> WB_TICK_SHIFT) + 2; /* the first may be nearly over */
    return wb_flush_for_ticks(link, ticks >> 31 ? 0 : (uint32_t)ticks, scope);
}

/* The lanes share out the links. A failed link does not stop the others' flush. */
WB_DEVICE_FN wb_status wb_flush_all(wb_ctx ctx, wb_scope scope)
{
    wb_scope_sync(scope);
    const uint32_t channels = (uint32_t)wb_channels(ctx),
                   links = (uint32_t)wb_nranks(ctx) * channels;
    wb_patience patience = {0, 0, 0, 0, 0};
    wb_status status = WB_OK;
    bool timed_out = false;
    WB_NO_UNROLL
    for (uint32_t i = wb_scope_lane(scope); i < links && !timed_out; i += wb_scope_lanes(scope)) {
        const wb_link link = wb_link_to(ctx, (int)(i / channels), (int)(i % channels));
        const wb_status flushed = wb_finish(
            link, WB_OP_FLUSH_ALL, wb_flush_unless_mapped(link, &patience), 0, 0, WB_THREAD);
        timed_out = flushed == WB_ERR_TIMEOUT;
        status = flushed ? flushed : status;
    }
    if (wb_scope_lane(scope) == 0)
        wb_fence_stores_before_return();
    /* A timeout comes first: WB_ERR_PEER says that every other link is flushed. */
    return wb_scope_all(!timed_out, scope) ? wb_scope_worst_status(status, scope) : WB_ERR_TIMEOUT;
}

#endif
