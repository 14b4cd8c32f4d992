"""Each setting's figures, and the mean gains of groups of settings."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from vllm_dllm.frontend.settings import Setting, label_of
from vllm_dllm.tools.cli.answers import Score
from vllm_dllm.tools.cli.comparison.answer_log import AnswerLog
from vllm_dllm.tools.cli.comparison.curves import Point, baseline_of, curves_of
from vllm_dllm.tools.cli.comparison.gains import gains_over, mean_of
from vllm_dllm.tools.cli.comparison.setup import Setup, joined
from vllm_dllm.tools.cli.tasks.questions import Question
from vllm_dllm.tools.cli.tasks.review import Judged, at_limit, judge_all

_COUNTS = ("prompts", "seeds", "right", "tokens", "forward_passes", "rows", "seconds")
_FIGURES = (
    "accuracy",
    "interval",
    "passes_per_answer",
    "tokens_per_pass",
    "rows_per_token",
    "tokens_per_second",
)

ResultRow = dict[str, Any]


class Result(NamedTuple):
    point: Point
    judged: list[Judged]
    options: dict[str, Any] | None  # None if an earlier release saved the answers
    setup: Setup

    @property
    def label(self) -> str:
        return label_of(self.point.setting)


def results_in(log: AnswerLog, questions: Sequence[Question]) -> list[Result]:
    """Every setting of the log that has answered all prompts, with each seed that has."""
    results = []
    for setting in log.settings:
        whole_seeds = log.count(setting) // len(questions)
        if batches := log.finished(setting, whole_seeds * len(questions)):
            answers = [answer for batch in batches for answer in batch.answers]
            judged = judge_all(questions, answers)
            right = [each.verdict.right for each in judged]
            seconds = sum(batch.seconds for batch in batches)
            point = Point(setting, Score.over_seeds(answers, right, seconds, len(questions)))
            setup = joined([batch.setup for batch in batches])
            results.append(Result(point, judged, batches[-1].options, setup))
    return _with_gains(results)


def _with_gains(results: list[Result]) -> list[Result]:
    points = [result.point for result in results]
    if (baseline := baseline_of(curves_of(points))) is None:
        return results
    counts = np.array([_by_prompt(result) for result in results])
    gains = gains_over([points.index(point) for point in baseline.points], counts)
    return [
        result._replace(point=result.point._replace(gain=gain))
        for result, gain in zip(results, gains, strict=True)
    ]


def _by_prompt(result: Result) -> np.ndarray:
    """[3, prompts]. A prompt's seeds stay together, since its answers tend to agree."""
    counts = [(j.verdict.right, j.answer.tokens, j.answer.forward_passes) for j in result.judged]
    return np.reshape(counts, (result.point.score.seeds, -1, 3)).mean(axis=0).T


def row_of(result: Result, max_tokens: int) -> ResultRow:
    setting, score, gain = result.point
    return {
        "label": result.label,
        "setting": setting,
        "options": result.options,
        **{name: getattr(score, name) for name in _COUNTS + _FIGURES},
        "accuracy_by_seed": [
            sum(each.verdict.right for each in result.judged[start : start + score.prompts])
            / score.prompts
            for start in range(0, len(result.judged), score.prompts)
        ],
        "at_max_tokens": at_limit(result.judged, max_tokens),
        "gain_over_threshold": gain and gain.value,
        "gain_interval": gain and gain.interval,
        **result.setup,
    }


def mean_gains(points: Sequence[Point], chosen: Mapping[str, list[Setting]]) -> list[ResultRow]:
    """A row for each curve of the figure, and for each group that the user chose."""
    baseline = baseline_of(curves := curves_of(points))
    groups = {c.label: c.points for c in curves if baseline and c.option and c is not baseline}
    for label, settings in chosen.items():
        groups[label] = [point for point in points if point.setting in settings]
    rows = []
    for label, members in groups.items():
        gains = {label_of(point.setting): point.gain for point in members if point.gain}
        mean = mean_of(list(gains.values())) if gains else None
        rows.append(
            {
                "label": label,
                "settings": list(gains),
                "left_out": [label_of(point.setting) for point in members if not point.gain],
                "gain_over_threshold": mean and mean.value,
                "gain_interval": mean and mean.interval,
            }
        )
    return rows
