/* Small batches whose sends are cut into parts, on blocks that need not all run at once, and
 * behind kernels that let them start early. */
#include <unistd.h>

#include "../../lib/moe/moe.h"
#include "moe/moe_mixes.h"
#include "moe/moe_rank.h"
#include "support/kernels.h"
#include "support/worlds.h"

enum { LOCAL_EXPERTS = 12, TOKENS = 14, MIXES = MOE_LAYOUTS * MOE_FORMATS };

static void open_for_mixes(moe_rank *self, world_rank *rank, int top_k, int hidden, int sms)
{
    wb_moe_config config = moe_config_of(LOCAL_EXPERTS * rank->nranks, top_k, hidden, TOKENS);
    config.max_sms = sms;
    moe_open_for_rows(self, rank, config, 1, moe_rows_for_mixes(&config, rank->nranks, TOKENS));
    /* A CPU rank runs its blocks in turn, so the first must adopt the parts of all others. */
    if (!rank->setup->gpu)
        self->moe->launcher.sms = (unsigned)sms;
}

static void run_mixes(moe_rank *self, uint64_t first, uint64_t count)
{
    for (uint64_t seed = first; seed < first + count; seed++)
        moe_round_trip(self->exchanges, moe_mixed_batch(&self->shape, seed, TOKENS));
    expect_ok(moe_status(self));
}

/* Rank 0 has a part for each token and so pushes, while rank 1 has two parts and is pulled from. */
static void cut_in_all_ways(world_rank *rank)
{
    /* Many choices, so that a part numbers them in turns; a top_k that divides no warp; and rows
     * of several pieces, with more scales than a warp loads at once. */
    static const struct {
        int top_k, hidden;
        uint64_t mixes;
    } shapes[] = {{24, 136, 2 * MIXES}, {5, 1160, 2 * MIXES}, {2, 8328, MIXES}};
    for (size_t i = 0; i < sizeof shapes / sizeof *shapes; i++) {
        moe_rank self;
        open_for_mixes(&self, rank, shapes[i].top_k, shapes[i].hidden, rank->rank ? 2 : TOKENS + 1);
        run_mixes(&self, 100 * i, shapes[i].mixes);
        moe_close(&self);
    }
}

static void ranks_may_cut_their_sends_differently(void **state)
{
    (void)state;
    moe_assert_on_both_routes(2, cut_in_all_ways);
}

/* Rank 0 leaves the combine's top_k at the config's, so it would read its weights at other columns.
 */
static void carry_weights_with_another_top_k(world_rank *rank)
{
    moe_rank self;
    open_for_mixes(&self, rank, 4, 136, 2);
    moe_exchange *one = self.exchanges;
    const moe_batch batch = {.seed = 1,
                             .tokens = TOKENS,
                             .top_k = 3,
                             .idle = 1,
                             .missing = 1,
                             .shape = {.layout = WB_MOE_BY_RANK},
                             .flags = WB_MOE_CARRY_WEIGHTS,
                             .sum = WB_MOE_PLAIN};
    moe_load(one, batch);
    expect_ok(moe_dispatch(one, WB_MOE_BOTH));
    one->combine.top_k = rank->rank ? batch.top_k : 0;
    expect_ok(moe_combine(one, WB_MOE_BOTH));
    moe_check_combined(one);
    expect_error(moe_status(&self), rank->rank ? WB_ERR_PEER : WB_ERR_ARG, "");
    moe_close(&self);
}

static void weights_are_not_sent_by_a_wrong_top_k(void **state)
{
    (void)state;
    const world mapped = {.nranks = 2};
    assert_world_everywhere(mapped, carry_weights_with_another_top_k);
}

#ifdef __CUDACC__
#define expect_cuda(call) expect((call) == cudaSuccess)

constexpr uint64_t PATIENCE_NS = 5000000000;

/* Each block takes a whole SM. It fails if it had to leave before it was told to. */
static __global__ void occupy_sms(kernel_report *report, uint32_t *started)
{
    const uint64_t deadline = wb_clock_ns() + PATIENCE_NS;
    wb_store32(&started[blockIdx.x], 1);
    while (!wb_load32(&report->go) && wb_clock_ns() < deadline)
        wb_pause(50, false);
    if (!wb_load32(&report->go))
        wb_store32(&report->failed_line, __LINE__);
}

/* Its kernels have a block for each SM, but only three SMs are free until they have all ended. */
static void run_on_a_full_gpu(world_rank *rank)
{
    cudaDeviceProp gpu;
    cudaStream_t other;
    kernel_report *report;
    expect_cuda(cudaGetDeviceProperties(&gpu, 0));
    expect_cuda(cudaStreamCreateWithFlags(&other, cudaStreamNonBlocking));
    const size_t bytes = sizeof *report + (size_t)gpu.multiProcessorCount * sizeof(uint32_t);
    expect_cuda(cudaMallocHost(&report, bytes));
    uint32_t *started = (uint32_t *)((kernel_report *)memset(report, 0, bytes) + 1);
    moe_rank self;
    open_for_mixes(&self, rank, 8, 1160, gpu.multiProcessorCount);
    const int shared = (int)gpu.sharedMemPerBlockOptin, taken = gpu.multiProcessorCount - 3;
    expect_cuda(
        cudaFuncSetAttribute(occupy_sms, cudaFuncAttributeMaxDynamicSharedMemorySize, shared));
    occupy_sms<<<taken, 1, shared, other>>>(report, started);
    for (int block = 0; block < taken; block++)
        expect_eventually(wb_load32(&started[block]));
    run_mixes(&self, 0, MIXES);
    moe_batch in_place = {.seed = 1,
                          .tokens = TOKENS,
                          .shape = {.layout = WB_MOE_BY_RANK},
                          .sum = WB_MOE_PLAIN,
                          .in_place = true};
    moe_round_trip(self.exchanges, in_place);
    wb_store32(&report->go, 1);
    expect_cuda(cudaStreamSynchronize(other));
    expect(!report->failed_line);
    moe_close(&self);
    expect_cuda(cudaFreeHost(report));
    expect_cuda(cudaStreamDestroy(other));
}

