/* A send into the inboxes is cut into *parts*, at most one for each block. A part is a moe_block
 * whose index and count are the parts', and it is announced as a block would be.
 *
 * A kernel that both sends and receives waits for its own send. Block 0 starts first, but it must
 * not count on any other that has yet to start, whose SM may be the waiter's. So a block that is
 * done *adopts* the parts that nobody has begun. Each part has a *claim*, which says who has it: 4
 * * (the number + 1 of the last exchange in which it was adopted or sent), plus the flags below. */
#ifndef WB_MOE_PARTS_H
#define WB_MOE_PARTS_H

#include "common/receive.h"

enum {
    MOE_BEGUN = 1, /* by its own block, which need not know the exchange's number for that */
    MOE_SENT = 2
};

WB_DEVICE_FN uint64_t moe_claim_for(moe_block block)
{
    return 4 * (block.scratch->exchange + 1);
}

WB_DEVICE_FN uint64_t *moe_claim_of(const moe_call *call, uint32_t kind, uint32_t part)
{
    return &moe_state_of(call)->claims[kind][part];
}

/* Block 0 returns the credits, so it has the last part, if any. */
WB_DEVICE_FN uint32_t moe_own_part(moe_block block)
{
    return block.index ? block.index - 1 : block.count - 1;
}

WB_DEVICE_FN bool moe_claims_own_part(const moe_call *call, moe_block block)
{
    return call->phases == WB_MOE_BOTH && moe_own_part(block) < call->parts;
}

/* Starts the block's send. The other warps can prepare its part while the first takes the ticket.
 */
WB_DEVICE_FN void moe_begin_parts(const moe_call *call, moe_block block, uint32_t kind)
{
    if (moe_leads_warp(block, MOE_BLOCK_WARPS - 2)) {
        const uint64_t claim =
            moe_claims_own_part(call, block)
                ? wb_rank_fetch_add(moe_claim_of(call, kind, moe_own_part(block)), MOE_BEGUN)
                : 0;
        if (call->phases == WB_MOE_BOTH)
            block.scratch->received = moe_rounds_received(call, kind);
        block.scratch->claim = claim;
    }
    moe_take_ticket(call, block, kind);
}

/* Whether moe_begin_parts has given the caller's warp nothing to wait for. */
WB_DEVICE_FN bool moe_is_spared_the_ticket(moe_block block)
{
    return MOE_BLOCK_WARPS == 1 || block.thread / MOE_WARP - 1 < MOE_BLOCK_WARPS - 3;
}

WB_DEVICE_FN moe_block moe_first_part(moe_block block, uint32_t parts)
{
    block.index = moe_own_part(block);
    block.count = parts;
    return block;
}

/* False if the block has no part, or another has adopted it. Synchronises the block. */
WB_DEVICE_FN bool moe_has_part(moe_block part)
{
    wb_scope_sync(WB_BLOCK);
    return part.index < part.count && !MOE_SELDOM(part.scratch->claim >= moe_claim_for(part));
}

/* The same, and it waits for room. This comes before a part's first store. */
WB_DEVICE_FN bool moe_may_send_part(const moe_call *call, moe_block part, uint32_t kind)
{
    if (!moe_has_part(part))
        return false;
    moe_ensure_room(call, part, moe_turn_of_send(part, kind));
    return true;
}

/* Adopts any part that is still free, and leaves its index in the scratch; or else MOE_NOWHERE. */
MOE_RARE_FN void moe_adopt_part(const moe_call *call, moe_block block, uint32_t kind,
                                uint32_t parts)
{
    block.scratch->claim = 0;
    block.scratch->adopted = MOE_NOWHERE;
    for (uint32_t later = 1; later < parts + 1 && block.scratch->adopted == MOE_NOWHERE; later++) {
        const uint32_t part = (block.index + later) % parts;
        const uint64_t claim = wb_load64(moe_claim_of(call, kind, part));
        if (!(claim & MOE_BEGUN) && claim < moe_claim_for(block) &&
            wb_compare_swap64(moe_claim_of(call, kind, part), claim, moe_claim_for(block)))
            block.scratch->adopted = part;
    }
}

/* Says that the block is done with a part. The first thread's fence in moe_end_block orders the
 * part's masks, and what it left in the handle, before the claim. */
WB_DEVICE_FN void moe_end_part(const moe_call *call, moe_block block, uint32_t kind, uint32_t part)
{
    uint64_t *claim = moe_claim_of(call, kind, part);
    if (block.any_queued)
        wb_scope_sync(WB_BLOCK);
    if (block.thread != 0)
        return;
    if (block.any_queued)
        wb_release_rank(); /* a signal that failed has masked its rank since that fence */
    if (MOE_SELDOM(part != moe_own_part(block)))
        wb_atomic_add64(claim, MOE_SENT);
    else if (MOE_SELDOM(block.scratch->claim >= moe_claim_for(block)))
        wb_atomic_add64(claim, -(uint64_t)MOE_BEGUN);
    else if (moe_claims_own_part(call, block))
        wb_store64(claim, moe_claim_for(block) + MOE_SENT);
}

/* True if the block has adopted another part. Otherwise all are sent: any of them may mask a rank,
 * and all blocks of a receive must see the same mask. */
WB_DEVICE_FN bool moe_next_part(const moe_call *call, moe_block block, uint32_t kind,
                                moe_block *part)
{
    const uint64_t ours = moe_claim_for(block);
    for (;;) {
        bool free = false;
        /* This needs no deadline, since the waits of the running parts have theirs. */
        FOR_THREADS (index, part->count, moe_from_the_end(block)) {
            uint64_t claim;
            do
                claim = wb_rank_load(moe_claim_of(call, kind, index));
            while (claim < ours + MOE_SENT && (claim & MOE_BEGUN || claim >= ours));
            free |= claim < ours;
            wb_acquire_rank(); /* orders the claim before the mask and the handle */
        }
        if (!MOE_SELDOM(moe_block_any(free)))
            return false;
        if (block.thread == 0)
            moe_adopt_part(call, block, kind, part->count);
        wb_scope_sync(WB_BLOCK);
        if ((part->index = block.scratch->adopted) != MOE_NOWHERE)
            return true;
    }
}

/* In a kernel that does both halves, in place of moe_begin_receive. False if the slot's last round
 * has not been received. */
WB_DEVICE_FN bool moe_follows_send(const moe_call *call, moe_block block, moe_turn turn)
{
    const bool awaited = moe_is_next_round(block.scratch->received, turn);
    if (MOE_SELDOM(!awaited) && block.index == 0 && block.thread == 0)
        moe_fail(call, MOE_BAD_HANDLE, 0, 0);
    return awaited;
}

#endif
