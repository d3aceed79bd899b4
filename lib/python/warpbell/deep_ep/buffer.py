"""deep_ep.Buffer. Names, signatures and layouts are DeepEP's; the kernels are libwarpbell_moe's."""

from __future__ import annotations

import ctypes
import functools
import math
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from .. import _native
from .._native import as_int, moe_lib
from ..communicator import Communicator
from ..errors import ArgumentError, Error, PeerError
from .events import EventHandle, EventOverlap, Streams
from .exchange import Exchange, Shape, address_of, require

Hook = Callable[[], None]

_DEFAULT_LINK_TIMEOUT_MS = 120_000


def _lacks_high_throughput(*_: Any, **__: Any) -> NoReturn:
    raise NotImplementedError(
        "Warpbell has DeepEP's low-latency mode only, not its high-throughput mode"
    )


def _wait_for_kernels(device: torch.device, process: int, _kept_alive: Communicator) -> None:
    if device.type == "cuda" and os.getpid() == process:  # not in a forked data loader
        torch.cuda.synchronize(device)


class Config:
    """Tunes the high-throughput mode, so it can be imported but not made."""

    __init__ = _lacks_high_throughput


class Handle(tuple[torch.Tensor, torch.Tensor, int, int, int]):
    """(src_info, layout_range, max tokens, hidden, experts), and what the combine needs beside."""

    exchange: Exchange
    memory: torch.Tensor
    choices: torch.Size


