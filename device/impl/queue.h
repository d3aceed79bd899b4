/* The combining send queue: posters reserve with one atomic add, write their WQEs and leave, and
 * one of them rings the doorbell for the rest. docs/architecture.md has the protocol. */
#ifndef WARPBELL_IMPL_QUEUE_H
#define WARPBELL_IMPL_QUEUE_H

#include "deadline.h"

#define WBI_SEGMENT_SLOTS 128u

/* A post with room is within a ring of `known`, whose writer had seen the head within another. A
 * head that seems further back has passed the post, even by more than 2^31. */
#define WBI_FARTHEST_FROM_HEAD (2u * WBI_MAX_QUEUE_DEPTH)

/* Reserved slots. Between wbi_queue_reserve and wbi_queue_publish, wait for nothing else. */
typedef struct wbi_post {
    wbi_route_entry *route;
    uint64_t *ready;
    wbi_sq sq;
    wbi_doorbell doorbell;
    uint32_t index, count; /* of the whole crew */
    bool idle;             /* nothing was pending, so ringing is up to us */
    wbi_lane_mask coalesced;
    uint32_t before; /* the slots of the crew's earlier lanes; the first lane acts for all */
} wbi_post;

/* What a claim for slots has found. The three loads travel together. */
typedef struct wbi_claim {
    uint32_t count; /* of this lane */
    wbi_fault fault;
    uint64_t known, cursor;
} wbi_claim;

WB_DEVICE_FN uint32_t wbi_segment_span(uint32_t depth)
{
    return depth < WBI_SEGMENT_SLOTS ? depth : WBI_SEGMENT_SLOTS;
}

/* How far the post's first slot is from the next segment; less than `count` if it holds one. */
WB_DEVICE_FN uint32_t wbi_slots_to_boundary(const wbi_post *post)
{
    return (0 - post->index) & (wbi_segment_span(post->sq.depth) - 1);
}

/* Posters far back in line sleep, or their polling would slow the leader that they wait for. */
WB_DEVICE_FN uint32_t wbi_naps_for(uint32_t slots_ahead, uint32_t depth)
{
    const uint32_t segments_ahead = slots_ahead >> wbi_trailing_zeros(wbi_segment_span(depth));
    return segments_ahead < 256 ? segments_ahead : 256;
}

WB_DEVICE_FN bool wbi_known_room(const wbi_post *post, uint64_t known)
{
    return post->index + post->count - (uint32_t)known <= post->sq.depth;
}

/* The CQE counts in 16 bits, so it is read only once the head is within a ring of our slots. It may
 * lie across PCIe, so only the poster at the head and those on a boundary read it, for all. */
WB_DEVICE_FN wbi_fault wbi_queue_wait_for_room(wb_link link, const wbi_post *post, uint32_t head)
{
    const uint32_t depth = post->sq.depth;
    wbi_spin_state spin = {0, 0, 0, 0, 0};
    for (;;) {
        const uint32_t ahead = post->index + post->count - head;
        const bool reads_cqe =
            ahead == post->count || (ahead <= depth && wbi_slots_to_boundary(post) < post->count);
        if (reads_cqe) {
            wbi_fence_queue_words_before_use();
            const uint32_t word = wbi_read_cqe(link);
            const uint32_t in_flight = (post->index - 1 - wbi_cqe_counter(word)) & 0xffff;
            if (!wbi_cqe_failed(word) && in_flight <= depth - post->count) {
                wbi_fence_completion_before_reuse();
                wbi_fence_completion_before_known();
                wb_store64(&post->route->known, post->index - in_flight);
                return 0;
            }
        }
        const uint32_t naps =
            reads_cqe ? 0 : 1 + wbi_naps_for(ahead > depth ? ahead - depth : 0, depth);
        const wbi_fault fault = wbi_spin_holding_slots(link, &spin, naps);
        head = wbi_cursor_head(wb_rank_load(&post->route->cursor));
        if (fault || wbi_known_room(post, wb_rank_load(&post->route->known)))
            return fault;
    }
}

WB_DEVICE_FN uint64_t wbi_cursor_step(uint32_t count)
{
    return (uint64_t)count << 32 | count;
}

