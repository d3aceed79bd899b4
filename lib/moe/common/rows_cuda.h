/* The vector code on a GPU. Include rows.h instead. */
#ifndef WB_MOE_ROWS_CUDA_H
#define WB_MOE_ROWS_CUDA_H

#include <cuda_bf16.h>
#include <cuda_fp8.h>

#define MOE_PART_VECTORS (MOE_PART_BYTES / 16 / 32)

/* Rows pass through once, so they stay out of the L1 cache. */
WB_DEVICE_FN uint4 moe_load(const void *from)
{
    return __ldcg((const uint4 *)from);
}

WB_DEVICE_FN float2 moe_widen(uint32_t pair)
{
    return make_float2(moe_float(pair << 16), moe_float(pair & 0xffff0000u));
}

WB_DEVICE_FN uint32_t moe_to_e4m3(uint32_t first_pair, uint32_t second_pair, float scale)
{
    const float2 a = moe_widen(first_pair), b = moe_widen(second_pair);
    const uint32_t low =
        __nv_cvt_float2_to_fp8x2(make_float2(a.x * scale, a.y * scale), __NV_SATFINITE, __NV_E4M3);
    const uint32_t high =
        __nv_cvt_float2_to_fp8x2(make_float2(b.x * scale, b.y * scale), __NV_SATFINITE, __NV_E4M3);
    return low | high << 16;
}

WB_DEVICE_FN float moe_magnitude(uint4 values, float so_far)
{
    const uint32_t pairs[] = {values.x, values.y, values.z, values.w};
#pragma unroll
    for (int i = 0; i < 4; i++)
        so_far = fmaxf(so_far, fmaxf(fabsf(moe_widen(pairs[i]).x), fabsf(moe_widen(pairs[i]).y)));
    return so_far;
}

/* A thread takes 16 channels, so 8 threads share a scale. */
WB_DEVICE_FN void moe_encode_token(moe_block block, wb_scope scope, char *const *targets,
                                   uint32_t count, const uint16_t *token, uint32_t hidden,
                                   wb_moe_format format)
{
    const uint32_t threads = scope == WB_WARP ? 32 : MOE_THREADS;
    const bool plain = format == WB_MOE_BF16;
    const uint32_t step = plain ? 8 : 16, lane_channel = block.thread % 32 * step;
#pragma unroll 1
    for (uint32_t first = block.thread % threads * step; first - lane_channel < hidden;
         first += threads * step) {
        const uint4 zero = {0, 0, 0, 0};
        uint4 out = first < hidden ? moe_load(token + first) : zero;
        moe_scale scale = {0, 0};
        if (!plain) {
            const uint4 a = out, b = first + 8 < hidden ? moe_load(token + first + 8) : zero;
            float magnitude = moe_magnitude(b, moe_magnitude(a, MOE_SMALLEST_MAGNITUDE));
#pragma unroll
            for (int apart = 1; apart < 8; apart *= 2)
                magnitude = fmaxf(magnitude, __shfl_xor_sync(~0u, magnitude, apart));
            scale = moe_scale_for(magnitude, format);
            out = make_uint4(
                moe_to_e4m3(a.x, a.y, scale.encode), moe_to_e4m3(a.z, a.w, scale.encode),
                moe_to_e4m3(b.x, b.y, scale.encode), moe_to_e4m3(b.z, b.w, scale.encode));
        }
#pragma unroll 1
        for (uint32_t target = 0; target < count; target++) {
            char *to = targets[target];
            if (to && first < hidden)
                __stcg((uint4 *)to + first / step, out);
            if (to && first < hidden && !plain && first % MOE_SCALE_GROUP == 0)
                __stcg((float *)(to + moe_scales_at(hidden)) + first / MOE_SCALE_GROUP,
                       scale.decode);
        }
    }
}

typedef struct moe_part {
    uint4 vectors[MOE_PART_VECTORS];
} moe_part;

