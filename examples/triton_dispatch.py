"""A MoE dispatch in Triton: each expert gets its tokens from all ranks, in one gapless array.

    warpbell run -n 4 --mps python3 examples/triton_dispatch.py

A sender reserves places at each expert with one fetching add, and fills them with one list of puts.
"""

import torch
import triton
import triton.language as tl
import warpbell
import warpbell.triton as wb

TOKENS, HIDDEN, TOP_K, LOCAL_EXPERTS, STEPS = 64, 1024, 2, 4, 5


@triton.jit
def send(
    ctx: tl.int64,
    x: tl.int64,  # buffers: this rank's tokens,
    rows: tl.int64,  # its experts' rows,
    counts: tl.int64,  # how many rows each has,
    firsts: tl.int64,  # and a word for each program
    ids: tl.tensor,
    lists: tl.tensor,
    CHOICES: tl.constexpr,
    TOP_K: tl.constexpr,
    LOCAL_EXPERTS: tl.constexpr,
    ROW_BYTES: tl.constexpr,
) -> None:
    """One program for each expert of the job."""
    expert = tl.program_id(0)
    link, local = wb.link_to(ctx, expert // LOCAL_EXPERTS, expert), expert % LOCAL_EXPERTS
    choices = tl.arange(0, CHOICES)
    chosen = tl.load(ids + choices) == expert
    count = tl.sum(chosen.to(tl.int32))

    first = wb.at(firsts, 8 * expert)
    status = wb.fetch_add(link, wb.at(counts, 8 * local), count, first)
    if status == wb.OK:
        status = wb.flush(link)
    if status == wb.OK:
        nth = tl.cumsum(chosen.to(tl.int64)) - 1
        entries = lists + expert * 3 * CHOICES
        place = tl.load(wb.local(first, tl.int64)) + nth
        tl.store(entries + 3 * nth, place * ROW_BYTES, chosen)
        tl.store(entries + 3 * nth + 1, choices // TOP_K * ROW_BYTES, chosen)
        tl.store(entries + 3 * nth + 2, ROW_BYTES, chosen)
        capacity = wb.nranks(ctx) * (CHOICES // TOP_K)
        wb.put_many(link, wb.at(rows, local * capacity * ROW_BYTES), wb.at(x), entries, count)


@triton.jit
def meet(team: tl.int64) -> None:
    """Returns once every rank's puts have landed."""
    wb.barrier(team)


def batch_of(rank: int, step: int, experts: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Any rank can make any other's, to check what it gets. A token's first value names it."""
    random = torch.Generator().manual_seed(1000 * step + rank)
    tokens = torch.randn(TOKENS, HIDDEN, generator=random)
    tokens[:, 0] = torch.arange(TOKENS) + rank * TOKENS
    return tokens, torch.rand(TOKENS, experts, generator=random).topk(TOP_K).indices


def check(comm: warpbell.Communicator, step: int, rows: torch.Tensor, counts: list[int]) -> None:
    batches = [batch_of(rank, step, comm.nranks * LOCAL_EXPERTS) for rank in range(comm.nranks)]
    tokens, ids = (torch.cat(parts) for parts in zip(*batches, strict=True))
    for local, count in enumerate(counts):
        got = rows[local, :count].cpu()
        wanted = tokens[(ids == comm.rank * LOCAL_EXPERTS + local).any(dim=1)]
        if not torch.equal(got[got[:, 0].argsort()], wanted):
            raise SystemExit(f"FAILED: expert {local} of rank {comm.rank} has wrong rows")


def main() -> None:
    with warpbell.Communicator() as comm:
        if comm.device is None:
            raise SystemExit("This example needs a GPU, and Warpbell built with CUDA.")
        torch.cuda.set_device(comm.device)
        experts, row_bytes, team = comm.nranks * LOCAL_EXPERTS, 4 * HIDDEN, comm.team()
        x, rows = comm.alloc(TOKENS * row_bytes), comm.alloc(experts * TOKENS * row_bytes)
        counts, firsts = comm.alloc(8 * LOCAL_EXPERTS), comm.alloc(8 * experts)
        handles = comm.ctx, x.handle, rows.handle, counts.handle, firsts.handle
        sizes = TOKENS * TOP_K, TOP_K, LOCAL_EXPERTS, row_bytes
        lists = torch.empty(experts, TOKENS * TOP_K, 3, dtype=torch.int64, device="cuda")

        for step in range(STEPS):
            tokens, ids = batch_of(comm.rank, step, experts)
            x.tensor(torch.float32, tokens.shape).copy_(tokens)
            counts.tensor(torch.int64).zero_()
            meet[(1,)](team.handle, extern_libs=wb.EXTERN_LIBS)
            send[(experts,)](*handles, ids.cuda(), lists, *sizes, extern_libs=wb.EXTERN_LIBS)
            meet[(1,)](team.handle, extern_libs=wb.EXTERN_LIBS)
            torch.cuda.synchronize()
            comm.check()
            received = rows.tensor(torch.float32, (LOCAL_EXPERTS, comm.nranks * TOKENS, HIDDEN))
            check(comm, step, received, counts.tensor(torch.int64).tolist())

        print(f"Rank {comm.rank}'s experts got their tokens in all {STEPS} steps ({comm.engine}).")
        comm.barrier()


if __name__ == "__main__":
    main()
