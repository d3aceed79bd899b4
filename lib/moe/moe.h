/* The host's state, shared by the files of libwarpbell_moe. */
#ifndef WB_MOE_MOE_H
#define WB_MOE_MOE_H

#include <sys/types.h>

#include "launch.h"

struct wb_moe {
    wb_comm *comm;
    pid_t process; /* that made it */
    wb_moe_config config;
    moe_call call; /* all that does not depend on a call's own arguments */
    moe_launcher launcher;
    size_t handle_bytes; /* for the config's shape */
    /* Of each kind, as far as the host has seen them: the handles of the last two sends, the older
     * first, or NULL once received. */
    const void *unreceived[2][2];
    bool received_unseen[2]; /* a lone receive of that kind has been captured */
    /* The caller, and the buffer, which goes on following regroups after wb_moe_abandon. */
    int holders;
    int32_t
        *former_nodes;  /* for each rank, 1 + the first rank of its last node; 0 if it had none */
    bool has_met;       /* the other ranks, so it may be used */
    bool has_kind;      /* call.relays, has_boxes and one_node are fixed, by this rank or for it */
    bool has_all_links; /* despite its boxes, since a combine has needed them */
};

/* Up to this bound a relay's extra hop costs more than the copies that it saves. */
enum { MOE_MOST_TOKENS_WITHOUT_RELAYS = 16 };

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
    if (!wb_comm_ctx(moe->comm))
        return wb_comm_status(moe->comm);
    return moe->has_met ? WB_OK
                        : wb_error(WB_ERR_ARG,
                                   "%s: this rank has yet to be admitted by wb_comm_regroup", call);
}

/* Copies a struct that begins with its size, and may come from an older or newer header. */
wb_status moe_adopt(const char *name, const void *given, void *ours, size_t size);

wb_status moe_check_experts(int experts, int nranks);
wb_status moe_make_plan(const wb_moe_config *config, int nranks, moe_plan *plan);

/* `top_k` is the call's. */
moe_handle_plan moe_plan_handle(const moe_plan *plan, const moe_outline *shape, uint32_t top_k);

/* Collective. Finds the nodes, and writes the seats into the buffer. */
typedef struct moe_nodes {
    bool is_one; /* all ranks map each other, and none is absent */
    bool suit_relays;
    moe_seat *seats; /* for the caller to free whatever the outcome */
} moe_nodes;

wb_status moe_seat_ranks(wb_moe *moe, moe_nodes *nodes);

/* Collective. Compares the ranks' configs. One that has yet to meet others takes its share of the
 * GPU, and the kind of kernels that those have who did. */
wb_status moe_agree_on_config(wb_moe *moe, const char *what, wb_status status);

/* Collective. Connects to the ranks that there are now, and finds their memory. */
wb_status moe_meet_ranks(wb_moe *moe, const char *what);

/* Collective, unless there is nothing to do: connects the ranks that have used boxes so far. */
wb_status moe_connect_off_rail(wb_moe *moe);

/* A wb_regroup_fn. */
wb_status moe_follow_regroup(void *arg, wb_regroup_step step);
void moe_let_go(wb_moe *moe);

static inline bool moe_has_rank(const wb_moe *moe, int rank)
{
    return wb_comm_route(moe->comm, rank) != WB_ROUTE_NONE;
}

/* These check a call's arguments, and make them into `call`. */
wb_status moe_prepare_dispatch(const wb_moe *moe, const wb_moe_dispatch_args *args,
                               wb_moe_phases phases, moe_call *call);
wb_status moe_prepare_count(const wb_moe *moe, const wb_moe_dispatch_args *args, moe_call *call);
wb_status moe_prepare_combine(const wb_moe *moe, const wb_moe_combine_args *args,
                              wb_moe_phases phases, moe_call *call);

/* These fill in the fields of a call that inbox/ and in_place.h need. */
void moe_cut_into_parts(moe_call *call, uint32_t blocks);
void moe_cut_into_slices(moe_call *call);

/* And these those that rings/ needs. */
void moe_cut_into_segments(moe_call *call);
void moe_cut_into_chunks(moe_call *call);
void moe_cut_into_cells(moe_call *call);

/* Whether a combine is the one of in_place.h. */
static inline bool moe_combines_in_place(const moe_call *call)
{
    return call->combine.x_buffer && call->one_node && moe_is_by_rank(call) &&
           !moe_carries_weights(call);
}

static inline bool moe_sums_on_relays(const moe_call *call)
{
    return call->relays && call->combine.sum == WB_MOE_EARLY &&
           (call->shape.max_tokens > MOE_MOST_TOKENS_WITHOUT_RELAYS || !moe_is_small(call));
}

/* Whether a combine goes through the inboxes, and so has halves. */
static inline bool moe_combines_in_inboxes(const moe_call *call)
{
    return moe_is_small(call) && !moe_sums_on_relays(call) && !moe_combines_in_place(call);
}

static inline uint64_t moe_pieces(uint64_t total, uint64_t piece)
{
    return (total + piece - 1) / piece;
}

/* Messages, cells and the tokens in them start on a cache line. */
static inline uint64_t moe_whole_lines(uint64_t bytes)
{
    return moe_pieces(bytes, 128) * 128;
}

/* Of a row with its tail, in a combine's ring. */
static inline uint64_t moe_cell_bytes(uint64_t hidden, uint64_t top_k)
{
    return moe_whole_lines(2 * hidden + sizeof(moe_tail) + top_k * sizeof(float));
}

/* The default max_sms. While all but one of a GPU's ranks wait in their kernels, half of its SMs
 * stay free for the last one. An equal share would not do: waiting blocks spread over all GPCs, and
 * a cluster of eight blocks, as in cuBLAS's GEMMs, needs eight free SMs in one of them. */
static inline unsigned moe_share_of_sms(unsigned sms, unsigned sharers)
{
    return sharers > 1 ? sms / 2 / (sharers - 1) : sms;
}

/* What ranks tell each other in a collective call, so that a failure reaches them all. */
typedef struct moe_vote {
    int32_t status, experts, top_k, hidden, max_tokens, unused;
    int64_t small_tokens;
    uint64_t ring_bytes;
    char gpu_uuid[16];
    char error[212];
    uint64_t next_exchange;
    bool has_met, relays, has_boxes, has_all_links, one_node;
} moe_vote;

/* Collective. Fails on all ranks, with the sentence of the first whose `status` is a failure.
 * `*all` gets every rank's vote, with zeros for an absent one, for the caller to free whatever the
 * outcome. */
wb_status moe_gather_votes(wb_comm *comm, const char *what, wb_status status, moe_vote mine,
                           moe_vote **all);

/* The same, for a status alone. */
wb_status moe_agree(wb_comm *comm, const char *what, wb_status status);

/* Runs a kernel of common/upkeep.h, and waits for it. */
wb_status moe_run_to_end(const wb_moe *moe, moe_step step, const moe_call *call, void *stream);

static inline moe_divisor moe_divisor_for(uint32_t value)
{
    return (moe_divisor){((uint64_t)1 << 63) / value + 1, value};
}

#endif
