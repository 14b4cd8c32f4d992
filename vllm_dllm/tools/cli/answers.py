"""Run prompts under one setting, and score what comes back."""

import argparse
import re
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from vllm_dllm.checkpoints import ALL_NAMES
from vllm_dllm.frontend.settings import Setting
from vllm_dllm.tools.cli.adapter import Adapter
from vllm_dllm.tools.cli.measures import ACCURACY, Measure

if TYPE_CHECKING:
    from vllm import SamplingParams

Messages = list[dict[str, str]]
Prompt = str | Messages
# A GPU computes about this many rows in the time that it takes to read the weights once.
ROWS_WORTH_A_PASS = 256
PASSAGE_TOKENS = 64
# What the stored results say of a score.
FIGURES = """prompts seeds right tokens forward_passes rows seconds accuracy interval
passes_per_answer tokens_per_pass rows_per_token tokens_per_second value value_interval
repetition""".split()


class Passage(NamedTuple):
    """A text with blanks to fill. It stands in a prompt's place."""

    text: str  # the original
    parts: list[str | int]  # as the decoding key `blanks` takes them
    tokens: int

    @property
    def open_tokens(self) -> int:
        return sum(part for part in self.parts if isinstance(part, int))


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


def prompt_tokens(tokenizer: Any, prompt: Prompt, chat: bool) -> list[int]:
    from jinja2 import TemplateError

    if not chat or tokenizer.chat_template is None:
        return list(tokenizer.encode(as_plain_text(prompt)))
    try:
        text = tokenizer.apply_chat_template(
            as_messages(prompt), tokenize=False, add_generation_prompt=True
        )
    except TemplateError as error:
        raise ValueError(f"The model's chat template refuses the prompt: {error}") from None
    return list(tokenizer.encode(text, add_special_tokens=False))


def repetition_of(text: str) -> float:
    """The share of its words that have come before in it."""
    words = re.findall(r"\w+", text.casefold())
    return 1 - len(set(words)) / len(words) if words else 0.0


class Answer(NamedTuple):
    text: str
    tokens: int  # as the user receives them, the end token included; of a passage, its blanks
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
        if getattr(args, "blanks", None):
            max_tokens = args.passage_tokens or PASSAGE_TOKENS
        stop, lora = getattr(args, "stop", None) or (), getattr(args, "lora", None)
        adapter = Adapter.read(lora) if lora else None
        return cls(max_tokens, args.temperature, args.seed, not args.no_chat, tuple(stop), adapter)

    def encode(self, llm: Any, prompt: Prompt) -> dict[str, list[int]]:
        return {"prompt_token_ids": prompt_tokens(llm.get_tokenizer(), prompt, self.chat)}

    def params(self, setting: Setting, index: int = 0) -> "SamplingParams":
        from vllm import SamplingParams

        return SamplingParams(
            max_tokens=None if "blanks" in setting else self.max_tokens,
            temperature=self.temperature,
            seed=(self.seed + index) % 2**63,
            stop=list(self.stop),
            extra_args={**setting, "report": True},
        )

    def answer(
        self, llm: Any, prompts: Sequence[Prompt | Passage], setting: Setting, first_index: int = 0
    ) -> tuple[list[Answer], float]:
        """Returns the answers, and the seconds that they took."""
        from vllm_dllm.decoding.defaults import defaults_of

        encoded = ["" if isinstance(p, Passage) else self.encode(llm, p) for p in prompts]
        setting = defaults_of(llm).with_plain_passes(setting)
        keys = [
            setting | {"blanks": p.parts} if isinstance(p, Passage) else setting for p in prompts
        ]
        params = [self.params(own, index) for index, own in enumerate(keys, first_index)]
        lora = self.adapter.request() if self.adapter else None
        llm.reset_prefix_cache()  # or a later setting would get the prompts' rows for nothing
        started = time.perf_counter()
        requests = llm.generate(encoded, params, use_tqdm=False, lora_request=lora)
        seconds = time.perf_counter() - started
        outputs = [request.outputs[0] for request in requests]
        return list(map(_answer_of, prompts, outputs)), seconds


def _answer_of(prompt: Prompt | Passage, output: Any) -> Answer:
    report, cut_off = output.spec_decode_metrics, output.finish_reason == "length"
    if isinstance(prompt, Passage):  # fixed text costs no step
        return Answer(output.text, prompt.open_tokens, report.forward_passes, False, report.rows)
    return Answer(output.text, len(output.token_ids), report.forward_passes, cut_off, report.rows)


@dataclass(frozen=True)
class Score:
    prompts: int
    total: float  # of the answers' values
    tokens: int
    forward_passes: int
    seconds: float
    seeds: int = 1
    """Each prompt has this many answers, and the counts above are sums over all of them."""
    prompt_variance: float = 0.0
    """The variance, among the prompts, of their mean values."""
    rows: int | None = None
    measure: Measure = ACCURACY
    repetition: float = 0.0

    @classmethod
    def of(cls, answers: Sequence[Answer], total: float, seconds: float) -> "Score":
        tokens, passes = sum(a.tokens for a in answers), sum(a.forward_passes for a in answers)
        known = [answer.rows for answer in answers if answer.rows is not None]
        rows = sum(known) if len(known) == len(answers) else None
        repetition = statistics.fmean(repetition_of(answer.text) for answer in answers)
        return cls(len(answers), total, tokens, passes, seconds, rows=rows, repetition=repetition)

    @classmethod
    def over_seeds(
        cls,
        answers: Sequence[Answer],
        values: Sequence[float],
        seconds: float,
        prompts: int,
        measure: Measure = ACCURACY,
    ) -> "Score":
        """The answers go through the prompts once for each seed."""
        means = [statistics.fmean(values[index::prompts]) for index in range(prompts)]
        return replace(
            cls.of(answers, sum(values), seconds),
            prompts=prompts,
            seeds=len(answers) // prompts,
            prompt_variance=statistics.pvariance(means),
            measure=measure,
        )

    @property
    def value(self) -> float:
        return self.total / (self.prompts * self.seeds)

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
    def value_interval(self) -> tuple[float, float]:
        return self.measure.interval(self.value, self.prompt_variance, self.prompts, self.seeds)

    @property
    def figures(self) -> dict[str, Any]:
        """Those of accuracy are None where answers are neither right nor wrong."""
        shares = {"right": self.total, "accuracy": self.value, "interval": self.value_interval}
        own = shares if self.measure.is_share else dict.fromkeys(shares)
        return {name: own[name] if name in own else getattr(self, name) for name in FIGURES}
