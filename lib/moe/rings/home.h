/* The task of a combine for one of our own tokens. The desk has an input for each of its choices,
 * though one row may stand for several. A token that lacks a row is NaN, unless the caller chose to
 * go on without that rank. */
#ifndef WB_MOE_HOME_H
#define WB_MOE_HOME_H

#include "common/conclude.h"
#include "rings/inputs.h"

/* The position of a choice's row in its supplier's ring, or MOE_NOWHERE if an earlier choice's row
 * stands for it too. */
WB_DEVICE_FN uint32_t moe_position_of_row(const moe_call *call, const moe_choice *choice,
                                          const moe_duty *duty)
{
    if (duty->relayed)
        return choice->first_on_node ? choice->positions[MOE_NODE_TOKENS] : MOE_NOWHERE;
    /* Our own rows are summed here, and so need no sum beforehand. */
    if (duty->supplier == call->rank ? !moe_is_by_rank(call) : !moe_gives_one_row(call))
        return choice->positions[MOE_RANK_CHOICES];
    return choice->first_on_rank ? choice->positions[MOE_RANK_TOKENS] : MOE_NOWHERE;
}

WB_DEVICE_FN const moe_duty *moe_duty_for(const moe_call *call, const moe_choice *choice)
{
    return &moe_flow_of(call, moe_rank_of(call, choice->expert))->duty;
}

WB_DEVICE_FN moe_input moe_input_for(const moe_call *call, moe_block block, moe_turn turn,
                                     const moe_choice *choice)
{
    if (choice->expert >= call->shape.experts)
        return moe_no_input();
    const moe_duty *duty = moe_duty_for(call, choice);
    const uint32_t nth = moe_position_of_row(call, choice, duty);
    if (nth == MOE_NOWHERE || duty->supplier == MOE_NOBODY)
        return moe_no_input();
    if (duty->supplier == call->rank)
        return moe_own_input(call,
                             moe_returns_of(call)[moe_first_return_of(call, call->rank) + nth]);
    return moe_take_input(call, block, turn, duty->supplier, call->rank, nth);
}

/* A rank that fails between two rows of a token must not count with one of them. */
WB_DEVICE_FN void moe_drop_partial_ranks(const moe_call *call, moe_block block,
                                         const moe_choice *choices)
{
    moe_input *inputs = moe_desk_of(block)->sum.inputs;
    const uint32_t top_k = (uint32_t)call->combine.top_k;
    uint64_t lacking = 0;
    FOR_LANES (k, moe_gives_one_row(call) ? 0 : top_k, block)
        lacking |= (uint64_t)(choices[k].expert < call->shape.experts && !inputs[k].row) << k;
    MOE_ROLLED
    for (uint32_t rest = (uint32_t)moe_warp_or(lacking); rest; rest &= rest - 1)
        FOR_LANES (k, top_k, block)
            if (moe_rank_of(call, choices[k].expert) ==
                moe_rank_of(call, choices[moe_lowest_bit(rest)].expert))
                inputs[k] = moe_no_input();
    wb_scope_sync(WB_WARP);
}

/* What becomes of a choice whose rank gave no row. `late` if its relay found that rank late. */
MOE_RARE_FN moe_answer moe_judge_lack(const moe_call *call, uint32_t rank, bool late)
{
    const moe_duty *duty = &moe_flow_of(call, rank)->duty;
    if (duty->spoilt) /* its stamp said so, which has been reported */
        return MOE_BAD_ROWS;
    /* A mapped rank leaves our tokens only when it masks us. */
    if (late || !duty->relayed || !wb_alive(call->ctx, (int)rank))
        moe_give_up(call, rank);
    if (moe_is_masked(call, rank))
        return moe_is_excused(call, rank) ? MOE_LEFT_OUT : MOE_MISSING;
    moe_fail(call, MOE_RELAY_LOST, rank, 0);
    return MOE_BAD_ROWS;
}

/* Whether the inputs have the row of the token's choice k, by itself or in a sum. */
WB_DEVICE_FN moe_answer moe_judge_choice(const moe_call *call, const moe_choice *choices,
                                         const moe_input *inputs, uint32_t k)
{
    if (choices[k].expert >= call->shape.experts)
        return MOE_LEFT_OUT; /* moe_match_choice knows whether that is an error */
    const uint32_t rank = moe_rank_of(call, choices[k].expert);
    const moe_duty *duty = moe_duty_for(call, &choices[k]);
    if (!duty->relayed)
        return inputs[k].row || moe_position_of_row(call, &choices[k], duty) == MOE_NOWHERE
                   ? MOE_WHOLE_ROWS
                   : moe_judge_lack(call, rank, false);
    const moe_seat *seat = moe_seat_of(call, rank);
    uint32_t first = 0;
    while (choices[first].expert >= call->shape.experts ||
           moe_seat_of(call, moe_rank_of(call, choices[first].expert))->node != seat->node)
        first++;
    const moe_tail *tail = inputs[first].tail;
    if (tail && !(tail->lacking >> seat->position & 1) && !duty->spoilt &&
        moe_account_of(call, rank)->relay != MOE_NOBODY)
        return MOE_WHOLE_ROWS;
    return moe_judge_lack(call, rank, tail && tail->late >> seat->position & 1);
}

