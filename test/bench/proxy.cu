/* The proxy and the copy engine, between two ranks that are threads on one GPU. */
#include "bench/pingpong.h"

constexpr uint32_t HOST_ROUNDS = 2000;
constexpr size_t MIB = 1 << 20, LONG_PUT_BYTES = 64 * MIB, FROM = AFTER_COURTS,
                 TO = FROM + LONG_PUT_BYTES;
constexpr uint32_t CHANNELS = 8, LONG_PUTS = 64;

template <class Work> static double seconds_for(Work work)
{
    const double start = seconds_of(CLOCK_MONOTONIC);
    work();
    finish_stream();
    return seconds_of(CLOCK_MONOTONIC) - start;
}

/* Every other place, so that no two puts can be merged. */
static __global__ void flood(wb_ctx ctx, wb_buffer buffer, uint32_t each)
{
    const uint32_t warp = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
    for (uint32_t i = 0; i < each; i++) {
        const wb_ref place = wb_at(buffer, FROM + (warp + i) % 1024 * 2 * 7168);
        wb_put(wb_link_to(ctx, 1, int(warp + i)), place, place, 7168, WB_WARP);
    }
}

static __global__ void flush_all(wb_ctx ctx)
{
    wb_flush_all(ctx, WB_BLOCK);
}

static void measure_intake(world_rank *rank)
{
    constexpr uint32_t WARPS = 1024, EACH = 256;
    const wb_ctx ctx = wb_comm_ctx(rank->comm);
    proxy_discard_requests(rank);
    const double seconds = median_of([&] {
        const uint64_t before = proxy_discarded_writes(rank);
        const double taken = seconds_for([&] {
            flood<<<WARPS / 8, 256, 0, cudaStreamPerThread>>>(ctx, rank->buffer, EACH);
            flush_all<<<1, 32, 0, cudaStreamPerThread>>>(ctx);
        });
        expect_ok(wb_comm_status(rank->comm));
        expect(proxy_discarded_writes(rank) - before == WARPS * EACH);
        return taken;
    });

    printf("%-52s %9.1f\n", "million WQEs a second, engine doing nothing",
           WARPS * EACH / seconds / 1e6);
}

static __global__ void ask_host(uint64_t *words, uint64_t first)
{
    const uint64_t deadline = wb_clock_ns() + 1000000000;
    for (uint64_t round = first; round < first + HOST_ROUNDS; round++) {
        wb_store64(words, round);
        for (uint32_t spins = 1; wb_load64(words + 16) != round; spins++)
            if (spins % 1024 == 0 && wb_clock_ns() > deadline)
                return;
    }
}

/* From the GPU to a host thread and back, through pinned memory. */
static double floor_microseconds()
{
    uint64_t *words, round = 1;
    expect_cuda(cudaMallocHost(&words, 256));
    words[0] = words[16] = 0;
    return median_of([&] {
        ask_host<<<1, 1, 0, cudaStreamPerThread>>>(words, round);
        const double deadline = seconds_of(CLOCK_MONOTONIC) + 2;
        double start = 0;
        for (uint32_t i = 0; i < HOST_ROUNDS; i++, round++) {
            for (uint32_t spins = 1; wb_load64(words) != round; spins++)
                expect(spins % 4096 || seconds_of(CLOCK_MONOTONIC) < deadline);
            wb_store64(words + 16, round);
            start = i ? start : seconds_of(CLOCK_MONOTONIC);
        }
        const double seconds = seconds_of(CLOCK_MONOTONIC) - start;
        finish_stream();
        return seconds * 1e6 / (HOST_ROUNDS - 1);
    });
}

static void measure_round_trips(world_rank *rank)
{
    pingpong game = pingpong_of(rank);
    const double floor = rank->rank == 0 ? floor_microseconds() : 0;
    if (rank->rank == 0)
        printf("%-52s %9.2f\n", "floor: GPU to CPU and back, microseconds", floor);
    for (size_t bytes : {8, 16, 7168}) {

        const double time = microseconds(rank, bounce<by_signal>, game, bytes);
        if (rank->rank == 0)
            printf("round trip of %4zu bytes with signal, microseconds   %9.2f  %.1fx\n", bytes,
                   time, time / floor);
    }
}

