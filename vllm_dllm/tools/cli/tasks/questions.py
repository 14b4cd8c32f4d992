"""The prompts of a task, bundled or the user's, each with its way to judge an answer."""

import argparse
import random
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from vllm_dllm.checkpoints.tasks import TASK_NAMES, Problem, Split, draw_problem, tasks_of
from vllm_dllm.tools.cli.answers import Generation, Passage, Prompt, as_messages
from vllm_dllm.tools.cli.tasks.matching import Verdict, check_label, holds, parse_match
from vllm_dllm.tools.cli.tasks.task_files import Columns, Row, Template, read_task_file

BUNDLED_PROMPTS = 500
# What to do about a file that has no answers.
_FOR_SHOTS = "A shot needs one, so choose it with --answer-field."
_FOR_JUDGING = (
    "Choose one with --answer-field, or judge with your own code, such as a run of each row's "
    "tests, with --match FILE.py, or by a causal model's likelihood, with --judge MODEL."
)


class Question(NamedTuple):
    source: str  # for messages
    prompt: Prompt | Passage
    judge: Callable[[str], Verdict] | None  # None if the task has no answers


def warn(message: str) -> None:
    print(f"Warning: {message}", file=sys.stderr, flush=True)


def is_bundled(task: str) -> bool:
    return task.lower() in ("all", *TASK_NAMES)


def load_questions(
    args: argparse.Namespace, split: Split = "test", answers_needed: bool = False
) -> list[Question]:
    matcher = parse_match(args.match)
    template = Template(args.template) if args.template else None
    columns = Columns(args.prompt_field, args.answer_field, template)
    if args.shots_from and not args.shots:
        raise ValueError("--shots-from needs --shots, the number of examples to take.")
    shots = _file_rows(args.shots_from, columns, _FOR_SHOTS) if args.shots_from else []

    judges: list[Any] = []
    if is_bundled(args.task):
        problems = _draw(args, split, args.prompts or BUNDLED_PROMPTS)
        rows = [_bundled_row(problem, template) for problem in problems]
        shots = shots or [_bundled_row(p, template) for p in _draw(args, "train", args.shots)]
        if args.match.lower() in ("exact", "contains"):
            judges = [partial(_by_own_checker, problem) for problem in problems]
    else:
        if not (path := Path(args.task).expanduser()).exists():
            raise ValueError(
                f"{args.task} is neither a file nor one of all, {', '.join(TASK_NAMES)}."
            )
        remedy = _FOR_JUDGING if answers_needed and matcher.needs_answer else None
        rows = _file_rows(path, columns, _FOR_SHOTS if args.shots and not shots else remedy)
        if not shots:
            shots, rows = rows[: args.shots], rows[args.shots :]
        rows = rows[: args.prompts]
    if len(shots) < args.shots or not rows:
        raise ValueError(f"There are too few rows for --shots {args.shots}.")

    if not judges and (rows[0].answer or not matcher.needs_answer):
        for row in rows:
            check_label(matcher, row)
        if args.match.lower() == "contains":
            _warn_of_labels_in_prompts(rows)
        judges = [partial(matcher.judge, row) for row in rows]
    shots = shots[: args.shots]
    _warn_of_summaries(shots + rows)
    asked = [row.prompt for row in rows]
    if not is_bundled(args.task) and (given := [s for s in shots if s.prompt in asked]):
        warn(f"{given[0].source} is both a shot and a question, so its answer is given away.")
    return [
        Question(row.source, _in_context(row.prompt, args.system, shots), judge)
        for row, judge in zip(rows, judges or [None] * len(rows), strict=True)
    ]


def _draw(args: argparse.Namespace, split: Split, count: int) -> list[Problem]:
    names = tasks_of(args.model) if args.task.lower() == "all" else [args.task.lower()]
    rng = random.Random(args.seed)
    return [draw_problem(names[index % len(names)], split, rng) for index in range(count)]


def _bundled_row(problem: Problem, template: Template | None) -> Row:
    fields = {"prompt": problem.prompt, "answer": problem.answer}
    prompt = template.apply(problem.prompt, fields) if template else problem.prompt
    return Row(problem.task, prompt, problem.answer, fields)


def _by_own_checker(problem: Problem, text: str) -> Verdict:
    return Verdict(problem.accepts(text), text, problem.answer)


def _file_rows(path: Path, columns: Columns, remedy: str | None) -> list[Row]:
    """With a `remedy`, a file that has no answers is refused."""
    file = read_task_file(path, columns)
    if remedy and file.rows[0].answer is None:
        fields = ", ".join(map(repr, file.fields[:20]))
        raise ValueError(f"{path} has no answers. Its fields are {fields}. {remedy}")
    prompts = repr(file.prompt_field) if file.prompt_field else "the template"
    answers = f", answers from {file.answer_field!r}" if file.answer_field else ""
    print(f"Read {len(file.rows)} rows of {path}: prompts from {prompts}{answers}.")
    return file.rows


def _warn_of_summaries(rows: Sequence[Row]) -> None:
    if summaries := [row for row in rows if row.summary]:
        last, others = summaries[-1], len(summaries) - 1
        warn(
            f"{last.source} says {last.summary!r}, so it may sum up the sheet. It is used as a "
            "question; delete it if it is none."
            + (f" So are {others} more such rows, from {summaries[0].source}." if others else "")
        )


def _warn_of_labels_in_prompts(rows: Sequence[Row]) -> None:
    leaked = [r for r in rows if holds(as_messages(r.prompt)[-1]["content"], r.answer or "")]
    if leaked:
        warn(
            f"{len(leaked)} of {len(rows)} prompts hold their own answer, first at "
            f"{leaked[0].source}. With --match contains, a text that repeats the prompt counts as "
            "right. Try --match number, or a regex."
        )


def _in_context(prompt: Prompt, system: str | None, shots: Sequence[Row]) -> Prompt:
    """The system text comes first, and then each shot as an earlier exchange."""
    if not (system or shots):
        return prompt
    own = as_messages(prompt)
    turns = [turn for turn in own if turn["role"] == "system"]
    if system:
        turns = [{"role": "system", "content": system}]
    for shot in shots:
        turns += [turn for turn in as_messages(shot.prompt) if turn["role"] != "system"]
        turns.append({"role": "assistant", "content": shot.answer or ""})
    return turns + [turn for turn in own if turn["role"] != "system"]


def check_lengths(llm: Any, questions: list[Question], generation: Generation) -> None:
    context = llm.llm_engine.vllm_config.model_config.max_model_len
    for question in questions:
        if isinstance(question.prompt, Passage):
            if question.prompt.tokens >= context:  # a start token comes first
                raise ValueError(
                    f"{question.source}: its {question.prompt.tokens} tokens do not fit the "
                    f"context of {context}. Lower --passage-tokens."
                )
            continue
        length = len(generation.encode(llm, question.prompt)["prompt_token_ids"])
        if length + generation.max_tokens > context:
            raise ValueError(
                f"{question.source}: the prompt's {length} tokens and --max-tokens "
                f"{generation.max_tokens} exceed the context of {context}."
            )
