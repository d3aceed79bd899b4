import inspect
import subprocess
import sys
import time
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import warpbell
from warpbell import deep_ep
from warpbell._native import moe_lib
from warpbell.moe import member

TOKENS, HIDDEN, TOP_K, LOCAL_EXPERTS = 12, 1024, 3, 3


class Batch:
    """Every rank's tokens, so that each can work out what it must get."""

    def __init__(self, buffer, device, seed=0, top_k=TOP_K):
        generator = torch.Generator().manual_seed(seed)
        self.buffer, self.rank, self.experts = (
            buffer,
            buffer.rank,
            LOCAL_EXPERTS * buffer.group_size,
        )
        self.all_x, self.all_choices = [], []
        for rank in range(buffer.group_size):
            tokens = (TOKENS - 5 * rank * seed) % (TOKENS + 1)
            choices = torch.rand(tokens, self.experts, generator=generator).topk(top_k).indices
            choices[1::4, 0] = -1
            self.all_x.append(
                torch.randn(tokens, HIDDEN, generator=generator).to(device, torch.bfloat16)
            )
            self.all_choices.append(choices.to(device))
        self.x, self.choices = self.all_x[self.rank], self.all_choices[self.rank]
        self.weights = torch.rand(self.choices.shape, generator=generator).to(device)
        own = torch.arange(LOCAL_EXPERTS, device=device) + self.rank * LOCAL_EXPERTS
        self.gains = (own + 1).bfloat16()[:, None, None]

    def dispatch(self, use_fp8=False, **options):
        return self.buffer.low_latency_dispatch(
            self.x, self.choices, TOKENS, self.experts, use_fp8=use_fp8, **options
        )

    def combine(self, rows, handle, **options):
        """Expert e multiplies by e + 1."""
        return self.buffer.low_latency_combine(
            rows * self.gains, self.choices, self.weights, handle, **options
        )

    def check_rows(self, rows, count, handle, tolerance=0.0):
        src_info, layout_range, *shape = handle
        assert shape == [TOKENS, HIDDEN, self.experts]
        assert rows.shape == (LOCAL_EXPERTS, TOKENS * len(self.all_x), HIDDEN)
        for local in range(LOCAL_EXPERTS):
            first = 0
            for source, (x, choices) in enumerate(zip(self.all_x, self.all_choices, strict=True)):
                tokens = (choices == self.rank * LOCAL_EXPERTS + local).nonzero()[:, 0]
                span = slice(first, first + len(tokens))
                assert layout_range[local, source] == first << 32 | len(tokens)
                assert src_info[local, span].tolist() == tokens.tolist()
                torch.testing.assert_close(
                    rows[local, span].float(),
                    x[tokens].float(),
                    rtol=tolerance,
                    atol=tolerance / 100,
                )
                first += len(tokens)
            assert count[local] == first

    def check_sums(self, out, choices=None):
        choices = self.choices if choices is None else choices
        results = (self.x[:, None] * (choices + 1).bfloat16()[..., None]).float()
        torch.testing.assert_close(out, (results * self.weights[..., None]).sum(dim=1).bfloat16())


def make_buffer(group, **options):
    size = deep_ep.Buffer.get_low_latency_rdma_size_hint(
        TOKENS, HIDDEN, group.size(), LOCAL_EXPERTS * group.size()
    )
    return deep_ep.Buffer(
        group,
        0,
        size,
        low_latency_mode=True,
        num_qps_per_rank=LOCAL_EXPERTS,
        explicitly_destroy=True,
        **options,
    )


@pytest.fixture
def buffer(request, group, finish):
    made = make_buffer(group, **getattr(request, "param", {}))
    made.timeout_seconds = 20
    yield made
    finish()
    dist.barrier()
    made.destroy()


def with_buffer(*options):
    return pytest.mark.parametrize("buffer", options, indirect=True, ids=str)


