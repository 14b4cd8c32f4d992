"""The ratios that the design aims at, from one shape's results."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from vllm_dllm.tools.bench.gpu.published import CAUSAL, OURS, UPSTREAM
from vllm_dllm.tools.bench.gpu.suite import GUESSES, PassResult

SHAPE_WITH_GOALS = "SDAR-4B"


@dataclass(frozen=True)
class Goal:
    at_least: float = 0
    at_most: float | None = None
    one_request_only: bool = False
    on_any_shape: bool = False


@dataclass(frozen=True)
class Ratio:
    name: str
    values: list[float]  # one for each count of requests, the fewest first
    goal: Goal

    @property
    def meets_goal(self) -> bool:
        goal = self.goal
        values = self.values[:1] if goal.one_request_only else self.values
        return min(values) >= goal.at_least and max(values) <= (goal.at_most or np.inf)


def ratios_of(results: Sequence[PassResult]) -> Iterator[Ratio]:
    """A ratio is left out if one of its runners is."""

    def column(
        field: str, runner: str, policy: str | None, sampled: bool = False, lookahead: int = 0
    ) -> np.ndarray:
        wanted = runner, policy, sampled, lookahead
        chosen = (r for r in results if (r.runner, r.policy, r.sampled, r.lookahead) == wanted)
        return np.array([getattr(result, field) for result in chosen])

    fixed = column("ms_per_pass", OURS, "fixed")
    if not len(fixed):
        return
    if len(causal := column("ms_per_pass", CAUSAL, None)):
        goal = Goal(at_most=1.25, one_request_only=True)
        yield Ratio("a pass over a causal step", (fixed / causal).tolist(), goal)
    busy = column("busy_share", OURS, "fixed")
    yield Ratio("share of the time that the GPU is busy", busy.tolist(), Goal(at_least=0.9))
    sampled = column("ms_per_pass", OURS, "fixed", sampled=True)
    yield Ratio("a sampled pass over a greedy one", (sampled / fixed).tolist(), Goal(at_most=1.2))

    for early in (result for result in results if result.lookahead):
        name = f"a pass with {GUESSES} guesses over one with none"
        name += "" if early.policy == "fixed" else f", under {early.policy}"
        ratio = early.ms_per_pass / column("ms_per_pass", OURS, early.policy)[0]
        yield Ratio(name, [ratio], Goal(at_most=1.25, one_request_only=True))

    fixed_rows = column("rows_per_pass", OURS, "fixed")
    for policy in dict.fromkeys(r.policy for r in results if r.policy not in (None, "fixed")):
        same_rows = _time_for(column("rows_per_pass", OURS, policy), fixed_rows, fixed)
        values = column("ms_per_pass", OURS, policy) / same_rows
        yield Ratio(f"{policy} over fixed, for the same rows", values.tolist(), Goal(at_most=1.1))

    if len(upstream := column("tokens_per_second", UPSTREAM, None)):
        values = column("tokens_per_second", OURS, "fixed") / upstream
        yield Ratio("tokens/s over vLLM's diffusion path", values.tolist(), Goal(at_least=1))
        if len(same_sampler := column("ms_per_pass", OURS, "renoise")):
            values = same_sampler / column("ms_per_pass", UPSTREAM, None)
            goal = Goal(at_most=1, on_any_shape=True)
            yield Ratio("a step of renoise over one of vLLM's path", values.tolist(), goal)


def _time_for(rows: np.ndarray, known_rows: np.ndarray, known_times: np.ndarray) -> np.ndarray:
    """Between the known sizes it interpolates. Past the largest, time grows with the rows."""
    return np.interp(rows, known_rows, known_times) * np.maximum(rows / known_rows[-1], 1)
