"""Each setting's figures, and the mean gains of groups of settings."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from vllm_dllm.frontend.settings import Setting, label_of
from vllm_dllm.tools.cli.comparison.answer_log import AnswerLog
from vllm_dllm.tools.cli.comparison.curves import Point, curves_of, threshold_curve
from vllm_dllm.tools.cli.comparison.gains import Gain, gains_over, mean_of
from vllm_dllm.tools.cli.comparison.names import Names
from vllm_dllm.tools.cli.comparison.setup import Setup, joined
from vllm_dllm.tools.cli.measures import Measure
from vllm_dllm.tools.cli.tasks.questions import Question
from vllm_dllm.tools.cli.tasks.review import Grader, Judged, at_limit, score_of

ResultRow = dict[str, Any]
Against = Literal["threshold", "curve", "setting"]  # the usual baseline, or the user's own


class Result(NamedTuple):
    point: Point
    judged: list[Judged]
    options: dict[str, Any] | None  # None if an earlier release saved the answers
    setup: Setup

    @property
    def label(self) -> str:
        return label_of(self.point.setting)


def results_in(
    log: AnswerLog, questions: Sequence[Question], grader: Grader, baseline: Sequence[Setting]
) -> list[Result]:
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
    return _with_gains(results, baseline or threshold_curve([r.point for r in results]))


def _with_gains(results: list[Result], baseline: Sequence[Setting]) -> list[Result]:
    if not (curve := [i for i, result in enumerate(results) if result.point.setting in baseline]):
        return results
    counts = np.array([_by_prompt(result) for result in results])
    by_passes, by_seconds = (gains_over(curve, counts[:, [0, 1, cost]]) for cost in (2, 3))
    return [
        result._replace(point=Point(*result.point[:2], by_passes[i], by_seconds[i], i in curve))
        for i, result in enumerate(results)
    ]


def _by_prompt(result: Result) -> np.ndarray:
    """[4, prompts]: values, tokens, passes and seconds. A prompt's seeds stay together.

    Only whole batches are timed, so answers share the seconds in proportion to their passes.
    """
    score = result.point.score
    counts = [(j.value, j.answer.tokens, j.answer.forward_passes) for j in result.judged]
    values, tokens, passes = np.reshape(counts, (score.seeds, -1, 3)).mean(axis=0).T
    return np.array([values, tokens, passes, passes * score.seconds / score.forward_passes])


def row_of(result: Result, max_tokens: int, against: Against) -> ResultRow:
    setting, score, gain, timed_gain, is_baseline = result.point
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
        "is_baseline": is_baseline,
        **_gain_fields(gain, timed_gain, score.measure, against),
        **result.setup,
    }


def _gain_fields(
    gain: Gain | None, timed: Gain | None, measure: Measure, against: Against
) -> ResultRow:
    of_accuracy = gain if measure.is_share and against == "threshold" else None
    difference, gain, timed = (gain, None, None) if against == "setting" else (None, gain, timed)
    return {
        "gain_over_threshold": of_accuracy and of_accuracy.value,
        "gain_interval": of_accuracy and of_accuracy.interval,
        "gain_at_equal_passes": gain and gain.value,
        "gain_at_equal_passes_interval": gain and gain.interval,
        "gain_at_equal_seconds": timed and timed.value,
        "gain_at_equal_seconds_interval": timed and timed.interval,
        "difference": difference and difference.value,
        "difference_interval": difference and difference.interval,
    }


def mean_gains(
    points: Sequence[Point], chosen: Mapping[str, list[Setting]], against: Against
) -> list[ResultRow]:
    """A row for each curve of the figure, and for each group that the user chose."""
    curves = curves_of(points) if any(point.is_baseline for point in points) else []
    groups = {c.label(Names()): c.points for c in curves if c.option and not c.is_baseline}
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
                **_gain_fields(mean, timed_mean, points[0].score.measure, against),
            }
        )
    return rows
