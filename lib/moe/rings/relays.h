/* Choosing relays. A *node* is a set of ranks that map each other. A sender puts a token once to a
 * queued node, to its *relay* there, and the node's other ranks read it from the relay's memory.
 *
 * The sender alone chooses, for each exchange, and tells every rank. It goes by what it knows then,
 * so an exchange can still meet a relay that has just failed. */
#ifndef WB_MOE_RELAYS_H
#define WB_MOE_RELAYS_H

#include "rings/cells.h"

/* Whether either of two ranks of one node has told us that it masked the other. */
WB_DEVICE_FN bool moe_are_estranged(const moe_call *call, uint32_t a, uint32_t b)
{
    return (wb_load64(&moe_peer_of(call, a)->refusals) >> moe_seat_of(call, b)->position |
            wb_load64(&moe_peer_of(call, b)->refusals) >> moe_seat_of(call, a)->position) &
           1;
}

/* The rank with our own position, or the next one that takes part and has a link to us. */
WB_DEVICE_FN uint32_t moe_pick_relay(const moe_call *call, moe_block block, moe_seat seat)
{
    MOE_ROLLED
    for (uint32_t later = 0; later < seat.size; later++) {
        const uint32_t position = (moe_seat_of(call, call->rank)->position + later) % seat.size,
                       rank = moe_rank_at(call, seat.node, position);
        if (moe_rank_words(block)[rank] == MOE_QUEUED && wb_alive(call->ctx, (int)rank) &&
            !moe_is_boxed(call, rank))
            return rank;
    }
    return MOE_NOBODY;
}

/* Sets each peer's `holder`, after moe_begin_send. Leaves each node's relay in moe_counters(). */
WB_DEVICE_FN void moe_choose_holders(const moe_call *call, moe_block block)
{
    uint32_t *relays = moe_counters(&call->plan, block);
    FOR_THREADS (rank, call->relays ? call->plan.nranks : 0, block)
        if (moe_seat_of(call, rank)->position == 0)
            relays[moe_seat_of(call, rank)->node] =
                moe_pick_relay(call, block, *moe_seat_of(call, rank));
    wb_scope_sync(WB_BLOCK);
    FOR_THREADS (rank, call->plan.nranks, block) {
        const uint64_t route = moe_rank_words(block)[rank];
        const uint32_t relay = call->relays ? relays[moe_seat_of(call, rank)->node] : MOE_NOBODY;
        moe_peer_of(call, rank)->holder =
            route == MOE_SKIPPED                                          ? MOE_NOBODY
            : route != MOE_QUEUED                                         ? call->rank
            : relay == MOE_NOBODY || moe_are_estranged(call, rank, relay) ? rank
                                                                          : relay;
    }
    wb_scope_sync(WB_BLOCK);
}

/* A bit for each position on a queued rank's node that has the same holder. `*all` says whether
 * those are all that take part there. */
WB_DEVICE_FN uint64_t moe_readers_with(const moe_call *call, uint32_t rank, bool *all)
{
    const moe_seat seat = *moe_seat_of(call, rank);
    uint64_t readers = 0;
    *all = true;
    MOE_ROLLED
    for (uint32_t position = 0; position < seat.size; position++) {
        const uint64_t holder = moe_peer_of(call, moe_rank_at(call, seat.node, position))->holder;
        if (holder == moe_peer_of(call, rank)->holder)
            readers |= (uint64_t)1 << position;
        else
            *all &= holder == MOE_NOBODY;
    }
    return readers;
}

/* The relay that may sum the rows of `rank`'s node in a combine, after moe_begin_send; or
 * MOE_NOBODY. Only the dispatch's relay knows our tokens, and it waits for all whom it served. So
 * after any mask among those, each rank there sends its rows by itself, if it has a link. */
WB_DEVICE_FN uint32_t moe_summing_relay(const moe_call *call, moe_block block, moe_seat seat)
{
    uint32_t relay = MOE_NOBODY;
    MOE_ROLLED
    for (uint32_t position = 0; position < seat.size; position++) {
        const uint32_t rank = moe_rank_at(call, seat.node, position),
                       its = moe_account_of(call, rank)->relay;
        if (its == MOE_NOBODY)
            continue;
        const bool is_out = moe_rank_words(block)[rank] == MOE_SKIPPED ||
                            !wb_alive(call->ctx, (int)rank) || moe_are_estranged(call, rank, its);
        if (is_out && !moe_is_boxed(call, rank))
            return MOE_NOBODY;
        relay = its;
    }
    return relay;
}

#endif
