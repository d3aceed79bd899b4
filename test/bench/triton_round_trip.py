"""A round trip of put with signal between two ranks, in Triton and in CUDA: a warp each.

warpbell run -n 2 --mps python3 test/bench/triton_round_trip.py
"""

import functools
import statistics

import cupy
import torch
import triton
import warpbell
import warpbell.triton as wb

ROUNDS, REPEATS, SIZES = 2000, 7, (8, 1024, 7168)
# A signal's address moves the time by a tenth, so both kernels get the mean over these.
COURTS = range(0, 8 * 66560, 66560)

SOURCE = r"""
#include <warpbell/device.h>

extern "C" __global__ void bounce(wb_ctx ctx, wb_buffer buffer, size_t court, size_t bytes,
                                  uint64_t first, uint64_t end)
{
    const int rank = wb_rank(ctx);
    const wb_link link = wb_link_to(ctx, 1 - rank, 0);
    const wb_ref signal = wb_at(buffer, court), outbox = wb_at(buffer, court + 4096),
                 inbox = wb_at(buffer, court + 16384);
    int status = WB_OK;
    for (uint64_t round = first; round < end && status == WB_OK; round++) {
        if (rank == 1)
            status |= wb_wait(link, signal, round, nullptr, WB_WARP);
        status |= wb_put_signal(link, inbox, outbox, bytes, signal, WB_SET, round, WB_WARP);
        if (rank == 0)
            status |= wb_wait(link, signal, round, nullptr, WB_WARP);
    }
}
"""


@triton.jit(do_not_specialize=["court", "nbytes", "first", "end"])
def bounce(ctx, buffer, court, nbytes, first, end):
    rank = wb.rank(ctx)
    link, signal = wb.link_to(ctx, 1 - rank), wb.at(buffer, court)
    outbox, inbox = wb.at(buffer, court + 4096), wb.at(buffer, court + 16384)
    turn, status = first, rank * 0
    while (turn < end) & (status == wb.OK):
        if rank == 1:
            status |= wb.wait(link, signal, turn)
        status |= wb.put_signal(link, inbox, outbox, nbytes, signal, wb.SET, turn)
        if rank == 0:
            status |= wb.wait(link, signal, turn)
        turn += 1


class Game:
    def __init__(self, comm, rounds):
        self.comm, self.rounds, self.first = comm, rounds, 1
        self.buffer = comm.alloc(COURTS.stop)

    def play(self, launch, court, nbytes, rounds):
        launch(self.comm.ctx, self.buffer.handle, court, nbytes, self.first, self.first + rounds)
        self.first += rounds

    def microseconds(self, launch, nbytes):
        """The untimed rounds wait for the other rank, and hide the timed kernel's launch."""
        samples = []
        for court in COURTS:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            self.play(launch, court, nbytes, self.rounds // 4)
            start.record()
            self.play(launch, court, nbytes, self.rounds)
            end.record()
            end.synchronize()
            samples.append(start.elapsed_time(end) * 1e3 / self.rounds)
        self.comm.check()
        return statistics.mean(samples)


def measure(route, settings, rounds):
    with warpbell.Communicator(settings=settings) as comm:
        torch.cuda.set_device(comm.device)
        cuda = cupy.RawKernel(SOURCE, "bounce", options=(f"-I{warpbell.get_include()}",))
        launches = (
            functools.partial(bounce[(1,)], num_warps=1, extern_libs=wb.EXTERN_LIBS),
            lambda *arguments: cuda((1,), (32,), arguments),
        )
        game = Game(comm, rounds)
        for nbytes in SIZES:
            pairs = [[game.microseconds(each, nbytes) for each in launches] for _ in range(REPEATS)]
            ours, theirs = map(statistics.median, zip(*pairs, strict=True))
            if comm.rank == 0:
                name = f"{route}, {nbytes} bytes"
                print(f"{name:40} {ours:10.2f} {theirs:10.2f} {ours / theirs:7.2f}x")
        comm.barrier()


if __name__ == "__main__":
    measure("mapped", {}, ROUNDS)
    measure("copy engine", {"WB_P2P": 0, "WB_ENGINE": "copy"}, ROUNDS // 10)
