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

WB_DEVICE_FN void moe_find_peers(const moe_call *call, moe_block block)
{
    FOR_THREADS (rank, call->plan.nranks, block)
        moe_peer_of(call, rank)->mapped =
            (char *)wb_peer_ptr(moe_link(call, rank), wb_at(call->buffer, 0));
}

/* A receive's slot is free once its kernel has ended, so the next kernel says so. That spares every
 * receive a meeting of its blocks, and comes before the next kernel waits for anything. */
WB_DEVICE_FN void moe_return_credits(const moe_call *call, moe_block block)
{
    moe_state *state = moe_state_of(call);
    if (block.index != 0 || block.thread / MOE_WARP != MOE_BLOCK_WARPS - 1)
        return;
    uint32_t owed = 0;
    const uint32_t first_rank = moe_min(block.thread % MOE_WARP, call->plan.nranks - 1);
    moe_prefetch(moe_peer_of(call, first_rank));
    const uint32_t first_masked = wb_load32(moe_mask_of(call, first_rank)); /* leaves with these: */
    for (uint32_t slot = 0; slot < MOE_SLOTS; slot++)
        owed |= (uint32_t)(state->received[slot] != state->credited[slot]) << slot;
    wb_scope_sync(WB_WARP);
    MOE_ROLLED
    for (; owed; owed &= owed - 1) {
        const uint32_t slot = moe_lowest_bit(owed);
        const uint64_t rounds = state->received[slot],
                       offset = MOE_PEER_FIELD(call->plan, call->rank, credit) + slot * 8;
        FOR_LANES (rank, call->plan.nranks, block) {
            char *mapped = moe_peer_of(call, rank)->mapped;
            if (wb_load32(moe_mask_of(call, rank)))
                continue;
            if (mapped) /* the kernel boundary has ordered the slot's reads */
                wb_store64(mapped + offset, rounds);
            else if (block.any_queued)
                moe_put_word(call, rank, offset, rounds);
        }
        if (block.thread % MOE_WARP == 0)
            state->credited[slot] = rounds;
    }
    /* A rank that the caller has masked does not know yet. */
    if (first_masked || call->plan.nranks > MOE_WARP)
        FOR_LANES (rank, call->plan.nranks, block)
            if (wb_load32(moe_mask_of(call, rank)))
                moe_flush_and_tell(call, rank);
}

#define MOE_RESTARTS 2 /* of a wait's deadline, for a rank that is itself waiting */

typedef struct moe_wait {
    uint64_t started, last_beat; /* by our clock */
    uint64_t heartbeat;          /* the awaited rank's, at `started` */
    uint32_t restarts;
    bool beats; /* block 0 speaks for the rank */
    bool flushed;
} moe_wait;

WB_DEVICE_FN moe_wait moe_begin_wait(const moe_call *call, uint32_t rank, bool beats)
{
    const uint64_t now = wb_clock_ns();
    const moe_wait wait = {now, now,   wb_load64(&moe_peer_of(call, rank)->heartbeat),
                           0,   beats, false};
    return wait;
}

/* The others may be waiting for us in their next call, with a deadline that ends before ours. */
MOE_RARE_FN void moe_send_heartbeat(const moe_call *call, uint32_t awaited, uint64_t now)
{
    MOE_ROLLED
    for (uint32_t rank = 0; rank < call->plan.nranks; rank++)
        if (rank != awaited && rank != call->rank && !wb_load32(moe_mask_of(call, rank)))
            moe_put_word(call, rank, MOE_PEER_FIELD(call->plan, call->rank, heartbeat), now);
}

