/* The protocol that all exchanges share. Start here; plan.h draws the memory.
 *
 * An *exchange* is one dispatch or one combine, on all ranks. Its rows go one of three ways:
 *
 * - inbox/ holds a small batch whole, in the receivers' memory or the sender's.
 * - rings/ streams them through bounded memory, from which mapped ranks pull. Only this way has
 *   relays and replays. rings/cells.h explains it.
 * - in_place.h sums a combine's rows straight from the experts' output.
 *
 * In every way each rank *sends* to every rank, and *receives* from every rank: through the inboxes
 * the rows themselves, and before rows stream, a message that says what will come. Each kind has
 * two inboxes, its *sides*, so that two exchanges can be in flight. A kind and a side make a
 * *slot*. Exchange n uses side n % 2, and is that slot's *round* n / 2.
 *
 *     sender                                          receiver
 *     send, round r
 *       waits for credit r      <-------------------  its first kernel after receiving round r - 1
 *       writes its rows         ------------------->  (the inbox)
 *       announces its arrival   ------------------->  receive, round r
 *                                                       waits for every rank's arrival
 *                                                       reads the inbox
 *
 * The host numbers nothing, since it does not see a graph's replays. The counters are on the device
 * and only rise. Each block adds its *share* to a counter, and a kernel's shares add up to
 * MOE_WHOLE. So counter / MOE_WHOLE counts whole kernels, and blocks never wait for each other.
 *
 * To a mapped rank, a block stores the rows and adds its share to `arrivals` there. To a queued
 * rank it puts the rows from an outbox, and the block that ends last sets one signal.
 *
 * A wait that passes its deadline *masks* the rank until the next reset. Two rules keep a masked
 * rank harmless, wherever it has stopped:
 *
 * 1. Rows that it may still write are not used again. In a dispatch each sender has its own part of
 *    the inbox. In a combine senders share it; see inbox/places.h.
 * 2. An outbox that a signal or an arrival still vouches for is not overwritten. A credit shows
 *    that our puts have left the outbox, and that mapped ranks have read it, but a masked rank
 *    gives none. So a send that leaves out such a rank is *cautious*: it uses a third outbox, from
 *    which nobody pulls, and signals a rank only once the puts have landed. No signal ever waits
 *    behind a put from that outbox, so the next send may overwrite it. */
#ifndef WB_MOE_EXCHANGE_H
#define WB_MOE_EXCHANGE_H

#include "common/handles.h"
#include "common/waits.h"

/* In a send, moe_rank_words() holds for each rank one of these, or else the address of that rank's
 * mapped buffer. */
enum { MOE_SKIPPED = 0, MOE_QUEUED = 1 };

/* An exchange's number, taken apart. */
typedef struct moe_turn {
    uint32_t slot, side; /* slot = 2 * kind + side */
    uint64_t round;
} moe_turn;

WB_DEVICE_FN moe_turn moe_turn_of(uint32_t kind, uint64_t exchange)
{
    const moe_turn turn = {kind * 2 + (uint32_t)(exchange % 2), (uint32_t)(exchange % 2),
                           exchange / 2};
    return turn;
}

WB_DEVICE_FN uint64_t moe_exchange_of(moe_turn turn)
{
    return 2 * turn.round + turn.side;
}

WB_DEVICE_FN uint64_t moe_stamp(moe_turn turn)
{
    return (turn.round + 1) << MOE_STAMP_ROUND_SHIFT;
}

/* The dispatch's number and the rows' width share their bits. The factor is odd, so any other width
 * gives other bits, and large, so that a near number does not make up for that. */
WB_DEVICE_FN uint64_t moe_combine_stamp_of(const moe_call *call)
{
    return (call->handle->origin + call->shape.hidden / 8 * 81007u) & MOE_STAMP_DISPATCH;
}

/* Leaves in a stamp only the news that concerns `rank`. */
WB_DEVICE_FN uint64_t moe_stamp_for(const moe_call *call, uint32_t rank, uint64_t stamp)
{
    const uint64_t personal = stamp & (MOE_STAMP_INCOMPLETE | MOE_STAMP_RELAYED);
    return MOE_SELDOM(personal) ? stamp ^ (personal & ~moe_account_of(call, rank)->news) : stamp;
}

