/* How warps share the summing of rows. A warp takes a *strip*: one slice of a run of tokens or
 * returns. It lists the rows of a few at a time, and so has the loads of several in flight. */
#ifndef WB_MOE_STRIPS_H
#define WB_MOE_STRIPS_H

#include "common/warp.h"

typedef struct moe_strip {
    uint32_t first, end;
    uint32_t offset, bytes; /* of the slice */
} moe_strip;

/* The length of strips that shares `count` tokens or returns out among `warps`. */
WB_DEVICE_FN uint32_t moe_strip_length(const moe_call *call, uint32_t warps, uint32_t count)
{
    const uint32_t runs = moe_max(moe_divide(warps, call->by_slices), 1);
    return count <= runs ? 1 : (count + runs - 1) / runs;
}

/* False past the last strip. */
WB_DEVICE_FN bool moe_strip_at(const moe_call *call, uint32_t nth, uint32_t length, uint32_t count,
                               moe_strip *strip)
{
    const uint32_t run = moe_divide(nth, call->by_slices);
    strip->first = run * length;
    strip->end = moe_min(strip->first + length, count);
    strip->offset = (nth - run * call->by_slices.value) * call->slice_bytes;
    strip->bytes = moe_min(call->slice_bytes, call->row_bytes - strip->offset);
    return strip->first < count;
}

/* Appends a term for each lane whose `to` is not NULL, in order. Returns the new count. */
WB_DEVICE_FN uint32_t moe_extend_list(moe_block block, moe_list *list, uint32_t count, char *to,
                                      const char *from, float factor, uint32_t giver)
{
    const uint32_t having = moe_warp_ballot(to != NULL),
                   nth = count + moe_lanes_before(having, block);
    if (to) {
        list->from[nth] = from;
        list->to[nth] = to;
        list->factors[nth] = factor;
        list->givers[nth] = giver;
    }
    return count + moe_count_bits(having);
}

#endif
