"""Expand a pass's windows into its rows, segment by segment."""

from typing import Any, NamedTuple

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
from vllm_dllm.scheduler import geometry
from vllm_dllm.scheduler.geometry import Kind, Role

_SIGHT_FIELDS = len(Sight._fields)


class Rows(NamedTuple):
    position: np.ndarray  # [rows]
    sight: np.ndarray  # [fields of Sight, rows]


class PassRows(NamedTuple):
    """What the backbone needs to know of a pass. The first three are [requests]."""

    places: np.ndarray  # each one's index in the pass's list of request ids
    slots: np.ndarray
    counts: np.ndarray  # of rows
    input_ids: np.ndarray  # [rows]
    positions: np.ndarray  # [rows]
    sight: np.ndarray  # [fields of Sight, rows]

    @classmethod
    def of(cls, windows: np.ndarray, rows: Rows, input_ids: np.ndarray) -> "PassRows":
        places, slots, counts = _by_request(windows)
        return cls(places, slots, counts, input_ids, *rows)

    def then(self, other: "PassRows") -> "PassRows":
        """These rows followed by `other`'s, whose references to rows are moved along."""
        joined = PassRows(*(np.concatenate(p, axis=-1) for p in zip(self, other, strict=True)))
        later = joined.sight[:, len(self.input_ids) :]
        later[RUN_START:] += len(self.input_ids) * (later[OWN_KEY] == SCRATCH)
        return joined


@compiled
def _by_request(windows: np.ndarray) -> tuple[np.ndarray, ...]:
    places, slots, counts = np.zeros((3, len(windows)), np.int64)
    last = -1
    for window in windows:
        if last < 0 or window.request != places[last]:
            last += 1
        places[last], slots[last] = window.request, window.slot
        counts[last] += window.rows
    return places[: last + 1], slots[: last + 1], counts[: last + 1]


@compiled
def lay_out(windows: np.ndarray, shadowed: np.ndarray) -> Rows:
    """Each row's position and sight. It also sets each window's `first_row` and `rows`. `shadowed`
    is [windows, width]."""
    row = 0
    for window in windows:
        window.first_row, window.rows = row, geometry.count_rows(window)
        row += window.rows
    rows = Rows(np.empty(row, np.int64), np.zeros((_SIGHT_FIELDS, row), np.int32))
    sight = rows.sight
    for index, window in enumerate(windows):
        row = window.first_row
        for segment in geometry.segments(window):
            if segment.role == Role.SHADOW:
                _lay_out_shadows(rows, window, shadowed[index], row)
                continue
            is_own_copy = window.scratch and segment.role != Role.STORE
            for position in range(segment.start, segment.end):
                rows.position[row] = position
                sight[OWN_KEY, row] = position
                sight[VISIBLE_END, row] = geometry.visible_end(segment, position)
                if is_own_copy or segment.role == Role.PROBE:
                    _make_scratch(sight[:, row], window, row, row + 1)
                row += 1
    return rows


@compiled
def _make_scratch(sight: np.ndarray, window: Any, group_start: int, group_end: int) -> None:
    """Keep one row's key out of the cache, and let it see its group of rows. In a scratch window it
    also sees that window's own rows, in place of the cached keys at their positions."""
    sight[OWN_KEY] = SCRATCH
    sight[GROUP_START] = group_start
    sight[GROUP_END] = group_end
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
def _lay_out_shadows(rows: Rows, window: Any, shadowed: np.ndarray, first: int) -> None:
    """A shadow is a mask at a filled position, which sees all but that position's real row. On a
    shifted model the position before gets a copy too, since its output predicts the shadow."""
    row, size = first, 1 + window.shift
    together = window.shadows_together
    for column in range(window.sub_end - window.sub_start if window.shadow_rows else 0):
        if not (together or shadowed[column]):
            continue
        start = window.sub_start + column - window.shift
        group = (first, first + window.shadow_rows) if together else (row, row + size)
        for position in range(start, start + size):
            sight = rows.sight[:, row]
            rows.position[row] = position
            if window.causal_end == window.end:  # a causal row is blind to that token anyway
                sight[VISIBLE_END] = position
                _make_scratch(sight, window, row, row + 1)
                row += 1
                continue
            sight[VISIBLE_END] = window.visible_end
            _make_scratch(sight, window, *group)
            if window.scratch:
                sight[GAP_START] = window.first_row + start - window.start
                sight[GAP_END] = sight[GAP_START] + size
            else:
                sight[HOLE_START] = start
                sight[HOLE_END] = start + size
            row += 1


@compiled
def input_ids(
    windows: np.ndarray,
    positions: np.ndarray,
    tokens: np.ndarray,
    shown_at: np.ndarray,
    history: np.ndarray,
    mask_id: int,
) -> np.ndarray:
    """[rows]. `tokens` is [windows, width], of the open blocks. `shown_at` has that shape too, and
    is filled with the row that takes each of those tokens."""
    ids = np.empty(len(positions), np.int64)
    for index, window in enumerate(windows):
        row = window.first_row
        for segment in geometry.segments(window):
            for count in range(segment.end - segment.start):
                position, is_shadow = positions[row], segment.role == Role.SHADOW
                in_block = window.sub_start <= position < window.sub_end
                is_mask = segment.role in (Role.PROBE, Role.PEEK)
                if is_mask or (is_shadow and count % (1 + window.shift) == window.shift):
                    ids[row] = mask_id
                elif in_block and window.kind != Kind.WRITE:
                    ids[row] = tokens[index, position - window.sub_start]
                    if not is_shadow:
                        shown_at[index, position - window.sub_start] = row
                elif position < window.known or position >= window.canvas_end:
                    ids[row] = history[window.slot, position]
                else:
                    ids[row] = mask_id
                row += 1
    return ids


@compiled
def predicting_rows(windows: np.ndarray, index: np.ndarray, position: np.ndarray) -> np.ndarray:
    """The row whose output predicts each `position`, in the window at its `index`."""
    rows = np.empty(len(index), np.int64)
    for read in range(len(index)):
        window = windows[index[read]]
        rows[read] = window.first_row + geometry.predicting_row(window, position[read])
    return rows
