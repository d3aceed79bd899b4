"""torchtitan's DeepEP operators, called as its DeepEPTokenDispatcher calls them."""

import pytest
import torch
from layer import Training
from routed import TOP_K, same
from stand_ins import load, returns

(titan,) = load(
    ["torchtitan/distributed/deepep/deepep.py"],
    {
        "torch_remat": {
            "region": lambda function, name, recompute: function,
            "recompute_needs_tensor": returns(None),
        }
    },
)
# torchtitan registers them for CUDA alone.
titan._lib.impl("dispatch", titan._dispatch_op_impl, "CPU")
titan._lib.impl("combine", titan._combine_op_impl, "CPU")

TOKENS = (5, 200, 64)


@pytest.fixture(autouse=True)
def _buffer(group, settle):
    buffer = titan.get_buffer(
        group,
        hidden=Training.HIDDEN,
        num_max_tokens_per_rank=max(TOKENS),
        num_topk=TOP_K,
        deterministic=True,
    )
    yield
    settle()
    titan._buffer = None
    buffer.destroy()


def forward(layer, **options):
    region = {"remat_region_name": "ep_communication", "recompute": True}
    rows, counts, state = titan.dispatch_tokens(
        layer.x,
        layer.ids,
        layer.weights,
        layer.local,
        layer.experts,
        num_tokens_per_rank=layer.tokens,
        **region,
        **options,
    )
    out = titan.combine_tokens(layer.run_by_expert(rows, counts.cumsum(0)), state, **region)
    titan.sync_combine()
    return out, counts, state


def test_training_outputs_and_gradients(group, device):
    layers = [Training(group, device, tokens) for tokens in TOKENS]
    passes = [(layer, *forward(layer)) for layer in layers]
    for layer, out, counts, _ in reversed(passes):
        layer.check_with_gradients(out)
        assert counts.tolist() == layer.counts


@pytest.mark.parametrize("expanded", [False, True])
def test_inference(group, device, expanded):
    for tokens in TOKENS:
        layer = Training(group, device, tokens)
        with torch.inference_mode():
            out, counts, state = forward(layer, cuda_graph_compatible=expanded)
            same(out, layer.wanted())
        assert (counts.tolist(), state.cuda_graph_compatible) == (layer.counts, expanded)
