/* The proxy needs no free SM: its copies arrive while waiting kernels fill the GPU. */
#include <unistd.h>

#include "support/kernels.h"
#include "support/worlds.h"

#ifdef __CUDACC__
#include <initializer_list>

#define expect_cuda(call) expect((call) == cudaSuccess)

constexpr size_t SHORT = 7167, LONG = (5 << 20) + 24, PIECES = 40, WORDS = LONG / 8;
constexpr size_t SIGNAL = 0, SOURCE = 4096, LONG_TO = SOURCE + LONG + 8, GOT = LONG_TO + LONG + 8,
                 SHORT_TO = GOT + LONG + 8, END = SHORT_TO + PIECES * 8192;

/* Starts when the host says so, and ends only then too, which would free its SM. */
KERNEL(exchange)
{
    const wb_link link = wb_link_to(k.ctx, 1 - k.rank, 0);
    const wb_ref source = wb_at(k.buffer, SOURCE), signal = wb_at(k.buffer, SIGNAL);
    const uint64_t round = k.values[0], deadline = wb_clock_ns() + 20000000000u;
    for (size_t i = k.lane; i < WORDS; i += k.lanes)
        words_at(k, SOURCE)[i] = pattern(round * 2 + k.rank, i);
    wb_scope_sync(WB_BLOCK);
    wb_release_system();
    wb_store64(&k.report->results[0], round);
    while (wb_load32(&k.report->go) < 2 * round - 1 && wb_clock_ns() < deadline)
        ;
    for (size_t piece = 0; piece < PIECES; piece++)
        CHECK_OK(wb_put(link, wb_at(k.buffer, SHORT_TO + piece * 8192), source, SHORT, WB_BLOCK));
    CHECK_OK(wb_get(link, wb_at(k.buffer, GOT), source, LONG, WB_BLOCK));
    CHECK_OK(
        wb_put_signal(link, wb_at(k.buffer, LONG_TO), source, LONG, signal, WB_ADD, 1, WB_BLOCK));
    CHECK_OK(wb_wait(link, signal, round, NULL, WB_BLOCK));
    CHECK_OK(wb_flush(link, WB_BLOCK));
    for (size_t i = k.lane; i < WORDS; i += k.lanes) {
        const uint64_t theirs = pattern(round * 2 + 1 - k.rank, i);
        CHECK(words_at(k, LONG_TO)[i] == theirs && words_at(k, GOT)[i] == theirs);
        for (size_t piece = 0; i < SHORT / 8 && piece < PIECES; piece++)
            CHECK(words_at(k, SHORT_TO + piece * 8192)[i] == theirs);
    }
    wb_scope_sync(WB_BLOCK);
    for (size_t i = k.lane; i < WORDS; i += k.lanes)
        words_at(k, LONG_TO)[i] = 0;
    wb_scope_sync(WB_BLOCK);
    wb_store64(&k.report->results[1], round);
    while (wb_load32(&k.report->go) < 2 * round && wb_clock_ns() < deadline)
        ;
}

/* Small blocks, which fill every gap. They poll seldom: when thousands poll often, a kernel beside
 * them crawls under memcheck. */
static __global__ void hog(const uint32_t *released)
{
    const uint64_t deadline = wb_clock_ns() + 20000000000u;
    while (threadIdx.x == 0 && !wb_load32(released) && wb_clock_ns() < deadline)
        for (int ms = 0; ms < 100; ms++)
            __nanosleep(1000000);
    __syncthreads();
}

KERNEL(nothing_came_late)
{
    for (size_t i = k.lane; i < WORDS; i += k.lanes)
        CHECK(words_at(k, LONG_TO)[i] == 0);
}

static void exchange_beside(world_rank *rank, uint32_t round, void (*crowd)(bool come))
{
    kernel_report *report = kernels_report(rank);
    START(rank, exchange, 1, 256, round);
    expect_eventually(wb_load64(&report->results[0]) == round);
    world_meet(rank);
    if (crowd && rank->rank == 0)
        crowd(true);
    world_meet(rank);
    wb_store32(&report->go, 2 * round - 1);
    expect_eventually(wb_load64(&report->results[1]) == round);
    world_meet(rank);
    if (crowd && rank->rank == 0)
        crowd(false);
    world_meet(rank);
    wb_store32(&report->go, 2 * round);
    kernels_finish(rank);
    world_meet(rank);
    RUN(rank, nothing_came_late, 1, 256, 0);
    world_meet(rank);
}

static struct {
    uint32_t *released, *words; /* in host and in GPU memory */
    cudaStream_t hogs, witness;
    int blocks;
} crowd;

/* The driver's own copy shows that no SM was free. */
static void fill_the_gpu(bool come)
{
    if (come) {
        hog<<<crowd.blocks, 64, 0, crowd.hogs>>>(crowd.released);
        usleep(20000);
        expect_cuda(
            cudaMemcpyAsync(crowd.words, crowd.words + 1, 4, cudaMemcpyDefault, crowd.witness));
        return;
    }
    const cudaError_t witnessed = cudaStreamQuery(crowd.witness);
    wb_store32(crowd.released, 1);
    expect_cuda(cudaStreamSynchronize(crowd.hogs));
    expect_cuda(cudaStreamSynchronize(crowd.witness));
    expect(witnessed == cudaErrorNotReady);
    usleep(20000); /* for copies that were called off to start */
}

static void exchange_on_a_full_gpu(world_rank *rank)
{
    if (rank->rank == 0) {
        int lowest, highest;
        cudaFuncAttributes loaded; /* a first launch would wait for the running kernel */
        expect_cuda(cudaFuncGetAttributes(&loaded, hog));
        expect_cuda(cudaDeviceGetAttribute(&crowd.blocks, cudaDevAttrMultiProcessorCount, 0));
        crowd.blocks *= 32;
        expect_cuda(cudaDeviceGetStreamPriorityRange(&lowest, &highest));
        expect_cuda(cudaStreamCreateWithPriority(&crowd.hogs, cudaStreamNonBlocking, lowest));
        expect_cuda(cudaStreamCreateWithPriority(&crowd.witness, cudaStreamNonBlocking, highest));
        expect_cuda(cudaMalloc(&crowd.words, 8));
        expect_cuda(cudaMallocHost(&crowd.released, 4));
        *crowd.released = 0;
    }
    kernels_report(rank);
    world_meet(rank);
    exchange_beside(rank, 1, fill_the_gpu);
    exchange_beside(rank, 2, NULL);
}
#endif

static void puts_gets_and_adds_arrive_while_no_sm_is_free(void **state)
{
    (void)state;
    skip_unless_gpu();
#ifdef __CUDACC__
    for (const bool processes : {false, true}) /* the second have CUDA's own defaults */
        for (const char *engine : {"copy", HAS_LIBFABRIC ? "fabric" : "copy"})
            assert_world_on_gpu({.nranks = 2,
                                 .one_gpu = true,
                                 .processes = processes,
                                 .engine = engine,
                                 .buffer_bytes = END},
                                exchange_on_a_full_gpu);
#endif
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(puts_gets_and_adds_arrive_while_no_sm_is_free)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
