/* Waiting for a peer's credit, its data or our puts to it, under a deadline that heartbeats can
 * extend. */
#ifndef WB_MOE_WAITS_H
#define WB_MOE_WAITS_H

#include "common/boxes.h"

#define MOE_RESTARTS 2 /* how often a deadline may start anew for a rank that is itself waiting */

/* A wait polls so often before it first looks at its link and its deadline. That takes several
 * trips to memory, and the link's CQE may lie in the host's. */
#define MOE_EAGER_POLLS (MOE_WARP == 1 ? 1u : 1024u)

typedef struct moe_wait {
    uint64_t started, last_beat; /* by our clock */
    uint64_t heartbeat;          /* the awaited rank's last heartbeat, as of `started` */
    uint32_t restarts;           /* that are left */
    bool beats;                  /* whether this waiter sends the rank's heartbeats */
} moe_wait;

WB_DEVICE_FN moe_wait moe_begin_wait(const moe_call *call, uint32_t rank, bool beats)
{
    const uint64_t now = wb_clock_ns();
    const moe_wait wait = {now, now, wb_load64(&moe_peer_of(call, rank)->heartbeat), MOE_RESTARTS,
                           beats};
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

/* True in one caller every half deadline, which is then to tell the ranks that we are at work. */
WB_DEVICE_FN bool moe_is_beat_due(const moe_call *call, uint64_t now)
{
    uint64_t *last_beat = &moe_state_of(call)->pass.last_beat;
    const uint64_t last = wb_load64(last_beat);
    return MOE_SELDOM(now > last && now - last > call->timeout_ns / 2) &&
           wb_compare_swap64(last_beat, last, now);
}

/* The time used of the deadline. A deadline that ends after a heartbeat from `rank` starts anew. */
WB_DEVICE_FN uint64_t moe_time_waited(const moe_call *call, uint32_t rank, moe_wait *wait)
{
    const uint64_t now = wb_clock_ns();
    if (now - wait->started > call->timeout_ns) {
        const uint64_t heartbeat = wb_load64(&moe_peer_of(call, rank)->heartbeat);
        if (heartbeat == wait->heartbeat || wait->restarts == 0)
            return now - wait->started;
        wait->heartbeat = heartbeat;
        wait->started = now;
        wait->restarts--;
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
    const bool has_box = call->has_boxes && moe_peer_of(call, rank)->box,
               has_keeper = MOE_SELDOM(has_box) && moe_collect_words(call, rank, slot);
    const uint64_t waited = moe_time_waited(call, rank, wait);
    wb_pause(0, waited > 1000000);
    const bool hopeless = waited > call->timeout_ns || wb_load32(moe_mask_of(call, rank)) ||
                          moe_has_masked_us(call, rank);
    if (MOE_SELDOM(has_box) &&
        moe_is_boxed(call, rank)) /* the link to ourselves tells of an abort */
        return wb_test(moe_link(call, call->rank), moe_arrival_signal(call, rank, slot), signal) ==
                   WB_OK &&
               has_keeper && wb_alive(call->ctx, (int)rank) && !hopeless;
    return wb_test(moe_link(call, rank), moe_arrival_signal(call, rank, slot), signal) == WB_OK &&
           !hopeless;
}

/* Waits until a word that the rank sets is at least `wanted`, or masks the rank. */
MOE_RARE_FN bool moe_await_word(const moe_call *call, uint32_t rank, uint32_t slot,
                                const uint64_t *word, uint64_t wanted, moe_wait wait)
{
    uint64_t signal;
    while (moe_keep_waiting(call, rank, slot, &wait, &signal))
        if (wb_load64(word) >= wanted)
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

/* Makes a queued rank's signal into its arrival, or with `gives_up` rules that out. Blocks may
 * reach their deadlines on either side of the arrival, so the first compare-and-swap decides for
 * all of them. It takes the rank's `arrivals` as last read, and returns them as they are then. */
WB_DEVICE_FN uint64_t moe_settle_arrival(const moe_call *call, uint32_t rank, uint32_t slot,
                                         uint64_t wanted, uint64_t arrivals, uint64_t signal,
                                         bool gives_up)
{
    moe_peer *peer = moe_peer_of(call, rank);
    const bool signalled = (signal >> MOE_STAMP_ROUND_SHIFT) * MOE_WHOLE >= wanted;
    for (; arrivals < wanted && (signalled || gives_up);
         arrivals = wb_load64(&peer->arrivals[slot])) {
        const uint64_t settled = signalled ? wanted : arrivals | MOE_GIVEN_UP;
        if (signalled && slot / 2 == MOE_COMBINE)
            wb_store64(&peer->stamps[slot % 2], signal);
        wb_release_rank(); /* orders the stamp and the signalled rows before the arrival */
        if (wb_compare_swap64(&peer->arrivals[slot], arrivals, settled))
            return settled;
    }
    return arrivals;
}

/* Reads a signal in our buffer. A link to no peer in particular has no CQE to read. */
WB_DEVICE_FN uint64_t moe_read_signal(const moe_call *call, wb_ref signal)
{
    uint64_t seen = 0;
    wb_test(wb_link_to(call->ctx, WB_ANY_PEER, 0), signal, &seen);
    return seen;
}

WB_DEVICE_FN uint64_t moe_message_on(const moe_plan *plan, uint32_t side, uint32_t sender)
{
    return plan->dispatch_inbox_at + (side * plan->nranks + sender) * plan->message_bytes;
}

/* Waits for the rank's arrival, or masks it. */
WB_DEVICE_FN bool moe_decide_arrival(const moe_call *call, uint32_t rank, uint32_t slot,
                                     uint64_t wanted, bool beats)
{
    for (moe_wait wait = moe_begin_wait(call, rank, beats);;) {
        uint64_t signal = 0;
        const bool patient = moe_keep_waiting(call, rank, slot, &wait, &signal);
        if (MOE_SELDOM(call->has_boxes) && moe_peer_of(call, rank)->box) {
            const uint64_t boxed = moe_collect_stamp(
                call, rank, slot, wanted / MOE_WHOLE - 1,
                (moe_letter *)(call->base + moe_message_on(&call->plan, slot % 2, rank)));
            signal = boxed > signal ? boxed : signal;
        }
        const uint64_t arrivals = moe_settle_arrival(
            call, rank, slot, wanted, wb_load64(&moe_peer_of(call, rank)->arrivals[slot]), signal,
            !patient);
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
