#include "moe/moe_reference.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "support/world.h"

enum { GROUP = 128, GAP = 16 };
enum { POISON = 0xff /* a NaN in BF16, E4M3 and FP32 */, SUM_POISON = 0x7f /* huge, and no NaN */ };

static size_t count_of_groups(const moe_shape *shape)
{
    return ((size_t)shape->config.hidden + GROUP - 1) / GROUP;
}

static size_t rows_of_an_expert(const moe_shape *shape)
{
    return (size_t)shape->nranks * (size_t)shape->config.max_tokens;
}

static int count_of_local_experts(const moe_shape *shape)
{
    return shape->config.experts / shape->nranks;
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
    const size_t choices = tokens * (size_t)shape->config.top_k;
    const size_t experts = (size_t)count_of_local_experts(shape);
    const size_t rows = experts * rows_of_an_expert(shape);
    moe_arrays arrays = {.base = base, .bytes = GAP};
    arrays.x = take(&arrays, tokens * hidden * 2);
    arrays.topk_idx = take(&arrays, choices * 8);
    arrays.topk_weights = take(&arrays, choices * 4);
    arrays.expert_x = take(&arrays, rows * hidden * 2);
    arrays.recv_x = take(&arrays, rows * hidden * 2);
    arrays.recv_scales = take(&arrays, rows * count_of_groups(shape) * 4);
    arrays.recv_count = take(&arrays, experts * 4);
    arrays.src_info = take(&arrays, rows * 4);
    arrays.layout_range = take(&arrays, experts * (size_t)shape->nranks * 8);
    arrays.cumulative_count = take(&arrays, experts * 4);
    arrays.out = take(&arrays, tokens * hidden * 2);
    return arrays;
}

static uint64_t mix(uint64_t state, uint64_t more)
{
    uint64_t z = state + (more + 1) * 0x9e3779b97f4a7c15u;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9u;
    z = (z ^ z >> 27) * 0x94d049bb133111ebu;
    return z ^ z >> 31;
}

enum purpose { FOR_VALUES, FOR_ROUTES, FOR_WEIGHTS, FOR_COUNTS };

static uint64_t key_of(const moe_batch *batch, enum purpose purpose, int rank, int token)
{
    return mix(mix(mix(batch->seed, purpose), (uint64_t)rank), (uint64_t)token);
}

typedef union float_bits {
    float real;
    uint32_t bits;
} float_bits;

static float widen(uint16_t bf16)
{
    return (float_bits){.bits = (uint32_t)bf16 << 16}.real;
}

int reference_tokens(const moe_batch *batch, int rank)
{
    if (batch->idle >> rank & 1)
        return 0;
    return batch->ragged ? (int)(key_of(batch, FOR_COUNTS, rank, 0) % (uint64_t)(batch->tokens + 1))
                         : batch->tokens;
}

int reference_top_k(const moe_shape *shape, const moe_batch *batch)
{
    return batch->top_k ? batch->top_k : shape->config.top_k;
}

void reference_route(const moe_shape *shape, const moe_batch *batch, int rank, int token,
                     int64_t ids[WB_MOE_MAX_TOP_K])
{
    const int experts = shape->config.experts, top_k = reference_top_k(shape, batch);
    const int range =
        batch->routing == ROUTE_TO_LAST_RANK ? count_of_local_experts(shape) : experts;
    uint64_t random = key_of(batch, FOR_ROUTES, rank, token);
    for (int k = 0; k < WB_MOE_MAX_TOP_K; k++)
        ids[k] = -1;
    if (batch->routing == ROUTE_TO_ONE_EXPERT) {
        ids[random % (uint64_t)top_k] = (int64_t)(batch->seed % (uint64_t)experts);
        return;
    }
    for (int k = 0; k < top_k && k < range; k++) {
        for (bool taken = true; taken;) {
            random = mix(random, 0);
            ids[k] = experts - 1 - (int64_t)(random % (uint64_t)range);
            taken = false;
            for (int earlier = 0; earlier < k; earlier++)
                taken |= ids[earlier] == ids[k];
        }
        if (batch->routing == ROUTE_WITH_HOLES && (token % 4 == 3 || mix(random, 1) % 3 == 0))
            ids[k] = -1;
    }
    for (int k = 0; batch->routing == ROUTE_WITH_REPEATS && k < top_k / 2; k++)
        if (mix(random, (uint64_t)k) % 2)
            ids[top_k - 1 - k] = ids[k];
}

