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

/* Part of a token, which a warp holds between its load and its stores. */
typedef struct moe_piece {
    const char *from;
    uint8_t values[MOE_PIECE_CHANNELS];
    uint32_t scales[MOE_PIECE_CHANNELS / MOE_SCALE_GROUP];
} moe_piece;

WB_DEVICE_FN moe_piece moe_empty_piece(void)
{
    const moe_piece none = {NULL, {0}, {0}};
    return none;
}

/* A warp quantises the piece of a token that begins at channel `first`. */
WB_DEVICE_FN void moe_quantise_piece(moe_block block, moe_piece *piece, const uint16_t *token,
                                     uint32_t first, uint32_t hidden, wb_moe_format format)
{
    (void)block;
    const uint16_t *from = token + first;
    const uint32_t channels = moe_min(MOE_PIECE_CHANNELS, hidden - first);
    for (uint32_t group = 0; group < channels; group += MOE_SCALE_GROUP) {
        const uint32_t end = moe_min(group + MOE_SCALE_GROUP, channels);
        float magnitude = MOE_SMALLEST_MAGNITUDE;
        for (uint32_t i = group; i < end; i++)
            magnitude =
                fabsf(moe_widen(from[i])) > magnitude ? fabsf(moe_widen(from[i])) : magnitude;
        const moe_scale scale = moe_scale_for(magnitude, format);
        for (uint32_t i = group; i < end; i++)
            piece->values[i] = moe_to_e4m3(moe_widen(from[i]) * scale.encode);
        piece->scales[group / MOE_SCALE_GROUP] = moe_bits_of(scale.decode);
    }
}

/* Stores that piece and its scales in a token. */
WB_DEVICE_FN void moe_store_quantised(moe_block block, const moe_piece *piece, char *token,
                                      uint32_t first, uint32_t hidden)
{
    (void)block;
    const uint32_t channels = moe_min(MOE_PIECE_CHANNELS, hidden - first);
    memcpy(token + first, piece->values, channels);
    memcpy((uint32_t *)(token + moe_scales_at(hidden)) + first / MOE_SCALE_GROUP, piece->scales,
           (channels + MOE_SCALE_GROUP - 1) / MOE_SCALE_GROUP * sizeof(uint32_t));
}

/* A warp loads the piece from byte `first` of a row of `bytes`, which can be read to the next
 * multiple of 16. `keeps` says whether that memory is worth a place in the cache. */
WB_DEVICE_FN void moe_load_piece(moe_block block, moe_piece *piece, const char *row, uint32_t first,
                                 uint32_t bytes, bool keeps)
{
    (void)block, (void)bytes, (void)keeps;
    piece->from = row + first;
}

/* Here `bytes` is a multiple of 16. */
WB_DEVICE_FN void moe_store_piece(moe_block block, const moe_piece *piece, char *row,
                                  uint32_t first, uint32_t bytes, bool keeps)
{
    (void)block, (void)keeps;
    memcpy(row + first, piece->from, moe_min(MOE_PIECE_BYTES, bytes - first));
}

/* For moe_store_rows, if a row is a multiple of only 8 bytes, as one that was quantised here can
 * be. */
WB_DEVICE_FN void moe_copy_odd_row(moe_block block, char *first_row, const uint32_t *rows,
                                   uint32_t wanted, const char *from, uint32_t bytes)
{
    (void)block;
    for (; wanted; wanted &= wanted - 1)
        memcpy(first_row + (size_t)rows[moe_lowest_bit(wanted)] * bytes, from, bytes);
}

/* Sums `bytes` of the terms from `offset` on, by their factors, in FP32 and in order. A term that
 * is NULL counts as zeros. */
WB_DEVICE_FN void moe_sum_range(char *out, const char *const *terms, const float *factors,
                                uint32_t count, uint32_t offset, uint32_t bytes)
{
    static const uint16_t zeros[8] = {0};
    for (uint32_t at = offset; at < offset + bytes; at += sizeof zeros) {
        float sums[8] = {0};
        for (uint32_t term = 0; term < count; term++) {
            const uint16_t *values = terms[term] ? (const uint16_t *)(terms[term] + at) : zeros;
            for (uint32_t i = 0; i < 8; i++)
                sums[i] += factors[term] * moe_widen(values[i]);
        }
        for (uint32_t i = 0; i < 8; i++)
            ((uint16_t *)(out + at))[i] = moe_to_bf16(sums[i]);
    }
}

/* A warp makes one slice of each sum in its list. With `copies`, each is one row as it stands. */
WB_DEVICE_FN void moe_sum_list(moe_block block, const moe_list *list, uint32_t count,
                               uint32_t offset, uint32_t bytes, bool copies)
{
    (void)block;
    for (uint32_t first = 0, end = 1; first < count; first = end++) {
        while (!copies && end < count && list->to[end] == list->to[first])
            end++;
        if (copies)
            memcpy(list->to[first] + offset, list->from[first] + offset, bytes);
        else
            moe_sum_range(list->to[first], list->from + first, list->factors + first, end - first,
                          offset, bytes);
    }
}

/* A warp sums whole rows. */
WB_DEVICE_FN void moe_sum_terms(moe_block block, char *out, const char *const *terms,
                                const float *factors, uint32_t count, uint32_t hidden)
{
    (void)block;
    moe_sum_range(out, terms, factors, count, 0, 2 * hidden);
}

/* A warp makes bytes that an adapter wrote its own, so that its next release covers them. A CPU's
 * memory is coherent for all, so there is nothing to do. */
WB_DEVICE_FN void moe_adopt_bytes(moe_block block, char *at, uint32_t bytes)
{
    (void)block, (void)at, (void)bytes;
}

#endif
