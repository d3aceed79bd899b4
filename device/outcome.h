/* How a call ends: refused, or finished with one status for its whole scope. */
#ifndef WARPBELL_OUTCOME_H
#define WARPBELL_OUTCOME_H

#include "routing.h"

/* Why a call on `link` is refused: the link itself, or else `ref`, or else the signal op. */
WB_DEVICE_FN wb_fault wb_refusal(wb_link link, bool receiving, wb_ref ref, uint64_t bytes,
                                 uint32_t alignment)
{
    if (link.bits & WB_LINK_FOREIGN_LAYOUT)
        return WB_FAULT(WB_ERR_MISMATCH, WB_CAUSE_LAYOUT); /* wb_link_to has given the details */
    const wb_fault fault = receiving ? 0 : wb_load32(&wb_route_of(link)->fault);
    const bool no_peer =
        link.route == WB_ROUTE_NO_PEER || (link.route == WB_ROUTE_ANY_PEER && !receiving);
    const wb_cause cause = no_peer                                 ? WB_CAUSE_NO_SUCH_PEER
                           : !wb_ref_belongs(link, ref)            ? WB_CAUSE_NO_SUCH_BUFFER
                           : bytes > wb_ref_remaining(ref)         ? WB_CAUSE_RANGE
                           : (uint64_t)ref.local & (alignment - 1) ? WB_CAUSE_ALIGNMENT
                                                                   : WB_CAUSE_SIGNAL_OP;
    return fault ? fault : WB_FAULT(WB_ERR_ARG, cause);
}

/* Lane 0's fault counts. */
WB_DEVICE_FN wb_status wb_finish(wb_link link, wb_operation operation, wb_fault fault,
                                 uint64_t wanted, uint64_t seen, wb_scope scope)
{
    if (WB_UNLIKELY(fault) && wb_scope_lane(scope) == 0)
        wb_record_failure(link.ctx, link.route, operation, fault, wanted, seen);
    return wb_scope_share_status(WB_FAULT_STATUS(fault), scope);
}

/* Synchronises, and gives every lane one of the failures, if any lane has one. */
WB_DEVICE_FN wb_status wb_scope_worst_status(wb_status status, wb_scope scope)
{
    if (wb_scope_all(status == WB_OK, scope))
        return WB_OK;
    int worst = WB_ERR_ABORTED;
    WB_NO_UNROLL
    while (worst > WB_ERR_ARG && wb_scope_all((int)status != worst, scope))
        worst--;
    return (wb_status)worst;
}

#endif
