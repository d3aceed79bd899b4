"""The wb_moe of one low-latency shape, with the tensors that its calls take and give."""

from __future__ import annotations

from typing import NamedTuple

import torch

from .. import _native
from .._native import moe_lib
from ..communicator import Communicator
from ..errors import ArgumentError
from ..moe.native import MAX_SMALL_TOKENS, NativeMoe

TOP_K = 16  # DeepEP's limit is 11, and the memory grows with it


class Shape(NamedTuple):
    max_tokens: int
    hidden: int
    experts: int

    def numbers(self) -> dict[str, int]:
        """With the largest top-k: a rank cannot know which the others use, now or later."""
        small = 0 < self.max_tokens <= MAX_SMALL_TOKENS  # or a hook would overlap nothing
        return {
            **self._asdict(),
            "top_k": min(self.experts, TOP_K),
            "small_tokens": self.max_tokens if small else 0,
        }


class Exchange(NativeMoe):
    @torch.inference_mode(False)  # or its tensors could be written in that mode only
    def __init__(
        self, comm: Communicator, device: torch.device, shape: Shape, shrink: bool
    ) -> None:
        super().__init__(comm, device, shrink=shrink, **shape.numbers())
        self.shape = shape
        self.handle_bytes: int = moe_lib.wb_moe_handle_bytes(self.held())
        self.rows = (shape.experts // comm.nranks, comm.nranks * shape.max_tokens)
        mask = comm._export(moe_lib.wb_moe_mask(self.held()), 4 * comm.nranks)
        self.mask = torch.utils.dlpack.from_dlpack(mask).view(torch.int32)
        self._outboxes: list[torch.Tensor | None] = [None, None]

    def close(self) -> None:
        super().close()
        self._outboxes = [None, None]
        del self.mask

    def scales_for(self, row_format: int) -> torch.Tensor | None:
        """[experts, groups, rows], as the library writes them."""
        if row_format == _native.MOE_BF16:
            return None
        packed = row_format == _native.MOE_FP8_UE8M0
        groups = -(-self.shape.hidden // (512 if packed else 128))
        return self.empty(
            torch.int32 if packed else torch.float32, self.rows[0], groups, self.rows[1]
        )

    @torch.inference_mode(False)
    def outbox(self) -> torch.Tensor:
        """For the next zero-copy combine. Two take turns, since two combines may be in flight."""
        outbox = self._outboxes[0]
        if outbox is None:
            outbox = self._outboxes[0] = self.empty(torch.bfloat16, *self.rows, self.shape.hidden)
        return outbox

    def filled_outbox(self) -> torch.Tensor:
        outbox = self._outboxes[0]
        if outbox is None:
            raise ArgumentError("zero_copy=True needs get_next_low_latency_combine_buffer first")
        return outbox

    def turn_outboxes(self) -> None:
        """Only once a combine is launched: one that was refused may be tried again."""
        self._outboxes.reverse()
