"""Each setting's figures, and the mean gains of groups of settings."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from vllm_dllm.frontend.settings import Setting, label_of
from vllm_dllm.tools.cli.comparison.answer_log import AnswerLog
from vllm_dllm.tools.cli.comparison.curves import Point, baseline_of, curves_of
from vllm_dllm.tools.cli.comparison.gains import Gain, gains_over, mean_of
from vllm_dllm.tools.cli.comparison.setup import Setup, joined
from vllm_dllm.tools.cli.tasks.questions import Question
from vllm_dllm.tools.cli.tasks.review import Grader, Judged, at_limit, score_of

ResultRow = dict[str, Any]


class Result(NamedTuple):
    point: Point
    judged: list[Judged]
    options: dict[str, Any] | None  # None if an earlier release saved the answers
    setup: Setup

    @property
    def label(self) -> str:
        return label_of(self.point.setting)


def results_in(log: AnswerLog, questions: Sequence[Question], grader: Grader) -> list[Result]:
    """Every setting of the log that has answered all prompts, with each seed that has."""
    results = []
    for setting in log.settings:
        whole_seeds = log.count(setting) // len(questions)
        if batches := log.finished(setting, whole_seeds * len(questions)):
            answers = [answer for batch in batches for answer in batch.answers]
            judged = grader.grade(questions, answers)
            seconds = sum(batch.seconds for batch in batches)
            point = Point(setting, score_of(judged, seconds, len(questions), grader.measure))
            setup = joined([batch.setup for batch in batches])
            results.append(Result(point, judged, batches[-1].options, setup))
    return _with_gains(results)


def _with_gains(results: list[Result]) -> list[Result]:
    points = [result.point for result in results]
    if (baseline := baseline_of(curves_of(points))) is None:
        return results
    counts = np.array([_by_prompt(result) for result in results])
    curve = [points.index(point) for point in baseline.points]
    by_passes, by_seconds = (gains_over(curve, counts[:, [0, 1, cost]]) for cost in (2, 3))
    return [
        result._replace(point=result.point._replace(gain=gain, timed_gain=timed))
        for result, gain, timed in zip(results, by_passes, by_seconds, strict=True)
    ]


def _by_prompt(result: Result) -> np.ndarray:
    """[4, prompts]: values, tokens, passes and seconds. A prompt's seeds stay together.

    Only whole batches are timed, so answers share the seconds in proportion to their passes.
    """
    score = result.point.score
    counts = [(j.value, j.answer.tokens, j.answer.forward_passes) for j in result.judged]
    values, tokens, passes = np.reshape(counts, (score.seeds, -1, 3)).mean(axis=0).T
    return np.array([values, tokens, passes, passes * score.seconds / score.forward_passes])


def row_of(result: Result, max_tokens: int) -> ResultRow:
    setting, score, gain, timed_gain = result.point
    values = np.reshape([each.value for each in result.judged], (score.seeds, -1))
    by_seed = values.mean(axis=1).tolist()
    return {
        "label": result.label,
        "setting": setting,
        "options": result.options,
        **score.figures,
        "accuracy_by_seed": by_seed if score.measure.is_share else None,
        "value_by_seed": by_seed,
        "at_max_tokens": at_limit(result.judged, max_tokens),
        **_gain_fields(gain, timed_gain, score.measure.is_share),
        **result.setup,
    }


def _gain_fields(gain: Gain | None, timed: Gain | None, is_accuracy: bool) -> ResultRow:
    of_accuracy = gain if is_accuracy else None
    return {
        "gain_over_threshold": of_accuracy and of_accuracy.value,
        "gain_interval": of_accuracy and of_accuracy.interval,
        "gain_at_equal_passes": gain and gain.value,
        "gain_at_equal_passes_interval": gain and gain.interval,
        "gain_at_equal_seconds": timed and timed.value,
        "gain_at_equal_seconds_interval": timed and timed.interval,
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
        timed = {label_of(point.setting): point.timed_gain for point in members if point.timed_gain}
        mean, timed_mean = (mean_of(list(g.values())) if g else None for g in (gains, timed))
        rows.append(
            {
                "label": label,
                "settings": list(gains),
                "left_out": [label_of(point.setting) for point in members if not point.gain],
                "settings_at_equal_seconds": list(timed),
                **_gain_fields(mean, timed_mean, points[0].score.measure.is_share),
            }
        )
    return rows
