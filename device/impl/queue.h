/* The combining send queue, through which a kernel reaches a peer that it cannot store to.
 *
 * THE PROBLEM
 *
 * Thousands of threads may post to one mlx5 send queue at once, and they finish writing their
 * requests in any order. But the queue's consumer (the adapter, or a proxy thread on the host) is
 * told a single number: "all below this index is written". If each poster waits for its
 * predecessor or for a lock before it raises that number, the queue slows down as warps are added.
 * Here most posters mark their requests as written and leave, and one of them rings for the rest.
 *
 * TERMS
 *
 *   link       This rank's way to one peer on one channel. Its route entry (layout.h) holds the
 *              queue's words.
 *   fault      A status with its cause. 0 is success.
 *   WQE        Work queue entry: one request, always one 64-byte block (wqe.h).
 *   the ring   `depth` slots of one WQE each. The depth is a power of two.
 *   index      A WQE's serial number, in 32 bits that wrap. Its slot is index % depth. One pass
 *              over the ring is a lap.
 *   dbrec      Doorbell record: a word in memory, with the low 16 bits of the index after the last
 *              WQE to run.
 *   UAR        User access region: the adapter's page with the doorbell register.
 *   to ring    To write the dbrec and then the UAR. With WBI_LINK_CPU_DOORBELL a host thread
 *              watches the dbrec, and posters skip the UAR.
 *   CQE        Completion queue entry. The consumer keeps overwriting one CQE with the low 16 bits
 *              of the last completed index. Below, `completed` is the index after that one.
 *   post       The consecutive slots of one reservation, such as a put and its signal.
 *   cursor     One 64-bit word that holds `next` and `pending`, so that one atomic changes both.
 *   next       The first index that is not reserved.
 *   pending    How many slots are reserved but not yet rung. At 0 the queue is idle.
 *   head       next - pending: the first index that is not rung.
 *   known      An index below which all is complete. It spares posters a read of the CQE. It is the
 *              low half of a word, in which a flush also sets WBI_KNOWN_FLUSHED (flush.h).
 *   ready bit  One bit a slot, flipped when its WQE is written: to 1 on even laps and to 0 on odd
 *              ones, so nobody has to clear it. A run is consecutive slots that are all ready.
 *   segment    min(depth, 128) slots, whose ready bits take one load. Its first slot is a
 *              boundary, and the post that includes this slot holds the boundary.
 *   leader     The one poster that is ringing, for its own post and for others.
 *   follower   A poster that leaves its WQEs for a leader to ring.
 *   coalesced lanes
 *              Lanes of a warp that come to the same queue together. They make one post: each
 *              lane writes its own WQEs, and the first lane does the rest for all.
 *
 * THE RING, unrolled, with indices rising to the right
 *
 *        known       completed   head                        known + depth   next
 *        v           v           v                                   v       v
 *      --+-----------+-----------+-----------------------------------+-------+--
 *        | c c c c c | r r r r r | W W W W . W W W . W W W W . . W W | ~ ~ ~ |
 *      --+-----------+-----------+-----------------------------------+-------+--
 *                                |<---------------- pending ---------------->|
 *                                |<-run->|
 *                               ... segment -->|<---- segment ---->|<-- segment ...
 *
 *   c  complete       W  written, and its ready bit flipped    ~  reserved, but waiting for room:
 *   r  rung, running  .  reserved, still being written            the last lap may use the slot
 *
 * The leader rings for the run at the head, and then waits for the unwritten slot that ended the
 * run. At the end of its segment it hands over to the poster that holds the next boundary.
 *
 * THE STEPS OF A POST (wbi_queued_part in send.h takes them in order)
 *
 * 1. Reserve: wbi_queue_reserve. One atomic add raises `next` and `pending`. The old cursor gives
 *    the post's index, and says whether the queue was idle. A put of over 1 GiB is several posts.
 * 2. Wait for room: wbi_queue_ensure_room. There is room once the WQEs that had these slots a lap
 *    ago are complete. Usually `known` shows that. If not, coalesced lanes split up, each with its
 *    share of the slots, and enter wbi_queue_wait_for_room. There the poster at the head and those
 *    that hold a boundary read the CQE and refresh `known`. An error completion never gives room.
 * 3. Write the WQEs: wbi_post_slot and wqe.h. The last of a post asks for a completion.
 * 4. Publish: wbi_queue_publish fences and flips the ready bits. The poster then has one of three
 *    roles:
 *    - It found the queue idle. It leads at once, and rings its own post first.
 *    - Else, it holds a boundary. It leads once the head gets there: wbi_queue_await_run. The
 *      holder of the next boundary already scans its segment's ready bits while it waits.
 *    - Neither. It is a follower, and returns.
 * 5. Lead: wbi_queue_ring_run. Ring for a run, and subtract it from `pending`, which moves the
 *    head. Repeat until nothing is pending or a run ends on a boundary.
 *    Runs stop at a boundary, except an idle poster's own post and the run that it finds ready
 *    right after it. On a ring of several segments, that run may reach into the next segment,
 *    whose holder then finds the head past it and returns. This spares a burst one handover and
 *    one doorbell.
 *
 * A follower is never left behind. Its slots count in `pending` from step 1, and a leader stops
 * only at a boundary or when its subtraction leaves `pending` at 0. In the first case the
 * boundary's holder leads next. In the second, the next poster finds the queue idle. Both learn
 * that from the cursor, so there is one leader at a time.
 *
 * Slots cannot be given back, so a poster that has to give up fails the link for good
 * (deadline.h). Slots reserved on a failed link are never written. A flush should be able to time
 * out harmlessly, so while the queue stands still, it reserves only a slot that already has room
 * (completion.h). It then posts a READ, because a WRITE's completion only says that the far adapter
 * has the data (flush.h).
 *
 * INVARIANTS, each with the assertion that checks it in test/spin/queue.pml (`make check-model`)
 *
 *   only_written_slots_are_rung      Every WQE below the dbrec has been written.
 *   dbrec_only_rises                 The dbrec only rises, because there is one leader at a time,
 *                                    and it rings before it moves the head.
 *   every_post_is_rung               No post needs a later call to ring it: there is no deferred
 *                                    doorbell. So nobody waits for a WQE that will never run.
 *   only_completed_slots_are_reused  A post is written only if index + count - completed <= depth.
 *   known_is_complete                known <= completed. A slow poster may take `known` backwards,
 *                                    which is safe.
 *
 * No assertion checks these:
 *
 *   - No call rings for more than its own post and two segments.
 *   - A failed link ends every wait. The model has no failures and no deadlines.
 *   - The fences suffice. The model's memory is sequentially consistent; fences.h says what each
 *     fence orders. */
