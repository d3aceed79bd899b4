/* Creating and destroying a wb_moe. */
#include "moe.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <warpbell/trace.h>

wb_status moe_gather_votes(wb_comm *comm, const char *what, wb_status status, moe_vote mine,
                           moe_vote **all)
{
    const int nranks = wb_comm_nranks(comm);
    mine.status = status;
    snprintf(mine.error, sizeof mine.error, "%s", status ? wb_last_error() : "");
    *all = calloc((size_t)wb_comm_max_ranks(comm),
                  sizeof mine); /* if NULL, the all-gather fails on all */
    MOE_TRY(wb_comm_allgather(comm, &mine, *all, sizeof mine));
    for (int rank = 0; *all && rank < nranks; rank++)
        if ((*all)[rank].status != WB_OK)
            return wb_error((wb_status)(*all)[rank].status, "%s: rank %d: %s", what, rank,
                            (*all)[rank].error);
    return WB_OK;
}

wb_status moe_agree(wb_comm *comm, const char *what, wb_status status)
{
    moe_vote *all;
    status = moe_gather_votes(comm, what, status, (moe_vote){0}, &all);
    free(all);
    return status;
}

wb_status moe_run_to_end(const wb_moe *moe, moe_step step, const moe_call *call, void *stream)
{
    MOE_TRY(moe_launch(&moe->launcher, step, call, 1, stream));
    return moe_wait_for(&moe->launcher, stream);
}

static wb_status prepare(wb_moe *moe, const wb_moe_config *given)
{
    wb_moe_config *config = &moe->config;
    moe_plan *plan = &moe->call.plan;
    MOE_TRY(moe_adopt("wb_moe_config", given, config, sizeof *config));
    MOE_TRY(moe_make_plan(config, wb_comm_max_ranks(moe->comm), plan));
    moe->call.shrinks = config->shrink;
    const wb_moe_dispatch_args plain = {.size = sizeof plain};
    moe->handle_bytes = wb_moe_handle_bytes_for(moe, &plain);
    moe_launcher *launcher = &moe->launcher;
    launcher->device = wb_comm_device(moe->comm);
    return moe_launcher_open(launcher, plan->nranks);
}

static wb_status start(wb_moe *moe, const wb_moe_config *config)
{
    wb_comm *comm = moe->comm;
    moe_call *call = &moe->call;
    MOE_TRY(moe_agree_on_config(moe, "wb_moe_create", prepare(moe, config)));
    MOE_TRY(wb_alloc(comm, call->plan.bytes, &call->buffer));
    call->ctx = wb_comm_ctx(comm);
    call->base = wb_buffer_ptr(comm, call->buffer);
    call->rank = (uint32_t)wb_comm_rank(comm);
    call->owner = (uint64_t)call->buffer ^ wb_clock_ns(); /* a later buffer may get this handle */
    call->report = moe->launcher.report;
    call->by_ranks = moe_divisor_for(call->plan.nranks);
    wb_status status = wb_comm_epoch(comm) < 0 ? WB_OK : moe_meet_ranks(moe, "wb_moe_create");
    if (status == WB_OK)
        status = wb_buffer_follow_regroups(comm, call->buffer, moe_follow_regroup, moe);
    if (status == WB_OK)
        moe->holders++;
    else
        wb_free(comm, call->buffer);
    return status;
}

void moe_let_go(wb_moe *moe)
{
    if (--moe->holders)
        return;
    moe_launcher_close(&moe->launcher);
    free(moe->former_nodes);
    free(moe);
}

wb_status wb_moe_create(wb_comm *comm, const wb_moe_config *config, wb_moe **moe)
{
    WB_TRACE_CALL();
    if (!comm)
        return wb_error(WB_ERR_ARG, "wb_moe_create: `comm` is NULL");
    if (!wb_comm_ctx(comm)) /* in a forked child */
        return wb_comm_status(comm);
    if (!moe)
        return moe_agree(comm, __func__, wb_error(WB_ERR_ARG, "`moe` is NULL"));
    *moe = NULL;
    wb_moe *made = calloc(1, sizeof *made);
    if (!made)
        return moe_agree(comm, __func__, wb_error(WB_ERR_NOMEM, "out of host memory"));
    made->comm = comm;
    made->holders = 1;
    made->process = getpid();
    const wb_status status = start(made, config);
    if (status == WB_OK)
        *moe = made;
    else
        moe_let_go(made);
    return status;
}

wb_status wb_moe_destroy(wb_moe *moe)
{
    WB_TRACE_CALL();
    if (moe && moe->process == getpid())
        MOE_TRY(wb_free(moe->comm, moe->call.buffer));
    wb_moe_abandon(moe);
    return WB_OK;
}

void wb_moe_abandon(wb_moe *moe)
{
    if (moe && moe->process == getpid()) /* a forked child must not call CUDA */
        moe_let_go(moe);
}

size_t wb_moe_handle_bytes(const wb_moe *moe)
{
    return moe ? moe->handle_bytes : 0;
}

int wb_moe_small_tokens(const wb_moe *moe)
{
    return moe ? (int)moe->call.plan.small_tokens : 0;
}
