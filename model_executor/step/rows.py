"""Expand a batch of windows into its rows, on the host and without a loop over requests."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vllm_dllm.scheduler.windows import Kind, Window

Windows = Window[np.ndarray]


def stack(windows: Sequence[Window[int]]) -> Windows:
    return Window(*np.array(windows, dtype=np.int64).T)


def take(windows: Windows, index: np.ndarray) -> Windows:
    return Window(*(column[index] for column in windows))


class Rows(NamedTuple):
    """Every field is [rows]. A row's key is stored at `start` plus its offset."""

    request: np.ndarray
    position: np.ndarray
    visible_end: np.ndarray  # the row sees the keys before this, and its own
    is_known: np.ndarray  # its token was emitted, or is in the prompt or the suffix
    column: np.ndarray  # its place in the policy's block, or -1


def first_rows(windows: Windows) -> np.ndarray:
    return np.cumsum(windows.rows) - windows.rows


def lay_out(windows: Windows) -> Rows:
    request = np.repeat(np.arange(len(windows.rows)), windows.rows)
    w = take(windows, request)
    index = w.start + np.arange(len(request)) - first_rows(windows)[request]
    # After a verify pass's drafts come its mask rows, one at each draft's position.
    probes = (w.kind == Kind.VERIFY) & (index >= w.causal_end)
    position = np.where(probes, index - w.causal_end + w.span_start, index)

    size = np.maximum(w.write_block, 1)
    written = (index < w.block_start) & (w.write_block > 0)
    visible_end = np.where(index < w.causal_end, index + 1, w.visible_end)
    visible_end = np.where(written, (index // size + 1) * size, visible_end)
    visible_end = np.where(probes, position, visible_end)

    in_block = (w.kind != Kind.WRITE) & ~probes & (index >= w.sub_start) & (index < w.sub_end)
    column = np.where(in_block, index - w.sub_start, -1)
    is_known = ((index < w.known) | (index >= w.canvas_end)) & ~probes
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
