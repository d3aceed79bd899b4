/* Captured MoE calls freeze no state: graphs of several sizes share one wb_moe, in any order. */
#include <stdlib.h>

#include "moe/moe_rank.h"
#include "support/kernels.h"
#include "support/worlds.h"

#ifdef __CUDACC__
#include <dlfcn.h>
#include <pthread.h>

#define expect_cuda(call) expect((call) == cudaSuccess)

constexpr int GRAPHS = 4, MAX_TOKENS = 32, REPLAYS = 40;
constexpr size_t BULK = 1 << 18;

/* Graph n has 2^n tokens. */
static moe_batch batch_for(int graph, uint64_t seed)
{
    return {.seed = seed,
            .tokens = 1 << graph,
            .format = (wb_moe_format)graph,
            .routing = (moe_routing)(seed % 4)};
}

/* 1, 2, 3 and 3 calls: graph 0 leaves its combine to an eager call, and the last two repeat one. */
static void enqueue(moe_exchange *one, int graph)
{
    if (graph == 2) {
        moe_exchange uncounted = *one;
        uncounted.dispatch.cumulative_count = NULL;
        expect_ok(moe_dispatch(&uncounted, WB_MOE_BOTH));
    }
    expect_ok(moe_dispatch(one, WB_MOE_BOTH));
    if (graph != 0)
        expect_ok(moe_combine(one, WB_MOE_BOTH));
    if (graph == 3) {
        expect_ok(moe_combine(one, WB_MOE_SEND));
        expect_ok(moe_combine(one, WB_MOE_RECEIVE));
    }
}