/* Groups differ in size by up to 2^31, from well below the smallest scale, and some are all zero.
 * Within one, values span 2^20, which reaches E4M3's subnormals and beyond. */
static void make_token(const moe_shape *shape, const moe_batch *batch, int rank, int token,
                       uint16_t *x)
{
    const uint64_t key = key_of(batch, FOR_VALUES, rank, token);
    uint64_t group = 0;
    for (int i = 0; i < shape->config.hidden; i++) {
        if (i % GROUP == 0)
            group = mix(~key, (uint64_t)i);
        const uint64_t random = mix(key, (uint64_t)i);
        const uint64_t exponent = 127 + 12 - group % 32 - (random >> 16) % (random >> 63 ? 20 : 4);
        x[i] = (group >> 8) % 16 ? (uint16_t)((random & 0x807f) | exponent << 7) : 0;
    }
}

static float weight_of(const moe_batch *batch, int rank, int token, int k)
{
    return (float)(mix(key_of(batch, FOR_WEIGHTS, rank, token), (uint64_t)k) % 1000) / 800 - 0.25f;
}

/* Each expert flips its own set of mantissa and sign bits, which differs along the row. */
static uint16_t expert_result(int64_t expert, uint16_t x, size_t channel)
{
    return x ? (uint16_t)(x ^ ((((uint32_t)expert + 1) * 0x9e3779b1u >> channel % 16) & 0x807f))
             : (uint16_t)(0x3f80 + expert % 128);
}

static float e4m3_value(int code)
{
    return code < 8 ? (float)code / 512 : (float)((8 + code % 8) << code / 8) / 1024;
}

/* The nearest of the 127 magnitudes; of two, the even code. */
static uint8_t nearest_e4m3(float value)
{
    const double magnitude = fabsf(value);
    int below = 0;
    for (int step = 64; step; step /= 2)
        if (below + step <= 125 && e4m3_value(below + step) <= magnitude)
            below += step;
    const double down = magnitude - e4m3_value(below), up = e4m3_value(below + 1) - magnitude;
    return (uint8_t)((signbit(value) ? 0x80 : 0) |
                     (below + (up < down || (up == down && below % 2))));
}

static void quantise(const uint16_t *x, size_t hidden, wb_moe_format format, uint8_t *values,
                     float *scales)
{
    for (size_t first = 0; first < hidden; first += GROUP) {
        const size_t end = first + GROUP < hidden ? first + GROUP : hidden;
        float largest = 1e-4f;
        for (size_t i = first; i < end; i++)
            largest = fmaxf(largest, fabsf(widen(x[i])));
        float stored = largest * (1.0f / 448), encode = 448 / largest;
        if (format != WB_MOE_FP8) {
            float power = 0x1p-40f;
            while (power < stored)
                power *= 2;
            stored = power;
            encode = 1 / power;
        }
        scales[first / GROUP] = stored;
        for (size_t i = first; i < end; i++)
            values[i] = nearest_e4m3(widen(x[i]) * encode);
    }
}

static void place_scales(const moe_shape *shape, wb_moe_format format, const float *scales,
                         size_t local, size_t row, uint32_t *all)
{
    const size_t groups = count_of_groups(shape), rows = rows_of_an_expert(shape);
    for (size_t group = 0; group < groups; group++) {
        if (format != WB_MOE_FP8_UE8M0) {
            all[(local * groups + group) * rows + row] = (float_bits){scales[group]}.bits;
            continue;
        }
        uint32_t *word = &all[(local * ((groups + 3) / 4) + group / 4) * rows + row];
        *word = (group % 4 ? *word : 0) | (uint32_t)(ilogbf(scales[group]) + 127) << group % 4 * 8;
    }
}