#ifndef WARPBELL_IMPL_QUEUE_H
#define WARPBELL_IMPL_QUEUE_H

#include "deadline.h"

#define WBI_SEGMENT_SLOTS 128u
#define WBI_MOST_POST_SLOTS 64u /* and no more than the ring has */

/* Tells a head that has yet to reach a post from one that has passed it. A post with room has
 *     index + count - known <= depth,
 * and whoever stored `known` had seen
 *     known - head <= depth.
 * Their sum is index + count - head <= 2 * depth. So a greater unsigned distance means that the
 * head has passed the post. Unlike a signed comparison, that holds beyond 2^31 slots too. */
#define WBI_FARTHEST_FROM_HEAD (2u * WBI_MAX_QUEUE_DEPTH)

/* A post, as one of its lanes sees it. Between wbi_queue_reserve and wbi_queue_publish the poster
 * must wait for nothing else, because no later post can be rung before this one. */
typedef struct wbi_post {
    wbi_route_entry *route;
    uint64_t *ready;
    wbi_sq sq;
    wbi_doorbell doorbell;
    uint32_t index, count;   /* of the whole post, with all its coalesced lanes */
    bool idle;               /* nothing was pending, so this poster leads */
    wbi_lane_mask coalesced; /* the lanes that share the post, or WBI_ALONE */
    uint32_t before;         /* how many of its slots belong to earlier lanes */
} wbi_post;

/* What wbi_queue_reserve read from the route. The three reads are issued together, and nothing uses
 * them before wbi_queue_ensure_room, so their latencies overlap. */
typedef struct wbi_reservation {
    uint32_t count; /* this lane's slots */
    wbi_fault fault;
    uint64_t known, cursor;
} wbi_reservation;

