/* What the device layer takes from CUDA's headers, for clang. Those headers would tie the bitcode
 * to a toolkit that this clang knows. They are PTX, which reaches Triton's assembler unchanged. */
#ifndef WB_TRITON_INTRINSICS_H
#define WB_TRITON_INTRINSICS_H

/* The device layer then declares its own types, as for NVRTC. Triton brings a ptxas of 12.8 or
 * later, which has the one-sided fences. */
#undef __CUDA_ARCH__
#define __CUDA_ARCH__ (SM * 10)
#define __CUDACC__
#define __CUDACC_RTC__
#define __CUDACC_VER_MAJOR__ 12
#define __CUDACC_VER_MINOR__ 8

#define __device__ __attribute__((device))
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#define __forceinline__ inline __attribute__((always_inline))
#define memcpy __builtin_memcpy

#include <__clang_cuda_builtin_vars.h>
#include <stddef.h>

#include <warpbell/types.h>

#define INTRINSIC static __device__ __forceinline__

/* The body of a function that is one piece of PTX, with its result as %0. */
#define RETURN_PTX(type, constraint, text, ...)                           \
    type result;                                                          \
    asm volatile(text : "=" constraint(result) : __VA_ARGS__ : "memory"); \
    return result

#define __popc __builtin_popcount
#define __ffs __builtin_ffs
#define __brevll __builtin_bitreverse64
#define __byte_perm __nvvm_prmt
#define __syncthreads_and __nvvm_bar0_and
#define __syncthreads_or __nvvm_bar0_or

template <class T> INTRINSIC T min(T a, T b)
{
    return a < b ? a : b;
}

INTRINSIC int __clzll(long long bits)
{
    return bits ? __builtin_clzll(bits) : 64;
}

INTRINSIC uint32_t __funnelshift_r(uint32_t low, uint32_t high, uint32_t shift)
{
    return (uint32_t)(((uint64_t)high << 32 | low) >> (shift & 31));
}

INTRINSIC void __nanosleep(uint32_t nanoseconds)
{
    asm volatile("nanosleep.u32 %0;" ::"r"(nanoseconds));
}

INTRINSIC uint32_t atomicCAS(uint32_t *word, uint32_t expected, uint32_t value)
{
    RETURN_PTX(uint32_t, "r", "atom.global.cas.b32 %0, [%1], %2, %3;", "l"(word), "r"(expected),
               "r"(value));
}

INTRINSIC uint64_t atomicCAS_system(uint64_t *word, uint64_t expected, uint64_t value)
{
    RETURN_PTX(uint64_t, "l", "atom.global.sys.cas.b64 %0, [%1], %2, %3;", "l"(word), "l"(expected),
               "l"(value));
}

INTRINSIC void __syncwarp(uint32_t lanes = ~0u)
{
    asm volatile("bar.warp.sync %0;" ::"r"(lanes) : "memory");
}

INTRINSIC uint32_t __activemask()
{
    RETURN_PTX(uint32_t, "r", "activemask.b32 %0;");
}

INTRINSIC uint32_t __match_any_sync(uint32_t lanes, uint64_t key)
{
    RETURN_PTX(uint32_t, "r", "match.any.sync.b64 %0, %1, %2;", "l"(key), "r"(lanes));
}

INTRINSIC uint32_t __ballot_sync(uint32_t lanes, uint32_t condition)
{
    RETURN_PTX(uint32_t, "r",
               "{ .reg .pred p; setp.ne.u32 p, %1, 0; vote.sync.ballot.b32 %0, p, %2; }",
               "r"(condition), "r"(lanes));
}

INTRINSIC bool __all_sync(uint32_t lanes, uint32_t condition)
{
    return !__ballot_sync(lanes, !condition);
}

INTRINSIC int __shfl_sync(uint32_t lanes, int value, int from)
{
    RETURN_PTX(int, "r", "shfl.sync.idx.b32 %0, %1, %2, 31, %3;", "r"(value), "r"(from),
               "r"(lanes));
}

INTRINSIC uint64_t __shfl_sync(uint32_t lanes, uint64_t value, int from)
{
    const uint64_t low = (uint32_t)__shfl_sync(lanes, (int)value, from);
    return (uint64_t)__shfl_sync(lanes, (int)(value >> 32), from) << 32 | low;
}

/* Only wb_put_bulk uses these, and Triton's kernels have no shared memory to lend it. */
__device__ bool __isShared(const void *pointer);
__device__ size_t __cvta_generic_to_shared(const void *pointer);

#endif
