"""What the policies' programs need to know of a pass, worked out on the host."""

from dataclasses import dataclass, fields
from functools import cache, cached_property
from typing import Any, Generic

import numpy as np

from vllm_dllm.model_executor.compiled import compiled, copy, copy_row
from vllm_dllm.model_executor.step import texts
from vllm_dllm.model_executor.step.head import Head
from vllm_dllm.model_executor.step.planes import ASSUMED, BLOCK, LINK, open_position
from vllm_dllm.model_executor.step.records import Records, as_records, copy_of, record_type
from vllm_dllm.model_executor.step.slots import Slots
from vllm_dllm.model_executor.step.step import FIRST_READ, UNREAD, Reads, Step
from vllm_dllm.model_executor.step.tables import Request, RequestTables, next_open
from vllm_dllm.model_executor.step.windows import (
    PassWindow,
    Source,
    Windows,
    blank_windows,
    length,
    place,
)
from vllm_dllm.scheduler.geometry import NONE, ZERO, Kind, N
from vllm_dllm.scheduler.limits import AHEAD, MAX_GUESSES

FIRST_TOKEN_ENTRY = -1
"""In a forecast, this less a token stands for a prediction of that token which leaves no doubt."""
FIRST_FIXED_ENTRY = -(1 << 32)
"""The same for a token of fixed text."""


@dataclass
class BlockShape(Generic[N]):
    """As in the policies' `Block`. On the device, every field is [windows, 1]."""

    start: N = ZERO
    length: N = ZERO
    filled_before: N = ZERO
    canvas_length: N = ZERO
    next_token: N = ZERO  # 1 on a NEXT_TOKEN window, whose token the policy does not choose

    def shape(self) -> dict[str, N]:
        return {field.name: getattr(self, field.name) for field in fields(BlockShape)}


@dataclass
class Header(BlockShape[N]):
    """What a program knows of each window."""

    target: N = ZERO  # the row of the policy's state that takes the new state
    target_lane: N = ZERO  # `first_lane`, to write to
    lane: N = ZERO  # the window's own
    first_lane: N = ZERO  # its request's
    slot: N = ZERO
    state_row: N = ZERO  # the row of the policy's state that the window was planned from
    step: N = ZERO
    depth: N = ZERO
    last_depth: N = ZERO  # on a real window: the depth of its request's last one
    upcoming: N = ZERO  # its block's index among the request's `Upcoming` blocks
    greedy: N = ZERO
    seed: N = ZERO
    refresh_below: N = ZERO  # the bits of a float, which is 0 unless the window reads stale keys
    fresh: N = ZERO


@dataclass
class Upcoming(BlockShape[N]):
    """A block that a request will come to, whatever its tokens. A guess that finishes one block
    starts the next from this. The first is the request's open block."""

    first_mask: N = ZERO
    offset: N = ZERO  # of its start in a forecast


_HEADER, _UPCOMING = record_type(Header), record_type(Upcoming)
HEADER_FIELDS, UPCOMING_FIELDS = len(fields(Header)), len(fields(Upcoming))
_MOST_UPCOMING = 2 * MAX_GUESSES + 1  # each true step, and each guessed one, may end a block


def horizon(width: int) -> int:
    """Positions in a forecast, from the real block's start."""
    return width + 2 * AHEAD


class PassPlan:
    """Each part is worked out for all the windows of `step`, when a program first needs it."""

    def __init__(self, step: Step, tables: RequestTables, head: Head) -> None:
        self.step, self._tables = step, tables
        self.headers = _headers(step.records, tables.requests, head.greedy, head.seeds)

    @cached_property
    def forecasts(self) -> np.ndarray:
        """[windows, horizon]"""
        step = self.step
        return _forecasts(self._tables, step.records, step.reads, horizon(step.planes.shape[2]))

    @cached_property
    def upcoming(self) -> np.ndarray:
        """[windows, all the fields of its `Upcoming` blocks]"""
        records = self.step.records
        return _upcoming(self._tables, records).view(np.int64).reshape(len(records), -1)


def padding(slots: Slots) -> Records[Header]:
    """One header with the spare rows that padding writes to. Its other fields are 0."""
    spares = Header(target=slots.spare, target_lane=slots.spare_lane, lane=slots.spare_lane)
    return as_records(_HEADER, spares)


def idle_header(slots: Slots, width: int) -> Records[Header]:
    headers = padding(slots)
    header = headers[0]
    header.slot = header.state_row = slots.spare
    header.first_lane, header.greedy, header.fresh = slots.spare_lane, True, True
    header.length = header.canvas_length = width
    return headers


def idle_planes(width: int, spare_input_row: int) -> np.ndarray:
    planes = np.zeros((ASSUMED[-1] + 1, 1, width), np.int32)
    planes[list(BLOCK)] = np.reshape(open_position(0), (-1, 1, 1))
    planes[LINK.input_row] = spare_input_row
    return planes


@cache
def idle_forecasts(width: int) -> np.ndarray:
    return np.full((1, horizon(width)), UNREAD)


@cache
def idle_upcoming(width: int) -> np.ndarray:
    blocks = [Upcoming(length=width, canvas_length=width)] * _MOST_UPCOMING
    return as_records(_UPCOMING, *blocks).view(np.int64)[None]


