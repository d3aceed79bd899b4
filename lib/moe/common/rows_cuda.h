/* The vector code on a GPU. Include rows.h instead. */
#ifndef WB_MOE_ROWS_CUDA_H
#define WB_MOE_ROWS_CUDA_H

#include <cuda_bf16.h>
#include <cuda_fp8.h>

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

#define MOE_PIECE_VECTORS ((int)MOE_PIECE_BYTES / 512)
#define MOE_PIECE_RUNS ((int)MOE_PIECE_CHANNELS / 512)

typedef struct moe_piece {
    uint4 vectors[MOE_PIECE_VECTORS];
    uint32_t scales[MOE_PIECE_RUNS];
} moe_piece;

/* Left undefined, a piece would hold its registers all kernel long. */
WB_DEVICE_FN moe_piece moe_empty_piece(void)
{
    return {};
}

/* Hides how an address came about. The compiler then adds constant offsets to it within each load
 * or store, where it would otherwise work each address out anew. */
template <class T> WB_DEVICE_FN T *moe_settled(T *address)
{
    asm volatile("" : "+l"(address));
    return address;
}

/* A lane takes 16 channels at a time, so 8 lanes share a scale. */
WB_DEVICE_FN void moe_quantise_piece(moe_block block, moe_piece *piece, const uint16_t *token,
                                     uint32_t first, uint32_t hidden, wb_moe_format format)
{
    first += moe_lane(block) * 16;
    const uint16_t *from = moe_settled(token + first);
    const int left = (int)(hidden - first);
    uint4 in[MOE_PIECE_RUNS][2] = {};
#pragma unroll
    for (int i = 0; i < 2 * MOE_PIECE_RUNS; i++)
        if (i / 2 * 512 + i % 2 * 8 < left)
            in[i / 2][i % 2] = moe_load(from + i / 2 * 512 + i % 2 * 8);
#pragma unroll
    for (int run = 0; run < MOE_PIECE_RUNS; run++) {
        const uint4 a = in[run][0], b = in[run][1];
        float magnitude = moe_magnitude(b, moe_magnitude(a, MOE_SMALLEST_MAGNITUDE));
#pragma unroll
        for (int apart = 1; apart < 8; apart *= 2)
            magnitude = fmaxf(magnitude, __shfl_xor_sync(~0u, magnitude, apart));
        const moe_scale scale = moe_scale_for(magnitude, format);
        piece->scales[run] = moe_bits_of(scale.decode);
        piece->vectors[run] =
            make_uint4(moe_to_e4m3(a.x, a.y, scale.encode), moe_to_e4m3(a.z, a.w, scale.encode),
                       moe_to_e4m3(b.x, b.y, scale.encode), moe_to_e4m3(b.z, b.w, scale.encode));
    }
}

WB_DEVICE_FN void moe_store_quantised(moe_block block, const moe_piece *piece, char *token,
                                      uint32_t first, uint32_t hidden)
{
    first += moe_lane(block) * 16;
    char *values = moe_settled(token + first);
    uint32_t *scales =
        moe_settled((uint32_t *)(token + moe_scales_at(hidden)) + first / MOE_SCALE_GROUP);
    const int left = (int)(hidden - first);
#pragma unroll
    for (int run = 0; run < MOE_PIECE_RUNS; run++) {
        if (run * 512 < left)
            __stcg((uint4 *)(values + run * 512), piece->vectors[run]);
        if (run * 512 < left && first % MOE_SCALE_GROUP == 0)
            __stcg(scales + run * 512 / MOE_SCALE_GROUP, piece->scales[run]);
    }
}

WB_DEVICE_FN void moe_load_piece(moe_block block, moe_piece *piece, const char *row, uint32_t first,
                                 uint32_t bytes, bool keeps)
{
    first += moe_lane(block) * 16;
    const uint4 *from = moe_settled((const uint4 *)(row + first));
    const int left = (int)(bytes - first);
#pragma unroll
    for (int i = 0; i < MOE_PIECE_VECTORS; i++)
        piece->vectors[i] = i * 512 >= left ? uint4{}
                            : keeps         ? __ldcg(from + 32 * i)
                                            : __ldcs(from + 32 * i);
}

