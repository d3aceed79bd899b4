"""PyTorch calls that wait for the GPU do not hold up the proxy that a kernel waits for."""

import ctypes
import ctypes.util

import pytest
import torch
import warpbell

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

HEAD_START = 100_000_000  # clock cycles in which the host gets into its call
WORDS, OUTBOX, INBOX, BYTES = 1024, 4096, 8192, 12288
EMPTY_KERNEL = b".version 8.0\n.target sm_80\n.address_size 64\n.visible .entry k(){ret;}\n"
UNUSED_OPERATORS = [torch.erfinv, torch.digamma, torch.atanh, torch.sinh]  # one for each test


def load_module():
    module = ctypes.c_void_p()
    assert not ctypes.CDLL("libcuda.so.1").cuModuleLoadData(ctypes.byref(module), EMPTY_KERNEL)


def make_streams():
    """PyTorch makes its streams 32 at a time, and only once, so the driver is asked as well."""
    torch.cuda.Stream(priority=-1)
    for _ in range(64):
        assert not ctypes.CDLL("libcuda.so.1").cuStreamCreate(ctypes.byref(ctypes.c_void_p()), 1)


@pytest.mark.parametrize("memory", ["allocated", "registered"])
@pytest.mark.parametrize("engine", ["copy", "fabric"])
def test_a_ring_turns_during_each_call(group, device, engine, memory):
    if engine == "fabric" and not ctypes.util.find_library("fabric"):
        pytest.skip("needs libfabric")
    settings = {"WB_P2P": "0", "WB_ENGINE": engine}
    with warpbell.Communicator(group, device=device, timeout_ms=10_000, settings=settings) as comm:
        own = torch.zeros(BYTES, dtype=torch.uint8, device=device)
        torch.cuda.synchronize()
        buffer = comm.alloc(BYTES) if memory == "allocated" else comm.register(own)
        outbox, inbox = (buffer.tensor(torch.float32, (WORDS,), at) for at in (OUTBOX, INBOX))
        following, previous = (comm.rank + 1) % comm.nranks, (comm.rank - 1) % comm.nranks
        operator = UNUSED_OPERATORS.pop()
        calls = [
            lambda: None,
            lambda: operator(inbox),
            torch.cuda.empty_cache,
            inbox.cpu,
            load_module,
            make_streams,
        ]
        for turn, call in enumerate(calls, 1):
            torch.empty(1 << 26, device=device)  # leaves something in the cache
            outbox.fill_(10 * turn + comm.rank)
            torch.cuda._sleep(HEAD_START)
            comm.put_signal(following, buffer.at(INBOX), buffer.at(OUTBOX), 4 * WORDS, buffer.at(0))
            comm.wait(previous, buffer.at(0))
            call()
            assert inbox.tolist() == [10 * turn + previous] * WORDS
            comm.check()
            comm.barrier()
