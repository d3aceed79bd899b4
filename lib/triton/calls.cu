/* The device API behind 64-bit integers, for lib/python/warpbell/triton.py. All threads of a Triton
 * program run its scalar code, so each call is made by the block, and gives all the same result. */
#include <warpbell/device.h>

#define INLINED __attribute__((always_inline))
#define PASTED(name, sm) warpbell_##name##_sm##sm
#define SYMBOL(name, sm) PASTED(name, sm)

/* `scope` is a constant where Triton inlines the call. */
#define CALL(name, ...)                                                                      \
    extern "C" __device__ INLINED uint64_t SYMBOL(name, SM)([[maybe_unused]] wb_scope scope, \
                                                            __VA_ARGS__)

/* Links and refs travel as their two halves. */
#define HALVES(name) uint64_t name##_low, uint64_t name##_high
#define LINK(name) joined<wb_link>(name##_low, name##_high)
#define REF(name) joined<wb_ref>(name##_low, name##_high)

template <class Pair> WB_DEVICE_FN Pair joined(uint64_t low, uint64_t high)
{
    const uint64_t halves[] = {low, high};
    Pair pair;
    static_assert(sizeof pair == sizeof halves, "links and refs have 16 bytes");
    memcpy(&pair, halves, sizeof pair);
    return pair;
}

template <class Pair> WB_DEVICE_FN uint64_t high_half(Pair pair)
{
    uint64_t halves[2];
    memcpy(halves, &pair, sizeof pair);
    return halves[1];
}

/* Synchronises. */
WB_DEVICE_FN bool holds_for_all(wb_scope scope, bool condition)
{
    wb_scope_sync(scope == WB_WARP ? WB_WARP : WB_THREAD);
    return scope == WB_WARP ? __all_sync(~0u, condition) : __syncthreads_and(condition);
}

/* Makes a call that has no scope on thread 0, between the synchronisations of a call that has. */
template <class Call> WB_DEVICE_FN uint64_t once(wb_scope scope, Call call)
{
    wb_scope_sync(scope);
    const wb_status mine = threadIdx.x == 0 ? call() : WB_OK;
    int status = WB_OK;
    while (!holds_for_all(scope, threadIdx.x != 0 || (int)mine == status))
        status++;
    return status;
}

/* From sm_90 on, Triton's tensor descriptors move data by bulk copies, which run on after their
 * instruction and which no other fence orders. Triton itself never waits for a store to land. */
WB_DEVICE_FN void finish_descriptor_stores()
{
#if SM >= 90
    asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
#endif
}

WB_DEVICE_FN wb_status before_descriptor_loads(wb_status status)
{
#if SM >= 90
    asm volatile("fence.proxy.async.global;" ::: "memory");
#endif
    return status;
}

CALL(rank, uint64_t ctx)
{
    return wb_rank((wb_ctx)ctx);
}

CALL(nranks, uint64_t ctx)
{
    return wb_nranks((wb_ctx)ctx);
}

CALL(alive, uint64_t ctx, uint64_t peer)
{
    return holds_for_all(scope, wb_alive((wb_ctx)ctx, (int)peer));
}

/* A link's low half is its context. If the link fails meanwhile, the threads may disagree about the
 * rest. The device API allows for that. */
CALL(link_to, uint64_t ctx, uint64_t peer, uint64_t channel)
{
    return high_half(wb_link_to((wb_ctx)ctx, (int)peer, (int)channel));
}

CALL(local, uint64_t buffer, uint64_t offset)
{
    return (uint64_t)wb_local(wb_at((wb_buffer)buffer, offset));
}

CALL(extent, uint64_t buffer, uint64_t offset)
{
    return high_half(wb_at((wb_buffer)buffer, offset));
}

CALL(peer_ptr, HALVES(link), HALVES(ref))
{
    const uint64_t pointer = (uint64_t)wb_peer_ptr(LINK(link), REF(ref));
    return holds_for_all(scope, pointer) ? pointer : 0;
}

CALL(put, HALVES(link), HALVES(dst), HALVES(src), uint64_t bytes)
{
    finish_descriptor_stores();
    return wb_put(LINK(link), REF(dst), REF(src), bytes, scope);
}

CALL(get, HALVES(link), HALVES(dst), HALVES(src), uint64_t bytes)
{
    finish_descriptor_stores();
    return wb_get(LINK(link), REF(dst), REF(src), bytes, scope);
}

CALL(put_signal, HALVES(link), HALVES(dst), HALVES(src), uint64_t bytes, HALVES(sig), uint64_t op,
     uint64_t value)
{
    finish_descriptor_stores();
    return wb_put_signal(LINK(link), REF(dst), REF(src), bytes, REF(sig), (wb_signal_op)op, value,
                         scope);
}

CALL(put_many, HALVES(link), HALVES(dst), HALVES(src), uint64_t entries, uint64_t count)
{
    finish_descriptor_stores();
    return wb_put_many(LINK(link), REF(dst), REF(src), (const wb_put_entry *)entries,
                       (uint32_t)min<uint64_t>(count, ~0u), scope);
}

CALL(signal, HALVES(link), HALVES(sig), uint64_t op, uint64_t value)
{
    finish_descriptor_stores();
    return once(scope,
                [&]() INLINED { return wb_signal(LINK(link), REF(sig), (wb_signal_op)op, value); });
}

CALL(fetch_add, HALVES(link), HALVES(word), uint64_t value, HALVES(result))
{
    finish_descriptor_stores();
    return once(
        scope, [&]() INLINED { return wb_fetch_add64(LINK(link), REF(word), value, REF(result)); });
}

CALL(fetch_compare_swap, HALVES(link), HALVES(word), uint64_t expected, uint64_t value,
     HALVES(result))
{
    finish_descriptor_stores();
    return once(scope, [&]() INLINED {
        return wb_fetch_compare_swap64(LINK(link), REF(word), expected, value, REF(result));
    });
}

CALL(wait, HALVES(link), HALVES(sig), uint64_t at_least)
{
    return before_descriptor_loads(wb_wait(LINK(link), REF(sig), at_least, NULL, scope));
}

CALL(flush, HALVES(link))
{
    finish_descriptor_stores();
    return before_descriptor_loads(wb_flush(LINK(link), scope));
}

CALL(flush_all, uint64_t ctx)
{
    finish_descriptor_stores();
    return before_descriptor_loads(wb_flush_all((wb_ctx)ctx, scope));
}

CALL(barrier, uint64_t team)
{
    finish_descriptor_stores();
    return before_descriptor_loads(wb_barrier((wb_team)team, scope));
}
