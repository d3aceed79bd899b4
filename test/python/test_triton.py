"""warpbell.triton. Its kernels are compiled everywhere, and run where there is a GPU."""

import contextlib
import importlib
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
import warpbell

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
wb = importlib.import_module("warpbell.triton")

EXAMPLES = Path(__file__).parents[2] / "examples"
SIGNAL, COUNTER, LOCK, RESULT, SOURCE, INBOX, GOT, PULLED, LISTED = (
    tl.constexpr(offset) for offset in (0, 64, 72, 80, 4096, 8192, 12288, 16384, 20480)
)
BYTES, WORDS = tl.constexpr(1001), tl.constexpr(128)


@triton.jit
def every_call(ctx, buffer, team, entries, out):
    """Stores the sum of the statuses, whether the peer is mapped and alive, and two old values."""
    peer = (wb.rank(ctx) + 1) % wb.nranks(ctx)
    link, source = wb.link_to(ctx, peer, 1), wb.at(buffer, SOURCE)
    signal, result = wb.at(buffer, SIGNAL), wb.at(buffer, RESULT)
    failed = wb.put(link, wb.at(buffer, INBOX), source, BYTES)
    failed += wb.put_many(link, wb.at(buffer, LISTED), source, entries, 2)
    failed += wb.signal(link, signal, wb.ADD, 2)
    failed += wb.put_signal(link, wb.at(buffer, INBOX + 2048), source, 8, signal, wb.ADD, 1)
    failed += wb.wait(wb.link_to(ctx, wb.ANY_PEER), signal, 3)
    failed += wb.get(link, wb.at(buffer, GOT), source, BYTES)
    for nth in range(2):
        failed += wb.fetch_add(link, wb.at(buffer, COUNTER), 5, result)
        failed += wb.flush(link)
        tl.store(out + 3 + nth, tl.load(wb.local(result, tl.int64)))
    failed += wb.fetch_compare_swap(link, wb.at(buffer, LOCK), 0, 1 << 40, result)
    failed += wb.flush_all(ctx)
    theirs = wb.peer_ptr(link, source, tl.int64)
    if theirs.to(tl.int64) != 0:
        words = tl.arange(0, WORDS)
        tl.store(wb.local(wb.at(buffer, PULLED), tl.int64) + words, tl.load(theirs + words))
    failed += wb.barrier(team)
    tl.store(out, failed)
    tl.store(out + 1, theirs.to(tl.int64) != 0)
    tl.store(out + 2, wb.alive(ctx, peer))


@triton.jit
def fail(ctx, buffer, entries, out):
    link = wb.link_to(ctx, 0)
    tl.store(out, wb.wait(link, wb.at(buffer), 1) == wb.ERR_TIMEOUT)
    tl.store(out + 1, wb.put(link, wb.at(buffer), wb.at(buffer, 32), 33) == wb.ERR_ARG)
    tl.store(out + 2, wb.signal(link, wb.at(buffer, 8), wb.SET, 1) == wb.ERR_ARG)
    tl.store(out + 3, wb.put_many(link, wb.at(buffer), wb.at(buffer), entries, 1 << 32))


@triton.jit
def multiply_tiles(ctx, buffer, out, tiles, described: tl.constexpr):
    """Each turn sends a tile, waits for one and multiplies it. Triton pipelines such loops."""
    link, arrived = wb.link_to(ctx, (wb.rank(ctx) + 1) % wb.nranks(ctx)), wb.at(buffer)
    memory = tl.multiple_of(wb.local(arrived, tl.float16), 16)
    side = tl.arange(0, 64)
    tile, ones = side[:, None] * 64 + side, tl.full((64, 64), 1, tl.float16)
    total = tl.zeros((64, 64), tl.float32)
    if described:
        rows = tl.make_tensor_descriptor(memory, [64 * (2 * tiles + 1), 64], [64, 1], [64, 64])
    for nth in range(1, tiles + 1):
        outbox, inbox = 2 * nth - 1, 2 * nth
        if described:
            rows.store([64 * outbox, 0], ones * nth.to(tl.float16))
        else:
            tl.store(memory + 4096 * outbox + tile, ones * nth.to(tl.float16))
        there, here = wb.at(buffer, 8192 * inbox), wb.at(buffer, 8192 * outbox)
        wb.put_signal(link, there, here, 8192, arrived, wb.ADD, 1)
        wb.wait(wb.link_to(ctx, wb.ANY_PEER), arrived, nth)
        got = rows.load([64 * inbox, 0]) if described else tl.load(memory + 4096 * inbox + tile)
        total = tl.dot(got, ones, total)
    wb.flush(link)
    tl.store(out + tile, total)


