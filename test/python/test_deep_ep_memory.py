"""When the low-latency mode allocates and frees."""

import weakref

import pytest
import torch
import torch.distributed as dist
import warpbell
from low_latency import HIDDEN, TOKENS, Batch, make_buffer
from warpbell import deep_ep
from warpbell._native import moe_lib
from warpbell.moe import member


@pytest.mark.parametrize("destroyed", [False, True])
def test_a_buffer_gives_each_wb_moe_back(group, device, finish, monkeypatch, destroyed):
    abandon, freed = moe_lib.wb_moe_abandon, []
    monkeypatch.setattr(moe_lib, "wb_moe_abandon", lambda moe: (freed.append(moe), abandon(moe)))
    buffer = make_buffer(group)
    batch = Batch(buffer, device)
    handle = batch.dispatch()[2]
    buffer.low_latency_dispatch(batch.x, batch.choices, TOKENS + 1, batch.experts)
    finish()
    dist.barrier()
    assert not freed
    if destroyed:
        buffer.destroy()
    else:
        del buffer, batch, handle
    assert len(set(freed)) == len(freed) == 2


def count_calls(monkeypatch, name):
    call, calls = getattr(moe_lib, name), []
    monkeypatch.setattr(moe_lib, name, lambda *given: (calls.append(name), call(*given))[1])
    return calls


def check_shape(buffer, batch, max_tokens, hidden, experts):
    x, weights = batch.x[:max_tokens, :hidden].contiguous(), batch.weights[:max_tokens] * 0 + 1
    choices = batch.choices[:max_tokens].clamp(max=experts - 1)[:, :1].contiguous()
    rows, _, handle, _, _ = buffer.low_latency_dispatch(
        x, choices, max_tokens, experts, use_fp8=False
    )
    out, _, _ = buffer.low_latency_combine(rows, choices, weights[:, :1].contiguous(), handle)
    assert torch.equal(out, x * (choices >= 0))


def test_shapes_that_fit_the_size_hint_allocate_nothing(buffer, device, monkeypatch):
    batch, created = Batch(buffer, device), count_calls(monkeypatch, "wb_moe_create")
    for shape in [(TOKENS, HIDDEN, batch.experts), (5, 128, buffer.group_size), (1, 8, 64)]:
        check_shape(buffer, batch, *shape)
    assert not created


@pytest.mark.parametrize("tokens", [1, 100, 128, 200, 1024, 1025])
@pytest.mark.parametrize("ranks", [2, 8, 64])
def test_a_size_hint_covers_its_shape(tokens, ranks):
    hint = deep_ep.Buffer.get_low_latency_rdma_size_hint(tokens, 7168, ranks, 256)
    assert deep_ep.exchange.limits_within(hint, ranks).cover(tokens, 7168)


@pytest.mark.parametrize("used", [False, True])
def test_a_small_buffer_grows_and_frees_what_it_outgrows(buffer, device, monkeypatch, used):
    batch, destroyed = Batch(buffer, device), count_calls(monkeypatch, "wb_moe_destroy")
    for max_tokens in [TOKENS] * used + [2 * TOKENS, 4 * TOKENS, TOKENS]:
        check_shape(buffer, batch, max_tokens, HIDDEN, batch.experts)
    assert len(destroyed) == 2


def test_handles_and_graphs_outlast_a_buffers_growth(buffer, device):
    batch = Batch(buffer, device)
    rows, _, handle, _, _ = batch.dispatch()
    check_shape(buffer, batch, 2 * TOKENS, HIDDEN, batch.experts)
    out, _, hook = batch.combine(rows, handle, return_recv_hook=True)
    del handle
    check_shape(buffer, batch, 3 * TOKENS, HIDDEN, batch.experts)
    hook()
    batch.check_sums(out)
    del hook
    if device.type == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            rows, _, handle, _, _ = batch.dispatch()
            out, _, _ = batch.combine(rows, handle)
        del handle
        check_shape(buffer, batch, 4 * TOKENS, HIDDEN, batch.experts)
        graph.replay()
        batch.check_sums(out)


def test_a_dropped_buffer_waits_for_its_kernels_before_its_memory_goes(group, device, monkeypatch):
    wait, memory_was_there = member._wait_for_kernels, []

    def watched_wait(*arguments):
        wait(*arguments)
        memory_was_there.append(resources() is not None)

    monkeypatch.setattr(member, "_wait_for_kernels", watched_wait)
    buffer = make_buffer(group)
    resources = weakref.ref(buffer.communicator._resources)
    Batch(buffer, device).dispatch()
    dist.barrier()
    del buffer
    assert memory_was_there == [True]
    assert resources() is None


def test_a_hook_that_outlives_its_buffer_is_refused(group, device):
    buffer = make_buffer(group)
    hook = Batch(buffer, device).dispatch(return_recv_hook=True)[4]
    dist.barrier()
    buffer.destroy()
    with pytest.raises(warpbell.ArgumentError):
        hook()


@pytest.mark.parametrize("dispatched", [False, True])
@pytest.mark.parametrize("destroyed", [False, True])
def test_a_call_after_the_communicator_has_gone_raises(
    group, device, finish, dispatched, destroyed
):
    buffer = make_buffer(group)
    batch = Batch(buffer, device)
    status = torch.zeros(buffer.group_size, dtype=torch.int32, device=device)
    calls = [
        batch.dispatch,
        buffer.check,
        lambda: buffer.low_latency_query_mask_buffer(status),
        lambda: buffer.low_latency_update_mask_buffer(0, False),
        lambda: buffer.low_latency_update_mask_buffer(0, True),
        buffer.low_latency_clean_mask_buffer,
    ]
    if dispatched:
        rows, _, handle, _, _ = batch.dispatch()
        calls.append(lambda: batch.combine(rows, handle))
    finish()
    dist.barrier()
    (buffer.destroy if destroyed else buffer.communicator.close)()
    for call in calls:
        with pytest.raises(warpbell.ArgumentError, match="the communicator is closed"):
            call()
