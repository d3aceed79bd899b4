/* The scenarios on the picky provider, and the proof that it was hard on them. */
#ifndef WB_TEST_PICKY_PASS_H
#define WB_TEST_PICKY_PASS_H

#include "support/world.h"

world_outcome picky_scenario_run(const world *setup, const char *name,
                                 void (*rank_main)(world_rank *rank));

/* A cmocka test, to follow all scenarios. */
void the_provider_took_every_liberty(void **state);

#endif
