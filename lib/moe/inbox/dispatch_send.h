/* Dispatch, first half. A part is a run of tokens. Its block encodes each once, and stores it in
 * its slots. */
#ifndef WB_MOE_DISPATCH_SEND_H
#define WB_MOE_DISPATCH_SEND_H

#include "common/letters.h"
#include "common/rows.h"
#include "inbox/numbering.h"
#include "inbox/parts.h"
#include "inbox/slots.h"

/* A block stores a lone token to all its ranks in less time than a pull's round trip takes. With
 * more, the stores and the receiver's second copy cost more than that. */
WB_DEVICE_FN bool moe_pushes(const moe_call *call, moe_block block)
{
    return call->part_tokens == 1 || block.scratch->cautious;
}

/* As in moe_rank_words(), for the one choice that takes a token to that rank. */
WB_DEVICE_FN uint64_t moe_route_of(const moe_call *call, moe_block block, moe_choice choice)
{
    return choice.first_on_rank ? moe_rank_words(block)[moe_rank_of(call, choice.expert)]
                                : (uint64_t)MOE_SKIPPED;
}

/* A warp lists the slots of the nth of `tokens`, and returns how many. With `of_mapped` false it
 * leaves out those of mapped ranks. */
WB_DEVICE_FN uint32_t moe_list_slots(const moe_call *call, moe_block block, moe_range tokens,
                                     uint32_t nth, bool of_mapped, char **slots)
{
    const uint32_t top_k = (uint32_t)call->dispatch.top_k;
    const moe_turn turn = moe_turn_of_send(block, MOE_DISPATCH);
    uint32_t count = block.any_queued || !moe_pushes(call, block);
    wb_scope_sync(WB_WARP); /* the last token is done with the list */
    if (count && moe_lane(block) == 0)
        slots[0] = call->base + moe_outbox_slot_at(&call->plan, turn, block.scratch->cautious,
                                                   tokens.first + nth);
    MOE_ROLLED
    for (uint32_t first = 0; of_mapped && first < top_k; first += MOE_WARP) {
        const uint32_t k = first + moe_lane(block);
        const moe_choice choice =
            moe_choice_in_batch(call, block, nth * top_k + moe_min(k, top_k - 1));
        const uint64_t route =
            k < top_k ? moe_route_of(call, block, choice) : (uint64_t)MOE_SKIPPED;
        const uint32_t mapped = moe_warp_ballot(route > MOE_QUEUED);
        if (route > MOE_QUEUED)
            slots[count + moe_lanes_before(mapped, block)] =
                (char *)route +
                moe_slot_at(&call->plan, turn, call->rank, choice.positions[MOE_RANK_TOKENS]);
        count += moe_count_bits(mapped);
    }
    wb_scope_sync(WB_WARP);
    return count;
}

/* A warp writes the label and the choices of the nth of `tokens` to its slots. */
WB_DEVICE_FN void moe_write_labels(const moe_call *call, moe_block block, moe_range tokens,
                                   uint32_t nth, char *const *slots, uint32_t count)
{
    const uint32_t top_k = (uint32_t)call->dispatch.top_k;
    const moe_label label = {tokens.first + nth, moe_pushes(call, block)};
    FOR_LANES (i, count * top_k, block) {
        const uint32_t slot = moe_divide(i, call->by_top_k), k = i - slot * top_k;
        const moe_choice choice = moe_choice_in_batch(call, block, nth * top_k + k);
        const moe_brief_choice brief = {{choice.expert,
                                         {(uint16_t)choice.positions[MOE_EXPERT_CHOICES],
                                          (uint16_t)choice.positions[MOE_RANK_CHOICES]},
                                         (uint8_t)choice.nth,
                                         (uint8_t)choice.behind}};
        moe_label *to = (moe_label *)(slots[slot] + moe_label_at(call));
        moe_brief_choice *briefs = (moe_brief_choice *)(to + 1);
        if (k == 0)
            *to = label;
        briefs[k].word = brief.word;
        if (call->dispatch.flags & WB_MOE_CARRY_WEIGHTS)
            ((float *)(briefs + top_k))[k] = choice.weight;
    }
}

