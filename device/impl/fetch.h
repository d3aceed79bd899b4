/* Fetching atomics.
 *
 * A GPU's atomics, a proxy's and each adapter's are not atomic against each other, and a ticket
 * cannot be summed from several words as a signal is. So all callers of one word take one way to
 * it. In a job with no engine that is the GPU's own atomics. In any other it is the owner's engine,
 * and there its first adapter. A mapped peer, and the rank itself, have a queue just for this: the
 * atomics route (layout.h).
 *
 * A flush knows only its own link, and nothing of results. So a call that takes another queue, or
 * whose result needs work, waits for that result itself. */
#ifndef WARPBELL_IMPL_FETCH_H
#define WARPBELL_IMPL_FETCH_H

#include "atomic.h"

typedef struct wbi_atomic {
    bool compares; /* or else it adds */
    uint32_t bytes;
    wb_ref word, result;
    uint64_t expected, value;
} wbi_atomic;

WB_DEVICE_FN wb_link wbi_link_for_atomics(wb_link link)
{
    if (link.bits & WBI_LINK_QUEUED)
        return link.bits & WBI_LINK_SECOND_ADAPTER ? wbi_link_on_first_adapter(link) : link;
    const wbi_shape shape = wbi_shape_of((wb_ctx)link.ctx);
    const uint32_t peer = wbi_link_peer(link);
    return wbi_link_at(
        link.ctx,
        wbi_atomics_route(shape.rank, wbi_max_ranks((wb_ctx)link.ctx), shape.channels, (int)peer),
        peer);
}

WB_DEVICE_FN void wbi_mapped_atomic(wb_link link, wbi_atomic atomic)
{
    char *word = wbi_mapped_address(link, atomic.word);
    const uint32_t expected32 = (uint32_t)atomic.expected, value32 = (uint32_t)atomic.value;
    uint64_t old;
    wbi_fence_data_before_signal();
    if (atomic.bytes == 4)
        old = atomic.compares ? wbi_compare_swap32(word, expected32, value32)
                              : wbi_fetch_add32(word, value32);
    else
        old = atomic.compares ? wbi_compare_swap64(word, atomic.expected, atomic.value)
                              : wbi_fetch_add64(word, atomic.value);
    wbi_fence_signal_before_data();
    wb_store64(atomic.result.local, old);
}

WB_DEVICE_FN wbi_fault wbi_post_atomic(wb_link link, wbi_atomic atomic)
{
    wbi_post post;
    const wbi_reservation reservation = wbi_queue_reserve(link, 1, true, &post);
    const wbi_keyed_address word = wbi_remote_address(link, atomic.word),
                            result = wbi_local_address(link, atomic.result);
    const wbi_fault fault = wbi_queue_ensure_room(link, reservation, &post);
    if (WBI_UNLIKELY(fault))
        return fault;
    const wbi_wqe_slot slot = wbi_post_slot(&post, 0, wbi_order_flags(link, false));
    if (atomic.bytes == 4 && atomic.compares)
        wbi_wqe_masked_compare_swap32(slot, word, (uint32_t)atomic.expected, (uint32_t)atomic.value,
                                      result);
    else if (atomic.bytes == 4)
        wbi_wqe_masked_add32(slot, word, (uint32_t)atomic.value, result);
    else if (atomic.compares)
        wbi_wqe_compare_swap(slot, word, atomic.expected, atomic.value, result);
    else
        wbi_wqe_fetch_add(slot, word, atomic.value, result);
    return wbi_queue_publish(link, &post, true);
}

WB_DEVICE_FN bool wbi_result_is_big_endian(wb_link link, wbi_atomic atomic)
{
    return atomic.bytes == 4 || wbi_load_stale32(&wbi_route_of(link)->big_endian_results);
}

/* The old value of an atomic that has completed. */
WB_DEVICE_FN uint64_t wbi_result_of(wb_link link, wbi_atomic atomic)
{
    const uint64_t landed = wb_load64(atomic.result.local);
    if (atomic.bytes == 4)
        return wbi_big_endian_low(landed);
    return wbi_result_is_big_endian(link, atomic)
               ? (uint64_t)wbi_big_endian_low(landed) << 32 | wbi_big_endian_high(landed)
               : landed;
}

WB_DEVICE_FN uint32_t wbi_shift_of_half(wb_ref word)
{
    return ((uint32_t)(uint64_t)word.local & 4) * 8;
}

/* Stands for a 32-bit atomic, if the aligned 8 bytes around its word hold `guess`. A 64-bit add
 * would not do, since its carry could change the other half. */