/* Takes up the slots that moved the cursor on from `cursor`. */
WB_DEVICE_FN void wbi_post_begin(wbi_post *post, uint64_t cursor, uint32_t count)
{
    post->index = wbi_cursor_next(cursor);
    post->count = count;
    post->idle = (uint32_t)cursor == 0;
    post->coalesced = WBI_ALONE;
    post->before = 0;
}

WB_DEVICE_FN void wbi_post_locate(wbi_post *post, wbi_route_entry *route)
{
    post->route = route;
    wbi_load_here(&post->ready, &route->ready, sizeof post->ready);
    wbi_load_here(&post->sq, &route->sq, sizeof post->sq);
}

WB_DEVICE_FN void wbi_post_find_doorbell(wbi_post *post)
{
    wbi_load_here(&post->doorbell, &post->route->doorbell, sizeof post->doorbell);
}

/* After a wait, which can then have the registers that these would hold. */
WB_DEVICE_FN void wbi_post_reload(wb_link link, wbi_post *post)
{
    wbi_post_locate(post, wbi_route_of(link));
    wbi_post_find_doorbell(post);
}

/* Claims one or two slots for this lane; wbi_queue_reserve must follow. With `may_coalesce`, the
 * lanes of the warp that are here for the same queue claim as one. */
WB_DEVICE_FN wbi_claim wbi_queue_claim(wb_link link, uint32_t count, bool may_coalesce,
                                       wbi_post *post)
{
    wbi_route_entry *route = wbi_route_of(link);
    wbi_post_begin(post, 0, count);
    if (may_coalesce && wbi_others_are_here() && (post->coalesced = wbi_coalesced_gather(route))) {
        const wbi_tally tally = wbi_coalesced_tally(post->coalesced, count);
        post->before = tally.before;
        post->count = tally.total;
    }
    wbi_claim claim = {count, wb_load32(&route->fault), wb_rank_load(&route->known), 0};
    if (post->before == 0)
        claim.cursor = wb_rank_fetch_add(&route->cursor, wbi_cursor_step(post->count));
    wbi_post_locate(post, route); /* afterwards, since loads are answered in order */
    wbi_post_find_doorbell(post);
    return claim;
}

/* Waits until the claimed slots are free. On a failed link they are never written or rung.
 * A crew that would have to wait breaks up, as if its lanes had claimed one after the other. They
 * must not wait for each other across a spin: on an H200 with CUDA 13.0, a shuffle then came back
 * without its source lane's value when other lanes of the warp were leaving the kernel. */
WB_DEVICE_FN wbi_fault wbi_queue_reserve(wb_link link, wbi_claim claim, wbi_post *post)
{
    wbi_fault fault = claim.fault;
    if (post->coalesced) {
        wbi_coalesced_sync(
            post->coalesced); /* so that the add comes before any lane's ready bits */
        claim.cursor = wbi_coalesced_share(post->coalesced, claim.cursor);
    }
    post->index = wbi_cursor_next(claim.cursor);
    post->idle = (uint32_t)claim.cursor == 0;
    const bool has_room = !fault && wbi_known_room(post, claim.known);
    if (WBI_UNLIKELY(post->coalesced ? !wbi_coalesced_all(post->coalesced, has_room) : !has_room)) {
        wbi_post_begin(post, claim.cursor + wbi_cursor_step(post->before), claim.count);
        if (!fault && !wbi_known_room(post, claim.known))
            fault = wbi_queue_wait_for_room(link, post, wbi_cursor_head(claim.cursor));
        wbi_post_reload(link, post);
    }
    wbi_fence_queue_words_before_use();
    return fault;
}

/* For a WQE that must not pass the link's earlier writes. With relaxed keys any WQE could; with
 * adaptive routing only a WRITE. */
WB_DEVICE_FN uint32_t wbi_order_flags(wb_link link, bool is_write)
{
    const uint32_t reasons = WBI_LINK_STRONG_ORDER | (is_write ? WBI_LINK_UNORDERED_WRITES : 0);
    return link.bits & reasons ? WBI_WQE_STRONG_ORDER : 0;
}

