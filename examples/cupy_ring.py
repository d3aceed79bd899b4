"""A CuPy kernel that includes Warpbell's header: each rank passes an array to the next.

warpbell run -n 2 --mps python3 examples/cupy_ring.py
"""

import cupy
import warpbell

SOURCE = r"""
#include <warpbell/device.h>

extern "C" __global__ void pass_on(wb_ctx ctx, wb_buffer signals, wb_buffer inbox, wb_buffer outbox,
                                   size_t bytes)
{
    const int rank = wb_rank(ctx), ranks = wb_nranks(ctx);
    const wb_link next = wb_link_to(ctx, (rank + 1) % ranks, 0);
    const wb_ref arrived = wb_at(signals, 0);
    wb_put_signal(next, wb_at(inbox, 0), wb_at(outbox, 0), bytes, arrived, WB_ADD, 1, WB_BLOCK);
    wb_wait(wb_link_to(ctx, (rank + ranks - 1) % ranks, 0), arrived, 1, nullptr, WB_BLOCK);
    wb_flush(next, WB_BLOCK);
}
"""
COUNT = 1 << 16


def values_of(rank: int) -> cupy.ndarray:
    return cupy.arange(COUNT, dtype=cupy.int32) + rank * COUNT


def main() -> None:
    with warpbell.Communicator() as comm:
        if comm.device is None:
            raise SystemExit("This example needs a GPU, and Warpbell built with CUDA.")
        cupy.cuda.Device(comm.device).use()
        kernel = cupy.RawKernel(SOURCE, "pass_on", options=(f"-I{warpbell.get_include()}",))
        mine = values_of(comm.rank)
        signals, inbox = comm.alloc(warpbell.SIGNAL_BYTES), comm.alloc(mine.nbytes)
        outbox = comm.register(mine)

        kernel((1,), (256,), (comm.ctx, signals.handle, inbox.handle, outbox.handle, mine.nbytes))
        cupy.cuda.get_current_stream().synchronize()
        comm.check()  # raises, with peer and cause, if a call in the kernel has failed

        sender = (comm.rank - 1) % comm.nranks
        if not (cupy.from_dlpack(inbox).view(cupy.int32) == values_of(sender)).all():
            raise SystemExit(f"FAILED: rank {comm.rank} has wrong data")
        print(f"Rank {comm.rank} has rank {sender}'s array ({comm.route(sender)}).")
        outbox.free()


if __name__ == "__main__":
    main()
