"""Find the prompt and the answer in each record of a user's file."""

import json
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import jinja2.meta

from vllm_dllm.tools.cli.answers import Messages, Prompt
from vllm_dllm.tools.cli.tasks.records import Record, folded, read_records

PROMPT_FIELDS = ("prompt", "question", "problem", "messages")
# What a spreadsheet calls a row that sums up the others, as in "Grand Total:" or "Total (12 rows)".
_SUMMARY = re.compile(
    r"\W*(?:(?:grand |sub-? ?)?total[es]?|sum|summe|gesamt|average|mean|count|итого|[合总總][计計])"
    r"(?: (?:rows|questions|items))?\W*(?:\d+(?: (?:rows|questions|items))?\W*)?",
    re.IGNORECASE,
)


class Row(NamedTuple):
    source: str  # the file and the line, for messages
    prompt: Prompt
    answer: str | None
    fields: dict[str, Any]
    answer_is_nested: bool = False  # a list or an object, which only the user's scorer can judge
    summary: str | None = None  # a cell such as "Total", which suggests that this is no question


class Template:
    """Jinja, as in lm-evaluation-harness, so that the single braces of LaTeX and JSON are text."""

    def __init__(self, text: str) -> None:
        jinja = jinja2.Environment(undefined=jinja2.StrictUndefined, keep_trailing_newline=True)
        try:
            self.variables = jinja2.meta.find_undeclared_variables(jinja.parse(text))
            self._template = jinja.from_string(text)
        except jinja2.TemplateSyntaxError as error:
            raise ValueError(f"--template is not a Jinja template: {error}.") from None
        if not self.variables:
            raise ValueError("--template names no field. Write {{prompt}}, with double braces.")
        if re.search(r"\\n(?![a-z])", re.sub(r"\{[{%].*?[%}]\}", "", text)):
            raise ValueError(
                r"--template holds a backslash and an n. For a line break, quote it as $'a\nb'."
            )

    def apply(self, prompt: Prompt | None, fields: dict[str, Any]) -> Prompt:
        """In a conversation, it rewrites the last turn."""
        if isinstance(prompt, list):
            *earlier, last = prompt
            return [*earlier, last | {"content": self._render(last["content"], fields)}]
        return self._render(prompt, fields)

    def _render(self, prompt: str | None, fields: dict[str, Any]) -> str:
        values = {folded(name): value for name, value in fields.items()} | fields
        try:
            return self._template.render(values | ({"prompt": prompt} if prompt else {}))
        except (jinja2.TemplateError, TypeError) as error:
            raise ValueError(f"in --template, {error}") from None


class Columns(NamedTuple):
    """What the user said about the file."""

    prompt: str | None = None
    answer: str | None = None
    template: Template | None = None


class TaskFile(NamedTuple):
    rows: list[Row]
    fields: list[str]
    prompt_field: str | None  # None if the template alone makes the prompt
    answer_field: str | None


def read_task_file(path: Path, columns: Columns) -> TaskFile:
    """Either every row has an answer, or none has."""
    prompt_names = [folded(columns.prompt)] if columns.prompt else PROMPT_FIELDS
    answer_names = [folded(columns.answer or "answer")]
    variables = {folded(name) for name in columns.template.variables} if columns.template else set()
    try:
        records = read_records(path, {*prompt_names, *answer_names, *variables})
        if not records:
            raise ValueError("there are no rows")
        found = list(dict.fromkeys(name for record in records for name in record.fields if name))
        prompt_field = _first_of(prompt_names, found)
        if prompt_field == "problem" and not columns.answer:
            answer_names.append("solution")  # MATH boxes its answer there
        answer_field = _first_of(answer_names, found)
        if not prompt_field and (columns.prompt or not variables or "prompt" in variables):
            raise _no_field(prompt_names, found, "--prompt-field")
        if columns.answer and not answer_field:
            raise _no_field(answer_names, found, "--answer-field")

        rows = [_row(path, record, prompt_field, answer_field, columns) for record in records]
        unanswered = [r.place for r, row in zip(records, rows, strict=True) if row.answer is None]
        if 0 < len(unanswered) < len(rows):
            raise ValueError(f"{unanswered[0]}: the answer is missing")
    except ValueError as error:
        raise ValueError(f"{path}: {error}.") from None
    return TaskFile(rows, found, prompt_field, answer_field)


def _first_of(names: Sequence[str], found: Collection[str]) -> str | None:
    return next((name for name in names if name in map(folded, found)), None)


def _no_field(names: Sequence[str], found: Sequence[str], flag: str) -> ValueError:
    return ValueError(
        f"no field is named {' or '.join(map(repr, names))}. The fields are "
        f"{', '.join(f'{name!r:.40}' for name in found[:20])}. Choose one with {flag}"
    )


def _row(
    path: Path, record: Record, prompt_field: str | None, answer_field: str | None, columns: Columns
) -> Row:
    values = {folded(name): value for name, value in record.fields.items()}
    summary = _summary(values, prompt_field)
    try:
        prompt = _prompt(prompt_field, values.get(prompt_field)) if prompt_field else None
        answer = values.get(answer_field) if answer_field else None
        if isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
            *prompt, reply = prompt
            answer = answer if answer_field else reply["content"]
        if prompt == []:
            raise ValueError("the messages have no turn to answer")
        if columns.template:
            prompt = columns.template.apply(prompt, record.fields)
        if not prompt:
            raise ValueError("the prompt is missing")
    except ValueError as error:
        hint = f". It says {summary!r}, so delete it if it sums up the sheet" if summary else ""
        raise ValueError(f"{record.place}: {error}{hint}") from None
    label = "" if answer is None else str(answer).strip()
    is_nested = isinstance(answer, list | dict)
    return Row(f"{path}: {record.place}", prompt, label or None, record.fields, is_nested, summary)


def _summary(values: dict[str, Any], prompt_field: str | None) -> str | None:
    """Such a word stands in the first column, or in place of the prompt."""
    cells = [next(iter(values.values()), None), values.get(prompt_field or "")]
    return next((c for c in cells if isinstance(c, str) and _SUMMARY.fullmatch(c)), None)


def _prompt(field: str, value: Any) -> Prompt:
    if value is None or not str(value).strip():
        raise ValueError("the prompt is missing")
    if field == "messages" and isinstance(value, str):  # a table's cell
        try:
            value = json.loads(value)
        except ValueError as error:
            raise ValueError(f"the messages are not JSON ({error})") from None
    return _messages(value) if isinstance(value, list | dict) else str(value)


def _messages(value: Any) -> Messages:
    def is_turn(turn: Any) -> bool:
        keys = ("role", "content")
        return isinstance(turn, dict) and all(isinstance(turn.get(key), str) for key in keys)

    if not (value and all(map(is_turn, value))):
        raise ValueError("the prompt must be text, or a list of messages with a role and a content")
    return [{"role": folded(turn["role"]), "content": turn["content"]} for turn in value]