/* How much of the deadline is used. It starts anew if it ends after a heartbeat from `rank`. */
WB_DEVICE_FN uint64_t moe_time_waited(const moe_call *call, uint32_t rank, moe_wait *wait)
{
    const uint64_t now = wb_clock_ns();
    if (now - wait->started > call->timeout_ns) {
        const uint64_t heartbeat = wb_load64(&moe_peer_of(call, rank)->heartbeat);
        if (heartbeat == wait->heartbeat || wait->restarts == MOE_RESTARTS)
            return now - wait->started;
        wait->heartbeat = heartbeat;
        wait->started = now;
        wait->restarts++;
    }
    if (wait->beats && now - wait->last_beat > call->timeout_ns / 2) {
        wait->last_beat = now;
        moe_send_heartbeat(call, rank, now);
    }
    return now - wait->started;
}

/* One turn of a wait for `rank`. False when it is time to give up. `*signal` is the slot's. */
WB_DEVICE_FN bool moe_keep_waiting(const moe_call *call, uint32_t rank, uint32_t slot,
                                   moe_wait *wait, uint64_t *signal)
{
    const uint64_t waited = moe_time_waited(call, rank, wait);
    wb_pause(0, waited > 1000000);
    const bool hopeless = waited > call->timeout_ns || wb_load32(moe_mask_of(call, rank)) ||
                          wb_load32(&moe_peer_of(call, rank)->has_masked_us);
    if (!wait->flushed && (hopeless || waited > call->timeout_ns / 2)) {
        wait->flushed = true;
        moe_flush_before_masking(call, rank);
    }
    return wb_test(moe_link(call, rank), moe_arrival_signal(call, rank, slot), signal) == WB_OK &&
           !hopeless;
}

/* Masks the rank unless it credits the round. */
MOE_RARE_FN bool moe_await_credit(const moe_call *call, uint32_t rank, uint32_t slot,
                                  uint64_t round, bool beats)
{
    const moe_peer *peer = moe_peer_of(call, rank);
    uint64_t signal;
    for (moe_wait wait = moe_begin_wait(call, rank, beats);
         moe_keep_waiting(call, rank, slot, &wait, &signal);)
        if (wb_load64(&peer->credit[slot]) >= round)
            return true;
    moe_mask(call, rank);
    return false;
}

/* Masks the rank unless its round arrives. The arrivals word decides between the two. */
MOE_RARE_FN bool moe_await_arrival(const moe_call *call, uint32_t rank, uint32_t slot,
                                   uint64_t wanted, bool beats)
{
    uint64_t *word = &moe_peer_of(call, rank)->arrivals[slot];
    for (moe_wait wait = moe_begin_wait(call, rank, beats);;) {
        uint64_t signal = 0;
        const bool patient = moe_keep_waiting(call, rank, slot, &wait, &signal);
        const uint64_t arrivals = wb_load64(word);
        if (arrivals & MOE_GIVEN_UP) {
            moe_mask(call, rank);
            return false;
        }
        if (arrivals >= wanted)
            return true;
        if (signal >= wanted || !patient) {
            wb_release_rank(); /* passes on what the signal showed us */
            wb_compare_swap64(word, arrivals, signal >= wanted ? wanted : arrivals | MOE_GIVEN_UP);
        }
    }
}

WB_DEVICE_FN uint64_t moe_share_of(moe_block block)
{
    return block.index == 0 ? MOE_WHOLE - (block.count - 1) : 1;
}