WB_DEVICE_FN void moe_store_piece(moe_block block, const moe_piece *piece, char *row,
                                  uint32_t first, uint32_t bytes, bool keeps)
{
    first += moe_lane(block) * 16;
    uint4 *to = moe_settled((uint4 *)(row + first));
    const int left = (int)(bytes - first);
#pragma unroll
    for (int i = 0; i < MOE_PIECE_VECTORS; i++)
        if (i * 512 < left)
            keeps ? __stcg(to + 32 * i, piece->vectors[i]) : __stcs(to + 32 * i, piece->vectors[i]);
}

MOE_RARE_FN void moe_copy_odd_row(moe_block block, char *first_row, const uint32_t *rows,
                                  uint32_t wanted, const char *from, uint32_t bytes)
{
#pragma unroll 1
    for (; wanted; wanted &= wanted - 1) {
        uint2 *to = (uint2 *)(first_row + (size_t)rows[moe_lowest_bit(wanted)] * bytes);
#pragma unroll 1
        for (uint32_t first = moe_lane(block); first < bytes / 8; first += 8 * 32) {
            uint2 words[8] = {};
#pragma unroll
            for (uint32_t i = 0; i < 8; i++)
                if (first + 32 * i < bytes / 8)
                    words[i] = __ldcg((const uint2 *)from + first + 32 * i);
#pragma unroll
            for (uint32_t i = 0; i < 8; i++)
                if (first + 32 * i < bytes / 8)
                    to[first + 32 * i] = words[i];
        }
    }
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

template <int VECTORS>
WB_DEVICE_FN void moe_sum_vectors(moe_block block, const moe_list *list, uint32_t count,
                                  uint32_t offset, uint32_t bytes, bool copies)
{
    const int left = (int)(bytes - moe_lane(block) * 16);
    offset += moe_lane(block) * 16;
    moe_sums sums[VECTORS] = {};
    __syncwarp(); /* the list is written */
#pragma unroll 1
    for (uint32_t first = 0; first < count; first += MOE_TERMS_AT_ONCE) {
        const int terms = (int)(count - first);
        const char *const *sources = list->from + first;
        char *const *targets = list->to + first;
        uint4 values[MOE_TERMS_AT_ONCE][VECTORS] = {};
#pragma unroll
        for (int i = 0; i < MOE_TERMS_AT_ONCE; i++) {
            const char *row = sources[i], *from = moe_settled(row + offset);
#pragma unroll
            for (int v = 0; v < VECTORS; v++)
                if ((i < terms) & (row != NULL) & (v * 512 < left))
                    values[i][v] = moe_load(from + v * 512);
        }
        if (copies) {
#pragma unroll
            for (int i = 0; i < MOE_TERMS_AT_ONCE; i++) {
                char *to = moe_settled(targets[i] + offset);
#pragma unroll
                for (int v = 0; v < VECTORS; v++)
                    if ((i < terms) & (v * 512 < left))
                        __stcg((uint4 *)(to + v * 512), values[i][v]);
            }
            continue;
        }
        const uint32_t own = first + moe_lane(block) % MOE_TERMS_AT_ONCE,
                       ends = __ballot_sync(~0u,
                                            own + 1 >= count || list->to[own] != list->to[own + 1]);
#pragma unroll
        for (int i = 0; i < MOE_TERMS_AT_ONCE && i < terms; i++) {
#pragma unroll
            for (int v = 0; v < VECTORS; v++)
                moe_add(&sums[v], list->factors[first + i], values[i][v]);
            if (!(ends >> i & 1))
                continue;
            char *to = moe_settled(targets[i] + offset);
#pragma unroll
            for (int v = 0; v < VECTORS; v++) {
                if (v * 512 < left)
                    __stcg((uint4 *)(to + v * 512), moe_round(&sums[v]));
                sums[v] = {};
            }
        }
    }
    __syncwarp(); /* the list is free */
}

WB_DEVICE_FN void moe_sum_list(moe_block block, const moe_list *list, uint32_t count,
                               uint32_t offset, uint32_t bytes, bool copies)
{
    if (bytes <= MOE_SLICE_BYTES / 2)
        moe_sum_vectors<MOE_SLICE_BYTES / 1024>(block, list, count, offset, bytes, copies);
    else
        moe_sum_vectors<MOE_SLICE_BYTES / 512>(block, list, count, offset, bytes, copies);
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
