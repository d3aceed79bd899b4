"""A MoE server that loses a rank, goes on without it, and takes a replacement.

    warpbell run -n 4 python examples/elastic_server.py

On a GPU every rank replays one graph, which it captures before its first step. The launcher would
end the job at a rank's death, so each rank here is a child of the process that it started.
"""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable

import torch
import warpbell
from warpbell.moe import Exchange

EXPERTS, TOP_K, HIDDEN, TOKENS = 24, 4, 1024, 16
VICTIM, LAST_STEP_OF_VICTIM, STEPS_WHEN_WHOLE_AGAIN = 0, 20, 20


def layer(exchange: Exchange, x: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """Expert e multiplies by e + 1."""
    comm = exchange.communicator
    local = EXPERTS // comm.max_ranks
    got = exchange.dispatch(x, ids, torch.ones_like(ids, dtype=torch.float32), layout="padded")
    factors = torch.arange(local, device=x.device) + comm.rank * local + 1
    rows = got.rows.view(local, -1, HIDDEN) * factors[:, None, None]
    return exchange.combine(rows.view_as(got.rows), got.routes)


def captured(work: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = work()

    def replay() -> torch.Tensor:
        graph.replay()
        return out

    return replay


def serve_one_batch(
    exchange: Exchange, run: Callable[[], torch.Tensor], x: torch.Tensor, ids: torch.Tensor
) -> None:
    x.copy_(torch.randint(-1, 2, x.shape))
    ids.copy_(torch.rand(TOKENS, EXPERTS).topk(TOP_K).indices)
    out = run()
    masked = torch.tensor([*exchange.masked_ranks()], device=x.device)
    served = ~torch.isin(ids // (EXPERTS // exchange.communicator.max_ranks), masked)
    if not torch.equal(out.float(), x * ((ids + 1) * served).sum(dim=1, keepdim=True).float()):
        raise SystemExit(f"FAILED: rank {exchange.communicator.rank} got a wrong sum")


@torch.inference_mode()
def serve(invitation: bytes | None) -> None:
    if torch.cuda.is_available():
        rank = VICTIM if invitation else int(os.environ["WB_RANK"])
        torch.cuda.set_device(rank % torch.cuda.device_count())
    exchange = Exchange(
        None,
        experts=EXPERTS,
        top_k=TOP_K,
        hidden=HIDDEN,
        max_tokens=TOKENS,
        shrink=True,  # sums leave out a lost rank's experts
        invitation=invitation,
        rank=VICTIM if invitation else None,
    )
    comm = exchange.communicator
    x = torch.zeros(TOKENS, HIDDEN, dtype=torch.bfloat16, device=exchange.device)
    ids = torch.zeros(TOKENS, TOP_K, dtype=torch.int64, device=exchange.device)
    if invitation:
        exchange.regroup()

    def run() -> torch.Tensor:
        return layer(exchange, x, ids)

    step = captured(run) if x.is_cuda else run
    replacement, steps, served_at = None, 0, 0.0
    while comm.epoch < 2 or steps < STEPS_WHEN_WHOLE_AGAIN:
        serve_one_batch(exchange, step, x, ids)
        if comm.rank == VICTIM + 1 and comm.epoch and not steps:
            event = "took a replacement" if comm.epoch == 2 else f"left out rank {VICTIM}"
            print(f"The ranks {event}, {time.monotonic() - served_at:.3f} s between two batches.")
            if comm.epoch == 1:
                replacement = start_rank(comm.invite())
        steps, served_at = steps + 1, time.monotonic()
        try:
            newcomers = sum(count[0] for count in comm.allgather(bytes([comm.applicants()])))
        except warpbell.PeerError:
            newcomers = None
        if (comm.epoch, comm.rank, steps) == (0, VICTIM, LAST_STEP_OF_VICTIM):
            os.kill(os.getpid(), signal.SIGKILL)
        if newcomers != 0:
            exchange.regroup(newcomers or 0)
            steps = 0

    if exchange.masked_ranks():
        raise SystemExit("FAILED: a rank is still masked")
    comm.barrier()
    exchange.close()
    if replacement and replacement.wait() != 0:
        raise SystemExit("FAILED: the replacement did")
    if replacement:
        print(f"Every sum was right on {comm.nranks} {exchange.device.type} ranks.")


def start_rank(invitation: bytes = b"") -> "subprocess.Popen[bytes]":
    """An invitation is a secret, so it goes through a pipe."""
    child = subprocess.Popen([sys.executable, __file__, "--rank"], stdin=subprocess.PIPE)
    assert child.stdin
    with child.stdin:
        child.stdin.write(invitation)
    return child


if __name__ == "__main__":
    if "--rank" in sys.argv:
        serve(sys.stdin.buffer.read() or None)
    else:
        sys.exit(start_rank().wait() not in (0, -signal.SIGKILL))
