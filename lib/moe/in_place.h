/* A combine by rank within one node, from the caller's symmetric buffer. Nothing is copied: each
 * rank *offers* its rows where they lie, the tokens' ranks sum them from there, and it ends once
 * they have said so. The sums are those of inbox/sums.h.
 *
 * A rank does not wait for a reader that it has masked. So a reader checks after reading that it is
 * still not masked there, and otherwise sums again without that rank. */
#ifndef WB_MOE_IN_PLACE_H
#define WB_MOE_IN_PLACE_H

#include "common/conclude.h"
#include "inbox/parts.h"
#include "inbox/sums.h"

/* For moe_intake. They follow the lists. */
WB_DEVICE_FN const char **moe_offers_in(const moe_call *call, moe_block block)
{
    return (const char **)((moe_list *)moe_workspace(&call->plan, block) + MOE_BLOCK_WARPS);
}

/* Each rank's first row of x. */
WB_DEVICE_FN uint32_t *moe_first_rows(const moe_call *call, moe_block block)
{
    return (uint32_t *)(moe_offers_in(call, block) + call->plan.nranks);
}

/* Reads the handle while the first warp takes the ticket, and leaves the stamp in the scratch, or 0
 * if the handle is bad. Synchronises the block. */
WB_DEVICE_FN void moe_prepare_offers(const moe_call *call, moe_block block)
{
    if (block.thread / MOE_WARP == 1 % MOE_BLOCK_WARPS) {
        FOR_LANES (rank, call->plan.nranks, block)
            moe_prefetch(moe_sender_range(call, moe_table_of(call), rank, MOE_ITS_TOKENS));
        const bool usable = moe_handle_is_filled(call) & moe_fits_handle(call);
        const uint64_t stamp =
            moe_combine_stamp_of(call) | MOE_STAMP_IN_PLACE | call->handle->flaws;
        FOR_LANES (rank, usable ? call->plan.nranks : 0, block)
            moe_first_rows(call, block)[rank] =
                moe_sender_range(call, moe_table_of(call), rank, MOE_ITS_TOKENS)->first;
        if (moe_lane(block) == 0)
            block.scratch->stamp = usable ? stamp : 0;
    }
    wb_scope_sync(WB_BLOCK);
}

WB_DEVICE_FN void moe_offer_rows(const moe_call *call, moe_block part)
{
    if (!moe_may_send_part(call, part, MOE_COMBINE))
        return;
    const moe_turn turn = moe_turn_of_send(part, MOE_COMBINE);
    FOR_THREADS (rank, call->plan.nranks, part) {
        const uint64_t mapped = moe_rank_words(part)[rank];
        const moe_offer offer = {call->x_number,
                                 call->x_at +
                                     (uint64_t)moe_first_rows(call, part)[rank] * call->row_bytes};
        if (mapped != MOE_SKIPPED)
            moe_our_words_at(call, (char *)mapped)->offers[turn.side] = offer;
    }
    if (part.thread == 0)
        call->handle->unconcluded = call->concludes_later ? MOE_COMBINE + 1 : 0;
    moe_end_block(call, part, turn, moe_stamp(turn) | part.scratch->stamp);
}

/* NULL if the rank's link has failed. */
WB_DEVICE_FN const char *moe_buffer_at(const moe_call *call, uint32_t rank)
{
    return (const char *)wb_peer_ptr(moe_link(call, rank), wb_at(call->x_buffer, 0));
}

/* Turns where each rank's buffer begins into where its rows for us do. An offer is of no use if it
 * names another buffer than ours, or if the link has failed. Either lasts, so the last block finds
 * all that any other did. */
WB_DEVICE_FN void moe_take_offers(const moe_call *call, moe_block block, moe_intake *intake)
{
    const char **offers = moe_offers_in(call, block);
    FOR_THREADS (rank, call->plan.nranks, block) {
        const moe_offer offer = moe_peer_of(call, rank)->offers[intake->turn.side];
        if (moe_rank_words(block)[rank] != MOE_WHOLE_ROWS)
            continue;
        if (MOE_SELDOM(!offers[rank] || offer.buffer != call->x_number))
            intake->damaged = intake->spoilt = true;
        else
            offers[rank] += offer.at;
    }
}

/* Our kernel ends only after every rank's blocks have run, so the next one must not take their SMs.
 * One warp looks whether all have started. */
WB_DEVICE_FN void moe_admit_next_if_all_run(const moe_call *call, moe_block block, moe_turn turn)
{
    bool lagging = false;
    FOR_LANES (rank, call->plan.nranks, block) {
        const moe_state *its = (const moe_state *)moe_peer_of(call, rank)->mapped;
        lagging |= moe_rank_words(block)[rank] > MOE_MISSING &&
                   wb_load64(&its->tickets[MOE_COMBINE]) / MOE_WHOLE <= moe_exchange_of(turn);
    }
    if (!moe_warp_ballot(lagging))
        moe_admit_next_kernel();
}

/* Masks each rank whose offer is of no use, or that has masked us since. True if there is any.
 * Synchronises the block. */
WB_DEVICE_FN bool moe_drop_stale_offers(const moe_call *call, moe_block block, moe_turn turn)
{
    bool dropped = false;
    FOR_THREADS (rank, call->plan.nranks, block) {
        if (moe_rank_words(block)[rank] != MOE_WHOLE_ROWS)
            continue;
        const uint64_t buffer = moe_peer_of(call, rank)->offers[turn.side].buffer;
        /* A test reads the link's state afresh, where a pointer may go by an old one. */
        const bool reachable = wb_test(moe_link(call, rank),
                                       moe_arrival_signal(call, rank, turn.slot), NULL) == WB_OK &&
                               moe_buffer_at(call, rank);
        if (!MOE_SELDOM(!reachable || moe_was_dropped_by(call, rank) || buffer != call->x_number))
            continue;
        if (buffer != call->x_number)
            moe_fail(call, MOE_OTHER_BUFFER, rank, buffer);
        moe_give_up(call, rank);
        moe_rank_words(block)[rank] =
            moe_may_leave_out(call, block, rank) ? MOE_LEFT_OUT : MOE_MISSING;
        dropped = true;
    }
    return moe_block_any(dropped);
}

