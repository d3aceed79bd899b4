/* Calls are replayed from a CUDA graph, so that the host's pace is no part of their time. */
#include "bench/cluster/device.h"

#ifdef WB_CUDA
#include <cuda_runtime_api.h>
#include <string.h>

#include "bench/cluster/fail.h"

#define must_cuda(call) check_cuda(call, #call)

static cudaStream_t stream;
static cudaEvent_t start, end;

static void check_cuda(cudaError_t error, const char *call)
{
    if (error != cudaSuccess)
        fail(EXIT_FAILURE, "%.*s: %s", (int)strcspn(call, "("), call, cudaGetErrorString(error));
}

static void *allocate(size_t bytes)
{
    void *array;
    const cudaError_t error = cudaMalloc(&array, bytes);
    if (error == cudaErrorMemoryAllocation)
        fail(EXIT_FAILURE, "the GPU has no room for %zu MiB more; try fewer --tokens", bytes >> 20);
    check_cuda(error, "cudaMalloc");
    must_cuda(cudaMemsetAsync(array, 0, bytes, stream));
    must_cuda(cudaStreamSynchronize(stream));
    return array;
}

static void release(void *array)
{
    must_cuda(cudaFree(array));
}

static void copy(void *to, const void *from, size_t bytes)
{
    must_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream));
    must_cuda(cudaStreamSynchronize(stream));
}

static void record(recording *calls)
{
    cudaGraph_t captured;
    cudaGraphExec_t graph;
    must_cuda(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
    calls->enqueue(calls->arg);
    must_cuda(cudaStreamEndCapture(stream, &captured));
    must_cuda(cudaGraphInstantiateWithFlags(&graph, captured, 0));
    must_cuda(cudaGraphDestroy(captured));
    must_cuda(cudaGraphUpload(graph, stream));
    must_cuda(cudaStreamSynchronize(stream));
    calls->graph = graph;
}

static void forget(recording *calls)
{
    must_cuda(cudaGraphExecDestroy(calls->graph));
}

static double time_calls(const recording *calls, wb_comm *comm, wb_team team)
{
    float milliseconds;
    /* An untimed replay keeps the GPU busy while the host queues the rest. */
    must_cuda(cudaGraphLaunch(calls->graph, stream));
    must(wb_stream_barrier(comm, team, stream));
    must_cuda(cudaEventRecord(start, stream));
    must_cuda(cudaGraphLaunch(calls->graph, stream));
    must_cuda(cudaEventRecord(end, stream));
    must_cuda(cudaEventSynchronize(end));
    must_cuda(cudaEventElapsedTime(&milliseconds, start, end));
    return 1e3 * milliseconds;
}

device open_gpu(int ordinal)
{
    struct cudaDeviceProp properties;
    must_cuda(cudaSetDevice(ordinal));
    must_cuda(cudaGetDeviceProperties(&properties, ordinal));
    must_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    must_cuda(cudaEventCreate(&start));
    must_cuda(cudaEventCreate(&end));
    device gpu = {.identity = {.is_gpu = true},
                  .stream = stream,
                  .allocate = allocate,
                  .release = release,
                  .copy = copy,
                  .record = record,
                  .forget = forget,
                  .time = time_calls};
    snprintf(gpu.identity.name, sizeof gpu.identity.name, "%s", properties.name);
    memcpy(gpu.identity.uuid, &properties.uuid, sizeof gpu.identity.uuid);
    return gpu;
}
#endif
