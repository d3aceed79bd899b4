/* The start and the end of a kernel that runs tasks. cells.h explains them. */
#ifndef WB_MOE_TASKS_H
#define WB_MOE_TASKS_H

#include "rings/cells.h"

/* The block that starts first sets up the pass, while the others wait. So no block waits for one
 * that has yet to start, and a kernel needs no more than one SM. */
WB_DEVICE_FN bool moe_is_first_block(const moe_call *call, moe_block block)
{
    bool is_first = false;
    if (block.thread == 0) {
        moe_state *state = moe_state_of(call);
        const uint64_t ticket = wb_rank_fetch_add(&state->started, moe_share_of(block));
        is_first = ticket % MOE_WHOLE == 0;
        /* This needs no deadline, since the first block's waits have theirs. */
        while (!is_first && wb_rank_load(&state->set_up) <= ticket / MOE_WHOLE)
            wb_pause(1, false);
        wb_acquire_rank(); /* orders the set-up before this block's use of it */
    }
    return moe_block_any(is_first);
}

/* Ranks are silent between passes, which must not count against them. Synchronises the block. */
WB_DEVICE_FN void moe_listen_anew(const moe_call *call, moe_block block)
{
    FOR_THREADS (rank, call->plan.nranks, block) {
        moe_peer *peer = moe_peer_of(call, rank);
        peer->heard = wb_load64(&peer->heartbeat);
        peer->heard_at = wb_clock_ns();
    }
    wb_scope_sync(WB_BLOCK);
}

WB_DEVICE_FN void moe_let_others_start(const moe_call *call, moe_block block)
{
    moe_listen_anew(call, block);
    if (block.thread == 0) {
        wb_release_rank(); /* orders the set-up before the word that the other blocks wait for */
        wb_rank_fetch_add(&moe_state_of(call)->set_up, 1);
    }
}

/* One thread of the first block calls it. */
WB_DEVICE_FN void moe_plan_pass(const moe_call *call, moe_turn turn, uint32_t steps,
                                uint32_t relayed, bool spoilt)
{
    const moe_pass pass = {0, 0, wb_clock_ns(), moe_exchange_of(turn) + 1, steps, relayed, spoilt};
    *moe_pass_of(call) = pass;
}

/* The first of `count` tasks that are now the calling warp's, to be run in order. */
WB_DEVICE_FN uint64_t moe_draw_tasks(const moe_call *call, moe_block block, uint32_t count)
{
    wb_scope_sync(WB_WARP); /* the last task is done with the warp's desk */
    const uint64_t first =
        moe_lane(block) == 0 ? wb_rank_fetch_add(&moe_pass_of(call)->next_task, count) : 0;
    if (moe_lane(block) == 0)
        moe_beat(call);
    return moe_warp_take64(first, 0);
}

/* Ends an exchange. If mapped ranks read our x in place, it waits for them, since the caller may
 * overwrite x next. */
WB_DEVICE_FN void moe_end_pass(const moe_call *call, moe_block block, moe_turn turn)
{
    const uint64_t done = moe_exchange_of(turn) + 1;
    wb_scope_sync(WB_BLOCK);
    if (block.thread == 0) {
        wb_release_system(); /* orders our loads from peers before the word that frees them */
        wb_store64(&moe_state_of(call)->done[turn.slot], done);
    }
    FOR_THREADS (rank, call->plan.nranks, block) {
        const moe_state *its = (const moe_state *)moe_peer_of(call, rank)->mapped;
        if (call->x_buffer && its && rank != call->rank) {
            const moe_need need = {&its->done[turn.slot], done, rank, 0, MOE_NOBODY};
            moe_await(call, turn, need);
            wb_acquire_system(); /* orders the reader's loads before the caller's stores to x */
        }
        if (MOE_SELDOM(moe_is_masked(call, rank)))
            moe_may_leave_out(call, block, rank);
    }
}

#endif
