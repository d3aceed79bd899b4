/* The primitives on a CPU rank, where every scope is the calling thread. Include primitives.h
 * instead; primitives_cuda.h says what each one is for. */
#ifndef WARPBELL_IMPL_PRIMITIVES_CPU_H
#define WARPBELL_IMPL_PRIMITIVES_CPU_H

/* These order memory for an adapter too, which C11's fences do not promise. */
#if defined(__x86_64__)
#define WBI_CPU_ORDER() __asm__ volatile("" ::: "memory")
#define WBI_CPU_DRAIN() __asm__ volatile("mfence" ::: "memory")
#elif defined(__aarch64__)
#define WBI_CPU_ORDER() __asm__ volatile("dmb osh" ::: "memory")
#define WBI_CPU_DRAIN() __asm__ volatile("dsb sy" ::: "memory")
#else
#error "Warpbell runs on x86-64 and 64-bit Arm"
#endif

#define WBI_SPINS_PER_CLOCK_READ 1
#define WBI_EAGER_POLLS 1

WB_DEVICE_FN void wb_acquire_rank(void)
{
    WBI_CPU_ORDER();
}

WB_DEVICE_FN void wb_release_rank(void)
{
    WBI_CPU_ORDER();
}

WB_DEVICE_FN void wb_acquire_system(void)
{
    WBI_CPU_ORDER();
}

WB_DEVICE_FN void wb_release_system(void)
{
    WBI_CPU_ORDER();
}

WB_DEVICE_FN void wbi_full_fence_system(void)
{
    WBI_CPU_DRAIN();
}

WB_DEVICE_FN uint32_t wb_load32(const void *word)
{
    return __atomic_load_n((const uint32_t *)word, __ATOMIC_ACQUIRE);
}

WB_DEVICE_FN uint64_t wb_load64(const void *word)
{
    return __atomic_load_n((const uint64_t *)word, __ATOMIC_ACQUIRE);
}

WB_DEVICE_FN uint64_t wb_rank_load(const uint64_t *word)
{
    return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}

WB_DEVICE_FN wbi_pair wbi_load_pair(const void *words)
{
    const uint64_t *word = (const uint64_t *)words;
    const wbi_pair pair = {wb_rank_load(word), wb_rank_load(word + 1)};
    return pair;
}

WB_DEVICE_FN void wb_store32(void *word, uint32_t value)
{
    __atomic_store_n((uint32_t *)word, value, __ATOMIC_RELEASE);
}

WB_DEVICE_FN void wb_store64(void *word, uint64_t value)
{
    __atomic_store_n((uint64_t *)word, value, __ATOMIC_RELEASE);
}

WB_DEVICE_FN void wbi_store_pair(void *words, wbi_pair pair)
{
    wb_store64(words, pair.low);
    wb_store64((uint64_t *)words + 1, pair.high);
}

WB_DEVICE_FN void wbi_atomic_add32(void *word, uint32_t value)
{
    __atomic_fetch_add((uint32_t *)word, value, __ATOMIC_RELEASE);
}

WB_DEVICE_FN void wb_atomic_add64(void *word, uint64_t value)
{
    __atomic_fetch_add((uint64_t *)word, value, __ATOMIC_RELEASE);
}

/* The UAR may be mapped write-combining (BlueFlame). A store to it could then overtake earlier
 * stores, or linger in the CPU's buffer, so it is fenced on both sides. */
WB_DEVICE_FN void wbi_store_doorbell(uint64_t *doorbell, uint64_t value)
{
    WBI_CPU_DRAIN();
    wb_store64(doorbell, value);
    WBI_CPU_DRAIN();
}

WB_DEVICE_FN uint64_t wb_rank_fetch_add(uint64_t *word, uint64_t value)
{
    uint64_t old = __atomic_fetch_add(word, value, __ATOMIC_ACQ_REL);
    /* Without this, GCC 12 can compile a caller's `old + value` as `old + old`. */
    __asm__("" : "+r"(old));
    return old;
}

WB_DEVICE_FN void wbi_rank_xor(uint64_t *word, uint64_t bits)
{
    __atomic_fetch_xor(word, bits, __ATOMIC_RELEASE);
}

WB_DEVICE_FN uint32_t wbi_rank_compare_swap(uint32_t *word, uint32_t expected, uint32_t value)
{
    __atomic_compare_exchange_n(word, &expected, value, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE);
    return expected;
}

