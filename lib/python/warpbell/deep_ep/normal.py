"""The normal, or high-throughput, mode of deep_ep.Buffer: one row for each token and rank."""

from __future__ import annotations

import array
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from .. import _native
from ..errors import ArgumentError
from ..moe.calls import Calls, Options, Received, Routing, Rows, Shape
from ..moe.member import Member
from ..moe.native import MAX_TOKENS, MAX_TOP_K, make_config, registered_bytes
from ..moe.tensors import require, round_up
from .events import EventOverlap

MAX_HIDDEN = 16384  # a Buffer is not told the hidden size
HOST_RANKS = 8  # DeepEP takes each 8 ranks for a host

Bias = torch.Tensor | tuple[torch.Tensor, torch.Tensor] | None


def list_biases(bias: Bias) -> list[torch.Tensor]:
    return [one for one in (bias if isinstance(bias, tuple) else (bias,)) if one is not None]


def _numbers(ranks: int) -> dict[str, int]:
    """Every batch streams, so no memory is kept for whole ones."""
    limits = {"top_k": MAX_TOP_K, "hidden": MAX_HIDDEN, "max_tokens": MAX_TOKENS}
    return {"experts": ranks, "small_tokens": 1, **limits}


@dataclass
class Config:
    """Only `num_sms` has an effect here."""

    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """The bytes that a rank registers for the normal mode, at any hidden size."""
        return registered_bytes(make_config(**_numbers(num_ranks)), num_ranks)

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """The same memory serves all routes."""
        return 0


