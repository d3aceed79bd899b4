#include "conformance/picky_pass.h"

#include "base/error.h"
#include "base/os.h"
#include "provider/picky.h"
#include "support/cmocka_all.h"

static picky_counters total;
static bool on_gpu;

world_outcome picky_scenario_run(const world *setup, const char *name,
                                 void (*rank_main)(world_rank *rank))
{
    const world_outcome outcome = picky_world_run(setup, wb_hash_text(0, name), rank_main);
    const picky_counters seen = picky_read_counters();
    for (size_t i = 0; i < sizeof seen / sizeof(uint64_t); i++)
        ((uint64_t *)&total)[i] += ((const uint64_t *)&seen)[i];
    on_gpu = setup->gpu;
    return outcome;
}

void the_provider_took_every_liberty(void **state)
{
    (void)state;
    assert_true(total.sends_that_overtook > 0);
    assert_true(total.completions_that_overtook > 0);
    assert_true(total.refusals > 0);
    /* It cannot reach a GPU, whose data goes in eager messages. */
    assert_int_equal(total.writes == 0, on_gpu);
    assert_int_equal(total.rma_that_overtook == 0, on_gpu);
}
