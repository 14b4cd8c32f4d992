"""Expand a batch of windows into its rows, with no loop over requests."""

from typing import NamedTuple

import numpy as np

from vllm_dllm.model_executor.step.windows import Kind, Windows


class Rows(NamedTuple):
    """Every field is [rows]. A row's key is stored at its window's `start` plus its offset."""

    request: np.ndarray
    position: np.ndarray
    visible_end: np.ndarray  # the row sees the keys before this, and its own
    is_known: np.ndarray  # its token was emitted, or is in the prompt or the suffix
    column: np.ndarray  # its place in the policy's block, or -1


class PassRows(NamedTuple):
    """What the backbone needs to know of a pass. The first four are [requests], the rest [rows]."""

    places: np.ndarray  # in the pass's list of request ids
    slots: np.ndarray
    starts: np.ndarray
    counts: np.ndarray
    input_ids: np.ndarray
    positions: np.ndarray
    visible_end: np.ndarray

    def then(self, other: "PassRows") -> "PassRows":
        return PassRows(*map(np.concatenate, zip(self, other, strict=True)))


def first_rows(windows: Windows) -> np.ndarray:
    return np.cumsum(windows.rows) - windows.rows


def lay_out(windows: Windows) -> Rows:
    def by_row(values: np.ndarray) -> np.ndarray:
        return values.repeat(windows.rows)

    request = by_row(np.arange(len(windows.rows)))
    index = np.arange(len(request)) + by_row(windows.start - first_rows(windows))
    visible_end = by_row(windows.visible_end)
    if windows.causal_end.any():
        visible_end = np.where(index < by_row(windows.causal_end), index + 1, visible_end)
    if windows.write_block.any():
        written = np.flatnonzero(index < by_row(windows.block_start))
        size = windows.write_block[request[written]]
        visible_end[written] = (index[written] // size + 1) * size

    sub_end = np.where(windows.kind == Kind.WRITE, 0, windows.sub_end)
    column = np.maximum(index - by_row(windows.sub_start), -1)
    column[index >= by_row(sub_end)] = -1
    is_known = (index < by_row(windows.known)) | (index >= by_row(windows.canvas_end))

    position = index
    if (verifies := windows.kind == Kind.VERIFY).any():
        # After a verify pass's drafts come its mask rows, one at each draft's position.
        probes = np.flatnonzero(by_row(verifies) & (index >= by_row(windows.causal_end)))
        position[probes] += (windows.span_start - windows.causal_end)[request[probes]]
        visible_end[probes], column[probes], is_known[probes] = position[probes], -1, False
    return Rows(request, position, visible_end, is_known, column)


def predicting_rows(
    windows: Windows, request: np.ndarray, column: np.ndarray, shifted: bool
) -> np.ndarray:
    """The row whose output predicts each (request, column) of the blocks."""
    offset = first_rows(windows) + windows.sub_start - windows.start
    if shifted:
        return offset[request] + column - 1
    to_probe = np.where(windows.kind == Kind.VERIFY, windows.causal_end - windows.span_start, 0)
    return (offset + to_probe)[request] + column
