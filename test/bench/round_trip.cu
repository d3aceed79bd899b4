/* The round trip of a warp's put with signal between two mapped ranks on one GPU, beside the floor:
 * a bare flag with the same system-scope release and acquire. Ranks are processes under MPS, and
 * threads otherwise. */
#include "bench/rally.h"

static __device__ bool await_flag(const uint64_t *flag, uint64_t round)
{
    for (uint32_t spins = 0; wb_load_pair(flag).low < round;)
        if (++spins == 1u << 26)
            return false;
    wb_acquire_system();
    return true;
}

static __global__ void bounce_flags(rally game)
{
    const int rank = wb_rank(game.ctx);
    const wb_ref flag = wb_at(game.buffer, FLAG);
    const uint64_t *mine = (uint64_t *)wb_local(flag);
    void *theirs = wb_peer_ptr(wb_link_to(game.ctx, 1 - rank, 0), flag);
    uint64_t start = 0;
    bool ok = true;
    for (uint64_t round = game.first; round <= game.first + ROUNDS && ok && threadIdx.x == 0;
         round++) {
        ok = rank == 0 || await_flag(mine, round);
        wb_release_system();
        wb_store64(theirs, round);
        ok = ok && (rank == 1 || await_flag(mine, round));
        if (round == game.first)
            start = wb_clock_ns();
    }
    if (threadIdx.x == 0)
        *game.nanoseconds = ok ? wb_clock_ns() - start : 0;
}

static void measure(world_rank *rank)
{
    rally game = {wb_comm_ctx(rank->comm), rank->buffer, 0, 1, nullptr};
    expect_cuda(cudaMallocHost(&game.nanoseconds, sizeof *game.nanoseconds));
    const bool prints = rank->rank == 0;
    const double floor = microseconds(rank, bounce_flags, game);
    if (prints) {
        print_title("Mapped round trip on one GPU, microseconds");
        printf("Ranks are %s.\n%-26s %9.2f\n",
               rank->setup->processes ? "processes under MPS" : "threads", "floor: a bare flag",
               floor);
    }
    for (size_t bytes : {size_t(8), size_t(1024), size_t(7168), MAX_BYTES}) {
        game.bytes = bytes;
        const double time = microseconds(rank, bounce_puts, game);
        if (prints)
            printf("%-5zu bytes with signal    %9.2f\n", bytes, time);
    }
}

int main()
{
    const world setup = {.nranks = 2,
                         .gpu = true,
                         .processes = getenv("CUDA_MPS_PIPE_DIRECTORY") != nullptr,
                         .buffer_bytes = INBOX + MAX_BYTES};
    return run_benchmark(setup, measure);
}
