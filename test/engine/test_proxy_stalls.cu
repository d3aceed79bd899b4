/* A program's CUDA calls do not hold up the proxy that its kernel waits for, and the helper process
 * that sees to this ends with its rank. The ranks are processes with CUDA's own defaults. */
#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "support/kernels.h"
#include "support/proxy_probe.h"
#include "support/worlds.h"

#ifdef __CUDACC__
#define expect_cuda(call) expect((call) == cudaSuccess)

constexpr size_t SHORT = 257, LONG = 1 << 20;
constexpr size_t SIGNAL = 0, SOURCE = 4096, TARGET = SOURCE + LONG, BACK = TARGET + LONG,
                 END = BACK + LONG;
constexpr uint64_t SECOND = 1000000000, HEAD_START = SECOND / 20;

/* Sends data there and back once the host is inside its call. Reports the first failure's status.
 */
KERNEL(round_trips)
{
    const uint64_t seed = k.values[0], limit = k.values[1], start = wb_clock_ns();
    const wb_link link = wb_link_to(k.ctx, 1, 0);
    const wb_ref target = wb_at(k.buffer, TARGET);
    wb_store64(&k.report->results[0], seed);
    while (wb_clock_ns() - start < HEAD_START)
        ;
    wb_status status = WB_OK;
    for (size_t bytes = SHORT; bytes <= LONG && !status; bytes += LONG - SHORT) {
        for (size_t i = k.lane; i < bytes; i += k.lanes)
            bytes_at(k, SOURCE)[i] = (uint8_t)pattern(seed + bytes, i);
        wb_put_signal(link, target, wb_at(k.buffer, SOURCE), bytes, wb_at(k.buffer, SIGNAL), WB_ADD,
                      1, WB_BLOCK);
        status = wb_flush_within(link, limit, WB_BLOCK);
        if (!status)
            status = wb_get(link, wb_at(k.buffer, BACK), target, bytes, WB_BLOCK);
        if (!status)
            status = wb_flush_within(link, limit, WB_BLOCK);
        for (size_t i = k.lane; i < bytes && !status; i += k.lanes)
            CHECK(bytes_at(k, BACK)[i] == (uint8_t)pattern(seed + bytes, i));
    }
    wb_store64(&k.report->results[1], status);
}

template <int> static __global__ void touch(int *word)
{
    *word = 1;
}

static wb_status round_trips_during(world_rank *rank, uint64_t limit, auto call)
{
    static uint64_t seed;
    kernel_report *report = kernels_report(rank);
    START(rank, round_trips, 1, 256, ++seed, limit);
    expect_eventually(wb_load64(&report->results[0]) == seed);
    call();
    expect_cuda(cudaGetLastError());
    kernels_finish(rank);
    return (wb_status)report->results[1];
}

#define expect_progress_during(...) \
    expect_ok(round_trips_during(rank, 10 * SECOND, [&] { __VA_ARGS__; }))

static void load_module()
{
    const auto load =
        (int (*)(void **, const char *))dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuModuleLoadData");
    void *module;
    expect(load(&module,
                ".version 8.0\n.target sm_80\n.address_size 64\n.visible .entry k(){ret;}\n") == 0);
}

/* Each `pass` has a kernel that has never been launched. */
template <int pass> static void make_every_call(world_rank *rank)
{
    wb_comm *other;
    wb_options options = rank->options;
    options.id = NULL;
    options.allgather_arg = rank->comm;
    options.allgather = [](const void *own, void *all, size_t bytes, void *comm) {
        return (int)wb_comm_allgather((wb_comm *)comm, own, all, bytes);
    };
    expect_ok(wb_comm_create(&options, &other));
    if (rank->rank == 0) {
        cudaStream_t stream = (cudaStream_t)kernels_stream(rank), made;
        int *word, *large, *pinned, pageable;
        expect_cuda(cudaMalloc(&word, sizeof *word));
        touch<0><<<1, 1, 0, stream>>>(word);
        expect_progress_during();
        expect_progress_during(touch<0><<<1, 1, 0, stream>>>(word),
                               cudaMemsetAsync(word, 0, 4, stream));
        expect_progress_during(touch<pass><<<1, 1, 0, stream>>>(word));
        expect_progress_during(cudaMalloc(&large, 256 << 20));
        expect_progress_during(cudaFree(large));
        expect_progress_during(load_module());
        expect_progress_during(cudaMallocHost(&pinned, 4 << 20));
        expect_progress_during(cudaMemcpyAsync(pinned, word, 4, cudaMemcpyDefault, stream));
        expect_progress_during(cudaFreeHost(pinned));
        expect_progress_during(cudaMemcpyAsync(&pageable, word, 4, cudaMemcpyDefault, stream));
        expect_progress_during(cudaDeviceSynchronize());
        expect_progress_during(for (int i = 0; i < 3000; i++) touch<0><<<1, 1, 0, stream>>>(word));
        expect_progress_during(for (int i = 0; i < 64; i++) cudaStreamCreate(&made));
        expect_progress_during(expect_ok(wb_comm_destroy(other)));
    }
    world_meet(rank);
    if (rank->rank != 0)
        expect_ok(wb_comm_destroy(other));
}

