"""Events, and the order of calls among streams. A CPU rank has neither: its calls run at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch


class EventHandle:
    """Marks the work so far on a stream, by default the current one."""

    def __init__(self, stream: torch.cuda.Stream | None = None) -> None:
        if stream is None and torch.cuda.is_available():
            stream = torch.cuda.current_stream()
        self._event = None if stream is None else stream.record_event()

    def current_stream_wait(self) -> None:
        if self._event is not None:
            torch.cuda.current_stream().wait_event(self._event)


class EventOverlap:
    """An event, and the tensors that must live until it. Leaving a `with` block waits for it."""

    def __init__(
        self,
        event: EventHandle | None = None,
        extra_tensors: Sequence[torch.Tensor | None] | None = None,
    ) -> None:
        self.event = event
        self.extra_tensors = extra_tensors

    def current_stream_wait(self) -> None:
        if self.event is None:
            raise ValueError("there is no event to wait for: the call had async_finish=False")
        self.event.current_stream_wait()

    def __enter__(self) -> EventOverlap:
        return self

    def __exit__(self, *_: object) -> None:
        if self.event is not None:
            self.event.current_stream_wait()


def _is_capturing(stream: torch.cuda.Stream) -> bool:
    with torch.cuda.stream(stream):
        return torch.cuda.is_current_stream_capturing()


class Streams:
    """Launches a buffer's kernels one after another, whichever streams they are called on."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.side = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self._last: torch.cuda.Stream | None = None

    def run(self, launch: Callable[[int], object], aside: bool = False) -> EventHandle | None:
        """`launch` gets the stream's address. Only a launch `aside` has an event."""
        if self.side is None:
            launch(0)
            return EventHandle() if aside else None
        stream = torch.cuda.current_stream(self._device)
        if aside:
            self.side.wait_stream(stream)
            stream = self.side
        last, self._last = self._last, stream
        # A graph cannot wait for work outside it.
        if last is not None and last != stream and _is_capturing(last) == _is_capturing(stream):
            stream.wait_stream(last)
        if not aside:
            launch(stream.cuda_stream)
            return None
        with torch.cuda.stream(stream):
            launch(stream.cuda_stream)
        return EventHandle(stream)

    def is_capturing(self) -> bool:
        return self.side is not None and torch.cuda.is_current_stream_capturing()
