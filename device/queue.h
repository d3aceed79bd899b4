/* The combining send queue: posters reserve with one atomic add, write their WQEs and leave, and
 * one of them rings the doorbell for the rest. docs/architecture.md has the protocol. */
#ifndef WARPBELL_QUEUE_H
#define WARPBELL_QUEUE_H

#include "patience.h"

#define WB_SEGMENT_SLOTS 128u

/* A warp's posts of two slots each must fit one segment. */
#define WB_LEAST_DEPTH_FOR_CREWS 64u

/* Reserved slots. Between wb_queue_reserve and wb_queue_publish, wait for nothing else. */
typedef struct wb_post {
    wb_queue *queue;
    wb_ring ring;
    uint32_t index, count; /* of the whole crew */
    bool idle;             /* nothing was pending, so ringing is up to us */
    wb_crew crew;
    uint32_t before; /* the slots of the crew's earlier lanes; the first lane acts for all */
} wb_post;

WB_DEVICE_FN uint32_t wb_segment_span(uint32_t depth)
{
    return depth < WB_SEGMENT_SLOTS ? depth : WB_SEGMENT_SLOTS;
}

/* How far the post's first slot is from the next segment; less than `count` if it holds one. */
WB_DEVICE_FN uint32_t wb_slots_to_boundary(const wb_post *post)
{
    return (0 - post->index) & (wb_segment_span(post->ring.depth) - 1);
}

/* Posters far back in line sleep, or their polling would slow the leader that they wait for. */
WB_DEVICE_FN uint32_t wb_naps_for(uint32_t slots_ahead, uint32_t depth)
{
    const uint32_t segments_ahead = slots_ahead >> wb_trailing_zeros(wb_segment_span(depth));
    return segments_ahead < 256 ? segments_ahead : 256;
}

WB_DEVICE_FN bool wb_known_room(const wb_post *post, uint64_t known)
{
    return post->index + post->count - (uint32_t)known <= post->ring.depth;
}

/* The CQE counts in 16 bits, so it is read only once the head is within a ring of our slots. It may
 * lie across PCIe, so only the poster at the head and those on a boundary read it, for all. */
WB_DEVICE_FN wb_fault wb_queue_wait_for_room(wb_link link, const wb_post *post, uint32_t head)
{
    const uint32_t depth = post->ring.depth;
    wb_patience patience = {0, 0, 0, 0, 0};
    for (;;) {
        const uint32_t ahead = post->index + post->count - head;
        const bool reads_cqe =
            ahead == post->count || (ahead <= depth && wb_slots_to_boundary(post) < post->count);
        if (reads_cqe) {
            wb_fence_queue_words_before_use();
            const uint32_t word = wb_read_cqe(link);
            const uint32_t in_flight = (post->index - 1 - wb_cqe_counter(word)) & 0xffff;
            if (!wb_cqe_failed(word) && in_flight <= depth - post->count) {
                wb_fence_completion_before_reuse();
                wb_fence_completion_before_known();
                wb_store64(&post->queue->known, post->index - in_flight);
                return 0;
            }
        }
        const uint32_t naps =
            reads_cqe ? 0 : 1 + wb_naps_for(ahead > depth ? ahead - depth : 0, depth);
        const wb_fault fault = wb_spin_holding_slots(link, &patience, naps);
        head = wb_cursor_head(wb_rank_load(&post->queue->cursor));
        if (fault || wb_known_room(post, wb_rank_load(&post->queue->known)))
            return fault;
    }
}

WB_DEVICE_FN uint64_t wb_cursor_step(uint32_t count)
{
    return (uint64_t)count << 32 | count;
}

/* Takes up the slots that moved the cursor on from `cursor`. */
WB_DEVICE_FN void wb_post_begin(wb_post *post, uint64_t cursor, uint32_t count)
{
    post->index = wb_cursor_next(cursor);
    post->count = count;
    post->idle = (uint32_t)cursor == 0;
    post->crew = WB_ALONE;
    post->before = 0;
}

WB_DEVICE_FN void wb_post_locate(wb_post *post, const wb_route_entry *route)
{
    wb_load_here(&post->queue, &route->queue, sizeof post->queue);
    wb_load_here(&post->ring, &route->ring, sizeof post->ring);
}

