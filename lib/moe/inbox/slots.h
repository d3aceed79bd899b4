/* Where a dispatch's tokens land. A receiver has a token's *slot* (no relation to an exchange's)
 * for each that it wants, by that token's position. A slot holds the values, the scales, and a
 * label with the choices. The outbox has one for every token, from which queued ranks are put
 * theirs. A mapped rank is *pushed* the whole slot, or else only the label, and then pulls the rest
 * from the outbox. */
#ifndef WB_MOE_SLOTS_H
#define WB_MOE_SLOTS_H

#include "common/exchange.h"

WB_DEVICE_FN uint64_t moe_slot_at(const moe_plan *plan, moe_turn turn, uint32_t sender,
                                  uint32_t position)
{
    return moe_message_at(plan, turn, sender) + plan->tokens_at + position * plan->slot_bytes;
}

WB_DEVICE_FN uint64_t moe_outbox_slot_at(const moe_plan *plan, moe_turn turn, bool cautious,
                                         uint32_t token)
{
    return moe_outbox_at(plan, turn, cautious) + token * plan->slot_bytes;
}

WB_DEVICE_FN uint32_t moe_label_at(const moe_call *call)
{
    return moe_round_up(moe_sent_bytes(call), 16);
}

WB_DEVICE_FN uint32_t moe_used_slot_bytes(const moe_call *call)
{
    const size_t each = sizeof(moe_brief_choice) +
                        (call->dispatch.flags & WB_MOE_CARRY_WEIGHTS ? sizeof(float) : 0);
    return moe_label_at(call) + (uint32_t)(sizeof(moe_label) + (size_t)call->dispatch.top_k * each);
}

#endif
