/* Flushes: waiting until a link's earlier work is visible at its target. */
#ifndef WARPBELL_IMPL_FLUSH_H
#define WARPBELL_IMPL_FLUSH_H

#include "completion.h"
#include "outcome.h"

/* Posts one WQE that reads a scratch buffer, and waits for its completion. It is a READ of the
 * peer's, or with `loopback` a DUMP of this rank's. Sets `*index` to the WQE's index. */
WB_DEVICE_FN wbi_fault wbi_read_scratch(wb_link link, bool loopback, uint32_t *index,
                                        wbi_spin_state *spin)
{
    const wb_ref constant = wbi_scratch_ref(link, WBI_SCRATCH_CONSTANT);
    wbi_post post;
    wbi_fault fault = wbi_queue_reserve_with_room(link, &post, spin);
    if (fault)
        return fault;
    if (loopback)
        wbi_wqe_dump(wbi_post_slot(&post, 0, WBI_WQE_AFTER_READS),
                     wbi_local_address(link, constant));
    else
        wbi_wqe_transfer(wbi_post_slot(&post, 0, wbi_order_flags(link, false)), WBI_WQE_READ,
                         wbi_remote_address(link, constant),
                         wbi_local_address(link, wbi_scratch_ref(link, WBI_SCRATCH_SINK)), 8);
    *index = post.index;
    fault = wbi_queue_publish(link, &post, true);
    return fault ? fault : wbi_queue_await(link, post.index, spin);
}

/* On a GPU before Hopper, a kernel can see a signal that the adapter wrote before it sees the data,
 * and no fence helps. Making the same adapter read this GPU's memory pushes its earlier writes
 * through. */
WB_DEVICE_FN wbi_fault wbi_flush_arrivals(wb_link link, wbi_spin_state *spin)
{
    uint32_t index;
    return wbi_read_scratch(
        wbi_link_at(link.ctx, WBI_ROUTE_LOOPBACK, (uint32_t)wb_rank((wb_ctx)link.ctx)), true,
        &index, spin);
}

/* A WRITE's completion only says that the far adapter has the data. So a flush posts a READ behind
 * it, which cannot be answered before the data has landed. If `known` shows that nothing was posted
 * since the last flush, there is nothing to do. */
WB_DEVICE_FN wbi_fault wbi_queued_flush(wb_link link, wbi_spin_state *spin)
{
    wbi_route_entry *route = wbi_route_of(link);
    wbi_fault fault = wb_load32(&route->fault);
    uint32_t index = wbi_cursor_next(wb_rank_load(&route->cursor));
    if (fault || wb_rank_load(&route->known) == (WBI_KNOWN_FLUSHED | index)) {
        wbi_fence_queue_words_before_use();
        return fault;
    }
    fault = wbi_read_scratch(link, false, &index, spin);
    if (!fault && link.bits & WBI_LINK_FLUSH_ARRIVALS) /* for the data of gets */
        fault = wbi_flush_arrivals(link, spin);
    if (!fault) {
        wbi_fence_completion_before_known();
        wb_store64(&route->known, WBI_KNOWN_FLUSHED | (uint32_t)(index + 1));
    }
    return fault;
}

/* For a mapped link this only reports its fault. The caller flushes all mapped links at once, with
 * wbi_fence_stores_before_return. */
WB_DEVICE_FN wbi_fault wbi_flush_unless_mapped(wb_link link, wbi_spin_state *spin)
{
    const wb_ref none = {0, 0};
    if (link.bits & WBI_LINK_MAPPED)
        return wb_load32(&wbi_route_of(link)->fault);
    return link.bits & WBI_LINK_QUEUED ? wbi_queued_flush(link, spin)
                                       : wbi_refusal(link, false, none, 0, 1);
}

WB_DEVICE_FN wb_status wbi_flush_for_ticks(wb_link link, uint32_t most_ticks, wb_scope scope)
{
    wb_scope_sync(scope);
    wbi_fault fault = 0;
    if (wbi_scope_lane(scope) == 0) {
        wbi_spin_state spin = {0, 0, 0, 0, most_ticks};
        fault = wbi_flush_unless_mapped(link, &spin);
        if (link.bits & WBI_LINK_MAPPED)
            wbi_fence_stores_before_return();
    }
    return wbi_finish(link, WBI_OP_FLUSH, fault, 0, 0, scope);
}

WB_DEVICE_FN wb_status wb_flush(wb_link link, wb_scope scope)
{
    return wbi_flush_for_ticks(link, 0, scope);
}

WB_DEVICE_FN wb_status wb_flush_within(wb_link link, uint64_t nanoseconds, wb_scope scope)
{
    /* Never early: one more tick rounds up, and another is for the present one, nearly over. */
    const uint64_t ticks = (nanoseconds >> WBI_TICK_SHIFT) + 2;
    return wbi_flush_for_ticks(link, ticks >> 31 ? 0 : (uint32_t)ticks, scope);
}

/* The scope's lanes divide the links among them. A failed link does not stop the others' flush. */
WB_DEVICE_FN wb_status wb_flush_all(wb_ctx ctx, wb_scope scope)
{
    wb_scope_sync(scope);
    const uint32_t channels = (uint32_t)wb_channels(ctx),
                   links = (uint32_t)wb_nranks(ctx) * channels;
    wbi_spin_state spin = {0, 0, 0, 0, 0};
    wb_status status = WB_OK;
    bool timed_out = false;
    WBI_NO_UNROLL
    for (uint32_t i = wbi_scope_lane(scope); i < links && !timed_out; i += wbi_scope_lanes(scope)) {
        const wb_link link = wb_link_to(ctx, (int)(i / channels), (int)(i % channels));
        if (!wbi_link_exists(link))
            continue;
        const wb_status flushed = wbi_finish(link, WBI_OP_FLUSH_ALL,
                                             wbi_flush_unless_mapped(link, &spin), 0, 0, WB_THREAD);
        timed_out = flushed == WB_ERR_TIMEOUT;
        status = flushed ? flushed : status;
    }
    if (wbi_scope_lane(scope) == 0)
        wbi_fence_stores_before_return();
    /* A timeout takes precedence, because WB_ERR_PEER promises that every other link is flushed. */
    return wbi_scope_all(!timed_out, scope) ? wbi_scope_worst_status(status, scope)
                                            : WB_ERR_TIMEOUT;
}

#endif
