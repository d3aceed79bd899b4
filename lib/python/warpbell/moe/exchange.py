"""Warpbell's own interface to dispatch and combine."""

from __future__ import annotations

import itertools
from typing import Any, Literal, NamedTuple

import torch

from .. import _native
from ..errors import ArgumentError
from . import operators
from .calls import Calls, Shape
from .member import Member
from .tensors import round_up

Layout = Literal["expert", "rank", "padded"]

_LAYOUTS = {
    "expert": _native.MOE_BY_EXPERT,
    "rank": _native.MOE_BY_RANK,
    "padded": _native.MOE_PADDED,
}
_numbers = itertools.count()


class Routes(NamedTuple):
    """The way back for a dispatch's rows."""

    anchor: torch.Tensor
    handle: torch.Tensor
    tokens: int
    top_k: int
    shape: Shape
    exact: bool


class Dispatched(NamedTuple):
    rows: torch.Tensor
    """BF16 [M, hidden]. Rows that no token goes to are zero."""
    weights: torch.Tensor
    """FP32 [M], or by rank [M, top_k] with 0 for other ranks' experts."""
    ids: torch.Tensor | None
    """By rank, int64 [M, top_k]: the local expert, or -1."""
    counts: torch.Tensor
    """int32, for each local expert."""
    routes: Routes


class Exchange:
    """Dispatch and combine among a group, with autograd. Making one is collective, and allocates
    all of its memory. `hidden`, `top_k` and `max_tokens` are the most that a call will use.

    The experts are dealt to `max_ranks` ranks. That, `invitation` and `rank` are a Communicator's.
    """

    def __init__(
        self,
        group: Any,
        *,
        experts: int,
        top_k: int,
        hidden: int,
        max_tokens: int,
        max_sms: int = 0,
        shrink: bool = False,
        timeout_seconds: float = 100.0,
        max_ranks: int = 0,
        invitation: bytes | None = None,
        rank: int | None = None,
    ) -> None:
        self._member = Member(group, max_ranks=max_ranks, invitation=invitation, rank=rank)
        self._calls = Calls(
            self._member,
            experts=experts,
            top_k=top_k,
            hidden=hidden,
            max_tokens=max_tokens,
            max_sms=max_sms,
            shrink=shrink,
        )
        self.communicator, self.device = self._member.communicator, self._member.device
        self.experts, self.max_tokens = experts, max_tokens
        self.timeout_seconds = timeout_seconds
        self._ranks = self.communicator.max_ranks
        with torch.inference_mode(False):
            self._anchor = torch.empty(0, device=self.device, requires_grad=True)
        self._number = next(_numbers)
        operators.OWNERS[self._number] = self

    def _bound(self, max_tokens: int | None) -> int:
        """Never 0, which the library takes for the default."""
        return self.max_tokens if max_tokens is None else max_tokens or 1

    def most_rows(
        self,
        top_k: int,
        layout: Layout = "expert",
        alignment: int = 1,
        max_tokens: int | None = None,
    ) -> int:
        """A capacity that is enough, unless a token names an expert twice."""
        tokens, experts = self._ranks * self._bound(max_tokens), self.experts // self._ranks
        if layout != "expert":
            return tokens if layout == "rank" else tokens * experts
        return round_up(tokens * min(top_k, experts) + (alignment - 1) * experts, alignment)

    def dispatch(
        self,
        x: torch.Tensor,
        topk_idx: torch.Tensor,
        topk_weights: torch.Tensor,
        *,
        layout: Layout = "expert",
        alignment: int = 1,
        capacity: int | None = None,
        max_tokens: int | None = None,
    ) -> Dispatched:
        """Sends each token, and its weights, to the experts that it chose. Unless the layout is
        padded or has a `capacity`, the host waits for the counts and the rows are exactly as many.
        `max_tokens` is a bound for this call, the same on every rank."""
        if layout not in _LAYOUTS:
            raise ArgumentError(f'`layout` is {layout!r}; it must be "expert", "rank" or "padded"')
        if capacity is not None and capacity < 0:
            raise ArgumentError(f"`capacity` is {capacity}; it must be None, 0 or more")
        exact = capacity is None and layout != "padded"
        shape = Shape(
            _LAYOUTS[layout],
            self.experts,
            self._bound(max_tokens),
            alignment,
            operators.EXACT if exact else capacity or 0,
        )
        seen = operators.are_needed(x, topk_idx, topk_weights)
        dispatch = operators.dispatch if seen else operators.dispatch_directly
        rows, weights, ids, counts, handle = dispatch(
            self._number, x, topk_idx, topk_weights, self._anchor, list(shape)
        )
        shape = shape._replace(capacity=rows.size(0)) if exact else shape
        routes = Routes(weights, handle, x.size(0), topk_idx.size(1), shape, exact)
        return Dispatched(rows, weights, ids if layout == "rank" else None, counts, routes)

    def combine(self, rows: torch.Tensor, routes: Routes) -> torch.Tensor:
        """Sums each token's rows. The experts apply the weights beforehand."""
        anchor, handle, tokens, top_k, shape, exact = routes
        seen = operators.are_needed(rows, handle)
        combine = operators.combine if seen else operators.combine_directly
        out: torch.Tensor = combine(
            self._number, rows, None, anchor, handle, tokens, top_k, list(shape), exact
        )[0]
        return out

    def check(self) -> None:
        """Waits for the current stream, and raises for bad input and masked ranks."""
        self._member.check()

    def reset(self) -> None:
        """Collective. Forgets errors and unmasks all ranks. Earlier routes are then refused."""
        self._member.reset()

    def mask(self, rank: int) -> None:
        """Local. Goes on without that rank: sums leave out its experts, and nothing raises."""
        self._member.mask(rank)

    def masked_ranks(self) -> set[int]:
        """Waits for the current stream. It has the ranks that are not in the job too."""
        return self._member.masked_ranks()

    def regroup(self, newcomers: int = 0) -> None:
        """Communicator.regroup, which also resets. Captured graphs stay valid."""
        self.communicator.regroup(newcomers)

    def close(self) -> None:
        """Local. Waits for this GPU's work."""
        self._member.close()
