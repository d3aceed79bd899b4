"""Events, and the order of calls among streams. A CPU rank has neither: its calls run at once."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeVar

import torch

from .graphs import Capture, Progress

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


def _record_use(values: Iterable[object], stream: torch.cuda.Stream) -> None:
    for value in values:
        if isinstance(value, torch.Tensor):
            value.record_stream(stream)
        elif isinstance(value, tuple):
            _record_use(value, stream)


class Streams:
    """Launches a buffer's kernels one after another, whichever streams and graphs they are in. One
    event follows each launch, and the next one waits for that and for nothing else."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._ordinal = device, device.index
        self.side = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self.last = self.side
        """The stream of the last launch."""
        self.capture: Capture | None = None
        """The graph of the last launch, if it was captured."""
        self._captures: dict[int, Capture] = {}
        if self.side is not None:
            self._ended = self.side.record_event()
            self._last_address = self.side.cuda_stream

    def _capture_on(self, stream: torch.cuda.Stream) -> Capture | None:
        """`stream` is current on its device. PyTorch answers sooner, but for the current device."""
        on_device = torch._C._cuda_getDevice() == self._ordinal
        if on_device and not torch.cuda.is_current_stream_capturing():
            return None
        progress = Progress(stream)
        if progress.active and progress.number not in self._captures:
            self._captures[progress.number] = Capture(self._ended)
        return self._captures[progress.number] if progress.active else None

    def run(self, launch: Callable[[int], Made]) -> Made:
        """`launch` gets the current stream's address."""
        stream = self.last
        if stream is None:
            return launch(0)
        # PyTorch takes far longer to make a Stream than to give its address.
        address = torch._C._cuda_getCurrentRawStream(self._ordinal)
        if moved := address != self._last_address:
            stream = torch.cuda.current_stream(self._device)
            self.last, self._last_address = stream, address
        capture = self.capture = self._capture_on(stream) if address else None
        if capture is not None:
            capture.follow(stream)
        elif moved or self._captures:  # a replay may have come between
            self._ended.wait(stream)
        try:
            return launch(address)
        finally:
            if capture is None:
                self._ended.record(stream)
            else:
                capture.mark(stream)

    def run_aside(self, launch: Callable[[int], object]) -> EventHandle:
        """On the side stream, after the current one's work."""
        if self.side is None:
            launch(0)
            return EventHandle()
        self.side.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self.side):
            self.run(launch)
        return EventHandle(self.side)

    def hold_back(self, stream: torch.cuda.Stream | None) -> None:
        """Makes `stream` wait for the last launch."""
        if stream is self.last or stream is None:
            return
        with torch.cuda.stream(stream):
            capture = self._capture_on(stream)
        if capture is not self.capture:  # no wait may cross a graph's edge
            return
        if capture is None:
            self._ended.wait(stream)
        else:
            capture.follow(stream)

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
        if after is None and not asynchronous:
            return self.run(launch), None
        current = torch.cuda.current_stream(self._device)
        before = after or EventHandle(current)
        # Memory from the current stream's pool could still be in use by work behind `after`.
        with torch.cuda.stream(self.side):
            before.current_stream_wait()
            result = self.run(launch)
        _record_use(inputs, self.side)
        _record_use(result, current)
        done = EventHandle(self.side)
        if not asynchronous:
            done.current_stream_wait()
        return result, done if asynchronous else None

    def is_capturing(self) -> bool:
        return self.side is not None and torch.cuda.is_current_stream_capturing()