def test_the_signatures_are_deep_eps():
    def arguments(function):
        found = inspect.signature(function).parameters.values()
        return " ".join(p.name if p.default is p.empty else f"{p.name}={p.default}" for p in found)

    assert arguments(deep_ep.Buffer) == (
        "group num_nvl_bytes=0 num_rdma_bytes=0 low_latency_mode=False num_qps_per_rank=24 "
        "allow_nvlink_for_low_latency_mode=True allow_mnnvl=False explicitly_destroy=False "
        "enable_shrink=False comm=None use_fabric=None"
    )
    assert arguments(deep_ep.Buffer.low_latency_dispatch) == (
        "self x topk_idx num_max_dispatch_tokens_per_rank num_experts "
        "cumulative_local_expert_recv_stats=None dispatch_wait_recv_cost_stats=None use_fp8=True "
        "round_scale=False use_ue8m0=False async_finish=False return_recv_hook=False "
        "use_nvfp4=False x_global_scale=None"
    )
    assert arguments(deep_ep.Buffer.low_latency_combine) == (
        "self x topk_idx topk_weights handle use_logfmt=False zero_copy=False async_finish=False "
        "return_recv_hook=False out=None combine_wait_recv_cost_stats=None overlap=False "
        "packed_recv_count=None comp_signal=None block_m=0 threshold=0 num_sms=0 src_signals=None "
        "src_signal_expect_value=0"
    )


@with_buffer({}, {"allow_nvlink_for_low_latency_mode": False})
def test_rows_and_sums_for_changing_batches_and_top_k(buffer, device):
    for seed, top_k in [(0, 3), (1, 2), (5, 3), (2, 5)]:  # with seed 5 rank 1 has no token
        batch = Batch(buffer, device, seed, top_k)
        rows, count, handle, event, hook = batch.dispatch()
        assert (event.event, hook) == (None, None)
        batch.check_rows(rows, count, handle)
        for _ in range(2):  # a handle serves again
            batch.check_sums(batch.combine(rows, handle)[0])
    buffer.check()


@pytest.mark.parametrize(
    ("round_scale", "use_ue8m0"), [(False, False), (True, False), (True, True)]
)
def test_fp8_scales_are_column_major(buffer, device, round_scale, use_ue8m0):
    batch = Batch(buffer, device)
    (values, scales), count, handle, _, _ = batch.dispatch(
        True, round_scale=round_scale, use_ue8m0=use_ue8m0
    )
    rows, groups = values.size(1), HIDDEN // (512 if use_ue8m0 else 128)
    assert (values.dtype, scales.dtype) == (
        torch.float8_e4m3fn,
        torch.int32 if use_ue8m0 else torch.float32,
    )
    assert (scales.shape, scales.stride()) == (
        (LOCAL_EXPERTS, rows, groups),
        (groups * rows, 1, rows),
    )
    if use_ue8m0:
        scales = (scales.contiguous().view(torch.uint8).int() << 23).view(torch.float32)
    assert bool((scales[0, : count[0]].log2().frac() == 0).all()) == round_scale
    batch.check_rows(values.float() * scales.repeat_interleave(128, dim=-1), count, handle, 1 / 16)


def test_hooks_keep_two_batches_in_flight(buffer, device):
    batches = [Batch(buffer, device, seed) for seed in (0, 1)]
    dispatched = [batch.dispatch(return_recv_hook=True) for batch in batches]
    with pytest.raises(warpbell.ArgumentError, match="still in flight"):
        batches[0].dispatch()
    combined = []
    for batch, (rows, count, handle, _, hook) in zip(batches, dispatched, strict=True):
        hook()
        batch.check_rows(rows, count, handle)
        out = torch.empty_like(batch.x)
        combined.append(batch.combine(rows, handle, out=out, return_recv_hook=True))
        assert combined[-1][0] is out
    for batch, (out, _, hook) in zip(batches, combined, strict=True):
        hook()
        batch.check_sums(out)


def test_events_order_asynchronous_calls(buffer, device):
    batch = Batch(buffer, device)
    batch.dispatch()
    time.sleep(0.1 * buffer.rank)  # so that rank 0 would read too early
    rows, count, handle, event, _ = batch.dispatch(async_finish=True)
    event.current_stream_wait()
    batch.check_rows(rows, count, handle)
    time.sleep(0.1 * buffer.rank)
    out, event, _ = batch.combine(rows, handle, async_finish=True)
    with event:
        deep_ep.Buffer.capture().current_stream_wait()
    batch.check_sums(out)


