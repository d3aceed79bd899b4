import pytest
import torch
import torch.distributed as dist
import warpbell
from routed import HIDDEN, LOCAL_EXPERTS, MOST_TOKENS, TOP_K, Routed, same
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from warpbell.moe import Exchange

WAYS = [
    {},
    {"alignment": 8},
    {"alignment": 4, "capacity": 700},
    {"layout": "rank"},
    {"layout": "rank", "capacity": 400},
    {"layout": "padded"},
]


@pytest.fixture(scope="module")
def exchange(group):
    made = Exchange(
        group,
        experts=LOCAL_EXPERTS * group.size(),
        top_k=TOP_K,
        hidden=HIDDEN,
        max_tokens=MOST_TOKENS,
        timeout_seconds=20,
    )
    yield made
    made.check()
    dist.barrier()
    made.close()


def layer(exchange, rank, x, ids, weights, gains, **way):
    """Expert e multiplies by gains[e]."""
    got = exchange.dispatch(x, ids, weights, **way)
    own = gains[rank * LOCAL_EXPERTS : (rank + 1) * LOCAL_EXPERTS]
    row = torch.arange(got.rows.size(0), device=x.device)
    if way.get("layout") == "rank":
        factors = (own[got.ids] * got.weights).sum(1)
    elif way.get("layout") == "padded":
        factors = own[row // (got.rows.size(0) // LOCAL_EXPERTS)] * got.weights
    else:
        alignment = way.get("alignment", 1)
        ends = ((got.counts + alignment - 1) // alignment * alignment).cumsum(0)
        factors = own[(row[:, None] >= ends[:-1]).sum(1)] * got.weights
    return exchange.combine((got.rows * factors[:, None]).bfloat16(), got.routes)


def check_layer(function, exchange, group, device, tokens, way):
    batch = Routed(group, device, tokens, seed=tokens, hidden=8)
    gains = (torch.arange(batch.experts, device=device) % 2 + 1.0).requires_grad_()
    x, weights = batch.all_x.clone().requires_grad_(), batch.all_weights.clone().requires_grad_()
    slope = batch.all_x.flip(1).sign()
    factors = (gains[batch.all_ids] * weights * (batch.all_ids >= 0)).sum(1, keepdim=True)
    wanted = (x * factors).bfloat16()
    wanted_x, wanted_weights, wanted_gains = torch.autograd.grad(wanted, (x, weights, gains), slope)

    x, weights = batch.x.clone().requires_grad_(), batch.weights.clone().requires_grad_()
    out = function(exchange, batch.rank, x, batch.ids, weights, gains, **way)
    out.backward(slope[batch.own])
    same(out, wanted[batch.own])
    same(x.grad, wanted_x[batch.own])
    same(weights.grad, wanted_weights[batch.own])
    own = slice(batch.rank * LOCAL_EXPERTS, (batch.rank + 1) * LOCAL_EXPERTS)
    same(gains.grad[own], wanted_gains[own])


@pytest.mark.parametrize("way", WAYS, ids=str)
@pytest.mark.parametrize("tokens", [0, 5, MOST_TOKENS])
def test_results_and_gradients_are_plain_pytorchs(exchange, group, device, tokens, way):
    check_layer(layer, exchange, group, device, tokens, way)


@pytest.mark.parametrize("way", WAYS[1:4], ids=str)
def test_a_whole_layer_compiles(exchange, group, device, way):
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for tokens in (40, 64, 5):
        check_layer(compiled, exchange, group, device, tokens, way)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_layer_may_be_recomputed_in_the_backward_pass(exchange, group, device, compiled):
    def recomputed(*inputs, **way):
        return checkpoint(layer, *inputs, use_reentrant=False, **way)

    if compiled:
        if torch.__version__ < "2.16":
            pytest.skip("PyTorch 2.11 cannot compile a checkpoint of any operator with effects")
        recomputed = torch.compile(recomputed, fullgraph=True, backend="aot_eager")
    check_layer(recomputed, exchange, group, device, 5, WAYS[2])


def with_an_idle_rank(exchange, x, ids, weights):
    """As in a loop that skips experts without rows."""
    got = exchange.dispatch(x, ids, weights)
    return exchange.combine(got.rows * 5 if len(got.rows) else got.rows.detach(), got.routes)


def test_a_rank_without_rows_takes_part_in_the_backward_pass(exchange, group, device):
    x = torch.ones(3, 8, dtype=torch.bfloat16, device=device, requires_grad=True)
    ids, weights = torch.zeros(3, 1, dtype=torch.int64, device=device), torch.ones(3, 1).to(device)
    with_an_idle_rank(exchange, x, ids, weights).sum().backward()
    same(x.grad, torch.full_like(x, 5))


def test_the_compiler_keeps_calls_whose_result_a_rank_does_not_use(exchange, group, device):
    def there_and_back(x, ids, weights):
        got = exchange.dispatch(x, ids, weights, capacity=100)
        out = exchange.combine(got.rows, got.routes)
        return out if len(x) else x.clone()

    batch = Routed(group, device, 5)
    with torch.no_grad():
        compiled = torch.compile(there_and_back, fullgraph=True, backend="aot_eager")
        same(compiled(batch.x, batch.ids, batch.weights), batch.x * batch.choices())


def test_a_bound_of_no_tokens_serves_when_all_ranks_are_idle(exchange, group, device):
    batch = Routed(group, device, 0)
    got = exchange.dispatch(batch.x, batch.ids, batch.weights, max_tokens=0)
    same(exchange.combine(got.rows, got.routes), batch.x)
    exchange.check()


def test_rows_lie_by_expert_then_by_source(exchange, group, device):
    batch = Routed(group, device)
    got = exchange.dispatch(batch.x, batch.ids, batch.weights, alignment=8)
    same(got.rows, batch.by_expert(batch.all_x, 8))
    same(got.weights, batch.by_expert(None, 8))
    assert got.counts.tolist() == batch.counts


@pytest.mark.parametrize("way", WAYS, ids=str)
def test_a_layer_without_gradients_gives_the_same(exchange, group, device, way):
    batch = Routed(group, device, 20)
    gains = torch.ones(batch.experts, device=device)
    inputs = (exchange, batch.rank, batch.x.requires_grad_(), batch.ids, batch.weights, gains)
    wanted = layer(*inputs, **way).detach()
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            out = layer(*inputs, **way)
        assert not out.requires_grad
        same(out, wanted)


def test_modes_and_the_compiler_see_calls_without_gradients(exchange, group, device):
    batch, seen = Routed(group, device, 20), []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            seen.append(operator.name())
            return operator(*arguments, **(options or {}))

    def there_and_back(x):
        got = exchange.dispatch(x, batch.ids, batch.weights, capacity=700)
        return exchange.combine(got.rows, got.routes)

    with torch.no_grad():
        with Watching():
            there_and_back(batch.x)
        out = torch.compile(there_and_back, fullgraph=True, backend="aot_eager")(batch.x)
    assert seen == ["warpbell::dispatch", "warpbell::combine"]
    same(out, batch.x * batch.choices())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_graph_takes_a_whole_layer(exchange, group, device):
    first, second = Routed(group, device, 40), Routed(group, device, 40, seed=1)
    gains = torch.ones(first.experts, device=device)
    way = {"capacity": exchange.most_rows(TOP_K, max_tokens=40), "max_tokens": 40}
    inputs = (exchange, first.rank, first.x, first.ids, first.weights, gains)
    layer(*inputs, **way)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layer(*inputs, **way)
    for name in ("x", "ids", "weights"):
        getattr(first, name).copy_(getattr(second, name))
    graph.replay()
    same(out, (second.x * (second.weights * (second.ids >= 0)).sum(1, keepdim=True)).bfloat16())


def test_wrong_arguments_are_named_and_leave_the_exchange_usable(exchange, group, device):
    batch = Routed(group, device)
    good = {"x": batch.x, "topk_idx": batch.ids, "topk_weights": batch.weights}
    for name, value in [
        ("x", batch.x.float()),
        ("x", batch.x[:, :4].contiguous()),
        ("x", batch.x.repeat(1, 2)),
        ("x", batch.x[1:]),
        ("topk_idx", batch.ids.int()),
        ("topk_idx", batch.ids[:, 0].contiguous()),
        ("topk_weights", batch.weights.bfloat16()),
        ("layout", "experts"),
        ("capacity", -1),
    ]:
        with pytest.raises(warpbell.ArgumentError, match=f"`{name}`"):
            exchange.dispatch(**{**good, name: value})
    got = exchange.dispatch(**good)
    with pytest.raises(warpbell.ArgumentError, match="`x`"):
        exchange.combine(got.rows[1:], got.routes)
    same(exchange.combine(got.rows, got.routes), batch.x * batch.choices())


def test_too_little_capacity_is_an_error_until_a_reset(exchange, group, device, finish):
    batch = Routed(group, device, 64)
    exchange.dispatch(batch.x, batch.ids, batch.weights, capacity=2)
    finish()
    with pytest.raises(warpbell.Error, match=str(sum(batch.counts))):
        exchange.dispatch(batch.x, batch.ids, batch.weights)
    exchange.reset()
    same(exchange.dispatch(batch.x, batch.ids, batch.weights).rows, batch.by_expert(batch.all_x))
