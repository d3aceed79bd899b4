/* Batches that mix the options of a dispatch and a combine, as a seed picks them. */
#ifndef WB_TEST_MOE_MIXES_H
#define WB_TEST_MOE_MIXES_H

#include "moe/moe_reference.h"

#ifdef __cplusplus
extern "C" {
#endif

#define MOE_LAYOUTS 3
#define MOE_FORMATS 5

/* The rows that any such batch of at most `tokens` fits in, with twice the config's experts. */
size_t moe_rows_for_mixes(const wb_moe_config *config, int nranks, int tokens);

/* Any MOE_LAYOUTS * MOE_FORMATS seeds in a row have each layout with each format. The batch's bound
 * is `max_tokens`. */
moe_batch moe_mixed_batch(const moe_shape *shape, uint64_t seed, int max_tokens);

/* The same routes with other values, and often in another format or width. */
moe_batch moe_replay_of(moe_batch batch);

#ifdef __cplusplus
}
#endif

#endif
