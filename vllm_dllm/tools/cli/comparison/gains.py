"""How far settings lie above a baseline, with intervals that pair the prompts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

RESAMPLES = 2000


@dataclass(frozen=True, eq=False)  # points are compared, and arrays cannot be
class Gain:
    value: float
    resampled: np.ndarray  # for each resample of the prompts, which all gains have in common

    @property
    def interval(self) -> tuple[float, float]:
        low, high = np.quantile(self.resampled, [0.025, 0.975]).tolist()
        return min(low, self.value), max(high, self.value)


def mean_of(gains: Sequence[Gain]) -> Gain:
    values, resampled = [gain.value for gain in gains], [gain.resampled for gain in gains]
    return Gain(float(np.mean(values)), np.mean(resampled, axis=0))


def gains_over(baseline: Sequence[int], counts: np.ndarray) -> list[Gain | None]:
    """`counts` is [settings, 3, prompts]: values, tokens, and costs in passes or seconds.

    The settings at the indices `baseline` make the curve. They have no gain, and neither has a
    setting that is faster than all of them. One setting alone is no curve, so speed plays no part.
    """
    total, tokens, cost = _totals(counts)
    value, speed = total / counts.shape[2], tokens / cost
    order = speed[list(baseline)].argsort(axis=0)
    curve_speed, curve_value = (
        np.take_along_axis(each[list(baseline)], order, axis=0) for each in (speed, value)
    )
    gains: list[Gain | None] = []
    for index in range(len(counts)):
        if index in baseline or (len(baseline) > 1 and speed[index, 0] > curve_speed[-1, 0]):
            gains.append(None)
            continue
        gain = value[index] - _best_at(speed[index], curve_speed, curve_value)
        gains.append(Gain(float(gain[0]), gain[1:]))
    return gains


def _totals(counts: np.ndarray) -> np.ndarray:
    """[3, settings, samples]. The first sample is the prompts as they are."""
    prompts, rng = counts.shape[2], np.random.default_rng(0)
    totals = [counts.sum(axis=2)]
    for _ in range(RESAMPLES):
        times_drawn = np.bincount(rng.integers(prompts, size=prompts), minlength=prompts)
        totals.append(counts @ times_drawn)
    return np.array(totals).T


def _best_at(speed: np.ndarray, curve_speed: np.ndarray, curve_value: np.ndarray) -> np.ndarray:
    """The curve's best value at `speed` or above. The curve is [points, samples], slowest first.

    A resample can push a setting past the curve's end. It is then held against that end.
    """
    speed = np.minimum(speed, curve_speed[-1])
    at_points = np.where(curve_speed >= speed, curve_value, -np.inf).max(axis=0)
    slower, faster = curve_speed[:-1], curve_speed[1:]
    between = (slower < speed) & (speed < faster)
    share = (speed - slower) / np.where(between, faster - slower, 1)
    on_lines = curve_value[:-1] + share * np.diff(curve_value, axis=0)
    return np.maximum(at_points, np.where(between, on_lines, -np.inf).max(axis=0, initial=-np.inf))
