"""Keeps a PyTorch storage from freeing its bytes.

Any view of a storage can resize or move it, so holding or rebinding one tensor is not enough. No
call that all versions have prevents both, so this sets the two fields of c10::StorageImpl that do.
"""

import ctypes
import functools
import sys
import threading
from typing import Any

from .errors import UnsupportedError


class _Fields(ctypes.Structure):
    """A StorageImpl after its reference counts, whose size depends on the version."""

    _fields_ = (
        ("data", ctypes.c_uint64),
        ("owner", ctypes.c_uint64 * 2),  # a deleter and its argument
        ("device", ctypes.c_uint64),
        ("nbytes", ctypes.c_uint64),
        ("symbolic", ctypes.c_bool),
        ("resizable", ctypes.c_bool),
    )


@functools.cache
def _fields_offset() -> int:
    """Checked on a sample, by reading only, so that another layout is refused."""
    torch = sys.modules["torch"]
    for offset in (16, 24):
        sample = torch.empty(4321, dtype=torch.uint8, device="cpu")
        fields = _Fields.from_address(sample.untyped_storage()._cdata + offset)
        address = sample.data_ptr()
        if (fields.data, fields.nbytes) == (address, 4321) and fields.resizable:
            sample.numpy()  # ends its resizing
            if not fields.resizable:
                return offset
    raise UnsupportedError(
        f"the tensors of PyTorch {torch.__version__} cannot be kept in place; "
        "use Communicator.alloc and SymmetricBuffer.tensor"
    )


def _fields_of(storage: Any) -> _Fields:
    return _Fields.from_address(storage._cdata + _fields_offset())


def _stand_in(storage: Any) -> Any:
    """A storage whose owner can take the place of a CPU storage's. Shared memory stays shared."""
    kind = type(storage)
    if not storage.is_shared():
        return kind(0, device="cpu")
    try:
        descriptor = storage._get_shared_fd()
    except RuntimeError:  # it is shared by name
        return kind._new_shared_filename_cpu(*storage._share_filename_cpu_())
    if descriptor < 0:  # a mapped file
        return kind(0, device="cpu")
    return kind._new_shared_fd_cpu(descriptor, storage.nbytes())


class StorageHold:
    """While it lasts the storage cannot be resized, and one that moves leaves its bytes here."""

    def __init__(self, storage: Any) -> None:
        self._storage, self._fields = storage, _fields_of(storage)
        self._address: int = storage.data_ptr()
        self._key = storage._cdata, self._address
        self._users = 0
        # share_memory_ moves only CPU storages, and record_stream needs a GPU storage's own owner.
        self._keeper = _stand_in(storage) if storage.device.type == "cpu" else None
        self._was_resizable = False

    def _swap_owners(self) -> None:
        if self._keeper is not None:
            ours, theirs = _fields_of(self._keeper).owner, self._fields.owner
            ours[:], theirs[:] = theirs[:], ours[:]

    def has_moved(self) -> bool:
        return bool(self._fields.data != self._address)

    @classmethod
    def take(cls, storage: Any) -> "StorageHold":
        fresh = cls(storage)
        with _holds_lock:
            hold = _holds.setdefault(fresh._key, fresh)
            hold._users += 1
            if hold is fresh:
                hold._was_resizable, hold._fields.resizable = hold._fields.resizable, False
                hold._swap_owners()
        return hold

    def release(self) -> None:
        with _holds_lock:
            self._users -= 1
            if self._users:
                return
            del _holds[self._key]
            if not self.has_moved():
                self._swap_owners()
                self._fields.resizable = self._was_resizable


# One for each storage, however many buffers lie in it. A collection may end a loan under the lock.
_holds: dict[tuple[int, int], StorageHold] = {}
_holds_lock = threading.RLock()
