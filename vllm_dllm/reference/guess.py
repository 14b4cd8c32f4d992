"""From one position's logits to its candidate and statistics."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from vllm_dllm.config.sampling import Sampling
from vllm_dllm.config.traits import ModelTraits
from vllm_dllm.kernels.noise import Purpose, draw, noise_key, random_token


@dataclass(frozen=True)
class Guess:
    top: int
    candidate: int
    confidence: float
    entropy: float
    margin: float
    logit_margin: float
    p: Tensor  # the sampling distribution


@dataclass
class Guesser:
    model: ModelTraits
    sampling: Sampling
    prompt: list[int]
    confidence_from: str
    step: int = 0
    policy_temperature: float = 1.0
    frontier: tuple[int, set[int]] | None = None
    """Under repair: the first open position, and the tokens that it may take."""

    def key(self, position: int, purpose: Purpose) -> Tensor:
        """The engine's source of randomness, so that sampled runs can be compared too."""
        seed, step, where = torch.tensor([[self.sampling.seed], [self.step], [position]])
        return noise_key(seed, step, where, purpose)

    def noise(self, position: int) -> int:
        return int(random_token(self.key(position, Purpose.CANVAS), self.model.tokenizer_size))

    def draw(self, weights: Tensor, position: int, purpose: Purpose) -> int:
        return int(draw(weights[None], self.key(position, purpose)))

    def guess(self, logits: Tensor, position: int, said: list[int]) -> Guess:
        """`said` holds the answer's tokens that stand to the left of `position`."""
        sampling, z = (
            self.sampling,
            self._adjusted(logits, position, said) / self.policy_temperature,
        )
        p = raw = z.softmax(0)
        candidate = top = int(z.argmax())
        if sampling.temperature > 0:
            p = self._filtered(z / sampling.temperature)
            candidate = self.draw(p, position, Purpose.CANDIDATE)
        d = p if self.confidence_from == "sampling" else raw
        (d1, d2), (z1, z2) = d.topk(2).values.tolist(), z.topk(2).values.tolist()
        entropy = float(torch.special.entr(d).sum())
        return Guess(top, candidate, float(d[candidate]), entropy, d1 - d2, z1 - z2, p)

    def _adjusted(self, logits: Tensor, position: int, said: list[int]) -> Tensor:
        sampling, z = self.sampling, logits.to(torch.float32, copy=True)
        for token, bias in sampling.logit_bias.items():
            z[token] += bias
        for token in {*self.prompt, *said} if sampling.penalises else ():
            penalty, count = sampling.repetition_penalty, said.count(token)
            z[token] = z[token] / penalty if z[token] > 0 else z[token] * penalty
            z[token] -= sampling.frequency_penalty * count + sampling.presence_penalty * (count > 0)

        allowed = torch.from_numpy(sampling.allowed(len(z)))
        if self.frontier and self.frontier[0] == position:
            allowed &= torch.tensor([token in self.frontier[1] for token in range(len(z))])
        elif position - len(self.prompt) < sampling.min_tokens:
            allowed[list(sampling.stop_ids)] = False
        allowed[self.model.mask_column] = allowed[self.model.tokenizer_size :] = False
        return z.masked_fill(~allowed, -math.inf)

    def _filtered(self, z: Tensor) -> Tensor:
        sampling, p = self.sampling, z.softmax(0)
        p[p < sampling.min_p * p.max()] = 0
        if 0 < sampling.top_k < len(p):
            p[p < p.topk(sampling.top_k).values[-1]] = 0
        if sampling.top_p < 1:
            ranked = p.sort(descending=True).values
            p[p < ranked[ranked.cumsum(0) - ranked < sampling.top_p * p.sum()][-1]] = 0
        return p / p.sum()
