"""Which window each request runs in its next pass."""

from dataclasses import dataclass, fields
from enum import IntEnum
from typing import Any

import numpy as np

from vllm_dllm.model_executor.compiled import compiled
from vllm_dllm.model_executor.step.records import Records, record_type
from vllm_dllm.model_executor.step.tables import RequestProgress, RequestTables
from vllm_dllm.scheduler import geometry
from vllm_dllm.scheduler.geometry import BLOCKS_STORED_BY_STEP, ZERO, Kind, N, Window


class Source(IntEnum):
    """Where the outcomes come from that a request's later windows assume."""

    NONE = 0  # it has only its real window
    GUESSES = 1  # what its policy made of old predictions. The device checks them
    DRAFTS = 2  # one token each, left to right. The host checks them


@dataclass(slots=True)
class PassWindow(Window[N]):
    """A window in a pass. A request's *real* one is followed by those that assume its outcome."""

    request: N = ZERO  # its index among the requests that were granted the pass
    slot: N = ZERO
    policy: N = ZERO  # its request's
    step: N = ZERO  # how many steps the request has taken before this one
    block_step: N = ZERO  # and how many of those in its sub-block
    rows: N = ZERO
    first_row: N = ZERO  # in the pass
    source: N = ZERO  # this field and the next are the same in all the request's windows
    quota: N = ZERO  # how many windows may follow the real one
    depth: N = ZERO  # 0 for the real one, 1 for the next, and so on
    state_row: N = ZERO  # the row of the tables of blocks and of policies' state that has its input
    lane: N = ZERO  # with guesses: the request's first lane, plus `depth`


WINDOW, _FIELDS = record_type(PassWindow), len(fields(PassWindow))
Windows = Records[PassWindow]


def for_python(windows: Windows) -> Windows:
    """In an array that a compiled function made, a record's fields are not attributes."""
    with_attributes: Any = windows.view(WINDOW)
    return with_attributes


def by_column(windows: Windows) -> PassWindow[np.ndarray]:
    return PassWindow(*windows.view(np.int64).reshape(-1, _FIELDS).T)


@compiled
def blank_windows(count: int) -> Windows:
    windows: Any = np.zeros(count, WINDOW)
    return windows


@compiled
def place(window: PassWindow, tables: RequestTables, slot: int, at: RequestProgress) -> None:
    """Make a blank `window` the one that follows `at`."""
    request = tables.requests[slot]
    geometry.place(window, request, at)
    window.slot, window.state_row, window.policy = slot, slot, request.policy
    window.step, window.rows = at.steps_taken, geometry.count_rows(window)
    window.block_step = 0 if window.fresh else at.block_steps


@compiled
def next_windows(tables: RequestTables, slots: np.ndarray) -> Windows:
    windows = blank_windows(len(slots))
    for request, slot in enumerate(slots):
        place(windows[request], tables, slot, tables.progress[slot])
        windows[request].request = request
    return windows


@compiled
def choose(
    tables: RequestTables,
    slots: np.ndarray,
    grants: np.ndarray,
    capacities: np.ndarray,
    budget: int,
) -> Windows:
    """The real windows of a pass of at most `budget` rows.

    A grant may have been made before the last outcome was known, so it can be too small. Such a
    window takes rows that the others leave, or else waits for the next pass.
    """
    windows, runs = next_windows(tables, slots), np.zeros(len(slots), np.bool_)
    for request, window in enumerate(windows):
        block = tables.requests[window.slot].block
        geometry.cut_prefill(window, block, grants[request], BLOCKS_STORED_BY_STEP)
        window.rows = geometry.count_rows(window)
        if not tables.progress[window.slot].ended and geometry.reach(window) <= capacities[request]:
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
def length(window: Window) -> int:
    """The length of the sub-block that the window's policy sees."""
    return 0 if window.kind == Kind.WRITE else window.sub_end - window.sub_start


@compiled
def text_of(window: PassWindow, history: np.ndarray, assumed: np.ndarray) -> np.ndarray:
    """[context]: the text as this window knows it. The tables are those of `RequestTables`."""
    return assumed[window.slot] if window.depth else history[window.slot]
