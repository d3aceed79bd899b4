/* The host's state, shared by the files of libwarpbell_moe. */
#ifndef WB_MOE_MOE_H
#define WB_MOE_MOE_H

#include "launch.h"

struct wb_moe {
    wb_comm *comm;
    moe_call call; /* all but a call's own arguments */
    moe_launcher launcher;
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

/* Copies a struct that begins with its size, and may come from a newer header, into `ours`. */
wb_status moe_adopt(const char *name, const void *given, void *ours, size_t size);

wb_status moe_make_plan(const wb_moe_config *config, int nranks, moe_plan *plan);

static inline moe_divisor moe_divisor_for(uint32_t value)
{
    return (moe_divisor){((uint64_t)1 << 63) / value + 1, value};
}

#endif
