"""Registered memory, accepted puts and forked children, among ranks of one process."""

import gc
import os
import resource
import secrets
import socket
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
import pytest
import torch
import warpbell

ALONE = {"WB_RANK": 0, "WB_NRANKS": 1}
ROUTES = {"mapped": {}, "queued": {"WB_P2P": 0, "WB_ENGINE": "copy"}}
SHARING = ["file_descriptor", "file_system"]


class ThreadGroup:
    def __init__(self, rank, boxes, meeting):
        self.rank, self.boxes, self.meeting = rank, boxes, meeting

    def Get_rank(self):
        return self.rank

    def Get_size(self):
        return len(self.boxes)

    def allgather(self, mine):
        self.boxes[self.rank] = mine
        self.meeting.wait(20)
        gathered = list(self.boxes)
        self.meeting.wait(20)
        return gathered


def on_both(call):
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(call, range(2)))


def make_pair(settings):
    boxes, meeting = [b"", b""], threading.Barrier(2)
    return on_both(
        lambda rank: warpbell.Communicator(
            ThreadGroup(rank, boxes, meeting), device="cpu", timeout_ms=20000, settings=settings
        )
    )


def aligned(array):
    return array[-array.ctypes.data % 32 :][:4096]


def goes(reference):
    deadline = time.monotonic() + 20
    while reference() is not None and time.monotonic() < deadline:
        time.sleep(0.01)
    return reference() is None


@pytest.mark.parametrize(
    ("route", "ending"),
    [("mapped", "close"), ("queued", "drop"), ("queued", "abort"), ("mapped", "peer aborts")],
)
def test_registered_memory_stays_just_as_long_as_a_peer_has_it_mapped(route, ending):
    comms = make_pair(ROUTES[route])
    arrays = [numpy.zeros(8192, numpy.uint8) for _ in comms]
    buffers = on_both(lambda rank: comms[rank].register(aligned(arrays[rank])))
    kept = [weakref.ref(array) for array in arrays]
    arrays.clear()
    if ending == "close":
        comms[0].close()
    elif ending == "drop":
        comms[0] = buffers[0] = None
    else:
        comms[ending != "abort"].abort()
        with pytest.raises(warpbell.Error, match="may still write"):
            buffers[0].free()
    gc.collect()
    assert kept[0]() is not None
    comms[1].close()
    assert goes(kept[0])
    assert goes(kept[1])


def test_a_failed_registration_keeps_nothing():
    comms = make_pair({})
    arrays = [numpy.zeros(8192, numpy.uint8) for _ in comms]

    def register(rank):
        with pytest.raises(warpbell.MismatchError):
            comms[rank].register(aligned(arrays[rank])[: 64 << rank])

    on_both(register)
    kept = weakref.ref(arrays[0])
    arrays.clear()
    gc.collect()
    assert goes(kept)


@pytest.mark.parametrize(
    "detach",
    [
        lambda tensor: tensor.set_(),
        lambda tensor: setattr(tensor, "data", tensor.new_zeros(1)),
        lambda tensor: tensor.is_cuda or tensor.share_memory_(),
    ],
    ids=["set_", "data", "share_memory_"],
)
def test_a_buffer_outlives_its_tensors_hold_on_the_bytes(device, detach):
    with warpbell.Communicator(device=device, settings=ALONE) as comm:
        tensor = torch.full((1 << 20,), 7, dtype=torch.int32, device=device)
        buffer = comm.register(tensor)
        detach(tensor)
        others = [torch.zeros(1 << 20, dtype=torch.int32, device=device) for _ in range(4)]
        assert buffer.address not in [other.data_ptr() for other in others]
        assert (buffer.tensor(torch.int32) == 7).all()


def test_a_storage_cannot_be_resized_until_its_last_buffer_is_freed(device):
    with warpbell.Communicator(device=device, settings=ALONE) as comm:
        tensor = torch.ones(2048, device=device)
        for buffer in [comm.register(part) for part in tensor.split(1024)]:
            with pytest.raises(RuntimeError, match="not resizable"):
                tensor[:1].resize_(4096)
            with pytest.raises(RuntimeError, match="not resizable"):
                tensor.untyped_storage().resize_(0)
            buffer.free()
        assert tensor.resize_(4096)[:2048].sum() == 2048


