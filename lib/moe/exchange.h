/* What dispatch and combine share: numbering, credits and signals.
 *
 * Exchange n of a kind uses slot n % 2 for the round n / 2. A sender may write a peer's slot once
 * that peer has credited the round before. Nothing is ever cleared: all words only rise. */
#ifndef WB_MOE_EXCHANGE_H
#define WB_MOE_EXCHANGE_H

#include "waits.h"

/* A send's word for each rank is one of these, or else that rank's mapped buffer. */
enum { MOE_SKIPPED = 0, MOE_QUEUED = 1 };

typedef struct moe_turn {
    uint32_t slot, side; /* side: which of its kind's two slots */
    uint64_t round;
} moe_turn;

WB_DEVICE_FN moe_turn moe_turn_of(uint32_t kind, uint64_t exchange)
{
    const moe_turn turn = {kind * 2 + (uint32_t)(exchange % 2), (uint32_t)(exchange % 2),
                           exchange / 2};
    return turn;
}

WB_DEVICE_FN void moe_find_peers(const moe_call *call, moe_block block)
{
    FOR_THREADS (rank, call->plan.nranks, block)
        moe_peer_of(call, rank)->mapped =
            (char *)wb_peer_ptr(moe_link(call, rank), wb_at(call->buffer, 0));
}

/* A receive's slot is free once its kernel has ended, so the next kernel says so. That spares every
 * receive a meeting of its blocks, and comes before the next kernel waits for anything. */
WB_DEVICE_FN void moe_return_credits(const moe_call *call, moe_block block)
{
    moe_state *state = moe_state_of(call);
    if (block.index != 0 || block.thread / MOE_WARP != MOE_BLOCK_WARPS - 1)
        return;
    uint32_t owed = 0;
    const uint32_t first_rank = moe_min(block.thread % MOE_WARP, call->plan.nranks - 1);
    moe_prefetch(moe_peer_of(call, first_rank));
    const uint32_t first_masked = wb_load32(moe_mask_of(call, first_rank)); /* leaves with these: */
    for (uint32_t slot = 0; slot < MOE_SLOTS; slot++)
        owed |= (uint32_t)(state->received[slot] != state->credited[slot]) << slot;
    wb_scope_sync(WB_WARP);
    MOE_ROLLED
    for (; owed; owed &= owed - 1) {
        const uint32_t slot = moe_lowest_bit(owed);
        const uint64_t rounds = state->received[slot],
                       offset = MOE_PEER_FIELD(call->plan, call->rank, credit) + slot * 8;
        FOR_LANES (rank, call->plan.nranks, block) {
            char *mapped = moe_peer_of(call, rank)->mapped;
            if (wb_load32(moe_mask_of(call, rank)))
                continue;
            if (mapped) /* the kernel boundary has ordered the slot's reads */
                wb_store64(mapped + offset, rounds);
            else if (block.any_queued)
                moe_put_word(call, rank, offset, rounds);
        }
        if (block.thread % MOE_WARP == 0)
            state->credited[slot] = rounds;
    }
    /* A rank that the caller has masked does not know yet. */
    if (first_masked || call->plan.nranks > MOE_WARP)
        FOR_LANES (rank, call->plan.nranks, block)
            if (wb_load32(moe_mask_of(call, rank)))
                moe_flush_and_tell(call, rank);
}

WB_DEVICE_FN uint64_t moe_share_of(moe_block block)
{
    return block.index == 0 ? MOE_WHOLE - (block.count - 1) : 1;
}

/* By the first warp, whose loads all leave together. */
WB_DEVICE_FN void moe_find_room(const moe_call *call, moe_block block, uint32_t kind)
{
    uint64_t ticket = block.thread == 0 ? wb_rank_fetch_add(&moe_state_of(call)->tickets[kind],
                                                            moe_share_of(block))
                                        : 0;
    MOE_ROLLED
    for (uint32_t first = 0; first < call->plan.nranks; first += MOE_WARP) {
        const uint32_t rank = moe_min(first + block.thread, call->plan.nranks - 1);
        const moe_peer *peer = moe_peer_of(call, rank);
        const uint64_t even = wb_load64(&peer->credit[2 * kind]),
                       odd = wb_load64(&peer->credit[2 * kind + 1]);
        const uint32_t masked = wb_load32(moe_mask_of(call, rank)),
                       has_masked_us = wb_load32(&peer->has_masked_us);
        const char *mapped = peer->mapped;
        ticket = (uint64_t)moe_warp_take((uint32_t)(ticket >> 32), 0) << 32 |
                 moe_warp_take((uint32_t)ticket, 0);
        const moe_turn turn = moe_turn_of(kind, ticket / MOE_WHOLE);
        if (rank != first + block.thread)
            continue;
        const bool has_room =
            !masked && ((!has_masked_us && (turn.side ? odd : even) >= turn.round) ||
                        moe_await_credit(call, rank, turn.slot, turn.round, block.index == 0));
        moe_rank_words(block)[rank] = !has_room ? (uint64_t)MOE_SKIPPED
                                      : mapped  ? (uint64_t)mapped
                                                : (uint64_t)MOE_QUEUED;
        if (has_room && mapped) /* so that the last store does not have to look its page up */
            moe_prefetch(mapped + MOE_PEER_FIELD(call->plan, call->rank, arrivals));
    }
    wb_acquire_system(); /* or our stores could overtake the reads that a credit ends */
    if (block.thread == 0)
        block.scratch->exchange = ticket / MOE_WHOLE;
}

