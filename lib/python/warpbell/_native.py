"""The C ABI, through ctypes, which releases the GIL during every call."""

import ctypes
import operator
import re
from ctypes import POINTER, c_bool, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from .errors import BY_STATUS, ArgumentError, Error

_PACKAGE = Path(__file__).resolve().parent

# In a wheel, or else in the checkout that the package lies in.
HOME = _PACKAGE / "native" if (_PACKAGE / "native").is_dir() else _PACKAGE.parents[2] / "build"

RANK_AUTO, DEVICE_AUTO, DEVICE_CPU, DEVICE_GPU = -1, -1, -2, -3
ALL_RANKS, HOST_RANKS, RAIL_RANKS = -1, -2, -3
ID_BYTES = 128
MOE_SEND, MOE_RECEIVE, MOE_BOTH = 1, 2, 3
MOE_BF16, MOE_FP8, MOE_FP8_POW2, MOE_FP8_UE8M0, MOE_OPAQUE = range(5)
MOE_PADDED, MOE_BY_EXPERT, MOE_BY_RANK = range(3)
MOE_CARRY_WEIGHTS, MOE_REPLAY, MOE_ZERO_PADDING, MOE_ALL_WEIGHTS = 1, 2, 4, 8
MOE_WEIGHTED, MOE_PLAIN, MOE_EARLY = range(3)

AllgatherFunction = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_size_t, c_void_p)


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Options(ctypes.Structure):
    _fields_ = (
        *_fields(c_uint32, "size layout"),
        *_fields(c_int, "rank nranks device channels queue_depth timeout_ms"),
        ("id", c_char_p),
        ("address", c_char_p),
        ("allgather", AllgatherFunction),
        ("allgather_arg", c_void_p),
        ("settings", POINTER(c_char_p)),
        ("refusal", c_char_p),
        *_fields(c_int, "max_ranks reserved"),
    )


class Location(ctypes.Structure):
    _fields_ = (("buffer", c_void_p), ("offset", c_size_t))


class MoeConfig(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        *_fields(c_int, "experts top_k hidden max_tokens max_sms reserved shrink trap_in_graphs"),
        ("small_tokens", ctypes.c_int64),
        ("ring_bytes", c_size_t),
    )


class MoeShape(ctypes.Structure):
    _fields_ = (*_fields(c_int, "max_tokens hidden experts layout alignment capacity"),)


class DispatchArgs(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        *_fields(c_int, "tokens top_k"),
        *_fields(c_void_p, "x topk_idx handle recv_x recv_scales recv_count src_info layout_range"),
        ("cumulative_count", c_void_p),
        ("timeout_us", c_uint64),
        *_fields(c_int, "format reserved"),
        ("wait_ns", c_void_p),
        ("shape", MoeShape),
        ("handle_bytes", c_size_t),
        ("x_buffer", c_void_p),
        *_fields(c_int, "flags recv_scales_stride row_bytes scale_words"),
        ("scales", c_void_p),
        ("scale_strides", ctypes.c_int64 * 2),
        *_fields(c_void_p, "topk_weights recv_weights recv_topk_idx src_choice"),
        *_fields(c_void_p, "expert_end rank_end"),
        ("max_sms", ctypes.c_int64),
    )


class CombineArgs(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        *_fields(c_int, "tokens top_k"),
        *_fields(c_void_p, "x topk_weights handle out"),
        ("timeout_us", c_uint64),
        *_fields(c_void_p, "wait_ns topk_idx"),
        ("shape", MoeShape),
        ("x_buffer", c_void_p),
        *_fields(c_int, "flags sum"),
        ("bias", c_void_p * 2),
        *_fields(c_void_p, "row_weights out_weights"),
        ("max_sms", ctypes.c_int64),
    )


def _load(name: str) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(HOME / "lib" / name))
    except OSError as error:
        raise ImportError(
            f"cannot load Warpbell's library (in a checkout, run make): {error}"
        ) from None


lib = _load("libwarpbell.so.0")
moe_lib = _load("libwarpbell_moe.so.0")
libc = ctypes.CDLL(None)


def constant(header: str, name: str) -> int:
    """A number from the headers that came with the library."""
    text = (HOME / "include/warpbell" / header).read_text()
    return int(re.findall(rf"#define {name} (\d+)", text)[0])


def last_error() -> str:
    sentence: bytes = lib.wb_last_error()
    return sentence.decode(errors="replace")


def error_for(status: int) -> Error:
    """Of this thread's last call."""
    return BY_STATUS.get(status, Error)(last_error())


def _raise_on_failure(status: Any, *call: Any) -> Any:
    del call  # or the traceback would keep the communicator
    if status:
        raise error_for(status)


def _in_range(value: int, low: int, high: int, what: str) -> int:
    """ctypes would cut the number off without a word."""
    number = operator.index(value)
    if not low <= number <= high:
        raise ArgumentError(f"{what} is {value}; it must be from {low} to {high}")
    return number


def as_int(value: int, what: str) -> int:
    return _in_range(value, -(2**31), 2**31 - 1, what)


