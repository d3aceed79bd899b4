"""Symmetric buffers, and tensors on them."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ._interop import Export, dlpack_device
from ._native import Location, as_int, as_size, lib
from .errors import ArgumentError

if TYPE_CHECKING:
    import torch

    from ._loans import Loan
    from .communicator import Communicator


class SymmetricBuffer:
    """Memory of one size on every rank, from Communicator.alloc or Communicator.register.

    To DLPack it is a vector of bytes: torch.from_dlpack(buffer), cupy.from_dlpack(buffer).
    """

    def __init__(
        self, comm: Communicator, handle: int, nbytes: int, loan: Loan | None = None
    ) -> None:
        self.nbytes = nbytes
        self._loan = loan
        self._comm = comm
        self._handle: int | None = handle
        self._exports: weakref.WeakSet[Export] = weakref.WeakSet()

    def _live_handle(self) -> int:
        if self._handle is None:
            raise ArgumentError("the buffer has been freed")
        return self._handle

    @property
    def handle(self) -> int:
        """A kernel's wb_buffer argument."""
        return self._live_handle()

    @property
    def address(self) -> int:
        """Of this rank's copy."""
        address: int | None = lib.wb_buffer_ptr(self._comm._held(), self._live_handle())
        if address is None:  # by an extension
            raise ArgumentError("the buffer has been freed")
        return address

    def at(self, offset: int) -> Location:
        """A place for the stream-ordered calls."""
        if self._loan:
            self._loan.check()
        return Location(self._live_handle(), as_size(offset, "the offset"))

    def tensor(
        self,
        dtype: torch.dtype,
        shape: Sequence[int] | None = None,
        offset: int = 0,
        *,
        peer: int | None = None,
    ) -> torch.Tensor:
        """This rank's copy, or a mapped peer's, from byte `offset` on. Without a shape, a vector
        of all that fits."""
        import torch

        item = dtype.itemsize
        shape = (max(self.nbytes - offset, 0) // item,) if shape is None else tuple(shape)
        nbytes = math.prod(shape) * item
        if min(offset, *shape, 0) < 0 or offset % item or offset + nbytes > self.nbytes:
            raise ArgumentError(
                f"{dtype} {list(shape)} at offset {offset} is misaligned, or does not fit the "
                f"buffer's {self.nbytes} bytes"
            )
        copy = self if peer in (None, self._comm.rank) else self._export_of(peer)
        return (
            torch.utils.dlpack.from_dlpack(copy)[offset : offset + nbytes].view(dtype).view(shape)
        )

    def _export_of(self, peer: Any) -> Export:
        comm, peer = self._comm, as_int(peer, "the peer")
        if comm.route(peer) != "mapped":
            raise ArgumentError(f"rank {peer} is queued, so only puts and gets reach its copy")
        address = lib.wb_buffer_peer_ptr(comm._held(), self._live_handle(), peer)
        if address is None:  # by an extension
            raise ArgumentError("the buffer has been freed")
        export = comm._export(address, self.nbytes)
        self._exports.add(export)
        comm._open().peer_exports.add(export)
        return export

    def free(self) -> None:
        """Collective. Tensors that were made from the buffer must be gone."""
        with self._comm._refusing():
            if self._exports:
                raise ArgumentError("the buffer cannot be freed while tensors made from it exist")
            handle = self._live_handle()
        try:
            self._comm._free(handle)
        finally:
            if not lib.wb_buffer_ptr(self._comm._held(), handle):
                self._handle = None

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack_device(self._comm.device)

    def __dlpack__(self, **options: Any) -> Any:
        export = self._comm._export(self.address, self.nbytes)
        self._exports.add(export)
        return export.__dlpack__(**options)
