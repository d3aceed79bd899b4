"""A whole mixture-of-experts layer on Warpbell, checked against plain PyTorch.

    torchrun --standalone --nproc-per-node 2 examples/moe_layer.py

Ranks take a GPU each, share one if there are too few, and run on the CPU if there is none. On a
GPU the layer also runs from a CUDA graph. With DeepEP, only the import would differ.
"""

import os
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.nn.functional import silu
from warpbell import deep_ep

EXPERTS_PER_RANK, TOP_K, HIDDEN, INNER, MAX_TOKENS = 4, 3, 512, 256, 32


@dataclass
class Weights:
    router: torch.Tensor  # [hidden, experts]
    up: torch.Tensor  # [experts, hidden, inner]
    down: torch.Tensor  # [experts, inner, hidden]


def random(seed: int, device: torch.device, *shape: int) -> torch.Tensor:
    """The same on every rank."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(
        device, torch.bfloat16
    )


def route(x: torch.Tensor, weights: Weights) -> tuple[torch.Tensor, torch.Tensor]:
    scores, choices = (x.float() @ weights.router.float()).topk(TOP_K)
    return choices, scores.softmax(dim=-1)


def layer(buffer: deep_ep.Buffer, x: torch.Tensor, weights: Weights, fp8: bool) -> torch.Tensor:
    """Every shape is fixed and nothing waits on the host, so a graph can capture it."""
    choices, shares = route(x, weights)
    rows, _, handle, _, _ = buffer.low_latency_dispatch(
        x, choices, MAX_TOKENS, len(weights.up), use_fp8=fp8
    )
    if fp8:
        values, scales = rows
        rows = (values.float() * scales.repeat_interleave(128, dim=-1)).bfloat16()
    # Rows past an expert's count hold anything; the combine never reads their results.
    own = slice(buffer.rank * EXPERTS_PER_RANK, (buffer.rank + 1) * EXPERTS_PER_RANK)
    results = silu(rows @ weights.up[own]) @ weights.down[own]
    return buffer.low_latency_combine(results, choices, shares, handle)[0]


def plain_layer(x: torch.Tensor, weights: Weights) -> torch.Tensor:
    choices, shares = route(x, weights)
    every_expert = silu(x.float() @ weights.up.float()) @ weights.down.float()
    chosen = every_expert[choices, torch.arange(len(x), device=x.device)[:, None]]
    return (chosen * shares[..., None]).sum(dim=1)


def compare(how: str, got: torch.Tensor, x: torch.Tensor, weights: Weights, fp8: bool) -> None:
    """Token by token, so that one wrong row cannot hide."""
    wanted = plain_layer(x, weights)
    error = ((got.float() - wanted).norm(dim=1) / wanted.norm(dim=1)).max().item()
    report = f"rank {dist.get_rank()}, {how}, {'FP8' if fp8 else 'BF16'}: largest error {error:.4f}"
    if not error < (0.06 if fp8 else 0.01):
        raise SystemExit(f"FAILED: {report}")
    if dist.get_rank() == 0:
        print(report)


def main() -> None:
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    experts = ranks * EXPERTS_PER_RANK
    weights = Weights(
        random(1, device, HIDDEN, experts) / HIDDEN**0.5,
        random(2, device, experts, HIDDEN, INNER) / HIDDEN**0.5,
        random(3, device, experts, INNER, HIDDEN) / INNER**0.5,
    )
    size = deep_ep.Buffer.get_low_latency_rdma_size_hint(MAX_TOKENS, HIDDEN, ranks, experts)
    buffer = deep_ep.Buffer(
        dist.group.WORLD, num_rdma_bytes=size, low_latency_mode=True, explicitly_destroy=True
    )

    for fp8 in (False, True):
        x = random(100 + rank, device, MAX_TOKENS - rank % MAX_TOKENS, HIDDEN)
        compare("eager", layer(buffer, x, weights, fp8), x, weights, fp8)
        if device.type == "cuda":
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                out = layer(buffer, x, weights, fp8)
            for replay in range(1, 4):
                x.copy_(random(1000 * replay + rank, device, *x.shape))
                graph.replay()
                compare(f"replay {replay}", out, x, weights, fp8)

    buffer.check()
    dist.barrier()
    buffer.destroy()
    dist.destroy_process_group()
    if rank == 0:
        print(f"The layer matches plain PyTorch on {ranks} {device.type} ranks.")


if __name__ == "__main__":
    main()