WB_DEVICE_FN uint32_t wbi_segment_span(uint32_t depth)
{
    return depth < WBI_SEGMENT_SLOTS ? depth : WBI_SEGMENT_SLOTS;
}

/* The distance from the post's first slot to the first boundary at or after it. The post holds that
 * boundary if the distance is less than `count`. */
WB_DEVICE_FN uint32_t wbi_slots_to_boundary(const wbi_post *post)
{
    return (0 - post->index) & (wbi_segment_span(post->sq.depth) - 1);
}

/* How long a waiting poster sleeps: a nap for each segment ahead of it. If those far back in line
 * polled at full speed, they would slow the leader that they wait for. */
WB_DEVICE_FN uint32_t wbi_naps_for(uint32_t slots_ahead, uint32_t depth)
{
    const uint32_t segments_ahead = slots_ahead >> wbi_trailing_zeros(wbi_segment_span(depth));
    return segments_ahead < 256 ? segments_ahead : 256;
}

/* Whether `known` shows that the previous lap is done with all the post's slots. */
WB_DEVICE_FN bool wbi_known_room(const wbi_post *post, uint64_t known)
{
    return post->index + post->count - (uint32_t)known <= post->sq.depth;
}

/* Waits until the post has room. The CQE may lie across PCIe, so only the poster at the head and
 * those that hold a boundary read it, and the others learn from `known`.
 *
 * The CQE counts in 16 bits, which is enough only while index - completed < 2^16. All that was rung
 * had room, so head - completed <= depth. A poster therefore reads the CQE only once
 * index + count - head <= depth, and then index - completed < 2 * depth <= 2^16. */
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

/* What to add to the cursor to reserve `count` slots: it raises both `next` and `pending`. */
WB_DEVICE_FN uint64_t wbi_cursor_step(uint32_t count)
{
    return (uint64_t)count << 32 | count;
}

/* Starts a post of one lane. `cursor` is the value from just before its slots were reserved. */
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

/* Loads the queue's addresses again after a wait. Keeping them across it would cost registers. */
WB_DEVICE_FN void wbi_post_reload(wb_link link, wbi_post *post)
{
    wbi_post_locate(post, wbi_route_of(link));
    wbi_post_find_doorbell(post);
}

/* Step 1. Takes `count` slots for this lane; wbi_queue_ensure_room must follow. With
 * `may_coalesce` they are one or two, and the lanes of the warp that are here for the same queue
 * make one post. */
WB_DEVICE_FN wbi_reservation wbi_queue_reserve(wb_link link, uint32_t count, bool may_coalesce,
                                               wbi_post *post)
{
    wbi_route_entry *route = wbi_route_of(link);
    wbi_post_begin(post, 0, count);
    if (may_coalesce && wbi_others_are_here() && (post->coalesced = wbi_coalesced_gather(route))) {
        const wbi_tally tally = wbi_coalesced_tally(post->coalesced, count);
        post->before = tally.before;
        post->count = tally.total;
    }
    wbi_reservation reservation = {count, wb_load32(&route->fault), wb_rank_load(&route->known), 0};
    if (post->before == 0)
        reservation.cursor = wb_rank_fetch_add(&route->cursor, wbi_cursor_step(post->count));
    /* Loads are answered in order, so these follow the atomic add, where they cannot delay it. */
    wbi_post_locate(post, route);
    wbi_post_find_doorbell(post);
    return reservation;
}

/* Step 2. Waits until the claimed slots are free. After a fault they must not be written or rung.
 *
 * Coalesced lanes that would have to wait split up, as if they had claimed one after the other.
 * They must not wait for each other across a spin: on an H200 with CUDA 13.0, a shuffle then came
 * back without its source lane's value when other lanes of the warp were leaving the kernel. */
