/* The one-block kernels that run between exchanges: set-up, masking and the halves of a reset. */
#ifndef WB_MOE_UPKEEP_H
#define WB_MOE_UPKEEP_H

#include "common/peers.h"

WB_DEVICE_FN const moe_peer *moe_find_box(const moe_call *call, uint32_t rank)
{
    if (!moe_seat_of(call, rank)->is_boxed)
        return NULL;
    return (const moe_peer *)wb_peer_ptr(moe_link(call, moe_box_keeper(call, rank, call->rank)),
                                         wb_at(call->buffer, moe_box_at(call, rank, call->rank)));
}

/* Gives up on the ranks that are not there. Kernels without queues take every rank for mapped, and
 * may read a masked one's words, so they get ours. */
WB_DEVICE_FN void moe_find_peers(const moe_call *call, moe_block block)
{
    FOR_THREADS (rank, call->plan.nranks, block) {
        char *mapped = (char *)wb_peer_ptr(moe_link(call, rank), wb_at(call->buffer, 0));
        moe_peer_of(call, rank)->mapped = mapped || call->has_queues ? mapped : call->base;
        moe_peer_of(call, rank)->box = mapped || !call->has_boxes ? NULL : moe_find_box(call, rank);
        if (!wb_alive(call->ctx, (int)rank) && !moe_is_masked(call, rank)) {
            *moe_given_up_of(call, rank) = 1;
            *moe_mask_of(call, rank) = 1;
        }
    }
    /* CUDA waits for the whole GPU before the first kernel that can print, as moe_fail can. So this
     * one is the first, and no exchange. */
    wb_scope_sync(WB_BLOCK);
    if (block.thread == 0 && !moe_peer_of(call, call->rank)->mapped)
        moe_fail(call, MOE_RANK_MISSING, call->rank, 0);
}

WB_DEVICE_FN void moe_mask_by_choice(const moe_call *call, moe_block block)
{
    if (block.thread != 0)
        return;
    wb_store32(moe_given_up_of(call, call->masked_rank), 0);
    wb_store32(moe_mask_of(call, call->masked_rank), 1);
}

#define MOE_LEAVE_FLUSH_NS 100000000u

/* Tells the ranks that no further exchange will come before the next epoch, so that those who have
 * begun one do not wait out their deadlines. It masks none, and the word follows all our puts: so
 * they can still finish the exchanges that we have. */
WB_DEVICE_FN void moe_take_leave(const moe_call *call, moe_block block)
{
    FOR_THREADS (rank, call->plan.nranks, block) {
        const int carrier =
            (int)(moe_is_boxed(call, rank) ? moe_box_keeper(call, call->rank, rank) : rank);
        bool flushed = rank != call->rank && wb_alive(call->ctx, carrier);
        for (int channel = 0; flushed && channel < wb_channels(call->ctx); channel++)
            flushed = wb_flush_within(wb_link_to(call->ctx, carrier, channel), MOE_LEAVE_FLUSH_NS,
                                      WB_THREAD) == WB_OK;
        if (flushed)
            moe_put_word(call, rank, MOE_PEER_FIELD(call->plan, call->rank, masked_us),
                         moe_state_of(call)->epoch + 1);
    }
}

/* Rows carry no number, and puts are not ordered among themselves. So an old one that has not
 * landed could land over a new one, and a reset must not go on before all have. */
WB_DEVICE_FN void moe_end_epoch(const moe_call *call, moe_block block)
{
    const uint64_t *tickets = moe_state_of(call)->tickets;
    const wb_status flushed = wb_flush_all(call->ctx, WB_BLOCK);
    if (block.thread != 0)
        return;
    call->report->flushed = flushed;
    call->report->next_exchange = tickets[tickets[MOE_COMBINE] > tickets[MOE_DISPATCH]] / MOE_WHOLE;
}

/* Raises every count to the new epoch, as if all exchanges before it had ended well. Signals,
 * stamps, marks and words of masking from before are below it, and stay. It leaves every rank given
 * up: the host unmasks them once all have come this far. */
WB_DEVICE_FN void moe_begin_epoch(const moe_call *call, moe_block block)
{
    const moe_plan *plan = &call->plan;
    const uint64_t round = call->new_epoch / 2;
    moe_state *state = moe_state_of(call);
    if (block.thread == 0) {
        state->epoch = call->new_epoch;
        state->tickets[MOE_DISPATCH] = state->tickets[MOE_COMBINE] = call->new_epoch * MOE_WHOLE;
        state->spares_used = state->failures = 0;
    }
    FOR_THREADS (slot, MOE_SLOTS, block) {
        state->received[slot] = round * MOE_WHOLE;
        state->credited[slot] = round;
    }
    FOR_THREADS (rank, plan->nranks, block) {
        moe_peer *peer = moe_peer_of(call, rank);
        for (uint32_t slot = 0; slot < MOE_SLOTS; slot++) {
            wb_store64(&peer->credit[slot], 2 * round);
            wb_store64(&peer->arrivals[slot], round * MOE_WHOLE);
        }
        peer->told = peer->fenced_off[0] = peer->fenced_off[1] = 0;
        wb_store64(&peer->refusals, 0);
        *moe_mask_of(call, rank) = *moe_given_up_of(call, rank) = 1;
    }
    for (uint64_t move = block.thread; move < (uint64_t)2 * plan->nranks * plan->places;
         move += MOE_BLOCK_THREADS)
        wb_store32((uint32_t *)(call->base + plan->moves_at) + move, 0);
}

#endif
