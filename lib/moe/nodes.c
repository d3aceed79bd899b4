/* Finding the nodes: sets of ranks that all map each other. They follow from the routes, so a node
 * may span hosts, and a host may have several. */
#include <stdlib.h>
#include <string.h>

#include "moe.h"

/* The lowest rank that this one maps. */
static int32_t find_leader(const wb_comm *comm)
{
    int32_t leader = 0;
    while (wb_comm_route(comm, leader) != WB_ROUTE_MAPPED)
        leader++;
    return leader;
}

/* A rank that does not map all others with its leader is a node by itself, as is an absent one. */
static wb_status gather_leaders(wb_comm *comm, int32_t *leaders)
{
    int32_t leader = find_leader(comm);
    MOE_TRY(wb_comm_allgather(comm, &leader, leaders, sizeof leader));
    for (int rank = 0; leaders && rank < wb_comm_nranks(comm); rank++)
        if (leaders[rank] == leader && wb_comm_route(comm, rank) == WB_ROUTE_QUEUED)
            leader = -1 - wb_comm_rank(comm);
    MOE_TRY(wb_comm_allgather(comm, &leader, leaders, sizeof leader));
    for (int rank = 0; leaders && rank < wb_comm_max_ranks(comm); rank++)
        if (wb_comm_route(comm, rank) == WB_ROUTE_NONE)
            leaders[rank] = -1 - rank;
    return WB_OK;
}

/* Gives all ranks the same moe->former_nodes. Newcomers know of none, so each of the other ranks
 * tells a part of its own. `knows` has room for each rank. */
static wb_status recall_nodes(wb_moe *moe, int32_t *knows)
{
    const size_t nranks = moe->call.plan.nranks, present = (size_t)wb_comm_nranks(moe->comm);
    const int32_t mine = moe->has_met;
    size_t tellers = 0, before = 0;
    MOE_TRY(wb_comm_allgather(moe->comm, &mine, knows, sizeof mine));
    for (size_t rank = 0; knows && rank < present; rank++) {
        before = rank == moe->call.rank ? tellers : before;
        tellers += knows[rank] != 0;
    }
    if (!tellers || !knows)
        return WB_OK;
    /* There is room for twice the ranks, so the last parts may reach beyond them. */
    const size_t part = (nranks + tellers - 1) / tellers, bytes = part * sizeof(int32_t);
    int32_t *parts = calloc(present, bytes), *next = moe->former_nodes;
    const wb_status status =
        wb_comm_allgather(moe->comm, next + (mine ? before * part : 0), parts, bytes);
    for (size_t rank = 0; status == WB_OK && parts && rank < present; rank++)
        if (knows[rank]) {
            memcpy(next, parts + rank * part, bytes);
            next += part;
        }
    free(parts);
    return status;
}

/* An absent rank keeps its place on its node. Otherwise those after it would move up, and so take
 * relays that are not on their rails. */
static void keep_places(const wb_moe *moe, int32_t *leaders)
{
    const int nranks = (int)moe->call.plan.nranks;
    const int32_t *former = moe->former_nodes;
    for (int rank = 0; rank < nranks; rank++) {
        if (moe_has_rank(moe, rank) || !former[rank])
            continue;
        for (int mate = 0; mate < nranks && leaders[rank] < 0; mate++)
            if (former[mate] == former[rank] && leaders[mate] >= 0)
                leaders[rank] = leaders[mate];
    }
}

static uint32_t relay_of(const moe_seat *seats, moe_seat sender, moe_seat receiver)
{
    return seats[receiver.node + sender.position % receiver.size].listed;
}

/* Two ranks can do without a link if each has another relay on the other's node. There are not
 * enough boxes for nodes of very different sizes. */
static bool suits_boxes(const wb_moe *moe, const moe_seat *seats, uint32_t rank)
{
    const moe_seat ours = seats[moe->call.rank], theirs = seats[rank];
    const uint32_t there = relay_of(seats, ours, theirs), here = relay_of(seats, theirs, ours);
    return ours.node != theirs.node && ours.size <= 2 * theirs.size &&
           theirs.size <= 2 * ours.size && there != rank && here != moe->call.rank &&
           moe_has_rank(moe, (int)there) && moe_has_rank(moe, (int)here);
}

/* Seats `first` and the later ranks with its leader, as far as a node has room, from the list's
 * entry `node` on. Returns how many. */
static uint32_t seat_node(moe_seat *seats, const int32_t *leaders, uint32_t nranks, uint32_t first,
                          uint32_t node)
{
    uint32_t size = 0;
    for (uint32_t rank = first; rank < nranks && size < MOE_LARGEST_NODE; rank++)
        if (leaders[rank] == leaders[first])
            seats[node + size++].listed = (uint16_t)rank;
    for (uint32_t position = 0; position < size; position++) {
        moe_seat *seat = &seats[seats[node + position].listed];
        seat->node = node;
        seat->size = size;
        seat->position = position;
    }
    return size;
}

wb_status moe_seat_ranks(wb_moe *moe, moe_nodes *nodes)
{
    moe_call *call = &moe->call;
    const uint32_t nranks = call->plan.nranks;
    moe_seat *seats = calloc(nranks, sizeof *seats + sizeof(int32_t));
    int32_t *leaders = seats ? (int32_t *)(seats + nranks) : NULL; /* if NULL, all ranks fail */
    if (!moe->former_nodes)
        moe->former_nodes = calloc(2 * (size_t)nranks, sizeof *moe->former_nodes);
    wb_status status = recall_nodes(moe, moe->former_nodes ? leaders : NULL);
    if (status == WB_OK && (status = gather_leaders(moe->comm, leaders)) == WB_OK && leaders)
        keep_places(moe, leaders);
    bool any_shared = false, any_apart = false, any_absent = false;
    for (uint32_t rank = 0, seated = 0; status == WB_OK && seats && rank < nranks; rank++) {
        if (!seats[rank].size)
            seated += seat_node(seats, leaders, nranks, rank, seated);
        any_shared |= seats[rank].size > 1;
        any_absent |= !moe_has_rank(moe, (int)rank);
        any_apart |= moe_has_rank(moe, (int)rank) && leaders[rank] != leaders[call->rank];
    }
    for (uint32_t rank = 0; status == WB_OK && seats && moe->former_nodes && rank < nranks;
         rank++) {
        seats[rank].is_boxed = suits_boxes(moe, seats, rank);
        if (moe_has_rank(moe, (int)rank) || seats[rank].size > 1)
            moe->former_nodes[rank] = 1 + seats[seats[rank].node].listed;
    }
    nodes->is_one = !any_apart && !any_absent && leaders && leaders[0] >= 0;
    nodes->suit_relays =
        any_shared && any_apart && moe->config.max_tokens > MOE_MOST_TOKENS_WITHOUT_RELAYS;
    if (status == WB_OK)
        status = moe_copy(&moe->launcher, call->base + call->plan.seats_at, seats,
                          nranks * sizeof *seats, MOE_OWN_STREAM);
    nodes->seats = seats;
    return status;
}
