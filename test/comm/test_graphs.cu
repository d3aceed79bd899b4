/* CUDA graphs freeze no state: values and deadlines come from the device at each replay. */
#include <unistd.h>

#include "support/kernels.h"
#include "support/worlds.h"

#ifdef __CUDACC__
#define expect_cuda(call) expect((call) == cudaSuccess)

constexpr size_t WORDS = 40000, OUTBOX = 4096, INBOX = OUTBOX + WORDS * 8;

struct progress {
    uint64_t rounds, wrong;
};

static __global__ void produce(uint64_t *outbox, int rank, const progress *state)
{
    for (size_t i = threadIdx.x; i < WORDS; i += blockDim.x)
        outbox[i] = pattern(state->rounds * 4 + rank, i);
}

static __global__ void consume(const uint64_t *inbox, int sender, progress *state, wb_team team)
{
    for (size_t i = threadIdx.x; i < WORDS; i += blockDim.x)
        if (inbox[i] != pattern(state->rounds * 4 + sender, i))
            state->wrong = 1;
    if (wb_barrier(team, WB_BLOCK) == WB_OK && threadIdx.x == 0)
        state->rounds++;
}

template <class Enqueue> static cudaGraphExec_t capture(cudaStream_t stream, Enqueue enqueue)
{
    cudaGraph_t graph;
    cudaGraphExec_t replayable;
    expect_cuda(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
    enqueue();
    expect_cuda(cudaStreamEndCapture(stream, &graph));
    expect_cuda(cudaGraphInstantiate(&replayable, graph, 0));
    expect_cuda(cudaGraphUpload(replayable, stream));
    expect_cuda(cudaStreamSynchronize(stream));
    return replayable;
}

static void replay_among_eager_calls(world_rank *rank)
{
    const cudaStream_t stream = (cudaStream_t)kernels_stream(rank);
    char *memory = (char *)wb_buffer_ptr(rank->comm, rank->buffer);
    progress *state = (progress *)(memory + 1024), result;
    const int next = (rank->rank + 1) % rank->nranks,
              previous = (rank->rank + rank->nranks - 1) % rank->nranks;
    const wb_location signal = {rank->buffer, 0};
    wb_team team;
    expect_ok(wb_team_create(rank->comm, NULL, WB_ALL_RANKS, &team));
    const auto round = [&] {
        produce<<<1, 512, 0, stream>>>((uint64_t *)(memory + OUTBOX), rank->rank, state);
        expect_ok(wb_stream_put_signal(rank->comm, next, 0, {rank->buffer, INBOX},
                                       {rank->buffer, OUTBOX}, WORDS * 8, signal, stream));
        expect_ok(wb_stream_wait(rank->comm, previous, 0, signal, 1, stream));
        consume<<<1, 256, 0, stream>>>((uint64_t *)(memory + INBOX), previous, state, team);
        expect_ok(wb_stream_barrier(rank->comm, team, stream));
    };
    const cudaGraphExec_t one = capture(stream, round),
                          three = capture(stream, [&] { round(), round(), round(); });
    world_meet(rank);
    for (int i = 0; i < 10; i++) {
        expect_cuda(cudaGraphLaunch(i % 2 == rank->rank % 2 ? one : three, stream));
        round();
    }
    expect_cuda(cudaStreamSynchronize(stream));
    world_copy(rank, &result, state, sizeof result);
    expect_ok(wb_comm_status(rank->comm));
    expect(result.rounds == 30 && !result.wrong);
    const cudaGraphExec_t barrier =
        capture(stream, [&] { expect_ok(wb_stream_barrier(rank->comm, team, stream)); });
    expect_ok(wb_team_destroy(rank->comm, team));
    expect_cuda(cudaGraphLaunch(barrier, stream));
    expect_cuda(cudaStreamSynchronize(stream));
    expect_error(wb_comm_status(rank->comm), WB_ERR_ARG, "is freed");
}

static void change_the_deadline_after_capture(world_rank *rank)
{
    const cudaStream_t stream = (cudaStream_t)kernels_stream(rank);
    const wb_location signal = {rank->buffer, 0};
    if (rank->rank == 0) {
        const cudaGraphExec_t wait = capture(
            stream, [&] { expect_ok(wb_stream_wait(rank->comm, 1, 0, signal, 1, stream)); });
        expect_ok(wb_comm_set_timeouts(rank->comm, 20, 0));
        expect_cuda(cudaGraphLaunch(wait, stream));
        expect_eventually(cudaStreamQuery(stream) == cudaSuccess);
        expect_error(wb_comm_status(rank->comm), WB_ERR_TIMEOUT, "wanted 1, seen 0");
        expect_ok(wb_comm_clear_status(rank->comm));
        expect_ok(wb_comm_set_timeouts(rank->comm, 20000, 0));
        expect_cuda(cudaGraphLaunch(wait, stream));
    }
    world_meet(rank);
    if (rank->rank == 1) {
        usleep(200000); /* far past the deadline that the last replay had */
        for (int replay = 0; replay < 2; replay++)
            expect_ok(wb_stream_put_signal(rank->comm, 0, 0, signal, signal, 0, signal, stream));
    }
    expect_cuda(cudaStreamSynchronize(stream));
    expect_ok(wb_comm_status(rank->comm));
}
#endif

static void graphs_replay_stream_calls_and_barriers_on_every_route(void **state)
{
    (void)state;
    skip_unless_gpu();
#ifdef __CUDACC__
    static const model_config model = {.adapters = 3, .seed = 3};
    assert_world_on_gpu({.nranks = 3, .buffer_bytes = 1 << 20}, replay_among_eager_calls);
    assert_world_on_gpu({.nranks = 3, .engine = "copy", .buffer_bytes = 1 << 20},
                        replay_among_eager_calls);
    assert_world_on_gpu(
        {.nranks = 3, .engine = "mlx5", .hosts = "aab", .model = &model, .buffer_bytes = 1 << 20},
        replay_among_eager_calls);
#endif
}

static void a_captured_wait_follows_the_deadline_of_the_moment(void **state)
{
    (void)state;
    skip_unless_gpu();
#ifdef __CUDACC__
    assert_world_on_gpu({.nranks = 2, .buffer_bytes = 4096}, change_the_deadline_after_capture);
#endif
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(graphs_replay_stream_calls_and_barriers_on_every_route),
        cmocka_unit_test(a_captured_wait_follows_the_deadline_of_the_moment),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
