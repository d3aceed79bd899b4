/* Leaves the first failure where the host can read it while the kernel still runs. */
#ifndef WARPBELL_IMPL_FAILURE_H
#define WARPBELL_IMPL_FAILURE_H

#include "fences.h"

WB_DEVICE_FN void wbi_record_failure(wbi_ctx_header *ctx, uint32_t route, wbi_operation operation,
                                     wbi_fault fault, uint64_t wanted, uint64_t seen)
{
    ctx = (wbi_ctx_header *)wbi_opaque64((uint64_t)ctx);
    if (wb_load32(&ctx->failure_claimed) ||
        wbi_rank_compare_swap(&ctx->failure_claimed, 0, WBI_CLAIMED))
        return;
    wbi_failure *failure = &ctx->control->failure;
    wb_store32(&failure->fault, fault);
    wb_store32(&failure->operation, operation);
    wb_store32(&failure->route, route);
    wb_store64(&failure->wanted, wanted);
    wb_store64(&failure->seen, seen);
    wbi_fence_failure_before_valid();
    wb_store32(&failure->valid, 1);
}

#endif
