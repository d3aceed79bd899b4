import ctypes
import gc
import os
import re
import subprocess
import sys
import threading
import time
import weakref
from pathlib import Path

import numpy
import pytest
import torch
import warpbell
from warpbell import _interop, _native

ALONE = {"WB_RANK": 0, "WB_NRANKS": 1}


@pytest.fixture(params=["mapped", "queued"])
def comm(request, group, device):
    settings = {"WB_P2P": 0, "WB_ENGINE": "copy"} if request.param == "queued" else {}
    with warpbell.Communicator(group, device=device, timeout_ms=20000, settings=settings) as made:
        assert made.route((made.rank + 1) % made.nranks) == request.param
        yield made
        made.barrier()


def neighbours(comm):
    return (comm.rank + 1) % comm.nranks, (comm.rank - 1) % comm.nranks


def test_a_group_gives_rank_size_and_host(comm, group, device):
    assert (comm.rank, comm.nranks, comm.device) == (group.rank(), group.size(), device.index)
    assert comm.host_ranks() == list(range(comm.nranks))
    assert comm.rail_ranks() == [comm.rank]
    assert comm.alive(0)
    assert not comm.alive(comm.nranks)
    assert comm.allgather(bytes([comm.rank, 0])) == [
        bytes([rank, 0]) for rank in range(comm.nranks)
    ]
    assert comm.allgather(b"") == [b""] * comm.nranks
    assert comm.allgather(bytearray(b"ab")) == [b"ab"] * comm.nranks


def test_without_a_group_the_launcher_is_asked(group):
    with warpbell.Communicator() as comm:
        assert (comm.rank, comm.nranks) == (group.rank(), group.size())
        comm.barrier()


def test_stream_calls_move_a_tensor_round_the_ring(comm, finish):
    following, previous = neighbours(comm)
    buffer = comm.alloc(8192)
    outbox = buffer.tensor(torch.bfloat16, (16, 32), offset=1024)
    inbox = buffer.tensor(torch.bfloat16, (16, 32), offset=4096)
    team = comm.team()
    team.tolerate_loss()
    for lap in range(3):
        outbox.fill_(10 * lap + comm.rank)
        signal = buffer.at(0)
        comm.put_signal(following, buffer.at(4096), buffer.at(1024), 1024, signal, channel=lap)
        comm.wait(previous, signal, channel=lap)
        assert (inbox == 10 * lap + previous).all()
        team.barrier()
    finish()
    comm.check()
    team.destroy()


def test_a_team_may_be_listed_in_an_array(comm, finish):
    comm.team(numpy.arange(comm.nranks)).barrier()
    comm.team(torch.tensor([comm.rank])).barrier()
    finish()
    comm.check()


def able_to_register(group, device):
    """Other processes cannot map a CPU rank's heap, but they can reach it through libfabric."""
    settings = {"WB_P2P": 0, "WB_ENGINE": "fabric"} if device.type == "cpu" else {}
    return warpbell.Communicator(group, device=device, settings=settings)


def test_a_registered_tensor_is_written_in_place_and_kept_alive(group, device, finish):
    with able_to_register(group, device) as comm:
        following, previous = neighbours(comm)
        whole = torch.full((4096,), float(comm.rank), device=device)
        part = whole[1024:3072]
        finish()
        signals, buffer, kept = comm.alloc(32), comm.register(part), weakref.ref(part)
        del part
        comm.put_signal(following, buffer.at(4096), buffer.at(0), 4096, signals.at(0))
        comm.wait(previous, signals.at(0))
        assert whole.tolist() == [comm.rank] * 2048 + [previous] * 1024 + [comm.rank] * 1024
        assert kept() is not None
        buffer.free()
        assert kept() is None


def test_one_ranks_unfit_tensor_fails_on_all(group, device):
    tensor = torch.zeros(64, 64, device=device)
    with able_to_register(group, device) as comm:
        words = "not contiguous" if comm.rank == 1 else "rank 1"
        with pytest.raises(warpbell.ArgumentError, match=words):
            comm.register(tensor.T if comm.rank == 1 else tensor)


REFUSALS = {
    "live tensor": (lambda comm, buffer: buffer.free(), "while tensors"),
    "negative size": (lambda comm, buffer: comm.alloc(-1), "nbytes is -1"),
    "fractional size": (lambda comm, buffer: comm.alloc(1.5), "float"),
    "no tensor": (lambda comm, buffer: comm.register("text"), "no writable tensor"),
    "huge rank": (lambda comm, buffer: comm.team([2**40]), "a team's rank"),
    "no list": (lambda comm, buffer: comm.team(3), "not iterable"),
    "no bytes": (lambda comm, buffer: comm.allgather("text"), "bytes-like"),
    "closed": (lambda comm, buffer: (comm.close(), comm.barrier()), "closed"),
}


