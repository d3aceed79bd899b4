"""vLLM's DeepEP prepare-and-finalize classes, on buffers that its own managers make."""

import os
import re
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from layer import GROUP, Serving, dequantise, quantise
from routed import LOCAL_EXPERTS, TOP_K, same
from stand_ins import load, returns

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # the V2 adapter has a kernel of its own

import triton
import triton.language

MOE = "vllm.model_executor.layers.fused_moe"
MOST_TOKENS = 128
parallel = SimpleNamespace(enable_fault_tolerance=False, all2all_timeout_seconds=None)
ranks = SimpleNamespace(
    rank_in_group=int(os.environ.get("RANK", 0)), world_size=int(os.environ.get("WORLD_SIZE", 1))
)
step = SimpleNamespace()


class Counts(SimpleNamespace):
    @classmethod
    def make_from_list(cls, counts, device):
        return cls(expert_num_tokens=torch.tensor(counts, device=device))


def quantise_input(x, scale, quant_dtype, *_, **__):
    return (x, None) if quant_dtype is None else quantise(x)


ht, ll, v2, all2all, reduce, imports, *_ = load(
    [
        "vllm/model_executor/layers/fused_moe/prepare_finalize/deepep_ht.py",
        "vllm/model_executor/layers/fused_moe/prepare_finalize/deepep_ll.py",
        "vllm/model_executor/layers/fused_moe/prepare_finalize/deepep_v2.py",
        "vllm/distributed/device_communicators/all2all.py",
        "vllm/model_executor/layers/fused_moe/topk_weight_and_reduce.py",
        "vllm/utils/import_utils.py",
        "vllm/distributed/device_communicators/base_device_communicator.py",
        "vllm/envs.py",
        "vllm/utils/math_utils.py",
        "vllm/v1/worker/ubatching.py",
    ],
    {
        "regex": {"compile": re.compile},
        "vllm._custom_ops": {"moe_sum": lambda rows, out: torch.sum(rows, 1, out=out)},
        "vllm.config": {
            "get_current_vllm_config": returns(SimpleNamespace(parallel_config=parallel))
        },
        "vllm.distributed.parallel_state": {
            "get_dp_group": returns(ranks),
            "get_tp_group": returns(None),
            "in_the_same_node_as": returns([True]),
        },
        "vllm.forward_context": {
            "is_forward_context_available": returns(True),
            "get_forward_context": returns(SimpleNamespace(dp_metadata=step)),
        },
        "vllm.logger": {"init_logger": returns(Mock())},
        f"{MOE}.modular_kernel": {
            "ExpertTokensMetadata": Counts,
            "FusedMoEPrepareAndFinalizeModular": object,
            "TopKWeightAndReduce": object,
        },
        f"{MOE}.utils": {"moe_kernel_quantize_input": quantise_input},
        "vllm.platforms": {"current_platform": SimpleNamespace(is_rocm=returns(False))},
        "vllm.triton_utils": {"triton": triton, "tl": triton.language},
        "vllm.utils.nccl": {},
    },
)
# The group is Gloo's, so whichever NCCL is installed must not decide the result.
imports._get_runtime_nccl_version = returns(imports.DEEPEP_V2_MIN_NCCL_VERSION_RAW)


@pytest.fixture(params=["bf16", "fp8"])
def fp8(request):
    return request.param == "fp8"


@pytest.fixture
def manage(group, settle, monkeypatch):
    """Makes a manager and its buffer, which the manager holds only weakly."""
    monkeypatch.setenv("EP_DISABLE_GIN", "1")
    made = []

    def make(kind, **arguments):
        manager = kind(group)
        made.append((manager, manager.get_handle(arguments)))
        return made[-1][1]

    yield make
    settle()
    for manager, _ in made:
        manager.destroy()


