"""Keeps registered memory in place for as long as any rank can reach it."""

import contextlib
import ctypes
import threading
import time
import weakref
from typing import Any

import numpy

from ._native import lib
from ._storage import StorageHold
from .errors import ArgumentError

_POLL_SECONDS = 0.05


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
        is_tensor = hasattr(array, "untyped_storage")
        self._hold = StorageHold.take(array.untyped_storage()) if is_tensor else None
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def check(self) -> None:
        hold = self._hold
        if hold and hold.has_moved():
            raise ArgumentError("a registered tensor's storage has been moved")

    def end(self) -> None:
        if self._hold:
            self._hold.release()
        self._held, self._hold = [], None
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
