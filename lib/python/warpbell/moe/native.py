"""One wb_moe, and its calls that take no tensor."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable

import torch

from .. import _native
from .._native import as_int, moe_lib, quick_poll
from ..communicator import Communicator
from ..errors import ArgumentError

MAX_TOKENS = _native.constant("moe.h", "WB_MOE_MAX_TOKENS")
MAX_SMALL_TOKENS = _native.constant("moe.h", "WB_MOE_MAX_SMALL_TOKENS")
MAX_TOP_K = _native.constant("moe.h", "WB_MOE_MAX_TOP_K")
_CLOSED = "the communicator is closed"


def make_config(**numbers: int) -> _native.MoeConfig:
    return _native.MoeConfig(
        size=ctypes.sizeof(_native.MoeConfig),
        trap_in_graphs=True,  # frameworks check nothing after a replay
        **{name: as_int(value, name) for name, value in numbers.items()},
    )


def registered_bytes(config: _native.MoeConfig, ranks: int) -> int:
    nbytes: int = moe_lib.wb_moe_registered_bytes(config, as_int(ranks, "the number of ranks"))
    if not nbytes:
        raise ArgumentError(_native.last_error())
    return nbytes


class _Moe:
    """Owns the wb_moe. It is abandoned, since wb_moe_destroy would wait for the other ranks."""

    def __init__(self, address: int, comm: Communicator) -> None:
        self.address = address
        self.resources = comm._open()
        # At exit this would come before the buffer has waited for its kernels.
        self.abandon = weakref.finalize(self, moe_lib.wb_moe_abandon, address)
        self.abandon.atexit = False


class NativeMoe:
    """Making one is collective. `numbers` are fields of a wb_moe_config."""

    @torch.inference_mode(False)  # or its mask could be used in that mode only
    def __init__(self, comm: Communicator, device: torch.device, **numbers: int) -> None:
        made = ctypes.c_void_p()
        with comm._refusing():
            config = make_config(**numbers)
        moe_lib.wb_moe_create(comm._held(), config, made)
        self._comm = comm
        self._moe: _Moe | None = _Moe(made.value or 0, comm)
        self._state = self._moe.resources.state
        self.device = device
        mask = comm._export(self.query(moe_lib.wb_moe_mask), 4 * comm.max_ranks)
        self.mask = torch.utils.dlpack.from_dlpack(mask).view(torch.int32)

    def close(self) -> None:
        """Once its kernels have ended. The registered memory goes with the communicator."""
        self._moe = None
        del self.mask

    def destroy(self) -> None:
        """Collective. Frees the registered memory too."""
        self.call(moe_lib.wb_moe_destroy)
        assert self._moe is not None
        self._moe.abandon.detach()
        self.close()

    def call(self, function: Callable[..., int], *arguments: object) -> None:
        """Calls the library with the wb_moe *, which no other thread can free meanwhile. Raises for
        the status, and once the communicator is closed."""
        moe, state = self._moe, self._state
        state.quick_calls.append(None)
        try:
            status = None if moe is None or state.flushed else function(moe.address, *arguments)
        finally:
            state.quick_calls.pop()
            del moe  # or a traceback would keep the communicator
        if status != 0:
            self._comm._open()  # says why, if it is closed or this is a forked child
            raise _native.error_for(status) if status else ArgumentError(_CLOSED)

    def query(self, function: Callable[..., int], *arguments: object) -> int:
        """Like `call`, for a function that gives no status."""
        if (moe := self._moe) is None:
            raise ArgumentError(_CLOSED)
        return function(self._comm._held(moe.address), *arguments)

    def is_well(self) -> bool:
        """Whether `poll` would pass."""
        moe = self._moe
        return not (moe is None or self._state.flushed or quick_poll(moe.address))

    def poll(self) -> None:
        self.call(moe_lib.wb_moe_poll)

    def check(self, stream: int) -> None:
        self.call(moe_lib.wb_moe_status, stream)

    def mask_rank(self, rank: int, stream: int) -> None:
        self.call(moe_lib.wb_moe_mask_rank, rank, stream)

    def reset(self, stream: int) -> None:
        self.call(moe_lib.wb_moe_reset, stream)

    def empty(self, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return torch.empty(*shape, dtype=dtype, device=self.device)
