/* The vector code: quantising, copying and summing rows. rows_cpu.h says what each call does. */
#ifndef WB_MOE_ROWS_H
#define WB_MOE_ROWS_H

#include "block.h"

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

/* In a message, an FP8 token's scales follow its values here. */
WB_DEVICE_FN uint32_t moe_scales_at(uint32_t hidden)
{
    return (hidden + 15) / 16 * 16;
}

#ifdef __CUDA_ARCH__
#include "rows_cuda.h"
#else
#include "rows_cpu.h"
#endif

#endif