static __global__ void put_and_flush(wb_ctx ctx, wb_buffer buffer, size_t bytes, uint32_t count,
                                     uint64_t *nanoseconds)
{
    const wb_link link = wb_link_to(ctx, 1, 0);
    const uint64_t start = wb_clock_ns();
    for (uint32_t i = 0; i < count; i++)
        wb_put(link, wb_at(buffer, TO), wb_at(buffer, FROM), bytes, WB_THREAD);
    wb_flush(link, WB_THREAD);
    *nanoseconds = wb_clock_ns() - start;
}

static void measure_long_puts(world_rank *rank, uint64_t *nanoseconds)
{
    char *own = (char *)wb_buffer_ptr(rank->comm, rank->buffer);
    expect_cuda(cudaMemsetAsync(own + FROM, 0x5a, LONG_PUT_BYTES, cudaStreamPerThread));
    for (uint32_t count : {LONG_PUTS, 1u}) {
        const double driver = median_of([&] {
            return seconds_for([&] {
                for (uint32_t i = 0; i < count; i++)
                    cudaMemcpyAsync(own + TO, own + FROM, LONG_PUT_BYTES, cudaMemcpyDefault,
                                    cudaStreamPerThread);
            });
        });
        const double ours = median_of([&] {
            return seconds_for([&] {
                put_and_flush<<<1, 1, 0, cudaStreamPerThread>>>(
                    wb_comm_ctx(rank->comm), rank->buffer, LONG_PUT_BYTES, count, nanoseconds);
            });
        });
        const double gigabytes = double(count * LONG_PUT_BYTES) / 1e9;
        printf("%2u x 64 MiB and a flush, GB/s; cudaMemcpyAsync %5.0f %9.0f  %.0f%%\n", count,
               gigabytes / driver, gigabytes / ours, 100 * driver / ours);
    }
}

static void check_long_puts(world_rank *rank)
{
    std::vector<char> arrived(LONG_PUT_BYTES);
    world_copy(rank, arrived.data(), (char *)wb_buffer_ptr(rank->comm, rank->buffer) + TO,
               LONG_PUT_BYTES);
    expect(size_t(std::count(arrived.begin(), arrived.end(), 0x5a)) == LONG_PUT_BYTES);
}

static void measure_idling(world_rank *rank, uint64_t *nanoseconds)
{
    printf("%-52s %9.1f\n", "idle proxy, % of a core", idle_proxy_percent(rank));
    for (int idle_ms : {5, 20}) {
        std::vector<double> delays;
        for (int i = 0; i < 100; i++) {
            usleep(1000 * idle_ms + 37 * i);
            put_and_flush<<<1, 1, 0, cudaStreamPerThread>>>(wb_comm_ctx(rank->comm), rank->buffer,
                                                            8, 1, nanoseconds);
            finish_stream();
            delays.push_back(double(*nanoseconds) / 1e3);
        }
        printf(
            "put and flush after %2d to %2d ms idle, microseconds    %9.0f, longest of 100: %.0f\n",
            idle_ms, idle_ms + 4, median(delays), *std::max_element(delays.begin(), delays.end()));
    }
}

static void measure(world_rank *rank)
{
    if (rank->rank == 0)
        print_title("The proxy and the copy engine on one GPU");
    measure_round_trips(rank);
    if (rank->rank == 0) {
        uint64_t *nanoseconds;
        expect_cuda(cudaMallocHost(&nanoseconds, sizeof *nanoseconds));

        measure_long_puts(rank, nanoseconds);
        measure_idling(rank, nanoseconds);
        measure_intake(rank);
        expect_ok(wb_comm_status(rank->comm));
    }
    world_meet(rank);
    if (rank->rank == 1)
        check_long_puts(rank);
}

int main()
{
    return run_benchmark({.nranks = 2,
                          .gpu = true,
                          .engine = "copy",
                          .channels = CHANNELS,
                          .buffer_bytes = TO + LONG_PUT_BYTES},
                         measure);
}
