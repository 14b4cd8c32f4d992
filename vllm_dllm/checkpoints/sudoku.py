"""Sudoku on a grid of 6 by 6, with boxes of 2 by 3: the task of `tiny-sudoku`.

A grid is written on one line. Each row follows its letter, and `_` is an empty cell.
"""

import random

SIZE, CELLS = 6, 36
DIGITS, ROW_NAMES, EMPTY = "123456", "ABCDEF", "_"
FEWEST_CLUES, MOST_CLUES = 14, 20


def _groups(cell: int) -> tuple[int, int, int]:
    """A cell's row, column and box."""
    row, column = divmod(cell, SIZE)
    return row, column, row // 2 * 2 + column // 3


_EARLIER_PEERS = [
    [other for other in range(cell) if any(map(int.__eq__, _groups(cell), _groups(other)))]
    for cell in range(CELLS)
]


def _complete(grid: list[str], rng: random.Random) -> list[str] | None:
    if len(grid) == CELLS:
        return grid
    taken = {grid[peer] for peer in _EARLIER_PEERS[len(grid)]}
    free = [digit for digit in DIGITS if digit not in taken]
    rng.shuffle(free)
    return next(filter(None, (_complete([*grid, digit], rng) for digit in free)), None)


def _write(grid: list[str]) -> str:
    rows = (grid[first : first + SIZE] for first in range(0, CELLS, SIZE))
    return " ".join(" ".join([name, *row]) for name, row in zip(ROW_NAMES, rows, strict=True))


def _read(text: str) -> list[str]:
    return [word for word in text.split() if word in (*DIGITS, EMPTY)]


def draw_puzzle(rng: random.Random) -> tuple[str, str]:
    """A puzzle and a solution. Its clues are random cells, so it may have other solutions."""
    grid = _complete([], rng)
    assert grid is not None
    clues = rng.sample(range(CELLS), rng.randint(FEWEST_CLUES, MOST_CLUES))
    puzzle = [digit if cell in clues else EMPTY for cell, digit in enumerate(grid)]
    return _write(puzzle), _write(grid)


def solves(puzzle: str, text: str) -> bool:
    grid = _read(text)
    if len(grid) != CELLS or EMPTY in grid or _write(grid) != text.strip():
        return False
    keeps_clues = all(clue in (EMPTY, d) for clue, d in zip(_read(puzzle), grid, strict=True))
    clashes = any(grid[c] == grid[peer] for c in range(CELLS) for peer in _EARLIER_PEERS[c])
    return keeps_clues and not clashes
