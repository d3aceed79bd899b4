"""Dispatch and combine as PyTorch operators, each the other's backward pass.

An operator takes only tensors and numbers, so it names its Exchange by a number. `shape` is the
fields of a calls.Shape. In a dispatch a capacity of EXACT has the rows counted first.

Every rank must make every call, whatever its own results depend on. So the operators have ordered
effects, which the compiler may not drop, and take an `anchor`, which is never read: it only ties
the call into autograd's graph, also on a rank whose experts got no rows."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import torch

from .. import _native
from ..errors import ArgumentError
from .calls import Calls, Options, Received, Routing, Shape
from .member import Member
from .streams import Result

EXACT = -1

Tensors = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]


class Owner(Protocol):
    _member: Member
    _calls: Calls
    timeout_seconds: float


OWNERS: weakref.WeakValueDictionary[int, Owner] = weakref.WeakValueDictionary()


def _run(number: int, call: Callable[[Calls, int, Options], Result]) -> Result:
    owner = OWNERS.get(number)
    if owner is None:
        raise ArgumentError("the Exchange has gone; keep it until the backward pass")
    options = Options(owner.timeout_seconds)
    return owner._member.streams.make(lambda stream: call(owner._calls, stream, options))[0]


def _send(
    calls: Calls,
    stream: int,
    options: Options,
    inputs: tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None],
    routing: Routing,
    exact: bool,
) -> Received:
    """Unused rows are zero: whatever else they held would reach the experts' gradients."""
    if routing.shape.layout != _native.MOE_PADDED:
        options = options._replace(flags=_native.MOE_ZERO_PADDING)
    return calls.dispatch(stream, *inputs, routing, options, zeroed=not exact)


def dispatch_directly(
    number: int,
    x: torch.Tensor,
    topk_idx: torch.Tensor,
    topk_weights: torch.Tensor,
    anchor: torch.Tensor,
    shape: Sequence[int],
) -> Tensors:
    """Gives the rows, their weights, their ids by rank, the experts' counts and the handle."""

    def call(calls: Calls, stream: int, options: Options) -> Tensors:
        given = Shape(*shape)
        if exact := given.capacity == EXACT:
            calls.check_tokens(x, topk_idx, topk_weights)
            given, _ = calls.count(stream, topk_idx, given._replace(capacity=0), options)
        routing = calls.new_routing(topk_idx, given)
        got = _send(calls, stream, options, (x, topk_idx, topk_weights), routing, exact)
        assert isinstance(got.rows, torch.Tensor)
        assert got.weights is not None
        ids = topk_idx.new_empty(0) if got.ids is None else got.ids
        return got.rows, got.weights, ids, got.counts, routing.handle

    return _run(number, call)


@torch.library.custom_op("warpbell::replay", mutates_args=())
def replay(
    number: int,
    x: torch.Tensor,
    handle: torch.Tensor,
    top_k: int,
    shape: Sequence[int],
    exact: bool,
) -> torch.Tensor:
    routing = Routing(handle, len(x), top_k, Shape(*shape))
    rows = _run(number, partial(_send, inputs=(x, None, None), routing=routing, exact=exact)).rows
    assert isinstance(rows, torch.Tensor)
    return rows


def combine_directly(
    number: int,
    x: torch.Tensor,
    row_weights: torch.Tensor | None,
    anchor: torch.Tensor | None,
    handle: torch.Tensor,
    tokens: int,
    top_k: int,
    shape: Sequence[int],
    exact: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Gives the sums, and the row weights in their tokens' columns."""
    routing = Routing(handle, tokens, top_k, Shape(*shape))
    out, weights = _run(
        number,
        lambda calls, stream, options: calls.combine(stream, x, row_weights, routing, options),
    )
    return out, x.new_empty(0, dtype=torch.float32) if weights is None else weights


dispatch = torch.library.custom_op("warpbell::dispatch", dispatch_directly, mutates_args=())
combine = torch.library.custom_op("warpbell::combine", combine_directly, mutates_args=())


def are_needed(*tensors: object) -> bool:
    """Whether autograd, the compiler, a mode or a subclass must see the call. Otherwise it can
    save the time of PyTorch's dispatcher."""
    return (
        torch.compiler.is_compiling()
        or torch.is_grad_enabled()
        or any(type(tensor) is not torch.Tensor for tensor in tensors)
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._len_torch_dispatch_stack() > 0
    )


@dispatch.register_fake
def _(
    number: int,
    x: torch.Tensor,
    topk_idx: torch.Tensor,
    topk_weights: torch.Tensor,
    anchor: torch.Tensor,
    shape: Sequence[int],
) -> Tensors:
    given, unknown = Shape(*shape), torch.library.get_ctx().new_dynamic_size
    calls, top_k = OWNERS[number]._calls, topk_idx.size(1)
    exact, by_rank = given.capacity == EXACT, given.layout == _native.MOE_BY_RANK
    rows: Any = unknown() if exact else given.rows()
    handle_bytes: Any = (
        unknown() if exact else calls.handle_bytes(Shape(*map(int, shape)), int(top_k))
    )
    return (
        x.new_empty(rows, x.size(1)),
        topk_weights.new_empty((rows, top_k) if by_rank else (rows,)),
        topk_idx.new_empty((rows, top_k) if by_rank else (0,)),
        x.new_empty(
            given.experts // OWNERS[number]._member.communicator.max_ranks, dtype=torch.int32
        ),
        x.new_empty(handle_bytes, dtype=torch.uint8),
    )


@replay.register_fake
def _(
    number: int,
    x: torch.Tensor,
    handle: torch.Tensor,
    top_k: int,
    shape: Sequence[int],
    exact: bool,
) -> torch.Tensor:
    return x.new_empty(Shape(*shape).rows(), x.size(1))


@combine.register_fake
def _(number: int, x: torch.Tensor, row_weights: torch.Tensor | None, *others: Any) -> Any:
    _, _, tokens, top_k, *_ = others
    weights = (0,) if row_weights is None else (tokens, top_k)
    return x.new_empty(tokens, x.size(1)), x.new_empty(weights, dtype=torch.float32)


def _keep_dispatch(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
    ctx.number, _, topk_idx, _, _, shape = inputs
    given = Shape(*shape)
    ctx.exact = given.capacity == EXACT
    ctx.shape = given._replace(capacity=output[0].size(0)) if ctx.exact else given
    ctx.tokens, ctx.top_k = topk_idx.shape
    ctx.save_for_backward(output[-1])


def _undo_dispatch(ctx: Any, rows: torch.Tensor, weights: torch.Tensor, *_: Any) -> Any:
    routing = (*ctx.saved_tensors, ctx.tokens, ctx.top_k, list(ctx.shape), ctx.exact)
    x, topk_weights = combine(ctx.number, rows.contiguous(), weights.contiguous(), None, *routing)
    return None, x, None, topk_weights, None, None


def _keep_combine(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.number, _, _, _, handle, _, *ctx.routing = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(handle)


def _undo_combine(ctx: Any, out: torch.Tensor, _: Any) -> Any:
    rows = replay(ctx.number, out.contiguous(), *ctx.saved_tensors, *ctx.routing)
    return None, rows, *[None] * 7


dispatch.register_autograd(_undo_dispatch, setup_context=_keep_dispatch)
combine.register_autograd(_undo_combine, setup_context=_keep_combine)
for operator in (dispatch, replay, combine):
    operator.register_effect(torch.library.EffectType.ORDERED)  # type: ignore[attr-defined]
