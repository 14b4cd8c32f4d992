"""A window's shape, worked out here and nowhere else. Integers only.

`place` turns a request's progress into a window, and `segments` lists that window's rows. The
grant, the pages, the worst case and the attention plan are all read from those.

The scheduler calls these functions on dataclasses. The worker compiles the same functions and
calls them on the records of its tables, so they keep to plain integer arithmetic.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from vllm_dllm.scheduler.layout import Layout

NONE = -1  # in place of a position
PEEK = 16  # the most positions past its sub-block that a window predicts for lookahead
RIDING_BLOCKS = 1
"""A chunk of prefill stops this many blocks before the open one. The last finished block *rides* in
the open block's first pass, and never costs a pass of its own."""


class Kind(IntEnum):
    WRITE = 0  # only stores keys: a chunk of prefill, or a cache rebuilt after preemption
    NEXT_TOKEN = 1  # one token, left to right: a shifted block's first, or any while `in_order`
    DENOISE = 2  # an ordinary step of the policy
    VERIFY = 3  # checks S2D2's drafts, with causal attention
    DRAFT = 4  # masks that draft the tokens after a NEXT_TOKEN window. It counts as no step


class Role(IntEnum):
    STORE = 0  # final tokens, whose keys are kept
    DENOISE = 1  # an open block, or a canvas
    PROBE = 2  # masks, each of which sees only the positions before its own. No key is kept
    PEEK = 3  # masks of later blocks, whose predictions serve only to guess
    SHADOW = 4  # masks at filled positions, blind to the tokens there. No other row sees them


class Segment(NamedTuple):
    """One row for each position from `start` to `end`. A SHADOW segment only counts its rows, from
    0: their positions depend on which ones the policy has shadowed."""

    role: Role
    start: int
    end: int
    stride: int  # a row sees to the end of its own block of this size. 1 is causal, 0 is no limit
    visible_end: int  # and never further than this
    origin: int  # those blocks are counted from here


@dataclass(slots=True)
class Progress:
    """Where a request stands. All positions count from the start of the prompt."""

    known: int = 0  # the prompt and the emitted tokens
    kept: int = 0  # a block-causal model's keys before this are in the cache
    stepped_sub_block: int = NONE  # the start of the sub-block in which the last step was taken
    first_mask: int = 0  # in that sub-block
    span_end: int = 0  # the end of the drafts to verify, which start at `first_mask`
    shadowed: int = 0  # how many positions the policy wants predicted from shadows
    in_order: int = 0  # 1 while it takes one token a step, left to right, and verifies drafts
    # A bidirectional model caches the canvas as it was at its block's last full pass. These hold
    # that block's start, `known` at that pass, and the start again while the cache has the keys.
    begun_block: int = NONE
    known_at_full_pass: int = 0
    cached_block: int = NONE


@dataclass(slots=True)
class Window:
    """The rows of one step of one request."""

    kind: int = Kind.WRITE
    # The bounds of its segments: stored rows, causal rows, and rows that see the whole window.
    start: int = 0
    store_end: int = 0
    causal_end: int = 0
    end: int = 0
    peek_end: int = 0  # if not past `end`, the rows exist already and only their logits are read
    probe_start: int = 0
    probe_end: int = 0
    shadow_rows: int = 0
    shadows_together: int = 0  # 1 if the whole sub-block has shadows, which see each other
    origin: int = 0
    store_stride: int = 0
    peek_stride: int = 0
    visible_end: int = 0
    scratch: int = 0  # 1 if only its STORE rows write the cache
    stale: int = 0  # 1 if it reads a bidirectional model's keys from an earlier pass
    shift: int = 0  # 1 if the row before a position predicts it
    # What its rows hold: the known tokens, the policy's sub-block, masks, and an infill's suffix.
    known: int = 0
    block_start: int = 0
    sub_start: int = 0
    sub_end: int = 0
    canvas_start: int = 0
    canvas_end: int = 0
    fresh: int = 0  # 1 on the sub-block's first step


