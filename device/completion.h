/* Waiting on a queue without holding any of its slots, which may time out and be tried again. */
#ifndef WARPBELL_COMPLETION_H
#define WARPBELL_COMPLETION_H

#include "queue.h"

/* Whether the WQE at `index` has completed, from a cursor and a CQE read in that order. Once rung,
 * it is less than a ring ahead of the CQE, so 16 bits can tell. A head more than a ring further on
 * means that its slot has been used again. */
WB_DEVICE_FN bool wb_has_completed(uint32_t index, uint64_t cursor, uint32_t counter_word,
                                   uint32_t depth)
{
    const int32_t past = (int32_t)(wb_cursor_head(cursor) - index);
    return past > (int32_t)depth ||
           (past > 0 && ((index - 1 - wb_cqe_counter(counter_word)) & 0xffff) >= depth);
}

WB_DEVICE_FN bool wb_queue_completed(wb_link link, uint32_t index)
{
    wb_route_entry *route = wb_route_of(link);
    const uint64_t cursor = wb_rank_load(&route->cursor);
    const uint32_t known = (uint32_t)wb_rank_load(&route->known);
    wb_fence_queue_words_before_use();
    if ((int32_t)(known - index) > 0)
        return true;
    if ((int32_t)(wb_cursor_head(cursor) - index) <= 0)
        return false;
    const uint32_t word = wb_read_cqe(link);
    wb_fence_completion_before_reuse();
    return !wb_cqe_failed(word) && wb_has_completed(index, cursor, word, route->ring.depth);
}

WB_DEVICE_FN wb_fault wb_queue_await(wb_link link, uint32_t index, wb_patience *patience)
{
    wb_fault fault = 0;
    while (!fault && !wb_queue_completed(link, index))
        fault = wb_spin_until_deadline(link, patience);
    return fault;
}

/* Reserves one slot only when it has room, so that a stalled queue leaves nothing held. Busy
 * posters could beat that for ever, so it joins their line once the queue is seen to move. */
WB_DEVICE_FN wb_fault wb_queue_reserve_with_room(wb_link link, wb_post *post, wb_patience *patience)
{
    wb_post_locate(post, wb_route_of(link));
    uint64_t cursor = wb_rank_load(&post->route->cursor);
    const uint32_t newer = wb_cursor_next(cursor);
    for (;; cursor = wb_rank_load(&post->route->cursor)) {
        if (wb_queue_completed(link, wb_cursor_next(cursor) - post->ring.depth) &&
            wb_compare_swap64(&post->route->cursor, cursor, cursor + wb_cursor_step(1))) {
            wb_post_begin(post, cursor, 1);
            wb_fence_queue_words_before_use();
            return wb_load32(&wb_route_of(link)->fault);
        }
        if (wb_queue_completed(link, newer))
            return wb_queue_reserve(link, wb_queue_claim(link, 1, false, post), post);
        const wb_fault fault = wb_spin_until_deadline(link, patience);
        if (fault)
            return fault;
    }
}

#endif
