"""The low-latency mode's exchanges, hooks and streams."""

import inspect
import time

import pytest
import torch
import warpbell
from low_latency import HIDDEN, LOCAL_EXPERTS, TOKENS, Batch, with_buffer
from warpbell import deep_ep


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


def test_a_handle_reads_as_deep_eps_tuple(buffer, device):
    batch = Batch(buffer, device)
    rows, count, handle, _, _ = batch.dispatch()
    assert isinstance(handle, tuple)
    assert len({part.untyped_storage().data_ptr() for part in (count, *handle[:2])}) == 3
    assert (len(handle), handle[2:], handle[-1]) == (5, (TOKENS, HIDDEN, batch.experts), handle[4])
    assert [(part.dtype, part.shape) for part in (count, handle[0], handle[1])] == [
        (torch.int32, (LOCAL_EXPERTS,)),
        (torch.int32, rows.shape[:2]),
        (torch.int64, (LOCAL_EXPERTS, buffer.group_size)),
    ]
    for part in (count, handle[0], handle[1]):  # the combine needs none of them
        part.fill_(-1)
    batch.check_sums(batch.combine(rows, handle)[0])


@pytest.mark.parametrize("missing", ["x", "topk_idx", "topk_weights"])
def test_a_combine_names_a_missing_tensor(buffer, device, missing):
    batch = Batch(buffer, device)
    rows, _, handle, _, _ = batch.dispatch()
    given = {"x": rows, "topk_idx": batch.choices, "topk_weights": batch.weights, missing: None}
    with pytest.raises(warpbell.ArgumentError, match=f"`{missing}` must be a tensor"):
        buffer.low_latency_combine(**given, handle=handle)
    batch.check_sums(batch.combine(rows, handle)[0])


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


@with_buffer({}, {"allow_nvlink_for_low_latency_mode": False})
def test_a_repeated_expert_gets_a_row_for_each_choice(buffer, device):
    batch = Batch(buffer, device)
    for choices in batch.all_choices:
        choices[::2, 2] = choices[::2, 1]
    rows, count, handle, _, _ = batch.dispatch()
    batch.check_rows(rows, count, handle)
    batch.check_sums(batch.combine(rows, handle)[0])
    buffer.check()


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


@pytest.mark.parametrize(
    ("arguments", "variable", "wanted"),
    [
        ({}, "", 0),
        ({"allow_mnnvl": True}, "", None),
        ({"use_fabric": True}, "", None),
        ({}, "1", None),
    ],
)
def test_nvlink_between_hosts_has_to_be_allowed(group, monkeypatch, arguments, variable, wanted):
    given, create = {}, warpbell.Communicator.__init__

    def spy(self, *places, **options):
        given.update(options["settings"])
        create(self, *places, **options)

    monkeypatch.setenv("WB_MNNVL", variable)
    monkeypatch.setattr(warpbell.Communicator, "__init__", spy)
    deep_ep.Buffer(group, low_latency_mode=True, **arguments).destroy()
    assert given.get("WB_MNNVL") == wanted
