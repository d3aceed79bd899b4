/* What a warp's lanes work out together. All of them must call these. */
#ifndef WB_MOE_WARP_H
#define WB_MOE_WARP_H

#include "common/block.h"

WB_DEVICE_FN uint32_t moe_warp_sum(uint32_t value)
{
#ifdef __CUDA_ARCH__
    return __reduce_add_sync(~0u, value);
#else
    return value;
#endif
}

/* The sum over the lanes below the caller's. */
WB_DEVICE_FN uint32_t moe_warp_sum_before(uint32_t value, moe_block block)
{
    uint32_t sum = value;
#ifdef __CUDA_ARCH__
#pragma unroll
    for (uint32_t apart = 1; apart < 32; apart *= 2) {
        const uint32_t below = __shfl_up_sync(~0u, sum, apart);
        sum += block.thread % 32 >= apart ? below : 0;
    }
#endif
    (void)block;
    return sum - value;
}

/* A bit for each lane in which `condition` holds. */
WB_DEVICE_FN uint32_t moe_warp_ballot(bool condition)
{
#ifdef __CUDA_ARCH__
    return __ballot_sync(~0u, condition);
#else
    return condition;
#endif
}

WB_DEVICE_FN uint32_t moe_warp_take(uint32_t value, uint32_t lane)
{
#ifdef __CUDA_ARCH__
    return __shfl_sync(~0u, value, (int)lane);
#else
    (void)lane;
    return value;
#endif
}

WB_DEVICE_FN uint64_t moe_warp_take64(uint64_t value, uint32_t lane)
{
    return (uint64_t)moe_warp_take((uint32_t)(value >> 32), lane) << 32 |
           moe_warp_take((uint32_t)value, lane);
}

WB_DEVICE_FN uint32_t moe_warp_max(uint32_t value)
{
#ifdef __CUDA_ARCH__
    return __reduce_max_sync(~0u, value);
#else
    return value;
#endif
}

WB_DEVICE_FN uint64_t moe_warp_or(uint64_t bits)
{
#ifdef __CUDA_ARCH__
    return (uint64_t)__reduce_or_sync(~0u, (uint32_t)(bits >> 32)) << 32 |
           __reduce_or_sync(~0u, (uint32_t)bits);
#else
    return bits;
#endif
}

WB_DEVICE_FN uint64_t moe_warp_xor(uint64_t bits)
{
#ifdef __CUDA_ARCH__
    return (uint64_t)__reduce_xor_sync(~0u, (uint32_t)(bits >> 32)) << 32 |
           __reduce_xor_sync(~0u, (uint32_t)bits);
#else
    return bits;
#endif
}

/* A bit for each lane whose value is the caller's. */
WB_DEVICE_FN uint32_t moe_warp_match(uint32_t value)
{
#ifdef __CUDA_ARCH__
    return __match_any_sync(~0u, value);
#else
    (void)value;
    return 1;
#endif
}

/* How many of `lanes`, which has a bit for each, lie below the caller's. */
WB_DEVICE_FN uint32_t moe_lanes_before(uint32_t lanes, moe_block block)
{
    return moe_count_bits(lanes & ((1u << moe_lane(block)) - 1));
}

#endif
