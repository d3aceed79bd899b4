/* Waiting for a peer's credit, its data or our puts to it, under a deadline that heartbeats can
 * extend. */
#ifndef WB_MOE_WAITS_H
#define WB_MOE_WAITS_H

#include "common/peers.h"

#define MOE_RESTARTS 2 /* how often a deadline may start anew for a rank that is itself waiting */

typedef struct moe_wait {
    uint64_t started, last_beat; /* by our clock */
    uint64_t heartbeat;          /* the awaited rank's last heartbeat, as of `started` */
    uint32_t restarts;
    bool beats; /* whether this waiter sends the rank's heartbeats */
} moe_wait;

WB_DEVICE_FN moe_wait moe_begin_wait(const moe_call *call, uint32_t rank, bool beats)
{
    const uint64_t now = wb_clock_ns();
    const moe_wait wait = {now, now, wb_load64(&moe_peer_of(call, rank)->heartbeat), 0, beats};
    return wait;
}

/* Tells the other ranks that we are alive but held up. They may already wait for us in their next
 * call, with a deadline that would end before ours. */
MOE_RARE_FN void moe_send_heartbeat(const moe_call *call, uint32_t awaited, uint64_t now)
{
    MOE_ROLLED
    for (uint32_t rank = 0; rank < call->plan.nranks; rank++)
        if (rank != awaited && rank != call->rank && !wb_load32(moe_mask_of(call, rank)))
            moe_put_word(call, rank, MOE_PEER_FIELD(call->plan, call->rank, heartbeat), now);
}

/* The time used of the deadline. A deadline that ends after a heartbeat from `rank` starts anew. */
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

/* One turn of a wait for `rank`; false when it is time to give up. `*signal` gets the value of that
 * rank's signal for the slot. */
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

/* Waits for the rank's credit for `round`, or masks it. */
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

/* Waits until our puts to a queued rank have landed, or masks it. It flushes for half a deadline at
 * a time, so that heartbeats go out in between. */
MOE_RARE_FN bool moe_await_flush(const moe_call *call, uint32_t rank, uint32_t channel)
{
    const wb_link link = wb_link_to(call->ctx, (int)rank, (int)channel);
    moe_wait wait = moe_begin_wait(call, rank, true);
    wb_status status;
    do
        status = wb_flush_within(link, call->timeout_ns / 2, WB_THREAD);
    while (status == WB_ERR_TIMEOUT && moe_time_waited(call, rank, &wait) <= call->timeout_ns &&
           !wb_load32(moe_mask_of(call, rank)));
    if (status != WB_OK)
        moe_give_up(call, rank);
    return status == WB_OK;
}

/* Waits for the rank's arrival, or masks it. Blocks may reach their deadlines on either side of the
 * arrival, so the first compare-and-swap on `arrivals` decides for all of them. */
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
            wb_release_rank(); /* orders the stamp and the signalled rows before the arrival */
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

/* The block that sends heartbeats also adds to the caller's wait times. */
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
