"""How many guesses and drafts each request gets in a pass.

A request that sets `lookahead` to a number gets that many while there are rows. Under `auto`,
guesses are added in the order of expected steps gained per row, as long as the steps a second would
rise.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vllm_dllm.model_executor.compiled import compiled, copy
from vllm_dllm.model_executor.step import drafts
from vllm_dllm.model_executor.step.records import Records, as_records, copy_of, record_type
from vllm_dllm.model_executor.step.slots import Slots
from vllm_dllm.model_executor.step.tables import (
    Request,
    RequestTables,
)
from vllm_dllm.model_executor.step.windows import (
    PassWindow,
    Source,
    Windows,
    blank_windows,
    place,
)
from vllm_dllm.scheduler import geometry
from vllm_dllm.scheduler.geometry import Kind
from vllm_dllm.scheduler.limits import AUTO, MAX_GUESSES

MAX_POLICIES = 64
_MEMORY, _POLICY_MEMORY = 0.85, 0.99  # the decay in each pass, for a request and for a policy
_USUAL_HIT_RATE, _PRIOR_TRIES = 0.7, 3.0  # the prior of a hit rate, and its weight in tries
_LEAST_GAIN = 1.1  # guesses must raise the steps a second this much, since the costs are rough
# The most rows for drafts and numbered guesses, in a pass with a request that asked for neither.
_ROWS_BESIDE_OTHERS = 256


@dataclass
class Rates:
    """Running averages over the last few passes."""

    hits: float = 0.0  # guesses accepted
    tries: float = 0.0
    pace: float = 2.0  # tokens a step


_RATES = record_type(Rates)


class Costs(NamedTuple):
    """In seconds, as measured on this device."""

    rows: np.ndarray  # ascending sizes of a pass
    of_pass: np.ndarray  # the backbone and the head, at each of those sizes
    of_key: np.ndarray  # what each cached key that the rows see adds to that
    of_later_key: np.ndarray  # and what it adds again, if it lies after a guess's block
    of_guess: np.ndarray  # by policy: the programs and the host's work that each depth adds

    @classmethod
    def of(
        cls,
        passes: dict[int, float],
        guesses: Sequence[float],
        keys: Sequence[float] | float = 0,
        later_keys: Sequence[float] | float = 0,
    ) -> "Costs":
        of_guess = np.full(MAX_POLICIES, np.inf)
        of_guess[: len(guesses)] = guesses
        by_size = np.broadcast_arrays(list(passes), list(passes.values()), keys, later_keys)
        rising = np.maximum.accumulate(np.array(by_size, np.float64).clip(min=0), axis=1)
        # Past the last size, the time is taken to grow in proportion.
        rows, of_pass, of_key, of_later_key = np.append(rising, 2 * rising[:, -1:], axis=1)
        return cls(rows, of_pass, of_key, of_later_key, of_guess)


class Quotas:
    def __init__(self, slots: Slots) -> None:
        self.rates: Records[Rates] = slots.records(_RATES)
        self.forget_hits()
        self._lanes = slots.lanes
        self.costs = Costs.of({1: 1.0}, [])
        """Until they are measured, `auto` gives no guess."""

    def add(self, slot: int) -> None:
        self.rates[slot] = as_records(_RATES, Rates())[0]

    def forget_hits(self) -> None:
        self._by_policy = as_records(_RATES, *[Rates()] * MAX_POLICIES)

    def share(self, tables: RequestTables, real: Windows, budget: int) -> int:
        """Sets the `source`, `quota` and `lane` of each `real` window. Returns how many rows the
        windows after them may take, which is 0 if none may follow."""
        return _share(tables, real, self.rates, self._by_policy, self.costs, budget, self._lanes)

    def learn(
        self, tables: RequestTables, windows: Windows, taken: np.ndarray, offered: np.ndarray
    ) -> None:
        """Update the hit rates and paces. `offered` is by slot: the guesses made for this pass."""
        _learn(tables, windows, taken, offered, self.rates, self._by_policy)


@compiled
def peek_length(quota: int, pace: float) -> int:
    """How far past its known tokens a request gets in one step and then `quota` guessed ones."""
    return int((quota + 1) * pace + 0.5)


@compiled
def _learn(
    tables: RequestTables,
    windows: Windows,
    taken: np.ndarray,
    offered: np.ndarray,
    rates: Records[Rates],
    by_policy: Records[Rates],
) -> None:
    for usual in by_policy:
        usual.hits *= _POLICY_MEMORY
        usual.tries *= _POLICY_MEMORY
    for first, window in enumerate(windows):
        if window.depth or not taken[first]:
            continue
        steps, at = 1, tables.progress[window.slot]
        while (
            first + steps < len(windows) and windows[first + steps].depth and taken[first + steps]
        ):
            steps += 1
        own, usual = rates[window.slot], by_policy[window.policy]
        own.pace += (1 - _MEMORY) * ((at.known - window.known) / steps - own.pace)
        own.hits *= _MEMORY
        own.tries *= _MEMORY
        if window.source == Source.GUESSES:
            # A guess that found no rows counts as a miss too, unless the answer is over.
            missed = steps <= min(offered[window.slot], window.quota) and not at.ended
            for counts in (own, usual):
                counts.hits += steps - 1
                counts.tries += steps - 1 + missed


@compiled
def _hit_rate(own: Rates, usual: Rates) -> float:
    """With no recent tries a request goes by its policy's rate, so it gets another chance."""
    prior = (usual.hits + _PRIOR_TRIES * _USUAL_HIT_RATE) / (usual.tries + _PRIOR_TRIES)
    return (own.hits + _PRIOR_TRIES * prior) / (own.tries + _PRIOR_TRIES)


