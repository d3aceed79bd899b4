/* Waiting on a send queue without holding any of its slots. Such a wait leaves nothing behind, so
 * it may time out and be tried again. queue.h explains the terms. */
#ifndef WARPBELL_IMPL_COMPLETION_H
#define WARPBELL_IMPL_COMPLETION_H

#include "queue.h"

/* Whether the WQE at `index` has completed. The cursor must have been read before the CQE.
 *   head - index <= 0:     it has not been rung, so no.
 *   head - index > depth:  a later WQE has reused its slot, so yes.
 * Between these, the WQE had room, so it is unfinished exactly if 0 <= index - completed < depth.
 * The CQE's 16 bits are enough to tell that. */
WB_DEVICE_FN bool wbi_has_completed(uint32_t index, uint64_t cursor, uint32_t counter_word,
                                    uint32_t depth)
{
    const int32_t past = (int32_t)(wbi_cursor_head(cursor) - index);
    return past > (int32_t)depth ||
           (past > 0 && ((index - 1 - wbi_cqe_counter(counter_word)) & 0xffff) >= depth);
}

/* The same question, which reads the CQE only if `known` and the head leave it open. */
WB_DEVICE_FN bool wbi_queue_completed(wb_link link, uint32_t index)
{
    wbi_route_entry *route = wbi_route_of(link);
    const uint64_t cursor = wb_rank_load(&route->cursor);
    const uint32_t known = (uint32_t)wb_rank_load(&route->known);
    wbi_fence_queue_words_before_use();
    if ((int32_t)(known - index) > 0)
        return true;
    if ((int32_t)(wbi_cursor_head(cursor) - index) <= 0)
        return false;
    const uint32_t word = wbi_read_cqe(link);
    wbi_fence_completion_before_reuse();
    return !wbi_cqe_failed(word) && wbi_has_completed(index, cursor, word, route->sq.depth);
}

WB_DEVICE_FN wbi_fault wbi_queue_await(wb_link link, uint32_t index, wbi_spin_state *spin)
{
    wbi_fault fault = 0;
    while (!fault && !wbi_queue_completed(link, index))
        fault = wbi_spin_until_deadline(link, spin);
    return fault;
}

/* Reserves one slot, by a compare-and-swap and only when it has room, so that a timeout on a
 * stalled queue leaves nothing held. Busy posters could win that race for ever. So once a WQE that
 * was reserved during this call has completed, the queue is moving, and this reserves like any
 * poster. */
WB_DEVICE_FN wbi_fault wbi_queue_reserve_with_room(wb_link link, wbi_post *post,
                                                   wbi_spin_state *spin)
{
    wbi_post_locate(post, wbi_route_of(link));
    uint64_t cursor = wb_rank_load(&post->route->cursor);
    const uint32_t next_at_entry = wbi_cursor_next(cursor);
    for (;; cursor = wb_rank_load(&post->route->cursor)) {
        if (wbi_queue_completed(link, wbi_cursor_next(cursor) - post->sq.depth) &&
            wb_compare_swap64(&post->route->cursor, cursor, cursor + wbi_cursor_step(1))) {
            wbi_post_begin(post, cursor, 1);
            wbi_fence_queue_words_before_use();
            return wb_load32(&wbi_route_of(link)->fault);
        }
        if (wbi_queue_completed(link, next_at_entry))
            return wbi_queue_ensure_room(link, wbi_queue_reserve(link, 1, false, post), post);
        const wbi_fault fault = wbi_spin_until_deadline(link, spin);
        if (fault)
            return fault;
    }
}

#endif
