/* The arrays, and what a dispatch must leave in them. moe_sums.c checks the combine. */
#include "moe/moe_reference.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "support/world.h"

enum { GAP = 16 };
enum { POISON = 0xff /* a NaN in BF16, E4M3 and FP32 */, SUM_POISON = 0x7f /* huge, and no NaN */ };
enum { ROW_POISON = 0x5a /* unlike a blanked row, and an id of -1 */ };

static size_t count_of_groups(const moe_shape *shape)
{
    return ((size_t)shape->config.hidden + REFERENCE_GROUP - 1) / REFERENCE_GROUP;
}

static size_t rows_of_an_expert(const moe_shape *shape)
{
    return (size_t)shape->nranks * (size_t)shape->config.max_tokens;
}

static size_t room_for_rows(const moe_shape *shape)
{
    return shape->rows ? shape->rows
                       : (size_t)reference_local_experts(shape) * rows_of_an_expert(shape);
}

/* Aligned no better than the calls demand. */
static void *take(moe_arrays *arrays, size_t bytes)
{
    const uintptr_t at = (uintptr_t)arrays->base + arrays->bytes;
    arrays->bytes += (bytes + 15) / 16 * 16 + GAP;
    return (void *)at;
}

moe_arrays reference_arrays(const moe_shape *shape, void *base)
{
    const size_t tokens = (size_t)shape->config.max_tokens, hidden = (size_t)shape->config.hidden;
    const size_t top_k = (size_t)shape->config.top_k, choices = tokens * top_k;
    /* A batch may have up to twice the config's experts. */
    const size_t experts = 2 * (size_t)reference_local_experts(shape), rows = room_for_rows(shape);
    const size_t scales = count_of_groups(shape) + REFERENCE_MOST_SCALE_WORDS;
    moe_arrays arrays = {.base = base, .bytes = GAP};
    arrays.x = take(&arrays, tokens * hidden * 2);
    arrays.scales = take(&arrays, tokens * REFERENCE_MOST_SCALE_WORDS * 4);
    arrays.topk_idx = take(&arrays, choices * 8);
    arrays.topk_weights = take(&arrays, choices * 4);
    arrays.bias[0] = take(&arrays, tokens * hidden * 2);
    arrays.bias[1] = take(&arrays, tokens * hidden * 2);
    arrays.expert_x = take(&arrays, rows * hidden * 2);
    arrays.row_weights = take(&arrays, rows * top_k * 4);
    arrays.recv_x = take(&arrays, rows * hidden * 2);
    arrays.recv_scales = take(&arrays, (rows + REFERENCE_SCALES_SLACK) * scales * 4);
    arrays.recv_weights = take(&arrays, rows * top_k * 4);
    arrays.recv_topk_idx = take(&arrays, rows * top_k * 8);
    arrays.recv_count = take(&arrays, experts * 4);
    arrays.src_info = take(&arrays, rows * 4);
    arrays.src_choice = take(&arrays, rows * 4);
    arrays.layout_range = take(&arrays, experts * (size_t)shape->nranks * 8);
    arrays.cumulative_count = take(&arrays, experts * 4);
    arrays.expert_end = take(&arrays, experts * 4);
    arrays.rank_end = take(&arrays, (size_t)shape->nranks * 4);
    arrays.out = take(&arrays, tokens * hidden * 2);
    arrays.out_weights = take(&arrays, choices * 4);
    return arrays;
}

int reference_row_bytes(const moe_shape *shape, const moe_batch *batch)
{
    const int hidden = reference_view(shape, batch).config.hidden;
    return batch->format == WB_MOE_BF16     ? 2 * hidden
           : batch->format == WB_MOE_OPAQUE ? (hidden + 15) / 16 * 16
                                            : hidden;
}

static size_t aligned(const moe_batch *batch, size_t rows)
{
    const size_t alignment = batch->shape.alignment ? (size_t)batch->shape.alignment : 1;
    return (rows + alignment - 1) / alignment * alignment;
}

/* The local expert of a choice, or -1. */
static int local_expert(const moe_shape *view, int64_t id)
{
    const int experts = reference_local_experts(view);
    return id >= 0 && id / experts == view->rank ? (int)(id % experts) : -1;
}

