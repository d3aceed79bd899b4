/* The start of a dispatch's send. It numbers the choices, and tells each rank how many rows it will
 * get and where to find them. */
#ifndef WB_MOE_ANNOUNCE_H
#define WB_MOE_ANNOUNCE_H

#include "rings/positions.h"
#include "rings/relays.h"
#include "rings/tasks.h"

/* Whether the dispatch writes the routing into its handle. */
WB_DEVICE_FN bool moe_fills_handle(const moe_call *call)
{
    return !(call->dispatch.flags & (WB_MOE_REPLAY | MOE_ONLY_COUNTS));
}

/* The *stage* is the ring in which our tokens wait. A small batch stays there whole, so as in the
 * inboxes it is an outbox. Any other stage may be overwritten while a masked rank's puts are still
 * on their way, so a chunk from there is signalled only once it has landed. */
WB_DEVICE_FN uint64_t moe_stage_at(const moe_call *call, moe_turn turn, bool cautious)
{
    const moe_plan *plan = &call->plan;
    if (!moe_is_small(call))
        return plan->stage_at;
    return (cautious ? moe_message_at(plan, turn, call->rank) : moe_outbox_at(plan, turn, false)) +
           plan->tokens_at;
}

WB_DEVICE_FN uint32_t moe_letter_bytes(const moe_call *call)
{
    return (uint32_t)sizeof(moe_letter) + 4 * call->local_experts;
}

/* Where we write the letter to `rank` and its counts; NULL if it is masked. */
WB_DEVICE_FN moe_letter *moe_letter_to(const moe_call *call, moe_block block, moe_turn turn,
                                       uint32_t rank)
{
    const moe_plan *plan = &call->plan;
    const uint64_t route = moe_rank_words(block)[rank];
    if (route == MOE_QUEUED)
        return (moe_letter *)(call->base + moe_outbox_at(plan, turn, block.scratch->cautious) +
                              plan->all_counts_at + rank * moe_letter_bytes(call));
    return route == MOE_SKIPPED
               ? NULL
               : (moe_letter *)((char *)route + moe_message_at(plan, turn, call->rank) +
                                plan->counts_at);
}

WB_DEVICE_FN void moe_write_letters(const moe_call *call, moe_block block, moe_turn turn,
                                    const moe_header *header)
{
    const moe_plan *plan = &call->plan;
    const uint32_t *totals = moe_tallies_of(call, call->segments);
    FOR_THREADS (expert, call->shape.experts, block) {
        const uint32_t rank = moe_rank_of(call, expert);
        moe_letter *letter = moe_letter_to(call, block, turn, rank);
        if (letter)
            ((uint32_t *)(letter + 1))[expert - rank * call->local_experts] = totals[expert];
    }
    FOR_THREADS (rank, plan->nranks, block) {
        const uint64_t route = moe_rank_words(block)[rank];
        bool all = false;
        const uint64_t readers =
            call->relays && route == MOE_QUEUED ? moe_readers_with(call, rank, &all) : 0;
        const moe_letter letter = {(uint32_t)moe_peer_of(call, rank)->holder,
                                   totals[moe_column(call, MOE_RANK_TOKENS, rank)],
                                   totals[moe_column(call, MOE_RANK_CHOICES, rank)],
                                   {(uint32_t)readers, (uint32_t)(readers >> 32)}};
        if (route != MOE_SKIPPED)
            *moe_letter_to(call, block, turn, rank) = letter;
        if (route > MOE_QUEUED)
            *(moe_header *)((char *)route + moe_message_at(plan, turn, call->rank)) = *header;
        if (moe_fills_handle(call))
            moe_account_of(call, rank)->relay =
                all && moe_count_bits(readers) > 1 ? letter.holder : MOE_NOBODY;
    }
}

WB_DEVICE_FN void moe_put_letters(const moe_call *call, moe_block block, moe_turn turn)
{
    const moe_plan *plan = &call->plan;
    const bool cautious = block.scratch->cautious;
    const uint64_t to = moe_message_at(plan, turn, call->rank),
                   from = moe_outbox_at(plan, turn, cautious), bytes = moe_letter_bytes(call);
    FOR_THREADS (rank, plan->nranks, block) {
        if (!moe_awaits_signal(call, block, rank))
            continue;
        moe_put(call, rank, to, from, sizeof(moe_header));
        moe_put(call, rank, to + plan->counts_at, from + plan->all_counts_at + rank * bytes, bytes);
        moe_signal_queued(call, rank, turn.slot, moe_stamp(turn), cautious);
    }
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
    moe_sum_segments(call, block);
    moe_choose_holders(call, block);

    const bool cautious = block.scratch->cautious;
    moe_header header = {call->terms, call->chunking, moe_exchange_of(turn),
                         moe_stage_at(call, turn, cautious)};
    header.terms.values[MOE_TERM_HANDLE] = replays ? (uint32_t)call->handle->origin : 0;
    moe_write_letters(call, block, turn, &header);
    wb_scope_sync(WB_BLOCK);
    if (block.thread == 0) {
        moe_state_of(call)->sending = header;
        if (block.any_queued)
            *(moe_header *)(call->base + moe_outbox_at(&call->plan, turn, cautious)) = header;
        if (replays)
            call->handle->exchange[MOE_DISPATCH] = header.exchange + 1;
        else
            moe_begin_handle(call, header.exchange, true);
        call->handle->unconcluded = call->concludes_later ? MOE_DISPATCH + 1 : 0;
        moe_plan_pass(call, turn, call->chunking.chunks, 0, false);
    }
    if (moe_end_block(call, block, turn, 0))
        moe_put_letters(call, block, turn);
}

#endif
