/* wb_register: the caller's memory as a buffer, and the life of its peers' mappings. */
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "support/descriptors.h"
#include "support/kernels.h"
#include "support/resources.h"
#include "support/worlds.h"

#define MIB ((size_t)1 << 20)
#define BYTES (3 * MIB + 40)
#define HALF (BYTES / 64 * 32)
#define WORDS ((HALF - 64) / 8)

/* Puts most of the first half into the next rank's second. values: the buffer, a seed. */
KERNEL(pass_on)
{
    k.buffer = (wb_buffer)k.values[0];
    for (size_t i = k.lane; i < WORDS; i += k.lanes)
        words_at(k, 64)[i] = pattern(k.values[1] + (uint64_t)k.rank, i);
    CHECK_OK(wb_put_signal(wb_link_to(k.ctx, next_rank(k), 0), wb_at(k.buffer, HALF),
                           wb_at(k.buffer, 64), WORDS * 8, wb_at(k.buffer, 0), WB_ADD, 1,
                           WB_BLOCK));
    CHECK_OK(
        wb_wait(wb_link_to(k.ctx, previous_rank(k), 0), wb_at(k.buffer, 0), 1, NULL, WB_BLOCK));
    for (size_t i = k.lane; i < WORDS; i += k.lanes)
        CHECK(words_at(k, HALF)[i] == pattern(k.values[1] + (uint64_t)previous_rank(k), i));
    CHECK_OK(wb_flush(wb_link_to(k.ctx, next_rank(k), 0), WB_BLOCK));
}

/* values: a freed buffer, a live one. */
KERNEL(use_freed_buffer)
{
    const wb_link link = wb_link_to(k.ctx, next_rank(k), 0);
    const wb_ref freed = wb_at((wb_buffer)k.values[0], 0), live = wb_at((wb_buffer)k.values[1], 0);
    CHECK(!wb_local(freed) && !wb_peer_ptr(link, freed));
    CHECK(wb_put(link, freed, live, 8, WB_THREAD) == WB_ERR_ARG);
    CHECK(wb_put(link, live, wb_at((wb_buffer)k.values[1], BYTES - 7), 8, WB_THREAD) == WB_ERR_ARG);
}

typedef struct allocator {
    char *(*allocate)(size_t bytes); /* of 8 MiB */
    void (*release)(char *memory);
    const char *refusal; /* when other processes are to map it */
} allocator;

static wb_buffer register_zeroed(world_rank *rank, char *at)
{
    const char zeros[WB_SIGNAL_BYTES] = {0};
    wb_buffer buffer;
    world_copy(rank, at, zeros, sizeof zeros);
    expect_ok(wb_register(rank->comm, at, BYTES, &buffer));
    expect(wb_buffer_ptr(rank->comm, buffer) == at);
    return buffer;
}

/* Two buffers in one allocation, at offsets that differ between ranks. Then the memory is freed and
 * taken again, usually at the same address, and peers must reach the new one. */
static void register_free_and_reuse(world_rank *rank)
{
    const allocator *memory = (const allocator *)rank->setup->arg;
    wb_buffer first = NULL;
    for (uint64_t life = 0; life < 3; life++) {
        char *block = memory->allocate(8 * MIB);
        expect(block);
        const wb_buffer earlier = first;
        if (memory->refusal && rank->setup->processes) {
            expect_error(wb_register(rank->comm, block, BYTES, &first), WB_ERR_UNSUPPORTED,
                         memory->refusal);
            memory->release(block);
            continue;
        }
        first = register_zeroed(rank, block + 32 * (rank->rank + 1));
        const wb_buffer second = register_zeroed(rank, block + 4 * MIB + 4096 * rank->rank);
        if (earlier)
            RUN(rank, use_freed_buffer, 1, 1, (uint64_t)earlier, (uint64_t)first);
        RUN(rank, pass_on, 1, 512, (uint64_t)first, life * 16);
        expect_ok(wb_free(rank->comm, first));
        RUN(rank, pass_on, 1, 512, (uint64_t)second, life * 16 + 8);
        expect_ok(wb_free(rank->comm, second));
        memory->release(block);
        world_meet(rank); /* freeing waits for the GPU's running kernels */
    }
}