/* A warp loads one of a token's pieces. */
WB_DEVICE_FN void moe_fetch_piece(const moe_call *call, moe_block block, moe_piece *piece,
                                  uint32_t token, uint32_t nth)
{
    const wb_moe_dispatch_args *args = &call->dispatch;
    if (moe_quantises(call))
        moe_quantise_piece(block, piece,
                           (const uint16_t *)args->x + (size_t)token * call->shape.hidden,
                           nth * MOE_PIECE_CHANNELS, call->shape.hidden, args->format);
    else if (nth * MOE_PIECE_BYTES < call->row_bytes)
        moe_load_piece(block, piece, (const char *)args->x + (size_t)token * call->row_bytes,
                       nth * MOE_PIECE_BYTES, call->row_bytes, false);
    else
        moe_gather_scales(call, block, piece, token, 0);
}

WB_DEVICE_FN void moe_spread_piece(const moe_call *call, moe_block block, moe_piece *piece,
                                   uint32_t token, uint32_t nth, char *const *slots, uint32_t count)
{
    if (!moe_quantises(call) && nth * MOE_PIECE_BYTES >= call->row_bytes) {
        moe_spread_scales(call, block, piece, token, slots, count);
        return;
    }
    MOE_ROLLED
    for (uint32_t slot = 0; slot < count; slot++)
        if (moe_quantises(call))
            moe_store_quantised(block, piece, slots[slot], nth * MOE_PIECE_CHANNELS,
                                call->shape.hidden);
        else
            moe_store_piece(block, piece, slots[slot], nth * MOE_PIECE_BYTES, call->row_bytes,
                            true);
}

/* Each warp takes a piece of a token, or in place of the last, its label. The first pieces are
 * loaded while other warps still take the ticket and number the choices. False if the block has
 * no part, or another has adopted it. */
WB_DEVICE_FN bool moe_fill_slots(const moe_call *call, moe_block part, moe_range tokens)
{
    const uint32_t pieces = call->by_pieces.value,
                   first_item = (part.thread / MOE_WARP + MOE_BLOCK_WARPS - 2) % MOE_BLOCK_WARPS;
    char **slots = moe_work_of(call, part)->slots[part.thread / MOE_WARP];
    bool has_room = false;
    MOE_ROLLED
    for (uint32_t item = first_item;;) {
        const uint32_t nth = moe_divide(item, call->by_pieces), which = item - nth * pieces;
        const bool is_label = which == pieces - 1;
        moe_piece piece = moe_empty_piece();
        if (nth < tokens.count && !is_label)
            moe_fetch_piece(call, part, &piece, tokens.first + nth, which);
        if (!has_room && !moe_has_part(part))
            return false;
        if (!has_room && MOE_SELDOM(part.scratch->must_wait)) {
            moe_await_credits(call, part, moe_turn_of_send(part, MOE_DISPATCH));
            continue; /* the piece is loaded again, so that the wait may use its registers */
        }
        has_room = true;
        if (nth >= tokens.count)
            return true;
        const uint32_t count =
            moe_list_slots(call, part, tokens, nth, is_label || moe_pushes(call, part), slots);
        if (is_label)
            moe_write_labels(call, part, tokens, nth, slots, count);
        else
            moe_spread_piece(call, part, &piece, tokens.first + nth, which, slots, count);
        item += MOE_BLOCK_WARPS;
    }
}

/* For the ith choice of `tokens`. */
WB_DEVICE_FN moe_transfer moe_slot_put(const moe_call *call, moe_block block, moe_turn turn,
                                       moe_range tokens, uint32_t i)
{
    const moe_choice choice = moe_choice_in_batch(call, block, i);
    const moe_transfer put = {
        moe_rank_of(call, choice.expert),
        moe_route_of(call, block, choice) == MOE_QUEUED ? moe_used_slot_bytes(call) : 0,
        moe_slot_at(&call->plan, turn, call->rank, choice.positions[MOE_RANK_TOKENS]),
        moe_outbox_slot_at(&call->plan, turn, block.scratch->cautious,
                           tokens.first + moe_divide(i, call->by_top_k))};
    return put;
}