def test_zero_copy_sends_the_buffer_and_a_combine_may_drop_choices(buffer, device):
    batch = Batch(buffer, device)
    rows, _, handle, _, _ = batch.dispatch()
    fewer = batch.choices.clone()
    fewer[:, 1] = -1
    for choices in (batch.choices, fewer, batch.choices):
        buffer.get_next_low_latency_combine_buffer(handle).copy_(rows * batch.gains)
        out, _, _ = buffer.low_latency_combine(
            torch.zeros_like(rows), choices, batch.weights, handle, zero_copy=True
        )
        batch.check_sums(out, choices)


def test_statistics_add_up_and_point_at_the_slow_rank(buffer, device, finish):
    batch = Batch(buffer, device)
    counts = torch.zeros(LOCAL_EXPERTS, dtype=torch.int32, device=device)
    waits = torch.zeros(2, buffer.group_size, dtype=torch.int64, device=device)
    batch.dispatch(cumulative_local_expert_recv_stats=counts)
    finish()
    time.sleep(0.2 * (buffer.rank == 1))
    rows, count, handle, _, _ = batch.dispatch(
        cumulative_local_expert_recv_stats=counts, dispatch_wait_recv_cost_stats=waits[0]
    )
    finish()
    time.sleep(0.2 * (buffer.rank == 1))
    batch.combine(rows, handle, combine_wait_recv_cost_stats=waits[1])
    assert counts.tolist() == (2 * count).tolist()
    if buffer.rank == 0:
        assert (waits[:, 1] > waits[:, 0]).all()


