/* The vector code: quantising, copying and summing rows. rows_cpu.h says what each call does. */
#ifndef WB_MOE_ROWS_H
#define WB_MOE_ROWS_H

#include "common/block.h"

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

/* A warp writes a token's scales as recv_scales has them, `stride` words apart. */
WB_DEVICE_FN void moe_store_scales(const moe_call *call, moe_block block, const char *token,
                                   uint32_t *to, size_t stride)
{
    const uint32_t *scales = (const uint32_t *)(token + moe_scales_at(call->row_bytes));
    const bool packed = call->dispatch.format == WB_MOE_FP8_UE8M0;
    FOR_LANES (word, call->scales, block) {
        uint32_t bits = packed ? 0 : scales[word];
        MOE_ROLLED
        for (uint32_t byte = 0; packed && byte < moe_min(4, call->sent_scales - 4 * word); byte++)
            bits |= scales[4 * word + byte] >> 23 << 8 * byte;
        to[word * stride] = bits;
    }
}

#ifdef __CUDA_ARCH__
#include "common/rows_cuda.h"
#else
#include "common/rows_cpu.h"
#endif

MOE_SHARED_FN void moe_copy_into_ring(moe_block block, char *to, const char *from, uint32_t bytes)
{
    const uint32_t only = 0;
    moe_copy_to_rows(block, to, &only, 1, from, bytes, false);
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