/* Adds to `counts`, and returns the tokens that come here. */
static size_t count_choices(const moe_shape *view, const moe_batch *batch, unsigned masked,
                            int32_t *counts)
{
    size_t tokens = 0;
    for (int sender = 0; sender < view->nranks; sender++)
        for (int token = 0; !(masked >> sender & 1) && token < reference_tokens(batch, sender);
             token++) {
            int64_t ids[WB_MOE_MAX_TOP_K];
            bool comes = false;
            reference_route(view, batch, sender, token, ids);
            for (int k = 0; k < reference_top_k(view, batch); k++)
                if (local_expert(view, ids[k]) >= 0) {
                    counts[local_expert(view, ids[k])]++;
                    comes = true;
                }
            tokens += comes;
        }
    return tokens;
}

moe_totals reference_count(const moe_shape *shape, const moe_batch *batch, int32_t *expert_counts)
{
    const moe_shape view = reference_view(shape, batch);
    const size_t experts = (size_t)reference_local_experts(&view);
    int32_t counts[WB_MOE_MAX_EXPERTS] = {0};
    const size_t tokens = count_choices(&view, batch, 0, counts);
    size_t rows = 0;
    for (size_t expert = 0; expert < experts; expert++)
        rows += aligned(batch, (size_t)counts[expert]);
    if (expert_counts)
        memcpy(expert_counts, counts, experts * sizeof *counts);
    moe_totals totals = {(int)(batch->shape.layout == WB_MOE_BY_RANK ? tokens : rows), 0};
    for (int rank = 0; rank < view.nranks; rank++)
        if (reference_tokens(batch, rank) > totals.most_tokens)
            totals.most_tokens = reference_tokens(batch, rank);
    return totals;
}

/* A dispatch as it is being worked out. */
typedef struct delivery {
    moe_shape view;
    const moe_batch *batch;
    const moe_arrays *before, *after;
    bool padded, by_rank, optional;
    size_t capacity, row_bytes, scale_words, top_k;
    size_t *starts, *next; /* each expert's first row, and its next */
    size_t next_by_rank;

    /* The token in hand. */
    int sender, token;
    int64_t ids[WB_MOE_MAX_TOP_K];
    uint16_t *x;
    uint8_t *values;
    uint32_t *scales;
} delivery;

static void encode_token(delivery *d)
{
    const moe_batch *batch = d->batch;
    reference_token(&d->view, batch, d->sender, d->token, d->x);
    if (batch->format == WB_MOE_BF16 || batch->format == WB_MOE_OPAQUE) {
        memcpy(d->values, d->x, d->row_bytes);
        for (size_t word = 0; word < d->scale_words; word++)
            d->scales[word] = reference_word(batch, d->sender, d->token, (int)word);
        return;
    }
    float *scales = (float *)d->scales;
    reference_quantise(d->x, (size_t)d->view.config.hidden, batch->format, d->values, scales);
    for (size_t group = 0; batch->format == WB_MOE_FP8_UE8M0 && group < count_of_groups(&d->view);
         group++) {
        const uint32_t exponent = (uint32_t)(ilogbf(scales[group]) + 127);
        d->scales[group / 4] = (group % 4 ? d->scales[group / 4] : 0) | exponent << group % 4 * 8;
    }
}

static uint32_t *scale_of(const delivery *d, size_t row, size_t word)
{
    const size_t rows = rows_of_an_expert(&d->view);
    return d->after->recv_scales +
           (d->padded                ? (row / rows * d->scale_words + word) * rows + row % rows
            : d->batch->column_major ? word * (d->capacity + REFERENCE_SCALES_SLACK) + row
                                     : row * d->scale_words + word);
}

static void mark_unused(const delivery *d, size_t row)
{
    if (d->optional)
        d->after->src_info[row] = -1;
    if (d->optional && d->batch->shape.layout == WB_MOE_BY_EXPERT)
        d->after->src_choice[row] = -1;
}

static void clear_ids(const delivery *d, size_t row)
{
    if (d->optional && d->by_rank)
        memset(d->after->recv_topk_idx + row * d->top_k, 0xff, d->top_k * 8);
}

static void blank_row(const delivery *d, size_t row, int byte)
{
    const size_t columns = d->by_rank ? d->top_k : 1;
    memset(d->after->recv_x + row * d->row_bytes, byte, d->row_bytes);
    for (size_t word = 0; word < d->scale_words; word++)
        memset(scale_of(d, row, word), byte, 4);
    if (d->batch->flags & WB_MOE_CARRY_WEIGHTS)
        memset(d->after->recv_weights + row * columns, byte, columns * 4);
    clear_ids(d, row);
    mark_unused(d, row);
}

