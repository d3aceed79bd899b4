/* Atomics on plain words. */
#ifndef WARPBELL_IMPL_ATOMIC_H
#define WARPBELL_IMPL_ATOMIC_H

#include "flush.h"
#include "send.h"

/* A link of the second adapter has an odd channel, so the channel before it has the first. */
WB_DEVICE_FN wb_link wbi_link_on_first_adapter(wb_link link)
{
    return wbi_link_at(link.ctx, link.route - 1, wbi_link_peer(link));
}

/* Two adapters' adds to one word could lose an update, so all take the first. The flushes before
 * and after keep the add in its own link's order. */
WB_DEVICE_FN wb_status wbi_add(wb_link link, wbi_word_op op, wb_ref word, uint64_t value,
                               uint32_t bytes)
{
    const bool detours = link.bits & WBI_LINK_SECOND_ADAPTER;
    wb_status status = WBI_UNLIKELY(detours) ? wb_flush(link, WB_THREAD) : WB_OK;
    if (WBI_UNLIKELY(detours))
        link = wbi_link_on_first_adapter(link);
    if (!status)
        status = wbi_send_word(link, WBI_OP_ADD, op, word, value, bytes);
    return WBI_UNLIKELY(detours) && !status ? wb_flush(link, WB_THREAD) : status;
}

WB_DEVICE_FN wb_status wb_add32(wb_link link, wb_ref dst, uint32_t value)
{
    return wbi_add(link, WBI_WORD_ADD32, dst, value, 4);
}

WB_DEVICE_FN wb_status wb_add64(wb_link link, wb_ref dst, uint64_t value)
{
    return wbi_add(link, WBI_WORD_ADD64, dst, value, 8);
}

#endif