def segments(window: Window) -> tuple[Segment, ...]:
    """In the order of the rows. Any of them may be empty."""
    store_end, causal_end = window.store_end, window.causal_end
    peek_end, origin = max(window.end, window.peek_end), window.origin
    return (
        Segment(Role.STORE, window.start, store_end, window.store_stride, store_end, origin),
        Segment(Role.DENOISE, store_end, causal_end, 1, causal_end, origin),
        Segment(Role.DENOISE, causal_end, window.end, 0, window.visible_end, origin),
        Segment(Role.PEEK, window.end, peek_end, window.peek_stride, peek_end, origin),
        Segment(Role.PROBE, window.probe_start, window.probe_end, 1, window.end, origin),
        Segment(Role.SHADOW, 0, window.shadow_rows, 0, window.visible_end, origin),
    )


def visible_end(segment: Segment, position: int) -> int:
    """The row at `position` sees the positions before this, and itself."""
    if segment.role == Role.PROBE:
        return position
    if not segment.stride:
        return segment.visible_end
    return min(floor(segment, position, segment.stride) + segment.stride, segment.visible_end)


def count_rows(window: Window) -> int:
    rows = 0
    for segment in segments(window):
        rows += segment.end - segment.start
    return rows


def reach(window: Window) -> int:
    """Positions of KV cache that `window` touches."""
    return max(window.end, window.visible_end)


def predicting_row(window: Window, position: int) -> int:
    """The row whose output predicts `position`, counted from the window's first."""
    if window.probe_start <= position < window.probe_end:
        return window.end - window.start + position - window.probe_start
    return position - window.shift - window.start


def floor(grid: "Layout | Window | Segment", position: int, size: int) -> int:
    """The start of the block of `size` that holds `position`."""
    return position - (position - grid.origin) % size


def place(window: Window, layout: Layout, at: Progress) -> None:
    """Make a blank `window` the request's next one."""
    window.kind, window.known, window.shift = Kind.DENOISE, at.known, layout.shifts_masks
    window.origin = layout.origin
    window.block_start = floor(layout, at.known, layout.block)
    block_end = min(window.block_start + layout.block, layout.context)
    window.sub_start = floor(layout, at.known, layout.sub_block)
    # The model sees its whole block, but what lies past the answer's end stays masked.
    window.sub_end = min(window.sub_start + layout.sub_block, block_end, layout.answer_end)
    window.fresh = at.stepped_sub_block != window.sub_start
    if layout.bidirectional:
        _place_on_canvas(window, layout, at, block_end)
    else:
        _place_after_cache(window, layout, at, block_end)
    if at.shadowed and window.kind == Kind.DENOISE and not window.fresh:
        # On a shifted model the row before a shadow predicts it, so that row has a shadow too.
        window.shadow_rows = at.shadowed * (1 + window.shift)
        if layout.shadows_together:
            window.shadow_rows, window.shadows_together = window.sub_end - window.sub_start, True


def _place_on_canvas(window: Window, layout: Layout, at: Progress, block_end: int) -> None:
    """A bidirectional model's window: the whole sequence, less what its cache mode has kept."""
    window.canvas_start = layout.prompt_length
    window.canvas_end = min(layout.end, window.block_start + max(layout.canvas, layout.block))
    window.visible_end = window.end = window.canvas_end + layout.suffix_length
    if at.cached_block == window.block_start:
        window.start = window.store_end = window.causal_end = window.block_start - window.shift
        window.stale = True
        if layout.keeps_canvas:
            window.end = block_end
    elif at.begun_block == window.block_start and layout.keeps_prefix:
        # After preemption the cache must be what it was, so its last full pass runs again.
        window.kind, window.known = Kind.WRITE, at.known_at_full_pass