def compiled(kernel, types, constants=None, arch=90, **options):
    names = kernel.arg_names
    constants = dict(zip(names[len(types) :], constants or (), strict=True))
    signature = dict(zip(names, types + ["constexpr"] * len(constants), strict=True))
    return triton.compile(
        triton.compiler.ASTSource(kernel, signature, constants),
        triton.backends.compiler.GPUTarget("cuda", arch, 32),
        {"extern_libs": wb.EXTERN_LIBS} | options,
    )


def fences_of(kernel):
    return set(re.findall(r"\b(?:fence|membar)\.[a-z_.]+", kernel.asm["ptx"]))


@pytest.mark.parametrize(("arch", "warps"), [(80, 4), (90, 1), (90, 4), (100, 4)])
def test_every_call_compiles_inline_with_its_fences(arch, warps):
    kernel = compiled(every_call, ["i64"] * 3 + ["*i64"] * 2, arch=arch, num_warps=warps)
    kinds = ["acquire", "release"] if arch >= 90 else ["acq_rel"]
    wanted = {f"fence.{kind}.{scope}" for kind in kinds for scope in ("gpu", "sys")}
    wanted |= {"fence.sc.sys", "fence.proxy.async.global"} if arch >= 90 else {"fence.sc.sys"}
    assert fences_of(kernel) == wanted
    # Triton takes its own shared memory to begin at 0, so ours must have none.
    assert not re.search(r"^\s*(\.shared|call\b)", kernel.asm["ptx"], re.MULTILINE)


@pytest.mark.parametrize("described", [False, True])
def test_no_load_starts_before_its_wait(described):
    kernel = compiled(multiply_tiles, ["i64", "i64", "*fp32", "i32"], [described])
    steps = r"warpbell_wait|tt\.load|copy_global_to_local"
    found = re.findall(steps, kernel.asm["ttgir"])
    assert found[0] == "warpbell_wait"
    assert len(found) == 2


def test_a_descriptors_store_has_landed_before_it_is_sent():
    kernel = compiled(multiply_tiles, ["i64", "i64", "*fp32", "i32"], [True])
    steps = r"bulk\.tensor\.2d\.global|bulk\.wait_group 0|fence\.release\.sys"
    found = re.findall(steps, kernel.asm["ptx"])
    assert found[found.index("bulk.tensor.2d.global") + 1] == "bulk.wait_group 0"


def test_the_examples_compile_for_sm_90():
    ring = runpy.run_path(str(EXAMPLES / "triton_ring.py"))
    dispatch = runpy.run_path(str(EXAMPLES / "triton_dispatch.py"))
    for kernel in (
        compiled(ring["pass_on"], ["i64"] * 5),
        compiled(dispatch["send"], ["i64"] * 5 + ["*i64"] * 2, (128, 2, 4, 4096)),
        compiled(dispatch["meet"], ["i64"]),
    ):
        assert kernel.asm["cubin"]
        assert "fence.release.sys" in fences_of(kernel)


def test_the_constants_are_the_headers():
    header = Path(warpbell.get_include(), "warpbell/types.h").read_text()
    for name in ("SET", "ADD", "OK", *(name for name in dir(wb) if name.startswith("ERR_"))):
        assert re.search(rf"\bWB_{name} = {getattr(wb, name).value}\b", header)


@triton.jit
def with_a_block(ctx, buffer):
    wb.link_to(ctx, tl.arange(0, 32))


@triton.jit
def with_a_tuple(ctx, buffer):
    wb.put(wb.link_to(ctx, 0), (buffer, 0), wb.at(buffer), 8)


@triton.jit
def with_a_short_handle(ctx, buffer):
    wb.at(buffer.to(tl.int32))


@triton.jit
def with_a_ref_for_a_link(ctx, buffer):
    wb.flush(wb.at(buffer))


