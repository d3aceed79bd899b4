"""Every rank's tokens, and what each rank must get of them, in plain PyTorch."""

import torch

HIDDEN, TOP_K, LOCAL_EXPERTS, MOST_TOKENS = 256, 3, 3, 300


class Routed:
    def __init__(self, group, device, tokens=20, seed=0, hidden=HIDDEN, local=LOCAL_EXPERTS):
        """Rank r has `tokens` >> 3r tokens, so that ranks differ and some may have none."""
        generator = torch.Generator().manual_seed(seed)
        self.rank, self.ranks, self.local = group.rank(), group.size(), local
        self.experts = local * self.ranks
        lengths = [tokens >> 3 * rank for rank in range(self.ranks)]
        total = sum(lengths)
        ids = torch.rand(total, self.experts, generator=generator).topk(TOP_K).indices
        ids[1::4, 0] = -1
        ids[5::11] = -1
        # Small whole numbers keep every sum exact in BF16, whichever way it is rounded.
        x = torch.randint(-2, 3, (total, hidden), generator=generator).bfloat16()
        weights = torch.randint(1, 3, ids.shape, generator=generator).float()
        self.all_x, self.all_ids, self.all_weights = (t.to(device) for t in (x, ids, weights))
        self.sources = torch.arange(self.ranks).repeat_interleave(torch.tensor(lengths)).to(device)
        self.own = slice(sum(lengths[: self.rank]), sum(lengths[: self.rank + 1]))
        self.x, self.ids = self.all_x[self.own], self.all_ids[self.own]
        self.weights = self.all_weights[self.own]
        here = self.all_ids // local == self.rank
        self.local_ids = (self.all_ids - self.rank * local).where(here, -1)
        self.arriving = here.any(1)
        self.counts = [int((self.local_ids == expert).sum()) for expert in range(local)]

    def by_expert(self, values, alignment=1):
        """`values` has a row for each of all tokens, or with None, their weights."""
        parts = []
        for expert in range(self.local):
            chosen = self.local_ids == expert
            part = self.all_weights[chosen] if values is None else values[chosen.any(1)]
            parts += [part, part.new_zeros(-len(part) % alignment, *part.shape[1:])]
        return torch.cat(parts)

    def ranks_reached(self):
        """bool [tokens, ranks]"""
        ranks = torch.arange(self.ranks, device=self.ids.device)
        return (self.ids[..., None] // self.local == ranks).any(1)

    def choices(self):
        return (self.ids >= 0).sum(1, keepdim=True)


def same(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)
