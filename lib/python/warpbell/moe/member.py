"""A rank's part in a group's exchanges: its communicator, its streams and its errors."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import weakref
from typing import Any

import torch

from .._native import as_int
from ..communicator import Communicator
from ..errors import ArgumentError, Error, PeerError
from .native import NativeMoe
from .streams import Streams

_DEFAULT_LINK_TIMEOUT_MS = 120_000


def _wait_for_kernels(device: torch.device, process: int, _kept_alive: Communicator) -> None:
    if device.type == "cuda" and os.getpid() == process:  # not in a forked data loader
        torch.cuda.synchronize(device)


class Member:
    """Making one is collective. `options` are a Communicator's."""

    def __init__(self, group: Any, **options: Any) -> None:
        on_gpu = torch.cuda.is_available() and not os.environ.get("WB_DEVICE", "").strip()
        self.communicator = Communicator(
            group, device=torch.cuda.current_device() if on_gpu else None, **options
        )
        ordinal = self.communicator.device
        self.device = torch.device("cpu") if ordinal is None else torch.device("cuda", ordinal)
        self.streams = Streams(self.device)
        self.moes: list[NativeMoe] = []
        self._refusal: tuple[int, type[Error], str] | None = None  # with its epoch
        self._link_timeout_ms = _DEFAULT_LINK_TIMEOUT_MS
        self._last_timeout = (1.0, 1_000_000)  # in seconds and in microseconds
        # One that is just dropped must not lose its memory under running kernels either.
        self._finish = weakref.finalize(
            self, _wait_for_kernels, self.device, os.getpid(), self.communicator
        )

    @property
    def _refused_call(self) -> tuple[type[Error], str] | None:
        """The error for which a call was left out. A regroup resets, and so ends it."""
        refusal = self._refusal
        return refusal[1:] if refusal and refusal[0] == self.communicator.epoch else None

    def close(self) -> None:
        """Local. Waits for this GPU's work."""
        self._finish()
        while self.moes:
            self.moes.pop().close()
        self.communicator.close()

    def wait(self) -> None:
        """For this GPU's work."""
        _wait_for_kernels(self.device, os.getpid(), self.communicator)

    def open_moes(self) -> list[NativeMoe]:
        """Raises once the communicator is closed, as it is at exit: their masks go with it."""
        self.communicator._open()
        return self.moes

    def check(self) -> None:
        """Waits for the current stream, and raises for bad input and masked ranks."""
        errors = []
        for moe in self.open_moes():
            try:
                self.streams.run(moe.check)
            except Error as error:
                errors.append((type(error), str(error)))
        # Bad input is told only once, so it goes before a masked rank.
        for kind, sentence in sorted(errors, key=lambda error: error[0] is PeerError):
            raise kind(sentence)
        self._raise_if_out_of_step()

    def raise_earlier_errors(self) -> None:
        """Once any kernel has met an error. Copies nothing."""
        if self._refusal or not self.moes:
            self.open_moes()
            self._raise_if_out_of_step()
        try:
            for moe in self.moes:
                if not moe.is_well():
                    moe.poll()
        except Error as error:
            self._refusal = self.communicator.epoch, type(error), str(error)
            raise

    def _raise_if_out_of_step(self) -> None:
        """Ranks raise at different calls, so their next ones would pair different layers."""
        if self._refused_call:
            kind, sentence = self._refused_call
            raise kind(
                f"{sentence}; to go on, call low_latency_clean_mask_buffer on all ranks of a "
                "Buffer, and otherwise reset or regroup"
            )

    def reset(self) -> None:
        """Collective, so every rank must live. Drops the exchanges in flight, and their errors."""
        for moe in self.open_moes():
            self.streams.run(moe.reset)
        self._refusal = None

    def lost_ranks(self) -> set[int]:
        comm = self.communicator
        return {rank for rank in range(comm.nranks) if not comm.alive(rank)}

    def mask(self, rank: int) -> None:
        for moe in self.open_moes():
            self.streams.run(functools.partial(moe.mask_rank, as_int(rank, "the rank")))

    def go_on_without(self, absent: set[int]) -> None:
        """Local, in place of the reset that `absent` ranks rule out. It cannot bring survivors that
        have given each other up back in step."""
        advice = "and no reset can mend that without all ranks: make a new Buffer"
        if self._refused_call:
            raise PeerError(f"a call was left out for an error, {advice}")
        for rank in absent:
            self.mask(rank)
        for moe in self.open_moes():
            with contextlib.suppress(PeerError):  # forgets a failed relay
                self.streams.run(moe.check)
        if living := self.masked_ranks() - absent:
            raise PeerError(f"rank {min(living)} is alive but masked, {advice}")

    def masked_ranks(self) -> set[int]:
        """Waits for the current stream."""
        return {rank for moe in self.open_moes() for rank in moe.mask.nonzero()[:, 0].tolist()}

    def timeout_us(self, seconds: float) -> int:
        """Also keeps a full queue to a stopped rank from failing its link any sooner."""
        if seconds == self._last_timeout[0]:
            return self._last_timeout[1]
        if not seconds > 0:
            raise ArgumentError(f"timeout_seconds is {seconds}; it must be more than 0")
        microseconds = math.ceil(min(seconds * 1e6, 2**63))
        milliseconds = min(microseconds // 1000, 2**31 - 1)
        if milliseconds > self._link_timeout_ms:
            self.communicator.set_timeouts(link_timeout_ms=milliseconds)
            self._link_timeout_ms = milliseconds
        self._last_timeout = seconds, microseconds
        return microseconds
