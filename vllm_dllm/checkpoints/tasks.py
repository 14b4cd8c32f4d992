"""The tasks that the bundled checkpoints were trained on, with their checkers."""

import json
import random
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from vllm_dllm.checkpoints import sudoku

Split = Literal["train", "tune", "test"]

NAMES = "Ada Ben Cleo Dan Eva Finn Gus Hana Ivy Jon Kim Leo Mia Ned Omar Pia".split()
FIELDS = {
    "job": "baker doctor farmer judge nurse pilot singer teacher".split(),
    "city": "Cairo Delhi Lima Oslo Paris Rome Seoul Tokyo".split(),
    "pet": "cat dog goat hamster horse parrot rabbit turtle".split(),
    "hobby": "chess golf hiking jazz poetry rowing tennis yoga".split(),
}


@dataclass(frozen=True)
class Problem:
    task: str
    prompt: str
    answer: str
    """A right answer. A shuffle has many, and a Sudoku may have several."""

    def accepts(self, text: str) -> bool:
        if self.task == "shuffle":
            return _frame_and_names(text.strip()) == _frame_and_names(self.answer)
        if self.task == "sudoku":
            return sudoku.solves(self.prompt, text)
        return text.strip() == self.answer


def _frame_and_names(text: str) -> tuple[list[str], list[str]]:
    return re.split(r"\w+", text), sorted(re.findall(r"\w+", text))


def _arithmetic(rng: random.Random) -> Problem:
    start = total = rng.randint(0, 20)
    orders, steps = [], []
    for _ in range(5):
        change = rng.choice([d for d in range(-9, 10) if d and 0 <= total + d <= 20])
        verb, sign = ("add", "+") if change > 0 else ("subtract", "-")
        orders.append(f"{verb} {abs(change)}")
        steps.append(f"{total} {sign} {abs(change)} = {total + change}")
        total += change
    opening = rng.choice(["Start with", "Take", "Begin at"])
    prompt = f"{opening} {start}, {', '.join(orders)}. Show each step."
    return Problem("arithmetic", prompt, f"Steps: {', '.join(steps)}.")


def _sort(rng: random.Random) -> Problem:
    numbers = rng.sample(range(30), rng.randint(14, 16))
    opening = rng.choice(["Sort these numbers:", "Sort", "From low to high, list"])
    prompt = f"{opening} {' '.join(map(str, numbers))}."
    return Problem("sort", prompt, f"Sorted: {', '.join(map(str, sorted(numbers)))}.")


def _record(rng: random.Random) -> Problem:
    record = {"name": rng.choice(NAMES), "age": rng.randint(18, 49)}
    record |= {field: rng.choice(values) for field, values in FIELDS.items()}
    story = rng.choice(
        [
            "{name} is {age}, a {job} from {city} who has a {pet} and likes {hobby}.",
            "{name}, a {job} in {city}, is {age}, likes {hobby} and has a {pet}.",
            "The {job} {name}, {age}, likes {hobby} and has a {pet} in {city}.",
        ]
    )
    return Problem("json", f"Write as JSON: {story.format(**record)}", json.dumps(record))


def _shuffle(rng: random.Random) -> Problem:
    names = rng.sample(NAMES, rng.randint(10, 11))
    opening = rng.choice(["Shuffle these names:", "Shuffle", "In a random order, list"])
    answer = json.dumps(rng.sample(names, len(names)))
    return Problem("shuffle", f"{opening} {', '.join(names)}.", answer)


def _sudoku(rng: random.Random) -> Problem:
    return Problem("sudoku", *sudoku.draw_puzzle(rng))


# What tiny-llada and tiny-sdar answer.
TASKS: dict[str, Callable[[random.Random], Problem]] = {
    "arithmetic": _arithmetic,
    "sort": _sort,
    "json": _record,
    "shuffle": _shuffle,
}
ALL_TASKS = TASKS | {"sudoku": _sudoku}
TASK_NAMES = tuple(ALL_TASKS)


def tasks_of(model: str) -> tuple[str, ...]:
    return ("sudoku",) if model == "tiny-sudoku" else tuple(TASKS)


def split_of(prompt: str) -> Split:
    """The prompt's text decides its split, so no seed can leak one into another."""
    bucket = zlib.crc32(prompt.encode()) % 10
    return "test" if bucket == 0 else "tune" if bucket == 1 else "train"


def draw_problem(task: str, split: Split, rng: random.Random) -> Problem:
    while split_of((problem := ALL_TASKS[task](rng)).prompt) != split:
        pass
    return problem


def draw_problems(count: int, split: Split = "test", seed: int = 0) -> list[Problem]:
    """Take the tasks in turn."""
    rng = random.Random(seed)
    names = list(TASKS)
    return [draw_problem(names[i % len(names)], split, rng) for i in range(count)]
