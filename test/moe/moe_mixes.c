#include "moe/moe_mixes.h"

#include "support/seeded_runs.h"

enum { LARGEST_ALIGNMENT = 16, MOST_SPARE_ROWS = 5 };

size_t moe_rows_for_mixes(const wb_moe_config *config, int nranks, int tokens)
{
    const size_t experts = 2 * (size_t)(config->experts / nranks), top_k = (size_t)config->top_k;
    return (size_t)nranks * (size_t)tokens * (experts > top_k ? experts : top_k) +
           experts * LARGEST_ALIGNMENT + MOST_SPARE_ROWS;
}

static void set_format(moe_batch *batch, wb_moe_format format, uint64_t *random)
{
    batch->format = format;
    batch->scale_words =
        format == WB_MOE_OPAQUE ? (int)draw(random, REFERENCE_MOST_SCALE_WORDS + 1) : 0;
    batch->column_major = draw(random, 2);
}

static void pick_shape(const moe_shape *shape, moe_batch *batch, uint64_t *random)
{
    const wb_moe_config *config = &shape->config;
    const int experts[] = {0, 0, shape->nranks, 2 * config->experts},
              alignments[] = {0, 1, 3, LARGEST_ALIGNMENT};
    batch->shape.experts = experts[draw(random, 4)];
    batch->shape.hidden =
        draw(random, 3) ? 0 : 8 + 8 * (int)draw(random, (uint64_t)config->hidden / 8);
    batch->top_k = draw(random, 3) ? 0 : 1 + (int)draw(random, (uint64_t)config->top_k);
    if (batch->shape.layout == WB_MOE_PADDED)
        return;
    batch->shape.alignment = alignments[draw(random, 4)];
    batch->shape.capacity = draw(random, 2) ? 0 : MOST_SPARE_ROWS;
    batch->flags |= draw(random, 2) ? WB_MOE_ZERO_PADDING : 0;
}

moe_batch moe_mixed_batch(const moe_shape *shape, uint64_t seed, int max_tokens)
{
    uint64_t random = seed;
    moe_batch batch = {
        .seed = seed,
        .shape = {.max_tokens = max_tokens, .layout = (wb_moe_layout)(seed % MOE_LAYOUTS)}};
    const bool by_rank = batch.shape.layout == WB_MOE_BY_RANK;
    set_format(&batch, (wb_moe_format)(seed % MOE_FORMATS), &random);
    pick_shape(shape, &batch, &random);
    batch.routing =
        draw(&random, 2) ? ROUTE_UNIFORM : (moe_routing)draw(&random, ROUTE_WITH_REPEATS + 1);
    /* A padded expert has room for one row of each token. */
    batch.tokens = batch.routing == ROUTE_WITH_REPEATS ? max_tokens / 2 : max_tokens;
    batch.ragged = draw(&random, 3) == 0;
    batch.idle = draw(&random, 6) ? 0 : 0x25;
    batch.no_optional_outputs = draw(&random, 5) == 0;
    batch.in_place = draw(&random, 3) == 0;
    batch.biases = draw(&random, 2) ? 0 : 1 + (int)draw(&random, 2);
    batch.sum = draw(&random, 2)              ? WB_MOE_EARLY
                : by_rank || draw(&random, 2) ? WB_MOE_PLAIN
                                              : WB_MOE_WEIGHTED;
    if (draw(&random, 2))
        batch.flags |=
            WB_MOE_CARRY_WEIGHTS | (by_rank && draw(&random, 2) ? WB_MOE_ALL_WEIGHTS : 0);
    return batch;
}

moe_batch moe_replay_of(moe_batch batch)
{
    uint64_t random = batch.seed + ++batch.replay;
    set_format(&batch, (wb_moe_format)draw(&random, MOE_FORMATS), &random);
    batch.shape.hidden = draw(&random, 3) ? batch.shape.hidden : 16;
    return batch;
}