/* Where `sender`'s message lies in any rank's buffer. */
WB_DEVICE_FN uint64_t moe_message_at(const moe_plan *plan, moe_turn turn, uint32_t sender)
{
    return plan->dispatch_inbox_at + (turn.side * plan->nranks + sender) * plan->message_bytes;
}

/* One copy of a dispatch's message serves every queued rank. */
WB_DEVICE_FN uint64_t moe_outbox_at(const moe_plan *plan, moe_turn turn, bool cautious)
{
    return plan->dispatch_outbox_at + (cautious ? 2 : turn.side) * plan->outbox_bytes;
}

/* Tells the peers which slots this rank has finished reading. A slot is free only when all blocks
 * of its receive have ended, so the next kernel does this, before it waits for anything. One warp
 * works. */
WB_DEVICE_FN void moe_return_credits(const moe_call *call, moe_block block)
{
    moe_state *state = moe_state_of(call);
    if (block.index != 0 || block.thread / MOE_WARP != MOE_BLOCK_WARPS - 1)
        return;
    uint32_t owed = 0;
    const uint32_t first_rank = moe_min(block.thread % MOE_WARP, call->plan.nranks - 1);
    moe_prefetch(moe_peer_of(call, first_rank));
    const uint32_t first_masked =
        wb_load32(moe_mask_of(call, first_rank)); /* issued early, to overlap the loads below */
    for (uint32_t slot = 0; slot < MOE_SLOTS; slot++)
        owed |= (uint32_t)(state->received[slot] / MOE_WHOLE != state->credited[slot]) << slot;
    const uint64_t moved = state->spares_used ? MOE_HAS_MOVED_PLACES : 0;
    wb_scope_sync(WB_WARP);
    MOE_ROLLED
    for (; owed; owed &= owed - 1) {
        const uint32_t slot = moe_lowest_bit(owed);
        const uint64_t rounds = state->received[slot] / MOE_WHOLE,
                       offset = MOE_PEER_FIELD(call->plan, call->rank, credit) + slot * 8;
        FOR_LANES (rank, call->plan.nranks, block) {
            char *mapped = moe_peer_of(call, rank)->mapped;
            if (wb_load32(moe_mask_of(call, rank)))
                continue;
            if (mapped) /* no fence: the receive's reads ended with its kernel */
                wb_store64(mapped + offset, 2 * rounds + moved);
            else if (block.any_queued)
                moe_put_word(call, rank, offset, 2 * rounds + moved);
        }
        if (block.thread % MOE_WARP == 0)
            state->credited[slot] = rounds;
    }
    /* A rank that the caller has masked has not been told yet. */
    if (first_masked || call->plan.nranks > MOE_WARP)
        FOR_LANES (rank, call->plan.nranks, block)
            if (wb_load32(moe_mask_of(call, rank)))
                moe_tell(call, rank);
}

/* Block 0 makes the shares up to MOE_WHOLE. */
WB_DEVICE_FN uint64_t moe_share_of(moe_block block)
{
    return block.index == 0 ? MOE_WHOLE - (block.count - 1) : 1;
}

/* A masked rank that may still read an outbox, or be put rows from it, makes a send cautious. */
WB_DEVICE_FN bool moe_holds_outbox(uint32_t kind, bool mapped)
{
    return !mapped || kind == MOE_DISPATCH;
}

/* Adds the block's share to the tickets, and looks for each rank's credit. The first warp calls it,
 * with a lane for each rank. It loads both sides' credits, so that those loads need not wait for
 * the ticket. */
