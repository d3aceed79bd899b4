/* The mapped route's copy, shared among the lanes of a scope. Any size and alignment. */
#ifndef WARPBELL_IMPL_COPY_H
#define WARPBELL_IMPL_COPY_H

#include "primitives.h"

#ifdef __CUDA_ARCH__

#define WBI_LOADS_IN_FLIGHT 4

WB_DEVICE_FN wbi_quad wbi_load_quad(const char *from)
{
    wbi_quad quad;
    asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(quad.x), "=r"(quad.y), "=r"(quad.z), "=r"(quad.w)
                 : "l"(from)
                 : "memory");
    return quad;
}

WB_DEVICE_FN void wbi_copy_word(char *to, const char *from)
{
    asm volatile(
        "{ .reg .b32 word; ld.global.u32 word, [%1]; st.global.u32 [%0], word; }" ::"l"(to),
        "l"(from)
        : "memory");
}

/* Reads the aligned words that hold the 16 bytes, and no others. */
WB_DEVICE_FN wbi_quad wbi_load_unaligned_quad(const char *from)
{
    const uint32_t *word = (const uint32_t *)((uint64_t)from & ~(uint64_t)3);
    const uint32_t shift = ((uint32_t)(uint64_t)from & 3) * 8;
    const uint32_t a = word[0], b = word[1], c = word[2], d = word[3], e = shift ? word[4] : 0;
    const wbi_quad quad = {__funnelshift_r(a, b, shift), __funnelshift_r(b, c, shift),
                           __funnelshift_r(c, d, shift), __funnelshift_r(d, e, shift)};
    return quad;
}

/* Both ends are 16-aligned. The data is taken as rows of `columns` quads, and a warp's lanes take a
 * row's quads side by side. Each lane loads from several rows at once. `columns` is a constant, so
 * those loads share one address register. */
WB_DEVICE_FN void wbi_copy_quads(char *to, const char *from, uint64_t bytes, uint32_t lane,
                                 uint32_t lanes, uint32_t columns)
{
    const uint32_t row = columns * 16;
#pragma unroll 1
    for (uint64_t turn = lane;; turn += lanes) {
        const uint64_t at = turn / columns * (WBI_LOADS_IN_FLIGHT * row) + turn % columns * 16;
        if (at >= bytes)
            return;
        const uint32_t left = (uint32_t)min(bytes - at, (uint64_t)WBI_LOADS_IN_FLIGHT * row);
        const char *source = (const char *)wbi_opaque64((uint64_t)from + at);
        /* Left uninitialised, these would hold their registers from the kernel's start. */
        wbi_quad quads[WBI_LOADS_IN_FLIGHT] = {};
#pragma unroll
        for (uint32_t i = 0; i < WBI_LOADS_IN_FLIGHT; i++)
            if (i == 0 || i * row < left)
                quads[i] = wbi_load_quad(source + i * row);
        char *target = (char *)wbi_opaque64((uint64_t)to + at);
#pragma unroll
        for (uint32_t i = 0; i < WBI_LOADS_IN_FLIGHT; i++)
            if (i == 0 || i * row < left)
                wbi_store_quad(target + i * row, quads[i]);
    }
}

/* Bytes up to the destination's first 16-byte boundary, then vectors, then bytes again. */
WB_DEVICE_FN void wbi_copy_unaligned(char *to, const char *from, uint64_t bytes, uint32_t lane,
                                     uint32_t lanes, uint32_t columns)
{
    const uint32_t head = (uint32_t)min((uint64_t)((0 - (uint64_t)to) & 15), bytes);
    const uint64_t body = (bytes - head) & ~(uint64_t)15;
#pragma unroll 1
    for (uint32_t i = lane; i < bytes - body; i += lanes) {
        const uint64_t at = i < head ? i : i + body;
        to[at] = from[at];
    }
    to += head;
    from += head;
    if (((uint64_t)from & 15) == 0) {
        wbi_copy_quads(to, from, body, lane, lanes, columns);
        return;
    }
#pragma unroll 1
    for (uint64_t at = lane * 16; at < body; at += lanes * 16)
        wbi_store_quad(to + at, wbi_load_unaligned_quad(from + at));
}

/* `addresses` is the OR of the two local addresses. A peer's copy is aligned like ours, so the
 * first load need not wait for the peer's address. */
WB_DEVICE_FN void wbi_copy(char *to, const char *from, uint64_t bytes, uint64_t addresses,
                           wb_scope scope)
{
    const uint32_t lane = wbi_scope_lane(scope), lanes = wbi_scope_lanes(scope);
    const uint32_t columns = scope == WB_THREAD ? 1 : 32;
    const uint32_t odd = (uint32_t)(addresses | bytes);
    if ((odd & 3) == 0 && bytes <= (scope == WB_THREAD ? 8 : 128)) {
        WBI_NO_UNROLL
        for (uint32_t at = lane * 4; at < (uint32_t)bytes; at += lanes * 4)
            wbi_copy_word(to + at, from + at);
    } else if ((odd & 15) == 0) {
        wbi_copy_quads(to, from, bytes, lane, lanes, columns);
    } else {
        wbi_copy_unaligned(to, from, bytes, lane, lanes, columns);
    }
}

#else

WB_DEVICE_FN void wbi_copy_word(char *to, const char *from)
{
    __builtin_memmove(to, from, 4);
}

WB_DEVICE_FN void wbi_copy(char *to, const char *from, uint64_t bytes, uint64_t addresses,
                           wb_scope scope)
{
    (void)addresses;
    (void)scope;
    __builtin_memmove(to, from, bytes);
}

#endif

/* Whether one word from each lane of a warp makes the whole copy. */
WB_DEVICE_FN bool wbi_copy_is_brief(uint64_t bytes, uint64_t addresses, wb_scope scope)
{
    const uint32_t lanes = wbi_scope_lanes(scope);
    return ((uint32_t)(addresses | bytes) & 3) == 0 && bytes <= 4 * (lanes < 32 ? lanes : 32);
}

#endif
