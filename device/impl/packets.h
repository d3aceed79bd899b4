/* Flagged packets: short messages that bring their own flag.
 *
 * To a mapped peer, each packet is 8 bytes that arrive whole: 4 of data, and a flag made from the
 * round. The data is there once the flag shows, with no fence. Two packets are stored as a pair.
 * The bytes of a queued write land in any order, so a queued peer gets a plain put with a signal.
 *
 *                  0                       32
 *   mapped inbox   | signal: the lap mark  | pair 0 | pair 1 ...
 *   queued inbox   | signal: the round     | plain data ...
 *
 * A flag holds 31 bits of the round, so it is unique only within a lap of 2^31 rounds. A pair that
 * only shorter messages have followed could still hold the same flag from an earlier lap. So after
 * the first lap, the lap mark says how many pairs the sender has written in the current one. Only
 * a message that is the longest of its lap so far has to raise the mark, or to wait for it. */
#ifndef WARPBELL_IMPL_PACKETS_H
#define WARPBELL_IMPL_PACKETS_H

#include "send.h"
#include "wait.h"

#define WBI_PAIRS_IN_FLIGHT 4
#define WBI_LAP_SHIFT 31

/* Never 0, which is what an unused inbox holds. */
WB_DEVICE_FN uint32_t wbi_packet_flag(uint64_t round)
{
    return (uint32_t)round | 0x80000000u;
}

/* A mapped inbox's first pair, after the lap mark. The address is opaque, or the compiler would
 * compute it between a packet's load and its store, where it adds latency. */
WB_DEVICE_FN char *wbi_packets_in(char *inbox)
{
    return (char *)wbi_opaque64((uint64_t)inbox + WB_SIGNAL_BYTES);
}

/* An empty message still has one pair, to carry its flag. */
WB_DEVICE_FN uint32_t wbi_pair_count(uint32_t words)
{
    return words ? (words + 1) / 2 : 1;
}

/* The value that the lap mark must have reached before this message's flags can be trusted. It
 * rises with the lap, and within a lap with the pairs. The first lap needs none, since the inbox
 * holds no older flags. */
WB_DEVICE_FN uint64_t wbi_lap_mark(uint64_t round, uint32_t words)
{
    const uint64_t lap = round >> WBI_LAP_SHIFT;
    return lap ? lap << WBI_LAP_SHIFT | wbi_pair_count(words) : 0;
}

/* The scope must have synchronised since it stored the packets. */
WB_DEVICE_FN void wbi_raise_lap_mark(char *inbox, uint64_t mark)
{
    if (wb_load64(inbox) >= mark)
        return;
    wbi_fence_data_before_signal();
    wb_store64(inbox, mark);
}

WB_DEVICE_FN bool wbi_has_lap_mark(wb_ref inbox, uint64_t mark)
{
    const bool reached = wbi_poll_eagerly(inbox, mark) >= mark;
    wbi_fence_signal_before_data();
    return reached;
}

/* The size of the inbox for `bytes`. If one WQE cannot carry them, a size that no buffer has. */
WB_DEVICE_FN uint64_t wbi_inbox_span(uint64_t bytes)
{
    return bytes > WBI_WQE_MAX_TRANSFER ? ~(uint64_t)0 : WB_INBOX_BYTES(bytes);
}

WB_DEVICE_FN wb_ref wbi_queued_inbox_data(wb_ref inbox)
{
    return wbi_ref_after(inbox, WB_SIGNAL_BYTES);
}

WB_DEVICE_FN bool wbi_packets_usable(wb_link link, wb_ref inbox, const void *data, uint64_t bytes,
                                     uint64_t round)
{
    return wbi_ref_usable(link, inbox, wbi_inbox_span(bytes), WB_SIGNAL_BYTES) &&
           (((uint64_t)data | bytes) & 3) == 0 && round != 0;
}

WB_DEVICE_FN wbi_pair wbi_pack(const uint32_t *from, uint32_t words, uint32_t pair, uint32_t flag)
{
    const wbi_pair packets = {(uint64_t)flag << 32 | (2 * pair < words ? from[2 * pair] : 0),
                              (uint64_t)flag << 32 |
                                  (2 * pair + 1 < words ? from[2 * pair + 1] : 0)};
    return packets;
}

WB_DEVICE_FN void wbi_unpack(uint32_t *to, uint32_t words, uint32_t pair, wbi_pair packets)
{
    if (2 * pair < words)
        to[2 * pair] = (uint32_t)packets.low;
    if (2 * pair + 1 < words)
        to[2 * pair + 1] = (uint32_t)packets.high;
}

WB_DEVICE_FN bool wbi_has_come(wbi_pair packets, uint32_t flag)
{
    return (((uint32_t)(packets.low >> 32) ^ flag) | ((uint32_t)(packets.high >> 32) ^ flag)) == 0;
}

