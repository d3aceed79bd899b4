/* Completion: waiting until a link's earlier work is visible at its target. */
#ifndef WARPBELL_FLUSH_H
#define WARPBELL_FLUSH_H

#include "completion.h"
#include "outcome.h"

/* Posts one WQE that reads the scratch buffer, the peer's or on the loopback link our own, and
 * waits for it. `*index` is where it went. */
WB_DEVICE_FN wb_fault wb_read_scratch(wb_link link, bool loopback, uint32_t *index)
{
    const wb_ref constant = wb_scratch_ref(link, WB_SCRATCH_CONSTANT);
    wb_patience patience = {0, 0, 0, 0};
    wb_post post;
    wb_fault fault = wb_queue_reserve_with_room(link, &post, &patience);
    if (fault)
        return fault;
    if (loopback)
        wb_wqe_dump(wb_post_slot(&post, 0, WB_WQE_AFTER_READS), wb_local_address(link, constant));
    else
        wb_wqe_transfer(wb_post_slot(&post, 0, wb_order_flags(link)), WB_WQE_READ,
                        wb_remote_address(link, constant),
                        wb_local_address(link, wb_scratch_ref(link, WB_SCRATCH_SINK)), 8);
    *index = post.index;
    fault = wb_queue_publish(link, &post);
    return fault ? fault : wb_queue_await(link, post.index, &patience);
}

/* Before Hopper a kernel can see an adapter's flag before its data, and no fence helps. A read of
 * this GPU's memory by the same adapter pushes its earlier writes through. */
WB_DEVICE_FN wb_fault wb_flush_arrivals(wb_link link)
{
    uint32_t index;
    return wb_read_scratch(
        wb_link_at(link.ctx, WB_ROUTE_LOOPBACK, (uint32_t)wb_rank((wb_ctx)link.ctx)), true, &index);
}

/* A WRITE's completion only says that the far adapter has it. A READ behind it cannot be answered
 * before the data has landed. */
WB_DEVICE_FN wb_fault wb_queued_flush(wb_link link)
{
    const wb_route_entry *route = wb_route_of(link);
    wb_queue *queue = route->queue;
    wb_fault fault = wb_load32(&route->fault);
    uint32_t index = wb_cursor_next(wb_rank_load(&queue->cursor));
    if (fault || wb_rank_load(&queue->known) == (WB_KNOWN_FLUSHED | index)) {
        wb_fence_queue_words_before_use();
        return fault;
    }
    fault = wb_read_scratch(link, false, &index);
    if (!fault && link.bits & WB_LINK_FLUSH_ARRIVALS) /* what gets have fetched */
        fault = wb_flush_arrivals(link);
    if (!fault) {
        wb_fence_completion_before_known();
        wb_store64(&queue->known, WB_KNOWN_FLUSHED | (uint32_t)(index + 1));
    }
    return fault;
}

WB_DEVICE_FN wb_status wb_flush(wb_link link, wb_scope scope)
{
    wb_scope_sync(scope);
    const wb_ref none = {0, 0};
    wb_fault fault = 0;
    if (wb_scope_lane(scope) == 0) {
        if (link.bits & WB_LINK_MAPPED) {
            fault = wb_load32(&wb_route_of(link)->fault);
            wb_fence_stores_before_return();
        } else {
            fault = link.bits & WB_LINK_QUEUED ? wb_queued_flush(link)
                                               : wb_refusal(link, false, none, 0, 1);
        }
    }
    return wb_finish(link, WB_OP_FLUSH, fault, 0, 0, scope);
}

#endif
