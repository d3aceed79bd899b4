/* The primitives on a GPU. Include primitives.h instead. */
#ifndef WARPBELL_IMPL_PRIMITIVES_CUDA_H
#define WARPBELL_IMPL_PRIMITIVES_CUDA_H

#if __CUDA_ARCH__ < 800
#error "Warpbell needs sm_80 or later: compile with -arch=sm_80 or above"
#endif

#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
#define WBI_PTX_ACQUIRE "fence.acquire"
#define WBI_PTX_RELEASE "fence.release"
#else
#define WBI_PTX_ACQUIRE "fence.acq_rel"
#define WBI_PTX_RELEASE "fence.acq_rel"
#endif

#define WBI_SPINS_PER_CLOCK_READ 32
#define WBI_EAGER_POLLS 1024
#define WBI_ALL_LANES 0xffffffffu

/* Fences. "Rank" covers this rank's threads; "system" also peers, adapters and the host. */

WB_DEVICE_FN void wb_acquire_rank(void)
{
    asm volatile(WBI_PTX_ACQUIRE ".gpu;" ::: "memory");
}

WB_DEVICE_FN void wb_release_rank(void)
{
    asm volatile(WBI_PTX_RELEASE ".gpu;" ::: "memory");
}

WB_DEVICE_FN void wb_acquire_system(void)
{
    asm volatile(WBI_PTX_ACQUIRE ".sys;" ::: "memory");
}

WB_DEVICE_FN void wb_release_system(void)
{
    asm volatile(WBI_PTX_RELEASE ".sys;" ::: "memory");
}

WB_DEVICE_FN void wbi_full_fence_system(void)
{
    asm volatile("fence.sc.sys;" ::: "memory");
}

/* Words that peers, adapters or the host share. */

WB_DEVICE_FN uint32_t wb_load32(const void *word)
{
    uint32_t value;
    asm volatile("ld.relaxed.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
    return value;
}

WB_DEVICE_FN uint64_t wb_load64(const void *word)
{
    uint64_t value;
    asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
    return value;
}

WB_DEVICE_FN wbi_pair wbi_load_pair(const void *words)
{
    wbi_pair pair;
    asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(pair.low), "=l"(pair.high)
                 : "l"(words)
                 : "memory");
    return pair;
}

/* Each 8-byte half arrives whole, but the two may arrive apart. */
WB_DEVICE_FN void wbi_store_pair(void *words, wbi_pair pair)
{
    asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(words), "l"(pair.low),
                 "l"(pair.high)
                 : "memory");
}

WB_DEVICE_FN void wb_store32(void *word, uint32_t value)
{
    asm volatile("st.relaxed.sys.global.u32 [%0], %1;" ::"l"(word), "r"(value) : "memory");
}

