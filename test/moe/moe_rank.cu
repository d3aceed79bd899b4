#include "moe/moe_rank.h"

#include <stdlib.h>

#include "support/kernels.h"
#include "support/worlds.h"

static void *allocate(const world_rank *rank, size_t bytes)
{
#ifdef __CUDACC__
    void *memory = NULL;
    if (rank->setup->gpu)
        return cudaMalloc(&memory, bytes) == cudaSuccess ? memory : NULL;
#endif
    (void)rank;
    return malloc(bytes);
}

static void release(const world_rank *rank, void *memory)
{
#ifdef __CUDACC__
    if (rank->setup->gpu)
        return expect(cudaFree(memory) == cudaSuccess);
#endif
    (void)rank;
    free(memory);
}

wb_moe_config moe_config_of(int experts, int top_k, int hidden, int max_tokens)
{
    const wb_moe_config config = {sizeof config, experts, top_k, hidden, max_tokens};
    return config;
}

void moe_open(moe_rank *self, world_rank *rank, wb_moe_config config, int exchanges)
{
    memset(self, 0, sizeof *self);
    const moe_shape shape = {config, rank->rank, rank->nranks};
    self->rank = rank;
    self->shape = shape;
    self->stream = kernels_stream(rank);
    expect(exchanges <= MOE_MAX_EXCHANGES);
    expect_ok(wb_moe_create(rank->comm, &config, &self->moe));
    const size_t bytes = reference_arrays(&shape, NULL).bytes;
    for (moe_exchange *one = self->exchanges; one < self->exchanges + exchanges; one++) {
        one->owner = self;
        one->own = reference_arrays(&shape, allocate(rank, bytes));
        one->seen = reference_arrays(&shape, malloc(bytes));
        one->wanted = reference_arrays(&shape, malloc(bytes));
        one->dispatch.handle = allocate(rank, wb_moe_handle_bytes(self->moe));
        expect(one->own.base && one->seen.base && one->wanted.base && one->dispatch.handle);
    }
    world_meet(rank);
}

void moe_release_arrays(moe_rank *self)
{
    for (moe_exchange *one = self->exchanges; one < self->exchanges + MOE_MAX_EXCHANGES; one++) {
        release(self->rank, one->own.base);
        release(self->rank, one->dispatch.handle);
        free(one->seen.base);
        free(one->wanted.base);
    }
}

void moe_close(moe_rank *self)
{
    kernels_finish(self->rank);
    world_meet(self->rank);
    moe_release_arrays(self);
    expect_ok(wb_moe_destroy(self->moe));
    world_meet(self->rank);
}

void moe_load(moe_exchange *exchange, moe_batch batch)
{
    const moe_rank *self = exchange->owner;
    const moe_arrays *own = &exchange->own;
    const int tokens = reference_tokens(&batch, self->shape.rank);
    const bool optional = !batch.no_optional_outputs;
    const uint64_t timeout_us = batch.timeout_us ? batch.timeout_us : 10000000;
    const wb_moe_dispatch_args dispatch = {
        .size = sizeof dispatch,
        .tokens = tokens,
        .top_k = batch.top_k,
        .x = tokens ? own->x : NULL,
        .topk_idx = tokens ? own->topk_idx : NULL,
        .handle = exchange->dispatch.handle,
        .recv_x = own->recv_x,
        .recv_scales = batch.format == WB_MOE_BF16 ? NULL : own->recv_scales,
        .recv_count = own->recv_count,
        .src_info = optional ? own->src_info : NULL,
        .layout_range = optional ? own->layout_range : NULL,
        .cumulative_count = optional ? own->cumulative_count : NULL,
        .timeout_us = timeout_us,
        .format = batch.format};
    const wb_moe_combine_args combine = {.size = sizeof combine,
                                         .tokens = tokens,
                                         .top_k = batch.top_k,
                                         .x = own->expert_x,
                                         .topk_weights = tokens ? own->topk_weights : NULL,
                                         .handle = dispatch.handle,
                                         .out = tokens ? own->out : NULL,
                                         .timeout_us = timeout_us};
    exchange->batch = batch;
    exchange->dispatch = dispatch;
    exchange->combine = combine;
    reference_prepare(&self->shape, &batch, &exchange->seen, &exchange->wanted);
    world_copy(self->rank, own->base, exchange->seen.base, own->bytes);
}

wb_status moe_dispatch(moe_exchange *exchange, wb_moe_phases phases)
{
    const moe_rank *self = exchange->owner;
    return wb_moe_dispatch(self->moe, &exchange->dispatch, phases, self->stream);
}

wb_status moe_combine(moe_exchange *exchange, wb_moe_phases phases)
{
    const moe_rank *self = exchange->owner;
    return wb_moe_combine(self->moe, &exchange->combine, phases, self->stream);
}

wb_status moe_status(moe_rank *self)
{
    return wb_moe_status(self->moe, self->stream);
}

void moe_mask(moe_rank *self, int rank)
{
    expect_ok(wb_moe_mask_rank(self->moe, rank, self->stream));
}

static void check(moe_exchange *exchange, bool combined)
{
    const moe_rank *self = exchange->owner;
    kernels_finish(self->rank);
    world_copy(self->rank, exchange->seen.base, exchange->own.base, exchange->own.bytes);
    if (combined)
        reference_accept_sums(&self->shape, &exchange->batch, &exchange->seen, &exchange->wanted);
    reference_compare(&self->shape, &exchange->batch, &exchange->seen, &exchange->wanted);
}

void moe_check_dispatched(moe_exchange *exchange)
{
    check(exchange, false);
}

void moe_check_combined(moe_exchange *exchange)
{
    check(exchange, true);
}

void moe_round_trip(moe_exchange *exchange, moe_batch batch)
{
    moe_load(exchange, batch);
    expect_ok(moe_dispatch(exchange, WB_MOE_BOTH));
    moe_check_dispatched(exchange);
    expect_ok(moe_combine(exchange, WB_MOE_BOTH));
    moe_check_combined(exchange);
}

void moe_assert_on_both_routes(int nranks, void (*rank_main)(world_rank *rank))
{
    const world mapped = {.nranks = nranks}, queued = {.nranks = nranks, .engine = "copy"};
    assert_world_everywhere(mapped, rank_main);
    assert_world_everywhere(queued, rank_main);
}