/* The combine's inputs for a row. */
static void run_expert(const delivery *d, size_t row, int k)
{
    const size_t hidden = (size_t)d->view.config.hidden, columns = d->by_rank ? d->top_k : 1;
    const int64_t expert = d->by_rank ? reference_expert_of_rank(d->view.rank) : d->ids[k];
    uint16_t *result = d->before->expert_x + row * hidden;
    for (size_t i = 0; i < hidden; i++)
        result[i] = reference_result(expert, d->x[i], i);
    memcpy(d->after->expert_x + row * hidden, result, hidden * 2);
    for (size_t column = 0, at = row * columns; column < columns; column++, at++)
        d->before->row_weights[at] = d->after->row_weights[at] = reference_row_weight(
            d->batch, d->sender, d->token, d->by_rank ? (int)column : k, d->view.rank);
}

static void note_columns(const delivery *d, size_t row)
{
    for (size_t k = 0, at = row * d->top_k; k < d->top_k; k++, at++) {
        const int expert = local_expert(&d->view, d->ids[k]);
        if (d->optional)
            d->after->recv_topk_idx[at] = expert;
        if (d->batch->flags & WB_MOE_CARRY_WEIGHTS)
            d->after->recv_weights[at] =
                expert >= 0 || d->batch->flags & WB_MOE_ALL_WEIGHTS
                    ? reference_weight(d->batch, d->sender, d->token, (int)k)
                    : 0;
    }
}

static void fill_row(const delivery *d, size_t row, int k)
{
    if (row >= d->capacity)
        return;
    if ((d->batch->blanked | d->batch->zeroed) >> d->sender & 1) {
        const size_t hidden = (size_t)d->view.config.hidden; /* an expert skips a blank row */
        memset(d->before->expert_x + row * hidden, 0, 2 * hidden);
        memset(d->after->expert_x + row * hidden, 0, 2 * hidden);
        blank_row(d, row, d->batch->zeroed >> d->sender & 1 ? 0 : 0xff);
        return;
    }
    run_expert(d, row, k);
    memcpy(d->after->recv_x + row * d->row_bytes, d->values, d->row_bytes);
    for (size_t word = 0; word < d->scale_words; word++)
        *scale_of(d, row, word) = d->scales[word];
    if (d->optional)
        d->after->src_info[row] = d->token;
    if (d->by_rank) {
        note_columns(d, row);
        return;
    }
    if (d->optional && !d->padded)
        d->after->src_choice[row] = k;
    if (d->batch->flags & WB_MOE_CARRY_WEIGHTS)
        d->after->recv_weights[row] = reference_weight(d->batch, d->sender, d->token, k);
}

static void deliver_token(delivery *d)
{
    bool first = true;
    reference_route(&d->view, d->batch, d->sender, d->token, d->ids);
    for (int k = 0; k < (int)d->top_k; k++) {
        const int expert = local_expert(&d->view, d->ids[k]);
        if (expert < 0)
            continue;
        const size_t row = d->next[expert]++;
        if (first)
            encode_token(d);
        if (first || !d->by_rank)
            fill_row(d, d->by_rank ? d->next_by_rank++ : row, k);
        first = false;
    }
}

/* Rows past the capacity are dropped, and no count or offset names them. */
static size_t kept(const delivery *d, size_t row)
{
    return d->by_rank || row < d->capacity ? row : d->capacity;
}

static void deliver_sender(delivery *d)
{
    const size_t experts = (size_t)reference_local_experts(&d->view),
                 nranks = (size_t)d->view.nranks;
    const bool has_ranges = d->optional && !d->by_rank;
    int64_t *ranges = d->after->layout_range + d->sender;
    for (size_t expert = 0; has_ranges && expert < experts; expert++)
        ranges[expert * nranks] = (int64_t)kept(d, d->next[expert]);
    const int tokens =
        d->batch->masked >> d->sender & 1 ? 0 : reference_tokens(d->batch, d->sender);
    for (d->token = 0; d->token < tokens; d->token++)
        deliver_token(d);
    for (size_t expert = 0; has_ranges && expert < experts; expert++) {
        const int64_t first = ranges[expert * nranks],
                      origin = d->padded ? (int64_t)d->starts[expert] : 0;
        ranges[expert * nranks] =
            (first - origin) << 32 | ((int64_t)kept(d, d->next[expert]) - first);
    }
}

