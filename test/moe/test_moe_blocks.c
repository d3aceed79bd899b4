/* The blocks of a GPU's send each look at the mask at a time of their own. Here a CPU rank runs
 * them in turn, and a rank is masked between any two. The other ranks' rows
 * must all be right. */
#include "../../lib/moe/inbox/combine_send.h"
#include "../../lib/moe/inbox/dispatch_send.h"
#include "../../lib/moe/moe.h"
#include "moe/moe_rank.h"
#include "support/worlds.h"

enum { RANKS = 3, EXPERTS = 12, TOP_K = 4, HIDDEN = 16384, TOKENS = 4, BLOCKS = 5, MASKED = 2 };

static void send_in_blocks(moe_exchange *one, int kind, uint32_t masking_block)
{
    moe_rank *self = one->owner;
    moe_call call;
    expect_ok(kind == MOE_DISPATCH
                  ? moe_prepare_dispatch(self->moe, &one->dispatch, WB_MOE_SEND, &call)
                  : moe_prepare_combine(self->moe, &one->combine, WB_MOE_SEND, &call));
    if (kind == MOE_DISPATCH)
        moe_cut_into_parts(&call, BLOCKS);
    else
        moe_cut_into_slices(&call);
    call.parts = kind == MOE_DISPATCH ? call.parts : BLOCKS;
    expect(kind == MOE_DISPATCH || call.handle->returns >= BLOCKS); /* or some would have no part */
    moe_block block = {0, BLOCKS, 0, self->moe->launcher.cpu_scratch, true};
    for (; block.index < BLOCKS; block.index++) {
        if (block.index == masking_block)
            moe_mask(self, MASKED);
        if (kind == MOE_DISPATCH)
            moe_dispatch_send(&call, block);
        else
            moe_return_rows(&call, moe_begin_combine(&call, block));
    }
}

/* The masked rank takes part until then. */
static void mask_during(moe_rank *self, int kind, uint32_t masking_block)
{
    moe_exchange *one = self->exchanges;
    const bool leaves = self->shape.rank == MASKED;
    const moe_batch batch = {.seed = 10 * (uint64_t)masking_block + (uint64_t)kind,
                             .tokens = TOKENS,
                             .top_k = TOP_K,
                             .masked = kind == MOE_DISPATCH ? 1 << MASKED : 0,
                             .masked_late = 1 << MASKED};
    moe_load(one, batch);
    if (kind == MOE_COMBINE)
        expect_ok(moe_dispatch(one, WB_MOE_BOTH));
    world_meet(self->rank);
    if (!leaves) {
        send_in_blocks(one, kind, masking_block);
        if (kind == MOE_DISPATCH)
            expect_ok(moe_dispatch(one, WB_MOE_RECEIVE));
        expect_ok(moe_combine(one, kind == MOE_DISPATCH ? WB_MOE_BOTH : WB_MOE_RECEIVE));
        moe_check_combined(one);
        expect_ok(wb_moe_poll(self->moe));
    }
    expect_ok(wb_moe_reset(self->moe, NULL));
}

static void mask_between_any_two_blocks(world_rank *rank)
{
    moe_rank self;
    moe_open(&self, rank, moe_config_of(EXPERTS, TOP_K, HIDDEN, TOKENS), 1);
    for (uint32_t masking_block = 0; masking_block < BLOCKS; masking_block++) {
        mask_during(&self, MOE_DISPATCH, masking_block);
        mask_during(&self, MOE_COMBINE, masking_block);
    }
    moe_close(&self);
}

static void blocks_may_disagree_on_whether_a_queued_rank_is_masked(void **state)
{
    (void)state;
    assert_world((world){.nranks = RANKS, .engine = "copy", .settings = {"WB_CHAOS=2"}},
                 mask_between_any_two_blocks);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(blocks_may_disagree_on_whether_a_queued_rank_is_masked)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
