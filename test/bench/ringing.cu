/* The queue against consumers that the model adapter is too slow to play: a kernel that checks and
 * completes every WQE, and a host thread that watches the doorbell. Links are given a ring,
 * dbrec, doorbell and CQE of our own, placed as the mlx5 engine places them. */
#include "bench/peers/gpunetio.h"

constexpr uint32_t DEFAULT_DEPTH = 1024;

struct own_queue {
    char blocks[DEFAULT_DEPTH * WBI_WQE_BYTES];
    WBI_ALIGNED(128) uint32_t dbrec;
    WBI_ALIGNED(128) char cqe[WBI_CQE_BYTES];
    WBI_ALIGNED(128) unsigned long long wrong; /* WQEs */
    unsigned long long places;                 /* summed */
    unsigned long long longest_call_ns;
};

/* In host memory. */
struct host_words {
    WBI_ALIGNED(128) uint64_t doorbell;
    WBI_ALIGNED(128) uint64_t go;
    WBI_ALIGNED(128) uint64_t listening;
};

struct rig {
    warpbell_poster poster;
    own_queue *queue;
    host_words *host;
    cudaStream_t consumer;
    uint32_t channel;

    /* From the rig of channel 0. Every QUEUE_STEP-th channel has a queue of ours. */
    rig on_channel(uint32_t nth) const
    {
        return {poster, queue + nth / QUEUE_STEP, host, consumer, nth};
    }
};

static __global__ void take_over_link(rig on)
{
    wbi_route_entry *route = wbi_route_of(on.poster.queue(on.channel));
    const uint32_t next = wbi_cursor_next(route->cursor);
    route->sq.wqes = on.queue->blocks;
    route->doorbell = {&on.queue->dbrec, &on.host->doorbell};
    route->cqe = on.queue->cqe;
    on.queue->dbrec = wbi_dbrec_value(next);
    *(uint32_t *)(on.queue->cqe + WBI_CQE_COUNTER_WORD) = wbi_big_endian((next - 1) << 16);
}

static __device__ uint64_t address_in(uint32_t high, uint32_t low)
{
    return (uint64_t)wbi_big_endian(high) << 32 | wbi_big_endian(low);
}

/* Returns the WQE's place, and counts it as wrong unless it is what the posters write. */
static __device__ uint64_t check_wqe(rig on, uint32_t index)
{
    const uint4 *wqe = (const uint4 *)(on.queue->blocks + index % DEFAULT_DEPTH * WBI_WQE_BYTES);
    const uint4 control = __ldcg(wqe), remote = __ldcg(wqe + 1), data = __ldcg(wqe + 2);
    const uint64_t offset =
        address_in(data.z, data.w) - (uint64_t)wb_local(wb_at(on.poster.buffer, 0));
    const wbi_keyed_address wanted =
        wbi_remote_address(wb_link_to(on.poster.ctx, 1, 0), wb_at(on.poster.buffer, offset));
    if (wbi_big_endian(control.x) != ((index & 0xffff) << 8 | WBI_WQE_WRITE) ||
        wbi_big_endian(data.x) != PUT_BYTES || address_in(remote.x, remote.y) != wanted.address)
        atomicAdd(&on.queue->wrong, 1);
    return offset / PUT_BYTES;
}

static __global__ void __launch_bounds__(BLOCK) consume(rig on, uint32_t count)
{
    const uint64_t deadline = wb_clock_ns() + 5000000000u;
    uint32_t done = wbi_big_endian(wb_load32(&on.queue->dbrec));
    uint64_t places = 0;
    __syncthreads();
    wb_store64(&on.host->listening, 1);
    while (count) {
        uint32_t fresh = 0;
        while (threadIdx.x == 0 && !fresh && wb_clock_ns() < deadline)
            fresh = (wbi_big_endian(wb_load32(&on.queue->dbrec)) - done) & 0xffff;
        wb_acquire_rank();
        fresh = (uint32_t)wbi_scope_share_value(fresh, WB_BLOCK);
        if (!fresh || fresh > min(count, DEFAULT_DEPTH))
            break;
        for (uint32_t i = threadIdx.x; i < fresh; i += BLOCK)
            places += check_wqe(on, done + i);
        __syncthreads();
        done += fresh;
        count -= fresh;
        if (threadIdx.x == 0)
            wb_store32(on.queue->cqe + WBI_CQE_COUNTER_WORD, wbi_big_endian((done - 1) << 16));
    }
    atomicAdd(&on.queue->places, places);
    atomicAdd(&on.queue->wrong, count);
}

