/* Summing our tokens, by strips. A token that lacks a row is NaN, unless the caller chose to go on
 * without that rank. moe_rank_words() holds each rank's moe_answer. */
#ifndef WB_MOE_SUMS_H
#define WB_MOE_SUMS_H

#include "common/answers.h"
#include "common/rows.h"
#include "common/strips.h"
#include "inbox/places.h"

/* What the sums of a receive go by. */
typedef struct moe_intake {
    moe_turn turn;
    bool awaited;              /* whether the call may take this round */
    bool has_routes;           /* whether the handle can be read; if not, all tokens are NaN */
    bool has_moves;            /* see places.h */
    const char *const *offers; /* for in_place.h: where each rank's rows for us begin; or NULL */
    /* Once the answers are in. */
    bool damaged; /* some rank's is not whole */
    bool spoilt;  /* all tokens are NaN */
} moe_intake;

/* The block's first threads wait for the ranks, and keep their findings for moe_pool_answers. */
WB_DEVICE_FN void moe_await_answers(const moe_call *call, moe_block block, moe_intake *intake,
                                    uint32_t mode)
{
    FOR_THREADS (sender, call->plan.nranks, block) {
        const moe_answer answer = moe_await_answer(call, block, intake->turn, sender, mode);
        moe_rank_words(block)[sender] = answer;
        intake->damaged |= answer != MOE_WHOLE_ROWS;
        intake->spoilt |= answer == MOE_STRAY_ROWS;
    }
}

/* Gives every thread the findings of all. Synchronises the block. */
WB_DEVICE_FN void moe_pool_answers(moe_intake *intake)
{
    intake->damaged = moe_block_any(intake->damaged);
    if (MOE_SELDOM(intake->damaged))
        intake->spoilt = moe_block_any(intake->spoilt);
}

/* A row to be summed, before its rank's answer is known. */
typedef struct moe_term {
    /* NULL for none. From an offer it is only the distance from that one's start. */
    const char *row;
    float factor;
    uint32_t giver;
} moe_term;

WB_DEVICE_FN moe_term moe_no_term(bool lacking)
{
    const moe_term none = {NULL, lacking ? moe_float((uint32_t)MOE_NANS) : 1, MOE_NOBODY};
    return none;
}

/* For the dispatch's choice k of a token. */
WB_DEVICE_FN moe_term moe_term_at(const moe_call *call, const moe_intake *intake, uint32_t token,
                                  uint32_t k, uint32_t expert)
{
    moe_term term = {NULL, 1, moe_rank_of(call, expert)};
    if (intake->offers) {
        const moe_choice *choice = moe_choices_of(call) + token * (uint32_t)call->combine.top_k + k;
        term.row = (const char *)((uint64_t)choice->positions[MOE_RANK_TOKENS] * call->row_bytes);
        return term;
    }
    const uint32_t nth = moe_inbox_row(call, call->rank, intake->turn, token * call->plan.top_k + k,
                                       intake->has_moves);
    term.row = nth == MOE_NOWHERE ? NULL : call->base + moe_inbox_row_at(&call->plan, nth);
    return term;
}

/* For the combine's choice k. */
WB_DEVICE_FN moe_term moe_term_for(const moe_call *call, const moe_intake *intake, uint32_t token,
                                   uint32_t k)
{
    const wb_moe_combine_args *args = &call->combine;
    const float weight =
        args->topk_weights ? args->topk_weights[token * (uint32_t)args->top_k + k] : 1;
    uint32_t expert;
    const moe_answer answer =
        intake->has_routes ? moe_match_choice(call, token, moe_gives_one_row(call), &k, &expert)
                           : MOE_BAD_ROWS;
    if (answer != MOE_WHOLE_ROWS)
        return moe_no_term(answer != MOE_LEFT_OUT);
    moe_term term = moe_term_at(call, intake, token, k, expert);
    term.factor = weight;
    return term;
}

/* What becomes of a term of the sum at `to`, by its rank's answer. */
WB_DEVICE_FN moe_term moe_judge_term(const moe_call *call, moe_block block,
                                     const moe_intake *intake, moe_term term, const char *to)
{
    const uint64_t answer = intake->spoilt             ? (uint64_t)MOE_BAD_ROWS
                            : term.giver == MOE_NOBODY ? (uint64_t)MOE_WHOLE_ROWS
                                                       : moe_rank_words(block)[term.giver];
    if (MOE_SELDOM(answer != MOE_WHOLE_ROWS))
        return moe_no_term(answer != MOE_LEFT_OUT);
    if (term.giver != MOE_NOBODY && intake->offers)
        term.row = intake->offers[term.giver] + (uint64_t)term.row;
    if (!MOE_SELDOM(term.giver != MOE_NOBODY && !term.row))
        return term;
    moe_fail(call, MOE_NO_SPARE_ROW,
             (uint64_t)(to - (const char *)call->combine.out) / call->row_bytes, 0);
    return moe_no_term(true);
}

/* A warp's way through its strips. Its list has the terms of the strip's first tokens. */
typedef struct moe_walk {
    uint32_t nth, terms;
    bool goes_on;
    moe_strip strip;
} moe_walk;

/* Goes to the warp's nth strip, if there is one. */
WB_DEVICE_FN moe_walk moe_walk_to(const moe_call *call, moe_block block, uint32_t nth)
{
    const uint32_t tokens = (uint32_t)call->combine.tokens;
    moe_walk walk = {nth, 0, false, {0, 0, 0, 0}};
    walk.goes_on = moe_strip_at(call, nth, moe_strip_length(call, moe_warps(block), tokens), tokens,
                                &walk.strip);
    return walk;
}