/* By the first warp, whose loads all leave together. */
WB_DEVICE_FN void moe_find_room(const moe_call *call, moe_block block, uint32_t kind)
{
    uint64_t ticket = block.thread == 0 ? wb_rank_fetch_add(&moe_state_of(call)->tickets[kind],
                                                            moe_share_of(block))
                                        : 0;
    MOE_ROLLED
    for (uint32_t first = 0; first < call->plan.nranks; first += MOE_WARP) {
        const uint32_t rank = moe_min(first + block.thread, call->plan.nranks - 1);
        const moe_peer *peer = moe_peer_of(call, rank);
        const uint64_t even = wb_load64(&peer->credit[2 * kind]),
                       odd = wb_load64(&peer->credit[2 * kind + 1]);
        const uint32_t masked = wb_load32(moe_mask_of(call, rank)),
                       has_masked_us = wb_load32(&peer->has_masked_us);
        const char *mapped = peer->mapped;
        ticket = (uint64_t)moe_warp_take((uint32_t)(ticket >> 32), 0) << 32 |
                 moe_warp_take((uint32_t)ticket, 0);
        const moe_turn turn = moe_turn_of(kind, ticket / MOE_WHOLE);
        if (rank != first + block.thread)
            continue;
        const bool has_room =
            !masked && ((!has_masked_us && (turn.side ? odd : even) >= turn.round) ||
                        moe_await_credit(call, rank, turn.slot, turn.round, block.index == 0));
        moe_rank_words(block)[rank] = !has_room ? (uint64_t)MOE_SKIPPED
                                      : mapped  ? (uint64_t)mapped
                                                : (uint64_t)MOE_QUEUED;
        if (has_room && mapped) /* so that the last store does not have to look its page up */
            moe_prefetch(mapped + MOE_PEER_FIELD(call->plan, call->rank, arrivals));
    }
    wb_acquire_system();
    if (block.thread == 0)
        block.scratch->exchange = ticket / MOE_WHOLE;
}

/* Numbers this send, and fills the ranks' words once they have room. Synchronises the block. */
WB_DEVICE_FN moe_turn moe_begin_send(const moe_call *call, moe_block block, uint32_t kind)
{
    moe_return_credits(call, block);
    if (block.thread < MOE_WARP)
        moe_find_room(call, block, kind);
    wb_scope_sync(WB_BLOCK);
    return moe_turn_of(kind, block.scratch->exchange);
}

/* Tells mapped ranks that this block's stores are done. Returns true in the block that ends last,
 * if there are queued ranks: it speaks for all, so that each of those gets one signal. */
WB_DEVICE_FN bool moe_end_block(const moe_call *call, moe_block block, moe_turn turn)
{
    wb_scope_sync(WB_BLOCK);
    FOR_THREADS (rank, call->plan.nranks, block) {
        const uint64_t mapped = moe_rank_words(block)[rank];
        if (mapped > MOE_QUEUED) {
            wb_release_system();
            wb_atomic_add64((char *)mapped + MOE_PEER_FIELD(call->plan, call->rank, arrivals) +
                                turn.slot * 8,
                            moe_share_of(block));
        }
    }
    if (!block.any_queued)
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
    if (block.thread < call->plan.nranks) { /* what the wait will need, meanwhile */
        moe_prefetch(moe_peer_of(call, block.thread)->arrivals);
        moe_prefetch(moe_mask_of(call, block.thread));
    }
    moe_return_credits(call, block);
    *turn = moe_turn_of(kind, exchange - 1);
    const bool sent = owner == (uint64_t)call->buffer && exchange != 0;
    if (!sent && block.index == 0 && block.thread == 0)
        moe_fail(call, MOE_BAD_HANDLE, 0, 0);
    return sent;
}

/* Every block asks, and all get the same answer. */
WB_DEVICE_FN bool moe_has_arrived(const moe_call *call, moe_block block, uint32_t rank,
                                  moe_turn turn)
{
    const uint64_t wanted = (turn.round + 1) * MOE_WHOLE;
    const uint32_t masked = wb_load32(moe_mask_of(call, rank));
    const uint64_t arrivals = wb_load64(&moe_peer_of(call, rank)->arrivals[turn.slot]);
    const bool arrived =
        !masked && ((arrivals >= wanted && arrivals < MOE_GIVEN_UP) ||
                    moe_await_arrival(call, rank, turn.slot, wanted, block.index == 0));
    wb_acquire_system();
    return arrived;
}

/* Once the ranks' words say who has arrived. Synchronises the block. */
WB_DEVICE_FN void moe_take_round(const moe_call *call, moe_block block, moe_turn turn)
{
    wb_scope_sync(WB_BLOCK);
    if (block.index == 0 && block.thread == MOE_BLOCK_THREADS - 1 &&
        moe_state_of(call)->received[turn.slot] <= turn.round)
        moe_state_of(call)->received[turn.slot] = turn.round + 1;
}

#endif
