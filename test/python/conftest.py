"""These tests run on every rank of a job: torchrun --nproc-per-node 2 -m pytest test/python."""

import datetime
import os

import pytest
import torch
import torch.distributed as dist
from low_latency import make_buffer


@pytest.fixture(scope="session")
def device():
    if not torch.cuda.is_available():
        return torch.device("cpu")
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


@pytest.fixture(scope="session")
def group(device):
    if int(os.environ.get("WORLD_SIZE", 1)) < 2:
        pytest.fail("run these under torchrun with two ranks or more, as `make test-python` does")
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=30))
    yield dist.group.WORLD
    dist.destroy_process_group()


@pytest.fixture
def finish(device):
    """Waits for this rank's kernels."""
    return lambda: torch.cuda.synchronize() if device.type == "cuda" else None


@pytest.fixture
def buffer(request, group, finish):
    """Low-latency. The other interfaces' tests have their own."""
    made = make_buffer(group, **getattr(request, "param", {}))
    made.timeout_seconds = 20
    yield made
    finish()
    dist.barrier()
    made.destroy()
