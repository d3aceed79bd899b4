/* The start of a dispatch's send. It numbers the choices, and tells each rank how many rows it will
 * get and where to find them. */
#ifndef WB_MOE_ANNOUNCE_H
#define WB_MOE_ANNOUNCE_H

#include "common/letters.h"
#include "rings/positions.h"
#include "rings/relays.h"
#include "rings/tasks.h"

/* The *stage* is the ring in which our tokens wait. A small batch stays there whole, so as in the
 * inboxes it is an outbox. Any other stage may be overwritten while a masked rank's puts are still
 * on their way, so a chunk from there is signalled only once it has landed. */
WB_DEVICE_FN uint64_t moe_stage_at(const moe_call *call, moe_turn turn, bool cautious)
{
    const moe_plan *plan = &call->plan;
    if (!moe_is_small(call))
        return plan->stage_at;
    return cautious ? moe_message_at(plan, turn, call->rank) + plan->tokens_at
                    : moe_outbox_at(plan, turn, false);
}

/* Tells each rank where it finds our tokens. */
WB_DEVICE_FN void moe_name_holders(const moe_call *call, moe_block block, moe_turn turn)
{
    FOR_THREADS (rank, call->plan.nranks, block) {
        const uint32_t holder = (uint32_t)moe_peer_of(call, rank)->holder;
        bool all = false;
        const uint64_t readers = call->relays && moe_rank_words(block)[rank] == MOE_QUEUED
                                     ? moe_readers_with(call, rank, &all)
                                     : 0;
        moe_letter *letter = moe_letter_to(call, block, turn, rank);
        if (letter) {
            letter->holder = holder;
            letter->readers[0] = (uint32_t)readers;
            letter->readers[1] = (uint32_t)(readers >> 32);
        }
        if (moe_fills_handle(call))
            moe_account_of(call, rank)->relay =
                all && moe_count_bits(readers) > 1 ? holder : MOE_NOBODY;
    }
}

/* A letter in a box is its own signal, so the rest of the send skips that rank. */
MOE_RARE_FN void moe_box_letter(const moe_call *call, moe_block block, moe_turn turn, uint32_t rank)
{
    const uint32_t keeper = moe_box_keeper(call, call->rank, rank);
    const moe_transfer put = moe_letter_put(call, block, turn, rank);
    moe_letter *letter = (moe_letter *)(call->base + put.from);
    letter->digest = moe_copy_letter(letter, letter, put.bytes);
    moe_rank_words(block)[rank] = MOE_SKIPPED;
    const uint64_t to = moe_box_at(call, call->rank, rank) + sizeof(moe_peer) +
                        turn.side * call->plan.box_letter_bytes;
    if (wb_put(moe_link(call, keeper), wb_at(call->buffer, to), wb_at(call->buffer, put.from),
               put.bytes, WB_THREAD) != WB_OK ||
        (block.scratch->cautious && !moe_await_flush(call, keeper, 0)))
        moe_give_up(call, rank);
}

WB_DEVICE_FN void moe_announce(const moe_call *call, moe_block block)
{
    const wb_moe_dispatch_args *args = &call->dispatch;
    const bool replays = args->flags & WB_MOE_REPLAY;
    const bool usable = !replays || (moe_handle_is_filled(call) &&
                                     moe_handle_has_batch(call, args->tokens, args->top_k));
    MOE_ROLLED
    for (uint32_t segment = moe_warp(block); usable && segment < call->segments;
         segment += moe_warps(block))
        moe_count_segment(call, block, segment);
    if (block.count > 1 && !moe_is_last_block(call, block))
        return;
    block = moe_alone(block);
    const moe_turn turn = moe_begin_send(call, block, MOE_DISPATCH);
    if (MOE_SELDOM(!usable)) {
        moe_refuse_handle(call, block);
        moe_pass_of(call)->exchange = 0;
        return;
    }
    moe_admit_next_kernel();
    moe_sum_segments(call, block);
    moe_choose_holders(call, block);

    const bool cautious = block.scratch->cautious;
    moe_header header = {call->terms, call->chunking, moe_exchange_of(turn),
                         moe_stage_at(call, turn, cautious)};
    header.terms.values[MOE_TERM_HANDLE] = replays ? (uint32_t)call->handle->origin : 0;
    moe_write_letters(call, block, turn, &header, moe_tallies_of(call, call->segments), NULL);
    moe_name_holders(call, block, turn);
    wb_scope_sync(WB_BLOCK);
    if (block.thread == 0) {
        moe_state_of(call)->sending = header;
        if (replays)
            call->handle->exchange[MOE_DISPATCH] = header.exchange + 1;
        else
            moe_begin_handle(call, header.exchange, true);
        call->handle->unconcluded = call->concludes_later ? MOE_DISPATCH + 1 : 0;
        moe_plan_pass(call, turn, call->chunking.chunks, 0, false);
    }
    FOR_THREADS (rank, block.any_queued ? call->plan.nranks : 0, block)
        if (moe_awaits_signal(call, block, rank) && MOE_SELDOM(moe_is_boxed(call, rank)))
            moe_box_letter(call, block, turn, rank);
        else if (moe_awaits_signal(call, block, rank))
            moe_put(call, moe_letter_put(call, block, turn, rank));
    if (moe_end_block(call, block, turn, 0))
        moe_signal_all_queued(call, block, turn, moe_stamp(turn), cautious);
}

#endif
