/* The operations that differ between CUDA and C11. Apart from copy.h and bulk_copy.h, the other
 * headers are written once, on top of these.
 *
 * Atomics are relaxed on the GPU, where the fences of fences.h give the order. On the CPU the same
 * loads acquire and the same stores release, because ThreadSanitizer does not model fences. */
#ifndef WARPBELL_IMPL_PRIMITIVES_H
#define WARPBELL_IMPL_PRIMITIVES_H

#include "layout.h"

#ifdef __CUDA_ARCH__
#define WBI_UNROLL _Pragma("unroll")
#define WBI_NO_UNROLL _Pragma("unroll 1")
#else
#define WBI_UNROLL
#define WBI_NO_UNROLL
#endif

#define WBI_UNLIKELY(condition) __builtin_expect(!!(condition), 0)

/* Sixteen bytes that move as one. */
typedef struct WBI_ALIGNED(16) wbi_quad {
    uint32_t x, y, z, w;
} wbi_quad;

typedef struct wbi_pair {
    uint64_t low, high;
} wbi_pair;

/* Lanes of one warp, a bit each. WBI_ALONE stands for a lane that is coalesced with no other. */
typedef uint32_t wbi_lane_mask;
#define WBI_ALONE 0u

/* Sums of a count over coalesced lanes. */
typedef struct wbi_tally {
    uint32_t before, total; /* of the lanes before this one, and of all */
} wbi_tally;

#ifdef __CUDA_ARCH__
#include "primitives_cuda.h"
#else
#include "primitives_cpu.h"
#endif

WB_DEVICE_FN bool wb_compare_swap64(uint64_t *word, uint64_t expected, uint64_t value)
{
    return wbi_compare_swap64(word, expected, value) == expected;
}

#endif
