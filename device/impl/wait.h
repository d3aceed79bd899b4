/* Reading signals. */
#ifndef WARPBELL_IMPL_WAIT_H
#define WARPBELL_IMPL_WAIT_H

#include "flush.h"

/* The extra time that wbi_flush_arrivals gets after a wait has failed. */
#define WBI_ARRIVALS_GRACE_TICKS 64

/* The sum of the words that senders update (layout.h). */
WB_DEVICE_FN uint64_t wbi_signal_value(wb_ref sig)
{
    const wbi_pair words = wbi_load_pair(sig.local);
    return words.low + words.high + wb_load64(sig.local + WBI_SIGNAL_SECOND_WORD);
}

/* The fast path of a wait: a bounded number of polls, with no clock or check in the loop. A warp's
 * lanes all poll, and so stay converged. */
WB_DEVICE_FN uint64_t wbi_poll_eagerly(wb_ref sig, uint64_t at_least)
{
    uint64_t value;
    uint32_t polls = WBI_EAGER_POLLS;
    WBI_NO_UNROLL
    do
        value = wbi_signal_value(sig);
    while (value < at_least && --polls);
    return value;
}

/* The slow path, for one thread. Even after a fault, the data that preceded `*value` is seen. */
WB_DEVICE_FN wbi_fault wbi_poll_until_deadline(wb_link from, wb_ref sig, uint64_t at_least,
                                               uint64_t *value, wbi_spin_state *spin)
{
    wbi_fault fault = 0;
    /* The signal is read once more after a fault: a peer may signal and then leave. */
    while ((*value = wbi_signal_value(sig)) < at_least && !fault)
        fault = wbi_spin_until_deadline(from, spin);
    wbi_fence_signal_before_data();
    const bool by_adapter = !(from.bits & WBI_LINK_MAPPED) || wbi_load_pair(sig.local).high;
    if (from.bits & WBI_LINK_FLUSH_ARRIVALS && by_adapter) {
        /* The deadline may have passed, but the value cannot be reported without this flush. */
        if (fault)
            spin->started += WBI_ARRIVALS_GRACE_TICKS;
        const wbi_fault unflushed = wbi_flush_arrivals(from, spin);
        if (unflushed) {
            *value = 0;
            return unflushed;
        }
    }
    return *value < at_least ? fault : 0;
}

/* The body of wb_wait and wb_test. A test is a wait for at least 0. */
WB_DEVICE_FN wb_status wbi_watch(wb_link from, wbi_operation operation, wb_ref sig,
                                 uint64_t at_least, uint64_t *seen, wb_scope scope)
{
    wb_scope_sync(scope);
    const bool usable = wbi_ref_usable(from, sig, WB_SIGNAL_BYTES, WB_SIGNAL_BYTES);
    const bool eager = usable && !(from.bits & WBI_LINK_FLUSH_ARRIVALS);
    uint64_t value = at_least;
    if (eager && wbi_scope_lane(scope) < 32) {
        value = wbi_poll_eagerly(sig, at_least);
        wbi_fence_signal_before_data();
    }
    if (wbi_scope_all(eager && value >= at_least, scope)) {
        if (seen)
            *seen = wbi_scope_share_value(value, scope);
        return WB_OK;
    }
    wbi_spin_state spin = {0, 0, 0, 0, 0};
    wbi_fault fault = 0;
    if (!usable)
        fault = wbi_refusal(from, true, sig, WB_SIGNAL_BYTES, WB_SIGNAL_BYTES);
    else if (wbi_scope_lane(scope) == 0)
        fault = wbi_poll_until_deadline(from, sig, at_least, &value, &spin);
    if (seen)
        *seen = wbi_scope_share_value(usable ? value : 0, scope);
    return wbi_finish(from, operation, fault, usable ? at_least : WB_SIGNAL_BYTES,
                      usable ? value : wbi_ref_remaining(sig), scope);
}

WB_DEVICE_FN wb_status wb_test(wb_link from, wb_ref sig, uint64_t *seen)
{
    const bool foreign = from.bits & WBI_LINK_FOREIGN_LAYOUT;
    wbi_fault fault = 0;
    wb_status status;
    /* Reading the CQE fails the link after an error completion. So a loop of tests learns of a
     * failed put, as a wait does. */
    if (from.bits & WBI_LINK_QUEUED)
        wbi_read_cqe(from);
    /* If the link has failed, the signal is read a second time, so that `seen` is its final
     * value. */
    WBI_NO_UNROLL
    for (bool again = false;; again = true) {
        if (!again && !foreign)
            fault = wb_load32(&wbi_route_of(from)->fault);
        status = wbi_watch(from, WBI_OP_TEST, sig, 0, seen, WB_THREAD);
        if (!fault || again)
            break;
    }
    return status ? status : wbi_finish(from, WBI_OP_TEST, fault, 0, 0, WB_THREAD);
}

WB_DEVICE_FN wb_status wb_wait(wb_link from, wb_ref sig, uint64_t at_least, uint64_t *seen,
                               wb_scope scope)
{
    return wbi_watch(from, WBI_OP_WAIT, sig, at_least, seen, scope);
}

WB_DEVICE_FN void wb_signal_reset(wb_ref sig)
{
    if (wbi_ref_remaining(sig) < WB_SIGNAL_BYTES || (uint64_t)sig.local % WB_SIGNAL_BYTES)
        return;
    for (int word = 0; word < WB_SIGNAL_BYTES; word += 8)
        wb_store64(sig.local + word, 0);
}

#endif
