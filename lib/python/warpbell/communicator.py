"""The communicator, its teams, and the stream-ordered calls."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from . import _native
from ._interop import Export, extent_of, group_of, stream_pointer, synchronize
from ._loans import Loan
from ._native import Location, as_int, as_size, lib, libc
from .errors import AbortedError, ArgumentError, Error, NoMemoryError, PeerError, TimedOutError
from .memory import SymmetricBuffer


class _State:
    """What the end of a wb_comm needs, which comes after its _Resources have gone."""

    def __init__(self, address: int) -> None:
        self.address = address
        self.loans: dict[int, Loan] = {}
        self.calls: weakref.WeakSet[_Call] = weakref.WeakSet()
        self.quick_calls: list[None] = []  # an item for each call under way that has no _Call
        self.putting_gpu: int | None = None  # its streams may still hold a put
        self.flushed = False

    def is_inherited(self) -> bool:
        return not lib.wb_comm_ctx(self.address)

    def flush(self) -> None:
        """The last one: only the first call does anything."""
        if self.flushed or self.is_inherited():
            return
        self.flushed = True
        if self.putting_gpu is not None:
            with contextlib.suppress(RuntimeError):  # a failed GPU has no put left to run
                synchronize(self.putting_gpu)
        try:
            lib.wb_comm_flush(self.address)
        except TimedOutError:
            lib.wb_comm_abort(self.address)  # or wb_comm_destroy would wait all over again
            raise

    def destroy(self) -> None:
        if self.is_inherited():
            return
        try:
            self.flush()
        except Error as error:
            _warn_of_puts(error)
        finally:
            # With a call under way, Python is exiting and a daemon thread is in the library.
            if not self.calls and not self.quick_calls:
                lib.wb_comm_destroy(self.address)  # the flush and the loans tell what it would
                while self.loans:
                    self.loans.popitem()[1].end_when_unreachable()


def _warn_of_puts(error: Error) -> None:
    warnings.warn(f"closing a Warpbell communicator: {error}", RuntimeWarning, stacklevel=3)


class _Resources:
    """The wb_comm and the memory that it has borrowed. Tensors on its buffers hold this too."""

    def __init__(self, address: int) -> None:
        self.address = address
        self.state = _State(address)
        self.calls = self.state.calls
        self.peer_exports: weakref.WeakSet[Export] = weakref.WeakSet()
        self.finalizer = weakref.finalize(self, self.state.destroy)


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
        return _native.DEVICE_GPU
    number = index if kind == "cuda" else str(device)
    if not number.isdecimal():
        raise ArgumentError(f'the device is {device!r}; it must be an ordinal, "cuda:N" or "cpu"')
    return as_int(int(number), "the device")


def _as_id(invitation: bytes) -> bytes:
    invitation = memoryview(invitation).tobytes()
    if len(invitation) != _native.ID_BYTES:
        raise ArgumentError(f"an invitation has {_native.ID_BYTES} bytes, not {len(invitation)}")
    return invitation


def _reason(error: Exception) -> bytes:
    return str(error).replace("\0", "?").encode(errors="replace")


def _create(options: _native.Options, settings: list[bytes], group: Any) -> int:
    options.settings = (ctypes.c_char_p * (len(settings) + 1))(*settings)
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
        self.handle = handle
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
        lib.wb_team_destroy(self._comm._for_collective(), int(self.handle))


class Communicator:
    """Collective. Ranks meet through `group`, or else as the launcher and the WB_ settings say.

    `group` is a torch.distributed process group of any backend, or an mpi4py communicator.
    `device` is an ordinal, "cuda:N", "cpu" or a torch.device. `settings` beat the environment.
    `max_ranks` leaves room for more ranks. A newcomer gives its `invitation` and its `rank` in
    place of a group, and its calls are local until its `regroup`.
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
        max_ranks: int = 0,
        invitation: bytes | None = None,
        rank: int | None = None,
    ) -> None:
        options = _native.Options(
            size=ctypes.sizeof(_native.Options),
            layout=_native.constant("types.h", "WB_LAYOUT_VERSION"),
            rank=_native.RANK_AUTO,
            device=_native.DEVICE_AUTO,
        )
        lines: list[bytes] = []
        try:
            for name, value in (settings or {}).items():
                lines.append(_as_text(f"{name}={value}", name))
            options.timeout_ms = as_int(timeout_ms, "timeout_ms")
            options.device = _device_number(device)
            options.channels = as_int(channels, "channels")
            options.queue_depth = as_int(queue_depth, "queue_depth")
            options.max_ranks = as_int(max_ranks, "max_ranks")
            if group is not None and (invitation is not None or rank is not None):
                raise ArgumentError("a newcomer gives `invitation` and `rank`, and no group")
            options.id = None if invitation is None else _as_id(invitation)
            options.rank = _native.RANK_AUTO if rank is None else as_int(rank, "rank")
        except Exception as error:
            options.refusal = _reason(error)
            with contextlib.suppress(Error):
                _create(options, lines, group)
            raise
        self._resources: _Resources | None = _Resources(_create(options, lines, group))
        self._lingering = weakref.ref(self._resources)  # tensors keep them after close()
        self.rank: int = lib.wb_comm_rank(self._held())
        self.max_ranks: int = lib.wb_comm_max_ranks(self._held())
        self._learn_the_job()
        number = lib.wb_comm_device(self._held())
        self.device: int | None = None if number == _native.DEVICE_CPU else number
        """The GPU's ordinal; None on a CPU rank."""

    def _learn_the_job(self) -> None:
        self.nranks: int = lib.wb_comm_nranks(self._held())
        self.engine: str = lib.wb_comm_engine(self._held()).decode()
        self.epoch: int = lib.wb_comm_epoch(self._held())
        """The regroups so far; -1 on a newcomer until it is admitted."""

    def _open(self) -> _Resources:
        resources = self._resources
        if resources is None:
            raise ArgumentError("the communicator is closed")
        if not resources.finalizer.alive:
            raise ArgumentError("the communicator is closed, because Python is exiting")
        if resources.state.is_inherited():
            raise ArgumentError(
                "this process is a forked child, and the communicator is its parent's"
            )
        return resources

    def _held(self, part: int | None = None) -> _Call:
        """The wb_comm *, or the address of a `part` that goes when it does."""
        resources = self._open()
        return _Call(resources, part or resources.address)

    def _export(self, address: int, nbytes: int) -> Export:
        return Export(address, nbytes, self.device, self._open())

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        """Around the checks of a collective call: what they raise fails the other ranks' too."""
        try:
            self._open()
            yield
        except Exception as error:
            self._refuse(error)
            raise

    def _refuse(self, error: Exception) -> None:
        resources = self._lingering()
        if resources and resources.finalizer.alive:
            with contextlib.suppress(Error):
                lib.wb_comm_refuse(_Call(resources, resources.address), _reason(error))

    def _for_collective(self) -> _Call:
        with self._refusing():
            return self._held()

    def _free(self, handle: int) -> None:
        loans = self._open().state.loans
        try:
            lib.wb_free(self._held(), handle)
        except Error:
            if handle in loans and not lib.wb_buffer_ptr(self._held(), handle):
                loans.pop(handle).end_when_unreachable()
            raise
        if handle in loans:
            loans.pop(handle).end()

    @property
    def address(self) -> int:
        """The wb_comm *, for an extension that calls the host API."""
        return self._open().address

    @property
    def ctx(self) -> int:
        """A kernel's wb_ctx argument."""
        return int(lib.wb_comm_ctx(self._held()))

    def close(self) -> None:
        """Local. Its kernels must have ended. It goes once no tensor is left on its buffers.

        Waits for this rank's puts, and raises if some may not have arrived. Where the cause is an
        abort, or the loss of their target, which a program may be going on without, it warns.
        """
        resources, self._resources = self._resources, None
        if resources is None or not resources.finalizer.alive:
            return
        try:
            resources.state.flush()
        except (AbortedError, PeerError) as error:
            # The library names a living rank if any such link has failed.
            lost = re.match(r"puts to rank (\d+)", str(error))
            excused = lost and not lib.wb_comm_alive(resources.address, int(lost[1]))
            if isinstance(error, PeerError) and not excused:
                raise
            _warn_of_puts(error)
        finally:
            del resources  # or a traceback would keep the communicator

    def __enter__(self) -> Communicator:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        try:
            self.close()
        except Error as error:
            if kind is None:
                raise
            _warn_of_puts(error)  # the exception under way is the likelier cause

    def route(self, peer: int) -> Literal["mapped", "queued"]:
        route = lib.wb_comm_route(self._held(), as_int(peer, "the peer"))
        if not route and 0 <= peer < self.nranks:
            raise PeerError(f"rank {peer} is not in the job")
        if not route:
            raise ArgumentError(
                f"the peer is {peer}; it must be a rank from 0 to {self.nranks - 1}"
            )
        return "mapped" if route == 1 else "queued"

    def alive(self, peer: int) -> bool:
        return bool(lib.wb_comm_alive(self._held(), as_int(peer, "the peer")))

    def connect(self, peers: Sequence[int]) -> None:
        """Each of the peers must name this rank too. Only WB_CONNECT=rail leaves any to connect."""
        listed = [as_int(peer, "a peer") for peer in peers]
        lib.wb_comm_connect(self._held(), (ctypes.c_int * len(listed))(*listed), len(listed))

    def connected(self, peer: int) -> bool:
        return bool(lib.wb_comm_connected(self._held(), as_int(peer, "the peer")))

    def invite(self) -> bytes:
        """Local. A secret with which one newcomer can join."""
        invitation = ctypes.create_string_buffer(_native.ID_BYTES)
        lib.wb_comm_invite(self._held(), invitation)
        return invitation.raw

    def uninvite(self, invitation: bytes) -> None:
        lib.wb_comm_uninvite(self._held(), _as_id(invitation))

    def applicants(self) -> int:
        """Local. How many of this rank's invited newcomers are waiting in `regroup`."""
        count: int = lib.wb_comm_applicants(self._held())
        return count

    def regroup(self, newcomers: int = 0) -> None:
        """For all living ranks and the newcomers. Waits for this GPU's work, leaves out the lost
        ranks and admits the newcomers. If it raises, `epoch` tells whether the others regrouped."""
        newcomers = as_int(newcomers, "newcomers")
        if self._open().peer_exports:
            raise ArgumentError("a regroup unmaps the peers, so delete the tensors on their copies")
        if self.device is not None:
            synchronize(self.device)
        try:
            lib.wb_comm_regroup(self._held(), newcomers)
        finally:
            self._learn_the_job()

    def _ranks(self, query: Any) -> list[int]:
        ranks = (ctypes.c_int * self.nranks)()
        return list(ranks[: query(self._held(), ranks, self.nranks)])

    def host_ranks(self) -> list[int]:
        return self._ranks(lib.wb_comm_host_ranks)

    def rail_ranks(self) -> list[int]:
        return self._ranks(lib.wb_comm_rail_ranks)

    def alloc(self, nbytes: int) -> SymmetricBuffer:
        """Collective, with the same size on every rank. The memory is zeroed."""
        with self._refusing():
            nbytes = as_size(nbytes, "nbytes")
        made = ctypes.c_void_p()
        lib.wb_alloc(self._held(), nbytes, made)
        return SymmetricBuffer(self, made.value or 0, nbytes)

    def register(self, tensor: Any) -> SymmetricBuffer:
        """Collective: makes a contiguous, 32-aligned tensor a buffer, and keeps its memory."""
        with self._refusing():
            address, nbytes = extent_of(tensor, self.device)
            loans, loan = self._open().state.loans, Loan(tensor, address, nbytes)
        made = ctypes.c_void_p()
        try:
            lib.wb_register(self._held(), address, nbytes, made)
        finally:
            if made.value:
                loans[made.value] = loan
            else:
                loan.end_when_unreachable()
        return SymmetricBuffer(self, made.value or 0, nbytes, loan)

    def team(self, ranks: Sequence[int] | Literal["host", "rail"] | None = None) -> Team:
        """Collective over all ranks, each of which lists its own team. None is everyone."""
        kinds = {None: _native.ALL_RANKS, "host": _native.HOST_RANKS, "rail": _native.RAIL_RANKS}
        listed: list[int] = []
        with self._refusing():
            if ranks is not None and not isinstance(ranks, str):
                listed = [as_int(rank, "a team's rank") for rank in ranks]
                count = len(listed)
            elif ranks in kinds:
                count = kinds[ranks]
            else:
                raise ArgumentError(f'a team is a list of ranks, "host" or "rail", not {ranks!r}')
        made = ctypes.c_void_p()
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
        if self._resources:
            self._resources.state.putting_gpu = self.device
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
        lib.wb_comm_barrier(self._for_collective())

    def allgather(self, mine: bytes | bytearray | memoryview) -> list[bytes]:
        """Collective, with the same length on every rank. A rank that is not in the job gives
        zeros."""
        with self._refusing():
            mine = memoryview(mine).tobytes()
            size = len(mine)
            everyone = ctypes.create_string_buffer(size * self.nranks + 1)
        lib.wb_comm_allgather(self._held(), mine, everyone, size)
        gathered = everyone.raw
        return [gathered[rank * size : (rank + 1) * size] for rank in range(self.nranks)]

    def check(self) -> None:
        """Raises the first failure that any kernel met. It does not wait for kernels."""
        lib.wb_comm_status(self._held())
        for loan in list(self._open().state.loans.values()):
            loan.check()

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
        text, size = ctypes.c_void_p(), ctypes.c_size_t()
        file = libc.open_memstream(text, size)
        if not file:
            raise NoMemoryError("out of host memory for the report")
        try:
            lib.wb_comm_report(self._held(), file)
            return ctypes.string_at(text, size.value).decode(errors="replace")
        finally:
            libc.fclose(file)
            libc.free(text)

    def abort(self) -> None:
        """From any thread: releases every local waiter, for good."""
        lib.wb_comm_abort(self._held())