class NormalMode:
    num_sms: int = 20
    timeout_seconds: float = 100.0
    """After which a silent rank is masked. Set it on the class or on a buffer."""

    _member: Member
    _normal: Calls | None = None
    rank: int
    group_size: int

    def _open_normal_mode(self, shrink: bool) -> None:
        self._normal = Calls(self._member, shrink=shrink, **_numbers(self.group_size))

    @classmethod
    def set_num_sms(cls, new_num_sms: int) -> None:
        """As in DeepEP, it does not bear on the low-latency kernels."""
        cls.num_sms = new_num_sms

    @classmethod
    def get_dispatch_config(cls, num_ranks: int) -> Config:
        return Config(cls.num_sms)

    get_combine_config = get_dispatch_config

    def internode_dispatch(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError(
            "Warpbell has no internode_dispatch or internode_combine: call dispatch and combine"
        )

    internode_combine = internode_dispatch

    def _calls(self) -> Calls:
        if self._normal is None:
            raise ArgumentError(
                "this Buffer has no normal mode: make it with num_nvl_bytes, or without "
                "low_latency_mode"
            )
        return self._normal

    def _options(self, config: Config | None, flags: int = 0) -> Options:
        return Options(self.timeout_seconds, flags, (config or self).num_sms)

    def _make(
        self, launch: Any, inputs: tuple[object, ...], after: EventOverlap | None, later: bool
    ) -> Any:
        """Appends the event to what `launch` returns."""
        before = None if after is None else after.event
        results, event = self._member.streams.make(launch, inputs, before, later)
        return (*results, EventOverlap(event))

    def get_dispatch_layout(
        self,
        topk_idx: torch.Tensor,
        num_experts: int,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor, torch.Tensor, EventOverlap]:
        """Local. Counts tokens for each rank and each host, and choices for each expert, and says
        which ranks each token goes to. An id out of range is left for the dispatch to report."""
        ranks = self.group_size
        require("topk_idx", topk_idx, self._member.device, torch.int64, None, None)
        if num_experts < 1 or num_experts % ranks:
            raise ArgumentError(f"{num_experts} experts are no multiple of the {ranks} ranks")

        def count(_: int) -> tuple[torch.Tensor | None, ...]:
            ids = topk_idx.where((topk_idx >= 0) & (topk_idx < num_experts), num_experts)
            ones = torch.ones_like(ids, dtype=torch.int32).flatten()
            by_expert = ones.new_zeros(num_experts + 1).scatter_add_(0, ids.flatten(), ones)
            in_rank = ids.new_zeros(len(ids), ranks + 1, dtype=torch.bool)
            in_rank = in_rank.scatter_(1, ids // (num_experts // ranks), True)[:, :ranks]
            by_host = None
            if ranks > HOST_RANKS:
                in_host = torch.stack([host.any(1) for host in in_rank.split(HOST_RANKS, 1)], 1)
                by_host = in_host.sum(0, dtype=torch.int32)
            return in_rank.sum(0, dtype=torch.int32), by_host, by_expert[:-1], in_rank.contiguous()

        return self._make(count, (topk_idx,), previous_event, async_finish)  # type: ignore[no-any-return]

    def _ranks_as_choices(self, is_token_in_rank: torch.Tensor | None) -> torch.Tensor:
        """For a dispatch that names no experts, as if each rank had one."""
        if is_token_in_rank is None:
            raise ArgumentError("a dispatch needs `topk_idx`, `is_token_in_rank` or a `handle`")
        device, ranks = self._member.device, self.group_size
        require("is_token_in_rank", is_token_in_rank, device, torch.bool, None, ranks)
        if ranks > MAX_TOP_K:
            raise NotImplementedError(f"above {MAX_TOP_K} ranks a dispatch needs `topk_idx`")
        return torch.arange(ranks, device=device).where(is_token_in_rank, -1)

    def _sum_over_ranks(self, num_tokens_per_expert: torch.Tensor) -> list[int]:
        """For this rank's experts."""
        mine = array.array("i", num_tokens_per_expert.tolist()).tobytes()
        everyone = [array.array("i", each) for each in self._member.communicator.allgather(mine)]
        sums = [sum(column) for column in zip(*everyone, strict=True)]
        experts = len(sums) // self.group_size
        return sums[self.rank * experts : (self.rank + 1) * experts]

    def dispatch(
        self,
        x: Rows,
        handle: Routing | None = None,
        num_tokens_per_rank: torch.Tensor | None = None,
        num_tokens_per_rdma_rank: torch.Tensor | None = None,
        is_token_in_rank: torch.Tensor | None = None,
        num_tokens_per_expert: torch.Tensor | None = None,
        topk_idx: torch.Tensor | None = None,
        topk_weights: torch.Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> Any:
        """Returns the rows, their ids and weights, the experts' counts, a handle and an event."""
        calls, options = self._calls(), self._options(config, _native.MOE_ZERO_PADDING)

        def replay(stream: int) -> tuple[Any, ...]:
            if topk_idx is not None or topk_weights is not None:
                raise ArgumentError("a dispatch with a `handle` takes no `topk_idx` or weights")
            got = calls.dispatch(stream, x, None, None, _own(handle), options)
            return got.rows, None, None, None, None

        def send(stream: int) -> tuple[Any, ...]:
            if num_tokens_per_expert is None:
                raise ArgumentError("a dispatch needs `num_tokens_per_expert`, or a `handle`")
            if expert_alignment < 1:
                raise ArgumentError(f"expert_alignment is {expert_alignment}; it must be positive")
            named = topk_idx is not None
            choices = self._ranks_as_choices(is_token_in_rank) if topk_idx is None else topk_idx
            experts = len(num_tokens_per_expert) if named else self.group_size
            calls.check_tokens(x, choices, topk_weights)
            shape, counts = Shape(_native.MOE_BY_RANK, experts, 0), list[int]()
            if num_worst_tokens:
                bound = min(max(num_worst_tokens, len(choices), 2), MAX_TOKENS)
                shape = shape._replace(max_tokens=bound, capacity=num_worst_tokens)
            else:
                shape, counts = calls.count(stream, choices, shape, options)
                counts = counts if named else self._sum_over_ranks(num_tokens_per_expert)
            routing = calls.new_routing(choices, shape)
            got: Received = calls.dispatch(stream, x, choices, topk_weights, routing, options)
            counts = [round_up(count, expert_alignment) for count in counts]
            return got.rows, got.ids if named else None, got.weights, counts, routing

        inputs = (x, handle, is_token_in_rank, num_tokens_per_expert, topk_idx, topk_weights)
        return self._make(send if handle is None else replay, inputs, previous_event, async_finish)

    def combine(
        self,
        x: torch.Tensor,
        handle: Routing,
        topk_weights: torch.Tensor | None = None,
        bias: Bias = None,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> Any:
        """Returns each token's plain sum, the sum of its weights, and an event."""
        calls, routing = self._calls(), _own(handle)
        options = self._options(config, 0 if topk_weights is None else _native.MOE_ALL_WEIGHTS)
        return self._make(
            lambda stream: calls.combine(
                stream, x, topk_weights, routing, options, biases=list_biases(bias)
            ),
            (x, routing, topk_weights, bias),
            previous_event,
            async_finish,
        )


def _own(handle: object) -> Routing:
    if not isinstance(handle, Routing):
        raise ArgumentError("the handle is not one that a normal dispatch returned")
    return handle
