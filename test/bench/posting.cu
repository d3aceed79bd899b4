/* How fast kernels post puts: the public wb_put beside GPUNetIO, the engine of NCCL's device API.
 *
 * Both write rings and records in GPU memory and ring doorbells in host memory. Nothing consumes a
 * queue while it is timed. Afterwards the model adapter checks every one of our WQEs. */
#include "bench/bench.h"

#if __has_include(<nccl_device/gin/gdaki/doca_gpunetio/doca_gpunetio_device.h>)
#include <cuda.h> /* GPUNetIO takes slower paths unless it sees CUDA_VERSION */

#include <nccl_device/gin/gdaki/doca_gpunetio/doca_gpunetio_device.h>
#define HAVE_GPUNETIO 1
#endif

constexpr uint32_t DEPTH = 32768, MAX_QUEUES = 64, PUT_BYTES = 7168, PLACES = 64, BLOCK = 256;

struct row {
    const char *name;
    uint32_t warps, lanes, queues, each;

    uint32_t puts() const
    {
        return warps * lanes * each;
    }
};

static const row rows[] = {
    {"1 thread, 1", 1, 1, 1, 4096},
    {"8 warps, 1", 8, 1, 1, 512},
    {"128 warps, 1", 128, 1, 1, 32},
    {"1024 warps, 1", 1024, 1, 1, 4},
    {"1024 warps, 8", 1024, 1, 8, 8},
    {"1024 warps, 64", 1024, 1, 64, 32},
    {"MoE burst: 1024 warps, 8", 1024, 1, 8, 1},
    {"32 warps x 32 lanes, 1", 32, 32, 1, 2},
};

struct span {
    unsigned long long first, last, failures;
};

/* Warp w sends its i-th put to queue (w + i) modulo their number, which is a power of two. */
template <class Poster>
__global__ void __launch_bounds__(BLOCK) post(Poster poster, row shape, span *time)
{
    const uint32_t warp = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
    if (warp >= shape.warps || threadIdx.x % 32 >= shape.lanes)
        return;
    bool failed = false;
    const uint64_t start = wb_clock_ns();
    for (uint32_t i = 0; i < shape.each; i++)
        failed |= !poster.put((warp + i) & (shape.queues - 1), (warp + i) % PLACES * PUT_BYTES);
    atomicMax(&time->last, wb_clock_ns());
    atomicMin(&time->first, start);
    if (failed)
        atomicAdd(&time->failures, 1);
}

/* Million puts a second, from the first start to the last end. */
template <class Poster> double rate(Poster poster, row shape)
{
    static span *on_gpu;
    if (!on_gpu)
        expect_cuda(cudaMalloc(&on_gpu, sizeof *on_gpu));
    span time = {~0ull, 0, 0};
    expect_cuda(
        cudaMemcpyAsync(on_gpu, &time, sizeof time, cudaMemcpyDefault, cudaStreamPerThread));
    post<<<(shape.warps * 32 + BLOCK - 1) / BLOCK, BLOCK, 0, cudaStreamPerThread>>>(poster, shape,
                                                                                    on_gpu);
    expect_cuda(
        cudaMemcpyAsync(&time, on_gpu, sizeof time, cudaMemcpyDefault, cudaStreamPerThread));
    finish_stream();
    expect(time.failures == 0);
    return shape.puts() * 1e3 / double(time.last - time.first);
}

struct warpbell_poster {
    wb_ctx ctx;
    wb_buffer buffer;

    __device__ bool put(uint32_t queue, size_t offset) const
    {
        const wb_ref place = wb_at(buffer, offset);
        return wb_put(wb_link_to(ctx, 1, (int)queue), place, place, PUT_BYTES, WB_THREAD) == WB_OK;
    }
};

static __global__ void flush_queues(wb_ctx ctx)
{
    wb_flush(wb_link_to(ctx, 1, (int)threadIdx.x), WB_THREAD);
}

static double warpbell_rate(world_rank *rank, row shape)
{
    const wb_ctx ctx = wb_comm_ctx(rank->comm);
    const uint64_t before = model_read_counters(0).writes;
    world_pause_engine(rank, true);
    const double result = rate(warpbell_poster{ctx, rank->buffer}, shape);
    for (uint32_t queue = 0; queue < shape.queues; queue++)
        expect(world_pending_slots(rank, 1, (int)queue) == 0);
    world_pause_engine(rank, false);
    flush_queues<<<1, shape.queues, 0, cudaStreamPerThread>>>(ctx);
    finish_stream();
    expect_ok(wb_comm_status(rank->comm));
    expect(model_read_counters(0).writes - before == shape.puts());
    return result;
}

