/* What dispatch and combine share: numbering, credits, signals, deadlines and masks.
 *
 * Exchange n of a kind uses slot n % 2 for the round n / 2. A sender may write a peer's slot once
 * that peer has credited the round before. Nothing is ever cleared: all words only rise. */
#ifndef WB_MOE_EXCHANGE_H
#define WB_MOE_EXCHANGE_H

#include "block.h"

/* Out of line, or every kernel's common path would be strewn with the queued route's code. */
#ifdef __CUDACC__
#define MOE_RARE_FN static __host__ __device__ __noinline__
#else
#define MOE_RARE_FN static
#endif

#define MOE_PEER_FIELD(plan, rank, field) \
    ((plan).peers_at + (rank) * sizeof(moe_peer) + offsetof(moe_peer, field))

/* A send's word for each rank is one of these, or else that rank's mapped buffer. */
enum { MOE_SKIPPED = 0, MOE_QUEUED = 1 };

typedef struct moe_turn {
    uint32_t slot, side; /* side: which of its kind's two slots */
    uint64_t round;
} moe_turn;

WB_DEVICE_FN moe_turn moe_turn_of(uint32_t kind, uint64_t exchange)
{
    const moe_turn turn = {kind * 2 + (uint32_t)(exchange % 2), (uint32_t)(exchange % 2),
                           exchange / 2};
    return turn;
}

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
                 MOE_PEER_FIELD(call->plan, sender, arrived) + slot * WB_SIGNAL_BYTES);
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

MOE_RARE_FN void moe_put_word(const moe_call *call, uint32_t rank, uint64_t offset, uint64_t value)
{
    if (wb_alive(call->ctx, (int)rank) &&
        wb_put64(moe_link(call, rank), wb_at(call->buffer, offset), value) != WB_OK)
        wb_store32(moe_mask_of(call, rank), 1);
}

/* The rank is told, so that if it is only late it stops writing into our memory. */
MOE_RARE_FN void moe_mask(const moe_call *call, uint32_t rank)
{
    if (wb_load32(moe_mask_of(call, rank)))
        return;
    wb_store32(moe_mask_of(call, rank), 1);
    moe_put_word(call, rank, MOE_PEER_FIELD(call->plan, call->rank, has_masked_us), 1);
}

/* For a queued rank; one thread calls it. */
MOE_RARE_FN void moe_put(const moe_call *call, uint32_t rank, uint64_t to, uint64_t from,
                         uint64_t bytes)
{
    if (wb_put(moe_link(call, rank), wb_at(call->buffer, to), wb_at(call->buffer, from), bytes,
               WB_THREAD) != WB_OK)
        wb_store32(moe_mask_of(call, rank), 1);
}

/* A receive's slot is free once its kernel has ended, so the next kernel says so. That spares every
 * receive a meeting of its blocks, and comes before the next kernel waits for anything. */
WB_DEVICE_FN void moe_return_credits(const moe_call *call, moe_block block)
{
    moe_state *state = moe_state_of(call);
    if (block.index != 0 || block.thread / MOE_WARP != MOE_BLOCK_WARPS - 1)
        return;
    uint32_t owed = 0;
    for (uint32_t slot = 0; slot < MOE_SLOTS; slot++)
        owed |= (uint32_t)(state->received[slot] != state->credited[slot]) << slot;
    wb_scope_sync(WB_WARP);
    for (; owed; owed &= owed - 1) {
        const uint32_t slot = moe_lowest_bit(owed);
        const uint64_t rounds = state->received[slot],
                       offset = MOE_PEER_FIELD(call->plan, call->rank, credit) + slot * 8;
        FOR_LANES (rank, call->plan.nranks, block) {
            char *mapped = (char *)wb_peer_ptr(moe_link(call, rank), wb_at(call->buffer, offset));
            if (mapped) /* the kernel boundary has ordered the slot's reads */
                wb_store64(mapped, rounds);
            else if (!wb_load32(moe_mask_of(call, rank)))
                moe_put_word(call, rank, offset, rounds);
        }
        if (block.thread % MOE_WARP == 0)
            state->credited[slot] = rounds;
    }
}

