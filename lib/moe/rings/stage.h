/* The sender's task in a dispatch: it writes a chunk of tokens into the stage, for mapped ranks to
 * read, and puts it from there to each queued holder. */
#ifndef WB_MOE_STAGE_H
#define WB_MOE_STAGE_H

#include "rings/sources.h"

WB_DEVICE_FN uint32_t moe_holder_for(const moe_call *call, uint32_t rank)
{
    return (uint32_t)moe_peer_of(call, rank)->holder;
}

/* Waits until the cell's last chunk has been read by the mapped ranks, and has left for the others.
 */
WB_DEVICE_FN void moe_await_stage(const moe_call *call, moe_block block, moe_turn turn,
                                  moe_chunk chunk)
{
    if (chunk.nth < call->chunking.stage_depth)
        return;
    const uint64_t serial = moe_serial(turn, chunk.nth - call->chunking.stage_depth);
    FOR_LANES (rank, call->plan.nranks, block) {
        if (moe_holder_for(call, rank) != call->rank)
            continue;
        const moe_need need = {&moe_mark_of(call, turn, rank, call->rank, chunk.cell)->taken,
                               serial, rank, 0, call->rank};
        moe_await(call, turn, need);
    }
    const moe_need sent = {&moe_mark_of(call, turn, call->rank, call->rank, chunk.cell)->sent,
                           serial, call->rank, 0, MOE_NOBODY};
    if (moe_lane(block) == 0)
        moe_await(call, turn, sent);
    moe_acquire_cells();
}

/* Also leaves the holder of each choice on the warp's desk. */
WB_DEVICE_FN void moe_stage_choices(const moe_call *call, moe_block block, moe_chunk chunk,
                                    moe_choice *staged)
{
    const uint32_t top_k = call->chunking.top_k;
    FOR_LANES (i, chunk.tokens * top_k, block) {
        const uint32_t index = chunk.first_token * top_k + i,
                       token = moe_divide(index, call->by_top_k), k = index - token * top_k;
        const moe_choice choice = staged[i] = moe_finish_choice(call, index, token);
        const bool exists = choice.expert < call->shape.experts;
        const uint32_t holder = moe_desk_of(block)->words[i] =
            exists ? moe_holder_for(call, moe_rank_of(call, choice.expert)) : MOE_NOBODY;
        if (moe_fills_handle(call))
            moe_note_expert(call, token, k, choice, exists && holder == MOE_NOBODY);
    }
}

WB_DEVICE_FN void moe_stage_token(const moe_call *call, moe_block block, uint32_t token, char *to)
{
    const wb_moe_dispatch_args *args = &call->dispatch;
    moe_piece piece;
    if (moe_quantises(call)) {
        const uint16_t *from = (const uint16_t *)args->x + (size_t)token * call->shape.hidden;
        moe_prefetch_range(block, (const char *)from, 2 * call->shape.hidden);
        MOE_ROLLED
        for (uint32_t first = 0; first < call->shape.hidden; first += MOE_PIECE_CHANNELS) {
            moe_quantise_piece(block, &piece, from, first, call->shape.hidden, args->format);
            moe_store_quantised(block, &piece, to, first, call->shape.hidden);
        }
        return;
    }
    moe_gather_scales(call, block, &piece, token, 0);
    if (!call->x_buffer)
        moe_copy_into_ring(block, to, (const char *)args->x + (size_t)token * call->row_bytes,
                           call->row_bytes);
    moe_spread_scales(call, block, &piece, token, &to, 1);
}

WB_DEVICE_FN bool moe_lists(const uint32_t *holders, uint32_t count, uint32_t holder)
{
    bool listed = false;
    MOE_ROLLED
    for (uint32_t i = 0; i < count; i++)
        listed |= holders[i] == holder;
    return listed;
}

/* How many tokens to put for choice k of the chunk's nth. A token crosses once to each holder, and
 * neighbours in the stage go in one put. `holders` has one for each choice of the chunk. */
WB_DEVICE_FN uint32_t moe_run_from(const moe_call *call, const uint32_t *holders, moe_chunk chunk,
                                   uint32_t nth, uint32_t k)
{
    const uint32_t top_k = call->chunking.top_k, *own = holders + nth * top_k, holder = own[k];
    if (holder == MOE_NOBODY || holder == call->rank || moe_lists(own, k, holder))
        return 0;
    if (call->x_buffer) /* its values and its scales lie apart */
        return 1;
    if (nth > 0 && moe_lists(own - top_k, top_k, holder))
        return 0;
    uint32_t run = 1;
    while (nth + run < chunk.tokens && moe_lists(own + run * top_k, top_k, holder))
        run++;
    return run;
}

