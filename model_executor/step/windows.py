"""Which window each request runs in its next pass, and where that leaves it."""

from collections import namedtuple
from collections.abc import Sequence
from dataclasses import astuple, fields
from typing import Any, NamedTuple, cast

import numpy as np

from vllm_dllm.model_executor.compiled import compiled, record_type
from vllm_dllm.model_executor.step import text_index
from vllm_dllm.model_executor.step.launcher import float_bits
from vllm_dllm.model_executor.step.slots import Slots
from vllm_dllm.scheduler import geometry
from vllm_dllm.scheduler.geometry import NONE, RIDING_BLOCKS, Kind, Progress, Window
from vllm_dllm.scheduler.layout import Layout
from vllm_dllm.scheduler.limits import PREDICTION_MATCH, PROMPT_MATCH
from vllm_dllm.scheduler.params import DecodingParams

WINDOW = record_type(
    Window,
    "request",  # its index among the requests that were granted the pass
    "slot",
    "step",  # how many steps the request has taken before this one
    "rows",
    "first_row",  # in the pass
    # A request's real window is followed by those that assume what it will give.
    "depth",  # 0 for the real one, 1 for the next, and so on
    "state_row",  # the row of the tables of blocks and of policies' state that has its input
    "quota",  # how many guesses the request may have. 0 for a draft's window
    "lane",  # with a quota: the request's first lane, plus `depth`
)
PROGRESS = record_type(
    Progress,
    "steps_taken",
    "ended",  # its answer is complete, though the scheduler may not know yet
    "under_repair",
    "approved_end",  # a window may assume only tokens before this, which a grammar has seen
    "drafts_start",  # the positions that `Cursors.drafts` holds tokens for
    "drafts_end",
)
_REQUEST_FIELDS = (
    "policy",  # its index in `Denoiser.runners`
    "lookahead",
    "constrained",
    "follows_text",
    "repeats_prompt",
    "predicted",  # the length of its prediction
    "refresh_below",  # the bits of a float
)
REQUEST = np.dtype([(name, np.int64) for name in (*Layout.GEOMETRY, *_REQUEST_FIELDS)])
OF_PROMPT, OF_PREDICTION = _TEXTS = range(2)

Windows = cast(Any, namedtuple)("Windows", WINDOW.names)
"""Records of `WINDOW` by column, so that every field is [windows]."""


def by_column(records: np.ndarray) -> Any:
    return Windows._make(records.view(np.int64).reshape(len(records), -1).T)


def as_records(windows: Sequence[Window]) -> np.ndarray:
    unset = (0,) * (len(Windows._fields) - len(fields(Window)))
    return np.array([astuple(window) + unset for window in windows], WINDOW)


class Cursors(NamedTuple):
    """The host's tables, by slot, that follow every running request from window to window."""

    requests: np.ndarray  # [slots] of REQUEST, which never changes
    progress: np.ndarray  # [slots] of PROGRESS
    history: np.ndarray  # [slots, context]: the prompt, the emitted tokens, an infill's suffix
    predictions: np.ndarray  # [slots, context]: the text that the client expects as the answer
    text_indexes: np.ndarray  # [slots, texts, rows, context]: see `text_index`
    drafts: np.ndarray  # [slots, width]: the tokens of the last DRAFT window
    ends_at: np.ndarray  # [slots, vocab]: whether a token ends the answer

    @classmethod
    def create(cls, slots: Slots, context: int, width: int, vocab_size: int) -> "Cursors":
        requests = slots.array(dtype=REQUEST)
        indexes = len(_TEXTS), text_index.INDEX_ROWS, context
        return cls(
            requests,
            slots.array(dtype=PROGRESS),
            slots.array(context, dtype=np.int32),
            slots.array(context, dtype=np.int32, used_by=requests["predicted"].__getitem__),
            # `start_from` builds them again, so a preempted request keeps no copy.
            slots.array(*indexes, dtype=np.int32, used_by=lambda slot: False),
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
        self.requests[slot] = (*shape, policy, *own, predicted, float_bits(layout.refresh_below))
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
        request, indexes = self.requests[slot], self.text_indexes[slot]
        prediction = self.predictions[slot, : request["predicted"]]
        text_index.build(indexes[OF_PREDICTION], prediction, PREDICTION_MATCH)
        if request["repeats_prompt"]:
            prompt = self.history[slot, : request["prompt_length"]]
            text_index.build(indexes[OF_PROMPT], prompt, PROMPT_MATCH)

    def repair(self, slot: int, valid_end: int, forced: Sequence[int]) -> None:
        """A constraint keeps the tokens before `valid_end`, and then asks for `forced`."""
        at, known = self.progress[slot], valid_end + len(forced)
        self.history[slot, valid_end:known] = forced
        at["known"], at["stepped_sub_block"], at["ended"] = known, NONE, False
        at["under_repair"], at["in_order"] = True, False

    def reopen(self, slots: np.ndarray) -> None:
        """After new weights: mask again what is not yet final, and rebuild a canvas's cache."""
        self.progress["stepped_sub_block"][slots] = NONE
        self.refresh(slots)

    def refresh(self, slots: np.ndarray) -> None:
        """Have the next step run the whole canvas."""
        self.progress["begun_block"][slots] = self.progress["cached_block"][slots] = NONE


@compiled
def place(window: Any, cursors: Cursors, at: Any, request: int, slot: int) -> None:
    """`geometry.place` for a blank record of WINDOW. `at` is a record of PROGRESS."""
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
    """The length of the sub-block that the window's policy sees."""
    return 0 if window.kind == Kind.WRITE else window.sub_end - window.sub_start
