/* How a call cuts up its work. */
#include "moe.h"

/* A task's fixed cost is worth about this many bytes of rows. */
enum { CHUNK_BYTES = 16384 };

/* A receiver has about this many tasks before chunks grow beyond one token. */
enum { FEWEST_TASKS = 2048 };

/* To one queued holder. More would only wait for room in its send queues. */
enum { MOST_TOKENS_UNDER_WAY = 1024 };

/* A segment is a warp's work; with fewer tokens, summing the segments would cost more. */
enum { FEWEST_SEGMENT_TOKENS = 8, MOST_SEGMENTS = 128 };

static uint64_t clamp(uint64_t value, uint64_t least, uint64_t most)
{
    return moe_larger(moe_smaller(value, most), least);
}

static moe_divisor pieces_of(uint32_t total, uint32_t piece, uint32_t more)
{
    return moe_divisor_for((uint32_t)moe_pieces(total, piece) + more);
}

void moe_cut_into_parts(moe_call *call, uint32_t blocks)
{
    const uint64_t tokens = (uint64_t)call->dispatch.tokens, top_k = (uint64_t)call->dispatch.top_k;
    call->part_tokens = (uint32_t)moe_larger(moe_pieces(tokens, blocks), 1);
    call->tokens_at_once = (uint32_t)(MOE_PART_CHOICES / top_k);
    call->chunking = (moe_chunking){.top_k = (uint32_t)top_k, .chunk_tokens = call->part_tokens};
    call->parts = (uint32_t)moe_larger(moe_pieces(tokens, call->part_tokens), 1);
    call->by_pieces = moe_quantises(call) ? pieces_of(call->shape.hidden, MOE_PIECE_CHANNELS, 1)
                                          : pieces_of(call->row_bytes, MOE_PIECE_BYTES,
                                                      1 + (call->sent_scales != 0));
}

void moe_cut_into_slices(moe_call *call)
{
    const wb_moe_combine_args *args = &call->combine;
    /* A few tokens are summed sooner in half slices, while each warp has a scheduler to itself. */
    const bool few = (uint64_t)args->tokens * moe_pieces(call->row_bytes, MOE_SLICE_BYTES / 2) <=
                     (uint64_t)call->sms * MOE_THREADS / 32 / 4;
    call->slice_bytes = few && call->phases != WB_MOE_SEND ? MOE_SLICE_BYTES / 2 : MOE_SLICE_BYTES;
    call->by_slices = pieces_of(call->row_bytes, call->slice_bytes, 0);
    call->by_terms = moe_divisor_for((uint32_t)args->top_k + !!args->bias[0] + !!args->bias[1]);
}

void moe_cut_into_segments(moe_call *call)
{
    const uint64_t tokens = (uint64_t)call->dispatch.tokens,
                   columns = call->shape.experts + (MOE_ORDERS - 1) * call->plan.nranks,
                   most = moe_smaller(call->plan.tally_words / columns - 1, MOST_SEGMENTS),
                   length = moe_larger(moe_pieces(tokens, most), FEWEST_SEGMENT_TOKENS);
    call->by_segment_tokens = moe_divisor_for((uint32_t)length);
    call->segments = (uint32_t)moe_pieces(tokens, length);
}

void moe_cut_into_chunks(moe_call *call)
{
    const moe_plan *plan = &call->plan;
    const uint64_t tokens = (uint64_t)call->dispatch.tokens, top_k = (uint64_t)call->dispatch.top_k,
                   token_bytes = moe_whole_lines(moe_sent_bytes(call)),
                   slot_bytes = token_bytes + top_k * sizeof(moe_choice),
                   inbox_slots = moe_smaller((plan->message_bytes - plan->tokens_at) / slot_bytes,
                                             MOST_TOKENS_UNDER_WAY),
                   stage_slots = plan->stage_bytes / slot_bytes;
    /* Among many ranks a receiver wants few of a chunk's tokens, so chunks are longer. */
    const uint64_t worthwhile =
        moe_larger(moe_larger(8, plan->nranks / 4), CHUNK_BYTES / token_bytes);
    uint64_t length = clamp(tokens * plan->nranks / FEWEST_TASKS, 1,
                            moe_smaller(worthwhile, MOE_CHUNK_CHOICES / top_k));
    if (moe_is_small(call))
        length = moe_larger(length, moe_pieces(tokens, plan->most_cells));
    else /* with fewer than four cells, the tasks of a chunk could not overlap those of others */
        length = clamp(moe_smaller(inbox_slots, stage_slots) / 4, 1, length);
    const uint64_t chunks = moe_pieces(tokens, length), most = clamp(chunks, 1, plan->most_cells);
    call->chunking = (moe_chunking){
        .top_k = (uint32_t)top_k,
        .token_bytes = (uint32_t)token_bytes,
        .chunk_tokens = (uint32_t)length,
        .chunks = (uint32_t)chunks,
        .stage_depth =
            (uint32_t)(moe_is_small(call) ? most : moe_smaller(stage_slots / length, most)),
        .inbox_depth =
            (uint32_t)(moe_is_small(call) ? most : moe_smaller(inbox_slots / length, most)),
        .x_at = call->x_at};
}

void moe_cut_into_cells(moe_call *call)
{
    const moe_plan *plan = &call->plan;
    call->cell_bytes = (uint32_t)moe_cell_bytes(call->shape.hidden, plan->top_k);
    call->depth = (uint32_t)moe_smaller(plan->ring_bytes / call->cell_bytes, plan->most_cells);
    /* About one task in so many has work. */
    call->tasks_per_draw = (uint32_t)moe_larger(plan->nranks / (uint32_t)call->combine.top_k, 1);
}