/* The tokens that come here from the ranks up to each. */
static void note_rank_ends(const delivery *d)
{
    int32_t unused[WB_MOE_MAX_EXPERTS] = {0};
    size_t tokens = 0;
    for (int sender = 0; sender < d->view.nranks; sender++) {
        tokens += count_choices(&d->view, d->batch, d->batch->masked | ~(1u << sender), unused);
        d->after->rank_end[sender] =
            (int32_t)(d->by_rank && tokens > d->capacity ? d->capacity : tokens);
    }
}

static void finish_outputs(const delivery *d)
{
    const bool zeroes = d->batch->flags & WB_MOE_ZERO_PADDING;
    for (size_t expert = 0; expert < (size_t)reference_local_experts(&d->view); expert++) {
        const size_t end = kept(d, d->next[expert]);
        d->after->recv_count[expert] = (int32_t)(end - kept(d, d->starts[expert]));
        if (d->optional)
            d->after->cumulative_count[expert] += d->after->recv_count[expert];
        if (d->optional && !d->padded)
            d->after->expert_end[expert] = (int32_t)end;
        for (size_t row = end; zeroes && !d->by_rank && row < kept(d, aligned(d->batch, end));
             row++)
            blank_row(d, row, 0);
    }
    for (size_t row = d->next_by_rank; zeroes && row < d->capacity; row++)
        clear_ids(d, row);
    if (d->optional && !d->padded)
        note_rank_ends(d);
}

static void fill_token(const moe_shape *view, const moe_batch *batch, const moe_arrays *arrays,
                       int token)
{
    const int top_k = reference_top_k(view, batch), tokens = reference_tokens(batch, view->rank);
    const size_t hidden = (size_t)view->config.hidden,
                 stride = batch->format == WB_MOE_OPAQUE ? (size_t)reference_row_bytes(view, batch)
                                                         : 2 * hidden;
    int64_t ids[WB_MOE_MAX_TOP_K];
    reference_route(view, batch, view->rank, token, ids);
    reference_token(view, batch, view->rank, token,
                    (uint16_t *)((char *)arrays->x + (size_t)token * stride));
    for (int k = 0; k < top_k; k++) {
        arrays->topk_idx[token * top_k + k] = ids[k];
        arrays->topk_weights[token * top_k + k] = reference_weight(batch, view->rank, token, k);
    }
    for (int word = 0; word < batch->scale_words; word++)
        arrays->scales[batch->column_major ? word * tokens + token
                                           : token * batch->scale_words + word] =
            reference_word(batch, view->rank, token, word);
    for (int bias = 0; bias < batch->biases; bias++)
        reference_token(view, batch, WORLD_MAX_RANKS + bias, token,
                        arrays->bias[bias] + (size_t)token * hidden);
}

static void fill_inputs(const moe_shape *shape, const moe_batch *batch, const moe_arrays *arrays)
{
    const moe_shape view = reference_view(shape, batch);
    memset(arrays->base, POISON, arrays->bytes);
    memset(arrays->recv_x, ROW_POISON, (size_t)((uint8_t *)arrays->recv_count - arrays->recv_x));
    memset(arrays->out, SUM_POISON, (size_t)(arrays->base + arrays->bytes - (char *)arrays->out));
    for (int token = 0; token < reference_tokens(batch, shape->rank); token++)
        fill_token(&view, batch, arrays, token);
    /* Valid ids, as an earlier and fuller batch would leave. */
    for (size_t row = 0; row < room_for_rows(shape); row++) {
        arrays->src_info[row] = (int32_t)(row % (size_t)shape->config.max_tokens);
        arrays->src_choice[row] = 0;
    }
    for (int local = 0; local < reference_local_experts(&view); local++)
        arrays->cumulative_count[local] = 1000 + local;
}

static size_t count_of_scales(const moe_shape *view, const moe_batch *batch)
{
    return batch->format == WB_MOE_OPAQUE      ? (size_t)batch->scale_words
           : batch->format == WB_MOE_FP8_UE8M0 ? (count_of_groups(view) + 3) / 4
           : batch->format == WB_MOE_BF16      ? 0
                                               : count_of_groups(view);
}

