"""Expand a pass's windows into its rows, segment by segment."""

from typing import NamedTuple

import numpy as np

from vllm_dllm.model_executor.compiled import compiled
from vllm_dllm.scheduler import geometry
from vllm_dllm.scheduler.geometry import Kind, Role


class Rows(NamedTuple):
    """Every field is [rows]. A row's key is stored at its window's `start` plus its offset."""

    position: np.ndarray
    visible_end: np.ndarray  # the row sees the keys before this, and its own


class PassRows(NamedTuple):
    """What the backbone needs to know of a pass. The first four are [requests], the rest [rows]."""

    places: np.ndarray  # in the pass's list of request ids
    slots: np.ndarray
    starts: np.ndarray
    counts: np.ndarray
    input_ids: np.ndarray
    positions: np.ndarray
    visible_end: np.ndarray

    @classmethod
    def of(cls, windows: np.ndarray, rows: Rows, input_ids: np.ndarray) -> "PassRows":
        by_request = (windows[name].copy() for name in ("request", "slot", "start", "rows"))
        return cls._make([*by_request, input_ids, *rows])

    def then(self, other: "PassRows") -> "PassRows":
        return PassRows(*map(np.concatenate, zip(self, other, strict=True)))


@compiled
def lay_out(windows: np.ndarray) -> Rows:
    """Also gives each window its `first_row`."""
    row = 0
    for window in windows:
        window.first_row, window.rows = row, geometry.count_rows(window)
        row += window.rows
    rows = Rows(np.empty(row, np.int64), np.empty(row, np.int64))
    for window in windows:
        row = window.first_row
        for segment in geometry.segments(window):
            for position in range(segment.start, segment.end):
                rows.position[row] = position
                rows.visible_end[row] = geometry.visible_end(segment, position)
                row += 1
    return rows


@compiled
def input_ids(
    windows: np.ndarray, tokens: np.ndarray, history: np.ndarray, mask_id: int
) -> tuple[np.ndarray, np.ndarray]:
    """`tokens` is [windows, width], of the open blocks. Also returns each one's row, or -1."""
    ids = np.empty(windows[-1].first_row + windows[-1].rows, np.int64)
    shown_at = np.full(tokens.shape, -1, np.int64)
    for index, window in enumerate(windows):
        row = window.first_row
        for segment in geometry.segments(window):
            for position in range(segment.start, segment.end):
                in_block = window.sub_start <= position < window.sub_end
                if segment.role == Role.PROBE:
                    ids[row] = mask_id
                elif in_block and window.kind != Kind.WRITE:
                    ids[row] = tokens[index, position - window.sub_start]
                    shown_at[index, position - window.sub_start] = row
                elif position < window.known or position >= window.canvas_end:
                    ids[row] = history[window.slot, position]
                else:
                    ids[row] = mask_id
                row += 1
    return ids, shown_at


@compiled
def predicting_rows(windows: np.ndarray, index: np.ndarray, position: np.ndarray) -> np.ndarray:
    """The row whose output predicts each `position`, in the window at its `index`."""
    rows = np.empty(len(index), np.int64)
    for read in range(len(index)):
        window = windows[index[read]]
        rows[read] = window.first_row + geometry.predicting_row(window, position[read])
    return rows
