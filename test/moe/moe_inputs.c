#include "moe/moe_inputs.h"

#include <math.h>

static uint64_t mix(uint64_t state, uint64_t more)
{
    uint64_t z = state + (more + 1) * 0x9e3779b97f4a7c15u;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9u;
    z = (z ^ z >> 27) * 0x94d049bb133111ebu;
    return z ^ z >> 31;
}

enum purpose { FOR_VALUES, FOR_ROUTES, FOR_WEIGHTS, FOR_COUNTS, FOR_WORDS };

static uint64_t key_of(const moe_batch *batch, enum purpose purpose, int rank, int token)
{
    const uint64_t replay = purpose == FOR_ROUTES || purpose == FOR_COUNTS ? 0 : batch->replay;
    return mix(mix(mix(batch->seed + (replay << 40), purpose), (uint64_t)rank), (uint64_t)token);
}

moe_shape reference_view(const moe_shape *shape, const moe_batch *batch)
{
    moe_shape view = *shape;
    const wb_moe_shape *given = &batch->shape;
    view.config.max_tokens = given->max_tokens ? given->max_tokens : shape->config.max_tokens;
    view.config.hidden = given->hidden ? given->hidden : shape->config.hidden;
    view.config.experts = given->experts ? given->experts : shape->config.experts;
    return view;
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
    const int experts = shape->config.experts,
              top_k = reference_top_k(shape, batch) >> (batch->narrow >> rank & 1);
    const int range =
        batch->routing == ROUTE_TO_LAST_RANK ? reference_local_experts(shape) : experts;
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
void reference_token(const moe_shape *shape, const moe_batch *batch, int rank, int token,
                     uint16_t *x)
{
    const uint64_t key = key_of(batch, FOR_VALUES, rank, token);
    uint64_t group = 0;
    for (int i = 0; i < shape->config.hidden; i++) {
        if (i % REFERENCE_GROUP == 0)
            group = mix(~key, (uint64_t)i);
        const uint64_t random = mix(key, (uint64_t)i);
        const uint64_t exponent = 127 + 12 - group % 32 - (random >> 16) % (random >> 63 ? 20 : 4);
        x[i] = (group >> 8) % 16 ? (uint16_t)((random & 0x807f) | exponent << 7) : 0;
    }
}

float reference_weight(const moe_batch *batch, int rank, int token, int k)
{
    return (float)(mix(key_of(batch, FOR_WEIGHTS, rank, token), (uint64_t)k) % 1000) / 800 - 0.25f;
}

uint32_t reference_word(const moe_batch *batch, int rank, int token, int nth)
{
    return (uint32_t)mix(key_of(batch, FOR_WORDS, rank, token), (uint64_t)nth);
}

/* Each expert flips its own set of mantissa and sign bits, which differs along the row. */
uint16_t reference_result(int64_t expert, uint16_t x, size_t channel)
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

void reference_quantise(const uint16_t *x, size_t hidden, wb_moe_format format, uint8_t *values,
                        float *scales)
{
    for (size_t first = 0; first < hidden; first += REFERENCE_GROUP) {
        const size_t end = first + REFERENCE_GROUP < hidden ? first + REFERENCE_GROUP : hidden;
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
        scales[first / REFERENCE_GROUP] = stored;
        for (size_t i = first; i < end; i++)
            values[i] = nearest_e4m3(widen(x[i]) * encode);
    }
}