@pytest.mark.parametrize(
    ("kernel", "options", "words"),
    [
        (with_a_block, {}, "takes scalar integers"),
        (with_a_tuple, {}, "must come from warpbell.triton.at"),
        (with_a_short_handle, {}, "a handle must be a tl.int64"),
        (with_a_ref_for_a_link, {}, "must come from warpbell.triton.link_to"),
        (with_a_tuple, {"extern_libs": None}, "extern_libs=warpbell.triton.EXTERN_LIBS"),
        (with_a_tuple, {"arch": 75}, "sm_80 or later"),
    ],
)
def test_misuse_is_named_when_the_kernel_is_compiled(kernel, options, words):
    with pytest.raises(triton.CompilationError) as raised:
        compiled(kernel, ["i64"] * 2, **options)
    assert words in str(raised.value) + str(raised.value.__cause__)


def test_a_missing_part_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(warpbell._native, "HOME", tmp_path)
    with pytest.raises(ImportError, match="without clang"):
        runpy.run_path(wb.__file__, run_name="warpbell.again")
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(ImportError, match="needs Triton"):
        runpy.run_path(wb.__file__, run_name="warpbell.again")


@pytest.fixture(params=["mapped", "copy"])
def comm(request, group, device):
    if device.type != "cuda":
        pytest.skip("Triton's kernels need a GPU")
    settings = {"WB_P2P": 0, "WB_ENGINE": "copy"} if request.param == "copy" else {}
    with warpbell.Communicator(group, settings=settings) as made:
        yield made
        made.barrier()


def source_of(rank):
    return (torch.arange(4096) * 7 + rank).to(torch.uint8)


@pytest.mark.parametrize("warps", [1, 4])
def test_every_call_moves_its_data(comm, warps):
    buffer, team = comm.alloc(1 << 15), comm.team()
    memory = buffer.tensor(torch.uint8)
    memory[SOURCE.value : INBOX.value] = source_of(comm.rank)
    entries = torch.tensor([[0, 16, 8], [8, 3, 100]], device="cuda")
    out = torch.full((5,), -1, device="cuda")
    torch.cuda.synchronize()
    comm.barrier()
    every_call[(1,)](
        comm.ctx,
        buffer.handle,
        team.handle,
        entries,
        out,
        num_warps=warps,
        extern_libs=wb.EXTERN_LIBS,
    )
    mapped = comm.engine == "none"
    assert out.tolist() == [0, mapped, 1, 0, 5]
    comm.check()
    memory = memory.cpu()
    sent, pulled = (source_of((comm.rank + step) % comm.nranks) for step in (-1, 1))
    for offset, wanted in [
        (INBOX.value, sent[: BYTES.value]),
        (INBOX.value + 2048, sent[:8]),
        (LISTED.value, torch.cat([sent[16:24], sent[3:103]])),
        (GOT.value, pulled[: BYTES.value]),
        (PULLED.value, pulled[: 8 * WORDS.value * mapped]),
    ]:
        assert memory[offset : offset + len(wanted) + 1].tolist() == [*wanted.tolist(), 0]
    assert memory[COUNTER.value :].view(torch.int64)[:2].tolist() == [10, 1 << 40]


@pytest.mark.parametrize("described", [False, True])
def test_a_loop_of_dots_sees_each_tile(comm, described):
    tiles = 24
    buffer, out = comm.alloc(8192 * (2 * tiles + 1)), torch.zeros(64, 64, device="cuda")
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))
    multiply_tiles[(1,)](comm.ctx, buffer.handle, out, tiles, described, extern_libs=wb.EXTERN_LIBS)
    assert out.unique().tolist() == [64 * sum(range(tiles + 1))]
    comm.check()


@pytest.mark.parametrize("name", ["triton_ring.py", "triton_dispatch.py"])
def test_the_examples_run(comm, name, monkeypatch, capsys):
    monkeypatch.setattr(warpbell, "Communicator", lambda: contextlib.nullcontext(comm))
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    assert capsys.readouterr().out.startswith(f"Rank {comm.rank}")


def test_failures_are_statuses_that_check_explains(comm):
    buffer, out = comm.alloc(64), torch.zeros(4, dtype=torch.int32, device="cuda")
    comm.set_timeouts(50)
    entries = torch.zeros(3, dtype=torch.int64, device="cuda")
    fail[(1,)](comm.ctx, buffer.handle, entries, out, extern_libs=wb.EXTERN_LIBS)
    assert out.tolist() == [1, 1, 1, wb.ERR_ARG.value]
    comm.set_timeouts(20000)
    with pytest.raises(warpbell.TimedOutError, match="wb_wait"):
        comm.check()
    comm.clear_status()
