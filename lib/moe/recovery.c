/* After a failure: asking what went wrong, going on without a rank, and the reset. */
#include <stdlib.h>
#include <string.h>

#include <warpbell/trace.h>

#include "common/failures.h"
#include "moe.h"

static wb_status describe_bad_input(const wb_moe *moe)
{
    const moe_failure *failure = &moe->call.report->failure;
    return wb_load64(&failure->error) ? moe_describe(&moe->call, *failure) : WB_OK;
}

/* `listed` has a word for each rank. */
static wb_status describe_ranks(const wb_moe *moe, const uint32_t *listed)
{
    char ranks[512];
    size_t used = 0;
    bool any_missing = false;
    for (int rank = 0; rank < (int)moe->call.plan.nranks; rank++) {
        if (!wb_load32(&listed[rank]))
            continue;
        any_missing |= wb_load32(&moe_missing_ranks(moe->call.report)[rank]) != 0;
        if (used < sizeof ranks)
            used += (size_t)snprintf(ranks + used, sizeof ranks - used, "%srank %d (%s)",
                                     used ? ", " : "", rank,
                                     rank >= wb_comm_nranks(moe->comm) ? "not yet added"
                                     : wb_comm_alive(moe->comm, rank)  ? "late"
                                                                       : "lost");
    }
    return used ? wb_error(WB_ERR_PEER, MOE_MASKED_RANKS "%s%s", ranks,
                           any_missing ? MOE_LACKING_TOKENS : "")
                : WB_OK;
}

wb_status wb_moe_poll(const wb_moe *moe)
{
    MOE_TRY(moe_require(moe, __func__));
    MOE_TRY(describe_bad_input(moe));
    return describe_ranks(moe, moe_missing_ranks(moe->call.report));
}

/* So that the next bad input is kept. */
static wb_status take_bad_input(wb_moe *moe, void *stream)
{
    if (!wb_load64(&moe->call.report->failure.error))
        return WB_OK;
    uint64_t *failures = &moe_state_of(&moe->call)->failures;
    MOE_TRY(moe_copy(&moe->launcher, failures, NULL, sizeof *failures, stream));
    const wb_status status = describe_bad_input(moe);
    wb_store64(&moe->call.report->failure.error, MOE_NO_ERROR);
    return status;
}

wb_status wb_moe_status(wb_moe *moe, void *stream)
{
    WB_TRACE_CALL();
    MOE_TRY(moe_require(moe, __func__));
    const size_t bytes = moe->call.plan.nranks * sizeof(uint32_t);
    uint32_t *mask = malloc(bytes);
    if (!mask)
        return wb_error(WB_ERR_NOMEM, "out of host memory");
    wb_status status = moe_copy(&moe->launcher, mask, wb_moe_mask(moe), bytes, stream);
    if (status == WB_OK && (status = take_bad_input(moe, stream)) == WB_OK)
        status = describe_ranks(moe, mask);
    free(mask);
    return status;
}

int32_t *wb_moe_mask(const wb_moe *moe)
{
    return moe && wb_comm_ctx(moe->comm) ? (int32_t *)(moe->call.base + moe->call.plan.mask_at)
                                         : NULL;
}

wb_status wb_moe_mask_rank(wb_moe *moe, int rank, void *stream)
{
    WB_TRACE_CALL();
    MOE_TRY(moe_require(moe, __func__));
    if (rank < 0 || rank >= (int)moe->call.plan.nranks)
        return wb_error(WB_ERR_ARG, "wb_moe_mask_rank: %d is not a rank from 0 to %u", rank,
                        moe->call.plan.nranks - 1);
    moe_call call = moe->call;
    call.masked_rank = (uint32_t)rank;
    uint32_t *missing = &moe_missing_ranks(call.report)[rank];
    if (!wb_load32(missing))
        return moe_launch(&moe->launcher, MOE_MASK_RANK, &call, 1, stream);
    /* The calls before this one would report the rank again, so they must end first. */
    MOE_TRY(moe_run_to_end(moe, MOE_MASK_RANK, &call, stream));
    wb_store32(missing, 0);
    return WB_OK;
}

static wb_status end_epoch(wb_moe *moe, void *stream)
{
    MOE_TRY(moe_run_to_end(moe, MOE_END_EPOCH, &moe->call, stream));
    const wb_status flushed = (wb_status)moe->call.report->flushed;
    return flushed ? wb_error(flushed, "its puts have not all landed (%s), so nothing was reset",
                              wb_status_name(flushed))
                   : WB_OK;
}

/* An even number, so that it begins a round, and above all that any rank has used. One that is gone
 * may have sent us two more exchanges than we have. */
static wb_status agree_on_epoch(wb_moe *moe, void *stream, uint64_t *epoch)
{
    wb_status status = end_epoch(moe, stream);
    moe_vote *all, mine = {.next_exchange = moe->call.report->next_exchange};
    status = moe_gather_votes(moe->comm, "wb_moe_reset", status, mine, &all);
    uint64_t highest = 0;
    for (uint32_t rank = 0; all && rank < moe->call.plan.nranks; rank++)
        highest = all[rank].next_exchange > highest ? all[rank].next_exchange : highest;
    *epoch = highest / 2 * 2 + 4;
    free(all);
    return status;
}

/* `words` are the mask's from before. An absent rank stays masked, and by choice if it was. */
static wb_status unmask_those_there(wb_moe *moe, uint32_t *words, void *stream)
{
    const int nranks = (int)moe->call.plan.nranks;
    for (int rank = 0; rank < nranks; rank++) {
        const bool by_choice = words[rank] && !words[nranks + rank];
        words[rank] = !moe_has_rank(moe, rank);
        words[nranks + rank] = words[rank] && !by_choice;
    }
    memset(moe->call.report, 0, sizeof *moe->call.report + (size_t)nranks * sizeof *words);
    return moe_copy(&moe->launcher, wb_moe_mask(moe), words, 2 * (size_t)nranks * sizeof *words,
                    stream);
}

wb_status wb_moe_reset(wb_moe *moe, void *stream)
{
    WB_TRACE_CALL();
    MOE_TRY(moe_require(moe, __func__));
    moe_call call = moe->call;
    MOE_TRY(agree_on_epoch(moe, stream, &call.new_epoch));
    memset(moe->unreceived, 0, sizeof moe->unreceived);
    const size_t bytes = 2 * (size_t)call.plan.nranks * sizeof(uint32_t);
    uint32_t *words = malloc(bytes);
    wb_status status = words ? moe_copy(&moe->launcher, words, wb_moe_mask(moe), bytes, stream)
                             : wb_error(WB_ERR_NOMEM, "out of host memory");
    if (status == WB_OK)
        status = moe_run_to_end(moe, MOE_BEGIN_EPOCH, &call, stream);
    /* If this fails, some rank may still be in the old epoch, and all stay masked. */
    if ((status = moe_agree(moe->comm, __func__, status)) == WB_OK && words)
        status = unmask_those_there(moe, words, stream);
    free(words);
    return status;
}
