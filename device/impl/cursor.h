/* How far a queue has come: its cursor, and its completion entry. queue.h draws both. */
#ifndef WARPBELL_IMPL_CURSOR_H
#define WARPBELL_IMPL_CURSOR_H

#include "routing.h"

WB_DEVICE_FN uint32_t wbi_cursor_next(uint64_t cursor)
{
    return (uint32_t)(cursor >> 32);
}

/* The first index not yet rung. */
WB_DEVICE_FN uint32_t wbi_cursor_head(uint64_t cursor)
{
    return wbi_cursor_next(cursor) - (uint32_t)cursor;
}

/* The CQE's counter word. An error fails the link at once, because the completions of flushed WQEs
 * will overwrite the syndrome that matters. */
WB_DEVICE_FN uint32_t wbi_read_cqe(wb_link link)
{
    const char *cqe = wbi_route_of(link)->cqe;
    const uint32_t word = wb_load32(cqe + WBI_CQE_COUNTER_WORD);
    if (WBI_UNLIKELY(wbi_cqe_failed(word))) {
        wbi_fence_completion_before_reuse();
        const uint32_t syndromes = wb_load32(cqe + WBI_CQE_SYNDROME_WORD) & 0xffff0000u;
        wbi_fail_link(link, WBI_FAULT(WB_ERR_PEER, WBI_CAUSE_ERROR_COMPLETION) | syndromes);
    }
    return word;
}

#endif