/* This lane's `nth` slot. The post's last asks for a completion, so every wait for room has one. */
WB_DEVICE_FN wbi_wqe_slot wbi_post_slot(const wbi_post *post, uint32_t nth, uint32_t flags)
{
    const uint32_t index = post->index + post->before + nth;
    const bool last = post->before + nth + 1 == post->count;
    const wbi_wqe_slot slot = {post->sq.wqes + (index & (post->sq.depth - 1)) * WBI_WQE_BYTES,
                               index, post->sq.qpn, flags | (last ? WBI_WQE_SIGNALLED : 0)};
    return slot;
}

WB_DEVICE_FN wbi_pair wbi_ready_bits_around(const wbi_post *post, uint32_t index)
{
    return wbi_load_pair(post->ready + (index & (post->sq.depth - 1)) / WBI_SEGMENT_SLOTS * 2);
}

/* The first index from `from` on whose WQE is not yet written, or the end of the segment. */
WB_DEVICE_FN uint32_t wbi_end_of_run(wbi_pair ready, uint32_t depth, uint32_t from)
{
    const uint32_t bit = from & (wbi_segment_span(depth) - 1);
    const uint64_t written = from & depth ? 0 : ~(uint64_t)0; /* what this lap flips to */
    const uint64_t gaps = ((bit < 64 ? ready.low : ready.high) ^ written) >> bit % 64;
    const bool crosses = bit < 64 && !gaps;
    const uint32_t run =
        (crosses ? 64 - bit : 0) + wbi_trailing_zeros(crosses ? ready.high ^ written : gaps);
    const uint32_t left = wbi_segment_span(depth) - bit;
    return from + (run < left ? run : left);
}

/* These two offer the consumer everything below `to`. A host thread needs only the first. */
WB_DEVICE_FN void wbi_write_dbrec(wbi_doorbell doorbell, uint32_t to)
{
    wb_store32(doorbell.dbrec, wbi_dbrec_value(to));
}

WB_DEVICE_FN void wbi_ring_doorbell(wbi_doorbell doorbell, uint32_t qpn, uint32_t to)
{
    wbi_fence_dbrec_before_doorbell();
    wbi_store_doorbell(doorbell.uar, wbi_doorbell_value(to, qpn));
}

/* Takes over the WQEs whose ready bits have been seen, and passes them on to the consumer. */
WB_DEVICE_FN void wbi_queue_adopt_wqes(wb_link link)
{
    wbi_fence_queue_words_before_use();
    wbi_fence_wqes_before_offer(link.bits & WBI_LINK_CPU_DOORBELL);
}

/* Waits until the head is at `from` and some WQEs from there on are written, and adopts them; `*to`
 * ends them. The next in line adopts while it waits, once the segment's last lap has been rung:
 * until then its bits may be that lap's. `*to` is `from` if another leader has rung past it. */
WB_DEVICE_FN wbi_fault wbi_queue_await_run(wb_link link, const wbi_post *post, bool at_head,
                                           uint32_t from, uint32_t *to)
{
    const uint32_t depth = post->sq.depth;
    wbi_spin_state spin = {0, 0, 0, 0, 0};
    *to = from;
    for (bool near = at_head;;) {
        const uint64_t cursor = wb_rank_load(&post->route->cursor);
        /* With a whole segment in hand, scanning on would only delay the handover. */
        const bool scans = near && *to - from != WBI_SEGMENT_SLOTS;
        const uint32_t run =
            scans ? wbi_end_of_run(wbi_ready_bits_around(post, from), depth, from) : *to;
        const uint32_t ahead = from - wbi_cursor_head(cursor);
        if (run != *to)
            wbi_queue_adopt_wqes(link);
        *to = run;
        near = ahead <= (depth > WBI_SEGMENT_SLOTS ? WBI_SEGMENT_SLOTS : 0);
        if (near)
            wbi_fence_queue_words_before_use();
        if (!ahead && run != from)
            return 0;
        if (ahead > WBI_FARTHEST_FROM_HEAD) {
            *to = from;
            return 0;
        }
        const wbi_fault fault =
            wbi_spin_holding_slots(link, &spin, near ? 0 : wbi_naps_for(ahead - 1, depth));
        if (fault)
            return fault;
    }
}

/* Rings up to `*to`, and moves the head there. Returns whether we still lead. If so, it has adopted
 * the WQEs that were ready meanwhile, and moved `*to` past them. If it `may_cross`, those reach
 * into the next segment, which spares a burst a handover and a ring. */
