#include "support/kernels.h"

#include <pthread.h>
#include <stdlib.h>

#define MAX_CPU_THREADS 256
#define MAX_STREAMS 2

typedef struct cpu_block {
    pthread_t thread;
    const kernel *code;
    kernel_args args;
} cpu_block;

typedef struct launcher {
    kernel_report *report;
    const char *file;
    int running; /* CPU threads, or streams */
    cpu_block blocks[MAX_CPU_THREADS];
    void *streams[MAX_STREAMS];
} launcher;

#ifdef __CUDACC__
#define expect_cuda(call)                                                                \
    do {                                                                                 \
        const cudaError_t error_ = (call);                                               \
        if (error_ != cudaSuccess)                                                       \
            world_fail(__FILE__, __LINE__, "%s: %s", #call, cudaGetErrorString(error_)); \
    } while (0)

static void open_on_gpu(launcher *state)
{
    expect_cuda(cudaHostAlloc((void **)&state->report, sizeof *state->report, cudaHostAllocMapped));
    memset(state->report, 0, sizeof *state->report);
    for (int i = 0; i < MAX_STREAMS; i++)
        expect_cuda(
            cudaStreamCreateWithFlags((cudaStream_t *)&state->streams[i], cudaStreamNonBlocking));
}

static void start_on_gpu(launcher *state, const kernel *code, kernel_args args)
{
    void *parameters[] = {&args};
    expect(state->running < MAX_STREAMS);
    expect_cuda(cudaLaunchKernel(code->on_gpu, args.blocks, args.lanes, parameters, 0,
                                 (cudaStream_t)state->streams[state->running++]));
}

static void finish_on_gpu(launcher *state)
{
    state->running = 0;
    for (int i = 0; i < MAX_STREAMS; i++)
        expect_cuda(cudaStreamSynchronize((cudaStream_t)state->streams[i]));
}

static void close_on_gpu(world_rank *rank)
{
    launcher *state = (launcher *)rank->launcher;
    for (int i = 0; i < MAX_STREAMS && state->streams[i]; i++) {
        cudaStreamSynchronize((cudaStream_t)state->streams[i]);
        cudaStreamDestroy((cudaStream_t)state->streams[i]);
    }
    cudaFreeHost(state->report);
    free(state);
}
#endif

static void finish_on_cpu(launcher *state)
{
    while (state->running)
        pthread_join(state->blocks[--state->running].thread, NULL);
}

static void close_on_cpu(world_rank *rank)
{
    launcher *state = (launcher *)rank->launcher;
    finish_on_cpu(state);
    free(state->report);
    free(state);
}

static launcher *launcher_of(world_rank *rank)
{
    if (rank->launcher)
        return (launcher *)rank->launcher;
    launcher *state = (launcher *)calloc(1, sizeof *state);
    expect(state);
    rank->launcher = state;
#ifdef __CUDACC__
    if (rank->setup->gpu) {
        rank->close_launcher = close_on_gpu;
        open_on_gpu(state);
        return state;
    }
#endif
    rank->close_launcher = close_on_cpu;
    state->report = (kernel_report *)calloc(1, sizeof *state->report);
    return state;
}

kernel_report *kernels_report(world_rank *rank)
{
    return launcher_of(rank)->report;
}

void *kernels_stream(world_rank *rank)
{
    return launcher_of(rank)->streams[0];
}

static void *run_block(void *arg)
{
    const cpu_block *block = (const cpu_block *)arg;
    block->code->on_cpu(block->args);
    return NULL;
}

void kernel_start(world_rank *rank, const kernel *code, kernel_launch launch)
{
    launcher *state = launcher_of(rank);
    kernel_args args = {wb_comm_ctx(rank->comm),
                        rank->buffer,
                        state->report,
                        {0},
                        rank->rank,
                        rank->nranks,
                        0,
                        launch.blocks,
                        0,
                        rank->setup->gpu ? launch.lanes : 1};
    memcpy(args.values, launch.values, sizeof args.values);
    state->file = code->file;
#ifdef __CUDACC__
    if (rank->setup->gpu) {
        start_on_gpu(state, code, args);
        return;
    }
#endif
    for (; args.block < args.blocks; args.block++) {
        expect(state->running < MAX_CPU_THREADS);
        cpu_block *block = &state->blocks[state->running];
        block->code = code;
        block->args = args;
        expect(pthread_create(&block->thread, NULL, run_block, block) == 0);
        state->running++;
    }
}

void kernels_finish(world_rank *rank)
{
    launcher *state = launcher_of(rank);
#ifdef __CUDACC__
    if (rank->setup->gpu)
        finish_on_gpu(state);
#endif
    finish_on_cpu(state);
    if (state->report->failed_line)
        world_fail(state->file, (int)state->report->failed_line, "a kernel's check failed; %s",
                   wb_comm_status(rank->comm) ? wb_last_error() : "no call has failed");
}