/* For latency, each lane stores its first pair before it computes anything for the rest. */
WB_DEVICE_FN void wbi_store_packets(char *inbox, const uint32_t *from, uint32_t words,
                                    uint32_t flag, wb_scope scope)
{
    const uint32_t lane = wbi_scope_lane(scope), lanes = wbi_scope_lanes(scope),
                   pairs = wbi_pair_count(words);
    const wbi_pair own = wbi_pack(from, words, lane, flag);
    if (lane < pairs)
        wbi_store_pair(inbox + lane * 16, own);
    WBI_NO_UNROLL
    for (uint32_t first = lane + lanes; first < pairs; first += WBI_PAIRS_IN_FLIGHT * lanes) {
        wbi_pair packets[WBI_PAIRS_IN_FLIGHT];
        for (uint32_t i = 0; i < WBI_PAIRS_IN_FLIGHT; i++)
            packets[i] = wbi_pack(from, words, first + i * lanes, flag);
        for (uint32_t i = 0; i < WBI_PAIRS_IN_FLIGHT && first + i * lanes < pairs; i++)
            wbi_store_pair(inbox + (uint64_t)(first + i * lanes) * 16, packets[i]);
    }
}

/* Refuses a call with bad arguments. It blames the link, else the inbox, else `data`. */
WB_DEVICE_FN wbi_fault wbi_refuse_packets(wb_link link, wbi_operation operation, wb_ref inbox,
                                          wb_ref data, uint64_t bytes, wb_scope scope)
{
    const bool blame_inbox = !wbi_ref_usable(link, inbox, wbi_inbox_span(bytes), WB_SIGNAL_BYTES);
    const wb_ref ref = blame_inbox ? inbox : data;
    const uint64_t wanted = blame_inbox ? wbi_inbox_span(bytes) : bytes;
    wbi_fault fault = wbi_refusal(link, false, ref, wanted, blame_inbox ? WB_SIGNAL_BYTES : 1);
    if (WBI_FAULT_CAUSE(fault) == WBI_CAUSE_SIGNAL_OP) /* link and refs were all right */
        fault = WBI_FAULT(WB_ERR_ARG, WBI_CAUSE_PACKETS);
    if (wbi_scope_lane(scope) == 0)
        wbi_record_failure(link.ctx, link.route, operation, fault, wanted, wbi_ref_remaining(ref));
    return fault;
}

WB_DEVICE_FN wb_status wb_put_packets(wb_link link, wb_ref inbox, wb_ref src, size_t bytes,
                                      uint64_t round, wb_scope scope)
{
    const bool mapped = wbi_scope_all(link.bits & WBI_LINK_MAPPED, scope);
    const bool usable = wbi_packets_usable(link, inbox, src.local, bytes, round) &&
                        wbi_ref_usable(link, src, bytes, 1);
    wbi_fault fault = 0;
    if (usable && mapped) {
        char *target = wbi_mapped_address(link, inbox);
        wbi_store_packets(wbi_packets_in(target), (const uint32_t *)src.local, (uint32_t)bytes / 4,
                          wbi_packet_flag(round), scope);
        fault = wb_load32(&wbi_route_of(link)->fault);
        if (wbi_scope_all(!fault && !(round >> WBI_LAP_SHIFT), scope))
            return WB_OK;
        if (!fault && wbi_scope_lane(scope) == 0)
            wbi_raise_lap_mark(target, wbi_lap_mark(round, (uint32_t)bytes / 4));
    } else if (usable && link.bits & WBI_LINK_QUEUED) {
        const wbi_transfer transfer = {WBI_WQE_WRITE, wbi_queued_inbox_data(inbox), src, bytes};
        wbi_word word = {WBI_WORD_SET64, inbox, round};
        word.ref.local += WBI_SIGNAL_ENGINE_WORD;
        if (wbi_scope_lane(scope) == 0)
            fault = wbi_queued_send(link, transfer, word, scope);
    } else {
        fault = wbi_refuse_packets(link, WBI_OP_PUT_PACKETS, inbox, src, bytes, scope);
    }
    return wbi_finish(link, WBI_OP_PUT_PACKETS, fault, 0, 0, scope);
}

/* Takes up to WBI_PAIRS_IN_FLIGHT pairs, `lanes` apart, if all of them have come. */
WB_DEVICE_FN bool wbi_try_packets(uint32_t *to, const char *inbox, uint32_t words, uint32_t flag,
                                  uint32_t first, uint32_t lanes)
{
    const wbi_pair absent = {(uint64_t)flag << 32, (uint64_t)flag << 32};
    wbi_pair packets[WBI_PAIRS_IN_FLIGHT];
    bool all = true;
    for (uint32_t i = 0; i < WBI_PAIRS_IN_FLIGHT; i++) {
        const uint32_t pair = first + i * lanes;
        packets[i] = i == 0 || pair < wbi_pair_count(words)
                         ? wbi_load_pair(inbox + (uint64_t)pair * 16)
                         : absent;
    }
    for (uint32_t i = 0; i < WBI_PAIRS_IN_FLIGHT; i++)
        all &= wbi_has_come(packets[i], flag);
    for (uint32_t i = 0; all && i < WBI_PAIRS_IN_FLIGHT; i++)
        wbi_unpack(to, words, first + i * lanes, packets[i]);
    return all;
}

