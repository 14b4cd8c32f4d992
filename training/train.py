"""Train a bundled checkpoint: `python -m training.train llada`. Run it again to resume."""

import argparse
import random
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from training.formats import SPECIAL_TOKENS, build_config, build_tokenizer, save_checkpoint
from training.noise import Example, Noiser, collate
from vllm_dllm.checkpoints.tasks import draw_problem
from vllm_dllm.config.hardware import has_native_bfloat16
from vllm_dllm.reference.model import DenseModel

# The harder tasks get more of each batch.
MIX = ["arithmetic"] * 9 + ["sort"] * 10 + ["json"] * 2 + ["shuffle"] * 3
MUON_RATE, ADAM_RATE, WARMUP_STEPS = 0.01, 0.004, 50


def orthogonalise(matrices: Tensor) -> Tensor:
    """Muon's Newton-Schulz iteration. torch's own runs in bfloat16, slow on most CPUs."""
    tall = matrices.size(-2) > matrices.size(-1)
    x = matrices.mT if tall else matrices
    x = x / (x.norm(dim=(-2, -1), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return x.mT if tall else x


@torch.no_grad()
def muon_step(matrices: list[Tensor], momenta: list[Tensor], rate: float) -> None:
    for matrix, momentum in zip(matrices, momenta, strict=True):
        assert matrix.grad is not None
        momentum.lerp_(matrix.grad, 0.08)
        update = orthogonalise(matrix.grad.lerp(momentum, 0.92))
        scale = max(1, matrix.size(0) / matrix.size(1)) ** 0.5
        matrix.mul_(1 - 0.03 * rate).sub_(update, alpha=rate * scale)


def summed_loss(model: DenseModel, examples: list[Example]) -> Tensor:
    inputs, positions, targets, weights, bias = collate(examples)
    with torch.autocast("cpu", enabled=has_native_bfloat16()):
        hidden, _ = model(model.embed_tokens(inputs), positions, bias)
    scored = weights > 0
    losses = F.cross_entropy(model.lm_head(hidden[scored]), targets, reduction="none")
    return (losses * weights[scored]).sum()


def train(family: str, steps: int, seed: int, out: Path, state_file: Path) -> None:
    torch.manual_seed(seed)
    tokenizer = build_tokenizer(family)
    model = DenseModel(build_config(family, tokenizer))
    torch.nn.init.normal_(model.embed_tokens.weight, std=0.5)
    matrices: list[Tensor] = [p for p in model.layers.parameters() if p.ndim == 2]
    others = [p for p in model.parameters() if all(p is not m for m in matrices)]
    adam = torch.optim.AdamW(others, betas=(0.9, 0.98), weight_decay=0, fused=True)
    momenta, done = [torch.zeros_like(m) for m in matrices], 0
    if state_file.exists():
        weights, adam_state, momenta, done = torch.load(state_file)
        model.load_state_dict(weights)
        adam.load_state_dict(adam_state)
    for layer in model.layers:
        layer.compile(dynamic=True)

    rng = random.Random()
    noiser = Noiser(family, tokenizer, rng)
    started, total = time.monotonic(), 0.0
    for step in range(done + 1, steps + 1):
        rng.seed(f"{seed}:{step}")
        examples = [noiser.example(draw_problem(task, "train", rng)) for task in MIX]
        examples.sort(key=lambda example: len(example.inputs))
        model.zero_grad()
        for first in range(0, len(examples), 8):  # similar lengths waste little padding
            loss = summed_loss(model, examples[first : first + 8]) / (20 * len(examples))
            loss.backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        schedule = min(step / WARMUP_STEPS, 1.0, 0.02 + 2 * (1 - step / steps))
        adam.param_groups[0]["lr"] = ADAM_RATE * schedule
        adam.step()
        muon_step(matrices, momenta, MUON_RATE * schedule)
        if step % 100 == 0 or step == steps:
            seconds = time.monotonic() - started
            print(f"step {step}: loss {total / 100:.4f}, {seconds:.0f} s", flush=True)
            total = 0.0
            partial = state_file.with_suffix(".partial")
            torch.save((model.state_dict(), adam.state_dict(), momenta, step), partial)
            partial.replace(state_file)
            save_checkpoint(model, tokenizer, out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=SPECIAL_TOKENS)
    parser.add_argument("--steps", type=int, default=6000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--runs", type=Path, default=Path("runs"), help="the output folder")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    args.runs.mkdir(parents=True, exist_ok=True)
    name = f"tiny-{args.family}"
    train(args.family, args.steps, args.seed, args.runs / name, args.runs / f"{name}.pt")


if __name__ == "__main__":
    main()
