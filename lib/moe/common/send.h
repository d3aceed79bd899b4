/* The start and the end of every send: credits, the ticket, arrivals and signals. exchange.h has
 * the protocol. */
#ifndef WB_MOE_SEND_H
#define WB_MOE_SEND_H

#include "common/exchange.h"

/* In a send, moe_rank_words() holds for each rank one of these, or else the address of that rank's
 * mapped buffer. */
enum { MOE_SKIPPED = 0, MOE_QUEUED = 1 };

/* Tells the peers which slots this rank has finished reading. A slot is free only when all blocks
 * of its receive have ended, so the next kernel does this, before it waits for anything. One warp
 * works. */
WB_DEVICE_FN void moe_return_credits(const moe_call *call, moe_block block)
{
    moe_state *state = moe_state_of(call);
    if (block.index != 0 || block.thread / MOE_WARP != MOE_BLOCK_WARPS - 1)
        return;
    uint32_t owed = 0;
    const uint32_t first_rank = moe_min(block.thread % MOE_WARP, call->plan.nranks - 1);
    moe_prefetch(moe_peer_of(call, first_rank));
    const uint32_t first_masked =
        wb_load32(moe_mask_of(call, first_rank)); /* issued early, to overlap the loads below */
    for (uint32_t slot = 0; slot < MOE_SLOTS; slot++)
        owed |= (uint32_t)(state->received[slot] / MOE_WHOLE != state->credited[slot]) << slot;
    const uint64_t moved = state->spares_used ? MOE_HAS_MOVED_PLACES : 0;
    wb_scope_sync(WB_WARP);
    MOE_ROLLED
    for (; owed; owed &= owed - 1) {
        const uint32_t slot = moe_lowest_bit(owed);
        const uint64_t rounds = state->received[slot] / MOE_WHOLE,
                       offset = MOE_PEER_FIELD(call->plan, call->rank, credit) + slot * 8;
        FOR_LANES (rank, call->plan.nranks, block) {
            char *mapped = moe_peer_of(call, rank)->mapped;
            if (wb_load32(moe_mask_of(call, rank)))
                continue;
            if (mapped) /* no fence: the receive's reads ended with its kernel */
                wb_store64(mapped + offset, 2 * rounds + moved);
            else if (block.any_queued)
                moe_put_word(call, rank, offset, 2 * rounds + moved);
        }
        if (block.thread % MOE_WARP == 0)
            state->credited[slot] = rounds;
    }
    /* A rank that the caller has masked has not been told yet. */
    if (first_masked || call->plan.nranks > MOE_WARP)
        FOR_LANES (rank, call->plan.nranks, block)
            if (wb_load32(moe_mask_of(call, rank)))
                moe_tell(call, rank);
}

/* A masked rank that may still read an outbox, or be put rows from it, makes a send cautious. */
WB_DEVICE_FN bool moe_holds_outbox(uint32_t kind, bool mapped)
{
    return !mapped || kind == MOE_DISPATCH;
}

/* Adds the block's share to the tickets, and looks for each rank's credit. The first warp calls it,
 * with a lane for each rank. It loads both sides' credits, so that those loads need not wait for
 * the ticket. */
WB_DEVICE_FN void moe_find_room(const moe_call *call, moe_block block, uint32_t kind)
{
    uint64_t ticket = block.thread == 0 ? wb_rank_fetch_add(&moe_state_of(call)->tickets[kind],
                                                            moe_share_of(block))
                                        : 0;
    bool cautious = false, must_wait = false;
    MOE_ROLLED
    for (uint32_t first = 0; first < call->plan.nranks; first += MOE_WARP) {
        const uint32_t rank = moe_min(first + block.thread, call->plan.nranks - 1);
        const moe_peer *peer = moe_peer_of(call, rank);
        const uint64_t even = wb_load64(&peer->credit[2 * kind]),
                       odd = wb_load64(&peer->credit[2 * kind + 1]);
        const bool masked = moe_is_masked(call, rank),
                   has_masked_us = moe_has_masked_us(call, rank);
        const char *mapped = peer->mapped;
        ticket = moe_warp_take64(ticket, 0);
        const moe_turn turn = moe_turn_of(kind, ticket / MOE_WHOLE);
        if (rank != first + block.thread)
            continue;
        const uint64_t credit = turn.side ? odd : even;
        must_wait |= !masked && (has_masked_us || credit / 2 < turn.round);
        cautious |= masked && moe_holds_outbox(kind, mapped);
        moe_counters(&call->plan, block)[rank] = credit & MOE_HAS_MOVED_PLACES;
        moe_rank_words(block)[rank] = masked   ? (uint64_t)MOE_SKIPPED
                                      : mapped ? (uint64_t)mapped
                                               : (uint64_t)MOE_QUEUED;
        if (!masked && mapped) /* warms the TLB for the arrival, which ends the send */
            moe_prefetch(mapped + MOE_PEER_FIELD(call->plan, call->rank, arrivals));
    }
    wb_acquire_system(); /* orders the credit before our stores into the slot */
    cautious = moe_warp_ballot(cautious);
    must_wait = moe_warp_ballot(must_wait);
    if (block.thread == 0) {
        block.scratch->exchange = ticket / MOE_WHOLE;
        block.scratch->cautious = cautious;
        block.scratch->must_wait = must_wait;
    }
}

/* Returns credits, and numbers this send. It fills moe_rank_words(), and moe_counters() for
 * inbox/places.h, but they hold only after moe_ensure_room. The other warps go on meanwhile. */
WB_DEVICE_FN void moe_take_ticket(const moe_call *call, moe_block block, uint32_t kind)
{
    moe_return_credits(call, block);
    if (block.thread < MOE_WARP)
        moe_find_room(call, block, kind);
}