@compiled
def pack(
    members: np.ndarray,
    count: int,
    width: int,
    headers: Records[Header],
    planes: np.ndarray,
    wanted: np.ndarray,
    extra: np.ndarray,
    extra_width: int,
    options: np.ndarray,
    spares: np.ndarray,
) -> np.ndarray:
    """One launch's plan: [wanted, count, width] of `planes`, [fields, count] of `headers`, and a
    row each of `options` and of `extra`. Padding repeats the members, but takes the fields that
    `spares` has."""
    first_header = len(wanted) * count * width
    first_option = first_header + HEADER_FIELDS * count
    first_extra = first_option + count * options.shape[1]
    plan, numbers = np.empty(first_extra + count * extra_width, np.int64), headers.view(np.int64)
    packed = plan[:first_header].reshape(len(wanted), count, width)
    for member in range(count):
        index = members[member % len(members)]
        for at, plane in enumerate(wanted):
            copy_row(planes, (plane, index), packed, (at, member), width)
        for field in range(HEADER_FIELDS):
            is_spare = member >= len(members) and spares[field]
            value = spares[field] if is_spare else numbers[index * HEADER_FIELDS + field]
            plan[first_header + field * count + member] = value
        copy(options[headers[index].slot], plan[first_option + member * options.shape[1] :])
        if extra_width:
            copy(extra[index, :extra_width], plan[first_extra + member * extra_width :])
    return plan


@compiled
def _set_shape(shape: BlockShape, window: PassWindow) -> None:
    shape.start, shape.length = window.sub_start, length(window)
    shape.filled_before = window.sub_start - window.canvas_start
    shape.canvas_length = window.canvas_end - window.canvas_start
    shape.next_token = window.kind == Kind.NEXT_TOKEN


@compiled
def _headers(
    windows: Windows, requests: Records[Request], greedy: np.ndarray, seeds: np.ndarray
) -> Records[Header]:
    blank: Any = np.zeros(len(windows), _HEADER)
    headers: Records[Header] = blank
    for index, window in enumerate(windows):
        header, slot, depth = headers[index], window.slot, window.depth
        _set_shape(header, window)
        header.target = header.slot = slot
        header.target_lane = header.first_lane = window.lane - depth
        header.lane, header.state_row = window.lane, window.state_row
        header.step, header.depth, header.fresh = window.step, depth, window.fresh
        header.last_depth = headers[index - depth].last_depth = depth
        header.upcoming = headers[index - 1].upcoming + window.fresh if depth else 0
        header.greedy, header.seed = greedy[slot], seeds[slot]
        refresh_below: Any = np.float64(requests[slot].refresh_below * window.stale)
        header.refresh_below = refresh_below.view(np.int64)
    return headers


@compiled
def headers_to_guess(headers: Records[Header], depth: int, first_lane_row: int) -> Records[Header]:
    """Each guess reads the state that the one before it left, and writes to its own lane's row."""
    headers = headers.copy()
    for header in headers:
        header.target = first_lane_row + header.lane + depth
        header.state_row = header.target - 1 if depth > 1 else header.slot
        header.step += depth
        header.depth = depth
    return headers


@compiled
def _forecasts(tables: RequestTables, windows: Windows, reads: Reads, size: int) -> np.ndarray:
    """[windows, positions]: for a guess that goes by a window, the entry of `Head.predictions` with
    each position's best prediction.

    That is the window's own, or else an earlier window's, or else a token of the expected text.
    Fixed text stands as it is.
    """
    forecasts, read = np.full((len(windows), size), UNREAD), 0
    for index, window in enumerate(windows):
        real, own = windows[index - window.depth], forecasts[index]
        is_chained = window.source == Source.GUESSES
        if is_chained and window.depth:
            copy(forecasts[index - 1], own)
        elif is_chained and tables.requests[window.slot].expected_length:
            text = tables.history[window.slot, : window.known]
            for ahead, token in enumerate(texts.continuation(tables, window.slot, text)):
                own[window.known - window.sub_start + ahead] = FIRST_TOKEN_ENTRY - token
        while read < len(reads.window) and reads.window[read] == index:
            if is_chained:
                own[window.sub_start - real.sub_start + reads.column[read]] = FIRST_READ + read
            read += 1
        request = tables.requests[window.slot]
        if is_chained and request.fixed_length:
            for position in range(real.sub_start, min(real.sub_start + size, request.answer_end)):
                if tables.is_fixed[window.slot, position]:
                    token = tables.history[window.slot, position]
                    own[position - real.sub_start] = FIRST_FIXED_ENTRY - token
    return forecasts


@compiled
def _upcoming(tables: RequestTables, windows: Windows) -> Records[Upcoming]:
    blank: Any = np.zeros(len(windows) * _MOST_UPCOMING, _UPCOMING)
    upcoming: Records[Upcoming] = blank
    for index, real in enumerate(windows):
        if real.depth or real.source != Source.GUESSES:
            continue
        at, window = copy_of(tables.progress, real.slot), real
        for block in upcoming[index * _MOST_UPCOMING :][: 2 * real.quota + 1]:
            _set_shape(block, window)
            block.first_mask = window.known - window.sub_start
            block.offset = window.sub_start - real.sub_start
            at.known, at.stepped_sub_block = next_open(tables, real.slot, window.sub_end), NONE
            if at.known < tables.requests[real.slot].answer_end:
                window = blank_windows(1)[0]
                place(window, tables, real.slot, at)
    return upcoming
