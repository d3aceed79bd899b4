/* What ends a spin: a failed link, a lost peer, an abort or a deadline. */
#ifndef WARPBELL_PATIENCE_H
#define WARPBELL_PATIENCE_H

#include "routing.h"

/* Starts zeroed. A short spin never reads the clock, and a long one looks at the host's words once
 * a tick, so the deadline can change under it. */
typedef struct wb_patience {
    uint32_t spins;
    uint32_t started, checked; /* in ticks; 0 until the clock is first read */
    uint32_t progress;
} wb_patience;

/* One turn of a spin. True when it is time to look for a reason to stop. */
WB_DEVICE_FN bool wb_spin(wb_patience *patience, uint32_t naps)
{
    wb_pause(naps, patience->checked - patience->started > 1);
    if (++patience->spins < WB_SPINS_PER_CLOCK_READ)
        return false;
    patience->spins = 0;
    const uint32_t ticks = (uint32_t)(wb_clock_ns() >> WB_TICK_SHIFT), now = ticks ? ticks : 1;
    if (!patience->started)
        patience->started = patience->checked = now;
    const bool due = now != patience->checked;
    patience->checked = now;
    return due;
}

/* Fails the link for good, and returns the fault that it keeps: the first. */
WB_DEVICE_FN wb_fault wb_fail_link(wb_link link, wb_fault fault)
{
    const wb_fault earlier = wb_rank_compare_swap(&wb_route_of(link)->fault, 0, fault);
    return earlier ? earlier : fault;
}

WB_DEVICE_FN const uint32_t *wb_lost_words(const wb_control *control)
{
    return (const uint32_t *)(control + 1);
}

WB_DEVICE_FN uint32_t wb_cqe_word(const wb_route_entry *route)
{
    return wb_load32(route->cqe + WB_CQE_COUNTER_WORD);
}

/* Why the link can no longer be used, or 0. */
WB_DEVICE_FN wb_fault wb_link_fault(wb_link link)
{
    const wb_route_entry *route = wb_route_of(link);
    const wb_control *control = link.ctx->control;
    const wb_fault known = wb_load32(&route->fault);
    if (known)
        return known;
    if (wb_load32(&control->aborted))
        return wb_fail_link(link, WB_FAULT(WB_ERR_ABORTED, WB_CAUSE_ABORTED));
    if (link.route >= WB_ROUTE_FIRST_PEER && wb_load32(wb_lost_words(control) + wb_link_peer(link)))
        return wb_fail_link(link, WB_FAULT(WB_ERR_PEER, WB_CAUSE_PEER_LOST));
    if (!(link.bits & WB_LINK_QUEUED) || !wb_cqe_failed(wb_cqe_word(route)))
        return 0;
    wb_fence_completion_before_reuse();
    const uint32_t syndromes = wb_load32(route->cqe + WB_CQE_SYNDROME_WORD) & 0xffff0000u;
    return wb_fail_link(link, WB_FAULT(WB_ERR_PEER, WB_CAUSE_ERROR_COMPLETION) | syndromes);
}

/* One turn of a wait that holds nothing, and so may time out and be tried again. */
WB_DEVICE_FN wb_fault wb_spin_until_deadline(wb_link link, wb_patience *patience)
{
    if (!wb_spin(patience, 0))
        return 0;
    const wb_fault fault = wb_link_fault(link);
    if (fault)
        return fault;
    const uint32_t limit = wb_load32(&link.ctx->control->timeout_ticks);
    return patience->checked - patience->started > limit
               ? WB_FAULT(WB_ERR_TIMEOUT, WB_CAUSE_DEADLINE)
               : 0;
}

#endif