WB_DEVICE_FN void wb_store64(void *word, uint64_t value)
{
    asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

WB_DEVICE_FN void wbi_atomic_add32(void *word, uint32_t value)
{
    asm volatile("red.relaxed.sys.global.add.u32 [%0], %1;" ::"l"(word), "r"(value) : "memory");
}

WB_DEVICE_FN void wb_atomic_add64(void *word, uint64_t value)
{
    asm volatile("red.relaxed.sys.global.add.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

/* These four return what the word held. */
WB_DEVICE_FN uint32_t wbi_fetch_add32(void *word, uint32_t value)
{
    uint32_t old;
    asm volatile("atom.relaxed.sys.global.add.u32 %0, [%1], %2;"
                 : "=r"(old)
                 : "l"(word), "r"(value)
                 : "memory");
    return old;
}

WB_DEVICE_FN uint64_t wbi_fetch_add64(void *word, uint64_t value)
{
    uint64_t old;
    asm volatile("atom.relaxed.sys.global.add.u64 %0, [%1], %2;"
                 : "=l"(old)
                 : "l"(word), "l"(value)
                 : "memory");
    return old;
}

WB_DEVICE_FN uint32_t wbi_compare_swap32(void *word, uint32_t expected, uint32_t value)
{
    uint32_t old;
    asm volatile("atom.relaxed.sys.global.cas.b32 %0, [%1], %2, %3;"
                 : "=r"(old)
                 : "l"(word), "r"(expected), "r"(value)
                 : "memory");
    return old;
}

WB_DEVICE_FN uint64_t wbi_compare_swap64(void *word, uint64_t expected, uint64_t value)
{
    return atomicCAS_system((unsigned long long *)word, expected, value);
}

WB_DEVICE_FN void wbi_store_doorbell(uint64_t *doorbell, uint64_t value)
{
    asm volatile("st.mmio.relaxed.sys.global.u64 [%0], %1;" ::"l"(doorbell), "l"(value) : "memory");
}

/* Words that only this rank's threads share. */

WB_DEVICE_FN uint64_t wb_rank_load(const uint64_t *word)
{
    uint64_t value;
    asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
    return value;
}

WB_DEVICE_FN uint64_t wb_rank_fetch_add(uint64_t *word, uint64_t value)
{
    uint64_t old;
    asm volatile("atom.relaxed.gpu.global.add.u64 %0, [%1], %2;"
                 : "=l"(old)
                 : "l"(word), "l"(value)
                 : "memory");
    return old;
}

WB_DEVICE_FN void wbi_rank_xor(uint64_t *word, uint64_t bits)
{
    asm volatile("red.relaxed.gpu.global.xor.b64 [%0], %1;" ::"l"(word), "l"(bits) : "memory");
}

/* Returns what the word held. */
WB_DEVICE_FN uint32_t wbi_rank_compare_swap(uint32_t *word, uint32_t expected, uint32_t value)
{
    return atomicCAS(word, expected, value);
}

/* Loads memory that stays as it is while the kernel runs. The compiler may merge these loads, and
 * hoist them above the checks that guard them, so `from` must always be readable. `bytes` is a
 * constant multiple of 16. */
WB_DEVICE_FN void wbi_load_fixed(void *to, const void *from, uint32_t bytes)
{
#pragma unroll
    for (uint32_t at = 0; at < bytes; at += 16) {
        wbi_pair pair;
        asm("ld.global.nc.v2.u64 {%0, %1}, [%2];"
            : "=l"(pair.low), "=l"(pair.high)
            : "l"((const char *)from + at));
        memcpy((char *)to + at, &pair, 16);
    }
}

/* The same, but NULL gives zeros. */
WB_DEVICE_FN void wbi_load_fixed_or_zeros(void *to, const void *from, uint32_t bytes)
{
#pragma unroll
    for (uint32_t at = 0; at < bytes; at += 16) {
        wbi_pair pair;
        asm("{ .reg .pred some; setp.ne.u64 some, %3, 0; mov.u64 %0, 0; mov.u64 %1, 0;\n"
            "@some ld.global.nc.v2.u64 {%0, %1}, [%2]; }"
            : "=l"(pair.low), "=l"(pair.high)
            : "l"((uint64_t)from + at), "l"(from));
        memcpy((char *)to + at, &pair, 16);
    }
}

/* Loads 8 or 16 bytes of such memory, but the compiler cannot move the load. Hoisting the queued
 * route's many operands would cost dozens of registers, and put their cache misses ahead of a
 * reservation. */
WB_DEVICE_FN void wbi_load_here(void *to, const void *from, uint32_t bytes)
{
    wbi_pair pair = {0, 0};
    if (bytes == 8)
        asm volatile("ld.relaxed.cta.global.u64 %0, [%1];" : "=l"(pair.low) : "l"(from));
    else
        asm volatile("ld.relaxed.cta.global.v2.u64 {%0, %1}, [%2];"
                     : "=l"(pair.low), "=l"(pair.high)
                     : "l"(from));
    memcpy(to, &pair, bytes);
}

/* A load that may be cached: it gives any value that the word has held since the kernel began. */
WB_DEVICE_FN uint32_t wbi_load_stale32(const uint32_t *word)
{
    uint32_t value;
    asm("ld.relaxed.cta.global.u32 %0, [%1];" : "=r"(value) : "l"(word));
    return value;
}

WB_DEVICE_FN void wbi_store_quad(void *to, wbi_quad quad)
{
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(quad.x), "r"(quad.y),
                 "r"(quad.z), "r"(quad.w)
                 : "memory");
}

/* Returns `value`, but hides that from the compiler. It can then not compute things from the value
 * long before they are needed, which would hold registers through every wait in between. */
WB_DEVICE_FN uint32_t wbi_opaque32(uint32_t value)
{
    asm volatile("" : "+r"(value));
    return value;
}

WB_DEVICE_FN uint64_t wbi_opaque64(uint64_t value)
{
    asm volatile("" : "+l"(value));
    return value;
}

/* The address of an array's element. It is one instruction that the compiler cannot take apart, so
 * all its users share one result. */
WB_DEVICE_FN void *wbi_element(void *array, uint32_t index, uint32_t bytes_each)
{
    void *element;
    asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(element) : "r"(index), "r"(bytes_each), "l"(array));
    return element;
}

WB_DEVICE_FN uint32_t wbi_big_endian(uint32_t value)
{
    return __byte_perm(value, 0, 0x0123);
}

/* 64 for zero. */
WB_DEVICE_FN uint32_t wbi_trailing_zeros(uint64_t bits)
{
    return (uint32_t)__clzll((long long)__brevll(bits));
}

WB_DEVICE_FN uint64_t wb_clock_ns(void)
{
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

/* One turn of a spin. Naps are short because each holds up the other lanes of the warp. */
WB_DEVICE_FN void wb_pause(uint32_t naps, bool waited_long)
{
    (void)waited_long;
#pragma unroll 1
    for (; naps; naps--)
        __nanosleep(200);
}

/* Coalesced lanes: lanes of a warp that happen to be at the same place with the same key. */

WB_DEVICE_FN bool wbi_others_are_here(void)
{
    const uint32_t here = __activemask();
    return here & (here - 1);
}

WB_DEVICE_FN wbi_lane_mask wbi_coalesced_gather(const void *key)
{
    const uint32_t coalesced = __match_any_sync(__activemask(), (unsigned long long)key);
    return coalesced & (coalesced - 1) ? coalesced : WBI_ALONE;
}

/* The calls from here on need a mask other than WBI_ALONE. This one sums the lanes' counts, each of
 * which is 1 or 2. */
WB_DEVICE_FN wbi_tally wbi_coalesced_tally(wbi_lane_mask coalesced, uint32_t count)
{
    const uint32_t twos = __ballot_sync(coalesced, count == 2) & coalesced;
    uint32_t earlier;
    asm("mov.u32 %0, %%lanemask_lt;" : "=r"(earlier));
    const wbi_tally tally = {(uint32_t)(__popc(coalesced & earlier) + __popc(twos & earlier)),
                             (uint32_t)(__popc(coalesced) + __popc(twos))};
    return tally;
}

WB_DEVICE_FN void wbi_coalesced_sync(wbi_lane_mask coalesced)
{
    __syncwarp(coalesced);
}

/* Gives every lane the first one's value. */
WB_DEVICE_FN uint64_t wbi_coalesced_share(wbi_lane_mask coalesced, uint64_t value)
{
    return __shfl_sync(coalesced, value, __ffs((int)coalesced) - 1);
}

WB_DEVICE_FN bool wbi_coalesced_all(wbi_lane_mask coalesced, bool condition)
{
    return __all_sync(coalesced, condition);
}

/* Scopes. */

WB_DEVICE_FN uint32_t wbi_thread_in_block(void)
{
    return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
}

WB_DEVICE_FN uint32_t wbi_scope_lane(wb_scope scope)
{
    uint32_t in_warp;
    asm("mov.u32 %0, %%laneid;" : "=r"(in_warp));
    __builtin_assume(in_warp < 32);
    return scope == WB_BLOCK ? wbi_thread_in_block() : scope == WB_WARP ? in_warp : 0;
}

WB_DEVICE_FN uint32_t wbi_scope_lanes(wb_scope scope)
{
    const uint32_t block = blockDim.x * blockDim.y * blockDim.z;
    if (scope == WB_WARP) /* a block's last warp may be short */
        return min(32u, block - (wbi_thread_in_block() & ~31u));
    return scope == WB_BLOCK ? block : 1;
}

WB_DEVICE_FN void wb_scope_sync(wb_scope scope)
{
    if (scope == WB_BLOCK)
        __syncthreads();
    else if (scope == WB_WARP)
        __syncwarp();
}

/* Synchronises, and tells whether the condition holds in every lane. */
WB_DEVICE_FN bool wbi_scope_all(bool condition, wb_scope scope)
{
    if (scope == WB_BLOCK)
        return __syncthreads_and(condition);
    if (scope != WB_WARP)
        return condition;
    __syncwarp();
    return __all_sync(WBI_ALL_LANES, condition);
}

/* Synchronises, and gives every lane lane 0's status. */
WB_DEVICE_FN wb_status wbi_scope_share_status(wb_status status, wb_scope scope)
{
    if (scope == WB_WARP) {
        __syncwarp();
        return (wb_status)__shfl_sync(WBI_ALL_LANES, (int)status, 0);
    }
    if (scope != WB_BLOCK)
        return status;
    /* Bit by bit, so that the call needs no shared memory. */
    const int mine = wbi_thread_in_block() == 0 ? status : 0;
    int shared = 0;
    if (WBI_UNLIKELY(__syncthreads_or(mine)))
        for (int bit = 1; bit <= WB_ERR_ABORTED; bit <<= 1)
            shared |= __syncthreads_or(mine & bit) ? bit : 0;
    return (wb_status)shared;
}

/* Gives every lane lane 0's value. The scope must synchronise before the next call. */
WB_DEVICE_FN uint64_t wbi_scope_share_value(uint64_t value, wb_scope scope)
{
    if (scope == WB_WARP)
        return __shfl_sync(WBI_ALL_LANES, value, 0);
    if (scope != WB_BLOCK)
        return value;
    __shared__ uint64_t shared;
    if (wbi_thread_in_block() == 0)
        shared = value;
    __syncthreads();
    return shared;
}

#endif
