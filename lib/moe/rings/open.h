/* The start of a combine, in one block. The ranks exchange stamps, which shows that they answer
 * the same dispatch and that the rings are free. Then it settles this rank's moe_duty to each. */
#ifndef WB_MOE_OPEN_H
#define WB_MOE_OPEN_H

#include "common/answers.h"
#include "inbox/places.h"
#include "rings/relays.h"
#include "rings/tasks.h"

/* Our part in the combine of one rank's tokens. */
typedef enum moe_role {
    MOE_IDLE,
    MOE_SUPPLIER, /* gives its rows to the tokens' rank, or to their relay */
    MOE_RELAY,    /* sums its node's rows, and gives those sums */
    MOE_HOME      /* the tokens are ours */
} moe_role;

#define MOE_LONGEST_LAG 64u /* tokens; more would only cost empty tasks and cache */

/* How many tokens the sums at home stay behind the suppliers. A ring holds twice as many. */
WB_DEVICE_FN uint32_t moe_home_lag(const moe_call *call, const moe_duty *duty)
{
    const uint32_t tokens_held = call->depth / (moe_gives_one_row(call) ? 1 : duty->top_k);
    return moe_min(moe_min(tokens_held / 2, MOE_LONGEST_LAG), duty->tokens);
}

/* Tells each rank in its stamp whether its node sums on the relay, and notes the supplier. */
WB_DEVICE_FN void moe_choose_suppliers(const moe_call *call, moe_block block)
{
    uint32_t *relays = moe_counters(&call->plan, block);
    const bool may_relay = call->relays && call->combine.sum == WB_MOE_EARLY;
    FOR_THREADS (rank, may_relay ? call->plan.nranks : 0, block)
        if (moe_seat_of(call, rank)->position == 0)
            relays[moe_seat_of(call, rank)->node] =
                moe_summing_relay(call, block, *moe_seat_of(call, rank));
    wb_scope_sync(WB_BLOCK);
    FOR_THREADS (rank, call->plan.nranks, block) {
        const uint32_t relay = may_relay ? relays[moe_seat_of(call, rank)->node] : MOE_NOBODY;
        moe_duty *duty = &moe_flow_of(call, rank)->duty;
        uint32_t *news = &moe_account_of(call, rank)->news;
        duty->relayed = relay != MOE_NOBODY;
        duty->supplier = duty->relayed ? relay : rank;
        *news = (*news & MOE_STAMP_INCOMPLETE) | (duty->relayed ? MOE_STAMP_RELAYED : 0);
    }
}

/* `answer` is what that rank's stamp said. */
WB_DEVICE_FN void moe_settle_role(const moe_call *call, moe_turn turn, uint32_t rank,
                                  moe_answer answer)
{
    const moe_account *account = moe_account_of(call, rank);
    moe_duty *duty = &moe_flow_of(call, rank)->duty;
    const bool agrees = answer == MOE_WHOLE_ROWS || answer == MOE_BAD_ROWS,
               relayed = wb_load64(&moe_peer_of(call, rank)->stamps[turn.side]) & MOE_STAMP_RELAYED,
               has_entries = agrees && !account->unfilled,
               has_rows = has_entries && !(account->news & MOE_STAMP_INCOMPLETE) &&
                          !(call->handle->flaws & MOE_STAMP_OVERFLOWED);
    duty->role = rank == call->rank                                        ? MOE_HOME
                 : has_entries && relayed && account->holder == call->rank ? MOE_RELAY
                 : has_rows                                                ? MOE_SUPPLIER
                                                                           : MOE_IDLE;
    duty->tokens = duty->role == MOE_HOME ? call->handle->tokens : account->tokens;
    duty->reader = duty->role == MOE_SUPPLIER && relayed ? account->holder : rank;
    duty->top_k = duty->role == MOE_HOME ? call->handle->top_k : account->top_k;
    duty->lag = duty->role == MOE_HOME    ? moe_home_lag(call, duty)
                : duty->role == MOE_RELAY ? moe_home_lag(call, duty) / 2
                                          : 0;
    duty->spoilt = answer == MOE_BAD_ROWS || answer == MOE_STRAY_ROWS;
    if (duty->role == MOE_IDLE)
        moe_leave(call, turn, rank);
}

/* Sends our stamps, and leaves each rank's moe_answer in moe_rank_words(). */
WB_DEVICE_FN void moe_exchange_stamps(const moe_call *call, moe_block block, moe_turn turn)
{
    const uint32_t mode = MOE_STAMP_RINGS | moe_combine_mode(call);
    const uint64_t stamp = moe_stamp(turn) | moe_combine_stamp_of(call) | mode |
                           call->handle->flaws | MOE_STAMP_RELAYED;
    FOR_THREADS (rank, block.any_queued && call->has_boxes ? call->plan.nranks : 0, block)
        if (moe_awaits_signal(call, block, rank) && moe_is_boxed(call, rank)) {
            moe_put_into_box(call, rank, offsetof(moe_peer, stamps) + 8 * turn.side,
                             moe_stamp_for(call, rank, stamp));
            moe_rank_words(block)[rank] = MOE_SKIPPED; /* it gets no signal */
        }
    if (moe_end_block(call, block, turn, stamp))
        moe_signal_all_queued(call, block, turn, stamp, false);
    wb_scope_sync(WB_BLOCK);
    FOR_THREADS (rank, call->plan.nranks, block)
        moe_rank_words(block)[rank] = moe_await_answer(call, block, turn, rank, mode);
    wb_scope_sync(WB_BLOCK);
    moe_take_round(call, block, turn);
}

WB_DEVICE_FN void moe_open_combine(const moe_call *call, moe_block block)
{
    const bool usable = moe_handle_is_filled(call) && call->handle->has_accounts &&
                        moe_handle_has_batch(call, call->combine.tokens, call->combine.top_k);
    const moe_turn turn = moe_begin_send(call, block, MOE_COMBINE);
    if (MOE_SELDOM(!usable)) {
        moe_refuse_handle(call, block);
        moe_pass_of(call)->exchange = 0;
        return;
    }
    moe_choose_suppliers(call, block);
    moe_exchange_stamps(call, block, turn);
    bool stray = false, absent = false;
    FOR_THREADS (rank, call->plan.nranks, block) {
        moe_duty *duty = &moe_flow_of(call, rank)->duty;
        const uint64_t suppliers = moe_rank_words(block)[duty->supplier];
        moe_settle_role(call, turn, rank, (moe_answer)moe_rank_words(block)[rank]);
        stray |= moe_rank_words(block)[rank] == MOE_STRAY_ROWS;
        absent |= moe_rank_words(block)[rank] <= MOE_MISSING;
        /* A relay that has no rows of its own still gives the others'. */
        if (suppliers != MOE_WHOLE_ROWS && !(suppliers == MOE_BAD_ROWS && duty->relayed))
            duty->supplier = MOE_NOBODY;
    }
    stray = moe_block_any(stray);
    if (MOE_SELDOM(moe_block_any(absent)))
        moe_fence_off_absent(call, block, turn);
    if (block.thread >= MOE_WARP)
        return;
    uint32_t steps = 0;
    FOR_LANES (rank, call->plan.nranks, block) {
        const moe_duty *duty = &moe_flow_of(call, rank)->duty;
        steps = moe_max(steps, duty->role == MOE_IDLE ? 0 : duty->tokens + duty->lag);
    }
    steps = moe_warp_max(steps);
    if (block.thread == 0) {
        call->handle->unconcluded = call->concludes_later ? MOE_COMBINE + 1 : 0;
        moe_plan_pass(call, turn, steps, 0, stray);
    }
}

#endif
