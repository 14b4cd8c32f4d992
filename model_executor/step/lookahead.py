"""Fill a pass's spare rows with the windows that each request will probably need next.

A *guess* is what the policy made of stale predictions at the end of the last pass. A *draft* is one
token of a left-to-right request. Either is the assumed outcome of one window, from which the next
follows as a real one would. No token can change: a window counts only if its assumption held.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from vllm_dllm.model_executor.compiled import compiled, copy_row
from vllm_dllm.model_executor.step import blocks, drafts, quotas, texts
from vllm_dllm.model_executor.step.slots import Slots
from vllm_dllm.model_executor.step.step import PLANES, Outcome, Step
from vllm_dllm.model_executor.step.windows import WINDOW, Cursors, next_windows, place
from vllm_dllm.scheduler import geometry
from vllm_dllm.scheduler.geometry import Kind
from vllm_dllm.scheduler.limits import AHEAD

# One record for each row of the table of blocks. A slot's has the `first_row` and the `count` of
# its guesses in that table. A lane's has the `sub_start` of the guess that it holds.
GUESS = np.dtype([(name, np.int64) for name in ("first_row", "count", "sub_start")])
_NO_LIMIT = 1 << 40


class Lookahead:
    def __init__(self, cursors: Cursors, slots: Slots, table: np.ndarray) -> None:
        """`table` holds the open blocks: each slot's, and then each lane's guess."""
        self._cursors, self._slots, self._table = cursors, slots, table
        self._guesses = np.zeros(len(table), GUESS)
        self.quotas = quotas.Quotas(slots)

    def forget(self, slots: np.ndarray | int) -> None:
        self._guesses["count"][slots] = 0

    def extend(self, real: np.ndarray, capacities: np.ndarray, budget: int) -> np.ndarray:
        """The `real` windows, each followed by those of its guesses or drafts. `capacities` holds
        the positions of KV cache that each request has."""
        allowed, rows = self.quotas.share(self._cursors, real, budget)
        if not rows:
            return real
        paces, tables = self.quotas.records["pace"], (self._cursors, self._table, self._guesses)
        return _extend(*tables, real, allowed, paces, capacities, rows, True)

    def take_in(self, step: Step, outcome: Outcome, made: Iterable[tuple[np.ndarray, ...]]) -> None:
        """`made` holds the members and the result of each launch that guessed, depth by depth."""
        self.quotas.learn(self._cursors, step.records, outcome, self._guesses["count"])
        # A request that sat this pass out loses its guesses too, since others have its lanes now.
        self._guesses["count"] = 0
        for members, result in made:
            _store(self._table, self._guesses, step.records, members, result, self._slots.spare)

    def billed_rows(self, windows: np.ndarray, taken: np.ndarray) -> np.ndarray:
        """[windows]: all their rows but those that the engine tried unasked, and in vain."""
        return _billed_rows(self._cursors.requests, windows, taken)

    def assumed_tokens(self, slot: int) -> list[int]:
        """All the tokens that the request's next pass could assume, for its grammar to approve."""
        real, limits = next_windows(self._cursors, np.array([slot])), np.array([_NO_LIMIT])
        in_order = self._cursors.progress[slot]["in_order"]
        real["quota"] = 0 if in_order else self._guesses[slot]["count"]
        tables = self._cursors, self._table, self._guesses
        paces = self.quotas.records["pace"]
        windows = _extend(*tables, real, np.array([AHEAD]), paces, limits, _NO_LIMIT, False)
        return self._cursors.history[slot, real[0]["known"] : windows[-1]["known"]].tolist()


@compiled
def _billed_rows(requests: np.ndarray, windows: np.ndarray, taken: np.ndarray) -> np.ndarray:
    rows = np.zeros(len(windows), np.int64)
    for index, window in enumerate(windows):
        request = requests[window.slot]
        if request.lookahead > 0 if window.quota else request.predicted:
            rows[index] = window.rows
        elif taken[index] or not window.depth:
            rows[index] = window.rows - max(window.peek_end - window.end, 0)
    return rows


@compiled
def _store(
    table: np.ndarray,
    guesses: np.ndarray,
    windows: np.ndarray,
    members: np.ndarray,
    result: np.ndarray,
    spare: int,
) -> None:
    """The last plane of `result` holds where each guessed block starts, or NONE if the step had
    no prediction to go by."""
    for member, index in enumerate(members):
        own = guesses[windows[index].slot]
        # The lanes' rows follow the spare row, and a request's first lane is its real window's.
        own.first_row = spare + 2 + windows[index].lane
        row = own.first_row + own.count
        own.count += 1
        guesses[row].sub_start = result[PLANES, member, 0]
        for plane in range(PLANES):
            copy_row(result, (plane, member), table, (row, plane), result.shape[2])