static void on_every_route(const allocator *memory, bool gpu)
{
    static const model_config model = {.adapters = 2};
    for (int route = 0; route < 5; route++) {
        const world setup = {.nranks = 2,
                             .processes = route >= 3,
                             .engine = route == 2  ? "mlx5"
                                       : route % 3 ? "copy"
                                                   : NULL,
                             .model = route == 2 ? &model : NULL,
                             .arg = (void *)memory};
        if (gpu)
            assert_world_on_gpu(setup, register_free_and_reuse);
        else
            assert_world(setup, register_free_and_reuse);
    }
}

static char *from_heap(size_t bytes)
{
    return (char *)aligned_alloc(32, bytes);
}

static void to_heap(char *memory)
{
    free(memory);
}

static void a_cpu_ranks_memory_serves_threads_and_says_why_not_processes(void **state)
{
    (void)state;
    const allocator heap = {from_heap, to_heap, "serves only threads; use wb_alloc"};
    on_every_route(&heap, false);
}

static void register_badly(world_rank *rank)
{
    wb_buffer buffer, inner;
    char *own = (char *)wb_buffer_ptr(rank->comm, rank->buffer);
    const bool odd_one = rank->rank == 1;
    expect_error(wb_register(rank->comm, odd_one ? NULL : own, 64, &buffer), WB_ERR_ARG,
                 "rank 1: wb_register: `ptr`");
    expect_error(wb_register(rank->comm, own + (odd_one ? 8 : 0), 64, &buffer), WB_ERR_ARG,
                 "aligned to 32");
    expect_error(wb_register(rank->comm, own, odd_one ? 96 : 64, &buffer), WB_ERR_MISMATCH,
                 "rank 1 gave 96");
    expect_error(wb_register(rank->comm, own, (size_t)1 << 40, &buffer), WB_ERR_ARG,
                 "cannot register the memory");
    if (rank->setup->gpu) {
        char *host = from_heap(64);
        const wb_status status = wb_register(rank->comm, host, 64, &buffer);
        free(host);
        expect_error(status, WB_ERR_ARG, "is not GPU memory");
    }
    /* A range of another buffer keeps that memory for as long as it needs it. */
    inner = register_zeroed(rank, own + 4096);
    expect_ok(wb_free(rank->comm, rank->buffer));
    RUN(rank, pass_on, 1, 512, (uint64_t)inner, 0);
}

static void bad_memory_is_refused_on_every_rank(void **state)
{
    (void)state;
    const world setup = {.nranks = 2, .processes = true, .buffer_bytes = 4 * MIB};
    assert_world_everywhere(setup, register_badly);
}

#ifdef __CUDACC__
#include <cuda.h>
#include <dlfcn.h>

#define DRIVER(name) ((decltype(&name))dlsym(dlopen("libcuda.so.1", RTLD_NOW), #name))

static char *from_cuda_malloc(size_t bytes)
{
    void *memory = NULL;
    cudaMalloc(&memory, bytes);
    return (char *)memory;
}

static char *from_pool(size_t bytes)
{
    void *memory = NULL;
    cudaMallocAsync(&memory, bytes, cudaStreamPerThread);
    cudaStreamSynchronize(cudaStreamPerThread);
    return (char *)memory;
}

static void to_cuda(char *memory)
{
    cudaFree(memory);
}

/* In pieces of 2 MiB, as PyTorch's expandable segments are. */
static void map_pieces(CUmemAllocationHandleType type, CUdeviceptr base, size_t bytes)
{
    CUmemAllocationProp properties = {
        CU_MEM_ALLOCATION_TYPE_PINNED, type, {CU_MEM_LOCATION_TYPE_DEVICE}};
    expect(cudaGetDevice(&properties.location.id) == cudaSuccess);
    properties.allocFlags.gpuDirectRDMACapable = 1;
    const CUmemAccessDesc access = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    for (size_t at = 0; at < bytes; at += 2 * MIB) {
        CUmemGenericAllocationHandle handle;
        expect(DRIVER(cuMemCreate)(&handle, 2 * MIB, &properties, 0) == CUDA_SUCCESS);
        expect(DRIVER(cuMemMap)(base + at, 2 * MIB, 0, handle, 0) == CUDA_SUCCESS);
        expect(DRIVER(cuMemRelease)(handle) == CUDA_SUCCESS);
    }
    expect(DRIVER(cuMemSetAccess)(base, bytes, &access, 1) == CUDA_SUCCESS);
}

