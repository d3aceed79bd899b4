"""Generates text with a published model whose experts are split over the ranks.

    pip install "transformers>=5.27"
    torchrun --standalone --nproc-per-node 2 examples/moe_model.py

Each rank answers its own prompt. It also keeps the whole model, only to check every MoE layer's
output against it, so allow 4 GB a rank. Ranks take a GPU each, share one if there are too few, and
run on the CPU if there is none.
"""

import argparse
import os
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.functional import linear
from transformers import AutoModelForCausalLM, AutoTokenizer
from warpbell.moe import Exchange

PROMPTS = [
    "What is the capital of France?",
    "In one sentence, why is the sky blue?",
    "Name the planets of the solar system, starting from the Sun.",
    "Write a haiku about a bell.",
]
MAX_TOKENS = 128  # of a prompt, with its chat template
TOLERANCE = 0.02  # BF16 rounds by up to 0.004, several times in each of the two layers compared


class SplitLayer(torch.nn.Module):
    """Stands in for a GraniteMoeMoE, and runs only this rank's share of its experts."""

    def __init__(self, whole: Any, exchange: Exchange) -> None:
        super().__init__()
        self.whole, self.exchange = whole, exchange
        rank, ranks = dist.get_rank(), dist.get_world_size()
        self.gate_up = whole.experts.gate_up_proj.chunk(ranks)[rank]
        self.down = whole.experts.down_proj.chunk(ranks)[rank]
        self.errors: list[torch.Tensor] = []

    def expert(self, number: int, rows: torch.Tensor) -> torch.Tensor:
        gate, up = linear(rows, self.gate_up[number]).chunk(2, dim=-1)
        return linear(self.whole.experts.act_fn(gate) * up, self.down[number])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        tokens = x.flatten(0, 1)
        _, shares, choices = self.whole.router(tokens)
        got = self.exchange.dispatch(tokens, choices, shares.float())
        by_expert = got.rows.split(got.counts.tolist())
        results = torch.cat([self.expert(number, rows) for number, rows in enumerate(by_expert)])
        weighted = results * got.weights[:, None]
        out = self.exchange.combine(weighted.bfloat16(), got.routes).view_as(x)

        # Token by token, so that one wrong row cannot hide.
        wanted = self.whole(x).float()
        self.errors.append(((out - wanted).norm(dim=-1) / wanted.norm(dim=-1)).max())
        return out


def main() -> None:
    parser = argparse.ArgumentParser(description="Generates text with experts split over ranks.")
    parser.add_argument(
        "--model",
        default="ibm-granite/granite-3.1-1b-a400m-instruct",
        help="the id or path of a GraniteMoe model",
    )
    parser.add_argument("--new-tokens", type=int, default=16, help="how many each rank generates")
    arguments = parser.parse_args()

    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16)
    dist.barrier()  # a slow download must not count against Warpbell's timeouts

    # The layers run one after another, so one Exchange serves them all.
    exchange = Exchange(
        dist.group.WORLD,
        experts=model.config.num_local_experts,
        top_k=model.config.num_experts_per_tok,
        hidden=model.config.hidden_size,
        max_tokens=MAX_TOKENS,
    )
    model.to(exchange.device).requires_grad_(False)
    for block in model.model.layers:
        block.block_sparse_moe = SplitLayer(block.block_sparse_moe, exchange)

    prompt = PROMPTS[rank % len(PROMPTS)]
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
    ).to(exchange.device)
    # No rank may stop at the end of its answer: the others still need its experts.
    ids = model.generate(
        **inputs, max_new_tokens=arguments.new_tokens, eos_token_id=None, do_sample=False
    )
    text = tokenizer.decode(ids[0, -arguments.new_tokens :], clean_up_tokenization_spaces=False)
    answer = text.split(tokenizer.eos_token)[0]
    exchange.check()

    errors = torch.stack([torch.stack(b.block_sparse_moe.errors) for b in model.model.layers])
    report = f"largest error {errors.max():.2g} in {len(errors)} layers x {errors.size(1)} passes"
    if not errors.max() < TOLERANCE:
        raise SystemExit(f"FAILED: rank {rank}, {report}")
    for turn in range(ranks):
        if turn == rank:
            print(f"rank {rank}, {report}\n  {prompt}\n  {answer!r}", flush=True)
        dist.barrier()

    exchange.close()
    dist.destroy_process_group()
    if rank == 0:
        print(f"Every MoE layer matches the whole model's on {ranks} {exchange.device.type} ranks.")


if __name__ == "__main__":
    main()
