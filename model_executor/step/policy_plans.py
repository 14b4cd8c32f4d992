"""What the policies' programs need to know of a pass, worked out on the host."""

from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from vllm_dllm.model_executor.compiled import compiled, copy, copy_row
from vllm_dllm.model_executor.step import texts
from vllm_dllm.model_executor.step.head import Head
from vllm_dllm.model_executor.step.slots import Slots
from vllm_dllm.model_executor.step.step import (
    ANSWER,
    ASSUMED,
    FIRST_READ,
    INPUT_ROW,
    MASKED,
    PLANES,
    Reads,
    Step,
)
from vllm_dllm.model_executor.step.windows import WINDOW, Cursors, length, place
from vllm_dllm.scheduler.geometry import Kind
from vllm_dllm.scheduler.limits import AHEAD, MAX_GUESSES

T = TypeVar("T", int, Tensor)


class Header(NamedTuple):
    """What a program knows of each window. Every field is [windows, 1].

    The first three say where to write. For padding they point at spare rows.
    """

    target: Tensor  # the row of the policy's state that takes the new state
    target_lane: Tensor  # `first_lane`, to write to
    lane: Tensor  # the window's own
    first_lane: Tensor  # its request's
    slot: Tensor
    state_row: Tensor  # the row of the policy's state that the window was planned from
    step: Tensor
    depth: Tensor
    last_depth: Tensor  # on a real window: the depth of its request's last one
    upcoming: Tensor  # its block's index among the request's `Upcoming` blocks
    greedy: Tensor
    seed: Tensor
    refresh_below: Tensor  # the bits of a float, which is 0 unless the window reads stale keys
    fresh: Tensor
    start: Tensor
    length: Tensor
    filled_before: Tensor
    canvas_length: Tensor
    opens: Tensor  # 1 on a NEXT_TOKEN window, whose token the policy does not choose


class Upcoming(NamedTuple):
    """The shape of a block that a request will come to, whatever its tokens. A guess that finishes
    one block starts the next from this. The first is the request's open block."""

    start: Tensor
    length: Tensor
    filled_before: Tensor
    canvas_length: Tensor
    opens: Tensor
    first_mask: Tensor
    offset: Tensor  # of its start in a forecast

    def of_header(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in Header._fields[-_SHAPE_FIELDS:]}


_HEADER_FIELDS, _UPCOMING_FIELDS, _SHAPE_FIELDS = len(Header._fields), len(Upcoming._fields), 5
_UPCOMING = 2 * MAX_GUESSES + 1  # each true step of a pass, and each guessed one, may end a block
UPCOMING_SIZE = _UPCOMING * _UPCOMING_FIELDS
_TARGET, _TARGET_LANE, _LANE, _FIRST_LANE, SLOT, _STATE_ROW, _STEP, _DEPTH, _LAST_DEPTH = range(9)


def horizon(width: int) -> int:
    """Positions in a forecast, from the real block's start."""
    return width + 2 * AHEAD


def certain(tokens: T) -> T:
    """Converts either way between a certain token and its negative place in a forecast."""
    return -1 - tokens


class PassPlan:
    """Each part is worked out for all the windows of `step`, when a program first needs it."""

    def __init__(self, step: Step, cursors: Cursors, head: Head) -> None:
        self.step, self._cursors, self._spare = step, cursors, len(cursors.progress) - 1
        self.headers = _headers(step.records, cursors.requests, head.greedy, head.seeds)

    @cached_property
    def forecasts(self) -> np.ndarray:
        """[windows, horizon]"""
        step = self.step
        return _forecasts(self._cursors, step.records, step.reads, horizon(step.planes.shape[2]))

    @cached_property
    def upcoming(self) -> np.ndarray:
        """[windows, UPCOMING_SIZE]"""
        return _upcoming(self._cursors, self.step.records)

    def headers_to_guess(self, depth: int) -> np.ndarray:
        return _headers_to_guess(self.headers, depth, self._spare)


def idle(slots: Slots, width: int, spare_row: int) -> tuple[np.ndarray, np.ndarray]:
    """The header and the planes of one window of padding."""
    header = dict.fromkeys(Header._fields, 0) | {"greedy": 1, "fresh": 1}
    header |= dict.fromkeys(("target", "slot", "state_row"), slots.spare)
    header |= dict.fromkeys(("target_lane", "lane", "first_lane"), slots.lanes)
    header |= dict.fromkeys(("length", "canvas_length"), width)
    planes = np.zeros((ASSUMED + PLANES, 1, width), np.int32)
    planes[[MASKED, ANSWER]], planes[INPUT_ROW] = 1, spare_row
    return np.array([list(header.values())]), planes


def idle_upcoming(width: int) -> np.ndarray:
    return np.array([[0, width, 0, width, 0, 0, 0] * _UPCOMING])


