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
 * MOE_WHOLE. So counter / MOE_WHOLE counts whole kernels, in whatever order their blocks run.
 *
 * To a mapped rank, a block stores the rows and adds its share to `arrivals` there. To a queued
 * rank it puts the rows from an outbox, and the block that ends last sets one signal. boxes.h is
 * about ranks that have no link to each other.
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
    return moe_message_on(plan, turn.side, sender);
}

/* One copy of a dispatch's tokens serves all queued ranks, and the mapped ones that pull. */
WB_DEVICE_FN uint64_t moe_outbox_at(const moe_plan *plan, moe_turn turn, bool cautious)
{
    return plan->dispatch_outbox_at + (cautious ? 2 : turn.side) * plan->outbox_bytes;
}

/* Block 0 makes the shares up to MOE_WHOLE. */
WB_DEVICE_FN uint64_t moe_share_of(moe_block block)
{
    return block.index == 0 ? MOE_WHOLE - (block.count - 1) : 1;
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