def quant_config(fp8):
    return SimpleNamespace(
        quant_dtype=torch.float8_e4m3fn if fp8 else None,
        block_shape=[GROUP, GROUP] if fp8 else None,
        is_block_quantized=fp8,
        per_act_token_quant=False,
        is_scale_swizzled=False,
        mx_alignment=0,
        a1_scale=None,
        a2_scale=None,
        act_scale_is_tensor_wide=returns(False),
    )


def by_token(layer, rows, counts, ids):
    """[rows, top-k, hidden], unweighted. The ids are global; others' experts give zero."""
    here = ids // layer.local == layer.rank
    results = (rows[:, None] * layer.gains[ids]).where(here[..., None], 0)
    if counts is not None:
        assert counts.tolist() == layer.counts
    return results if len(rows) else rows


def batched(layer, rows, counts, ids):
    assert counts.tolist() == layer.counts
    return layer.run_batched(rows, counts)


def serve(adapter, experts, group, device, fp8):
    """The steps of vLLM's modular kernel. With 5 tokens, all ranks but the first are idle."""
    for tokens, overlap in [(100, False), (5, True), (5, False), (MOST_TOKENS, True)]:
        layer = Serving(group, device, tokens)
        step.num_tokens_across_dp_cpu = layer.sources.bincount().cpu()
        with torch.inference_mode():
            rows, scales, meta, ids, weights = adapter.prepare(
                layer.x, layer.weights, layer.ids, layer.experts, None, False, quant_config(fp8)
            )
            assert (scales is not None) == fp8
            if ids is None:
                ids, weights = layer.ids, layer.weights
            results = experts(layer, dequantise(rows, scales), meta.expert_num_tokens, ids)
            out = torch.full_like(layer.x, torch.nan)
            arguments = out, results, weights, ids, False, reduce.TopKWeightAndReduceDelegate()
            if overlap:
                waits = adapter.finalize_async(*arguments)
                for wait in waits if isinstance(waits, tuple) else [waits]:
                    wait()
            else:
                adapter.finalize(*arguments)
            same(out, layer.wanted())


def test_high_throughput(manage, group, device, fp8):
    buffer = manage(all2all.DeepEPHTAll2AllManager)
    adapter = ht.DeepEPHTPrepareAndFinalize(
        buffer, group.size(), group.size(), group.rank() * LOCAL_EXPERTS
    )
    serve(adapter, by_token, group, device, fp8)


def test_low_latency(manage, group, device, fp8):
    buffer = manage(
        all2all.DeepEPLLAll2AllManager,
        max_num_tokens_per_dp_rank=MOST_TOKENS,
        token_hidden_size=Serving.HIDDEN,
        num_ep_ranks=group.size(),
        num_global_experts=group.size() * LOCAL_EXPERTS,
        num_local_experts=LOCAL_EXPERTS,
    )
    adapter = ll.DeepEPLLPrepareAndFinalize(buffer, MOST_TOKENS, group.size(), fp8)
    serve(adapter, batched, group, device, fp8)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_cpu_sync": True},
        {"do_expand": True, "expert_alignment": 16},
        {"do_expand": True, "do_cpu_sync": True},
    ],
    ids=lambda options: "-".join(options) or "default",
)
def test_v2(manage, group, device, fp8, options):
    sizes = {"num_experts": group.size() * LOCAL_EXPERTS, "num_topk": TOP_K}
    buffer = manage(
        all2all.DeepEPV2All2AllManager,
        num_max_tokens_per_rank=MOST_TOKENS,
        hidden=Serving.HIDDEN,
        use_fp8_dispatch=fp8,
        **sizes,
    )
    adapter = v2.DeepEPV2PrepareAndFinalize(
        buffer,
        num_dispatchers=group.size(),
        dp_size=group.size(),
        rank_expert_offset=group.rank() * LOCAL_EXPERTS,
        use_fp8_dispatch=fp8,
        **sizes,
        **options,
    )
    serve(adapter, by_token, group, device, fp8)
