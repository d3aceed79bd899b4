/* A handle, which lies in the caller's memory. Any way of combining or replaying can follow any
 * dispatch, so there is one format:
 *
 *     moe_handle
 *     experts     a uint16_t for each of our tokens and each k of the config's top_k
 *     table       for each sender, a moe_range for each local expert and two more
 *     returns     a moe_return for each row that we received
 *     accounts    a moe_account for each rank, from a dispatch through the rings
 *     entries     a moe_entry for each token of each rank, likewise
 *     digests     a moe_digests for each of our tokens
 *     choices     a moe_choice for each of our tokens and each k of the call's top_k */
#ifndef WB_MOE_HANDLE_H
#define WB_MOE_HANDLE_H

#include "plan.h"

/* A wb_moe_shape with its defaults filled in. */
typedef struct moe_outline {
    uint32_t max_tokens, hidden, experts, layout, alignment, capacity;
} moe_outline;

typedef struct moe_handle {
    uint64_t owner;       /* as in moe_call */
    uint64_t origin;      /* the number + 1 of the dispatch that filled it */
    uint64_t exchange[2]; /* the last dispatch's and combine's number + 1, or 0 until sent */
    uint64_t returns;     /* how many there are */
    uint32_t tokens, top_k;
    uint32_t received; /* 1 once the first dispatch has been received */
    uint32_t flaws;    /* MOE_STAMP_OVERFLOWED, and MOE_STAMP_INCOMPLETE if any account has it */
    moe_outline shape;
    uint64_t overflow; /* with MOE_STAMP_OVERFLOWED: an expert << 32 | the rows needed */
    uint32_t has_accounts;
    uint32_t unconcluded; /* the kind + 1 of a send that did all the work, until its receive */
} moe_handle;

#define MOE_NO_EXPERT 0x3fffu      /* the id was -1 */
#define MOE_UNKNOWN_EXPERT 0x3ffeu /* the id was out of range */
#define MOE_EXPERT_BITS 0x3fffu
#define MOE_MERGED 0x4000u /* beside an expert whose rank an earlier k names too */
#define MOE_UNSENT 0x8000u /* beside an expert whose rank was masked at the time */

/* Rows of recv_x. */
typedef struct moe_range {
    uint32_t first, count;
} moe_range;

/* A sender's ranges in the table, behind those of the local experts. */
enum {
    MOE_ITS_TOKENS, /* numbered over all senders; by rank these are its rows */
    MOE_ITS_RETURNS,
    MOE_FURTHER_RANGES
};

WB_DEVICE_FN size_t moe_table_bytes(uint32_t nranks, uint32_t experts)
{
    return (experts + MOE_FURTHER_RANGES * (size_t)nranks) * sizeof(moe_range);
}

/* A received row, and where a combine sends it. They go by sender, token and k. */
typedef struct __attribute__((aligned(16))) moe_return {
    uint32_t row;
    uint16_t rank;
    uint8_t nth, behind; /* among the token's rows here, and how many places after the first */
    uint32_t place;      /* token * the config's top_k + k, or MOE_NOWHERE if the row never came */
    union {
        uint32_t position; /* the token's, among those that its rank sent us */
        uint32_t columns;  /* by rank: a bit for each k that names an expert of ours */
    };
} moe_return;

/* What a dispatch exchanged with one rank. */
typedef struct moe_account {
    uint64_t readers;       /* as in moe_source */
    uint32_t tokens, top_k; /* of its batch */
    uint32_t holder;        /* where we found its tokens */
    uint32_t relay;         /* that passed our tokens to it and to all its node, or MOE_NOBODY */
    uint32_t
        unfilled; /* 1 if its tokens did not all come, so that its entries are not to be used */
    /* For its stamps: MOE_STAMP_INCOMPLETE if that goes for the dispatch or its last replay, and in
     * a combine MOE_STAMP_RELAYED. */
    uint32_t news;
} moe_account;

/* What we hold of one token of one rank. */
typedef struct __attribute__((aligned(16))) moe_entry {
    uint64_t positions; /* a bit for each position on our node that it chose */
    uint32_t first_return;
    uint32_t returns : 8;
    uint32_t node_position : 24;
} moe_entry;

/* The orders in which a sender numbers its choices. A number is a *position*. */
enum {
    MOE_EXPERT_CHOICES, /* among its choices of that expert */
    MOE_RANK_CHOICES,   /* among its choices on that rank */
    MOE_RANK_TOKENS,    /* the token's, among those with a choice on that rank */
    MOE_NODE_TOKENS,    /* the token's, among those with a choice on that node */
    MOE_ORDERS
};

/* One choice of one token. In the rings it travels beside the token. */
typedef struct __attribute__((aligned(8))) moe_choice {
    uint16_t expert;
    uint16_t first_on_rank : 1, first_on_node : 1; /* whether no earlier k names the same */
    uint16_t nth : 5, behind : 5;                  /* as in moe_return */
    float weight;
    uint32_t positions[MOE_ORDERS];
} moe_choice;

/* In an inbox this follows a token's scales. Then comes a moe_brief_choice for each k, and then any
 * weights. */
typedef struct __attribute__((aligned(8))) moe_label {
    uint32_t token;
    uint32_t pushed; /* 0 if its values and scales wait in the sender's outbox */
} moe_label;

typedef union moe_brief_choice {
    struct {
        uint16_t expert, positions[MOE_RANK_CHOICES + 1];
        uint8_t nth, behind;
    };
    uint64_t word;
} moe_brief_choice;

/* Of what a combine's send has used for one token; see common/conclude.h. */
typedef struct moe_digests {
    uint64_t weights, biases;
} moe_digests;

/* Offsets in a handle. */
typedef struct moe_handle_plan {
    uint64_t table_at, returns_at, accounts_at, entries_at, digests_at, choices_at, bytes;
    uint32_t most_returns;
} moe_handle_plan;

#endif
