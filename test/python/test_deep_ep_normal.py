import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
import warpbell
from routed import HIDDEN, MOST_TOKENS, Routed, same
from warpbell import deep_ep


@pytest.fixture(scope="module")
def buffer(group):
    config = deep_ep.Buffer.get_dispatch_config(group.size())
    made = deep_ep.Buffer(group, config.get_nvl_buffer_size_hint(2 * HIDDEN, group.size()), 0)
    made.timeout_seconds = 20
    yield made
    made.check()
    dist.barrier()
    made.destroy()


def dispatch(buffer, batch, x=None, named=True, **options):
    per_rank, per_host, per_expert, in_rank, _ = buffer.get_dispatch_layout(
        batch.ids, batch.experts
    )
    if named:
        options |= {"topk_idx": batch.ids, "topk_weights": batch.weights}
    x = batch.x if x is None else x
    return buffer.dispatch(x, None, per_rank, per_host, in_rank, per_expert, **options)


def reached(batch):
    return batch.ranks_reached().sum(1, keepdim=True)


def test_the_layout_counts_tokens_and_choices(buffer, group, device):
    batch = Routed(group, device, 64)
    per_rank, per_host, per_expert, in_rank, event = buffer.get_dispatch_layout(
        batch.ids, batch.experts
    )
    same(in_rank, batch.ranks_reached())
    same(per_rank, batch.ranks_reached().sum(0).int())
    same(per_expert, batch.ids[batch.ids >= 0].bincount(minlength=batch.experts).int())
    assert (per_host, event.event) == (None, None)


@pytest.mark.parametrize("tokens", [0, 5, MOST_TOKENS])
def test_forward_and_backward_as_megatron_calls_them(buffer, group, device, tokens):
    batch = Routed(group, device, tokens)
    rows, ids, weights, counts, handle, _ = dispatch(buffer, batch, expert_alignment=4)
    same(rows, batch.all_x[batch.arriving])
    same(ids, batch.local_ids[batch.arriving])
    same(weights, (batch.all_weights * (batch.local_ids >= 0))[batch.arriving])
    assert counts == [count + -count % 4 for count in batch.counts]
    dispatch(buffer, Routed(group, device, 9, seed=1, hidden=64, local=5))  # another layer's

    out, none, _ = buffer.combine(rows, handle, bias=(batch.x, batch.x))
    same(out, batch.x * (reached(batch) + 2))
    again, *nones, _ = buffer.dispatch(-batch.x, handle=handle)
    same(again, -rows)
    assert [none, *nones] == [None] * 5
    _, summed, _ = buffer.combine(again, handle, topk_weights=torch.ones_like(weights))
    same(summed, reached(batch).float().expand_as(summed))


def test_scales_with_any_strides_travel_unchanged(buffer, group, device):
    batch = Routed(group, device)
    values, scales = batch.all_x.to(torch.float8_e4m3fn), batch.all_x[:, :2].float()
    by_column = scales[batch.own].t().contiguous().t()
    (got_values, got_scales), *_ = dispatch(buffer, batch, (values[batch.own], by_column))
    same(got_values.bfloat16(), batch.all_x[batch.arriving])
    same(got_scales, scales[batch.arriving])


def test_a_dispatch_may_name_only_ranks(buffer, group, device):
    batch = Routed(group, device)
    rows, ids, weights, counts, handle, _ = dispatch(buffer, batch, named=False)
    same(rows, batch.all_x[batch.arriving])
    assert (ids, weights, counts) == (None, None, batch.counts)
    same(buffer.combine(rows, handle)[0], batch.x * reached(batch))


def test_the_worst_size_needs_no_wait_for_the_counts(buffer, group, device):
    batch = Routed(group, device)
    rows, ids, _, counts, handle, _ = dispatch(buffer, batch, num_worst_tokens=40)
    used = int(batch.arriving.sum())
    assert (len(rows), counts) == (40, [])
    same(rows[:used], batch.all_x[batch.arriving])
    same(ids[used:], torch.full_like(ids[used:], -1))
    same(buffer.combine(rows, handle)[0], batch.x * reached(batch))


def test_asynchronous_calls_from_two_threads_in_turn(buffer, group, device):
    batch = Routed(group, device, 64)
    later = {"async_finish": True, "allocate_on_comm_stream": True}
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        sent = first.submit(dispatch, buffer, batch, previous_event=buffer.capture(), **later)
        rows, *_, handle, event = sent.result()
        summed = second.submit(buffer.combine, rows, handle, previous_event=event, **later)
        out, _, event = summed.result()
    event.current_stream_wait()
    same(out, batch.x * reached(batch))


def test_wrong_tensors_are_named_and_leave_the_buffer_usable(buffer, group, device):
    batch = Routed(group, device)
    with pytest.raises(warpbell.ArgumentError, match="`x`"):
        dispatch(buffer, batch, batch.x.float())
    rows, *_, handle, _ = dispatch(buffer, batch)
    with pytest.raises(warpbell.ArgumentError, match="`bias`"):
        buffer.combine(rows, handle, bias=batch.x[1:])
    with pytest.raises(warpbell.ArgumentError, match="handle"):
        buffer.combine(rows, (1, 2))
    same(buffer.combine(rows, handle)[0], batch.x * reached(batch))


def test_one_buffer_serves_both_modes(group, device):
    buffer = deep_ep.Buffer(group, 1 << 20, 1 << 20, low_latency_mode=True, use_fabric=True)
    batch = Routed(group, device)
    for _ in range(2):
        rows, *_, handle, _ = dispatch(buffer, batch)
        same(buffer.combine(rows, handle)[0], batch.x * reached(batch))
        rows, _, handle, *_ = buffer.low_latency_dispatch(
            batch.x, batch.ids, 20, batch.experts, use_fp8=False
        )
        out, *_ = buffer.low_latency_combine(rows, batch.ids, batch.weights * 0 + 1, handle)
        same(out, batch.x * batch.choices())
    buffer.check()
    dist.barrier()
    buffer.destroy()


def test_the_printed_folder_makes_import_deep_ep_ours(group, tmp_path):
    (tmp_path / "deep_ep.py").write_text("raise ImportError('an installed DeepEP')")
    folder = subprocess.check_output([sys.executable, "-m", "warpbell.deep_ep"], text=True).strip()
    path = os.pathsep.join([folder, str(tmp_path), os.environ.get("PYTHONPATH", "")])
    program = (
        "from deep_ep import Buffer, Config, ElasticBuffer, EPHandle\n"
        "from deep_ep.utils import EventHandle, EventOverlap\n"
        "print(Buffer.__module__)"
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", program], env={**os.environ, "PYTHONPATH": path}, text=True
    )
    assert printed.strip() == deep_ep.Buffer.__module__