def test_a_call_that_python_refuses_on_one_rank_fails_on_all(group, device):
    with warpbell.Communicator(group, device=device, timeout_ms=20000) as comm:
        buffer, freed = comm.alloc(64), comm.alloc(64)
        freed.free()
        view = torch.from_dlpack(buffer) if comm.rank == 1 else None
        for call, words in [(lambda *_: freed.free(), "has been freed"), *REFUSALS.values()]:
            if comm.rank == 1:
                with pytest.raises((warpbell.ArgumentError, TypeError), match=words):
                    call(comm, buffer)
            else:
                with pytest.raises(warpbell.ArgumentError, match=f"rank 1: .*{words}"):
                    buffer.free()
        group.barrier()
        del view


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"device": "tpu"}, "the device is 'tpu'"),
        ({"channels": 2**40}, "channels is"),
        ({"settings": {"WB_HCA": "\0"}}, "NUL"),
    ],
)
def test_one_ranks_bad_option_fails_on_all(group, options, words):
    with pytest.raises(warpbell.ArgumentError, match=words):
        warpbell.Communicator(group, timeout_ms=20000, **(options if group.rank() == 1 else {}))


def test_one_ranks_missing_gpu_fails_on_all(group):
    with pytest.raises(warpbell.UnsupportedError, match=r"rank 1: .*no GPU"):
        warpbell.Communicator(
            group, device="cuda" if group.rank() == 1 else "cpu", settings={"WB_DEVICE": "cpu"}
        )


def test_tensors_keep_their_memory(group, device):
    comm = warpbell.Communicator(group, device=device)
    buffer = comm.alloc(4096)
    tensor = torch.from_dlpack(buffer)
    assert (tensor.device, tensor.data_ptr(), tensor.shape) == (device, buffer.address, (4096,))
    view = tensor[8:]
    del tensor
    with pytest.raises(warpbell.ArgumentError, match="while tensors"):
        buffer.free()
    resources = weakref.ref(comm._resources)
    comm.barrier()
    comm.close()
    gc.collect()
    assert view.fill_(3).sum() == 3 * 4088
    del view
    assert resources() is None
    with pytest.raises(warpbell.ArgumentError, match="closed"):
        comm.barrier()


def test_a_mapped_peers_copy_is_a_tensor(group, finish):
    with warpbell.Communicator(group) as comm:
        buffer, peer = comm.alloc(64), (comm.rank + 1) % comm.nranks
        theirs = buffer.tensor(torch.int32, (2,), 8, peer=peer)
        theirs.fill_(peer + 1)
        finish()
        comm.barrier()
        assert buffer.tensor(torch.int32)[:5].tolist() == [0, 0, comm.rank + 1, comm.rank + 1, 0]
        for call in (comm.regroup, buffer.free):
            with pytest.raises(warpbell.ArgumentError, match="tensors"):
                call()
        with pytest.raises(warpbell.ArgumentError):
            buffer.tensor(torch.int32, peer=comm.nranks)
        del theirs
        comm.regroup()
        assert buffer.tensor(torch.int32, peer=peer)[2].item() == peer + 1
        comm.barrier()
    with warpbell.Communicator(group, settings={"WB_P2P": 0, "WB_ENGINE": "copy"}) as comm:
        with pytest.raises(warpbell.ArgumentError, match="is queued"):
            comm.alloc(64).tensor(torch.int32, peer=peer)
        comm.barrier()


def test_a_freed_buffer_is_refused(comm):
    buffer = comm.alloc(64)
    assert buffer.tensor(torch.int64).tolist() == [0] * 8
    assert type(buffer.handle) is type(comm.ctx) is int  # Triton takes no other kind of number
    buffer.free()
    with pytest.raises(warpbell.ArgumentError, match="freed"):
        buffer.tensor(torch.int8)


def test_teams_of_the_host_and_the_rail(comm, finish):
    for kind in ("host", "rail"):
        comm.team(kind).barrier()
    finish()
    comm.check()
    with pytest.raises(warpbell.ArgumentError, match="'node'"):
        comm.team("node")


