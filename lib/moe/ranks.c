/* Meeting the other ranks, when a wb_moe is made and in each regroup. Graphs keep the kind of
 * kernels that they captured, so that is chosen once: for the ranks that there are, if they are all
 * that there can be, and otherwise for any. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "moe.h"

static wb_status compare_shapes(const char *what, const moe_vote *all, const moe_vote *first,
                                const moe_vote *other)
{
    if (memcmp(other, first, offsetof(moe_vote, small_tokens)) != 0)
        return wb_error(WB_ERR_MISMATCH,
                        "%s: rank %td has %d experts, top_k %d, hidden %d and max_tokens %d, but "
                        "rank %td has %d, %d, %d and %d",
                        what, first - all, first->experts, first->top_k, first->hidden,
                        first->max_tokens, other - all, other->experts, other->top_k, other->hidden,
                        other->max_tokens);
    if (other->small_tokens != first->small_tokens || other->ring_bytes != first->ring_bytes)
        return wb_error(WB_ERR_MISMATCH,
                        "%s: rank %td has small_tokens %" PRId64 " and ring_bytes %" PRIu64
                        ", but rank %td has %" PRId64 " and %" PRIu64,
                        what, first - all, first->small_tokens, first->ring_bytes, other - all,
                        other->small_tokens, other->ring_bytes);
    return WB_OK;
}

/* A newcomer on this rank's GPU lowers its share, but graphs keep theirs. So where some ranks share
 * the GPU from the start, those that are yet to come count too. */
static void limit_sms(wb_moe *moe, const moe_vote *all)
{
    moe_launcher *launcher = &moe->launcher;
    unsigned sharers = 0, absent = 0;
    for (int rank = 0; rank < (int)moe->call.plan.nranks; rank++)
        if (moe_has_rank(moe, rank))
            sharers += memcmp(all[rank].gpu_uuid, launcher->gpu_uuid, sizeof all->gpu_uuid) == 0;
        else if (!moe->has_met)
            absent++;
    const unsigned most =
        moe->config.max_sms
            ? (unsigned)moe->config.max_sms
            : moe_share_of_sms(launcher->gpu_sms, sharers > 1 ? sharers + absent : 1);
    if (most < launcher->sms)
        launcher->sms = most ? most : 1;
}

static wb_status read_votes(wb_moe *moe, const char *what, const moe_vote *all)
{
    const moe_vote *first = NULL;
    for (int rank = 0; rank < (int)moe->call.plan.nranks; rank++) {
        if (!moe_has_rank(moe, rank))
            continue;
        first = first ? first : &all[rank];
        MOE_TRY(compare_shapes(what, all, first, &all[rank]));
        if (all[rank].has_met) {
            moe->has_kind = true;
            moe->call.relays = all[rank].relays;
            moe->call.has_boxes = all[rank].has_boxes;
            moe->has_all_links |= all[rank].has_all_links;
            moe->call.one_node = all[rank].one_node;
        }
    }
    limit_sms(moe, all);
    return WB_OK;
}

wb_status moe_agree_on_config(wb_moe *moe, const char *what, wb_status status)
{
    const wb_moe_config config = moe->config;
    moe_vote *all, mine = {.experts = config.experts,
                           .top_k = config.top_k,
                           .hidden = config.hidden,
                           .max_tokens = config.max_tokens,
                           .small_tokens = config.small_tokens,
                           .ring_bytes = config.ring_bytes,
                           .has_met = moe->has_met,
                           .relays = moe->call.relays,
                           .has_boxes = moe->call.has_boxes,
                           .has_all_links = moe->has_all_links,
                           .one_node = moe->call.one_node};
    memcpy(mine.gpu_uuid, moe->launcher.gpu_uuid, sizeof mine.gpu_uuid);
    status = moe_gather_votes(moe->comm, what, status, mine, &all);
    if (status == WB_OK && all)
        status = read_votes(moe, what, all);
    free(all);
    return status;
}

/* Collective. What the ranks' routes have in common. */
typedef struct survey {
    bool any_queued, any_absent; /* as this rank sees it */
    bool lacks_links;            /* on any rank */
} survey;

static wb_status take_survey(const wb_moe *moe, const char *what, survey *found)
{
    moe_vote *all, mine = {0};
    *found = (survey){0};
    for (int rank = 0; rank < (int)moe->call.plan.nranks; rank++) {
        found->any_absent |= !moe_has_rank(moe, rank);
        found->any_queued |= wb_comm_route(moe->comm, rank) == WB_ROUTE_QUEUED;
        mine.has_boxes |= moe_has_rank(moe, rank) && !wb_comm_connected(moe->comm, rank);
    }
    const wb_status status = moe_gather_votes(moe->comm, what, WB_OK, mine, &all);
    for (uint32_t rank = 0; all && rank < moe->call.plan.nranks; rank++)
        found->lacks_links |= all[rank].has_boxes;
    free(all);
    return status;
}

