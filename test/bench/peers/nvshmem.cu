/* bench_mapped's work on NVSHMEM: two processes on one GPU under MPS. Prints a figure a line. */
#include <cstdio>
#include <cstdlib>
#include <sys/wait.h>
#include <unistd.h>

#include <nvshmem.h>
#include <nvshmemx.h>

#include "bench/sampling.h"

static void require(bool condition, const char *what)
{
    if (condition)
        return;
    fprintf(stderr, "NVSHMEM: %s failed\n", what);
    _exit(1);
}

static __device__ uint64_t clock_ns()
{
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

/* nvshmem_signal_wait_until, its fastest wait, is this loop without the deadline. It has no fence.
 */
static __device__ bool await(uint64_t *signal, uint64_t round)
{
    uint32_t spins = 0;
    while (nvshmem_signal_fetch(signal) < round && ++spins < 1u << 24)
        ;
    return spins < 1u << 24;
}

static __global__ void bounce(uint64_t *inbox, uint64_t *outbox, size_t bytes, uint64_t *signal,
                              uint64_t first, uint64_t *nanoseconds)
{
    const int rank = nvshmem_my_pe();
    for (size_t word = threadIdx.x; word < bytes / 8; word += 32)
        outbox[word] = first * 2 + rank + (word << 32);
    __syncwarp();
    uint64_t start = 0;
    bool ok = true;
    for (uint64_t round = first; round <= first + PINGPONG_ROUNDS && ok; round++) {
        ok = rank == 0 || await(signal, round);
        nvshmemx_putmem_signal_warp(inbox, outbox, bytes, signal, round, NVSHMEM_SIGNAL_SET,
                                    1 - rank);
        ok = ok && (rank == 1 || await(signal, round));
        if (round == first)
            start = clock_ns();
    }
    const uint64_t end = clock_ns();
    for (size_t word = threadIdx.x; word < bytes / 8; word += 32)
        ok &= inbox[word] == first * 2 + 1 - rank + (word << 32);
    *nanoseconds = __all_sync(~0u, ok) ? end - start : 0;
}

static __global__ void __launch_bounds__(1024) put_shares(char *to, const char *from, size_t share)
{
    nvshmemx_putmem_nbi_block(to + blockIdx.x * share, from + blockIdx.x * share, share, 1);
    if (threadIdx.x == 0)
        nvshmem_quiet();
}

static void measure(int rank)
{
    char *from = (char *)nvshmem_malloc(FEW_BLOCKS_BYTES),
         *to = (char *)nvshmem_malloc(FEW_BLOCKS_BYTES);
    uint64_t *signal = (uint64_t *)nvshmem_calloc(COURTS, COURT_BYTES), *nanoseconds, first = 1;
    require(from && to && signal && !cudaMallocHost(&nanoseconds, 8), "allocating");
    for (size_t bytes : PINGPONG_SIZES) {
        const double time = median_over_courts([&](size_t court) {
            nvshmem_barrier_all();
            bounce<<<1, 32>>>((uint64_t *)(to + court), (uint64_t *)(from + court), bytes,
                              signal + court / 8, first, nanoseconds);
            require(!cudaDeviceSynchronize() && *nanoseconds, "a round trip");
            first += PINGPONG_ROUNDS + 1;
            return double(*nanoseconds) / 1e3 / PINGPONG_ROUNDS;
        });
        if (rank == 0)
            printf("round trip %zu: %f\n", bytes, time);
    }
    for (size_t blocks : FEW_BLOCKS)
        if (rank == 0)
            printf("blocks %zu: %f\n", blocks, gigabytes_per_second(FEW_BLOCKS_BYTES, [&] {
                       put_shares<<<blocks, 1024, 0, cudaStreamPerThread>>>(
                           to, from, FEW_BLOCKS_BYTES / blocks);
                   }));
    nvshmem_barrier_all();
}

int main()
{
    setenv("NVSHMEM_REMOTE_TRANSPORT", "none", 1);
    setenv("NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME", "lo", 1);
    setenv("NVSHMEM_DISABLE_NCCL", "1", 1);
    setenv("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "50", 1); /* or it refuses waits on a shared GPU */
    nvshmemx_uniqueid_t id = NVSHMEMX_UNIQUEID_INITIALIZER;
    int id_pipe[2];
    require(pipe(id_pipe) == 0, "pipe");
    const pid_t child = fork();
    const int rank = child == 0;
    require(cudaSetDevice(0) == cudaSuccess, "finding a GPU");
    require(rank == 0
                ? !nvshmemx_get_uniqueid(&id) && write(id_pipe[1], &id, sizeof id) == sizeof id
                : read(id_pipe[0], &id, sizeof id) == sizeof id,
            "sharing the id");
    nvshmemx_init_attr_t attributes = NVSHMEMX_INIT_ATTR_INITIALIZER;
    nvshmemx_set_attr_uniqueid_args(rank, 2, &id, &attributes);
    require(nvshmemx_init_attr(NVSHMEMX_INIT_WITH_UNIQUEID, &attributes) == 0, "starting");
    measure(rank);
    nvshmem_finalize();
    int status = 0;
    if (rank == 0)
        waitpid(child, &status, 0);
    return status != 0;
}