/* Lists the rows to sum on the desk, in the order of the combine's choices. Returns their number,
 * or MOE_NOWHERE if the token lacks one. */
WB_DEVICE_FN uint32_t moe_list_terms(const moe_call *call, moe_block block, uint32_t token)
{
    const wb_moe_combine_args *args = &call->combine;
    const uint32_t top_k = (uint32_t)args->top_k;
    moe_input *inputs = moe_desk_of(block)->sum.inputs;
    FOR_LANES (k, top_k, block)
        inputs[k].answer = moe_judge_choice(call, moe_choices_of(call) + token * top_k, inputs, k);
    wb_scope_sync(WB_WARP);
    uint32_t terms = 0, lacking = moe_pass_of(call)->spoilt;
    MOE_ROLLED
    for (uint32_t first = 0; first < top_k; first += MOE_WARP) {
        const uint32_t column = first + moe_lane(block);
        uint32_t k = column, expert;
        const moe_answer matched =
            column < top_k ? moe_match_choice(call, token, moe_is_by_rank(call), &k, &expert)
                           : MOE_LEFT_OUT;
        /* By rank a later choice has no row of its own, but a relay's sum may lack its rank's. */
        const bool counts = matched == MOE_WHOLE_ROWS || (column < top_k && !args->topk_idx);
        const uint32_t answer = matched == MOE_BAD_ROWS ? (uint32_t)matched
                                : counts                ? inputs[k].answer
                                                        : (uint32_t)MOE_LEFT_OUT;
        lacking |= moe_warp_ballot(answer != MOE_WHOLE_ROWS && answer != MOE_LEFT_OUT);
        const char *row = matched == MOE_WHOLE_ROWS ? inputs[k].row : NULL;
        terms = moe_append_terms(
            block, terms, row,
            row && args->topk_weights ? args->topk_weights[token * top_k + column] : 1);
    }
    for (uint32_t i = 0; i < 2; i++)
        if (args->bias[i])
            terms = moe_append_terms(block, terms,
                                     moe_lane(block) == 0 ? (const char *)args->bias[i] +
                                                                (size_t)token * call->row_bytes
                                                          : NULL,
                                     1);
    return lacking ? MOE_NOWHERE : terms;
}

WB_DEVICE_FN void moe_sum_token(const moe_call *call, moe_block block, moe_turn turn,
                                uint32_t token)
{
    const wb_moe_combine_args *args = &call->combine;
    const uint32_t top_k = (uint32_t)args->top_k;
    moe_input *inputs = moe_desk_of(block)->sum.inputs;
    FOR_LANES (k, top_k, block)
        inputs[k] = moe_input_for(call, block, turn, moe_choices_of(call) + token * top_k + k);
    moe_acquire_cells();
    do {
        moe_drop_partial_ranks(call, block, moe_choices_of(call) + token * top_k);
        const uint32_t terms = moe_list_terms(call, block, token);
        if (MOE_SELDOM(terms == MOE_NOWHERE)) {
            moe_spoil_token(call, block, token);
            continue;
        }
        moe_sum_desk(call, block, (char *)args->out + (size_t)token * call->row_bytes, terms);
        if (moe_carries_weights(call))
            moe_sum_weights(call, block, args->out_weights + token * top_k, top_k, top_k);
    } while (MOE_SELDOM(moe_drop_stale_inputs(call, block, top_k)));
    FOR_LANES (k, top_k, block) {
        const uint32_t supplier = inputs[k].supplier, nth = inputs[k].position;
        if (supplier == MOE_NOBODY)
            continue;
        if (block.any_queued && !moe_peer_of(call, supplier)->mapped)
            moe_credit_cell(call, turn, supplier, nth, nth % call->depth);
        else
            wb_store64(&moe_mark_of(call, turn, call->rank, supplier, nth % call->depth)->taken,
                       moe_serial(turn, nth));
    }
    if (call->concludes_later)
        moe_leave_digests(call, block, token);
}

#endif
