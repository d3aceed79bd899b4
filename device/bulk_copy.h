/* Puts to mapped peers by bulk asynchronous copies (TMA). One thread keeps as many bytes in flight
 * as the caller lends it shared memory, where a plain put has 64 a lane. */
#ifndef WARPBELL_BULK_COPY_H
#define WARPBELL_BULK_COPY_H

#include "send.h"

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900

enum {
    WB_BULK_STAGES = 4,
    WB_BULK_BARRIER_BYTES = 128, /* come first in the shared memory */
    WB_BULK_LEAST_SHARED_BYTES = WB_BULK_BARRIER_BYTES + WB_BULK_STAGES * 1024,
    WB_BULK_MOST_TRIES = 1 << 26 /* seconds, for a load of this GPU's own memory */
};

/* Addresses in shared memory. */
typedef struct wb_stages {
    uint32_t barriers, bytes_each;
} wb_stages;

WB_DEVICE_FN uint32_t wb_stage_barrier(wb_stages stages, uint32_t piece)
{
    return stages.barriers + piece % WB_BULK_STAGES * 8;
}

WB_DEVICE_FN uint32_t wb_stage_memory(wb_stages stages, uint32_t piece)
{
    return stages.barriers + WB_BULK_BARRIER_BYTES + piece % WB_BULK_STAGES * stages.bytes_each;
}

WB_DEVICE_FN uint32_t wb_piece_bytes(wb_stages stages, uint64_t at, uint64_t bytes)
{
    return (uint32_t)min(bytes - at, (uint64_t)stages.bytes_each);
}

/* Nothing past the end. */
WB_DEVICE_FN void wb_load_piece(wb_stages stages, uint32_t piece, const char *from, uint64_t bytes)
{
    const uint64_t at = (uint64_t)piece * stages.bytes_each;
    if (at < bytes)
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%3], %2;\n"
                     "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], "
                     "[%1], %2, [%3];" ::"r"(wb_stage_memory(stages, piece)),
                     "l"(from + at), "r"(wb_piece_bytes(stages, at, bytes)),
                     "r"(wb_stage_barrier(stages, piece))
                     : "memory");
}

WB_DEVICE_FN bool wb_await_piece(wb_stages stages, uint32_t piece)
{
    uint32_t loaded = 0;
    WB_NO_UNROLL
    for (uint32_t tries = 0; !loaded && tries < WB_BULK_MOST_TRIES; tries++)
        asm volatile("{ .reg .pred done; mbarrier.try_wait.parity.shared::cta.b64 done, [%1], %2;\n"
                     "selp.u32 %0, 1, 0, done; }"
                     : "=r"(loaded)
                     : "r"(wb_stage_barrier(stages, piece)), "r"(piece / WB_BULK_STAGES % 2)
                     : "memory");
    return loaded;
}

/* Orders ordinary accesses and bulk copies, either way. Without it a bulk copy could read an old
 * source, and a later signal would not cover what it wrote. */
WB_DEVICE_FN void wb_fence_between_bulk_and_plain(void)
{
    asm volatile("fence.proxy.async;" ::: "memory");
}

/* By one thread. All is 16-aligned. */
WB_DEVICE_FN wb_fault wb_bulk_copy(char *to, const char *from, uint64_t bytes, wb_stages stages)
{
    for (uint32_t piece = 0; piece < WB_BULK_STAGES; piece++)
        asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(wb_stage_barrier(stages, piece))
                     : "memory");
    wb_fence_between_bulk_and_plain();
    for (uint32_t piece = 0; piece < WB_BULK_STAGES; piece++)
        wb_load_piece(stages, piece, from, bytes);
    uint64_t at = 0;
    WB_NO_UNROLL
    for (uint32_t piece = 0; at < bytes && wb_await_piece(stages, piece);
         piece++, at += stages.bytes_each) {
        asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;\n"
                     "cp.async.bulk.commit_group;\n"
                     "cp.async.bulk.wait_group.read 1;" /* frees the previous piece's stage */
                     ::"l"(to + at),
                     "r"(wb_stage_memory(stages, piece)), "r"(wb_piece_bytes(stages, at, bytes))
                     : "memory");
        if (piece)
            wb_load_piece(stages, piece - 1 + WB_BULK_STAGES, from, bytes);
    }
    asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
    wb_fence_between_bulk_and_plain();
    for (uint32_t piece = 0; piece < WB_BULK_STAGES; piece++)
        asm volatile("mbarrier.inval.shared::cta.b64 [%0];" ::"r"(wb_stage_barrier(stages, piece))
                     : "memory");
    return at < bytes ? WB_FAULT(WB_ERR_TIMEOUT, WB_CAUSE_DEADLINE) : 0;
}

WB_DEVICE_FN wb_status wb_put_bulk(wb_link link, wb_ref dst, wb_ref src, size_t bytes, void *shared,
                                   uint32_t shared_bytes, wb_scope scope)
{
    const bool serves = link.bits & WB_LINK_MAPPED && wb_ref_usable(link, dst, bytes, 16) &&
                        wb_ref_usable(link, src, bytes, 16) &&
                        (bytes | (uint64_t)shared) % 16 == 0 && __isShared(shared) &&
                        shared_bytes >= WB_BULK_LEAST_SHARED_BYTES;
    if (!wb_scope_all(serves, scope))
        return wb_put(link, dst, src, bytes, scope);
    wb_fault fault = 0;
    if (wb_scope_lane(scope) == 0) {
        const wb_stages stages = {(uint32_t)__cvta_generic_to_shared(shared),
                                  (shared_bytes - WB_BULK_BARRIER_BYTES) / WB_BULK_STAGES & ~127u};
        const wb_fault earlier = wb_load32(&wb_route_of(link)->fault);
        fault = wb_bulk_copy(wb_mapped_address(link, dst), src.local, bytes, stages);
        fault = earlier ? earlier : fault;
    }
    return wb_finish(link, WB_OP_PUT_BULK, fault, 0, 0, scope);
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