WB_DEVICE_FN uint32_t moe_tokens_in_list(const moe_call *call)
{
    return moe_divide(MOE_LIST_TERMS, call->by_terms);
}

/* A warp lists each token's choices, and then its biases. */
WB_DEVICE_FN uint32_t moe_list_tokens(const moe_call *call, moe_block block,
                                      const moe_intake *intake, moe_strip strip)
{
    const wb_moe_combine_args *args = &call->combine;
    const uint32_t top_k = (uint32_t)args->top_k, each = call->by_terms.value,
                   tokens = moe_min(moe_tokens_in_list(call), strip.end - strip.first);
    uint32_t terms = 0;
    MOE_ROLLED
    for (uint32_t first = 0; first < tokens * each; first += MOE_WARP) {
        const uint32_t i = first + moe_lane(block), nth = moe_divide(i, call->by_terms),
                       k = i - nth * each;
        const size_t at = (size_t)(strip.first + nth) * call->row_bytes;
        moe_term term = moe_no_term(false);
        if (nth < tokens && k < top_k)
            term = moe_term_for(call, intake, strip.first + nth, k);
        else if (nth < tokens)
            term.row = (const char *)args->bias[k - top_k + !args->bias[0]] + at;
        /* A token with no rows has a sum too. */
        const bool listed =
            nth < tokens && (k == 0 || term.row || term.giver != MOE_NOBODY || term.factor != 1);
        terms = moe_extend_list(block, moe_list_of(&call->plan, block), terms,
                                listed ? (char *)args->out + at : NULL, term.row, term.factor,
                                term.giver);
    }
    return terms;
}

/* Makes the walk's next list, which needs nothing from other ranks. */
WB_DEVICE_FN void moe_look_ahead(const moe_call *call, moe_block block, const moe_intake *intake,
                                 moe_walk *walk)
{
    walk->terms = walk->goes_on ? moe_list_tokens(call, block, intake, walk->strip) : 0;
}

/* After moe_look_ahead. */
WB_DEVICE_FN void moe_sum_tokens(const moe_call *call, moe_block block, const moe_intake *intake,
                                 moe_walk walk)
{
    moe_list *list = moe_list_of(&call->plan, block);
    while (walk.goes_on) {
        wb_scope_sync(WB_WARP);
        FOR_LANES (i, intake->offers || intake->damaged || intake->has_moves ? walk.terms : 0,
                   block) {
            const moe_term listed = {list->from[i], list->factors[i], list->givers[i]},
                           term = moe_judge_term(call, block, intake, listed, list->to[i]);
            list->from[i] = term.row;
            list->factors[i] = term.factor;
        }
        moe_sum_list(block, list, walk.terms, walk.strip.offset, walk.strip.bytes, false);
        walk.strip.first += moe_tokens_in_list(call);
        if (walk.strip.first >= walk.strip.end && moe_warps(block) >= call->by_slices.value)
            return; /* no warp has a second strip */
        if (walk.strip.first >= walk.strip.end)
            walk = moe_walk_to(call, block, walk.nth + moe_warps(block));
        if (intake->offers && moe_lane(block) == 0) { /* their ranks wait until we are done */
            const uint64_t now = wb_clock_ns();
            if (moe_is_beat_due(call, now))
                moe_send_heartbeat(call, MOE_NOBODY, now);
        }
        moe_look_ahead(call, block, intake, &walk);
    }
}

/* A thread sums one column of the weights behind all rows that a token was dispatched for. */
MOE_RARE_FN void moe_sum_carried_weights(const moe_call *call, moe_block block, moe_intake intake)
{
    const uint32_t top_k = (uint32_t)call->combine.top_k;
    for (uint32_t at = block.index * MOE_BLOCK_THREADS + block.thread;
         at < (uint32_t)call->combine.tokens * top_k; at += block.count * MOE_BLOCK_THREADS) {
        const uint32_t token = moe_divide(at, call->by_top_k), column = at - token * top_k;
        const char *to = (const char *)call->combine.out + (size_t)token * call->row_bytes;
        float sum = 0;
        for (uint32_t k = 0; k < top_k; k++) {
            const moe_term summed =
                moe_judge_term(call, block, &intake, moe_term_for(call, &intake, token, k), to);
            sum += summed.row ? 0 : summed.factor * 0; /* NaN if the token is */
            const uint32_t expert = intake.has_routes
                                        ? moe_dispatched_as(call, token, k) &
                                              (moe_gives_one_row(call) ? ~0u : MOE_EXPERT_BITS)
                                        : MOE_NO_EXPERT;
            if (expert >= call->shape.experts)
                continue;
            const moe_term term = moe_judge_term(call, block, &intake,
                                                 moe_term_at(call, &intake, token, k, expert), to);
            sum += term.row      ? ((const float *)(term.row + call->row_bytes))[column]
                   : k == column ? term.factor * 0
                                 : 0;
        }
        call->combine.out_weights[at] = sum;
    }
}

/* Whether the handle's tables have the call's sizes. */
WB_DEVICE_FN bool moe_fits_handle(const moe_call *call)
{
    return moe_handle_has_batch(call, call->combine.tokens, call->combine.top_k) &
           moe_handle_has_shape(call);
}

/* Fills in all of the intake that needs no answers. */
WB_DEVICE_FN moe_intake moe_intake_for(const moe_call *call, moe_block block, moe_turn turn,
                                       bool awaited, bool fits, bool has_moves)
{
    if (MOE_SELDOM(!fits) && block.index == 0 && block.thread == 0)
        moe_fail(call, MOE_BAD_HANDLE, 0, 0);
    const moe_intake intake = {turn, awaited, awaited && fits, has_moves, NULL, false, !awaited};
    return intake;
}

#endif