@compiled
def _seconds(costs: Costs, rows: float, added: float, keys: float, later_keys: float) -> float:
    """The time of a pass of `rows`, and `added` rows of guesses. Each row sees `keys` cached keys,
    of which `later_keys` come after its block."""
    seconds = _at_size(costs, costs.of_pass, rows + added)
    seconds += keys * _at_size(costs, costs.of_key, rows + added)
    return seconds + (later_keys * _at_size(costs, costs.of_later_key, added) if added else 0)


@compiled
def _at_size(costs: Costs, by_size: np.ndarray, rows: float) -> float:
    """Interpolated, and past the last size extrapolated."""
    above = 1
    while above < len(costs.rows) - 1 and costs.rows[above] < rows:
        above += 1
    low, high = by_size[above - 1], by_size[above]
    share = (rows - costs.rows[above - 1]) / (costs.rows[above] - costs.rows[above - 1])
    return low + max(0.0, share) * (high - low)


@compiled
def _usual_rows(tables: RequestTables, window: PassWindow, pace: float) -> float:
    """The rows of a usual step of the request: not a prefill, nor a canvas's first pass."""
    request = tables.requests[window.slot]
    if not request.bidirectional:
        return request.block + pace
    at, later = copy_of(tables.progress, window.slot), blank_windows(1)[0]
    geometry.advance(at, request, window)
    place(later, tables, window.slot, at)
    return later.rows


@compiled
def _drafts_asked(tables: RequestTables, slot: int) -> tuple[int, float]:
    """How many windows a left-to-right request can use after its real one, and their mean rows."""
    held, at = len(drafts.in_hand(tables, slot)), copy_of(tables.progress, slot)
    more, later = int(drafts.wants_more(tables.requests[slot], held)), blank_windows(2)
    drafts.place_drafting(later[0], tables, slot, at)
    drafts.move_past_one(at)
    place(later[1], tables, slot, at)
    return held + more, max(1, more * later[0].rows + held * later[1].rows) / max(1, held + more)


