"""Tables on standard output, in Markdown so that they can be pasted."""

from collections.abc import Mapping, Sequence
from typing import Any

from tabulate import tabulate


def print_table(rows: Sequence[Mapping[str, Any]]) -> None:
    print(tabulate(rows, "keys", "github", disable_numparse=True), end="\n\n", flush=True)
