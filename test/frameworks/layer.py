"""A small MoE layer in plain PyTorch: its experts in each layout, and what it must give."""

import torch
from routed import Routed, same
from torch.nn.functional import pad

GROUP = 128  # channels that share an FP8 scale


class Layer(Routed):
    """An expert multiplies each channel by a small whole number, so every result is exact."""

    def __init__(self, group, device, tokens, hidden):
        super().__init__(group, device, tokens, seed=tokens, hidden=hidden)
        generator = torch.Generator().manual_seed(tokens)
        gains = torch.randint(-3, 4, (self.experts, hidden), generator=generator)
        self.gains = gains.to(device, torch.bfloat16)
        self.first = self.rank * self.local
        self.local_gains = self.gains[self.first : self.first + self.local]
        self.tokens = tokens

    def wanted(self):
        """The layer with all experts at hand, and no exchange."""
        return weigh(self.x, self.gains, self.ids, self.weights)

    def run_by_token(self, rows, local_ids, weights):
        """A row is a token; its result is the weighted sum over this rank's experts."""
        return weigh(rows, self.local_gains, local_ids, weights)

    def run_by_expert(self, rows, ends, alignment=1):
        """Each expert's rows start at a multiple of `alignment`. Unused rows are spoilt."""
        out, start = torch.full_like(rows, torch.nan), 0
        for gain, end in zip(self.local_gains, ends.tolist(), strict=True):
            out[start:end] = rows[start:end] * gain
            start = end + -end % alignment
        return out

    def run_batched(self, rows, counts):
        """`rows` is [experts, capacity, hidden]. Unused rows are spoilt."""
        used = torch.arange(rows.size(1), device=rows.device) < counts[:, None]
        return (rows * self.local_gains[:, None]).where(used[..., None], torch.nan)


class Serving(Layer):
    HIDDEN = 2048  # the least that vLLM's low-latency adapter takes

    def __init__(self, group, device, tokens):
        super().__init__(group, device, tokens, self.HIDDEN)
        # Scales differ by token and by group, so that one in the wrong place shows.
        generator = torch.Generator().manual_seed(self.rank)
        powers = torch.randint(4, (len(self.x), self.HIDDEN // GROUP), generator=generator)
        self.x = self.x * (2**powers).to(self.x).repeat_interleave(GROUP, 1)


class Training(Layer):
    """Trainers give every rank as many tokens, so ranks are filled up with unrouted ones."""

    HIDDEN = 256

    def __init__(self, group, device, tokens):
        super().__init__(group, device, tokens, self.HIDDEN)
        more = (0, 0, 0, tokens - len(self.x))
        self.ids = pad(self.ids, more, value=-1)
        self.x = pad(self.x, more, value=1).requires_grad_()
        self.weights = pad(self.weights, more).requires_grad_()

    def check_with_gradients(self, out):
        generator = torch.Generator().manual_seed(self.rank)
        upstream = torch.randint(-1, 2, out.shape, generator=generator).to(out)
        inputs, wanted = (self.x, self.weights), self.wanted()
        gradients = torch.autograd.grad(out, inputs, upstream)
        same(out, wanted)
        same(gradients, torch.autograd.grad(wanted, inputs, upstream))


def weigh(x, gains, ids, weights):
    factors = gains[ids].float() * weights.where(ids >= 0, 0)[..., None]
    return (x.float() * factors.sum(1)).bfloat16()


def quantise(x, by_column=False, ue8m0=False):
    """In place of the frameworks' FP8 kernels."""
    groups = x.float().unflatten(1, (-1, GROUP))
    scales = groups.abs().amax(2).clamp(min=1e-4) / 448
    if ue8m0:
        scales = scales.log2().ceil().exp2()
    values = (groups / scales[..., None]).flatten(1).to(torch.float8_e4m3fn)
    if ue8m0:
        scales = (scales.view(torch.int32) >> 23).to(torch.uint8).view(torch.int32)
    return values, scales.t().contiguous().t() if by_column else scales


def dequantise(rows, scales):
    if scales is None:
        return rows
    if scales.dtype == torch.int32:
        exponents = scales.new_empty(scales.shape).copy_(scales).view(torch.uint8)
        scales = (exponents.int() << 23).view(torch.float32)
    return (rows.float() * scales.repeat_interleave(GROUP, -1)).bfloat16()
