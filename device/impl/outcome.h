/* How a call ends: refused, or finished with one status for its whole scope. */
#ifndef WARPBELL_IMPL_OUTCOME_H
#define WARPBELL_IMPL_OUTCOME_H

#include "routing.h"

/* Why a call that is known to be bad is refused. It blames the link if that is at fault, else
 * `ref`, and else the signal op, which is all that remains. */
WB_DEVICE_FN wbi_fault wbi_refusal(wb_link link, bool receiving, wb_ref ref, uint64_t bytes,
                                   uint32_t alignment)
{
    if (link.bits & WBI_LINK_FOREIGN_LAYOUT)
        return WBI_FAULT(WB_ERR_MISMATCH, WBI_CAUSE_LAYOUT); /* wb_link_to has given the details */
    const wbi_fault fault = receiving ? 0 : wb_load32(&wbi_route_of(link)->fault);
    const bool no_peer =
        link.route == WBI_ROUTE_NO_PEER || (link.route == WBI_ROUTE_ANY_PEER && !receiving);
    const wbi_cause cause = no_peer                                 ? WBI_CAUSE_NO_SUCH_PEER
                            : !wbi_ref_belongs(link, ref)           ? WBI_CAUSE_NO_SUCH_BUFFER
                            : bytes > wbi_ref_remaining(ref)        ? WBI_CAUSE_RANGE
                            : (uint64_t)ref.local & (alignment - 1) ? WBI_CAUSE_ALIGNMENT
                                                                    : WBI_CAUSE_SIGNAL_OP;
    return fault ? fault : WBI_FAULT(WB_ERR_ARG, cause);
}

/* Ends a call: leaves lane 0's fault for the host, synchronises, and returns its status to all
 * lanes. The other lanes' faults are ignored. */
WB_DEVICE_FN wb_status wbi_finish(wb_link link, wbi_operation operation, wbi_fault fault,
                                  uint64_t wanted, uint64_t seen, wb_scope scope)
{
    if (WBI_UNLIKELY(fault) && wbi_scope_lane(scope) == 0)
        wbi_record_failure(link.ctx, link.route, operation, fault, wanted, seen);
    return wbi_scope_share_status(WBI_FAULT_STATUS(fault), scope);
}

/* Synchronises, and gives every lane the highest status that any lane has. */
WB_DEVICE_FN wb_status wbi_scope_worst_status(wb_status status, wb_scope scope)
{
    if (wbi_scope_all(status == WB_OK, scope))
        return WB_OK;
    int worst = WB_ERR_ABORTED;
    WBI_NO_UNROLL
    while (worst > WB_ERR_ARG && wbi_scope_all((int)status != worst, scope))
        worst--;
    return (wb_status)worst;
}

#endif
