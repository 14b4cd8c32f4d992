"""The recipe of tiny-llada and tiny-sdar, which learn the same four tasks."""

import random
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from training.formats import build_config, build_tokenizer, save_checkpoint
from training.noise import Example, Noiser, collate
from training.optimizer import Optimizer
from vllm_dllm.checkpoints.tasks import draw_problem, draw_problems
from vllm_dllm.config.hardware import has_native_bfloat16
from vllm_dllm.reference.model import DenseModel

STEPS = 6000
# The harder tasks get more of each batch.
MIX = ["arithmetic"] * 9 + ["sort"] * 10 + ["json"] * 2 + ["shuffle"] * 3


def summed_loss(model: DenseModel, examples: list[Example]) -> Tensor:
    inputs, positions, targets, weights, bias = collate(examples)
    with torch.autocast("cpu", enabled=has_native_bfloat16()):
        hidden, _ = model(model.embed_tokens(inputs), positions, bias)
    scored = weights > 0
    losses = F.cross_entropy(model.lm_head(hidden[scored]), targets, reduction="none")
    return (losses * weights[scored]).sum()


def train(family: str, steps: int, seed: int, out: Path, state_file: Path) -> None:
    torch.manual_seed(seed)
    tokenizer = build_tokenizer(family, draw_problems(4000, "train"))
    model = DenseModel(build_config(family, tokenizer))
    torch.nn.init.normal_(model.embed_tokens.weight, std=0.5)
    optimizer = Optimizer(model, steps, state_file)
    for layer in model.layers:
        layer.compile(dynamic=True)

    rng = random.Random()
    noiser = Noiser(family, tokenizer, rng)
    started, total = time.monotonic(), 0.0
    for step in range(optimizer.done + 1, steps + 1):
        rng.seed(f"{seed}:{step}")
        examples = [noiser.example(draw_problem(task, "train", rng)) for task in MIX]
        examples.sort(key=lambda example: len(example.inputs))
        for first in range(0, len(examples), 8):  # similar lengths waste little padding
            loss = summed_loss(model, examples[first : first + 8]) / (20 * len(examples))
            loss.backward()
            total += loss.item()
        optimizer.step()
        if step % 100 == 0 or step == steps:
            seconds = time.monotonic() - started
            print(f"step {step}: loss {total / 100:.4f}, {seconds:.0f} s", flush=True)
            total = 0.0
            optimizer.save()
            save_checkpoint(model, tokenizer, out)
