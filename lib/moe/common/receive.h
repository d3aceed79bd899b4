/* The start of every receive: whether it is due, and the wait for each rank. exchange.h has the
 * protocol. */
#ifndef WB_MOE_RECEIVE_H
#define WB_MOE_RECEIVE_H

#include "common/send.h"

/* The low bits of the rounds received. These are plain loads, so that the L1 cache serves all
 * warps. Other blocks may add their shares meanwhile, but a sum cannot reach the next round without
 * this block's. */
WB_DEVICE_FN moe_rounds moe_rounds_received(const moe_call *call, uint32_t kind)
{
    const uint64_t *received = &moe_state_of(call)->received[2 * kind];
    const moe_rounds rounds = {(uint32_t)(received[0] / MOE_WHOLE),
                               (uint32_t)(received[1] / MOE_WHOLE)};
    return rounds;
}

WB_DEVICE_FN bool moe_is_next_round(moe_rounds received, moe_turn turn)
{
    return (turn.side ? received.odd : received.even) == (uint32_t)turn.round;
}

/* False, in every thread, unless the handle names a send of ours that is not yet received. */
WB_DEVICE_FN bool moe_begin_receive(const moe_call *call, moe_block block, uint32_t kind,
                                    moe_turn *turn)
{
    const uint64_t exchange = call->handle->exchange[kind];
    const moe_rounds received = moe_rounds_received(call, kind);
    const bool current = moe_handle_is_current(call);
    if (block.thread < call->plan.nranks) { /* fetches what the wait will read */
        moe_prefetch(moe_peer_of(call, block.thread)->arrivals);
        moe_prefetch(moe_mask_of(call, block.thread));
    }
    moe_return_credits(call, block);
    *turn = moe_turn_of(kind, exchange - 1);
    const bool awaited = current & (exchange != 0) & moe_is_next_round(received, *turn);
    if (MOE_SELDOM(!awaited) && block.index == 0 && block.thread == 0)
        moe_fail(call, MOE_BAD_HANDLE, 0, 0);
    return awaited;
}

/* Waits for `rank`'s rows; false if it is masked. All blocks of a receive get the same answer. */
WB_DEVICE_FN bool moe_has_arrived(const moe_call *call, moe_block block, uint32_t rank,
                                  moe_turn turn)
{
    const uint64_t wanted = (turn.round + 1) * MOE_WHOLE;
    const uint32_t masked = wb_load32(moe_mask_of(call, rank));
    const moe_peer *peer = moe_peer_of(call, rank);
    uint64_t arrivals = wb_load64(&peer->arrivals[turn.slot]);
    const bool queued = block.any_queued && !peer->mapped;
    MOE_ROLLED
    for (uint32_t polls = call->wait_ns || (queued && moe_is_boxed(call, rank)) ? 1
                                                                                : MOE_EAGER_POLLS;
         arrivals < wanted && !masked && polls; polls--)
        arrivals =
            queued ? moe_settle_arrival(
                         call, rank, turn.slot, wanted, arrivals,
                         moe_read_signal(call, moe_arrival_signal(call, rank, turn.slot)), false)
                   : wb_load64(&peer->arrivals[turn.slot]);
    const bool arrived =
        !masked && ((arrivals >= wanted && arrivals < MOE_GIVEN_UP) ||
                    moe_await_arrival(call, rank, turn.slot, wanted, block.index == 0));
    wb_acquire_system(); /* orders the arrival before our reads of the rows */
    return arrived;
}

/* Adds this block's share to the received rounds. The block must have synchronised since
 * moe_begin_receive, or one of its threads could take the round for received already. */
WB_DEVICE_FN void moe_take_round(const moe_call *call, moe_block block, moe_turn turn)
{
    if (block.thread == MOE_BLOCK_THREADS - 1)
        wb_rank_fetch_add(&moe_state_of(call)->received[turn.slot], moe_share_of(block));
}

#endif