#ifdef HAVE_GPUNETIO
struct gpunetio_poster {
    doca_gpu_dev_verbs_qp *qps;

    /* In its faster form: sharing across the GPU as ours does, but with the doorbell mode fixed. */
    __device__ bool put(uint32_t queue, size_t offset) const
    {
        doca_gpu_dev_verbs_put<DOCA_GPUNETIO_VERBS_RESOURCE_SHARING_MODE_GPU,
                               DOCA_GPUNETIO_VERBS_NIC_HANDLER_GPU_SM_DB>(
            qps + queue, {0x10000000 + offset, 1}, {0x20000000 + offset, 2}, PUT_BYTES);
        return true;
    }
};

static double gpunetio_rate(row shape)
{
    constexpr size_t RING_BYTES = DEPTH * 64, QUEUE_BYTES = 2 * RING_BYTES + 4096;
    static doca_gpu_dev_verbs_qp *on_gpu;
    static uint8_t *memory, *doorbells;
    if (!on_gpu) {
        expect_cuda(cudaMalloc(&on_gpu, MAX_QUEUES * sizeof *on_gpu));
        expect_cuda(cudaMalloc(&memory, MAX_QUEUES * QUEUE_BYTES));
        expect_cuda(cudaMallocHost(&doorbells, MAX_QUEUES * 4096));
    }
    std::vector<doca_gpu_dev_verbs_qp> qps(shape.queues);
    for (uint32_t i = 0; i < shape.queues; i++) {
        doca_gpu_dev_verbs_qp &qp = qps[i];
        qp.sq_num = 7;
        qp.sq_num_shift8 = qp.sq_num << 8;
        qp.sq_num_shift8_be = __builtin_bswap32(qp.sq_num_shift8);
        qp.sq_num_shift8_be_3ds = __builtin_bswap32(qp.sq_num_shift8 | 3);
        qp.sq_wqe_num = DEPTH;
        qp.sq_wqe_mask = DEPTH - 1;
        qp.sq_wqe_daddr = memory + i * QUEUE_BYTES;
        qp.sq_dbrec = (__be32 *)(qp.sq_wqe_daddr + 2 * RING_BYTES);
        qp.sq_db = (uint64_t *)(doorbells + i * 4096);
        qp.cq_sq.cqe_daddr = qp.sq_wqe_daddr + RING_BYTES;
        qp.cq_sq.cqe_num = DEPTH;
        qp.cq_sq.cqe_mask = DEPTH - 1;
        qp.nic_handler = DOCA_GPUNETIO_VERBS_NIC_HANDLER_GPU_SM_DB;
    }
    const size_t bytes = qps.size() * sizeof qps[0];
    expect_cuda(cudaMemcpyAsync(on_gpu, qps.data(), bytes, cudaMemcpyDefault, cudaStreamPerThread));
    const double result = rate(gpunetio_poster{on_gpu}, shape);
    expect_cuda(cudaMemcpy(qps.data(), on_gpu, bytes, cudaMemcpyDefault));
    for (const doca_gpu_dev_verbs_qp &qp : qps)
        expect(qp.sq_wqe_pi == shape.puts() / shape.queues);
    return result;
}
#endif

static void measure(world_rank *rank)
{
    if (rank->rank == 0) {
        model_set_discard(true); /* only now, since the start-up probe needs its data */
        print_title("Posting 7168-byte puts, million a second");
        printf("%-26s %9s %9s %9s %7s\n", "posters, queues", "puts each", "Warpbell", "GPUNetIO",
               "ratio");
    }
    for (const row &shape : rows) {
        if (rank->rank == 0) {
            const double ours = median_of([&] { return warpbell_rate(rank, shape); });
            printf("%-26s %9u %9.2f", shape.name, shape.each, ours);
#ifdef HAVE_GPUNETIO
            const double theirs = median_of([&] { return gpunetio_rate(shape); });
            printf(" %9.2f %6.1fx", theirs, ours / theirs);
#endif
            printf("\n");
        }
        world_meet(rank);
    }
}

int main()
{
    static const model_config model = {.adapters = 2};
    const world setup = {.nranks = 2,
                         .gpu = true,
                         .engine = "mlx5",
                         .model = &model,
                         .channels = MAX_QUEUES,
                         .queue_depth = DEPTH,
                         .buffer_bytes = PLACES * PUT_BYTES};
    const int failed = run_benchmark(setup, measure);
#ifndef HAVE_GPUNETIO
    printf("GPUNetIO skipped: NCCL's headers were not found. Build with NCCL_HOME set to NCCL 2.28 "
           "or later.\n");
#endif
    return failed;
}