def test_errors_are_exceptions_with_the_librarys_sentence(comm, finish):
    with pytest.raises(warpbell.MismatchError, match="bytes"):
        comm.alloc(64 + comm.rank)
    buffer = comm.alloc(64)
    with pytest.raises(ValueError, match="nbytes is -1"):
        comm.alloc(-1)
    with pytest.raises(warpbell.ArgumentError, match="the peer is 4294967296"):
        comm.wait(2**32, buffer.at(0))
    for shape, offset in [((17,), 0), ((1,), 2), ((-1,), 0), ((1,), -4)]:
        with pytest.raises(warpbell.ArgumentError, match="does not fit"):
            buffer.tensor(torch.int32, shape, offset)
    comm.set_timeouts(30)
    comm.wait(neighbours(comm)[0], buffer.at(0), channel=1)
    finish()
    comm.set_timeouts(20000)
    with pytest.raises(warpbell.TimedOutError, match=r"on channel 1.*wanted 1, seen 0"):
        comm.check()
    assert "wanted 1, seen 0" in comm.report()
    comm.clear_status()
    comm.check()


def test_an_abort_is_seen_by_the_others(group, device):
    with warpbell.Communicator(group, device=device) as comm:
        torch.distributed.barrier()
        if comm.rank == 0:
            comm.abort()
        with pytest.raises(warpbell.AbortedError if comm.rank == 0 else warpbell.PeerError):
            comm.barrier()


def test_bad_options_name_their_cause(group):
    with pytest.raises(warpbell.ArgumentError, match=r'WB_ENGINE.* "verbz"'):
        warpbell.Communicator(group, settings={"WB_ENGINE": "verbz"})
    with pytest.raises(warpbell.ArgumentError, match="the device is 'tpu'"):
        warpbell.Communicator(group, device="tpu")
    with pytest.raises(warpbell.ArgumentError, match="the group is 5"):
        warpbell.Communicator(5)


def test_asking_for_a_gpu_never_gives_a_cpu_rank():
    with pytest.raises(warpbell.UnsupportedError, match="no GPU"):
        warpbell.Communicator(device="cuda", settings={**ALONE, "WB_DEVICE": "cpu"})


def test_closing_leaves_another_threads_call_its_communicator():
    comm = warpbell.Communicator(device="cpu", timeout_ms=500, settings=ALONE)
    resources = weakref.ref(comm._resources)
    waiter = threading.Thread(target=comm.wait, args=(0, comm.alloc(32).at(0)))
    waiter.start()
    while waiter.is_alive() and not comm._resources.calls:
        time.sleep(0.001)
    comm.close()
    waiter.join()
    assert resources() is None


