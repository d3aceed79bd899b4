/* The vector code: quantising, copying and summing rows. rows_cpu.h says what each call does. */
#ifndef WB_MOE_ROWS_H
#define WB_MOE_ROWS_H

#include "common/warp.h"

#define MOE_FP8_MAX 448.0f
#define MOE_SMALLEST_MAGNITUDE 1e-4f

typedef union moe_bits {
    float real;
    uint32_t bits;
} moe_bits;

WB_DEVICE_FN float moe_float(uint32_t bits)
{
    moe_bits value;
    value.bits = bits;
    return value.real;
}

WB_DEVICE_FN uint32_t moe_bits_of(float real)
{
    moe_bits value;
    value.real = real;
    return value.bits;
}

typedef struct moe_scale {
    float encode, decode;
} moe_scale;

WB_DEVICE_FN moe_scale moe_scale_for(float magnitude, wb_moe_format format)
{
    moe_scale scale = {MOE_FP8_MAX / magnitude, magnitude * (1 / MOE_FP8_MAX)};
    if (format != WB_MOE_FP8) {
        const uint32_t exponent = (moe_bits_of(scale.decode) + 0x7fffff) >> 23;
        scale.encode = moe_float((254 - exponent) << 23);
        scale.decode = moe_float(exponent << 23);
    }
    return scale;
}

#ifdef __CUDA_ARCH__
#include "common/rows_cuda.h"
#else
#include "common/rows_cpu.h"
#endif

/* A warp stores a row that it has the first piece of to each of the `rows` whose bit is set in
 * `wanted`. The rows are of the caller's, and so not worth a place in the cache. */
WB_DEVICE_FN void moe_store_rows(moe_block block, moe_piece *piece, char *first_row,
                                 const uint32_t *rows, uint32_t wanted, const char *from,
                                 uint32_t bytes)
{
    if (MOE_SELDOM(bytes % 16)) {
        moe_copy_odd_row(block, first_row, rows, wanted, from, bytes);
        return;
    }
    MOE_ROLLED
    for (uint32_t first = 0; first < bytes; first += MOE_PIECE_BYTES) {
        if (first)
            moe_load_piece(block, piece, from, first, bytes, true);
        MOE_ROLLED
        for (uint32_t rest = wanted; rest; rest &= rest - 1)
            moe_store_piece(block, piece, first_row + (size_t)rows[moe_lowest_bit(rest)] * bytes,
                            first, bytes, false);
    }
}

/* A warp copies a row of the caller's. */
MOE_SHARED_FN void moe_copy_into_ring(moe_block block, char *to, const char *from, uint32_t bytes)
{
    MOE_ROLLED
    for (uint32_t first = 0; first < bytes; first += MOE_PIECE_BYTES) {
        moe_piece piece;
        moe_load_piece(block, &piece, from, first, bytes, false);
        moe_store_piece(block, &piece, to, first, bytes, true);
    }
}

/* 0 past the last. */
WB_DEVICE_FN uint32_t moe_opaque_scale(const moe_call *call, uint32_t token, uint32_t word)
{
    const wb_moe_dispatch_args *args = &call->dispatch;
    return word < call->sent_scales
               ? ((const uint32_t *)
                      args->scales)[token * args->scale_strides[0] + word * args->scale_strides[1]]
               : 0;
}

/* A warp loads two words a lane of a token's opaque scales. */
WB_DEVICE_FN void moe_gather_scales(const moe_call *call, moe_block block, moe_piece *piece,
                                    uint32_t token, uint32_t first)
{
    piece->scales[0] = moe_opaque_scale(call, token, first + moe_lane(block));
    piece->scales[1] = moe_opaque_scale(call, token, first + MOE_WARP + moe_lane(block));
}

/* Stores those, and any further ones, behind the values in each of `count` targets. */
WB_DEVICE_FN void moe_spread_scales(const moe_call *call, moe_block block, moe_piece *piece,
                                    uint32_t token, char *const *targets, uint32_t count)
{
    MOE_ROLLED
    for (uint32_t first = 0; first < call->sent_scales; first += 2 * MOE_WARP) {
        if (first)
            moe_gather_scales(call, block, piece, token, first);
        const uint32_t low = first + moe_lane(block), high = low + MOE_WARP;
        MOE_ROLLED
        for (uint32_t target = 0; target < count; target++) {
            uint32_t *to = (uint32_t *)(targets[target] + call->row_bytes);
            if (low < call->sent_scales)
                to[low] = piece->scales[0];
            if (high < call->sent_scales)
                to[high] = piece->scales[1];
        }
    }
}

/* A warp sets all bytes of a row to those of `pattern`. Its size and address are multiples of 8. */
WB_DEVICE_FN void moe_fill_row(moe_block block, void *row, uint32_t bytes, uint64_t pattern)
{
    FOR_LANES (word, bytes / 8, block)
        ((uint64_t *)row)[word] = pattern;
}

/* In BF16, E4M3 and FP32 alike. */
#define MOE_NANS (~(uint64_t)0)

#endif
