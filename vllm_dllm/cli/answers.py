"""Run prompts under one setting, and score what comes back."""

import argparse
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from vllm import SamplingParams

from vllm_dllm.checkpoints import NAMES
from vllm_dllm.cli.settings import Setting


class Answer(NamedTuple):
    text: str
    tokens: int  # as the user receives them, the end token included
    forward_passes: int


@dataclass(frozen=True)
class Generation:
    max_tokens: int = 64
    temperature: float = 0.0
    seed: int = 0
    chat: bool = True

    @classmethod
    def from_args(cls, args: argparse.Namespace) -> "Generation":
        max_tokens = args.max_tokens or (64 if args.model in NAMES else 256)
        return cls(max_tokens, args.temperature, args.seed, not args.no_chat)

    def encode(self, llm: Any, prompt: str) -> dict[str, list[int]]:
        tokenizer = llm.get_tokenizer()
        chat = self.chat and tokenizer.chat_template is not None
        if chat:
            turn = [{"role": "user", "content": prompt}]
            prompt = tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
        return {"prompt_token_ids": tokenizer.encode(prompt, add_special_tokens=not chat)}

    def params(self, setting: Setting, index: int = 0) -> SamplingParams:
        return SamplingParams(
            max_tokens=self.max_tokens,
            temperature=self.temperature,
            seed=(self.seed + index) % 2**63,
            extra_args={**setting, "report": True},
        )

    def answer(
        self, llm: Any, prompts: Sequence[str], setting: Setting, first_index: int = 0
    ) -> tuple[list[Answer], float]:
        """Returns the answers, and the seconds that they took."""
        encoded = [self.encode(llm, prompt) for prompt in prompts]
        params = [self.params(setting, first_index + i) for i in range(len(prompts))]
        started = time.perf_counter()
        outputs = [r.outputs[0] for r in llm.generate(encoded, params, use_tqdm=False)]
        seconds = time.perf_counter() - started
        return [
            Answer(o.text, len(o.token_ids), o.spec_decode_metrics.forward_passes) for o in outputs
        ], seconds


@dataclass(frozen=True)
class Score:
    prompts: int
    right: int
    tokens: int
    forward_passes: int
    seconds: float

    @classmethod
    def of(cls, answers: Sequence[Answer], right: int, seconds: float) -> "Score":
        tokens, passes = sum(a.tokens for a in answers), sum(a.forward_passes for a in answers)
        return cls(len(answers), right, tokens, passes, seconds)

    @property
    def accuracy(self) -> float:
        return self.right / self.prompts

    @property
    def tokens_per_pass(self) -> float:
        return self.tokens / self.forward_passes

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval for the accuracy."""
        p, spread = self.accuracy, 1.959964**2 / self.prompts
        radius = math.sqrt(spread * (p * (1 - p) + spread / 4))
        low, high = ((p + spread / 2 + side * radius) / (1 + spread) for side in (-1, 1))
        return min(p, max(0.0, low)), max(p, min(1.0, high))
