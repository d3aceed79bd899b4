"""The low-latency mode's memory: which Exchange serves a shape, and growing when none does."""

from __future__ import annotations

import functools
import weakref

from .. import _native
from ..errors import ArgumentError
from ..moe.calls import Shape
from ..moe.member import Member
from .exchange import Exchange, Limits, Padded, limits_within, size_hint


class Pool:
    def __init__(self, member: Member, shrink: bool) -> None:
        self._member, self._shrink = member, shrink
        self._ranks = member.communicator.nranks
        self._exchanges: list[Exchange] = []
        self._shapes: dict[tuple[int, int, int], Padded] = {}
        self.masked_by_caller: set[int] = set()

    def allocate(self, nbytes: int) -> None:
        """Collective. It takes the largest size that any rank gives."""
        given = self._member.communicator.allgather(max(int(nbytes), 0).to_bytes(16, "big"))
        if limits := limits_within(int.from_bytes(max(given), "big"), self._ranks):
            self._add(limits)

    def drop_outboxes(self) -> None:
        for padded in self._shapes.values():
            padded.drop_outboxes()

    def padded_for(self, max_tokens: int, hidden: int, experts: int) -> Padded:
        """Collective if the shape does not fit."""
        key = max_tokens, hidden, experts
        if key not in self._shapes:
            size_hint(max_tokens, hidden, self._ranks, experts)  # refuses a bad shape
            fitting = (one for one in self._exchanges if one.limits.cover(max_tokens, hidden))
            exchange = next(fitting, None) or self._grow(Limits(max_tokens, hidden))
            exchange.used = Limits(*map(max, exchange.used, (max_tokens, hidden)))
            shape = Shape(_native.MOE_PADDED, experts, max_tokens, alignment=0)
            self._shapes[key] = Padded(exchange, self._ranks, shape, hidden)
        return self._shapes[key]

    def _add(self, limits: Limits) -> Exchange:
        exchange = Exchange(self._member, limits, self._shrink)
        for rank in self.masked_by_caller:
            self._member.streams.run(functools.partial(exchange.mask_rank, rank))
        self._exchanges.append(exchange)
        return exchange

    def _grow(self, limits: Limits) -> Exchange:
        if self._member.streams.is_capturing():
            raise ArgumentError(
                f"{limits.max_tokens} tokens of {limits.hidden} channels do not fit "
                "num_rdma_bytes: give the size hint, or dispatch once before capturing a graph"
            )
        for outgrown in [one for one in self._exchanges if limits.cover(*one.used)]:
            self._free_if_idle(outgrown)
        return self._add(limits)

    def _free_if_idle(self, exchange: Exchange) -> None:
        """It stays if any rank has a graph, a handle, a hook, a mask or an error on it."""
        keys = [key for key in self._shapes if self._shapes[key].exchange is exchange]
        held = weakref.WeakValueDictionary({key: self._shapes.pop(key) for key in keys})
        self._shapes.update(held)  # those that a handle or a hook keeps alive
        self._member.wait()
        busy = bool(held) or exchange.captured or exchange.has_failed()
        if bytes([True]) not in self._member.communicator.allgather(bytes([busy])):
            exchange.destroy()
            self._exchanges.remove(exchange)
            self._member.moes.remove(exchange)
