/* The receive half of a call whose send did all the work. It checks that there was such a send.
 *
 * A small combine reads its weights, ids and biases only when it receives, so a caller may have
 * changed them since the send. The send therefore leaves *digests* of them for each token. */
#ifndef WB_MOE_CONCLUDE_H
#define WB_MOE_CONCLUDE_H

#include "common/boxes.h"
#include "common/handles.h"
#include "common/rows.h"

WB_DEVICE_FN moe_digests *moe_digests_of(const moe_call *call, uint32_t token)
{
    return (moe_digests *)moe_in_handle(call, call->in_handle.digests_at) + token;
}

WB_DEVICE_FN uint64_t moe_digest_weights(const moe_call *call, uint32_t token)
{
    const wb_moe_combine_args *args = &call->combine;
    const uint32_t top_k = (uint32_t)args->top_k;
    uint64_t digest = 0;
    MOE_ROLLED
    for (uint32_t at = token * top_k; args->topk_weights && at < (token + 1) * top_k; at++) {
        const uint64_t id = args->topk_idx ? (uint64_t)args->topk_idx[at] : 0;
        digest = moe_scramble(digest ^ id << 32 ^ moe_bits_of(args->topk_weights[at]));
    }
    return digest;
}

/* A warp calls it. */
MOE_RARE_FN uint64_t moe_digest_biases(const moe_call *call, moe_block block, uint32_t token)
{
    uint64_t digest = 0;
    for (uint32_t i = 0; i < 2; i++) {
        const uint64_t *words = (const uint64_t *)call->combine.bias[i];
        MOE_BY_FOURS
        for (uint32_t word = moe_lane(block); words && word < call->row_bytes / 8; word += MOE_WARP)
            digest ^= moe_scramble(words[(size_t)token * (call->row_bytes / 8) + word] +
                                   moe_scramble(2 * word + i + 1));
    }
    return moe_warp_xor(digest);
}

/* A large batch has no halves that a caller could count on, and its biases would take long. */
WB_DEVICE_FN bool moe_watches_biases(const moe_call *call)
{
    return moe_is_small(call) && (call->combine.bias[0] || call->combine.bias[1]);
}

/* A warp calls it, in a send that concludes later. */
WB_DEVICE_FN void moe_leave_digests(const moe_call *call, moe_block block, uint32_t token)
{
    const uint64_t biases = moe_watches_biases(call) ? moe_digest_biases(call, block, token) : 0;
    if (moe_lane(block) != 0)
        return;
    const moe_digests digests = {moe_digest_weights(call, token), biases};
    *moe_digests_of(call, token) = digests;
}

/* A warp makes a token NaN, with its weights. */
WB_DEVICE_FN void moe_spoil_token(const moe_call *call, moe_block block, uint32_t token)
{
    const wb_moe_combine_args *args = &call->combine;
    moe_fill_row(block, (char *)args->out + (size_t)token * call->row_bytes, call->row_bytes,
                 MOE_NANS);
    FOR_LANES (k, args->flags & WB_MOE_CARRY_WEIGHTS ? (uint32_t)args->top_k : 0, block)
        args->out_weights[token * (uint32_t)args->top_k + k] = moe_float((uint32_t)MOE_NANS);
}

WB_DEVICE_FN void moe_spoil_all_tokens(const moe_call *call, moe_block block)
{
    MOE_ROLLED
    for (uint32_t token = moe_warp(block); token < (uint32_t)call->combine.tokens;
         token += moe_warps(block))
        moe_spoil_token(call, block, token);
}

/* One block calls it. False, with an error, unless the handle awaits this receive. */
WB_DEVICE_FN bool moe_conclude(const moe_call *call, moe_block block, uint32_t kind)
{
    const bool awaited =
        moe_block_any(moe_handle_is_filled(call) && call->handle->unconcluded == kind + 1);
    if (block.thread == 0 && awaited)
        call->handle->unconcluded = 0;
    else if (block.thread == 0)
        moe_fail(call, MOE_BAD_HANDLE, 0, 0);
    FOR_THREADS (rank, call->plan.nranks, block) /* as after any receive */
        if (MOE_SELDOM(moe_is_masked(call, rank)))
            moe_may_leave_out(call, block, rank);
    return awaited;
}

WB_DEVICE_FN void moe_conclude_combine(const moe_call *call, moe_block block)
{
    const uint32_t tokens = (uint32_t)call->combine.tokens;
    if (!moe_conclude(call, block, MOE_COMBINE)) {
        moe_spoil_all_tokens(call, block);
        return;
    }
    const bool same_batch = moe_handle_has_batch(call, call->combine.tokens, call->combine.top_k);
    MOE_ROLLED
    for (uint32_t first = block.thread - moe_lane(block); first < tokens;
         first += MOE_BLOCK_THREADS) {
        const uint32_t token = first + moe_lane(block);
        const bool changed =
            token < tokens && (!same_batch || moe_digests_of(call, token)->weights !=
                                                  moe_digest_weights(call, token));
        if (MOE_SELDOM(changed))
            moe_fail(call, same_batch ? MOE_WEIGHTS_CHANGED : MOE_BAD_HANDLE, token, 0);
        MOE_ROLLED
        for (uint32_t rest = moe_warp_ballot(changed); rest; rest &= rest - 1)
            moe_spoil_token(call, block, first + moe_lowest_bit(rest));
    }
    FOR_WARPS (token, same_batch && moe_watches_biases(call) ? tokens : 0, block) {
        if (!MOE_SELDOM(moe_digests_of(call, token)->biases !=
                        moe_digest_biases(call, block, token)))
            continue;
        if (moe_lane(block) == 0)
            moe_fail(call, MOE_WEIGHTS_CHANGED, token, 0);
        moe_spoil_token(call, block, token);
    }
}

#endif