WB_DEVICE_FN uint32_t wbi_fetch_add32(void *word, uint32_t value)
{
    return __atomic_fetch_add((uint32_t *)word, value, __ATOMIC_ACQ_REL);
}

WB_DEVICE_FN uint64_t wbi_fetch_add64(void *word, uint64_t value)
{
    return wb_rank_fetch_add((uint64_t *)word, value);
}

WB_DEVICE_FN uint32_t wbi_compare_swap32(void *word, uint32_t expected, uint32_t value)
{
    return wbi_rank_compare_swap((uint32_t *)word, expected, value);
}

WB_DEVICE_FN uint64_t wbi_compare_swap64(void *word, uint64_t expected, uint64_t value)
{
    __atomic_compare_exchange_n((uint64_t *)word, &expected, value, false, __ATOMIC_ACQ_REL,
                                __ATOMIC_ACQUIRE);
    return expected;
}

WB_DEVICE_FN void wbi_load_fixed(void *to, const void *from, uint32_t bytes)
{
    __builtin_memcpy(to, from, bytes);
}

WB_DEVICE_FN void wbi_load_fixed_or_zeros(void *to, const void *from, uint32_t bytes)
{
    if (from)
        __builtin_memcpy(to, from, bytes);
    else
        __builtin_memset(to, 0, bytes);
}

WB_DEVICE_FN void wbi_load_here(void *to, const void *from, uint32_t bytes)
{
    __builtin_memcpy(to, from, bytes);
}

WB_DEVICE_FN uint32_t wbi_load_stale32(const uint32_t *word)
{
    return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}

WB_DEVICE_FN void wbi_store_quad(void *to, wbi_quad quad)
{
    __builtin_memcpy(to, &quad, sizeof quad);
}

WB_DEVICE_FN uint32_t wbi_opaque32(uint32_t value)
{
    return value;
}

WB_DEVICE_FN uint64_t wbi_opaque64(uint64_t value)
{
    return value;
}

WB_DEVICE_FN void *wbi_element(void *array, uint32_t index, uint32_t bytes_each)
{
    return (char *)array + (size_t)index * bytes_each;
}

WB_DEVICE_FN uint32_t wbi_big_endian(uint32_t value)
{
    return __builtin_bswap32(value);
}

WB_DEVICE_FN uint32_t wbi_trailing_zeros(uint64_t bits)
{
    return bits ? (uint32_t)__builtin_ctzll(bits) : 64;
}

WB_DEVICE_FN uint64_t wb_clock_ns(void)
{
    return wb_cpu_clock_ns();
}

WB_DEVICE_FN void wb_pause(uint32_t naps, bool waited_long)
{
    (void)naps;
    wb_cpu_pause(waited_long);
}

WB_DEVICE_FN bool wbi_others_are_here(void)
{
    return false;
}

WB_DEVICE_FN wbi_lane_mask wbi_coalesced_gather(const void *key)
{
    (void)key;
    return WBI_ALONE;
}

WB_DEVICE_FN wbi_tally wbi_coalesced_tally(wbi_lane_mask coalesced, uint32_t count)
{
    (void)coalesced;
    const wbi_tally tally = {0, count};
    return tally;
}

WB_DEVICE_FN void wbi_coalesced_sync(wbi_lane_mask coalesced)
{
    (void)coalesced;
}

WB_DEVICE_FN uint64_t wbi_coalesced_share(wbi_lane_mask coalesced, uint64_t value)
{
    (void)coalesced;
    return value;
}

WB_DEVICE_FN bool wbi_coalesced_all(wbi_lane_mask coalesced, bool condition)
{
    (void)coalesced;
    return condition;
}

WB_DEVICE_FN uint32_t wbi_scope_lane(wb_scope scope)
{
    (void)scope;
    return 0;
}

WB_DEVICE_FN uint32_t wbi_scope_lanes(wb_scope scope)
{
    (void)scope;
    return 1;
}

WB_DEVICE_FN void wb_scope_sync(wb_scope scope)
{
    (void)scope;
}

WB_DEVICE_FN bool wbi_scope_all(bool condition, wb_scope scope)
{
    (void)scope;
    return condition;
}

WB_DEVICE_FN wb_status wbi_scope_share_status(wb_status status, wb_scope scope)
{
    (void)scope;
    return status;
}

WB_DEVICE_FN uint64_t wbi_scope_share_value(uint64_t value, wb_scope scope)
{
    (void)scope;
    return value;
}

#endif