@compiled
def _share(
    tables: RequestTables,
    real: Windows,
    rates: Records[Rates],
    by_policy: Records[Rates],
    costs: Costs,
    budget: int,
    lanes: int,
) -> int:
    asked, rows = np.zeros(len(real), np.int64), np.zeros(len(real))
    hit_rates, bystanders = np.zeros(len(real)), 0
    for index, window in enumerate(real):
        request, at = tables.requests[window.slot], tables.progress[window.slot]
        budget -= window.rows
        rows[index] = _usual_rows(tables, window, rates[window.slot].pace)
        if window.kind == Kind.WRITE or at.under_repair:
            pass
        elif at.in_order:
            asked[index], rows[index] = _drafts_asked(tables, window.slot)
        elif request.lookahead == AUTO:
            hit_rates[index] = _hit_rate(rates[window.slot], by_policy[request.policy])
        else:
            asked[index] = request.lookahead
        bystanders += not asked[index]

    allowed = np.zeros(len(real), np.int64)
    most_rows = min(budget, _ROWS_BESIDE_OTHERS) if bystanders else budget
    used = _in_turns(allowed, asked, rows, most_rows, lanes)
    for count in allowed:
        lanes -= int(count) + (1 if count else 0)
    paying = _by_gain(tables, real, rates, allowed, hit_rates, rows, costs, budget - used, lanes)
    if not allowed.any():
        return 0

    lane = 0
    for index, window in enumerate(real):
        window.quota = allowed[index]
        if window.quota and tables.progress[window.slot].in_order:
            window.source = Source.DRAFTS
        elif window.quota:
            window.source, window.lane = Source.GUESSES, lane
            lane += window.quota + 1
    # Peeks are only estimated above, so they may take any row that is left.
    return budget if paying else most_rows


@compiled
def _in_turns(
    allowed: np.ndarray, asked: np.ndarray, rows: np.ndarray, budget: int, lanes: int
) -> float:
    """Give each request one more of what it `asked`, in turn. Returns the rows that this takes."""
    used = 0.0
    for depth in range(asked.max()):
        for index in range(len(asked)):
            needed = 1 if depth else 2  # the real window takes a lane too
            fits = used + rows[index] <= budget and needed <= lanes
            if allowed[index] == depth < asked[index] and fits:
                allowed[index] += 1
                used, lanes = used + rows[index], lanes - needed
    return used


@compiled
def _by_gain(
    tables: RequestTables,
    real: Windows,
    rates: Records[Rates],
    allowed: np.ndarray,
    hit_rates: np.ndarray,
    rows: np.ndarray,
    costs: Costs,
    budget: float,
    lanes: int,
) -> bool:
    """Add to `allowed` the `auto` guesses that give the most steps a second. Returns whether it
    added any. A guess gains a step only if it and all those before it hit."""
    trial, depths, gains = allowed.copy(), np.zeros(MAX_POLICIES, np.int64), hit_rates.copy()
    steps, plain_rows = float(len(real)), (rows * (1 + allowed)).sum()
    added_rows = guessing = 0.0
    keys = later_keys = 0.0
    for window in real:
        keys += window.sub_start / len(real)
        later_keys += max(window.visible_end - window.sub_end, 0) / len(real)
    seen = keys + later_keys, later_keys
    best, found = _LEAST_GAIN * steps / _seconds(costs, plain_rows, 0.0, *seen), False
    while True:
        index = int((gains / rows).argmax())
        window, depth = real[index], trial[index] + 1
        request, pace = tables.requests[window.slot], rates[window.slot].pace
        added_rows += rows[index] + _peeking_rows(request, depth, pace)
        added_rows -= _peeking_rows(request, depth - 1, pace)
        lanes -= 1 if depth > 1 else 2
        if not gains[index] or added_rows > budget or lanes < 0:
            return found
        if depth > depths[request.policy]:
            depths[request.policy] = depth
            guessing += costs.of_guess[request.policy]
        trial[index] = depth
        steps += gains[index]
        gains[index] *= hit_rates[index] * (depth < MAX_GUESSES)
        seconds = _seconds(costs, plain_rows, added_rows, *seen) + guessing
        if steps / seconds > best:
            best, found = steps / seconds, True
            copy(trial, allowed)
        # No later guess gains more per row than the best one left. Stop if that cannot pay.
        row_cost = _seconds(costs, plain_rows, added_rows + 1, *seen) + guessing - seconds
        if (gains / rows).max() < best * row_cost:
            return found


@compiled
def _peeking_rows(request: Request, quota: int, pace: float) -> float:
    """An estimate of the rows that a real window and its `quota` guesses add by peeking."""
    if request.bidirectional or not quota:
        return 0.0
    beyond = peek_length(quota, pace) - request.block / 2
    return (quota + 1) * min(max(0.0, beyond), geometry.PEEK // request.block * request.block)