@compiled
def _extend(
    cursors: Cursors,
    table: np.ndarray,
    guesses: np.ndarray,
    real: np.ndarray,
    allowed: np.ndarray,
    paces: np.ndarray,
    capacities: np.ndarray,
    spare_rows: int,
    needs_approval: bool,
) -> np.ndarray:
    """Each real window gets at most its `allowed` count of windows after it."""
    windows, count = np.zeros(len(real) + allowed.sum(), WINDOW), 0
    for index, first in enumerate(real):
        slot, request = first.slot, cursors.requests[first.slot]
        at = cursors.progress[slot : slot + 1].copy()[0]
        limit = at.approved_end if needs_approval and request.constrained else _NO_LIMIT
        held = cursors.history[slot, :0]
        if at.in_order:
            held = drafts.in_hand(cursors, slot, at.known)
        windows[count] = first
        last = windows[count]
        count += 1
        spare_rows -= _peek(last, cursors, paces[slot], spare_rows)
        for depth in range(1, allowed[index] + 1):
            row = guesses[slot].first_row + depth - 1
            if not first.quota:
                if depth > len(held):
                    if drafts.wants_more(request, len(held)):
                        spare_rows -= _draft_after(windows[count:], last, request, spare_rows)
                        count += windows[count].rows > 0
                    break
                if not _assume_draft(cursors, at, last, held[depth - 1]):
                    break
            elif depth <= guesses[slot].count and guesses[row].sub_start == last.sub_start:
                blocks.follow(cursors, at, last, table[row])
                if at.ended or at.in_order:
                    break
            else:
                break
            window = windows[count]
            _place_after(window, first, cursors, at, depth, row)
            fits = _has_pages(window, first, request, capacities[first.request])
            if not fits or window.rows > spare_rows or window.known > max(limit, first.known):
                windows[count : count + 1] = np.zeros(1, WINDOW)
                break
            # This guess stores the real block's final keys, so the real window must not write them.
            if window.store_end > first.store_end:
                windows[count - depth].scratch = True
            spare_rows -= window.rows
            spare_rows -= _peek(window, cursors, paces[slot], spare_rows)
            last, count = window, count + 1
    return windows[:count]


@compiled
def _assume_draft(cursors: Cursors, at: Any, window: Any, token: int) -> bool:
    """Move `at` past `token`, as if it were final. Returns whether the answer would go on."""
    cursors.history[window.slot, at.known] = token
    at.kept, at.known, at.steps_taken = at.known, at.known + 1, at.steps_taken + 1
    has_room = at.known < cursors.requests[window.slot].answer_end
    return has_room and not cursors.ends_at[window.slot, token]


@compiled
def _draft_after(blank: np.ndarray, last: Any, request: Any, spare_rows: int) -> int:
    """Make the first of `blank` a DRAFT window, if that fits. Returns its rows."""
    window = blank[0]
    geometry.place_draft(window, request, last.known)
    window.request, window.slot, window.state_row = last.request, last.slot, last.slot
    window.step, window.depth, window.rows = last.step, last.depth + 1, geometry.count_rows(window)
    is_near = window.sub_start - (last.sub_start - last.depth) <= AHEAD
    if window.rows > spare_rows or window.sub_end <= window.sub_start or not is_near:
        blank[:1] = np.zeros(1, WINDOW)
    return blank[0].rows


@compiled
def _place_after(window: Any, first: Any, cursors: Cursors, at: Any, depth: int, row: int) -> None:
    place(window, cursors, at, first.request, first.slot)
    window.depth, window.quota, window.scratch = depth, first.quota, True
    if first.quota:
        window.state_row, window.lane = row, first.lane + depth


@compiled
def _has_pages(window: Any, first: Any, request: Any, capacity: int) -> bool:
    """Whether a guess's `window` is near enough to the real one, `first`, and has its pages.

    Under overlap the next pass's pages are granted before this one ends. So a guess in a later
    block needs those of the block after it too, or the request would sit out a pass if the guess
    were right.
    """
    if window.sub_start - first.sub_start > AHEAD:
        return False
    if window.block_start == first.block_start:
        return True
    if request.keeps_prefix:  # the first step of a canvas's block rewrites the whole cache
        return False
    return min(window.canvas_end + request.block, request.end) + request.suffix_length <= capacity


@compiled
def _peek(window: Any, cursors: Cursors, pace: float, spare_rows: int) -> int:
    """Extend `window` to predict the positions that the next guesses will reach. Returns the rows
    that this adds."""
    request, rows = cursors.requests[window.slot], window.rows
    if not window.quota or window.kind != Kind.DENOISE:
        return 0
    if request.predicted and len(texts.continuation(cursors, window.slot, window.known)):
        return 0  # the guesses will go by the request's predicted text
    geometry.peek(window, request, quotas.peek_length(window.quota, pace) + window.known)
    if geometry.count_rows(window) - rows > spare_rows:
        window.peek_end = 0
    window.rows = geometry.count_rows(window)
    window.scratch |= window.rows > rows
    return window.rows - rows