/* Numbers this send, and fills the ranks' words once they have room. Synchronises the block. */
WB_DEVICE_FN moe_turn moe_begin_send(const moe_call *call, moe_block block, uint32_t kind)
{
    moe_return_credits(call, block);
    if (block.thread < MOE_WARP)
        moe_find_room(call, block, kind);
    wb_scope_sync(WB_BLOCK);
    return moe_turn_of(kind, block.scratch->exchange);
}

/* Tells mapped ranks that this block's stores are done. Returns true in the block that ends last,
 * if there are queued ranks: it speaks for all, so that each of those gets one signal. */
WB_DEVICE_FN bool moe_end_block(const moe_call *call, moe_block block, moe_turn turn)
{
    wb_scope_sync(WB_BLOCK);
    FOR_THREADS (rank, call->plan.nranks, block) {
        const uint64_t mapped = moe_rank_words(block)[rank];
        if (mapped > MOE_QUEUED) {
            wb_release_system(); /* or the rank could count us in and read old rows */
            wb_atomic_add64((char *)mapped + MOE_PEER_FIELD(call->plan, call->rank, arrivals) +
                                turn.slot * 8,
                            moe_share_of(block));
        }
    }
    if (!block.any_queued)
        return false;
    if (block.thread == 0) {
        wb_release_rank(); /* this block's puts come before its count... */
        const uint64_t before =
            wb_rank_fetch_add(&moe_state_of(call)->finished_blocks, moe_share_of(block));
        block.scratch->is_last_block = (before + moe_share_of(block)) % MOE_WHOLE == 0;
        wb_acquire_rank(); /* ...and all of them before the last block's signals */
    }
    wb_scope_sync(WB_BLOCK);
    return block.scratch->is_last_block;
}

/* Another block may have masked it, and left out its share of the data. */
WB_DEVICE_FN bool moe_awaits_signal(const moe_call *call, moe_block block, uint32_t rank)
{
    return moe_rank_words(block)[rank] == MOE_QUEUED && !wb_load32(moe_mask_of(call, rank));
}

MOE_RARE_FN void moe_signal_queued(const moe_call *call, uint32_t rank, uint32_t slot)
{
    if (wb_signal(moe_link(call, rank), moe_arrival_signal(call, call->rank, slot), WB_ADD,
                  MOE_WHOLE) != WB_OK)
        wb_store32(moe_mask_of(call, rank), 1);
}

/* False, in every thread, if the handle is not from a send of ours. */
WB_DEVICE_FN bool moe_begin_receive(const moe_call *call, moe_block block, uint32_t kind,
                                    moe_turn *turn)
{
    const uint64_t owner = call->handle->owner, exchange = call->handle->exchange[kind];
    if (block.thread < call->plan.nranks) { /* what the wait will need, meanwhile */
        moe_prefetch(moe_peer_of(call, block.thread)->arrivals);
        moe_prefetch(moe_mask_of(call, block.thread));
    }
    moe_return_credits(call, block);
    *turn = moe_turn_of(kind, exchange - 1);
    const bool sent = owner == (uint64_t)call->buffer && exchange != 0;
    if (!sent && block.index == 0 && block.thread == 0)
        moe_fail(call, MOE_BAD_HANDLE, 0, 0);
    return sent;
}

/* Every block asks, and all get the same answer. */
WB_DEVICE_FN bool moe_has_arrived(const moe_call *call, moe_block block, uint32_t rank,
                                  moe_turn turn)
{
    const uint64_t wanted = (turn.round + 1) * MOE_WHOLE;
    const uint32_t masked = wb_load32(moe_mask_of(call, rank));
    const uint64_t arrivals = wb_load64(&moe_peer_of(call, rank)->arrivals[turn.slot]);
    const bool arrived =
        !masked && ((arrivals >= wanted && arrivals < MOE_GIVEN_UP) ||
                    moe_await_arrival(call, rank, turn.slot, wanted, block.index == 0));
    wb_acquire_system(); /* or rows could be read from lines older than the arrival */
    return arrived;
}

/* Once the ranks' words say who has arrived. Synchronises the block. */
WB_DEVICE_FN void moe_take_round(const moe_call *call, moe_block block, moe_turn turn)
{
    wb_scope_sync(WB_BLOCK);
    if (block.index == 0 && block.thread == MOE_BLOCK_THREADS - 1 &&
        moe_state_of(call)->received[turn.slot] <= turn.round)
        moe_state_of(call)->received[turn.slot] = turn.round + 1;
}

#endif
