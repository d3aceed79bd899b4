/* Puts to mapped peers by bulk asynchronous copies (TMA). The data goes in pieces through stages in
 * the caller's shared memory. One thread thus keeps that much in flight, where a plain put has 64
 * bytes a lane. */
#ifndef WARPBELL_IMPL_BULK_COPY_H
#define WARPBELL_IMPL_BULK_COPY_H

#include "send.h"

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900

enum {
    WBI_BULK_STAGES = 4,
    WBI_BULK_BARRIER_BYTES = 128, /* come first in the shared memory */
    WBI_BULK_LEAST_SHARED_BYTES = WBI_BULK_BARRIER_BYTES + WBI_BULK_STAGES * 1024,
    WBI_BULK_MOST_TRIES = 1 << 26 /* several seconds; the load is from this GPU's memory */
};

/* Addresses in shared memory. */
typedef struct wbi_stages {
    uint32_t barriers, bytes_each;
} wbi_stages;

WB_DEVICE_FN uint32_t wbi_stage_barrier(wbi_stages stages, uint32_t piece)
{
    return stages.barriers + piece % WBI_BULK_STAGES * 8;
}

WB_DEVICE_FN uint32_t wbi_stage_memory(wbi_stages stages, uint32_t piece)
{
    return stages.barriers + WBI_BULK_BARRIER_BYTES + piece % WBI_BULK_STAGES * stages.bytes_each;
}

WB_DEVICE_FN uint32_t wbi_piece_bytes(wbi_stages stages, uint64_t at, uint64_t bytes)
{
    return (uint32_t)min(bytes - at, (uint64_t)stages.bytes_each);
}

/* Starts loading a piece into its stage, unless the piece lies past the end. */
WB_DEVICE_FN void wbi_load_piece(wbi_stages stages, uint32_t piece, const char *from,
                                 uint64_t bytes)
{
    const uint64_t at = (uint64_t)piece * stages.bytes_each;
    if (at < bytes)
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%3], %2;\n"
                     "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], "
                     "[%1], %2, [%3];" ::"r"(wbi_stage_memory(stages, piece)),
                     "l"(from + at), "r"(wbi_piece_bytes(stages, at, bytes)),
                     "r"(wbi_stage_barrier(stages, piece))
                     : "memory");
}

WB_DEVICE_FN bool wbi_await_piece(wbi_stages stages, uint32_t piece)
{
    uint32_t loaded = 0;
    WBI_NO_UNROLL
    for (uint32_t tries = 0; !loaded && tries < WBI_BULK_MOST_TRIES; tries++)
        asm volatile("{ .reg .pred done; mbarrier.try_wait.parity.shared::cta.b64 done, [%1], %2;\n"
                     "selp.u32 %0, 1, 0, done; }"
                     : "=r"(loaded)
                     : "r"(wbi_stage_barrier(stages, piece)), "r"(piece / WBI_BULK_STAGES % 2)
                     : "memory");
    return loaded;
}

/* Orders ordinary accesses and bulk copies, either way. Without it a bulk copy could read an old
 * source, and a later signal would not cover what it wrote. */
WB_DEVICE_FN void wbi_fence_between_bulk_and_plain(void)
{
    asm volatile("fence.proxy.async;" ::: "memory");
}

/* Called by one thread. Both addresses and `bytes` are multiples of 16. */
WB_DEVICE_FN wbi_fault wbi_bulk_copy(char *to, const char *from, uint64_t bytes, wbi_stages stages)
{
    for (uint32_t piece = 0; piece < WBI_BULK_STAGES; piece++)
        asm volatile(
            "mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(wbi_stage_barrier(stages, piece))
            : "memory");
    wbi_fence_between_bulk_and_plain();
    for (uint32_t piece = 0; piece < WBI_BULK_STAGES; piece++)
        wbi_load_piece(stages, piece, from, bytes);
    uint64_t at = 0;
    WBI_NO_UNROLL
    for (uint32_t piece = 0; at < bytes && wbi_await_piece(stages, piece);
         piece++, at += stages.bytes_each) {
        asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;\n"
                     "cp.async.bulk.commit_group;\n"
                     "cp.async.bulk.wait_group.read 1;" /* frees the previous piece's stage */
                     ::"l"(to + at),
                     "r"(wbi_stage_memory(stages, piece)), "r"(wbi_piece_bytes(stages, at, bytes))
                     : "memory");
        if (piece)
            wbi_load_piece(stages, piece - 1 + WBI_BULK_STAGES, from, bytes);
    }
    asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
    wbi_fence_between_bulk_and_plain();
    for (uint32_t piece = 0; piece < WBI_BULK_STAGES; piece++)
        asm volatile("mbarrier.inval.shared::cta.b64 [%0];" ::"r"(wbi_stage_barrier(stages, piece))
                     : "memory");
    return at < bytes ? WBI_FAULT(WB_ERR_TIMEOUT, WBI_CAUSE_DEADLINE) : 0;
}

WB_DEVICE_FN wb_status wb_put_bulk(wb_link link, wb_ref dst, wb_ref src, size_t bytes, void *shared,
                                   uint32_t shared_bytes, wb_scope scope)
{
    const bool serves = link.bits & WBI_LINK_MAPPED && wbi_ref_usable(link, dst, bytes, 16) &&
                        wbi_ref_usable(link, src, bytes, 16) &&
                        (bytes | (uint64_t)shared) % 16 == 0 && __isShared(shared) &&
                        shared_bytes >= WBI_BULK_LEAST_SHARED_BYTES;
    if (!wbi_scope_all(serves, scope))
        return wb_put(link, dst, src, bytes, scope);
    wbi_fault fault = 0;
    if (wbi_scope_lane(scope) == 0) {
        const wbi_stages stages = {(uint32_t)__cvta_generic_to_shared(shared),
                                   (shared_bytes - WBI_BULK_BARRIER_BYTES) / WBI_BULK_STAGES &
                                       ~127u};
        const wbi_fault earlier = wb_load32(&wbi_route_of(link)->fault);
        fault = wbi_bulk_copy(wbi_mapped_address(link, dst), src.local, bytes, stages);
        fault = earlier ? earlier : fault;
    }
    return wbi_finish(link, WBI_OP_PUT_BULK, fault, 0, 0, scope);
}

#else

WB_DEVICE_FN wb_status wb_put_bulk(wb_link link, wb_ref dst, wb_ref src, size_t bytes, void *shared,
                                   uint32_t shared_bytes, wb_scope scope)
{
    (void)shared, (void)shared_bytes;
    return wb_put(link, dst, src, bytes, scope);
}

#endif
#endif
