/* What ends a spin: a failed link, a lost peer, an abort or a deadline.
 *
 * The host announces losses, aborts and timeouts in the control block (layout.h), which is slow for
 * a GPU to read. So a short spin looks at none of them. A long one looks at its link's control
 * cache once a tick, and one of the link's waiters refreshes that cache every few ticks. */
#ifndef WARPBELL_IMPL_DEADLINE_H
#define WARPBELL_IMPL_DEADLINE_H

#include "cursor.h"

/* How often a link's control cache is refreshed while somebody waits. */
#define WBI_CONTROL_CACHE_TICKS 4

/* The state of one wait, which starts zeroed. It holds the start and not the deadline, so a wait
 * follows a timeout that the host changes meanwhile. */
typedef struct wbi_spin_state {
    uint32_t spins;            /* since the clock was last read */
    uint32_t started, checked; /* in ticks; 0 until the clock is first read */
    uint32_t progress;         /* the control cache's, when last seen */
    uint32_t most_ticks;       /* a limit of the caller's own, or 0 */
} wbi_spin_state;

/* Never 0, which stands for "not read yet". */
WB_DEVICE_FN uint32_t wbi_clock_ticks(void)
{
    const uint32_t ticks = (uint32_t)(wb_clock_ns() >> WBI_TICK_SHIFT);
    return ticks ? ticks : 1;
}

/* One turn of a spin. True at most once a tick, when it is time to call wbi_reason_to_stop. */
WB_DEVICE_FN bool wbi_spin(wbi_spin_state *spin, uint32_t naps)
{
    wb_pause(naps, spin->checked - spin->started > 1);
    if (++spin->spins < WBI_SPINS_PER_CLOCK_READ)
        return false;
    spin->spins = 0;
    const uint32_t now = wbi_clock_ticks();
    if (!spin->started)
        spin->started = spin->checked = now;
    const bool due = now != spin->checked;
    spin->checked = now;
    return due;
}

/* Reads the control block and the CQE for all the link's waiters. An abort, a lost peer or an error
 * completion reaches them as the link's fault. */
WB_DEVICE_FN void wbi_refresh_control_cache(wb_link link, uint32_t now)
{
    wbi_route_entry *route = wbi_route_of(link);
    wbi_control_cache *control_cache = &route->control_cache;
    const uint32_t *lost = (const uint32_t *)wb_load64(&control_cache->lost_on_host);
    if (wb_load32(&((const wbi_control *)wb_load64(&control_cache->control))->aborted))
        wbi_fail_link(link, WBI_FAULT(WB_ERR_ABORTED, WBI_CAUSE_ABORTED));
    if (lost && wb_load32(lost)) {
        wb_store32((void *)wb_load64(&control_cache->peer_lost), 1);
        wbi_fence_findings_before_stamp();
        wbi_fail_link(link, WBI_FAULT(WB_ERR_PEER, WBI_CAUSE_PEER_LOST));
    }
    if (link.bits & WBI_LINK_QUEUED) {
        const uint32_t word = wbi_read_cqe(link);
        wb_store32(&control_cache->progress,
                   wbi_cursor_head(wb_rank_load(&route->cursor)) + wbi_cqe_counter(word));
    }
    const wbi_control *control = (const wbi_control *)wb_load64(&control_cache->control);
    wb_store32(&control_cache->timeout_ticks, wb_load32(&control->timeout_ticks));
    wb_store32(&control_cache->link_timeout_ticks, wb_load32(&control->link_timeout_ticks));
    wbi_fence_findings_before_stamp();
    wb_store32(&control_cache->refreshed, now);
}

/* Why a spin must end, or 0. A spin that holds queue slots times out once the queue has made no
 * progress for the link timeout, and that fails the link. Any other has the plain timeout. */
WB_DEVICE_FN wbi_fault wbi_reason_to_stop(wb_link link, wbi_spin_state *spin, bool holds_slots)
{
    wbi_route_entry *route = wbi_route_of(link);
    wbi_control_cache *control_cache = &route->control_cache;
    const uint32_t now = spin->checked, claimed = wb_load32(&control_cache->claimed);
    /* In each period, the first waiter to swap `claimed` does the refresh. */
    if (claimed / WBI_CONTROL_CACHE_TICKS != now / WBI_CONTROL_CACHE_TICKS &&
        wbi_rank_compare_swap(&control_cache->claimed, claimed, now) == claimed)
        wbi_refresh_control_cache(link, now);
    const uint32_t refreshed = wb_load32(&control_cache->refreshed);
    wbi_fence_queue_words_before_use();
    const wbi_fault fault = wb_load32(&route->fault);
    if (fault)
        return fault;
    if (holds_slots) {
        const uint32_t progress = wb_load32(&control_cache->progress);
        if (progress != spin->progress)
            spin->started = now;
        spin->progress = progress;
    }
    if (!holds_slots && spin->most_ticks && now - spin->started >= spin->most_ticks)
        return WBI_FAULT(WB_ERR_TIMEOUT, WBI_CAUSE_DEADLINE);
    /* Time out only if the cache was refreshed after the limit ran out. An older copy could miss
     * that the host has raised the limit. */
    const uint32_t limit =
        wb_load32(holds_slots ? &control_cache->link_timeout_ticks : &control_cache->timeout_ticks);
    if (!refreshed || now - spin->started <= limit ||
        (int32_t)(refreshed - spin->started) <= (int32_t)limit)
        return 0;
    if (!holds_slots)
        return WBI_FAULT(WB_ERR_TIMEOUT, WBI_CAUSE_DEADLINE);
    /* Slots cannot be given back, so the link fails for good. Later calls get WB_ERR_PEER, because
     * a timeout would invite them to try again. */
    wbi_fail_link(link, WBI_FAULT(WB_ERR_PEER, WBI_CAUSE_QUEUE_STALLED));
    return WBI_FAULT(WB_ERR_TIMEOUT, WBI_CAUSE_QUEUE_STALLED);
}

/* One turn of a wait that holds nothing, and so may time out and be tried again. */
WB_DEVICE_FN wbi_fault wbi_spin_until_deadline(wb_link link, wbi_spin_state *spin)
{
    return wbi_spin(spin, 0) ? wbi_reason_to_stop(link, spin, false) : 0;
}

/* One turn of a wait between reserving slots and ringing for them. */
WB_DEVICE_FN wbi_fault wbi_spin_holding_slots(wb_link link, wbi_spin_state *spin, uint32_t naps)
{
    return wbi_spin(spin, naps) ? wbi_reason_to_stop(link, spin, true) : 0;
}

#endif
