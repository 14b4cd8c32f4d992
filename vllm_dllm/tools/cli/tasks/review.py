"""Show how answers were judged, and warn of what makes an accuracy mean little."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

from vllm_dllm.tools.cli.answers import Answer, Prompt, as_messages
from vllm_dllm.tools.cli.tasks.matching import Verdict
from vllm_dllm.tools.cli.tasks.questions import Question, warn

MANY = 0.1  # of the answers
ABOUT_NOTHING = 0.05  # as an accuracy


class Judged(NamedTuple):
    question: Question
    answer: Answer
    verdict: Verdict


def judge_all(questions: Sequence[Question], answers: Sequence[Answer]) -> list[Judged]:
    """With several seeds, the answers go through the questions several times."""
    judged = []
    for index, answer in enumerate(answers):
        question = questions[index % len(questions)]
        assert question.judge is not None
        judged.append(Judged(question, answer, question.judge(answer.text)))
    return judged


def print_samples(label: str, judged: Sequence[Judged], count: int) -> None:
    """Wrong and right answers in turn, since a mismatched task can cause either."""
    wrong, right = ([j for j in judged if j.verdict.right == side] for side in (False, True))
    samples = [j for pair in zip_longest(wrong, right) for j in pair if j is not None]
    for question, answer, verdict in samples[:count]:
        print(f"{'Right' if verdict.right else 'Wrong'} under {label} ({question.source})")
        whole = (verdict.extracted or "").split() == answer.text.split() and answer.text.strip()
        print(f"  prompt     {_quoted(_last_turn(question.prompt))}")
        print(f"  text       {_quoted(answer.text)}")
        print(f"  extracted  {'the whole text' if whole else _quoted(verdict.extracted)}")
        print(f"  expected   {_quoted(verdict.expected)}\n")


def _last_turn(prompt: Prompt) -> str:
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
        (sum(j.verdict.extracted is None for j in judged) / len(judged), name)
        for name, judged in runs
    )
    if share >= MANY:
        warn(f"--match found nothing to compare in {share:.0%} of the answers under {label}.")
    if all(scores_nothing(judged) for _, judged in runs):
        warn(f"Almost no answer was judged right. {advice(runs[0][1])}")


def scores_nothing(judged: Sequence[Judged]) -> bool:
    return sum(j.verdict.right for j in judged) < ABOUT_NOTHING * len(judged)


def advice(judged: Sequence[Judged]) -> str:
    expected = judged[0].verdict.expected or ""
    if "####" in expected or "\\boxed" in expected:
        return "The labels mark a final answer, which --match number or math would compare."
    return "Compare the samples with what --match, --answer-field and --max-tokens expect."
