/* The receiver's task in a dispatch: it loads each token of a chunk that it wants once, from the
 * sender's stage or from its relay, and stores it in each of that token's rows.
 * If a cell was overwritten meanwhile, dispatch.h blanks that sender's rows. */
#ifndef WB_MOE_DELIVER_H
#define WB_MOE_DELIVER_H

#include "common/delivery.h"
#include "rings/bulk.h"
#include "rings/sources.h"

/* One thread waits for a chunk, or leaves the sender's tokens. */
WB_DEVICE_FN bool moe_await_chunk(const moe_call *call, moe_block block, moe_turn turn,
                                  uint32_t sender, const moe_source *source, moe_chunk chunk)
{
    const bool staged = source->holder == sender;
    const moe_need need = {&moe_mark_of(call, turn, source->holder, sender, chunk.cell)->filled,
                           moe_serial(turn, chunk.nth), source->holder, 0,
                           staged ? MOE_NOBODY : sender};
    if (MOE_SELDOM(moe_has_left(call, turn, call->rank, sender)))
        return false;
    if (block.any_queued && !staged && source->holder == call->rank && !source->readers
            ? moe_await_signal(call, turn, sender, chunk.nth, chunk.cell)
            : moe_await(call, turn, need))
        return true;
    /* If the relay found the sender late, the fault is not the relay's. */
    if (!staged && !moe_is_masked(call, source->holder) &&
        moe_has_left(call, turn, source->holder, sender) & MOE_LEFT_AS_LATE)
        moe_give_up(call, sender);
    moe_leave(call, turn, sender);
    return false;
}

/* Notes in the handle what a combine must know of a token. */
WB_DEVICE_FN void moe_note_entry(const moe_call *call, uint32_t sender, const moe_source *source,
                                 const moe_choice *choices, uint32_t token)
{
    uint32_t columns = 0, node_position = 0;
    uint64_t positions = 0;
    MOE_ROLLED
    for (uint32_t k = 0; k < source->top_k; k++) {
        const uint64_t bit =
            call->relays ? moe_position_bit(call, moe_rank_of(call, choices[k].expert)) : 0;
        columns |= (uint32_t)(moe_local_expert(call, &choices[k]) < call->local_experts) << k;
        positions |= bit;
        node_position = bit ? choices[k].positions[MOE_NODE_TOKENS] : node_position;
    }
    const uint32_t
        k = columns ? moe_lowest_bit(columns) : 0,
        position = choices[k].positions[moe_is_by_rank(call) ? MOE_RANK_TOKENS : MOE_RANK_CHOICES],
        nth = moe_nth_of(*moe_sender_range(call, moe_table_of(call), sender, MOE_ITS_RETURNS),
                         position),
        returns = moe_is_by_rank(call) ? columns != 0 : moe_count_bits(columns);
    const moe_entry entry = {positions, nth, returns & 0xff, node_position & 0xffffff};
    *moe_entry_of(call, sender, token) = entry;
}

/* Leaves each choice's row on the warp's desk. */
WB_DEVICE_FN void moe_place_chunk(const moe_call *call, moe_block block, uint32_t sender,
                                  const moe_source *source, moe_chunk chunk)
{
    const moe_choice *choices = moe_choices_in(source, chunk);
    const uint32_t top_k = source->top_k;
    uint32_t *rows = moe_desk_of(block)->words;
    FOR_LANES (i, chunk.tokens * top_k, block)
        rows[i] = moe_place_choice(call, moe_table_of(call), sender, choices[i],
                                   chunk.first_token + i / top_k, i % top_k);
    FOR_LANES (nth, moe_fills_handle(call) ? chunk.tokens : 0, block)
        moe_note_entry(call, sender, source, choices + nth * top_k, chunk.first_token + nth);
    wb_scope_sync(WB_WARP);
}

WB_DEVICE_FN void moe_deliver_token(const moe_call *call, moe_block block, uint32_t sender,
                                    const moe_source *source, moe_chunk chunk, uint32_t nth)
{
    const uint32_t *rows = moe_desk_of(block)->words + nth * source->top_k,
                   columns = moe_placed_columns(block, rows, source->top_k),
                   wanted = moe_distinct_columns(call, columns);
    if (!wanted)
        return;
    const char *token = moe_token_in(source, chunk, nth);
    const moe_scale_words scales = moe_load_scales(call, block, token, 0);
    moe_copy_token(call, block, rows, wanted,
                   source->x ? source->x + (size_t)(chunk.first_token + nth) * call->row_bytes
                             : token);
    moe_store_scales(call, block, token, scales, rows, wanted);
    FOR_LANES (k, moe_is_by_rank(call) ? source->top_k : 0, block)
        moe_note_column(call, sender, moe_choices_in(source, chunk)[nth * source->top_k + k],
                        chunk.first_token + nth, k, rows, columns);
}

WB_DEVICE_FN void moe_deliver_chunk(const moe_call *call, moe_block block, moe_turn turn,
                                    uint32_t sender, const moe_source *source, uint32_t nth)
{
    const moe_chunk chunk = moe_chunk_from(source, nth);
    const bool leads = moe_lane(block) == 0;
    if (!moe_warp_ballot(leads && moe_await_chunk(call, block, turn, sender, source, chunk)))
        return;
    moe_acquire_cells();
    moe_place_chunk(call, block, sender, source, chunk);
    MOE_ROLLED
    for (uint32_t token = 0; token < chunk.tokens; token++)
        moe_deliver_token(call, block, sender, source, chunk, token);
    if (nth + source->depth >= source->chunks)
        return; /* this exchange will not fill the cell again */
    moe_release_cells();
    const bool put_here = source->holder == call->rank && sender != call->rank;
    if (leads && block.any_queued && put_here && !source->readers)
        moe_credit_cell(call, turn, sender, nth, chunk.cell);
    else if (leads)
        wb_store64(&moe_mark_of(call, turn, call->rank, sender, chunk.cell)->taken,
                   moe_serial(turn, nth));
}

#endif
