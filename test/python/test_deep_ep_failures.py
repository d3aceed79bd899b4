"""Bad input, and late and lost ranks, in the low-latency mode."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import warpbell
from low_latency import HIDDEN, LOCAL_EXPERTS, TOKENS, Batch, with_buffer
from warpbell import deep_ep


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


@pytest.mark.parametrize("seconds", [0, -1, float("nan")])
def test_a_timeout_must_be_positive(buffer, device, seconds):
    batch = Batch(buffer, device)
    buffer.timeout_seconds = seconds
    with pytest.raises(warpbell.ArgumentError, match="timeout_seconds is"):
        batch.dispatch()
    buffer.timeout_seconds = float("inf")
    batch.check_rows(*batch.dispatch()[:3])


@pytest.mark.parametrize("fate", ["dies", "hangs"])
def test_survivors_recover_as_vllm_does(group, fate):
    if group.rank() == 0:
        script = Path(__file__).with_name("lost_rank.py")
        subprocess.run([sys.executable, script, fate], check=True, timeout=120)
    dist.barrier()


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
