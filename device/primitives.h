/* What differs between CUDA and C11. Everything above this header is written once.
 *
 * Atomics are relaxed on the GPU, where the fences of fences.h give the order. On the CPU the same
 * loads acquire and the same stores release, because ThreadSanitizer does not model fences. */
#ifndef WARPBELL_PRIMITIVES_H
#define WARPBELL_PRIMITIVES_H

#include "layout.h"

/* WB_DEVICE_FN declares a function that serves both GPU ranks and CPU ranks. */
#if defined(__CUDACC_RTC__)
#define WB_DEVICE_FN static __device__ __forceinline__
#elif defined(__CUDA_ARCH__)
#define WB_DEVICE_FN static __host__ __device__ __forceinline__
#elif defined(__CUDACC__)
#define WB_DEVICE_FN static __host__ __device__ inline
#else
#define WB_DEVICE_FN static inline
#endif

#ifdef __CUDA_ARCH__
#define WB_NO_UNROLL _Pragma("unroll 1")
#else
#define WB_NO_UNROLL
#endif

#define WB_UNLIKELY(condition) __builtin_expect(!!(condition), 0)

typedef enum wb_scope { WB_THREAD = 0, WB_WARP = 1, WB_BLOCK = 2 } wb_scope;

/* Sixteen bytes that move as one. */
typedef struct WB_ALIGNED(16) wb_quad {
    uint32_t x, y, z, w;
} wb_quad;

typedef struct wb_pair {
    uint64_t low, high;
} wb_pair;

/* Lanes of one warp, a bit each. */
typedef uint32_t wb_crew;
#define WB_ALONE 0u

typedef struct wb_tally {
    uint32_t before, total; /* of the lanes before this one, and of all */
} wb_tally;

#ifdef __CUDA_ARCH__
#include "primitives_cuda.h"
#else
#include "primitives_cpu.h"
#endif

#endif
