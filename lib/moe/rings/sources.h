/* A sender's tokens as its readers and its relay see them. dispatch.h has the steps. */
#ifndef WB_MOE_SOURCES_H
#define WB_MOE_SOURCES_H

#include "common/outputs.h"
#include "rings/announce.h"

/* A dispatch's ring has all its cells' tokens first, and from here their choices. */
WB_DEVICE_FN uint64_t moe_choices_in_ring(const moe_header *header, uint32_t depth)
{
    return (uint64_t)moe_min(depth * header->chunking.chunk_tokens, header->terms.tokens) *
           header->chunking.token_bytes;
}

/* From a message that has arrived. It uses nothing of the call's own shape. */
WB_DEVICE_FN moe_source moe_source_of(const moe_call *call, moe_turn turn, uint32_t sender)
{
    const moe_letter *letter = moe_letter_from(call, turn, sender);
    const moe_header *header = &letter->header;
    const moe_chunking chunking = header->chunking;
    const uint64_t readers = (uint64_t)letter->readers[1] << 32 | letter->readers[0];
    const bool staged = letter->holder == sender;
    moe_source source;
    source.holder = letter->holder;
    source.readers = source.holder == call->rank && moe_count_bits(readers) > 1 ? readers : 0;
    source.tokens = header->terms.tokens;
    source.top_k = chunking.top_k;
    source.token_bytes = chunking.token_bytes;
    source.chunk_tokens = chunking.chunk_tokens;
    source.chunks = chunking.chunks;
    source.depth = staged ? chunking.stage_depth : chunking.inbox_depth;
    source.local_experts = header->terms.values[MOE_TERM_EXPERTS] / call->plan.nranks;
    source.rows = moe_peer_of(call, source.holder)->mapped +
                  (staged ? header->stage_at
                          : moe_message_at(&call->plan, turn, sender) + call->plan.tokens_at);
    source.choices = source.rows + moe_choices_in_ring(header, source.depth);
    source.x = NULL;
    return source;
}

/* A sender's tokens in one cell. */
typedef struct moe_chunk {
    uint32_t nth, cell;
    uint32_t first_token, tokens;
    uint32_t first_slot; /* of the ring's tokens */
} moe_chunk;

WB_DEVICE_FN moe_chunk moe_chunk_of(uint32_t nth, uint32_t tokens, uint32_t chunk_tokens,
                                    uint32_t depth)
{
    const moe_chunk chunk = {nth, nth % depth, nth * chunk_tokens,
                             moe_min(chunk_tokens, tokens - nth * chunk_tokens),
                             nth % depth * chunk_tokens};
    return chunk;
}

WB_DEVICE_FN moe_chunk moe_chunk_from(const moe_source *source, uint32_t nth)
{
    return moe_chunk_of(nth, source->tokens, source->chunk_tokens, source->depth);
}

WB_DEVICE_FN moe_choice *moe_choices_in(const moe_source *source, moe_chunk chunk)
{
    return (moe_choice *)source->choices + chunk.first_slot * source->top_k;
}

WB_DEVICE_FN char *moe_token_in(const moe_source *source, moe_chunk chunk, uint32_t nth)
{
    return source->rows + (size_t)(chunk.first_slot + nth) * source->token_bytes;
}

/* The position on our node of the expert's rank, as a bit; 0 if it is elsewhere. */
WB_DEVICE_FN uint64_t moe_position_bit(const moe_call *call, uint32_t rank)
{
    if (rank >= call->plan.nranks)
        return 0;
    const moe_seat *seat = moe_seat_of(call, rank);
    return (uint64_t)(seat->node == moe_seat_of(call, call->rank)->node) << seat->position;
}

/* A relay's task: once a chunk has come from the sender, it lets its node read. */
WB_DEVICE_FN void moe_pass_chunk_on(const moe_call *call, moe_block block, moe_turn turn,
                                    uint32_t sender, const moe_source *source, uint32_t nth)
{
    const moe_chunk chunk = moe_chunk_from(source, nth);
    uint64_t *filled = &moe_mark_of(call, turn, call->rank, sender, chunk.cell)->filled;
    bool passes = false;
    if (moe_lane(block) == 0 && wb_load64(filled) < moe_serial(turn, nth) &&
        !(passes = moe_await_signal(call, turn, sender, nth, chunk.cell)))
        moe_leave(call, turn, sender);
    if (!moe_warp_ballot(passes))
        return;
    moe_acquire_cells();
    moe_choice *choices = moe_choices_in(source, chunk);
    MOE_ROLLED
    for (uint32_t token = 0; token < chunk.tokens; token++) {
        uint64_t wanted = 0;
        FOR_LANES (k, source->top_k, block)
            wanted |= moe_position_bit(call, choices[token * source->top_k + k].expert /
                                                 source->local_experts);
        if (moe_warp_ballot(wanted & source->readers))
            moe_adopt_bytes(block, moe_token_in(source, chunk, token), source->token_bytes);
    }
    moe_adopt_bytes(block, (char *)choices,
                    chunk.tokens * source->top_k * (uint32_t)sizeof(moe_choice));
    moe_release_cells();
    if (moe_lane(block) == 0)
        wb_store64(filled, moe_serial(turn, nth));
}

#endif