WB_DEVICE_FN void moe_find_room(const moe_call *call, moe_block block, uint32_t kind)
{
    uint64_t ticket = block.thread == 0 ? wb_rank_fetch_add(&moe_state_of(call)->tickets[kind],
                                                            moe_share_of(block))
                                        : 0;
    bool cautious = false, must_wait = false;
    MOE_ROLLED
    for (uint32_t first = 0; first < call->plan.nranks; first += MOE_WARP) {
        const uint32_t rank = moe_min(first + block.thread, call->plan.nranks - 1);
        const moe_peer *peer = moe_peer_of(call, rank);
        const uint64_t even = wb_load64(&peer->credit[2 * kind]),
                       odd = wb_load64(&peer->credit[2 * kind + 1]);
        const bool masked = moe_is_masked(call, rank),
                   has_masked_us = moe_has_masked_us(call, rank);
        const char *mapped = peer->mapped;
        ticket = moe_warp_take64(ticket, 0);
        const moe_turn turn = moe_turn_of(kind, ticket / MOE_WHOLE);
        if (rank != first + block.thread)
            continue;
        const uint64_t credit = turn.side ? odd : even;
        must_wait |= !masked && (has_masked_us || credit / 2 < turn.round);
        cautious |= masked && moe_holds_outbox(kind, mapped);
        moe_counters(&call->plan, block)[rank] = credit & MOE_HAS_MOVED_PLACES;
        moe_rank_words(block)[rank] = masked   ? (uint64_t)MOE_SKIPPED
                                      : mapped ? (uint64_t)mapped
                                               : (uint64_t)MOE_QUEUED;
        if (!masked && mapped) /* warms the TLB for the arrival, which ends the send */
            moe_prefetch(mapped + MOE_PEER_FIELD(call->plan, call->rank, arrivals));
    }
    wb_acquire_system(); /* orders the credit before our stores into the slot */
    cautious = moe_warp_ballot(cautious);
    must_wait = moe_warp_ballot(must_wait);
    if (block.thread == 0) {
        block.scratch->exchange = ticket / MOE_WHOLE;
        block.scratch->cautious = cautious;
        block.scratch->must_wait = must_wait;
    }
}

/* Returns credits, and numbers this send. It fills moe_rank_words(), and moe_counters() for
 * inbox/places.h, but they hold only after moe_ensure_room. The other warps go on meanwhile. */
WB_DEVICE_FN void moe_take_ticket(const moe_call *call, moe_block block, uint32_t kind)
{
    moe_return_credits(call, block);
    if (block.thread < MOE_WARP)
        moe_find_room(call, block, kind);
}

/* Once the block has synchronised after moe_take_ticket. */
WB_DEVICE_FN moe_turn moe_turn_of_send(moe_block block, uint32_t kind)
{
    return moe_turn_of(kind, block.scratch->exchange);
}

MOE_RARE_FN void moe_await_credits(const moe_call *call, moe_block block, moe_turn turn)
{
    bool cautious = block.scratch->cautious;
    FOR_THREADS (rank, call->plan.nranks, block) {
        uint64_t *route = &moe_rank_words(block)[rank];
        const uint64_t *credit = &moe_peer_of(call, rank)->credit[turn.slot];
        if (*route != MOE_SKIPPED &&
            (moe_has_masked_us(call, rank) || wb_load64(credit) / 2 < turn.round) &&
            !moe_await_word(call, rank, turn.slot, credit, 2 * turn.round, block.index == 0)) {
            cautious |= moe_holds_outbox(turn.slot / 2, *route != MOE_QUEUED);
            *route = MOE_SKIPPED;
        }
        moe_counters(&call->plan, block)[rank] = wb_load64(credit) & MOE_HAS_MOVED_PLACES;
        wb_acquire_system(); /* orders the credit before our stores into the slot */
    }
    cautious = moe_block_any(cautious);
    if (block.thread == 0) {
        block.scratch->cautious = cautious;
        block.scratch->must_wait = false;
    }
    wb_scope_sync(WB_BLOCK);
}

/* Waits for the credits that moe_take_ticket did not find, or masks their ranks. */
WB_DEVICE_FN void moe_ensure_room(const moe_call *call, moe_block block, moe_turn turn)
{
    if (MOE_SELDOM(block.scratch->must_wait))
        moe_await_credits(call, block, turn);
}