def _place_after_cache(window: Window, layout: Layout, at: Progress, block_end: int) -> None:
    """A block-causal model's window. A block's keys are final only once it has run with no mask in
    it, so the window begins with any finished block whose keys are not yet kept."""
    window.start, window.store_stride = at.kept, layout.store_stride
    window.canvas_start = window.store_end = window.causal_end = window.block_start
    window.canvas_end = window.visible_end = window.end = block_end
    first_mask = at.known if window.fresh else at.first_mask
    if at.in_order or (layout.shifts_tokens and at.known == window.block_start):
        window.kind, window.fresh, window.shift = Kind.NEXT_TOKEN, True, layout.shifts_tokens
        window.store_end, window.sub_start, window.sub_end = at.known, at.known, at.known + 1
        if layout.shifts_tokens and at.kept == at.known:  # the row that predicts it must run again
            window.start = floor(layout, at.known - 1, layout.store_stride)
        predict_in_order(window, at.known, at.known + 1)
    elif not window.fresh and at.span_end > first_mask:
        window.kind, window.shift = Kind.VERIFY, layout.shifts_tokens
        predict_in_order(window, first_mask, at.span_end)
    elif layout.causal_blocks:
        window.causal_end = block_end
    elif layout.causal_draft:
        window.causal_end = first_mask


def place_draft(window: Window, layout: Layout, known: int) -> None:
    """Make a blank `window` the masks that follow `known` tokens. It may have nothing to predict.

    An unshifted model was trained on blocks that open with a real token, so its window starts with
    a scratch copy of the last known one.
    """
    window.kind, window.known, window.shift = Kind.DRAFT, known, layout.shifts_masks
    window.fresh, window.scratch = True, True
    window.sub_start = known + window.shift
    window.start = window.store_end = window.block_start = window.sub_start - 1
    window.canvas_start, window.canvas_end = (
        window.start,
        min(known + layout.drafts, layout.context),
    )
    window.visible_end = window.end = window.canvas_end
    window.causal_end = window.end if layout.causal_blocks else window.start
    window.sub_end = min(window.end + window.shift, layout.answer_end - 1)


def predict_in_order(window: Window, first: int, end: int) -> None:
    """End `window` with causal rows that predict the positions from `first` to `end`. The last
    of those needs no row of its own, and an unshifted model predicts each from a probe."""
    window.causal_end = window.visible_end = window.end = max(end - 1, window.store_end)
    if not window.shift:
        window.probe_start, window.probe_end = first, end


def peek(window: Window, layout: Layout, wanted_end: int) -> None:
    """Have a denoising `window` also predict the sub-blocks before `wanted_end`."""
    if window.sub_end == layout.answer_end:
        return
    size = layout.sub_block
    end = min(floor(layout, wanted_end + size - 1, size), window.sub_end + PEEK // size * size)
    if layout.bidirectional:
        # The canvas has the rows already. With a cache, no guess can leave its block.
        block_end = window.block_start + layout.block
        end = min(end, window.canvas_end, block_end if layout.keeps_prefix else end)
    window.peek_end = min(end, layout.end)
    window.peek_stride = 1 if layout.causal_blocks else layout.block


def cut_prefill(window: Window, block: int, limit: int, behind: int) -> None:
    """If `window` has over `limit` rows, cut it to a WRITE of the whole blocks that fit. The last
    `behind` blocks before the open one are left for a later window."""
    end = floor(window, min(window.start + limit, window.store_end - behind * block), block)
    if count_rows(window) > limit and end > window.start:
        window.kind, window.probe_end, window.shadow_rows = Kind.WRITE, window.probe_start, 0
        window.store_end = window.causal_end = window.visible_end = window.end = end


def advance(at: Progress, layout: Layout, ran: Window) -> None:
    """Record what a pass of `ran` left in the cache."""
    if not layout.bidirectional:
        at.kept = min(ran.end, ran.block_start)
        return
    if at.begun_block != ran.block_start:
        at.begun_block, at.known_at_full_pass = ran.block_start, ran.known
    at.cached_block = ran.block_start if layout.keeps_prefix else NONE
