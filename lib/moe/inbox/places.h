/* Where a combine's rows land. A token's rank has a *place* for each token and k, on each of two
 * sides, and all senders share these.
 *
 * A rank that we have masked may be in the middle of a send, or hold a credit for one, and can
 * write those rows at any later time. So each place that it may write *moves* to a spare row, until
 * the next reset. Every rank has a table of each other rank's moves, which that rank fills before
 * it returns the credit for the side. */
#ifndef WB_MOE_PLACES_H
#define WB_MOE_PLACES_H

#include "common/answers.h"

WB_DEVICE_FN uint64_t moe_inbox_row_at(const moe_plan *plan, uint32_t row)
{
    return plan->combine_inbox_at + (uint64_t)row * plan->place_bytes;
}

/* A move is 0 for none, the row of the inbox, or MOE_NOWHERE once the spare rows have run out. */
WB_DEVICE_FN uint64_t moe_move_at(const moe_plan *plan, uint32_t rank, moe_turn turn,
                                  uint32_t place)
{
    return plan->moves_at +
           (((uint64_t)rank * 2 + turn.side) * plan->places + place) * sizeof(uint32_t);
}

/* The row of `rank`'s inbox for a place, or MOE_NOWHERE. */
WB_DEVICE_FN uint32_t moe_inbox_row(const moe_call *call, uint32_t rank, moe_turn turn,
                                    uint32_t place, bool rank_has_moves)
{
    const uint32_t moved = MOE_SELDOM(rank_has_moves)
                               ? wb_load32(call->base + moe_move_at(&call->plan, rank, turn, place))
                               : 0;
    return moved ? moved : turn.side * call->plan.places + place;
}

/* Gives a place a spare row, and tells the unmasked ranks. wb_put32 carries the value itself, so a
 * put that lands late cannot bring a later move. A rank whose link fails gets no credit either. */
MOE_RARE_FN void moe_move_place(const moe_call *call, moe_turn turn, uint32_t place)
{
    const moe_plan *plan = &call->plan;
    const uint64_t spare = wb_rank_fetch_add(&moe_state_of(call)->spares_used, 1),
                   offset = moe_move_at(plan, call->rank, turn, place);
    const uint32_t row =
        spare < plan->spare_rows ? 2 * plan->places + (uint32_t)spare : MOE_NOWHERE;
    MOE_ROLLED
    for (uint32_t rank = 0; rank < plan->nranks; rank++) {
        char *mapped = moe_peer_of(call, rank)->mapped;
        if (wb_load32(moe_mask_of(call, rank)) && rank != call->rank)
            continue;
        if (mapped)
            wb_store32(mapped + offset, row);
        else
            wb_put32(moe_link(call, rank), wb_at(call->buffer, offset), row);
    }
    wb_release_system(); /* the move comes before the next kernel's credit */
}

/* Moves the places that `absent` may still write. One block calls it, in a receive that the rank
 * has not answered. Its last credit for this side was for this round at most, and all ranks combine
 * in one order. So it can write only the places that this handle sent it. */
MOE_RARE_FN void moe_fence_off(const moe_call *call, moe_block block, moe_turn turn,
                               uint32_t absent)
{
    const moe_plan *plan = &call->plan;
    uint64_t *done = &moe_peer_of(call, absent)->fenced_off[turn.side];
    if (absent == call->rank || moe_block_any(*done != 0))
        return;
    FOR_THREADS (place, call->handle->tokens * plan->top_k, block)
        if ((moe_experts_of(call)[place] & ~(moe_is_by_rank(call) ? 0 : MOE_MERGED)) -
                absent * call->local_experts <
            call->local_experts)
            moe_move_place(call, turn, place);
    if (block.thread == 0)
        *done = 1;
}

/* The same for each rank whose answer in moe_rank_words() has not come. However we combine a small
 * batch, a masked rank may have disagreed, and gone through the inboxes. That takes all links. */
MOE_RARE_FN void moe_fence_off_absent(const moe_call *call, moe_block block, moe_turn turn)
{
    if (call->has_boxes && !moe_block_any(wb_load64(&moe_state_of(call)->has_all_links)))
        return;
    MOE_ROLLED
    for (uint32_t sender = 0; moe_is_small(call) && sender < call->plan.nranks; sender++)
        if (moe_rank_words(block)[sender] <= MOE_MISSING)
            moe_fence_off(call, block, turn, sender);
}

#endif