static void register_zeroed(world_rank *rank, void *memory)
{
    expect_cuda(cudaMemset(memory, 0, END));
    expect_cuda(cudaDeviceSynchronize());
    expect_ok(wb_register(rank->comm, memory, END, &rank->buffer));
}

static void make_every_call_on_both_memories(world_rank *rank)
{
    make_every_call<1>(rank);
    char *memory;
    expect_cuda(cudaMalloc(&memory, 4096 + END));
    register_zeroed(rank, memory + 4096);
    make_every_call<2>(rank);
}

static void stall_in_own_context(world_rank *rank)
{
    void *large;
    expect_cuda(cudaMalloc(&large, 64 << 20));
    if (rank->rank == 0)
        expect(round_trips_during(rank, SECOND / 4, [&] { cudaFree(large); }) == WB_ERR_TIMEOUT);
}

static void use_pool_memory(world_rank *rank)
{
    const wb_buffer earlier = rank->buffer;
    void *memory;
    expect(proxy_helper_pid(rank));
    expect_cuda(cudaMallocAsync(&memory, END, 0));
    register_zeroed(rank, memory);
    expect(!proxy_helper_pid(rank));
    if (rank->rank != 0)
        return;
    expect_progress_during();
    rank->buffer = earlier;
    expect_progress_during();
}

/* A process that has ended has no program, also while nobody has reaped it. */
static bool runs(pid_t process)
{
    char path[32], program[1];
    snprintf(path, sizeof path, "/proc/%d/exe", process);
    return readlink(path, program, sizeof program) > 0;
}

static void end_one_rank_well_and_kill_the_other(world_rank *rank)
{
    pid_t mine = proxy_helper_pid(rank), all[2];
    expect(runs(mine));
    expect_ok(wb_comm_allgather(rank->comm, &mine, all, sizeof mine));
    world_meet(rank);
    if (rank->rank == 1)
        world_die(rank);
    expect_eventually(!runs(all[1]));
    wb_comm_destroy(rank->comm);
    rank->comm = NULL;
    expect(!runs(mine));
}

static void signal_then_kill_the_helper(world_rank *rank)
{
    const pid_t helper = proxy_helper_pid(rank);
    expect(helper);
    if (rank->rank != 0)
        return;
    kill(helper, SIGINT);
    kill(helper, SIGTERM);
    expect_progress_during();
    kill(helper, SIGKILL);
    expect_eventually(!runs(helper));
    expect(round_trips_during(rank, 10 * SECOND, [] {}) == WB_ERR_PEER);
}

static void assert_on(const char *engine, void (*rank_main)(world_rank *),
                      const char *setting = NULL)
{
    if (HAS_LIBFABRIC || strcmp(engine, "fabric") != 0)
        assert_world_on_gpu({.nranks = 2,
                             .processes = true,
                             .engine = engine,
                             .buffer_bytes = END,
                             .settings = {setting}},
                            rank_main);
}
#else
#define assert_on(...)
#endif

static void no_cuda_call_stalls_the_proxy(void **state)
{
    (void)state;
    skip_unless_gpu();
    assert_on("copy", make_every_call_on_both_memories);
    assert_on("fabric", make_every_call_on_both_memories);
}

static void nor_with_megatrons_one_connection(void **state)
{
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1", 1);
    no_cuda_call_stalls_the_proxy(state);
}

static int forget_connections(void **state)
{
    (void)state;
    return unsetenv("CUDA_DEVICE_MAX_CONNECTIONS");
}

static void without_the_helper_such_a_call_does(void **state)
{
    (void)state;
    skip_unless_gpu();
    assert_on("copy", stall_in_own_context, "WB_HELPER=0");
}

static void memory_that_the_helper_cannot_map_is_served_without_it(void **state)
{
    (void)state;
    skip_unless_gpu();
    assert_on("fabric", use_pool_memory);
}

static void the_helper_ends_with_its_rank(void **state)
{
    (void)state;
    skip_unless_gpu();
    assert_on("copy", end_one_rank_well_and_kill_the_other);
}

static void the_helper_outlasts_a_jobs_signals_and_its_death_fails_the_links(void **state)
{
    (void)state;
    skip_unless_gpu();
    assert_on("copy", signal_then_kill_the_helper);
    assert_on("fabric", signal_then_kill_the_helper);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(no_cuda_call_stalls_the_proxy),
        cmocka_unit_test_teardown(nor_with_megatrons_one_connection, forget_connections),
        cmocka_unit_test(without_the_helper_such_a_call_does),
        cmocka_unit_test(memory_that_the_helper_cannot_map_is_served_without_it),
        cmocka_unit_test(the_helper_ends_with_its_rank),
        cmocka_unit_test(the_helper_outlasts_a_jobs_signals_and_its_death_fails_the_links)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
