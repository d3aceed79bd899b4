"""Gives a CUDA graph's replays their turn among a buffer's calls.

A replay runs no Python, so the graph itself waits for the buffer's event before its first call, and
records it after its last. That is two nodes, however many layers it has. PyTorch cannot move a
node, so this calls the driver."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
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


def _array(nodes: Sequence[int]) -> ctypes.Array[c_void_p]:
    return (c_void_p * len(nodes))(*nodes)


class Progress:
    """How far a stream's capture is. `tips` are the nodes that its next one will follow."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        status, number, self.graph = c_int(), c_uint64(), c_void_p()
        tips, count = ctypes.POINTER(c_void_p)(), c_size_t()
        answers = map(byref, (status, number, self.graph, tips, count))
        _call("cuStreamGetCaptureInfo_v2", c_void_p(stream.cuda_stream), *answers)
        self.active, self.number = status.value == _CAPTURE_ACTIVE, number.value
        self.tips: list[int] = tips[: count.value] if self.active else []


class Capture:
    """A buffer's calls in one graph. `ended` is the event that all of its calls share."""

    def __init__(self, ended: torch.cuda.Event) -> None:
        self._ended = c_void_p(ended.cuda_event)
        self._last_ended = torch.cuda.Event()  # within the graph, so it makes only edges
        self._last_stream: int | None = None
        self._recorder = c_void_p()  # the node that records `ended`
        self._last_nodes: list[int] = []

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
        self._change_edges("cuGraphRemoveDependencies", progress.graph)
        self._last_nodes = progress.tips
        self._change_edges("cuGraphAddDependencies", progress.graph)

    def _change_edges(self, function: str, graph: c_void_p) -> None:
        if count := len(self._last_nodes):
            recorder = _array([self._recorder.value or 0] * count)
            _call(function, graph, _array(self._last_nodes), recorder, c_size_t(count))
