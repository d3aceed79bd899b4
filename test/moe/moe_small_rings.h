/* A wb_moe whose rings are so small that a hundred tokens stream through them. */
#ifndef WB_TEST_MOE_SMALL_RINGS_H
#define WB_TEST_MOE_SMALL_RINGS_H

#include "moe/moe_mixes.h"
#include "moe/moe_rank.h"
#include "support/kernels.h"
#include "support/worlds.h"

enum { LOCAL_EXPERTS = 2, TOP_K = 4, HIDDEN = 136, SMALL = 24, LARGE = 100 };

static inline wb_moe_config small_rings_config(const world_rank *rank, bool shrink)
{
    wb_moe_config config = moe_config_of(LOCAL_EXPERTS * rank->nranks, TOP_K, HIDDEN, LARGE);
    config.small_tokens = SMALL;
    config.ring_bytes = 50000;
    config.max_sms = 4;
    config.shrink = shrink;
    return config;
}

static inline void open_with(moe_rank *self, world_rank *rank, bool shrink)
{
    const wb_moe_config config = small_rings_config(rank, shrink);
    moe_open_for_rows(self, rank, config, 2, moe_rows_for_mixes(&config, rank->nranks, LARGE));
}

static inline moe_batch batch_of(uint64_t seed, wb_moe_layout layout, int tokens)
{
    const moe_batch batch = {.seed = seed,
                             .tokens = tokens,
                             .shape = {.max_tokens = tokens, .layout = layout},
                             .sum = layout == WB_MOE_PADDED ? WB_MOE_WEIGHTED : WB_MOE_EARLY};
    return batch;
}

static inline void assert_with_and_without_relays(void (*rank_main)(world_rank *rank))
{
    const world mapped = {.nranks = 4},
                two_nodes = {.nranks = 4, .engine = "copy", .hosts = "aabb"};
    assert_world_everywhere(mapped, rank_main);
    assert_world_everywhere(two_nodes, rank_main);
}

static inline void recover(moe_rank *self, uint64_t seed)
{
    expect_ok(wb_moe_reset(self->moe, self->stream));
    moe_round_trip(self->exchanges, batch_of(seed, WB_MOE_BY_EXPERT, LARGE));
    expect_ok(moe_status(self));
}

#endif
