"""Rank 0 replays a layer that meets an error. A trap ends its CUDA context: hence its own job."""

import os
import sys
import tempfile

import torch
import torch.distributed as dist
from warpbell import deep_ep


def replay(rank, store, mode):
    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
    buffer = deep_ep.Buffer(dist.group.WORLD, low_latency_mode=True, enable_shrink=mode == "shrink")
    x = torch.ones(1, 128, dtype=torch.bfloat16, device="cuda")
    choices, weights = torch.tensor([[0, 1]]).cuda(), torch.full((1, 2), 0.5).cuda()

    def layer():
        rows, _, handle, _, _ = buffer.low_latency_dispatch(x, choices, 4, 2, use_fp8=False)
        return buffer.low_latency_combine(rows, choices, weights, handle)[0]

    assert layer()[0, 0] == 1
    buffer.timeout_seconds = 2
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layer()
    dist.barrier()
    graph.replay()
    assert out[0, 0] == 1
    dist.barrier()
    if rank == 0:
        choices[0, 1] = 7 if mode == "bad id" else 1
        try:
            graph.replay()
            print(f"the sum is {out[0, 0].item()}", flush=True)
        except RuntimeError:
            print("the stream failed", flush=True)
    dist.barrier()
    os._exit(0)  # nothing on the GPU can be freed any more


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(replay, (f"{folder}/store", sys.argv[1]), nprocs=2)
