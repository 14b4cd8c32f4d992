"""What an answer's number means: its name, its unit, and the interval of its mean."""

import math
from collections.abc import Callable
from typing import NamedTuple

_Z = 1.959964  # 95% of a normal distribution lies within this many deviations


def _wilson(mean: float, variance: float, prompts: int, seeds: int) -> tuple[float, float]:
    independent: float = prompts
    # Answers to one prompt tend to agree, so more seeds are worth less than more prompts.
    if seeds > 1 and 0 < mean < 1:
        of_one = mean * (1 - mean)
        independent *= of_one / max(variance, of_one / seeds)
    spread = _Z**2 / independent
    radius = math.sqrt(spread * (mean * (1 - mean) + spread / 4))
    low, high = ((mean + spread / 2 + side * radius) / (1 + spread) for side in (-1, 1))
    return min(mean, max(0.0, low)), max(mean, min(1.0, high))


def _normal(mean: float, variance: float, prompts: int, seeds: int) -> tuple[float, float]:
    radius = _Z * math.sqrt(variance / max(1, prompts - 1))
    return mean - radius, mean + radius


class Measure(NamedTuple):
    """Higher is better."""

    name: str
    unit: str  # of a difference
    scale: float  # a value times this is in that unit
    digits: int
    usual_loss: float  # what `tune` may lose, in that unit
    interval: Callable[[float, float, int, int], tuple[float, float]]
    """Of the mean, the variance among prompts, and the numbers of prompts and seeds."""

    @property
    def is_share(self) -> bool:
        """Whether each answer is right or wrong."""
        return self.interval is _wilson

    @property
    def heading(self) -> str:
        return self.name if self.is_share else f"{self.name} in {self.unit}"

    def shown(self, value: float) -> str:
        return f"{value:.1%}" if self.is_share else self.difference(value)

    def difference(self, value: float) -> str:
        return f"{self.scale * value:+.{self.digits}f}"


ACCURACY = Measure("accuracy", "points", 100, 1, 1.0, _wilson)
AGREEMENT = ACCURACY._replace(name="agreement")
LIKELIHOOD_RATIO = Measure("likelihood ratio", "nats", 1, 2, 1.0, _normal)
LIKELIHOOD = Measure("likelihood", "nats per token", 1, 3, 0.05, _normal)
