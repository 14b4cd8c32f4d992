"""Expand a pass's windows into its rows. This is the only code that walks their segments."""

from typing import NamedTuple

import numpy as np

from vllm_dllm.kernels.attention import (
    GAP_END,
    GAP_START,
    GROUP_END,
    GROUP_START,
    HOLE_END,
    HOLE_START,
    OWN_KEY,
    RUN_END,
    RUN_START,
    SCRATCH,
    VISIBLE_END,
    Sight,
)
from vllm_dllm.model_executor.compiled import compiled
from vllm_dllm.model_executor.step.planes import BLOCK, LINK
from vllm_dllm.model_executor.step.windows import PassWindow, Windows, length, text_of
from vllm_dllm.scheduler import geometry
from vllm_dllm.scheduler.geometry import (
    IS_BLIND,
    IS_SCRATCH,
    NONE,
    TOGETHER,
    WHERE_SHADOWED,
    Segment,
)

_SIGHT_FIELDS = len(Sight._fields)
# What a row holds: its position's token, whose embedding a policy may alter; a plain copy of that
# token; or a mask.
OWN_TOKEN, COPY, MASK = range(3)


class Rows(NamedTuple):
    position: np.ndarray  # [rows]
    holds: np.ndarray  # [rows]
    predicts: np.ndarray  # [rows]: a position, or NONE. Of a window's rows for one, the last counts
    sight: np.ndarray  # [fields of Sight, rows]
    on_canvas: np.ndarray  # [rows]: it sees its whole block, and so is no causal row
    anchor: np.ndarray  # [rows]: the start of that block, or a causal row's own position


class PassRows(NamedTuple):
    """What the backbone needs to know of a pass. The first three are [requests]."""

    requests: np.ndarray  # each one's index in the pass's list of request ids
    slots: np.ndarray
    counts: np.ndarray  # of rows
    input_ids: np.ndarray  # [rows]
    positions: np.ndarray  # [rows]
    anchors: np.ndarray  # [rows]
    sight: np.ndarray  # [fields of Sight, rows]

    @classmethod
    def of(cls, windows: Windows, rows: Rows, input_ids: np.ndarray) -> "PassRows":
        requests, slots, counts = _by_request(windows)
        return cls(requests, slots, counts, input_ids, rows.position, rows.anchor, rows.sight)

    @classmethod
    def made_up(cls, input_ids: np.ndarray, positions: np.ndarray, sight: np.ndarray) -> "PassRows":
        """Of the first slot, for a pass at start-up."""
        first = np.zeros(1, np.int64)
        return cls(first, first, first + len(input_ids), input_ids, positions, positions, sight)

    def then(self, other: "PassRows") -> "PassRows":
        """These rows followed by `other`'s, whose references to rows are moved along."""
        joined = PassRows(*(np.concatenate(p, axis=-1) for p in zip(self, other, strict=True)))
        later = joined.sight[:, len(self.input_ids) :]
        later[RUN_START:] += len(self.input_ids) * (later[OWN_KEY] == SCRATCH)
        return joined


@compiled
def _by_request(windows: Windows) -> tuple[np.ndarray, ...]:
    requests, slots, counts = np.zeros((3, len(windows)), np.int64)
    last = -1
    for window in windows:
        if last < 0 or window.request != requests[last]:
            last += 1
        requests[last], slots[last] = window.request, window.slot
        counts[last] += window.rows
    return requests[: last + 1], slots[: last + 1], counts[: last + 1]