WB_DEVICE_FN wbi_fault wbi_queue_ensure_room(wb_link link, wbi_reservation reservation,
                                             wbi_post *post)
{
    wbi_fault fault = reservation.fault;
    if (post->coalesced) {
        /* Orders the first lane's add before the ready bits of any lane that splits off. */
        wbi_coalesced_sync(post->coalesced);
        reservation.cursor = wbi_coalesced_share(post->coalesced, reservation.cursor);
    }
    post->index = wbi_cursor_next(reservation.cursor);
    post->idle = (uint32_t)reservation.cursor == 0;
    const bool has_room = !fault && wbi_known_room(post, reservation.known);
    if (WBI_UNLIKELY(post->coalesced ? !wbi_coalesced_all(post->coalesced, has_room) : !has_room)) {
        wbi_post_begin(post, reservation.cursor + wbi_cursor_step(post->before), reservation.count);
        if (!fault && !wbi_known_room(post, reservation.known))
            fault = wbi_queue_wait_for_room(link, post, wbi_cursor_head(reservation.cursor));
        wbi_post_reload(link, post);
    }
    wbi_fence_queue_words_before_use();
    return fault;
}

/* The flags for a WQE that must not overtake the link's earlier writes. With relaxed-ordering keys
 * any WQE could overtake them; with adaptive routing only a WRITE could. */
WB_DEVICE_FN uint32_t wbi_order_flags(wb_link link, bool is_write)
{
    const uint32_t reasons = WBI_LINK_STRONG_ORDER | (is_write ? WBI_LINK_UNORDERED_WRITES : 0);
    return link.bits & reasons ? WBI_WQE_STRONG_ORDER : 0;
}

/* Step 3. Where this lane writes its `nth` WQE. The last WQE of every post asks for a completion,
 * so a poster that waits for room always has one coming. */
WB_DEVICE_FN wbi_wqe_slot wbi_post_slot(const wbi_post *post, uint32_t nth, uint32_t flags)
{
    const uint32_t index = post->index + post->before + nth;
    const bool last = post->before + nth + 1 == post->count;
    const wbi_wqe_slot slot = {post->sq.wqes + (index & (post->sq.depth - 1)) * WBI_WQE_BYTES,
                               index, post->sq.qpn, flags | (last ? WBI_WQE_SIGNALLED : 0)};
    return slot;
}

/* The ready bits of the segment that `index` lies in. */
WB_DEVICE_FN wbi_pair wbi_ready_bits_around(const wbi_post *post, uint32_t index)
{
    return wbi_load_pair(post->ready + (index & (post->sq.depth - 1)) / WBI_SEGMENT_SLOTS * 2);
}

/* The first index from `from` on whose WQE is not yet written, or the end of the segment. */
WB_DEVICE_FN uint32_t wbi_end_of_run(wbi_pair ready, uint32_t depth, uint32_t from)
{
    const uint32_t bit = from & (wbi_segment_span(depth) - 1);
    const uint64_t written = from & depth ? 0 : ~(uint64_t)0; /* a ready bit's value on this lap */
    const uint64_t gaps = ((bit < 64 ? ready.low : ready.high) ^ written) >> bit % 64;
    const bool crosses = bit < 64 && !gaps;
    const uint32_t run =
        (crosses ? 64 - bit : 0) + wbi_trailing_zeros(crosses ? ready.high ^ written : gaps);
    const uint32_t left = wbi_segment_span(depth) - bit;
    return from + (run < left ? run : left);
}

/* Offers the consumer every WQE below `to`. A host thread needs no more than this; an adapter needs
 * wbi_ring_doorbell too. */
WB_DEVICE_FN void wbi_write_dbrec(wbi_doorbell doorbell, uint32_t to)
{
    wb_store32(doorbell.dbrec, wbi_dbrec_value(to));
}

WB_DEVICE_FN void wbi_ring_doorbell(wbi_doorbell doorbell, uint32_t qpn, uint32_t to)
{
    wbi_fence_dbrec_before_doorbell();
    wbi_store_doorbell(doorbell.uar, wbi_doorbell_value(to, qpn));
}

/* A leader rings for WQEs that other threads wrote. After it has seen their ready bits it adopts
 * them: it acquires them from their writers, and releases them to the consumer. */
WB_DEVICE_FN void wbi_queue_adopt_wqes(wb_link link)
{
    wbi_fence_queue_words_before_use();
    wbi_fence_wqes_before_offer(link.bits & WBI_LINK_CPU_DOORBELL);
}

