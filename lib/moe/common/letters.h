/* The *letter* that begins a dispatch's message: it says what will come, and on which terms. */
#ifndef WB_MOE_LETTERS_H
#define WB_MOE_LETTERS_H

#include "common/choices.h"
#include "common/receive.h"

WB_DEVICE_FN uint64_t moe_outgoing_letter_at(const moe_call *call, moe_block block, moe_turn turn,
                                             uint32_t rank)
{
    return moe_outbox_at(&call->plan, turn, block.scratch->cautious) + call->plan.letters_at +
           rank * moe_letter_bytes(call->local_experts);
}

/* Where we write the letter to `rank`; NULL if it is masked. */
WB_DEVICE_FN moe_letter *moe_letter_to(const moe_call *call, moe_block block, moe_turn turn,
                                       uint32_t rank)
{
    const uint64_t route = moe_rank_words(block)[rank];
    if (block.any_queued && route == MOE_QUEUED)
        return (moe_letter *)(call->base + moe_outgoing_letter_at(call, block, turn, rank));
    return route == MOE_SKIPPED
               ? NULL
               : (moe_letter *)((char *)route + moe_message_at(&call->plan, turn, call->rank));
}

WB_DEVICE_FN uint32_t moe_total(const uint32_t *tallies, const uint32_t *more, uint32_t column)
{
    return tallies[column] + (more ? more[column] : 0);
}

/* `tallies` are those of the whole batch, or with `more` they add up to them. */
WB_DEVICE_FN void moe_write_letters(const moe_call *call, moe_block block, moe_turn turn,
                                    const moe_header *header, const uint32_t *tallies,
                                    const uint32_t *more)
{
    FOR_THREADS (expert, call->shape.experts, block) {
        const uint32_t rank = moe_rank_of(call, expert);
        moe_letter *letter = moe_letter_to(call, block, turn, rank);
        if (letter)
            ((uint32_t *)(letter + 1))[expert - rank * call->local_experts] =
                moe_total(tallies, more, expert);
    }
    FOR_THREADS (rank, call->plan.nranks, block) {
        moe_letter *letter = moe_letter_to(call, block, turn, rank);
        if (!letter)
            continue;
        letter->header = *header;
        letter->tokens = moe_total(tallies, more, moe_column(call, MOE_RANK_TOKENS, rank));
        letter->choices = moe_total(tallies, more, moe_column(call, MOE_RANK_CHOICES, rank));
    }
}

WB_DEVICE_FN moe_transfer moe_letter_put(const moe_call *call, moe_block block, moe_turn turn,
                                         uint32_t rank)
{
    const moe_transfer put = {
        rank, moe_rank_words(block)[rank] == MOE_QUEUED ? moe_letter_bytes(call->local_experts) : 0,
        moe_message_at(&call->plan, turn, call->rank),
        moe_outgoing_letter_at(call, block, turn, rank)};
    return put;
}

WB_DEVICE_FN const moe_letter *moe_letter_from(const moe_call *call, moe_turn turn, uint32_t sender)
{
    return (const moe_letter *)(call->base + moe_message_at(&call->plan, turn, sender));
}

/* True if the terms differ only in a large bound that the sender's tokens fit, as those from
 * wb_moe_count may when masks differ. Otherwise block 0 reports the first difference. */
MOE_RARE_FN bool moe_reconcile_terms(const moe_call *call, moe_block block, uint32_t sender,
                                     const moe_terms *theirs, const moe_terms *ours)
{
    const bool fits = !moe_is_small(call) && theirs->tokens <= call->shape.max_tokens &&
                      theirs->values[MOE_TERM_MAX_TOKENS] > call->plan.small_tokens;
    uint32_t term = 0;
    while (term < MOE_TERMS &&
           (theirs->values[term] == ours->values[term] || (term == MOE_TERM_MAX_TOKENS && fits)))
        term++;
    if (term < MOE_TERMS && block.index == 0) {
        moe_fail(call, MOE_OTHER_TERM, (uint64_t)term << 32 | sender,
                 (uint64_t)ours->values[term] << 32 | theirs->values[term]);
        moe_give_up(call, sender);
    }
    return term == MOE_TERMS;
}

/* False if the sender is masked. */
WB_DEVICE_FN bool moe_await_letter(const moe_call *call, moe_block block, moe_turn turn,
                                   uint32_t sender)
{
    moe_prefetch(moe_letter_from(call, turn, sender));
    moe_prefetch(moe_letter_from(call, turn, sender) + 1);
    const bool arrived = moe_has_arrived(call, block, sender, turn);
    if (MOE_SELDOM(!arrived))
        moe_may_leave_out(call, block, sender);
    return arrived;
}

/* False if the sender disagrees with us. Block 0 then masks it. */
WB_DEVICE_FN bool moe_accepts_terms(const moe_call *call, moe_block block, moe_turn turn,
                                    uint32_t sender, const moe_terms *ours)
{
    const moe_terms *theirs = &moe_letter_from(call, turn, sender)->header.terms, arrived = *theirs;
    uint32_t differences = 0;
    for (uint32_t term = 0; term < MOE_TERMS; term++)
        differences |= arrived.values[term] ^ ours->values[term];
    return !MOE_SELDOM(differences) || moe_reconcile_terms(call, block, sender, theirs, ours);
}

#endif
