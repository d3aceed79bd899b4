"""deep_ep.Buffer. Names, signatures and layouts are DeepEP's; the kernels are libwarpbell_moe's."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import _native
from .._native import as_int, moe_lib
from ..errors import ArgumentError, PeerError, TimedOutError
from ..moe.member import Member
from ..moe.streams import EventHandle
from ..moe.tensors import matrix_shape, require, require_exactly
from .events import EventOverlap
from .exchange import Handle, Padded, size_hint
from .normal import NormalMode
from .pool import Pool

Hook = Callable[[], None]
Launch = Callable[[int], object]


class Buffer(NormalMode):
    """Collective. It allocates the normal mode's memory, and up to `num_rdma_bytes` for the
    low-latency mode. A shape that does not fit those makes it grow."""

    def __init__(
        self,
        group: Any,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: Any = None,
        *,
        use_fabric: bool | None = None,
    ) -> None:
        self.group = comm if group is None else group
        if self.group is None:
            raise ArgumentError("a Buffer needs a `group` or a `comm`")
        has_normal_mode = not low_latency_mode or num_nvl_bytes > 0
        maps = allow_nvlink_for_low_latency_mode or not low_latency_mode
        settings = {} if maps else {"WB_P2P": 0}
        if not (allow_mnnvl or use_fabric or os.environ.get("WB_MNNVL", "").strip()):
            settings["WB_MNNVL"] = 0
        self._member = Member(self.group, channels=0 if has_normal_mode else 1, settings=settings)
        self.communicator = self._member.communicator
        self.rank, self.group_size = self.communicator.rank, self.communicator.nranks
        self.num_nvl_bytes, self.num_rdma_bytes = num_nvl_bytes, num_rdma_bytes
        self.low_latency_mode, self.explicitly_destroy = low_latency_mode, explicitly_destroy
        self.enable_shrink = enable_shrink
        self._device, self._streams = self._member.device, self._member.streams
        self._pool = Pool(self._member, bool(enable_shrink))
        self._unreceived: dict[Launch, object] = {}  # with what they need kept
        self._scratch: dict[bool, torch.Tensor] = {}
        if has_normal_mode:
            self._open_normal_mode(bool(enable_shrink))
        if low_latency_mode:
            self._pool.allocate(num_rdma_bytes)

    def destroy(self) -> None:
        """Local. Waits for this GPU's work."""
        self._member.close()
        self._pool.drop_outboxes()
        self._scratch.clear()
        self._unreceived.clear()

    def check(self) -> None:
        """Waits for the current stream, and raises for bad input and masked ranks."""
        self._member.check()

    @staticmethod
    def is_sm90_compiled() -> bool:
        """Callers ask to learn whether FP8 is served, which it is on every device."""
        return True

    @staticmethod
    def capture() -> EventOverlap:
        return EventOverlap(EventHandle())

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        """The `num_rdma_bytes` that serve this shape, and every smaller one."""
        return size_hint(num_max_dispatch_tokens_per_rank, hidden, num_ranks, num_experts)

    def get_comm_stream(self) -> torch.cuda.Stream | None:
        """Where calls with async_finish run; None on a CPU rank."""
        return self._streams.side

    @torch.inference_mode(False)
    def get_local_buffer_tensor(
        self,
        dtype: torch.dtype,
        size: torch.Size | None = None,
        offset: int = 0,
        use_rdma_buffer: bool = False,
    ) -> torch.Tensor:
        """Memory of the size given to the constructor. No exchange uses it."""
        if use_rdma_buffer not in self._scratch:
            nbytes = self.num_rdma_bytes if use_rdma_buffer else self.num_nvl_bytes
            self._scratch[use_rdma_buffer] = torch.zeros(
                nbytes, dtype=torch.uint8, device=self._device
            )
        memory = self._scratch[use_rdma_buffer]
        items = memory[: len(memory) // dtype.itemsize * dtype.itemsize].view(dtype)[offset:]
        return items if size is None else items[: size.numel()].view(size)

    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """There is never anything to clean."""

    def _launch(
        self,
        function: Callable[..., int],
        padded: Padded,
        arguments: _native.DispatchArgs | _native.CombineArgs,
        tensors: Sequence[torch.Tensor | None],
        async_finish: bool,
        return_recv_hook: bool,
    ) -> tuple[EventOverlap, Hook | None]:
        arguments.timeout_us = self._member.timeout_us(self.timeout_seconds)
        if async_finish and return_recv_hook:
            raise ArgumentError("async_finish and return_recv_hook exclude each other")
        streams, exchange = self._streams, padded.exchange
        phases = _native.MOE_SEND if return_recv_hook else _native.MOE_BOTH
        launch = functools.partial(exchange.call, function, arguments, phases)
        if async_finish:
            event = EventOverlap(streams.run_aside(launch), tensors)
        else:
            streams.run(launch)
            event = EventOverlap()
        if streams.capture:
            exchange.captured = True
        if not return_recv_hook:
            return event, None

        receive = functools.partial(exchange.call, function, arguments, _native.MOE_RECEIVE)
        sent_on = streams.last
        self._unreceived[receive] = needed = tensors, padded  # the Pool keeps a Padded that is held

        def hook(_kept_alive: object = needed) -> None:
            self._member.raise_earlier_errors()
            streams.run(receive)
            if streams.capture:
                exchange.captured = True
            self._unreceived.pop(receive, None)
            streams.hold_back(sent_on)  # the outputs are that stream's, to read and to reuse

        return event, hook

    def low_latency_dispatch(
        self,
        x: torch.Tensor,
        topk_idx: torch.Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: torch.Tensor | None = None,
        dispatch_wait_recv_cost_stats: torch.Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        *,
        use_nvfp4: bool = False,
        x_global_scale: torch.Tensor | None = None,
    ) -> tuple[Any, torch.Tensor, Handle, EventOverlap, Hook | None]:
        """Returns the rows (with scales, for FP8), their counts, a handle, an event and a hook."""
        if use_nvfp4:
            raise NotImplementedError("Warpbell does not quantise to NVFP4: pass use_nvfp4=False")
        counts, waits = cumulative_local_expert_recv_stats, dispatch_wait_recv_cost_stats
        device, ranks = self._device, self.group_size
        tokens, hidden = matrix_shape("x", x, device, torch.bfloat16, None)
        choices = matrix_shape("topk_idx", topk_idx, device, torch.int64, tokens)
        if waits is not None:
            require("dispatch_wait_recv_cost_stats", waits, device, torch.int64, ranks)
        if counts is not None:
            experts = num_experts // ranks
            require("cumulative_local_expert_recv_stats", counts, device, torch.int32, experts)
        if use_ue8m0 and not round_scale:
            raise ArgumentError("use_ue8m0 needs round_scale")
        if not choices[1]:
            raise ArgumentError("`topk_idx` has no columns")
        self._member.raise_earlier_errors()
        padded = self._pool.padded_for(num_max_dispatch_tokens_per_rank, hidden, num_experts)

        arguments = _native.DispatchArgs.from_buffer_copy(padded.dispatch_arguments)
        if use_fp8:
            rows = padded.new_fp8_rows()
            scales = padded.new_ue8m0_scales() if use_ue8m0 else padded.new_scales()
            arguments.format = _native.MOE_FP8 + bool(round_scale) + bool(use_ue8m0)
            arguments.recv_scales = scales.data_ptr()
        else:
            rows, scales = padded.new_bf16_rows(), None
        count, memory = padded.new_counts(), padded.new_memory()
        src_info, layout_range = padded.new_src_info(), padded.new_layout_range()
        arguments.tokens, arguments.top_k = as_int(tokens, "the number of tokens"), choices[1]
        arguments.x, arguments.topk_idx = x.data_ptr(), topk_idx.data_ptr()
        arguments.recv_x, arguments.recv_count = rows.data_ptr(), count.data_ptr()
        arguments.src_info, arguments.layout_range = src_info.data_ptr(), layout_range.data_ptr()
        arguments.handle = memory.data_ptr()
        if counts is not None:
            arguments.cumulative_count = counts.data_ptr()
        if waits is not None:
            arguments.wait_ns = waits.data_ptr()
        tensors = x, topk_idx, memory, rows, scales, count, src_info, layout_range, counts, waits
        event, hook = self._launch(
            moe_lib.wb_moe_dispatch, padded, arguments, tensors, async_finish, return_recv_hook
        )
        handle = Handle(
            (src_info, layout_range, num_max_dispatch_tokens_per_rank, hidden, num_experts)
        )
        handle.padded, handle.memory, handle.choices = padded, memory, choices
        return rows if scales is None else (rows, scales), count, handle, event, hook

    def low_latency_combine(
        self,
        x: torch.Tensor,
        topk_idx: torch.Tensor,
        topk_weights: torch.Tensor,
        handle: tuple[Any, ...],
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: torch.Tensor | None = None,
        combine_wait_recv_cost_stats: torch.Tensor | None = None,
        *,
        overlap: bool = False,
        packed_recv_count: torch.Tensor | None = None,
        comp_signal: torch.Tensor | None = None,
        block_m: int = 0,
        threshold: int = 0,
        num_sms: int = 0,
        src_signals: torch.Tensor | None = None,
        src_signal_expect_value: int = 0,
    ) -> tuple[torch.Tensor, EventOverlap, Hook | None]:
        """Returns each token's weighted sum, an event and a hook. The arguments after `overlap`
        are its settings in DeepEP's forks."""
        if overlap:
            raise NotImplementedError("a combine cannot overlap its GEMM: pass overlap=False")
        if use_logfmt:
            raise NotImplementedError("Warpbell has no LogFMT: pass use_logfmt=False")
        handle = self._own(handle)
        padded, waits, device = handle.padded, combine_wait_recv_cost_stats, self._device
        tokens, top_k = choices = handle.choices
        hidden = padded.hidden
        if x is not None or not zero_copy:
            require_exactly("x", x, device, torch.bfloat16, padded.rows_shape)
        require_exactly("topk_idx", topk_idx, device, torch.int64, choices)
        require_exactly("topk_weights", topk_weights, device, torch.float32, choices)
        if out is not None:
            require_exactly("out", out, device, torch.bfloat16, (tokens, hidden))
        if waits is not None:
            require("combine_wait_recv_cost_stats", waits, device, torch.int64, self.group_size)
        self._member.raise_earlier_errors()

        out = padded.new_sums(tokens, hidden) if out is None else out
        x = padded.filled_outbox() if zero_copy else x
        arguments = _native.CombineArgs.from_buffer_copy(padded.combine_arguments)
        arguments.tokens, arguments.top_k = tokens, top_k
        arguments.x, arguments.topk_weights = x.data_ptr(), topk_weights.data_ptr()
        arguments.topk_idx, arguments.out = topk_idx.data_ptr(), out.data_ptr()
        arguments.handle = handle.memory.data_ptr()
        if waits is not None:
            arguments.wait_ns = waits.data_ptr()
        tensors = x, topk_idx, topk_weights, handle.memory, out, waits
        event, hook = self._launch(
            moe_lib.wb_moe_combine, padded, arguments, tensors, async_finish, return_recv_hook
        )
        if zero_copy:
            padded.turn_outboxes()
        return out, event, hook

    def _own(self, handle: object) -> Handle:
        if type(handle) is not Handle or handle.padded.exchange not in self._member.moes:
            self._member.open_moes()
            raise ArgumentError("the handle is not one that this buffer's dispatch returned")
        return handle

    def get_next_low_latency_combine_buffer(self, handle: object) -> torch.Tensor:
        """What the next combine with zero_copy=True sends in place of its `x`."""
        self._member.open_moes()
        return self._own(handle).padded.outbox()

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        if not 0 <= rank_to_mask < self.group_size:
            raise ArgumentError(
                f"rank_to_mask is {rank_to_mask}; it must be from 0 to {self.group_size - 1}"
            )
        moes = self._member.open_moes()
        if mask:
            self._pool.masked_by_caller.add(rank_to_mask)
            for moe in moes:
                self._streams.run(functools.partial(moe.mask_rank, rank_to_mask))
        elif any(moe.mask[rank_to_mask].item() for moe in moes):
            raise NotImplementedError(
                "one rank cannot unmask another by itself: "
                "call low_latency_clean_mask_buffer on all ranks"
            )
        else:
            self._pool.masked_by_caller.discard(rank_to_mask)

    def low_latency_query_mask_buffer(self, mask_status: torch.Tensor) -> None:
        """Sets 1 for each masked rank. It runs on the current stream, and waits for no other."""
        require("mask_status", mask_status, self._device, torch.int32, self.group_size)
        moes = self._member.open_moes()
        mask_status.zero_()
        for rank in self._pool.masked_by_caller:
            mask_status[rank].fill_(1)
        for moe in moes:
            mask_status.bitwise_or_(moe.mask)

    def _reset_or_find_absent(self) -> set[int]:
        if lost := self._member.lost_ranks():
            return lost
        try:
            self._member.reset()
        except (PeerError, TimedOutError):
            if absent := self._member.lost_ranks() or self._member.masked_ranks():
                return absent
            raise
        self._pool.masked_by_caller.clear()
        self._unreceived.clear()
        return set()

    def low_latency_clean_mask_buffer(self) -> None:
        """Collective while all ranks take part: it drops the exchanges in flight, their errors and
        all masks. Without some rank it is local, and that rank stays masked."""
        if not (absent := self._reset_or_find_absent()):
            return
        if not self.enable_shrink and (unwanted := absent - self._pool.masked_by_caller):
            raise PeerError(
                f"rank {min(unwanted)} is lost or absent; to go on without its experts, mask it"
            )
        for receive in list(self._unreceived):  # or they would stay in flight for good
            self._streams.run(receive)
            del self._unreceived[receive]
        self._member.go_on_without(absent)