WB_DEVICE_FN bool moe_given_up_on(const moe_call *call, uint32_t rank)
{
    return wb_load32(moe_mask_of(call, rank)) | wb_load32(&moe_peer_of(call, rank)->has_masked_us);
}

/* Waits for a credit, or else for the arrival signal, to reach `wanted`. Masks the rank if not. */
MOE_RARE_FN bool moe_await(const moe_call *call, uint32_t rank, uint32_t slot, bool credit,
                           uint64_t wanted)
{
    const wb_link link = moe_link(call, rank);
    const wb_ref signal = moe_arrival_signal(call, rank, slot);
    const uint64_t started = wb_clock_ns();
    for (;;) {
        const uint64_t waited = wb_clock_ns() - started;
        const bool hopeless = waited > call->timeout_ns || moe_given_up_on(call, rank);
        uint64_t seen = 0;
        const wb_status status = wb_test(link, signal, &seen);
        if ((credit ? wb_load64(&moe_peer_of(call, rank)->credit[slot]) : seen) >= wanted)
            return true;
        if (status != WB_OK || hopeless) {
            moe_mask(call, rank);
            return false;
        }
        wb_pause(0, waited > 1000000);
    }
}

WB_DEVICE_FN uint64_t moe_share_of(moe_block block)
{
    return block.index == 0 ? MOE_WHOLE - (block.count - 1) : 1;
}

/* Numbers this send, and fills the ranks' words once they have room. Synchronises the block. */
WB_DEVICE_FN moe_turn moe_begin_send(const moe_call *call, moe_block block, uint32_t kind,
                                     uint64_t *exchange)
{
    moe_return_credits(call, block);
    uint64_t *ticket = &block.scratch->ticket;
    if (block.thread == 0)
        *ticket =
            wb_rank_fetch_add(&moe_state_of(call)->tickets[kind], moe_share_of(block)) / MOE_WHOLE;
    /* The second warp, so that these loads do not wait for the ticket's. */
    for (uint32_t rank = (block.thread + MOE_BLOCK_THREADS - MOE_WARP) % MOE_BLOCK_THREADS;
         rank < call->plan.nranks; rank += MOE_BLOCK_THREADS) {
        moe_prefetch(moe_peer_of(call, rank)->credit);
        moe_prefetch(&moe_peer_of(call, rank)->has_masked_us);
        moe_prefetch(moe_mask_of(call, rank));
        const char *mapped =
            (const char *)wb_peer_ptr(moe_link(call, rank), wb_at(call->buffer, 0));
        moe_rank_words(block)[rank] = mapped ? (uint64_t)mapped : (uint64_t)MOE_QUEUED;
    }
    wb_scope_sync(WB_BLOCK);
    *exchange = *ticket;
    const moe_turn turn = moe_turn_of(kind, *exchange);
    FOR_THREADS (rank, call->plan.nranks, block) {
        const bool has_room = wb_load64(&moe_peer_of(call, rank)->credit[turn.slot]) >= turn.round;
        if (moe_given_up_on(call, rank) ||
            !(has_room || moe_await(call, rank, turn.slot, true, turn.round))) {
            wb_store32(moe_mask_of(call, rank), 1);
            moe_rank_words(block)[rank] = MOE_SKIPPED;
        }
        wb_acquire_system();
    }
    wb_scope_sync(WB_BLOCK);
    return turn;
}

/* Tells mapped ranks that this block's stores are done. Returns true in the block that ends last,
 * if there are queued ranks: it speaks for all, so that each of those gets one signal. */
