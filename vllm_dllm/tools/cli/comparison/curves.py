"""Join settings that differ in one number into curves."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from vllm_dllm.frontend.settings import Setting, canonical, policy_of, shortened
from vllm_dllm.tools.cli.answers import Score
from vllm_dllm.tools.cli.comparison.gains import Gain
from vllm_dllm.tools.cli.comparison.names import Names


class Point(NamedTuple):
    setting: Setting
    score: Score
    gain: Gain | None = None  # over the baseline, at equal tokens per pass
    timed_gain: Gain | None = None  # and at equal tokens per second
    is_baseline: bool = False


class Curve(NamedTuple):
    points: list[Point]  # in the order of the option's values
    option: str | None  # None for a point that stands alone

    @property
    def values(self) -> list[str]:
        return [canonical(point.setting)[self.option] for point in self.points if self.option]

    @property
    def is_baseline(self) -> bool:
        return self.points[0].is_baseline

    def label(self, names: Names) -> str:
        if self.option is None:
            return names.of(shortened(self.points[0].setting))
        shorts = [shortened(canonical(point.setting)) for point in self.points]
        if len({short.get("decoding") for short in shorts}) > 1:  # only some match a preset
            shorts = [canonical(point.setting) for point in self.points]
        shared = {key: value for key, value in shorts[0].items() if key != self.option}
        return f"{names.of(shared)}, by {self.option}"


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
                others = frozenset(keys.items() - {(option, keys[option])})
                groups[option, others, point.is_baseline].append(point)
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


def threshold_curve(points: Sequence[Point]) -> list[Setting]:
    """The baseline, unless the user chooses one."""
    for curve in curves_of(points):
        if curve.option == policy_of(curve.points[0].setting) == "threshold":
            return [point.setting for point in curve.points]
    return []
