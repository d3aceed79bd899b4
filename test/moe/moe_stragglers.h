/* Making a rank into one that had stopped in the middle of a call. */
#ifndef WB_TEST_MOE_STRAGGLERS_H
#define WB_TEST_MOE_STRAGGLERS_H

#include "../../lib/moe/moe.h"
#include "moe/moe_rank.h"

/* As if the rank had stopped just after it had looked for word of its masking. */
static inline void forget_being_masked(moe_rank *self)
{
    const moe_call *call = &self->moe->call;
    moe_peer *peers = (moe_peer *)(call->base + call->plan.peers_at);
    const uint64_t never = 0;
    for (int rank = 0; rank < self->shape.nranks; rank++)
        world_copy(self->rank, &peers[rank].masked_us, &never, sizeof never);
}

#endif
