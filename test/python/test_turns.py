"""The edges that a capture gets, from a stand-in that keeps the rules in CUDA's header."""

import ctypes
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from warpbell.moe import turns
from warpbell.moe.streams import Streams

INVALID_VALUE, LOSSY_QUERY, RECORDER = 1, 402, 1000
STREAM, TURN = SimpleNamespace(cuda_stream=7), SimpleNamespace(handle=ctypes.c_void_p(8))


class Driver:
    """Its streams always end in programmatic edges."""

    def __init__(self):
        self.number, self.tips, self.edges, self.allocates = 1, [], set(), False

    def cuStreamGetCaptureInfo_v3(self, stream, status, number, graph, tips, edges, count):
        if edges is None:
            return LOSSY_QUERY
        self.array = (ctypes.c_void_p * len(self.tips))(*self.tips)
        status._obj.value, number._obj.value, count._obj.value = 1, self.number, len(self.tips)
        ctypes.c_void_p.from_buffer(tips._obj).value = ctypes.addressof(self.array)
        return 0

    def cuGraphAddEventRecordNode(self, made, *_):
        made._obj.value = RECORDER
        return 0

    def cuGraphAddDependencies(self, graph, before, after, count):
        edges = set(zip(before, after, strict=True))
        if edges & self.edges or len(edges) != count.value:
            return INVALID_VALUE
        self.edges |= edges
        return 0

    def cuGraphRemoveDependencies(self, graph, before, after, count):
        edges = set(zip(before, after, strict=True))
        if self.allocates or edges - self.edges or len(edges) != count.value:
            return INVALID_VALUE
        self.edges -= edges
        return 0


@pytest.fixture
def driver(monkeypatch):
    made = Driver()
    monkeypatch.setattr(turns, "_driver", lambda: made)
    monkeypatch.setattr(torch.cuda, "Event", Mock)
    return made


@pytest.mark.parametrize(("allocates", "followed"), [(False, {4}), (True, {1, 2, 3, 4})])
def test_the_event_is_recorded_after_the_last_call(driver, allocates, followed):
    driver.allocates, capture = allocates, turns.Capture(TURN)
    for tips in ([1], [1], [2], [1, 3], [4]):  # a refused call adds no node
        driver.tips = tips
        capture.mark(STREAM)
        assert {(tip, RECORDER) for tip in tips} <= driver.edges
    assert driver.edges == {(node, RECORDER) for node in followed}


def test_old_captures_are_forgotten(driver):
    streams = Streams(torch.device("cpu"))
    streams._turn = TURN
    for number in range(1000):
        driver.number = number
        assert streams._capture_on(STREAM) is streams._capture_on(STREAM)
    assert 0 < len(streams._captures) < 100
