"""These tests run on every rank of a job, as `make check-frameworks` starts them."""

import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

PYTHON_TESTS = Path(__file__).resolve().parents[1] / "python"
sys.path.append(str(PYTHON_TESTS))  # for routed.py
_fixtures = runpy.run_path(str(PYTHON_TESTS / "conftest.py"))
device, group = _fixtures["device"], _fixtures["group"]


@pytest.fixture(autouse=True)
def _cuda_calls(device, monkeypatch):
    """Answers, on a CPU rank, the few CUDA calls that the adapters make for themselves."""
    if device.type == "cuda":
        return
    zeros = torch.zeros

    def zeros_here(*size, device=None, **options):
        return zeros(*size, device="cpu" if device == "cuda" else device, **options)

    properties = SimpleNamespace(multi_processor_count=0)
    monkeypatch.setattr(torch, "zeros", zeros_here)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)


@pytest.fixture
def settle(group, device):
    """Call it before a buffer goes, so that no rank still has work in it."""

    def wait():
        if device.type == "cuda":
            torch.cuda.synchronize()
        dist.barrier(group)

    return wait