/* A reader's batch may take any number of deadlines, for as long as it says that it is at work. */
MOE_RARE_FN void moe_await_reader(const moe_call *call, moe_block block, moe_turn turn,
                                  uint32_t rank)
{
    moe_wait wait = moe_begin_wait(call, rank, true);
    wait.restarts = ~0u;
    if (moe_await_word(call, rank, turn.slot, &moe_peer_of(call, rank)->has_read[turn.side],
                       turn.round + 1, wait))
        return;
    moe_may_leave_out(call, block, rank);
    wb_release_system(); /* orders the mask before the caller's stores to x */
}

/* Tells the ranks that we have read their rows, and waits until they have read ours. */
WB_DEVICE_FN void moe_end_offers(const moe_call *call, moe_block block, moe_turn turn)
{
    FOR_THREADS (rank, call->plan.nranks, block) {
        wb_release_system(); /* orders our loads, and our masks, before the word that frees x */
        if (!moe_is_masked(call, rank))
            wb_store64(
                &moe_our_words_at(call, moe_peer_of(call, rank)->mapped)->has_read[turn.side],
                turn.round + 1);
    }
    FOR_THREADS (rank, call->plan.nranks, block) {
        const uint64_t *has_read = &moe_peer_of(call, rank)->has_read[turn.side],
                       answer = moe_rank_words(block)[rank];
        bool done = answer != MOE_WHOLE_ROWS && answer != MOE_BAD_ROWS;
        MOE_ROLLED
        for (uint32_t polls = MOE_EAGER_POLLS; !done && polls; polls--)
            done = wb_load64(has_read) > turn.round;
        if (MOE_SELDOM(!done))
            moe_await_reader(call, block, turn, rank);
        wb_acquire_system(); /* orders the reader's loads before the caller's stores to x */
    }
}

/* Does all for the sums that needs no answer. The last warps find the buffers. */
WB_DEVICE_FN moe_walk moe_prepare_sums(const moe_call *call, moe_block block, moe_intake *intake,
                                       bool awaited)
{
    const char **offers = moe_offers_in(call, block);
    *intake =
        moe_intake_for(call, block, moe_turn_of_send(block, MOE_COMBINE), awaited, true, false);
    intake->offers = offers;
    FOR_THREADS (rank, call->plan.nranks, moe_from_the_end(block))
        offers[rank] = moe_buffer_at(call, rank);
    moe_walk walk = moe_walk_to(call, block, moe_warp(block));
    moe_look_ahead(call, block, intake, &walk);
    return walk;
}

/* The last block does this for as long as offers turn out stale. */
MOE_RARE_FN void moe_sum_again(const moe_call *call, moe_block block)
{
    moe_intake intake;
    const moe_walk walk = moe_prepare_sums(call, block, &intake, true);
    intake.damaged = true;
    FOR_THREADS (rank, call->plan.nranks, block)
        intake.spoilt |= moe_rank_words(block)[rank] == MOE_STRAY_ROWS;
    wb_scope_sync(WB_BLOCK);
    moe_take_offers(call, block, &intake);
    moe_pool_answers(&intake);
    moe_sum_tokens(call, block, &intake, walk);
    wb_scope_sync(WB_BLOCK);
    wb_acquire_system(); /* orders our loads of the rows before those of the ranks' masks */
}

WB_DEVICE_FN void moe_combine_in_place(const moe_call *call, moe_block block)
{
    moe_begin_parts(call, block, MOE_COMBINE);
    moe_prepare_offers(call, block);
    const bool usable = block.scratch->stamp;
    const moe_turn turn = moe_turn_of_send(block, MOE_COMBINE);
    if (MOE_SELDOM(!usable) && block.index == 0)
        moe_refuse_handle(call, block);
    moe_block part = moe_first_part(block, usable);
    moe_intake intake;
    moe_walk walk;
    do {
        moe_offer_rows(call, part);
        moe_end_part(call, block, MOE_COMBINE, part.index);
        walk =
            moe_prepare_sums(call, block, &intake, usable && moe_follows_send(call, block, turn));
    } while (moe_next_part(call, block, MOE_COMBINE, &part));
    if (intake.awaited) {
        moe_await_answers(call, block, &intake, MOE_STAMP_IN_PLACE);
        moe_take_offers(call, block, &intake);
        moe_pool_answers(&intake);
        moe_take_round(call, block, turn);
    }
    if (MOE_SELDOM(intake.damaged) && block.index == 0)
        moe_fence_off_absent(call, block, turn);
    if (intake.awaited && block.thread < MOE_WARP)
        moe_admit_next_if_all_run(call, block, turn);
    moe_sum_tokens(call, block, &intake, walk);
    MOE_ROLLED
    for (uint32_t token = moe_warp(block);
         call->concludes_later && intake.awaited && token < (uint32_t)call->combine.tokens;
         token += moe_warps(block))
        moe_leave_digests(call, block, token);
    if (!intake.awaited || !moe_is_last_block(call, block))
        return;
    while (MOE_SELDOM(moe_drop_stale_offers(call, moe_alone(block), turn)))
        moe_sum_again(call, moe_alone(block));
    moe_end_offers(call, moe_alone(block), turn);
}

#endif
