#include "bench/cluster/batch.h"

#include "bench/cluster/fail.h"
#include "bench/cluster/numbers.h"

enum { TIMEOUT_US = 30000000 };

/* Never empty, since a rank may get no rows. */
static void *new_array(batch *self, size_t bytes)
{
    return self->array[self->arrays++] = self->job->device.allocate(bytes ? bytes : 1);
}

/* An array that the ranks read in place if that was asked for. Collective. */
static void *new_input(batch *self, size_t bytes, wb_buffer *buffer)
{
    if (!self->given->in_place)
        return new_array(self, bytes);
    must(wb_alloc(self->job->comm, (size_t)job_most(self->job, (double)bytes), buffer));
    return wb_buffer_ptr(self->job->comm, *buffer);
}

static void *upload(batch *self, const void *from, size_t bytes)
{
    void *array = new_array(self, bytes);
    self->job->device.copy(array, from, bytes);
    return array;
}

/* Varied, so that a scale in the wrong place shows. */
static float scale_of(size_t token, size_t group)
{
    return (float)(1 << (token + group) % 3);
}

/* Fills `x` with this rank's tokens, as BF16 or as FP8. */
static void write_tokens(const batch *self, void *x, bool fp8)
{
    const size_t tokens = (size_t)self->dispatch.tokens, hidden = (size_t)self->given->hidden;
    const size_t bytes = tokens * hidden * (fp8 ? 1 : 2);
    void *host = host_array(bytes, 1);
    for (size_t token = 0, at = 0; token < tokens; token++)
        for (size_t channel = 0; channel < hidden; channel++, at++) {
            const float value = token_value(self->job->rank, token, channel);
            if (fp8)
                ((uint8_t *)host)[at] = to_fp8(value / scale_of(token, channel / SCALE_GROUP));
            else
                ((uint16_t *)host)[at] = to_bf16(value);
        }
    self->job->device.copy(x, host, bytes);
    free(host);
}

/* An array of `columns` floats for each token. */
static float *new_floats(batch *self, size_t columns,
                         float (*value_of)(size_t token, size_t column))
{
    const size_t count = (size_t)self->dispatch.tokens * columns;
    float *host = host_array(count, sizeof *host);
    for (size_t at = 0; at < count; at++)
        host[at] = value_of(at / columns, at % columns);
    float *array = upload(self, host, count * sizeof *host);
    free(host);
    return array;
}

static float weight_of(size_t token, size_t choice)
{
    (void)token, (void)choice;
    return 1;
}

static void route(batch *self)
{
    const moe_routing *routing = &self->given->routing;
    const size_t tokens = (size_t)self->dispatch.tokens, top_k = (size_t)routing->top_k;
    const size_t local = (size_t)(routing->experts / routing->ranks);
    wb_moe_dispatch_args *d = &self->dispatch;
    self->ids = host_array(tokens * top_k, sizeof *self->ids);
    for (size_t token = 0; token < tokens; token++)
        choose_experts(routing, self->job->rank, token, self->ids + token * top_k);
    d->topk_idx = upload(self, self->ids, tokens * top_k * sizeof *self->ids);
    d->recv_count = new_array(self, local * sizeof *d->recv_count);

    self->expert_counts = host_array(local, sizeof *self->expert_counts);
    must(wb_comm_barrier(self->job->comm));
    must(wb_moe_count(self->moe, d, &d->shape, self->expert_counts, self->job->device.stream));
    d->handle_bytes = wb_moe_handle_bytes_for(self->moe, d);
    d->handle = new_array(self, d->handle_bytes);
    self->rows = d->shape.layout == WB_MOE_PADDED ? (size_t)routing->experts * tokens
                                                  : (size_t)d->shape.capacity;
}

static void prepare_combine(batch *self)
{
    wb_moe_dispatch_args first = self->dispatch;
    wb_moe_combine_args *c = &self->combine;
    const size_t row_bytes = 2 * (size_t)self->given->hidden;
    void *x = new_array(self, (size_t)first.tokens * row_bytes);
    write_tokens(self, x, false);
    first.x = x;
    first.recv_x = new_input(self, self->rows * row_bytes, &c->x_buffer);
    must(wb_comm_barrier(self->job->comm));
    must(wb_moe_dispatch(self->moe, &first, WB_MOE_BOTH, self->job->device.stream));
    must(wb_moe_status(self->moe, self->job->device.stream));

    c->tokens = first.tokens, c->shape = first.shape, c->timeout_us = first.timeout_us;
    c->handle = first.handle, c->x = first.recv_x;
    c->out = new_array(self, (size_t)first.tokens * row_bytes);
    c->sum = first.shape.layout == WB_MOE_PADDED ? WB_MOE_WEIGHTED : WB_MOE_EARLY;
    if (c->sum == WB_MOE_WEIGHTED)
        c->topk_weights = new_floats(self, (size_t)self->given->routing.top_k, weight_of);
}

static void prepare_dispatch(batch *self)
{
    wb_moe_dispatch_args *d = &self->dispatch;
    const size_t hidden = (size_t)self->given->hidden;
    d->format = self->given->format;
    const bool given_as_fp8 = d->format == WB_MOE_OPAQUE;
    void *x = new_input(self, (size_t)d->tokens * hidden * (given_as_fp8 ? 1 : 2), &d->x_buffer);
    write_tokens(self, x, given_as_fp8);
    d->x = x;

    self->row_bytes = d->format == WB_MOE_BF16 ? 2 * hidden : hidden;
    d->recv_x = new_array(self, self->rows * self->row_bytes);
    if (d->format != WB_MOE_BF16) {
        self->scales_a_row = (hidden + SCALE_GROUP - 1) / SCALE_GROUP;
        d->recv_scales = new_array(self, self->rows * self->scales_a_row * sizeof(float));
    }
    if (given_as_fp8) {
        d->row_bytes = (int)self->row_bytes, d->scale_words = (int)self->scales_a_row;
        d->scales = new_floats(self, self->scales_a_row, scale_of);
    }
}

batch batch_open(const job *ranks, const options *given, int tokens)
{
    const wb_moe_config config = {.size = sizeof config,
                                  .experts = given->routing.experts,
                                  .top_k = given->routing.top_k,
                                  .hidden = given->hidden,
                                  .max_tokens = tokens,
                                  .max_sms = given->sms};
    batch self = {.job = ranks,
                  .given = given,
                  .dispatch = {.size = sizeof self.dispatch,
                               .tokens = tokens,
                               .timeout_us = TIMEOUT_US,
                               .shape = {.max_tokens = tokens, .layout = given->layout}},
                  .combine = {.size = sizeof self.combine}};
    must(wb_moe_create(ranks->comm, &config, &self.moe));
    route(&self);
    prepare_combine(&self);
    prepare_dispatch(&self);
    return self;
}

void batch_close(batch *self)
{
    must(wb_moe_destroy(self->moe));
    if (self->given->in_place) {
        must(wb_free(self->job->comm, self->dispatch.x_buffer));
        must(wb_free(self->job->comm, self->combine.x_buffer));
    }
    while (self->arrays)
        self->job->device.release(self->array[--self->arrays]);
    free(self->expert_counts);
    free(self->ids);
}