static wb_status choose_kernels(wb_moe *moe, moe_nodes nodes, survey routes)
{
    moe_call *call = &moe->call;
    if (!moe->has_kind) {
        call->one_node = nodes.is_one;
        call->relays = nodes.suit_relays;
        call->has_boxes = call->relays && routes.lacks_links;
    }
    if (!moe->has_met)
        call->has_queues = moe->launcher.any_queued =
            !call->one_node && (routes.any_queued || routes.any_absent || moe->has_kind);
    if (routes.any_queued && !call->has_queues)
        return wb_error(
            WB_ERR_UNSUPPORTED,
            "its wb_moe was made for ranks that all map each other, and now one is queued; "
            "to be ready for that, give max_ranks room beyond nranks");
    return WB_OK;
}

/* Given `seats`, it leaves out the ranks that boxes can serve. */
static wb_status connect_queued(const wb_moe *moe, const moe_seat *seats)
{
    int *peers = calloc(moe->call.plan.nranks, sizeof *peers), count = 0;
    if (!peers)
        return wb_error(WB_ERR_NOMEM, "out of host memory");
    for (int rank = 0; rank < (int)moe->call.plan.nranks; rank++)
        if (wb_comm_route(moe->comm, rank) == WB_ROUTE_QUEUED && !(seats && seats[rank].is_boxed))
            peers[count++] = rank;
    const wb_status status = wb_comm_connect(moe->comm, peers, count);
    free(peers);
    return status;
}

static wb_status tell_of_links(const wb_moe *moe, uint64_t has_all_links)
{
    return moe_copy(&moe->launcher, &((moe_state *)moe->call.base)->has_all_links, &has_all_links,
                    sizeof has_all_links, MOE_OWN_STREAM);
}

wb_status moe_meet_ranks(wb_moe *moe, const char *what)
{
    moe_nodes nodes;
    survey routes;
    MOE_TRY(take_survey(moe, what, &routes));
    wb_status status = moe_seat_ranks(moe, &nodes);
    status = moe_agree(moe->comm, what, status ? status : choose_kernels(moe, nodes, routes));
    if (status == WB_OK) {
        const bool uses_boxes = moe->call.has_boxes && !moe->has_all_links;
        if ((status = connect_queued(moe, uses_boxes ? nodes.seats : NULL)) == WB_OK &&
            (status = tell_of_links(moe, !uses_boxes)) == WB_OK)
            status = moe_run_to_end(moe, MOE_FIND_PEERS, &moe->call, MOE_OWN_STREAM);
        status = moe_agree(moe->comm, what, status);
    }
    free(nodes.seats);
    moe->has_met |= status == WB_OK;
    moe->has_kind |= status == WB_OK;
    return status;
}

/* Without all links, no places were moved for the masked ranks (inbox/places.h). */
static wb_status refuse_masked_ranks(const wb_moe *moe)
{
    int32_t *mask = calloc(moe->call.plan.nranks, sizeof *mask);
    wb_status status = mask ? moe_copy(&moe->launcher, mask, wb_moe_mask(moe),
                                       moe->call.plan.nranks * sizeof *mask, MOE_OWN_STREAM)
                            : wb_error(WB_ERR_NOMEM, "out of host memory");
    for (int rank = 0; mask && status == WB_OK && rank < (int)moe->call.plan.nranks; rank++)
        if (mask[rank] && moe_has_rank(moe, rank))
            status = wb_error(WB_ERR_PEER, "it has masked rank %d", rank);
    free(mask);
    return status;
}

static wb_status connect_off_rail(wb_moe *moe)
{
    static const char what[] = "wb_moe_combine";
    MOE_TRY(moe_agree(moe->comm, what, WB_OK));
    MOE_TRY(moe_agree(moe->comm, what, connect_queued(moe, NULL)));
    const wb_status status = tell_of_links(moe, true);
    return moe_agree(moe->comm, what, status ? status : refuse_masked_ranks(moe));
}

wb_status moe_connect_off_rail(wb_moe *moe)
{
    if (!moe->call.has_boxes || moe->has_all_links)
        return WB_OK;
    const int mode = moe_set_capture_mode(&moe->launcher, MOE_RELAXED_CAPTURE);
    const wb_status status = connect_off_rail(moe);
    moe_set_capture_mode(&moe->launcher, mode);
    moe->has_all_links = status == WB_OK;
    return status ? wb_error(status,
                             "a combine that does not sum on relays needs links off the rail, and "
                             "connecting them takes all ranks, with none masked: %s",
                             wb_last_error())
                  : WB_OK;
}

wb_status moe_follow_regroup(void *arg, wb_regroup_step step)
{
    static const char what[] = "wb_comm_regroup";
    wb_moe *moe = arg;
    if (step == WB_REGROUP_FREED) {
        moe_let_go(moe);
        return WB_OK;
    }
    const moe_step kernel = step == WB_REGROUP_ENTERED ? MOE_TAKE_LEAVE : MOE_FIND_PEERS;
    if (step != WB_REGROUP_LINKED)
        return moe->has_met ? moe_run_to_end(moe, kernel, &moe->call, MOE_OWN_STREAM) : WB_OK;
    MOE_TRY(moe_agree_on_config(moe, what, WB_OK));
    MOE_TRY(moe_meet_ranks(moe, what));
    return wb_moe_reset(moe, MOE_OWN_STREAM);
}