/* Begins a send that is the work of one block. */
WB_DEVICE_FN moe_turn moe_begin_send(const moe_call *call, moe_block block, uint32_t kind)
{
    moe_take_ticket(call, block, kind);
    wb_scope_sync(WB_BLOCK);
    const moe_turn turn = moe_turn_of_send(block, kind);
    moe_ensure_room(call, block, turn);
    return turn;
}

/* Counts this block as ended, and says in the scratch whether it is the last. Blocks can disagree
 * on whether a rank is masked, so it also counts those that were cautious. One thread calls it. */
WB_DEVICE_FN void moe_count_block(const moe_call *call, moe_block block)
{
    uint64_t *finished = &moe_state_of(call)->finished_blocks, before = 0;
    const uint64_t own = (uint64_t)block.scratch->cautious << 32 | moe_share_of(block);
    if (block.count > 1) {
        wb_release_rank(); /* this block's puts come before its count... */
        before = wb_rank_fetch_add(finished, own);
        wb_acquire_rank(); /* ...and all of them before the last block's signals */
    }
    const uint64_t all = before + own;
    if ((uint32_t)all == MOE_WHOLE)
        wb_store64(finished, 0);
    block.scratch->is_last = (uint32_t)all == MOE_WHOLE;
    block.scratch->any_cautious = (uint32_t)(all >> 32);
}

/* Announces this block's stores to the mapped ranks, behind a fence in its first thread at least.
 * With queued ranks it returns true in the block that ends last, which then signals them for all.
 */
WB_DEVICE_FN bool moe_end_block(const moe_call *call, moe_block block, moe_turn turn,
                                uint64_t stamp)
{
    wb_scope_sync(WB_BLOCK);
    if (block.any_queued) {
        if (block.thread == 0)
            moe_count_block(call, block);
        wb_scope_sync(WB_BLOCK);
    }
    FOR_THREADS (rank, call->plan.nranks, block) {
        const uint64_t mapped = moe_rank_words(block)[rank];
        moe_peer *ours = mapped > MOE_QUEUED ? moe_our_words_at(call, (char *)mapped) : NULL;
        if (ours && turn.slot / 2 == MOE_COMBINE && block.index == 0)
            wb_store64(&ours->stamps[turn.side], moe_stamp_for(call, rank, stamp));
        wb_release_system(); /* orders this block's rows before its arrival */
        if (ours)
            wb_atomic_add64(&ours->arrivals[turn.slot], moe_share_of(block));
    }
    return block.any_queued && block.scratch->is_last;
}

/* Whether `rank` is queued and still takes part. It reads the mask afresh, since another block may
 * have masked the rank and left out its own rows. */
WB_DEVICE_FN bool moe_awaits_signal(const moe_call *call, moe_block block, uint32_t rank)
{
    return moe_rank_words(block)[rank] == MOE_QUEUED && !wb_load32(moe_mask_of(call, rank));
}

/* The send's last block calls this, after all puts to that rank. */
MOE_RARE_FN void moe_signal_queued(const moe_call *call, uint32_t rank, uint32_t slot,
                                   uint64_t stamp, bool cautious)
{
    if (cautious && !moe_await_flush(call, rank, 0))
        return;
    if (wb_signal(moe_link(call, rank), moe_arrival_signal(call, call->rank, slot), WB_SET,
                  moe_stamp_for(call, rank, stamp)) != WB_OK)
        moe_give_up(call, rank);
}

/* After moe_end_block has returned true. The last warps do it, while the first is at its fence. */
WB_DEVICE_FN void moe_signal_all_queued(const moe_call *call, moe_block block, moe_turn turn,
                                        uint64_t stamp, bool cautious)
{
    FOR_THREADS (rank, call->plan.nranks, moe_from_the_end(block))
        if (moe_awaits_signal(call, block, rank))
            moe_signal_queued(call, rank, turn.slot, stamp, cautious);
}

/* The low bits of the rounds received. These are plain loads, so that the L1 cache serves all
 * warps. Other blocks may add their shares meanwhile, but a sum cannot reach the next round without
 * this block's. */
