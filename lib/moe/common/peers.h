/* A rank's dealings with each peer: where its words are, putting to it, and masking it. */
#ifndef WB_MOE_PEERS_H
#define WB_MOE_PEERS_H

#include "common/failures.h"

#define MOE_PEER_FIELD(plan, rank, field) \
    ((plan).peers_at + (rank) * sizeof(moe_peer) + offsetof(moe_peer, field))

WB_DEVICE_FN moe_peer *moe_peer_of(const moe_call *call, uint32_t rank)
{
    return (moe_peer *)(call->base + call->plan.peers_at) + rank;
}

/* What a mapped rank knows of us. */
WB_DEVICE_FN moe_peer *moe_our_words_at(const moe_call *call, char *mapped)
{
    return (moe_peer *)(mapped + call->plan.peers_at) + call->rank;
}

WB_DEVICE_FN uint32_t *moe_mask_of(const moe_call *call, uint32_t rank)
{
    return (uint32_t *)(call->base + call->plan.mask_at) + rank;
}

WB_DEVICE_FN uint32_t *moe_given_up_of(const moe_call *call, uint32_t rank)
{
    return moe_mask_of(call, call->plan.nranks + rank);
}

WB_DEVICE_FN bool moe_has_masked_us(const moe_call *call, uint32_t rank)
{
    return wb_load64(&moe_peer_of(call, rank)->masked_us) > moe_state_of(call)->epoch;
}

WB_DEVICE_FN bool moe_is_masked(const moe_call *call, uint32_t rank)
{
    return wb_load32(moe_mask_of(call, rank));
}

WB_DEVICE_FN const moe_seat *moe_seat_of(const moe_call *call, uint32_t rank)
{
    return (const moe_seat *)(call->base + call->plan.seats_at) + rank;
}

WB_DEVICE_FN uint32_t moe_rank_at(const moe_call *call, uint32_t node, uint32_t position)
{
    return moe_seat_of(call, node + position)->listed;
}

WB_DEVICE_FN uint32_t moe_rank_of(const moe_call *call, uint32_t expert)
{
    return moe_divide(expert, call->by_local_experts);
}

WB_DEVICE_FN wb_link moe_link(const moe_call *call, uint32_t rank)
{
    return wb_link_to(call->ctx, (int)rank, 0);
}

WB_DEVICE_FN wb_ref moe_arrival_signal(const moe_call *call, uint32_t sender, uint32_t slot)
{
    return wb_at(call->buffer,
                 MOE_PEER_FIELD(call->plan, sender, signals) + slot * WB_SIGNAL_BYTES);
}

/* Whether we say all that we have to say to `rank` through a box (boxes.h). Once false, it stays so
 * until a regroup. */
WB_DEVICE_FN bool moe_is_boxed(const moe_call *call, uint32_t rank)
{
    return call->has_boxes && moe_peer_of(call, rank)->box &&
           !wb_load64(&moe_state_of(call)->has_all_links);
}

/* The rank on `reader`'s node that has `writer`'s position, and so keeps the box between them. */
WB_DEVICE_FN uint32_t moe_box_keeper(const moe_call *call, uint32_t writer, uint32_t reader)
{
    const moe_seat *seat = moe_seat_of(call, reader);
    return moe_rank_at(call, seat->node, moe_seat_of(call, writer)->position % seat->size);
}

/* A keeper has two boxes for each rank of the writer's node. */
WB_DEVICE_FN uint64_t moe_box_at(const moe_call *call, uint32_t writer, uint32_t reader)
{
    const moe_seat *from = moe_seat_of(call, writer), *to = moe_seat_of(call, reader);
    const uint32_t box = 2 * from->node + from->position / to->size * to->size + to->position;
    return call->plan.boxes_at + box * (sizeof(moe_peer) + 2 * call->plan.box_letter_bytes);
}

MOE_RARE_FN void moe_put_into_box(const moe_call *call, uint32_t rank, uint64_t field,
                                  uint64_t value)
{
    const uint32_t keeper = moe_box_keeper(call, call->rank, rank);
    if (wb_alive(call->ctx, (int)keeper))
        wb_put64(moe_link(call, keeper),
                 wb_at(call->buffer, moe_box_at(call, call->rank, rank) + field), value);
}

/* Sets one of our words in that rank's moe_peer, at `offset` in its buffer. A failure is ignored
 * here: the next wait for the rank meets it. */