WB_DEVICE_FN bool moe_end_block(const moe_call *call, moe_block block, moe_turn turn)
{
    wb_scope_sync(WB_BLOCK);
    FOR_THREADS (rank, call->plan.nranks, block)
        if (moe_rank_words(block)[rank] > MOE_QUEUED)
            wb_signal(moe_link(call, rank), moe_arrival_signal(call, call->rank, turn.slot), WB_ADD,
                      moe_share_of(block));
    if (!call->any_queued)
        return false;
    if (block.thread == 0) {
        wb_release_rank();
        const uint64_t before =
            wb_rank_fetch_add(&moe_state_of(call)->finished_blocks, moe_share_of(block));
        block.scratch->is_last_block = (before + moe_share_of(block)) % MOE_WHOLE == 0;
        wb_acquire_rank();
    }
    wb_scope_sync(WB_BLOCK);
    return block.scratch->is_last_block;
}

/* Another block may have masked it, and left out its share of the data. */
WB_DEVICE_FN bool moe_awaits_signal(const moe_call *call, moe_block block, uint32_t rank)
{
    return moe_rank_words(block)[rank] == MOE_QUEUED && !wb_load32(moe_mask_of(call, rank));
}

MOE_RARE_FN void moe_signal_queued(const moe_call *call, uint32_t rank, uint32_t slot)
{
    if (wb_signal(moe_link(call, rank), moe_arrival_signal(call, call->rank, slot), WB_ADD,
                  MOE_WHOLE) != WB_OK)
        wb_store32(moe_mask_of(call, rank), 1);
}

/* False, in every thread, if the handle is not from a send of ours. */
WB_DEVICE_FN bool moe_begin_receive(const moe_call *call, moe_block block, uint32_t kind,
                                    moe_turn *turn)
{
    const uint64_t owner = call->handle->owner, exchange = call->handle->exchange[kind];
    if (block.index == 0)
        FOR_THREADS (rank, call->plan.nranks, block) { /* what the wait will need, meanwhile */
            moe_prefetch(moe_peer_of(call, rank)->arrived[2 * kind]);
            moe_prefetch(moe_peer_of(call, rank)->verdict);
            moe_prefetch(moe_mask_of(call, rank));
            moe_prefetch(call->ctx);
        }
    moe_return_credits(call, block);
    *turn = moe_turn_of(kind, exchange);
    if (owner != (uint64_t)call->buffer && block.index == 0 && block.thread == 0)
        moe_fail(call, MOE_BAD_HANDLE, 0, 0);
    return owner == (uint64_t)call->buffer;
}

WB_DEVICE_FN bool moe_has_arrived(const moe_call *call, uint32_t rank, moe_turn turn)
{
    const uint64_t wanted = (turn.round + 1) * MOE_WHOLE;
    const bool masked = wb_load32(moe_mask_of(call, rank));
    uint64_t seen = 0;
    wb_test(moe_link(call, rank), moe_arrival_signal(call, rank, turn.slot), &seen);
    return !masked && (seen >= wanted || moe_await(call, rank, turn.slot, false, wanted));
}

/* Block 0 alone waits, and gives its verdict, so that all blocks agree on who is in. */
WB_DEVICE_FN void moe_give_verdict(const moe_call *call, moe_block block, uint32_t rank,
                                   moe_turn turn, uint32_t finding)
{
    moe_rank_words(block)[rank] = finding;
    wb_release_rank();
    wb_store64(&moe_peer_of(call, rank)->verdict[turn.slot], (turn.round + 1) << 32 | finding);
}

/* Fills the ranks' words with block 0's findings, 0 for a masked rank. Synchronises the block. */
WB_DEVICE_FN void moe_take_verdicts(const moe_call *call, moe_block block, moe_turn turn)
{
    if (block.index != 0)
        FOR_THREADS (rank, call->plan.nranks, block) {
            uint64_t verdict;
            do /* block 0 starts first, and its waits have deadlines */
                verdict = wb_rank_load(&moe_peer_of(call, rank)->verdict[turn.slot]);
            while (verdict >> 32 != (uint32_t)(turn.round + 1));
            wb_acquire_rank();
            moe_rank_words(block)[rank] = (uint32_t)verdict;
        }
    wb_scope_sync(WB_BLOCK);
    if (block.index == 0 && block.thread == 0 &&
        moe_state_of(call)->received[turn.slot] <= turn.round)
        moe_state_of(call)->received[turn.slot] = turn.round + 1;
}

#endif