/* The fast path, for at most one pair a lane: a bounded number of polls, with no clock or check in
 * the loop. Lanes without a pair poll the last one, and so the warp stays converged. */
WB_DEVICE_FN bool wbi_take_packets_eagerly(uint32_t *to, const char *inbox, uint32_t words,
                                           uint32_t flag, uint32_t lane)
{
    const uint32_t last = wbi_pair_count(words) - 1;
    const char *pair = inbox + (lane < last ? lane : last) * 16;
    wbi_pair packets;
    uint32_t polls = WBI_EAGER_POLLS;
    WBI_NO_UNROLL
    do
        packets = wbi_load_pair(pair);
    while (!wbi_has_come(packets, flag) && --polls);
    if (polls)
        wbi_unpack(to, words, lane, packets);
    return polls;
}

/* The slow path. Packets are read once more after a fault: a peer may send and then leave. */
WB_DEVICE_FN wbi_fault wbi_take_packets(wb_link from, uint32_t *to, const char *inbox,
                                        uint32_t words, uint32_t flag, wb_scope scope)
{
    const uint32_t lanes = wbi_scope_lanes(scope);
    wbi_spin_state spin = {0, 0, 0, 0, 0};
    wbi_fault fault = 0;
    uint32_t eager_polls = WBI_EAGER_POLLS;
    WBI_NO_UNROLL
    for (uint32_t first = wbi_scope_lane(scope); first < wbi_pair_count(words);) {
        if (wbi_try_packets(to, inbox, words, flag, first, lanes))
            first += WBI_PAIRS_IN_FLIGHT * lanes;
        else if (eager_polls)
            eager_polls--;
        else if (fault)
            return fault;
        else
            fault = wbi_spin_until_deadline(from, &spin);
    }
    return 0;
}

WB_DEVICE_FN void wbi_take_queued_message(uint32_t *to, wb_ref inbox, uint32_t words,
                                          wb_scope scope)
{
    WBI_NO_UNROLL
    for (uint32_t word = wbi_scope_lane(scope); word < words; word += wbi_scope_lanes(scope))
        to[word] = ((const uint32_t *)wbi_queued_inbox_data(inbox).local)[word];
    wb_scope_sync(scope);
}

WB_DEVICE_FN wb_status wb_wait_packets(wb_link from, void *to, wb_ref inbox, size_t bytes,
                                       uint64_t round, wb_scope scope)
{
    const uint32_t words = (uint32_t)bytes / 4, flag = wbi_packet_flag(round);
    const bool placed = to || !bytes; /* wb_local gives NULL for a bad ref */
    const bool usable = placed && wbi_packets_usable(from, inbox, to, bytes, round);
    bool eager = usable && from.bits & WBI_LINK_MAPPED && words <= 2 * wbi_scope_lanes(scope);
    wb_scope_sync(scope);
    if (WBI_UNLIKELY(eager && round >> WBI_LAP_SHIFT))
        eager = wbi_has_lap_mark(inbox, wbi_lap_mark(round, words));
    if (wbi_scope_all(eager && wbi_take_packets_eagerly((uint32_t *)to, wbi_packets_in(inbox.local),
                                                        words, flag, wbi_scope_lane(scope)),
                      scope))
        return WB_OK;
    /* A link that was made after a failure is neither mapped nor queued. A message that had arrived
     * still counts, so the route tells which form it has. */
    uint32_t route = from.bits & (WBI_LINK_MAPPED | WBI_LINK_QUEUED);
    if (WBI_UNLIKELY(!route && !(from.bits & WBI_LINK_FOREIGN_LAYOUT)))
        route = wb_load32(&wbi_route_of(from)->link_bits) & (WBI_LINK_MAPPED | WBI_LINK_QUEUED);
    if (WBI_UNLIKELY(!route || !usable)) {
        const wb_ref nowhere = {0, 0};
        const wbi_fault refusal = wbi_refuse_packets(from, WBI_OP_WAIT_PACKETS, inbox,
                                                     placed ? inbox : nowhere, bytes, scope);
        return wbi_scope_share_status(WBI_FAULT_STATUS(refusal), scope);
    }
    const uint64_t signal = route == WBI_LINK_QUEUED ? round : wbi_lap_mark(round, words);
    const wb_status status =
        signal ? wbi_watch(from, WBI_OP_WAIT_PACKETS, inbox, signal, 0, scope) : WB_OK;
    if (status)
        return status;
    if (route == WBI_LINK_QUEUED) {
        wbi_take_queued_message((uint32_t *)to, inbox, words, scope);
        return WB_OK;
    }
    const wbi_fault fault =
        wbi_take_packets(from, (uint32_t *)to, wbi_packets_in(inbox.local), words, flag, scope);
    return wbi_scope_worst_status(wbi_finish(from, WBI_OP_WAIT_PACKETS, fault, round, 0, WB_THREAD),
                                  scope);
}

#endif
