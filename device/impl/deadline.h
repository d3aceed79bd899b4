/* What ends a spin: a failed link, a lost peer, an abort or a deadline. */
#ifndef WARPBELL_IMPL_DEADLINE_H
#define WARPBELL_IMPL_DEADLINE_H

#include "cursor.h"

#define WBI_LOOKOUT_TICKS 4

/* Starts zeroed. A short spin never reads the clock, and a long one consults the lookout once a
 * tick, so the deadline can change under it. */
typedef struct wbi_patience {
    uint32_t spins;
    uint32_t started, checked; /* in ticks; 0 until the clock is first read */
    uint32_t progress;
    uint32_t most_ticks; /* a limit of the caller's own, or 0 */
} wbi_patience;

/* Never 0. */
WB_DEVICE_FN uint32_t wbi_clock_ticks(void)
{
    const uint32_t ticks = (uint32_t)(wb_clock_ns() >> WBI_TICK_SHIFT);
    return ticks ? ticks : 1;
}

/* One turn of a spin. True when it is time to look for a reason to stop. */
WB_DEVICE_FN bool wbi_spin(wbi_patience *patience, uint32_t naps)
{
    wb_pause(naps, patience->checked - patience->started > 1);
    if (++patience->spins < WBI_SPINS_PER_CLOCK_READ)
        return false;
    patience->spins = 0;
    const uint32_t now = wbi_clock_ticks();
    if (!patience->started)
        patience->started = patience->checked = now;
    const bool due = now != patience->checked;
    patience->checked = now;
    return due;
}

WB_DEVICE_FN void wbi_look_out(wb_link link, uint32_t now)
{
    wbi_route_entry *route = wbi_route_of(link);
    wbi_lookout *lookout = &route->lookout;
    const uint32_t *lost = (const uint32_t *)wb_load64(&lookout->lost_on_host);
    if (wb_load32(&((const wbi_control *)wb_load64(&lookout->control))->aborted))
        wbi_fail_link(link, WBI_FAULT(WB_ERR_ABORTED, WBI_CAUSE_ABORTED));
    if (lost && wb_load32(lost)) {
        wb_store32((void *)wb_load64(&lookout->peer_lost), 1);
        wbi_fence_findings_before_stamp();
        wbi_fail_link(link, WBI_FAULT(WB_ERR_PEER, WBI_CAUSE_PEER_LOST));
    }
    if (link.bits & WBI_LINK_QUEUED) {
        const uint32_t word = wbi_read_cqe(link);
        wb_store32(&lookout->progress,
                   wbi_cursor_head(wb_rank_load(&route->cursor)) + wbi_cqe_counter(word));
    }
    const wbi_control *control = (const wbi_control *)wb_load64(&lookout->control);
    wb_store32(&lookout->timeout_ticks, wb_load32(&control->timeout_ticks));
    wb_store32(&lookout->link_timeout_ticks, wb_load32(&control->link_timeout_ticks));
    wbi_fence_findings_before_stamp();
    wb_store32(&lookout->refreshed, now);
}

/* Why a spin must end, or 0. One that holds slots has until the queue has stood still for the link
 * timeout; any other has the plain timeout. */
WB_DEVICE_FN wbi_fault wbi_reason_to_stop(wb_link link, wbi_patience *patience, bool holds_slots)
{
    wbi_route_entry *route = wbi_route_of(link);
    wbi_lookout *lookout = &route->lookout;
    const uint32_t now = patience->checked, claimed = wb_load32(&lookout->claimed);
    if (claimed / WBI_LOOKOUT_TICKS != now / WBI_LOOKOUT_TICKS &&
        wbi_rank_compare_swap(&lookout->claimed, claimed, now) == claimed)
        wbi_look_out(link, now);
    const uint32_t refreshed = wb_load32(&lookout->refreshed);
    wbi_fence_queue_words_before_use();
    const wbi_fault fault = wb_load32(&route->fault);
    if (fault)
        return fault;
    if (holds_slots) {
        const uint32_t progress = wb_load32(&lookout->progress);
        if (progress != patience->progress)
            patience->started = now;
        patience->progress = progress;
    }
    if (!holds_slots && patience->most_ticks && now - patience->started >= patience->most_ticks)
        return WBI_FAULT(WB_ERR_TIMEOUT, WBI_CAUSE_DEADLINE);
    /* The limit counts only if it was read after it had passed: the host may have raised it. */
    const uint32_t limit =
        wb_load32(holds_slots ? &lookout->link_timeout_ticks : &lookout->timeout_ticks);
    if (!refreshed || now - patience->started <= limit ||
        (int32_t)(refreshed - patience->started) <= (int32_t)limit)
        return 0;
    if (!holds_slots)
        return WBI_FAULT(WB_ERR_TIMEOUT, WBI_CAUSE_DEADLINE);
    /* Slots cannot be given back. Later calls must not be invited to try again. */
    wbi_fail_link(link, WBI_FAULT(WB_ERR_PEER, WBI_CAUSE_QUEUE_STALLED));
    return WBI_FAULT(WB_ERR_TIMEOUT, WBI_CAUSE_QUEUE_STALLED);
}

/* One turn of a wait that holds nothing, and so may time out and be tried again. */
WB_DEVICE_FN wbi_fault wbi_spin_until_deadline(wb_link link, wbi_patience *patience)
{
    return wbi_spin(patience, 0) ? wbi_reason_to_stop(link, patience, false) : 0;
}

WB_DEVICE_FN wbi_fault wbi_spin_holding_slots(wb_link link, wbi_patience *patience, uint32_t naps)
{
    return wbi_spin(patience, naps) ? wbi_reason_to_stop(link, patience, true) : 0;
}

#endif