WB_DEVICE_FN moe_rounds moe_rounds_received(const moe_call *call, uint32_t kind)
{
    const uint64_t *received = &moe_state_of(call)->received[2 * kind];
    const moe_rounds rounds = {(uint32_t)(received[0] / MOE_WHOLE),
                               (uint32_t)(received[1] / MOE_WHOLE)};
    return rounds;
}

WB_DEVICE_FN bool moe_is_next_round(moe_rounds received, moe_turn turn)
{
    return (turn.side ? received.odd : received.even) == (uint32_t)turn.round;
}

/* False, in every thread, unless the handle names a send of ours that is not yet received. */
WB_DEVICE_FN bool moe_begin_receive(const moe_call *call, moe_block block, uint32_t kind,
                                    moe_turn *turn)
{
    const uint64_t exchange = call->handle->exchange[kind];
    const moe_rounds received = moe_rounds_received(call, kind);
    const bool current = moe_handle_is_current(call);
    if (block.thread < call->plan.nranks) { /* fetches what the wait will read */
        moe_prefetch(moe_peer_of(call, block.thread)->arrivals);
        moe_prefetch(moe_mask_of(call, block.thread));
    }
    moe_return_credits(call, block);
    *turn = moe_turn_of(kind, exchange - 1);
    const bool awaited = current & (exchange != 0) & moe_is_next_round(received, *turn);
    if (MOE_SELDOM(!awaited) && block.index == 0 && block.thread == 0)
        moe_fail(call, MOE_BAD_HANDLE, 0, 0);
    return awaited;
}

/* Waits for `rank`'s rows; false if it is masked. All blocks of a receive get the same answer. */
WB_DEVICE_FN bool moe_has_arrived(const moe_call *call, moe_block block, uint32_t rank,
                                  moe_turn turn)
{
    const uint64_t wanted = (turn.round + 1) * MOE_WHOLE;
    const uint32_t masked = wb_load32(moe_mask_of(call, rank));
    const moe_peer *peer = moe_peer_of(call, rank);
    uint64_t arrivals = wb_load64(&peer->arrivals[turn.slot]);
    const bool queued = block.any_queued && !peer->mapped;
    MOE_ROLLED
    for (uint32_t polls = call->wait_ns ? 1 : MOE_EAGER_POLLS;
         arrivals < wanted && !masked && polls; polls--)
        arrivals =
            queued ? moe_settle_arrival(
                         call, rank, turn.slot, wanted, arrivals,
                         moe_read_signal(call, moe_arrival_signal(call, rank, turn.slot)), false)
                   : wb_load64(&peer->arrivals[turn.slot]);
    const bool arrived =
        !masked && ((arrivals >= wanted && arrivals < MOE_GIVEN_UP) ||
                    moe_await_arrival(call, rank, turn.slot, wanted, block.index == 0));
    wb_acquire_system(); /* orders the arrival before our reads of the rows */
    return arrived;
}

/* Adds this block's share to the received rounds. The block must have synchronised since
 * moe_begin_receive, or one of its threads could take the round for received already. */
WB_DEVICE_FN void moe_take_round(const moe_call *call, moe_block block, moe_turn turn)
{
    if (block.thread == MOE_BLOCK_THREADS - 1)
        wb_rank_fetch_add(&moe_state_of(call)->received[turn.slot], moe_share_of(block));
}

/* True in the block that gets here last, which then sees all that the others did. */
WB_DEVICE_FN bool moe_is_last_block(const moe_call *call, moe_block block)
{
    bool is_last = false;
    wb_scope_sync(WB_BLOCK);
    if (block.thread == 0) {
        uint64_t *finished = &moe_state_of(call)->pass.finished_blocks;
        wb_release_rank(); /* this block's work comes before its count... */
        is_last = wb_rank_fetch_add(finished, 1) == block.count - 1;
        wb_acquire_system(); /* ...and every block's loads before the last one's checks */
        if (is_last)
            wb_store64(finished, 0);
    }
    return moe_block_any(is_last);
}

#endif
