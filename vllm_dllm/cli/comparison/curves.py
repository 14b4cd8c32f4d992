"""Join settings that differ in one option into curves, and compare others with `threshold`'s."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from vllm_dllm.cli.answers import Score
from vllm_dllm.cli.settings import Setting, canonical, label_of, policy_of


class Point(NamedTuple):
    setting: Setting
    score: Score


class Curve(NamedTuple):
    points: list[Point]  # in the order of the option's values
    option: str | None  # None for a point that stands alone

    @property
    def values(self) -> list[str]:
        return [canonical(point.setting)[self.option] for point in self.points if self.option]

    @property
    def label(self) -> str:
        if self.option is None:
            return label_of(self.points[0].setting)
        shared = canonical(self.points[0].setting)
        del shared[self.option]
        return f"{label_of(shared)}, by {self.option}"


def curves_of(points: Sequence[Point]) -> list[Curve]:
    """The longest curves are taken first. Each point is on one curve, or alone."""
    left = list(points)
    curves: list[Curve] = []
    while True:
        groups = defaultdict(list)
        for point in left:
            keys = canonical(point.setting)
            for option in (key for key in keys if key != "decoding"):
                groups[option, frozenset(keys.items() - {(option, keys[option])})].append(point)
        longest = max(groups, key=lambda group: len(groups[group]), default=None)
        if longest is None or len(groups[longest]) < 2:
            return curves + [Curve([point], None) for point in left]
        option, members = longest[0], groups[longest]
        members.sort(key=lambda point: _by_value(canonical(point.setting)[option]))
        curves.append(Curve(members, option))
        left = [point for point in left if point not in members]


def _by_value(value: str) -> tuple[float, str]:
    try:
        return float(value), ""
    except ValueError:
        return float("inf"), value


def baseline_of(curves: Sequence[Curve]) -> Curve | None:
    for curve in curves:
        if curve.option == policy_of(curve.points[0].setting) == "threshold":
            return curve
    return None


def gain_over(baseline: Curve | None, point: Point) -> float | None:
    """The point's accuracy, less the best that the baseline has at that speed or a higher one.

    None for the baseline's own points, and for one that is faster than all of them.
    """
    if baseline is None or point in baseline.points:
        return None
    speed = point.score.tokens_per_pass
    known = sorted((p.score.tokens_per_pass, p.score.accuracy) for p in baseline.points)
    reached = [accuracy for at, accuracy in known if at >= speed]
    for (slower, left), (faster, right) in pairwise(known):
        if slower < speed < faster:
            reached.append(left + (right - left) * (speed - slower) / (faster - slower))
    return point.score.accuracy - max(reached) if reached else None
