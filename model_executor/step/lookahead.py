"""Fill a pass's spare rows with the windows that each request will probably need next.

Each such window assumes the outcome of the one before it, which comes from its request's `Source`.
It then follows from that outcome as a real window would. No token can change: a window counts only
if its assumption held.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from vllm_dllm.model_executor.compiled import compiled, copy, copy_row
from vllm_dllm.model_executor.step import blocks, drafts, quotas, texts
from vllm_dllm.model_executor.step.planes import BLOCK_PLANES
from vllm_dllm.model_executor.step.records import Records, copy_of
from vllm_dllm.model_executor.step.slots import Slots
from vllm_dllm.model_executor.step.step import Outcome, Step
from vllm_dllm.model_executor.step.tables import Request, RequestProgress, RequestTables
from vllm_dllm.model_executor.step.text_index import LONGEST_MATCH
from vllm_dllm.model_executor.step.windows import (
    PassWindow,
    Source,
    Windows,
    blank_windows,
    for_python,
    next_windows,
    place,
    text_of,
)
from vllm_dllm.scheduler import geometry
from vllm_dllm.scheduler.geometry import Kind
from vllm_dllm.scheduler.limits import AHEAD

_NO_LIMIT = 1 << 40


class Guesses(NamedTuple):
    """What the last pass guessed, for the next one to assume."""

    blocks: np.ndarray  # the table of open blocks, where each lane's row holds a guess
    starts: np.ndarray  # by row of that table: where its block starts
    first_rows: np.ndarray  # by slot
    counts: np.ndarray  # by slot


class Lookahead:
    def __init__(self, tables: RequestTables, slots: Slots, open_blocks: np.ndarray) -> None:
        self._tables, self._slots = tables, slots
        self._guesses = Guesses(open_blocks, *np.zeros((3, len(open_blocks)), np.int64))
        self.quotas = quotas.Quotas(slots)

    def forget(self, slots: np.ndarray | int) -> None:
        self._guesses.counts[slots] = 0

    def extend(self, real: Windows, capacities: np.ndarray, budget: int) -> Windows:
        """The `real` windows, each followed by those of its guesses or drafts. `capacities` holds
        the positions of KV cache that each request has."""
        if not (rows := self.quotas.share(self._tables, real, budget)):
            return real
        return _extend(self._tables, self._guesses, self.quotas.rates, real, capacities, rows, True)

    def take_in(self, step: Step, outcome: Outcome, made: Iterable[tuple[np.ndarray, ...]]) -> None:
        """`made` holds the members and the result of each launch that guessed, depth by depth."""
        guesses = self._guesses
        self.quotas.learn(self._tables, step.records, outcome.taken, guesses.counts)
        # A request that sat this pass out loses its guesses too, since others have its lanes now.
        guesses.counts.fill(0)
        for members, result in made:
            _store(guesses, step.records, members, result, self._slots.first_lane_row)

    def billed_rows(self, windows: Windows, taken: np.ndarray) -> np.ndarray:
        """[windows]: all their rows but those that the engine tried unasked, and in vain."""
        return _billed_rows(self._tables.requests, windows, taken)

    def to_approve(self, slots: np.ndarray) -> dict[int, list[int]]:
        """By index in `slots`, for each request with a grammar: all that its next pass could
        assume."""
        constrained = _constrained(self._tables.requests, slots).tolist()
        return {index: self.assumable(slots[index]) for index in constrained}

    def assumable(self, slot: int) -> list[int]:
        tables, guesses, pages = self._tables, self._guesses, np.array([_NO_LIMIT])
        real = for_python(next_windows(tables, np.array([slot])))
        real[0].source = Source.DRAFTS if tables.progress[slot].in_order else Source.GUESSES
        real[0].quota = AHEAD
        windows = _extend(tables, guesses, self.quotas.rates, real, pages, _NO_LIMIT, False)
        return tables.assumed[slot, real[0].known : for_python(windows)[-1].known].tolist()


@compiled
def _constrained(requests: Records[Request], slots: np.ndarray) -> np.ndarray:
    indices, count = np.empty_like(slots), 0
    for index, slot in enumerate(slots):
        indices[count] = index
        count += requests[slot].constrained
    return indices[:count]


@compiled
def _billed_rows(requests: Records[Request], windows: Windows, taken: np.ndarray) -> np.ndarray:
    rows = np.zeros(len(windows), np.int64)
    for index, window in enumerate(windows):
        request = requests[window.slot]
        if request.lookahead > 0 if window.source == Source.GUESSES else request.expected_length:
            rows[index] = window.rows
        elif taken[index] or not window.depth:
            rows[index] = window.rows - max(window.peek_end - window.end, 0)
    return rows


@compiled
def _store(
    guesses: Guesses, windows: Windows, members: np.ndarray, result: np.ndarray, first_lane_row: int
) -> None:
    """The last plane of `result` holds where each guessed block starts, or NONE if the step had
    no prediction to go by."""
    for member, index in enumerate(members):
        real = windows[index]
        guesses.first_rows[real.slot] = first_lane_row + real.lane + 1  # after the real one's lane
        row = guesses.first_rows[real.slot] + guesses.counts[real.slot]
        guesses.counts[real.slot] += 1
        guesses.starts[row] = result[BLOCK_PLANES, member, 0]
        for plane in range(BLOCK_PLANES):
            copy_row(result, (plane, member), guesses.blocks, (row, plane), result.shape[2])


@compiled
def _extend(
    tables: RequestTables,
    guesses: Guesses,
    rates: Records[quotas.Rates],
    real: Windows,
    capacities: np.ndarray,
    spare_rows: int,
    needs_approval: bool,
) -> Windows:
    most = 0
    for first in real:
        most += 1 + first.quota
    windows, count = blank_windows(most + 1), 0  # the last stays blank, to wipe others with
    for index in range(len(real)):
        windows[count] = real[index]
        first = last = windows[count]
        count += 1
        if first.source == Source.NONE:
            continue
        slot, request, pace = first.slot, tables.requests[first.slot], rates[first.slot].pace
        at, held = copy_of(tables.progress, slot), drafts.in_hand(tables, slot)
        approved_end = at.approved_end if needs_approval and request.constrained else _NO_LIMIT
        _copy_history(tables, first)
        spare_rows -= _peek(first, tables, pace, spare_rows)
        while last.depth < first.quota and last.kind != Kind.DRAFTING:
            window = windows[count]
            if first.source == Source.GUESSES:
                fits = _after_guess(window, last, tables, at, guesses)
            else:
                fits = _after_draft(window, last, tables, at, held)
            fits = fits and window.known <= max(approved_end, first.known)
            fits = fits and _has_pages(window, first, request, capacities[first.request])
            if not fits or window.rows > spare_rows:
                windows[count] = windows[most]
                break
            window.request, window.source, window.quota = first.request, first.source, first.quota
            window.depth, window.scratch = last.depth + 1, True
            # This guess stores the real block's final keys, so the real window must not write them.
            if window.store_end > first.store_end and window.kind != Kind.DRAFTING:
                first.scratch = True
            spare_rows -= window.rows
            spare_rows -= _peek(window, tables, pace, spare_rows)
            last, count = window, count + 1
    return windows[:count]


@compiled
def _copy_history(tables: RequestTables, real: PassWindow) -> None:
    """Give `assumed` all that a later window reads, or that a match with a text looks back at."""
    start = max(0, min(real.start, real.sub_start) - LONGEST_MATCH)
    copy(tables.history[real.slot, start : geometry.reach(real)], tables.assumed[real.slot, start:])


@compiled
def _after_guess(
    window: PassWindow,
    last: PassWindow,
    tables: RequestTables,
    at: RequestProgress,
    guesses: Guesses,
) -> bool:
    """Move `at` past the guessed outcome of `last`, and place `window` there. Returns whether there
    is such a window."""
    slot = last.slot
    row = guesses.first_rows[slot] + last.depth
    if last.depth >= guesses.counts[slot] or guesses.starts[row] != last.sub_start:
        return False
    blocks.follow(tables, at, last, guesses.blocks[row], tables.assumed[slot])
    if at.ended or at.in_order:
        return False
    place(window, tables, slot, at)
    window.state_row, window.lane = row, last.lane + 1
    return True


@compiled
def _after_draft(
    window: PassWindow,
    last: PassWindow,
    tables: RequestTables,
    at: RequestProgress,
    held: np.ndarray,
) -> bool:
    """The same for the next of the `held` drafts. After all of them, `window` may draft more."""
    slot, request = last.slot, tables.requests[last.slot]
    if last.depth == len(held):
        drafts.place_drafting(window, tables, slot, at)
        return drafts.wants_more(request, len(held)) and window.sub_end > window.sub_start
    tables.assumed[slot, at.known] = token = held[last.depth]
    drafts.move_past_one(at)
    if at.known >= request.answer_end or tables.ends_at[slot, token]:
        return False
    if tables.is_fixed[slot, at.known]:  # the real step will go on past that text
        return False
    place(window, tables, slot, at)
    return True


@compiled
def _has_pages(window: PassWindow, first: PassWindow, request: Request, capacity: int) -> bool:
    """Whether `window` is near enough to the real one, `first`, and has its pages.

    Under overlap the next pass's pages are granted before this one ends. So a guess in a later
    block needs those of the block after it too, or the request would sit out a pass if the guess
    were right.
    """
    if window.sub_start - first.sub_start > AHEAD:
        return False
    if window.block_start == first.block_start or window.kind == Kind.DRAFTING:
        return True
    if request.keeps_prefix:  # the first step of a canvas's block rewrites the whole cache
        return False
    return min(window.canvas_end + request.block, request.end) + request.suffix_length <= capacity


@compiled
def _peek(window: PassWindow, tables: RequestTables, pace: float, spare_rows: int) -> int:
    """Extend `window` to predict the positions that the next guesses will reach. Returns the rows
    that this adds."""
    request, rows = tables.requests[window.slot], window.rows
    if window.source != Source.GUESSES or window.kind != Kind.DENOISE:
        return 0
    text = text_of(window, tables.history, tables.assumed)[: window.known]
    if request.expected_length and len(texts.continuation(tables, window.slot, text)):
        return 0  # the guesses will go by the expected text
    geometry.peek(window, request, quotas.peek_length(window.quota, pace) + window.known)
    if geometry.count_rows(window) - rows > spare_rows:
        window.peek_end = 0
    window.rows = geometry.count_rows(window)
    window.scratch |= window.rows > rows
    return window.rows - rows