WB_DEVICE_FN void moe_put_chunk(const moe_call *call, moe_block block, moe_turn turn,
                                const moe_header *header, moe_chunk staged)
{
    const moe_chunking *chunking = &call->chunking;
    const moe_chunk sent = moe_chunk_of(staged.nth, header->terms.tokens, chunking->chunk_tokens,
                                        chunking->inbox_depth);
    const uint64_t ring_at = moe_message_at(&call->plan, turn, call->rank) + call->plan.tokens_at;
    FOR_LANES (rank, call->plan.nranks, block)
        if (moe_holder_for(call, rank) == rank && rank != call->rank)
            moe_await_cell_credit(call, turn, rank, sent.nth, chunking->inbox_depth);
    wb_scope_sync(WB_WARP);

    const uint32_t *holders = moe_desk_of(block)->words,
                   in_place = call->x_buffer ? call->row_bytes : 0;
    FOR_LANES (i, sent.tokens * chunking->top_k, block) {
        const uint32_t nth = moe_divide(i, call->by_top_k),
                       run = moe_run_from(call, holders, sent, nth, i - nth * chunking->top_k);
        if (!run)
            continue;
        const uint64_t to = ring_at + (uint64_t)(sent.first_slot + nth) * chunking->token_bytes,
                       from = header->stage_at +
                              (uint64_t)(staged.first_slot + nth) * chunking->token_bytes;
        if (in_place)
            moe_put_into_cell(call, holders[i], sent.cell, to, call->x_buffer,
                              call->x_at + (uint64_t)(sent.first_token + nth) * in_place, in_place);
        if (moe_sent_bytes(call) > in_place)
            moe_put_into_cell(call, holders[i], sent.cell, to + in_place, call->buffer,
                              from + in_place,
                              (run - 1) * chunking->token_bytes + moe_sent_bytes(call) - in_place);
    }
    wb_scope_sync(WB_WARP);

    const uint32_t slot_bytes = chunking->top_k * (uint32_t)sizeof(moe_choice);
    const bool from_outbox = header->stage_at == moe_outbox_at(&call->plan, turn, false);
    FOR_LANES (rank, call->plan.nranks, block) {
        if (moe_holder_for(call, rank) != rank || rank == call->rank || moe_is_masked(call, rank))
            continue;
        moe_put_into_cell(call, rank, sent.cell,
                          ring_at + moe_choices_in_ring(header, chunking->inbox_depth) +
                              sent.first_slot * slot_bytes,
                          call->buffer,
                          header->stage_at + moe_choices_in_ring(header, chunking->stage_depth) +
                              staged.first_slot * slot_bytes,
                          sent.tokens * slot_bytes);
        if (from_outbox || moe_await_landing(call, turn, rank, sent.cell))
            moe_signal_cell(call, turn, rank, sent.nth, sent.cell);
    }
    moe_release_cells();
}

WB_DEVICE_FN void moe_stage_chunk(const moe_call *call, moe_block block, moe_turn turn,
                                  uint32_t nth)
{
    const moe_header *header = &moe_state_of(call)->sending;
    const moe_chunking *chunking = &call->chunking;
    const moe_chunk chunk = moe_chunk_of(nth, (uint32_t)call->dispatch.tokens,
                                         chunking->chunk_tokens, chunking->stage_depth);
    char *stage = call->base + header->stage_at;
    moe_await_stage(call, block, turn, chunk);
    moe_stage_choices(call, block, chunk,
                      (moe_choice *)(stage + moe_choices_in_ring(header, chunking->stage_depth)) +
                          chunk.first_slot * chunking->top_k);
    MOE_ROLLED
    for (uint32_t token = 0; token < chunk.tokens; token++)
        moe_stage_token(call, block, chunk.first_token + token,
                        stage + (size_t)(chunk.first_slot + token) * chunking->token_bytes);
    moe_release_cells();
    moe_mark *mark = moe_mark_of(call, turn, call->rank, call->rank, chunk.cell);
    if (moe_lane(block) == 0)
        wb_store64(&mark->filled, moe_serial(turn, nth));
    if (block.any_queued)
        moe_put_chunk(call, block, turn, header, chunk);
    if (moe_lane(block) == 0)
        wb_store64(&mark->sent, moe_serial(turn, nth));
}

#endif
