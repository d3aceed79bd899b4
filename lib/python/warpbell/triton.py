"""The device API for @triton.jit kernels. Launch them with `extern_libs=EXTERN_LIBS`.

A program makes each call as a whole, with scalar arguments. Offsets and sizes count bytes. The
calls that move data or wait return a status, which is OK or an error for Communicator.check to
explain. docs/python.md is the manual.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

from ._native import HOME

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("warpbell.triton needs Triton: pip install 'triton>=3.6'") from error

if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 6):
    raise ImportError(f"warpbell.triton needs Triton 3.6 or later, not {triton.__version__}")

EXTERN_LIBS = {name: str(HOME / f"lib/{name}.bc") for name in ("warpbell_sm80", "warpbell_sm90")}

if not all((HOME / path).is_file() for path in EXTERN_LIBS.values()):
    raise ImportError(
        "this Warpbell was built without clang, and so lacks the bitcode for Triton; "
        "install clang, and then install Warpbell again"
    )

SET, ADD = tl.constexpr(0), tl.constexpr(1)
ANY_PEER = tl.constexpr(-1)
SIGNAL_BYTES = tl.constexpr(32)
OK, ERR_ARG = tl.constexpr(0), tl.constexpr(1)
ERR_MISMATCH, ERR_TIMEOUT, ERR_PEER, ERR_ABORTED = map(tl.constexpr, range(5, 9))

_WARP, _BLOCK = 1, 2

Value = Any
"""What Triton passes while it compiles: a scalar tensor, or a constant."""
Pair = Any
"""A link or a ref."""

_builtin = cast("Callable[[Callable[..., Value]], Callable[..., Value]]", tl.core.builtin)


def _word(semantic: Any, call: str, value: Value) -> Value:
    tensor = semantic.to_tensor(value)
    if tensor.type.is_block() or not (tensor.dtype.is_int() or tensor.dtype.is_ptr()):
        raise TypeError(f"warpbell.triton.{call} takes scalar integers, not {tensor.type}")
    return semantic.cast(tensor, tl.int64)


def _handle(semantic: Any, handle: Value) -> Value:
    """Triton makes a parameter that is annotated `int` an int32, and cuts its value short."""
    tensor = semantic.to_tensor(handle)
    if tensor.dtype not in (tl.int64, tl.uint64):
        raise TypeError(f"a handle must be a tl.int64, but this is {tensor.dtype}")
    return tensor


def _call(semantic: Any, name: str, *arguments: Value, gives: Any = tl.int32) -> Value:
    """Calls lib/triton/calls.cu."""
    options = semantic.builder.options
    arch = str(getattr(options, "arch", "")).removeprefix("sm").rstrip("af")
    if not arch.isdecimal() or int(arch) < 80:
        raise NotImplementedError(f"Warpbell needs an NVIDIA GPU of sm_80 or later, not {arch}")
    target = "sm90" if int(arch) >= 90 else "sm80"
    if f"warpbell_{target}" not in dict(options.extern_libs):
        raise ValueError("launch this kernel with extern_libs=warpbell.triton.EXTERN_LIBS")
    scope = semantic.to_tensor(_WARP if options.num_warps == 1 else _BLOCK)
    words = [scope, *(_word(semantic, name, argument) for argument in arguments)]
    symbols = {tuple(word.dtype for word in words): (f"warpbell_{name}_{target}", tl.int64)}
    result = tl.core.extern_elementwise("", "", words, symbols, is_pure=False, _semantic=semantic)
    return semantic.cast(result, gives)


def _ordered_call(semantic: Any, name: str, *arguments: Value) -> Value:
    """A call that moves data or waits.

    Triton pipelines a loop by starting its loads some turns early, so before their wait. It leaves
    a loop with a barrier as it was written.
    """
    status = _call(semantic, name, *arguments)
    semantic.debug_barrier()
    return status


class _Link(NamedTuple):
    ctx: Value
    route: Value


class _Ref(NamedTuple):
    local: Value
    extent: Value


def _halves(kind: Any, *pairs: Pair) -> list[Value]:
    """A (buffer, offset) or a swapped argument would be taken for an address, so it is refused."""
    for pair in pairs:
        if getattr(getattr(pair, "type", None), "fields", None) != list(kind._fields):
            maker = "link_to" if kind is _Link else "at"
            raise TypeError(f"this argument must come from warpbell.triton.{maker}")
    return [half for pair in pairs for half in pair]


def _pair(kind: Any, low: Value, high: Value) -> Pair:
    return tl.tuple([low, high], tl.tuple_type([low.type, high.type], list(kind._fields)))


@_builtin
def rank(ctx: Value, _semantic: Any = None) -> Value:
    return _call(_semantic, "rank", _handle(_semantic, ctx))


@_builtin
def nranks(ctx: Value, _semantic: Any = None) -> Value:
    return _call(_semantic, "nranks", _handle(_semantic, ctx))


@_builtin
def alive(ctx: Value, peer: Value, _semantic: Any = None) -> Value:
    return _call(_semantic, "alive", _handle(_semantic, ctx), peer, gives=tl.int1)


@_builtin
def link_to(ctx: Value, peer: Value, channel: Value = 0, _semantic: Any = None) -> Pair:
    route = _call(_semantic, "link_to", _handle(_semantic, ctx), peer, channel, gives=tl.int64)
    return _pair(_Link, _word(_semantic, "link_to", ctx), route)


@_builtin
def at(buffer: Value, offset: Value = 0, _semantic: Any = None) -> Pair:
    """A ref: the same place on every rank."""
    buffer = _handle(_semantic, buffer)
    halves = (_call(_semantic, half, buffer, offset, gives=tl.int64) for half in _Ref._fields)
    return _pair(_Ref, *halves)


def _pointer(semantic: Any, address: Value, dtype: Value) -> Value:
    return semantic.cast(address, tl.pointer_type(getattr(dtype, "value", dtype)))


@_builtin
def local(ref: Pair, dtype: Value, _semantic: Any = None) -> Value:
    """A pointer into this rank's copy; null outside a live buffer."""
    return _pointer(_semantic, _halves(_Ref, ref)[0], dtype)


