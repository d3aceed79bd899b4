/* Finding the nodes: sets of ranks that all map each other. They follow from the routes, so a node
 * may span hosts, and a host may have several. */
#include <stdlib.h>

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

/* Seats `first` and the later ranks with its leader, as far as a node has room, from the list's
 * entry `node` on. Returns how many. */
static uint32_t seat_node(moe_seat *seats, const int32_t *leaders, uint32_t nranks, uint32_t first,
                          uint32_t node)
{
    uint32_t size = 0;
    for (uint32_t rank = first; rank < nranks && size < MOE_LARGEST_NODE; rank++)
        if (leaders[rank] == leaders[first])
            seats[node + size++].listed = rank;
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
    wb_status status = gather_leaders(moe->comm, leaders);
    bool any_shared = false, any_apart = false, any_absent = false;
    for (uint32_t rank = 0, seated = 0; status == WB_OK && seats && rank < nranks; rank++) {
        if (!seats[rank].size)
            seated += seat_node(seats, leaders, nranks, rank, seated);
        any_shared |= seats[rank].size > 1;
        any_absent |= !moe_has_rank(moe, (int)rank);
        any_apart |= moe_has_rank(moe, (int)rank) && leaders[rank] != leaders[call->rank];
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
