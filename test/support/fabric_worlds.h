/* Worlds of CPU ranks on the fabric engine, inside cmocka tests. */
#ifndef WB_TEST_FABRIC_WORLDS_H
#define WB_TEST_FABRIC_WORLDS_H

#include "provider/picky.h"
#include "support/cpu_calls.h"
#include "support/worlds.h"

/* Puts that go in an eager message, and by RMA. */
#define SHORT_BYTES ((size_t)4 << 10)
#define LONG_BYTES ((size_t)64 << 10)

static inline world fabric_world(int nranks)
{
    skip_unless_libfabric();
    return (world){.nranks = nranks, .engine = "fabric", .buffer_bytes = BOXES_END};
}

static inline picky_counters assert_picky_world(world setup, void (*rank_main)(world_rank *rank))
{
    const world_outcome outcome = picky_world_run(&setup, 1, rank_main);
    if (*outcome.failure)
        fail_msg("%s", outcome.failure);
    return picky_read_counters();
}

#endif
