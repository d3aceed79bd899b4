/* Cutting a link. Its engine goes on with what was posted even after the link has failed, so a
 * signal could follow a put whose source has been reused. After a cut none does. */
#ifndef WARPBELL_CUT_H
#define WARPBELL_CUT_H

#include "patience.h"

/* The host gets about a second more than the link timeout, which may be very short. */
#define WB_CUT_GRACE_TICKS 1024

/* Whether the link has no put, get or word that is not flushed. A barrier's own do not count. */
WB_DEVICE_FN bool wb_is_settled(wb_link link)
{
    wb_route_entry *route = wb_route_of(link);
    if (!(wb_load_stale32(&route->link_bits) & WB_LINK_QUEUED)) /* a failed `link` lacks the flag */
        return true;
    const uint64_t cursor = wb_rank_load(&route->cursor), known = wb_rank_load(&route->known);
    wb_fence_queue_words_before_use();
    return known & WB_KNOWN_FLUSHED &&
           (uint32_t)(known + known / WB_KNOWN_BARRIER_WORD) == wb_cursor_next(cursor);
}

WB_DEVICE_FN uint32_t *wb_cut_word_of(wb_link link)
{
    return wb_cut_words(link.ctx->control, wb_nranks((wb_ctx)link.ctx)) +
           (link.route - WB_ROUTE_FIRST_PEER);
}

/* Fails a peer's link for good. Its sources are free once wb_await_cut has returned. */
WB_DEVICE_FN void wb_begin_cut(wb_link link)
{
    wb_fail_link(link, WB_FAULT(WB_ERR_PEER, WB_CAUSE_PUTS_ABANDONED));
    if (wb_is_settled(link))
        return;
    if (wb_load32(wb_cut_word_of(link)) == WB_CUT_NONE) {
        wb_fence_fault_before_cut();
        wb_store32(wb_cut_word_of(link), WB_CUT_WANTED);
    }
    wb_fence_cut_before_reuse();
    wb_store32(&link.ctx->control->has_new_cuts, 1);
}

/* A proxy that moves the data itself reads the cut word between a source and the word behind it,
 * so it needs no waiting for, even if it is stopped. An adapter has to be stopped by the host. */
WB_DEVICE_FN void wb_await_cut(wb_link link, wb_patience *patience)
{
    const wb_control *control = link.ctx->control;
    if (wb_is_settled(link) || !wb_load32(&control->host_makes_cuts))
        return;
    WB_NO_UNROLL
    while (wb_load32(wb_cut_word_of(link)) == WB_CUT_WANTED &&
           patience->checked - patience->started <=
               wb_load32(&control->link_timeout_ticks) + WB_CUT_GRACE_TICKS)
        wb_spin(patience, 16);
    wb_fence_completion_before_reuse();
}

#endif