/* Runs `work`, which posts what `shape` says, beside the consumer. */
template <class Work> static double with_consumer(rig on, row shape, Work work)
{
    unsigned long long found[2] = {0, 0}, places = 0;
    copy_now(&on.queue->wrong, found, sizeof found);
    on.host->listening = 0;
    consume<<<1, BLOCK, 0, on.consumer>>>(on, shape.puts());
    expect_eventually(wb_load64(&on.host->listening));
    const double result = work();
    expect_cuda(cudaStreamSynchronize(on.consumer));
    copy_now(found, &on.queue->wrong, sizeof found);
    for (uint32_t warp = 0; warp < shape.warps; warp++)
        for (uint32_t i = 0; i < shape.each; i++)
            places += (warp + i) % PLACES * shape.lanes;
    expect(found[0] == 0 && found[1] == places);
    return result;
}

static void measure_wrapping(rig on)
{
    print_title("Posting to a ring of 1024 that a kernel consumes, million a second");
    for (row shape : {row{"128 warps", 128, 1, 1, 2048}, row{"1024 warps", 1024, 1, 1, 256},
                      row{"32 warps x 32 lanes", 32, 32, 1, 256}})
        print_row(shape.name, median_of([&] {
                      return with_consumer(on, shape, [&] { return rate(on.poster, shape); });
                  }),
                  0);
}

struct timed_poster : warpbell_poster {
    unsigned long long *longest;

    __device__ bool put(wb_link link, size_t offset, bool last) const
    {
        const uint64_t start = wb_clock_ns();
        const bool accepted = warpbell_poster::put(link, offset, last);
        atomicMax(longest, wb_clock_ns() - start);
        return accepted;
    }
};

/* A ring's worth, so that no call waits for room: the longest is then one that rang for others. */
static void measure_longest_call(rig on)
{
    print_title("The longest call, which rings for others, microseconds");
    for (row shape : {row{"8 warps", 8, 1, 1, 128}, row{"128 warps", 128, 1, 1, 8},
                      row{"1024 warps", 1024, 1, 1, 1}})
        print_row(shape.name, median_of([&] {
                      unsigned long long longest = 0;
                      copy_now(&on.queue->longest_call_ns, &longest, sizeof longest);
                      with_consumer(on, shape, [&] {
                          return rate(timed_poster{on.poster, &on.queue->longest_call_ns}, shape);
                      });
                      copy_now(&longest, &on.queue->longest_call_ns, sizeof longest);
                      return double(longest) / 1e3;
                  }),
                  0);
}

constexpr uint32_t CALLS = 500;

template <class Poster>
static __global__ void post_when_told(Poster poster, uint32_t queue, host_words *host)
{
    const uint64_t deadline = wb_clock_ns() + 2000000000u;
    for (uint32_t call = 1; call <= CALLS; call++) {
        wb_store64(&host->listening, call);
        for (uint32_t spins = 1; wb_load64(&host->go) != call; spins++)
            if (spins % 1024 == 0 && wb_clock_ns() > deadline)
                return;
        poster.put(poster.queue(queue), (call - 1) % PLACES * PUT_BYTES, true);
    }
}

struct bare_doorbell {
    uint64_t *doorbell;

    __device__ int queue(uint32_t) const
    {
        return 0;
    }