@compiled
def pack(
    members: np.ndarray,
    count: int,
    width: int,
    headers: np.ndarray,
    planes: np.ndarray,
    wanted: np.ndarray,
    extra: np.ndarray,
    extra_width: int,
    options: np.ndarray,
    spares: np.ndarray,
) -> np.ndarray:
    """One launch's plan: [wanted, count, width] of `planes`, [fields, count] of `headers`, and a
    row each of `options` and of `extra`. Padding repeats the members, but writes to `spares`."""
    first_header = len(wanted) * count * width
    first_option = first_header + _HEADER_FIELDS * count
    first_extra = first_option + count * options.shape[1]
    plan = np.empty(first_extra + count * extra_width, np.int64)
    packed = plan[:first_header].reshape(len(wanted), count, width)
    for member in range(count):
        index = members[member % len(members)]
        for at, plane in enumerate(wanted):
            copy_row(planes, (plane, index), packed, (at, member), width)
        for field in range(_HEADER_FIELDS):
            is_spare = member >= len(members) and field < len(spares)
            value = spares[field] if is_spare else headers[index, field]
            plan[first_header + field * count + member] = value
        copy(options[headers[index, SLOT]], plan[first_option + member * options.shape[1] :])
        if extra_width:
            copy(extra[index, :extra_width], plan[first_extra + member * extra_width :])
    return plan


@compiled
def _shape(window: Any) -> tuple[int, ...]:
    """The fields that `Header` ends with and `Upcoming` starts with."""
    return (
        window.sub_start,
        length(window),
        window.sub_start - window.canvas_start,
        window.canvas_end - window.canvas_start,
        int(window.kind == Kind.NEXT_TOKEN),
    )


@compiled
def _headers(
    windows: np.ndarray, requests: np.ndarray, greedy: np.ndarray, seeds: np.ndarray
) -> np.ndarray:
    """[windows, fields of Header]"""
    headers, upcoming = np.empty((len(windows), _HEADER_FIELDS), np.int64), 0
    for index, window in enumerate(windows):
        slot, depth = window.slot, window.depth
        upcoming = upcoming + window.fresh if depth else 0
        first_lane = window.lane - depth
        rows = slot, first_lane, window.lane, first_lane, slot, window.state_row
        own = window.step, depth, depth, upcoming, int(greedy[slot]), seeds[slot]
        rest = requests[slot].refresh_below * window.stale, window.fresh
        for field, value in enumerate(rows + own + rest + _shape(window)):
            headers[index, field] = value
        headers[index - depth, _LAST_DEPTH] = depth
    return headers


@compiled
def _headers_to_guess(headers: np.ndarray, depth: int, spare: int) -> np.ndarray:
    """Each guess reads the state that the one before it left, and writes to its own lane's row."""
    headers = headers.copy()
    for header in headers:
        header[_TARGET] = spare + 1 + header[_LANE] + depth
        header[_STATE_ROW] = header[_TARGET] - 1 if depth > 1 else header[SLOT]
        header[_STEP] += depth
        header[_DEPTH] = depth
    return headers


@compiled
def _forecasts(cursors: Cursors, windows: np.ndarray, reads: Reads, size: int) -> np.ndarray:
    """[windows, positions]: for a guess that goes by a window, the place in `Head.predictions` of
    each position's best prediction.

    That is the window's own, or else an earlier window's, or else a `certain` token from the
    request's predicted text.
    """
    forecasts, read = np.zeros((len(windows), size), np.int64), 0
    for index, window in enumerate(windows):
        real, own = windows[index - window.depth], forecasts[index]
        if window.quota and window.depth:
            copy(forecasts[index - 1], own)
        elif window.quota and cursors.requests[window.slot].predicted:
            for ahead, token in enumerate(texts.continuation(cursors, window.slot, window.known)):
                own[window.known - window.sub_start + ahead] = -1 - token
        while read < len(reads.window) and reads.window[read] == index:
            if window.quota:
                own[window.sub_start - real.sub_start + reads.column[read]] = FIRST_READ + read
            read += 1
    return forecasts


@compiled
def _upcoming(cursors: Cursors, windows: np.ndarray) -> np.ndarray:
    upcoming = np.zeros((len(windows), _UPCOMING, _UPCOMING_FIELDS), np.int64)
    for index, real in enumerate(windows):
        if real.depth or not real.quota:
            continue
        at, window = cursors.progress[real.slot : real.slot + 1].copy()[0], real
        for shape in upcoming[index, : 2 * real.quota + 1]:
            rest = window.known - window.sub_start, window.sub_start - real.sub_start
            for field, value in enumerate(_shape(window) + rest):
                shape[field] = value
            if window.sub_end < cursors.requests[real.slot].answer_end:
                at.known, at.stepped_sub_block = window.sub_end, -1
                window = np.zeros(1, WINDOW)[0]
                place(window, cursors, at, 0, real.slot)
    return upcoming.reshape(len(windows), -1)