/* Waits until the head is at `from` and a run begins there. Adopts the run, and sets `*to` to its
 * end. If another leader has rung past `from`, `*to` is `from`.
 *
 * The next in line scans and adopts while it waits, which shortens the handover. It may do so only
 * when the head is `near`, so that the segment's previous lap has been rung. Before that, a bit
 * which that lap has yet to flip would look ready for this one. */
WB_DEVICE_FN wbi_fault wbi_queue_await_run(wb_link link, const wbi_post *post, bool at_head,
                                           uint32_t from, uint32_t *to)
{
    const uint32_t depth = post->sq.depth;
    wbi_spin_state spin = {0, 0, 0, 0, 0};
    *to = from;
    for (bool near = at_head;;) {
        const uint64_t cursor = wb_rank_load(&post->route->cursor);
        /* Once the whole segment is adopted, another scan would only delay the handover. */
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

/* Step 5. Rings for the run from `*head` to `*to`, and moves the head to its end. Returns whether
 * the caller still leads. If so, `*head` and `*to` are now the next run, which is adopted and may
 * be empty. With `may_cross` that run may reach into the next segment. */
WB_DEVICE_FN bool wbi_queue_ring_run(wb_link link, wbi_post *post, bool save_registers,
                                     bool may_cross, uint32_t *head, uint32_t *to)
{
    const uint32_t depth = post->sq.depth, rung = *to - *head;
    const bool on_boundary = (*to & (wbi_segment_span(depth) - 1)) == 0;
    wbi_write_dbrec(post->doorbell, *to);
    if (!(link.bits & WBI_LINK_CPU_DOORBELL))
        wbi_ring_doorbell(post->doorbell, post->sq.qpn, *to);
    /* A prefetch for the link's next post: the acquire fence has dropped the route from the cache.
     * The load completes during the fence below. */
    if (!save_registers)
        wbi_load_here(&post->sq, &post->route->sq, sizeof post->sq);
    wbi_fence_ringing_before_handover();
    /* The subtraction and the load are issued together, so their latencies overlap. Ready bits
     * loaded before the slow fence would miss the rest of a burst. */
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

/* A post has at most WBI_MOST_POST_SLOTS, so its bits lie in one word or two. On a ring of fewer
 * than 64 slots this may also flip bits past the ring's end, which no run includes. */
WB_DEVICE_FN void wbi_queue_flip_ready_bits(const wbi_post *post)
{
    const uint32_t slot = post->index & (post->sq.depth - 1);
    const uint32_t room = (post->sq.depth < 64 ? post->sq.depth : 64) - slot % 64;
    const uint64_t bits = ~(uint64_t)0 >> (64 - post->count);
    wbi_rank_xor(post->ready + slot / 64, bits << slot % 64);
    if (WBI_UNLIKELY(room < post->count))
        wbi_rank_xor(post->ready + ((slot + room) & (post->sq.depth - 1)) / 64, bits >> room);
}

/* Step 4. Marks the post's WQEs as written, and then leads or follows. With `save_registers` it
 * loads addresses again instead of keeping them, and only an idle poster's own post crosses a
 * boundary. That is slower, and is for callers that have much else to keep in registers. */
WB_DEVICE_FN wbi_fault wbi_queue_publish(wb_link link, wbi_post *post, bool save_registers)
{
    /* The first lane publishes for all. After this, its fence covers the others' WQEs too. */
    if (post->coalesced)
        wbi_coalesced_sync(post->coalesced);
    if (post->before)
        return 0;
    if (save_registers)
        wbi_post_find_doorbell(post);
    wbi_fence_wqes_before_offer(link.bits & WBI_LINK_CPU_DOORBELL);
    wbi_queue_flip_ready_bits(post);
    const uint32_t to_boundary = wbi_slots_to_boundary(post);
    uint32_t head = post->index + (post->idle ? 0 : to_boundary),
             to = post->idle ? head + post->count : head;
    /* On a ring of one segment, the next segment is this one a lap later. A stale load of a bit
     * that this lap had yet to flip would look ready for the next. */
    const bool may_cross = !save_registers && post->sq.depth > WBI_SEGMENT_SLOTS;
    if (post->idle ? !wbi_queue_ring_run(link, post, save_registers, may_cross, &head, &to)
                   : to_boundary >= post->count)
        return 0; /* it has finished leading, or it is a follower */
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
