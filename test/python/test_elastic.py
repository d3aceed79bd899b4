"""Regrouping and links, with ranks that are threads of each test process."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import warpbell
from warpbell.moe import Exchange

EXPERTS, TOP_K, HIDDEN, TOKENS = 6, 2, 64, 8


@pytest.fixture(autouse=True)
def cpu_ranks(monkeypatch):
    monkeypatch.setenv("WB_DEVICE", "cpu")
    monkeypatch.setenv("WB_TIMEOUT_MS", "20000")


def make_exchange(**joining):
    return Exchange(None, experts=EXPERTS, top_k=TOP_K, hidden=HIDDEN, max_tokens=TOKENS, **joining)


@pytest.fixture
def founder(monkeypatch):
    """A job of one, with room for three."""
    monkeypatch.setenv("WB_RANK", "0")
    monkeypatch.setenv("WB_NRANKS", "1")
    made = make_exchange(max_ranks=3)
    yield made
    made.close()


def on_each(work, exchanges):
    with ThreadPoolExecutor(len(exchanges)) as pool:
        return list(pool.map(work, exchanges))


def admit(members, inviter, ranks):
    newcomers = [make_exchange(invitation=inviter.communicator.invite(), rank=r) for r in ranks]
    assert all(each.communicator.epoch == -1 for each in newcomers)
    on_each(lambda each: each.regroup(len(ranks)), members + newcomers)
    return newcomers


def layer(exchange):
    """Whether every token is right. Rank r multiplies by r + 1."""
    x = torch.randint(1, 9, (TOKENS, HIDDEN)).bfloat16()
    ids = torch.arange(TOKENS * TOP_K).view(TOKENS, TOP_K) % EXPERTS
    got = exchange.dispatch(x, ids, torch.ones(TOKENS, TOP_K), layout="padded")
    out = exchange.combine(got.rows * (exchange.communicator.rank + 1), got.routes)
    wanted = x * (ids // 2 + 1).sum(dim=1, keepdim=True)
    return torch.equal(out, wanted.bfloat16())


def test_a_job_grows_loses_its_first_rank_and_takes_a_replacement(founder):
    assert founder.masked_ranks() == {1, 2}
    others = admit([founder], founder, [1, 2])
    assert [(each.communicator.nranks, each.communicator.epoch) for each in others] == [(3, 1)] * 2
    assert on_each(layer, [founder, *others]) == [True] * 3

    founder.close()
    for each in others:
        with pytest.raises(warpbell.PeerError):
            each.communicator.barrier()
    on_each(lambda each: each.regroup(), others)
    with pytest.raises(warpbell.PeerError, match="rank 0 is not in the job"):
        others[0].communicator.route(0)
    assert on_each(lambda each: each.communicator.allgather(b"x"), others)[0] == [b"\0", b"x", b"x"]

    def dispatch_without_rank_0(each):
        with pytest.raises(warpbell.PeerError, match="rank 0"):
            layer(each)

    on_each(dispatch_without_rank_0, others)
    everyone = others + admit(others, others[1], [0])
    assert on_each(layer, everyone) == [True] * 3
    on_each(lambda each: each.check(), everyone)
    for each in everyone:
        each.close()


def test_tokens_for_ranks_that_are_yet_to_be_added_fail_until_those_are_masked(founder):
    with pytest.raises(warpbell.PeerError, match=r"rank 1 \(not yet added\)"):
        layer(founder)
    founder.reset()
    founder.mask(1)
    founder.mask(2)
    x = torch.ones(TOKENS, HIDDEN).bfloat16()
    got = founder.dispatch(x, torch.tensor([[0, 1]] * TOKENS), torch.ones(TOKENS, TOP_K))
    assert torch.equal(founder.combine(got.rows, got.routes), 2 * x)


def test_a_newcomer_with_another_shape_is_refused_on_all_ranks(founder):
    comm = founder.communicator
    misfit = Exchange(
        None,
        experts=12,
        top_k=TOP_K,
        hidden=HIDDEN,
        max_tokens=TOKENS,
        invitation=comm.invite(),
        rank=1,
    )
    with pytest.raises(warpbell.ArgumentError, match="yet to be admitted"):
        layer(misfit)

    def regroup(each):
        with pytest.raises(warpbell.MismatchError, match="has 12, 2, 64 and 8"):
            each.regroup(1)

    on_each(regroup, [founder, misfit])
    assert (comm.epoch, comm.nranks, misfit.communicator.epoch) == (1, 1, -1)
    misfit.close()


def test_invitations_are_checked_and_can_be_taken_back(founder):
    comm = founder.communicator
    invitation = comm.invite()
    with pytest.raises(warpbell.ArgumentError, match="128 bytes, not 127"):
        warpbell.Communicator(invitation=invitation[:-1], rank=1)
    with pytest.raises(warpbell.ArgumentError):
        warpbell.Communicator(invitation=bytes(128), rank=1)
    comm.uninvite(invitation)
    with pytest.raises(warpbell.PeerError, match="only 0 invitations are open"):
        comm.regroup(1)
    assert (comm.epoch, comm.applicants()) == (1, 0)


def test_links_off_the_rail_are_connected_on_request(group):
    settings = {"WB_CONNECT": "rail", "WB_P2P": 0, "WB_ENGINE": "copy"}
    with warpbell.Communicator(group, settings=settings) as comm:
        others = [rank for rank in range(comm.nranks) if rank != comm.rank]
        assert not any(comm.connected(rank) for rank in others)
        comm.connect(others)
        assert all(comm.connected(rank) for rank in others)
        buffer = comm.alloc(4096)
        for rank in others:
            comm.put_signal(rank, buffer.at(64), buffer.at(128), 8, buffer.at(0))
        comm.wait(others[0], buffer.at(0), len(others))
        comm.check()
        comm.barrier()
