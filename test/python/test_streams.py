"""A buffer's kernels run one after another among streams and graphs, and wait for nothing else."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import warpbell
from low_latency import Batch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

SHORT, LONG = 100_000_000, 3_000_000_000  # clock cycles


def layer(batch):
    rows, _, handle, _, hook = batch.dispatch(return_recv_hook=True)
    hook()
    return batch.combine(rows, handle)[0]


def prepare(way, work):
    """Gives a function that does `work` on the current stream."""
    work()  # a kernel's first launch may wait for the whole GPU
    if way == "eager":
        return work
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = work()

    def replay():
        graph.replay()
        return out

    return replay


@pytest.mark.parametrize("second_way", ["eager", "replay"])
@pytest.mark.parametrize("first_way", ["eager", "replay"])
def test_calls_follow_the_last_one_and_not_its_stream(buffer, device, first_way, second_way):
    early, late = Batch(buffer, device), Batch(buffer, device, seed=1)

    def slow_layers():
        layer(early)
        torch.cuda._sleep(SHORT)
        return layer(early)

    first, second = prepare(first_way, slow_layers), prepare(second_way, lambda: layer(late))
    busy, other = torch.cuda.Stream(), torch.cuda.Stream()
    for cycles in (1, LONG):
        early.x.add_(1)
        torch.cuda.synchronize()
        with torch.cuda.stream(busy):
            first_out = first()
            torch.cuda._sleep(cycles)
        with torch.cuda.stream(other):
            second_out = second()
            seen = first_out.clone()
        other.synchronize()
        waited = busy.query()
        early.check_sums(seen)
        late.check_sums(second_out)
    assert not waited
    buffer.check()


def test_a_call_follows_a_replay_on_another_stream_than_its_own_last(buffer, device):
    batch, other = Batch(buffer, device), torch.cuda.Stream()
    replay = prepare("replay", lambda: torch.cuda._sleep(SHORT) or layer(batch))
    for _ in range(2):
        batch.x.add_(1)
        layer(batch)
        torch.cuda.synchronize()
        with torch.cuda.stream(other):
            out = replay()
        layer(batch)
        batch.check_sums(out.clone())


def test_calls_on_two_streams_of_a_graph_take_turns(buffer, device):
    early, late, branch = Batch(buffer, device), Batch(buffer, device, seed=1), torch.cuda.Stream()

    def forked():
        branch.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(branch):
            torch.cuda._sleep(SHORT)
            out = layer(early)
        layer(late)
        seen = out.clone()
        torch.cuda.current_stream().wait_stream(branch)
        return seen, out

    replay = prepare("replay", forked)
    for _ in range(2):
        early.x.add_(1)
        early.check_sums(replay()[0])


def test_a_captured_calls_stream_waits_for_a_hook_on_another_stream(buffer, device):
    batch, branch = Batch(buffer, device), torch.cuda.Stream()

    def hooked():
        rows, _, handle, _, _ = batch.dispatch()
        out, _, hook = batch.combine(rows, handle, return_recv_hook=True)
        branch.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(branch):
            torch.cuda._sleep(SHORT)
            hook()
        return out.clone()

    replay = prepare("replay", hooked)
    for _ in range(2):
        batch.x.add_(1)
        batch.check_sums(replay())


def test_a_refused_call_leaves_a_capture_usable(buffer, device):
    batch = Batch(buffer, device)
    too_many = batch.x.repeat(2, 1), batch.choices.repeat(2, 1), len(batch.x), batch.experts

    def refused_first():
        with pytest.raises(warpbell.ArgumentError, match="but max_tokens is"):
            buffer.low_latency_dispatch(*too_many)
        return layer(batch)

    replay = prepare("replay", refused_first)
    batch.x.add_(1)
    batch.check_sums(replay())


def test_a_graph_may_allocate_memory(buffer, device):
    """As PyTorch's cudaMallocAsync backend and cuBLAS do. It can then lose no edge."""
    batch, other, driver = Batch(buffer, device), torch.cuda.Stream(), ctypes.CDLL("libcuda.so.1")

    def allocating():
        stream, memory = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream), ctypes.c_uint64()
        assert not driver.cuMemAllocAsync(ctypes.byref(memory), ctypes.c_size_t(256), stream)
        assert not driver.cuMemFreeAsync(memory, stream)
        layer(batch)
        torch.cuda._sleep(SHORT)
        return layer(batch)

    replay = prepare("replay", allocating)
    for _ in range(2):
        batch.x.add_(1)
        torch.cuda.synchronize()
        with torch.cuda.stream(other):
            out = replay()
        layer(batch)
        batch.check_sums(out.clone())


def test_a_new_threads_first_call_follows_a_replay(buffer, device):
    batch, other = Batch(buffer, device), torch.cuda.Stream()
    replay = prepare("replay", lambda: torch.cuda._sleep(SHORT) or layer(batch))
    for _ in range(2):
        batch.x.add_(1)
        hook = batch.dispatch(return_recv_hook=True)[4]
        with ThreadPoolExecutor(1) as thread:
            thread.submit(hook).result()
        with torch.cuda.stream(other):
            out = replay()
        with ThreadPoolExecutor(1) as thread:
            thread.submit(batch.dispatch).result()
        batch.check_sums(out.clone())