/* Unused vectors are zeroed. Left undefined, they would hold their registers all kernel long. */
WB_DEVICE_FN void moe_load_part(moe_block block, moe_part *part, const char *from, uint32_t bytes)
{
#pragma unroll
    for (uint32_t i = 0, at = block.thread % 32 * 16; i < MOE_PART_VECTORS; i++, at += 512)
        part->vectors[i] = at < bytes ? moe_load(from + at) : make_uint4(0, 0, 0, 0);
}

WB_DEVICE_FN void moe_store_part(moe_block block, const moe_part *part, char *to, uint32_t bytes)
{
    if (((uint64_t)to | bytes) % 16 == 0) {
#pragma unroll
        for (uint32_t i = 0, at = block.thread % 32 * 16; i < MOE_PART_VECTORS; i++, at += 512)
            if (at < bytes)
                __stcg((uint4 *)(to + at), part->vectors[i]);
        return;
    }
#pragma unroll
    for (uint32_t i = 0, at = block.thread % 32 * 16; i < MOE_PART_VECTORS; i++, at += 512) {
        if (at < bytes)
            __stcg((uint2 *)(to + at), make_uint2(part->vectors[i].x, part->vectors[i].y));
        if (at + 8 < bytes)
            __stcg((uint2 *)(to + at + 8), make_uint2(part->vectors[i].z, part->vectors[i].w));
    }
}

#define MOE_COPIED_AT_ONCE 14 /* vectors of a lane: 7 KiB a warp */

WB_DEVICE_FN void moe_copy_to_rows(moe_block block, char *first_row, const uint32_t *rows,
                                   uint32_t wanted, const char *from, uint32_t bytes,
                                   bool from_ring)
{
    /* Only rows that were quantised here can be no multiple of 16 bytes. */
    const bool odd = from_ring && bytes % 16;
    const uint32_t count = odd ? 0 : bytes / 16;
#pragma unroll 1
    for (uint32_t first = moe_lane(block); first < count; first += 32 * MOE_COPIED_AT_ONCE) {
        const uint4 *source = (const uint4 *)from + first;
        uint4 values[MOE_COPIED_AT_ONCE] = {};
#pragma unroll
        for (uint32_t i = 0; i < MOE_COPIED_AT_ONCE; i++)
            if (first + 32 * i < count)
                values[i] = from_ring ? __ldcg(source + 32 * i) : __ldcs(source + 32 * i);
#pragma unroll 1
        for (uint32_t rest = wanted; rest; rest &= rest - 1) {
            uint4 *to = (uint4 *)(first_row + (size_t)rows[moe_lowest_bit(rest)] * bytes) + first;
#pragma unroll
            for (uint32_t i = 0; i < MOE_COPIED_AT_ONCE; i++)
                if (first + 32 * i < count)
                    from_ring ? __stcs(to + 32 * i, values[i]) : __stcg(to + 32 * i, values[i]);
        }
    }
#pragma unroll 1
    for (uint32_t at = 0; odd && at < bytes; at += MOE_PART_BYTES) {
        moe_part part;
        moe_load_part(block, &part, from + at, moe_min(MOE_PART_BYTES, bytes - at));
#pragma unroll 1
        for (uint32_t rest = wanted; rest; rest &= rest - 1)
            moe_store_part(block, &part,
                           first_row + (size_t)rows[moe_lowest_bit(rest)] * bytes + at,
                           moe_min(MOE_PART_BYTES, bytes - at));
    }
}

WB_DEVICE_FN void moe_fill_with_nan(uint16_t *out)
{
    *(uint4 *)out = make_uint4(~0u, ~0u, ~0u, ~0u);
}

/* The FP32 sums of 8 channels. */
typedef struct moe_sums {
    float2 pairs[4];
} moe_sums;

WB_DEVICE_FN void moe_add(moe_sums *sums, float factor, uint4 values)
{
    const uint32_t pairs[] = {values.x, values.y, values.z, values.w};
#pragma unroll
    for (int j = 0; j < 4; j++) {
        sums->pairs[j].x += factor * moe_widen(pairs[j]).x;
        sums->pairs[j].y += factor * moe_widen(pairs[j]).y;
    }
}

