"""Dispatch and combine on tensors, in any layout. All of Python's interfaces but DeepEP's
low-latency one are made of these. They run on the stream that they are given, which must be the
current one, and know nothing of autograd."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .. import _native
from .._native import as_int, moe_lib
from ..errors import ArgumentError
from .member import Member
from .native import NativeMoe
from .tensors import address_of, matrix_shape, require, require_scales, round_up

Rows = torch.Tensor | tuple[torch.Tensor, torch.Tensor]
"""BF16 rows, or rows of one-byte values with their scales."""


class Shape(NamedTuple):
    """A wb_moe_shape, without the rows' width."""

    layout: int
    experts: int
    max_tokens: int
    alignment: int = 1
    capacity: int = 0

    def rows(self) -> int:
        padded = self.layout == _native.MOE_PADDED
        return self.experts * self.max_tokens if padded else self.capacity

    def native(self, hidden: int) -> _native.MoeShape:
        return _native.MoeShape(
            layout=as_int(self.layout, "layout"),
            experts=as_int(self.experts, "experts"),
            max_tokens=as_int(self.max_tokens, "max_tokens"),
            alignment=as_int(self.alignment, "alignment"),
            capacity=as_int(self.capacity, "capacity"),
            hidden=as_int(hidden, "hidden"),
        )


class Routing(NamedTuple):
    """Where a dispatch sent each token. It serves any number of combines and replays."""

    handle: torch.Tensor
    tokens: int
    top_k: int
    shape: Shape


class Received(NamedTuple):
    rows: Rows
    weights: torch.Tensor | None
    ids: torch.Tensor | None
    counts: torch.Tensor
    expert_ends: torch.Tensor | None
    rank_ends: torch.Tensor | None
    routing: Routing


class Options(NamedTuple):
    """What any call may set."""

    timeout_seconds: float
    flags: int = 0
    max_sms: int = 0


