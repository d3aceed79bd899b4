"""Megatron-Core's fused_a2a, called as its flex dispatcher calls it."""

import pytest
from layer import Training
from routed import TOP_K
from stand_ins import load, returns

(a2a,) = load(
    ["megatron/core/transformer/moe/fused_a2a.py"],
    {
        "megatron.core.parallel_state": {
            "TeardownStage": type("TeardownStage", (), {"RELEASE_COMMUNICATION": None}),
            "register_model_parallel_teardown": returns(None),
        },
        "megatron.core.utils": {"internal_api": lambda marked: marked},
    },
)


@pytest.fixture(autouse=True)
def _buffers(settle):
    yield
    settle()
    a2a.reset_fused_a2a_buffers()


def deepep(layer, group, **streams):
    a2a.set_deepep_num_sms(20)
    rows, ids, weights, counts, handle = a2a.fused_dispatch(
        layer.x, layer.ids, layer.weights, layer.experts, group, **streams
    )
    out, _ = a2a.fused_combine(layer.run_by_token(rows, ids, weights), group, handle, **streams)
    return out, counts


def deepepv2(layer, group, **streams):
    buffer = a2a.get_elastic_buffer(group, layer.tokens, layer.HIDDEN, TOP_K)
    rows, ids, weights, counts, handle = a2a.deepepv2_dispatch(
        buffer, layer.x, layer.ids, layer.weights, layer.experts, layer.tokens, **streams
    )
    results = layer.run_by_token(rows, ids, weights)
    out, _ = a2a.deepepv2_combine(buffer, results, handle, **streams)
    return out, counts


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("backend", [deepep, deepepv2])
def test_outputs_and_gradients(group, device, backend, overlap):
    """All forward passes come first, so handles outlive other exchanges, and in V2 the buffer
    is replaced by a larger one while a backward pass still needs it."""
    layers = [Training(group, device, tokens) for tokens in (5, 200, 64)]
    streams = {"async_finish": overlap, "allocate_on_comm_stream": overlap}
    passes = [(layer, *backend(layer, group, **streams)) for layer in layers]
    for layer, out, counts in reversed(passes):
        layer.check_with_gradients(out)
        assert counts.tolist() == layer.counts
