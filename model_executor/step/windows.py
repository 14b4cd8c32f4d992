"""Which rows each request runs in its next forward pass, for a whole batch at once.

A window is a run of rows that starts where the request's kept keys end. Emitting a token
and keeping its keys are separate events, so a finished block rides with the next one.
"""

from typing import NamedTuple

import numpy as np

from vllm_dllm.config.traits import ModelTraits
from vllm_dllm.model_executor.step.slots import Slots
from vllm_dllm.scheduler.layout import Layout


class Kind:
    WRITE = 0  # only stores keys: a chunk of prefill, or a cache rebuilt after preemption
    OPEN = 1  # a shifted block-causal model predicts a block's first token from the last block
    DENOISE = 2  # an ordinary step of the policy
    VERIFY = 3  # S2D2's drafts, at block size one


class Windows(NamedTuple):
    """Every field is [requests]. All positions count from the start of the prompt."""

    kind: np.ndarray
    start: np.ndarray
    rows: np.ndarray
    known: np.ndarray  # rows before this hold the prompt and the emitted tokens
    block_start: np.ndarray
    write_block: np.ndarray  # rows before block_start see to the end of such a block; 0: all
    causal_end: np.ndarray  # rows from block_start up to here see only earlier rows
    visible_end: np.ndarray  # what the other rows see
    canvas_start: np.ndarray
    canvas_end: np.ndarray  # rows from here on hold the suffix of an infill
    # The sub-block that the policy works on, and whether this is its first step.
    sub_start: np.ndarray
    sub_end: np.ndarray
    fresh: np.ndarray
    # The drafts under verification.
    span_start: np.ndarray
    span_end: np.ndarray

    def take(self, index: np.ndarray) -> "Windows":
        return Windows(*(column[index] for column in self))


class _Layouts(NamedTuple):
    """The fields of `Layout` that a window depends on."""

    prompt_length: np.ndarray
    answer_end: np.ndarray
    context: np.ndarray
    end: np.ndarray
    block: np.ndarray
    sub_block: np.ndarray
    canvas: np.ndarray
    suffix_length: np.ndarray
    keeps_prefix: np.ndarray
    keeps_canvas: np.ndarray
    causal_cache: np.ndarray
    causal_draft: np.ndarray


class _Progress(NamedTuple):
    """Where each request stands. A position of -1 means none."""

    kept: np.ndarray  # a block-causal model's keys before this are in the cache
    known: np.ndarray
    stepped_sub_block: np.ndarray
    first_mask: np.ndarray
    span_end: np.ndarray  # past first_mask if the policy wants its drafts verified
    # A bidirectional model's cache is that of the canvas at its block's first pass.
    begun_block: np.ndarray
    known_at_first_pass: np.ndarray
    cached_block: np.ndarray


_NOT_STARTED = _Progress(*np.array([0, 0, -1, 0, 0, -1, 0, -1]))


