/* The mapped route between two ranks on one GPU, with system-scope ordering, beside NVSHMEM. Ranks
 * are processes under MPS, and threads otherwise. */
#include <string>

#include "bench/pingpong.h"
#include "support/command.h"

constexpr size_t GIB = size_t(1) << 30, FROM = AFTER_COURTS, TO = FROM + GIB;
constexpr uint32_t WARP_SHARED_BYTES = 32 << 10, BLOCK_SHARED_BYTES = 48 << 10;

static command nvshmem;

/* 0 if it did not run. */
static double nvshmem_figure(const char *work, size_t size)
{
    const std::string label =
        std::string(work).append(" ").append(std::to_string(size)).append(": ");
    const char *line = strstr(nvshmem.out, label.c_str());
    return line && nvshmem.status == 0 ? atof(line + label.size()) : 0;
}

template <bool fenced> struct by_bare_flag {
    static __device__ bool send(const court &on, uint64_t round)
    {
        if (fenced)
            wb_release_system();
        if (threadIdx.x == 0)
            wb_store64((char *)wb_peer_ptr(on.link, on.signal) + FLAG, round);
        return true;
    }

    static __device__ bool receive(const court &on, uint64_t round)
    {
        uint32_t spins = 0;
#pragma unroll 1
        while (wb_load64((char *)wb_local(on.signal) + FLAG) < round && ++spins < 1u << 26)
            ;
        if (fenced)
            wb_acquire_system();
        return spins < 1u << 26;
    }
};

struct by_packets {
    static __device__ bool send(const court &on, uint64_t round)
    {
        return wb_put_packets(on.link, on.packet_inbox, on.outbox, on.bytes, round, WB_WARP) ==
               WB_OK;
    }

    static __device__ bool receive(const court &on, uint64_t round)
    {
        return wb_wait_packets(on.link, wb_local(on.inbox), on.packet_inbox, on.bytes, round,
                               WB_WARP) == WB_OK;
    }
};

struct by_bulk_copy : by_signal {
    static __device__ bool send(const court &on, uint64_t round)
    {
        __shared__ WBI_ALIGNED(128) char shared[WARP_SHARED_BYTES];
        return wb_put_bulk(on.link, on.inbox, on.outbox, on.bytes, shared, sizeof shared,
                           WB_WARP) == WB_OK &&
               __all_sync(~0u,
                          threadIdx.x || wb_signal(on.link, on.signal, WB_SET, round) == WB_OK);
    }
};

static void measure_round_trips(world_rank *rank)
{
    pingpong game = pingpong_of(rank);
    const auto report = [&](const char *way, void (*kernel)(pingpong), size_t bytes) {
        const double time = microseconds(rank, kernel, game, bytes);
        if (rank->rank == 0)
            print_row((bytes ? std::to_string(bytes) + " B " + way : way).c_str(), time,
                      nvshmem_figure("round trip", bytes));
    };
    if (rank->rank == 0) {
        print_title("Mapped round trip of a warp, microseconds");
        print_heading("NVSHMEM");
    }
    report("floor: a flag with release and acquire", bounce<by_bare_flag<true>>, 0);
    report("floor: a relaxed flag", bounce<by_bare_flag<false>>, 0);
    for (size_t bytes : PINGPONG_SIZES) {
        report("with signal", bounce<by_signal>, bytes);
        if (bytes <= LONGEST_PACKETS)
            report("in flagged packets", bounce<by_packets>, bytes);
        else
            report("in bulk, and a signal", bounce<by_bulk_copy>, bytes);
    }
}

template <bool bulk>
static __global__ void __launch_bounds__(1024)
    put_shares(wb_ctx ctx, wb_buffer buffer, size_t share)
{
    extern __shared__ WBI_ALIGNED(128) char shared[];
    const wb_link link = wb_link_to(ctx, 1, 0);
    const wb_ref to = wb_at(buffer, TO + blockIdx.x * share),
                 from = wb_at(buffer, FROM + blockIdx.x * share);
    if (bulk)
        wb_put_bulk(link, to, from, share, shared, BLOCK_SHARED_BYTES, WB_BLOCK);
    else
        wb_put(link, to, from, share, WB_BLOCK);
    wb_flush(link, WB_BLOCK);
}