WB_DEVICE_FN uint4 moe_round(const moe_sums *sums)
{
    uint32_t packed[4];
#pragma unroll
    for (int j = 0; j < 4; j++) {
        const __nv_bfloat162_raw pair = __float22bfloat162_rn(sums->pairs[j]);
        packed[j] = pair.x | (uint32_t)pair.y << 16;
    }
    return make_uint4(packed[0], packed[1], packed[2], packed[3]);
}

WB_DEVICE_FN void moe_weighted_sum(uint16_t *out, const uint16_t *first_row, const uint32_t *rows,
                                   uint32_t stride, const float *weights, uint32_t top_k,
                                   uint32_t present, const uint16_t *const biases[2])
{
    moe_sums sums = {};
#pragma unroll 1
    for (uint32_t first = 0; first < top_k; first += 8) {
        uint4 values[8];
        float factors[8];
#pragma unroll
        for (uint32_t i = 0; i < 8; i++) {
            const bool in = present >> (first + i) & 1;
            values[i] = in ? moe_load(first_row + (size_t)rows[first + i] * stride)
                           : make_uint4(0, 0, 0, 0);
            factors[i] = in && weights ? __ldg(weights + first + i) : 1;
        }
#pragma unroll
        for (uint32_t i = 0; i < 8; i++)
            moe_add(&sums, factors[i], values[i]);
    }
#pragma unroll
    for (int bias = 0; bias < 2; bias++)
        if (MOE_SELDOM(biases[bias]))
            moe_add(&sums, 1, moe_load(biases[bias]));
    *(uint4 *)out = moe_round(&sums);
}

/* A lane has this many vectors of this many rows in flight. */
#define MOE_VECTORS_AT_ONCE 4
#define MOE_ROWS_AT_ONCE 3

MOE_SHARED_FN void moe_sum_terms(moe_block block, char *out, const char *const *terms,
                                 const float *factors, uint32_t count, uint32_t hidden)
{
#pragma unroll 1
    for (uint32_t at = moe_lane(block) * 16; at < 2 * hidden; at += MOE_VECTORS_AT_ONCE * 512) {
        moe_sums sums[MOE_VECTORS_AT_ONCE] = {};
#pragma unroll 1
        for (uint32_t first = 0; first < count; first += MOE_ROWS_AT_ONCE) {
            uint4 values[MOE_ROWS_AT_ONCE][MOE_VECTORS_AT_ONCE] = {};
#pragma unroll
            for (uint32_t row = 0; row < MOE_ROWS_AT_ONCE; row++)
#pragma unroll
                for (uint32_t i = 0; i < MOE_VECTORS_AT_ONCE; i++)
                    if (first + row < count && at + i * 512 < 2 * hidden)
                        values[row][i] = moe_load(terms[first + row] + at + i * 512);
#pragma unroll
            for (uint32_t row = 0; row < MOE_ROWS_AT_ONCE; row++)
#pragma unroll
                for (uint32_t i = 0; i < MOE_VECTORS_AT_ONCE; i++)
                    if (first + row < count)
                        moe_add(&sums[i], factors[first + row], values[row][i]);
        }
#pragma unroll
        for (uint32_t i = 0; i < MOE_VECTORS_AT_ONCE; i++)
            if (at + i * 512 < 2 * hidden)
                __stcg((uint4 *)(out + at + i * 512), moe_round(&sums[i]));
    }
}

/* A GPU may order an adapter's writes only for its own SMs. So each byte is stored once more. */
WB_DEVICE_FN void moe_adopt_bytes(moe_block block, char *at, uint32_t bytes)
{
#pragma unroll 1
    for (uint32_t first = 0; first < bytes; first += 8 * 256) {
        uint64_t words[8];
#pragma unroll
        for (uint32_t i = 0, offset = first + moe_lane(block) * 8; i < 8; i++, offset += 256)
            if (offset < bytes)
                words[i] = wb_load64(at + offset);
#pragma unroll
        for (uint32_t i = 0, offset = first + moe_lane(block) * 8; i < 8; i++, offset += 256)
            if (offset < bytes)
                wb_store64(at + offset, words[i]);
    }
}

#endif
