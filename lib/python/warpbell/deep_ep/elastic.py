"""deep_ep.ElasticBuffer, the interface of DeepEP V2."""

from __future__ import annotations

from typing import Any, NoReturn

import torch

from .. import _native
from ..errors import ArgumentError
from ..moe.calls import Calls, Options, Received, Rows, Shape
from ..moe.member import Member
from ..moe.native import MAX_TOKENS, MAX_TOP_K, make_config, registered_bytes
from ..moe.streams import EventHandle
from ..moe.tensors import require, round_up
from .events import EventOverlap
from .normal import MAX_HIDDEN, Bias, list_biases

_PAGE_BYTES = 2 << 20
_OVERLAPPING_SMS = 16
_MISSING_FROM_HANDLES = (
    "num_recv_tokens",
    "num_expanded_tokens",
    "recv_src_metadata",
    "dst_buffer_slot_idx",
)


def _numbers(ranks: int, max_tokens: int, hidden: int, top_k: int) -> dict[str, int]:
    """A 0 means any. Each call names its own experts."""
    return {
        "experts": ranks,
        "top_k": top_k or MAX_TOP_K,
        "hidden": hidden or MAX_HIDDEN,
        "max_tokens": max_tokens or MAX_TOKENS,
    }


class EPHandle:
    """A dispatch's routing, and what it counted."""

    def __init__(
        self, got: Received, topk_idx: torch.Tensor, counts: list[int], bound: int, num_sms: int
    ) -> None:
        assert got.expert_ends is not None
        shape = got.routing.shape
        alignment, ends = shape.alignment, got.expert_ends
        self._routing = got.routing
        self.do_expand = shape.layout == _native.MOE_BY_EXPERT
        self.num_experts, self.expert_alignment = shape.experts, alignment
        self.num_max_tokens_per_rank, self.num_sms, self.topk_idx = bound, num_sms, topk_idx
        self.num_recv_tokens_per_expert_list = [round_up(count, alignment) for count in counts]
        self.num_unaligned_recv_tokens_per_expert = got.counts
        self.psum_num_recv_tokens_per_scaleup_rank = got.rank_ends
        if not self.do_expand and alignment > 1:
            ends = (ends + (alignment - 1)) // alignment * alignment
        self.psum_num_recv_tokens_per_expert = ends
        # The rows up to the last one that is used, where the host knows them.
        used = [expert for expert, count in enumerate(counts) if count and self.do_expand]
        self._used_rows = (
            sum(self.num_recv_tokens_per_expert_list[: used[-1]]) + counts[used[-1]] if used else 0
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name in _MISSING_FROM_HANDLES:
            raise NotImplementedError(f"Warpbell's EPHandle has no {name}")
        raise AttributeError(f"'EPHandle' object has no attribute {name!r}")

    def _tensors(self) -> tuple[object, ...]:
        return tuple(vars(self).values())


class ElasticBuffer:
    """Collective. It allocates all of its memory."""

    def __init__(
        self,
        group: Any,
        num_bytes: int | None = None,
        num_cpu_bytes: int = 0,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int = 3,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: float = 300,
        num_gpu_timeout_secs: float = 100,
        explicitly_destroy: bool = False,
    ) -> None:
        if num_cpu_bytes:
            raise NotImplementedError("Warpbell has no CPU segment: pass num_cpu_bytes=0")
        self._member = Member(group)
        self.group, self.communicator = group, self._member.communicator
        self.rank_idx, self.num_ranks = self.communicator.rank, self.communicator.nranks
        # With `num_bytes`, callers expect any call to work that DeepEP could fit in them.
        limits = (num_max_tokens_per_rank, hidden, num_topk) if num_bytes is None else (0, 0, 0)
        numbers = _numbers(self.num_ranks, *limits)
        numbers["hidden"] = max(numbers["hidden"], hidden)
        self._calls = Calls(self._member, **numbers)
        self.num_bytes = num_bytes or self.get_buffer_size_hint(group, *limits)
        self.num_max_tokens_per_rank, self.deterministic = num_max_tokens_per_rank, deterministic
        self.allow_hybrid_mode, self.num_allocated_qps = allow_hybrid_mode, num_allocated_qps
        self.allow_multiple_reduction = allow_multiple_reduction
        self.prefer_overlap_with_compute = prefer_overlap_with_compute
        self.explicitly_destroy, self.timeout_seconds = explicitly_destroy, num_gpu_timeout_secs
        # Callers see one flat domain, whatever the routes are.
        self.num_scaleout_ranks, self.num_scaleup_ranks = 1, self.num_ranks
        self.scaleout_rank_idx, self.scaleup_rank_idx = 0, self.rank_idx
        self.num_rdma_ranks, self.num_nvlink_ranks = 1, self.num_ranks

    @staticmethod
    def get_buffer_size_hint(
        group: Any,
        num_max_tokens_per_rank: int,
        hidden: int,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
    ) -> int:
        """The bytes that a rank registers when it is made without `num_bytes`."""
        numbers = _numbers(group.size(), num_max_tokens_per_rank, hidden, num_topk)
        return round_up(registered_bytes(make_config(**numbers), group.size()), _PAGE_BYTES)

    @staticmethod
    def capture() -> EventHandle:
        return EventHandle()

    def get_comm_stream(self) -> torch.cuda.Stream | None:
        """Where calls run that are asynchronous or have a previous event; None on a CPU rank."""
        return self._member.streams.side

    def get_theoretical_num_sms(self, num_experts: int, num_topk: int, *_: Any, **__: Any) -> int:
        """The SMs that a call takes by default, unless ranks share the GPU."""
        device = self._member.device
        if self.prefer_overlap_with_compute or device.type != "cuda":
            return _OVERLAPPING_SMS
        sms: int = torch.cuda.get_device_properties(device).multi_processor_count
        return sms // 2 * 2

    def get_logical_domain_size(self) -> tuple[int, int]:
        return self.num_scaleout_ranks, self.num_scaleup_ranks

    get_physical_domain_size = get_logical_domain_size

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith(
            ("engram_", "pp_", "agrs_", "all_gather", "barrier", "get_theoretical_num_qps")
        ):
            raise NotImplementedError(f"Warpbell's ElasticBuffer has no {name}")
        raise AttributeError(f"'ElasticBuffer' object has no attribute {name!r}")

    def check(self) -> None:
        """Waits for the current stream, and raises for bad input and masked ranks."""
        self._member.check()

    def reset(self) -> None:
        """Collective. Forgets errors and unmasks all ranks. Earlier handles are then refused."""
        self._member.reset()

    def destroy(self) -> None:
        """Local. Waits for this GPU's work."""
        self._member.close()

    def _shape_for(
        self, stream: int, topk_idx: torch.Tensor, shape: Shape, options: Options, exact: bool
    ) -> tuple[Shape, list[int]]:
        if exact:
            return self._calls.count(stream, topk_idx, shape._replace(max_tokens=0), options)
        if not shape.max_tokens:
            raise ArgumentError("without do_cpu_sync a dispatch needs `num_max_tokens_per_rank`")
        return shape._replace(capacity=self._calls.most_rows(shape, topk_idx.size(-1))), []

    def dispatch(
        self,
        x: Rows,
        topk_idx: torch.Tensor | None = None,
        topk_weights: torch.Tensor | None = None,
        cumulative_local_expert_recv_stats: torch.Tensor | None = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = True,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
    ) -> tuple[Rows, torch.Tensor | None, torch.Tensor | None, EPHandle, EventOverlap]:
        """Returns the rows, their ids and weights, a handle and an event."""
        if handle is None and (topk_idx is None or num_experts is None):
            raise ArgumentError("a dispatch needs `topk_idx` and `num_experts`, or a `handle`")
        if handle is not None:
            if topk_idx is not None or do_cpu_sync:
                raise ArgumentError("a dispatch with a `handle` takes no `topk_idx` or do_cpu_sync")
            _check_repeated(
                handle,
                num_experts=num_experts,
                num_max_tokens_per_rank=num_max_tokens_per_rank,
                expert_alignment=expert_alignment,
                do_expand=bool(do_expand),
            )
        experts = (num_experts or 0 if handle is None else handle.num_experts) // self.num_ranks
        statistics, device = cumulative_local_expert_recv_stats, self._member.device
        require("cumulative_local_expert_recv_stats", statistics, device, torch.int32, experts)
        num_sms = num_sms or self.get_theoretical_num_sms(0, 0)
        flags = _native.MOE_ZERO_PADDING if do_zero_padding or not do_expand else 0
        if topk_weights is not None and not do_expand:
            flags |= _native.MOE_ALL_WEIGHTS
        options = Options(self.timeout_seconds, flags, num_sms)
        bound = num_max_tokens_per_rank or self.num_max_tokens_per_rank

        def send(stream: int) -> tuple[Any, ...]:
            if previous_event_before_epilogue is not None:
                previous_event_before_epilogue.current_stream_wait()
            counts = list[int]()
            if handle is None:
                assert topk_idx is not None
                self._calls.check_tokens(x, topk_idx, topk_weights)
                layout = _native.MOE_BY_EXPERT if do_expand else _native.MOE_BY_RANK
                shape = Shape(layout, num_experts or 0, bound, expert_alignment or 1)
                exact = do_cpu_sync is None or do_cpu_sync
                shape, counts = self._shape_for(stream, topk_idx, shape, options, exact)
                routing = self._calls.new_routing(topk_idx, shape)
            else:
                routing = handle._routing
            got = self._calls.dispatch(
                stream,
                x,
                topk_idx,
                topk_weights,
                routing,
                options,
                scales_by_column=use_tma_aligned_col_major_sf,
                statistics=statistics,
            )
            made = handle
            if made is None:
                assert topk_idx is not None
                kept = topk_idx.clone() if do_handle_copy else topk_idx
                made = EPHandle(got, kept, counts, bound, num_sms)
            return got.rows, got.ids, got.weights, made, made._tensors()

        inputs = (x, topk_idx, topk_weights, statistics)
        (rows, ids, weights, made, _), event = self._member.streams.make(
            send, (*inputs, handle and handle._routing), previous_event, async_with_compute_stream
        )
        return rows, ids, weights, made, EventOverlap(event)

    def combine(
        self,
        x: torch.Tensor,
        handle: EPHandle,
        topk_weights: torch.Tensor | None = None,
        bias: Bias = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[torch.Tensor, torch.Tensor | None, EventOverlap]:
        """Returns each token's plain sum, its weights from their owners, and an event."""
        _check_repeated(handle)
        if len(x) < handle._used_rows:
            raise ArgumentError(f"`x` has {len(x)} rows, but the dispatch used {handle._used_rows}")

        def add_up(stream: int) -> tuple[torch.Tensor, torch.Tensor | None]:
            if previous_event_before_epilogue is not None:
                previous_event_before_epilogue.current_stream_wait()
            return self._calls.combine(
                stream,
                x,
                topk_weights,
                handle._routing,
                Options(self.timeout_seconds, 0, num_sms or handle.num_sms),
                early=self.allow_multiple_reduction,
                biases=list_biases(bias),
                rows=len(x) if handle.do_expand else None,
            )

        (out, weights), event = self._member.streams.make(
            add_up,
            (x, handle._routing, topk_weights, bias),
            previous_event,
            async_with_compute_stream,
        )
        return out, weights, EventOverlap(event)


def _check_repeated(handle: object, **given: int | None) -> None:
    """What a call repeats of its handle's dispatch must be the same."""
    if not isinstance(handle, EPHandle):
        raise ArgumentError("the handle is not one that an ElasticBuffer's dispatch returned")
    for name, value in given.items():
        if value is not None and value != getattr(handle, name):
            raise ArgumentError(f"`{name}` is {value}, but the handle's is {getattr(handle, name)}")