@pytest.mark.parametrize("moved", [False, True])
@pytest.mark.parametrize("strategies", [SHARING, SHARING[::-1]])
def test_a_shared_tensor_stays_shared_and_its_bytes_stay_mapped(strategies, moved):
    usual = torch.multiprocessing.get_sharing_strategy()
    try:
        with warpbell.Communicator(device="cpu", settings=ALONE) as comm:
            torch.multiprocessing.set_sharing_strategy(strategies[0])
            tensor = torch.full((1 << 16,), 7, dtype=torch.int32).share_memory_()
            buffer = comm.register(tensor)
            assert tensor.is_shared()
            torch.multiprocessing.set_sharing_strategy(strategies[moved])
            tensor.share_memory_()
            assert (tensor.data_ptr() != buffer.address) == moved
            assert (buffer.tensor(torch.int32) == 7).all()
        assert tensor.is_shared()
        assert (tensor == 7).all()
    finally:
        torch.multiprocessing.set_sharing_strategy(usual)


def test_a_storage_that_has_moved_is_noticed():
    with warpbell.Communicator(device="cpu", settings=ALONE) as comm:
        tensor = torch.ones(1024)
        buffer = comm.register(tensor)
        tensor.share_memory_()
        for call in (comm.check, lambda: buffer.at(0)):
            with pytest.raises(warpbell.ArgumentError, match="has been moved"):
                call()


def test_an_arrays_owner_cannot_be_resized():
    with warpbell.Communicator(device="cpu", settings=ALONE) as comm:
        array, raw = numpy.zeros(8192, numpy.uint8), bytearray(8192)
        comm.register(aligned(array))
        comm.register(aligned(numpy.ndarray(8192, numpy.uint8, raw)))
        with pytest.raises(ValueError, match="cannot resize"):
            array.resize(1 << 20, refcheck=False)
        with pytest.raises(BufferError):
            raw.clear()
    array.resize(1 << 20, refcheck=False)
    raw.clear()


def test_a_forked_child_is_refused_and_writes_only_its_own_copy():
    with warpbell.Communicator(device="cpu", settings=ALONE) as comm:
        buffer = comm.alloc(64)
        array = numpy.from_dlpack(buffer)
        array[:] = 5
        child = os.fork()
        if child == 0:
            status = 1
            try:
                for call in (comm.barrier, comm.abort, buffer.free, lambda: comm.ctx):
                    with pytest.raises(warpbell.ArgumentError, match="forked child"):
                        call()
                assert (array == 5).all()
                array[:] = 6
                comm.close()
                del array
                status = 0
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0
        assert (array == 5).all()
        comm.barrier()


def test_a_report_needs_no_file():
    with warpbell.Communicator(device="cpu", settings=ALONE) as comm:
        usual = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, usual[1]))
        try:
            report = comm.report()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)
        assert "rank 0 of 1" in report


# Rank 0 puts to a stopped rank 2, and ends in the way that the test appends.
STALLED_PUT = """
import os, signal, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
import warpbell
comm = warpbell.Communicator(device="cpu", settings={"WB_P2P": 0, "WB_ENGINE": "fabric"})
buffer = comm.alloc(4096)
pids = [int(pid) for pid in comm.allgather(b"%20d" % os.getpid())]
if comm.rank:
    signal.sigwait([signal.SIGUSR1])
    comm.close()
    os._exit(0)

def stall(peer):
    os.kill(pids[peer], signal.SIGSTOP)
    while open(f"/proc/{pids[peer]}/stat").read().split()[2] != "T":
        pass
    comm.put_signal(peer, buffer.at(64), buffer.at(64), 64, buffer.at(0))

def end(peer, how):
    os.kill(pids[peer], how)
    while comm.alive(peer):
        time.sleep(0.01)

comm.set_timeouts(100)
stall(2)
"""
RAISED, WARNED = "\nwarpbell.errors.", "RuntimeWarning: closing"


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        ("", WARNED),
        ("end(2, signal.SIGKILL); comm.close()", WARNED),
        ("end(1, signal.SIGUSR1); comm.close()", RAISED),
        ("stall(1); end(1, signal.SIGKILL); comm.close()", RAISED),
    ],
    ids=["exit", "its target died", "another closed", "another target died"],
)
def test_a_put_that_is_given_up_is_told(ending, words):
    package = str(Path(warpbell.__file__).parents[1])
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    job = {
        "PYTHONPATH": package,
        "WB_NRANKS": "3",
        "WB_ADDRESS": address,
        "WB_TOKEN": secrets.token_hex(),
    }
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", STALLED_PUT + ending],
            env={**os.environ, **job, "WB_RANK": str(rank)},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(3)
    ]
    try:
        printed = ranks[0].communicate(timeout=60)[1]
    finally:
        for rank in ranks:
            rank.kill()
            rank.communicate()
    assert words in printed
    assert "puts to rank 2" in printed