/* Once the block has synchronised after moe_take_ticket. */
WB_DEVICE_FN moe_turn moe_turn_of_send(moe_block block, uint32_t kind)
{
    return moe_turn_of(kind, block.scratch->exchange);
}

MOE_RARE_FN void moe_await_credits(const moe_call *call, moe_block block, moe_turn turn)
{
    bool cautious = block.scratch->cautious;
    FOR_THREADS (rank, call->plan.nranks, block) {
        uint64_t *route = &moe_rank_words(block)[rank];
        const uint64_t *credit = &moe_peer_of(call, rank)->credit[turn.slot];
        if (*route != MOE_SKIPPED &&
            (moe_has_masked_us(call, rank) || wb_load64(credit) / 2 < turn.round) &&
            !moe_await_word(call, rank, turn.slot, credit, 2 * turn.round,
                            moe_begin_wait(call, rank, block.index == 0))) {
            cautious |= moe_holds_outbox(turn.slot / 2, *route != MOE_QUEUED);
            *route = MOE_SKIPPED;
        }
        moe_counters(&call->plan, block)[rank] = wb_load64(credit) & MOE_HAS_MOVED_PLACES;
        wb_acquire_system(); /* orders the credit before our stores into the slot */
    }
    cautious = moe_block_any(cautious);
    if (block.thread == 0) {
        block.scratch->cautious = cautious;
        block.scratch->must_wait = false;
    }
    wb_scope_sync(WB_BLOCK);
}

/* Waits for the credits that moe_take_ticket did not find, or masks their ranks. */
WB_DEVICE_FN void moe_ensure_room(const moe_call *call, moe_block block, moe_turn turn)
{
    if (MOE_SELDOM(block.scratch->must_wait))
        moe_await_credits(call, block, turn);
}

/* Begins a send that is the work of one block. */
WB_DEVICE_FN moe_turn moe_begin_send(const moe_call *call, moe_block block, uint32_t kind)
{
    moe_take_ticket(call, block, kind);
    wb_scope_sync(WB_BLOCK);
    const moe_turn turn = moe_turn_of_send(block, kind);
    moe_ensure_room(call, block, turn);
    return turn;
}

/* Counts this block as ended, and says in the scratch whether it is the last. Blocks can disagree
 * on whether a rank is masked, so it also counts those that were cautious. One thread calls it. */
WB_DEVICE_FN void moe_count_block(const moe_call *call, moe_block block)
{
    uint64_t *finished = &moe_state_of(call)->finished_blocks, before = 0;
    const uint64_t own = (uint64_t)block.scratch->cautious << 32 | moe_share_of(block);
    if (block.count > 1) {
        wb_release_rank(); /* this block's puts come before its count... */
        before = wb_rank_fetch_add(finished, own);
        wb_acquire_rank(); /* ...and all of them before the last block's signals */
    }
    const uint64_t all = before + own;
    if ((uint32_t)all == MOE_WHOLE)
        wb_store64(finished, 0);
    block.scratch->is_last = (uint32_t)all == MOE_WHOLE;
    block.scratch->any_cautious = (uint32_t)(all >> 32);
}

/* Announces this block's stores to the mapped ranks, behind a fence in its first thread at least.
 * With queued ranks it returns true in the block that ends last, which then signals them for all.
 */
WB_DEVICE_FN bool moe_end_block(const moe_call *call, moe_block block, moe_turn turn,
                                uint64_t stamp)
{
    wb_scope_sync(WB_BLOCK);
    if (block.any_queued) {
        if (block.thread == 0)
            moe_count_block(call, block);
        wb_scope_sync(WB_BLOCK);
    }
    FOR_THREADS (rank, call->plan.nranks, block) {
        const uint64_t mapped = moe_rank_words(block)[rank];
        moe_peer *ours = mapped > MOE_QUEUED ? moe_our_words_at(call, (char *)mapped) : NULL;
        if (ours && turn.slot / 2 == MOE_COMBINE && block.index == 0)
            wb_store64(&ours->stamps[turn.side], moe_stamp_for(call, rank, stamp));
        wb_release_system(); /* orders this block's rows before its arrival */
        if (ours)
            wb_atomic_add64(&ours->arrivals[turn.slot], moe_share_of(block));
    }
    return block.any_queued && block.scratch->is_last;
}

/* Whether `rank` is queued and still takes part. It reads the mask afresh, since another block may
 * have masked the rank and left out its own rows. */
WB_DEVICE_FN bool moe_awaits_signal(const moe_call *call, moe_block block, uint32_t rank)
{
    return moe_rank_words(block)[rank] == MOE_QUEUED && !wb_load32(moe_mask_of(call, rank));
}

/* The send's last block calls this, after all puts to that rank. */
MOE_RARE_FN void moe_signal_queued(const moe_call *call, uint32_t rank, uint32_t slot,
                                   uint64_t stamp, bool cautious)
{
    if (cautious && !moe_await_flush(call, rank, 0))
        return;
    if (wb_signal(moe_link(call, rank), moe_arrival_signal(call, call->rank, slot), WB_SET,
                  moe_stamp_for(call, rank, stamp)) != WB_OK)
        moe_give_up(call, rank);
}

/* After moe_end_block has returned true. The last warps do it, while the first is at its fence. */
WB_DEVICE_FN void moe_signal_all_queued(const moe_call *call, moe_block block, moe_turn turn,
                                        uint64_t stamp, bool cautious)
{
    FOR_THREADS (rank, call->plan.nranks, moe_from_the_end(block))
        if (moe_awaits_signal(call, block, rank))
            moe_signal_queued(call, rank, turn.slot, stamp, cautious);
}

#endif
