/* Completion: waiting until a link's earlier work is visible at its target. */
#ifndef WARPBELL_FLUSH_H
#define WARPBELL_FLUSH_H

#include "outcome.h"
#include "queue.h"

/* A WRITE's completion only says that the far adapter has it. A READ behind it cannot be answered
 * before the data has landed. */
WB_DEVICE_FN wb_fault wb_queued_flush(wb_link link)
{
    const wb_route_entry *route = wb_route_of(link);
    wb_queue *queue = route->queue;
    wb_fault fault = wb_load32(&route->fault);
    const uint32_t next = wb_cursor_next(wb_rank_load(&queue->cursor));
    if (fault || wb_rank_load(&queue->known) == (WB_KNOWN_FLUSHED | next)) {
        wb_fence_queue_words_before_use();
        return fault;
    }
    /* Waiting for room before reserving lets a flush of a full queue time out harmlessly. */
    wb_patience patience = {0, 0, 0, 0};
    wb_post post;
    if ((fault = wb_queue_await(link, next - route->ring.depth, &patience)) ||
        (fault = wb_queue_reserve(link, 1, &post)))
        return fault;
    wb_wqe_transfer(
        wb_post_slot(&post, 0, link.bits & WB_LINK_STRONG_ORDER ? WB_WQE_STRONG_ORDER : 0),
        WB_WQE_READ, wb_remote_address(link, wb_scratch_ref(link, WB_SCRATCH_CONSTANT)),
        wb_local_address(link, wb_scratch_ref(link, WB_SCRATCH_SINK)), 8);
    if ((fault = wb_queue_publish(link, &post)) ||
        (fault = wb_queue_await(link, post.index, &patience)))
        return fault;
    wb_fence_completion_before_known();
    wb_store64(&queue->known, WB_KNOWN_FLUSHED | (uint32_t)(post.index + 1));
    return 0;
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
