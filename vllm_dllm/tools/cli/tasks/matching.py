"""The ways to judge a model's text against a row of a task file: the values of `--match`."""

import inspect
import re
import runpy
import sys
import unicodedata
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from vllm_dllm.tools.cli.tasks.numbers import (
    final_number,
    label_number,
    value_of,
    with_last_box_closed,
)
from vllm_dllm.tools.cli.tasks.task_files import Row

_CELL_ERROR = re.compile(r"#[A-Z][A-Z/0]+[!?]?|Err:\d+")  # as #DIV/0!, which is not 0


class Verdict(NamedTuple):
    right: bool
    extracted: str | None  # the part of the text that was compared; None if there was none
    expected: str | None


class Matcher(NamedTuple):
    judge: Callable[[Row, str], Verdict]
    needs_answer: bool = True


def parse_match(text: str) -> Matcher:
    named = {"exact": _exact, "contains": _contains, "number": _number, "math": _math}
    if text.lower() in named:
        return Matcher(named[text.lower()])
    if text.startswith("regex:") and (pattern := text.removeprefix("regex:")):
        try:
            return Matcher(partial(_regex, re.compile(pattern)))
        except re.error as error:
            raise ValueError(f"--match: {pattern!r} is not a regex: {error}.") from None
    if scorer := re.fullmatch(r"(.+\.py)(?::(\w+))?", text):
        function = _load_scorer(Path(scorer[1]).expanduser(), scorer[2] or "score")
        return Matcher(partial(_scored, function), needs_answer=False)
    raise ValueError(
        f"--match must be {', '.join(named)}, regex:PATTERN or a Python file, not {text!r}."
    )


def check_label(matcher: Matcher, row: Row) -> None:
    if matcher.needs_answer and row.answer_is_nested:
        raise ValueError(
            f"{row.source}: the answer must be text or a number. To judge by any other, "
            "write a scorer and give it as --match FILE.py."
        )
    if matcher.judge in (_number, _math) and _CELL_ERROR.fullmatch(row.answer or ""):
        raise ValueError(f"{row.source}: the answer {row.answer!r} is a spreadsheet's error.")
    if matcher.judge is _number and value_of(label_number(row.answer or "")) is None:
        raise ValueError(
            f"{row.source}: the answer {(row.answer or '')[-60:]!r} does not end in a plain "
            "number. --match math compares formulas."
        )


def _plain(text: str | None) -> str:
    """Spacing and Unicode form do not count."""
    return " ".join(unicodedata.normalize("NFC", text or "").split())


def holds(text: str, answer: str) -> bool:
    """As whole words: 12 is not found in 112 or 12.5."""
    pattern = rf"(?<!\w)(?<!\d[.,]){re.escape(_plain(answer))}(?!\w|[.,]\d)"
    return _plain(answer) in _plain(text) and bool(re.search(pattern, _plain(text)))


def same_text(expected: str, text: str) -> Verdict:
    return Verdict(text == expected, text, expected)


def _exact(row: Row, text: str) -> Verdict:
    return Verdict(_plain(text) == _plain(row.answer), _plain(text), row.answer)


def _contains(row: Row, text: str) -> Verdict:
    return Verdict(holds(text, row.answer or ""), _plain(text), row.answer)


def _number(row: Row, text: str) -> Verdict:
    found, expected = final_number(text), label_number(row.answer or "")
    return Verdict(found is not None and value_of(found) == value_of(expected), found, expected)


def _math(row: Row, text: str) -> Verdict:
    from math_verify import parse, verify  # it imports SymPy, which is slow

    label = row.answer or ""
    if "####" in label:
        label = label.rpartition("####")[2]
    # Without delimiters, it would read 2\sqrt{3} as 2.
    expected = parse(label if re.search(r"(?<!\\)\$|\\boxed", label) else f"${label}$")
    found = parse(with_last_box_closed(text))
    extracted, shown = (str(parsed[-1]) if parsed else None for parsed in (found, expected))
    return Verdict(bool(verify(expected, found)), extracted, shown)


def _regex(pattern: re.Pattern[str], row: Row, text: str) -> Verdict:
    def extract(source: str) -> str | None:
        last = next(reversed(list(pattern.finditer(source))), None)
        if last is None:
            return None
        return _plain(next((group for group in last.groups() if group is not None), last[0]))

    found, expected = extract(text), extract(row.answer or "") or _plain(row.answer)
    return Verdict(found == expected, found, expected)


def _load_scorer(path: Path, name: str) -> Callable:
    if not path.is_file():
        raise ValueError(f"--match: there is no file {path}.")
    sys.path.append(str(path.parent.resolve()))  # so that it can import its neighbours
    try:
        function = runpy.run_path(str(path)).get(name)
    except Exception as error:
        raise ValueError(f"--match: {path} failed to load: {error!r}") from None
    try:
        inspect.signature(function).bind("text", {})  # type: ignore[arg-type]
    except TypeError:
        raise ValueError(f"--match: {path} must define {name}(text, row).") from None
    return function  # type: ignore[return-value]


def _scored(function: Callable, row: Row, text: str) -> Verdict:
    try:
        result = function(text, dict(row.fields))
    except Exception as error:
        raise ValueError(f"{row.source}: the scorer raised {error!r}.") from None
    right, extracted = result if isinstance(result, tuple) and len(result) == 2 else (result, text)
    if right not in (True, False):
        raise ValueError(
            f"{row.source}: the scorer must return True or False, or a pair of that and what it "
            f"extracted, not {result!r:.80}."
        )
    return Verdict(bool(right), None if extracted is None else str(extracted), row.answer)