class Buffer:
    """Collective. Memory is allocated by the first dispatch of each shape, so the sizes given
    here only size get_local_buffer_tensor."""

    num_sms: int = 20
    timeout_seconds: float = 100.0
    """After which a silent rank is masked. Set it on the class or on a buffer."""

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
    ) -> None:
        if not low_latency_mode:
            _lacks_high_throughput()
        self.group = comm if group is None else group
        if self.group is None:
            raise ArgumentError("a Buffer needs a `group` or a `comm`")
        on_gpu = torch.cuda.is_available() and not os.environ.get("WB_DEVICE", "").strip()
        self.communicator = Communicator(
            self.group,
            device=torch.cuda.current_device() if on_gpu else None,
            channels=1,
            settings={} if allow_nvlink_for_low_latency_mode else {"WB_P2P": 0},
        )
        self.rank, self.group_size = self.communicator.rank, self.communicator.nranks
        self.num_nvl_bytes, self.num_rdma_bytes = num_nvl_bytes, num_rdma_bytes
        self.low_latency_mode, self.explicitly_destroy = low_latency_mode, explicitly_destroy
        self.enable_shrink = enable_shrink
        ordinal = self.communicator.device
        self._device = torch.device("cpu") if ordinal is None else torch.device("cuda", ordinal)
        self._streams = Streams(self._device)
        self._exchanges: list[Exchange] = []
        self._masked_by_caller: set[int] = set()
        self._refused_call: tuple[type[Error], str] | None = None
        self._link_timeout_ms = _DEFAULT_LINK_TIMEOUT_MS
        self._scratch: dict[bool, torch.Tensor] = {}
        # A buffer that is just dropped must not lose its memory under running kernels either.
        self._finish = weakref.finalize(
            self, _wait_for_kernels, self._device, os.getpid(), self.communicator
        )

    def destroy(self) -> None:
        """Local. Waits for this GPU's work."""
        self._finish()
        for exchange in self._exchanges:
            exchange.close()
        self._exchanges.clear()
        self._scratch.clear()
        self.communicator.close()

    def _open_exchanges(self) -> list[Exchange]:
        """Raises once the communicator is closed, as it is at exit: their masks go with it."""
        self.communicator._open()
        return self._exchanges

    def check(self) -> None:
        """Waits for the current stream, and raises for bad input and masked ranks."""
        errors = []
        for exchange in self._open_exchanges():
            try:
                self._streams.run(exchange.check)
            except Error as error:
                errors.append((type(error), str(error)))
        # Bad input is told only once, so it goes before a masked rank.
        for kind, sentence in sorted(errors, key=lambda error: error[0] is PeerError):
            raise kind(sentence)
        self._raise_if_out_of_step()

    @staticmethod
    def is_sm90_compiled() -> bool:
        """Callers ask to learn whether FP8 is served, which it is on every device."""
        return True

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        """As in DeepEP, it does not bear on the low-latency kernels."""
        Buffer.num_sms = new_num_sms

    @staticmethod
    def capture() -> EventOverlap:
        return EventOverlap(EventHandle())

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        """The bytes that a rank will register."""
        shape = Shape(num_max_dispatch_tokens_per_rank, hidden, num_experts)
        nbytes: int = moe_lib.wb_moe_registered_bytes(
            shape.config(), as_int(num_ranks, "num_ranks")
        )
        if not nbytes:
            raise ArgumentError(_native.last_error())
        return nbytes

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

    get_dispatch_config = get_combine_config = staticmethod(_lacks_high_throughput)
    get_dispatch_layout = dispatch = combine = _lacks_high_throughput
    internode_dispatch = internode_combine = _lacks_high_throughput

    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """There is never anything to clean."""

    def _exchange_for(self, shape: Shape) -> Exchange:
        for exchange in self._open_exchanges():
            if exchange.shape == shape:
                return exchange
        if self._streams.is_capturing():
            raise ArgumentError(
                f"the first dispatch of {shape} allocates memory: run one before capturing a graph"
            )
        exchange = Exchange(self.communicator, self._device, shape, bool(self.enable_shrink))
        for rank in self._masked_by_caller:
            self._streams.run(functools.partial(exchange.mask_rank, rank))
        self._exchanges.append(exchange)
        return exchange

    def _raise_earlier_errors(self) -> None:
        """Once a kernel of any shape has met an error. Copies nothing."""
        exchanges = self._open_exchanges()
        self._raise_if_out_of_step()
        try:
            for exchange in exchanges:
                exchange.poll()
        except Error as error:
            self._refused_call = type(error), str(error)
            raise

    def _raise_if_out_of_step(self) -> None:
        """Ranks raise at different calls, so their next ones would pair different layers."""
        if self._refused_call:
            kind, sentence = self._refused_call
            raise kind(f"{sentence}; to go on, call low_latency_clean_mask_buffer on all ranks")

    def _launch(
        self,
        call: Callable[[int, int], object],
        tensors: Sequence[torch.Tensor | None],
        async_finish: bool,
        return_recv_hook: bool,
    ) -> tuple[EventOverlap, Hook | None]:
        """`call` takes the phases and a stream."""
        if async_finish and return_recv_hook:
            raise ArgumentError("async_finish and return_recv_hook exclude each other")
        if not return_recv_hook:
            event = self._streams.run(lambda stream: call(_native.MOE_BOTH, stream), async_finish)
            return EventOverlap(event, tensors if async_finish else None), None
        self._streams.run(lambda stream: call(_native.MOE_SEND, stream))

        def hook(_kept_alive: object = tensors) -> None:
            self._raise_earlier_errors()
            self._streams.run(lambda stream: call(_native.MOE_RECEIVE, stream))

        return EventOverlap(), hook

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
    ) -> tuple[Any, torch.Tensor, Handle, EventOverlap, Hook | None]:
        """Returns the rows (with scales, for FP8), their counts, a handle, an event and a hook."""
        counts, waits = cumulative_local_expert_recv_stats, dispatch_wait_recv_cost_stats
        require("x", x, self._device, torch.bfloat16, None, None)
        require("topk_idx", topk_idx, self._device, torch.int64, len(x), None)
        require("dispatch_wait_recv_cost_stats", waits, self._device, torch.int64, self.group_size)
        require(
            "cumulative_local_expert_recv_stats",
            counts,
            self._device,
            torch.int32,
            num_experts // self.group_size,
        )
        if use_ue8m0 and not round_scale:
            raise ArgumentError("use_ue8m0 needs round_scale")
        if not topk_idx.size(1):
            raise ArgumentError("`topk_idx` has no columns")
        hidden = x.size(1)
        self._raise_earlier_errors()
        exchange = self._exchange_for(Shape(num_max_dispatch_tokens_per_rank, hidden, num_experts))
        row_format = (
            _native.MOE_FP8 + bool(round_scale) + bool(use_ue8m0) if use_fp8 else _native.MOE_BF16
        )
        rows = exchange.empty(
            torch.float8_e4m3fn if use_fp8 else torch.bfloat16, *exchange.rows, hidden
        )
        scales = exchange.scales_for(row_format)
        count = exchange.empty(torch.int32, exchange.rows[0])
        src_info = exchange.empty(torch.int32, *exchange.rows)
        layout_range = exchange.empty(torch.int64, exchange.rows[0], self.group_size)
        handle = Handle(
            (src_info, layout_range, num_max_dispatch_tokens_per_rank, hidden, num_experts)
        )
        handle.exchange, handle.choices = exchange, topk_idx.shape
        handle.memory = exchange.empty(torch.uint8, exchange.handle_bytes)
        tensors = {
            "x": x,
            "topk_idx": topk_idx,
            "handle": handle.memory,
            "recv_x": rows,
            "recv_scales": scales,
            "recv_count": count,
            "src_info": src_info,
            "layout_range": layout_range,
            "cumulative_count": counts,
            "wait_ns": waits,
        }
        arguments = self._arguments(_native.DispatchArgs, topk_idx, tensors)
        arguments.format = row_format
        event, hook = self._launch(
            lambda phases, stream: moe_lib.wb_moe_dispatch(
                exchange.held(), arguments, phases, stream
            ),
            tuple(tensors.values()),
            async_finish,
            return_recv_hook,
        )
        return (
            rows if scales is None else (rows, scales.transpose(1, 2)),
            count,
            handle,
            event,
            hook,
        )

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
    ) -> tuple[torch.Tensor, EventOverlap, Hook | None]:
        """Returns each token's weighted sum, an event and a hook."""
        if use_logfmt:
            raise NotImplementedError("Warpbell has no LogFMT: pass use_logfmt=False")
        handle = self._own(handle)
        exchange, waits = handle.exchange, combine_wait_recv_cost_stats
        tokens, hidden = handle.choices[0], exchange.shape.hidden
        require("x", x, self._device, torch.bfloat16, *exchange.rows, hidden)
        require("topk_idx", topk_idx, self._device, torch.int64, *handle.choices)
        require("topk_weights", topk_weights, self._device, torch.float32, *topk_idx.shape)
        require("out", out, self._device, torch.bfloat16, tokens, hidden)
        require("combine_wait_recv_cost_stats", waits, self._device, torch.int64, self.group_size)
        self._raise_earlier_errors()
        out = exchange.empty(torch.bfloat16, tokens, hidden) if out is None else out
        tensors = {
            "x": exchange.filled_outbox() if zero_copy else x,
            "topk_idx": topk_idx,
            "topk_weights": topk_weights,
            "handle": handle.memory,
            "out": out,
            "wait_ns": waits,
        }
        arguments = self._arguments(_native.CombineArgs, topk_idx, tensors)
        event, hook = self._launch(
            lambda phases, stream: moe_lib.wb_moe_combine(
                exchange.held(), arguments, phases, stream
            ),
            tuple(tensors.values()),
            async_finish,
            return_recv_hook,
        )
        if zero_copy:
            exchange.turn_outboxes()
        return out, event, hook

    def _arguments(
        self, kind: Any, topk_idx: torch.Tensor, tensors: dict[str, torch.Tensor | None]
    ) -> Any:
        return kind(
            size=ctypes.sizeof(kind),
            tokens=as_int(len(topk_idx), "the number of tokens"),
            top_k=topk_idx.size(1),
            timeout_us=self._timeout_us(),
            **{name: address_of(tensor) for name, tensor in tensors.items()},
        )

    def _timeout_us(self) -> int:
        """Also keeps a full queue to a stopped rank from failing its link any sooner."""
        if not self.timeout_seconds > 0:
            raise ArgumentError(
                f"timeout_seconds is {self.timeout_seconds}; it must be more than 0"
            )
        microseconds = math.ceil(min(self.timeout_seconds * 1e6, 2**63))
        milliseconds = min(microseconds // 1000, 2**31 - 1)
        if milliseconds > self._link_timeout_ms:
            self.communicator.set_timeouts(link_timeout_ms=milliseconds)
            self._link_timeout_ms = milliseconds
        return microseconds

    def _own(self, handle: object) -> Handle:
        if not isinstance(handle, Handle) or handle.exchange not in self._open_exchanges():
            raise ArgumentError("the handle is not one that this buffer's dispatch returned")
        return handle

    def get_next_low_latency_combine_buffer(self, handle: object) -> torch.Tensor:
        """What the next combine with zero_copy=True sends in place of its `x`."""
        return self._own(handle).exchange.outbox()

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        if not 0 <= rank_to_mask < self.group_size:
            raise ArgumentError(
                f"rank_to_mask is {rank_to_mask}; it must be from 0 to {self.group_size - 1}"
            )
        exchanges = self._open_exchanges()
        if mask:
            self._masked_by_caller.add(rank_to_mask)
            for exchange in exchanges:
                self._streams.run(functools.partial(exchange.mask_rank, rank_to_mask))
        elif any(exchange.mask[rank_to_mask].item() for exchange in exchanges):
            raise NotImplementedError(
                "one rank cannot unmask another by itself: "
                "call low_latency_clean_mask_buffer on all ranks"
            )
        else:
            self._masked_by_caller.discard(rank_to_mask)

    def low_latency_query_mask_buffer(self, mask_status: torch.Tensor) -> None:
        """Sets 1 for each masked rank, in stream order."""
        require("mask_status", mask_status, self._device, torch.int32, self.group_size)
        exchanges = self._open_exchanges()

        def gather(_: int) -> None:
            mask_status.zero_()
            for rank in self._masked_by_caller:
                mask_status[rank].fill_(1)
            for exchange in exchanges:
                mask_status.bitwise_or_(exchange.mask)

        self._streams.run(gather)

    def low_latency_clean_mask_buffer(self) -> None:
        """Collective, so every rank must live. Drops the exchanges in flight, and their errors."""
        for exchange in self._open_exchanges():
            self._streams.run(exchange.reset)
        self._masked_by_caller.clear()
        self._refused_call = None