/* Appends a token to each of our experts that it names. */
static void deliver(const moe_shape *shape, const moe_batch *batch, int sender, int token,
                    const moe_arrays *before, const moe_arrays *after)
{
    const size_t hidden = (size_t)shape->config.hidden, groups = count_of_groups(shape);
    const int experts = count_of_local_experts(shape);
    int64_t ids[WB_MOE_MAX_TOP_K];
    reference_route(shape, batch, sender, token, ids);
    float *scales = calloc(1, groups * 4 + hidden * 3);
    expect(scales);
    uint16_t *x = (uint16_t *)(scales + groups);
    uint8_t *values = (uint8_t *)(x + hidden);
    bool made = false;
    for (int k = 0; k < WB_MOE_MAX_TOP_K; k++) {
        if (ids[k] < 0 || ids[k] / experts != shape->rank)
            continue;
        if (!made)
            make_token(shape, batch, sender, token, x);
        if (!made && batch->format != WB_MOE_BF16)
            quantise(x, hidden, batch->format, values, scales);
        made = true;
        const size_t local = (size_t)(ids[k] % experts), nth = (size_t)after->recv_count[local]++;
        const size_t row = local * rows_of_an_expert(shape) + nth;
        if (batch->format == WB_MOE_BF16) {
            memcpy(after->recv_x + row * hidden * 2, x, hidden * 2);
        } else {
            memcpy(after->recv_x + row * hidden, values, hidden);
            place_scales(shape, batch->format, scales, local, nth, after->recv_scales);
        }
        if (!batch->no_optional_outputs)
            after->src_info[row] = token;
        uint16_t *result = before->expert_x + row * hidden;
        for (size_t i = 0; i < hidden; i++)
            result[i] = expert_result(ids[k], x[i], i);
        memcpy(after->expert_x + row * hidden, result, hidden * 2);
    }
    free(scales);
}

static void fill_inputs(const moe_shape *shape, const moe_batch *batch, const moe_arrays *arrays)
{
    const int top_k = reference_top_k(shape, batch);
    memset(arrays->base, POISON, arrays->bytes);
    memset(arrays->out, SUM_POISON,
           (size_t)shape->config.max_tokens * (size_t)shape->config.hidden * 2);
    for (int token = 0; token < reference_tokens(batch, shape->rank); token++) {
        int64_t ids[WB_MOE_MAX_TOP_K];
        reference_route(shape, batch, shape->rank, token, ids);
        make_token(shape, batch, shape->rank, token, arrays->x + token * shape->config.hidden);
        for (int k = 0; k < top_k; k++) {
            arrays->topk_idx[token * top_k + k] = ids[k];
            arrays->topk_weights[token * top_k + k] = weight_of(batch, shape->rank, token, k);
        }
    }
    /* Valid ids, as an earlier and fuller batch would leave. */
    const int experts = count_of_local_experts(shape);
    for (size_t row = 0; row < (size_t)experts * rows_of_an_expert(shape); row++)
        arrays->src_info[row] = (int32_t)(row % (size_t)shape->config.max_tokens);
    for (int local = 0; local < experts; local++)
        arrays->cumulative_count[local] = 1000 + local;
}

void reference_prepare(const moe_shape *shape, const moe_batch *batch, const moe_arrays *before,
                       const moe_arrays *after)
{
    const size_t experts = (size_t)count_of_local_experts(shape);
    const bool optional = !batch->no_optional_outputs;
    fill_inputs(shape, batch, before);
    memcpy(after->base, before->base, before->bytes);
    memset(after->recv_count, 0, experts * 4);
    for (size_t row = 0; optional && row < experts * rows_of_an_expert(shape); row++)
        after->src_info[row] = -1;
    for (int sender = 0; sender < shape->nranks; sender++) {
        int64_t *ranges = after->layout_range + sender;
        for (size_t local = 0; optional && local < experts; local++)
            ranges[local * (size_t)shape->nranks] = after->recv_count[local];
        const int tokens = batch->masked >> sender & 1 ? 0 : reference_tokens(batch, sender);
        for (int token = 0; token < tokens; token++)
            deliver(shape, batch, sender, token, before, after);
        for (size_t local = 0; optional && local < experts; local++) {
            int64_t *range = &ranges[local * (size_t)shape->nranks];
            *range = *range << 32 | (after->recv_count[local] - *range);
        }
    }
    for (size_t local = 0; optional && local < experts; local++)
        after->cumulative_count[local] += after->recv_count[local];
}

