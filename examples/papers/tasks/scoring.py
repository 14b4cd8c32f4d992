"""Judge an answer by the rules of S2D2's authors, so that the figures compare with theirs."""

import re
import subprocess
import sys
import tempfile
from typing import Any

Row = dict[str, Any]

NUMBER = r"([-+]?\d+(?:\.\d+)?)"
NUMBER_PLACES = (rf"\\boxed\{{\s*{NUMBER}\s*\}}", rf"####\s*{NUMBER}", NUMBER)
STATEMENT = r"(?:def|class|import|from) "
CODE_PLACES = (
    r"(?s)```python\s*\n(.*?)```",
    r"(?s)```\s*\n(.*?)```",
    r"(?s)\[BEGIN\]\s*\n(.*?)\[DONE\]",
    # Code amid prose runs on over indented lines, empty lines and further definitions.
    rf"(?m)^[ \t]*{STATEMENT}.*(?:\n(?:[ \t@].*|{STATEMENT}.*|$))*",
)
SECONDS_TO_RUN = 10


def _found_in_first_place(places: tuple[str, ...], text: str) -> list[str]:
    return next(filter(None, (re.findall(place, text) for place in places)), [])


def final_number(text: str) -> float | None:
    found = _found_in_first_place(NUMBER_PLACES, text)
    return float(found[-1]) if found else None


def code_in(text: str) -> str:
    return max(_found_in_first_place(CODE_PLACES, text), key=len, default=text).strip()


def runs_cleanly(*parts: str) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        try:
            ran = subprocess.run(
                [sys.executable, "-"],
                input="\n".join(parts).encode(),
                cwd=folder,
                capture_output=True,
                timeout=SECONDS_TO_RUN,
            )
        except subprocess.TimeoutExpired:
            return False
    return ran.returncode == 0


def gsm8k(row: Row, answers: list[str]) -> dict[str, float]:
    return {"accuracy": float(final_number(answers[0]) == final_number(row["answer"]))}


def mbpp(row: Row, answers: list[str]) -> dict[str, float]:
    passed = runs_cleanly(row["test_setup_code"], code_in(answers[0]), *row["test_list"])
    return {"accuracy": float(passed)}


def humaneval(row: Row, answers: list[str]) -> dict[str, float]:
    code, name = code_in(answers[0]), row["entry_point"]
    if f"def {name}" not in code:
        code = row["prompt"] + code
    return {"accuracy": float(runs_cleanly(code, row["test"], f"check({name})"))}
