/* Leaves the first failure where the host can read it while the kernel still runs. */
#ifndef WARPBELL_FAILURE_H
#define WARPBELL_FAILURE_H

#include "fences.h"

WB_DEVICE_FN void wb_record_failure(wb_ctx_header *ctx, uint32_t route, wb_operation operation,
                                    wb_fault fault, uint64_t wanted, uint64_t seen)
{
    wb_control *control = ctx->control;
    const uint32_t claimed = wb_load32(&ctx->claimed_epoch), epoch = wb_load32(&control->epoch);
    if (claimed == epoch || wb_rank_compare_swap(&ctx->claimed_epoch, claimed, epoch) != claimed)
        return;
    wb_failure *failure = &control->failure;
    wb_store32(&failure->fault, fault);
    wb_store32(&failure->operation, operation);
    wb_store32(&failure->route, route);
    wb_store64(&failure->wanted, wanted);
    wb_store64(&failure->seen, seen);
    wb_fence_failure_before_epoch();
    wb_store32(&failure->epoch, epoch);
}

#endif
