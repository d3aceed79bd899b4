/* Cutting a link. Its engine goes on with what was posted even after the link has failed, so a
 * signal could follow a put whose source has been reused. After a cut none does. */
#ifndef WARPBELL_IMPL_CUT_H
#define WARPBELL_IMPL_CUT_H

#include "deadline.h"

/* The host gets about a second more than the link timeout, which may be very short. */
#define WBI_CUT_GRACE_TICKS 1024

/* Whether the link has no put, get or word that is not flushed. A barrier's own do not count. */
WB_DEVICE_FN bool wbi_is_settled(wb_link link)
{
    wbi_route_entry *route = wbi_route_of(link);
    if (!(wbi_load_stale32(&route->link_bits) &
          WBI_LINK_QUEUED)) /* a failed `link` lacks the flag */
        return true;
    const uint64_t cursor = wb_rank_load(&route->cursor), known = wb_rank_load(&route->known);
    wbi_fence_queue_words_before_use();
    return known & WBI_KNOWN_FLUSHED &&
           (uint32_t)(known + known / WBI_KNOWN_BARRIER_WORD) == wbi_cursor_next(cursor);
}

WB_DEVICE_FN uint32_t *wbi_cut_word_of(wb_link link)
{
    return wbi_cut_words(link.ctx->control, wb_nranks((wb_ctx)link.ctx)) +
           (link.route - WBI_ROUTE_FIRST_PEER);
}

/* Fails a peer's link for good. Its sources are free once wbi_await_cut has returned. */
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

/* A proxy that moves the data itself reads the cut word between a source and the word behind it,
 * so it needs no waiting for, even if it is stopped. An adapter has to be stopped by the host. */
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
