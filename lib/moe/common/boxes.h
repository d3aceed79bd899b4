/* How ranks without a link to each other take part in an exchange. With relays, rows cross the
 * network only between a rank and its relays. But every rank still needs every other's letter,
 * stamp, credits and heartbeat. The writer puts those into a *box* at its relay on the reader's
 * node, and the reader pulls them from there. The relay's kernels have no part in it.
 *
 *     box     a moe_peer, for the words | the letter of side 0 | the letter of side 1
 *
 * A GPU may order an adapter's writes only for its own SMs, so no word in a box vouches for
 * another. A letter has arrived when it names its exchange and matches its digest. */
#ifndef WB_MOE_BOXES_H
#define WB_MOE_BOXES_H

#include "common/peers.h"

#define MOE_WORDS_AT_ONCE 8 /* so that the loads from the keeper overlap */

/* One to one, so that a change to any single value shows in a digest. */
WB_DEVICE_FN uint64_t moe_scramble(uint64_t word)
{
    word *= 0x9e3779b97f4a7c15u;
    return word ^ word >> 29;
}

/* Copies a letter of `bytes`, and returns the digest of the copy. */
MOE_RARE_FN uint64_t moe_copy_letter(moe_letter *to, const void *from, uint32_t bytes)
{
    uint64_t digest = 0;
    MOE_ROLLED
    for (uint32_t first = 0; first < bytes / 8; first += MOE_WORDS_AT_ONCE) {
        uint64_t words[MOE_WORDS_AT_ONCE];
        for (uint32_t i = 0; i < MOE_WORDS_AT_ONCE; i++)
            words[i] = wb_load64((const uint64_t *)from + moe_min(first + i, bytes / 8 - 1));
        for (uint32_t i = 0; i < MOE_WORDS_AT_ONCE && first + i < bytes / 8; i++) {
            wb_store64((uint64_t *)to + first + i, words[i]);
            if (first + i != offsetof(moe_letter, digest) / 8)
                digest = moe_scramble(digest + words[i] + 1);
        }
    }
    return digest;
}

WB_DEVICE_FN void moe_raise(uint64_t *word, uint64_t value)
{
    for (uint64_t seen;
         (seen = wb_load64(word)) < value && !wb_compare_swap64(word, seen, value);) {
    }
}

/* Brings a rank's words home, for one who waits for it. False if the box's keeper is lost. */
MOE_RARE_FN bool moe_collect_words(const moe_call *call, uint32_t rank, uint32_t slot)
{
    moe_peer *peer = moe_peer_of(call, rank);
    if (!wb_alive(call->ctx, (int)moe_box_keeper(call, rank, call->rank)))
        return false;
    const uint64_t credit = wb_load64(&peer->box->credit[slot]),
                   masked_us = wb_load64(&peer->box->masked_us),
                   heartbeat = wb_load64(&peer->box->heartbeat);
    moe_raise(&peer->credit[slot], credit);
    moe_raise(&peer->masked_us, masked_us);
    if (moe_is_boxed(call, rank))
        wb_store64(&peer->heartbeat, heartbeat);
    return true;
}

/* What the rank's signal for the slot would say, as far as the round awaited goes. A dispatch's
 * letter is then in `inbox`. Only one thread may look for a letter. */
MOE_RARE_FN uint64_t moe_collect_stamp(const moe_call *call, uint32_t rank, uint32_t slot,
                                       uint64_t round, moe_letter *inbox)
{
    const moe_peer *box = moe_peer_of(call, rank)->box;
    if (!wb_alive(call->ctx, (int)moe_box_keeper(call, rank, call->rank)))
        return 0;
    if (slot / 2 == MOE_COMBINE)
        return wb_load64(&box->stamps[slot % 2]);
    const moe_letter *letter =
        (const moe_letter *)((const char *)(box + 1) + slot * call->plan.box_letter_bytes);
    const uint32_t experts = wb_load32(&letter->header.terms.values[MOE_TERM_EXPERTS]);
    if (wb_load64(&letter->header.exchange) != 2 * round + slot || !experts ||
        experts > WB_MOE_MAX_EXPERTS)
        return 0;
    const uint64_t digest =
        moe_copy_letter(inbox, letter, moe_letter_bytes(moe_divide(experts, call->by_ranks)));
    const bool is_whole = digest == wb_load64(&inbox->digest) &&
                          wb_load64(&inbox->header.exchange) == 2 * round + slot;
    return is_whole ? (round + 1) << MOE_STAMP_ROUND_SHIFT : 0;
}

#endif
