/* A rank's dealings with each peer: where its words are, putting to it, and masking it. */
#ifndef WB_MOE_PEERS_H
#define WB_MOE_PEERS_H

#include "block.h"

/* Out of line, or every kernel's common path would be strewn with the queued route's code. */
#ifdef __CUDACC__
#define MOE_RARE_FN static __host__ __device__ __noinline__
#else
#define MOE_RARE_FN static
#endif

#define MOE_PEER_FIELD(plan, rank, field) \
    ((plan).peers_at + (rank) * sizeof(moe_peer) + offsetof(moe_peer, field))

WB_DEVICE_FN moe_state *moe_state_of(const moe_call *call)
{
    return (moe_state *)call->base;
}

WB_DEVICE_FN moe_peer *moe_peer_of(const moe_call *call, uint32_t rank)
{
    return (moe_peer *)(call->base + call->plan.peers_at) + rank;
}

WB_DEVICE_FN uint32_t *moe_mask_of(const moe_call *call, uint32_t rank)
{
    return (uint32_t *)(call->base + call->plan.mask_at) + rank;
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

MOE_RARE_FN void moe_fail(const moe_call *call, moe_error error, uint64_t where, uint64_t value)
{
    moe_failure *failure = &moe_state_of(call)->failure;
    if (wb_rank_fetch_add(&failure->count, 1) == 0) {
        failure->error = error;
        failure->where = where;
        failure->value = value;
    }
}

/* If this fails, so will the next wait for that rank. */
MOE_RARE_FN void moe_put_word(const moe_call *call, uint32_t rank, uint64_t offset, uint64_t value)
{
    if (wb_alive(call->ctx, (int)rank))
        wb_put64(moe_link(call, rank), wb_at(call->buffer, offset), value);
}

/* So that a rank that is only late stops writing into our memory. Telling it twice is harmless. */
WB_DEVICE_FN void moe_tell(const moe_call *call, uint32_t rank)
{
    wb_store64(&moe_peer_of(call, rank)->told, 1);
    moe_put_word(call, rank, MOE_PEER_FIELD(call->plan, call->rank, has_masked_us), 1);
}

/* A masked rank's credit no longer guards the outboxes, so our puts to it must end first. That may
 * take half the deadline, but always long enough for a sound link. */
MOE_RARE_FN void moe_flush_before_masking(const moe_call *call, uint32_t rank)
{
    const uint64_t half = call->timeout_ns / 2, least = 20000000;
    if (!moe_peer_of(call, rank)->mapped && wb_alive(call->ctx, (int)rank))
        wb_flush_within(moe_link(call, rank), half > least ? half : least, WB_THREAD);
}

/* For a rank that no wait has masked. */
MOE_RARE_FN void moe_flush_and_tell(const moe_call *call, uint32_t rank)
{
    if (wb_load64(&moe_peer_of(call, rank)->told))
        return;
    moe_flush_before_masking(call, rank);
    moe_tell(call, rank);
}

MOE_RARE_FN void moe_mask(const moe_call *call, uint32_t rank)
{
    if (wb_load32(moe_mask_of(call, rank)))
        return;
    wb_store32(moe_mask_of(call, rank), 1);
    moe_tell(call, rank);
}

/* For a queued rank; one thread calls it. */
MOE_RARE_FN void moe_put(const moe_call *call, uint32_t rank, uint64_t to, uint64_t from,
                         uint64_t bytes)
{
    if (wb_put(moe_link(call, rank), wb_at(call->buffer, to), wb_at(call->buffer, from), bytes,
               WB_THREAD) != WB_OK)
        wb_store32(moe_mask_of(call, rank), 1);
}

#endif
