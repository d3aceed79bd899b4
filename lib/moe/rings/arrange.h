/* The start of a dispatch's receive, in one block. It reads every sender's counts, and gives each
 * its rows of recv_x. moe_rank_words() says which senders take part. */
#ifndef WB_MOE_ARRANGE_H
#define WB_MOE_ARRANGE_H

#include "rings/sources.h"

/* If the caller receives two dispatches out of order, ranks of our node that keep the order need us
 * as the earlier one's relay first. */
MOE_RARE_FN void moe_relay_earlier_dispatch(const moe_call *call, moe_block block, moe_turn turn)
{
    MOE_ROLLED
    for (uint32_t sender = 0; sender < call->plan.nranks; sender++) {
        if (moe_peer_of(call, sender)->mapped)
            continue;
        const bool arrived =
            moe_block_any(block.thread == 0 && moe_has_arrived(call, block, sender, turn));
        if (!arrived) {
            moe_leave(call, turn, sender);
            continue;
        }
        const moe_source source = moe_source_of(call, turn, sender);
        if (source.readers)
            moe_listen_anew(call, block);
        FOR_WARPS (nth, source.readers ? source.chunks : 0, block)
            moe_pass_chunk_on(call, block, turn, sender, &source, nth);
    }
}

WB_DEVICE_FN void moe_meet_sender(const moe_call *call, moe_block block, moe_turn turn,
                                  uint32_t sender, const moe_terms *ours)
{
    const bool present = moe_await_letter(call, block, turn, sender) &&
                         moe_accepts_terms(call, block, turn, sender, ours);
    moe_source *source = &moe_flow_of(call, sender)->source;
    moe_rank_words(block)[sender] = present;
    if (MOE_SELDOM(!present)) {
        const moe_source none = {NULL, NULL, NULL, 0, MOE_NOBODY, 0, 0, 0, 0, 0, 0, 0};
        *source = none;
        moe_leave(call, turn, sender);
        return;
    }
    *source = moe_source_of(call, turn, sender);
    if (call->x_buffer && source->holder == sender)
        source->x = (const char *)wb_peer_ptr(
            moe_link(call, sender),
            wb_at(call->x_buffer, moe_letter_from(call, turn, sender)->header.chunking.x_at));
    if (MOE_SELDOM(call->x_buffer && source->holder == sender && !source->x)) {
        moe_give_up(call, sender); /* its link has just failed */
        moe_leave(call, turn, sender);
    }
}

WB_DEVICE_FN void moe_open_accounts(const moe_call *call, moe_block block)
{
    FOR_THREADS (sender, call->plan.nranks, block) {
        const moe_source *source = &moe_flow_of(call, sender)->source;
        moe_account *account = moe_account_of(call, sender);
        account->readers = source->readers;
        account->tokens = source->tokens;
        account->top_k = source->top_k;
        account->holder = source->holder;
        account->unfilled = account->news = 0;
    }
}

/* For wb_moe_count. */
WB_DEVICE_FN void moe_report_counts(const moe_call *call, moe_block block, moe_turn turn)
{
    FOR_THREADS (expert, call->local_experts, block) {
        uint32_t count = 0;
        for (uint32_t sender = 0; sender < call->plan.nranks; sender++)
            count += moe_announced(call, block, turn, sender, expert);
        moe_reported_counts(call)[expert] = count;
    }
    if (block.thread == 0)
        call->report->rows = block.scratch->rows_needed;
}

/* A replay has its rows' places from the handle, and with them that dispatch's flaws. */
WB_DEVICE_FN void moe_reopen_accounts(const moe_call *call, moe_block block)
{
    const moe_handle *handle = call->handle;
    if (MOE_SELDOM(handle->flaws & MOE_STAMP_OVERFLOWED) && block.thread == 0)
        moe_fail(call, MOE_OVERFLOW, handle->overflow >> 32, (uint32_t)handle->overflow);
    FOR_THREADS (sender, handle->has_accounts ? call->plan.nranks : 0, block) {
        moe_account *account = moe_account_of(call, sender);
        account->news = account->unfilled ? MOE_STAMP_INCOMPLETE : 0;
    }
}