/* Lets the next kernel start, and leaves `array` wrong for a millisecond after that. */
static __global__ void write_late(uint32_t *array, size_t words)
{
    for (int pass = 0; pass < 2; pass++) {
        for (size_t i = threadIdx.x; i < words; i += blockDim.x)
            array[i] = ~array[i];
        __threadfence();
        __syncthreads();
#if __CUDA_ARCH__ >= 900
        asm volatile("griddepcontrol.launch_dependents;");
#endif
        for (const uint64_t until = wb_clock_ns() + 1000000; pass == 0 && wb_clock_ns() < until;) {
        }
    }
}

static void follow_an_eager_kernel(world_rank *rank)
{
    moe_rank self;
    open_for_mixes(&self, rank, 8, 1160, 4);
    moe_exchange *one = self.exchanges;
    const cudaStream_t stream = (cudaStream_t)self.stream;
    const size_t words = TOKENS * 1160 / 2;
    moe_load(one, {.seed = 1, .tokens = TOKENS, .routing = ROUTE_TO_ONE_EXPERT});
    write_late<<<1, 256, 0, stream>>>((uint32_t *)one->own.x, words);
    expect_ok(moe_dispatch(one, WB_MOE_BOTH));
    write_late<<<1, 256, 0, stream>>>((uint32_t *)one->own.topk_weights, TOKENS * 8);
    expect_ok(moe_combine(one, WB_MOE_BOTH));
    moe_check_combined(one);
    moe_close(&self);
}

static __global__ void do_nothing()
{
}

/* As cuBLAS may launch a GEMM: in the largest portable cluster, with a whole SM for each block. */
static void launch_a_cluster(const cudaDeviceProp &gpu, cudaStream_t stream)
{
    cudaLaunchAttribute cluster = {};
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {8, 1, 1};
    const cudaLaunchConfig_t config = {8,      1,        gpu.sharedMemPerBlockOptin,
                                       stream, &cluster, (unsigned)gpu.clusterLaunch};
    expect_cuda(cudaLaunchKernelEx(&config, do_nothing));
}

static void compute_while_the_others_wait(world_rank *rank)
{
    cudaDeviceProp gpu;
    expect_cuda(cudaGetDeviceProperties(&gpu, 0));
    expect_cuda(cudaFuncSetAttribute(do_nothing, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                     (int)gpu.sharedMemPerBlockOptin));
    moe_rank self;
    open_for_mixes(&self, rank, 8, 1160, 0);
    moe_exchange *one = self.exchanges;
    moe_load(one, {.seed = 1, .tokens = TOKENS});
    one->dispatch.timeout_us = PATIENCE_NS / 1000;
    world_meet(rank);
    if (rank->rank == 0) {
        usleep(200000); /* until the others' kernels have their SMs */
        launch_a_cluster(gpu, (cudaStream_t)self.stream);
    }
    expect_ok(moe_dispatch(one, WB_MOE_BOTH));
    expect_ok(moe_status(&self));
    moe_check_dispatched(one);
    moe_close(&self);
}
#else
#define compute_while_the_others_wait NULL
#define run_on_a_full_gpu NULL
#define follow_an_eager_kernel NULL
#endif

static void a_call_needs_no_sm_that_another_kernel_holds(void **state)
{
    (void)state;
    skip_unless_gpu();
    const world alone = {.nranks = 1};
    assert_world_on_gpu(alone, run_on_a_full_gpu);
}

static void a_call_that_starts_early_waits_for_its_inputs(void **state)
{
    (void)state;
    skip_unless_gpu();
    const world alone = {.nranks = 1};
    assert_world_on_gpu(alone, follow_an_eager_kernel);
}

static void waiting_ranks_leave_room_for_a_late_ranks_cluster(void **state)
{
    (void)state;
    skip_unless_gpu();
    for (world shared = {.nranks = 2, .one_gpu = true}; shared.nranks <= 8; shared.nranks *= 2)
        assert_world_on_gpu(shared, compute_while_the_others_wait);
}

/* An argument is a pattern for the tests to run. */
int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(ranks_may_cut_their_sends_differently),
        cmocka_unit_test(weights_are_not_sent_by_a_wrong_top_k),
        cmocka_unit_test(a_call_needs_no_sm_that_another_kernel_holds),
        cmocka_unit_test(a_call_that_starts_early_waits_for_its_inputs),
        cmocka_unit_test(waiting_ranks_leave_room_for_a_late_ranks_cluster),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
