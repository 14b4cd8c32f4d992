"""Which rows a request runs in its next forward pass. Integers only: no tensor, no vLLM.

A window is a run of rows that starts where the request's kept keys end. Emitting a token
and keeping its keys are separate events, so a finished block rides with the next one.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")


class Kind(IntEnum):
    WRITE = 0  # only stores keys: a chunk of prefill, or a cache rebuilt after preemption
    OPEN = 1  # a shifted block-causal model predicts a block's first token from the last block
    DENOISE = 2  # an ordinary step of the policy
    VERIFY = 3  # the drafts at block size one


class Window(NamedTuple, Generic[T]):
    """All positions count from the start of the prompt. T is an int, or a column of them."""

    kind: T
    start: T
    rows: T
    known: T  # rows before this hold the prompt and the emitted tokens
    block_start: T
    write_block: T  # rows before block_start see to the end of a block of this size; 0: all
    causal_end: T  # rows from block_start up to here see only earlier rows
    visible_end: T  # what the other rows see
    canvas_start: T
    canvas_end: T  # rows from here on hold the suffix of an infill
    # The sub-block that the policy works on, and whether this is its first step.
    sub_start: T
    sub_end: T
    fresh: T
    # The drafts under verification.
    span_start: T
    span_end: T


class Progress(NamedTuple):
    """What the worker reports after a step, besides the emitted tokens."""

    first_mask: int
    span_end: int  # past first_mask if the policy wants its drafts verified


@dataclass(frozen=True)
class Layout:
    """The geometry of one request."""

    prompt_length: int
    max_tokens: int
    context: int  # no block goes past this
    block: int
    sub_block: int
    shifted: bool
    cache: str | None = None  # None on block-causal models
    canvas: int = 0
    suffix_length: int = 0
    verifies: bool = False
    causal_cache: bool = False
    causal_draft: bool = False

    @property
    def bidirectional(self) -> bool:
        return self.cache is not None

    @property
    def spare_rows(self) -> int:
        """Rows past the block: a position-aligned model verifies each draft with a mask."""
        return self.block if self.verifies and not self.shifted else 0

    def floor(self, position: int, size: int) -> int:
        origin = self.prompt_length if self.bidirectional else 0
        return position - (position - origin) % size

    @property
    def end(self) -> int:
        """The end of the last block."""
        last = self.floor(self.prompt_length + self.max_tokens - 1, self.block)
        return min(last + self.block, self.context)

    @property
    def positions(self) -> int:
        """Positions of KV cache that the request holds at the most."""
        return self.end + self.suffix_length + self.spare_rows

    @property
    def widest_window(self) -> int:
        """Rows that one pass must be able to take."""
        if self.bidirectional:
            return self.positions
        return min(self.end, 2 * self.block) + self.spare_rows


class Cursor:
    """Follows one request from window to window."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._stepped: Window[int] | None = None
        self._progress = Progress(0, 0)
        self._has_cache = False

    def window(self, kept: int, known: int) -> Window[int]:
        """The next window, given that keys before `kept` are in the cache."""
        layout, last = self.layout, self._stepped
        block_start = layout.floor(known, layout.block)
        block_end = min(block_start + layout.block, layout.context)
        sub_start = layout.floor(known, layout.sub_block)
        fresh = last is None or last.kind == Kind.OPEN or last.sub_start != sub_start
        first_mask, span_end = Progress(known, 0) if fresh else self._progress
        window = Window(
            kind=int(Kind.DENOISE),
            start=kept,
            rows=block_end - kept,
            known=known,
            block_start=block_start,
            write_block=1 if layout.causal_cache else layout.block,
            causal_end=first_mask if layout.causal_draft else 0,
            visible_end=block_end,
            canvas_start=block_start,
            canvas_end=block_end,
            sub_start=sub_start,
            sub_end=min(sub_start + layout.sub_block, block_end),
            fresh=int(fresh),
            span_start=0,
            span_end=0,
        )
        if layout.bidirectional:
            return self._on_canvas(window)
        if layout.shifted and known == block_start:
            return window._replace(kind=Kind.OPEN, rows=block_start - kept, sub_end=known + 1)
        if span_end > first_mask:
            mask_rows = 0 if layout.shifted else span_end - first_mask
            return window._replace(
                kind=Kind.VERIFY,
                rows=span_end - 1 - kept + mask_rows,
                causal_end=span_end - 1,
                span_start=first_mask,
                span_end=span_end,
            )
        return window

    def _on_canvas(self, window: Window[int]) -> Window[int]:
        layout, last = self.layout, self._stepped
        end = min(layout.end, window.block_start + max(layout.canvas, layout.block))
        visible_end = end + layout.suffix_length
        block_only = self._has_cache and layout.cache == "dual"
        window = window._replace(
            rows=window.rows if block_only else visible_end - window.start,
            write_block=0,
            visible_end=visible_end,
            canvas_start=layout.prompt_length,
            canvas_end=end,
        )
        mid_block = last is not None and last.block_start == window.block_start
        if mid_block and layout.cache != "none" and not self._has_cache:
            # The cache must be what it was: that of the canvas at the block's start.
            return window._replace(kind=Kind.WRITE, known=window.block_start)
        return window

    def chunk(self, window: Window[int], budget: int) -> Window[int] | None:
        """Whole blocks of prefill that fit `budget`. The last block stays with the window."""
        block = self.layout.block
        rows = min(budget // block * block, window.block_start - block - window.start)
        if self.layout.bidirectional or rows <= 0:
            return None
        return window._replace(kind=Kind.WRITE, rows=rows)

    def advance(self, window: Window[int], known: int, progress: Progress) -> int:
        """Record a pass that ran, after which `known` tokens exist. Returns the kept position."""
        layout = self.layout
        if window.kind != Kind.WRITE:
            self._stepped, self._progress = window, progress
        if not layout.bidirectional:
            return min(window.start + window.rows, window.block_start)
        self._has_cache = layout.cache != "none" and known < window.block_start + layout.block
        return window.block_start - layout.shifted if self._has_cache else 0

    def drop_cache(self) -> None:
        self._has_cache = False
