/* Cutting a link, for a call that gives up on its puts and lets the caller reuse their sources.
 *
 * An engine goes on with what was posted even after the link has failed. A put could then read a
 * reused source, and the signal behind it would vouch for the wrong data. After a cut, no signal or
 * word that is still queued arrives. */
#ifndef WARPBELL_IMPL_CUT_H
#define WARPBELL_IMPL_CUT_H

#include "deadline.h"

/* The link timeout may be very short, so the host gets about a second more to make a cut. */
#define WBI_CUT_GRACE_TICKS 1024

/* Whether all the link's puts, gets and words are flushed. Words that a barrier sent since the
 * flush do not count. */
WB_DEVICE_FN bool wbi_is_settled(wb_link link)
{
    wbi_route_entry *route = wbi_route_of(link);
    /* The route's flags, because a link that was made after a failure lacks WBI_LINK_QUEUED. */
    if (!(wbi_load_stale32(&route->link_bits) & WBI_LINK_QUEUED))
        return true;
    const uint64_t cursor = wb_rank_load(&route->cursor), known = wb_rank_load(&route->known);
    wbi_fence_queue_words_before_use();
    return known & WBI_KNOWN_FLUSHED &&
           (uint32_t)(known + known / WBI_KNOWN_BARRIER_WORD) == wbi_cursor_next(cursor);
}

WB_DEVICE_FN uint32_t *wbi_cut_word_of(wb_link link)
{
    return wbi_cut_words(link.ctx->control, wbi_max_ranks((wb_ctx)link.ctx)) +
           (link.route - WBI_ROUTE_FIRST_PEER);
}

/* Fails a peer's link for good, and asks for a cut unless it is settled. The sources of its puts
 * are free once wbi_await_cut has returned. */
WB_DEVICE_FN void wbi_begin_cut(wb_link link)
{
    wbi_fail_link(link, WBI_FAULT(WB_ERR_PEER, WBI_CAUSE_PUTS_ABANDONED));
    if (wbi_is_settled(link))
        return;
    if (wb_load32(wbi_cut_word_of(link)) == WBI_CUT_NONE) {
        wbi_fence_fault_before_cut();
        wb_store32(wbi_cut_word_of(link), WBI_CUT_WANTED);
    }
    wbi_fence_cut_before_reuse();
    wb_store32(&link.ctx->control->has_new_cuts, 1);
}

/* Waits until the host has stopped the link's queue pair, if an adapter moves the data. A proxy
 * that moves the data itself needs no wait, even if it is stopped: it checks the cut word after it
 * reads a put's source and before it sends the word behind it. */
WB_DEVICE_FN void wbi_await_cut(wb_link link, wbi_spin_state *spin)
{
    const wbi_control *control = link.ctx->control;
    if (wbi_is_settled(link) || !wb_load32(&control->host_makes_cuts))
        return;
    WBI_NO_UNROLL
    while (wb_load32(wbi_cut_word_of(link)) == WBI_CUT_WANTED &&
           spin->checked - spin->started <=
               wb_load32(&control->link_timeout_ticks) + WBI_CUT_GRACE_TICKS)
        wbi_spin(spin, 16);
    wbi_fence_completion_before_reuse();
}

#endif