void reference_compare(const moe_shape *shape, const moe_batch *batch, const moe_arrays *got,
                       const moe_arrays *wanted)
{
    if (memcmp(got->base, wanted->base, got->bytes) == 0)
        return;
    const size_t row_bytes = 2 * (size_t)shape->config.hidden, rows = rows_of_an_expert(shape);
    const size_t top_k = (size_t)reference_top_k(shape, batch);
    const struct {
        const char *name;
        const void *start;
        size_t row_bytes;
    } parts[] = {
        {"the first gap", got->base, GAP},
        {"x", got->x, row_bytes},
        {"topk_idx", got->topk_idx, top_k * 8},
        {"topk_weights", got->topk_weights, top_k * 4},
        {"the combine's x", got->expert_x, row_bytes},
        {"recv_x", got->recv_x, batch->format == WB_MOE_BF16 ? row_bytes : row_bytes / 2},
        {"recv_scales", got->recv_scales, rows * 4},
        {"recv_count", got->recv_count, 4},
        {"src_info", got->src_info, rows * 4},
        {"layout_range", got->layout_range, (size_t)shape->nranks * 8},
        {"cumulative_count", got->cumulative_count, 4},
        {"out", got->out, row_bytes},
    };
    size_t at = 0, part = sizeof parts / sizeof *parts - 1;
    while (got->base[at] == wanted->base[at])
        at++;
    while (part && (const char *)parts[part].start > got->base + at)
        part--;
    const size_t offset = (size_t)(got->base + at - (const char *)parts[part].start);
    world_fail(__FILE__, __LINE__,
               "seed %" PRIu64 ", format %d, routing %d: %s, row %zu, byte %zu is %02x, not %02x",
               batch->seed, batch->format, batch->routing, parts[part].name,
               offset / parts[part].row_bytes, offset % parts[part].row_bytes,
               (uint8_t)got->base[at], (uint8_t)wanted->base[at]);
}

void reference_accept_sums(const moe_shape *shape, const moe_batch *batch, const moe_arrays *got,
                           const moe_arrays *wanted)
{
    const size_t hidden = (size_t)shape->config.hidden;
    const unsigned masked = batch->masked | batch->masked_late;
    for (int token = 0; token < reference_tokens(batch, shape->rank); token++) {
        int64_t ids[WB_MOE_MAX_TOP_K], experts[WB_MOE_MAX_TOP_K];
        double weights[WB_MOE_MAX_TOP_K];
        int terms = 0;
        bool lacking = token < 64 && batch->nan_tokens >> token & 1;
        reference_route(shape, batch, shape->rank, token, ids);
        for (int k = 0; k < WB_MOE_MAX_TOP_K; k++) {
            const unsigned rank = ids[k] < 0 ? 0 : 1u << ids[k] / count_of_local_experts(shape);
            lacking |= (rank & batch->missing) != 0;
            if (rank & ~masked) {
                experts[terms] = ids[k];
                weights[terms++] = weight_of(batch, shape->rank, token, k);
            }
        }
        for (size_t i = 0, at = (size_t)token * hidden; i < hidden; i++, at++) {
            double sum = lacking ? NAN : 0, size = 0;
            for (int k = 0; k < terms; k++) {
                const double term = weights[k] * widen(expert_result(experts[k], wanted->x[at], i));
                sum += term;
                size += fabs(term);
            }
            /* Half a BF16 step, and what summing in FP32 may lose. */
            const double allowed =
                (isnormal(sum) ? ldexp(1, ilogb(sum) - 8) : 0) + size * terms * 0x1p-23;
            if (lacking ? !isnan(widen(got->out[at]))
                        : !(fabs(widen(got->out[at]) - sum) <= allowed))
                world_fail(__FILE__, __LINE__,
                           "seed %" PRIu64 ", routing %d: token %d, channel %zu sums to %g, not %g",
                           batch->seed, batch->routing, token, i, widen(got->out[at]), sum);
            wanted->out[at] = got->out[at];
        }
    }
}
