/* Copying a token to its rows by bulk asynchronous copies (TMA), on sm_90 and later. Each warp has
 * a barrier and a buffer in shared memory, behind the desks. Its stores then go on while it looks
 * up the next token, and a fence need not wait for them. */
#ifndef WB_MOE_BULK_H
#define WB_MOE_BULK_H

#include "common/rows.h"

MOE_SHARED_FN void moe_copy_token_plainly(const moe_call *call, moe_block block,
                                          const uint32_t *rows, uint32_t wanted, const char *from)
{
    moe_piece piece;
    moe_load_piece(block, &piece, from, 0, call->row_bytes, true);
    moe_store_rows(block, &piece, (char *)call->dispatch.recv_x, rows, wanted, from,
                   call->row_bytes);
}

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900

typedef struct moe_bulk {
    uint64_t barrier;
    uint32_t loads;
} moe_bulk;

WB_DEVICE_FN moe_bulk *moe_bulk_of(const moe_call *call, moe_block block)
{
    return (moe_bulk *)((char *)block.scratch + MOE_DESKS_BYTES +
                        block.thread / MOE_WARP * (MOE_BULK_HEADER_BYTES + call->bulk_bytes));
}

WB_DEVICE_FN void moe_begin_bulk(const moe_call *call, moe_block block)
{
    if (!call->bulk_bytes || moe_lane(block) != 0)
        return;
    moe_bulk *bulk = moe_bulk_of(call, block);
    bulk->loads = 0;
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;\n"
                 "fence.proxy.async;" /* orders the barrier's start before the copies' use of it */
                 ::"r"((uint32_t)__cvta_generic_to_shared(bulk))
                 : "memory");
}

/* Afterwards the warp's bulk stores are complete, and ordered before its plain ones. */
WB_DEVICE_FN void moe_end_bulk(void)
{
    asm volatile("cp.async.bulk.wait_group 0;\nfence.proxy.async;" ::: "memory");
}

/* One thread loads the warp's buffer, once the last stores have read it. */
WB_DEVICE_FN void moe_load_bulk(moe_bulk *bulk, const char *from, uint32_t bytes)
{
    const uint32_t barrier = (uint32_t)__cvta_generic_to_shared(bulk), parity = bulk->loads++ % 2;
    asm volatile(
        "cp.async.bulk.wait_group.read 0;\n"
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%3], %2;\n"
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, "
        "[%3];" ::"r"(barrier + MOE_BULK_HEADER_BYTES),
        "l"(from), "r"(bytes), "r"(barrier)
        : "memory");
    /* Like a plain load, this waits for memory alone. */
    for (uint32_t loaded = 0; !loaded;)
        asm volatile("{ .reg .pred done; mbarrier.try_wait.parity.shared::cta.b64 done, [%1], %2;\n"
                     "selp.u32 %0, 1, 0, done; }"
                     : "=r"(loaded)
                     : "r"(barrier), "r"(parity)
                     : "memory");
}

/* As moe_copy_token_plainly. The source is free on return. */
WB_DEVICE_FN void moe_copy_token(const moe_call *call, moe_block block, const uint32_t *rows,
                                 uint32_t wanted, const char *from)
{
    char *first_row = (char *)call->dispatch.recv_x;
    if (!call->bulk_bytes) {
        moe_copy_token_plainly(call, block, rows, wanted, from);
        return;
    }
    if (moe_lane(block) == 0) {
        moe_bulk *bulk = moe_bulk_of(call, block);
        uint64_t evict_first;
        asm volatile("createpolicy.fractional.L2::evict_first.b64 %0;\n"
                     "fence.proxy.async.global;" /* orders the cell's mark before the bulk load */
                     : "=l"(evict_first)::"memory");
        MOE_ROLLED
        for (uint32_t at = 0; at < call->row_bytes; at += call->bulk_bytes) {
            const uint32_t bytes = moe_min(call->bulk_bytes, call->row_bytes - at);
            moe_load_bulk(bulk, from + at, bytes);
            MOE_ROLLED
            for (uint32_t rest = wanted; rest; rest &= rest - 1)
                asm volatile(
                    "cp.async.bulk.global.shared::cta.bulk_group.L2::cache_hint [%0], [%1], "
                    "%2, %3;" ::"l"(first_row +
                                    (size_t)rows[moe_lowest_bit(rest)] * call->row_bytes + at),
                    "r"((uint32_t)__cvta_generic_to_shared(bulk) + MOE_BULK_HEADER_BYTES),
                    "r"(bytes), "l"(evict_first)
                    : "memory");
            asm volatile("cp.async.bulk.commit_group;" ::: "memory");
        }
    }
    wb_scope_sync(WB_WARP);
}

#else

WB_DEVICE_FN void moe_begin_bulk(const moe_call *call, moe_block block)
{
    (void)call, (void)block;
}

WB_DEVICE_FN void moe_end_bulk(void)
{
}

WB_DEVICE_FN void moe_copy_token(const moe_call *call, moe_block block, const uint32_t *rows,
                                 uint32_t wanted, const char *from)
{
    moe_copy_token_plainly(call, block, rows, wanted, from);
}

#endif
#endif
