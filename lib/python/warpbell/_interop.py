"""Other libraries' groups, streams and arrays, without importing any that the program has not."""

import ctypes
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy

from .errors import ArgumentError

_DLPACK_CPU, _DLPACK_CUDA = 1, 2


@dataclass(frozen=True)
class Group:
    rank: int
    size: int
    allgather: Callable[[bytes], list[bytes]]


def group_of(group: Any) -> Group:
    """From a torch.distributed process group of any backend, or an mpi4py communicator."""
    if hasattr(group, "Get_rank"):
        return Group(group.Get_rank(), group.Get_size(), group.allgather)
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not isinstance(group, distributed.ProcessGroup):
        raise ArgumentError(
            f"the group is {group!r}, not a torch.distributed process group that this rank is in, "
            "nor an mpi4py communicator"
        )

    def allgather(mine: bytes) -> list[bytes]:
        gathered = [b""] * group.size()
        distributed.all_gather_object(gathered, mine, group=group)
        return gathered

    return Group(group.rank(), group.size(), allgather)


def stream_pointer(stream: Any, device: int | None) -> int:
    """None is PyTorch's current stream if it uses CUDA, else CuPy's, else the default stream."""
    if device is None:
        return 0
    if stream is None:
        torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
        if torch and torch.cuda.is_initialized():
            stream = torch.cuda.current_stream(device)
        else:
            stream = cupy.cuda.get_current_stream(device) if cupy else 0
    pointer = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if not isinstance(pointer, int):
        raise ArgumentError(f"{stream!r} is no PyTorch or CuPy stream, and no stream's address")
    return pointer


def synchronize(device: int) -> None:
    """Waits for the GPU's work, by whichever library the program uses."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and torch.cuda.is_initialized():
        torch.cuda.synchronize(device)
    elif cupy:
        cupy.cuda.Device(device).synchronize()


def extent_of(array: Any, device: int | None) -> tuple[int, int]:
    """The address and size of a contiguous tensor or array on a rank's device."""
    if hasattr(array, "data_ptr"):
        address, size = array.data_ptr(), array.numel() * array.element_size()
        contiguous, on_gpu = array.is_contiguous(), array.is_cuda
    else:
        on_gpu = hasattr(array, "__cuda_array_interface__")
        view = getattr(array, "__cuda_array_interface__" if on_gpu else "__array_interface__", None)
        if view is None or view["data"][1]:
            raise ArgumentError(f"this {type(array).__name__} is no writable tensor or array")
        address, contiguous = view["data"][0], view.get("strides") is None
        size = math.prod(view["shape"]) * numpy.dtype(view["typestr"]).itemsize
    if not contiguous:
        raise ArgumentError("the tensor is not contiguous")
    if on_gpu != (device is not None):
        raise ArgumentError(
            f"the tensor is in {'GPU' if on_gpu else 'host'} memory, but this is a "
            f"{'CPU' if device is None else 'GPU'} rank"
        )
    return address, size


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


# The structs of dlpack.h, under its names.
class _DLDevice(ctypes.Structure):
    _fields_ = (("device_type", ctypes.c_int32), ("device_id", ctypes.c_int32))


class _DLDataType(ctypes.Structure):
    _fields_ = (("code", ctypes.c_uint8), ("bits", ctypes.c_uint8), ("lanes", ctypes.c_uint16))


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", _DLDevice),
        ("ndim", ctypes.c_int32),
        ("dtype", _DLDataType),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _DLManagedTensor(ctypes.Structure):
    _fields_ = (
        ("dl_tensor", _DLTensor),
        ("manager_ctx", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
    )


class _DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),  # major, minor
        ("manager_ctx", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("dl_tensor", _DLTensor),
    )


def _tensor_in(capsule: object) -> Any:
    """The DLTensor inside a capsule of either kind. It is valid while the capsule is."""
    name = _capsule_name(capsule)
    struct = {b"dltensor": _DLManagedTensor, b"dltensor_versioned": _DLManagedTensorVersioned}[name]
    return struct.from_address(_capsule_pointer(capsule, name)).dl_tensor


def dlpack_device(device: int | None) -> tuple[int, int]:
    return (_DLPACK_CPU, 0) if device is None else (_DLPACK_CUDA, device)


class Export:
    """Bytes in a rank's memory, for DLPack. It and its `owner` live as long as any tensor on it."""

    def __init__(self, address: int, nbytes: int, device: int | None, owner: object) -> None:
        self.owner = owner
        self.device = device
        self.__array_interface__ = {
            "data": (address, False),
            "shape": (nbytes,),
            "typestr": "|u1",
            "version": 3,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack_device(self.device)

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("a Warpbell buffer can only be shared where it is; copy the tensor")
        # NumPy makes the capsule, because a deleter has to be in C. It never reads the memory.
        array: Any = numpy.asarray(self)
        versioned = max_version is not None and numpy.lib.NumpyVersion(numpy.__version__) >= "2.1.0"
        capsule = array.__dlpack__(max_version=max_version) if versioned else array.__dlpack__()
        _tensor_in(capsule).device = _DLDevice(*self.__dlpack_device__())
        return capsule
