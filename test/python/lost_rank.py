"""Rank 0 dies or hangs, and the others go on with their buffer and graph by vLLM's steps."""

import os
import sys
import tempfile

import pytest
import torch
import torch.distributed as dist
import warpbell
from warpbell import deep_ep

RANKS, DEAD = 3, 0


def serve(rank, path, fate):
    store = dist.FileStore(path, RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    size = deep_ep.Buffer.get_low_latency_rdma_size_hint(4, 128, RANKS, RANKS)
    buffer = deep_ep.Buffer(dist.group.WORLD, 0, size, low_latency_mode=True, enable_shrink=True)
    strict = deep_ep.Buffer(dist.group.WORLD, 0, size, low_latency_mode=True)
    buffer.timeout_seconds = 3
    x = torch.ones(1, 128, dtype=torch.bfloat16, device=device)
    choices, weights = torch.arange(RANKS, device=device)[None], torch.ones(1, RANKS, device=device)
    out, mask = torch.empty_like(x), torch.zeros(RANKS, dtype=torch.int32, device=device)

    def layer(bound=4):
        rows, _, handle, _, _ = buffer.low_latency_dispatch(x, choices, bound, RANKS, use_fp8=False)
        buffer.low_latency_combine(rows, choices, weights, handle, out=out)

    def meet(name):
        store.set(f"{name} {rank}", "")
        store.wait([f"{name} {other}" for other in range(RANKS) if other != DEAD])

    step = layer
    if device == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            layer()
        step = graph.replay
    dist.barrier()
    step()
    assert out[0, 0] == RANKS
    dist.barrier()
    if rank == DEAD:
        if fate == "hangs":
            meet("ended")
        os._exit(0)
    buffer.communicator.set_timeouts(timeout_ms=2000)  # how long a hung rank is waited for
    step()
    buffer.low_latency_query_mask_buffer(mask)
    assert mask.tolist() == [1, 0, 0]
    buffer.low_latency_dispatch(x, choices, 4, RANKS, return_recv_hook=True)  # a step given up
    meet("stepped")

    buffer.get_local_buffer_tensor(dtype=torch.int8, use_rdma_buffer=True).zero_()
    buffer.low_latency_clean_mask_buffer()
    meet("cleaned")
    buffer.low_latency_update_mask_buffer(DEAD, True)
    layer(bound=2)  # a shape that no rank has used
    assert out[0, 0] == RANKS - 1
    for _ in range(3):
        out.zero_()
        step()
        assert out[0, 0] == RANKS - 1
    meet("recovered")

    if fate == "dies":
        with pytest.raises(warpbell.PeerError, match="to go on without its experts, mask it"):
            strict.low_latency_clean_mask_buffer()
        buffer.low_latency_update_mask_buffer(RANKS - rank, True)
        with pytest.raises(warpbell.PeerError, match=f"rank {RANKS - rank} is alive but masked"):
            buffer.low_latency_clean_mask_buffer()
    meet("ended")
    os._exit(0)  # the process group cannot end well without its rank


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            serve, (f"{folder}/store", sys.argv[1]), nprocs=RANKS, start_method="fork"
        )
