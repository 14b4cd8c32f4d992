"""Which window each request runs in its next pass, and where that leaves it."""

from collections import namedtuple
from collections.abc import Sequence
from dataclasses import astuple, fields
from typing import Any, NamedTuple, cast

import numpy as np

from vllm_dllm.model_executor.compiled import compiled, record_type
from vllm_dllm.model_executor.step.slots import Slots
from vllm_dllm.scheduler import geometry
from vllm_dllm.scheduler.geometry import NONE, RIDING_BLOCKS, Kind, Progress, Window
from vllm_dllm.scheduler.layout import Layout
from vllm_dllm.scheduler.params import DecodingParams

WINDOW = record_type(
    Window,
    "request",  # its place among those that were granted the pass
    "slot",
    "step",  # how many the request has taken before this one
    "rows",
    "first_row",  # in the pass
    # A request's real window is followed by those that assume what it will give.
    "depth",  # 0 for the real one
    "state_row",  # where the tables of blocks and of policies' state hold its input
    "quota",  # how many guesses the request is to have ready for the next pass
    "lane",  # with a quota: the request's first lane, plus `depth`
)
PROGRESS = record_type(
    Progress,
    "steps_taken",
    "ended",
    "under_repair",
    "approved_end",  # a window may assume only tokens before this, which a grammar has seen
    "drafts_start",  # the positions that its row of `drafts` is for
    "drafts_end",
)
_REQUEST_FIELDS = (
    "policy",
    "lookahead",
    "constrained",
    "follows_text",
    "repeats_prompt",
    "predicted",
)
REQUEST = np.dtype([(name, np.int64) for name in (*Layout.GEOMETRY, *_REQUEST_FIELDS)])

Windows = cast(Any, namedtuple)("Windows", WINDOW.names)
"""Records of `WINDOW` by column, so that every field is [windows]."""


def by_column(records: np.ndarray) -> Any:
    return Windows._make(records.view(np.int64).reshape(len(records), -1).T)


def as_records(windows: Sequence[Window]) -> np.ndarray:
    unset = (0,) * (len(Windows._fields) - len(fields(Window)))
    return np.array([astuple(window) + unset for window in windows], WINDOW)


class Cursors(NamedTuple):
    """The host's tables, by slot, that follow every running request from window to window."""

    requests: np.ndarray  # of REQUEST
    progress: np.ndarray  # of PROGRESS
    history: np.ndarray  # by position: the prompt, the emitted tokens, and an infill's suffix
    predictions: np.ndarray  # the text that the request expects as its answer
    drafts: np.ndarray  # what its last DRAFT window gave
    ends_at: np.ndarray  # by token

    @classmethod
    def create(cls, slots: Slots, context: int, width: int, vocab_size: int) -> "Cursors":
        requests = slots.array(dtype=REQUEST)
        return cls(
            requests,
            slots.array(dtype=PROGRESS),
            slots.array(context, dtype=np.int32),
            slots.array(context, dtype=np.int32, used_by=requests["predicted"].__getitem__),
            slots.array(width, dtype=np.int32),
            slots.array(vocab_size, dtype=np.bool_),
        )

    def add(self, slot: int, decoding: DecodingParams, policy: int, ends: Sequence[int]) -> None:
        layout, predicted = decoding.layout, len(decoding.prediction)
        own = (
            decoding.lookahead,
            decoding.constrained,
            decoding.follows_text,
            decoding.repeats_prompt,
        )
        shape = (getattr(layout, name) for name in Layout.GEOMETRY)
        self.requests[slot] = (*shape, policy, *own, predicted)
        self.progress[slot] = (*astuple(Progress()), 0, False, False, 0, 0, 0)
        self.predictions[slot, :predicted] = decoding.prediction
        self.history[slot, layout.end : layout.end + len(decoding.suffix)] = decoding.suffix
        self.ends_at[slot] = False
        self.ends_at[slot, [token for token in ends if 0 <= token < self.ends_at.shape[1]]] = True

    def start_from(self, slot: int, kept: int, tokens: Sequence[int]) -> None:
        """The request has new pages, which hold only the keys before `kept`."""
        self.history[slot, : len(tokens)] = tokens
        at = self.progress[slot]
        at["kept"], at["known"], at["cached_block"] = kept, len(tokens), NONE

    def repair(self, slot: int, valid_end: int, forced: Sequence[int]) -> None:
        """A constraint keeps the tokens before `valid_end`, and then asks for `forced`."""
        at, known = self.progress[slot], valid_end + len(forced)
        self.history[slot, valid_end:known] = forced
        at["known"], at["stepped_sub_block"], at["ended"] = known, NONE, False
        at["under_repair"], at["in_order"] = True, False

    def reopen(self, slots: np.ndarray) -> None:
        """Mask again what is not yet final, and rebuild the cache of a canvas."""
        for name in ("stepped_sub_block", "begun_block", "cached_block"):
            self.progress[name][slots] = NONE


@compiled
def place(window: Any, cursors: Cursors, at: Any, request: int, slot: int) -> None:
    geometry.place(window, cursors.requests[slot], at)
    window.request, window.slot, window.state_row = request, slot, slot
    window.step, window.rows = at.steps_taken, geometry.count_rows(window)


@compiled
def next_windows(cursors: Cursors, slots: np.ndarray) -> np.ndarray:
    windows = np.zeros(len(slots), WINDOW)
    for request, slot in enumerate(slots):
        place(windows[request], cursors, cursors.progress[slot], request, slot)
    return windows


@compiled
def choose(
    cursors: Cursors, slots: np.ndarray, grants: np.ndarray, capacities: np.ndarray, budget: int
) -> np.ndarray:
    """The real windows of a pass of at most `budget` rows.

    A grant may have been made before the last outcome was known, so it can be too small. Such a
    window takes rows that the others leave, or else waits for the next pass.
    """
    windows, runs = next_windows(cursors, slots), np.zeros(len(slots), np.bool_)
    for request, slot in enumerate(slots):
        window = windows[request]
        geometry.cut_prefill(window, cursors.requests[slot].block, grants[request], RIDING_BLOCKS)
        window.rows = geometry.count_rows(window)
        if not cursors.progress[slot].ended and geometry.reach(window) <= capacities[request]:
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
def length(window: Any) -> int:
    """Of the block that its policy sees."""
    return 0 if window.kind == Kind.WRITE else window.sub_end - window.sub_start
