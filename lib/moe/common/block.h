/* A thread's place in its kernel. A CPU rank's block is one warp of one lane. It runs one block, or
 * in tests several in turn. */
#ifndef WB_MOE_BLOCK_H
#define WB_MOE_BLOCK_H

#include "scratch.h"

#ifdef __CUDA_ARCH__
#define MOE_ROLLED _Pragma("unroll 1")
#define MOE_BY_FOURS _Pragma("unroll 4") /* so that loads overlap */
#define MOE_WARP 32u
#define MOE_BLOCK_THREADS ((uint32_t)MOE_THREADS)
#else
#define MOE_ROLLED
#define MOE_BY_FOURS
#define MOE_WARP 1u
#define MOE_BLOCK_THREADS 1u
#endif
#define MOE_BLOCK_WARPS (MOE_BLOCK_THREADS / MOE_WARP)

typedef struct moe_block {
    uint32_t index, count, thread;
    moe_scratch *scratch;
    bool any_queued; /* a constant in each kernel, so that a mapped job's has no queue code */
} moe_block;

/* Out of line, or every kernel's common path would be strewn with code that seldom runs. */
#ifdef __CUDACC__
#define MOE_RARE_FN static __host__ __device__ __noinline__ __attribute__((unused))
#else
#define MOE_RARE_FN static __attribute__((unused))
#endif

/* Out of line, so that its loop has the registers to itself and its callers share the code. */
#define MOE_SHARED_FN MOE_RARE_FN

#define MOE_SELDOM(condition) __builtin_expect(!!(condition), 0)

/* Loops shared out among a block's threads or a warp's lanes. They are not unrolled, since these
 * kernels run once from a cold instruction cache. */
#define FOR_THREADS(i, count, block) \
    MOE_ROLLED                       \
    for (uint32_t i = (block).thread; (i) < (count); (i) += MOE_BLOCK_THREADS)
#define FOR_LANES(i, count, block) \
    MOE_ROLLED                     \
    for (uint32_t i = (block).thread % MOE_WARP; (i) < (count); (i) += MOE_WARP)

WB_DEVICE_FN uint32_t moe_lane(moe_block block)
{
    return block.thread % MOE_WARP;
}

/* A loop shared out among a block's warps. */
#define FOR_WARPS(i, count, block) \
    MOE_ROLLED                     \
    for (uint32_t i = (block).thread / MOE_WARP; (i) < (count); (i) += MOE_BLOCK_WARPS)

/* This warp's number in the kernel. Consecutive numbers lie in different blocks, so that a little
 * work spreads over many SMs. Each block's first warp does the waiting, so it is numbered last. */
WB_DEVICE_FN uint32_t moe_warp(moe_block block)
{
    return (block.thread / MOE_WARP + MOE_BLOCK_WARPS - 1) % MOE_BLOCK_WARPS * block.count +
           block.index;
}

WB_DEVICE_FN uint32_t moe_warps(moe_block block)
{
    return MOE_BLOCK_WARPS * block.count;
}

/* A word for each rank in shared memory. Each kernel's header says what it holds. */
WB_DEVICE_FN uint64_t *moe_rank_words(moe_block block)
{
    return (uint64_t *)(block.scratch + 1);
}

/* Another word for each rank. Each kernel says what it keeps there. */
WB_DEVICE_FN uint32_t *moe_counters(const moe_plan *plan, moe_block block)
{
    return (uint32_t *)(moe_rank_words(block) + plan->nranks);
}

/* The rest of the shared memory, which launch.cu sizes for each kernel. */
WB_DEVICE_FN void *moe_workspace(const moe_plan *plan, moe_block block)
{
    return moe_rank_words(block) + 2 * plan->nranks;
}

WB_DEVICE_FN moe_list *moe_list_of(const moe_plan *plan, moe_block block)
{
    return (moe_list *)moe_workspace(plan, block) + block.thread / MOE_WARP;
}

