"""Events, and the order of calls among streams. A CPU rank has neither: its calls run at once."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeVar

import torch

from ..errors import SystemFailure
from .turns import Capture, Progress, Turn

Made = TypeVar("Made")
Result = TypeVar("Result", bound=Iterable[object])

_MOST_CAPTURES = 64  # under way at once; nothing tells us when one has ended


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
            self._turn = Turn(self.side)
            self._last_address = self.side.cuda_stream

    def _capture_on(self, stream: torch.cuda.Stream) -> Capture | None:
        progress = Progress(stream)
        if progress.active and progress.number not in self._captures:
            self._captures[progress.number] = Capture(self._turn)
            if len(self._captures) > _MOST_CAPTURES:
                del self._captures[next(iter(self._captures))]
        return self._captures[progress.number] if progress.active else None

    def run(self, launch: Callable[[int], Made]) -> Made:
        """`launch` gets the current stream's address. PyTorch's public queries are slower."""
        stream = self.last
        if stream is None:
            return launch(0)
        address = torch._C._cuda_getCurrentRawStream(self._ordinal)
        moved = address != self._last_address
        follows = moved or self._captures  # with graphs, a replay may have come between
        if follows or address:  # no graph can capture the default stream
            if torch._C._cuda_getDevice() != self._ordinal:
                with torch.cuda.device(self._device):
                    return self.run(launch)
            if moved:
                stream = torch.cuda.current_stream()
                self.last, self._last_address = stream, address
                self._turn.move_to(stream)
            if address and torch._C._cuda_isCurrentStreamCapturing():
                return self._run_captured(launch, stream)
            if follows:
                self._turn.follow()
        self.capture = None
        try:
            return launch(address)
        finally:
            self._turn.mark()

    def _run_captured(self, launch: Callable[[int], Made], stream: torch.cuda.Stream) -> Made:
        capture = self.capture = self._capture_on(stream)
        if capture is None:
            raise SystemFailure("the graph's capture has failed before this call")
        capture.follow(stream)
        try:
            return launch(stream.cuda_stream)
        finally:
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
            capture = self._capture_on(stream) if self.is_capturing() else None
        if capture is not self.capture:  # no wait may cross a graph's edge
            return
        if capture is None:
            self._turn.hold_back(stream)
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
