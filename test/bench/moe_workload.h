/* The tokens and the routing of the MoE benchmarks, in C. Both are functions of the rank and the
 * token, so any rank can tell what another will send. */
#ifndef WB_TEST_BENCH_MOE_WORKLOAD_H
#define WB_TEST_BENCH_MOE_WORKLOAD_H

#include <warpbell/device_types.h>

typedef struct moe_routing {
    int ranks, experts, top_k;
    /* How many times the mean rank's choices rank 0 draws: from 1 to both the ranks and
     * experts / top_k. */
    double skew;
} moe_routing;

WB_DEVICE_FN uint64_t scramble(uint64_t bits)
{
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9u;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebu;
    return bits ^ bits >> 31;
}

/* A whole number from 1 to 15, so that FP8 holds it and sums are exact. */
WB_DEVICE_FN float token_value(int rank, size_t token, size_t channel)
{
    return (float)(1 + scramble((uint64_t)rank << 40 | token << 20 | channel) % 15);
}

static inline int rank_of_expert(const moe_routing *routing, int64_t expert)
{
    return (int)(expert * routing->ranks / routing->experts);
}

/* Fills `ids` with the token's top_k experts, all different. */
static inline void choose_experts(const moe_routing *routing, int rank, size_t token, int64_t *ids)
{
    const uint64_t local = (uint64_t)(routing->experts / routing->ranks);
    uint64_t seed = scramble((uint64_t)rank << 32 | token);
    for (int chosen = 0; chosen < routing->top_k;) {
        const uint64_t bits = scramble(seed += 0x9e3779b97f4a7c15u), pick = bits >> 32;
        const bool on_first = (double)(uint32_t)bits / 0x1p32 * routing->ranks < routing->skew;
        ids[chosen] =
            (int64_t)(on_first ? pick % local : local + pick % (routing->experts - local));
        int same = 0;
        while (ids[same] != ids[chosen])
            same++;
        chosen += same == chosen;
    }
}

/* Whether choice k is the token's first on that expert's rank. */
static inline bool is_first_on_its_rank(const moe_routing *routing, const int64_t *ids, int k)
{
    int first = 0;
    while (rank_of_expert(routing, ids[first]) != rank_of_expert(routing, ids[k]))
        first++;
    return first == k;
}

/* The fewest rows that pass between a rank and the others for its first `tokens` tokens. A token
 * goes once to each rank that wants it, and comes back the same way unless `each_choice` must. */
static inline size_t crossing_rows(const moe_routing *routing, int rank, const int64_t *ids,
                                   int tokens, bool each_choice)
{
    size_t rows = 0;
    for (int token = 0; token < tokens; token++, ids += routing->top_k)
        for (int k = 0; k < routing->top_k; k++)
            rows += rank_of_expert(routing, ids[k]) != rank &&
                    (each_choice || is_first_on_its_rank(routing, ids, k));
    return rows;
}

#endif
