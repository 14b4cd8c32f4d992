"""Show how answers were judged, and warn of what makes an accuracy mean little."""

import statistics
from collections.abc import Sequence
from itertools import cycle, zip_longest
from typing import NamedTuple, Protocol

from vllm_dllm.tools.cli.answers import Answer, Passage, Prompt, Score, as_messages, repetition_of
from vllm_dllm.tools.cli.measures import Measure
from vllm_dllm.tools.cli.tasks.matching import Verdict
from vllm_dllm.tools.cli.tasks.questions import Question, warn

MANY = 0.1  # of the answers
ABOUT_NOTHING = 0.05  # as an accuracy


class Judged(NamedTuple):
    question: Question
    answer: Answer
    value: float
    verdict: Verdict | None = None  # None under --judge


class Grader(Protocol):
    @property
    def measure(self) -> Measure: ...

    def grade(self, questions: Sequence[Question], answers: Sequence[Answer]) -> list[Judged]:
        """With several seeds, the answers go through the questions several times."""


class ByVerdict(NamedTuple):
    """An answer counts 1 if its question finds it right, and otherwise 0."""

    measure: Measure

    def grade(self, questions: Sequence[Question], answers: Sequence[Answer]) -> list[Judged]:
        judged = []
        for question, answer in zip(cycle(questions), answers):
            assert question.judge is not None
            verdict = question.judge(answer.text)
            judged.append(Judged(question, answer, int(verdict.right), verdict))
        return judged


def score_of(judged: Sequence[Judged], seconds: float, prompts: int, measure: Measure) -> Score:
    answers, values = [j.answer for j in judged], [j.value for j in judged]
    return Score.over_seeds(answers, values, seconds, prompts, measure)


def print_samples(label: str, judged: Sequence[Judged], count: int, measure: Measure) -> None:
    """Bad and good answers in turn, since a mismatched task can cause either."""
    if measure.is_share:
        bad, good = ([j for j in judged if j.value == side] for side in (0, 1))
    else:
        ranked, half = sorted(judged, key=lambda j: j.value), (len(judged) + 1) // 2
        bad, good = ranked[:half], ranked[half:][::-1]
    samples = [j for pair in zip_longest(bad, good) for j in pair if j is not None]
    for question, answer, value, verdict in samples[:count]:
        grade = f"{measure.shown(value)} {measure.unit}"
        if verdict:
            grade = "Right" if verdict.right else "Wrong"
        print(f"{grade} under {label} ({question.source})")
        print(f"  prompt     {_quoted(_asked(question.prompt))}")
        print(f"  text       {_quoted(answer.text)}")
        if isinstance(question.prompt, Passage):
            print(f"  original   {_quoted(question.prompt.text)}")
        elif verdict:
            whole = (verdict.extracted or "").split() == answer.text.split() and answer.text.strip()
            print(f"  extracted  {'the whole text' if whole else _quoted(verdict.extracted)}")
            print(f"  expected   {_quoted(verdict.expected)}")
        print()


def original_repetition(questions: Sequence[Question]) -> float | None:
    texts = [q.prompt.text for q in questions if isinstance(q.prompt, Passage)]
    return statistics.fmean(map(repetition_of, texts)) if texts else None


def notes_on(questions: Sequence[Question], measure: Measure) -> str:
    """How to read a table's figures."""
    original = original_repetition(questions)
    tokens = "returned, the end token included" if original is None else "of the blanks"
    notes = f"Tokens are those {tokens}. Every forward pass counts."
    if not measure.is_share:
        notes += "\nA judge rewards dull text. Repetition is the share of words that came before"
        notes += "." if original is None else f", and is {original:.1%} in the originals."
    return notes


def _asked(prompt: Prompt | Passage) -> str:
    if isinstance(prompt, Passage):
        return "".join(part if isinstance(part, str) else " _" * part for part in prompt.parts)
    return as_messages(prompt)[-1]["content"]


def _quoted(text: str | None) -> str:
    """On one line, with its whitespace visible and no control character left to act."""
    if text is None:
        return "nothing"
    return repr(text) if len(text) <= 240 else f"{text[:80]!r} ... {text[-150:]!r}"


def at_limit(judged: Sequence[Judged], max_tokens: int) -> int:
    return sum(j.answer.tokens >= max_tokens and j.answer.cut_off is not False for j in judged)


def warn_of_doubts(runs: Sequence[tuple[str, Sequence[Judged]]], max_tokens: int) -> None:
    """Each warning names the setting that is worst affected."""
    share, label = max((at_limit(judged, max_tokens) / len(judged), name) for name, judged in runs)
    if share >= MANY:
        warn(
            f"{share:.0%} of the answers under {label} reached --max-tokens {max_tokens}, and "
            "were cut off. Raise it, or end them with --stop."
        )
    share, label = max(
        (sum(j.verdict.extracted is None for j in judged if j.verdict) / len(judged), name)
        for name, judged in runs
    )
    if share >= MANY:
        warn(f"--match found nothing to compare in {share:.0%} of the answers under {label}.")
    if all(scores_nothing(judged) for _, judged in runs):
        warn(f"Almost no answer was judged right. {advice(runs[0][1])}")


def scores_nothing(judged: Sequence[Judged]) -> bool:
    return bool(judged[0].verdict) and sum(j.value for j in judged) < ABOUT_NOTHING * len(judged)


def advice(judged: Sequence[Judged]) -> str:
    question, _, _, verdict = judged[0]
    if isinstance(question.prompt, Passage):
        return "A passage is seldom restored exactly, so score it with --judge MODEL."
    expected = (verdict and verdict.expected) or ""
    if "####" in expected or "\\boxed" in expected:
        return "The labels mark a final answer, which --match number or math would compare."
    return "Compare the samples with what --match, --answer-field and --max-tokens expect."
