"""Run prompts under one setting, and score what comes back."""

import argparse
import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from vllm_dllm.checkpoints import ALL_NAMES
from vllm_dllm.frontend.settings import Setting
from vllm_dllm.tools.cli.adapter import Adapter

if TYPE_CHECKING:
    from vllm import SamplingParams

Messages = list[dict[str, str]]
Prompt = str | Messages
# A GPU computes about this many rows in the time that it takes to read the weights once.
ROWS_WORTH_A_PASS = 256


def as_messages(prompt: Prompt) -> Messages:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def as_plain_text(prompt: Prompt) -> str:
    """For a base model: each answer follows its question, and a blank line follows each answer."""
    text, role_before = "", None
    for turn in as_messages(prompt):
        if role_before == "user" and turn["role"] == "assistant":
            text += "" if text[-1:].isspace() else " "
        elif role_before:
            text += "\n\n"
        text, role_before = text + turn["content"], turn["role"]
    return text


class Answer(NamedTuple):
    text: str
    tokens: int  # as the user receives them, the end token included
    forward_passes: int
    cut_off: bool | None = None  # by max_tokens; None in files that did not record it
    rows: int | None = None  # that the network computed for it; None in files before version 3


@dataclass(frozen=True)
class Generation:
    max_tokens: int = 64
    temperature: float = 0.0
    seed: int = 0
    chat: bool = True
    stop: tuple[str, ...] = ()
    adapter: Adapter | None = None

    @classmethod
    def from_args(cls, args: argparse.Namespace) -> "Generation":
        max_tokens = args.max_tokens or (64 if args.model in ALL_NAMES else 256)
        stop, lora = getattr(args, "stop", None) or (), getattr(args, "lora", None)
        adapter = Adapter.read(lora) if lora else None
        return cls(max_tokens, args.temperature, args.seed, not args.no_chat, tuple(stop), adapter)

    def encode(self, llm: Any, prompt: Prompt) -> dict[str, list[int]]:
        from jinja2 import TemplateError

        tokenizer = llm.get_tokenizer()
        if not self.chat or tokenizer.chat_template is None:
            return {"prompt_token_ids": tokenizer.encode(as_plain_text(prompt))}
        try:
            text = tokenizer.apply_chat_template(
                as_messages(prompt), tokenize=False, add_generation_prompt=True
            )
        except TemplateError as error:
            raise ValueError(f"The model's chat template refuses the prompt: {error}") from None
        return {"prompt_token_ids": tokenizer.encode(text, add_special_tokens=False)}

    def params(self, setting: Setting, index: int = 0) -> "SamplingParams":
        from vllm import SamplingParams

        return SamplingParams(
            max_tokens=self.max_tokens,
            temperature=self.temperature,
            seed=(self.seed + index) % 2**63,
            stop=list(self.stop),
            extra_args={**setting, "report": True},
        )

    def answer(
        self, llm: Any, prompts: Sequence[Prompt], setting: Setting, first_index: int = 0
    ) -> tuple[list[Answer], float]:
        """Returns the answers, and the seconds that they took."""
        from vllm_dllm.decoding.defaults import defaults_of

        encoded = [self.encode(llm, prompt) for prompt in prompts]
        setting = defaults_of(llm).with_plain_passes(setting)
        params = [self.params(setting, first_index + i) for i in range(len(prompts))]
        lora = self.adapter.request() if self.adapter else None
        llm.reset_prefix_cache()  # or a later setting would get the prompts' rows for nothing
        started = time.perf_counter()
        requests = llm.generate(encoded, params, use_tqdm=False, lora_request=lora)
        seconds = time.perf_counter() - started
        outputs = [request.outputs[0] for request in requests]
        return list(map(_answer_of, outputs)), seconds


def _answer_of(output: Any) -> Answer:
    report, cut_off = output.spec_decode_metrics, output.finish_reason == "length"
    return Answer(output.text, len(output.token_ids), report.forward_passes, cut_off, report.rows)


@dataclass(frozen=True)
class Score:
    prompts: int
    right: int
    tokens: int
    forward_passes: int
    seconds: float
    seeds: int = 1
    """Each prompt has this many answers, and the counts above are sums over all of them."""
    prompt_variance: float = 0.0
    """With several seeds: the variance, among the prompts, of the share that is right."""
    rows: int | None = None

    @classmethod
    def of(cls, answers: Sequence[Answer], right: int, seconds: float) -> "Score":
        tokens, passes = sum(a.tokens for a in answers), sum(a.forward_passes for a in answers)
        known = [answer.rows for answer in answers if answer.rows is not None]
        rows = sum(known) if len(known) == len(answers) else None
        return cls(len(answers), right, tokens, passes, seconds, rows=rows)

    @classmethod
    def over_seeds(
        cls, answers: Sequence[Answer], right: Sequence[bool], seconds: float, prompts: int
    ) -> "Score":
        """The answers go through the prompts once for each seed."""
        shares = [statistics.fmean(right[index::prompts]) for index in range(prompts)]
        return replace(
            cls.of(answers, sum(right), seconds),
            prompts=prompts,
            seeds=len(answers) // prompts,
            prompt_variance=statistics.pvariance(shares),
        )

    @property
    def accuracy(self) -> float:
        return self.right / (self.prompts * self.seeds)

    @property
    def tokens_per_pass(self) -> float:
        return self.tokens / self.forward_passes

    @property
    def speed(self) -> float:
        """Tokens for each unit of work, which unlike a timing is the same in every run."""
        return self.tokens / (self.forward_passes + (self.rows or 0) / ROWS_WORTH_A_PASS)

    @property
    def rows_per_token(self) -> float | None:
        return self.rows and self.rows / self.tokens

    @property
    def passes_per_answer(self) -> float:
        return self.forward_passes / (self.prompts * self.seeds)

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds

    @property
    def _independent_answers(self) -> float:
        """Answers to one prompt tend to agree, so more seeds are worth less than more prompts."""
        if self.seeds == 1 or self.right in (0, self.prompts * self.seeds):
            return self.prompts
        variance = self.accuracy * (1 - self.accuracy)
        return self.prompts * variance / max(self.prompt_variance, variance / self.seeds)

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval for the accuracy."""
        p, spread = self.accuracy, 1.959964**2 / self._independent_answers
        radius = math.sqrt(spread * (p * (1 - p) + spread / 4))
        low, high = ((p + spread / 2 + side * radius) / (1 + spread) for side in (-1, 1))
        return min(p, max(0.0, low)), max(p, min(1.0, high))
