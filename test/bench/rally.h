/* Two ranks bounce a message between them, a warp each. */
#ifndef WB_TEST_RALLY_H
#define WB_TEST_RALLY_H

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

#endif
