"""The event by which a buffer's calls take turns, eagerly and in CUDA graphs.

A replay runs no Python, so the graph itself waits for the event before its first call, and records
it after its last. That is two nodes, however many layers it has. This calls the driver, because
PyTorch cannot move a node, and takes longer for an event."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Collection
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

import torch

from ..errors import SystemFailure

_CAPTURE_ACTIVE = 1  # CU_STREAM_CAPTURE_STATUS_ACTIVE
_WAIT_EXTERNAL = 1  # CU_EVENT_WAIT_EXTERNAL


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_driver(), name)(*arguments):
        raise SystemFailure(f"cannot order a graph's calls: {name} gave CUDA error {status}")


def _array(nodes: Collection[int]) -> ctypes.Array[c_void_p]:
    return (c_void_p * len(nodes))(*nodes)


class Turn:
    """Marks the end of the last call."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._event = stream.record_event()
        self.handle = c_void_p(self._event.cuda_event)
        self._wait, self._record = _driver().cuStreamWaitEvent, _driver().cuEventRecord
        self.move_to(stream)

    def move_to(self, stream: torch.cuda.Stream) -> None:
        self._stream, self._stream_handle = stream, c_void_p(stream.cuda_stream)

    # The driver refuses a thread that lacks the device's context. PyTorch then sets it, or raises.

    def follow(self) -> None:
        """The stream's device must be the current one."""
        if self._wait(self._stream_handle, self.handle, 0):
            self._event.wait(self._stream)

    def mark(self) -> None:
        if self._record(self.handle, self._stream_handle):
            self._event.record(self._stream)

    def hold_back(self, stream: torch.cuda.Stream) -> None:
        self._event.wait(stream)


class Progress:
    """How far a stream's capture is. `tips` are the nodes that its next one will follow."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        status, number, self.graph = c_int(), c_uint64(), c_void_p()
        tips, count = ctypes.POINTER(c_void_p)(), c_size_t()
        edges = c_void_p()  # not asking for them is an error if one is programmatic
        answers = map(byref, (status, number, self.graph, tips, edges, count))
        _call("cuStreamGetCaptureInfo_v3", c_void_p(stream.cuda_stream), *answers)
        self.active, self.number = status.value == _CAPTURE_ACTIVE, number.value
        self.tips: set[int] = set(tips[: count.value] if self.active else ())


class Capture:
    """A buffer's calls in one graph."""

    def __init__(self, turn: Turn) -> None:
        self._ended = turn.handle
        self._last_ended = torch.cuda.Event()  # within the graph, so it makes only edges
        self._last_stream: int | None = None
        self._recorder = c_void_p()  # the node that records the turn's event
        self._recorded: set[int] = set()  # the nodes that it follows

    def follow(self, stream: torch.cuda.Stream) -> None:
        """Makes `stream` wait for the last call, in this graph or before it."""
        if self._last_stream is None:
            _call("cuStreamWaitEvent", c_void_p(stream.cuda_stream), self._ended, _WAIT_EXTERNAL)
        elif self._last_stream != stream.cuda_stream:
            self._last_ended.wait(stream)

    def mark(self, stream: torch.cuda.Stream) -> None:
        """Takes what `stream` has just captured for the last call."""
        progress = Progress(stream)
        if not progress.active:  # the call has failed, and ended the capture
            return
        self._last_ended.record(stream)
        self._last_stream = stream.cuda_stream
        if not self._recorder:
            made = byref(self._recorder)
            _call("cuGraphAddEventRecordNode", made, progress.graph, None, c_size_t(0), self._ended)
        graph, tips = progress.graph, progress.tips
        self._change_edges("cuGraphAddDependencies", graph, tips - self._recorded)
        self._recorded |= tips
        # A graph that allocates memory cannot lose an edge. The older ones then change no order.
        with contextlib.suppress(SystemFailure):
            self._change_edges("cuGraphRemoveDependencies", graph, self._recorded - tips)
            self._recorded = tips

    def _change_edges(self, function: str, graph: c_void_p, nodes: set[int]) -> None:
        if count := len(nodes):
            recorder = _array([self._recorder.value or 0] * count)
            _call(function, graph, _array(nodes), recorder, c_size_t(count))
