"""SGLang's DeepEP dispatchers, made as its MoE layer makes them."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from layer import Serving, dequantise, quantise
from routed import LOCAL_EXPERTS, TOP_K, same
from stand_ins import load, returns

server = SimpleNamespace(deepep_config="", tbo_enabled=False, deepep_v2_mode="direct")
step = SimpleNamespace(prefill=False)
buffers = {}
recorder = Mock()


def quantise_fp8(x, group_size, column_major_scales, scale_tma_aligned, scale_ue8m0):
    return quantise(x, column_major_scales, scale_ue8m0)


v1, v2, utils, *_ = load(
    [
        "sglang/srt/layers/moe/token_dispatcher/deepep.py",
        "sglang/srt/layers/moe/token_dispatcher/deepep_v2.py",
        "sglang/srt/layers/moe/utils.py",
        "sglang/srt/layers/moe/token_dispatcher/base.py",
        "sglang/srt/environ.py",
    ],
    {
        "msgspec": {"Struct": type("Struct", (), {"__init_subclass__": returns(None)})},
        "sglang.kernels.ops.quantization.fp8_kernel": {
            "sglang_per_token_group_quant_fp8": quantise_fp8
        },
        "sglang.srt.eplb.expert_distribution": {
            "get_global_expert_distribution_recorder": returns(recorder)
        },
        "sglang.srt.layers.deep_gemm_wrapper": {
            "ENABLE_JIT_DEEPGEMM": True,
            "DEEPGEMM_NEED_TMA_ALIGNED_SCALES": True,
            "DEEPGEMM_BLACKWELL": False,
            "DEEPGEMM_SCALE_UE8M0": False,
        },
        "sglang.srt.layers.dp_attention": {"get_is_extend_in_batch": lambda: step.prefill},
        "sglang.srt.runtime_context": {
            "get_server_args": returns(server),
            "get_exec": returns(SimpleNamespace(moe=server)),
            "get_flags": returns(SimpleNamespace(moe=server)),
            "get_parallel": returns(SimpleNamespace(tp_group=None, attn_dp_size=2)),
            "get_resources": returns(SimpleNamespace(buffers=buffers)),
        },
        "sglang.srt.utils": dict.fromkeys(
            ["is_flashinfer_available", "is_hip", "is_npu", "is_sail"], returns(False)
        ),
        "sglang.srt.utils.aiter": {"use_aiter": returns(False)},
    },
)
v1.logger = Mock()  # SGLang adds methods to Python's loggers

# Prefill or not, and the first rank's tokens. With 5, the other ranks are idle.
STEPS = [(True, 100), (False, 64), (False, 5), (True, 5), (False, 128)]


@pytest.fixture(params=["bf16", "fp8", "ue8m0"])
def wire(request, monkeypatch, settle):
    """What the rows travel as. SGLang chooses UE8M0 scales on Blackwell."""
    server.deepep_dispatcher_output_dtype = "bf16" if request.param == "bf16" else "fp8"
    for flag in ("DEEPGEMM_BLACKWELL", "DEEPGEMM_SCALE_UE8M0"):
        monkeypatch.setattr(v1.deep_gemm_wrapper, flag, request.param == "ue8m0")
    yield request.param
    settle()
    buffers.clear()


def model(group):
    return {
        "group": group,
        "router_topk": TOP_K,
        "num_experts": LOCAL_EXPERTS * group.size(),
        "num_local_experts": LOCAL_EXPERTS,
        "hidden_size": Serving.HIDDEN,
        "params_dtype": torch.bfloat16,
    }


def dispatch(dispatcher, layer, wire):
    choices = SimpleNamespace(topk_ids=layer.ids.int(), topk_weights=layer.weights)
    got = dispatcher.dispatch(layer.x, choices)
    scales = got.hidden_states_scale
    wanted = {"bf16": None, "fp8": torch.float32, "ue8m0": torch.int32}[wire]
    assert getattr(scales, "dtype", None) == wanted
    return got, dequantise(got.hidden_states, scales)


@pytest.mark.parametrize("mode", ["normal", "low_latency", "auto"])
def test_deepep(group, device, mode, wire):
    dispatcher = v1.DeepEPDispatcher(
        **model(group), deepep_mode=utils.DeepEPMode(mode), async_finish=True, return_recv_hook=True
    )
    for step.prefill, tokens in STEPS:
        layer = Serving(group, device, tokens)
        with torch.inference_mode():
            got, rows = dispatch(dispatcher, layer, wire)
            if mode == "normal" or (mode == "auto" and step.prefill):
                assert got.num_recv_tokens_per_expert == [n + -n % 128 for n in layer.counts]
                recorded = recorder.on_deepep_dispatch_normal.call_args.kwargs
                same(recorded["num_tokens_per_rank"], layer.ranks_reached().sum(0).int())
                results = layer.run_by_token(rows, got.topk_ids, got.topk_weights)
            else:
                assert got.masked_m.tolist() == layer.counts
                results = layer.run_batched(rows, got.masked_m)
            same(dispatcher.combine((results, got.topk_ids, got.topk_weights)), layer.wanted())


def test_deepep_v2(group, device, wire):
    dispatcher = v2.DeepEPv2Dispatcher(**model(group), use_fp8_dispatch=wire != "bf16")
    for step.prefill, tokens in STEPS:
        layer = Serving(group, device, tokens)
        with torch.inference_mode():
            got, rows = dispatch(dispatcher, layer, wire)
            assert got.is_expanded == (not step.prefill or wire != "ue8m0")
            if got.is_expanded:
                ends = got.psum_num_recv_tokens_per_expert
                results = layer.run_by_expert(rows, ends, got.expert_alignment)
                answer = (results * got.topk_weights[:, None]).bfloat16(), None
            else:
                answer = layer.run_by_token(rows, got.topk_ids, got.topk_weights), got.topk_weights
            same(dispatcher.combine(v2.DeepEPv2CombineInput(*answer)), layer.wanted())
