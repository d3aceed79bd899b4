/* What a combine makes of each rank's stamp, and of each choice of a token. */
#ifndef WB_MOE_ANSWERS_H
#define WB_MOE_ANSWERS_H

#include "common/receive.h"

/* What a rank has sent us. Also what becomes of a choice. */
typedef enum moe_answer {
    MOE_LEFT_OUT, /* masked by the caller's choice, or no expert: adds nothing */
    MOE_MISSING,  /* masked against the caller's will: NaN */
    MOE_WHOLE_ROWS,
    MOE_BAD_ROWS,  /* its dispatch lacked some, or the choice is bad: NaN */
    MOE_STRAY_ROWS /* of another dispatch or sum, so they may lie over anyone's */
} moe_answer;

MOE_RARE_FN moe_answer moe_judge_answer(const moe_call *call, moe_block block, uint32_t sender,
                                        bool arrived, uint64_t stamp, uint64_t expected)
{
    if (!arrived)
        return moe_may_leave_out(call, block, sender) ? MOE_LEFT_OUT : MOE_MISSING;
    const uint64_t differences = (stamp ^ expected) & ~(uint64_t)MOE_STAMP_NEWS;
    const moe_error error = differences & ~(uint64_t)MOE_STAMP_MODE ? MOE_OTHER_DISPATCH
                            : differences                           ? MOE_OTHER_SUM
                            : stamp & MOE_STAMP_OVERFLOWED          ? MOE_PEER_OVERFLOW
                            : stamp & MOE_STAMP_INCOMPLETE          ? MOE_RELAY_LOST
                                                                    : MOE_NO_ERROR;
    if (error && block.index == 0)
        moe_fail(call, error, sender, 0);
    return differences ? MOE_STRAY_ROWS : error ? MOE_BAD_ROWS : MOE_WHOLE_ROWS;
}

/* How this rank combines, as its stamps say. */
WB_DEVICE_FN uint32_t moe_combine_mode(const moe_call *call)
{
    return (call->combine.sum == WB_MOE_EARLY ? MOE_STAMP_EARLY : 0) |
           (moe_carries_weights(call) ? MOE_STAMP_WEIGHTS : 0) |
           (call->combine.flags & WB_MOE_ALL_WEIGHTS ? MOE_STAMP_ALL_WEIGHTS : 0);
}

/* `mode` has the bits of MOE_STAMP_MODE that our own stamps have. */
WB_DEVICE_FN moe_answer moe_await_answer(const moe_call *call, moe_block block, moe_turn turn,
                                         uint32_t sender, uint32_t mode)
{
    const uint64_t *word = &moe_peer_of(call, sender)->stamps[turn.side];
    const uint64_t expected = moe_stamp(turn) | moe_combine_stamp_of(call) | mode;
    const uint64_t early = wb_load64(word); /* safe before the arrival, since it names its round */
    const bool arrived = moe_has_arrived(call, block, sender, turn);
    if (MOE_SELDOM(!arrived || (early != expected && wb_load64(word) != expected)))
        return moe_judge_answer(call, block, sender, arrived, wb_load64(word), expected);
    return MOE_WHOLE_ROWS;
}

/* The expert, and MOE_MERGED. */
WB_DEVICE_FN uint32_t moe_dispatched_as(const moe_call *call, uint32_t token, uint32_t k)
{
    return moe_experts_of(call)[token * call->plan.top_k + k] & ~MOE_UNSENT;
}

/* The k with which the dispatch sent the token to expert `id`. If none did, that is an error in
 * the combine's choice `k`, and it returns top_k. */
MOE_RARE_FN uint32_t moe_find_choice(const moe_call *call, uint32_t token, uint32_t k, int64_t id)
{
    const uint32_t top_k = (uint32_t)call->combine.top_k;
    MOE_ROLLED
    for (uint32_t other = 0; other < top_k && (uint64_t)id < call->shape.experts; other++)
        if ((moe_dispatched_as(call, token, other) & MOE_EXPERT_BITS) == id)
            return other;
    moe_fail(call, MOE_NOT_DISPATCHED, token, k);
    return top_k;
}

/* Turns the combine's choice `*k` of a token into the dispatch's, and gives its expert.
 * MOE_WHOLE_ROWS means that the choice has a row of its own, if that expert's rank sends it. With
 * `merges`, only the token's first choice on each rank has. */
WB_DEVICE_FN moe_answer moe_match_choice(const moe_call *call, uint32_t token, bool merges,
                                         uint32_t *k, uint32_t *expert)
{
    const uint32_t top_k = (uint32_t)call->combine.top_k,
                   dispatched =
                       moe_dispatched_as(call, token, *k) & (merges ? ~0u : MOE_EXPERT_BITS);
    const bool has_no_row = dispatched == MOE_NO_EXPERT || dispatched & MOE_MERGED;
    const int64_t id = call->combine.topk_idx ? call->combine.topk_idx[token * top_k + *k]
                       : has_no_row           ? -1
                                              : (int64_t)dispatched;
    *expert = (uint32_t)id;
    if (id == -1)
        return MOE_LEFT_OUT;
    if (MOE_SELDOM(id != dispatched || dispatched >= call->shape.experts))
        *k = moe_find_choice(call, token, *k, id);
    return *k == top_k ? MOE_BAD_ROWS : MOE_WHOLE_ROWS;
}

#endif