def test_a_kept_exception_does_not_keep_the_communicator():
    with warpbell.Communicator(device="cpu", settings=ALONE) as comm:
        resources = weakref.ref(comm._resources)
        with pytest.raises(warpbell.ArgumentError) as raised:
            comm.alloc(0)
    assert raised.tb is not None
    assert resources() is None


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("atexit.register(lambda: comm.barrier()); comm = make()", "Python is exiting"),
        (
            "comm = make(); signal = comm.alloc(32).at(0)\n"
            "threading.Thread(target=comm.wait, args=(0, signal), daemon=True).start()\n"
            "atexit.register(time.sleep, 0.2)",
            "",
        ),
    ],
    ids=["late handler", "daemon thread"],
)
def test_calls_at_exit_do_not_crash(script, words):
    prelude = (
        "import atexit, threading, time; atexit.register(time.sleep, 0.1); import warpbell\n"
        f"def make(): return warpbell.Communicator(device='cpu', settings={ALONE})\n"
    )
    ended = subprocess.run(
        [sys.executable, "-c", prelude + script],
        env={**os.environ, "PYTHONPATH": str(Path(warpbell.__file__).parents[1])},
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert ended.returncode == 0, ended.stderr
    assert words in ended.stderr


def test_a_groups_own_exception_is_the_cause():
    class Broken:
        def Get_rank(self):
            return 1

        def Get_size(self):
            return 2

        def allgather(self, mine):
            raise OSError("the group is broken")

    with pytest.raises(warpbell.Error) as raised:
        warpbell.Communicator(Broken())
    assert isinstance(raised.value.__cause__, OSError)


STRUCTS = {
    "wb_options": _native.Options,
    "wb_location": _native.Location,
    "wb_moe_config": _native.MoeConfig,
    "wb_moe_shape": _native.MoeShape,
    "wb_moe_dispatch_args": _native.DispatchArgs,
    "wb_moe_combine_args": _native.CombineArgs,
}
C_TYPES = {
    ctypes.c_bool: "bool",
    ctypes.c_int: "int",
    ctypes.c_uint64: "uint64_t",
    ctypes.c_size_t: "size_t",
    **{struct: name for name, struct in STRUCTS.items()},
}


def c_condition(c_type, declared):
    """A C expression that is true if the ctypes type `declared` can stand for `c_type`."""
    if declared in C_TYPES:
        return f"__builtin_types_compatible_p({c_type}, {C_TYPES[declared]})"
    target = f"__typeof__(**({c_type} *)0)"  # compiles only for a pointer
    if declared is ctypes.c_void_p:
        return f"sizeof({target} *)"
    if declared is ctypes.c_char_p:
        return " || ".join(f"__builtin_types_compatible_p({target}, {t})" for t in ("char", "void"))
    return c_condition(target, declared._type_)


def signature_assertions(includes):
    """C assertions that each function in _native.py is declared as the headers declare it."""
    headers = subprocess.check_output(
        ["cc", "-E", "-P", f"-I{warpbell.get_include()}", "-"], input="\n".join(includes), text=True
    )
    enums = re.findall(r"typedef enum[^;]*\} (\w+);", headers)
    functions = {**vars(_native.lib), **vars(_native.moe_lib)}
    names = [name for name in functions if name.startswith("wb_")]
    assert {"wb_comm_create", "wb_moe_create"} <= set(names)
    for name in names:
        function = functions[name]
        result, listed = re.search(rf"([\w *]+)\b{name}\(([^)]*)\);", headers).groups()
        result = result.strip()
        parameters = [] if listed == "void" else re.findall(r"\s*([^,]+?)\w+(?:,|$)", listed)
        assert len(function.argtypes) == len(parameters), name
        assert result == "wb_status" or not function.errcheck, name
        pairs = list(zip(parameters, function.argtypes, strict=True))
        if function.restype is None:
            assert result in ("void", "wb_status"), name
        else:
            pairs.append((result, function.restype))
        for c_type, declared in pairs:
            condition = c_condition("int" if c_type.strip() in enums else c_type, declared)
            yield f'_Static_assert({condition}, "{name}");'


def test_the_structs_and_functions_match_the_headers_and_an_extension_can_link(tmp_path):
    lines = ["#include <warpbell/device.h>", "#include <warpbell/moe.h>"]
    lines += list(signature_assertions(lines))
    for name, struct in STRUCTS.items():
        lines.append(f'_Static_assert(sizeof({name}) == {ctypes.sizeof(struct)}, "");')
        for field, _ in struct._fields_:
            lines.append(
                f'_Static_assert(offsetof({name}, {field}) == {getattr(struct, field).offset}, "");'
            )
    constants = [
        "RANK_AUTO",
        "DEVICE_AUTO",
        "DEVICE_CPU",
        "DEVICE_GPU",
        "ALL_RANKS",
        *(n for n in vars(_native) if n.startswith("MOE_")),
    ]
    lines += [f'_Static_assert(WB_{name} == {getattr(_native, name)}, "");' for name in constants]
    for name in ("SIGNAL_BYTES", "ANY_PEER"):
        lines.append(f'_Static_assert(WB_{name} == {getattr(warpbell, name)}, "");')
    lines.append("int main(void) { puts(wb_version()); }")
    (tmp_path / "main.c").write_text("\n".join(lines))
    libraries = warpbell.get_library_dir()
    subprocess.run(
        [
            "cc",
            "main.c",
            f"-I{warpbell.get_include()}",
            f"-L{libraries}",
            "-lwarpbell",
            f"-Wl,-rpath,{libraries}",
        ],
        cwd=tmp_path,
        check=True,
    )
    assert subprocess.check_output([tmp_path / "a.out"], text=True).strip() == warpbell.__version__


@pytest.mark.parametrize("max_version", [None, (1, 0)])
def test_a_capsule_names_the_ranks_gpu(max_version):
    memory = numpy.zeros(24, numpy.uint8)
    export = _interop.Export(memory.ctypes.data, memory.size, 3, memory)
    capsule = export.__dlpack__(max_version=max_version)
    tensor = _interop._tensor_in(capsule)
    assert (tensor.device.device_type, tensor.device.device_id) == (2, 3)
    assert (tensor.data, tensor.ndim, tensor.shape[0]) == (memory.ctypes.data, 1, 24)


def test_the_command_runs_ranks():
    package = str(Path(warpbell.__file__).parents[1])
    printed = subprocess.check_output(
        [sys.executable, "-m", "warpbell", "run", "-n", "2", "printenv", "WB_RANK"],
        env={**os.environ, "PYTHONPATH": package},
        text=True,
    )
    assert sorted(printed.split()) == ["0", "1"]


def test_a_buffer_that_the_library_has_freed_has_no_address(comm):
    buffer = comm.alloc(64)
    _native.lib.wb_free(comm.address, int(buffer.handle))
    with pytest.raises(warpbell.ArgumentError, match="has been freed"):
        _ = buffer.address
