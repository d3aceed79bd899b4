import pytest
import torch
import torch.distributed as dist
import warpbell
from routed import HIDDEN, LOCAL_EXPERTS, MOST_TOKENS, TOP_K, Routed, same
from warpbell import deep_ep


@pytest.fixture(scope="module", params=[True, False], ids=["early sums", "one rounding"])
def buffer(request, group):
    made = deep_ep.ElasticBuffer(
        group,
        num_max_tokens_per_rank=MOST_TOKENS,
        hidden=HIDDEN,
        num_topk=TOP_K,
        allow_multiple_reduction=request.param,
        num_gpu_timeout_secs=20,
    )
    yield made
    made.check()
    dist.barrier()
    made.destroy()


def dispatch(buffer, batch, x=None, **options):
    x = batch.x if x is None else x
    return buffer.dispatch(x, batch.ids, batch.weights, num_experts=batch.experts, **options)


def aligned(counts):
    return [count + -count % 4 for count in counts]


@pytest.mark.parametrize("waits", [True, False])
@pytest.mark.parametrize("tokens", [0, 5, MOST_TOKENS])
def test_a_row_for_each_token_and_rank(buffer, group, device, tokens, waits):
    batch, bound = Routed(group, device, tokens), max(tokens, 1)
    rows, ids, weights, handle, event = dispatch(
        buffer, batch, do_cpu_sync=waits, expert_alignment=4, num_max_tokens_per_rank=bound
    )
    used = int(batch.arriving.sum())
    assert (len(rows), event.event) == (used if waits else batch.ranks * bound, None)
    same(rows[:used], batch.all_x[batch.arriving])
    same(ids[:used], batch.local_ids[batch.arriving])
    same(weights[:used], batch.all_weights[batch.arriving])
    by_source = batch.sources[batch.arriving].bincount(minlength=batch.ranks)
    same(handle.psum_num_recv_tokens_per_scaleup_rank, by_source.cumsum(0).int())
    ends = torch.tensor(aligned(batch.counts), device=device).cumsum(0).int()
    same(handle.psum_num_recv_tokens_per_expert, ends)
    assert handle.num_recv_tokens_per_expert_list == (aligned(batch.counts) if waits else [])

    ids.fill_(7)  # as vLLM rewrites them
    out, returned, _ = buffer.combine(rows, handle, weights)
    same(out, batch.x * batch.ranks_reached().sum(1, keepdim=True))
    same(returned, batch.weights * (batch.ids >= 0))
    again, _, _, kept, _ = buffer.dispatch(-batch.x, handle=handle, do_cpu_sync=False)
    same(again[:used], -rows[:used])
    assert kept is handle


@pytest.mark.parametrize("waits", [True, False])
@pytest.mark.parametrize("tokens", [0, 5, MOST_TOKENS])
def test_a_row_for_each_token_and_expert(buffer, group, device, tokens, waits):
    batch = Routed(group, device, tokens)
    statistics = torch.ones(LOCAL_EXPERTS, dtype=torch.int32, device=device)
    rows, ids, weights, handle, _ = dispatch(
        buffer,
        batch,
        do_expand=True,
        do_zero_padding=True,
        do_cpu_sync=waits,
        expert_alignment=4,
        cumulative_local_expert_recv_stats=statistics,
    )
    used = sum(aligned(batch.counts))
    worst = aligned([batch.ranks * MOST_TOKENS * TOP_K + 3 * LOCAL_EXPERTS])[0]
    assert (len(rows), ids) == (used if waits else worst, None)
    same(rows[:used], batch.by_expert(batch.all_x, 4))
    same(weights[:used], batch.by_expert(None, 4))
    ends = [sum(aligned(batch.counts[:at])) + count for at, count in enumerate(batch.counts)]
    assert handle.psum_num_recv_tokens_per_expert.tolist() == ends
    assert (statistics - 1).tolist() == batch.counts
    out, _, _ = buffer.combine(rows[:used], handle, bias=batch.x)
    same(out, batch.x * (batch.choices() + 1))


