"""Read a user's task: JSON Lines, or CSV as a spreadsheet saves it."""

import csv
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

_DELIMITERS = ",;\t|"


class Row(NamedTuple):
    line: int
    prompt: str
    answer: str | None


def read_task_file(path: Path) -> list[Row]:
    """Either every row has an answer, or none has."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8. Save it as UTF-8, or as 'CSV UTF-8'.") from None
    is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json") or text.lstrip()[:1] == "{"
    try:
        rows = [_row(*record) for record in (_json_lines if is_json else _csv)(text)]
        if not rows:
            raise ValueError("there are no rows")
        unanswered = [row.line for row in rows if row.answer is None]
        if 0 < len(unanswered) < len(rows):
            raise ValueError(f"line {unanswered[0]}: the answer is missing")
    except ValueError as error:
        raise ValueError(f"{path}: {error}.") from None
    return rows


def _row(line: int, record: dict[str, Any]) -> Row:
    fields = {name.strip().lower(): value for name, value in record.items()}
    prompt, answer = (fields.get(name) for name in ("prompt", "answer"))
    for name, value in (("prompt", prompt), ("answer", answer)):
        if not isinstance(value, str | None):
            raise ValueError(f"line {line}: the {name} must be text or a number")
    if not (prompt and prompt.strip()):
        raise ValueError(f"line {line}: the prompt is missing")
    return Row(line, prompt.strip(), (answer or "").strip() or None)


def _json_lines(text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(text.split("\n"), start=1):
        if not line.strip():
            continue
        try:  # a number keeps its spelling: 1.50 is not 1.5
            record = json.loads(line, parse_int=str, parse_float=str)
        except json.JSONDecodeError as error:
            raise ValueError(f"line {number}: not one JSON object ({error.msg})") from None
        if not isinstance(record, dict):
            raise ValueError(f"line {number}: expected an object with a prompt and an answer")
        yield number, record


def _cells(text: str, delimiter: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, each with the line on which it starts."""
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict
    )
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line}: {error}; check its quotes") from None


def _find_header(text: str) -> tuple[int, str, list[str]]:
    """A title may stand above the header, and the header tells the delimiter."""
    candidates = [
        (line, delimiter, names)
        for line, typed in enumerate(text.split("\n", 50)[:50], start=1)
        for delimiter in _DELIMITERS
        for _, cells in _cells(typed, delimiter, strict=False)
        if "prompt" in (names := [cell.strip().lower() for cell in cells])
    ]
    if not candidates:
        raise ValueError("no header row names a 'prompt' column")
    return max(candidates, key=lambda found: "answer" in found[2])


def _csv(text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    header_line, delimiter, names = _find_header(text)
    if repeated := [name for name in ("prompt", "answer") if names.count(name) > 1]:
        raise ValueError(f"line {header_line}: two columns are named {repeated[0]!r}")
    width = max(index for index, name in enumerate(names) if name) + 1
    body = "".join(text.split("\n", header_line)[header_line:])
    for offset, cells in _cells("\n" * header_line + body, delimiter, strict=True):
        if [cell.strip().lower() for cell in cells] == names:  # pasted files repeat it
            continue
        if any(cell.strip() for cell in cells[width:]):
            raise ValueError(
                f"line {offset}: more cells than the header has; quote text that holds "
                f"{delimiter!r}"
            )
        yield offset, dict(zip(names, cells, strict=False))
