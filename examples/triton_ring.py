"""A Triton kernel in which each rank passes an array to the next.

warpbell run -n 2 --mps python3 examples/triton_ring.py
"""

import torch
import triton
import triton.language as tl
import warpbell
import warpbell.triton as wb

COUNT = 1 << 16


@triton.jit
def pass_on(
    ctx: tl.int64, signals: tl.int64, inbox: tl.int64, outbox: tl.int64, nbytes: tl.int64
) -> None:
    rank, ranks = wb.rank(ctx), wb.nranks(ctx)
    following = wb.link_to(ctx, (rank + 1) % ranks)
    arrived = wb.at(signals)
    wb.put_signal(following, wb.at(inbox), wb.at(outbox), nbytes, arrived, wb.ADD, 1)
    wb.wait(wb.link_to(ctx, (rank + ranks - 1) % ranks), arrived, 1)
    wb.flush(following)


def values_of(rank: int) -> torch.Tensor:
    return torch.arange(COUNT, dtype=torch.int32, device="cuda") + rank * COUNT


def main() -> None:
    with warpbell.Communicator() as comm:
        if comm.device is None:
            raise SystemExit("This example needs a GPU, and Warpbell built with CUDA.")
        torch.cuda.set_device(comm.device)
        nbytes = 4 * COUNT
        signals, inbox, outbox = (comm.alloc(n) for n in (warpbell.SIGNAL_BYTES, nbytes, nbytes))
        outbox.tensor(torch.int32).copy_(values_of(comm.rank))

        handles = comm.ctx, signals.handle, inbox.handle, outbox.handle
        pass_on[(1,)](*handles, nbytes, extern_libs=wb.EXTERN_LIBS)
        torch.cuda.synchronize()
        comm.check()  # raises, with peer and cause, if a call in the kernel has failed

        sender = (comm.rank - 1) % comm.nranks
        if not torch.equal(inbox.tensor(torch.int32), values_of(sender)):
            raise SystemExit(f"FAILED: rank {comm.rank} has wrong data")
        print(f"Rank {comm.rank} has rank {sender}'s array ({comm.route(sender)}).")
        comm.barrier()


if __name__ == "__main__":
    main()
