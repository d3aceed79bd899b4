/* How fast kernels post puts: the public wb_put and wb_put_many beside GPUNetIO.
 *
 * Both write send queues and dbrecs in GPU memory and ring doorbells in host memory. Nothing
 * consumes a queue while it is timed. Afterwards the model adapter checks every one of our WQEs. */
#include "bench/peers/gpunetio.h"

static const row rows[] = {
    {"1 thread, 1 queue", 1, 1, 1, 4096},
    {"8 warps, 1 queue", 8, 1, 1, 512},
    {"128 warps, 1 queue", 128, 1, 1, 32},
    {"1024 warps, 1 queue", 1024, 1, 1, 4},
    {"1024 warps, 8 queues", 1024, 1, 8, 8},
    {"1024 warps, 64 queues", 1024, 1, 64, 32},
    {"MoE burst: 1024 warps, 8 queues", 1024, 1, 8, 1},
    {"32 warps x 32 lanes, 1 queue", 32, 32, 1, 2},
};

/* A sample is all its launches' puts over their time. */
template <class Rate> static double median_rate(row shape, Rate rate_of)
{
    return 1 / median_over_queues(shape.queues, [&](uint32_t first) {
               shape.first_queue = first;
               return 1 / rate_of(shape);
           });
}

static __global__ void flush_queues(wb_ctx ctx, uint32_t first)
{
    wb_flush(wb_link_to(ctx, 1, (int)(first + threadIdx.x)), WB_THREAD);
}

/* The puts of post(), from one thread that writes them into lists as it goes. */
template <uint32_t length>
static __global__ void post_lists(warpbell_poster poster, row shape, span *time)
{
    const uint64_t start = wb_clock_ns();
    const wb_link link = poster.queue(shape.first_queue);
    const wb_ref base = wb_at(poster.buffer, 0);
    bool failed = false;
    for (uint32_t first = 0; first < shape.each; first += length) {
        wb_put_entry list[length];
        for (uint32_t i = 0; i < length; i++) {
            const size_t offset = (first + i) % PLACES * PUT_BYTES;
            list[i] = wb_put_entry{offset, offset, PUT_BYTES};
        }
        failed |= wb_put_many(link, base, base, list, length, WB_THREAD) != WB_OK;
    }
    *time = {start, wb_clock_ns(), failed};
}

template <uint32_t length> static double list_rate(warpbell_poster poster, row shape)
{
    span time;
    post_lists<length><<<1, 1, 0, cudaStreamPerThread>>>(poster, shape, span_on_gpu());
    copy_now(&time, span_on_gpu(), sizeof time);
    expect(time.failures == 0);
    return shape.puts() * 1e3 / double(time.last - time.first);
}

using rate_fn = double (*)(warpbell_poster poster, row shape);

static double warpbell_rate(world_rank *rank, row shape, rate_fn rate_of)
{
    const wb_ctx ctx = wb_comm_ctx(rank->comm);
    const uint64_t before = model_read_counters(0).writes;
    world_pause_engine(rank, true);
    const double result = rate_of(warpbell_poster{ctx, rank->buffer}, shape);
    for (uint32_t queue = 0; queue < shape.queues; queue++)
        expect(world_pending_slots(rank, 1, (int)(shape.first_queue + queue)) == 0);
    world_pause_engine(rank, false);
    flush_queues<<<1, shape.queues, 0, cudaStreamPerThread>>>(ctx, shape.first_queue);
    finish_stream();
    expect_ok(wb_comm_status(rank->comm));
    expect(model_read_counters(0).writes - before == shape.puts());
    return result;
}

#ifdef HAVE_GPUNETIO
template <class Poster> static double gpunetio_rate(row shape)
{
    static const gpunetio_queues queues;
    return median_rate(shape, [](row placed) {
        queues.empty(placed.first_queue + placed.queues);
        const double result = rate(Poster{queues.qps}, placed);
        queues.expect_rung(placed);
        return result;
    });
}
#endif

static void measure_row(world_rank *rank, row shape, rate_fn rate_of)
{
    const double ours =
        median_rate(shape, [&](row placed) { return warpbell_rate(rank, placed, rate_of); });
#ifdef HAVE_GPUNETIO
    print_row(shape.name, ours, gpunetio_rate<gpunetio_poster>(shape), "");
    printf(" %10.2f\n", gpunetio_rate<gpunetio_late_doorbell>(shape));
#else
    print_row(shape.name, ours, 0);
#endif
}

static void measure(world_rank *rank)
{
    if (rank->rank == 0) {
        model_set_discard(true); /* only now, since the start-up probe needs its data */
        print_title("Posting 7168-byte puts, million a second");
        print_heading("GPUNetIO", "  its best");
    }
    for (const row &shape : rows) {
        if (rank->rank == 0)
            measure_row(rank, shape, rate<warpbell_poster>);
        world_meet(rank);
    }
    if (rank->rank == 0) {
        measure_row(rank, {"1 thread, lists of 4", 1, 1, 1, 4096}, list_rate<4>);
        measure_row(rank, {"1 thread, lists of 32", 1, 1, 1, 4096}, list_rate<32>);
    }
    world_meet(rank);
}

int main()
{
    static const model_config model = {.adapters = 2};
    const world setup = {.nranks = 2,
                         .gpu = true,
                         .engine = "mlx5",
                         .model = &model,
                         .channels = MOST_QUEUES,
                         .queue_depth = DEEPEST,
                         .buffer_bytes = PLACES * PUT_BYTES};
    const int failed = run_benchmark(setup, measure);
    say_if_gpunetio_is_missing();
    return failed;
}
