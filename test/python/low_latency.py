"""A low-latency Buffer and batches for it, with what they must give."""

import pytest
import torch
from warpbell import deep_ep

TOKENS, HIDDEN, TOP_K, LOCAL_EXPERTS = 12, 1024, 3, 3


class Batch:
    """Every rank's tokens, so that each can work out what it must get."""

    def __init__(self, buffer, device, seed=0, top_k=TOP_K):
        generator = torch.Generator().manual_seed(seed)
        self.buffer, self.rank, self.experts = (
            buffer,
            buffer.rank,
            LOCAL_EXPERTS * buffer.group_size,
        )
        self.all_x, self.all_choices = [], []
        for rank in range(buffer.group_size):
            tokens = (TOKENS - 5 * rank * seed) % (TOKENS + 1)
            choices = torch.rand(tokens, self.experts, generator=generator).topk(top_k).indices
            choices[1::4, 0] = -1
            self.all_x.append(
                torch.randn(tokens, HIDDEN, generator=generator).to(device, torch.bfloat16)
            )
            self.all_choices.append(choices.to(device))
        self.x, self.choices = self.all_x[self.rank], self.all_choices[self.rank]
        self.weights = torch.rand(self.choices.shape, generator=generator).to(device)
        own = torch.arange(LOCAL_EXPERTS, device=device) + self.rank * LOCAL_EXPERTS
        self.gains = (own + 1).bfloat16()[:, None, None]

    def dispatch(self, use_fp8=False, **options):
        return self.buffer.low_latency_dispatch(
            self.x, self.choices, TOKENS, self.experts, use_fp8=use_fp8, **options
        )

    def combine(self, rows, handle, **options):
        """Expert e multiplies by e + 1."""
        return self.buffer.low_latency_combine(
            rows * self.gains, self.choices, self.weights, handle, **options
        )

    def check_rows(self, rows, count, handle, tolerance=0.0):
        src_info, layout_range, *shape = handle
        assert shape == [TOKENS, HIDDEN, self.experts]
        assert rows.shape == (LOCAL_EXPERTS, TOKENS * len(self.all_x), HIDDEN)
        for local in range(LOCAL_EXPERTS):
            first = 0
            for source, (x, choices) in enumerate(zip(self.all_x, self.all_choices, strict=True)):
                tokens = (choices == self.rank * LOCAL_EXPERTS + local).nonzero()[:, 0]
                span = slice(first, first + len(tokens))
                assert layout_range[local, source] == first << 32 | len(tokens)
                assert src_info[local, span].tolist() == tokens.tolist()
                torch.testing.assert_close(
                    rows[local, span].float(),
                    x[tokens].float(),
                    rtol=tolerance,
                    atol=tolerance / 100,
                )
                first += len(tokens)
            assert count[local] == first

    def check_sums(self, out, choices=None):
        choices = self.choices if choices is None else choices
        results = (self.x[:, None] * (choices + 1).bfloat16()[..., None]).float()
        torch.testing.assert_close(out, (results * self.weights[..., None]).sum(dim=1).bfloat16())


def make_buffer(group, **options):
    size = deep_ep.Buffer.get_low_latency_rdma_size_hint(
        TOKENS, HIDDEN, group.size(), LOCAL_EXPERTS * group.size()
    )
    return deep_ep.Buffer(
        group,
        0,
        size,
        low_latency_mode=True,
        num_qps_per_rank=LOCAL_EXPERTS,
        explicitly_destroy=True,
        **options,
    )


def with_buffer(*options):
    return pytest.mark.parametrize("buffer", options, indirect=True, ids=str)
