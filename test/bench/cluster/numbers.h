/* BF16 and E4M3 on the host, for positive normal numbers that they hold exactly. */
#ifndef WB_TEST_BENCH_CLUSTER_NUMBERS_H
#define WB_TEST_BENCH_CLUSTER_NUMBERS_H

#include <stdint.h>

enum { BF16_SHIFT = 16, FP8_SHIFT = 20, FP8_REBIAS = (127 - 7) << 3 };

typedef union float_bits {
    float value;
    uint32_t bits;
} float_bits;

static inline uint16_t to_bf16(float value)
{
    return (uint16_t)((float_bits){.value = value}.bits >> BF16_SHIFT);
}

static inline float from_bf16(uint32_t bits)
{
    return (float_bits){.bits = bits << BF16_SHIFT}.value;
}

static inline uint8_t to_fp8(float value)
{
    return (uint8_t)(((float_bits){.value = value}.bits >> FP8_SHIFT) - FP8_REBIAS);
}

static inline float from_fp8(uint32_t bits)
{
    return (float_bits){.bits = (bits + FP8_REBIAS) << FP8_SHIFT}.value;
}

#endif
