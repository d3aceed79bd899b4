"""Warpbell from Python: a thin layer over the C library. docs/python.md is the manual."""

from . import _native
from .communicator import Communicator, Team
from .errors import (
    AbortedError,
    ArgumentError,
    Error,
    MismatchError,
    NoMemoryError,
    PeerError,
    SystemFailure,
    TimedOutError,
    UnsupportedError,
)
from .memory import SymmetricBuffer

__all__ = [
    "ANY_PEER",
    "SIGNAL_BYTES",
    "AbortedError",
    "ArgumentError",
    "Communicator",
    "Error",
    "MismatchError",
    "NoMemoryError",
    "PeerError",
    "SymmetricBuffer",
    "SystemFailure",
    "Team",
    "TimedOutError",
    "UnsupportedError",
    "get_include",
    "get_library_dir",
]

__version__: str = _native.lib.wb_version().decode()

ANY_PEER = -1
SIGNAL_BYTES = 32


def get_include() -> str:
    """The include path for kernels and extensions: all that <warpbell/device.h> needs."""
    return str(_native.HOME / "include")


def get_library_dir() -> str:
    """Where an extension that calls the host API finds -lwarpbell."""
    return str(_native.HOME / "lib")
