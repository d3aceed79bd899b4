"""Events, and the order of calls among streams. A CPU rank has neither: its calls run at once."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeVar

import torch

Made = TypeVar("Made")
Result = TypeVar("Result", bound=Iterable[object])


class EventHandle:
    """Marks the work so far on a stream, by default the current one."""

    def __init__(self, stream: torch.cuda.Stream | None = None) -> None:
        if stream is None and torch.cuda.is_available():
            stream = torch.cuda.current_stream()
        self._event = None if stream is None else stream.record_event()

    def current_stream_wait(self) -> None:
        if self._event is not None:
            torch.cuda.current_stream().wait_event(self._event)


def _is_capturing(stream: torch.cuda.Stream) -> bool:
    with torch.cuda.stream(stream):
        return torch.cuda.is_current_stream_capturing()


def _record_use(values: Iterable[object], stream: torch.cuda.Stream) -> None:
    for value in values:
        if isinstance(value, torch.Tensor):
            value.record_stream(stream)
        elif isinstance(value, tuple):
            _record_use(value, stream)


class Streams:
    """Launches a buffer's kernels one after another, whichever streams they are called on."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.side = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self._last: torch.cuda.Stream | None = None
        self._last_ended: torch.cuda.Event | None = None
        self._ever_captured = False

    def _follow_last(self, stream: torch.cuda.Stream) -> None:
        last = self._last
        if last is None or last == stream:
            return
        # `last` may have other work by now. Once there are graphs, that may be a replay of ours.
        if not self._ever_captured and not _is_capturing(stream) and self._last_ended is not None:
            stream.wait_event(self._last_ended)
        elif _is_capturing(last) == _is_capturing(stream):  # no wait may cross a graph's edge
            stream.wait_stream(last)

    def _in_turn(self, launch: Callable[[int], Made], stream: torch.cuda.Stream) -> Made:
        """`stream` is the current one."""
        self._follow_last(stream)
        try:
            return launch(stream.cuda_stream)
        finally:
            self._last = stream
            self._ever_captured |= torch.cuda.is_current_stream_capturing()
            if not self._ever_captured:
                self._last_ended = stream.record_event(self._last_ended)

    def run(self, launch: Callable[[int], object], aside: bool = False) -> EventHandle | None:
        """`launch` gets the stream's address. Only a launch `aside` has an event."""
        if self.side is None:
            launch(0)
            return EventHandle() if aside else None
        stream = torch.cuda.current_stream(self._device)
        if not aside:
            self._in_turn(launch, stream)
            return None
        self.side.wait_stream(stream)
        with torch.cuda.stream(self.side):
            self._in_turn(launch, self.side)
        return EventHandle(self.side)

    def hold_back(self, stream: torch.cuda.Stream | None) -> None:
        """Makes `stream` wait for the last launch."""
        if stream is not None:
            self._follow_last(stream)

    @property
    def last(self) -> torch.cuda.Stream | None:
        return self._last

    def make(
        self,
        launch: Callable[[int], Result],
        inputs: Iterable[object] = (),
        after: EventHandle | None = None,
        asynchronous: bool = False,
    ) -> tuple[Result, EventHandle | None]:
        """Like `run`, for a launch that allocates what it returns. It starts `after` that event,
        or else after the current stream, which waits for it unless it is `asynchronous`."""
        if self.side is None:
            return launch(0), EventHandle() if asynchronous else None
        current = torch.cuda.current_stream(self._device)
        if after is None and not asynchronous:
            return self._in_turn(launch, current), None
        before = after or EventHandle(current)
        # Memory from the current stream's pool could still be in use by work behind `after`.
        with torch.cuda.stream(self.side):
            before.current_stream_wait()
            result = self._in_turn(launch, self.side)
        _record_use(inputs, self.side)
        _record_use(result, current)
        done = EventHandle(self.side)
        if not asynchronous:
            done.current_stream_wait()
            self._last = current  # so that a graph being captured has no loose end
        return result, done if asynchronous else None

    def is_capturing(self) -> bool:
        return self.side is not None and torch.cuda.is_current_stream_capturing()
