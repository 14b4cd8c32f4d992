"""Which window each request runs in its next pass, and where that leaves it."""

from collections import namedtuple
from collections.abc import Sequence
from dataclasses import astuple, fields
from typing import Any, cast

import numpy as np

from vllm_dllm.model_executor.compiled import compiled, record_type
from vllm_dllm.model_executor.step.slots import Slots
from vllm_dllm.scheduler import geometry
from vllm_dllm.scheduler.geometry import NONE, RIDING_BLOCKS, Kind, Progress, Window
from vllm_dllm.scheduler.layout import Layout

WINDOW = record_type(
    Window,
    "request",  # its place among those that were granted the pass
    "slot",
    "step",  # how many the request has taken before this one
    "rows",
    "first_row",  # in the pass
)
PROGRESS = record_type(Progress, "steps_taken", "ended")
LAYOUT = np.dtype([(name, np.int64) for name in Layout.GEOMETRY])

Windows = cast(Any, namedtuple)("Windows", WINDOW.names)
"""Records of `WINDOW` by column, so that every field is [windows]."""


def by_column(records: np.ndarray) -> Any:
    return Windows(*records.view(np.int64).reshape(len(records), -1).T)


def as_records(windows: Sequence[Window]) -> np.ndarray:
    unset = (0,) * (len(Windows._fields) - len(fields(Window)))
    return np.array([astuple(window) + unset for window in windows], WINDOW)


class Cursors:
    """Follows every running request from window to window."""

    def __init__(self, slots: Slots) -> None:
        self.layouts, self.progress = slots.array(dtype=LAYOUT), slots.array(dtype=PROGRESS)

    def add(self, slot: int, layout: Layout) -> None:
        self.layouts[slot] = tuple(getattr(layout, name) for name in Layout.GEOMETRY)
        self.progress[slot] = (*astuple(Progress()), 0, False)

    def start_from(self, slot: int, kept: int, known: int) -> None:
        """The request has new pages, which hold only the keys before `kept`."""
        at = self.progress[slot]
        at["kept"], at["known"], at["cached_block"] = kept, known, NONE

    def restart_block(self, slot: int, known: int) -> None:
        """A constraint has cut or extended the answer, so that `known` tokens exist."""
        at = self.progress[slot]
        at["known"], at["stepped_sub_block"], at["ended"] = known, NONE, False

    def reopen(self, slots: np.ndarray) -> None:
        """Mask again what is not yet final, and rebuild the cache of a canvas."""
        for name in ("stepped_sub_block", "begun_block", "cached_block"):
            self.progress[name][slots] = NONE

    def next_windows(self, slots: np.ndarray) -> np.ndarray:
        return _next_windows(slots, self.layouts, self.progress)

    def choose(
        self, slots: np.ndarray, grants: np.ndarray, capacities: np.ndarray, budget: int
    ) -> np.ndarray:
        """The windows of a pass of at most `budget` rows."""
        return _choose(slots, grants, capacities, budget, self.layouts, self.progress)


@compiled
def _next_windows(slots: np.ndarray, layouts: np.ndarray, progress: np.ndarray) -> np.ndarray:
    windows = np.zeros(len(slots), WINDOW)
    for request, slot in enumerate(slots):
        window, at = windows[request], progress[slot]
        geometry.place(window, layouts[slot], at)
        window.request, window.slot, window.step = request, slot, at.steps_taken
        window.rows = geometry.count_rows(window)
    return windows


@compiled
def _choose(
    slots: np.ndarray,
    grants: np.ndarray,
    capacities: np.ndarray,
    budget: int,
    layouts: np.ndarray,
    progress: np.ndarray,
) -> np.ndarray:
    """A grant may have been made before the last outcome was known, so it can be too small.
    Such a window takes rows that the others leave, or else waits for the next pass."""
    windows, runs = _next_windows(slots, layouts, progress), np.zeros(len(slots), np.bool_)
    for request, slot in enumerate(slots):
        window = windows[request]
        geometry.cut_prefill(window, layouts[slot].block, grants[request], RIDING_BLOCKS)
        window.rows = geometry.count_rows(window)
        if not progress[slot].ended and geometry.reach(window) <= capacities[request]:
            runs[request] = True
            budget -= min(window.rows, grants[request])
    chosen = 0
    for request in range(len(slots)):
        excess = max(0, windows[request].rows - grants[request])
        if runs[request] and excess <= max(0, budget):
            budget -= excess
            windows[chosen] = windows[request]
            chosen += 1
    return windows[:chosen]


@compiled
def record_step(at: Any, window: Any, known: int, first_mask: int, span_end: int) -> None:
    """After the policy's step in `window`, so many tokens are `known`."""
    at.known, at.first_mask, at.span_end = known, first_mask, span_end
    at.stepped_sub_block = NONE if window.kind == Kind.OPEN else window.sub_start
    at.steps_taken += 1