/* For a post that has been located. `count` is at most a segment. */
WB_DEVICE_FN wb_fault wb_queue_take_slots(wb_link link, uint32_t count, wb_post *post)
{
    /* These three travel together. Slots taken on a failed link are never written or rung. */
    wb_fault fault = wb_load32(&wb_route_of(link)->fault);
    const uint64_t known = wb_rank_load(&post->queue->known);
    const uint64_t cursor = wb_rank_fetch_add(&post->queue->cursor, wb_cursor_step(count));
    wb_post_begin(post, cursor, count);
    if (WB_UNLIKELY(!fault && !wb_known_room(post, known))) {
        fault = wb_queue_wait_for_room(link, post, wb_cursor_head(cursor));
        wb_post_locate(post, wb_route_of(link)); /* frees its registers during the wait */
    }
    wb_fence_queue_words_before_use();
    return fault;
}

/* One or two slots for this lane. With `in_crew`, the lanes of the warp that are here for the same
 * queue make one reservation, and must then all call wb_queue_publish. */
WB_DEVICE_FN wb_fault wb_queue_reserve(wb_link link, uint32_t count, bool in_crew, wb_post *post)
{
    wb_post_locate(post, wb_route_of(link));
    wb_crew crew = in_crew ? wb_crew_gather(wb_route_of(link)) : WB_ALONE;
    wb_tally tally = {0, count};
    if (crew && post->ring.depth < WB_LEAST_DEPTH_FOR_CREWS)
        crew = WB_ALONE;
    if (crew)
        tally = wb_crew_tally(crew, count);
    wb_fault fault = 0;
    wb_post_begin(post, 0, tally.total);
    if (tally.before == 0)
        fault = wb_queue_take_slots(link, tally.total, post);
    if (crew) {
        wb_crew_sync(crew); /* passes on the first lane's knowledge that the slots are free */
        post->index = wb_crew_share(crew, post->index);
        fault = wb_crew_share(crew, fault);
    }
    post->crew = crew;
    post->before = tally.before;
    return fault;
}

/* For a WQE that must not pass the link's earlier writes. */
WB_DEVICE_FN uint32_t wb_order_flags(wb_link link)
{
    return link.bits & WB_LINK_STRONG_ORDER ? WB_WQE_STRONG_ORDER : 0;
}

/* This lane's `nth` slot. The post's last asks for a completion, so every wait for room has one. */
WB_DEVICE_FN wb_wqe_slot wb_post_slot(const wb_post *post, uint32_t nth, uint32_t flags)
{
    const uint32_t index = post->index + post->before + nth;
    const bool last = post->before + nth + 1 == post->count;
    const wb_wqe_slot slot = {post->ring.blocks + (index & (post->ring.depth - 1)) * WB_WQE_BYTES,
                              index, post->ring.qpn, flags | (last ? WB_WQE_SIGNALLED : 0)};
    return slot;
}

/* The first index from `from` on whose WQE is not yet written, or the end of the segment. */
WB_DEVICE_FN uint32_t wb_queue_scan(const wb_queue *queue, uint32_t depth, uint32_t from)
{
    const uint32_t slot = from & (depth - 1), bit = slot % WB_SEGMENT_SLOTS;
    const wb_pair ready = wb_load_pair(queue->ready + slot / WB_SEGMENT_SLOTS * 2);
    const uint64_t written = from & depth ? 0 : ~(uint64_t)0; /* what this lap flips to */
    uint32_t run = wb_trailing_zeros(((bit < 64 ? ready.low : ready.high) ^ written) >> bit % 64);
    if (bit < 64 && run == 64)
        run = 64 - bit + wb_trailing_zeros(ready.high ^ written);
    const uint32_t left = wb_segment_span(depth) - bit;
    return from + (run < left ? run : left);
}

/* Offers the consumer everything below `to`. */
WB_DEVICE_FN void wb_queue_ring(wb_bell bell, uint32_t qpn, uint32_t to, bool host_rung)
{
    wb_store32(bell.record, wb_record_value(to));
    if (!host_rung) {
        wb_fence_record_before_doorbell();
        wb_store_doorbell(bell.doorbell, wb_doorbell_value(to, qpn));
    }
}

