/* The vector code as plain loops. Include rows.h instead. */
#ifndef WB_MOE_ROWS_CPU_H
#define WB_MOE_ROWS_CPU_H

#include <math.h>
#include <string.h>

WB_DEVICE_FN float moe_widen(uint16_t bf16)
{
    return moe_float((uint32_t)bf16 << 16);
}

WB_DEVICE_FN uint16_t moe_to_bf16(float real)
{
    const uint32_t bits = moe_bits_of(real);
    return isnan(real) ? 0x7fff : (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

/* To nearest even, saturating. */
WB_DEVICE_FN uint8_t moe_to_e4m3(float real)
{
    if (isnan(real))
        return 0x7f;
    const float magnitude = fabsf(real) < MOE_FP8_MAX ? fabsf(real) : MOE_FP8_MAX;
    const uint32_t bits = moe_bits_of(magnitude), sign = moe_bits_of(real) >> 31 << 7;
    if (magnitude < 0x1p-6f) /* steps of 2^-9, which the addition rounds to */
        return (uint8_t)(sign | (moe_bits_of(magnitude + 0x1p14f) & 0xf));
    return (uint8_t)(sign | (((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3)));
}

/* A warp or a block writes one token to each of `count` targets, some of which may be NULL. */
WB_DEVICE_FN void moe_encode_token(moe_block block, wb_scope scope, char *const *targets,
                                   uint32_t count, const uint16_t *token, uint32_t hidden,
                                   wb_moe_format format)
{
    (void)block, (void)scope;
    const char *encoded = format == WB_MOE_BF16 ? (const char *)token : NULL;
    const uint32_t groups = (hidden + MOE_SCALE_GROUP - 1) / MOE_SCALE_GROUP;
    for (uint32_t target = 0; target < count; target++) {
        char *to = targets[target];
        if (to && encoded)
            memcpy(to, encoded,
                   format == WB_MOE_BF16 ? 2 * hidden : moe_scales_at(hidden) + 4 * groups);
        if (!to || encoded)
            continue;
        for (uint32_t first = 0; first < hidden; first += MOE_SCALE_GROUP) {
            const uint32_t end = moe_min(first + MOE_SCALE_GROUP, hidden);
            float magnitude = MOE_SMALLEST_MAGNITUDE;
            for (uint32_t i = first; i < end; i++)
                magnitude =
                    fabsf(moe_widen(token[i])) > magnitude ? fabsf(moe_widen(token[i])) : magnitude;
            const moe_scale scale = moe_scale_for(magnitude, format);
            for (uint32_t i = first; i < end; i++)
                to[i] = (char)moe_to_e4m3(moe_widen(token[i]) * scale.encode);
            ((float *)(to + moe_scales_at(hidden)))[first / MOE_SCALE_GROUP] = scale.decode;
        }
        encoded = to;
    }
}

/* Up to MOE_PART_BYTES, held by a warp between its load and its stores. Sizes and addresses are
 * multiples of 8, and a source can be read to the next multiple of 16. */
typedef struct moe_part {
    const char *from;
} moe_part;

WB_DEVICE_FN void moe_load_part(moe_block block, moe_part *part, const char *from, uint32_t bytes)
{
    (void)block, (void)bytes;
    part->from = from;
}

WB_DEVICE_FN void moe_store_part(moe_block block, const moe_part *part, char *to, uint32_t bytes)
{
    (void)block;
    memcpy(to, part->from, bytes);
}

/* A warp copies a row of `bytes`, a multiple of 8, to each of the `rows` whose bit is set in
 * `wanted`. `from_ring` says which end is worth a place in the cache; the other is the caller's. */
WB_DEVICE_FN void moe_copy_to_rows(moe_block block, char *first_row, const uint32_t *rows,
                                   uint32_t wanted, const char *from, uint32_t bytes,
                                   bool from_ring)
{
    (void)block, (void)from_ring;
    for (; wanted; wanted &= wanted - 1)
        memcpy(first_row + (size_t)rows[moe_lowest_bit(wanted)] * bytes, from, bytes);
}

/* One thread, 8 channels. */
WB_DEVICE_FN void moe_fill_with_nan(uint16_t *out)
{
    memset(out, 0xff, 8 * sizeof *out);
}

/* One thread sums 8 channels in FP32, in order: of the `rows` whose bits are set in `present`, by
 * their weights unless those are NULL, and then of the biases that are not NULL. */
WB_DEVICE_FN void moe_weighted_sum(uint16_t *out, const uint16_t *first_row, const uint32_t *rows,
                                   uint32_t stride, const float *weights, uint32_t top_k,
                                   uint32_t present, const uint16_t *const biases[2])
{
    float sums[8] = {0};
    for (uint32_t k = 0; k < top_k; k++)
        for (int i = 0; i < 8 && present >> k & 1; i++)
            sums[i] += (weights ? weights[k] : 1) *
                       moe_widen(first_row[(size_t)rows[k] * stride + (size_t)i]);
    for (int bias = 0; bias < 2; bias++)
        for (int i = 0; i < 8 && biases[bias]; i++)
            sums[i] += moe_widen(biases[bias][i]);
    for (int i = 0; i < 8; i++)
        out[i] = moe_to_bf16(sums[i]);
}

/* A warp sums whole rows by their factors, with the arithmetic of moe_weighted_sum. */
WB_DEVICE_FN void moe_sum_terms(moe_block block, char *out, const char *const *terms,
                                const float *factors, uint32_t count, uint32_t hidden)
{
    (void)block;
    for (uint32_t first = 0; first < hidden; first += 8) {
        float sums[8] = {0};
        for (uint32_t term = 0; term < count; term++)
            for (uint32_t i = 0; i < 8; i++)
                sums[i] += factors[term] * moe_widen(((const uint16_t *)terms[term])[first + i]);
        for (uint32_t i = 0; i < 8; i++)
            ((uint16_t *)out)[first + i] = moe_to_bf16(sums[i]);
    }
}

/* A warp makes bytes that an adapter wrote its own, so that its next release covers them. A CPU's
 * memory is coherent for all, so there is nothing to do. */
WB_DEVICE_FN void moe_adopt_bytes(moe_block block, char *at, uint32_t bytes)
{
    (void)block, (void)at, (void)bytes;
}

#endif