WB_DEVICE_FN wbi_atomic wbi_widened(wbi_atomic atomic, uint64_t guess)
{
    const uint32_t shift = wbi_shift_of_half(atomic.word);
    const uint64_t other_half = guess & ~((uint64_t)0xffffffffu << shift);
    const uint32_t before = (uint32_t)(atomic.compares ? atomic.expected : guess >> shift),
                   after = (uint32_t)atomic.value + (atomic.compares ? 0 : before);
    const wbi_atomic wide = {true,
                             8,
                             {atomic.word.local - shift / 8, atomic.word.extent},
                             atomic.result,
                             other_half | (uint64_t)before << shift,
                             other_half | (uint64_t)after << shift};
    return wide;
}

/* With `waits`, or if the result needs work, it is in place on return. */
WB_DEVICE_FN wbi_fault wbi_queued_atomic(wb_link link, wbi_atomic atomic, bool waits)
{
    const bool widens = atomic.bytes == 4 && !(link.bits & WBI_LINK_MASKED_ATOMICS);
    wbi_spin_state spin = {0, 0, 0, 0, 0};
    WBI_NO_UNROLL
    for (uint64_t guess = 0;;) {
        const wbi_atomic sent = widens ? wbi_widened(atomic, guess) : atomic;
        wbi_fault fault = wbi_post_atomic(link, sent);
        if (fault || !(waits || wbi_result_is_big_endian(link, atomic)))
            return fault;
        if ((fault = wbi_queued_flush(link, &spin)))
            return fault;
        guess = wbi_result_of(link, sent);
        const uint64_t old = widens ? (uint32_t)(guess >> wbi_shift_of_half(atomic.word)) : guess;
        if (!widens || guess == sent.expected || (atomic.compares && old != atomic.expected)) {
            wb_store64(atomic.result.local, old);
            return 0;
        }
        if ((fault = wbi_spin_until_deadline(link, &spin)))
            return fault;
    }
}

WB_DEVICE_FN wbi_fault wbi_run_atomic(wb_link link, wbi_atomic atomic)
{
    const wb_link way = wbi_link_for_atomics(link);
    const bool detours = way.route != link.route;
    wbi_spin_state spin = {0, 0, 0, 0, 0};
    /* The flush keeps the atomic behind the puts of the caller's own link. */
    const wbi_fault fault = detours ? wbi_flush_unless_mapped(link, &spin) : 0;
    if (fault)
        return fault;
    if (way.bits & WBI_LINK_MAPPED) {
        wbi_mapped_atomic(link, atomic);
        return 0;
    }
    if (!(way.bits & WBI_LINK_QUEUED))
        return wbi_refusal(way, false, atomic.word, 0, 1);
    if (link.bits & WBI_LINK_MAPPED)
        wbi_fence_stores_before_return();
    return wbi_queued_atomic(way, atomic, detours);
}

WB_DEVICE_FN wb_status wbi_fetch(wb_link link, wbi_atomic atomic)
{
    const wbi_operation operation = atomic.compares ? WBI_OP_FETCH_COMPARE_SWAP : WBI_OP_FETCH_ADD;
    const uint32_t span = wbi_bytes_to_boundary(atomic.word);
    const bool word_ok = wbi_ref_usable(link, atomic.word, span, atomic.bytes);
    if (word_ok && wbi_ref_usable(link, atomic.result, 8, 8) &&
        link.bits & (WBI_LINK_MAPPED | WBI_LINK_QUEUED))
        return wbi_finish(link, operation, wbi_run_atomic(link, atomic), 0, 0, WB_THREAD);
    const wb_ref blamed = word_ok ? atomic.result : atomic.word;
    const uint32_t wanted = word_ok ? 8 : span;
    return wbi_finish(link, operation,
                      wbi_refusal(link, false, blamed, wanted, word_ok ? 8 : atomic.bytes), wanted,
                      wbi_ref_remaining(blamed), WB_THREAD);
}

WB_DEVICE_FN wb_status wb_fetch_add32(wb_link link, wb_ref word, uint32_t value, wb_ref result)
{
    const wbi_atomic atomic = {false, 4, word, result, 0, value};
    return wbi_fetch(link, atomic);
}

WB_DEVICE_FN wb_status wb_fetch_add64(wb_link link, wb_ref word, uint64_t value, wb_ref result)
{
    const wbi_atomic atomic = {false, 8, word, result, 0, value};
    return wbi_fetch(link, atomic);
}

WB_DEVICE_FN wb_status wb_fetch_compare_swap32(wb_link link, wb_ref word, uint32_t expected,
                                               uint32_t value, wb_ref result)
{
    const wbi_atomic atomic = {true, 4, word, result, expected, value};
    return wbi_fetch(link, atomic);
}

WB_DEVICE_FN wb_status wb_fetch_compare_swap64(wb_link link, wb_ref word, uint64_t expected,
                                               uint64_t value, wb_ref result)
{
    const wbi_atomic atomic = {true, 8, word, result, expected, value};
    return wbi_fetch(link, atomic);
}

#endif
