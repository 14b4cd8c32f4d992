"""`table.tex`: the table of results, for a paper that loads `booktabs`."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from vllm_dllm.tools.cli.comparison.answer_log import replacing

_ESCAPES = str.maketrans(
    {sign: f"\\{sign}" for sign in "&%$#_{}"}
    | {sign: f"{{{sign}}}" for sign in "[*"}  # at a row's start, they would belong to the last \\
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)


def _line(cells: Sequence[str]) -> str:
    name, *figures = (" ".join(cell.split()).translate(_ESCAPES) for cell in cells)
    return " & ".join([name, *(re.sub(r"(?<!\w)-(?=\d)", "$-$", f) for f in figures)]) + r" \\"


def write_latex(folder: Path, table: Sequence[Mapping[str, str]]) -> None:
    columns = list(dict.fromkeys(column for cells in table for column in cells))
    lines = [
        rf"\begin{{tabular}}{{l{'r' * (len(columns) - 1)}}}",
        r"\toprule",
        _line(columns),
        r"\midrule",
        *(_line([cells.get(column, "") for column in columns]) for cells in table),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    with replacing(folder / "table.tex") as path:
        path.write_text("\n".join(lines) + "\n", encoding="utf-8")
