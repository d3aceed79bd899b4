/* How far a send queue has come: reading its cursor and its CQE. queue.h explains both. */
#ifndef WARPBELL_IMPL_CURSOR_H
#define WARPBELL_IMPL_CURSOR_H

#include "routing.h"

/* The first index not yet reserved. */
WB_DEVICE_FN uint32_t wbi_cursor_next(uint64_t cursor)
{
    return (uint32_t)(cursor >> 32);
}

/* The first index not yet rung: next - pending. */
WB_DEVICE_FN uint32_t wbi_cursor_head(uint64_t cursor)
{
    return wbi_cursor_next(cursor) - (uint32_t)cursor;
}

/* Returns the CQE's counter word. An error completion fails the link here and now, because its
 * syndrome will not last: after an error the adapter discards the remaining WQEs, and their
 * completions overwrite the CQE. */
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