void reference_prepare(const moe_shape *shape, const moe_batch *batch, const moe_arrays *before,
                       const moe_arrays *after)
{
    const moe_shape view = reference_view(shape, batch);
    const size_t experts = (size_t)reference_local_experts(&view),
                 hidden = (size_t)view.config.hidden;
    delivery d = {.view = view,
                  .batch = batch,
                  .before = before,
                  .after = after,
                  .padded = batch->shape.layout == WB_MOE_PADDED,
                  .by_rank = batch->shape.layout == WB_MOE_BY_RANK,
                  .optional = !batch->no_optional_outputs,
                  .row_bytes = (size_t)reference_row_bytes(shape, batch),
                  .scale_words = count_of_scales(&view, batch),
                  .top_k = (size_t)reference_top_k(shape, batch)};
    d.capacity = d.padded
                     ? experts * rows_of_an_expert(&view)
                     : (size_t)(reference_count(shape, batch, NULL).rows + batch->shape.capacity);
    expect(d.capacity <= room_for_rows(shape));
    fill_inputs(shape, batch, before);
    memcpy(after->base, before->base, before->bytes);

    d.starts =
        calloc(1, 2 * experts * sizeof(size_t) + 8 * hidden + 4 * REFERENCE_MOST_SCALE_WORDS);
    expect(d.starts);
    d.next = d.starts + experts;
    d.x = (uint16_t *)(d.next + experts);
    d.values = (uint8_t *)(d.x + hidden);
    d.scales = (uint32_t *)(d.values + 2 * hidden);
    int32_t counts[WB_MOE_MAX_EXPERTS] = {0};
    count_choices(&view, batch, batch->masked, counts);
    for (size_t expert = 0, row = 0; expert < experts; expert++) {
        d.starts[expert] = d.next[expert] = row;
        row += d.padded ? rows_of_an_expert(&view) : aligned(batch, (size_t)counts[expert]);
    }
    for (size_t row = 0; row < d.capacity; row++)
        mark_unused(&d, row);
    for (d.sender = 0; d.sender < view.nranks; d.sender++)
        deliver_sender(&d);
    finish_outputs(&d);
    free(d.starts);
}

void reference_compare(const moe_shape *shape, const moe_batch *batch, const moe_arrays *got,
                       const moe_arrays *wanted)
{
    if (memcmp(got->base, wanted->base, got->bytes) == 0)
        return;
    const size_t row_bytes = 2 * (size_t)reference_view(shape, batch).config.hidden;
    const size_t top_k = (size_t)reference_top_k(shape, batch);
    const struct {
        const char *name;
        const void *start;
        size_t row_bytes;
    } parts[] = {
        {"the dispatch's inputs", got->base, row_bytes},
        {"the combine's inputs", got->bias[0], row_bytes},
        {"recv_x", got->recv_x, (size_t)reference_row_bytes(shape, batch)},
        {"recv_scales", got->recv_scales, 4},
        {"recv_weights", got->recv_weights, 4},
        {"recv_topk_idx", got->recv_topk_idx, top_k * 8},
        {"recv_count", got->recv_count, 4},
        {"src_info", got->src_info, 4},
        {"src_choice", got->src_choice, 4},
        {"layout_range", got->layout_range, (size_t)shape->nranks * 8},
        {"cumulative_count", got->cumulative_count, 4},
        {"expert_end", got->expert_end, 4},
        {"rank_end", got->rank_end, 4},
        {"out", got->out, row_bytes},
        {"out_weights", got->out_weights, top_k * 4},
    };
    size_t at = 0, part = sizeof parts / sizeof *parts - 1;
    while (got->base[at] == wanted->base[at])
        at++;
    while (part && (const char *)parts[part].start > got->base + at)
        part--;
    const size_t offset = (size_t)(got->base + at - (const char *)parts[part].start);
    world_fail(__FILE__, __LINE__,
               "seed %" PRIu64 ", layout %d, format %d, routing %d: %s, row %zu, byte %zu is %02x, "
               "not %02x",
               batch->seed, batch->shape.layout, batch->format, batch->routing, parts[part].name,
               offset / parts[part].row_bytes, offset % parts[part].row_bytes,
               (uint8_t)got->base[at], (uint8_t)wanted->base[at]);
}
