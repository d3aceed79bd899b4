/* The round trip of a warp's put with signal between two mapped ranks on one GPU, beside the floor:
 * a bare flag with the same system-scope release and acquire. Ranks are processes under MPS, and
 * threads otherwise. */
#include "bench/bench.h"

constexpr uint32_t ROUNDS = 2000;
constexpr size_t MAX_BYTES = 65536, SIGNAL = 0, FLAG = 1024, OUTBOX = 4096,
                 INBOX = OUTBOX + MAX_BYTES;

struct rally {
    wb_ctx ctx;
    wb_buffer buffer;
    size_t bytes;
    uint64_t first;
    uint64_t *nanoseconds; /* 0 if a call failed or the data is wrong */
};

static __device__ uint64_t payload(rally game, int rank, size_t word)
{
    return (game.first * 2 + rank) * 0x9e3779b97f4a7c15u + word;
}

/* The first round is not timed: it waits for the other kernel to start. */
static __global__ void bounce_puts(rally game)
{
    const int rank = wb_rank(game.ctx);
    const wb_link link = wb_link_to(game.ctx, 1 - rank, 0);
    const wb_ref signal = wb_at(game.buffer, SIGNAL);
    const wb_ref outbox = wb_at(game.buffer, OUTBOX), inbox = wb_at(game.buffer, INBOX);
    for (size_t word = threadIdx.x; word < game.bytes / 8; word += 32)
        ((uint64_t *)wb_local(outbox))[word] = payload(game, rank, word);
    uint64_t start = 0;
    bool ok = true;
    for (uint64_t round = game.first; round <= game.first + ROUNDS && ok; round++) {
        if (rank == 1)
            ok &= wb_wait(link, signal, round, nullptr, WB_WARP) == WB_OK;
        ok &=
            wb_put_signal(link, inbox, outbox, game.bytes, signal, WB_SET, round, WB_WARP) == WB_OK;
        if (rank == 0)
            ok &= wb_wait(link, signal, round, nullptr, WB_WARP) == WB_OK;
        if (round == game.first)
            start = wb_clock_ns();
    }
    const uint64_t end = wb_clock_ns();
    for (size_t word = threadIdx.x; word < game.bytes / 8; word += 32)
        ok &= ((uint64_t *)wb_local(inbox))[word] == payload(game, 1 - rank, word);
    *game.nanoseconds = __all_sync(~0u, ok) ? end - start : 0;
}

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

static double microseconds(world_rank *rank, void (*bounce)(rally), rally &game)
{
    return median_of([&] {
        world_meet(rank);
        bounce<<<1, 32, 0, cudaStreamPerThread>>>(game);
        finish_stream();
        expect_ok(wb_comm_status(rank->comm));
        expect(*game.nanoseconds != 0);
        game.first += ROUNDS + 1;
        return double(*game.nanoseconds) / 1e3 / ROUNDS;
    });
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