class Calls(NativeMoe):
    def __init__(self, member: Member, **numbers: int) -> None:
        super().__init__(member.communicator, member.device, **numbers)
        self._member: Member = weakref.proxy(member)  # a cycle would delay freeing the memory
        self._ranks, self._hidden = member.communicator.max_ranks, numbers["hidden"]
        member.moes.append(self)

    def _arguments(self, options: Options) -> dict[str, int]:
        self._member.raise_earlier_errors()
        return {
            "timeout_us": self._member.timeout_us(options.timeout_seconds),
            "max_sms": as_int(options.max_sms, "the number of SMs"),
        }

    def _columns(self, topk_idx: torch.Tensor) -> int:
        columns = matrix_shape("topk_idx", topk_idx, self.device, torch.int64, None)[1]
        if not columns:
            raise ArgumentError("`topk_idx` has no columns")
        return columns

    def _outline(self, shape: Shape, top_k: int, hidden: int = 0) -> _native.DispatchArgs:
        return _native.DispatchArgs(
            size=ctypes.sizeof(_native.DispatchArgs),
            top_k=as_int(top_k, "top_k"),
            shape=shape.native(hidden),
        )

    def _size(self, query: str, shape: Shape, top_k: int) -> int:
        size = self.query(getattr(moe_lib, query), self._outline(shape, top_k))
        if not size:
            raise ArgumentError(_native.last_error())
        return size

    def handle_bytes(self, shape: Shape, top_k: int) -> int:
        return self._size("wb_moe_handle_bytes_for", shape, top_k)

    def most_rows(self, shape: Shape, top_k: int) -> int:
        """Enough, unless a token names an expert twice."""
        return self._size("wb_moe_most_rows", shape, top_k)

    def count(
        self, stream: int, topk_idx: torch.Tensor, shape: Shape, options: Options
    ) -> tuple[Shape, list[int]]:
        """Collective, and waits. Gives the exact shape, and the rows of each local expert."""
        arguments = self._outline(shape, self._columns(topk_idx))
        self.handle_bytes(shape, arguments.top_k)  # refuses a bad number of experts
        for name, value in self._arguments(options).items():
            setattr(arguments, name, value)
        arguments.tokens = as_int(len(topk_idx), "the number of tokens")
        arguments.topk_idx = address_of(topk_idx)
        exact, counts = _native.MoeShape(), (ctypes.c_int * (shape.experts // self._ranks))()
        self.call(moe_lib.wb_moe_count, arguments, exact, counts, stream)
        self._member.raise_earlier_errors()
        return shape._replace(max_tokens=exact.max_tokens, capacity=exact.capacity), list(counts)

    def check_tokens(self, x: Rows, topk_idx: torch.Tensor, weights: torch.Tensor | None) -> None:
        """Call it before `count`, so that bad tensors start no exchange."""
        top_k = self._columns(topk_idx)
        self._values_of(x, len(topk_idx), weights, top_k)

    def _values_of(
        self, x: Rows, tokens: int | None, weights: torch.Tensor | None, top_k: int
    ) -> torch.Tensor:
        """Checks the rows and their weights."""
        parts = x if isinstance(x, tuple) and len(x) == 2 else (x,)
        if not all(isinstance(part, torch.Tensor) for part in parts):
            raise ArgumentError("`x` must be a tensor, or a tuple of two: rows and scales")
        if isinstance(x, tuple):
            values = x[0]
            dtype = values.dtype if values.itemsize == 1 else torch.float8_e4m3fn
            matrix_shape("x", values, self.device, dtype, tokens)
            require_scales(x[1], self.device, len(values))
            if values.size(1) + 4 * x[1].size(1) > 2 * self._hidden:
                raise ArgumentError(
                    f"a row of `x` with its scales is over {2 * self._hidden} bytes"
                )
        else:
            matrix_shape("x", values := x, self.device, torch.bfloat16, tokens)
        if not values.size(1) or values.size(1) * values.itemsize % 16:
            raise ArgumentError(
                f"a row of `x` has {values.size(1) * values.itemsize} bytes; it must be a "
                "positive multiple of 16"
            )
        if values.size(1) > self._hidden:
            raise ArgumentError(f"`x` has {values.size(1)} channels; the most is {self._hidden}")
        require("topk_weights", weights, self.device, torch.float32, len(values), top_k)
        return values

    def new_routing(self, topk_idx: torch.Tensor, shape: Shape) -> Routing:
        top_k = self._columns(topk_idx)
        handle = self.empty(torch.uint8, self.handle_bytes(shape, top_k))
        return Routing(handle, len(topk_idx), top_k, shape)

    def _take_scales(
        self, arguments: _native.DispatchArgs, scales: torch.Tensor, rows: int, by_column: bool
    ) -> torch.Tensor:
        """Sets the arguments for opaque scales, and gives the tensor that will receive them."""
        words, stride = scales.size(1), round_up(rows, 4)
        received = (
            self.empty(scales.dtype, words, stride).t()[:rows]
            if by_column
            else self.empty(scales.dtype, rows, words)
        )
        arguments.format, arguments.scale_words = _native.MOE_OPAQUE, words
        arguments.scales, arguments.recv_scales = address_of(scales), address_of(received)
        arguments.scale_strides[:] = scales.stride()
        arguments.recv_scales_stride = stride if by_column else 0
        return received

    def dispatch(
        self,
        stream: int,
        x: Rows,
        topk_idx: torch.Tensor | None,
        topk_weights: torch.Tensor | None,
        routing: Routing,
        options: Options,
        *,
        zeroed: bool = False,
        scales_by_column: bool = False,
        statistics: torch.Tensor | None = None,
    ) -> Received:
        """Without `topk_idx` it is a replay. With `zeroed`, all unused rows are zero."""
        shape, top_k = routing.shape, routing.top_k
        values = self._values_of(x, routing.tokens, topk_weights, top_k)
        experts, rows = shape.experts // self._ranks, shape.rows()
        by_rank, packed = shape.layout == _native.MOE_BY_RANK, shape.layout != _native.MOE_PADDED
        require("statistics", statistics, self.device, torch.int32, experts)
        require("the handle", routing.handle, self.device, torch.uint8, None)
        arguments = self._outline(shape, top_k, values.size(1))
        for name, value in self._arguments(options).items():
            setattr(arguments, name, value)
        make = torch.zeros if zeroed else torch.empty
        received = make(rows, values.size(1), dtype=values.dtype, device=self.device)
        weights = None
        if topk_weights is not None:
            columns = (top_k,) if by_rank else ()
            weights = make((rows, *columns), dtype=torch.float32, device=self.device)
        tensors = {
            "x": values,
            "topk_idx": topk_idx,
            "topk_weights": topk_weights,
            "handle": routing.handle,
            "recv_x": received,
            "recv_weights": weights,
            "recv_topk_idx": self.empty(torch.int64, rows, top_k) if by_rank else None,
            "recv_count": (counts := self.empty(torch.int32, experts)),
            "expert_end": self.empty(torch.int32, experts) if packed else None,
            "rank_end": self.empty(torch.int32, self._ranks) if packed else None,
            "cumulative_count": statistics,
        }
        for name, tensor in tensors.items():
            setattr(arguments, name, address_of(tensor))
        arguments.tokens, arguments.handle_bytes = routing.tokens, len(routing.handle)
        arguments.flags = (
            options.flags
            | (_native.MOE_REPLAY if topk_idx is None else 0)
            | (_native.MOE_CARRY_WEIGHTS if topk_weights is not None else 0)
        )
        result: Rows = received
        if isinstance(x, tuple):
            scales = x[1] if any(x[1].stride()) else x[1].contiguous()  # 0, 0 means contiguous
            arguments.row_bytes = values.size(1)
            result = received, self._take_scales(arguments, scales, rows, scales_by_column)
        self.call(moe_lib.wb_moe_dispatch, arguments, _native.MOE_BOTH, stream)
        ids, ends = tensors["recv_topk_idx"], (tensors["expert_end"], tensors["rank_end"])
        return Received(result, weights, ids, counts, *ends, routing)

    def combine(
        self,
        stream: int,
        x: torch.Tensor,
        row_weights: torch.Tensor | None,
        routing: Routing,
        options: Options,
        *,
        early: bool = True,
        biases: Sequence[torch.Tensor] = (),
        rows: int | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """A plain sum. `rows` is the length of `x`, if it need only reach the last used row."""
        tokens, top_k = routing.tokens, routing.top_k
        rows = routing.shape.rows() if rows is None else rows
        columns = (top_k,) if routing.shape.layout == _native.MOE_BY_RANK else ()
        matrix_shape("x", x, self.device, torch.bfloat16, rows)
        hidden = self._values_of(x, rows, None, top_k).size(1)
        require("topk_weights", row_weights, self.device, torch.float32, rows, *columns)
        require("the handle", routing.handle, self.device, torch.uint8, None)
        if len(biases) > 2:
            raise ArgumentError(f"`bias` has {len(biases)} tensors; it may have two")
        for bias in biases:
            require("bias", bias, self.device, torch.bfloat16, tokens, hidden)
        out = self.empty(torch.bfloat16, tokens, hidden)
        weights = None if row_weights is None else self.empty(torch.float32, tokens, top_k)
        arguments = _native.CombineArgs(
            size=ctypes.sizeof(_native.CombineArgs),
            tokens=tokens,
            top_k=top_k,
            # An empty tensor has no address, and without a used row none is read.
            x=address_of(x) or address_of(routing.handle),
            handle=address_of(routing.handle),
            out=address_of(out),
            shape=routing.shape.native(hidden),
            flags=options.flags | (0 if weights is None else _native.MOE_CARRY_WEIGHTS),
            sum=_native.MOE_EARLY if early else _native.MOE_PLAIN,
            bias=tuple(address_of(bias) for bias in biases),
            out_weights=address_of(weights),
            **self._arguments(options),
        )
        if row_weights is not None:
            arguments.row_weights = address_of(row_weights) or arguments.handle
        self.call(moe_lib.wb_moe_combine, arguments, _native.MOE_BOTH, stream)
        return out, weights