    __device__ bool put(int, size_t offset, bool) const
    {
        wbi_store_doorbell(doorbell, offset + 1);
        return true;
    }
};

/* From the host's word that starts the call until the host sees the doorbell change. The calls come
 * at uneven times, so that they meet the kernel's polling in every phase. */
template <class Poster>
static double doorbell_microseconds(Poster poster, uint32_t queue, host_words *host)
{
    const uint64_t *doorbell = &host->doorbell;
    host->go = host->listening = 0;
    post_when_told<<<1, 1, 0, cudaStreamPerThread>>>(poster, queue, host);
    const double deadline = seconds_of(CLOCK_MONOTONIC) + 2;
    std::vector<double> delays;
    for (uint32_t call = 1; call <= CALLS; call++) {
        while (wb_load64(&host->listening) != call)
            expect(seconds_of(CLOCK_MONOTONIC) < deadline);
        for (const double due = seconds_of(CLOCK_MONOTONIC) + 5e-6 + call * 37 % 100 * 5e-8;
             seconds_of(CLOCK_MONOTONIC) < due;)
            ;
        const uint64_t before = wb_load64(doorbell);
        const double start = seconds_of(CLOCK_MONOTONIC);
        wb_store64(&host->go, call);
        for (uint32_t spins = 1; wb_load64(doorbell) == before; spins++)
            expect(spins % 4096 || seconds_of(CLOCK_MONOTONIC) < deadline);
        delays.push_back((seconds_of(CLOCK_MONOTONIC) - start) * 1e6);
    }
    finish_stream();
    return median(delays);
}

static void measure_doorbell(rig on)
{
    uint64_t *doorbell = &on.host->doorbell;
    const double floor =
        median_of([&] { return doorbell_microseconds(bare_doorbell{doorbell}, 0, on.host); });
    const double ours = median_over_queues(1, [&](uint32_t queue) {
        return with_consumer(on.on_channel(queue), {"", 1, 1, 1, CALLS},
                             [&] { return doorbell_microseconds(on.poster, queue, on.host); });
    });
    double theirs = floor;
#ifdef HAVE_GPUNETIO
    const gpunetio_queues queues;
    theirs = median_over_queues(1, [&](uint32_t queue) {
        queues.empty(queue + 1, doorbell);
        return doorbell_microseconds(gpunetio_poster{queues.qps}, queue, on.host);
    });
#endif
    print_title("Call to doorbell on an idle queue, seen from the host, microseconds");
    print_heading("GPUNetIO");
    print_row("floor: a bare store", floor, 0);
    print_row("call to doorbell, less the floor", ours - floor, theirs - floor);
}

static void measure(world_rank *rank)
{
    if (rank->rank != 0)
        return;
    rig on = {{wb_comm_ctx(rank->comm), rank->buffer}};
    expect_cuda(cudaMalloc(&on.queue, MOST_QUEUES / QUEUE_STEP * sizeof *on.queue));
    expect_cuda(cudaMallocHost(&on.host, sizeof *on.host));
    expect_cuda(cudaStreamCreateWithFlags(&on.consumer, cudaStreamNonBlocking));
    span_on_gpu();
    for (uint32_t channel = 0; channel < MOST_QUEUES; channel += QUEUE_STEP)
        take_over_link<<<1, 1, 0, cudaStreamPerThread>>>(on.on_channel(channel));
    finish_stream();
    measure_wrapping(on);
    measure_longest_call(on);
    measure_doorbell(on);
    expect_ok(wb_comm_status(rank->comm));
}

int main()
{
    static const model_config model = {.adapters = 2};
    const world setup = {.nranks = 2,
                         .gpu = true,
                         .engine = "mlx5",
                         .model = &model,
                         .channels = MOST_QUEUES,
                         .queue_depth = DEFAULT_DEPTH,
                         .buffer_bytes = PLACES * PUT_BYTES};
    const int failed = run_benchmark(setup, measure);
    say_if_gpunetio_is_missing();
    return failed;
}
