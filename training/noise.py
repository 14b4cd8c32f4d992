"""Turn problems into noised training rows, one function for each attention pattern."""

import math
import random
from dataclasses import dataclass

import torch
from tokenizers import Tokenizer
from torch import Tensor

from training.formats import SPECIAL_TOKENS, VOCAB
from vllm_dllm.checkpoints.tasks import NAMES, Problem

VISIBLE_WEIGHT = 0.1  # ASRD reads logits at filled positions, so they get a loss too
TAIL_ROWS = 4


@dataclass
class Example:
    inputs: list[int]
    positions: list[int]
    targets: list[list[int]]  # for each row, the tokens that are equally right
    weights: list[float]
    bias: Tensor  # [rows, rows], added to the attention scores


class Noiser:
    def __init__(self, family: str, tokenizer: Tokenizer, rng: random.Random) -> None:
        self.tokenizer, self.rng = tokenizer, rng
        vocab: dict[str, int] = tokenizer.get_vocab()
        self.pad, self.end, self.mask = (vocab[token] for token in SPECIAL_TOKENS[family])
        texts = [tokenizer.decode([i]) for i in range(tokenizer.get_vocab_size())]
        self.kinds = [(t[:1] == " ", t.strip().isdigit(), t.strip().istitle()) for t in texts]
        self.names = set(map(tokenizer.token_to_id, NAMES))
        self.example = self._bidirectional if family == "llada" else self._block_causal

    def _encode(self, problem: Problem) -> tuple[list[int], list[int]]:
        prompt, answer = (self.tokenizer.encode(t).ids for t in (problem.prompt, problem.answer))
        return prompt, [*answer, self.end]

    def _noise(self, clean: list[int], pool: list[int]) -> tuple[list[int], list[float]]:
        """Mask some tokens, and swap a few others for a look-alike from `pool`."""
        rng = self.rng
        rate = rng.random()
        # Decoding leaves the right-hand side masked, so half of the examples do too.
        cut = rng.randrange(len(clean)) if rng.random() < 0.5 else len(clean)
        if cut < len(clean):
            rate *= rng.random()
        corruption = rng.choice([0, 0, 0.06])
        inputs, weights = [], []
        for i, token in enumerate(clean):
            seen = token
            if i >= cut or rng.random() < rate:
                seen = self.mask
            elif rng.random() < corruption:
                seen = rng.choice([t for t in pool if self.kinds[t] == self.kinds[token]] or pool)
            inputs.append(seen)
            weights.append(VISIBLE_WEIGHT if seen == token else 1.0)
        return inputs, weights

    def _targets(self, problem: Problem, noisy: list[int], onward: list[int]) -> list[list[int]]:
        """`onward` is the clean text from the first noisy row to the answer's end.

        In a shuffle any hidden name fits any masked place. Training on all of them
        has the same optimum as training on the drawn one, with far less noise.
        """
        shown = {i for i, token in enumerate(noisy) if token != self.mask}
        free = self.names if problem.task == "shuffle" else set()
        hidden = [token for i, token in enumerate(onward) if token in free and i not in shown]
        return [hidden if token in hidden else [token] for token in onward[: len(noisy)]]

    def _bidirectional(self, problem: Problem) -> Example:
        rng = self.rng
        prompt, answer = self._encode(problem)
        canvas = rng.choice([32, 64, 64, 64, 128, 256, 512, rng.randint(8, 96)])
        answer += [self.pad] * rng.randint(0, 4)
        clean = answer[:canvas]
        noisy, weights = self._noise(clean, prompt + answer)
        targets = self._targets(problem, noisy, answer)
        # A few sampled rows stand for the long run of padding, each weighted in
        # attention by the number of positions that it replaces.
        dense, tail = len(prompt) + len(clean), canvas - len(clean)
        count = min(tail, TAIL_ROWS)
        sampled = [dense + int((i + rng.random()) * tail / count) for i in range(count)]
        filled = rng.choice([0, 0, rng.random()])
        tail_inputs = [
            self.pad if p < len(prompt) + 64 and rng.random() < filled else self.mask
            for p in sampled
        ]
        bias = torch.zeros(dense + count, dense + count)
        if count:
            bias[:, dense:] = math.log(tail / count)
        if rng.random() < 0.5:  # the prompt's keys go stale under an approximate cache
            bias[: len(prompt), len(prompt) :] = -math.inf
        return Example(
            inputs=prompt + noisy + tail_inputs,
            positions=[*range(dense), *sampled],
            targets=[[token] for token in prompt] + targets + [[self.pad]] * count,
            weights=[0.0] * len(prompt) + weights + [0.3] * count,
            bias=bias,
        )

    def _block_causal(self, problem: Problem) -> Example:
        """A clean copy supplies the keys of earlier blocks to a noised copy."""
        rng = self.rng
        prompt, answer = self._encode(problem)
        block = rng.choice([1, 1, 4, 8, 16, 16, 16, 16, 16, 32])
        cache_block = rng.choice([1, block, block])  # 1 is S2D2's causal cache
        clean = prompt + answer
        clean += [self.pad] * (-len(clean) % block)
        start = len(prompt) // block * block
        noisy, weights = prompt[start:], [0.0] * (len(prompt) - start)
        targets = [[token] for token in noisy]
        for first in range(start, len(clean), block):
            opening = max(first, len(prompt))
            part = clean[opening : first + block]
            inputs, loss = self._noise(part, clean) if block > 1 else ([self.mask], [1.0])
            noisy, weights = noisy + inputs, weights + loss
            targets += self._targets(problem, inputs, clean[opening:])
        cached = len(clean) - block
        positions = [*range(cached), *range(start, len(clean))]
        at = torch.tensor(positions)
        is_clean = torch.arange(len(at)) < cached
        row, key = at[:, None], at[None, :]
        sees = torch.where(
            is_clean[:, None],
            is_clean & (key // cache_block <= row // cache_block),
            torch.where(is_clean, key // block < row // block, key // block == row // block),
        )
        return Example(
            inputs=clean[:cached] + noisy,
            positions=positions,
            targets=[[token] for token in clean[:cached]] + targets,
            weights=[0.0] * cached + weights,
            bias=torch.where(sees, 0.0, -math.inf),
        )


def collate(examples: list[Example]) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Pad to one length. Returns inputs, positions, targets, weights and attention bias.

    The targets are distributions, for the rows that have a weight.
    """
    rows = max(len(example.inputs) for example in examples)
    bias = torch.where(torch.eye(rows, dtype=torch.bool), 0.0, -math.inf)
    bias = bias.repeat(len(examples), 1, 1, 1)
    for i, example in enumerate(examples):
        bias[i, 0, : len(example.inputs), : len(example.inputs)] = example.bias
    inputs, positions, weights = (
        torch.tensor([getattr(e, field) + [0] * (rows - len(e.inputs)) for e in examples])
        for field in ("inputs", "positions", "weights")
    )
    scored = [t for e in examples for t, weight in zip(e.targets, e.weights, strict=True) if weight]
    targets = torch.zeros(len(scored), VOCAB)
    row, token = torch.tensor([(i, t) for i, right in enumerate(scored) for t in right]).T
    targets[row, token] = 1
    return inputs, positions, targets / targets.sum(-1, keepdim=True), weights, bias
