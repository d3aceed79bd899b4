"""What DeepEP's calls return in place of a bare event."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from ..moe.streams import EventHandle


class EventOverlap:
    """An event, and the tensors that must live until it. Leaving a `with` block waits for it."""

    def __init__(
        self,
        event: EventHandle | None = None,
        extra_tensors: Sequence[torch.Tensor | None] | None = None,
    ) -> None:
        self.event = event
        self.extra_tensors = extra_tensors
        self._hook: Callable[[], object] | None = None
        self._releases = False

    def current_stream_wait(self, release_handle: bool = False) -> None:
        if self.event is None:
            raise ValueError("there is no event to wait for: the call had async_finish=False")
        self.event.current_stream_wait()
        hook, self._hook = self._hook, None
        if hook is not None:
            hook()
        if release_handle:
            self.event = None

    def register_hook_after_wait(self, hook: Callable[[], object]) -> None:
        """It runs once, after the next wait."""
        self._hook = hook

    def __call__(self, release_handle: bool = False) -> EventOverlap:
        """For a `with` block that drops the event at its end."""
        self._releases = release_handle
        return self

    def __enter__(self) -> EventOverlap:
        return self

    def __exit__(self, *_: object) -> None:
        if self.event is not None:
            self.current_stream_wait(self._releases)
        self._releases = False