def as_size(value: int, what: str) -> int:
    return _in_range(value, 0, 2**64 - 1, what)


def _declare(library: ctypes.CDLL, result: Any, functions: dict[str, list[Any]]) -> None:
    """A result of Error is a wb_status, which raises."""
    for name, arguments in functions.items():
        function = getattr(library, name)
        function.argtypes = arguments
        function.restype = c_int if result is Error else result
        if result is Error:
            function.errcheck = _raise_on_failure


_ANY, _OUT, _INTS = c_void_p, POINTER(c_void_p), POINTER(c_int)

_declare(
    lib,
    Error,
    {
        "wb_comm_create": [POINTER(Options), _OUT],
        "wb_alloc": [_ANY, c_size_t, _OUT],
        "wb_register": [_ANY, _ANY, c_size_t, _OUT],
        "wb_free": [_ANY, _ANY],
        "wb_team_create": [_ANY, _INTS, c_int, _OUT],
        "wb_team_destroy": [_ANY, _ANY],
        "wb_team_tolerate_loss": [_ANY, _ANY],
        "wb_stream_put_signal": [_ANY, c_int, c_int, Location, Location, c_size_t, Location, _ANY],
        "wb_stream_wait": [_ANY, c_int, c_int, Location, c_uint64, _ANY],
        "wb_stream_barrier": [_ANY, _ANY, _ANY],
        "wb_comm_allgather": [_ANY, c_char_p, _ANY, c_size_t],
        "wb_comm_barrier": [_ANY],
        "wb_comm_refuse": [_ANY, c_char_p],
        "wb_comm_flush": [_ANY],
        "wb_comm_status": [_ANY],
        "wb_comm_clear_status": [_ANY],
        "wb_comm_set_timeouts": [_ANY, c_int, c_int],
        "wb_comm_report": [_ANY, _ANY],
        "wb_comm_abort": [_ANY],
        "wb_comm_connect": [_ANY, _INTS, c_int],
        "wb_comm_invite": [_ANY, _ANY],
        "wb_comm_uninvite": [_ANY, _ANY],
        "wb_comm_regroup": [_ANY, c_int],
    },
)
_declare(
    lib,
    c_int,
    {
        "wb_reclaim": [_ANY, c_size_t, c_int],
        "wb_comm_rank": [_ANY],
        "wb_comm_nranks": [_ANY],
        "wb_comm_max_ranks": [_ANY],
        "wb_comm_epoch": [_ANY],
        "wb_comm_applicants": [_ANY],
        "wb_comm_device": [_ANY],
        "wb_comm_route": [_ANY, c_int],
        "wb_comm_host_ranks": [_ANY, _INTS, c_int],
        "wb_comm_rail_ranks": [_ANY, _INTS, c_int],
    },
)
_declare(lib, c_bool, {"wb_comm_alive": [_ANY, c_int], "wb_comm_connected": [_ANY, c_int]})
_declare(
    lib,
    c_void_p,
    {
        "wb_comm_ctx": [_ANY],
        "wb_buffer_ptr": [_ANY, _ANY],
        "wb_buffer_peer_ptr": [_ANY, _ANY, c_int],
    },
)
_declare(lib, c_char_p, {"wb_comm_engine": [_ANY], "wb_last_error": [], "wb_version": []})
_declare(lib, None, {"wb_comm_destroy": [_ANY]})

_declare(moe_lib, Error, {"wb_moe_create": [_ANY, POINTER(MoeConfig), _OUT]})
_declare(
    moe_lib,
    c_int,  # a wb_status, which NativeMoe.call reads
    {
        "wb_moe_dispatch": [_ANY, POINTER(DispatchArgs), c_int, _ANY],
        "wb_moe_combine": [_ANY, POINTER(CombineArgs), c_int, _ANY],
        "wb_moe_count": [_ANY, POINTER(DispatchArgs), POINTER(MoeShape), _INTS, _ANY],
        "wb_moe_status": [_ANY, _ANY],
        "wb_moe_poll": [_ANY],
        "wb_moe_destroy": [_ANY],
        "wb_moe_mask_rank": [_ANY, c_int, _ANY],
        "wb_moe_reset": [_ANY, _ANY],
    },
)
_declare(
    moe_lib,
    c_size_t,
    {
        "wb_moe_registered_bytes": [POINTER(MoeConfig), c_int],
        "wb_moe_handle_bytes_for": [_ANY, POINTER(DispatchArgs)],
        "wb_moe_most_rows": [_ANY, POINTER(DispatchArgs)],
    },
)
# It never blocks, so it keeps the GIL: no other thread can free the wb_moe meanwhile.
quick_poll = ctypes.PYFUNCTYPE(c_int, _ANY)(("wb_moe_poll", moe_lib))
_declare(moe_lib, c_void_p, {"wb_moe_mask": [_ANY]})
_declare(moe_lib, None, {"wb_moe_abandon": [_ANY]})

_declare(libc, c_void_p, {"open_memstream": [_OUT, POINTER(c_size_t)]})
_declare(libc, None, {"free": [_ANY]})
_declare(libc, c_int, {"fclose": [_ANY]})
