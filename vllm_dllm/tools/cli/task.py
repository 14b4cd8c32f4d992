"""From the flags that `eval` and `tune` share, to questions and a way to grade their answers."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from vllm_dllm.checkpoints.tasks import Split
from vllm_dllm.tools.cli.measures import ACCURACY, AGREEMENT
from vllm_dllm.tools.cli.tasks.blanks import load_passages
from vllm_dllm.tools.cli.tasks.questions import Question, load_questions
from vllm_dllm.tools.cli.tasks.review import ByVerdict, Grader


def questions_of(
    args: argparse.Namespace, split: Split = "test", answers_needed: bool = False
) -> list[Question]:
    if args.judge and args.match.lower() != "exact":
        raise ValueError("--judge and --match are two ways to score an answer, so give only one.")
    if args.blanks:
        return load_passages(args)
    if args.passage_tokens:
        raise ValueError("--passage-tokens needs --blanks, the share of each passage to blank.")
    return load_questions(args, split, answers_needed and not args.judge)


def grader_of(args: argparse.Namespace, questions: Sequence[Question], log: Path) -> Grader:
    """A judge keeps its scores in `log`."""
    if not args.judge:
        return ByVerdict(ACCURACY if questions[0].judge else AGREEMENT)
    from vllm_dllm.tools.cli.judging.judge import Judge  # it imports torch

    return Judge(args, questions, log)