MOE_RARE_FN void moe_put_word(const moe_call *call, uint32_t rank, uint64_t offset, uint64_t value)
{
    if (MOE_SELDOM(moe_is_boxed(call, rank)))
        moe_put_into_box(call, rank, offset - MOE_PEER_FIELD(call->plan, call->rank, mapped),
                         value);
    else if (wb_alive(call->ctx, (int)rank))
        wb_put64(moe_link(call, rank), wb_at(call->buffer, offset), value);
}

/* So that a masked rank that lives does not wait out its deadline for us. If it is of our node, the
 * other nodes hear too, so that they make neither of us the other's relay. Nothing relies on anyone
 * hearing this in time. */
MOE_RARE_FN void moe_tell(const moe_call *call, uint32_t rank)
{
    uint64_t *told = &moe_peer_of(call, rank)->told;
    if (wb_load64(told) || !wb_compare_swap64(told, 0, 1))
        return;
    moe_put_word(call, rank, MOE_PEER_FIELD(call->plan, call->rank, masked_us),
                 moe_state_of(call)->epoch + 1);
    const moe_seat *seat = moe_seat_of(call, rank);
    if (!call->relays || seat->node != moe_seat_of(call, call->rank)->node)
        return;
    const wb_ref refusals = wb_at(call->buffer, MOE_PEER_FIELD(call->plan, call->rank, refusals));
    MOE_ROLLED
    for (uint32_t far = 0; far < call->plan.nranks; far++)
        if (!moe_peer_of(call, far)->mapped && !moe_is_masked(call, far) &&
            !moe_is_boxed(call, far) && wb_alive(call->ctx, (int)far))
            wb_add64(moe_link(call, far), refusals, (uint64_t)1 << seat->position);
}

/* Masks a rank that the caller has not masked. */
MOE_RARE_FN void moe_give_up(const moe_call *call, uint32_t rank)
{
    if (wb_load32(moe_mask_of(call, rank)))
        return;
    wb_store32(moe_given_up_of(call, rank), 1);
    /* Orders given-up before the mask, or another block could take that for the caller's choice. */
    wb_release_rank();
    wb_store32(moe_mask_of(call, rank), 1);
    moe_tell(call, rank);
}

/* Call it after reading a mapped writer's rows, and after an acquire fence. True if the writer has
 * masked us, and so may have overwritten them meanwhile. We then mask it in return. */
WB_DEVICE_FN bool moe_was_dropped_by(const moe_call *call, uint32_t writer)
{
    const uint32_t *its_mask =
        (const uint32_t *)(moe_peer_of(call, writer)->mapped + call->plan.mask_at);
    const bool dropped = wb_load32(&its_mask[call->rank]);
    if (MOE_SELDOM(dropped))
        moe_give_up(call, writer);
    return dropped;
}

/* For a rank that is out of step with all others until a reset. A block calls it. */
MOE_RARE_FN void moe_refuse_handle(const moe_call *call, moe_block block)
{
    if (block.thread == 0)
        moe_fail(call, MOE_BAD_HANDLE, 0, 0);
    FOR_THREADS (rank, call->plan.nranks, block)
        moe_give_up(call, rank);
}

/* Whether the caller chose to go on without a masked rank. */
WB_DEVICE_FN bool moe_is_excused(const moe_call *call, uint32_t rank)
{
    wb_acquire_rank(); /* orders the mask before given-up, as moe_give_up wrote them */
    return call->shrinks || !wb_load32(moe_given_up_of(call, rank));
}

/* The same, but block 0 reports the error if not. */
MOE_RARE_FN bool moe_may_leave_out(const moe_call *call, moe_block block, uint32_t rank)
{
    const bool chosen = moe_is_excused(call, rank);
    if (!chosen && block.index == 0)
        moe_fail(call, MOE_RANK_MISSING, rank, wb_alive(call->ctx, (int)rank));
    return chosen;
}

/* Puts from an outbox to a queued rank, or masks it. A post has fences that hold up those of other
 * warps on its SM, so the lanes of one warp should make their puts in one call. */
MOE_RARE_FN void moe_put(const moe_call *call, moe_transfer put)
{
    if (wb_put(moe_link(call, put.rank), wb_at(call->buffer, put.to), wb_at(call->buffer, put.from),
               put.bytes, WB_THREAD) != WB_OK)
        moe_give_up(call, put.rank);
}

#endif
