/* How a call ends: refused, or finished with one status for its whole scope. */
#ifndef WARPBELL_OUTCOME_H
#define WARPBELL_OUTCOME_H

#include "routing.h"

/* Says why a call on `link` sent nothing: the link itself, or else `ref`, or else the signal op. */
WB_COLD_FN wb_status wb_refuse(wb_link link, wb_operation operation, wb_ref ref, uint64_t bytes,
                               uint32_t alignment)
{
    if (link.bits & WB_LINK_FOREIGN_LAYOUT)
        return WB_ERR_MISMATCH; /* wb_link_to has recorded it */
    const bool receiving = operation == WB_OP_WAIT || operation == WB_OP_TEST;
    wb_fault fault = receiving ? 0 : wb_load32(&wb_route_of(link)->fault);
    if (!fault) {
        wb_cause cause = WB_CAUSE_SIGNAL_OP;
        if (link.route == WB_ROUTE_NO_PEER || (link.route == WB_ROUTE_ANY_PEER && !receiving))
            cause = WB_CAUSE_NO_SUCH_PEER;
        else if (!wb_ref_belongs(link, ref))
            cause = WB_CAUSE_NO_SUCH_BUFFER;
        else if (bytes > wb_ref_remaining(ref))
            cause = WB_CAUSE_RANGE;
        else if (!wb_ref_usable(link, ref, bytes, alignment))
            cause = WB_CAUSE_ALIGNMENT;
        fault = WB_FAULT(WB_ERR_ARG, cause);
    }
    wb_record_failure(link.ctx, link.route, operation, fault, bytes, wb_ref_remaining(ref));
    return WB_FAULT_STATUS(fault);
}

/* Lane 0's fault counts. */
WB_DEVICE_FN wb_status wb_finish(wb_link link, wb_operation operation, wb_fault fault,
                                 uint64_t wanted, uint64_t seen, wb_scope scope)
{
    if (WB_UNLIKELY(fault) && wb_scope_lane(scope) == 0)
        wb_record_failure(link.ctx, link.route, operation, fault, wanted, seen);
    return wb_scope_share_status(WB_FAULT_STATUS(fault), scope);
}

WB_DEVICE_FN bool wb_link_sends(wb_link link)
{
    return (link.bits & (WB_LINK_MAPPED | WB_LINK_QUEUED)) != 0;
}

#endif