@_builtin
def peer_ptr(link: Pair, ref: Pair, dtype: Value, _semantic: Any = None) -> Value:
    """A pointer into the peer's copy; null if the peer is queued or the link has failed."""
    where = (*_halves(_Link, link), *_halves(_Ref, ref))
    return _pointer(_semantic, _call(_semantic, "peer_ptr", *where, gives=tl.int64), dtype)


@_builtin
def put(link: Pair, dst: Pair, src: Pair, nbytes: Value, _semantic: Any = None) -> Value:
    return _ordered_call(_semantic, "put", *_halves(_Link, link), *_halves(_Ref, dst, src), nbytes)


@_builtin
def get(link: Pair, dst: Pair, src: Pair, nbytes: Value, _semantic: Any = None) -> Value:
    """`src` is the peer's. The bytes have landed after a flush."""
    return _ordered_call(_semantic, "get", *_halves(_Link, link), *_halves(_Ref, dst, src), nbytes)


@_builtin
def put_signal(
    link: Pair,
    dst: Pair,
    src: Pair,
    nbytes: Value,
    sig: Pair,
    op: Value,
    value: Value,
    _semantic: Any = None,
) -> Value:
    transfer = (*_halves(_Link, link), *_halves(_Ref, dst, src), nbytes)
    return _ordered_call(_semantic, "put_signal", *transfer, *_halves(_Ref, sig), op, value)


@_builtin
def put_many(
    link: Pair, dst: Pair, src: Pair, entries: Value, count: Value, _semantic: Any = None
) -> Value:
    """`entries` points to int64 triples: the offsets from `dst` and from `src`, and the bytes."""
    if getattr(entries.dtype, "element_ty", None) not in (tl.int64, tl.uint64):
        raise TypeError(f"put_many's entries must point to int64, but are {entries.dtype}")
    ends = (*_halves(_Link, link), *_halves(_Ref, dst, src))
    return _ordered_call(_semantic, "put_many", *ends, entries, count)


@_builtin
def signal(link: Pair, sig: Pair, op: Value, value: Value, _semantic: Any = None) -> Value:
    return _ordered_call(_semantic, "signal", *_halves(_Link, link), *_halves(_Ref, sig), op, value)


@_builtin
def fetch_add(link: Pair, word: Pair, value: Value, result: Pair, _semantic: Any = None) -> Value:
    """Of 64 bits. The old value is at `result`, in this rank's copy, after a flush."""
    target = (*_halves(_Link, link), *_halves(_Ref, word))
    return _ordered_call(_semantic, "fetch_add", *target, value, *_halves(_Ref, result))


@_builtin
def fetch_compare_swap(
    link: Pair, word: Pair, expected: Value, value: Value, result: Pair, _semantic: Any = None
) -> Value:
    target = (*_halves(_Link, link), *_halves(_Ref, word))
    return _ordered_call(
        _semantic, "fetch_compare_swap", *target, expected, value, *_halves(_Ref, result)
    )


@_builtin
def wait(link: Pair, sig: Pair, at_least: Value, _semantic: Any = None) -> Value:
    return _ordered_call(_semantic, "wait", *_halves(_Link, link), *_halves(_Ref, sig), at_least)


@_builtin
def flush(link: Pair, _semantic: Any = None) -> Value:
    return _ordered_call(_semantic, "flush", *_halves(_Link, link))


@_builtin
def flush_all(ctx: Value, _semantic: Any = None) -> Value:
    return _ordered_call(_semantic, "flush_all", _handle(_semantic, ctx))


@_builtin
def barrier(team: Value, _semantic: Any = None) -> Value:
    """One program of each rank calls it."""
    return _ordered_call(_semantic, "barrier", _handle(_semantic, team))