class Cursors:
    """Follows every running request from window to window."""

    def __init__(self, model: ModelTraits, slots: Slots) -> None:
        self._model = model
        self._layouts = slots.array(len(_Layouts._fields), dtype=np.int64)
        self._progress = slots.array(len(_Progress._fields), dtype=np.int64)
        self._next = slots.array(len(Windows._fields), dtype=np.int64)
        self._outdated: list[int] = []
        self.layouts, self._at = _Layouts(*self._layouts.T), _Progress(*self._progress.T)

    def add(self, slot: int, layout: Layout) -> None:
        self._layouts[slot] = [getattr(layout, name) for name in _Layouts._fields]
        self._progress[slot] = _NOT_STARTED

    def start_from(self, slot: int, kept: int, known: int) -> None:
        """The request has new pages, which hold only the keys before `kept`."""
        self._at.kept[slot], self._at.known[slot], self._at.cached_block[slot] = kept, known, -1
        self._outdated.append(slot)

    def restart_block(self, slot: int, known: int) -> None:
        """A constraint has cut or extended the answer, so that `known` tokens exist."""
        self._at.known[slot], self._at.stepped_sub_block[slot] = known, -1
        self._outdated.append(slot)

    def reopen(self, slots: np.ndarray) -> None:
        """Mask again what is not yet final, and rebuild the cache of a canvas."""
        at = self._at
        at.stepped_sub_block[slots] = at.begun_block[slots] = at.cached_block[slots] = -1
        self._outdated += slots.tolist()

    def next_windows(self, slots: np.ndarray) -> Windows:
        if self._outdated:
            self._work_out(np.array(self._outdated))
            self._outdated.clear()
        return Windows(*self._next[slots].T.copy())

    def advance(
        self,
        slots: np.ndarray,
        ran: Windows,
        known: np.ndarray,
        first_mask: np.ndarray,
        span_end: np.ndarray,
    ) -> None:
        """Record a pass, after which `known` tokens exist."""
        at, stepped = self._at, np.flatnonzero(ran.kind != Kind.WRITE)
        movers, sub_block = slots[stepped], np.where(ran.kind == Kind.OPEN, -1, ran.sub_start)
        at.known[movers], at.stepped_sub_block[movers] = known[stepped], sub_block[stepped]
        at.first_mask[movers], at.span_end[movers] = first_mask[stepped], span_end[stepped]
        if self._model.bidirectional:
            first_pass = at.begun_block[slots] != ran.block_start
            at.known_at_first_pass[slots[first_pass]] = ran.known[first_pass]
            at.begun_block[slots] = ran.block_start
            at.cached_block[slots] = np.where(self.layouts.keeps_prefix[slots], ran.block_start, -1)
        else:
            at.kept[slots] = np.minimum(ran.start + ran.rows, ran.block_start)
        self._work_out(slots)

    def _work_out(self, slots: np.ndarray) -> None:
        layout, at = _Layouts(*self._layouts[slots].T), _Progress(*self._progress[slots].T)
        offset = at.known - layout.prompt_length if self._model.bidirectional else at.known
        block_start = at.known - offset % layout.block
        block_end = np.minimum(block_start + layout.block, layout.context)
        sub_start = at.known - offset % layout.sub_block
        none = np.zeros_like(slots)
        windows = Windows(
            kind=none + Kind.DENOISE,
            start=at.kept,
            rows=block_end - at.kept,
            known=at.known,
            block_start=block_start,
            write_block=none,
            causal_end=none,
            visible_end=block_end,
            canvas_start=block_start,
            canvas_end=block_end,
            sub_start=sub_start,
            sub_end=np.minimum(sub_start + layout.sub_block, block_end),
            fresh=at.stepped_sub_block != sub_start,
            span_start=none,
            span_end=none,
        )
        shape = _on_canvas if self._model.bidirectional else _block_by_block
        self._next[slots] = np.array(shape(windows, layout, at, self._model.shifted)).T


def _on_canvas(windows: Windows, layout: _Layouts, at: _Progress, shifted: bool) -> Windows:
    cached = at.cached_block == windows.block_start
    start = np.where(cached, windows.block_start - shifted, 0)
    end = np.minimum(layout.end, windows.block_start + np.maximum(layout.canvas, layout.block))
    visible_end = end + layout.suffix_length
    block_only = cached & (layout.keeps_canvas > 0)
    # After preemption the cache must be what it was, so the block's first pass runs again.
    rebuilds = ~cached & (at.begun_block == windows.block_start) & (layout.keeps_prefix > 0)
    return windows._replace(
        kind=np.where(rebuilds, Kind.WRITE, Kind.DENOISE),
        start=start,
        rows=np.where(block_only, windows.visible_end, visible_end) - start,
        known=np.where(rebuilds, at.known_at_first_pass, windows.known),
        visible_end=visible_end,
        canvas_start=layout.prompt_length,
        canvas_end=end,
    )


def _block_by_block(windows: Windows, layout: _Layouts, at: _Progress, shifted: bool) -> Windows:
    first_mask = np.where(windows.fresh, at.known, at.first_mask)
    windows = windows._replace(
        write_block=np.where(layout.causal_cache, 1, layout.block),
        causal_end=first_mask * layout.causal_draft,
    )
    if (verifies := ~windows.fresh & (at.span_end > first_mask)).any():
        # The last draft is only predicted. An unshifted model predicts each from a mask row.
        mask_rows = 0 if shifted else at.span_end - first_mask
        windows = windows._replace(
            kind=np.where(verifies, Kind.VERIFY, windows.kind),
            rows=np.where(verifies, at.span_end - 1 - at.kept + mask_rows, windows.rows),
            causal_end=np.where(verifies, at.span_end - 1, windows.causal_end),
            span_start=first_mask * verifies,
            span_end=at.span_end * verifies,
        )
    if shifted and (opens := at.known == windows.block_start).any():
        # If a constraint refused the opening token, the last block runs once more.
        start = np.minimum(at.kept, windows.block_start - layout.block)
        windows = windows._replace(
            kind=np.where(opens, Kind.OPEN, windows.kind),
            start=np.where(opens, start, windows.start),
            rows=np.where(opens, windows.block_start - start, windows.rows),
            sub_end=np.where(opens, at.known + 1, windows.sub_end),
        )
    return windows


def cut_prefills(windows: Windows, granted: np.ndarray, block: np.ndarray) -> Windows:
    """Cut a block-causal prefill to its grant, between blocks. The last block stays behind."""
    rows = np.minimum(granted // block * block, windows.block_start - block - windows.start)
    cut = (windows.rows > granted) & (rows > 0)
    return windows._replace(
        kind=np.where(cut, Kind.WRITE, windows.kind), rows=np.where(cut, rows, windows.rows)
    )
