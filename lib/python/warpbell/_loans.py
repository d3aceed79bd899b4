"""Keeps registered memory in place for as long as any rank can reach it."""

import contextlib
import ctypes
import sys
import threading
import time
import weakref
from typing import Any

import numpy

from ._native import lib
from .errors import ArgumentError

_POLL_SECONDS = 0.05


class _StorageHold:
    """Owns a PyTorch storage's bytes. Its tensors keep a view of them that cannot be resized."""

    def __init__(self, storage: Any) -> None:
        self.storage = storage
        self.key: tuple[int, int] = storage._cdata, storage.data_ptr()
        self.users = 0
        self.owner = sys.modules["torch"]._C._construct_storage_from_data_pointer(
            storage.data_ptr(), storage.device, storage.nbytes()
        )


# One for each storage, however many buffers lie in it. A collection may end a loan under the lock.
_holds: dict[tuple[int, int], _StorageHold] = {}
_holds_lock = threading.RLock()


def _hold_storage(storage: Any) -> _StorageHold | None:
    if not hasattr(storage, "_swap_data_ptr_"):  # an older PyTorch; Loan.check notices a move
        return None
    fresh = _StorageHold(storage)
    with _holds_lock:
        hold = _holds.setdefault(fresh.key, fresh)
        hold.users += 1
        if hold is fresh:
            storage._swap_data_ptr_(hold.owner)
    return hold


def _release_storage(hold: _StorageHold) -> None:
    with _holds_lock:
        hold.users -= 1
        if hold.users:
            return
        del _holds[hold.key]
        if hold.storage.data_ptr() == hold.owner.data_ptr():  # share_memory_ moves it
            hold.storage._swap_data_ptr_(hold.owner)


class Loan:
    """Registered memory. Only `end` lets it go: not the collector, and not Python's exit."""

    def __init__(self, array: Any, address: int, nbytes: int) -> None:
        self._address, self._nbytes = address, nbytes
        self._held: list[object] = []
        while isinstance(array, numpy.ndarray):
            self._held += [array, weakref.ref(array)]  # NumPy resizes none with a weak reference
            array = array.base
        self._held.append(array)
        with contextlib.suppress(TypeError, BufferError):
            self._held.append(memoryview(array))  # keeps a bytearray's size, and an mmap open
        self._storage = array.untyped_storage() if hasattr(array, "untyped_storage") else None
        self._start = None if self._storage is None else self._storage.data_ptr()
        self._hold = _hold_storage(self._storage)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def check(self) -> None:
        if self._storage is not None and self._storage.data_ptr() != self._start:
            raise ArgumentError("a registered tensor's storage has been moved or resized")

    def end(self) -> None:
        if self._hold:
            _release_storage(self._hold)
        self._held, self._storage, self._hold = [], None, None
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(self))

    def _is_out(self) -> bool:
        return bool(self._nbytes and lib.wb_reclaim(self._address, self._nbytes, 0))

    def _end_later(self) -> None:
        while self._is_out():
            time.sleep(_POLL_SECONDS)
        self.end()

    def end_when_unreachable(self) -> None:
        if not self._is_out():
            self.end()
            return
        with contextlib.suppress(RuntimeError):  # Python is exiting, so the memory stays
            threading.Thread(target=self._end_later, name="wb-reclaim", daemon=True).start()