WB_DEVICE_FN moe_desk *moe_desk_of(moe_block block)
{
    return (moe_desk *)block.scratch + block.thread / MOE_WARP;
}

/* A kernel's first or last block acts as if it were the only one. */
WB_DEVICE_FN moe_block moe_alone(moe_block block)
{
    block.index = 0;
    block.count = 1;
    return block;
}

/* With its threads numbered backwards, for work that should spare the first warps. */
WB_DEVICE_FN moe_block moe_from_the_end(moe_block block)
{
    block.thread = MOE_BLOCK_THREADS - 1 - block.thread;
    return block;
}

/* The first lane of the block's nth warp, or a CPU rank's only thread. */
WB_DEVICE_FN bool moe_leads_warp(moe_block block, uint32_t nth)
{
    return block.thread == nth * MOE_WARP % MOE_BLOCK_THREADS;
}

/* Every kernel is launched while the one before it may still run, and begins with this. */
WB_DEVICE_FN void moe_await_last_kernel(void)
{
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/* Lets the stream's next kernel take its SMs and wait there. A block may call it only if it will
 * wait for no block that has yet to start: on a shared GPU, that one might need those SMs. */
WB_DEVICE_FN void moe_admit_next_kernel(void)
{
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/* Synchronises the block. */
WB_DEVICE_FN bool moe_block_any(bool condition)
{
#ifdef __CUDA_ARCH__
    return __syncthreads_or(condition);
#else
    return condition;
#endif
}

WB_DEVICE_FN void moe_count_in_block(uint32_t *counter)
{
#ifdef __CUDA_ARCH__
    atomicAdd(counter, 1);
#else
    ++*counter;
#endif
}

/* Starts a fetch into the L2 cache, which is coherent, so it is safe before the data has come. */
WB_DEVICE_FN void moe_prefetch(const void *address)
{
#ifdef __CUDA_ARCH__
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#else
    (void)address;
#endif
}

/* Prefetches a 16-aligned range, from one thread. */
WB_DEVICE_FN void moe_prefetch_alone(const char *from, uint32_t bytes)
{
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from),
                 "r"((bytes + 15) & ~15u));
#else
    MOE_ROLLED
    for (uint32_t at = 0; at < bytes; at += 64)
        moe_prefetch(from + at);
#endif
}

/* The same, for a whole warp to call. */
WB_DEVICE_FN void moe_prefetch_range(moe_block block, const char *from, uint32_t bytes)
{
    if (block.thread % MOE_WARP == 0)
        moe_prefetch_alone(from, bytes);
}

WB_DEVICE_FN uint32_t moe_count_bits(uint64_t bits)
{
#ifdef __CUDA_ARCH__
    return (uint32_t)__popcll(bits);
#else
    return (uint32_t)__builtin_popcountll(bits);
#endif
}

WB_DEVICE_FN uint32_t moe_lowest_bit(uint32_t bits)
{
#ifdef __CUDA_ARCH__
    return (uint32_t)__ffs((int)bits) - 1;
#else
    return (uint32_t)__builtin_ctz(bits);
#endif
}

WB_DEVICE_FN uint32_t moe_divide(uint32_t value, moe_divisor by)
{
#ifdef __CUDA_ARCH__
    return (uint32_t)__umul64hi(2 * (uint64_t)value, by.reciprocal);
#else
    return (uint32_t)((unsigned __int128)value * by.reciprocal >> 63);
#endif
}

WB_DEVICE_FN uint32_t moe_min(uint32_t a, uint32_t b)
{
    return a < b ? a : b;
}

WB_DEVICE_FN uint32_t moe_max(uint32_t a, uint32_t b)
{
    return a < b ? b : a;
}

WB_DEVICE_FN uint32_t moe_round_up(uint32_t value, uint32_t multiple)
{
    return (value + multiple - 1) / multiple * multiple;
}

#endif
