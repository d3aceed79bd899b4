"""A wb_moe of the low-latency mode: how large it is made, and the tensors of its calls."""

from __future__ import annotations

import ctypes
import functools
from typing import NamedTuple

import torch

from .. import _native
from ..errors import ArgumentError
from ..moe.calls import Calls, Shape
from ..moe.member import Member
from ..moe.native import MAX_SMALL_TOKENS, MAX_TOKENS, make_config, registered_bytes
from ..moe.tensors import allocator

TOP_K = 16  # DeepEP's limit is 11, and the memory grows with it
HIDDEN = 8192  # DeepEP's limit: a Buffer is told only a number of bytes


class Limits(NamedTuple):
    max_tokens: int
    hidden: int

    def numbers(self, ranks: int) -> dict[str, int]:
        """Batches are small wherever they can be, or a hook would overlap nothing."""
        small = min(self.max_tokens, MAX_SMALL_TOKENS)
        return {**self._asdict(), "experts": ranks, "top_k": TOP_K, "small_tokens": small}

    def nbytes(self, ranks: int) -> int:
        return registered_bytes(make_config(**self.numbers(ranks)), ranks)

    def cover(self, max_tokens: int, hidden: int) -> bool:
        return max_tokens <= self.max_tokens and hidden <= self.hidden


def size_hint(max_tokens: int, hidden: int, ranks: int, experts: int) -> int:
    """Enough for `limits_within` to cover that shape."""
    shape = make_config(experts=experts, top_k=1, hidden=hidden, max_tokens=max_tokens)
    registered_bytes(shape, ranks)  # refuses a bad one
    tokens = max_tokens if max_tokens <= MAX_SMALL_TOKENS else MAX_TOKENS
    return Limits(tokens, max(hidden, HIDDEN)).nbytes(ranks)


def limits_within(nbytes: int, ranks: int) -> Limits | None:
    """No bisection: more tokens can take fewer bytes, where the rings give way."""
    candidates = (Limits(n, HIDDEN) for n in (MAX_TOKENS, *range(MAX_SMALL_TOKENS, 0, -1)))
    return next((limits for limits in candidates if limits.nbytes(ranks) <= nbytes), None)


class Exchange(Calls):
    def __init__(self, member: Member, limits: Limits, shrink: bool) -> None:
        super().__init__(member, shrink=shrink, **limits.numbers(member.communicator.nranks))
        self.limits = limits
        self.used = Limits(0, 0)
        self.captured = False

    def has_failed(self) -> bool:
        """Waits for the current stream. A masked rank counts."""
        return not self.is_well() or bool(self.mask.any())


class Padded:
    """One shape of an Exchange, with all that its calls have in common made ready."""

    def __init__(self, exchange: Exchange, ranks: int, shape: Shape, hidden: int) -> None:
        self.exchange, self.hidden = exchange, hidden
        experts, rows = shape.experts // ranks, ranks * shape.max_tokens
        self.rows_shape = experts, rows, hidden
        handle_bytes = exchange.handle_bytes(shape, TOP_K)
        self.dispatch_arguments = _native.DispatchArgs(
            size=ctypes.sizeof(_native.DispatchArgs),
            shape=shape.native(hidden),
            handle_bytes=handle_bytes,
        )
        self.combine_arguments = _native.CombineArgs(
            size=ctypes.sizeof(_native.CombineArgs), shape=shape.native(hidden)
        )
        new = functools.partial(allocator, exchange.device)
        self.new_bf16_rows = new(torch.bfloat16, experts, rows, hidden)
        self.new_fp8_rows = new(torch.float8_e4m3fn, experts, rows, hidden)
        self.new_scales = new(torch.float32, experts, rows, -(-hidden // 128), by_column=True)
        self.new_ue8m0_scales = new(torch.int32, experts, rows, -(-hidden // 512), by_column=True)
        self.new_counts = new(torch.int32, experts)
        self.new_src_info = new(torch.int32, experts, rows)
        self.new_layout_range = new(torch.int64, experts, ranks)
        self.new_memory = new(torch.uint8, handle_bytes)
        self.new_sums = exchange.empty(torch.bfloat16, 0).new_empty
        self._outboxes: list[torch.Tensor | None] = [None, None]

    @torch.inference_mode(False)
    def outbox(self) -> torch.Tensor:
        """For the next zero-copy combine. Two take turns, since two combines may be in flight."""
        if self._outboxes[0] is None:
            self._outboxes[0] = self.new_bf16_rows()
        return self.filled_outbox()

    def filled_outbox(self) -> torch.Tensor:
        outbox = self._outboxes[0]
        if outbox is None:
            raise ArgumentError("zero_copy=True needs get_next_low_latency_combine_buffer first")
        return outbox

    def turn_outboxes(self) -> None:
        """Only once a combine is launched: one that was refused may be tried again."""
        self._outboxes.reverse()

    def drop_outboxes(self) -> None:
        self._outboxes = [None, None]


class Handle(tuple[torch.Tensor, torch.Tensor, int, int, int]):
    """(src_info, layout_range, max tokens, hidden, experts), and what the combine needs beside."""

    padded: Padded
    memory: torch.Tensor
    choices: torch.Size
