"""A row of figures for each setting: as JSON, as CSV, and on the screen."""

import csv
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from vllm_dllm.cli.answers import Score
from vllm_dllm.cli.comparison.answer_log import AnswerLog, replacing
from vllm_dllm.cli.comparison.curves import Point, baseline_of, curves_of, gain_over
from vllm_dllm.cli.settings import Setting, label_of
from vllm_dllm.cli.tables import print_table
from vllm_dllm.cli.tasks.questions import Question
from vllm_dllm.cli.tasks.review import Judged, at_limit, judge_all

VERSION = 1
_COUNTS = ("prompts", "seeds", "right", "tokens", "forward_passes", "seconds")
_FIGURES = ("accuracy", "interval", "passes_per_answer", "tokens_per_pass", "tokens_per_second")

ResultRow = dict[str, Any]


class Result(NamedTuple):
    point: Point
    judged: list[Judged]

    @property
    def label(self) -> str:
        return label_of(self.point.setting)


def results_in(log: AnswerLog, questions: Sequence[Question]) -> list[Result]:
    """Every setting of the log that has answered all prompts, with each seed that has."""

    def whole_seeds(setting: Setting) -> int:
        return len(log.finished(setting)[0]) // len(questions)

    results = []
    for setting in filter(whole_seeds, log.settings):
        answers, seconds = log.finished(setting, whole_seeds(setting) * len(questions))
        judged = judge_all(questions, answers)
        right = [each.verdict.right for each in judged]
        score = Score.over_seeds(answers, right, seconds, len(questions))
        results.append(Result(Point(setting, score), judged))
    return results


def rows_of(results: Sequence[Result], max_tokens: int) -> list[ResultRow]:
    baseline, rows = baseline_of(curves_of([result.point for result in results])), []
    for result in results:
        (setting, score), right = result.point, [each.verdict.right for each in result.judged]
        starts = range(0, len(right), score.prompts)
        rows.append(
            {
                "label": result.label,
                "setting": setting,
                **{name: getattr(score, name) for name in _COUNTS + _FIGURES},
                "accuracy_by_seed": [
                    sum(right[start : start + score.prompts]) / score.prompts for start in starts
                ],
                "at_max_tokens": at_limit(result.judged, max_tokens),
                "gain_over_threshold": gain_over(baseline, result.point),
            }
        )
    return rows


def write_results(folder: Path, about: dict[str, Any], rows: Sequence[ResultRow]) -> None:
    with replacing(folder / "results.json") as path:
        path.write_text(json.dumps({"version": VERSION, **about, "rows": rows}, indent=2) + "\n")
    flat = [_flat(row) for row in rows]
    options = sorted({key for row in rows for key in row["setting"]} - flat[0].keys())
    with replacing(folder / "results.csv") as path, path.open("w", encoding="utf-8") as file:
        writer = csv.DictWriter(file, [*flat[0], *options], lineterminator="\n")
        writer.writeheader()
        writer.writerows(row["setting"] | cells for row, cells in zip(rows, flat, strict=True))


def write_verdicts(folder: Path, results: Sequence[Result]) -> None:
    """A line for each answer, to audit the judging or to compare settings prompt by prompt."""
    with replacing(folder / "judged.jsonl") as path, path.open("w") as file:
        for result in results:
            for index, (_, answer, verdict) in enumerate(result.judged):
                seed, prompt = divmod(index, result.point.score.prompts)
                line = {"version": VERSION, "label": result.label, "prompt": prompt, "seed": seed}
                file.write(json.dumps(line | verdict._asdict() | answer._asdict()) + "\n")


def _flat(row: ResultRow) -> dict[str, Any]:
    cells = {
        key: value for key, value in row.items() if isinstance(value, str | int | float | None)
    }
    low, high = row["interval"]
    return cells | {"interval_low": low, "interval_high": high, "version": VERSION}


def print_rows(results: Sequence[Result], rows: Sequence[ResultRow]) -> None:
    baseline, table = baseline_of(curves_of([result.point for result in results])), []
    for result, row in zip(results, rows, strict=True):
        cells = {
            "decoding": row["label"],
            "accuracy": f"{row['accuracy']:.1%}",
            "95% interval": "{:.1%} to {:.1%}".format(*row["interval"]),
            "tokens per pass": f"{row['tokens_per_pass']:.2f}",
            "tokens per second": f"{row['tokens_per_second']:.0f}",
        }
        if any(other["seeds"] > 1 for other in rows):
            cells["seeds"] = str(row["seeds"])
        if row["gain_over_threshold"] is not None:
            cells["points over threshold"] = f"{100 * row['gain_over_threshold']:+.1f}"
        elif baseline and result.point not in baseline.points:
            cells["points over threshold"] = "faster than its curve"
        table.append(cells)
    print_table(table)
    print("Tokens are those returned, the end token included. Every forward pass counts.")
