"""A wb_moe of the low-latency mode: how large it is made, and the tensors of its calls."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from .. import _native
from ..errors import ArgumentError
from ..moe.calls import Calls, Shape
from ..moe.member import Member
from ..moe.native import MAX_SMALL_TOKENS, MAX_TOKENS, make_config, registered_bytes
from ..moe.tensors import allocator, round_up

TOP_K = 16  # DeepEP's limit is 11, and the memory grows with it
HIDDEN = 8192  # DeepEP's limit: a Buffer is told only a number of bytes
_TENSOR_ALIGNMENT = 256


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
        self.exchange, self.ranks, self.shape, self.hidden = exchange, ranks, shape, hidden
        self.rows = experts, rows = shape.experts // ranks, ranks * shape.max_tokens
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
        # One allocation holds the counts, the library's handle and the two tensors of DeepEP's.
        self.handle_at = round_up(4 * experts, _TENSOR_ALIGNMENT)
        self.layout_range_at = self.handle_at + round_up(handle_bytes, _TENSOR_ALIGNMENT)
        self.src_info_at = self.layout_range_at + round_up(8 * experts * ranks, _TENSOR_ALIGNMENT)
        self.new_routing = new(torch.int32, self.src_info_at // 4 + experts * rows)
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


class Handle(Sequence[Any]):
    """Reads as DeepEP's (src_info, layout_range, max tokens, hidden, experts). Few callers do read
    it, so the two tensors are made only then."""

    def __init__(self, padded: Padded, memory: torch.Tensor, choices: torch.Size) -> None:
        self.padded, self.memory, self.choices = padded, memory, choices

    def __iter__(self) -> Iterator[Any]:
        padded, (experts, rows) = self.padded, self.padded.rows
        src_info = self.memory[padded.src_info_at // 4 :].view(experts, rows)
        ranges = self.memory[padded.layout_range_at // 4 :][: 2 * experts * padded.ranks]
        layout_range = ranges.view(torch.int64).view(experts, padded.ranks)
        shape = padded.shape
        return iter((src_info, layout_range, shape.max_tokens, padded.hidden, shape.experts))

    def __getitem__(self, index: Any) -> Any:
        return tuple(self)[index]

    def __len__(self) -> int:
        return 5
