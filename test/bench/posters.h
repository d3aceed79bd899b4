/* Warps that post 7168-byte puts as fast as they can, timed from the first start to the last end.
 */
#ifndef WB_TEST_POSTERS_H
#define WB_TEST_POSTERS_H

#include "bench/bench.h"

constexpr uint32_t DEEPEST = 32768, MOST_QUEUES = 64, PUT_BYTES = 7168, PLACES = 64, BLOCK = 256;

struct row {
    const char *name;
    uint32_t warps, lanes, queues, each;
    uint32_t first_queue = 0;

    uint32_t puts() const
    {
        return warps * lanes * each;
    }
};

/* Where a queue's words lie in memory moves either side's time by a fifth, so a sample is the mean
 * over queues from all over the range. `time_from` takes the first of `queues` to use. */
constexpr uint32_t QUEUE_STEP = 8;

template <class Time> double median_over_queues(uint32_t queues, Time time_from)
{
    const uint32_t step = std::max(queues, QUEUE_STEP);
    return median_of_means(MOST_QUEUES / step, [&](uint32_t nth) { return time_from(nth * step); });
}

struct span {
    unsigned long long first, last, failures;
};

/* Warp w sends its i-th put to queue (w + i) modulo their number, which is a power of two. With
 * one queue it looks that up once, as a loop of puts to one peer would. */
template <bool one_queue, class Poster>
__global__ void __launch_bounds__(BLOCK) post(Poster poster, row shape, span *time)
{
    const uint32_t warp = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
    if (warp >= shape.warps || threadIdx.x % 32 >= shape.lanes)
        return;
    bool failed = false;
    const uint64_t start = wb_clock_ns();
    const auto queue = poster.queue(shape.first_queue);
    for (uint32_t i = 0; i < shape.each; i++) {
        const uint32_t nth = shape.first_queue + ((warp + i) & (shape.queues - 1));
        failed |= !poster.put(one_queue ? queue : poster.queue(nth),
                              (warp + i) % PLACES * PUT_BYTES, i + shape.queues >= shape.each);
    }
    atomicMax(&time->last, wb_clock_ns());
    atomicMin(&time->first, start);
    if (failed)
        atomicAdd(&time->failures, 1);
}

inline span *span_on_gpu()
{
    static span *on_gpu;
    if (!on_gpu)
        expect_cuda(cudaMalloc(&on_gpu, sizeof *on_gpu));
    return on_gpu;
}

/* Million puts a second. */
template <class Poster> double rate(Poster poster, row shape)
{
    span time = {~0ull, 0, 0};
    copy_now(span_on_gpu(), &time, sizeof time);
    const auto kernel = shape.queues == 1 ? post<true, Poster> : post<false, Poster>;
    kernel<<<(shape.warps * 32 + BLOCK - 1) / BLOCK, BLOCK, 0, cudaStreamPerThread>>>(
        poster, shape, span_on_gpu());
    copy_now(&time, span_on_gpu(), sizeof time);
    expect(time.failures == 0);
    return shape.puts() * 1e3 / double(time.last - time.first);
}

struct warpbell_poster {
    wb_ctx ctx;
    wb_buffer buffer;

    __device__ wb_link queue(uint32_t nth) const
    {
        return wb_link_to(ctx, 1, (int)nth);
    }

    __device__ bool put(wb_link link, size_t offset, bool) const
    {
        const wb_ref place = wb_at(buffer, offset);
        return wb_put(link, place, place, PUT_BYTES, WB_THREAD) == WB_OK;
    }
};

#endif
