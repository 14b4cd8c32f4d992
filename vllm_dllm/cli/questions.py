"""The prompts of a task, bundled or the user's, each with its way to judge an answer."""

import argparse
import random
import re
import unicodedata
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from vllm_dllm.checkpoints.tasks import TASKS, Split, draw_problem, draw_problems
from vllm_dllm.cli.answers import Generation
from vllm_dllm.cli.task_files import read_task_file


class Question(NamedTuple):
    source: str  # for error messages
    prompt: str
    accepts: Callable[[str], bool] | None  # None if the task has no answers


def is_bundled(task: str) -> bool:
    return task.lower() in ("all", *TASKS)


def matches(answer: str, how: str, text: str) -> bool:
    """Spacing and Unicode form do not count. With `contains`, 12 is not found in 112 or 12.5."""
    answer, text = (" ".join(unicodedata.normalize("NFC", s).split()) for s in (answer, text))
    if how == "exact":
        return text == answer
    return bool(re.search(rf"(?<!\w)(?<!\d[.,]){re.escape(answer)}(?!\w|[.,]\d)", text))


def load_questions(args: argparse.Namespace, split: Split = "test") -> list[Question]:
    if is_bundled(args.task):
        count, name, rng = args.prompts or 500, args.task.lower(), random.Random(args.seed)
        if name == "all":
            problems = draw_problems(count, split, args.seed)
        else:
            problems = [draw_problem(name, split, rng) for _ in range(count)]
        return [Question(p.task, p.prompt, p.accepts) for p in problems]
    path = Path(args.task).expanduser()
    if not path.exists():
        raise ValueError(f"{args.task} is neither a file nor one of all, {', '.join(TASKS)}.")
    return [
        Question(
            f"{path}: line {row.line}",
            row.prompt,
            partial(matches, row.answer, args.match) if row.answer else None,
        )
        for row in read_task_file(path)[: args.prompts]
    ]


def check_lengths(llm: Any, questions: list[Question], generation: Generation) -> None:
    context = llm.llm_engine.vllm_config.model_config.max_model_len
    for question in questions:
        length = len(generation.encode(llm, question.prompt)["prompt_token_ids"])
        if length + generation.max_tokens > context:
            raise ValueError(
                f"{question.source}: the prompt's {length} tokens and --max-tokens "
                f"{generation.max_tokens} exceed the context of {context}."
            )
