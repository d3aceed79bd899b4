"""The communicator, its teams, and the stream-ordered calls."""

from __future__ import annotations

import ctypes
import os
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy

from . import _native
from ._interop import Export, extent_of, group_of, stream_pointer
from ._native import Location, as_int, as_size, lib, libc
from .errors import ArgumentError, Error, SystemFailure, UnsupportedError
from .memory import SymmetricBuffer


def _destroy(
    address: int, process: int, registered: dict[int, object], calls: weakref.WeakSet[_Call]
) -> None:
    if calls:  # Python is exiting, and a daemon thread is still inside the library
        return
    if os.getpid() == process:  # not in a forked data loader
        lib.wb_comm_destroy(address)
    registered.clear()


class _Resources:
    """The wb_comm and the memory that it has borrowed. Tensors on its buffers hold this too."""

    def __init__(self, address: int) -> None:
        self.address = address
        self.registered: dict[int, object] = {}
        self.calls: weakref.WeakSet[_Call] = weakref.WeakSet()
        self.finalizer = weakref.finalize(
            self, _destroy, address, os.getpid(), self.registered, self.calls
        )


class _Call:
    """A pointer as an argument. It keeps the wb_comm from other threads until the call ends."""

    def __init__(self, resources: _Resources, address: int) -> None:
        self._resources = resources
        self._as_parameter_ = ctypes.c_void_p(address)
        resources.calls.add(self)


def _as_text(text: str, what: str) -> bytes:
    if "\0" in text:
        raise ArgumentError(f"{what} contains a NUL character")
    return os.fsencode(text)


def _device_number(device: Any) -> int:
    if device is None:
        return _native.DEVICE_AUTO
    kind, _, index = str(device).partition(":")
    if kind == "cpu":
        return _native.DEVICE_CPU
    if kind == "cuda" and not index:
        return _native.DEVICE_AUTO
    number = index if kind == "cuda" else str(device)
    if not number.isdecimal():
        raise ArgumentError(f'the device is {device!r}; it must be an ordinal, "cuda:N" or "cpu"')
    return as_int(int(number), "the device")


def _create(options: _native.Options, group: Any) -> int:
    raised: list[BaseException] = []
    if group is not None:
        members = group_of(group)

        def allgather(mine: int, everyone: int, nbytes: int, _: int) -> int:
            try:
                gathered = b"".join(members.allgather(ctypes.string_at(mine, nbytes)))
                if len(gathered) != nbytes * members.size:
                    raise ArgumentError("the group's ranks are not all making a communicator")
            except BaseException as error:  # it cannot pass through C
                raised.append(error)
                return 1
            ctypes.memmove(everyone, gathered, len(gathered))
            return 0

        options.rank, options.nranks = members.rank, members.size
        options.allgather = _native.AllgatherFunction(allgather)
    made = ctypes.c_void_p()
    try:
        lib.wb_comm_create(options, made)
    except Error as error:
        if raised and not isinstance(raised[0], Exception):
            raise raised[0] from None
        raise error from (raised[0] if raised else None)
    return made.value or 0


class Team:
    """Ranks that meet in a barrier, from Communicator.team."""

    def __init__(self, comm: Communicator, handle: int) -> None:
        self._comm = comm
        self.handle = numpy.uint64(handle)
        """A kernel's wb_team argument."""

    def barrier(self, stream: Any = None) -> None:
        """Stream-ordered."""
        lib.wb_stream_barrier(
            self._comm._held(), int(self.handle), stream_pointer(stream, self._comm.device)
        )

    def tolerate_loss(self) -> None:
        """Local. From now on this rank's barriers leave out lost members instead of failing."""
        lib.wb_team_tolerate_loss(self._comm._held(), int(self.handle))

    def destroy(self) -> None:
        """Collective over the whole communicator."""
        lib.wb_team_destroy(self._comm._held(), int(self.handle))