/* Waits until the head is at `from` and some WQEs from there on are written; `*to` ends them. */
WB_DEVICE_FN wb_fault wb_queue_next_run(wb_link link, const wb_post *post, bool at_head,
                                        uint32_t from, uint32_t *to)
{
    wb_patience patience = {0, 0, 0, 0, 0};
    for (;;) {
        uint32_t naps = 0;
        if (!at_head) {
            const uint32_t ahead = from - wb_cursor_head(wb_rank_load(&post->queue->cursor));
            at_head = ahead == 0;
            if (at_head) /* until now the bits may have been an earlier lap's */
                wb_fence_queue_words_before_use();
            else
                naps = wb_naps_for(ahead - 1, post->ring.depth);
        }
        if (at_head && (*to = wb_queue_scan(post->queue, post->ring.depth, from)) != from) {
            wb_fence_queue_words_before_use();
            return 0;
        }
        const wb_fault fault = wb_spin_holding_slots(link, &patience, naps);
        if (fault)
            return fault;
    }
}

/* Fences the WQEs that the caller has written or seen ready. What it needs next arrives meanwhile,
 * and stays cached for the link's next post. */
WB_DEVICE_FN wb_bell wb_queue_prepare_offer(wb_link link, wb_post *post)
{
    wb_bell bell;
    wb_load_here(&bell, &wb_route_of(link)->bell, sizeof bell);
    wb_post_locate(post, wb_route_of(link));
    wb_fence_wqes_before_offer(link.bits & WB_LINK_HOST_RUNG);
    return bell;
}

/* Rings the WQEs from `from` to `to`. Returns whether more are ours to ring. */
WB_DEVICE_FN bool wb_queue_ring_run(wb_link link, const wb_post *post, wb_bell bell, uint32_t from,
                                    uint32_t to)
{
    wb_queue_ring(bell, post->ring.qpn, to, link.bits & WB_LINK_HOST_RUNG);
    wb_fence_ringing_before_handover();
    const uint32_t rung = to - from;
    const uint64_t cursor = wb_rank_fetch_add(&post->queue->cursor, 0 - (uint64_t)rung);
    return (uint32_t)cursor != rung && (to & (wb_segment_span(post->ring.depth) - 1)) != 0;
}

/* Rings from `from` on, until nothing is pending or a run ends on a segment's boundary. */
WB_DEVICE_FN wb_fault wb_queue_lead(wb_link link, wb_post *post, bool at_head, uint32_t from)
{
    for (uint32_t to;; from = to, at_head = true) {
        const wb_fault fault = wb_queue_next_run(link, post, at_head, from, &to);
        if (WB_UNLIKELY(fault) ||
            !wb_queue_ring_run(link, post, wb_queue_prepare_offer(link, post), from, to))
            return fault;
    }
}

/* A post spans two words at most. */
WB_DEVICE_FN void wb_queue_flip_ready_bits(const wb_post *post)
{
    const uint32_t slot = post->index & (post->ring.depth - 1);
    const uint32_t word_slots = post->ring.depth < 64 ? post->ring.depth : 64;
    const uint32_t room = word_slots - slot % 64, first = post->count < room ? post->count : room;
    wb_rank_xor(post->queue->ready + slot / 64, ~(uint64_t)0 >> (64 - first) << slot % 64);
    if (WB_UNLIKELY(first < post->count))
        wb_rank_xor(post->queue->ready + ((slot + first) & (post->ring.depth - 1)) / 64,
                    ~(uint64_t)0 >> (64 - (post->count - first)));
}

/* An idle poster rings its own WQEs first. Any other leads only from a boundary that it holds. */
WB_DEVICE_FN wb_fault wb_queue_publish(wb_link link, wb_post *post)
{
    if (post->crew)
        wb_crew_sync(post->crew); /* so that the first lane's fence covers all their WQEs */
    if (post->before)
        return 0;
    const wb_bell bell = wb_queue_prepare_offer(link, post);
    wb_queue_flip_ready_bits(post);
    const uint32_t ours = post->idle ? post->count : wb_slots_to_boundary(post);
    const bool leads = post->idle
                           ? wb_queue_ring_run(link, post, bell, post->index, post->index + ours)
                           : ours < post->count;
    return leads ? wb_queue_lead(link, post, post->idle, post->index + ours) : 0;
}

#endif
