"""The results as JSON, as CSV, and on the screen."""

import csv
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vllm_dllm.frontend.settings import mode_of
from vllm_dllm.tools.cli.comparison.answer_log import replacing
from vllm_dllm.tools.cli.comparison.results import Against, Result, ResultRow
from vllm_dllm.tools.cli.measures import Measure
from vllm_dllm.tools.cli.tasks.matching import Verdict
from vllm_dllm.tools.tables import print_table

VERSION = 1
# These and the settings' keys come first, for scripts that read the CSV by position.
_RELEASED_COLUMNS = """label prompts seeds right tokens forward_passes seconds accuracy
passes_per_answer tokens_per_pass tokens_per_second at_max_tokens gain_over_threshold interval_low
interval_high version""".split()


def write_results(folder: Path, about: dict[str, Any], rows: Sequence[ResultRow]) -> None:
    with replacing(folder / "results.json") as path:
        path.write_text(json.dumps({"version": VERSION, **about, "rows": rows}, indent=2) + "\n")
    flat = [_flat(row) for row in rows]
    given = sorted({key for row in rows for key in row["setting"]})
    columns = dict.fromkeys([*_RELEASED_COLUMNS, *given, *(key for row in flat for key in row)])
    with replacing(folder / "results.csv") as path, path.open("w", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(columns), lineterminator="\n")
        writer.writeheader()
        writer.writerows(row["setting"] | cells for row, cells in zip(rows, flat, strict=True))


def write_verdicts(folder: Path, results: Sequence[Result]) -> None:
    """A line for each answer, to audit the judging or to compare settings prompt by prompt."""
    with replacing(folder / "judged.jsonl") as path, path.open("w") as file:
        for result in results:
            for index, (_, answer, value, verdict) in enumerate(result.judged):
                seed, prompt = divmod(index, result.point.score.prompts)
                line = {"version": VERSION, "label": result.label, "prompt": prompt, "seed": seed}
                line |= verdict._asdict() if verdict else dict.fromkeys(Verdict._fields)
                file.write(json.dumps(line | answer._asdict() | {"value": value}) + "\n")


def _flat(row: ResultRow) -> dict[str, Any]:
    cells: dict[str, Any] = row | {"version": VERSION}
    del cells["setting"], cells["accuracy_by_seed"], cells["value_by_seed"]
    for name in [name for name in cells if name.endswith("interval")]:
        cells[f"{name}_low"], cells[f"{name}_high"] = cells.pop(name) or (None, None)
    options = cells.pop("options") or {}
    return cells | {f"options.{name}": value for name, value in options.items()}


def _gain_cells(row: ResultRow, measure: Measure, against: Against) -> dict[str, str]:
    over = f"{measure.unit} over {'threshold' if against == 'threshold' else 'the baseline'}"
    fields = {over: "gain_at_equal_passes", "at equal time": "gain_at_equal_seconds"}
    cells = {}
    for heading, field in ({over: "difference"} if against == "setting" else fields).items():
        cells[heading] = "faster than its curve"
        if row[field] is not None:
            low, high = map(measure.difference, row[f"{field}_interval"])
            cells[heading] = f"{measure.difference(row[field])} ({low} to {high})"
    return cells


def _modes(rows: Sequence[ResultRow]) -> list[str]:
    return [mode_of(row["options"]) if row["options"] else "not recorded" for row in rows]


def table_of(rows: Sequence[ResultRow], measure: Measure, against: Against) -> list[dict[str, str]]:
    baseline, modes, table = [row for row in rows if row["is_baseline"]], _modes(rows), []
    for row, mode in zip(rows, modes, strict=True):
        cells = {"decoding": row["label"]}
        if len(set(modes)) > 1:
            cells["blocks and cache"] = mode
        cells |= {
            measure.heading: measure.shown(row["value"]),
            "95% interval": " to ".join(map(measure.shown, row["value_interval"])),
            **({} if measure.is_share else {"repetition": f"{row['repetition']:.1%}"}),
            "passes per answer": f"{row['passes_per_answer']:.2f}",
            "tokens per pass": f"{row['tokens_per_pass']:.2f}",
            "rows per token": f"{row['rows_per_token']:.1f}" if row["rows"] else "not recorded",
            "tokens per second": f"{row['tokens_per_second']:.0f}",
        }
        if any(other["seeds"] > 1 for other in rows):
            cells["seeds"] = str(row["seeds"])
        if baseline and not row["is_baseline"]:
            cells |= _gain_cells(row, measure, against)
            if against == "setting":
                ratio = row["tokens_per_second"] / baseline[0]["tokens_per_second"]
                cells["speed-up"] = f"{ratio:.2f}x"
        table.append(cells)
    return table


def print_notes(rows: Sequence[ResultRow], against: Against) -> None:
    if any(row["is_baseline"] for row in rows):
        speed = "any speed" if against == "setting" else "equal tokens per pass, then per second"
        print(f"Gains are at {speed}, with paired 95% intervals.")
    if len(modes := set(_modes(rows))) == 1 and rows[0]["options"]:
        print(f"Every setting ran with {modes.pop()}.")


def print_means(means: Sequence[ResultRow], measure: Measure, against: Against) -> None:
    table = []
    for mean in means:
        used, left_out = len(mean["settings"]), len(mean["left_out"])
        cells = {"mean over": mean["label"], "settings": f"{used} of {used + left_out}"}
        if (timed := len(mean["settings_at_equal_seconds"])) != used:
            cells["settings"] += f", and {timed} at equal time"
        table.append(cells | (_gain_cells(mean, measure, against) if used or timed else {}))
    if table:
        print()
        print_table(table)
    if any(mean["left_out"] for mean in means):
        print("A mean leaves out the settings that have no gain.")