/* A warp lists the senders that we relay, and sets up the pass. */
WB_DEVICE_FN void moe_plan_moves(const moe_call *call, moe_block block, moe_turn turn)
{
    uint32_t steps = moe_is_small(call) ? 0 : call->chunking.chunks, relayed = 0, most_tokens = 0;
    MOE_ROLLED
    for (uint32_t first = 0; first < call->plan.nranks; first += MOE_WARP) {
        const uint32_t sender = moe_min(first + moe_lane(block), call->plan.nranks - 1);
        const moe_source *source = &moe_flow_of(call, sender)->source;
        const bool relays = source->readers && sender == first + moe_lane(block);
        const uint32_t nth = relayed + moe_warp_sum_before(relays, block);
        if (relays)
            moe_flow_of(call, nth)->relayed = sender;
        relayed += moe_warp_sum(relays);
        steps = moe_max(steps, source->chunks + (moe_is_small(call) ? 1 : source->depth));
        most_tokens = moe_max(most_tokens, source->tokens);
    }
    steps = moe_warp_max(steps);
    most_tokens = moe_warp_max(most_tokens);
    if (moe_lane(block) == 0)
        moe_plan_pass(call, turn, steps, relayed, false);
    if (moe_lane(block) == 0 && call->dispatch.flags & MOE_ONLY_COUNTS)
        call->report->most_tokens = most_tokens;
}

WB_DEVICE_FN void moe_arrange(const moe_call *call, moe_block block)
{
    const moe_state *state = moe_state_of(call);
    const bool replays = call->dispatch.flags & WB_MOE_REPLAY;
    moe_turn turn;
    const bool was_received = call->handle->owner == call->owner && call->handle->received;
    bool awaited = moe_begin_receive(call, block, MOE_DISPATCH, &turn);
    /* A replay trusts the handle's ranges, so a dispatch must have filled them. */
    if (MOE_SELDOM(awaited && (!moe_handle_has_shape(call) || replays != was_received))) {
        moe_refuse_handle(call, block);
        awaited = false;
    }
    if (MOE_SELDOM(!awaited)) {
        /* A second receive leaves the first one's rows alone. Any other gives none. */
        if (!was_received && !(call->dispatch.flags & MOE_ONLY_COUNTS))
            moe_publish_counts(call, block, NULL);
        moe_pass_of(call)->exchange = 0;
        return;
    }
    const moe_turn earlier = moe_turn_of(MOE_DISPATCH, moe_exchange_of(turn) - 1);
    if (block.any_queued && call->relays && moe_exchange_of(turn) > state->epoch &&
        MOE_SELDOM(state->received[earlier.slot] / MOE_WHOLE == earlier.round))
        moe_relay_earlier_dispatch(call, block, earlier);

    moe_terms ours = call->terms;
    ours.values[MOE_TERM_HANDLE] = replays ? (uint32_t)call->handle->origin : 0;
    FOR_THREADS (sender, call->plan.nranks, block)
        moe_meet_sender(call, block, turn, sender, &ours);
    wb_scope_sync(WB_BLOCK);
    /* The next call's first kernel returns the credit, and by then the tokens have moved. */
    moe_take_round(call, block, turn);
    if (block.thread / MOE_WARP == MOE_BLOCK_WARPS - 1)
        moe_plan_moves(call, block, turn);
    moe_range *table = replays ? moe_table_of(call) : moe_lay_out_rows(call, block, turn);
    if (call->dispatch.flags & MOE_ONLY_COUNTS) {
        moe_report_counts(call, block, turn);
        return;
    }
    if (replays) {
        moe_reopen_accounts(call, block);
    } else {
        moe_open_accounts(call, block);
        moe_keep_table(call, block, table);
    }
    moe_publish_counts(call, block, table);
    if (block.thread == 0)
        call->handle->received = 1;
}

#endif