static cudaGraphExec_t capture(moe_exchange *one, int graph)
{
    const cudaStream_t stream = (cudaStream_t)one->owner->stream;
    cudaGraph_t captured;
    cudaGraphExec_t replayable;
    moe_load(one, batch_for(graph, 0));
    expect_cuda(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
    enqueue(one, graph);
    expect_cuda(cudaStreamEndCapture(stream, &captured));
    expect_cuda(cudaGraphInstantiate(&replayable, captured, 0));
    expect_cuda(cudaGraphDestroy(captured));
    expect_cuda(cudaGraphUpload(replayable, stream));
    expect_cuda(cudaStreamSynchronize(stream));
    return replayable;
}

/* A plain transfer on the same queues, and a full batch that covers the graphs' staging. */
static void send_bulk_traffic(moe_rank *self, uint64_t seed)
{
    const world_rank *rank = self->rank;
    const wb_location signal = {rank->buffer, 0};
    expect_ok(wb_stream_put_signal(rank->comm, (rank->rank + 1) % rank->nranks, 0,
                                   {rank->buffer, 2 * BULK}, {rank->buffer, BULK}, BULK, signal,
                                   self->stream));
    expect_ok(wb_stream_wait(rank->comm, (rank->rank + rank->nranks - 1) % rank->nranks, 0, signal,
                             1, self->stream));
    moe_round_trip(&self->exchanges[GRAPHS], {.seed = seed, .tokens = MAX_TOKENS});
}

static void replay_among_eager_calls(world_rank *rank)
{
    moe_rank self;
    cudaGraphExec_t graphs[GRAPHS];
    moe_open(&self, rank, moe_config_of(12, 4, 1032, MAX_TOKENS), GRAPHS + 1);
    for (int graph = 0; graph < GRAPHS; graph++)
        graphs[graph] = capture(&self.exchanges[graph], graph);
    world_meet(rank);
    for (uint64_t step = 0; step < REPLAYS; step++) {
        const uint64_t random = pattern(21, step);
        const int graph = (int)((step < GRAPHS ? step : random >> 41) % GRAPHS);
        moe_exchange *one = &self.exchanges[graph];
        moe_load(one, batch_for(graph, 1000 + step));
        if (step >= GRAPHS && (random >> 49) % 4 == (uint64_t)rank->rank)
            enqueue(one, graph); /* while its peers replay */
        else
            expect_cuda(cudaGraphLaunch(graphs[graph], (cudaStream_t)self.stream));
        if (graph == 0)
            expect_ok(moe_combine(one, WB_MOE_BOTH));
        moe_check_combined(one);
        if ((random >> 57) % 4 == 0)
            send_bulk_traffic(&self, 2000 + step);
        if (step == REPLAYS / 2) {
            expect_ok(moe_status(&self));
            expect_ok(wb_moe_reset(self.moe, self.stream));
        }
    }
    expect_ok(moe_status(&self));
    expect_ok(wb_comm_status(rank->comm));
    world_meet(rank);
    for (const cudaGraphExec_t graph : graphs)
        expect_cuda(cudaGraphExecDestroy(graph));
    moe_close(&self);
}

static void *exchange_and_give_context(void *exchange)
{
    const auto get_context =
        (int (*)(void **))dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuCtxGetCurrent");
    void *context = exchange;
    if (moe_dispatch((moe_exchange *)exchange, WB_MOE_BOTH) == WB_OK &&
        moe_combine((moe_exchange *)exchange, WB_MOE_BOTH) == WB_OK)
        get_context(&context);
    return context;
}

/* On a host of several GPUs, the context that a call left behind would be a new one on GPU 0. */
static void call_from_a_thread_without_a_context(world_rank *rank)
{
    moe_rank self;
    pthread_t thread;
    void *left_behind;
    moe_open(&self, rank, moe_config_of(12, 4, 1032, MAX_TOKENS), 1);
    moe_load(self.exchanges, batch_for(3, 0));
    expect(pthread_create(&thread, NULL, exchange_and_give_context, self.exchanges) == 0);
    expect(pthread_join(thread, &left_behind) == 0 && !left_behind);
    moe_check_combined(self.exchanges);
    moe_close(&self);
}

static void send_eagerly_and_replay_the_receive(world_rank *rank)
{
    moe_rank self;
    cudaGraph_t captured;
    cudaGraphExec_t receive;
    moe_open(&self, rank, moe_config_of(12, 4, 1032, MAX_TOKENS), 1);
    moe_exchange *one = self.exchanges;
    const cudaStream_t stream = (cudaStream_t)self.stream;
    moe_load(one, batch_for(3, 0));
    expect_cuda(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
    expect_ok(moe_dispatch(one, WB_MOE_RECEIVE));
    expect_cuda(cudaStreamEndCapture(stream, &captured));
    expect_cuda(cudaGraphInstantiate(&receive, captured, 0));
    expect_cuda(cudaGraphDestroy(captured));
    expect_cuda(cudaGraphUpload(receive, stream));
    expect_cuda(cudaStreamSynchronize(stream));
    world_meet(rank);
    for (uint64_t step = 0; step < 5; step++) {
        moe_load(one, batch_for(3, step));
        expect_ok(moe_dispatch(one, WB_MOE_SEND));
        expect_cuda(cudaGraphLaunch(receive, stream));
        expect_ok(moe_combine(one, WB_MOE_BOTH));
        moe_check_combined(one);
    }
    expect_ok(moe_status(&self));
    world_meet(rank);
    expect_cuda(cudaGraphExecDestroy(receive));
    moe_close(&self);
}
#endif

static void a_graph_may_receive_eager_sends(void **state)
{
    (void)state;
    skip_unless_gpu();
#ifdef __CUDACC__
    assert_world_on_gpu({.nranks = 3}, send_eagerly_and_replay_the_receive);
#endif
}

static void graphs_replay_in_any_order_among_eager_calls_and_bulk_traffic(void **state)
{
    (void)state;
    skip_unless_gpu();
#ifdef __CUDACC__
    static const model_config model = {.adapters = 3, .seed = 3};
    assert_world_on_gpu({.nranks = 3, .buffer_bytes = 3 * BULK}, replay_among_eager_calls);
    assert_world_on_gpu({.nranks = 3, .engine = "copy", .buffer_bytes = 3 * BULK},
                        replay_among_eager_calls);
    assert_world_on_gpu(
        {.nranks = 3, .engine = "mlx5", .hosts = "aab", .model = &model, .buffer_bytes = 3 * BULK},
        replay_among_eager_calls);
    assert_world_on_gpu(
        {.nranks = 3, .engine = "verbs", .hosts = "aab", .model = &model, .buffer_bytes = 3 * BULK},
        replay_among_eager_calls);
#ifdef WB_LIBFABRIC
    assert_world_on_gpu({.nranks = 3, .engine = "fabric", .hosts = "aab", .buffer_bytes = 3 * BULK},
                        replay_among_eager_calls);
#endif
#endif
}

static void calls_leave_a_thread_without_a_context_so(void **state)
{
    (void)state;
    skip_unless_gpu();
#ifdef __CUDACC__
    assert_world_on_gpu({.nranks = 2}, call_from_a_thread_without_a_context);
#endif
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(graphs_replay_in_any_order_among_eager_calls_and_bulk_traffic),
        cmocka_unit_test(a_graph_may_receive_eager_sends),
        cmocka_unit_test(calls_leave_a_thread_without_a_context_so),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
