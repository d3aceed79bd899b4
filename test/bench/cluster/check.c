/* Compares a batch's outputs, on the host, with what the routing says they must be. */
#include <math.h>

#include "bench/cluster/batch.h"
#include "bench/cluster/fail.h"
#include "bench/cluster/numbers.h"

/* Half a step of E4M3; and a few roundings to BF16, but less than one row of the most choices. */
static const float QUANTISED_ERROR = 1.0f / 15, SUM_ERROR = 1.0f / 100;

typedef struct received {
    const batch *batch;
    float *scales; /* all of them */
    void *row;     /* one at a time, since a padded layout is mostly empty */
} received;

static void *download(const batch *self, const void *from, size_t bytes)
{
    void *host = host_array(bytes, 1);
    if (bytes)
        self->job->device.copy(host, from, bytes);
    return host;
}

static void compare(const batch *self, const char *what, size_t row, size_t channel, float got,
                    float wanted, float error)
{
    if (!(fabsf(got - wanted) <= error * wanted))
        fail(EXIT_FAILURE, "at %d tokens, rank %d has %g for %g in channel %zu of %s %zu",
             self->dispatch.tokens, self->job->rank, got, wanted, channel, what, row);
}

static size_t padded_rows_an_expert(const batch *self)
{
    return (size_t)self->job->ranks * (size_t)self->dispatch.tokens;
}

static size_t place_of_scale(const batch *self, size_t row, size_t group)
{
    const size_t each = padded_rows_an_expert(self);
    return self->given->layout == WB_MOE_PADDED
               ? (row / each * self->scales_a_row + group) * each + row % each
               : row * self->scales_a_row + group;
}

static void check_row(const received *got, size_t row, int source, size_t token)
{
    const batch *self = got->batch;
    if (row >= self->rows)
        fail(EXIT_FAILURE, "rank %d got too few rows: %zu", self->job->rank, self->rows);
    self->job->device.copy(got->row, (char *)self->dispatch.recv_x + row * self->row_bytes,
                           self->row_bytes);
    const float error = self->given->format == WB_MOE_FP8 ? QUANTISED_ERROR : 0;
    float scale = 1;
    for (size_t channel = 0; channel < (size_t)self->given->hidden; channel++) {
        if (self->scales_a_row && channel % SCALE_GROUP == 0)
            scale = got->scales[place_of_scale(self, row, channel / SCALE_GROUP)];
        const float value = self->scales_a_row ? from_fp8(((uint8_t *)got->row)[channel])
                                               : from_bf16(((uint16_t *)got->row)[channel]);
        compare(self, "dispatched row", row, channel, value * scale,
                token_value(source, token, channel), error);
    }
}

/* Each local expert's first row; the caller frees it. */
static size_t *first_rows(const batch *self, int local)
{
    size_t *first = host_array((size_t)local, sizeof *first);
    for (int expert = 1; expert < local; expert++)
        first[expert] = first[expert - 1] + (self->given->layout == WB_MOE_PADDED
                                                 ? padded_rows_an_expert(self)
                                                 : (size_t)self->expert_counts[expert - 1]);
    return first;
}

static bool has_own_row(const batch *self, const int64_t *ids, int k)
{
    return self->given->layout != WB_MOE_BY_RANK ||
           is_first_on_its_rank(&self->given->routing, ids, k);
}

static void check_dispatch(const batch *self)
{
    const moe_routing *routing = &self->given->routing;
    const int local = routing->experts / routing->ranks;
    const bool by_rank = self->given->layout == WB_MOE_BY_RANK;
    const size_t scales_bytes = self->rows * self->scales_a_row * sizeof(float);
    const received got = {self, download(self, self->dispatch.recv_scales, scales_bytes),
                          host_array(self->row_bytes, 1)};
    size_t *next = first_rows(self, local);
    for (int source = 0; source < routing->ranks; source++)
        for (size_t token = 0; token < (size_t)self->dispatch.tokens; token++) {
            int64_t ids[WB_MOE_MAX_TOP_K] = {0};
            choose_experts(routing, source, token, ids);
            for (int k = 0; k < routing->top_k; k++)
                if (rank_of_expert(routing, ids[k]) == self->job->rank && has_own_row(self, ids, k))
                    check_row(&got, next[by_rank ? 0 : ids[k] % local]++, source, token);
        }
    free(next);
    free(got.row);
    free(got.scales);
}

static void check_combine(const batch *self)
{
    const size_t tokens = (size_t)self->combine.tokens, hidden = (size_t)self->given->hidden;
    const int top_k = self->given->routing.top_k;
    uint16_t *out = download(self, self->combine.out, tokens * hidden * sizeof *out);
    for (size_t token = 0; token < tokens; token++) {
        int rows = 0;
        for (int k = 0; k < top_k; k++)
            rows += has_own_row(self, self->ids + token * (size_t)top_k, k);
        for (size_t channel = 0; channel < hidden; channel++)
            compare(self, "combined token", token, channel,
                    from_bf16(out[token * hidden + channel]),
                    (float)rows * token_value(self->job->rank, token, channel), SUM_ERROR);
    }
    free(out);
}

void batch_check(const batch *self)
{
    check_dispatch(self);
    check_combine(self);
}
