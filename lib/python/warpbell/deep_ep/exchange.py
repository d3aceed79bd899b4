"""One wb_moe, with the tensors that its calls take and give."""

from __future__ import annotations

import ctypes
import weakref
from typing import NamedTuple

import torch

from .. import _native
from .._native import as_int, moe_lib
from ..communicator import Communicator
from ..errors import ArgumentError

MAX_TOP_K = 16  # DeepEP's limit is 11, and the memory grows with it
MAX_SMALL_TOKENS = _native.constant("moe.h", "WB_MOE_MAX_SMALL_TOKENS")


class Shape(NamedTuple):
    max_tokens: int
    hidden: int
    experts: int

    def config(self, shrink: bool = False) -> _native.MoeConfig:
        """With the largest top-k: a rank cannot know which the others use, now or later."""
        numbers = {name: as_int(value, name) for name, value in self._asdict().items()}
        numbers["top_k"] = min(self.experts, MAX_TOP_K)
        if 0 < numbers["max_tokens"] <= MAX_SMALL_TOKENS:
            numbers["small_tokens"] = numbers["max_tokens"]  # or a hook would overlap nothing
        return _native.MoeConfig(
            size=ctypes.sizeof(_native.MoeConfig),
            shrink=shrink,
            trap_in_graphs=True,  # frameworks check nothing after a replay
            **numbers,
        )


def address_of(tensor: torch.Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


class _Moe:
    """Owns the wb_moe. It is abandoned, since wb_moe_destroy would wait for the other ranks."""

    def __init__(self, address: int) -> None:
        self.address = address
        # At exit this would come before the buffer has waited for its kernels.
        weakref.finalize(self, moe_lib.wb_moe_abandon, address).atexit = False


class _Held:
    """The wb_moe * as an argument. It keeps it from other threads until the call ends."""

    def __init__(self, moe: _Moe, comm: Communicator) -> None:
        self._moe = moe
        self._as_parameter_ = comm._held(moe.address)


class Exchange:
    """Making one is collective."""

    @torch.inference_mode(False)  # or its tensors could be written in that mode only
    def __init__(
        self, comm: Communicator, device: torch.device, shape: Shape, shrink: bool
    ) -> None:
        made = ctypes.c_void_p()
        with comm._refusing():
            config = shape.config(shrink)
        moe_lib.wb_moe_create(comm._held(), config, made)
        self._comm = comm
        self._moe: _Moe | None = _Moe(made.value or 0)
        self.shape = shape
        self.device = device
        self.handle_bytes: int = moe_lib.wb_moe_handle_bytes(made)
        self.rows = (shape.experts // comm.nranks, comm.nranks * shape.max_tokens)
        mask = comm._export(moe_lib.wb_moe_mask(made), 4 * comm.nranks)
        self.mask = torch.utils.dlpack.from_dlpack(mask).view(torch.int32)
        self._outboxes: list[torch.Tensor | None] = [None, None]

    def close(self) -> None:
        """Once its kernels have ended. The registered memory goes with the communicator."""
        self._moe = None
        self._outboxes = [None, None]
        del self.mask

    def held(self) -> _Held:
        """Raises once the communicator is closed."""
        if self._moe is None:
            raise ArgumentError("the communicator is closed")
        return _Held(self._moe, self._comm)

    def poll(self) -> None:
        moe_lib.wb_moe_poll(self.held())

    def check(self, stream: int) -> None:
        moe_lib.wb_moe_status(self.held(), stream)

    def mask_rank(self, rank: int, stream: int) -> None:
        moe_lib.wb_moe_mask_rank(self.held(), rank, stream)

    def reset(self, stream: int) -> None:
        moe_lib.wb_moe_reset(self.held(), stream)

    def empty(self, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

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


def require(
    name: str,
    tensor: torch.Tensor | None,
    device: torch.device,
    dtype: torch.dtype,
    *shape: int | None,
) -> None:
    """None in `shape` is any length. A missing tensor passes."""
    if tensor is None:
        return
    fits = tensor.dim() == len(shape) and all(
        wanted in (None, got) for wanted, got in zip(shape, tensor.shape, strict=True)
    )
    if fits and tensor.dtype == dtype and tensor.device == device and tensor.is_contiguous():
        return
    lengths = ", ".join("any" if length is None else str(length) for length in shape)
    raise ArgumentError(
        f"`{name}` must be contiguous {dtype} [{lengths}] on {device}, and is "
        f"{'' if tensor.is_contiguous() else 'strided '}{tensor.dtype} {list(tensor.shape)} "
        f"on {tensor.device}"
    )
