/* What ends a spin: a failed link, a lost peer, an abort or a deadline. */
#ifndef WARPBELL_PATIENCE_H
#define WARPBELL_PATIENCE_H

#include "routing.h"

#define WB_LOOKOUT_TICKS 4

/* Starts zeroed. A short spin never reads the clock, and a long one consults the lookout once a
 * tick, so the deadline can change under it. */
typedef struct wb_patience {
    uint32_t spins;
    uint32_t started, checked; /* in ticks; 0 until the clock is first read */
    uint32_t progress;
    uint32_t most_ticks; /* a limit of the caller's own, or 0 */
} wb_patience;

/* Never 0. */
WB_DEVICE_FN uint32_t wb_clock_ticks(void)
{
    const uint32_t ticks = (uint32_t)(wb_clock_ns() >> WB_TICK_SHIFT);
    return ticks ? ticks : 1;
}

/* One turn of a spin. True when it is time to look for a reason to stop. */
WB_DEVICE_FN bool wb_spin(wb_patience *patience, uint32_t naps)
{
    wb_pause(naps, patience->checked - patience->started > 1);
    if (++patience->spins < WB_SPINS_PER_CLOCK_READ)
        return false;
    patience->spins = 0;
    const uint32_t now = wb_clock_ticks();
    if (!patience->started)
        patience->started = patience->checked = now;
    const bool due = now != patience->checked;
    patience->checked = now;
    return due;
}

/* For good. The link keeps its first fault. */
WB_DEVICE_FN void wb_fail_link(wb_link link, wb_fault fault)
{
    wb_rank_compare_swap(&wb_route_of(link)->fault, 0, fault);
}

WB_DEVICE_FN const uint32_t *wb_lost_words(const wb_control *control)
{
    return (const uint32_t *)(control + 1);
}

WB_DEVICE_FN uint32_t wb_cursor_next(uint64_t cursor)
{
    return (uint32_t)(cursor >> 32);
}

/* The first index not yet rung. */
WB_DEVICE_FN uint32_t wb_cursor_head(uint64_t cursor)
{
    return wb_cursor_next(cursor) - (uint32_t)cursor;
}

/* The CQE's counter word. An error fails the link at once, because the completions of flushed WQEs
 * will overwrite the syndrome that matters. */
WB_DEVICE_FN uint32_t wb_read_cqe(wb_link link)
{
    const char *cqe = wb_route_of(link)->cqe;
    const uint32_t word = wb_load32(cqe + WB_CQE_COUNTER_WORD);
    if (WB_UNLIKELY(wb_cqe_failed(word))) {
        wb_fence_completion_before_reuse();
        const uint32_t syndromes = wb_load32(cqe + WB_CQE_SYNDROME_WORD) & 0xffff0000u;
        wb_fail_link(link, WB_FAULT(WB_ERR_PEER, WB_CAUSE_ERROR_COMPLETION) | syndromes);
    }
    return word;
}

WB_DEVICE_FN void wb_look_out(wb_link link, uint32_t now)
{
    wb_route_entry *route = wb_route_of(link);
    wb_lookout *lookout = &route->lookout;
    const uint32_t *lost = (const uint32_t *)wb_load64(&lookout->lost_on_host);
    if (wb_load32(&((const wb_control *)wb_load64(&lookout->control))->aborted))
        wb_fail_link(link, WB_FAULT(WB_ERR_ABORTED, WB_CAUSE_ABORTED));
    if (lost && wb_load32(lost)) {
        wb_store32((void *)wb_load64(&lookout->peer_lost), 1);
        wb_fence_findings_before_stamp();
        wb_fail_link(link, WB_FAULT(WB_ERR_PEER, WB_CAUSE_PEER_LOST));
    }
    if (link.bits & WB_LINK_QUEUED) {
        const uint32_t word = wb_read_cqe(link);
        wb_store32(&lookout->progress,
                   wb_cursor_head(wb_rank_load(&route->cursor)) + wb_cqe_counter(word));
    }
    const wb_control *control = (const wb_control *)wb_load64(&lookout->control);
    wb_store32(&lookout->timeout_ticks, wb_load32(&control->timeout_ticks));
    wb_store32(&lookout->link_timeout_ticks, wb_load32(&control->link_timeout_ticks));
    wb_fence_findings_before_stamp();
    wb_store32(&lookout->refreshed, now);
}

/* Why a spin must end, or 0. One that holds slots has until the queue has stood still for the link
 * timeout; any other has the plain timeout. */
WB_DEVICE_FN wb_fault wb_reason_to_stop(wb_link link, wb_patience *patience, bool holds_slots)
{
    wb_route_entry *route = wb_route_of(link);
    wb_lookout *lookout = &route->lookout;
    const uint32_t now = patience->checked, claimed = wb_load32(&lookout->claimed);
    if (claimed / WB_LOOKOUT_TICKS != now / WB_LOOKOUT_TICKS &&
        wb_rank_compare_swap(&lookout->claimed, claimed, now) == claimed)
        wb_look_out(link, now);
    const uint32_t refreshed = wb_load32(&lookout->refreshed);
    wb_fence_queue_words_before_use();
    const wb_fault fault = wb_load32(&route->fault);
    if (fault)
        return fault;
    if (holds_slots) {
        const uint32_t progress = wb_load32(&lookout->progress);
        if (progress != patience->progress)
            patience->started = now;
        patience->progress = progress;
    }
    if (!holds_slots && patience->most_ticks && now - patience->started >= patience->most_ticks)
        return WB_FAULT(WB_ERR_TIMEOUT, WB_CAUSE_DEADLINE);
    /* The limit counts only if it was read after it had passed: the host may have raised it. */
    const uint32_t limit =
        wb_load32(holds_slots ? &lookout->link_timeout_ticks : &lookout->timeout_ticks);
    if (!refreshed || now - patience->started <= limit ||
        (int32_t)(refreshed - patience->started) <= (int32_t)limit)
        return 0;
    if (!holds_slots)
        return WB_FAULT(WB_ERR_TIMEOUT, WB_CAUSE_DEADLINE);
    /* Slots cannot be given back. Later calls must not be invited to try again. */
    wb_fail_link(link, WB_FAULT(WB_ERR_PEER, WB_CAUSE_QUEUE_STALLED));
    return WB_FAULT(WB_ERR_TIMEOUT, WB_CAUSE_QUEUE_STALLED);
}

/* One turn of a wait that holds nothing, and so may time out and be tried again. */
WB_DEVICE_FN wb_fault wb_spin_until_deadline(wb_link link, wb_patience *patience)
{
    return wb_spin(patience, 0) ? wb_reason_to_stop(link, patience, false) : 0;
}

WB_DEVICE_FN wb_fault wb_spin_holding_slots(wb_link link, wb_patience *patience, uint32_t naps)
{
    return wb_spin(patience, naps) ? wb_reason_to_stop(link, patience, true) : 0;
}

#endif
