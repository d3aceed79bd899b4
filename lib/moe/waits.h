/* Waiting for a peer's credit, its data or our puts to it, under a deadline that heartbeats can
 * extend. */
#ifndef WB_MOE_WAITS_H
#define WB_MOE_WAITS_H

#include "peers.h"

#define MOE_RESTARTS 2 /* of a wait's deadline, for a rank that is itself waiting */

typedef struct moe_wait {
    uint64_t started, last_beat; /* by our clock */
    uint64_t heartbeat;          /* the awaited rank's, at `started` */
    uint32_t restarts;
    bool beats; /* block 0 speaks for the rank */
} moe_wait;

WB_DEVICE_FN moe_wait moe_begin_wait(const moe_call *call, uint32_t rank, bool beats)
{
    const uint64_t now = wb_clock_ns();
    const moe_wait wait = {now, now, wb_load64(&moe_peer_of(call, rank)->heartbeat), 0, beats};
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
                          moe_has_masked_us(call, rank);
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
        if (wb_load64(&peer->credit[slot]) / 2 >= round)
            return true;
    moe_give_up(call, rank);
    return false;
}

/* Masks a queued rank unless our puts to it land. Half a deadline at a time, for the heartbeats. */
MOE_RARE_FN bool moe_await_flush(const moe_call *call, uint32_t rank, bool beats)
{
    moe_wait wait = moe_begin_wait(call, rank, beats);
    wb_status status;
    do
        status = wb_flush_within(moe_link(call, rank), call->timeout_ns / 2, WB_THREAD);
    while (status == WB_ERR_TIMEOUT && moe_time_waited(call, rank, &wait) <= call->timeout_ns &&
           !wb_load32(moe_mask_of(call, rank)));
    if (status != WB_OK)
        moe_give_up(call, rank);
    return status == WB_OK;
}

/* Masks the rank unless its round arrives. The arrivals word decides between the two. */
WB_DEVICE_FN bool moe_decide_arrival(const moe_call *call, uint32_t rank, uint32_t slot,
                                     uint64_t wanted, bool beats)
{
    moe_peer *peer = moe_peer_of(call, rank);
    uint64_t *word = &peer->arrivals[slot];
    for (moe_wait wait = moe_begin_wait(call, rank, beats);;) {
        uint64_t signal = 0;
        const bool patient = moe_keep_waiting(call, rank, slot, &wait, &signal);
        const bool signalled = (signal >> MOE_STAMP_ROUND_SHIFT) * MOE_WHOLE >= wanted;
        uint64_t arrivals;
        while ((arrivals = wb_load64(word)) < wanted && (signalled || !patient)) {
            if (signalled && slot / 2 == MOE_COMBINE)
                wb_store64(&peer->stamps[slot % 2], signal);
            wb_release_rank(); /* passes on what the signal showed us */
            wb_compare_swap64(word, arrivals, signalled ? wanted : arrivals | MOE_GIVEN_UP);
        }
        if (arrivals & MOE_GIVEN_UP) {
            moe_give_up(call, rank);
            return false;
        }
        if (arrivals >= wanted)
            return true;
    }
}

/* The block that `beats` also keeps the caller's statistics. */
MOE_RARE_FN bool moe_await_arrival(const moe_call *call, uint32_t rank, uint32_t slot,
                                   uint64_t wanted, bool beats)
{
    const uint64_t began = wb_clock_ns();
    const bool arrived = moe_decide_arrival(call, rank, slot, wanted, beats);
    if (beats && call->wait_ns)
        call->wait_ns[rank] += (int64_t)(wb_clock_ns() - began);
    return arrived;
}

#endif