template <CUmemAllocationHandleType type> static char *from_pieces(size_t bytes)
{
    CUdeviceptr base;
    expect(DRIVER(cuMemAddressReserve)(&base, bytes, 0, 0, 0) == CUDA_SUCCESS);
    map_pieces(type, base, bytes);
    return (char *)base;
}

static void unmap_pieces(char *memory, size_t bytes)
{
    expect(DRIVER(cuMemUnmap)((CUdeviceptr)memory, bytes) == CUDA_SUCCESS);
    expect(DRIVER(cuMemAddressFree)((CUdeviceptr)memory, bytes) == CUDA_SUCCESS);
}

static void to_pieces(char *memory)
{
    unmap_pieces(memory, 8 * MIB);
}

static const allocator gpu_allocators[] = {
    {from_cuda_malloc, to_cuda, NULL},
    {from_pieces<CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR>, to_pieces, NULL},
    {from_pieces<CU_MEM_HANDLE_TYPE_NONE>, to_pieces, "was not asked for CU_MEM_HANDLE_TYPE_POSIX"},
    {from_pool, to_cuda, "use cudaMalloc or wb_alloc"},
};

/* A small buffer in the first piece lives on while the others are replaced, at the same addresses.
 */
static void replace_pieces_beside_a_live_buffer(world_rank *rank)
{
    constexpr auto type = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    char *block = from_pieces<type>(8 * MIB), *rest = block + 2 * MIB;
    wb_buffer whole, small;
    expect_ok(wb_register(rank->comm, block, 8 * MIB, &whole));
    expect_ok(wb_register(rank->comm, block, 4096, &small));
    expect_ok(wb_free(rank->comm, whole));
    expect(DRIVER(cuMemUnmap)((CUdeviceptr)rest, 6 * MIB) == CUDA_SUCCESS);
    map_pieces(type, (CUdeviceptr)rest, 6 * MIB);
    const wb_buffer renewed = register_zeroed(rank, rest);
    RUN(rank, pass_on, 1, 512, (uint64_t)renewed, 0);
    expect_ok(wb_free(rank->comm, renewed));
    expect_ok(wb_free(rank->comm, small));
    to_pieces(block);
}

static void register_with_few_descriptors(world_rank *rank)
{
    enum { PIECES = 64 };
    const size_t bytes = 2 * MIB * PIECES;
    char *block = from_pieces<CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR>(bytes);
    const struct rlimit usual = limit_descriptors(rank->rank != 0, PIECES / 4);
    wb_buffer buffer;
    expect_error(wb_register(rank->comm, block, bytes, &buffer), WB_ERR_SYSTEM, "ulimit -n");
    expect(setrlimit(RLIMIT_NOFILE, &usual) == 0);
    expect_ok(wb_register(rank->comm, block, bytes, &buffer));
    expect_ok(wb_free(rank->comm, buffer));
    unmap_pieces(block, bytes);
}
#endif

static void gpu_memory_of_each_kind_serves_or_says_why_not(void **state)
{
    (void)state;
    skip_unless_gpu();
#ifdef __CUDACC__
    for (const allocator &memory : gpu_allocators) {
        const world setup = {.nranks = 2, .processes = true, .arg = (void *)&memory};
        if (memory.refusal)
            assert_world_on_gpu(setup, register_free_and_reuse);
        else
            on_every_route(&memory, true);
    }
#endif
}

static void peers_reach_new_pieces_at_old_addresses(void **state)
{
    (void)state;
    skip_unless_gpu();
#ifdef __CUDACC__
    assert_world_on_gpu({.nranks = 2, .processes = true}, replace_pieces_beside_a_live_buffer);
#endif
}

