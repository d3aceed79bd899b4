/* Leaves the first failure where the host can read it while the kernel still runs. */
#ifndef WARPBELL_FAILURE_H
#define WARPBELL_FAILURE_H

#include "fences.h"

WB_DEVICE_FN void wb_record_failure(wb_ctx_header *ctx, uint32_t route, wb_operation operation,
                                    wb_fault fault, uint64_t wanted, uint64_t seen)
{
    ctx = (wb_ctx_header *)wb_opaque64((uint64_t)ctx);
    if (wb_load32(&ctx->failure_claimed) ||
        wb_rank_compare_swap(&ctx->failure_claimed, 0, WB_CLAIMED))
        return;
    wb_failure *failure = &ctx->control->failure;
    wb_store32(&failure->fault, fault);
    wb_store32(&failure->operation, operation);
    wb_store32(&failure->route, route);
    wb_store64(&failure->wanted, wanted);
    wb_store64(&failure->seen, seen);
    wb_fence_failure_before_valid();
    wb_store32(&failure->valid, 1);
}

#endif
