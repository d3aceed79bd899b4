/* Two ranks bounce a message between them, a warp each. */
#ifndef WB_TEST_PINGPONG_H
#define WB_TEST_PINGPONG_H

#include "bench/bench.h"

constexpr size_t LONGEST_PINGPONG = 65536, SIGNAL = 0, FLAG = 1024, OUTBOX = 4096,
                 INBOX = OUTBOX + LONGEST_PINGPONG, PACKET_INBOX = INBOX + LONGEST_PINGPONG;
constexpr size_t LONGEST_PACKETS = 1024, AFTER_COURTS = 4 << 20;
static_assert(PACKET_INBOX + WB_INBOX_BYTES(LONGEST_PACKETS) <= COURT_BYTES &&
              COURTS * COURT_BYTES <= AFTER_COURTS);

struct pingpong {
    wb_ctx ctx;
    wb_buffer buffer;
    size_t court, bytes;
    uint64_t first;
    uint64_t *nanoseconds; /* 0 if a call failed or the data is wrong */
};

/* What a way of sending needs. */
struct court {
    wb_link link;
    wb_ref signal, outbox, inbox, packet_inbox;
    size_t bytes;
};

struct by_signal {
    static __device__ bool send(const court &on, uint64_t round)
    {
        return wb_put_signal(on.link, on.inbox, on.outbox, on.bytes, on.signal, WB_SET, round,
                             WB_WARP) == WB_OK;
    }

    static __device__ bool receive(const court &on, uint64_t round)
    {
        return wb_wait(on.link, on.signal, round, nullptr, WB_WARP) == WB_OK;
    }
};

static __device__ uint64_t payload(pingpong game, int rank, size_t word)
{
    return (game.first * 2 + rank) * 0x9e3779b97f4a7c15u + word;
}

/* The first round is not timed: it waits for the other kernel to start. */
template <class Way> __global__ void bounce(pingpong game)
{
    const int rank = wb_rank(game.ctx);
    const auto at = [&](size_t offset) { return wb_at(game.buffer, game.court + offset); };
    const court on = {wb_link_to(game.ctx, 1 - rank, 0),
                      at(SIGNAL),
                      at(OUTBOX),
                      at(INBOX),
                      at(PACKET_INBOX),
                      game.bytes};
    for (size_t word = threadIdx.x; word < game.bytes / 8; word += 32)
        ((uint64_t *)wb_local(on.outbox))[word] = payload(game, rank, word);
    uint64_t start = 0;
    bool ok = true;
    for (uint64_t round = game.first; round <= game.first + PINGPONG_ROUNDS && ok; round++) {
        if (rank == 1)
            ok &= Way::receive(on, round);
        ok &= Way::send(on, round);
        if (rank == 0)
            ok &= Way::receive(on, round);
        if (round == game.first)
            start = wb_clock_ns();
    }
    const uint64_t end = wb_clock_ns();
    for (size_t word = threadIdx.x; word < game.bytes / 8; word += 32)
        ok &= ((uint64_t *)wb_local(on.inbox))[word] == payload(game, 1 - rank, word);
    *game.nanoseconds = __all_sync(~0u, ok) ? end - start : 0;
}

inline pingpong pingpong_of(const world_rank *rank)
{
    pingpong game = {wb_comm_ctx(rank->comm), rank->buffer, 0, 0, 1, nullptr};
    expect_cuda(cudaMallocHost(&game.nanoseconds, sizeof *game.nanoseconds));
    return game;
}

inline double microseconds(world_rank *rank, void (*kernel)(pingpong), pingpong &game, size_t bytes)
{
    game.bytes = bytes;
    return median_over_courts([&](size_t court) {
        game.court = court;
        world_meet(rank);
        kernel<<<1, 32, 0, cudaStreamPerThread>>>(game);
        finish_stream();
        expect_ok(wb_comm_status(rank->comm));
        expect(*game.nanoseconds != 0);
        game.first += PINGPONG_ROUNDS + 1;
        return double(*game.nanoseconds) / 1e3 / PINGPONG_ROUNDS;
    });
}

#endif