class Communicator:
    """Collective. Ranks meet through `group`, or else as the launcher and the WB_ settings say.

    `group` is a torch.distributed process group of any backend, or an mpi4py communicator.
    `device` is an ordinal, "cuda:N", "cpu" or a torch.device. `settings` beat the environment.
    """

    def __init__(
        self,
        group: Any = None,
        *,
        device: Any = None,
        channels: int = 0,
        queue_depth: int = 0,
        timeout_ms: int = 0,
        settings: Mapping[str, object] | None = None,
    ) -> None:
        lines = [_as_text(f"{name}={value}", name) for name, value in (settings or {}).items()]
        options = _native.Options(
            size=ctypes.sizeof(_native.Options),
            layout=_native.constant("types.h", "WB_LAYOUT_VERSION"),
            rank=_native.RANK_AUTO,
            device=_device_number(device),
            channels=as_int(channels, "channels"),
            queue_depth=as_int(queue_depth, "queue_depth"),
            timeout_ms=as_int(timeout_ms, "timeout_ms"),
            settings=(ctypes.c_char_p * (len(lines) + 1))(*lines),
        )
        self._resources: _Resources | None = _Resources(_create(options, group))
        self.rank: int = lib.wb_comm_rank(self._held())
        self.nranks: int = lib.wb_comm_nranks(self._held())
        self.engine: str = lib.wb_comm_engine(self._held()).decode()
        number = lib.wb_comm_device(self._held())
        self.device: int | None = None if number == _native.DEVICE_CPU else number
        """The GPU's ordinal; None on a CPU rank."""
        if self.device is None and str(device) == "cuda":
            self.close()
            raise UnsupportedError(
                'the device is "cuda", but this rank has no GPU that it may use; '
                "WB_DEVICE and `warpbell info` say why"
            )

    def _open(self) -> _Resources:
        resources = self._resources
        if resources is None:
            raise ArgumentError("the communicator is closed")
        if not resources.finalizer.alive:
            raise ArgumentError("the communicator is closed, because Python is exiting")
        return resources

    def _held(self, part: int | None = None) -> _Call:
        """The wb_comm *, or the address of a `part` that goes when it does."""
        resources = self._open()
        return _Call(resources, part or resources.address)

    def _export(self, address: int, nbytes: int) -> Export:
        return Export(address, nbytes, self.device, self._open())

    def _free(self, handle: int) -> None:
        registered = self._open().registered
        lib.wb_free(self._held(), handle)
        registered.pop(handle, None)

    @property
    def address(self) -> int:
        """The wb_comm *, for an extension that calls the host API."""
        return self._open().address

    @property
    def ctx(self) -> numpy.uint64:
        """A kernel's wb_ctx argument."""
        return numpy.uint64(lib.wb_comm_ctx(self._held()))

    def close(self) -> None:
        """Local. Its kernels must have ended. It goes once no tensor is left on its buffers."""
        self._resources = None

    def __enter__(self) -> Communicator:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def route(self, peer: int) -> Literal["mapped", "queued"]:
        route = lib.wb_comm_route(self._held(), as_int(peer, "the peer"))
        if not route:
            raise ArgumentError(
                f"the peer is {peer}; it must be a rank from 0 to {self.nranks - 1}"
            )
        return "mapped" if route == 1 else "queued"

    def alive(self, peer: int) -> bool:
        return bool(lib.wb_comm_alive(self._held(), as_int(peer, "the peer")))

    def _ranks(self, query: Any) -> list[int]:
        ranks = (ctypes.c_int * self.nranks)()
        return list(ranks[: query(self._held(), ranks, self.nranks)])

    def host_ranks(self) -> list[int]:
        return self._ranks(lib.wb_comm_host_ranks)

    def rail_ranks(self) -> list[int]:
        return self._ranks(lib.wb_comm_rail_ranks)

    def alloc(self, nbytes: int) -> SymmetricBuffer:
        """Collective, with the same size on every rank. The memory is zeroed."""
        made = ctypes.c_void_p()
        lib.wb_alloc(self._held(), as_size(nbytes, "nbytes"), made)
        return SymmetricBuffer(self, made.value or 0, nbytes)

    def register(self, tensor: Any) -> SymmetricBuffer:
        """Collective: makes a contiguous, 32-aligned tensor a buffer, and keeps it alive."""
        made, unfit, registered = ctypes.c_void_p(), None, self._open().registered
        try:
            address, nbytes = extent_of(tensor, self.device)
        except ArgumentError as error:
            address, nbytes, unfit = 0, 0, error  # the call then fails on every rank
        try:
            lib.wb_register(self._held(), address, nbytes, made)
        except Error as error:
            raise unfit or error from None
        registered[made.value or 0] = tensor
        return SymmetricBuffer(self, made.value or 0, nbytes)

    def team(self, ranks: Sequence[int] | None = None) -> Team:
        """Collective over all ranks, each of which lists its own team. None is everyone."""
        listed = [as_int(rank, "a team's rank") for rank in (() if ranks is None else ranks)]
        made = ctypes.c_void_p()
        count = _native.ALL_RANKS if ranks is None else len(listed)
        lib.wb_team_create(self._held(), (ctypes.c_int * len(listed))(*listed), count, made)
        return Team(self, made.value or 0)

    def put_signal(
        self,
        peer: int,
        dst: Location,
        src: Location,
        nbytes: int,
        signal: Location,
        *,
        channel: int = 0,
        stream: Any = None,
    ) -> None:
        """Stream-ordered: puts, adds 1 to the peer's signal, and flushes. See buffer.at."""
        lib.wb_stream_put_signal(
            self._held(),
            as_int(peer, "the peer"),
            as_int(channel, "the channel"),
            dst,
            src,
            as_size(nbytes, "nbytes"),
            signal,
            stream_pointer(stream, self.device),
        )

    def wait(
        self, peer: int, signal: Location, count: int = 1, *, channel: int = 0, stream: Any = None
    ) -> None:
        """Stream-ordered: waits for `count` more than earlier waits on that signal took."""
        lib.wb_stream_wait(
            self._held(),
            as_int(peer, "the peer"),
            as_int(channel, "the channel"),
            signal,
            as_size(count, "the count"),
            stream_pointer(stream, self.device),
        )

    def barrier(self) -> None:
        """Collective. Meets the other ranks' host threads; it does not wait for kernels."""
        lib.wb_comm_barrier(self._held())

    def allgather(self, mine: bytes | bytearray | memoryview) -> list[bytes]:
        """Collective, with the same length on every rank."""
        mine = memoryview(mine).tobytes()
        size = len(mine)
        everyone = ctypes.create_string_buffer(size * self.nranks + 1)
        lib.wb_comm_allgather(self._held(), mine, everyone, size)
        gathered = everyone.raw
        return [gathered[rank * size : (rank + 1) * size] for rank in range(self.nranks)]

    def check(self) -> None:
        """Raises the first failure that any kernel met. It does not wait for kernels."""
        lib.wb_comm_status(self._held())

    def clear_status(self) -> None:
        lib.wb_comm_clear_status(self._held())

    def set_timeouts(self, timeout_ms: int = 0, link_timeout_ms: int = 0) -> None:
        """0 leaves one as it is. Running kernels and captured graphs follow."""
        lib.wb_comm_set_timeouts(
            self._held(),
            as_int(timeout_ms, "timeout_ms"),
            as_int(link_timeout_ms, "link_timeout_ms"),
        )

    def report(self) -> str:
        """The first failure, the lost ranks, and how far each queue is."""
        with tempfile.NamedTemporaryFile("r", errors="replace") as text:
            file = libc.fopen(os.fsencode(text.name), b"we")
            if not file:
                raise SystemFailure(f"cannot write the report to {text.name}")
            try:
                lib.wb_comm_report(self._held(), file)
            finally:
                libc.fclose(file)
            return text.read()

    def abort(self) -> None:
        """From any thread: releases every local waiter, for good."""
        lib.wb_comm_abort(self._held())
