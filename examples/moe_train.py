"""Trains a small mixture of experts on Warpbell, with its gradients checked against plain PyTorch.

    torchrun --standalone --nproc-per-node 4 examples/moe_train.py [--compile]

Each rank has its own tokens, its share of the experts and a copy of the router. Ranks take a GPU
each, share one if there are too few, and run on the CPU if there is none.
"""

import argparse
import os
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.nn.functional import silu
from warpbell.moe import Exchange

EXPERTS_PER_RANK, TOP_K, HIDDEN, INNER, TOKENS, STEPS = 2, 2, 64, 128, 48, 30
TOLERANCE = 0.02  # BF16 rounds by up to 0.004, several times each way


class Weights(NamedTuple):
    router: torch.Tensor  # [experts, hidden]
    up: torch.Tensor  # [experts, hidden, inner]
    down: torch.Tensor  # [experts, inner, hidden]


def route(x: torch.Tensor, weights: Weights) -> tuple[torch.Tensor, torch.Tensor]:
    scores, choices = (x.float() @ weights.router.T).topk(TOP_K)
    return choices, scores.softmax(dim=-1)


def layer(exchange: Exchange, x: torch.Tensor, weights: Weights) -> torch.Tensor:
    """Padding gives every expert as many rows, so shapes are fixed and one product serves all."""
    got = exchange.dispatch(x, *route(x, weights), layout="padded")
    rows = got.rows.view(EXPERTS_PER_RANK, -1, HIDDEN)
    results = silu(rows @ weights.up.bfloat16()) @ weights.down.bfloat16()
    weighted = results.view(-1, HIDDEN) * got.weights[:, None]
    return exchange.combine(weighted.bfloat16(), got.routes)


def plain_layer(x: torch.Tensor, weights: Weights) -> torch.Tensor:
    """All experts in one process, in FP32."""
    choices, shares = route(x, weights)
    every_expert = silu(x @ weights.up) @ weights.down
    chosen = every_expert[choices, torch.arange(len(x), device=x.device)[:, None]]
    return (chosen * shares[..., None]).sum(dim=1)


def loss_of(out: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """These tokens' part of the mean over all ranks' tokens."""
    return (out.float() - target).square().sum() / (dist.get_world_size() * TOKENS * HIDDEN)


def leaf(values: torch.Tensor) -> torch.Tensor:
    return values.detach().clone().requires_grad_()


def compare(name: str, got: torch.Tensor | None, wanted: torch.Tensor) -> None:
    """Token by token or expert by expert, so that a wrong one cannot hide."""
    assert got is not None
    error = ((got - wanted).flatten(1).norm(dim=1) / wanted.flatten(1).norm(dim=1)).max().item()
    report = f"rank {dist.get_rank()}, gradient of {name}: largest error {error:.4f}"
    if not error < TOLERANCE:
        raise SystemExit(f"FAILED: {report}")
    if dist.get_rank() == 0:
        print(report)


def train(forward: Callable[[torch.Tensor, Weights], torch.Tensor], device: torch.device) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    experts = ranks * EXPERTS_PER_RANK
    own_tokens = slice(rank * TOKENS, (rank + 1) * TOKENS)
    own_experts = slice(rank * EXPERTS_PER_RANK, (rank + 1) * EXPERTS_PER_RANK)

    torch.manual_seed(0)  # every rank draws the same whole problem
    all_x = leaf(torch.randn(ranks * TOKENS, HIDDEN).bfloat16().float().to(device))
    all_targets = all_x.detach().flip(1).tanh()
    whole = Weights(
        leaf(torch.randn(experts, HIDDEN).to(device) / HIDDEN**0.5),
        leaf(torch.randn(experts, HIDDEN, INNER).to(device) / HIDDEN**0.5),
        leaf(torch.randn(experts, INNER, HIDDEN).to(device) / INNER**0.5),
    )
    wanted_x, *wanted = torch.autograd.grad(
        loss_of(plain_layer(all_x, whole), all_targets), (all_x, *whole)
    )
    gradients = Weights(*wanted)

    x = leaf(all_x[own_tokens].bfloat16())
    weights = Weights(
        leaf(whole.router), leaf(whole.up[own_experts]), leaf(whole.down[own_experts])
    )
    optimizer = torch.optim.Adam(weights, lr=0.01)
    losses = []
    for step in range(STEPS):
        optimizer.zero_grad()
        loss = loss_of(forward(x, weights), all_targets[own_tokens])
        loss.backward()
        assert weights.router.grad is not None
        # An expert's gradient already covers every rank's tokens; the router's does not.
        dist.all_reduce(weights.router.grad)
        if step == 0:
            compare("the input", x.grad, wanted_x[own_tokens])
            compare("the router", weights.router.grad, gradients.router)
            compare("the experts' first layer", weights.up.grad, gradients.up[own_experts])
            compare("the experts' second layer", weights.down.grad, gradients.down[own_experts])
        optimizer.step()
        losses.append(loss.detach())

    totals = torch.stack(losses).cpu()
    dist.all_reduce(totals)
    report = f"the loss went from {totals[0]:.4f} to {totals[-1]:.4f} in {STEPS} steps"
    if not totals[-1] < totals[0] / 10:
        raise SystemExit(f"FAILED: {report}")
    if rank == 0:
        print(f"On {ranks} {device.type} ranks, {report}.")


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a small mixture of experts.")
    parser.add_argument("--compile", action="store_true", help="run the layer under torch.compile")
    arguments = parser.parse_args()

    dist.init_process_group("gloo")
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    experts = dist.get_world_size() * EXPERTS_PER_RANK
    exchange = Exchange(
        dist.group.WORLD, experts=experts, top_k=TOP_K, hidden=HIDDEN, max_tokens=TOKENS
    )
    forward = layer
    if arguments.compile:
        # For the CPU, Inductor would spend far longer in a C++ compiler than the training takes.
        backend = "inductor" if exchange.device.type == "cuda" else "aot_eager"
        forward = torch.compile(layer, fullgraph=True, backend=backend)

    train(partial(forward, exchange), exchange.device)

    exchange.check()
    dist.barrier()
    exchange.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