@compiled
def lay_out(windows: Windows, shadowed: np.ndarray) -> Rows:
    """It also sets each window's `first_row` and `rows`. `shadowed` is [windows, width]."""
    row = 0
    for window in windows:
        window.first_row, window.rows = row, geometry.count_rows(window)
        row += window.rows
    positions, holds, predicts, on_canvas, anchors = np.empty((5, row), np.int64)
    sight, row = np.zeros((_SIGHT_FIELDS, row), np.int32), 0
    for index, window in enumerate(windows):
        for segment in geometry.segments(window):
            traits, segment_row = segment.traits, row
            copies = window.shift if traits & IS_BLIND else 0
            for own in range(segment.start, segment.end):
                is_wanted = not traits & WHERE_SHADOWED or shadowed[index, own - segment.start] > 0
                if not (is_wanted or traits & TOGETHER):
                    continue
                first, first_row = own - copies, row
                for position in range(first, own + 1):
                    positions[row] = position
                    holds[row] = MASK if traits & IS_BLIND else OWN_TOKEN
                    predicts[row], on_canvas[row] = NONE, not segment.stride
                    anchors[row] = position if segment.stride else window.causal_end
                    sight[OWN_KEY, row] = position
                    sight[VISIBLE_END, row] = geometry.visible_end(window, segment, position)
                    if traits & IS_SCRATCH:
                        _make_scratch(sight[:, row], window, row)
                    if traits & IS_BLIND and segment.stride != 1:  # a causal row is blind already
                        _blind(sight[:, row], window, first, own + 1)
                        _join(sight[:, row], segment, segment_row, first_row, 1 + copies)
                    row += 1
                if copies:
                    holds[first_row] = COPY
                if is_wanted:
                    predicts[first_row] = first + window.shift
    return Rows(positions, holds, predicts, sight, on_canvas, anchors)


@compiled
def _make_scratch(sight: np.ndarray, window: PassWindow, row: int) -> None:
    """Keep one row's key out of the cache. In a scratch window it also sees that window's own rows,
    in place of the cached keys at their positions."""
    sight[OWN_KEY] = SCRATCH
    sight[GROUP_START] = row
    sight[GROUP_END] = row + 1
    if not window.scratch:
        return
    first, end = window.store_end, max(window.end, window.peek_end)
    sight[RUN_START] = window.first_row + first - window.start
    sight[RUN_END] = window.first_row + min(sight[VISIBLE_END], end) - window.start
    if sight[VISIBLE_END] > end:
        sight[HOLE_START] = first
        sight[HOLE_END] = end
    else:
        sight[VISIBLE_END] = first


@compiled
def _blind(sight: np.ndarray, window: PassWindow, start: int, end: int) -> None:
    """Hide the window's real rows at these positions from one scratch row."""
    if window.scratch:
        sight[GAP_START] = window.first_row + start - window.start
        sight[GAP_END] = window.first_row + end - window.start
    else:
        sight[HOLE_START] = start
        sight[HOLE_END] = end


@compiled
def _join(sight: np.ndarray, segment: Segment, segment_row: int, first_row: int, rows: int) -> None:
    """Let one scratch row see the `rows` of its position, or all those of its segment."""
    if segment.traits & TOGETHER:
        first_row, rows = segment_row, segment.rows
    sight[GROUP_START] = first_row
    sight[GROUP_END] = first_row + rows


@compiled
def input_ids(
    windows: Windows,
    positions: np.ndarray,
    holds: np.ndarray,
    planes: np.ndarray,
    history: np.ndarray,
    assumed: np.ndarray,
    is_fixed: np.ndarray,
    mask_id: int,
) -> np.ndarray:
    """[rows]. It also fills in the plane `input_row`."""
    ids = np.full(len(positions), mask_id)
    for index, window in enumerate(windows):
        text, width = text_of(window, history, assumed), length(window)
        for row in range(window.first_row, window.first_row + window.rows):
            position, column = positions[row], positions[row] - window.sub_start
            if holds[row] == MASK:
                continue
            if 0 <= column < width:
                ids[row] = planes[BLOCK.tokens, index, column]
                if holds[row] == OWN_TOKEN:
                    planes[LINK.input_row, index, column] = row
            elif position < window.known:
                ids[row] = text[position]
            elif is_fixed[window.slot, position]:
                ids[row] = history[window.slot, position]
    return ids
