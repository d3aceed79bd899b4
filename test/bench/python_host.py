"""The host's time for a decode layer through warpbell.deep_ep, and a graph's time for the same.

    PYTHONPATH=lib/python python3 test/bench/python_host.py

One rank is enough, since the host does not wait for the others. Each sample is a burst of layers,
short enough that the launch queue never fills, and the GPU is idle before it. `--cpu` runs a tiny
shape on a CPU rank, for profiling: its times include the kernels.
"""

import argparse
import os
import statistics
import sys
import time

import torch
from warpbell import deep_ep

BURST, SAMPLES, GRAPH_LAYERS = 20, 200, 60


class Alone:
    """A group of one rank, as mpi4py would give it."""

    def Get_rank(self):
        return 0

    def Get_size(self):
        return 1

    def allgather(self, mine):
        return [mine]


class Layer:
    def __init__(self, device, tokens, bound, hidden, experts, top_k):
        size = deep_ep.Buffer.get_low_latency_rdma_size_hint(bound, hidden, 1, experts)
        self.buffer = deep_ep.Buffer(Alone(), 0, size, low_latency_mode=True)
        self.bound, self.experts = bound, experts
        self.x = torch.randn(tokens, hidden, device=device).bfloat16()
        self.choices = torch.rand(tokens, experts, device=device).topk(top_k).indices
        self.weights = torch.rand(tokens, top_k, device=device)
        # As if each expert gave its rows back unchanged.
        self.results = self.buffer.low_latency_dispatch(
            self.x, self.choices, bound, experts, use_fp8=False
        )[0]

    def run(self, hooks):
        rows, counts, handle, _, hook = self.buffer.low_latency_dispatch(
            self.x, self.choices, self.bound, self.experts, return_recv_hook=hooks
        )
        if hooks:
            hook()
        out, _, hook = self.buffer.low_latency_combine(
            self.results, self.choices, self.weights, handle, return_recv_hook=hooks
        )
        if hooks:
            hook()
        return rows, counts, out

    def check(self, rows, counts, out):
        self.buffer.check()
        assert torch.equal(counts.long(), self.choices.flatten().bincount(minlength=self.experts))
        used = torch.arange(self.bound, device=counts.device) < counts[:, None]
        values = rows[0].float()[used] * rows[1][used].repeat_interleave(128, dim=1)
        torch.testing.assert_close(values, self.results[used].float(), rtol=1 / 16, atol=1e-3)
        torch.testing.assert_close(out, (self.x * self.weights.sum(1, keepdim=True)).bfloat16())


def report(name, layer, step, steps, layers, wait):
    """Prints the microseconds for a layer. `step` runs that many `layers`."""
    samples = []
    for _ in range(SAMPLES):
        wait()
        start = time.perf_counter()
        for _ in range(steps):
            results = step()
        samples.append((time.perf_counter() - start) * 1e6 / (steps * layers))
    layer.check(*results)
    low, *_, high = statistics.quantiles(samples, n=10)
    print(f"{name:<44}{statistics.median(samples):8.1f}{low:8.1f}{high:8.1f}")


def report_gpu(layer):
    def with_hooks(name):
        report(name, layer, lambda: layer.run(True), BURST, 1, torch.cuda.synchronize)

    with_hooks("Host, with hooks")
    report("Host, without hooks", layer, lambda: layer.run(False), BURST, 1, torch.cuda.synchronize)
    with torch.cuda.stream(torch.cuda.Stream()):
        with_hooks("Host, with hooks, on another stream")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(GRAPH_LAYERS):
            results = layer.run(True)

    def replay():
        graph.replay()
        torch.cuda.synchronize()
        return results

    with_hooks("Host, with hooks, once a graph exists")
    name = f"A replay of {GRAPH_LAYERS} layers, until it has ended"
    report(name, layer, replay, 1, GRAPH_LAYERS, torch.cuda.synchronize)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cpu", action="store_true", help="a tiny shape on a CPU rank")
    if parser.parse_args().cpu:
        os.environ["WB_DEVICE"] = "cpu"
        device, name, shape = "cpu", "A CPU rank", (1, 1, 128, 1, 1)
    elif torch.cuda.is_available():
        device, name, shape = "cuda", torch.cuda.get_device_name(), (16, 128, 7168, 32, 8)
    else:
        print("Skipped: there is no GPU.")
        sys.exit()
    layer = Layer(device, *shape)
    print(f"{name}, PyTorch {torch.__version__}. FP8 dispatch and combine on one rank:")
    print("{} tokens of at most {}, hidden {}, {} experts, top-{}.\n".format(*shape))
    print(f"{'Microseconds for a layer':<44}{'median':>8}{'10%':>8}{'90%':>8}")
    if device == "cuda":
        report_gpu(layer)
    else:
        report("With hooks", layer, lambda: layer.run(True), BURST, 1, lambda: None)
    layer.buffer.destroy()


if __name__ == "__main__":
    main()
