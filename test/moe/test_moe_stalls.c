/* A rank that stops in mid-combine holds up every ring. The others must mask it and nobody else,
 * though each needs it at another token, and one has gone on to its next call. */
#include <stdlib.h>

#include "../../lib/moe/moe.h"
#include "../../lib/moe/rings/open.h"
#include "support/worlds.h"

enum { RANKS = 8, EARLY = 6, STOPPED = 7, HIDDEN = 8, GAP = 40, TOKENS = GAP * RANKS };
enum { DEADLINE_US = 500000 };

typedef struct arrays {
    uint16_t x[TOKENS][HIDDEN], rows[RANKS * TOKENS][HIDDEN], out[TOKENS][HIDDEN];
    int64_t ids[TOKENS];
    int32_t count;
} arrays;

/* A CPU rank can stop just after it has sent its stamps. */
static void only_open(wb_moe *moe, const wb_moe_combine_args *args)
{
    moe_call call;
    expect_ok(moe_prepare_combine(moe, args, WB_MOE_BOTH, &call));
    moe_cut_into_cells(&call);
    moe_open_combine(&call, (moe_block){0, 1, 0, moe->launcher.cpu_scratch, false});
}

static void stall(world_rank *rank)
{
    const wb_moe_config config = {sizeof config, RANKS,          1, HIDDEN, TOKENS,
                                  .shrink = 1,   .ring_bytes = 1};
    arrays *own = calloc(1, sizeof *own);
    wb_moe *moe;
    expect(own);
    expect_ok(wb_moe_create(rank->comm, &config, &moe));
    for (int token = 0; token < TOKENS; token++)
        own->ids[token] = token == GAP * (rank->rank + 1) ? STOPPED : token % EARLY;
    wb_moe_dispatch_args d = {sizeof d,
                              .tokens = rank->rank < EARLY ? TOKENS : 0,
                              .x = own->x,
                              .topk_idx = own->ids,
                              .recv_x = own->rows,
                              .recv_count = &own->count,
                              .handle = malloc(wb_moe_handle_bytes(moe))};
    const wb_moe_combine_args c = {
        sizeof c,        .tokens = d.tokens,        .x = own->rows,     .handle = d.handle,
        .out = own->out, .timeout_us = DEADLINE_US, .sum = WB_MOE_PLAIN};
    expect_ok(wb_moe_dispatch(moe, &d, WB_MOE_BOTH, NULL));
    world_meet(rank);
    if (rank->rank == STOPPED) {
        only_open(moe, &c);
    } else {
        d.timeout_us = DEADLINE_US;
        expect_ok(wb_moe_combine(moe, &c, WB_MOE_BOTH, NULL));
        expect_ok(wb_moe_dispatch(moe, &d, WB_MOE_BOTH, NULL));
        for (int other = 0; other < RANKS; other++)
            expect(wb_moe_mask(moe)[other] == (other == STOPPED));
    }
    world_meet(rank);
    expect_ok(wb_moe_destroy(moe));
    free(d.handle);
    free(own);
}

static void ranks_that_hold_each_other_up_find_a_stopped_one_together(void **state)
{
    (void)state;
    assert_world((world){.nranks = RANKS}, stall);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(ranks_that_hold_each_other_up_find_a_stopped_one_together)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
