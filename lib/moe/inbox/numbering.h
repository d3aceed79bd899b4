/* Numbering the choices of a dispatch's part, which makes the receivers' row order the same on
 * every run. One warp numbers them within the part, while the others tally those of all earlier
 * tokens. */
#ifndef WB_MOE_NUMBERING_H
#define WB_MOE_NUMBERING_H

#include "common/choices.h"
#include "common/send.h"

WB_DEVICE_FN moe_batch_part *moe_work_of(const moe_call *call, moe_block block)
{
    return (moe_batch_part *)moe_workspace(&call->plan, block);
}

/* The tallies of the part's own tokens. */
WB_DEVICE_FN uint32_t *moe_own_tallies(const moe_call *call, moe_block block)
{
    return (uint32_t *)(moe_work_of(call, block) + 1);
}

/* The tallies of the tokens before the part. */
WB_DEVICE_FN uint32_t *moe_earlier_tallies(const moe_call *call, moe_block block)
{
    return moe_own_tallies(call, block) + moe_columns(call);
}

/* Synchronises the block. */
WB_DEVICE_FN void moe_clear_tallies(const moe_call *call, moe_block block)
{
    FOR_THREADS (column, 2 * moe_columns(call), block)
        moe_own_tallies(call, block)[column] = 0;
    wb_scope_sync(WB_BLOCK);
}

/* The block's last warps tally the choices of the batch's first `tokens`. */
WB_DEVICE_FN void moe_tally_earlier(const moe_call *call, moe_block block, uint32_t tokens)
{
    const uint32_t end = tokens * (uint32_t)call->dispatch.top_k,
                   at_once = moe_choices_at_once(call), warps = moe_max(MOE_BLOCK_WARPS, 3) - 2,
                   warp = MOE_BLOCK_WARPS - 1 - block.thread / MOE_WARP;
    uint32_t *tallies = moe_earlier_tallies(call, block);
    MOE_ROLLED
    for (uint32_t first = warp * at_once; warp < warps && first < end; first += warps * at_once) {
        const moe_choice choice = moe_read_choices(call, block, first, end, false);
        if (choice.expert >= call->shape.experts)
            continue;
        moe_count_in_block(&tallies[choice.expert]);
        moe_count_in_block(&tallies[moe_column_for(call, MOE_RANK_CHOICES, choice.expert)]);
        if (choice.first_on_rank)
            moe_count_in_block(&tallies[moe_column_for(call, MOE_RANK_TOKENS, choice.expert)]);
    }
}

/* The second warp numbers some tokens' choices within the part. */
WB_DEVICE_FN void moe_number_tokens(const moe_call *call, moe_block block, moe_range tokens)
{
    const uint32_t top_k = (uint32_t)call->dispatch.top_k, start = tokens.first * top_k,
                   count = tokens.count * top_k, at_once = moe_choices_at_once(call);
    MOE_ROLLED
    for (uint32_t first = 0; block.thread / MOE_WARP == 1 % MOE_BLOCK_WARPS && first < count;
         first += at_once) {
        moe_choice choice = moe_read_choices(call, block, start + first, start + count, false);
        moe_number_choice(call, block, moe_own_tallies(call, block), &choice, MOE_NODE_TOKENS);
        if (moe_lane(block) < moe_min(at_once, count - first))
            moe_work_of(call, block)->choices[first + moe_lane(block)] = choice;
    }
}

/* The ith of those choices, with its positions in the whole batch. */
WB_DEVICE_FN moe_choice moe_choice_in_batch(const moe_call *call, moe_block block, uint32_t i)
{
    moe_choice choice = moe_work_of(call, block)->choices[i];
    for (uint32_t order = 0; order < MOE_NODE_TOKENS; order++)
        choice.positions[order] +=
            choice.expert < call->shape.experts
                ? moe_earlier_tallies(call, block)[moe_column_for(call, order, choice.expert)]
                : 0;
    return choice;
}

/* Leaves the choices in the handle. The first warps do it, which take their pieces last. */
WB_DEVICE_FN void moe_keep_choices(const moe_call *call, moe_block block, moe_range tokens)
{
    const uint32_t top_k = (uint32_t)call->dispatch.top_k;
    FOR_THREADS (i, tokens.count * top_k, block) {
        const moe_choice choice = moe_choice_in_batch(call, block, i);
        const uint32_t nth = moe_divide(i, call->by_top_k);
        const bool unsent = choice.expert < call->shape.experts &&
                            moe_rank_words(block)[moe_rank_of(call, choice.expert)] == MOE_SKIPPED;
        moe_choices_of(call)[tokens.first * top_k + i] = choice;
        moe_note_expert(call, tokens.first + nth, i - nth * top_k, choice, unsent);
    }
}

#endif
