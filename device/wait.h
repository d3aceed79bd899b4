/* Reading signals. */
#ifndef WARPBELL_WAIT_H
#define WARPBELL_WAIT_H

#include "outcome.h"
#include "patience.h"

WB_DEVICE_FN uint64_t wb_signal_value(wb_ref sig)
{
    const wb_pair words = wb_load_pair(sig.local);
    return words.low + words.high;
}

WB_DEVICE_FN wb_status wb_watch(wb_link from, wb_operation operation, wb_ref sig, uint64_t at_least,
                                uint64_t *seen, wb_scope scope)
{
    wb_scope_sync(scope);
    if (WB_UNLIKELY(!wb_ref_usable(from, sig, WB_SIGNAL_BYTES, WB_SIGNAL_BYTES))) {
        if (seen)
            *seen = 0;
        return wb_scope_share_status(
            wb_refuse(from, operation, sig, WB_SIGNAL_BYTES, WB_SIGNAL_BYTES), scope);
    }
    wb_fault fault = 0;
    uint64_t value = 0;
    if (wb_scope_lane(scope) == 0) {
        wb_patience patience = {0, 0, 0, 0};
        /* The signal is read once more after a fault: a peer may signal and then leave. */
        while ((value = wb_signal_value(sig)) < at_least && !fault)
            fault = wb_spin_until_deadline(from, &patience);
        if (value >= at_least)
            fault = 0;
        wb_fence_signal_before_data();
    }
    if (seen)
        *seen = wb_scope_share_value(value, scope);
    return wb_finish(from, operation, fault, at_least, value, scope);
}

WB_DEVICE_FN wb_status wb_test(wb_link from, wb_ref sig, uint64_t *seen)
{
    return wb_watch(from, WB_OP_TEST, sig, 0, seen, WB_THREAD);
}

WB_DEVICE_FN wb_status wb_wait(wb_link from, wb_ref sig, uint64_t at_least, uint64_t *seen,
                               wb_scope scope)
{
    return wb_watch(from, WB_OP_WAIT, sig, at_least, seen, scope);
}

#endif