static void more_pieces_than_descriptors_are_refused_until_the_limit_rises(void **state)
{
    (void)state;
    skip_unless_gpu();
#ifdef __CUDACC__
    assert_world_on_gpu({.nranks = 2, .processes = true}, register_with_few_descriptors);
#endif
}

/* Stores into the next rank's copy until its process is killed, or for values[1] ns. */
KERNEL(store_until_killed)
{
    const wb_ref word = wb_at((wb_buffer)k.values[0], 0);
    void *theirs = wb_peer_ptr(wb_link_to(k.ctx, next_rank(k), 0), word);
    const uint64_t started = wb_clock_ns();
    for (uint32_t count = 1; wb_clock_ns() - started < k.values[1]; count++)
        wb_store32(theirs, count | 1);
}

/* arg: the allocator, or NULL for a part of the world's buffer. */
static void reclaim_from_a_killed_writer(world_rank *rank)
{
    const allocator *kind = (const allocator *)rank->setup->arg;
    char *memory = kind ? kind->allocate(8 * MIB) : (char *)wb_buffer_ptr(rank->comm, rank->buffer);
    const wb_buffer buffer = register_zeroed(rank, memory);
    uint32_t word = 0;
    if (rank->rank == 1) {
        START(rank, store_until_killed, 1, 1, (uint64_t)buffer, 20000000000u);
        world_meet(rank);
        world_die(rank);
    }
    expect_eventually((world_copy(rank, &word, memory, sizeof word), word != 0));
    /* Freed first, so that wb_reclaim returns at the earliest moment. */
    expect_ok(wb_comm_abort(rank->comm));
    expect_error(wb_free(rank->comm, buffer), WB_ERR_ABORTED, "may still write");
    world_meet(rank);
    expect_ok(wb_reclaim(memory, BYTES, 20000));
    word = 0;
    world_copy(rank, memory, &word, sizeof word);
    for (int i = 0; i < 500; i++) {
        world_copy(rank, &word, memory, sizeof word);
        expect(word == 0);
        usleep(1000);
    }
    if (kind)
        kind->release(memory);
}

static void a_killed_peers_kernel_stores_nothing_into_reclaimed_memory(void **state)
{
    (void)state;
    world setup = {.nranks = 2, .processes = true, .buffer_bytes = 4 * MIB};
    assert_world(setup, reclaim_from_a_killed_writer);
#ifdef __CUDACC__
    for (const allocator &memory : gpu_allocators) {
        setup.arg = (void *)&memory;
        if (!memory.refusal)
            assert_world_on_gpu(setup, reclaim_from_a_killed_writer);
    }
#endif
}

/* arg: a shared flag, for whether the driver has them. */
static void pass_on_by_fabric_handles(world_rank *rank)
{
    wb_buffer buffer;
    if (!world_use_fabric_handles(rank))
        return;
    *(bool *)rank->setup->arg = true;
    expect_ok(wb_alloc(rank->comm, BYTES, &buffer));
    RUN(rank, pass_on, 1, 512, (uint64_t)buffer, 0);
}

static void fabric_handles_map_peers(void **state)
{
    (void)state;
    skip_unless_gpu();
    bool *flag =
        (bool *)mmap(NULL, sizeof *flag, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    assert_true(flag != MAP_FAILED);
    const world setup = {.nranks = 2, .processes = true, .arg = flag};
    assert_world_on_gpu(setup, pass_on_by_fabric_handles);
    const bool has_handles = *flag;
    munmap(flag, sizeof *flag);
    if (!has_handles) {
        print_message("This driver gives no fabric handles: it has no IMEX channel.\n");
        skip();
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        leak_checked_test(a_cpu_ranks_memory_serves_threads_and_says_why_not_processes),
        leak_checked_test(bad_memory_is_refused_on_every_rank),
        cmocka_unit_test(gpu_memory_of_each_kind_serves_or_says_why_not),
        cmocka_unit_test(peers_reach_new_pieces_at_old_addresses),
        cmocka_unit_test(more_pieces_than_descriptors_are_refused_until_the_limit_rises),
        cmocka_unit_test(fabric_handles_map_peers),
        /* Last, since a killed client can disturb an MPS server. */
        cmocka_unit_test(a_killed_peers_kernel_stores_nothing_into_reclaimed_memory),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