WB_DEVICE_FN bool wbi_queue_ring_run(wb_link link, wbi_post *post, bool save_registers,
                                     bool may_cross, uint32_t *head, uint32_t *to)
{
    const uint32_t depth = post->sq.depth, rung = *to - *head;
    const bool on_boundary = (*to & (wbi_segment_span(depth) - 1)) == 0;
    wbi_write_dbrec(post->doorbell, *to);
    if (!(link.bits & WBI_LINK_CPU_DOORBELL))
        wbi_ring_doorbell(post->doorbell, post->sq.qpn, *to);
    /* Brings the route back into the cache, which the acquire has emptied, for the link's next
     * post. It arrives during the fence. */
    if (!save_registers)
        wbi_load_here(&post->sq, &post->route->sq, sizeof post->sq);
    wbi_fence_ringing_before_handover();
    /* These travel together. Bits from before the fence would miss the rest of a burst. */
    const uint64_t cursor = wb_rank_fetch_add(&post->route->cursor, 0 - (uint64_t)rung);
    const wbi_pair ready = wbi_ready_bits_around(post, *to);
    if ((uint32_t)cursor == rung || on_boundary)
        return false;
    *head = *to;
    *to = wbi_end_of_run(ready, depth, *head);
    if (may_cross && *to % WBI_SEGMENT_SLOTS == 0)
        *to = wbi_end_of_run(wbi_ready_bits_around(post, *to), depth, *to);
    if (*to != *head)
        wbi_queue_adopt_wqes(link);
    return true;
}

/* A post spans two words at most. Bits past the end of a ring shorter than a word mean nothing. */
WB_DEVICE_FN void wbi_queue_flip_ready_bits(const wbi_post *post)
{
    const uint32_t slot = post->index & (post->sq.depth - 1);
    const uint32_t room = (post->sq.depth < 64 ? post->sq.depth : 64) - slot % 64;
    const uint64_t bits = ~(uint64_t)0 >> (64 - post->count);
    wbi_rank_xor(post->ready + slot / 64, bits << slot % 64);
    if (WBI_UNLIKELY(room < post->count))
        wbi_rank_xor(post->ready + ((slot + room) & (post->sq.depth - 1)) / 64, bits >> room);
}

/* An idle poster rings its own WQEs first, and only its next run may cross a boundary. Any other
 * leads only from a boundary that it holds, unless that run has crossed it. A leader goes on until
 * nothing is pending or a run ends on a boundary. A `save_registers` one saves registers for its
 * caller, and rings more slowly. */
WB_DEVICE_FN wbi_fault wbi_queue_publish(wb_link link, wbi_post *post, bool save_registers)
{
    if (post->coalesced)
        wbi_coalesced_sync(
            post->coalesced); /* so that the first lane's fence covers all their WQEs */
    if (post->before)
        return 0;
    if (save_registers)
        wbi_post_find_doorbell(post);
    wbi_fence_wqes_before_offer(link.bits & WBI_LINK_CPU_DOORBELL);
    wbi_queue_flip_ready_bits(post);
    const uint32_t to_boundary = wbi_slots_to_boundary(post);
    uint32_t head = post->index + (post->idle ? 0 : to_boundary),
             to = post->idle ? head + post->count : head;
    /* On a ring of one segment, a stale look beyond its end would take this lap for the next. */
    const bool may_cross = !save_registers && post->sq.depth > WBI_SEGMENT_SLOTS;
    if (post->idle ? !wbi_queue_ring_run(link, post, save_registers, may_cross, &head, &to)
                   : to_boundary >= post->count)
        return 0; /* nothing is left, or whoever is ringing will cover us */
    WBI_NO_UNROLL
    for (bool at_head = post->idle;; at_head = true) {
        const wbi_fault fault =
            to == head ? wbi_queue_await_run(link, post, at_head, head, &to) : 0;
        if (WBI_UNLIKELY(fault) || to == head)
            return fault;
        if (save_registers)
            wbi_post_reload(link, post);
        if (!wbi_queue_ring_run(link, post, save_registers, false, &head, &to))
            return 0;
    }
}

#endif