/* Synchronises the block first. */
WB_DEVICE_FN void moe_put_slots(const moe_call *call, moe_block block, moe_turn turn,
                                moe_range tokens, bool with_letters)
{
    const uint32_t choices = tokens.count * (uint32_t)call->dispatch.top_k;
    wb_scope_sync(WB_BLOCK);
    FOR_THREADS (i, choices + (with_letters ? call->plan.nranks : 0), block) {
        const moe_transfer put = i < choices ? moe_slot_put(call, block, turn, tokens, i)
                                             : moe_letter_put(call, block, turn, i - choices);
        if (put.bytes)
            moe_put(call, put);
    }
}

/* The last part's tallies add up to the batch's, so it sends the letters too. Call it after
 * moe_clear_tallies. */
WB_DEVICE_FN void moe_send_tokens(const moe_call *call, moe_block part)
{
    const uint32_t all = part.index < part.count ? (uint32_t)call->dispatch.tokens : 0,
                   first = moe_min(part.index * call->part_tokens, all),
                   end = moe_min(first + call->part_tokens, all);
    moe_tally_earlier(call, part, first);
    moe_turn turn;
    MOE_ROLLED
    for (moe_range tokens = {first, 0};; tokens.first += tokens.count) {
        tokens.count = moe_min(call->tokens_at_once, end - tokens.first);
        moe_number_tokens(call, part, tokens);
        if (!moe_fill_slots(call, part, tokens))
            return;
        turn = moe_turn_of_send(part, MOE_DISPATCH);
        moe_keep_choices(call, part, tokens);
        const bool ends_part = tokens.first + tokens.count == end,
                   ends_batch = ends_part && part.index == part.count - 1;
        if (ends_batch) {
            const moe_header header = {call->terms, call->chunking, moe_exchange_of(turn), 0};
            moe_write_letters(call, moe_from_the_end(part), turn, &header,
                              moe_own_tallies(call, part), moe_earlier_tallies(call, part));
        }
        if (ends_batch && moe_leads_warp(part, 1))
            moe_begin_handle(call, moe_exchange_of(turn), false);
        if (part.any_queued)
            moe_put_slots(call, part, turn, tokens, ends_batch);
        if (ends_part)
            break;
        wb_scope_sync(WB_BLOCK); /* the next tokens' choices overwrite these */
    }
    if (moe_end_block(call, part, turn, 0))
        moe_signal_all_queued(call, part, turn, moe_stamp(turn), part.scratch->any_cautious);
}

/* The pieces that warps take later are then in the L2 cache. */
WB_DEVICE_FN void moe_prefetch_tokens(const moe_call *call, moe_block part)
{
    const uint32_t first = part.index * call->part_tokens, tokens = (uint32_t)call->dispatch.tokens,
                   bytes = moe_quantises(call) ? 2 * call->shape.hidden : call->row_bytes;
    if (part.thread / MOE_WARP != 2 || first >= tokens ||
        call->part_tokens * call->by_pieces.value <= MOE_BLOCK_WARPS)
        return;
    FOR_LANES (nth, moe_min(call->part_tokens, tokens - first), part)
        moe_prefetch_alone((const char *)call->dispatch.x + (size_t)(first + nth) * bytes, bytes);
}

WB_DEVICE_FN void moe_dispatch_send(const moe_call *call, moe_block block)
{
    moe_block part = moe_first_part(block, call->parts);
    if (block.thread / MOE_WARP == 1 && part.index < part.count)
        moe_prefetch(call->dispatch.topk_idx +
                     part.index * call->part_tokens * (uint32_t)call->dispatch.top_k);
    moe_clear_tallies(call, block);
    moe_begin_parts(call, block, MOE_DISPATCH);
    moe_prefetch_tokens(call, part);
    for (;;) {
        moe_send_tokens(call, part);
        if (call->phases == WB_MOE_SEND)
            return;
        moe_end_part(call, block, MOE_DISPATCH, part.index);
        if (!moe_next_part(call, block, MOE_DISPATCH, &part))
            return;
        moe_clear_tallies(call, block);
    }
}

#endif