@with_buffer({"enable_shrink": True})
def test_a_late_rank_is_masked_until_the_mask_is_cleaned(buffer, device, finish):
    batch = Batch(buffer, device)
    status = torch.ones(buffer.group_size, dtype=torch.int32, device=device)
    batch.dispatch()
    buffer.timeout_seconds = 0.5
    if buffer.rank != 1:
        rows, _, handle, _, _ = batch.dispatch()
        out, _, _ = batch.combine(rows, handle)
        batch.check_sums(out, batch.choices.masked_fill(batch.choices // LOCAL_EXPERTS == 1, -1))
        buffer.low_latency_query_mask_buffer(status)
        assert status.nonzero().tolist() == [[1]]
        with pytest.raises(NotImplementedError, match="clean_mask_buffer"):
            buffer.low_latency_update_mask_buffer(1, False)
    finish()
    dist.barrier()
    buffer.timeout_seconds = 20
    buffer.get_local_buffer_tensor(torch.int8, use_rdma_buffer=True).zero_()
    buffer.clean_low_latency_buffer(TOKENS, HIDDEN, batch.experts)
    buffer.low_latency_clean_mask_buffer()
    buffer.low_latency_query_mask_buffer(status)
    assert not status.any()
    rows, _, handle, _, _ = batch.dispatch()
    batch.check_sums(batch.combine(rows, handle)[0])


@with_buffer({}, {"enable_shrink": True})
@pytest.mark.parametrize("used_before", [False, True])
def test_the_caller_can_mask_ranks(buffer, device, used_before):
    batch = Batch(buffer, device)
    if used_before:
        batch.check_rows(*batch.dispatch()[:3])
        dist.barrier()
    for rank in set(range(buffer.group_size)) - {buffer.rank}:
        buffer.low_latency_update_mask_buffer(rank, True)
    rows, _, handle, _, _ = batch.dispatch()
    out, _, _ = batch.combine(rows, handle)
    batch.check_sums(
        out, batch.choices.masked_fill(batch.choices // LOCAL_EXPERTS != buffer.rank, -1)
    )


@with_buffer({}, {"allow_nvlink_for_low_latency_mode": False})
def test_without_shrinking_a_late_rank_gives_nan_and_every_later_call_raises(
    buffer, device, finish
):
    batch = Batch(buffer, device)
    other_shape = (batch.x, batch.choices, TOKENS + 1, batch.experts)
    buffer.low_latency_dispatch(*other_shape)
    hook = buffer.low_latency_dispatch(*other_shape, return_recv_hook=True)[4]
    rows, _, handle, _, _ = batch.dispatch()
    buffer.timeout_seconds = 0.5
    if buffer.rank != 1:
        out, _, _ = batch.combine(rows, handle)
        lacking = (batch.choices // LOCAL_EXPERTS == 1).any(dim=1)
        assert lacking.any()
        assert out[lacking].isnan().all()
        assert out[~lacking].isfinite().all()
        for call in 2 * [
            batch.dispatch,
            lambda: batch.combine(rows, handle),
            lambda: buffer.low_latency_dispatch(*other_shape),
            lambda: buffer.low_latency_dispatch(batch.x, batch.choices, 99, batch.experts),
            hook,
            buffer.check,
        ]:
            with pytest.raises(warpbell.PeerError, match=r"rank 1 \(late\); tokens .* are NaN"):
                call()
        buffer.low_latency_update_mask_buffer(1, True)  # too late: calls have been left out
        with pytest.raises(warpbell.PeerError, match="clean_mask_buffer on all ranks"):
            batch.dispatch()
    finish()
    dist.barrier()
    buffer.timeout_seconds = 20
    buffer.low_latency_clean_mask_buffer()
    rows, _, handle, _, _ = batch.dispatch()
    batch.check_sums(batch.combine(rows, handle)[0])


@with_buffer({}, {"enable_shrink": True})
def test_a_bad_id_gives_nan_and_later_calls_raise_until_all_ranks_clean_up(buffer, device):
    batch = Batch(buffer, device)
    batch.choices[2, 1] = 99
    rows, _, handle, _, hook = batch.dispatch(return_recv_hook=True)
    with pytest.raises(warpbell.ArgumentError, match="token 2 names expert 99"):
        buffer.check()
    hook()
    out, _, _ = batch.combine(rows, handle)
    assert out.isnan().all(dim=1).nonzero().tolist() == [[2]]
    batch.choices[2, 1] = -1
    for call in 2 * [batch.dispatch, buffer.check]:
        with pytest.raises(warpbell.ArgumentError, match="choice 1 of token 2"):
            call()
    buffer.low_latency_clean_mask_buffer()
    rows, _, handle, _, _ = batch.dispatch()
    batch.check_sums(batch.combine(rows, handle)[0])


def test_errors_that_are_checked_before_a_call_raises_need_no_other_rank(buffer, device):
    batch = Batch(buffer, device)
    other_shape = (TOKENS + 1, batch.experts)
    batch.dispatch()
    buffer.low_latency_dispatch(batch.x, batch.choices, *other_shape)
    buffer.timeout_seconds = 0.5
    if buffer.rank != 1:
        batch.dispatch()
        with pytest.raises(warpbell.PeerError, match=r"rank 1 \(late\)"):
            buffer.check()
        buffer.low_latency_update_mask_buffer(1, True)
        buffer.low_latency_dispatch(batch.x, batch.choices + 99, *other_shape)
        with pytest.raises(warpbell.ArgumentError, match="but ids go from"):
            buffer.check()
        rows, _, handle, _, _ = batch.dispatch()
        batch.check_sums(
            batch.combine(rows, handle)[0],
            batch.choices.masked_fill(batch.choices // LOCAL_EXPERTS == 1, -1),
        )


def test_links_last_as_long_as_a_long_timeout(buffer, device, monkeypatch):
    asked = []
    monkeypatch.setattr(buffer.communicator, "set_timeouts", lambda **limits: asked.append(limits))
    for buffer.timeout_seconds in (100, 600, 600, 20):
        Batch(buffer, device).dispatch()
    assert asked == [{"link_timeout_ms": 600_000}]


@pytest.mark.parametrize("mode", ["strict", "shrink", "bad id"])
def test_a_replay_that_meets_an_error_says_so_and_fails_the_stream(group, device, mode):
    if device.type != "cuda":
        pytest.skip("this needs a GPU")
    if group.rank() == 0:
        script = Path(__file__).with_name("failing_replay.py")
        ended = subprocess.run(
            [sys.executable, script, mode], capture_output=True, text=True, timeout=120
        )
        assert ended.returncode == 0, ended.stdout + ended.stderr
        assert ("the stream failed" in ended.stdout) == (mode != "shrink")
        assert {
            "strict": "warpbell: rank 0: masked and left out: rank 1 (late)",
            "shrink": "the sum is 0.5",
            "bad id": "warpbell: rank 0: token 0 names expert 7",
        }[mode] in ended.stdout
    dist.barrier()


@with_buffer({}, {"allow_nvlink_for_low_latency_mode": False})
def test_a_repeated_expert_gets_a_row_for_each_choice(buffer, device):
    batch = Batch(buffer, device)
    for choices in batch.all_choices:
        choices[::2, 2] = choices[::2, 1]
    rows, count, handle, _, _ = batch.dispatch()
    batch.check_rows(rows, count, handle)
    batch.check_sums(batch.combine(rows, handle)[0])
    buffer.check()


@pytest.mark.parametrize("seconds", [0, -1, float("nan")])
def test_a_timeout_must_be_positive(buffer, device, seconds):
    batch = Batch(buffer, device)
    buffer.timeout_seconds = seconds
    with pytest.raises(warpbell.ArgumentError, match="timeout_seconds is"):
        batch.dispatch()
    buffer.timeout_seconds = float("inf")
    batch.check_rows(*batch.dispatch()[:3])


def test_a_buffer_first_used_in_inference_mode_serves_outside_it(buffer, device):
    batch = Batch(buffer, device)
    with torch.inference_mode():
        rows, _, handle, _, _ = batch.dispatch()
        buffer.get_next_low_latency_combine_buffer(handle)
        buffer.get_local_buffer_tensor(torch.int8, use_rdma_buffer=True)
    buffer.get_next_low_latency_combine_buffer(handle).zero_()
    buffer.get_local_buffer_tensor(torch.int8, use_rdma_buffer=True).zero_()
    batch.check_sums(batch.combine(rows, handle)[0])
    buffer.low_latency_update_mask_buffer((buffer.rank + 1) % buffer.group_size, True)
    buffer.low_latency_clean_mask_buffer()
    buffer.check()


@pytest.mark.parametrize("inference", [False, True])
def test_a_combine_reads_its_choices_and_weights_in_its_hook(buffer, device, inference):
    with torch.inference_mode(inference):
        batch = Batch(buffer, device)
        rows, _, handle, _, _ = batch.dispatch()
        if buffer.rank == 0:
            rows[0] = float("nan")
        out, _, hook = batch.combine(rows, handle, return_recv_hook=True)
        batch.choices.copy_(batch.choices.flip(1).masked_fill(batch.choices.flip(1) == 0, -1))
        batch.weights.mul_(3)
        hook()
        batch.check_sums(out)
        buffer.check()


def test_a_refused_zero_copy_combine_keeps_its_buffer(buffer, device):
    batch = Batch(buffer, device)
    rows, _, handle, _, _ = batch.dispatch()
    buffer.get_next_low_latency_combine_buffer(handle).copy_(rows * batch.gains)
    with pytest.raises(warpbell.ArgumentError, match="exclude each other"):
        batch.combine(0 * rows, handle, zero_copy=True, async_finish=True, return_recv_hook=True)
    batch.check_sums(batch.combine(0 * rows, handle, zero_copy=True)[0])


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


@pytest.mark.parametrize("fate", ["dies", "hangs"])
def test_survivors_recover_as_vllm_does(group, fate):
    if group.rank() == 0:
        script = Path(__file__).with_name("lost_rank.py")
        subprocess.run([sys.executable, script, fate], check=True, timeout=120)
    dist.barrier()


def test_a_calls_stream_waits_for_a_hook_on_another_stream(buffer, device):
    if device.type != "cuda":
        pytest.skip("this needs a GPU")
    batch, other = Batch(buffer, device), torch.cuda.Stream()
    for cycles in (1, 200_000_000):  # a kernel's first launch may wait for the whole GPU
        batch.x.add_(1)
        rows, _, handle, _, _ = batch.dispatch()
        out, _, hook = batch.combine(rows, handle, return_recv_hook=True)
        with torch.cuda.stream(other):
            torch.cuda._sleep(cycles)
            hook()
        batch.check_sums(out.clone())


def test_no_call_waits_for_other_work_on_the_last_calls_stream(buffer, device):
    if device.type != "cuda":
        pytest.skip("this needs a GPU")
    batch, busy = Batch(buffer, device), torch.cuda.Stream()
    status = torch.zeros(buffer.group_size, dtype=torch.int32, device=device)
    for cycles in (1, 2_000_000_000):  # a kernel's first launch may wait for the whole GPU
        torch.cuda.synchronize()
        with torch.cuda.stream(busy):
            rows, _, handle, _, _ = batch.dispatch()
            dispatched = deep_ep.EventHandle()
            torch.cuda._sleep(cycles)
        buffer.low_latency_query_mask_buffer(status)
        dispatched.current_stream_wait()
        out, _, _ = batch.combine(rows, handle)
        torch.cuda.current_stream().synchronize()
    assert not busy.query()
    batch.check_sums(out)


@with_buffer({}, {"allow_nvlink_for_low_latency_mode": False})
def test_hooks_serve_a_bound_too_large_for_whole_inboxes(buffer, device):
    batch = Batch(buffer, device, seed=1)
    rows, count, handle, _, hook = buffer.low_latency_dispatch(
        batch.x, batch.choices, 2048, batch.experts, use_fp8=False, return_recv_hook=True
    )
    hook()
    assert torch.equal(count, batch.dispatch()[1])
    out, _, hook = batch.combine(rows, handle, return_recv_hook=True)
    hook()
    batch.check_sums(out)
    buffer.check()


def test_ranks_may_differ_in_top_k(buffer, device):
    for top_k in (1 + buffer.rank % 2, 2 + 3 * (buffer.rank % 2)):
        batch = Batch(buffer, device, top_k=top_k)
        rows, _, handle, _, _ = batch.dispatch()
        batch.check_sums(batch.combine(rows, handle)[0])
    buffer.check()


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


def test_graphs_replay_hooks_and_events(buffer, device):
    if device.type != "cuda":
        pytest.skip("this needs a GPU")
    batch = Batch(buffer, device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), pytest.raises(warpbell.ArgumentError, match="before capturing"):
        buffer.low_latency_dispatch(batch.x + 0, batch.choices, 4 * TOKENS, batch.experts)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        rows, _, handle, _, hook = batch.dispatch(return_recv_hook=True)
        hook()
        out, event, _ = batch.combine(rows, handle, async_finish=True)
        event.current_stream_wait()
    for _ in range(3):
        batch.x.add_(1)
        graph.replay()
        batch.check_sums(out)
    rows, _, handle, _, _ = batch.dispatch()
    batch.check_sums(batch.combine(rows, handle)[0])


def test_bad_input_is_named(buffer, device):
    batch = Batch(buffer, device)
    rows, _, handle, _, _ = batch.dispatch()
    x, choices = batch.x, batch.choices
    for arguments, words in [
        ((x.float(), choices), "`x` must be contiguous torch.bfloat16"),
        ((x[:, ::2], choices), "is strided"),
        ((x, choices.int()), "`topk_idx` must be contiguous torch.int64"),
        ((x, choices[1:]), r"`topk_idx` .* \[12, any\]"),
        ((x.repeat(2, 1), choices.repeat(2, 1)), "24 tokens, but max_tokens is 12"),
    ]:
        with pytest.raises(warpbell.ArgumentError, match=words):
            buffer.low_latency_dispatch(*arguments, TOKENS, batch.experts)
    with pytest.raises(warpbell.ArgumentError, match="handle"):
        batch.combine(rows, tuple(handle))
    with pytest.raises(warpbell.ArgumentError, match="`out`"):
        batch.combine(rows, handle, out=x[1:])
    with pytest.raises(warpbell.ArgumentError, match="experts"):
        deep_ep.Buffer.get_low_latency_rdma_size_hint(TOKENS, HIDDEN, 3, 8)
    choices[2, 1] = 99
    batch.dispatch()
    with pytest.raises(warpbell.ArgumentError, match="token 2 names expert 99"):
        buffer.check()


def test_what_is_missing_says_so(buffer, device):
    batch = Batch(buffer, device)
    rows, _, handle, _, _ = batch.dispatch()
    with pytest.raises(NotImplementedError, match="LogFMT"):
        batch.combine(rows, handle, use_logfmt=True)
    with pytest.raises(NotImplementedError, match="use_nvfp4"):
        batch.dispatch(use_nvfp4=True)
    with pytest.raises(NotImplementedError, match="overlap"):
        batch.combine(rows, handle, overlap=True)
    off = {"overlap": False, "src_signals": None, "src_signal_expect_value": 0}
    batch.check_sums(batch.combine(rows, handle, **off)[0])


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