static __global__ void fill(uint64_t *words, size_t count, uint64_t seed)
{
    for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
        words[i] = (seed << 32) + i;
}

static __global__ void count_wrong(wb_ctx ctx, wb_buffer buffer, size_t count, uint64_t seed,
                                   uint64_t *wrong)
{
    const uint64_t *words = (const uint64_t *)wb_peer_ptr(wb_link_to(ctx, 1, 0), wb_at(buffer, TO));
    for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
        if (words[i] != (seed << 32) + i)
            *wrong = 1;
}

static double bandwidth(world_rank *rank, bool bulk, size_t blocks, size_t bytes)
{
    static uint64_t seed, *wrong;
    if (!wrong)
        expect_cuda(cudaMallocHost(&wrong, sizeof *wrong));
    *wrong = 0;
    const wb_ctx ctx = wb_comm_ctx(rank->comm);
    char *own = (char *)wb_buffer_ptr(rank->comm, rank->buffer);
    fill<<<1024, 256, 0, cudaStreamPerThread>>>((uint64_t *)(own + FROM), bytes / 8, ++seed);
    const double result = gigabytes_per_second(bytes, [&] {
        if (bulk)
            put_shares<true><<<blocks, 32, BLOCK_SHARED_BYTES, cudaStreamPerThread>>>(
                ctx, rank->buffer, bytes / blocks);
        else
            put_shares<false>
                <<<blocks, 1024, 0, cudaStreamPerThread>>>(ctx, rank->buffer, bytes / blocks);
    });
    count_wrong<<<1024, 256, 0, cudaStreamPerThread>>>(ctx, rank->buffer, bytes / 8, seed, wrong);
    finish_stream();
    expect_ok(wb_comm_status(rank->comm));
    expect(!*wrong);
    return result;
}

static void measure_bandwidth(world_rank *rank)
{
    constexpr size_t WHOLE_GPU_BLOCKS = 4096;
    print_title("Mapped bandwidth, GB/s");
    print_heading("NVSHMEM");
    for (bool bulk : {false, true})
        for (size_t blocks : FEW_BLOCKS)
            print_row(
                (std::to_string(blocks) + (bulk ? " x 32 threads, in bulk" : " x 1024 threads"))
                    .c_str(),
                bandwidth(rank, bulk, blocks, FEW_BLOCKS_BYTES), nvshmem_figure("blocks", blocks));
    char *own = (char *)wb_buffer_ptr(rank->comm, rank->buffer);
    const double driver = gigabytes_per_second(GIB, [&] {
        cudaMemcpyAsync(own + TO, own + FROM, GIB, cudaMemcpyDefault, cudaStreamPerThread);
    });
    print_heading("cudaMemcpy");
    print_row("whole GPU", bandwidth(rank, false, WHOLE_GPU_BLOCKS, GIB), driver);
    print_row("whole GPU, in bulk", bandwidth(rank, true, WHOLE_GPU_BLOCKS, GIB), driver);
}

static void measure(world_rank *rank)
{
    measure_round_trips(rank);
    if (rank->rank == 0)
        measure_bandwidth(rank);
}

int main()
{
    const bool under_mps = getenv("CUDA_MPS_PIPE_DIRECTORY") != nullptr;
    char path[PATH_MAX];
    const char *const argv[] = {build_path(path, "test/peer_nvshmem"), nullptr};
    if (!under_mps || access(path, X_OK) != 0)
        printf("\nNVSHMEM skipped: it needs MPS, and its wheel or NVSHMEM_HOME at build time.\n");
    else if (command_run(&nvshmem, argv, nullptr, 30000) != 0)
        printf("\nNVSHMEM did not run: %s\n", nvshmem.err);
    return run_benchmark(
        {.nranks = 2, .gpu = true, .processes = under_mps, .buffer_bytes = TO + GIB}, measure);
}
