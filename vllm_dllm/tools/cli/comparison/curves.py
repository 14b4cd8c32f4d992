"""Join settings that differ in one number into curves."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from vllm_dllm.frontend.settings import Setting, canonical, label_of, policy_of
from vllm_dllm.tools.cli.answers import Score
from vllm_dllm.tools.cli.comparison.gains import Gain


class Point(NamedTuple):
    setting: Setting
    score: Score
    gain: Gain | None = None  # over the baseline, at equal tokens per pass
    timed_gain: Gain | None = None  # and at equal tokens per second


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
    """The longest curves are taken first. Each point is on one curve, or alone.

    Nothing lies between two named choices, such as two rules, so no curve joins them.
    """
    left = list(points)
    curves: list[Curve] = []
    while True:
        groups = defaultdict(list)
        for point in left:
            keys = canonical(point.setting)
            for option in (key for key in keys if _is_number(keys[key])):
                groups[option, frozenset(keys.items() - {(option, keys[option])})].append(point)
        longest = max(groups, key=lambda group: len(groups[group]), default=None)
        if longest is None or len(groups[longest]) < 2:
            return curves + [Curve([point], None) for point in left]
        option, members = longest[0], groups[longest]
        members.sort(key=lambda point: float(canonical(point.setting)[option]))
        curves.append(Curve(members, option))
        left = [point for point in left if point not in members]


def _is_number(value: str) -> bool:
    try:
        float(value)
    except ValueError:
        return False
    return True


def baseline_of(curves: Sequence[Curve]) -> Curve | None:
    for curve in curves:
        if curve.option == policy_of(curve.points[0].setting) == "threshold":
            return curve
    return None
