#include "engine/proxy/chaos.h"

#include <string.h>

#include "base/os.h"

/* SplitMix64. */
static uint32_t below(wb_chaos *chaos, uint32_t limit)
{
    uint64_t mixed = chaos->random += 0x9e3779b97f4a7c15u;
    mixed = (mixed ^ mixed >> 30) * 0xbf58476d1ce4e5b9u;
    mixed = (mixed ^ mixed >> 27) * 0x94d049bb133111ebu;
    return (uint32_t)((mixed >> 32) % limit);
}

bool wb_chaos_hesitates(wb_chaos *chaos)
{
    if (chaos->quiet_until_us && wb_now_us() < chaos->quiet_until_us)
        return true;
    const uint32_t dice = below(chaos, 256);
    chaos->quiet_until_us = dice == 0 ? wb_now_us() + below(chaos, 200) : 0;
    return dice < 24;
}

/* The ordering contract: a flush passes nothing, a word may pass only READs, and any other transfer
 * may pass anything. */
static bool may_pass(const wb_request *later, const wb_request *earlier)
{
    return !wb_request_is_flush(later) &&
           (wb_request_is_transfer(later) || earlier->kind == WB_REQUEST_READ);
}

static void insert(wb_chaos *chaos, const wb_request *request)
{
    int first = chaos->count;
    while (first > 0 && may_pass(request, &chaos->requests[first - 1]))
        first--;
    const int at = first + (int)below(chaos, (uint32_t)(chaos->count - first + 1));
    memmove(&chaos->requests[at + 1], &chaos->requests[at],
            (size_t)(chaos->count++ - at) * sizeof *request);
    chaos->requests[at] = *request;
}

void wb_chaos_add(wb_chaos *chaos, const wb_request *request)
{
    wb_request head = *request, tail = *request;
    if (wb_request_is_transfer(request) && !wb_request_is_flush(request) && request->bytes > 1 &&
        below(chaos, 2)) {
        head.bytes = 1 + below(chaos, request->bytes - 1);
        wb_request_skip(&tail, head.bytes);
        insert(chaos, &tail);
    }
    insert(chaos, &head);
}
