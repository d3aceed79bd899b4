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

static size_t largest_handle(const moe_rank *self)
{
    if (!self->shape.rows)
        return wb_moe_handle_bytes(self->moe);
    wb_moe_dispatch_args args = WB_MOE_INIT(wb_moe_dispatch_args);
    args.shape.layout = WB_MOE_BY_EXPERT;
    args.shape.experts = 2 * self->shape.config.experts;
    args.shape.capacity = (int)self->shape.rows;
    return wb_moe_handle_bytes_for(self->moe, &args);
}

void moe_open_for_rows(moe_rank *self, world_rank *rank, wb_moe_config config, int exchanges,
                       size_t rows)
{
    memset(self, 0, sizeof *self);
    const moe_shape shape = {config, rank->rank, rank->nranks, rows};
    self->rank = rank;
    self->shape = shape;
    self->stream = kernels_stream(rank);
    expect(exchanges <= MOE_MAX_EXCHANGES);
    expect_ok(wb_moe_create(rank->comm, &config, &self->moe));
    self->handle_bytes = largest_handle(self);
    const size_t bytes = reference_arrays(&shape, NULL).bytes;
    for (moe_exchange *one = self->exchanges; one < self->exchanges + exchanges; one++) {
        if (rows)
            expect_ok(wb_alloc(rank->comm, bytes, &one->buffer));
        one->owner = self;
        one->own = reference_arrays(&shape, rows ? wb_buffer_ptr(rank->comm, one->buffer)
                                                 : allocate(rank, bytes));
        one->seen = reference_arrays(&shape, malloc(bytes));
        one->wanted = reference_arrays(&shape, malloc(bytes));
        one->dispatch.handle = one->handles = (char *)allocate(rank, self->handle_bytes);
        expect(one->own.base && one->seen.base && one->wanted.base && one->handles);
    }
    world_meet(rank);
}

void moe_open(moe_rank *self, world_rank *rank, wb_moe_config config, int exchanges)
{
    moe_open_for_rows(self, rank, config, exchanges, 0);
}

void moe_release_arrays(moe_rank *self)
{
    for (moe_exchange *one = self->exchanges; one < self->exchanges + MOE_MAX_EXCHANGES; one++) {
        if (!one->buffer)
            release(self->rank, one->own.base);
        release(self->rank, one->handles);
        free(one->seen.base);
        free(one->wanted.base);
    }
}

void moe_close(moe_rank *self)
{
    kernels_finish(self->rank);
    world_meet(self->rank);
    moe_release_arrays(self);
    for (moe_exchange *one = self->exchanges; one < self->exchanges + MOE_MAX_EXCHANGES; one++)
        if (one->buffer)
            expect_ok(wb_free(self->rank->comm, one->buffer));
    expect_ok(wb_moe_destroy(self->moe));
    world_meet(self->rank);
}

static void set_dispatch(moe_exchange *exchange)
{
    const moe_rank *self = exchange->owner;
    const moe_arrays *own = &exchange->own;
    const moe_batch *batch = &exchange->batch;
    const int tokens = reference_tokens(batch, self->shape.rank);
    const bool optional = !batch->no_optional_outputs,
               packed = batch->shape.layout != WB_MOE_PADDED,
               by_rank = batch->shape.layout == WB_MOE_BY_RANK,
               carries = batch->flags & WB_MOE_CARRY_WEIGHTS;
    const wb_moe_dispatch_args dispatch = {
        .size = sizeof dispatch,
        .tokens = tokens,
        .top_k = batch->top_k,
        .x = tokens ? own->x : NULL,
        .topk_idx = tokens && !batch->replay ? own->topk_idx : NULL,
        .handle = exchange->handles,
        .recv_x = own->recv_x,
        .recv_scales = batch->format == WB_MOE_BF16 ? NULL : own->recv_scales,
        .recv_count = own->recv_count,
        .src_info = optional ? own->src_info : NULL,
        .layout_range = optional && !by_rank ? own->layout_range : NULL,
        .cumulative_count = optional ? own->cumulative_count : NULL,
        .timeout_us = batch->timeout_us ? batch->timeout_us : 10000000,
        .format = batch->format,
        .shape = batch->shape,
        .x_buffer = batch->in_place ? exchange->buffer : NULL,
        .flags = batch->flags | (batch->replay ? WB_MOE_REPLAY : 0),
        .topk_weights = carries && tokens ? own->topk_weights : NULL,
        .recv_weights = carries ? own->recv_weights : NULL,
        .recv_topk_idx = optional && by_rank ? own->recv_topk_idx : NULL,
        .src_choice = optional && packed && !by_rank ? own->src_choice : NULL,
        .expert_end = optional && packed ? own->expert_end : NULL,
        .rank_end = optional && packed ? own->rank_end : NULL};
    wb_moe_dispatch_args *args = &exchange->dispatch;
    *args = dispatch;
    if (batch->format == WB_MOE_OPAQUE) {
        args->row_bytes = reference_row_bytes(&self->shape, batch);
        args->scale_words = batch->scale_words;
        args->scales = own->scales;
        args->scale_strides[0] = batch->column_major;
        args->scale_strides[1] = batch->column_major ? tokens : 0;
    }
    if (!self->shape.rows)
        return;
    args->shape.capacity += packed ? reference_count(&self->shape, batch, NULL).rows : 0;
    if (packed && batch->column_major)
        args->recv_scales_stride = args->shape.capacity + REFERENCE_SCALES_SLACK;
    args->handle_bytes = wb_moe_handle_bytes_for(self->moe, args);
    expect(args->handle_bytes && args->handle_bytes <= self->handle_bytes);
    args->handle = exchange->handles + self->handle_bytes - args->handle_bytes;
}

static void set_combine(moe_exchange *exchange)
{
    const moe_arrays *own = &exchange->own;
    const moe_batch *batch = &exchange->batch;
    const wb_moe_dispatch_args *dispatch = &exchange->dispatch;
    const bool any = dispatch->tokens, carries = batch->flags & WB_MOE_CARRY_WEIGHTS;
    const wb_moe_combine_args combine = {
        .size = sizeof combine,
        .tokens = dispatch->tokens,
        .top_k = batch->top_k,
        .x = own->expert_x,
        .topk_weights = any && batch->sum == WB_MOE_WEIGHTED ? own->topk_weights : NULL,
        .handle = dispatch->handle,
        .out = any ? own->out : NULL,
        .timeout_us = dispatch->timeout_us,
        .shape = dispatch->shape,
        .x_buffer = dispatch->x_buffer,
        .flags = batch->flags & (WB_MOE_CARRY_WEIGHTS | WB_MOE_ALL_WEIGHTS),
        .sum = batch->sum,
        .bias = {batch->biases > 0 ? own->bias[0] : NULL, batch->biases > 1 ? own->bias[1] : NULL},
        .row_weights = carries ? own->row_weights : NULL,
        .out_weights = carries && any ? own->out_weights : NULL};
    exchange->combine = combine;
}

void moe_load(moe_exchange *exchange, moe_batch batch)
{
    const moe_rank *self = exchange->owner;
    exchange->batch = batch;
    set_dispatch(exchange);
    set_combine(exchange);
    reference_prepare(&self->shape, &batch, &exchange->seen, &exchange->wanted);
    world_copy(self->rank, exchange->own.base, exchange->seen.base, exchange->own.bytes);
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