def test_scales_arrive_by_column_if_asked(buffer, group, device):
    batch = Routed(group, device)
    scales = batch.all_x[:, :2].int()
    x = batch.x.to(torch.float8_e4m3fn), scales[batch.own]
    (values, got), *_ = dispatch(
        buffer, batch, x, do_expand=True, use_tma_aligned_col_major_sf=True
    )
    same(values.bfloat16(), batch.by_expert(batch.all_x))
    same(got, batch.by_expert(scales))
    assert got.stride() == (1, aligned([len(got)])[0])


def test_asynchronous_calls_return_their_event(buffer, group, device):
    batch = Routed(group, device, 64)
    later = {"async_with_compute_stream": True, "allocate_on_comm_stream": True}
    rows, _, _, handle, event = dispatch(
        buffer, batch, do_expand=True, previous_event=buffer.capture(), **later
    )
    event.current_stream_wait()
    out, _, event = buffer.combine(rows * 2, handle, **later)
    event.current_stream_wait()
    same(out, 2 * batch.x * batch.choices())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_graphs_of_different_bounds_share_a_buffer(buffer, group, device):
    captured = []
    for tokens in (8, 64):
        batch, graph = Routed(group, device, tokens), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            rows, _, _, handle, _ = dispatch(
                buffer, batch, do_expand=True, do_cpu_sync=False, num_max_tokens_per_rank=tokens
            )
            out, _, event = buffer.combine(rows, handle, async_with_compute_stream=True)
            event.current_stream_wait()
        captured.append((batch, graph, out))
    for batch, graph, out in captured * 2:
        batch.x.neg_()
        graph.replay()
        same(out, batch.x * batch.choices())


def test_a_size_in_bytes_allows_any_shape(group, device):
    size = deep_ep.ElasticBuffer.get_buffer_size_hint(group, 8, 64, 1)
    buffer = deep_ep.ElasticBuffer(group, size, num_max_tokens_per_rank=8, hidden=64, num_topk=1)
    batch = Routed(group, device, 30, local=5)
    rows, _, _, handle, _ = dispatch(buffer, batch, do_expand=True, num_max_tokens_per_rank=30)
    same(buffer.combine(rows, handle)[0], batch.x * batch.choices())
    assert (buffer.num_bytes, size % (2 << 20)) == (size, 0)
    buffer.check()
    dist.barrier()
    buffer.destroy()


def test_wrong_calls_are_named_and_leave_the_buffer_usable(buffer, group, device):
    batch = Routed(group, device)
    with pytest.raises(warpbell.ArgumentError, match="`num_experts`"):
        buffer.dispatch(batch.x, batch.ids)
    with pytest.raises(warpbell.ArgumentError, match="`x`"):
        dispatch(buffer, batch, batch.x.float())
    if batch.rank == 0:  # the others must not notice
        with pytest.raises(warpbell.ArgumentError, match="`cumulative_local_expert_recv_stats`"):
            dispatch(buffer, batch, cumulative_local_expert_recv_stats=batch.weights)
        with pytest.raises(warpbell.ArgumentError, match="`x` with its scales"):
            dispatch(buffer, batch, (batch.x.to(torch.float8_e4m3fn), batch.x.float()))
        with pytest.raises(warpbell.ArgumentError, match="`x` must be a tensor"):
            dispatch(buffer, batch, (batch.x, None))
    with pytest.raises(NotImplementedError, match="engram_fetch"):
        buffer.engram_fetch()
    assert not hasattr(buffer, "anything_else")
    rows, _, _, handle, _ = dispatch(buffer, batch, do_expand=True)
    with pytest.raises(warpbell.ArgumentError, match="`do_expand`"):
        buffer.dispatch(batch.x, handle=handle)
    with pytest.raises(warpbell.ArgumentError, match="`x` has 1 rows"):
        buffer.combine(rows[:1], handle)
    same(buffer.combine(rows, handle)[0], batch.x * batch.choices())
