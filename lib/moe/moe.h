/* The host's state, shared by the files of libwarpbell_moe. */
#ifndef WB_MOE_MOE_H
#define WB_MOE_MOE_H

#include <sys/types.h>

#include "launch.h"

struct wb_moe {
    wb_comm *comm;
    pid_t process; /* that made it */
    moe_call call; /* all but a call's own arguments */
    moe_launcher launcher;
    bool traps_in_graphs;
    /* Of each kind, as far as the host has seen them: the handles of the last two sends, the older
     * first, or NULL once received. */
    const void *unreceived[2][2];
    bool received_unseen[2]; /* a lone receive of that kind has been captured */
};

#define MOE_TRY(call)                    \
    do {                                 \
        const wb_status tried_ = (call); \
        if (tried_ != WB_OK)             \
            return tried_;               \
    } while (0)

/* A forked child's communicator has no context, and its status says why. */
static inline wb_status moe_require(const wb_moe *moe, const char *call)
{
    if (!moe)
        return wb_error(WB_ERR_ARG, "%s: `moe` is NULL", call);
    return wb_comm_ctx(moe->comm) ? WB_OK : wb_comm_status(moe->comm);
}

/* Copies a struct that begins with its size, and may come from an older or newer header. */
wb_status moe_adopt(const char *name, const void *given, void *ours, size_t size);

wb_status moe_make_plan(const wb_moe_config *config, int nranks, moe_plan *plan);

/* What ranks tell each other in a collective call, so that a failure reaches them all. */
typedef struct moe_vote {
    int32_t status, experts, top_k, hidden, max_tokens;
    char gpu_uuid[16];
    char error[212];
    uint64_t next_exchange;
} moe_vote;

/* Collective. Fails on all ranks, with the sentence of the first whose `status` is a failure.
 * `*all` gets every rank's vote, for the caller to free whatever the outcome. */
wb_status moe_gather_votes(wb_comm *comm, const char *what, wb_status status, moe_vote mine,
                           moe_vote **all);

/* The same, for a status alone. */
wb_status moe_agree(wb_comm *comm, const char *what, wb_status status);

/* Runs a kernel of upkeep.h, and waits for it. */
wb_status moe_run_to_end(const wb_moe *moe, moe_step step, const moe_call *call, void *stream);

static inline moe_divisor moe_divisor_for(uint32_t value)
{
    return (moe_divisor){((uint64_t)1 << 63) / value + 1, value};
}

#endif
